//! What `--set` and `--speed` make of the built-in scenarios.

use player::Plan;

use crate::catalog::scenario;
use crate::overrides::{Override, apply_to_scenario};
use crate::services::STACK;

fn plan(overrides: &[&str], speed: f64) -> Plan {
    let mut scenario = scenario("poll-violation".as_ref()).unwrap();
    let overrides: Vec<Override> = overrides.iter().map(|text| text.parse().unwrap()).collect();
    apply_to_scenario(&overrides, scenario.services.as_mut().unwrap());
    Plan::for_service(&scenario, &STACK, speed, None).unwrap()
}

fn timing(plan: &Plan) -> [&str; 3] {
    [
        "KAFKA_MAX_POLL_INTERVAL_MS",
        "DURATION_SLEEP_SERVICE_FAIL",
        "KAFKA_SESSION_TIMEOUT_MS",
    ]
    .map(|name| plan.member[name].as_str())
}

#[test]
fn speed_divides_the_users_numbers_too() {
    let plan = plan(
        &[
            "KAFKA_MAX_POLL_INTERVAL_MS=5m",
            "DURATION_SLEEP_SERVICE_FAIL=30s",
        ],
        60.0,
    );
    assert_eq!(
        (timing(&plan), plan.remarks.len()),
        (["5000", "500", "3000"], 0)
    );
    assert_eq!(plan.producer["RECORDS_PER_SECOND"], "60.0000");
}

#[test]
fn a_scenario_gives_the_relay_the_demos_values_under_its_own() {
    let scenario = scenario("resilient-poison".as_ref()).unwrap();
    let member = Plan::for_service(&scenario, &STACK, 1.0, None)
        .unwrap()
        .member;
    assert_eq!(member["RETRY_BACKOFF_MAX_MS"], "2000");
    assert_eq!(member["KAFKA_COMMIT_INTERVAL_MS"], "500");
}

#[test]
fn speed_multiplies_the_services_limit() {
    assert_eq!(
        plan(&["CALLS_PER_SECOND=10"], 2.0).mock["CALLS_PER_SECOND"],
        "20"
    );
}

#[test]
fn a_speed_that_the_broker_cannot_follow_is_lowered_for_everything_and_told() {
    let plan = plan(
        &[
            "KAFKA_MAX_POLL_INTERVAL_MS=60s",
            "DURATION_SLEEP_SERVICE_FAIL=6s",
        ],
        1000.0,
    );
    assert_eq!(timing(&plan), ["1000", "100", "1000"]);
    assert!(plan.remarks[0].starts_with("runs at speed 60.00"));
}

#[test]
fn a_backlog_smaller_than_a_poll_is_told_and_can_be_raised() {
    assert!(
        plan(&["KAFKA_MAX_POLL_RECORDS=500"], 1.0).remarks[0].ends_with("--set RECORD_COUNT=500")
    );
    let raised = plan(&["KAFKA_MAX_POLL_RECORDS=500", "RECORD_COUNT=500"], 1.0);
    assert_eq!(
        (
            raised.timeline[0].to_string().as_str(),
            raised.remarks.len()
        ),
        ("produce 500 records", 0)
    );
}
