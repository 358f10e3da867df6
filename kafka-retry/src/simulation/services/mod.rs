//! The engine against generated services, with one oracle for blame and load.
//!
//! A case follows from its seed alone. `SEED=N cargo test generated_services` runs one and prints it,
//! and `SEED=A-B` runs a range.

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

fn assert_bounds(seeds: &[u64]) {
    for case in seeds.iter().copied().map(Case::generate) {
        assert_eq!(broken_bounds(&case, &run(&case)), [""; 0], "{case:?}");
    }
}

#[test]
fn many_bad_records_do_not_drag_the_rate_down() {
    // In each, two thirds or more of the records are bad, and the service has a capacity.
    assert_bounds(&[466, 531, 659, 857, 1593]);
}

#[test]
fn retries_that_follow_a_success_cost_no_more_healthy_records() {
    // Many wait for a witness when a fault begins, or the success has used up the service's rate.
    assert_bounds(&[690, 2448, 2023, 1642, 3179, 3210]);
}

#[test]
fn slow_successes_from_before_a_fault_do_not_pay_for_healthy_records_twice() {
    assert_bounds(&[3053, 4641]);
}

#[test]
fn successes_between_two_faults_do_not_make_the_records_that_met_both_look_bad() {
    assert_bounds(&[1145, 1606, 2917, 23456]);
}

#[test]
fn batches_stay_full_among_bad_records() {
    // Retries fill up untried records, and one bad record does not keep its key out of batches.
    assert_bounds(&[4175, 4253, 4779, 4794, 7151]);
}

#[test]
fn keys_that_are_always_throttled_do_not_leave_the_others_at_a_crawl_after_a_halt() {
    assert_bounds(&[5131]);
}

#[test]
fn one_or_two_keys_get_the_rate_of_a_service_whose_refusals_make_them_wait() {
    assert_bounds(&[2075, 2890, 2957]);
}

#[test]
fn a_fault_at_the_start_does_not_make_an_overload_look_usual() {
    assert_bounds(&[598, 1509]);
}

#[test]
fn records_that_have_long_failed_take_neither_every_probe_nor_a_scarce_worker() {
    assert_bounds(&[2183, 4205, 4323]);
}

#[test]
fn records_that_have_long_failed_keep_to_their_share_when_no_call_succeeds() {
    assert_bounds(&[2151, 3031, 3213, 3910, 5247, 6159]);
}

#[test]
fn records_that_a_rate_limit_refuses_get_the_chance_to_prove_healthy() {
    // A retry that waits for a success comes just when that has used up the service's rate.
    assert_bounds(&[5164, 5632, 9508, 9555]);
}

#[test]
fn healthy_records_are_found_where_most_keys_are_stuck_at_bad_ones() {
    assert_bounds(&[1965, 5121, 6337]);
}

#[test]
fn the_timeouts_of_records_that_have_long_failed_shorten_a_queue() {
    assert_bounds(&[7787]);
}

#[test]
fn records_that_fail_alone_again_and_again_go_however_rare_successes_are() {
    assert_bounds(&[1621, 2233, 3816, 3881, 3991, 4308, 4320]);
}

#[test]
fn random_failures_do_not_hide_those_of_another_kind() {
    // The other kind comes from bad records, or from a rate limit that asks for a wait.
    assert_bounds(&[2699, 4181, 5850, 7798]);
}

#[test]
fn calls_that_wait_for_records_are_not_made_up_for_in_a_burst() {
    assert_bounds(&[5319]);
}

#[test]
fn rare_failures_and_bad_keys_leave_the_rate_alone() {
    assert_bounds(&[3917, 6391]);
}

#[test]
fn batches_that_were_halved_for_random_failures_become_whole_again() {
    assert_bounds(&[8181]);
}

#[test]
fn a_cut_rate_recovers_soon_where_successes_are_rare() {
    assert_bounds(&[2107, 7694]);
}

#[test]
fn an_outage_amid_random_failures_does_not_draw_on_the_allowance() {
    assert_bounds(&[5483]);
}

#[test]
fn a_capacity_is_found_amid_random_failures_and_bad_records() {
    assert_bounds(&[1752, 3536, 4061]);
}

#[test]
fn a_few_random_refusals_after_a_fault_do_not_end_in_a_crawl() {
    assert_bounds(&[17433]);
}

#[test]
fn a_rate_limit_that_refuses_like_any_failure_spends_no_last_attempt() {
    assert_bounds(&[7740, 8482, 9959, 12157]);
}

#[test]
fn records_that_have_long_failed_leave_a_low_rate_to_the_others() {
    assert_bounds(&[3757]);
}

#[test]
fn batches_that_fail_by_chance_are_not_halved_for_ever() {
    assert_bounds(&[4577]);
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
