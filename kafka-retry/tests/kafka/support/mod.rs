mod broker;
mod cluster;
mod member;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub(crate) use broker::Broker;
pub(crate) use cluster::{Cluster, Protocol};
use kafka_retry::Record;
pub(crate) use member::Member;

/// Generous, since only a failing test waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(ms(20));
    }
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
    str::from_utf8(record.value().unwrap())
        .unwrap()
        .parse()
        .unwrap()
}

pub(crate) fn all(numbers: impl IntoIterator<Item = usize>) -> Vec<usize> {
    numbers.into_iter().collect()
}
