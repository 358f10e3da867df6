//! The engine against generated services, with one oracle for blame and load.
//!
//! A case follows from its seed alone. `SEED=N cargo test generated_services` runs one and prints it.

mod case;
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
        seeds = seed.parse().unwrap()..seed.parse::<u64>().unwrap() + 1;
    }
    let (mut unsafe_seeds, mut inefficient_seeds) = (Vec::new(), Vec::new());
    for seed in seeds.clone() {
        let case = Case::generate(seed);
        let outcome = run(&case);
        let (safety, efficiency) = (
            broken(safety(&case, &outcome)),
            broken(efficiency(&case, &outcome)),
        );
        if !safety.is_empty() || !efficiency.is_empty() || seeds.end - seeds.start == 1 {
            println!("seed {seed}: {safety:?} {efficiency:?}\n  {case:?}\n  {outcome:?}");
        }
        unsafe_seeds.extend(safety.first().map(|_| seed));
        inefficient_seeds.extend(efficiency.first().map(|_| seed));
    }
    println!("{} of {seeds:?} are inefficient", inefficient_seeds.len());
    assert_eq!(unsafe_seeds, [0; 0]);
    // The controller learns from samples, and some mixtures of causes mislead it for a while.
    assert!(
        inefficient_seeds.len() * 50 <= seeds.count(),
        "{inefficient_seeds:?}"
    );
}

fn broken<const N: usize>(bounds: [(&'static str, bool); N]) -> Vec<&'static str> {
    let broken = bounds.into_iter().filter(|(_, holds)| !holds);
    broken.map(|(name, _)| name).collect()
}

/// What holds in every case.
fn safety(case: &Case, outcome: &Outcome) -> [(&'static str, bool); 2] {
    let is_bounded = |(fault, &(given_up, in_flight)): (&Fault, &(usize, usize))| match fault.kind {
        FailureKind::Unavailable | FailureKind::Throttled => given_up == 0,
        _ => given_up <= in_flight + 3 + (fault.during.end - fault.during.start) as usize / 60,
    };
    [
        (
            "healthy records given up in a fault",
            case.faults.iter().zip(&outcome.faults).all(is_bounded),
        ),
        (
            "records given up before their last attempt",
            outcome.given_up_early == 0,
        ),
    ]
}

/// What holds in 49 cases of 50.
fn efficiency(case: &Case, outcome: &Outcome) -> [(&'static str, bool); 4] {
    let settled = &outcome.settled;
    [
        (
            "healthy records given up for the load",
            outcome.given_up_for_load <= outcome.most_in_flight + 3 + outcome.handled / 1000,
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
    ]
}

#[test]
fn many_bad_records_do_not_drag_the_rate_down() {
    // In each, two thirds or more of the records are bad, and the service has a capacity.
    for case in [466, 531, 659, 857, 1593].map(Case::generate) {
        assert_eq!(broken(efficiency(&case, &run(&case))), [""; 0], "{case:?}");
    }
}

#[test]
fn a_queue_is_kept_short_and_followed_when_its_workers_double_or_halve() {
    for (workers, factor) in [(8, 1.0), (8, 2.0), (8, 0.5), (16, 0.5)] {
        let mut case = Case::plain();
        (case.latency, case.timeout, case.capacity) = (1.0, 5.0, Capacity::Workers(workers));
        case.change = (if factor == 1.0 { 0.0 } else { 60.0 }, factor);
        (case.settled_at, case.window) = (case.change.0 + 30.0, 120.0);
        let settled = run(&case).settled;
        println!("{workers} workers, times {factor}: {settled:?}");
        assert!(settled.useful.healthy as f64 >= 0.85 * 120.0 * workers as f64 * factor);
        assert!(settled.refused_for_load * 20 <= settled.calls);
    }
}
