//! Where records that have failed wait, and which of them may go next.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use tokio::time::Instant;

use super::blame::WITNESS_LIFETIME;
use super::symptom::Symptom;
use super::{Engine, JobId, Tickets};
use crate::policy::Ordering;

/// A record that has failed so often in vain, and more than chance explains, has failed for long.
const LONG_FAILED: u8 = 10;
/// Calls that will hardly achieve anything get this share, and when there is nothing else to do,
/// as many go as in an outage.
const DOUBTFUL_SHARE: f64 = 0.1;
/// A queue may be too long to search for each probe, so it takes the best of so many.
const PROBE_CANDIDATES: usize = 8;

#[derive(Default)]
pub(super) struct Retries {
    backoffs: BinaryHeap<Reverse<(Instant, JobId)>>,
    /// By `Queue`, each with the time from which it may go without a witness.
    queues: [VecDeque<(JobId, Instant)>; QUEUES.len()],
    turn: usize,
    /// The calls that are left of `DOUBTFUL_SHARE`, and when one may go regardless.
    credit: f64,
    next_free_call: Option<Instant>,
    /// How many of the running calls are retries.
    pub(super) running: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    /// It has failed more often than chance explains, and only a call that follows a success brings
    /// it nearer to its end. So it waits a while for one.
    OnTrial,
    /// It too goes after a success, but may use the doubtful calls' share at once: with few keys,
    /// a wait would stop them all.
    HoldingBack,
    Due,
    LongFailed,
}

const QUEUES: [Queue; 4] = [
    Queue::OnTrial,
    Queue::HoldingBack,
    Queue::Due,
    Queue::LongFailed,
];

impl Retries {
    pub(super) fn back_off(&mut self, job: JobId, until: Instant) {
        self.backoffs.push(Reverse((until, job)));
    }

    pub(super) fn push_due(&mut self, job: JobId, now: Instant) {
        self.queues[Queue::Due as usize].push_back((job, now));
    }

    pub(super) fn retain(&mut self, is_kept: impl Fn(JobId) -> bool) {
        self.backoffs.retain(|Reverse((_, job))| is_kept(*job));
        for queue in &mut self.queues {
            queue.retain(|(job, _)| is_kept(*job));
        }
    }

    /// When one may go although nothing else has happened.
    pub(super) fn wakes(&self, dark_from: Option<Instant>) -> [Option<Instant>; 4] {
        let on_trial = self.queues[Queue::OnTrial as usize].front();
        let is_waiting = self.queues.iter().any(|queue| !queue.is_empty());
        [
            self.backoffs.peek().map(|Reverse((due, _))| *due),
            on_trial.map(|(_, from)| *from),
            self.next_free_call.filter(|_| is_waiting),
            dark_from.filter(|_| is_waiting),
        ]
    }
}

impl Engine {
    /// When a record that had failed for long is finished, others like it may be so too.
    #[inline]
    pub(super) fn earn_doubtful_calls(&mut self, has_finished_one: bool, now: Instant) {
        let earned = if has_finished_one {
            2.0
        } else {
            self.retries.next_free_call = Some(now + self.controller.idle_interval());
            DOUBTFUL_SHARE
        };
        self.retries.credit = (self.retries.credit + earned).min(self.policy.concurrency as f64);
    }

    /// Puts the records whose backoff is over into their queues.
    pub(super) fn end_backoffs(&mut self, now: Instant) {
        while let Some(&Reverse((due, id))) = self.retries.backoffs.peek()
            && due <= now
        {
            self.retries.backoffs.pop();
            let queue = if self.jobs[id].reason().is_some() {
                self.due_dead_letters.push_back(id);
                continue;
            } else if self.has_long_failed(id, now) {
                // One that has met only an outage must not wait behind all that always fail.
                let trouble = self.jobs[id].trouble.as_ref();
                match trouble.is_some_and(|it| it.evidence.alone.total() > 0 || it.is_inherited) {
                    true => Queue::LongFailed,
                    false => Queue::HoldingBack,
                }
            } else if self.is_on_trial(id, now) && !self.is_chance(id) {
                if self.holds_back_others(id) {
                    Queue::HoldingBack
                } else {
                    Queue::OnTrial
                }
            } else {
                Queue::Due
            };
            let wait = WITNESS_LIFETIME * u32::from(queue == Queue::OnTrial);
            self.retries.queues[queue as usize].push_back((id, now + wait));
        }
    }

    /// A commit does not say how long a record has failed. The last ones in the log may have met
    /// only a short outage, and must not wait behind all that always fail.
    pub(super) fn try_youngest_first(&mut self, now: Instant) {
        self.end_backoffs(now);
        let queue = self.retries.queues[Queue::LongFailed as usize].make_contiguous();
        queue.sort_by_cached_key(|(id, _)| {
            let job = &self.jobs[*id];
            let position = self.partitions[job.partition].tracker.position();
            position.map(|position| position - job.record.offset())
        });
    }

    /// Whether healthy records too fail as often as this one has.
    fn is_chance(&self, id: JobId) -> bool {
        let trouble = self.jobs[id].trouble.as_ref();
        trouble.is_none_or(|it| self.blame.unusual(it.own_failures()).next().is_none())
    }

    pub(super) fn has_long_failed(&self, id: JobId, now: Instant) -> bool {
        let job = &self.jobs[id];
        job.trouble.as_ref().is_some_and(|trouble| {
            // Calls that spent its first attempts were not in vain.
            let spent = (self.policy.max_attempts).map_or(0, |_| job.record.attempt - 1);
            let long = LONG_FAILED + spent.min(LONG_FAILED.into()) as u8;
            let failures = trouble.own_failures();
            let is_hopeless = |symptom: Symptom| {
                failures[symptom] >= long
                    && !self.blame.chance_explains(symptom, failures[symptom])
                    && (trouble.evidence.alone[symptom] > 0
                        || (self.policy.breaker && self.blame.is_in_the_dark(now)))
            };
            trouble.is_inherited || Symptom::ALL.into_iter().any(is_hopeless)
        })
    }

    fn holds_back_others(&self, id: JobId) -> bool {
        let job = &self.jobs[id];
        job.next_in_lane.is_some()
            || self.partitions[job.partition]
                .left_in_log
                .leaves_later(job.record.entry())
            || self.policy.ordering == Ordering::Partition
    }

    /// The first record of a queue, if it may go, and whether its call is a doubtful one.
    fn may_go(&self, queue: Queue, now: Instant) -> Option<(JobId, bool)> {
        let &(id, from) = self.retries.queues[queue as usize].front()?;
        let has_spare_calls = from <= now && self.rotation.is_empty();
        let is_useful =
            || !self.has_long_failed(id, now) && self.can_be_judged(id, has_spare_calls, now);
        // Probes are few in any case, and the one healthy record may wait in any queue.
        if queue == Queue::Due || self.controller.is_probing() || is_useful() {
            return Some((id, false));
        }
        let due = &self.retries.queues[Queue::Due as usize];
        let is_free = self.rotation.is_empty() && due.is_empty();
        let is_idle = self.calls.is_empty() || self.blame.is_in_the_dark(now);
        let is_time = self.retries.next_free_call <= Some(now);
        let has_share = self.retries.credit >= 1.0 || (is_free && is_idle && is_time);
        (has_share && from <= now).then_some((id, true))
    }

    /// The less a record has failed, the likelier it is a healthy one.
    fn put_best_probe_first(&mut self, queue: Queue) {
        let waiting = &mut self.retries.queues[queue as usize];
        let failed_calls = |place: &usize| {
            let trouble = self.jobs[waiting[*place].0].trouble.as_ref();
            trouble.map(|it| it.failed_calls)
        };
        if waiting.len() > 1 {
            let places = [(); PROBE_CANDIDATES].map(|()| self.random.usize(..waiting.len()));
            let best = places.into_iter().min_by_key(failed_calls);
            waiting.swap(0, best.unwrap_or(0));
        }
    }

    /// Takes due retries and what follows them in their lanes, into a batch that suits them all.
    /// Says whether untried records may fill that up.
    pub(super) fn take_retries(&mut self, now: Instant, tickets: &mut Tickets) -> bool {
        if self.retries.queues.iter().all(VecDeque::is_empty) {
            return true;
        }
        let mut max_size = self.policy.max_batch_size;
        for _ in QUEUES {
            // They take turns, or the one with the bad records could get every probe.
            self.retries.turn = (self.retries.turn + 1) % QUEUES.len();
            let queue = QUEUES[self.retries.turn];
            if self.controller.is_probing() {
                self.put_best_probe_first(queue);
            }
            while let Some((first, is_doubtful)) = self.may_go(queue, now) {
                if !self.partitions[self.jobs[first].partition].draining {
                    let (before, is_evicted) = (tickets.len(), self.asks_for_record(first));
                    let lane =
                        std::iter::successors(Some(first), |id| self.jobs[*id].next_in_call());
                    for id in lane.filter(|_| !is_evicted) {
                        max_size = max_size.min(self.max_batch_size(id));
                        if tickets.len() >= max_size {
                            break;
                        }
                        tickets.push(self.ticket(id));
                    }
                    if tickets.len() == before && !is_evicted {
                        // It begins the next batch, or larger ones could keep it out for ever.
                        self.retries.turn += QUEUES.len() - 1;
                        return false;
                    }
                    if is_doubtful && self.retries.credit >= 1.0 {
                        self.retries.credit -= 1.0;
                    } else if is_doubtful {
                        self.retries.next_free_call = Some(now + self.controller.idle_interval());
                    }
                }
                self.retries.queues[queue as usize].pop_front();
                if tickets.len() >= max_size {
                    return false;
                }
            }
        }
        self.retries.turn += usize::from(!tickets.is_empty());
        max_size == self.policy.max_batch_size
    }
}
