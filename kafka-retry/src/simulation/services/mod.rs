//! The engine against generated services, with one oracle for blame and load.
//!
//! A case follows from its seed alone. `SEED=N cargo test generated_services` runs one and prints it,
//! and `SEED=A-B` runs a range.

mod case;
mod hard_cases;
mod ideal;
mod run;
mod service;

use std::ops::Range;

use self::case::{Capacity, Case, Fault};
use self::run::{Outcome, run};
use crate::failure::FailureKind;

#[test]
fn generated_services_get_the_load_that_they_accept_and_no_healthy_record_is_blamed() {
    judge_seeds(0..400);
}

#[test]
#[ignore = "takes minutes: make test-long"]
fn long_generated_services_by_the_thousand() {
    judge_seeds(0..5000);
}

fn judge_seeds(mut seeds: Range<u64>) {
    if let Ok(seed) = std::env::var("SEED") {
        let (first, last) = seed.split_once('-').unwrap_or((&seed, &seed));
        seeds = first.parse().unwrap()..last.parse::<u64>().unwrap() + 1;
    }
    let is_alone = seeds.end - seeds.start == 1;
    let has_failed = |seed: &u64| {
        let case = Case::generate(*seed);
        let outcome = run(&case);
        let broken = broken_bounds(&case, &outcome);
        if !broken.is_empty() || is_alone {
            println!("seed {seed}: {broken:?}\n  {case:?}\n  {outcome:?}");
        }
        !broken.is_empty()
    };
    assert_eq!(Vec::from_iter(seeds.filter(has_failed)), [0; 0]);
}

/// What holds in every case.
fn broken_bounds(case: &Case, outcome: &Outcome) -> Vec<&'static str> {
    let fails_so_by_chance =
        matches!(case.random_failures, (share, FailureKind::Unavailable) if share > 0.0);
    let is_bounded = |(fault, &(given_up, in_flight)): (&Fault, &(usize, usize))| match fault.kind {
        // Its first failures look just like chance, which may have spent a record's other attempts.
        FailureKind::Unavailable if fails_so_by_chance => given_up <= in_flight,
        FailureKind::Unavailable | FailureKind::Throttled => given_up == 0,
        _ => given_up <= in_flight + 3 + (fault.during.end - fault.during.start) as usize / 60,
    };
    let settled = &outcome.settled;
    let bounds = [
        (
            "healthy records given up in a fault",
            case.faults.iter().zip(&outcome.faults).all(is_bounded),
        ),
        (
            "records given up before their last attempt",
            outcome.given_up_early == 0,
        ),
        // Where chance alone spends records' attempts, a refusal is now and then the last straw.
        (
            "healthy records given up for the load",
            outcome.given_up_for_load
                <= outcome.most_in_flight
                    + 3
                    + outcome.handled / 1000
                    + outcome.given_up_by_chance / 4,
        ),
        (
            "useful work",
            settled.useful.is_share_of(0.8, outcome.possible),
        ),
        (
            "calls refused for the load",
            settled.refused_for_load * 2 <= settled.calls,
        ),
        (
            "calls for records that have long failed",
            settled.long_failed as f64 <= 0.15 * settled.calls as f64 + 6.0 * case.window,
        ),
    ];
    let broken = bounds.into_iter().filter(|(_, holds)| !holds);
    broken.map(|(name, _)| name).collect()
}

#[test]
fn a_queue_is_kept_short_and_followed_when_its_workers_double_or_halve() {
    let sizes = [(8, 1.0), (8, 2.0), (8, 0.5), (16, 0.5)];
    for (seed, (workers, factor)) in (0..64).zip(sizes.into_iter().cycle()) {
        let mut case = Case::plain();
        (case.seed, case.latency, case.capacity) = (seed, 1.0, Capacity::Workers(workers));
        // With hardly any spread, some answers come just as others time out.
        case.spread = [1.0, 0.001][seed as usize / 4 % 2];
        case.timeouts_as = [FailureKind::Timeout, FailureKind::Retry][seed as usize / 8 % 2];
        case.change = (if factor == 1.0 { 0.0 } else { 60.0 }, factor);
        (case.settled_at, case.window) = (case.change.0 + 30.0, 60.0);
        let settled = run(&case).settled;
        let is_busy = settled.useful.healthy as f64 >= 0.85 * case.window * workers as f64 * factor;
        let has_few_repeats = settled.repeats * 20 <= settled.calls;
        assert!(is_busy && has_few_repeats, "{case:?}\n{settled:?}");
    }
}

#[test]
fn calls_stop_joining_a_queue_at_its_first_timeouts_however_long_one_takes() {
    for seed in 0..200 {
        let mut case = Case::plain();
        case.seed = seed;
        case.latency = 0.5 + 2.0 * case.chance([3, 0, 0]);
        case.capacity = Capacity::Workers([4, 8][seed as usize % 2]);
        case.spread = [0.001, 0.2][seed as usize / 2 % 2];
        case.timeouts_as = [FailureKind::Timeout, FailureKind::Retry][seed as usize / 4 % 2];
        (case.settled_at, case.window) = (case.timeout, 2.0 * case.timeout);
        let in_vain = run(&case).settled.refused_for_load;
        assert!(in_vain <= case.concurrency / 2, "{in_vain}: {case:?}");
    }
}
