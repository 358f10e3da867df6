//! What librdkafka tells a client from inside `poll`: log lines, errors and rebalances.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tracing::{debug, info, warn};

use super::ConsumerSettings;
use super::eviction::EvictionWatch;
use super::member::log_commit;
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

/// A lesson's part in a rebalance. It runs inside `poll`, on the polling thread.
pub trait Hooks: Send + Sync + Sized + 'static {
    /// Called while the old assignment still holds, before the commit on revoke.
    fn before_rebalance(
        &self,
        _consumer: &BaseConsumer<Context<Self>>,
        _rebalance: &Rebalance<'_>,
    ) {
    }
}

/// For a lesson that keeps nothing between two polls.
pub struct NoHooks;

impl Hooks for NoHooks {}

/// Logs each rebalance, and commits what is stored before a partition goes.
pub struct Context<H> {
    pub(super) hooks: H,
    pub(super) log: ClientLog,
    pub(super) eviction: EvictionWatch,
    /// The partitions revoked since this was last emptied.
    pub(super) revoked: Mutex<BTreeSet<i32>>,
    reset_strategy: String,
}

impl<H> Context<H> {
    pub(super) fn new(settings: &ConsumerSettings, hooks: H) -> Self {
        Self {
            hooks,
            log: ClientLog::default(),
            eviction: EvictionWatch::new(settings.max_poll_interval),
            revoked: Mutex::default(),
            reset_strategy: settings
                .config
                .get("auto.offset.reset")
                .unwrap_or_default()
                .to_owned(),
        }
    }
}

impl<H: Hooks> Context<H> {
    fn log_starts(&self, consumer: &BaseConsumer<Self>, assigned: &TopicPartitionList) {
        let committed = match consumer.committed_offsets(assigned.clone(), Duration::from_secs(2)) {
            Ok(committed) => committed,
            Err(error) => {
                return self
                    .log
                    .passing_error(&format!("cannot tell where the partitions start: {error}"));
            }
        };
        for element in committed
            .elements()
            .iter()
            .filter(|element| element.error().is_ok())
        {
            let partition = element.partition();
            match element.offset() {
                Offset::Offset(offset) => info!(
                    event = "start_position",
                    partition, offset, "starts at the group's commit"
                ),
                _ => info!(
                    event = "start_position",
                    partition,
                    "no commit yet: starts where KAFKA_RESET_STRATEGY={} says",
                    self.reset_strategy
                ),
            }
        }
    }
}

impl<H: Hooks> ClientContext for Context<H> {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.log.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.log.error(error, reason);
    }
}

impl<H: Hooks> ConsumerContext for Context<H> {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        self.hooks.before_rebalance(consumer, rebalance);
        match rebalance {
            Rebalance::Assign(list) => {
                self.eviction.rejoined();
                // The incremental protocols also announce that nothing was added.
                if list.count() > 0 {
                    info!(event = "assigned", partitions = ?partitions_of(list), "partitions assigned");
                    self.log_starts(consumer, list);
                }
            }
            Rebalance::Revoke(list) if list.count() > 0 => {
                let partitions = partitions_of(list);
                if consumer.assignment_lost() {
                    // Another member may own them already, so a commit could undo its work.
                    warn!(
                        event = "assignment_lost",
                        ?partitions,
                        "partitions lost, too late to commit"
                    );
                } else {
                    log_commit(consumer, consumer.commit_consumer_state(CommitMode::Sync));
                    info!(event = "revoked", ?partitions, "partitions revoked");
                }
                lock(&self.revoked).extend(partitions);
            }
            Rebalance::Revoke(_) => {}
            Rebalance::Error(error) => self.log.passing_error(&error.to_string()),
        }
    }

    /// Only librdkafka's background commit reports here.
    fn commit_callback(&self, result: KafkaResult<()>, _: &TopicPartitionList) {
        self.eviction
            .log_commit(result, "librdkafka committed in the background");
    }
}

/// The partition numbers in a list of one topic.
pub fn partitions_of(list: &TopicPartitionList) -> Vec<i32> {
    list.elements()
        .iter()
        .map(|element| element.partition())
        .collect()
}

/// Locks even after a panic elsewhere: a second one inside a callback would hang the client.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
