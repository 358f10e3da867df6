//! Scenario files.

use std::process::Command;

use crate::facts::{RELEASES, assert_kept, fixture, output_of, retry_lab, shape_of_lines};

#[test]
fn every_key_step_and_condition_works_and_run_has_its_fields() {
    let mut run = retry_lab("run --json --jobs 3");
    let files = [
        "78e2d7b/every-key.toml",
        "78e2d7b/pasted.toml",
        "6fd061e/added-keys.toml",
    ];
    let (lines, _) = output_of(run.args(files.map(fixture)), 0);
    assert_kept("run.txt", &shape_of_lines("run", &lines));
}

#[test]
#[ignore = "needs a real Kafka, the repository's history and two minutes: make test-long"]
fn long_every_released_scenario_ends_as_it_says() {
    let broker = std::env::var("TEST_BOOTSTRAP_SERVER").unwrap();
    let repository = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    for release in RELEASES {
        let folder = tempfile::tempdir().unwrap();
        let unpack = r#"git -C "$0" archive "$1:scenarios" | tar -x"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", unpack, repository, release]);
        output_of(shell.current_dir(&folder), 0);
        let files = folder.path().read_dir().unwrap();
        let files = Vec::from_iter(files.map(|file| file.unwrap().path()));
        assert!(!files.is_empty(), "the history lacks {release}");
        let mut run = retry_lab(&format!("run --jobs 6 --bootstrap-server {broker}"));
        output_of(run.args(files), 0);
    }
}
