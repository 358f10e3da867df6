//! The simulation's picture of a partition, kept apart from anything that the engine believes.

use fastrand::Rng;
use rdkafka::Timestamp;

use crate::Ordering;
use crate::engine::{Checkpoint, Commit};
use crate::record::{BatchBuilder, Fetched};

pub(super) struct Logged {
    pub(super) offset: i64,
    key: Option<[u8; 1]>,
    value_len: usize,
    leader_epoch: i32,
    timestamp: i64,
    /// Finished, as far as the present or next owner has to know.
    pub(super) is_done: bool,
    /// Started by the present owner.
    pub(super) is_tried: bool,
}

pub(super) const MAX_RECORD_BYTES: usize = 41;

impl Logged {
    pub(super) fn add_to(&self, batch: &mut BatchBuilder) {
        let fetched = Fetched {
            offset: self.offset,
            timestamp: Timestamp::CreateTime(self.timestamp),
            leader_epoch: self.leader_epoch,
            key: self.key.as_ref().map(|key| &key[..]),
            value: Some(&[0; MAX_RECORD_BYTES][..self.value_len]),
        };
        batch.push(fetched, []);
    }
}

#[derive(Default)]
pub(super) struct Log {
    pub(super) records: Vec<Logged>,
    /// Beyond the last record if a gap follows it.
    pub(super) end: i64,
    pub(super) commit: Option<Commit>,
    leader_epoch: i32,
}

impl Log {
    pub(super) fn append(&mut self, count: usize, keys: u8, random: &mut Rng) {
        for _ in 0..count {
            self.records.push(Logged {
                offset: self.end,
                key: (random.u8(..10) > 0).then(|| [random.u8(..keys)]),
                value_len: random.usize(..MAX_RECORD_BYTES),
                leader_epoch: self.leader_epoch,
                timestamp: random.i64(0..1000),
                is_done: false,
                is_tried: false,
            });
            self.end += if random.u8(..5) == 0 {
                random.i64(2..5)
            } else {
                1
            };
        }
    }

    /// An unclean election: beyond some point after the commit, other records take the offsets.
    pub(super) fn rewrite_tail(&mut self, keys: u8, random: &mut Rng) {
        self.end = random.i64(self.committed_offset()..=self.end);
        self.records.retain(|record| record.offset < self.end);
        self.leader_epoch += 1;
        self.append(random.usize(1..6), keys, random);
    }

    pub(super) fn committed_offset(&self) -> i64 {
        self.commit.as_ref().map_or(0, |commit| commit.offset)
    }

    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let Commit {
            offset, metadata, ..
        } = self.commit.as_ref()?;
        Some(Checkpoint::decode(*offset, metadata.as_bytes()).unwrap_or(Checkpoint::at(*offset)))
    }

    pub(super) fn index_of(&self, offset: i64) -> usize {
        self.records
            .partition_point(|record| record.offset < offset)
    }

    /// Promise 1: a commit never moves back, and vouches only for finished records.
    pub(super) fn accept(&mut self, commit: Commit) {
        assert!(
            commit.offset >= self.committed_offset(),
            "the commit moved back"
        );
        self.commit = Some(commit);
        let checkpoint = self.checkpoint();
        for record in self
            .records
            .iter()
            .filter(|record| covers(checkpoint.as_ref(), record))
        {
            assert!(
                record.is_done,
                "the commit passed unfinished offset {}",
                record.offset
            );
        }
    }

    /// After an unclean end, only what the commit vouches for may not be repeated.
    pub(super) fn fall_back_to_commit(&mut self) {
        let checkpoint = self.checkpoint();
        for record in &mut self.records {
            record.is_done = covers(checkpoint.as_ref(), record);
        }
    }

    /// Whether an earlier record that must go first is unfinished.
    pub(super) fn is_blocked(&self, index: usize, ordering: Ordering) -> bool {
        let key = self.records[index].key;
        let mut earlier = self.records[..index]
            .iter()
            .filter(|record| !record.is_done);
        match ordering {
            Ordering::Key => key.is_some() && earlier.any(|record| record.key == key),
            Ordering::Partition => earlier.next().is_some(),
            Ordering::None => false,
        }
    }
}

fn covers(checkpoint: Option<&Checkpoint>, record: &Logged) -> bool {
    checkpoint.is_some_and(|checkpoint| {
        let is_in_range = checkpoint
            .finished
            .iter()
            .any(|range| range.contains(&record.offset));
        record.offset < checkpoint.offset
            || (is_in_range && record.leader_epoch <= checkpoint.horizon.leader_epoch)
    })
}
