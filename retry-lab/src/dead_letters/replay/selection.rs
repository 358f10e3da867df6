//! Which records a replay writes. The plan and the writing each make the same choices.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use super::Args;
use super::plan::{Destination, Router};
use crate::dead_letters::record::DeadLetter;

/// A consumer that crashes before its commit dead-letters a record again soon after the first time.
const REMEMBERED_RECORDS: usize = 100_000;

pub(super) enum Selected<'a> {
    FilteredOut,
    ReplayedBefore,
    /// An earlier dead-letter record stands for the same record, and is or was replayed.
    Duplicate,
    Unroutable(String),
    Write(Destination<'a>),
}

pub(super) struct Selection<'a> {
    args: &'a Args,
    router: &'a Router<'a>,
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl<'a> Selection<'a> {
    pub(super) fn new(args: &'a Args, router: &'a Router<'a>) -> Self {
        Self {
            args,
            router,
            hasher: RandomState::new(),
            recent: HashSet::new(),
            older: HashSet::new(),
        }
    }

    /// To be given every record, in order, whether it passes the filter or not.
    pub(super) fn select(&mut self, record: &DeadLetter<'_>, is_marked: bool) -> Selected<'a> {
        let is_done = is_marked && !self.args.again;
        if is_done {
            self.remember(record);
        }
        if !self.args.source.filter.passes(record) {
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
            |it: &dead_letters::Origin<'_>| it.partition.and(it.offset).is_some();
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
