//! What is measured, and what a measurement gives. The Go and Java peers speak the same JSON.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(crate) const PARTITIONS: i32 = 3;
pub(crate) const VALUE_BYTES: usize = 100;
pub(crate) const CONCURRENCY: usize = 1000;
pub(crate) const BACKOFF_MS: u64 = 100;

/// Neighbours with the same keys and records share a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Workload {
    /// The handler does nothing.
    NoOp,
    /// Each call computes for 30 to 50 µs.
    Cpu,
    /// Each call takes 10 ms.
    Slow,
    /// As slow, and one call in ten fails.
    Flaky,
    /// Each call takes 1 ms, and there are only as many keys as calls at once.
    Fast,
    /// As slow, at a steady rate, while one key in a hundred fails for good.
    BadKeys,
    /// As no-op, to the end of ten times the records.
    #[serde(rename = "no-op-10x")]
    #[value(name = "no-op-10x")]
    NoOp10x,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Subject {
    /// A bare poll loop for no-op; otherwise the same calls from memory, without Kafka.
    Limit,
    /// On all cores for cpu; otherwise on one task.
    KafkaRetry,
    /// With a batch handler.
    KafkaRetryBatch,
    /// Without mimalloc.
    KafkaRetryDefaultAllocator,
    /// On one task for cpu too.
    KafkaRetryOneCore,
    /// A key-ordered worker pool on that client.
    FranzGo,
    ParallelConsumer,
    SpringKafka,
    /// With a batch listener.
    SpringKafkaBatch,
}

impl Subject {
    pub(crate) fn is_peer(self) -> bool {
        matches!(
            self,
            Self::FranzGo | Self::ParallelConsumer | Self::SpringKafka | Self::SpringKafkaBatch
        )
    }
}

impl Workload {
    pub(crate) fn subjects(self) -> &'static [Subject] {
        use Subject::*;
        match self {
            Self::NoOp => &[
                Limit,
                KafkaRetry,
                KafkaRetryBatch,
                KafkaRetryDefaultAllocator,
                FranzGo,
                ParallelConsumer,
                SpringKafka,
                SpringKafkaBatch,
            ],
            Self::Cpu => &[Limit, KafkaRetry, KafkaRetryOneCore, FranzGo, SpringKafka],
            Self::Slow | Self::Flaky | Self::Fast => {
                &[Limit, KafkaRetry, FranzGo, ParallelConsumer, SpringKafka]
            }
            // Spring's retries block the partition, so there would be no latency to measure.
            Self::BadKeys => &[KafkaRetry, FranzGo, ParallelConsumer],
            Self::NoOp10x => &[KafkaRetry],
        }
    }

    /// More rounds would not change what these show: memory, or a gap of several times.
    pub(crate) fn is_run_once_by(self, subject: Subject) -> bool {
        self == Self::NoOp10x
            || subject == Subject::ParallelConsumer
            || (subject == Subject::SpringKafka && self.call_ms() > 0)
    }

    pub(crate) fn call_ms(self) -> u64 {
        match self {
            Self::NoOp | Self::NoOp10x | Self::Cpu => 0,
            Self::Fast => 1,
            Self::Slow | Self::Flaky | Self::BadKeys => 10,
        }
    }

    pub(crate) fn keys(self) -> u64 {
        if self == Self::Fast { 1000 } else { 10_000 }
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
    /// Each pass over the topic adds its number to this.
    pub(crate) group: String,
    /// How many the topic holds.
    pub(crate) records: u64,
    /// How long the run is timed, over as many passes as that takes.
    pub(crate) seconds: f64,
    pub(crate) warm_up_seconds: f64,
    /// The last pass goes on to the end of the topic. No peer is asked for this.
    pub(crate) whole_topic: bool,
    pub(crate) call_ms: u64,
    /// How often a call applies the mixing function.
    pub(crate) cpu_steps: u32,
    pub(crate) failure_percent: u64,
    /// Records arrive during the run, one key in a hundred fails, and latency is measured.
    pub(crate) steady: bool,
    pub(crate) keys: u64,
    pub(crate) concurrency: usize,
    pub(crate) backoff_ms: u64,
}

/// Time and CPU leave out the warm-up, and what a pass does before its first call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Measurement {
    pub(crate) records: u64,
    pub(crate) seconds: f64,
    pub(crate) cpu_seconds: f64,
    pub(crate) peak_rss_mb: f64,
    pub(crate) p99_ms: Option<f64>,
    /// Calls for any other record than its key's next: skipped, repeated or out of order.
    pub(crate) faults: u64,
}

impl Measurement {
    pub(crate) fn rate(&self) -> f64 {
        self.records as f64 / self.seconds
    }
}
