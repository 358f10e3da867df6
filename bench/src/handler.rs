//! The handler of every Rust subject. `Handler.java` is the same for the peers.

use std::cell::{Cell, OnceCell, RefCell};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tokio::sync::Notify;

use crate::plan::{Measurement, Trial, VALUE_BYTES};

/// A record's value starts with its number and the time when it was sent.
pub(crate) fn value(number: u64) -> [u8; VALUE_BYTES] {
    let mut value = [b'.'; VALUE_BYTES];
    value[..8].copy_from_slice(&number.to_be_bytes());
    value[8..16].copy_from_slice(&unix_micros().to_be_bytes());
    value
}

fn field(value: &[u8], index: usize) -> u64 {
    value
        .as_chunks()
        .0
        .get(index)
        .map_or(u64::MAX, |bytes| u64::from_be_bytes(*bytes))
}

fn unix_micros() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64
}

/// Whether a call fails follows from the record and the attempt, so all subjects make the same calls.
pub(crate) fn fails(number: u64, attempt: u64, percent: u64) -> bool {
    let mixed = (number * 64 + attempt).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ (mixed >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 33) % 100 < percent
}

#[derive(Clone, Copy)]
struct Key {
    next: u64,
    attempt: u64,
}

#[derive(Clone, Copy)]
struct Mark {
    at: Instant,
    cpu_seconds: f64,
    handled: u64,
}

pub(crate) struct Handler<'a> {
    trial: &'a Trial,
    keys: Vec<Cell<Key>>,
    handled: Cell<u64>,
    faults: Cell<u64>,
    latencies: RefCell<Vec<u64>>,
    began: OnceCell<Mark>,
    ended: OnceCell<Mark>,
    progress: Notify,
}

impl<'a> Handler<'a> {
    pub(crate) fn new(trial: &'a Trial) -> Self {
        Self {
            trial,
            keys: (0..trial.keys)
                .map(|next| Cell::new(Key { next, attempt: 0 }))
                .collect(),
            handled: Cell::new(0),
            faults: Cell::new(0),
            latencies: RefCell::default(),
            began: OnceCell::new(),
            ended: OnceCell::new(),
            progress: Notify::new(),
        }
    }

    /// Says whether the call succeeded.
    pub(crate) async fn call(&self, value: &[u8]) -> bool {
        if self.trial.call_ms > 0 {
            self.begin();
            tokio::time::sleep(Duration::from_millis(self.trial.call_ms)).await;
        }
        self.answer(value)
    }

    /// The end of a call, and all of one that takes no time.
    pub(crate) fn answer(&self, value: &[u8]) -> bool {
        self.begin();
        let number = field(value, 0);
        let index = number % self.trial.keys;
        let key = &self.keys[index as usize];
        let Key { next, attempt } = key.get();
        if number != next {
            self.faults.update(|faults| faults + 1);
        }
        let percent = self.trial.failure_percent;
        if (percent > 0 && fails(number, attempt, percent))
            || (self.trial.steady && index.is_multiple_of(100))
        {
            key.set(Key {
                next,
                attempt: attempt + 1,
            });
            return false;
        }
        key.set(Key {
            next: number.wrapping_add(self.trial.keys),
            attempt: 0,
        });
        if self.trial.steady {
            self.latencies
                .borrow_mut()
                .push(unix_micros().saturating_sub(field(value, 1)));
        }
        self.count();
        true
    }

    pub(crate) fn begin(&self) {
        self.began.get_or_init(|| self.mark());
    }

    pub(crate) fn count(&self) {
        self.handled.update(|handled| handled + 1);
        if self.handled.get() == self.trial.records {
            self.ended.get_or_init(|| self.mark());
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.ended.get().is_some()
    }

    fn mark(&self) -> Mark {
        self.progress.notify_one();
        Mark {
            at: Instant::now(),
            cpu_seconds: cpu_seconds().unwrap_or(f64::NAN),
            handled: self.handled.get(),
        }
    }

    /// Waits until all records are handled or the time is up.
    pub(crate) async fn measure(&self) -> Result<Measurement> {
        let first_call = tokio::time::timeout(Duration::from_secs(60), self.progress.notified());
        first_call.await.context("no record came within a minute")?;
        let mut began = *self.began.get().context("no record came")?;
        if self.trial.steady {
            tokio::time::sleep(Duration::from_secs_f64(self.trial.warm_up_seconds)).await;
            self.latencies.take();
            began = self.mark();
        }
        let deadline = began.at + Duration::from_secs_f64(self.trial.limit_seconds);
        while !self.is_done()
            && tokio::time::timeout_at(deadline.into(), self.progress.notified())
                .await
                .is_ok()
        {}
        let ended = *self.ended.get_or_init(|| self.mark());

        let mut latencies = self.latencies.take();
        latencies.sort_unstable();
        Ok(Measurement {
            records: ended.handled - began.handled,
            seconds: (ended.at - began.at).as_secs_f64(),
            cpu_seconds: ended.cpu_seconds - began.cpu_seconds,
            peak_rss_mb: peak_rss_mb().context("the benchmark needs Linux's /proc")?,
            p99_ms: latencies
                .get(latencies.len() * 99 / 100)
                .map(|micros| *micros as f64 / 1000.0),
            faults: self.faults.get(),
        })
    }
}

/// User and system time of all threads. Linux gives it in hundredths of a second.
fn cpu_seconds() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(
        ticks
            .map(|ticks| ticks.parse::<f64>().ok())
            .sum::<Option<f64>>()?
            / 100.0,
    )
}

fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status
        .split_once("VmHWM:")?
        .1
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Subject;

    fn faults_in(numbers: &[u64]) -> u64 {
        let trial = Trial {
            subject: Subject::Limit,
            bootstrap_server: String::new(),
            topic: String::new(),
            group: String::new(),
            records: 6,
            limit_seconds: 1.0,
            warm_up_seconds: 0.0,
            call_ms: 0,
            failure_percent: 0,
            steady: false,
            keys: 2,
            concurrency: 1,
            backoff_ms: 0,
        };
        let handler = Handler::new(&trial);
        numbers
            .iter()
            .for_each(|number| assert!(handler.answer(&value(*number))));
        handler.faults.get()
    }

    #[test]
    fn a_skipped_repeated_or_reordered_record_is_a_fault() {
        assert_eq!(faults_in(&[1, 0, 2, 4, 3, 5]), 0);
        assert_eq!(faults_in(&[0, 1, 4]), 1);
        assert_eq!(faults_in(&[0, 1, 1]), 1);
        assert_eq!(faults_in(&[2, 0]), 2);
    }

    #[test]
    fn a_tenth_of_the_calls_fail_whatever_the_attempt_before() {
        let first: Vec<u64> = (0..1_000_000)
            .filter(|number| fails(*number, 0, 10))
            .collect();
        let second = first.iter().filter(|number| fails(**number, 1, 10)).count();
        assert!((99_000..101_000).contains(&first.len()), "{}", first.len());
        assert!((9_500..10_500).contains(&second), "{second}");
    }
}
