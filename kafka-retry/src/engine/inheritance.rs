//! What earlier owners of a partition finished, as far as it still lies ahead.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::checkpoint::{Anchor, Checkpoint, KeyMark, MAX_HASH_BITS, hash_prefix};
use crate::block::Entry;

pub(super) struct Inheritance {
    finished: VecDeque<Range<i64>>,
    /// The marks that have not been reached.
    marks: VecDeque<KeyMark>,
    hash_bits: u32,
    /// The keys whose mark was reached, each with its latest record since.
    unfinished_keys: HashMap<u64, i64>,
    /// The hashes of the marks whose record was not there.
    unfinished_prefixes: HashSet<u64>,
}

impl Inheritance {
    pub(super) fn new(checkpoint: Checkpoint) -> Self {
        Self {
            finished: checkpoint.finished.into(),
            marks: checkpoint.marks.into(),
            hash_bits: checkpoint.hash_bits,
            unfinished_keys: HashMap::default(),
            unfinished_prefixes: HashSet::default(),
        }
    }

    pub(super) fn reaches_beyond(&self, offset: i64) -> bool {
        self.finished.back().is_some_and(|range| range.end > offset)
    }

    /// Whether an earlier owner finished this record. It must be asked of each, in the log's order.
    pub(super) fn covers(&mut self, entry: &Entry) -> bool {
        let is_behind = |range: &mut Range<i64>| range.end <= entry.offset;
        while self.finished.pop_front_if(is_behind).is_some() {}
        let mut is_finished =
            (self.finished.front()).is_some_and(|range| range.contains(&entry.offset));

        let prefix = entry
            .has_key()
            .then(|| hash_prefix(entry.key_hash, self.hash_bits));
        if entry.has_key()
            && let Some(latest) = self.unfinished_keys.get_mut(&entry.key_hash)
        {
            (*latest, is_finished) = (entry.offset, false);
        }
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.offset <= entry.offset) {
            let is_anchor = mark.offset == entry.offset && Some(mark.hash) == prefix;
            if is_anchor && mark.anchor != Anchor::Missing {
                self.unfinished_keys.insert(entry.key_hash, entry.offset);
                is_finished &= mark.anchor == Anchor::Passed;
            } else {
                self.unfinished_prefixes.insert(mark.hash);
            }
        }
        is_finished && prefix.is_none_or(|prefix| !self.unfinished_prefixes.contains(&prefix))
    }

    /// The keys whose records are unfinished although a range covers them, each with the latest.
    pub(super) fn unfinished_keys(&self) -> impl Iterator<Item = (u64, i64)> {
        self.unfinished_keys.iter().map(|(key, last)| (*key, *last))
    }

    pub(super) fn has_key(&self, key_hash: u64) -> bool {
        self.unfinished_keys.contains_key(&key_hash)
    }

    /// What is left of it from `frontier` on, but for `unfinished_keys`.
    pub(super) fn rest(&self, frontier: i64) -> Checkpoint {
        let missing = |hash: u64| KeyMark {
            offset: frontier,
            anchor: Anchor::Missing,
            hash,
        };
        let unreached = self.marks.iter().map(|mark| match mark.offset < frontier {
            true => missing(mark.hash),
            false => *mark,
        });
        let prefixes = self.unfinished_prefixes.iter().copied().map(missing);
        let marks: Vec<KeyMark> = unreached.chain(prefixes).collect();
        let ahead = self.finished.iter().filter(|range| range.end > frontier);
        Checkpoint {
            finished: ahead
                .map(|range| range.start.max(frontier)..range.end)
                .collect(),
            hash_bits: match marks.is_empty() {
                true => MAX_HASH_BITS,
                false => self.hash_bits,
            },
            marks,
            ..Checkpoint::at(frontier)
        }
    }
}
