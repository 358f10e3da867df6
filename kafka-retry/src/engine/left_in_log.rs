//! What is unfinished behind a partition's frontier and not in memory: the log is its queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Range, RangeInclusive};

use foldhash::HashMap;

use super::JobId;
use crate::block::Entry;

#[derive(Default)]
pub(super) struct LeftInLog {
    /// The keys whose later records have no place in a lane.
    keys: HashMap<u64, Key>,
    /// The keys that have moved on, by the offset from which their records are to be read.
    cohorts: BTreeMap<i64, Cohort>,
    last_cohort: CohortId,
    /// The keys that an earlier owner marked and the frontier has not passed, each with its offset.
    inherited: VecDeque<(u64, i64)>,
    /// The jobs whose record was evicted and is due, each with its offset. Marks may share one.
    wanted: BTreeSet<(i64, JobId)>,
}

pub(super) type CohortId = u64;

struct Key {
    /// The last of its records that had a place in its lane.
    last_in_lane: i64,
    state: State,
    /// How many of its records were seen and dropped, and the offset after the last of them. An
    /// earlier owner's are not known.
    dropped: u64,
    dropped_end: i64,
}

impl Key {
    /// Where they lay is not kept, so they are taken to be evenly spread.
    fn forget_dropped(&mut self, deleted: Range<i64>) {
        let after = |offset: i64| (self.dropped_end - offset).max(0) as f64;
        let kept = after(deleted.end) / after(deleted.start).max(1.0);
        self.dropped = (self.dropped as f64 * kept).round() as u64;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// With the offset from which all of its records are unfinished and not in memory.
    Stuck(i64),
    Moving(CohortId),
}

/// Keys that are read together. One that has left stays listed until that is noticed.
struct Cohort {
    id: CohortId,
    keys: Vec<u64>,
}

impl LeftInLog {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn has_key(&self, key: u64) -> bool {
        self.keys.contains_key(&key)
    }

    /// Each key, with the offset from which its records have had no place in its lane.
    pub(super) fn keys(&self) -> impl Iterator<Item = (u64, i64)> {
        (self.keys.iter()).map(|(hash, key)| (*hash, key.last_in_lane + 1))
    }

    /// Whether a record at the frontier stays in the log.
    #[inline]
    pub(super) fn leaves(&self, entry: &Entry) -> bool {
        !self.keys.is_empty()
            && entry.has_key()
            && (self.keys.get(&entry.key_hash)).is_some_and(|key| entry.offset > key.last_in_lane)
    }

    /// Notes that a record is dropped.
    pub(super) fn count(&mut self, entry: &Entry) {
        if let Some(key) = self.keys.get_mut(&entry.key_hash) {
            key.dropped += 1;
            key.dropped_end = key.dropped_end.max(entry.offset + 1);
        }
    }

    /// How many untried records are known to wait here.
    pub(super) fn records(&self) -> u64 {
        self.keys.values().map(|key| key.dropped).sum()
    }

    /// Whether the later records of this one's key do.
    pub(super) fn leaves_later(&self, entry: &Entry) -> bool {
        entry.has_key() && self.has_key(entry.key_hash)
    }

    /// Leaves a key's records from `from` on. Says whether the key is new here.
    pub(super) fn leave(&mut self, hash: u64, last_in_lane: i64, from: i64) -> bool {
        let earlier = self.keys.get(&hash);
        let key = Key {
            last_in_lane,
            state: State::Stuck(from),
            dropped: earlier.map_or(0, |it| it.dropped),
            dropped_end: earlier.map_or(from, |it| it.dropped_end),
        };
        self.keys.insert(hash, key).is_none()
    }

    /// To be called in the order of the offsets.
    pub(super) fn inherit(&mut self, hash: u64, from: i64) {
        if !self.has_key(hash) {
            self.leave(hash, from - 1, from);
            self.inherited.push_back((hash, from));
        }
    }

    /// The next of those that lies behind the frontier.
    pub(super) fn next_inherited(&mut self, frontier: i64) -> Option<(u64, i64)> {
        self.inherited.pop_front_if(|(_, from)| *from < frontier)
    }

    pub(super) fn is_stuck_at(&self, hash: u64, offset: i64) -> bool {
        (self.keys.get(&hash)).is_some_and(|key| key.state == State::Stuck(offset))
    }

    /// One of the key's records is finished, so its later ones are needed.
    #[inline]
    pub(super) fn move_on(&mut self, hash: u64) {
        if let Some(key) = self.keys.get_mut(&hash)
            && let State::Stuck(from) = key.state
        {
            self.last_cohort += 1;
            let cohort = self.cohorts.entry(from).or_insert(Cohort {
                id: self.last_cohort,
                keys: Vec::new(),
            });
            cohort.keys.push(hash);
            key.state = State::Moving(cohort.id);
        }
    }

    pub(super) fn want(&mut self, offset: i64, job: JobId) {
        self.wanted.insert((offset, job));
    }

    pub(super) fn wanted(&self, offsets: Range<i64>) -> impl Iterator<Item = (i64, JobId)> {
        (self.wanted.range((offsets.start, 0)..(offsets.end, 0))).copied()
    }

    pub(super) fn forget_wanted(&mut self, offset: i64, job: JobId) {
        self.wanted.remove(&(offset, job));
    }

    /// The first offset, from `at` on, from which a key's records are to be read.
    pub(super) fn next_cohort(&mut self, at: i64) -> Option<i64> {
        loop {
            let (&from, cohort) = self.cohorts.range_mut(at..).next()?;
            let state = Some(State::Moving(cohort.id));
            let has_left = |hash: &mut u64| self.keys.get(hash).map(|key| key.state) != state;
            while cohort.keys.pop_if(has_left).is_some() {}
            if !cohort.keys.is_empty() {
                return Some(from);
            }
            self.cohorts.remove(&from);
        }
    }

    /// Notes that the keys which were to be read from any of these offsets have no record left
    /// before the last of them. They become one cohort there.
    pub(super) fn pass(&mut self, offsets: RangeInclusive<i64>) -> Option<CohortId> {
        let end = *offsets.end();
        let mut passed = self
            .cohorts
            .extract_if(offsets, |_, _| true)
            .map(|(_, it)| it);
        let mut joined = passed.next()?;
        for mut other in passed {
            if other.keys.len() > joined.keys.len() {
                std::mem::swap(&mut other, &mut joined);
            }
            for hash in other.keys {
                let key = self.keys.get_mut(&hash);
                if let Some(key) = key.filter(|key| key.state == State::Moving(other.id)) {
                    key.state = State::Moving(joined.id);
                    joined.keys.push(hash);
                }
            }
        }
        let id = joined.id;
        self.cohorts.insert(end, joined);
        Some(id)
    }

    pub(super) fn is_in(&self, cohort: CohortId, entry: &Entry) -> bool {
        let key = self.keys.get(&entry.key_hash).filter(|_| entry.has_key());
        key.is_some_and(|key| key.state == State::Moving(cohort))
    }

    /// The record has a place in its lane again.
    pub(super) fn take(&mut self, entry: &Entry) {
        if let Some(key) = self.keys.get_mut(&entry.key_hash) {
            key.last_in_lane = entry.offset;
            key.dropped = key.dropped.saturating_sub(1);
            // Compaction may have deleted some of them.
            key.dropped = key
                .dropped
                .min((key.dropped_end - entry.offset - 1).max(0) as u64);
        }
    }

    /// The keys that have caught up with the frontier are like any other from now on.
    pub(super) fn release(&mut self, frontier: i64) {
        for (_, cohort) in self.cohorts.extract_if(frontier.., |_, _| true) {
            for hash in cohort.keys {
                if self
                    .keys
                    .get(&hash)
                    .is_some_and(|key| key.state == State::Moving(cohort.id))
                {
                    self.keys.remove(&hash);
                }
            }
        }
    }

    /// Gives up on the keys' records before `end`, and says from which offset on there were any.
    pub(super) fn expire(&mut self, end: i64) -> Option<i64> {
        let mut first = self.next_cohort(0).filter(|from| *from < end);
        self.pass(0..=end);
        for key in self.keys.values_mut() {
            if let State::Stuck(from) = key.state
                && from < end
            {
                key.forget_dropped(from..end);
                key.state = State::Stuck(end);
                first = Some(first.map_or(from, |other| other.min(from)));
            }
        }
        first
    }
}
