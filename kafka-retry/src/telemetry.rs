//! The metrics, and what keeps the log from flooding.

use std::time::{Duration, Instant};

use metrics::{Counter, Gauge};

use crate::engine::Stats;
use crate::failure::FailureKind;

/// Handles are looked up once, when the run starts, so the recorder must be installed by then.
pub(crate) struct Metrics {
    pub(crate) successful_attempts: Counter,
    retried_attempts: Counter,
    permanent_attempts: Counter,
    timed_out_attempts: Counter,
    panicked_attempts: Counter,
    cancelled_attempts: Counter,
    filtered_attempts: Counter,
    pub(crate) filtered: Counter,
    pub(crate) handled: Counter,
    pub(crate) dead_lettered: Counter,
    pub(crate) discarded: Counter,
    skipped: Counter,
    pub(crate) dead_letter_failures: Counter,
    pub(crate) accepted_commits: Counter,
    pub(crate) refused_commits: Counter,
    pub(crate) assigned: Counter,
    pub(crate) revoked: Counter,
    pub(crate) lost: Counter,
    pub(crate) breaker_open: Gauge,
    in_flight: Gauge,
    buffered_records: Gauge,
    buffered_bytes: Gauge,
    oldest_unfinished: Gauge,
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
            successful_attempts: attempts("success"),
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
                "Time since the oldest buffered record was fetched",
            ),
        }
    }

    pub(crate) fn failed_attempts(&self, kind: FailureKind) -> &Counter {
        match kind {
            FailureKind::Retry | FailureKind::RetryAfter(_) => &self.retried_attempts,
            FailureKind::Permanent => &self.permanent_attempts,
            FailureKind::Filtered => &self.filtered_attempts,
            FailureKind::Timeout => &self.timed_out_attempts,
            FailureKind::Panic => &self.panicked_attempts,
            FailureKind::Cancelled => &self.cancelled_attempts,
        }
    }

    pub(crate) fn publish(&self, stats: &Stats, now: Instant) {
        self.skipped.increment(stats.skipped);
        self.in_flight.set(stats.in_flight as f64);
        self.buffered_records.set(stats.buffered.records as f64);
        self.buffered_bytes.set(stats.buffered.bytes as f64);
        self.oldest_unfinished.set(
            stats
                .oldest_fetch
                .map_or(Duration::ZERO, |fetched| now - fetched),
        );
    }
}

/// Lets one event of a kind through per interval.
pub(crate) struct Throttle {
    interval: Duration,
    last: Option<Instant>,
    unlogged: u64,
}

impl Throttle {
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
