//! What follows from a call's result: each record is finished, waits for a retry or is given up.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::controller::{Answer, Refusal};
use super::symptom::Symptom;
use super::trial::{Company, Ruling};
use super::{Activity, Call, CallId, Engine, JobId, Ticket, Trouble};
use crate::failure::{FailureKind, GaveUpBecause, Reason, Unlogged};
use crate::policy::{GiveUp, LONGEST_WAIT, Load};
use crate::record::Record;

const DEAD_LETTER_RETRY: Duration = Duration::from_secs(1);
/// While many dead letters wait, their reasons are cut short, since the buffer does not count them.
const MAX_REASON_BYTES: usize = 8 << 20;
const SHORT_REASON_BYTES: usize = 64;

/// A `Failure` whose text has been taken, since that runs the user's code.
#[derive(Clone, Debug)]
pub(crate) struct Failed {
    pub(crate) kind: FailureKind,
    pub(crate) delay: Option<Duration>,
    pub(crate) message: String,
    pub(crate) detail: Unlogged,
}

pub(crate) type AttemptResult = Result<(), Box<Failed>>;

pub(crate) enum CallResult {
    Whole(AttemptResult),
    /// As many as the call has records.
    Each(Vec<AttemptResult>),
}

impl CallResult {
    pub(crate) fn as_slice(&self) -> &[AttemptResult] {
        match self {
            Self::Whole(result) => std::slice::from_ref(result),
            Self::Each(results) => results,
        }
    }

    pub(crate) fn is_success(&self) -> bool {
        self.as_slice().iter().all(Result::is_ok)
    }
}

/// What follows from a failed attempt.
pub(crate) enum RetryDecision {
    Retry {
        record: Record,
        delay: Duration,
        message: String,
        /// It would have been given up, but no call has succeeded of late.
        is_held: bool,
    },
    /// The policy says what becomes of the record.
    GiveUp { record: Record, reason: Arc<Reason> },
}

impl Engine {
    pub(crate) fn report(
        &mut self,
        id: CallId,
        result: CallResult,
        now: Instant,
        decisions: &mut Vec<RetryDecision>,
    ) {
        let call = self.calls.remove(id);
        self.retries.running -= usize::from(call.is_retry);
        self.stale_calls.retain(|stale| *stale != id);
        let results = result.as_slice();
        self.learn_from(&call, results, now);

        let failed_as_one = call.tickets.len() > 1 && matches!(result, CallResult::Whole(_));
        let has_success = results.iter().any(Result::is_ok);
        if has_success && call.is_retry {
            self.count_accepted_half(&call);
        }
        for (index, ticket) in call.tickets.iter().enumerate() {
            if !self.end_attempt(*ticket) {
                continue;
            }
            match &results[index.min(results.len() - 1)] {
                Ok(()) => {
                    self.tally.handled += 1;
                    self.finish(ticket.job, now);
                }
                Err(failed) if failed.kind == FailureKind::Filtered && !failed_as_one => {
                    self.tally.filtered += 1;
                    self.finish(ticket.job, now);
                }
                Err(failed) => {
                    if self.jobs[ticket.job].trouble.is_none() {
                        self.blame.failed_first(call.number);
                    }
                    let company = match &result {
                        CallResult::Whole(_) if failed_as_one => Company::Failed,
                        _ if has_success => Company::Succeeded,
                        _ => Company::None,
                    };
                    let half = (company == Company::Failed
                        && self.splits(ticket.job, failed, &call))
                    .then(|| self.halving.halve(call.number, call.tickets.len()));
                    self.hold_back_lane(ticket.job, half, now);
                    decisions.extend(self.fail(ticket.job, failed, &call, company, now));
                    if half.is_some() {
                        self.trouble(ticket.job, now).failed_at_size = 0;
                    }
                }
            }
        }
    }

    pub(crate) fn report_write(&mut self, ticket: Ticket, is_written: bool, now: Instant) {
        if ticket.is_valid(&self.jobs) {
            let job = &mut self.jobs[ticket.job];
            job.activity = Activity::Waiting;
            self.partitions[job.partition].active.dead_letter_writes -= 1;
            self.dead_letter_writes -= 1;
            self.count_as_ordinary(ticket.job);
            match is_written {
                true => self.finish(ticket.job, now),
                false => self.retries.back_off(ticket.job, now + DEAD_LETTER_RETRY),
            }
        }
    }

    /// Says whether the attempt's result counts.
    fn end_attempt(&mut self, ticket: Ticket) -> bool {
        ticket.is_valid(&self.jobs) && self.leave_call(ticket.job)
    }

    fn leave_call(&mut self, id: JobId) -> bool {
        let job = &mut self.jobs[id];
        let was_in_call = job.activity == Activity::Attempt;
        if was_in_call {
            job.activity = Activity::Waiting;
            self.partitions[job.partition].active.attempts -= 1;
        }
        was_in_call
    }

    /// Voids the results of what follows a failed record in its lane and its call.
    fn hold_back_lane(&mut self, failed: JobId, half: Option<(u64, usize)>, now: Instant) {
        let mut next = Some(failed);
        while let Some(id) = next.filter(|id| *id == failed || self.leave_call(*id)) {
            if half.is_some() {
                self.trouble(id, now).half = half;
            }
            self.jobs[id].record.detach();
            next = self.jobs[id].next_in_lane;
        }
    }

    /// Tells the controller and the blame what the call shows of the service.
    #[inline]
    fn learn_from(&mut self, call: &Call, results: &[AttemptResult], now: Instant) {
        let has_asked =
            |result: &AttemptResult| !result.as_ref().is_err_and(|it| it.kind.made_no_call());
        let index = results.iter().position(Result::is_ok);
        let index = index.or_else(|| results.iter().position(has_asked));
        let Some(index) = index.filter(|it| call.tickets[*it].is_valid(&self.jobs)) else {
            return self.controller.skipped(now);
        };
        let id = call.tickets[index].job;
        let trouble = self.jobs[id].trouble.as_deref();
        let has_long_failed = self.has_long_failed(id, now);
        let refusal = results[index].as_ref().err().map(|failed| Refusal {
            key: self.jobs[id].record.entry().key_hash,
            kind: failed.kind,
            symptom: Symptom::of(failed),
            has_failed_alone: trouble.is_some_and(|it| {
                it.evidence.alone.total() > 0 || self.blame.stands_out(&it.evidence)
            }) || self.jobs[id].key_failing_since.is_some(),
            has_long_failed,
        });
        let answer = Answer {
            took: now - call.started,
            in_flight: self.calls.len() + 1,
            earlier_failures: trouble.map(|it| it.evidence.failures).unwrap_or_default(),
            refusal,
        };
        if refusal.is_none() {
            // What a halving has cured was not chance.
            let by_chance = trouble.map_or(0, |it| it.failed_at_size);
            self.blame
                .accepted(call.number, answer.earlier_failures.at_most(by_chance), now);
        }
        if refusal.is_none() || !has_long_failed {
            self.earn_doubtful_calls(has_long_failed, now);
        }
        self.controller.answered(answer, now);
    }

    pub(super) fn trouble(&mut self, id: JobId, now: Instant) -> &mut Trouble {
        self.jobs[id].trouble(&self.blame, now)
    }

    fn fail(
        &mut self,
        id: JobId,
        failed: &Failed,
        call: &Call,
        company: Company,
        now: Instant,
    ) -> Option<RetryDecision> {
        use FailureKind::{Cancelled, Filtered, Permanent, Throttled};
        if failed.kind == Cancelled {
            self.retries.push_due(id, now);
            return None;
        }
        let was_reread = self.jobs[id].is_reread;
        self.count_as_ordinary(id);
        let mut record = self.jobs[id].record.clone();
        let ruling = self.judge(id, failed, call, company, now);
        if let Ruling::GiveUp(because) = ruling {
            if matches!(because, GaveUpBecause::AttemptsExhausted) {
                record.attempt = self.policy.max_attempts.unwrap_or(record.attempt);
                self.jobs[id].record.attempt = record.attempt;
            }
            if self.has_long_failed(id, now) {
                self.earn_doubtful_calls(true, now);
            }
            let reason = self.give_up(id, because, failed, now);
            return Some(RetryDecision::GiveUp { record, reason });
        }

        // The same for all records of a call, so that they come back as one batch.
        let mut jitter = fastrand::Rng::with_seed(self.random.get_seed() ^ call.number);
        let trouble = self.trouble(id, now);
        let failures = trouble.failures.into();
        let is_halved = trouble.half.is_some_and(|(by, _)| by == call.number);
        let delay = match (failed.kind, failed.delay) {
            (Permanent | Filtered, None) if is_halved => Duration::ZERO,
            // The controller does the rest, and a growing backoff would leave the service idle.
            (Throttled, Some(asked)) => asked.max(self.policy.backoff.initial),
            (_, asked) => {
                (self.policy.backoff.delay(failures, &mut jitter)).max(asked.unwrap_or_default())
            }
        };
        let retry_at = now + delay.min(LONGEST_WAIT);
        self.retries.back_off(id, retry_at);
        // It was read again only for this turn.
        let is_in_the_way = was_reread
            && self.is_stuck(&self.jobs[id], now)
            && !self.is_buffer_low(Load::default());
        if is_in_the_way || self.share(self.load) > 1.0 {
            self.evict(id);
        }
        Some(RetryDecision::Retry {
            record,
            delay: retry_at - now,
            message: failed.message.clone(),
            is_held: matches!(ruling, Ruling::Hold) && self.blame.is_in_the_dark(now),
        })
    }

    fn give_up(
        &mut self,
        id: JobId,
        because: GaveUpBecause,
        failed: &Failed,
        now: Instant,
    ) -> Arc<Reason> {
        let (mut message, mut detail) = (&*failed.message, failed.detail.clone());
        if self.reason_bytes > MAX_REASON_BYTES {
            message = &message[..message.floor_char_boundary(SHORT_REASON_BYTES)];
            detail = Unlogged::default();
        }
        let message = message.to_owned();
        let reason = Arc::new(Reason {
            because,
            message,
            detail,
        });
        self.reason_bytes += reason.bytes();
        let trouble = self.trouble(id, now);
        (trouble.reason, trouble.held_for) = (Some(Arc::clone(&reason)), None);
        match self.policy.give_up {
            GiveUp::Stop => self.stop(),
            GiveUp::Discard => self.finish(id, now),
            GiveUp::DeadLetter => self.due_dead_letters.push_back(id),
        }
        reason
    }

    pub(super) fn finish(&mut self, id: JobId, now: Instant) {
        let job = self.remove_job(id);
        let lane = self.lane_of(&job.record);
        let partition = &mut self.partitions[job.partition];
        if partition.left_in_log.len() > 0 && job.record.entry().has_key() {
            partition.left_in_log.move_on(job.record.entry().key_hash);
        }
        if let Some(id) = job.next_in_lane {
            let next = &mut self.jobs[id];
            next.is_first_in_lane = true;
            let given_up = job.trouble.as_ref().filter(|it| it.reason.is_some());
            next.key_failing_since = given_up.map(|it| job.key_failing_since.unwrap_or(it.since));
            next.has_bad_key = given_up.is_some() && job.key_failing_since.is_some();
            match (next.activity, &next.trouble) {
                (Activity::Waiting, None) => partition.ready.push_back(id),
                (Activity::Waiting, Some(_)) => self.retries.push_due(id, now),
                _ => {}
            }
        } else if let Some(lane) = lane {
            partition.lanes.remove(&lane);
        }
        self.enter_rotation(job.partition);
    }
}
