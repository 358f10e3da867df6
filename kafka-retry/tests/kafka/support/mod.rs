mod broker;
pub(crate) mod child;
mod cluster;
mod member;
mod process;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use broker::Broker;
pub(crate) use cluster::{Cluster, Protocol};
use kafka_retry::{Error, Record};
pub(crate) use member::Member;
pub(crate) use process::{Deliveries, Process};
use rdkafka::error::RDKafkaErrorCode;

/// Generous, since only a failing test waits this long.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(ms(20));
    }
}

/// A fault that lasts from the start until the test cures it.
#[derive(Clone, Default)]
pub(crate) struct Fault(Arc<AtomicBool>);

impl Fault {
    pub(crate) fn lasts(&self) -> bool {
        !self.0.load(SeqCst)
    }

    pub(crate) fn cure(&self) {
        self.0.store(true, SeqCst);
    }
}

/// Runs the cases side by side, since each mostly waits.
pub(crate) fn for_each<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

/// The records that a handler has noted, in the order in which it did.
#[derive(Clone, Default)]
pub(crate) struct Ledger(Arc<Mutex<Vec<Record>>>);

impl Ledger {
    pub(crate) fn note(&self, record: &Record) {
        self.0.lock().unwrap().push(record.clone());
    }

    pub(crate) fn records(&self) -> Vec<Record> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// The records' numbers, sorted, with any duplicates.
    pub(crate) fn numbers(&self) -> Vec<usize> {
        let mut numbers: Vec<usize> = self.records().iter().map(number).collect();
        numbers.sort_unstable();
        numbers
    }

    #[track_caller]
    pub(crate) fn wait_for(&self, count: usize) {
        wait_until(&format!("{count} records are noted"), || {
            self.len() >= count
        });
    }

    #[track_caller]
    pub(crate) fn assert_in_key_order(&self) {
        let mut last = std::collections::HashMap::new();
        for record in self.records() {
            let before = last.insert(record.key().map(<[u8]>::to_vec), number(&record));
            assert!(
                before < Some(number(&record)),
                "{record:?} came after {before:?}"
            );
        }
    }
}

/// The number that `Cluster::produce` gave a record as its value.
pub(crate) fn number(record: &Record) -> usize {
    child::leading_number(record.value()) as usize
}

pub(crate) fn all(numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
    numbers.into_iter().collect()
}

/// A field of a log line. Its value must have no space.
#[track_caller]
pub(crate) fn field<'a>(line: &'a str, name: &str) -> &'a str {
    let value = line
        .split_whitespace()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value
        .unwrap_or_else(|| panic!("no {name} in {line}"))
        .trim_matches('"')
}

#[track_caller]
pub(crate) fn kafka_code(error: &Error) -> RDKafkaErrorCode {
    match error {
        Error::Kafka { code, .. } => *code,
        other => panic!("not from Kafka: {other}"),
    }
}
