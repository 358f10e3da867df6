//! The handler of every Rust subject. `Handler.java` and `handler.go` are the same for the peers.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Sender;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use crate::plan::{Overload, Trial, is_bad};

/// A record's value starts with its number and the time when it was sent.
pub(crate) fn value(number: u64, bytes: usize) -> Vec<u8> {
    let mut value = vec![b'.'; bytes];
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

/// Each step needs the one before, so no compiler can do a chain of them faster than another.
fn mix(bits: u64) -> u64 {
    (bits ^ (bits >> 32)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// Whether a call fails follows from the record and the attempt, so all subjects make the same calls.
fn fails(number: u64, attempt: u64, percent: u64) -> bool {
    (mix(mix(number * 64 + attempt)) >> 33) % 100 < percent
}

/// A subject that keeps key order never has two threads at one of these.
struct Key {
    next: AtomicU64,
    attempt: AtomicU64,
}

/// For one pass over the topic.
pub(crate) struct Handler {
    trial: Trial,
    keys: Vec<Key>,
    has_begun: AtomicBool,
    unfinished_keys: AtomicU64,
    faults: AtomicU64,
    latencies: Mutex<Vec<u64>>,
    /// When the overloaded service will have answered all that it has been asked.
    queue_end: Mutex<Instant>,
    /// Told of the first call, and then of the topic's last record.
    progress: Sender<()>,
}

impl Handler {
    pub(crate) fn new(trial: &Trial, progress: Sender<()>) -> Self {
        let key = |first: u64| Key {
            next: first.into(),
            attempt: 0.into(),
        };
        let can_finish = |key: &u64| !(trial.has_bad_records && is_bad(*key));
        let keys_to_finish = (0..trial.keys.min(trial.records)).filter(can_finish);
        Self {
            trial: trial.clone(),
            keys: (0..trial.keys).map(key).collect(),
            has_begun: false.into(),
            unfinished_keys: (keys_to_finish.count() as u64).into(),
            faults: 0.into(),
            latencies: Mutex::default(),
            queue_end: Instant::now().into(),
            progress,
        }
    }

    /// Says whether the call succeeded.
    pub(crate) async fn call(&self, value: &[u8]) -> bool {
        if let Some(overload) = self.trial.overload {
            match self.enqueue(overload) {
                Some(answered_at) => tokio::time::sleep_until(answered_at.into()).await,
                None => return false,
            }
        } else if self.trial.call_ms > 0 {
            tokio::time::sleep(Duration::from_millis(self.trial.call_ms)).await;
        }
        self.answer(value)
    }

    /// Says when the call will be answered, unless the queue is full.
    fn enqueue(&self, overload: Overload) -> Option<Instant> {
        let call = Duration::from_millis(self.trial.call_ms);
        let (unqueued, spacing) = (Instant::now() + call, call / overload.workers);
        let mut queue_end = self
            .queue_end
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let answered_at = unqueued.max(*queue_end + spacing);
        (answered_at <= unqueued + spacing * overload.queue).then(|| {
            *queue_end = answered_at;
            answered_at
        })
    }

    /// The end of a call, and all of one that does not wait.
    pub(crate) fn answer(&self, value: &[u8]) -> bool {
        if !self.has_begun.load(Relaxed) && !self.has_begun.swap(true, Relaxed) {
            let _ = self.progress.send(());
        }
        let (trial, number) = (&self.trial, field(value, 0));
        if trial.cpu_steps > 0 {
            std::hint::black_box((0..trial.cpu_steps).fold(number, |bits, _| mix(bits)));
        }
        if trial.has_bad_records && is_bad(number) {
            return false;
        }
        let key = &self.keys[(number % trial.keys) as usize];
        if number != key.next.load(Relaxed) {
            self.faults.fetch_add(1, Relaxed);
        }
        let attempt = key.attempt.load(Relaxed);
        if trial.failure_percent > 0 && fails(number, attempt, trial.failure_percent) {
            key.attempt.store(attempt + 1, Relaxed);
            return false;
        }
        let next = number.saturating_add(trial.keys);
        key.next.store(next, Relaxed);
        key.attempt.store(0, Relaxed);
        if trial.steady {
            let latency = unix_micros().saturating_sub(field(value, 1));
            self.latencies_in_micros().push(latency);
        }
        if next >= trial.records && self.unfinished_keys.fetch_sub(1, Relaxed) == 1 {
            let _ = self.progress.send(());
        }
        true
    }

    /// Summed from the keys, since a shared counter would slow the subjects that have many threads.
    pub(crate) fn handled(&self) -> u64 {
        let of_key = |key: &Key| key.next.load(Relaxed) / self.trial.keys;
        self.keys.iter().map(of_key).sum()
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.unfinished_keys.load(Relaxed) == 0
    }

    pub(crate) fn faults(&self) -> u64 {
        self.faults.load(Relaxed)
    }

    pub(crate) fn latencies_in_micros(&self) -> MutexGuard<'_, Vec<u64>> {
        self.latencies
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Subject;

    fn after(numbers: &[u64]) -> Handler {
        let trial = Trial {
            subject: Subject::Limit,
            bootstrap_server: String::new(),
            topic: String::new(),
            group: String::new(),
            records: 6,
            seconds: 1.0,
            warm_up_seconds: 0.0,
            whole_topic: false,
            call_ms: 0,
            cpu_steps: 0,
            failure_percent: 0,
            steady: false,
            has_bad_records: false,
            overload: None,
            keys: 2,
            concurrency: 1,
            backoff_ms: 0,
        };
        let handler = Handler::new(&trial, std::sync::mpsc::channel().0);
        numbers
            .iter()
            .for_each(|number| assert!(handler.answer(&value(*number, 100))));
        handler
    }

    #[test]
    fn a_skipped_repeated_or_reordered_record_is_a_fault() {
        assert_eq!(after(&[1, 0, 2, 4, 3, 5]).faults(), 0);
        assert_eq!(after(&[0, 1, 4]).faults(), 1);
        assert_eq!(after(&[0, 1, 1]).faults(), 1);
        assert_eq!(after(&[2, 0]).faults(), 2);
    }

    #[test]
    fn a_pass_is_finished_by_the_last_record_of_the_last_key() {
        let (most, all) = (after(&[1, 0, 3, 5, 2]), after(&[1, 0, 3, 5, 2, 4]));
        assert_eq!((most.handled(), most.is_finished()), (5, false));
        assert_eq!((all.handled(), all.is_finished()), (6, true));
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
