//! One partition's offsets: what has been fetched, what may be skipped, what may be committed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::checkpoint::{Checkpoint, Horizon};
use crate::record::{Batch, Record};

/// Hands out a partition's records in order, and keeps nothing about those that it has handed out.
/// Whatever lies before its frontier and is not reported as unfinished is finished, or a gap. So
/// one stuck record costs no memory for the millions that pass it.
pub(super) struct Tracker {
    fetched: VecDeque<Arc<Batch>>,
    /// The next record in the first of those batches.
    cursor: usize,
    /// The offset after the last one fetched; before the first fetch, the committed one.
    position: Option<i64>,
    /// What earlier owners finished, as far as it lies ahead.
    inherited: VecDeque<Range<i64>>,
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
            inherited: committed.map_or_else(VecDeque::new, |committed| committed.finished.into()),
        }
    }

    pub(super) fn position(&self) -> Option<i64> {
        self.position
    }

    pub(super) fn push(&mut self, batch: Arc<Batch>) {
        if let Some(last) = batch.entries.last() {
            self.position = Some(last.offset + 1);
            self.fetched.push_back(batch);
        }
    }

    /// Notes that no record is left before `position`, as after a transaction's marker.
    pub(super) fn advance(&mut self, position: i64) {
        self.position = self.position.max(Some(position));
    }

    pub(super) fn oldest_fetch(&self) -> Option<Instant> {
        self.fetched.front().map(|batch| batch.fetched_at)
    }

    pub(super) fn next(&mut self) -> Option<Next> {
        let batch = self.fetched.front()?;
        let record = Record::in_batch(Arc::clone(batch), self.cursor);
        self.cursor += 1;
        if self.cursor == batch.entries.len() {
            self.fetched.pop_front();
            self.cursor = 0;
        }

        let entry = record.entry();
        let horizon = self.horizon.including(entry);
        if horizon != self.horizon {
            // Either we are past all that was inherited, or this is no longer the same log.
            self.inherited.clear();
            self.horizon = horizon;
        }
        while self
            .inherited
            .pop_front_if(|range| range.end <= entry.offset)
            .is_some()
        {}
        Some(match self.inherited.front() {
            Some(range) if range.contains(&entry.offset) => Next::Finished(record),
            _ => Next::Unfinished(record),
        })
    }

    /// The progress, given the ascending offsets that were handed out and are not finished.
    pub(super) fn checkpoint(&self, unfinished: &[i64]) -> Option<Checkpoint> {
        let waiting = self
            .fetched
            .front()
            .map(|batch| batch.entries[self.cursor].offset);
        let frontier = waiting.or(self.position)?;
        let ends = unfinished.iter().skip(1).chain([&frontier]);
        let behind = unfinished
            .iter()
            .zip(ends)
            .map(|(offset, &end)| offset + 1..end);
        let ahead = self
            .inherited
            .iter()
            .map(|range| range.start.max(frontier)..range.end);

        let mut finished: Vec<Range<i64>> = Vec::new();
        for range in behind.chain(ahead).filter(|range| !range.is_empty()) {
            match finished.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => finished.push(range),
            }
        }
        let offset = unfinished.first().copied().unwrap_or(frontier);
        Some(Checkpoint {
            offset,
            finished,
            horizon: self.horizon,
        })
    }
}
