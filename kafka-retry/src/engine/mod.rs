//! The pure core: which record runs next, what follows from its outcome, and what may be committed.
//!
//! It does no I/O and reads no clock. This file has its state and the life of a partition.
//! `schedule`, `retries` and `outcome` are the side that the runner sees. They ask `trial` what a
//! failure means for its record, and `controller` when a call may start. `buffer`, `eviction`,
//! `reread` and `progress` are the side that the poller sees.

mod blame;
mod buffer;
mod checkpoint;
mod controller;
mod eviction;
mod halving;
mod inheritance;
mod left_in_log;
mod metadata;
mod outcome;
mod progress;
mod reread;
mod retries;
mod schedule;
mod symptom;
#[cfg(test)]
mod tests;
mod tracker;
mod trial;

use std::collections::VecDeque;
use std::fmt;
use std::ops::AddAssign;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use tokio::time::Instant;

use self::blame::{Blame, Evidence};
pub(crate) use self::checkpoint::Checkpoint;
use self::checkpoint::MAX_HASH_BITS;
use self::controller::Controller;
use self::halving::Halving;
use self::left_in_log::LeftInLog;
pub(crate) use self::metadata::Commit;
pub(crate) use self::outcome::{AttemptResult, CallResult, Failed, RetryDecision};
pub(crate) use self::progress::Progress;
use self::retries::Retries;
pub(crate) use self::schedule::{DeadLetterWrite, Work};
use self::symptom::{Failures, Symptom};
use self::tracker::Tracker;
use crate::block::Block;
use crate::failure::Reason;
use crate::policy::{Load, Ordering, Policy};
use crate::record::Record;

/// Valid from `assign` until `release`.
pub(crate) type PartitionId = usize;
/// Valid from `start` until `report`, and always below the concurrency.
pub(crate) type CallId = usize;
type JobId = usize;
/// The records of a call. One alone takes no allocation.
type Tickets = SmallVec<[Ticket; 1]>;

struct Partition {
    tracker: Tracker,
    /// A lane is a chain of jobs that must run in order. This maps each to its last job.
    lanes: HashMap<u64, JobId>,
    left_in_log: LeftInLog,
    /// Retention is known to have deleted what lies before.
    log_start: i64,
    /// Untried jobs whose turn in their lane has come.
    ready: VecDeque<JobId>,
    /// How many fetched records it may look at in one turn, for one that can start.
    search_depth: usize,
    load: Load,
    /// The part of `load` that was read a second time.
    reread: Load,
    active: Active,
    draining: bool,
    in_rotation: bool,
}

/// How many records are in a call, and how many are being written as dead letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Active {
    pub(crate) attempts: usize,
    pub(crate) dead_letter_writes: usize,
}

impl AddAssign for Active {
    fn add_assign(&mut self, other: Self) {
        self.attempts += other.attempts;
        self.dead_letter_writes += other.dead_letter_writes;
    }
}

impl fmt::Display for Active {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match (self.attempts, self.dead_letter_writes) {
            (_, 0) => "calls were still running",
            (0, _) => "dead-letter writes were still waiting",
            _ => "calls were still running and dead-letter writes waiting",
        })
    }
}

/// An unfinished record that the tracker has handed out.
struct Job {
    /// Never reused, unlike a job's id, so that a stale report is told from a current one.
    serial: u64,
    partition: PartitionId,
    record: Record,
    next_in_lane: Option<JobId>,
    is_first_in_lane: bool,
    is_reread: bool,
    /// Its record is only a place in the log, without key, value and headers.
    is_evicted: bool,
    activity: Activity,
    trouble: Option<Box<Trouble>>,
    /// Set if the records before it in its lane were given up.
    key_failing_since: Option<Instant>,
    /// Whether the last two were, so that it is likely to fail as well.
    has_bad_key: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Waiting,
    /// In the batch that is being gathered.
    Gathered,
    Attempt,
    DeadLetterWrite,
}

/// What is known of a record that has failed.
struct Trouble {
    since: Instant,
    /// With its probes. Those with the fewest are probed first.
    failed_calls: u32,
    /// What its backoff grows with.
    failures: u8,
    evidence: Evidence,
    /// How often it has failed outside an outage since its batch was last halved.
    failed_at_size: u8,
    /// Its failed probes that would have spent an attempt outside an outage.
    failed_probes: u32,
    /// Whether it has failed in a batch whose other records had results of their own.
    has_failed_in_batch: bool,
    /// Set if its last failure spends an attempt only once another call has succeeded.
    owed_attempt: Option<Symptom>,
    /// How often it was `unavailable`. Failures with no success between them count as one.
    outages: u8,
    /// The failure for which it would have been given up if there had been evidence.
    held_for: Option<Symptom>,
    /// Whether it failed for an earlier owner.
    is_inherited: bool,
    /// The call whose batch failed as a whole and was halved, and the size of a half.
    half: Option<(u64, usize)>,
    /// Set once the record is given up.
    reason: Option<Arc<Reason>>,
}

impl Trouble {
    /// Without those that it only shared with a batch.
    fn own_failures(&self) -> Failures {
        self.evidence.failures.at_most(self.failures)
    }
}

impl Job {
    fn trouble(&mut self, blame: &Blame, now: Instant) -> &mut Trouble {
        self.trouble.get_or_insert_with(|| {
            Box::new(Trouble {
                since: now,
                failed_calls: 0,
                failures: 0,
                evidence: blame.no_evidence(),
                failed_at_size: 0,
                failed_probes: 0,
                has_failed_in_batch: false,
                owed_attempt: None,
                outages: 0,
                held_for: None,
                is_inherited: false,
                half: None,
                reason: None,
            })
        })
    }

    fn reason(&self) -> Option<&Arc<Reason>> {
        self.trouble.as_ref()?.reason.as_ref()
    }

    /// No record follows one into its call that is likely to fail, since it would be sent in vain.
    fn next_in_call(&self) -> Option<JobId> {
        let is_suspect = self.has_bad_key
            || self
                .trouble
                .as_ref()
                .is_some_and(|it| it.has_failed_in_batch && it.failures > 1);
        self.next_in_lane.filter(|_| !is_suspect)
    }

    fn reason_bytes(&self) -> usize {
        self.reason().map_or(0, |reason| reason.bytes())
    }
}

/// Names a job, and stays void once that has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    job: JobId,
    serial: u64,
}

/// One call of the handler.
struct Call {
    /// Calls are numbered in the order in which they start.
    number: u64,
    started: Instant,
    /// How many records were in flight then, at the least, with its own.
    in_flight: usize,
    tickets: Tickets,
    is_retry: bool,
    is_probe: bool,
}

/// The records that have come to an end since this was last taken, but for those given up.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) handled: u64,
    pub(crate) filtered: u64,
    pub(crate) skipped: u64,
}

pub(crate) struct Engine {
    policy: Policy,
    random: fastrand::Rng,
    blame: Blame,
    controller: Controller,
    partitions: Slab<Partition>,
    /// Partitions that may have an untried record to start. They take turns.
    rotation: VecDeque<PartitionId>,
    jobs: Slab<Job>,
    last_serial: u64,
    /// The untried records of the next call.
    gathered: Vec<JobId>,
    retries: Retries,
    halving: Halving,
    due_dead_letters: VecDeque<JobId>,
    calls: Slab<Call>,
    last_call: u64,
    /// Calls with a record whose partition has been released.
    stale_calls: Vec<CallId>,
    last_call_was_retry: bool,
    dead_letter_writes: usize,
    /// Of the reasons that jobs hold.
    reason_bytes: usize,
    load: Load,
    reread: Load,
    evicted: usize,
    /// The blocks that may still be in memory, each with its size.
    blocks: Vec<(Weak<Block>, Load)>,
    pushed_since_sweep: Load,
    tally: Tally,
    /// An instant, and the time since 1970 at that instant.
    wall_clock: Option<(Instant, Duration)>,
    paused: bool,
    is_commit_overdue: bool,
    stopped: bool,
}

impl Engine {
    pub(crate) fn new(policy: Policy, seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            blame: Blame::new(policy.failures_to_open),
            controller: Controller::new(&policy),
            partitions: Slab::new(),
            rotation: VecDeque::new(),
            jobs: Slab::new(),
            last_serial: 0,
            gathered: Vec::new(),
            retries: Retries::default(),
            halving: Halving::default(),
            due_dead_letters: VecDeque::new(),
            calls: Slab::new(),
            last_call: 0,
            stale_calls: Vec::new(),
            last_call_was_retry: false,
            dead_letter_writes: 0,
            reason_bytes: 0,
            load: Load::default(),
            reread: Load::default(),
            evicted: 0,
            blocks: Vec::new(),
            pushed_since_sweep: Load::default(),
            tally: Tally::default(),
            wall_clock: None,
            paused: false,
            is_commit_overdue: false,
            stopped: false,
            policy,
        }
    }

    pub(crate) fn assign(&mut self, mut committed: Option<Checkpoint>) -> PartitionId {
        // A whole hash names its key, so the frontier need not stop for that key's records.
        let mut left_in_log = LeftInLog::default();
        let names_keys = |it: &&mut Checkpoint| {
            it.hash_bits == MAX_HASH_BITS && self.policy.ordering == Ordering::Key
        };
        for mark in committed
            .iter_mut()
            .filter(names_keys)
            .flat_map(|it| it.marks.drain(..))
        {
            left_in_log.inherit(mark.hash, mark.first_unfinished());
        }
        self.partitions.insert(Partition {
            tracker: Tracker::new(committed),
            lanes: HashMap::default(),
            left_in_log,
            log_start: 0,
            ready: VecDeque::new(),
            search_depth: 1,
            load: Load::default(),
            reread: Load::default(),
            active: Active::default(),
            draining: false,
            in_rotation: false,
        })
    }

    /// Starts no more calls on this partition, and says what is still under way.
    pub(crate) fn drain(&mut self, id: PartitionId) -> Active {
        self.partitions[id].draining = true;
        self.gathered.retain(|job| self.jobs[*job].partition != id);
        self.partitions[id].active
    }

    /// Forgets a partition. Whatever is still reported for it is ignored.
    pub(crate) fn release(&mut self, id: PartitionId) {
        self.drain(id);
        self.jobs.retain(|_, job| job.partition != id);
        let jobs = &self.jobs;
        let is_stale = |call: &Call| call.tickets.iter().any(|ticket| !ticket.is_valid(jobs));
        let stale = self.calls.iter().filter(|(_, call)| is_stale(call));
        self.stale_calls = stale.map(|(id, _)| id).collect();
        self.reason_bytes = jobs.iter().map(|(_, job)| job.reason_bytes()).sum();
        self.evicted = jobs.iter().filter(|(_, job)| job.is_evicted).count();
        self.retries.retain(|job| jobs.contains(job));
        self.due_dead_letters.retain(|job| jobs.contains(*job));
        self.rotation.retain(|other| *other != id);
        let partition = self.partitions.remove(id);
        self.dead_letter_writes -= partition.active.dead_letter_writes;
        self.load -= partition.load;
        self.reread -= partition.reread;
    }

    /// Stops waiting for all that is under way, which stays unfinished, and says what that is.
    pub(crate) fn abandon_all(&mut self) -> Active {
        let mut abandoned = Active::default();
        for (_, partition) in &mut self.partitions {
            abandoned += std::mem::take(&mut partition.active);
        }
        self.dead_letter_writes = 0;
        self.calls.clear();
        abandoned
    }

    /// Starts no more calls, on any partition.
    pub(crate) fn stop(&mut self) {
        self.stopped = true;
    }

    pub(crate) fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    /// While it is, no call starts: each might be repeated.
    pub(crate) fn set_commit_overdue(&mut self, is_overdue: bool) {
        self.is_commit_overdue = is_overdue;
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.paused
    }

    pub(crate) fn set_wall_clock(&mut self, now: Instant, unix_time: Duration) {
        self.wall_clock = Some((now, unix_time));
    }

    pub(crate) fn is_breaker_open(&self) -> bool {
        self.controller.is_breaker_open()
    }

    pub(crate) fn throttled_rate(&self) -> Option<f64> {
        self.controller.throttled_rate()
    }

    /// How many records would have been given up if the service were seen to accept others.
    pub(crate) fn held_records(&self) -> usize {
        let troubles = self.jobs.iter().filter_map(|(_, job)| job.trouble.as_ref());
        troubles
            .filter(|trouble| trouble.held_for.is_some())
            .count()
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.calls.len()
    }

    pub(crate) fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.tally)
    }

    #[inline]
    fn enter_rotation(&mut self, id: PartitionId) {
        if !std::mem::replace(&mut self.partitions[id].in_rotation, true) {
            self.rotation.push_back(id);
        }
    }

    #[inline]
    fn lane_of(&self, record: &Record) -> Option<u64> {
        match self.policy.ordering {
            Ordering::Key => record.entry().has_key().then(|| record.entry().key_hash),
            Ordering::Partition => Some(0),
            Ordering::None => None,
        }
    }

    /// A job, and those after it in its lane.
    fn lane_from(&self, first: JobId) -> impl Iterator<Item = JobId> {
        std::iter::successors(Some(first), |job| self.jobs[*job].next_in_lane)
    }
}

impl Ticket {
    /// The fence between assignments: the job of a released partition may have left its id to another.
    #[inline]
    fn is_valid(self, jobs: &Slab<Job>) -> bool {
        jobs.get(self.job)
            .is_some_and(|job| job.serial == self.serial)
    }
}
