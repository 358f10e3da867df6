//! A partition's progress: what the next owner may skip.

use std::ops::Range;

use crate::block::{Entry, KEY_HASH_BITS};

pub(super) const MAX_HASH_BITS: u32 = KEY_HASH_BITS;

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
/// Its hash names the key. Where that is cut short, as `6fd061e` wrote it, the record at the offset
/// shows which key is meant.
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

impl KeyMark {
    pub(super) fn first_unfinished(self) -> i64 {
        self.offset
            .saturating_add((self.anchor == Anchor::Passed).into())
    }
}

impl Horizon {
    pub(crate) const NONE: Self = Self {
        leader_epoch: -1,
        timestamp: -1,
    };

    pub(super) fn includes(self, entry: &Entry) -> bool {
        self.including(entry) == self
    }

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

    /// The same progress, for a reader that starts at this offset: all before it is finished.
    pub(crate) fn seen_from(&self, offset: i64) -> Self {
        let mut finished = self.finished.clone();
        match finished.first_mut() {
            Some(first) if first.start == self.offset => first.start = offset,
            _ => finished.insert(0, offset..self.offset),
        }
        (finished.iter_mut()).for_each(|range| range.start = range.start.max(offset));
        finished.retain(|range| !range.is_empty());
        let marks = self.marks.iter().map(|mark| match mark.offset < offset {
            true => KeyMark {
                offset,
                anchor: Anchor::Missing,
                ..*mark
            },
            false => *mark,
        });
        Self {
            offset,
            finished,
            marks: marks.collect(),
            ..*self
        }
    }

    pub(super) fn finished_offsets(&self) -> u64 {
        self.finished
            .iter()
            .map(|range| range.end.abs_diff(range.start))
            .sum()
    }

    /// With the offsets before its own.
    pub(crate) fn all_finished(&self) -> u64 {
        self.offset
            .unsigned_abs()
            .saturating_add(self.finished_offsets())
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
