//! What explains a series of rounds: a capacity, failures that come at any rate, or both.

/// Chance gives a difference in misfit above this about once in 2,000 comparisons.
pub(super) const SIGNIFICANT: f64 = 12.0;
/// And above this in one comparison of twelve.
pub(super) const LIKELY: f64 = SIGNIFICANT / 4.0;
/// No model is so sure of success that one failure in thousands refutes it.
const SUREST: f64 = 0.9999;

/// One round, as far as it concerns one symptom.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// Calls a second: on average, and at the most.
    pub(super) rate: f64,
    pub(super) limit: f64,
    pub(super) calls: f64,
    /// The calls that did not fail in this way.
    pub(super) passed: f64,
    /// Whether the service may have had a second's calls saved up, as in a full token bucket.
    pub(super) had_reserve: bool,
}

/// The service admits `capacity` calls a second, and of those the share `passes` does not fail.
#[derive(Clone, Copy)]
pub(super) struct Model {
    pub(super) capacity: f64,
    pub(super) passes: f64,
}

pub(super) struct Fit {
    pub(super) model: Model,
    /// How far beyond chance the failures rise with the rate.
    pub(super) evidence: f64,
    /// The least of any model.
    pub(super) misfit: f64,
}

impl Sample {
    pub(super) fn is_flawless(&self) -> bool {
        self.passed == self.calls
    }
}

impl Model {
    pub(super) const FLAWLESS: Self = Self {
        capacity: f64::INFINITY,
        passes: 1.0,
    };

    pub(super) fn has_chance_failures(self) -> bool {
        self.passes < 1.0
    }

    pub(super) fn without_capacity(self) -> Self {
        let capacity = f64::INFINITY;
        Self { capacity, ..self }
    }

    /// How unlikely the model makes the sample: its binomial deviance.
    pub(super) fn misfit(self, sample: &Sample) -> f64 {
        let Sample { calls, passed, .. } = *sample;
        // With neither a capacity nor a limit the quotient is NaN, which `min` turns into 1.
        let at = |rate: f64| calls * (self.passes * (self.capacity / rate).min(1.0)).min(SUREST);
        // A capacity alone gets the benefit of the doubt: refusals make keys wait, so the calls may
        // have come in bursts, as fast as the limit let them.
        let (lowest, highest) = match (self.has_chance_failures(), sample.had_reserve) {
            (true, _) => (sample.rate, sample.rate),
            (false, true) => (sample.rate / 2.0, sample.limit),
            (false, false) => (sample.rate, sample.limit),
        };
        let expected = passed.max(at(highest)).min(at(lowest));
        let term = |seen: f64, expected: f64| match seen > 0.0 {
            true => seen * (seen / expected).ln(),
            false => 0.0,
        };
        2.0 * (term(passed, expected) + term(calls - passed, calls - expected))
    }
}

/// The calls that passed for each call, or with `per` as the rate, for each second. NaN for no sample.
fn passed<'a>(samples: impl Iterator<Item = &'a Sample>, per: fn(&Sample) -> f64) -> f64 {
    let (passed, calls) = samples.fold((0.0, 0.0), |(passed, calls), it| {
        (passed + it.passed, calls + it.calls / per(it))
    });
    passed / calls
}

/// With `suspects_load`, a capacity alone is the answer unless the samples speak against it, since
/// the cut that follows puts it to the test. Otherwise a capacity needs proof.
pub(super) fn fit(samples: &[Sample], suspects_load: bool) -> Fit {
    let scored = |model: Model| (model, samples.iter().map(|it| model.misfit(it)).sum());
    let (chance, by_chance): (Model, f64) = scored(Model {
        passes: passed(samples.iter(), |_| 1.0),
        ..Model::FLAWLESS
    });
    // Any sample's rate may be the lowest that is over the capacity.
    let best = |passes: &dyn Fn(f64) -> f64| {
        let models = samples.iter().map(|edge| {
            let over = (samples.iter())
                .filter(|it| it.rate == edge.rate || (it.rate > edge.rate && !it.had_reserve));
            let passes = passes(edge.rate);
            let capacity = passed(over, |it| it.rate) / passes;
            Model { capacity, passes }
        });
        (models.filter(|it| it.passes > 0.0 && chance.has_chance_failures()))
            .map(scored)
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap_or((chance, f64::INFINITY))
    };
    let (load, by_load) = best(&|_| suspects_load.into());
    let (both, by_both) = best(&|edge| passed(samples.iter().filter(|it| it.rate < edge), |_| 1.0));
    let misfit = by_chance.min(by_load).min(by_both);
    let evidence = by_chance - by_both;
    let model = if by_load - misfit < LIKELY {
        load
    } else if evidence > SIGNIFICANT {
        both
    } else {
        chance
    };
    Fit {
        model,
        evidence,
        misfit,
    }
}
