//! The answers at one rate, and whether some differ from others by more than chance.

use std::iter::Sum;
use std::ops::AddAssign;
use std::time::Duration;

use tokio::time::Instant;

use super::Answer;
use crate::engine::symptom::{BySymptom, Symptom};
use crate::failure::FailureKind::{Throttled, Unavailable};

/// Chance gives a likelihood ratio statistic above this about once in 2,000 comparisons.
pub(super) const SIGNIFICANT: f64 = 12.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub(super) start: Instant,
    pub(super) length: Duration,
    /// With the calls whose answers say nothing of the service.
    pub(super) sent: f64,
    pub(super) calls: f64,
    pub(super) accepted: f64,
    refused: BySymptom<f64>,
    /// The failures that are known not to be their records' fault.
    innocent: BySymptom<f64>,
}

/// The calls that failed in one way, beside all calls.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Odds {
    seconds: f64,
    sent: f64,
    calls: f64,
    pub(super) refused: f64,
    accepted: f64,
    pub(super) innocent: f64,
}

impl Round {
    pub(super) fn new(start: Instant) -> Self {
        Self {
            start,
            length: Duration::ZERO,
            sent: 0.0,
            calls: 0.0,
            accepted: 0.0,
            refused: BySymptom::default(),
            innocent: BySymptom::default(),
        }
    }

    #[inline]
    pub(super) fn note(&mut self, answer: Answer) {
        self.calls += 1.0;
        let earlier = answer.earlier_failures;
        if let Some(refusal) = answer.refusal {
            let symptom = refusal.symptom;
            self.refused[symptom] += 1.0;
            let says_so = symptom.is_throttling()
                && matches!(refusal.kind, Throttled | Unavailable)
                && earlier[symptom] == 0;
            self.innocent[symptom] += f64::from(says_so);
        } else {
            self.accepted += 1.0;
            for (innocent, failures) in self.innocent.0.iter_mut().zip(earlier.0) {
                *innocent += f64::from(failures);
            }
        }
    }

    /// Calls a second.
    pub(super) fn rate(&self) -> f64 {
        self.sent / self.length.as_secs_f64()
    }

    /// Accepted calls a second.
    pub(super) fn goodput(&self) -> f64 {
        self.accepted / self.length.as_secs_f64()
    }

    pub(super) fn odds(&self, symptom: Symptom) -> Odds {
        Odds {
            seconds: self.length.as_secs_f64(),
            sent: self.sent,
            calls: self.calls,
            refused: self.refused[symptom],
            accepted: self.accepted,
            innocent: self.innocent[symptom],
        }
    }
}

impl Odds {
    /// In so many calls that it is certain.
    pub(super) const NO_FAILURES: Self = Self {
        seconds: 0.0,
        sent: 0.0,
        calls: 1e9,
        refused: 0.0,
        accepted: 1e9,
        innocent: 0.0,
    };

    pub(super) fn share(self) -> f64 {
        self.refused / self.calls.max(1.0)
    }

    /// Calls a second.
    pub(super) fn rate(self) -> f64 {
        self.sent / self.seconds
    }

    /// What a lower rate would give, if all of these failures came from the load.
    pub(super) fn at_rate(self, rate: f64) -> Self {
        let spared = (self.calls * (1.0 - rate / self.rate())).clamp(0.0, self.refused);
        Self {
            calls: self.calls - spared,
            refused: self.refused - spared,
            ..self
        }
    }

    /// The share of the calls that is left without the failures beyond the usual ones.
    pub(super) fn admitted(self, usual: Self) -> f64 {
        ((1.0 - self.share()) / (1.0 - usual.share())).min(1.0)
    }

    /// Bad records fail at any rate. Overload shows in that it hits healthy ones too.
    pub(super) fn hits_healthy_records(self) -> bool {
        // One record alone may be counted in two rounds.
        self.innocent > 2.0 && self.has_innocent_failures()
    }

    pub(super) fn has_innocent_failures(self) -> bool {
        self.innocent * 8.0 > self.refused.min(self.accepted)
    }

    /// How far beyond chance these odds are the worse ones, and negative if they are the better.
    ///
    /// Failures of another symptom take calls away from this one or from the accepted ones, as the
    /// service happens to check. So a difference counts as far as it shows with and without them.
    pub(super) fn worse_than(self, other: Self) -> f64 {
        let g_test = |rest: fn(Self) -> f64| {
            let log_likelihood = |refused: f64, rest: f64| {
                let term = |n: f64| n * (n.max(1.0) / (refused + rest).max(1.0)).ln();
                term(refused) + term(rest)
            };
            let gain = log_likelihood(self.refused, rest(self))
                + log_likelihood(other.refused, rest(other))
                - log_likelihood(self.refused + other.refused, rest(self) + rest(other));
            (2.0 * gain).copysign(self.refused * rest(other) - other.refused * rest(self))
        };
        let (with, without) = (g_test(|it| it.calls - it.refused), g_test(|it| it.accepted));
        with.clamp(without.min(0.0), without.max(0.0))
    }
}

impl AddAssign for Odds {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.sent += other.sent;
        self.calls += other.calls;
        self.refused += other.refused;
        self.accepted += other.accepted;
        self.innocent += other.innocent;
    }
}

impl Sum for Odds {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |mut sum, it| {
            sum += it;
            sum
        })
    }
}
