//! What earlier owners of a partition finished, as far as it still lies ahead.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashSet;

use super::checkpoint::{Anchor, Checkpoint, Horizon, KeyMark, hash_prefix};
use crate::block::Entry;

pub(super) struct Inheritance {
    finished: VecDeque<Range<i64>>,
    pub(super) horizon: Horizon,
    /// Marks that could not be left in the log, and have not been reached: their hashes are cut
    /// short, or keys have no order of their own.
    marks: VecDeque<KeyMark>,
    hash_bits: u32,
    /// The keys of those that were reached, and the hashes of those whose record was not there.
    unfinished_keys: HashSet<u64>,
    unfinished_prefixes: HashSet<u64>,
}

impl Inheritance {
    pub(super) fn new(checkpoint: Checkpoint) -> Self {
        Self {
            finished: checkpoint.finished.into(),
            horizon: checkpoint.horizon,
            marks: checkpoint.marks.into(),
            hash_bits: checkpoint.hash_bits,
            unfinished_keys: HashSet::default(),
            unfinished_prefixes: HashSet::default(),
        }
    }

    pub(super) fn reaches_beyond(&self, offset: i64) -> bool {
        self.finished.back().is_some_and(|range| range.end > offset)
    }

    /// Whether an earlier owner finished this record. It must be asked in the log's order.
    pub(super) fn covers(&mut self, entry: &Entry) -> bool {
        let is_behind = |range: &mut Range<i64>| range.end <= entry.offset;
        while self.finished.pop_front_if(is_behind).is_some() {}
        let mut is_finished =
            (self.finished.front()).is_some_and(|range| range.contains(&entry.offset));

        let prefix = entry
            .has_key()
            .then(|| hash_prefix(entry.key_hash, self.hash_bits));
        is_finished &= !(entry.has_key() && self.unfinished_keys.contains(&entry.key_hash));
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.offset <= entry.offset) {
            let is_anchor = mark.offset == entry.offset && Some(mark.hash) == prefix;
            if is_anchor && mark.anchor != Anchor::Missing {
                self.unfinished_keys.insert(entry.key_hash);
                is_finished &= mark.anchor == Anchor::Passed;
            } else {
                self.unfinished_prefixes.insert(mark.hash);
            }
        }
        is_finished && prefix.is_none_or(|prefix| !self.unfinished_prefixes.contains(&prefix))
    }

    /// The ranges from this offset on that are finished whatever their records' keys.
    pub(super) fn finished_from(&self, offset: i64) -> impl Iterator<Item = Range<i64>> {
        let end = match self.unfinished_keys.is_empty() && self.unfinished_prefixes.is_empty() {
            true => self.marks.front().map_or(i64::MAX, |mark| mark.offset),
            false => offset,
        };
        let first = self.finished.partition_point(|range| range.end <= offset);
        let ranges = self.finished.range(first..);
        let ranges = ranges.map(move |range| range.start.max(offset)..range.end.min(end));
        ranges.take_while(|range| !range.is_empty())
    }
}
