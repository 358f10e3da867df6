//! What is measured, and what a measurement gives. The Go and Java peers speak the same JSON.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub(crate) const PARTITIONS: i32 = 3;
pub(crate) const CONCURRENCY: usize = 1000;
pub(crate) const BACKOFF_MS: u64 = 100;

/// Neighbours with the same backlog share a topic.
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
    /// The service has 50 workers and a queue, and calls time out after 100 ms.
    Overloaded,
    /// As slow, and one record in a hundred, with a key of its own, fails for good.
    Failing,
    /// Each call takes 1 ms, and there are only as many keys as calls at once.
    Fast,
    /// As slow, at a steady rate, while one key in a hundred fails for good.
    BadKeys,
    /// As far, with a round trip of 5 ms.
    #[serde(rename = "far-5ms")]
    #[value(name = "far-5ms")]
    Far5Ms,
    /// As no-op, on 100,000 records of 1 kB, with a round trip of 50 ms to the broker.
    Far,
    /// As far, with a round trip of 200 ms.
    #[serde(rename = "far-200ms")]
    #[value(name = "far-200ms")]
    Far200Ms,
    /// As no-op, to the end of ten times the records.
    #[serde(rename = "no-op-10x")]
    #[value(name = "no-op-10x")]
    NoOp10x,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Subject {
    /// A bare poll loop for no-op and far; otherwise the same calls from memory, without Kafka.
    Limit,
    /// The bare poll loop, with as small a prefetch as the library's.
    LimitSmallPrefetch,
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
                LimitSmallPrefetch,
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
            Self::Overloaded | Self::Failing | Self::Far5Ms | Self::Far | Self::Far200Ms => {
                &[Limit, KafkaRetry, FranzGo]
            }
        }
    }

    pub(crate) fn rounds(self, subject: Subject, usual: u32) -> u32 {
        match (self, subject) {
            // More rounds would not change what these show: memory, or a gap of several times.
            (Self::NoOp10x, _) | (_, Subject::ParallelConsumer) => 1,
            (_, Subject::SpringKafka) if self.call_ms() > 0 => 1,
            // It competes with the broker for the cores, so its rate varies most.
            (Self::NoOp, _) if !subject.is_peer() => usual.saturating_mul(3),
            _ => usual,
        }
    }

    pub(crate) fn call_ms(self) -> u64 {
        match self {
            Self::Fast => 1,
            Self::Slow | Self::Flaky | Self::Overloaded | Self::Failing | Self::BadKeys => 10,
            _ => 0,
        }
    }

    pub(crate) fn round_trip(self) -> Option<Duration> {
        let millis = match self {
            Self::Far5Ms => 5,
            Self::Far => 50,
            Self::Far200Ms => 200,
            _ => return None,
        };
        Some(Duration::from_millis(millis))
    }

    /// Where the usual backlog has so many records.
    pub(crate) fn content(self, records: u64) -> Content {
        let (records, value_bytes) = match self {
            Self::BadKeys => (i64::MAX as u64, 100),
            Self::NoOp10x => (records * 10, 100),
            _ if self.round_trip().is_some() => (100_000, 1000),
            _ => (records, 100),
        };
        Content {
            records,
            value_bytes,
            keys: if self == Self::Fast { 1000 } else { 10_000 },
            has_lone_bad_records: self == Self::Failing,
        }
    }
}

/// What a topic holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Content {
    pub(crate) records: u64,
    pub(crate) value_bytes: usize,
    /// Record `n` has the key `n % keys`, so each key's next record is known.
    pub(crate) keys: u64,
    /// Whether each bad record has a key of its own instead.
    pub(crate) has_lone_bad_records: bool,
}

/// Whether the record fails for good, in a workload that has such records.
pub(crate) fn is_bad(number: u64) -> bool {
    number.is_multiple_of(100)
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
    /// Records arrive during the run, and latency is measured.
    pub(crate) steady: bool,
    /// One record in a hundred fails for good. The Java peers go by `steady`.
    pub(crate) has_bad_records: bool,
    pub(crate) overload: Option<Overload>,
    pub(crate) keys: u64,
    pub(crate) concurrency: usize,
    pub(crate) backoff_ms: u64,
}

/// A service whose workers serve a queue, and also finish the calls whose caller has gone.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Overload {
    pub(crate) workers: u32,
    /// A call beyond so many that wait is refused at once.
    pub(crate) queue: u32,
    pub(crate) timeout_ms: u64,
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
