//! Generated services that each show one way in which blame or load can go wrong.

use super::case::Case;
use super::{broken_bounds, run};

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
fn one_bad_round_does_not_cut_the_rate_to_a_crawl() {
    // A fault, a run of bad records or a `Retry-After` that stops all keys fills one round.
    assert_bounds(&[2765, 5865, 21124, 25638]);
}

#[test]
fn failures_that_hit_only_bad_records_are_not_taken_for_overload() {
    assert_bounds(&[4218, 4559, 8273, 9967, 18895, 22876]);
}

#[test]
fn a_capacity_is_kept_although_its_refusals_hit_mostly_bad_records() {
    assert_bounds(&[2649, 3248]);
}

#[test]
fn a_test_of_the_rate_that_met_a_fault_does_not_clear_the_load() {
    assert_bounds(&[17595, 24889]);
}

#[test]
fn a_few_refusals_at_the_end_of_each_second_are_a_rate_limit() {
    assert_bounds(&[10799, 19394, 21497, 24809]);
}

#[test]
fn probes_that_time_out_do_not_keep_a_queue_full() {
    assert_bounds(&[28334]);
}

#[test]
fn runs_of_bad_records_do_not_hide_the_healthy_ones_behind_them() {
    assert_bounds(&[10941, 14884, 24345]);
}

#[test]
fn probes_find_a_healthy_record_among_those_that_have_failed() {
    assert_bounds(&[3144, 25943]);
}
