//! `retry-lab up`.

use std::net::TcpListener;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::rig::unique;
use crate::support::{Running, lab, lab_on_broker, text};

fn up(arguments: &[&str]) -> Running {
    let mut command = lab_on_broker([
        "up",
        "--set",
        "LISTEN_ADDR=127.0.0.1:0",
        "--set",
        &format!("KAFKA_TOPIC={}", unique("up")),
    ]);
    Running::with_descendants(command.args(arguments))
}

#[test]
fn the_stack_shows_the_lessons_under_their_names_and_ctrl_c_leaves_nothing() {
    let mut stack = up(&[
        "--set",
        "RECORDS_PER_SECOND=5",
        "--set",
        "max-poll-internal-raising-consumer.KAFKA_MAX_POLL_INTERVAL_MS=3s",
        "--set",
        "max-poll-internal-raising-consumer.DURATION_SLEEP_SERVICE_FAIL=200",
    ]);
    stack.wait_for(&["no-retry-consumer  ", "| ", "LOST"]);
    stack.wait_for(&["limited-retries-consumer", "attempt=2/11"]);
    stack.wait_for(&["infinite-retries-consumer", "pausing"]);
    stack.wait_for(&["max-poll-internal-raising-consumer |", "same record"]);
    stack.wait_for(&["resilient-consumer", "delivered"]);
    for setting in [
        "KAFKA_COMMIT_INTERVAL_MS=10000",
        "RETRY_BACKOFF_MAX_MS=2000",
    ] {
        stack.wait_for(&["resilient-consumer", setting]);
    }
    stack.signal(Signal::SIGINT);
    assert_eq!(stack.exit_code_within(Duration::from_secs(30)), Some(0));
    assert_eq!(stack.lines_with("exited with code 0").len(), 8);
    assert_eq!(stack.lines_with("\x1b"), [""; 0], "a pipe gets no colours");
    let first_lines = stack.lines_with("starts with");
    assert!(
        first_lines.iter().all(|it| it.len() < 150),
        "{first_lines:#?}"
    );
}

#[test]
fn one_consumer_brings_only_what_it_needs_and_even_sigkill_leaves_nothing() {
    let mut stack = up(&["no-retry-consumer"]);
    stack.wait_for(&["no-retry-consumer", "attempt=1/1"]);
    assert_eq!(stack.lines_with("starts with").len(), 3);
    stack.signal(Signal::SIGKILL);
    assert_eq!(stack.exit_code_within(Duration::from_secs(30)), None);
}

#[test]
fn a_taken_port_is_named_with_the_way_out() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    let output = lab([
        "up",
        "mock-service",
        "--set",
        &format!("mock-service.LISTEN_ADDR={address}"),
    ])
    .output()
    .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(
        text(&output).contains(&format!("port {} is taken", address.port()))
            && text(&output).contains("LISTEN_ADDR"),
        "{}",
        text(&output)
    );
}
