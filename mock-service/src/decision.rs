//! Decides how a call ends. Pure: the dice are passed in.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng};

use crate::api::{CallOutcome, Faults, RecordId};
use crate::caller::Caller;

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
    caller: &Caller,
    attempt: u32,
    is_over_the_rate: bool,
    dice: &mut impl Rng,
) -> CallOutcome {
    // Every die is thrown every time, so that changing one fault does not reshuffle the others.
    let [throttled, failed, unanswered] = [
        faults.percent_throttled,
        faults.percent_of_error,
        faults.percent_unanswered,
    ]
    .map(|percent| dice.random::<f64>() * 100.0 < percent.unwrap_or(0.0));
    let failure = RANDOM_FAILURES[dice.random_range(0..RANDOM_FAILURES.len())];

    let poison = faults.poison.as_deref().unwrap_or_default();
    let failing = faults.failing.as_deref().unwrap_or_default();
    let failing_keys = faults.failing_keys.as_deref().unwrap_or_default();
    let is_failing = |record| failing.iter().any(|range| range.contains(record));
    let is_failing_key = |key| failing_keys.contains(key);

    if faults.outage_ms > Some(0) {
        faults
            .outage_status
            .map_or(UNAVAILABLE, CallOutcome::Failed)
    } else if is_over_the_rate {
        CallOutcome::Failed(THROTTLED)
    } else if caller.record.is_some_and(|id| poison.contains(&id)) {
        CallOutcome::Failed(POISON)
    } else if caller.record.is_some_and(is_failing)
        || caller.record_key.as_ref().is_some_and(is_failing_key)
    {
        CallOutcome::Failed(faults.failing_status.unwrap_or(500))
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
    }
}

pub(crate) fn latency(faults: &Faults, outcome: CallOutcome) -> Duration {
    let failure_latency = faults.failure_latency_ms.filter(|_| !outcome.is_accepted());
    Duration::from_millis(failure_latency.or(faults.latency_ms).unwrap_or(0))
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
            .map(|id| {
                decide(
                    &faults,
                    &Caller::default(),
                    attempt,
                    false,
                    &mut seeded_dice(seed, id, attempt),
                )
            })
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
            latency(
                &faults,
                decide(&faults, &Caller::default(), 1, false, &mut rand::rng()),
            )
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
