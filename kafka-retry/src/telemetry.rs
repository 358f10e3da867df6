//! The metrics, and what keeps the log from flooding.

use std::collections::HashMap;
use std::time::Duration;

use metrics::{Counter, Gauge};
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{debug, warn};

use crate::failure::FailureKind;
use crate::record::Record;

/// How much of a key a log line or a label shows.
const MAX_KEY_BYTES: usize = 64;

/// Handles are looked up once, when the run starts, so the recorder must be installed by then.
#[derive(Clone)]
pub(crate) struct Metrics {
    group: String,
    pub(crate) successful_attempts: Counter,
    retried_attempts: Counter,
    unavailable_attempts: Counter,
    throttled_attempts: Counter,
    permanent_attempts: Counter,
    timed_out_attempts: Counter,
    panicked_attempts: Counter,
    cancelled_attempts: Counter,
    filtered_attempts: Counter,
    pub(crate) filtered: Counter,
    pub(crate) handled: Counter,
    pub(crate) dead_lettered: Counter,
    pub(crate) discarded: Counter,
    pub(crate) skipped: Counter,
    pub(crate) expired_offsets: Counter,
    pub(crate) dead_letter_failures: Counter,
    pub(crate) accepted_commits: Counter,
    pub(crate) refused_commits: Counter,
    pub(crate) assigned: Counter,
    pub(crate) revoked: Counter,
    pub(crate) lost: Counter,
    pub(crate) breaker_open: Gauge,
    pub(crate) held_records: Gauge,
    pub(crate) throttled_rate: Gauge,
    pub(crate) keys_left_in_log: Gauge,
    pub(crate) backlog: Gauge,
    pub(crate) unsaved_records: Gauge,
    pub(crate) in_flight: Gauge,
    pub(crate) buffered_records: Gauge,
    pub(crate) buffered_bytes: Gauge,
    pub(crate) oldest_unfinished: Gauge,
}

impl Metrics {
    pub(crate) fn register(group: &str) -> Self {
        let counter =
            |name: &'static str, help: &'static str, label: Option<(&'static str, &str)>| {
                metrics::describe_counter!(name, help);
                let labels = [("group", group)].into_iter().chain(label);
                let labels: Vec<(&str, String)> = labels
                    .map(|(name, value)| (name, value.to_owned()))
                    .collect();
                metrics::counter!(name, &labels)
            };
        let gauge = |name: &'static str, help: &'static str| {
            metrics::describe_gauge!(name, help);
            metrics::gauge!(name, "group" => group.to_owned())
        };
        let attempts = |outcome: &str| {
            counter(
                "kafka_retry_attempts_total",
                "Calls of the handler",
                Some(("outcome", outcome)),
            )
        };
        let records = |outcome: &str| {
            counter(
                "kafka_retry_records_total",
                "Records finished",
                Some(("outcome", outcome)),
            )
        };
        let commits = |outcome: &str| {
            counter(
                "kafka_retry_commits_total",
                "Commit requests",
                Some(("outcome", outcome)),
            )
        };
        let rebalances = |kind: &str| {
            counter(
                "kafka_retry_rebalances_total",
                "Changes of the assignment",
                Some(("kind", kind)),
            )
        };
        Self {
            group: group.to_owned(),
            successful_attempts: attempts("success"),
            unavailable_attempts: attempts("unavailable"),
            throttled_attempts: attempts("throttled"),
            retried_attempts: attempts("retry"),
            permanent_attempts: attempts("permanent"),
            timed_out_attempts: attempts("timeout"),
            panicked_attempts: attempts("panic"),
            cancelled_attempts: attempts("cancelled"),
            filtered_attempts: attempts("filtered"),
            filtered: records("filtered"),
            handled: records("handled"),
            dead_lettered: records("dead_lettered"),
            discarded: records("discarded"),
            skipped: records("skipped"),
            expired_offsets: counter(
                "kafka_retry_expired_offsets_total",
                "Offsets that retention deleted while records among them were waiting",
                None,
            ),
            dead_letter_failures: counter(
                "kafka_retry_dead_letter_failures_total",
                "Dead-letter writes that failed",
                None,
            ),
            accepted_commits: commits("accepted"),
            refused_commits: commits("refused"),
            assigned: rebalances("assigned"),
            revoked: rebalances("revoked"),
            lost: rebalances("lost"),
            breaker_open: gauge(
                "kafka_retry_breaker_open",
                "1 while the circuit breaker is open",
            ),
            held_records: gauge(
                "kafka_retry_held_records",
                "Records that would be given up if the service were seen to accept others",
            ),
            throttled_rate: gauge(
                "kafka_retry_throttled_calls_per_second",
                "The rate that the service has slowed the consumer to, or 0",
            ),
            keys_left_in_log: gauge(
                "kafka_retry_keys_left_in_log",
                "Keys whose waiting records are in the log and not in memory",
            ),
            backlog: gauge(
                "kafka_retry_backlog_records",
                "Records that are unread or untried",
            ),
            unsaved_records: gauge(
                "kafka_retry_unsaved_records",
                "Finished records that a restart would repeat, for want of a progress topic",
            ),
            in_flight: gauge("kafka_retry_in_flight", "Attempts that are running"),
            buffered_records: gauge(
                "kafka_retry_buffered_records",
                "Records fetched and not finished",
            ),
            buffered_bytes: gauge(
                "kafka_retry_buffered_bytes",
                "Bytes of the buffered records",
            ),
            oldest_unfinished: gauge(
                "kafka_retry_oldest_unfinished_seconds",
                "Time since the oldest unfinished record was fetched",
            ),
        }
    }

    pub(crate) fn failed_attempts(&self, kind: FailureKind) -> &Counter {
        match kind {
            FailureKind::Retry => &self.retried_attempts,
            FailureKind::Unavailable => &self.unavailable_attempts,
            FailureKind::Throttled => &self.throttled_attempts,
            FailureKind::Permanent => &self.permanent_attempts,
            FailureKind::Filtered => &self.filtered_attempts,
            FailureKind::Timeout => &self.timed_out_attempts,
            FailureKind::Panic => &self.panicked_attempts,
            FailureKind::Cancelled => &self.cancelled_attempts,
        }
    }

    /// The gauge that is 1 while this record's key keeps healthy work from the buffer.
    pub(crate) fn buffer_held_by(&self, record: &Record) -> Gauge {
        let name = "kafka_retry_buffer_held_by";
        metrics::describe_gauge!(name, "1 while records wait for room that this key holds");
        let labels = [
            ("group", self.group.clone()),
            ("topic", record.topic().to_owned()),
            ("partition", record.partition().to_string()),
            ("key", key_text(record)),
        ];
        metrics::gauge!(name, &labels)
    }
}

/// The start of a record's key, in printable ASCII.
pub(crate) fn key_text(record: &Record) -> String {
    let key = record.key().unwrap_or_default();
    key[..key.len().min(MAX_KEY_BYTES)]
        .escape_ascii()
        .to_string()
}

/// With the broker down, the client reports about twenty errors a second. This warns of each kind
/// once in a while.
#[derive(Default)]
pub(crate) struct ErrorLog {
    kinds: HashMap<String, LogLimit>,
    is_silenced: bool,
}

impl ErrorLog {
    pub(crate) fn client_error(&mut self, code: RDKafkaErrorCode, reason: &str) {
        match self.admit(&code.to_string()) {
            Some(unlogged) => warn!(event = "client_error", unlogged, "Kafka: {reason}"),
            None => debug!(event = "client_error", "Kafka: {reason}"),
        }
    }

    pub(crate) fn admit(&mut self, kind: &str) -> Option<u64> {
        let limit = self.kinds.entry(kind.to_owned());
        let limit = limit.or_insert_with(|| LogLimit::new(Duration::from_secs(10)));
        limit.admit(Instant::now()).filter(|_| !self.is_silenced)
    }

    pub(crate) fn silence(&mut self) {
        self.is_silenced = true;
    }
}

/// Lets one event of a kind through per interval.
pub(crate) struct LogLimit {
    interval: Duration,
    last: Option<Instant>,
    unlogged: u64,
}

impl LogLimit {
    pub(crate) fn new(interval: Duration) -> Self {
        Self {
            interval,
            last: None,
            unlogged: 0,
        }
    }

    /// If this event is to be logged, how many were not since the last one that was.
    pub(crate) fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.last.is_some_and(|last| now - last < self.interval) {
            self.unlogged += 1;
            return None;
        }
        self.last = Some(now);
        Some(std::mem::take(&mut self.unlogged))
    }
}
