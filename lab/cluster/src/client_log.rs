//! librdkafka's own lines and errors, in our log.

use std::error::Error;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use tracing::{debug, info, warn};

use crate::advice::{advice_for, with_advice};
use crate::oauthbearer::oauth_token;

const REMINDER_INTERVAL: Duration = Duration::from_secs(15);

/// Locks even after a panic elsewhere: a second one inside a callback would hang the client.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Passes librdkafka's own lines on. Its errors come twenty a second while a broker is away, so
/// only one in a while is shown.
#[derive(Default)]
pub struct ClientLog {
    is_silent: bool,
    reminded_at: Mutex<Option<Instant>>,
    last_error: Mutex<Option<String>>,
    refusal: Mutex<Option<String>>,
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

    /// Why a broker has refused the login, if one has.
    pub fn refusal(&self) -> Option<String> {
        lock(&self.refusal).clone()
    }

    /// [`Self::last_error`], which is then forgotten.
    pub fn take_last_error(&self) -> Option<String> {
        lock(&self.last_error).take()
    }

    fn remember(&self, reason: &str) {
        *lock(&self.last_error) = Some(with_advice(reason));
        if advice_for(reason).is_some_and(|advice| advice.is_refusal) {
            *lock(&self.refusal) = self.last_error();
        }
    }

    /// Logs an error that the client gets over by itself.
    pub fn passing_error(&self, reason: &str) {
        self.remind("trouble with the broker", reason);
    }

    fn remind(&self, what: &str, reason: &str) {
        let mut reminded_at = lock(&self.reminded_at);
        if !self.is_silent && reminded_at.is_none_or(|at| at.elapsed() >= REMINDER_INTERVAL) {
            *reminded_at = Some(Instant::now());
            let error = with_advice(reason);
            warn!(event = "broker_error", error, "{what}, trying again");
        }
    }
}

impl ClientContext for ClientLog {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        oauth_token().map_err(|error| error as _)
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // Drops the "[thrd:main]: " that every line starts with.
        let message = message.split_once("]: ").map_or(message, |(_, text)| text);
        // A connection that the broker closes is no error to librdkafka, even at every try.
        if facility == "FAIL" && !matches!(level, RDKafkaLogLevel::Debug) {
            self.remember(message);
        }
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
            Some(RDKafkaErrorCode::BrokerTransportFailure | RDKafkaErrorCode::Resolve) => {
                self.remember(reason);
                self.remind("the broker is away", reason);
            }
            _ => {
                self.remember(reason);
                self.passing_error(reason);
            }
        }
    }
}

impl ConsumerContext for ClientLog {}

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
            const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

            fn generate_oauth_token(
                &self,
                _: Option<&str>,
            ) -> std::result::Result<rdkafka::client::OAuthToken, Box<dyn std::error::Error>> {
                $crate::oauth_token().map_err(|error| error as _)
            }

            fn log(&self, level: rdkafka::config::RDKafkaLogLevel, facility: &str, message: &str) {
                rdkafka::ClientContext::log(&self.log, level, facility, message);
            }

            fn error(&self, error: rdkafka::error::KafkaError, reason: &str) {
                rdkafka::ClientContext::error(&self.log, error, reason);
            }
        }
    };
}
