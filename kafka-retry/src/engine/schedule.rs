//! Which record runs next, and what follows from its outcome.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::breaker::PROBE_INTERVAL;
use super::tracker::Next;
use super::{Activity, Engine, Job, JobId, Load, PartitionId};
use crate::failure::{FailureKind, Reason};
use crate::record::Record;
use crate::settings::{GiveUp, LONGEST_WAIT, Ordering};

/// Each write holds a second copy of its record, in the producer.
const MAX_DEAD_LETTER_WRITES: usize = 64;
const DEAD_LETTER_RETRY: Duration = Duration::from_secs(1);

/// While many letters wait, their reasons are cut short, since the buffer does not count them.
const MAX_REASON_BYTES: usize = 8 << 20;
const SHORT_REASON_BYTES: usize = 64;
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// Names the job that a task is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ticket {
    pub(super) job: JobId,
    pub(super) serial: u64,
}

/// Work for the runner: an attempt, or with a reason a dead-letter write.
pub(crate) struct Task {
    pub(crate) ticket: Ticket,
    pub(crate) record: Record,
    pub(crate) dead_letter: Option<Arc<Reason>>,
}

pub(crate) enum Outcome {
    /// The handler succeeded, or the dead letter was acknowledged.
    Done,
    Failed(FailureKind, String),
    DeadLetterFailed,
}

/// What follows from a failed attempt.
pub(crate) enum Verdict {
    Retry {
        record: Record,
        delay: Duration,
        message: String,
    },
    /// The policy says what becomes of the record.
    GaveUp { record: Record, reason: Arc<Reason> },
}

impl Engine {
    /// Adds to `tasks` all that may start now.
    pub(crate) fn start(&mut self, now: Instant, tasks: &mut Vec<Task>) {
        while let Some(&Reverse((due, id))) = self.backoffs.peek()
            && due <= now
        {
            self.backoffs.pop();
            match self.jobs[id].reason {
                Some(_) => self.due_dead_letters.push_back(id),
                None => self.due_retries.push_back(id),
            }
        }
        while self.dead_letter_writes < MAX_DEAD_LETTER_WRITES
            && let Some(id) = self.due_dead_letters.pop_front()
        {
            // This goes on during a drain, or the next owner would call the handler again.
            tasks.push(self.begin(id, Activity::DeadLetter));
        }
        while !self.stopped
            && self.attempts < self.policy.concurrency
            && self.breaker.next_probe().is_none_or(|due| due <= now)
            && let Some((id, is_retry)) = self.next_attempt()
        {
            let is_probe = self.breaker.is_open();
            if is_probe {
                self.breaker.probed(now + self.probe_interval());
            }
            self.last_start_was_retry = is_retry;
            tasks.push(self.begin(id, Activity::Attempt { is_retry, is_probe }));
        }
    }

    /// Probes that hang must not take every worker, or none could go out until they time out.
    fn probe_interval(&self) -> Duration {
        let spare = self.policy.concurrency.div_ceil(2);
        if self.attempts < spare {
            return PROBE_INTERVAL;
        }
        let spread = self.policy.attempt_timeout.div_f64(spare as f64);
        spread.clamp(PROBE_INTERVAL, LONGEST_PROBE_INTERVAL)
    }

    /// When `start` may have more to give although nothing was fetched or reported.
    pub(crate) fn next_wake(&self, now: Instant) -> Option<Instant> {
        let backoff = self.backoffs.peek().map(|Reverse((due, _))| *due);
        let probe = self.breaker.next_probe().filter(|due| *due > now);
        backoff.into_iter().chain(probe).min()
    }

    pub(crate) fn is_breaker_open(&self) -> bool {
        self.breaker.is_open()
    }

    /// The tasks that were under way when their partition was released. The runner must drop
    /// them before it starts others, or a key could run twice at once.
    pub(crate) fn take_stale(&mut self) -> Vec<Ticket> {
        std::mem::take(&mut self.stale)
    }

    pub(crate) fn report(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        now: Instant,
    ) -> Option<Verdict> {
        let id = ticket.job;
        self.jobs
            .get(id)
            .filter(|job| job.serial == ticket.serial)?;
        match (self.end_activity(id), outcome) {
            (Activity::Waiting, _) => {}
            (Activity::Attempt { is_probe, .. }, Outcome::Failed(FailureKind::Filtered, _)) => {
                if is_probe {
                    self.breaker.probe_again(now);
                }
                self.finish(id);
            }
            (Activity::Attempt { is_probe, .. }, Outcome::Failed(kind, message)) => {
                return Some(self.fail(id, kind, message, is_probe, now));
            }
            (Activity::Attempt { .. }, Outcome::Done) => {
                self.breaker.succeeded();
                self.finish(id);
            }
            (Activity::DeadLetter, Outcome::Done) => self.finish(id),
            (_, _) => self.backoffs.push(Reverse((now + DEAD_LETTER_RETRY, id))),
        }
        None
    }

    fn fail(
        &mut self,
        id: JobId,
        kind: FailureKind,
        mut message: String,
        was_probe: bool,
        now: Instant,
    ) -> Verdict {
        let job = &mut self.jobs[id];
        job.record.detach();
        let record = job.record.clone();
        let permanent = kind == FailureKind::Permanent;
        // A permanent failure is about the record. It says nothing of the service.
        if self.policy.breaker && !permanent {
            self.breaker.failed(record.entry().key_hash, now);
        }
        let counts = !was_probe && !self.breaker.is_open();
        let exhausted = counts
            && self
                .policy
                .max_attempts
                .is_some_and(|max| record.attempt >= max);

        if permanent || exhausted {
            if self.reason_bytes > MAX_REASON_BYTES {
                message = message[..message.floor_char_boundary(SHORT_REASON_BYTES)].to_owned();
            }
            self.reason_bytes += message.len();
            let reason = Arc::new(Reason { permanent, message });
            job.reason = Some(Arc::clone(&reason));
            match self.policy.give_up {
                GiveUp::Stop => self.stop(),
                GiveUp::Discard => self.finish(id),
                GiveUp::DeadLetter(_) => self.due_dead_letters.push_back(id),
            }
            return Verdict::GaveUp { record, reason };
        }

        job.record.attempt = record.attempt.saturating_add(u32::from(counts));
        let mut delay = self.policy.backoff.delay(record.attempt, &mut self.random);
        if let FailureKind::RetryAfter(asked) = kind {
            delay = delay.max(asked.min(LONGEST_WAIT));
        }
        self.backoffs.push(Reverse((now + delay, id)));
        Verdict::Retry {
            record,
            delay,
            message,
        }
    }

    /// Retries go first, since they hold back the commit, but only up to half of the workers: keys
    /// that fail slowly must not starve the healthy ones.
    fn next_attempt(&mut self) -> Option<(JobId, bool)> {
        let retry_first = match self.policy.concurrency {
            _ if self.breaker.is_open() => self.breaker.probes_with_a_retry(),
            1 => !self.last_start_was_retry,
            workers => self.retries < workers / 2,
        };
        if retry_first && let Some(id) = self.next_retry() {
            return Some((id, true));
        }
        match self.next_untried() {
            Some(id) => Some((id, false)),
            None => Some((self.next_retry()?, true)),
        }
    }

    fn next_retry(&mut self) -> Option<JobId> {
        loop {
            let id = self.due_retries.pop_front()?;
            if !self.partitions[self.jobs[id].partition].draining {
                return Some(id);
            }
        }
    }

    fn next_untried(&mut self) -> Option<JobId> {
        loop {
            let id = self.rotation.pop_front()?;
            if !self.partitions[id].draining
                && let Some(job) = self.partitions[id]
                    .ready
                    .pop_front()
                    .or_else(|| self.admit(id))
            {
                self.rotation.push_back(id);
                return Some(job);
            }
            self.partitions[id].in_rotation = false;
        }
    }

    /// Takes records from the tracker until one may start. Those before it queue in their lanes.
    fn admit(&mut self, id: PartitionId) -> Option<JobId> {
        loop {
            let partition = &mut self.partitions[id];
            if self.policy.ordering == Ordering::Partition && !partition.lanes.is_empty() {
                return None;
            }
            let record = match partition.tracker.next()? {
                Next::Unfinished(record) => record,
                Next::Finished(record) => {
                    self.skipped += 1;
                    self.unload(id, &record);
                    continue;
                }
            };
            let lane = lane_of(self.policy.ordering, &record);
            self.next_serial += 1;
            let job = self.jobs.insert(Job {
                serial: self.next_serial,
                partition: id,
                record,
                next_in_lane: None,
                activity: Activity::Waiting,
                reason: None,
            });
            let Some(previous) = lane.and_then(|lane| partition.lanes.insert(lane, job)) else {
                return Some(job);
            };
            self.jobs[previous].next_in_lane = Some(job);
            self.jobs[job].record.detach();
        }
    }

    fn begin(&mut self, id: JobId, activity: Activity) -> Task {
        let job = &mut self.jobs[id];
        job.activity = activity;
        self.partitions[job.partition].active += 1;
        if let Activity::Attempt { is_retry, .. } = activity {
            self.attempts += 1;
            self.retries += usize::from(is_retry);
        } else {
            self.dead_letter_writes += 1;
        }
        Task {
            ticket: Ticket {
                job: id,
                serial: job.serial,
            },
            record: job.record.clone(),
            dead_letter: job.reason.clone(),
        }
    }

    pub(super) fn end_activity(&mut self, id: JobId) -> Activity {
        let job = &mut self.jobs[id];
        let activity = std::mem::replace(&mut job.activity, Activity::Waiting);
        match activity {
            Activity::Waiting => return activity,
            Activity::Attempt { is_retry, .. } => {
                self.attempts -= 1;
                self.retries -= usize::from(is_retry);
            }
            Activity::DeadLetter => self.dead_letter_writes -= 1,
        }
        self.partitions[job.partition].active -= 1;
        activity
    }

    fn finish(&mut self, id: JobId) {
        let job = self.jobs.remove(id);
        self.reason_bytes -= job.reason_bytes();
        let partition = &mut self.partitions[job.partition];
        if let Some(next) = job.next_in_lane {
            partition.ready.push_back(next);
        } else if let Some(lane) = lane_of(self.policy.ordering, &job.record) {
            partition.lanes.remove(&lane);
        }
        self.unload(job.partition, &job.record);
        self.enter_rotation(job.partition);
    }

    fn unload(&mut self, id: PartitionId, record: &Record) {
        let load = Load {
            records: 1,
            bytes: record.entry().size as usize,
        };
        self.load -= load;
        self.partitions[id].load -= load;
    }
}

fn lane_of(ordering: Ordering, record: &Record) -> Option<u64> {
    match ordering {
        Ordering::Key => Some(record.entry())
            .filter(|entry| entry.has_key())
            .map(|entry| entry.key_hash),
        Ordering::Partition => Some(0),
        Ordering::None => None,
    }
}
