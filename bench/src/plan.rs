//! What is measured, and what a measurement gives. The Java peers speak the same JSON.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(crate) const PARTITIONS: i32 = 3;
/// Record `n` has the key `n % KEYS`, so each key's next record is known.
pub(crate) const KEYS: u64 = 10_000;
pub(crate) const VALUE_BYTES: usize = 100;
pub(crate) const CONCURRENCY: usize = 1000;
pub(crate) const BACKOFF_MS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Workload {
    /// The handler does nothing.
    NoOp,
    /// Each call takes 10 ms.
    Slow,
    /// As slow, and one call in ten fails.
    Flaky,
    /// As slow, at a steady rate, while one key in a hundred fails for good.
    BadKeys,
    /// As no-op, with ten times the records.
    #[serde(rename = "no-op-10x")]
    #[value(name = "no-op-10x")]
    NoOp10x,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Subject {
    /// A bare poll loop for no-op; otherwise the same calls from memory, without Kafka.
    Limit,
    KafkaRetry,
    ParallelConsumer,
    SpringKafka,
    /// With a batch listener.
    SpringKafkaBatch,
}

impl Subject {
    pub(crate) fn is_peer(self) -> bool {
        matches!(
            self,
            Self::ParallelConsumer | Self::SpringKafka | Self::SpringKafkaBatch
        )
    }
}

impl Workload {
    pub(crate) fn subjects(self) -> &'static [Subject] {
        match self {
            // Spring's retries block the partition, so there would be no latency to measure.
            Self::BadKeys => &[Subject::KafkaRetry, Subject::ParallelConsumer],
            Self::NoOp10x => &[Subject::KafkaRetry],
            Self::NoOp => Subject::value_variants(),
            Self::Slow | Self::Flaky => &[
                Subject::Limit,
                Subject::KafkaRetry,
                Subject::ParallelConsumer,
                Subject::SpringKafka,
            ],
        }
    }

    pub(crate) fn call_ms(self) -> u64 {
        if matches!(self, Self::NoOp | Self::NoOp10x) {
            0
        } else {
            10
        }
    }
}

pub(crate) fn name(value: &impl ValueEnum) -> String {
    value
        .to_possible_value()
        .map_or_else(String::new, |value| value.get_name().to_owned())
}

/// One subject's run, in a process of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trial {
    pub(crate) subject: Subject,
    pub(crate) bootstrap_server: String,
    pub(crate) topic: String,
    pub(crate) group: String,
    /// The run ends when these are handled, or else after `limit_seconds`.
    pub(crate) records: u64,
    pub(crate) limit_seconds: f64,
    pub(crate) warm_up_seconds: f64,
    pub(crate) call_ms: u64,
    pub(crate) failure_percent: u64,
    /// Records arrive during the run, one key in a hundred fails, and latency is measured.
    pub(crate) steady: bool,
    pub(crate) keys: u64,
    pub(crate) concurrency: usize,
    pub(crate) backoff_ms: u64,
}

/// Time and CPU count from the first call, so joining the group and starting a JVM do not.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Measurement {
    pub(crate) records: u64,
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_rss_mb: f64,
    pub(crate) p99_ms: Option<f64>,
    /// Calls for any other record than its key's next: skipped, repeated or out of order.
    pub(crate) faults: u64,
}
