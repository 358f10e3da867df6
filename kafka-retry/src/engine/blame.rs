//! Blame needs evidence: a record is given up only while the service is seen to accept others.
//!
//! A record fails *alone* if it has failed in that way before, and another call has succeeded since.
//! That success is its *witness*. A record that fails alone more often than chance explains is bad.
//! Any other may be a healthy one at the start of a fault, so a success lets only a few of those go.
//!
//! Calls are known by their numbers, which ascend in the order in which they start.

use std::time::Duration;

use tokio::time::Instant;

use super::Call;
use super::symptom::{BySymptom, Failures, Symptom};

/// How long a record waits for a success, and how long one counts as recent.
pub(super) const WITNESS_LIFETIME: Duration = Duration::from_secs(3);
const ALLOWANCE: usize = 3;
/// Without a success, one more record may be given up this often.
pub(super) const ALLOWANCE_INTERVAL: Duration = Duration::from_secs(60);
/// How many accepted records the usual number of failures is taken from.
pub(super) const USUAL_OVER: f64 = 64.0;
/// By chance, about one healthy record in a thousand fails so often that it looks bad.
const CHANCE: f64 = 1e-3;

/// What speaks against one record.
#[derive(Default)]
pub(super) struct Evidence {
    /// Failed probes are left out, since they say nothing of their records.
    pub(super) failures: Failures,
    /// The failures that had a witness, those of probes too.
    pub(super) alone: Failures,
    /// Zero where it has not failed in that way.
    last_calls: BySymptom<u64>,
    /// The count of successes at its first failure.
    successes_before: u64,
}

/// How strongly a failure speaks against its record.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Guilt {
    Unknown,
    Alone,
    /// Chance does not explain it.
    Proven,
    /// It is proven twice over, so an overload does not explain it either.
    Certain,
}

#[derive(Default)]
pub(super) struct Blame {
    /// The latest call that has succeeded, and when the last success came.
    witness: Option<(u64, Instant)>,
    successes: u64,
    /// How many successes it takes for a record that goes on failing to stand out.
    many_successes: u64,
    /// The calls after the witness whose records were given up without proof.
    unproven: Vec<u64>,
    /// How many of those have drawn on the allowance.
    drawn: usize,
    /// The latest calls in which a record failed for the first time, in order, one for each record.
    first_failures: [u64; ALLOWANCE + 1],
    /// When a record was last given up without proof.
    last_unproven: Option<Instant>,
    /// Moving averages of how often a record has failed before it is accepted.
    usual_failures: BySymptom<f64>,
}

impl Evidence {
    pub(super) fn add(&mut self, symptom: Symptom, call: &Call, is_alone: bool) {
        self.last_calls[symptom] = call.number;
        if is_alone {
            self.alone.add(symptom);
        }
        if !call.is_probe {
            self.failures.add(symptom);
        }
    }
}

impl Blame {
    pub(super) fn new(many_successes: u32) -> Self {
        Self {
            many_successes: many_successes.into(),
            ..Self::default()
        }
    }

    pub(super) fn no_evidence(&self) -> Evidence {
        Evidence {
            successes_before: self.successes,
            ..Evidence::default()
        }
    }

    #[inline]
    pub(super) fn accepted(&mut self, call: u64, earlier_failures: Failures, now: Instant) {
        self.successes += 1;
        for (usual, failures) in self.usual_failures.0.iter_mut().zip(earlier_failures.0) {
            // The least keeps an average that only decays from ending in slow, subnormal numbers.
            *usual += (f64::from(failures).max(f64::EPSILON) - *usual) / USUAL_OVER;
        }
        self.witness = Some((self.witness.map_or(call, |(it, _)| it.max(call)), now));
        // A slow call may be the last to pass before a fault, so it speaks only for earlier ones.
        self.unproven.retain(|it| *it > call);
        self.drawn = self.drawn.saturating_sub(1).min(self.unproven.len());
    }

    pub(super) fn failed_first(&mut self, call: u64) {
        self.first_failures[0] = self.first_failures[0].max(call);
        self.first_failures.sort_unstable();
    }

    /// Whether more new records than the allowance have failed since the witness.
    fn is_spreading(&self) -> bool {
        (self.witness).is_none_or(|(call, _)| call < self.first_failures[0])
    }

    /// Whether a call has succeeded since the record last failed in this way.
    pub(super) fn has_witness(&self, evidence: &Evidence, symptom: Symptom) -> bool {
        let success = self.witness.map_or(0, |(call, _)| call);
        (1..success).contains(&evidence.last_calls[symptom])
    }

    /// Whether healthy records too fail so often in this way, on this service.
    pub(super) fn chance_explains(&self, symptom: Symptom, failures: u8) -> bool {
        let usual = self.usual_failures[symptom];
        // The count stops at its largest value.
        failures == 0
            || (failures < u8::MAX && (usual / (usual + 1.0)).powi(failures.into()) > CHANCE)
    }

    /// The ways in which a record has failed more often than healthy ones do.
    pub(super) fn unusual(&self, failures: Failures) -> impl Iterator<Item = Symptom> {
        (Symptom::ALL.into_iter()).filter(move |it| !self.chance_explains(*it, failures[*it]))
    }

    /// Whether the record has gone on failing while many calls succeeded.
    pub(super) fn stands_out(&self, evidence: &Evidence) -> bool {
        self.successes - evidence.successes_before >= self.many_successes
            && self.unusual(evidence.failures).next().is_some()
    }

    /// What one more failure would show, beside the evidence so far.
    pub(super) fn guilt(
        &self,
        evidence: &Evidence,
        symptom: Symptom,
        is_alone: bool,
        now: Instant,
    ) -> Guilt {
        let alone = evidence.alone[symptom];
        let is_beyond_chance = !self.chance_explains(symptom, alone);
        match is_alone {
            true if !self.chance_explains(symptom, alone / 2) => Guilt::Certain,
            true if is_beyond_chance => Guilt::Proven,
            true => Guilt::Alone,
            // The last bad records of a backlog have no success after them. In a fault, new ones fail too.
            false
                if is_beyond_chance
                    && self.stands_out(evidence)
                    && !self.is_in_the_dark(now)
                    && !self.is_spreading() =>
            {
                Guilt::Proven
            }
            false => Guilt::Unknown,
        }
    }

    /// How many more records may be given up without proof. A fault that begins just after a
    /// success must cost no more than are in flight, and the allowance.
    pub(super) fn room(&self, in_flight: usize) -> usize {
        (in_flight + ALLOWANCE).saturating_sub(self.unproven.len())
    }

    /// How many records may be given up without any evidence.
    pub(super) fn allowance(&self, in_flight: usize, now: Instant) -> usize {
        let has_come_back = (self.last_unproven).is_some_and(|it| now - it >= ALLOWANCE_INTERVAL);
        let left = self.room(in_flight).min(ALLOWANCE - self.drawn);
        left.max(has_come_back.into())
    }

    /// Whether a record that has reached its limit in this call is given up.
    pub(super) fn convicts(
        &mut self,
        guilt: Guilt,
        call: &Call,
        may_use_allowance: bool,
        now: Instant,
    ) -> bool {
        let reserved = if may_use_allowance { 0 } else { ALLOWANCE };
        match guilt {
            Guilt::Proven | Guilt::Certain => return true,
            Guilt::Alone if self.room(call.in_flight) > reserved => {}
            _ if may_use_allowance && self.allowance(call.in_flight, now) > 0 => {
                self.drawn = ALLOWANCE.min(self.drawn + 1);
            }
            _ => return false,
        }
        self.unproven.push(call.number);
        self.last_unproven = Some(now);
        true
    }

    /// Whether no call has succeeded of late.
    pub(super) fn is_in_the_dark(&self, now: Instant) -> bool {
        self.dark_from() <= Some(now)
    }

    pub(super) fn dark_from(&self) -> Option<Instant> {
        self.witness.map(|(_, ended)| ended + WITNESS_LIFETIME)
    }
}
