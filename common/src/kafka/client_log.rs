//! librdkafka's own lines and errors, in our log.

use std::sync::Mutex;
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use tracing::{debug, info, warn};

use super::lock;
use crate::time::Timer;

/// Passes librdkafka's own lines on. Its errors come twenty a second while a broker is away, so
/// only one in a while is shown.
pub struct ClientLog {
    is_silent: bool,
    reminder: Mutex<Timer>,
    last_error: Mutex<Option<String>>,
}

impl Default for ClientLog {
    fn default() -> Self {
        let reminder = Mutex::new(Timer::now_and_every(Duration::from_secs(15)));
        Self {
            is_silent: false,
            reminder,
            last_error: Mutex::default(),
        }
    }
}

impl ClientLog {
    /// For a client whose owner reports its troubles.
    pub fn silent() -> Self {
        Self {
            is_silent: true,
            ..Self::default()
        }
    }

    /// Why the last connection failed.
    pub fn last_error(&self) -> Option<String> {
        lock(&self.last_error).clone()
    }

    pub(super) fn passing_error(&self, reason: &str) {
        if !self.is_silent && lock(&self.reminder).is_due() {
            warn!(
                event = "broker_error",
                error = reason,
                "trouble with the broker, trying again"
            );
        }
    }
}

impl ClientContext for ClientLog {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // Drops the "[thrd:main]: " that every line starts with.
        let message = message.split_once("]: ").map_or(message, |(_, text)| text);
        match level {
            // FAIL comes again as an error; CONFWARN is about our helper clients sharing one config.
            _ if self.is_silent || matches!(facility, "FAIL" | "CONFWARN") => {
                debug!(target: "librdkafka", event = "librdkafka", "librdkafka: {message}");
            }
            RDKafkaLogLevel::Debug | RDKafkaLogLevel::Info | RDKafkaLogLevel::Notice => {
                info!(target: "librdkafka", event = "librdkafka", "librdkafka: {message}");
            }
            _ => warn!(target: "librdkafka", event = "librdkafka", "librdkafka: {message}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            // Each has another line that says more.
            Some(
                RDKafkaErrorCode::PollExceeded
                | RDKafkaErrorCode::AllBrokersDown
                | RDKafkaErrorCode::PartitionEOF,
            ) => {}
            _ => {
                *lock(&self.last_error) = Some(reason.to_owned());
                self.passing_error(reason);
            }
        }
    }
}

impl ProducerContext for ClientLog {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}

/// Implements `ClientContext` for a type with a field `log`, which gets librdkafka's lines and errors.
///
/// `impl ClientContext for Context {}` does the same with rdkafka's own wording.
#[macro_export]
macro_rules! impl_client_context {
    ($context:ty, $log:ty) => {
        impl AsRef<$log> for $context {
            fn as_ref(&self) -> &$log {
                &self.log
            }
        }

        impl rdkafka::ClientContext for $context {
            fn log(&self, level: rdkafka::config::RDKafkaLogLevel, facility: &str, message: &str) {
                rdkafka::ClientContext::log(&self.log, level, facility, message);
            }

            fn error(&self, error: rdkafka::error::KafkaError, reason: &str) {
                rdkafka::ClientContext::error(&self.log, error, reason);
            }
        }
    };
}
