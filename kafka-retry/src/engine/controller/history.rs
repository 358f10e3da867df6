//! What is known of the failures with one symptom: the rounds since the service last changed.

use super::model::{LIKELY, Model, SIGNIFICANT, Sample, fit};

const ROUNDS: usize = 32;
/// No service is quite steady, so a round weighs no more than one in which so many calls pass.
const MOST_PASSED: f64 = 60.0;
/// Slowing down would cost more than this share of failures does.
pub(super) const FEW: f64 = 0.125;
/// Failures may look like chance by mistake, so that is tested again: after so many rounds, and
/// then ever more rarely.
const FIRST_TRUST: u32 = 8;
const LONGEST_TRUST: u32 = 128;

#[derive(Clone)]
pub(super) struct History {
    samples: Vec<Sample>,
    pub(super) model: Model,
    evidence: f64,
    /// For how many rounds chance was last trusted to explain failures, and how many are left.
    trust: u32,
    trust_left: u32,
    /// Whether these samples have shown failures to come at a lower rate too.
    is_tested: bool,
}

impl History {
    pub(super) fn new() -> Self {
        Self {
            samples: Vec::new(),
            model: Model::FLAWLESS,
            evidence: 0.0,
            trust: 0,
            trust_left: 0,
            is_tested: false,
        }
    }

    /// With `was_cut` the round had a lower limit for these failures, and with `may_cut` the next may.
    pub(super) fn add(&mut self, mut sample: Sample, was_cut: bool, may_cut: bool) {
        sample.had_reserve = sample.limit.is_infinite()
            && !sample.is_flawless()
            && self.samples.last().is_none_or(Sample::is_flawless);
        let weight = (MOST_PASSED / sample.passed).min(1.0);
        (sample.calls, sample.passed) = (sample.calls * weight, sample.passed * weight);
        let was_test = was_cut && !self.model.has_chance_failures();
        if self.trust_left == 1 {
            self.forget();
        } else if self.samples.len() == ROUNDS {
            self.samples.remove(0);
        }
        self.trust_left = self.trust_left.saturating_sub(1);
        let suspects_load = may_cut && self.trust_left == 0;

        let before = fit(&self.samples, suspects_load);
        self.samples.push(sample);
        let mut after = fit(&self.samples, suspects_load);
        // No model explains this round along with the others, so the service has changed.
        if after.misfit - before.misfit > 2.0 * SIGNIFICANT {
            self.forget();
            self.samples.push(sample);
            after = fit(&self.samples, suspects_load);
            self.trust_left = (self.trust_left).min(1 + self.trust / (2 * FIRST_TRUST));
        }
        (self.model, self.evidence) = (after.model, after.evidence);

        if self.model.has_chance_failures() && self.trust_left == 0 && (may_cut || was_test) {
            self.trust = (self.trust * 2).clamp(FIRST_TRUST, LONGEST_TRUST);
            // One round alone has no other rate to compare with.
            (self.trust_left, self.is_tested) = (self.trust, self.samples.len() > 1);
        }
    }

    fn forget(&mut self) {
        self.samples.clear();
        self.is_tested = false;
    }

    pub(super) fn was_over_capacity(&self) -> bool {
        let (with, without) = (self.model, self.model.without_capacity());
        (self.samples.last()).is_some_and(|it| without.misfit(it) - with.misfit(it) > LIKELY)
    }

    /// Whether more calls have failed than chance explains.
    pub(super) fn is_surge(&self, sample: Sample) -> bool {
        sample.passed < sample.calls * self.model.passes
            && self.model.without_capacity().misfit(&sample) > SIGNIFICANT
    }

    /// Whether failures are known to rise with the rate.
    pub(super) fn proves_load(&self) -> bool {
        self.evidence > SIGNIFICANT
    }

    /// Whether the load is known not to be the cause of such failures.
    pub(super) fn rules_out_load(&self) -> bool {
        let are_few = self.model.has_chance_failures() && self.model.passes >= 1.0 - FEW;
        self.model.capacity.is_infinite() && self.evidence < LIKELY && (self.is_tested || are_few)
    }
}
