//! Decides how a call ends. Pure: the dice are passed in.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use crate::api::{CallOutcome, Faults, RecordId};

pub(crate) const POISON: u16 = 422;
pub(crate) const THROTTLED: u16 = 429;
const UNAVAILABLE: CallOutcome = CallOutcome::Failed(503);
const RANDOM_FAILURES: [CallOutcome; 5] = [
    CallOutcome::Failed(408),
    CallOutcome::Failed(500),
    CallOutcome::Failed(502),
    UNAVAILABLE,
    CallOutcome::Disconnected,
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Fate {
    pub(crate) outcome: CallOutcome,
    pub(crate) latency: Duration,
    pub(crate) retry_after_seconds: u32,
}

/// Dice that depend on nothing else: not on the topic, the group or the order of calls.
pub(crate) fn seeded_dice(seed: u64, record: Option<RecordId>, attempt: u32) -> StdRng {
    let RecordId { partition, offset } = record.unwrap_or(RecordId::new(-1, -1));
    let words = [seed, partition as u64, offset as u64, attempt.into()].map(u64::to_le_bytes);
    let mut bytes = [0; 32];
    bytes.copy_from_slice(words.as_flattened());
    StdRng::from_seed(bytes)
}

pub(crate) fn decide(
    faults: &Faults,
    record: Option<RecordId>,
    attempt: u32,
    dice: &mut impl Rng,
) -> Fate {
    // Every die is thrown every time, so that changing one fault does not reshuffle the others.
    let [throttled, failed, unanswered] = [
        faults.percent_throttled,
        faults.percent_of_error,
        faults.percent_unanswered,
    ]
    .map(|percent| dice.random::<f64>() * 100.0 < percent.unwrap_or(0.0));
    let failure = RANDOM_FAILURES[dice.random_range(0..RANDOM_FAILURES.len())];

    let outcome = if faults.outage_ms.is_some_and(|left| left > 0) {
        UNAVAILABLE
    } else if faults
        .poison
        .iter()
        .flatten()
        .any(|&poison| Some(poison) == record)
    {
        CallOutcome::Failed(POISON)
    } else if attempt <= faults.fail_first_attempts.unwrap_or(0) {
        UNAVAILABLE
    } else if throttled {
        CallOutcome::Failed(THROTTLED)
    } else if failed {
        failure
    } else if unanswered {
        CallOutcome::Unanswered
    } else {
        CallOutcome::Accepted
    };
    let failure_latency = faults.failure_latency_ms.filter(|_| !outcome.is_accepted());
    Fate {
        outcome,
        latency: Duration::from_millis(failure_latency.or(faults.latency_ms).unwrap_or(0)),
        retry_after_seconds: faults.retry_after_seconds.unwrap_or(1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcomes(percent: f64, seed: u64, attempt: u32) -> Vec<CallOutcome> {
        let faults = Faults {
            percent_of_error: Some(percent),
            ..Faults::default()
        };
        let records = (0..2000).map(|offset| Some(RecordId::new(0, offset)));
        records
            .map(|id| decide(&faults, id, attempt, &mut seeded_dice(seed, id, attempt)).outcome)
            .collect()
    }

    #[test]
    fn the_share_of_failures_is_the_percentage() {
        let failures = |percent| {
            outcomes(percent, 1, 1)
                .iter()
                .filter(|outcome| !outcome.is_accepted())
                .count()
        };
        assert_eq!((failures(0.0), failures(100.0)), (0, 2000));
        assert!((1430..1570).contains(&failures(75.0)));
    }

    #[test]
    fn every_kind_of_random_failure_occurs_and_no_other() {
        let seen = outcomes(100.0, 1, 1);
        assert!(RANDOM_FAILURES.iter().all(|kind| seen.contains(kind)));
        assert!(seen.iter().all(|kind| RANDOM_FAILURES.contains(kind)));
    }

    #[test]
    fn the_seed_and_the_attempt_decide() {
        assert_eq!(outcomes(50.0, 1, 1), outcomes(50.0, 1, 1));
        assert_ne!(outcomes(50.0, 1, 1), outcomes(50.0, 2, 1));
        assert_ne!(outcomes(50.0, 1, 1), outcomes(50.0, 1, 2));
    }

    #[test]
    fn a_failure_takes_the_latency_unless_it_has_its_own() {
        let millis = |percent, failure_latency_ms| {
            let faults = Faults {
                percent_of_error: Some(percent),
                latency_ms: Some(20),
                failure_latency_ms,
                ..Faults::default()
            };
            decide(&faults, None, 1, &mut rand::rng())
                .latency
                .as_millis()
        };
        assert_eq!(
            [
                millis(100.0, None),
                millis(100.0, Some(7)),
                millis(0.0, Some(7))
            ],
            [20, 7, 20]
        );
    }
}
