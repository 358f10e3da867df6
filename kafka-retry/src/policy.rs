//! The rules that the engine follows, as the builder has set them.

use std::ops::{AddAssign, SubAssign};
use std::time::Duration;

/// Stands in for any longer duration, so that adding one to an instant cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The unit in which the buffer is spent: see `engine/buffer.rs`.
pub(crate) const QUARTER: f64 = 0.25;

/// Which records are handled one after another, in the order of their offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ordering {
    /// Records of one partition with the same key. Records without a key are unordered.
    #[default]
    Key,
    /// All records of one partition.
    Partition,
    /// None: every record may start as soon as a worker is free.
    None,
}

/// What becomes of a record that is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GiveUp {
    Stop,
    Discard,
    DeadLetter,
}

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) ordering: Ordering,
    pub(crate) concurrency: usize,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) max_calls_per_second: Option<f64>,
    pub(crate) attempt_timeout: Duration,
    pub(crate) backoff: Backoff,
    pub(crate) breaker: bool,
    pub(crate) failures_to_open: u32,
    pub(crate) keys_to_open: usize,
    pub(crate) give_up: GiveUp,
    pub(crate) buffer: Load,
    /// 1 for a handler that takes one record.
    pub(crate) max_batch_size: usize,
    pub(crate) max_batch_wait: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            ordering: Ordering::Key,
            concurrency: 64,
            max_attempts: None,
            max_age: None,
            max_calls_per_second: None,
            attempt_timeout: Duration::from_secs(60),
            backoff: Backoff {
                initial: Duration::from_millis(100),
                max: Duration::from_secs(10),
            },
            breaker: true,
            // A service that fails three calls in four gives such a run once in 100,000 tries.
            failures_to_open: 40,
            // Fewer keys than this may simply be bad ones.
            keys_to_open: 5,
            give_up: GiveUp::Stop,
            buffer: Load {
                records: 100_000,
                bytes: 32 << 20,
            },
            max_batch_size: 1,
            max_batch_wait: Duration::ZERO,
        }
    }
}

/// Capped exponential backoff with jitter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) initial: Duration,
    pub(crate) max: Duration,
}

impl Backoff {
    /// The wait after the given number of failures. Jitter keeps records that failed together from
    /// coming back together, at the cap too.
    pub(crate) fn delay(self, failures: u32, random: &mut fastrand::Rng) -> Duration {
        // 2^64 ns is beyond any cap, and a finite factor keeps a zero backoff at zero.
        let factor = 2f64.powi(failures.saturating_sub(1).min(64) as i32);
        let max = self.max.as_secs_f64();
        let nominal = (self.initial.as_secs_f64() * factor).min(max);
        let (low, high) = (nominal * 0.75, (nominal * 1.25).min(max));
        Duration::try_from_secs_f64(low + (high - low) * random.f64())
            .map_or(self.max, |delay| delay.min(self.max))
    }
}

/// An amount of records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) records: usize,
    pub(crate) bytes: usize,
}

impl Load {
    pub(crate) const UNLIMITED: Self = Self {
        records: usize::MAX,
        bytes: usize::MAX,
    };

    /// Rounded up, and nothing if the share is negative.
    pub(crate) fn part(self, share: f64) -> Self {
        Self {
            records: (self.records as f64 * share).ceil() as usize,
            bytes: (self.bytes as f64 * share).ceil() as usize,
        }
    }

    /// The larger by each measure.
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            records: self.records.max(other.records),
            bytes: self.bytes.max(other.bytes),
        }
    }

    /// Whether some of `limit` is left, by both measures.
    pub(crate) fn is_below(self, limit: Self) -> bool {
        self.records < limit.records && self.bytes < limit.bytes
    }

    /// How much of `limit` this is, by whichever measure gives more.
    pub(crate) fn share_of(self, limit: Self) -> f64 {
        (self.records as f64 / limit.records as f64).max(self.bytes as f64 / limit.bytes as f64)
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.records -= other.records;
        self.bytes -= other.bytes;
    }
}
