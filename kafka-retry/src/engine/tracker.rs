//! One partition's offsets: what has been fetched, what may be skipped, what may be committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::checkpoint::{Checkpoint, Horizon};
use super::inheritance::Inheritance;
use crate::block::{Block, Entry};
use crate::record::Record;

/// Hands out a partition's records in order, and keeps nothing about those that it has handed out.
/// Whatever lies before its frontier and is not reported as unfinished is finished, or a gap. So
/// one stuck record costs no memory for the millions that pass it.
pub(super) struct Tracker {
    fetched: VecDeque<Arc<Block>>,
    /// The next record in the first of those blocks.
    cursor: usize,
    /// The offset after the last one fetched; before the first fetch, the committed one.
    position: Option<i64>,
    inheritance: Option<Inheritance>,
    horizon: Horizon,
}

pub(super) enum Next {
    Unfinished(Record),
    /// An earlier owner finished this record.
    Finished(Record),
}

impl Tracker {
    pub(super) fn new(committed: Option<Checkpoint>) -> Self {
        Self {
            fetched: VecDeque::new(),
            cursor: 0,
            position: committed.as_ref().map(|committed| committed.offset),
            horizon: committed
                .as_ref()
                .map_or(Horizon::NONE, |committed| committed.horizon),
            inheritance: committed.map(Inheritance::new),
        }
    }

    pub(super) fn position(&self) -> Option<i64> {
        self.position
    }

    /// The offset up to which everything has been handed out.
    pub(super) fn frontier(&self) -> Option<i64> {
        let block = self.fetched.front();
        let waiting = block.map(|block| block.records.entries[self.cursor].offset);
        waiting.or(self.position)
    }

    pub(super) fn push(&mut self, block: Arc<Block>) {
        if let Some(last) = block.records.entries.last() {
            self.position = Some(last.offset + 1);
            self.fetched.push_back(block);
        }
    }

    /// Notes that no record is left before `position`, as after a transaction's marker.
    pub(super) fn advance(&mut self, position: i64) {
        self.position = self.position.max(Some(position));
    }

    #[inline]
    pub(super) fn peek(&self) -> Option<Record> {
        let block = self.fetched.front()?;
        Some(Record::in_block(Arc::clone(block), self.cursor))
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<Next> {
        let record = self.peek()?;
        self.cursor += 1;
        if self.cursor == self.fetched[0].records.entries.len() {
            self.fetched.pop_front();
            self.cursor = 0;
        }

        let entry = record.entry();
        let horizon = self.horizon.including(entry);
        // Beyond the horizon, this is no longer the log that the inheritance speaks of.
        let is_same_log = std::mem::replace(&mut self.horizon, horizon) == horizon;
        let Some(inheritance) = &mut self.inheritance else {
            return Some(Next::Unfinished(record));
        };
        if !is_same_log || !inheritance.reaches_beyond(entry.offset) {
            self.inheritance = None;
        } else if inheritance.covers(entry) {
            return Some(Next::Finished(record));
        }
        Some(Next::Unfinished(record))
    }

    fn inheritance_ahead(&self) -> Option<&Inheritance> {
        let frontier = self.frontier()?;
        (self.inheritance.as_ref()).filter(|inheritance| inheritance.reaches_beyond(frontier))
    }

    pub(super) fn has_inheritance_ahead(&self) -> bool {
        self.inheritance_ahead().is_some()
    }

    /// What earlier owners finished from this offset on.
    pub(super) fn finished_from(&self, offset: i64) -> impl Iterator<Item = Range<i64>> {
        (self.inheritance.iter()).flat_map(move |it| it.finished_from(offset))
    }

    /// Whether this is still the log that the earlier owners finished this record of.
    pub(super) fn is_inherited(&self, entry: &Entry) -> bool {
        let range = self
            .position
            .and_then(|position| self.finished_from(position).next());
        range.is_some_and(|range| range.contains(&entry.offset))
            && (self.inheritance.as_ref()).is_some_and(|it| it.horizon.includes(entry))
    }

    /// The progress if all that was handed out were finished.
    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let frontier = self.frontier()?;
        Some(Checkpoint {
            finished: self.finished_from(frontier).collect(),
            horizon: self.horizon,
            ..Checkpoint::at(frontier)
        })
    }
}
