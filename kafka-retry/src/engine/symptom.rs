//! Failures are counted by how they look, so that the noise of one cause does not hide another.

use std::ops::{Index, IndexMut};

use super::Failed;
use crate::failure::FailureKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom {
    /// A failure of any kind but `permanent` that asks for a wait. Earlier throttling must not count
    /// against a record that is then refused for good.
    RetryAfter,
    Throttled,
    Unavailable,
    Permanent,
    Other,
}

impl Symptom {
    pub(super) const ALL: [Self; 5] = [
        Self::RetryAfter,
        Self::Throttled,
        Self::Unavailable,
        Self::Permanent,
        Self::Other,
    ];

    pub(super) fn of(failed: &Failed) -> Self {
        match failed.kind {
            FailureKind::Permanent => Self::Permanent,
            _ if failed.delay.is_some() => Self::RetryAfter,
            FailureKind::Throttled => Self::Throttled,
            FailureKind::Unavailable => Self::Unavailable,
            _ => Self::Other,
        }
    }

    /// Whether the service asks for less load.
    pub(super) fn is_throttling(self) -> bool {
        matches!(self, Self::RetryAfter | Self::Throttled)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BySymptom<T>(pub(super) [T; Symptom::ALL.len()]);

impl<T> Index<Symptom> for BySymptom<T> {
    type Output = T;

    fn index(&self, symptom: Symptom) -> &T {
        &self.0[symptom as usize]
    }
}

impl<T> IndexMut<Symptom> for BySymptom<T> {
    fn index_mut(&mut self, symptom: Symptom) -> &mut T {
        &mut self.0[symptom as usize]
    }
}

/// How often a record has failed in each way.
pub(super) type Failures = BySymptom<u8>;

impl Failures {
    pub(super) fn add(&mut self, symptom: Symptom) {
        self[symptom] = self[symptom].saturating_add(1);
    }

    pub(super) fn at_most(self, most: u8) -> Self {
        Self(self.0.map(|it| it.min(most)))
    }

    pub(super) fn total(self) -> u32 {
        self.0.into_iter().map(u32::from).sum()
    }
}
