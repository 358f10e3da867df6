//! `retry-lab check` takes both programs as they are, from the folder's `retry-lab.toml`.
#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::Command;

/// The exit code, and how many records were lost.
fn killed_in_a_call(program: &str) -> (Option<i32>, u64) {
    let output = Command::new(Path::new(program).with_file_name("retry-lab"))
        .args(["check", "--json", "--trial", "sigkill", "--", program])
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .output()
        .expect("retry-lab is built beside it by `cargo test --workspace`");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    (output.status.code(), report["lost"].as_u64().unwrap())
}

#[test]
#[ignore = "waits out the default session of 45 s twice"]
fn long_the_default_offset_store_loses_the_record_in_hand_and_the_careful_one_does_not() {
    let defaults = killed_in_a_call(env!("CARGO_BIN_EXE_billing-defaults"));
    assert_eq!(defaults, (Some(1), 1));
    let careful = killed_in_a_call(env!("CARGO_BIN_EXE_billing-careful"));
    assert_eq!(careful, (Some(0), 0));
}
