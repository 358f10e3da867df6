//! The answers at one rate, and whether they differ from others by more than chance.

use std::ops::AddAssign;

use super::Answer;
use crate::failure::FailureKind;

/// A difference counts from this many standard errors on.
pub(super) const SIGNIFICANT: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Round {
    pub(super) seconds: f64,
    pub(super) share: Share,
    /// The accepted calls, against the earlier failures of their records. That leaves out bad
    /// records, which are never accepted, but shows a change only a backoff later, unless the
    /// service throttles.
    pub(super) healthy: Share,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Share {
    pub(super) accepted: f64,
    pub(super) refused: f64,
}

impl Round {
    /// What is assumed of a service at first.
    pub(super) const FLAWLESS: Self = {
        let share = Share {
            accepted: 100.0,
            refused: 0.0,
        };
        Self {
            seconds: 0.0,
            share,
            healthy: share,
        }
    };

    #[inline]
    pub(super) fn note(&mut self, answer: Answer, is_refused: bool) {
        self.share.refused += f64::from(is_refused);
        self.share.accepted += f64::from(!is_refused);
        match answer.refusal {
            Some(refusal) => {
                let is_news =
                    refusal.kind == FailureKind::Throttled && answer.earlier_failures == 0;
                self.healthy.refused += f64::from(is_news);
            }
            None => {
                self.healthy.accepted += 1.0;
                self.healthy.refused += f64::from(answer.earlier_failures);
            }
        }
    }

    pub(super) fn rate(&self) -> f64 {
        self.share.calls() / self.seconds
    }

    pub(super) fn accepted_rate(&self) -> f64 {
        self.share.accepted / self.seconds
    }

    pub(super) fn is_worse_than(&self, usual: &Self) -> bool {
        self.share.is_below(usual.share) && self.healthy.is_below(usual.healthy)
    }
}

impl AddAssign for Round {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.share += other.share;
        self.healthy += other.healthy;
    }
}

impl Share {
    pub(super) fn calls(self) -> f64 {
        self.accepted + self.refused
    }

    pub(super) fn value(self) -> f64 {
        self.accepted / self.calls()
    }

    pub(super) fn is_below(self, other: Self) -> bool {
        let both = (self.accepted + other.accepted) / (self.calls() + other.calls());
        let variance = both * (1.0 - both) * (self.calls().recip() + other.calls().recip());
        other.value() - self.value() > SIGNIFICANT * variance.sqrt()
    }
}

impl AddAssign for Share {
    fn add_assign(&mut self, other: Self) {
        self.accepted += other.accepted;
        self.refused += other.refused;
    }
}
