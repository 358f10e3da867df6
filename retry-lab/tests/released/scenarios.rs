//! Scenario files.

use std::path::PathBuf;

use crate::facts::{assert_kept, fixture, output_of, retry_lab, shape_of_lines};

fn released_scenarios() -> Vec<PathBuf> {
    let entries = fixture("scenarios").read_dir().unwrap();
    let files: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 26);
    files
}

/// `run` reads all of its files in turn before it starts any, and names the first that it cannot.
#[test]
fn every_released_scenario_opens() {
    let mut run = retry_lab("run");
    let (_, error) = output_of(run.args(released_scenarios()).arg("absent.toml"), 2);
    assert!(error.contains("absent.toml"), "{error}");
}

#[test]
fn every_key_step_and_condition_works_and_run_has_its_fields() {
    let mut run = retry_lab("run --json --jobs 2");
    run.args(["every-key.toml", "pasted.toml"].map(fixture));
    let (lines, _) = output_of(&mut run, 0);
    assert_kept("run.txt", &shape_of_lines("run", &lines));
}

#[test]
#[ignore = "needs a real Kafka and two minutes: make test-long"]
fn long_every_released_scenario_ends_as_it_says() {
    let broker = std::env::var("TEST_BOOTSTRAP_SERVER").unwrap();
    let mut run = retry_lab(&format!("run --jobs 6 --bootstrap-server {broker}"));
    output_of(run.args(released_scenarios()), 0);
}
