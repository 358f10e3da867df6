//! Which records run next.

use std::hint::black_box;
use std::sync::Arc;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::tracker::Next;
use super::{Activity, Call, CallId, Engine, Job, JobId, PartitionId, Ticket, Tickets};
use crate::failure::Reason;
use crate::policy::Ordering;
use crate::record::Record;

/// Each write holds a second copy of its record, in the producer.
const MAX_DEAD_LETTER_WRITES: usize = 64;
/// So few stay in the processor's cache from start to finish, if the handler does not wait.
const RECORDS_PER_START: usize = 128;

/// Which record a probe takes. One that has failed may be a bad one, and so may its neighbours.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Probe {
    Newest,
    AnyUntried,
    Retry,
}

/// What the runner is to do.
#[derive(Default)]
pub(crate) struct Work {
    /// Calls that lost a record's partition. They must be dropped before any other starts, or a key
    /// could run twice at once, and reported as cancelled.
    pub(crate) stale_calls: Vec<CallId>,
    /// Each with how many of `records` it takes.
    pub(crate) calls: Vec<(CallId, usize)>,
    pub(crate) records: Vec<Record>,
    pub(crate) dead_letters: Vec<DeadLetterWrite>,
}

pub(crate) struct DeadLetterWrite {
    pub(crate) ticket: Ticket,
    pub(crate) record: Record,
    pub(crate) reason: Arc<Reason>,
}

/// What a search among a partition's fetched records has found.
enum Admitted {
    Job(JobId),
    NotYet,
    Nothing,
}

impl Engine {
    /// Adds to `work` what may start now. If it adds any, there may be more.
    pub(crate) fn start(&mut self, now: Instant, work: &mut Work) {
        work.stale_calls.append(&mut self.stale_calls);
        self.end_backoffs(now);
        // This goes on during a drain, or the next owner would call the handler again.
        while self.dead_letter_writes < MAX_DEAD_LETTER_WRITES
            && let Some(id) = self.due_dead_letters.pop_front()
        {
            work.dead_letters.extend(self.begin_write(id));
        }
        while !self.stopped
            && !self.paused
            && !self.is_commit_overdue
            && self.calls.len() < self.controller.max_in_flight()
            && work.records.len() < RECORDS_PER_START
            && self.controller.next_call().is_none_or(|due| due <= now)
            && self.start_call(now, work)
        {}
    }

    /// Reads the records that follow these calls in their lanes, to bring them into the processor's
    /// cache. They have waited long and lie far apart, and in short loops the waits for memory overlap.
    pub(crate) fn warm_cache(&self, calls: impl Iterator<Item = CallId>) {
        let next = calls.filter_map(|id| {
            let job = self.jobs.get(self.calls[id].tickets.last()?.job)?;
            self.jobs.get(job.next_in_lane?)
        });
        let next: SmallVec<[&Job; RECORDS_PER_START]> = next.collect();
        for job in &next {
            black_box((job.serial, job.is_first_in_lane, *job.record.entry()));
        }
        for job in &next {
            black_box(job.record.value().and_then(<[u8]>::first).copied());
        }
    }

    /// When `start` may have more to give although nothing was fetched or reported.
    pub(crate) fn next_wake(&self, now: Instant) -> Option<Instant> {
        let times = [self.controller.next_call(), self.batch_deadline()];
        let times = times
            .into_iter()
            .chain(self.retries.wakes(self.blame.dark_from()))
            .flatten();
        times.filter(|due| *due > now).min()
    }

    fn probe(&self) -> Option<Probe> {
        let turns = [
            Probe::Newest,
            Probe::AnyUntried,
            Probe::Newest,
            Probe::Retry,
        ];
        (self.controller.is_probing()).then(|| turns[self.last_call as usize % turns.len()])
    }

    /// Bad records come in runs, and a success from beyond the run keeps the breaker closed. So the
    /// search for a healthy record begins before the breaker opens.
    fn untried_probe(&self) -> Option<Probe> {
        (self.probe()).or(self.controller.is_near_halt().then_some(Probe::AnyUntried))
    }

    fn batch_deadline(&self) -> Option<Instant> {
        let first = &self.jobs[*self.gathered.first()?];
        Some(first.record.fetched_at() + self.policy.max_batch_wait)
    }

    /// Retries go first, since they hold back the commit, but only up to half of the workers: keys
    /// that fail slowly must not starve the healthy ones.
    fn start_call(&mut self, now: Instant, work: &mut Work) -> bool {
        let retry_first = match (self.probe(), self.controller.max_in_flight()) {
            (Some(probe), _) => probe == Probe::Retry,
            (None, 1) => !self.last_call_was_retry,
            // Where the rate is the limit, few workers are in use.
            (None, _) if self.controller.next_call().is_some() => !self.last_call_was_retry,
            (None, workers) => self.retries.running < workers / 2,
        };
        // A probe shares its call with no record that has failed.
        let may_mix = self.untried_probe().is_none();
        let mut tickets = Tickets::new();
        let mut has_room = retry_first && self.take_retries(now, &mut tickets);
        let mut is_retry = !tickets.is_empty();
        if !is_retry {
            self.take_untried(now, &mut tickets);
            let untried = tickets.len();
            let fills_up = untried < self.policy.max_batch_size && may_mix;
            if untried == 0 || fills_up {
                has_room = self.take_retries(now, &mut tickets);
                is_retry = tickets.len() > untried;
            }
        }
        if is_retry && has_room && may_mix {
            self.take_untried(now, &mut tickets);
        }
        if tickets.is_empty() {
            self.controller.idle();
            return false;
        }

        for ticket in &tickets {
            if is_retry {
                self.spend_owed_attempt(ticket.job);
            }
            let job = &mut self.jobs[ticket.job];
            job.activity = Activity::Attempt;
            self.partitions[job.partition].active.attempts += 1;
            work.records.push(job.record.clone());
        }
        let running = self.calls.iter().map(|(_, call)| call.started);
        self.controller.started(now, running);
        self.last_call += 1;
        self.last_call_was_retry = is_retry;
        self.retries.running += usize::from(is_retry);
        work.calls.push((self.calls.vacant_key(), tickets.len()));
        self.calls.insert(Call {
            number: self.last_call,
            started: now,
            in_flight: self.calls.len() + tickets.len(),
            tickets,
            is_retry,
            is_probe: self.controller.is_probing(),
        });
        true
    }

    #[inline]
    pub(super) fn ticket(&self, job: JobId) -> Ticket {
        let serial = self.jobs[job].serial;
        Ticket { job, serial }
    }

    /// Adds untried records to a call, if it has some already, a whole batch is there or its wait is over.
    fn take_untried(&mut self, now: Instant, tickets: &mut Tickets) {
        let max_size = self.policy.max_batch_size - tickets.len();
        if self.gathered.len() > max_size {
            return;
        } else if let Some(probe) = self.untried_probe() {
            if self.gathered.is_empty() {
                let probe = self.next_probe(probe);
                self.gathered.extend(probe);
            }
        } else if self.policy.max_batch_size == 1 {
            if let Some(id) = self.next_untried() {
                tickets.push(self.ticket(id));
            }
            return;
        } else {
            while self.gathered.len() < max_size {
                let mut next = self.next_untried();
                if next.is_none() {
                    break;
                }
                while let Some(id) = next.filter(|_| self.gathered.len() < max_size) {
                    self.gathered.push(id);
                    self.jobs[id].activity = Activity::Gathered;
                    next = self.jobs[id].next_in_call();
                }
            }
            if tickets.is_empty()
                && self.gathered.len() < max_size
                && self.batch_deadline() > Some(now)
            {
                return;
            }
        }
        tickets.extend(self.gathered.iter().map(|id| self.ticket(*id)));
        self.gathered.clear();
    }

    fn next_untried(&mut self) -> Option<JobId> {
        loop {
            let id = self.rotation.pop_front()?;
            let partition = &mut self.partitions[id];
            let admitted = match partition.ready.pop_front() {
                _ if partition.draining => Admitted::Nothing,
                Some(job) => Admitted::Job(job),
                None => self.admit(id),
            };
            let partition = &mut self.partitions[id];
            match admitted {
                Admitted::Nothing => partition.in_rotation = false,
                // Records are cheaper to keep in their blocks than in lanes, so a partition whose
                // keys are busy is searched only as far as others leave workers free.
                Admitted::NotYet => {
                    partition.search_depth = partition.search_depth.saturating_mul(2);
                    self.rotation.push_back(id);
                }
                Admitted::Job(job) => {
                    partition.search_depth = 1;
                    self.rotation.push_back(id);
                    return Some(job);
                }
            }
        }
    }

    /// Looks through all that is buffered: behind a run of bad records, healthy ones may wait.
    fn next_probe(&mut self, probe: Probe) -> Option<JobId> {
        for id in std::mem::take(&mut self.rotation) {
            self.partitions[id].search_depth = usize::MAX;
            while !self.partitions[id].draining
                && let Admitted::Job(job) = self.admit(id)
            {
                self.partitions[id].ready.push_back(job);
            }
            let partition = &mut self.partitions[id];
            partition.in_rotation = !partition.draining && !partition.ready.is_empty();
            self.rotation.extend(partition.in_rotation.then_some(id));
        }
        if probe == Probe::Newest {
            let arrival = |id: &PartitionId| {
                let record = &self.jobs[*self.partitions[*id].ready.back()?].record;
                Some((record.timestamp().to_millis(), record.fetched_at()))
            };
            let id = self.rotation.iter().copied().max_by_key(arrival)?;
            return self.partitions[id].ready.pop_back();
        }
        let id = *self.random.choice(&self.rotation)?;
        let ready = &mut self.partitions[id].ready;
        ready.remove(self.random.usize(..ready.len()))
    }

    /// Takes records from the tracker until one may start. Those before it queue in their lanes.
    fn admit(&mut self, id: PartitionId) -> Admitted {
        for _ in 0..self.partitions[id].search_depth {
            let partition = &mut self.partitions[id];
            if self.policy.ordering == Ordering::Partition
                && let Some(last) = partition.lanes.get(&0)
                && self.jobs[*last].activity != Activity::Gathered
            {
                return Admitted::Nothing;
            }
            match partition.tracker.next() {
                None => return Admitted::Nothing,
                Some(Next::Finished(record) | Next::Unfinished(record))
                    if partition.left_in_log.leaves(record.entry()) =>
                {
                    // The record at an earlier owner's mark has been tried.
                    let (left, entry) = (&mut partition.left_in_log, record.entry());
                    if !left.is_stuck_at(entry.key_hash, entry.offset) {
                        left.count(entry);
                    }
                    self.unload(id, &record);
                }
                Some(Next::Finished(record)) => {
                    self.tally.skipped += 1;
                    self.unload(id, &record);
                }
                Some(Next::Unfinished(record)) => {
                    let (job, previous) = self.join_lane(id, record);
                    if previous.is_none_or(|job| self.jobs[job].activity == Activity::Gathered) {
                        return Admitted::Job(job);
                    }
                }
            }
        }
        Admitted::NotYet
    }

    /// Makes a record the last job of its lane. Returns that job, and the one before it.
    pub(super) fn join_lane(&mut self, id: PartitionId, record: Record) -> (JobId, Option<JobId>) {
        let job = self.jobs.vacant_key();
        let lane = self.lane_of(&record);
        let previous = lane.and_then(|lane| self.partitions[id].lanes.insert(lane, job));
        if let Some(previous) = previous {
            self.jobs[previous].next_in_lane = Some(job);
        }
        self.last_serial += 1;
        self.jobs.insert(Job {
            serial: self.last_serial,
            partition: id,
            record,
            next_in_lane: None,
            is_first_in_lane: previous.is_none(),
            is_reread: false,
            is_evicted: false,
            activity: Activity::Waiting,
            trouble: None,
            key_failing_since: None,
            has_bad_key: false,
        });
        (job, previous)
    }

    fn begin_write(&mut self, id: JobId) -> Option<DeadLetterWrite> {
        if self.asks_for_record(id) {
            return None;
        }
        let (ticket, job) = (self.ticket(id), &mut self.jobs[id]);
        let reason = Arc::clone(job.reason()?);
        job.activity = Activity::DeadLetterWrite;
        self.partitions[job.partition].active.dead_letter_writes += 1;
        self.dead_letter_writes += 1;
        Some(DeadLetterWrite {
            ticket,
            record: job.record.clone(),
            reason,
        })
    }
}
