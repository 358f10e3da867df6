//! Losses that take two faults: the trials for them, exploring, and trials from a file or a scenario.

use super::as_it_is::{assert_finds, on_either, over_http, reports, summary};
use crate::support::lab;

#[test]
fn either_broker_a_retry_that_a_rebalance_cuts_short_is_a_loss() {
    let options = "--env API={service} --trial scale-in-outage";
    let reports = on_either("forgets-at-a-revoke", options, 1);
    assert_eq!(reports[0]["findings"][0]["finding"], "lost");
}

#[test]
fn a_retry_topic_that_is_committed_early_loses_the_record_at_a_kill() {
    let options =
        "--trial sigkill-in-retry --env RETRY_TOPIC={topic}-retry --retry-topic {topic}-retry";
    let habits = "writes-retries,reads-retries,stores-retries-early";
    let reports = over_http(habits, options, 1);
    assert_finds(&reports, &["sigkill-in-retry failed lost"], "was last in");
}

#[test]
fn a_scenario_is_played_against_the_program() {
    let reports = over_http("drops", "--trial no-retry-loses", 1);
    assert_eq!(summary(&reports), ["no-retry-loses failed lost"]);
    assert_eq!(reports[0]["lost"], 10);
}

#[test]
fn exploring_shrinks_a_loss_to_a_file_that_shows_it_again() {
    let logs = tempfile::tempdir().unwrap();
    // With only an output topic, every timeline has an outage, and something else.
    let check = |options: &str| {
        let options = format!("--output-topic out --env INVOICES=out {options}");
        let more = ["--logs", logs.path().to_str().unwrap()];
        reports(lab([]), "drops", &options, &more, 1).pop().unwrap()
    };
    let explored = check("--explore 1s --seed 0");
    assert_eq!(explored["trial"], "explore");
    let cause = explored["findings"][0]["cause"].as_str().unwrap();
    let file = cause.split_once("--trial ").unwrap().1;
    let text = std::fs::read_to_string(file).unwrap();
    assert!(text.contains("What if it meets an outage?"), "{text}");
    assert_eq!(
        check(&format!("--trial {file}"))["findings"][0]["finding"],
        "lost"
    );
}
