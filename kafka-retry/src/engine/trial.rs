//! A record is on trial when its next failure could give it up. That call needs a witness.

use tokio::time::Instant;

use super::{Engine, JobId, Ticket, Trouble};

impl Engine {
    /// Whether the record's next call counts only if it follows a success.
    pub(super) fn is_on_trial(&self, id: JobId, now: Instant) -> bool {
        let job = &self.jobs[id];
        let is_last_call = |trouble: &Trouble| {
            let is_alone = self.max_batch_size(id) == 1;
            trouble.is_held || (is_alone && self.exceeded_limit(&job.record, 0, now).is_some())
        };
        (job.trouble.as_deref())
            .is_some_and(|it| it.owes_attempt || (self.policy.breaker && is_last_call(it)))
    }

    /// Only the last two calls of a record that is unavailable need a witness. For an earlier one
    /// to count, any success since its failure will do.
    fn has_attempts_to_spare(&self, id: JobId, now: Instant) -> bool {
        let job = &self.jobs[id];
        job.trouble.as_ref().is_some_and(|it| it.owes_attempt)
            && self.exceeded_limit(&job.record, 2, now).is_none()
    }

    /// Whether it has gone on failing while as many calls succeeded as it takes to open the breaker.
    pub(super) fn stands_out(&self, trouble: &Trouble) -> bool {
        self.blame.successes() - trouble.successes_before >= self.policy.failures_to_open.into()
            && !self.blame.chance_explains(trouble.failed_calls.total())
    }

    fn has_witness(&self, trouble: &Trouble, now: Instant) -> bool {
        let any_will_do = !self.blame.chance_explains(trouble.failures_alone)
            && !trouble.owes_attempt
            && self.stands_out(trouble);
        self.blame
            .has_witness(trouble.last_call, self.calls.len(), now)
            || (any_will_do && !self.blame.is_in_the_dark(now))
    }

    /// Whether a failure of a call that starts now would count, with a witness or by the allowance.
    pub(super) fn can_be_judged(&self, id: JobId, now: Instant) -> bool {
        self.jobs[id].trouble.as_ref().is_none_or(|trouble| {
            let has_evidence = match self.has_attempts_to_spare(id, now) {
                true => self.blame.has_succeeded_since(trouble.last_call),
                false => self.has_witness(trouble, now),
            };
            has_evidence
                || (!trouble.owes_attempt && self.retries.running < self.blame.allowance(now))
        })
    }

    /// Notes which of a retry's records have a witness, and says whether any has.
    pub(super) fn call_witness(&mut self, tickets: &[Ticket], now: Instant) -> bool {
        let mut is_witnessed = false;
        for ticket in tickets {
            let trouble = self.jobs[ticket.job].trouble.as_ref();
            let is_early = self.has_attempts_to_spare(ticket.job, now);
            let has_witness = !is_early
                && self.is_on_trial(ticket.job, now)
                && trouble.is_some_and(|it| self.has_witness(it, now));
            let Some(trouble) = &mut self.jobs[ticket.job].trouble else {
                continue;
            };
            trouble.has_witness = has_witness;
            is_witnessed |= has_witness;
            let counts =
                has_witness || (is_early && self.blame.has_succeeded_since(trouble.last_call));
            if std::mem::take(&mut trouble.owes_attempt) && counts {
                self.spend_attempt(ticket.job);
            }
        }
        is_witnessed
    }
}
