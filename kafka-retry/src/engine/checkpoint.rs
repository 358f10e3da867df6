//! A partition's progress: what the next owner may skip.

use std::ops::Range;

use crate::block::Entry;

/// With this many bits, a thousand stuck keys among a billion have a twin once in 280 times.
pub(super) const MAX_HASH_BITS: u32 = 48;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// Everything before this offset is finished.
    pub(crate) offset: i64,
    /// What is finished beyond it, but for the marked keys: ascending, none empty, none touching
    /// the next.
    pub(crate) finished: Vec<Range<i64>>,
    /// Ascending by offset.
    pub(crate) marks: Vec<KeyMark>,
    /// How many leading bits of each mark's hash are known.
    pub(crate) hash_bits: u32,
    pub(crate) horizon: Horizon,
}

/// Says that a key's records are unfinished from some offset on, however many they are.
///
/// The record at that offset shows which key is meant, so the hash is needed only if retention or
/// compaction has deleted that record. That is why a hash may be cut short to save room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KeyMark {
    pub(crate) offset: i64,
    pub(crate) anchor: Anchor,
    pub(crate) hash: u64,
}

/// What lies at a mark's offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Anchor {
    /// The key's first unfinished record.
    Unfinished = 1,
    /// A record of the key. The mark speaks only of those after it.
    Passed = 2,
    /// Nothing that is known: any key that fits the hash may be meant.
    Missing = 3,
}

/// The highest leader epoch and timestamp among the records that a checkpoint speaks of. A record
/// beyond it was written later, to a log that was truncated or recreated, and is not one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Horizon {
    pub(crate) leader_epoch: i32,
    pub(crate) timestamp: i64,
}

impl Horizon {
    pub(crate) const NONE: Self = Self {
        leader_epoch: -1,
        timestamp: -1,
    };

    pub(super) fn including(self, entry: &Entry) -> Self {
        Self {
            leader_epoch: self.leader_epoch.max(entry.leader_epoch),
            timestamp: self
                .timestamp
                .max(entry.timestamp.to_millis().unwrap_or(-1)),
        }
    }
}

impl Checkpoint {
    pub(crate) fn at(offset: i64) -> Self {
        Self {
            offset,
            finished: Vec::new(),
            marks: Vec::new(),
            hash_bits: MAX_HASH_BITS,
            horizon: Horizon::NONE,
        }
    }

    /// The same progress, with nothing finished from `end` on.
    pub(crate) fn before(&self, end: i64) -> Self {
        let finished = self.finished.iter().take_while(|range| range.start < end);
        let marks = self.marks.iter().take_while(|mark| mark.offset < end);
        Self {
            offset: self.offset.min(end),
            finished: finished
                .map(|range| range.start..range.end.min(end))
                .collect(),
            marks: marks.copied().collect(),
            ..*self
        }
    }
}

/// The hash with all but its leading `bits` set to zero.
pub(crate) fn hash_prefix(hash: u64, bits: u32) -> u64 {
    hash & !(u64::MAX >> bits)
}
