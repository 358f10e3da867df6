//! A service, its traffic and the consumer's settings, made from a seed. Times are in seconds.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::failure::FailureKind::{self, Permanent, Retry, Throttled, Unavailable};
use crate::policy::{Backoff, GiveUp, Load, Ordering, Policy};

#[derive(Clone, Copy, Debug)]
pub(super) enum Capacity {
    Unlimited,
    /// Calls a second, and how many may come at once.
    TokenBucket(f64, f64),
    /// Calls in each second of the clock.
    FixedWindow(f64),
    /// With a queue of any length, which also serves the calls whose caller has gone.
    Workers(usize),
}

/// Every call fails for a while.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) during: Range<f64>,
    pub(super) kind: FailureKind,
    pub(super) hangs: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) seed: u64,
    pub(super) records_per_second: f64,
    pub(super) keys: usize,
    pub(super) latency: f64,
    /// How far the latency varies, as a share of it.
    pub(super) spread: f64,
    pub(super) timeout: f64,
    /// A handler that has a timeout of its own reports it like any other failure.
    pub(super) timeouts_as: FailureKind,
    pub(super) capacity: Capacity,
    /// When the capacity changes, and by what factor.
    pub(super) change: (f64, f64),
    pub(super) refusal: FailureKind,
    pub(super) retry_after: Option<f64>,
    pub(super) random_failures: (f64, FailureKind),
    /// Their share, how many come in a run, and what they are answered.
    pub(super) bad_records: (f64, usize, FailureKind),
    pub(super) bad_keys: f64,
    pub(super) faults: Vec<Fault>,
    pub(super) concurrency: usize,
    pub(super) max_attempts: Option<u32>,
    pub(super) max_calls_per_second: Option<f64>,
    pub(super) max_backoff: f64,
    pub(super) batch_size: usize,
    /// Useful work and waste are counted from this time on, for so long.
    pub(super) settled_at: f64,
    pub(super) window: f64,
}

/// Evenly spread over the orders of magnitude.
fn between(random: &mut Rng, low: f64, high: f64) -> f64 {
    low * (high / low).powf(random.f64())
}

fn sometimes<T>(random: &mut Rng, one_in: u8, make: impl FnOnce(&mut Rng) -> T) -> Option<T> {
    (random.u8(..one_in) == 0).then(|| make(random))
}

impl Case {
    pub(super) fn plain() -> Self {
        Self {
            seed: 0,
            records_per_second: 100.0,
            keys: 10_000,
            latency: 0.01,
            spread: 1.0,
            timeout: 5.0,
            timeouts_as: FailureKind::Timeout,
            capacity: Capacity::Unlimited,
            change: (0.0, 1.0),
            refusal: Throttled,
            retry_after: None,
            random_failures: (0.0, Retry),
            bad_records: (0.0, 1, Retry),
            bad_keys: 0.0,
            faults: Vec::new(),
            concurrency: 64,
            max_attempts: None,
            max_calls_per_second: None,
            max_backoff: 10.0,
            batch_size: 1,
            settled_at: 30.0,
            window: 60.0,
        }
    }

    pub(super) fn generate(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let kind = |random: &mut Rng, kinds: usize| {
            [Retry, Unavailable, Throttled, Permanent][random.usize(..kinds)]
        };
        let (records_per_second, latency) =
            (between(random, 1.0, 1e4), between(random, 0.001, 1.0));
        let rate = between(random, 10.0, 2000.0).round();
        let mut case = Self {
            seed,
            records_per_second,
            keys: between(random, 1.0, 1e4) as usize,
            latency,
            timeout: (latency * between(random, 4.0, 20.0)).max(0.1),
            capacity: match random.u8(..6) {
                0 => Capacity::TokenBucket(rate, between(random, 2.0, rate)),
                1 => Capacity::FixedWindow(rate),
                2 | 3 => Capacity::Workers(between(random, 2.0, 64.0) as usize),
                _ => Capacity::Unlimited,
            },
            refusal: kind(random, 4),
            retry_after: sometimes(random, 3, |_| 1.0),
            random_failures: (
                sometimes(random, 3, |it| it.f64() * 0.9).unwrap_or(0.0),
                kind(random, 3),
            ),
            bad_records: (
                sometimes(random, 3, |it| between(it, 0.001, 0.9)).unwrap_or(0.0),
                sometimes(random, 2, |it| between(it, 2.0, 1000.0) as usize).unwrap_or(1),
                kind(random, 4),
            ),
            bad_keys: sometimes(random, 4, |it| it.f64() * 0.9).unwrap_or(0.0),
            concurrency: sometimes(random, 3, |it| between(it, 1.0, 256.0) as usize).unwrap_or(64),
            max_attempts: sometimes(random, 2, |it| it.u32(1..10)),
            max_calls_per_second: sometimes(random, 8, |it| between(it, 5.0, 2000.0)),
            max_backoff: between(random, 0.2, 10.0),
            batch_size: sometimes(random, 4, |it| between(it, 2.0, 100.0) as usize).unwrap_or(1),
            ..Self::plain()
        };

        // A service may throttle some keys alone, but that makes no single record bad.
        if case.bad_records.2 == Throttled {
            case.bad_records.0 = 0.0;
        }

        let mut now = 0.0;
        for _ in 0..random.usize(..3) {
            let start = now + between(random, 0.5, 30.0);
            now = start + between(random, 0.1, 100.0);
            let (kind, hangs) = (kind(random, 4), random.u8(..5) == 0);
            let kind = if hangs { FailureKind::Timeout } else { kind };
            let during = start..now;
            case.faults.push(Fault {
                during,
                kind,
                hangs,
            });
        }
        if let Some(factor) = sometimes(random, 3, |it| if it.bool() { 2.0 } else { 0.5 }) {
            now += 30.0;
            case.change = (now, factor);
        }
        if random.bool() {
            case.timeouts_as = Retry;
        }
        // Where calls are rare, it takes longer to learn from them, and to measure.
        let rate = case.rough_successes_per_second();
        (case.settled_at, case.window) = (
            now + f64::max(30.0, 1000.0 / rate),
            f64::max(30.0, 3000.0 / rate),
        );
        case
    }

    fn rough_successes_per_second(&self) -> f64 {
        let calls = (1.0 - self.random_failures.0).recip();
        let backoff = |n: i32| (0.05 * 2f64.powi(n)).min(self.max_backoff);
        let by_chance: f64 = (1..50)
            .map(|n| self.random_failures.0.powi(n) * backoff(n))
            .sum();
        let of_bad: f64 = (1..self.attempts_of_bad().unwrap_or(0) as i32)
            .map(backoff)
            .sum();
        let by_keys = self.keys as f64
            / (self.latency * calls + by_chance + self.bad_records.0 * of_bad * calls);
        let (rate, workers) = self.ceilings(self.change.0);
        let healthy = (1.0 - self.bad_keys) * (1.0 - self.bad_records.0);
        (rate.min(workers as f64 / self.latency) / calls)
            .min(by_keys)
            .min(self.records_per_second)
            * healthy
    }

    /// The calls a second and at once that the service and the settings allow at this time.
    pub(super) fn ceilings(&self, now: f64) -> (f64, usize) {
        let (rate, workers) = match self.capacity_at(now) {
            Capacity::TokenBucket(rate, _) | Capacity::FixedWindow(rate) => (rate, usize::MAX),
            Capacity::Workers(workers) => (f64::INFINITY, workers),
            Capacity::Unlimited => (f64::INFINITY, usize::MAX),
        };
        let own = self.max_calls_per_second.unwrap_or(f64::INFINITY);
        (rate.min(own), workers.min(self.concurrency))
    }

    pub(super) fn capacity_at(&self, now: f64) -> Capacity {
        let factor = if now >= self.change.0 {
            self.change.1
        } else {
            1.0
        };
        match self.capacity {
            Capacity::TokenBucket(rate, burst) => Capacity::TokenBucket(rate * factor, burst),
            Capacity::FixedWindow(rate) => Capacity::FixedWindow((rate * factor).ceil()),
            Capacity::Workers(workers) => Capacity::Workers((workers as f64 * factor) as usize),
            Capacity::Unlimited => Capacity::Unlimited,
        }
    }

    pub(super) fn policy(&self) -> Policy {
        Policy {
            ordering: Ordering::Key,
            concurrency: self.concurrency,
            max_attempts: self.max_attempts,
            max_calls_per_second: self.max_calls_per_second,
            backoff: Backoff {
                initial: Duration::from_millis(100),
                max: Duration::from_secs_f64(self.max_backoff),
            },
            give_up: GiveUp::Discard,
            buffer: Load {
                records: usize::MAX,
                bytes: usize::MAX,
            },
            max_batch_size: self.batch_size,
            ..Policy::default()
        }
    }

    /// From 0 to 1, and the same whenever it is asked for these numbers.
    pub(super) fn chance(&self, numbers: [u64; 3]) -> f64 {
        let bytes = numbers.map(u64::to_le_bytes);
        xxhash_rust::xxh3::xxh3_64_with_seed(bytes.as_flattened(), self.seed) as f64
            / u64::MAX as f64
    }

    pub(super) fn is_bad(&self, record: usize) -> bool {
        let (share, run, _) = self.bad_records;
        self.chance([0, (record / run) as u64, 0]) < share
            || self.chance([1, (record % self.keys) as u64, 0]) < self.bad_keys
    }

    /// How many calls it takes to give a bad record up.
    pub(super) fn attempts_of_bad(&self) -> Option<u32> {
        match self.bad_records.2 {
            Permanent => Some(1),
            Throttled => None,
            Unavailable => self.max_attempts.map(|max| max.max(3)),
            _ => self.max_attempts,
        }
    }

    /// Whether a record has failed far more often than a healthy one does.
    pub(super) fn is_long(&self, failures: u32) -> bool {
        f64::from(failures) * (1.0 - self.random_failures.0) > 12.0
    }

    /// Whether a call that begins with this record fails at random, if it has failed so often.
    pub(super) fn fails_by_chance(&self, record: usize, failures: u32) -> bool {
        self.chance([2, record as u64, failures.into()]) < self.random_failures.0
    }
}
