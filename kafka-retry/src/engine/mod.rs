//! The pure core: which record runs next, what follows from its outcome, and what may be committed.
//!
//! It does no I/O and reads no clock. This file is the side that the polling thread sees, and
//! `schedule` is the side that the runner sees.

mod backoff;
mod breaker;
mod buffer;
mod checkpoint;
mod schedule;
#[cfg(test)]
mod tests;
mod tracker;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;

pub(crate) use self::backoff::Backoff;
use self::breaker::Breaker;
pub(crate) use self::buffer::{Load, Margin};
pub(crate) use self::checkpoint::{Checkpoint, Commit};
pub(crate) use self::schedule::{Outcome, Task, Ticket, Verdict};
use self::tracker::Tracker;
use crate::failure::Reason;
use crate::record::{Batch, Record};
use crate::settings::{GiveUp, Ordering};

#[derive(Clone, Debug)]
pub(crate) struct Policy {
    pub(crate) ordering: Ordering,
    pub(crate) concurrency: usize,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) attempt_timeout: Duration,
    pub(crate) backoff: Backoff,
    pub(crate) breaker: bool,
    pub(crate) give_up: GiveUp,
    pub(crate) buffer: Load,
}

/// Valid from `assign` until `release`.
pub(crate) type PartitionId = usize;
type JobId = usize;

struct Partition {
    tracker: Tracker,
    /// A lane is a chain of jobs that must run in order. This maps each to its last job.
    lanes: HashMap<u64, JobId>,
    /// Untried jobs whose turn in their lane has come.
    ready: VecDeque<JobId>,
    load: Load,
    /// Attempts and dead-letter writes under way.
    active: usize,
    draining: bool,
    in_rotation: bool,
}

/// An unfinished record that the tracker has handed out.
struct Job {
    /// Never reused, unlike a job's id, so that a stale report is told from a current one.
    serial: u64,
    partition: PartitionId,
    record: Record,
    next_in_lane: Option<JobId>,
    activity: Activity,
    /// Set once the record is given up.
    reason: Option<Arc<Reason>>,
}

impl Job {
    fn reason_bytes(&self) -> usize {
        self.reason
            .as_ref()
            .map_or(0, |reason| reason.message.len())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Waiting,
    Attempt { is_retry: bool, is_probe: bool },
    DeadLetter,
}

/// A snapshot for the gauges.
#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub(crate) in_flight: usize,
    pub(crate) buffered: Load,
    pub(crate) oldest_fetch: Option<Instant>,
    pub(crate) skipped: u64,
}

pub(crate) struct Engine {
    policy: Policy,
    random: fastrand::Rng,
    breaker: Breaker,
    partitions: Slab<Partition>,
    /// Partitions that may have an untried record to start. They take turns.
    rotation: VecDeque<PartitionId>,
    jobs: Slab<Job>,
    next_serial: u64,
    backoffs: BinaryHeap<Reverse<(Instant, JobId)>>,
    due_retries: VecDeque<JobId>,
    due_dead_letters: VecDeque<JobId>,
    attempts: usize,
    /// How many of the running attempts are retries.
    retries: usize,
    last_start_was_retry: bool,
    dead_letter_writes: usize,
    /// Of the reasons that jobs hold.
    reason_bytes: usize,
    load: Load,
    skipped: u64,
    stale: Vec<Ticket>,
    stopped: bool,
}

impl Engine {
    pub(crate) fn new(policy: Policy, seed: u64) -> Self {
        Self {
            policy,
            random: fastrand::Rng::with_seed(seed),
            breaker: Breaker::default(),
            partitions: Slab::new(),
            rotation: VecDeque::new(),
            jobs: Slab::new(),
            next_serial: 0,
            backoffs: BinaryHeap::new(),
            due_retries: VecDeque::new(),
            due_dead_letters: VecDeque::new(),
            attempts: 0,
            retries: 0,
            last_start_was_retry: false,
            dead_letter_writes: 0,
            reason_bytes: 0,
            load: Load::default(),
            skipped: 0,
            stale: Vec::new(),
            stopped: false,
        }
    }

    pub(crate) fn assign(&mut self, committed: Option<Checkpoint>) -> PartitionId {
        self.partitions.insert(Partition {
            tracker: Tracker::new(committed),
            lanes: HashMap::default(),
            ready: VecDeque::new(),
            load: Load::default(),
            active: 0,
            draining: false,
            in_rotation: false,
        })
    }

    /// Where the next fetched record is expected. One before that means that the log jumped back.
    pub(crate) fn position(&self, id: PartitionId) -> Option<i64> {
        self.partitions[id].tracker.position()
    }

    pub(crate) fn room(&self, id: PartitionId, margin: Margin) -> Load {
        let own = self.partitions[id].load;
        self.policy
            .buffer
            .room(own, self.load, self.partitions.len(), margin)
    }

    pub(crate) fn push(&mut self, id: PartitionId, batch: Arc<Batch>) {
        let load = Load {
            records: batch.entries.len(),
            bytes: batch.size(),
        };
        self.load += load;
        self.partitions[id].load += load;
        self.partitions[id].tracker.push(batch);
        self.enter_rotation(id);
    }

    pub(crate) fn advance(&mut self, id: PartitionId, position: i64) {
        self.partitions[id].tracker.advance(position);
    }

    /// Whether untried records wait for a worker, so that fetching more would start nothing sooner.
    pub(crate) fn is_saturated(&self) -> bool {
        !self.rotation.is_empty() && !self.breaker.is_open()
    }

    /// Whether the partition has no untried record that could start.
    pub(crate) fn is_starved(&self, id: PartitionId) -> bool {
        !self.partitions[id].in_rotation
    }

    /// Starts nothing more, on any partition.
    pub(crate) fn stop(&mut self) {
        self.stopped = true;
    }

    /// Starts nothing more on this partition.
    pub(crate) fn drain(&mut self, id: PartitionId) {
        self.partitions[id].draining = true;
    }

    pub(crate) fn active(&self, id: PartitionId) -> usize {
        self.partitions[id].active
    }

    /// Forgets a partition. Whatever is still reported for it is ignored.
    pub(crate) fn release(&mut self, id: PartitionId) {
        self.abandon(|job| job.partition == id);
        self.jobs.retain(|_, job| job.partition != id);
        let jobs = &self.jobs;
        self.reason_bytes = jobs.iter().map(|(_, job)| job.reason_bytes()).sum();
        self.backoffs
            .retain(|Reverse((_, job))| jobs.contains(*job));
        self.due_retries.retain(|job| jobs.contains(*job));
        self.due_dead_letters.retain(|job| jobs.contains(*job));
        self.rotation.retain(|other| *other != id);
        self.load -= self.partitions.remove(id).load;
    }

    /// Stops waiting for every task under way. Their records stay unfinished. Says how many.
    pub(crate) fn abandon_all(&mut self) -> usize {
        let active = self.attempts + self.dead_letter_writes;
        self.abandon(|_| true);
        active
    }

    fn abandon(&mut self, is_meant: impl Fn(&Job) -> bool) {
        let active = self
            .jobs
            .iter()
            .filter(|(_, job)| job.activity != Activity::Waiting && is_meant(job));
        for id in active.map(|(id, _)| id).collect::<Vec<JobId>>() {
            self.end_activity(id);
            self.stale.push(Ticket {
                job: id,
                serial: self.jobs[id].serial,
            });
        }
    }

    /// The progress of every partition whose position is known.
    pub(crate) fn checkpoints(&self) -> HashMap<PartitionId, Checkpoint> {
        let mut unfinished: Vec<Vec<i64>> = vec![Vec::new(); self.partitions.capacity()];
        for (_, job) in &self.jobs {
            unfinished[job.partition].push(job.record.offset());
        }
        let checkpoint = |(id, partition): (PartitionId, &Partition)| {
            unfinished[id].sort_unstable();
            Some((id, partition.tracker.checkpoint(&unfinished[id])?))
        };
        self.partitions.iter().filter_map(checkpoint).collect()
    }

    /// `skipped` counts from the last call.
    pub(crate) fn take_stats(&mut self) -> Stats {
        let jobs = self.jobs.iter().map(|(_, job)| job.record.fetched_at());
        let waiting = self
            .partitions
            .iter()
            .filter_map(|(_, partition)| partition.tracker.oldest_fetch());
        Stats {
            in_flight: self.attempts,
            buffered: self.load,
            oldest_fetch: jobs.chain(waiting).min(),
            skipped: std::mem::take(&mut self.skipped),
        }
    }

    fn enter_rotation(&mut self, id: PartitionId) {
        if !std::mem::replace(&mut self.partitions[id].in_rotation, true) {
            self.rotation.push_back(id);
        }
    }
}
