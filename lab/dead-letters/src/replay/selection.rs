//! Which records the user has asked for, and which of those have somewhere to go.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::options::Options;
use super::route::{Destination, Router};
use crate::record::DeadLetter;

/// A consumer that crashes before its commit dead-letters a record again soon after the first time.
const REMEMBERED_RECORDS: usize = 100_000;

pub(crate) enum Selected<'a> {
    FilteredOut,
    ReplayedBefore,
    /// An earlier dead-letter record stands for the same record, and is or was replayed.
    Duplicate,
    Unroutable(String),
    Write(Destination<'a>),
}

pub(crate) struct Selection<'a> {
    options: &'a Options,
    router: Router<'a>,
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl<'a> Selection<'a> {
    pub(crate) fn new(options: &'a Options, router: Router<'a>) -> Self {
        Self {
            options,
            router,
            hasher: RandomState::new(),
            recent: HashSet::new(),
            older: HashSet::new(),
        }
    }

    /// To be given every record, in order, whether it passes the filter or not.
    pub(crate) fn select(&mut self, record: &DeadLetter<'_>, is_marked: bool) -> Selected<'a> {
        let is_done = is_marked && !self.options.again;
        if is_done {
            self.remember(record);
        }
        if !self.options.source.filter.passes(record) {
            return Selected::FilteredOut;
        }
        if is_done {
            return Selected::ReplayedBefore;
        }
        match self.router.route(record) {
            Err(reason) => Selected::Unroutable(reason),
            Ok(_) if self.remember(record) => Selected::Duplicate,
            Ok(destination) => Selected::Write(destination),
        }
    }

    /// Returns whether it was known. The content counts too, since a recreated topic reuses offsets.
    fn remember(&mut self, record: &DeadLetter<'_>) -> bool {
        let names_one_record =
            |it: &crate::headers::Origin<'_>| it.partition.and(it.offset).is_some();
        let Some(origin) = record.origin.filter(names_one_record) else {
            return false;
        };
        let place = (
            origin.topic,
            origin.partition,
            origin.offset,
            origin.timestamp_ms,
        );
        let hash = (self.hasher).hash_one((place, record.group(), record.key, record.value));
        if self.recent.len() >= REMEMBERED_RECORDS {
            self.older = std::mem::take(&mut self.recent);
        }
        !self.recent.insert(hash) || self.older.contains(&hash)
    }
}
