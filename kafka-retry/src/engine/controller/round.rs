//! The answers under one limit.

use std::iter::Sum;
use std::time::Duration;

use tokio::time::Instant;

use super::Answer;
use super::model::Sample;
use crate::engine::symptom::{BySymptom, Symptom};

/// Services count their limits by the second.
pub(super) const ROUND: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub(super) start: Instant,
    /// Until it has ended, the least that it will have.
    pub(super) length: Duration,
    /// With the calls whose answers say nothing of the service.
    pub(super) sent: f64,
    pub(super) calls: f64,
    pub(super) accepted: f64,
    refused: BySymptom<f64>,
    /// The failures that came right after another.
    repeated: f64,
    /// Whether the last answer was a failure.
    is_failing: bool,
    /// The failures that are known not to be their records' fault.
    innocent: BySymptom<f64>,
}

/// The calls that failed in one way, beside the accepted ones.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Odds {
    pub(super) refused: f64,
    accepted: f64,
    pub(super) innocent: f64,
}

impl Round {
    pub(super) fn new(start: Instant) -> Self {
        Self {
            start,
            length: ROUND,
            sent: 0.0,
            calls: 0.0,
            accepted: 0.0,
            refused: BySymptom::default(),
            repeated: 0.0,
            is_failing: false,
            innocent: BySymptom::default(),
        }
    }

    #[inline]
    pub(super) fn note(&mut self, answer: Answer) {
        self.calls += 1.0;
        let earlier = answer.earlier_failures;
        let was_failing = std::mem::replace(&mut self.is_failing, answer.refusal.is_some());
        if let Some(refusal) = answer.refusal {
            let symptom = refusal.symptom;
            self.refused[symptom] += 1.0;
            self.repeated += f64::from(was_failing);
            let says_so = symptom.is_throttling() && earlier[symptom] == 0;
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
        self.sent.max(1.0) / self.length.as_secs_f64()
    }

    /// Accepted calls a second.
    pub(super) fn goodput(&self) -> f64 {
        self.accepted / self.length.as_secs_f64()
    }

    /// Whether most failures have followed another, as at the end of a rate limit's second.
    pub(super) fn fails_in_runs(&self) -> bool {
        self.repeated * 2.0 > self.calls - self.accepted
    }

    pub(super) fn sample(&self, symptom: Symptom, limit: f64) -> Sample {
        Sample {
            rate: self.rate(),
            limit: limit.max(self.rate()),
            calls: self.calls,
            passed: self.calls - self.refused[symptom],
            had_reserve: false,
        }
    }

    pub(super) fn odds(&self, symptom: Symptom) -> Odds {
        Odds {
            refused: self.refused[symptom],
            accepted: self.accepted,
            innocent: self.innocent[symptom],
        }
    }
}

impl Odds {
    /// Bad records fail at any rate. Overload shows in that it hits healthy ones too.
    pub(super) fn hits_healthy_records(self) -> bool {
        // One record alone may be counted in two rounds.
        self.innocent > 2.0 && self.innocent * 8.0 > self.refused.min(self.accepted)
    }
}

impl Sum for Odds {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            refused: sum.refused + it.refused,
            accepted: sum.accepted + it.accepted,
            innocent: sum.innocent + it.innocent,
        })
    }
}
