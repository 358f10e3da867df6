//! A batch that fails as one is halved, in search of a bad record.

use super::symptom::Symptom;
use super::{Call, Engine, Failed, JobId, Ticket};
use crate::failure::FailureKind;

/// One half in two has the bad record, so each halving yields one accepted half. After so many more,
/// there is none to find: the batches failed in a fault of the service, and may be whole again.
const IN_VAIN: u32 = 16;
/// One failed batch in so many is tried whole again, or nothing could show that batches fail by chance.
const CONTROL: u64 = 8;

#[derive(Default)]
pub(super) struct Halving {
    /// How far they outnumber the batches that were halved.
    accepted_halves: u32,
    last_halved: u64,
    /// The searches that began up to this call are over.
    last_in_vain: u64,
}

impl Halving {
    pub(super) fn halve(&mut self, call: u64, size: usize) -> (u64, usize) {
        // Each key in the batch asks.
        if std::mem::replace(&mut self.last_halved, call) != call {
            self.accepted_halves = self.accepted_halves.saturating_sub(1);
        }
        (call, size.div_ceil(2))
    }
}

impl Engine {
    /// Whether a batch that failed as one is halved, in search of a bad record.
    pub(super) fn splits(&self, id: JobId, failed: &Failed, call: &Call) -> bool {
        let is_whole = self.max_batch_size(id) == self.policy.max_batch_size;
        let is_control = is_whole && call.number.is_multiple_of(CONTROL);
        match failed.kind {
            FailureKind::Throttled | FailureKind::Cancelled => false,
            FailureKind::Filtered => true,
            kind if kind != FailureKind::Permanent && is_control => false,
            _ => {
                let trouble = self.jobs[id].trouble.as_ref();
                let failures = trouble.map_or(0, |it| it.failed_at_size);
                // One that has had a result of its own does not fail its whole batch.
                !trouble.is_some_and(|it| it.has_failed_in_batch)
                    && !self
                        .blame
                        .chance_explains(Symptom::of(failed), failures.saturating_add(1))
            }
        }
    }

    pub(super) fn count_accepted_half(&mut self, call: &Call) {
        let is_half = |it: &Ticket| {
            it.is_valid(&self.jobs) && self.max_batch_size(it.job) < self.policy.max_batch_size
        };
        if call.tickets.iter().any(is_half) {
            self.halving.accepted_halves = self.halving.accepted_halves.saturating_add(1);
            if self.halving.accepted_halves == IN_VAIN {
                self.halving.last_in_vain = self.last_call;
            }
        }
    }

    pub(super) fn max_batch_size(&self, id: JobId) -> usize {
        let half = self.jobs[id].trouble.as_ref().and_then(|it| it.half);
        let half = half.filter(|(call, _)| *call > self.halving.last_in_vain);
        half.map_or(self.policy.max_batch_size, |(_, size)| size)
    }
}
