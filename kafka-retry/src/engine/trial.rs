//! What a failure means for its record: whether it spends an attempt, and whether that was the last.
//!
//! The policy sets the limits, `controller` says whether the load may be the cause, and `blame`
//! weighs the evidence.

use std::time::Duration;

use tokio::time::Instant;

use super::blame::{ALLOWANCE_INTERVAL, Guilt};
use super::controller::{Luck, Overload};
use super::symptom::Symptom;
use super::{Call, Engine, Failed, JobId};
use crate::failure::FailureKind::{Panic, Permanent, Retry, Throttled, Unavailable};
use crate::failure::GaveUpBecause;

/// What became of the other records of a call in which one failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Company {
    None,
    /// They failed with it as one, so any of them may be the cause.
    Failed,
    /// Some succeeded, so the service was up.
    Succeeded,
}

pub(super) enum Ruling {
    Retry,
    /// It has reached a limit, but may be healthy.
    Hold,
    GiveUp(GaveUpBecause),
}

impl Engine {
    /// Notes a failure, and says what follows from it.
    pub(super) fn judge(
        &mut self,
        id: JobId,
        failed: &Failed,
        call: &Call,
        company: Company,
        now: Instant,
    ) -> Ruling {
        let (kind, symptom) = (failed.kind, Symptom::of(failed));
        // Neither an outage nor the search for a batch's bad record spends attempts, or lengthens the backoff.
        let is_telling =
            company != Company::Failed && !call.is_probe && !self.controller.is_probing();
        let overload = self.overload(id, symptom, now);
        let trouble = self.jobs[id].trouble(&self.blame, now);
        let evidence = &mut trouble.evidence;
        let has_witness = self.blame.has_witness(evidence, symptom);
        let is_alone = has_witness || company == Company::Succeeded;
        let mut guilt = self.blame.guilt(evidence, symptom, is_alone, now);
        if company == Company::Succeeded {
            guilt = guilt.max(Guilt::Proven);
        }
        evidence.add(symptom, call, is_alone);
        // An outage may begin just after one witness, so it takes a first failure and two witnesses.
        let is_new_outage = kind == Unavailable && (has_witness || trouble.outages == 0);
        trouble.outages = trouble.outages.saturating_add(is_new_outage.into());
        let may_be_outage = !has_witness || trouble.outages <= 2;

        trouble.failed_calls = trouble.failed_calls.saturating_add(1);
        trouble.failures = trouble.failures.saturating_add(is_telling.into());
        trouble.failed_at_size = (trouble.failed_at_size).saturating_add((!call.is_probe).into());
        trouble.has_failed_in_batch =
            company != Company::Failed && (trouble.has_failed_in_batch || call.tickets.len() > 1);
        // With a bad record first in every key no probe can pass, so in the end probes count too.
        let is_probe = !is_telling && company != Company::Failed && matches!(kind, Retry | Panic);
        let probes = Some(trouble.failed_probes)
            .filter(|_| is_probe && now - trouble.since >= ALLOWANCE_INTERVAL);
        trouble.failed_probes = trouble.failed_probes.saturating_add(is_probe.into());

        let limit = match kind {
            Permanent if company != Company::Failed => Some(GaveUpBecause::Permanent),
            Throttled => None,
            Unavailable if may_be_outage => None,
            _ => (is_telling.then_some(0).or(probes))
                .and_then(|probes| self.exceeded_limit(id, probes, now)),
        };
        let may_be_load = overload != Overload::No && guilt != Guilt::Certain;
        if let Some(because) = limit
            && (!self.policy.breaker
                || (!may_be_load && self.blame.convicts(guilt, call, kind != Unavailable, now)))
        {
            return Ruling::GiveUp(because);
        }

        let counts = is_telling && overload != Overload::Seen;
        let has_limit = self.policy.max_attempts.is_some() || self.policy.max_age.is_some();
        let is_owed = counts && has_limit && kind == Unavailable;
        let trouble = self.jobs[id].trouble(&self.blame, now);
        trouble.owed_attempt = is_owed.then_some(symptom);
        let says_nothing_new = kind == Throttled || (!is_telling && kind != Unavailable);
        trouble.held_for =
            (limit.map(|_| symptom)).or(trouble.held_for.filter(|_| says_nothing_new));
        if counts && !is_owed && !matches!(kind, Throttled | Permanent) {
            self.spend_attempt(id);
        }
        limit.map_or(Ruling::Retry, |_| Ruling::Hold)
    }

    /// Whether the consumer's own load is the cause of a record's new failure.
    fn overload(&mut self, id: JobId, symptom: Symptom, now: Instant) -> Overload {
        let trouble = self.jobs[id].trouble(&self.blame, now);
        let failures = trouble.evidence.failures;
        if !self.policy.breaker
            || self.blame.is_in_the_dark(now)
            || (symptom == Symptom::Permanent && failures.total() > 0)
        {
            return Overload::No;
        }
        // The batches that failed with it, before they were halved, had no other cause.
        let own_failures = trouble.half.map_or(failures[symptom], |_| u8::MAX);
        let is_chance =
            |more| (self.blame).chance_explains(symptom, failures[symptom].saturating_add(more));
        let luck = match (is_chance(0), is_chance(1)) {
            (_, true) => Luck::Usual,
            (true, _) => Luck::UsualSoFar,
            _ => Luck::Unusual,
        };
        self.controller.overload(symptom, own_failures, luck)
    }

    fn spend_attempt(&mut self, id: JobId) {
        let attempt = &mut self.jobs[id].record.attempt;
        *attempt = (attempt.saturating_add(1)).min(self.policy.max_attempts.unwrap_or(u32::MAX));
    }

    /// A retry starts.
    pub(super) fn spend_owed_attempt(&mut self, id: JobId) {
        if let Some(trouble) = &mut self.jobs[id].trouble
            && let Some(symptom) = trouble.owed_attempt.take()
            && self.blame.has_witness(&trouble.evidence, symptom)
        {
            self.spend_attempt(id);
        }
    }

    fn exceeded_limit(&self, id: JobId, probes: u32, now: Instant) -> Option<GaveUpBecause> {
        let record = &self.jobs[id].record;
        let attempt = record.attempt.saturating_add(probes);
        if (self.policy.max_attempts).is_some_and(|max| attempt >= max) {
            return Some(GaveUpBecause::AttemptsExhausted);
        }
        let written = record.timestamp().to_millis();
        let written = written.and_then(|millis| u64::try_from(millis).ok());
        let by_timestamp = written
            .zip(self.wall_clock)
            .map(|(millis, (at, unix_time))| {
                (unix_time + (now - at)).saturating_sub(Duration::from_millis(millis))
            });
        // A timestamp may be missing, or lie in the future.
        let age = by_timestamp.max(Some(now - record.fetched_at()));
        (self.policy.max_age.is_some() && age >= self.policy.max_age)
            .then_some(GaveUpBecause::TooOld)
    }

    /// Whether the record's next call counts only if it follows a success.
    pub(super) fn is_on_trial(&self, id: JobId, now: Instant) -> bool {
        self.jobs[id].trouble.as_ref().is_some_and(|trouble| {
            let is_last = trouble.held_for.is_some()
                || (self.max_batch_size(id) == 1 && self.exceeded_limit(id, 0, now).is_some());
            trouble.owed_attempt.is_some() || (self.policy.breaker && is_last)
        })
    }

    /// Whether a failure of a call that starts now would count. A spare call need not be able to
    /// give the record up, since it adds to the proof.
    pub(super) fn can_be_judged(&self, id: JobId, has_spare_calls: bool, now: Instant) -> bool {
        let Some(trouble) = &self.jobs[id].trouble else {
            return true;
        };
        let (evidence, running) = (&trouble.evidence, self.retries.running);
        if let Some(symptom) = trouble.owed_attempt {
            return self.blame.has_witness(evidence, symptom);
        }
        let needed = match has_spare_calls || running < self.blame.room(self.calls.len()) {
            true => Guilt::Alone,
            false => Guilt::Proven,
        };
        let guilt = |symptom: Symptom| {
            let is_alone = self.blame.has_witness(evidence, symptom);
            self.blame.guilt(evidence, symptom, is_alone, now)
        };
        running < self.blame.allowance(self.calls.len(), now)
            || (Symptom::ALL.into_iter())
                .filter(|it| trouble.held_for.is_none_or(|held_for| held_for == *it))
                .any(|it| guilt(it) >= needed)
    }
}
