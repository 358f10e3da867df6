//! CloudEvents, written and read by their SDK for Python.

use std::process::Command;

use super::{relay, rig_on};
use crate::rig::WAIT;
use crate::support::Running;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Python's packages: make test-examples"]
async fn python_the_sdk_receives_the_events_that_it_wrote_to_kafka() {
    let (rig, root) = (
        rig_on(None).await,
        concat!(env!("CARGO_MANIFEST_DIR"), "/.."),
    );
    let mut python = Command::new(format!("{root}/target/venv/bin/python"));
    python.args([
        &format!("{root}/scripts/cloud_events.py"),
        &rig.broker,
        &rig.topic,
    ]);
    let mut sdk = Running::start(&mut python);
    let _relay = Running::start(&mut relay(&rig, &sdk.url_after("listening on 127.0.0.1:")));
    assert_eq!(sdk.exit_code_within(WAIT), Some(0));
}
