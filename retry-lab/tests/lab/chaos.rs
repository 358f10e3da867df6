//! `kafka-retry` on real Kafka with 20% failures, while members and the broker come and go.

use std::path::Path;
use std::thread;
use std::time::Duration;

use crate::support::{PrivateKafka, json_lines, lab, real_broker, scenario_file, wait_until};

const PROTOCOLS: [&str; 3] = [
    "KAFKA_PARTITION_ASSIGNMENT_STRATEGY=range",
    "KAFKA_PARTITION_ASSIGNMENT_STRATEGY=cooperative-sticky",
    "KAFKA_GROUP_PROTOCOL=consumer",
];

/// Each step comes when another ninth is delivered. New records keep coming, so that each meets work.
fn scenario(records: u32, steps: [&str; 8], tolerated: &str) -> String {
    let ninth = records / 9;
    // A ninth then takes some seconds, however few the records are.
    let concurrency = (ninth / 80).clamp(4, 64);
    let timeline = (1..).zip(steps).map(|(done, step)| {
        format!(
            "{{ wait = 'delivered >= {}' }}, {{ produce = {ninth} }}, {step},",
            done * ninth - ninth / 2
        )
    });
    format!(
        "question = '?'
        patience = '5m'
        timeline = [{{ produce = {first} }}, {{ start = 'a' }}, {timeline} {{ wait = 'done' }}]
        services.producer = {{ KAFKA_PARTITION = 6, KEY_COUNT = 500 }}
        services.mock-service = {{ PERCENT_OF_ERROR = 20, LATENCY_MS = 50, LEDGER_MAX_RECORDS = {records} }}
        services.resilient-consumer = {{ CONCURRENCY = {concurrency}, RETRY_BACKOFF_MAX_MS = 400, KAFKA_COMMIT_INTERVAL_MS = 1000, SERVICE_TIMEOUT_MS = 60000 }}
        expect = {{ delivered = {records}, lag = 0, {tolerated} }}",
        first = records - 8 * ninth,
        timeline = timeline.collect::<String>(),
    )
}

fn member_logs(folder: &Path) -> Vec<std::path::PathBuf> {
    let children = |folder: &Path| {
        std::fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect::<Vec<_>>()
    };
    children(folder)
        .iter()
        .flat_map(|run| children(run))
        .flat_map(|scenario| children(&scenario))
        .collect()
}

fn run(scenario: &str, protocol: &str, broker: &str, logs: &Path) -> serde_json::Value {
    let folder = tempfile::tempdir().unwrap();
    let file = scenario_file(&folder, "chaos", scenario);
    let mut command = lab([
        "run",
        "--json",
        &file,
        "--set",
        protocol,
        "--bootstrap-server",
        broker,
        "--logs",
    ]);
    let report = json_lines(command.arg(logs), 0).remove(0);
    println!("{protocol}: {report}");
    assert_eq!(
        [&report["lost"], &report["reordered"], &report["unknown"]],
        [0; 3]
    );
    report
}

fn with_clean_stops(records: u32, protocol: &str) {
    let steps = [
        "{ start = 'b' }, { wait = 'b logs assigned' }",
        "{ start = 'c' }, { wait = 'c logs assigned' }",
        "{ stop = 'a' }",
        "{ restart = 'b' }",
        "{ start = 'a' }, { wait = 'a logs assigned' }",
        "{ stop = 'c' }",
        "{ restart = 'a' }",
        "{ stop = 'b' }",
    ];
    let logs = tempfile::tempdir().unwrap();
    let report = run(
        &scenario(records, steps, "duplicated = 'any'"),
        protocol,
        &real_broker(),
        logs.path(),
    );
    let was_refused = member_logs(logs.path()).iter().any(|log| {
        std::fs::read_to_string(log)
            .unwrap()
            .contains(r#""event":"commit_refused""#)
    });
    assert!(
        report["duplicated"] == 0 || was_refused,
        "duplicates, and no log tells of a refused commit: {report}"
    );
}

fn with_kills_and_a_broker_restart(records: u32, protocol: &str) {
    let steps = [
        "{ start = 'b' }, { wait = 'b logs assigned' }",
        "{ kill = 'a' }",
        "{ start = 'a' }, { wait = 'a logs assigned' }",
        "{ freeze = 'b' }, { wait = 'members = 1' }",
        "{ thaw = 'b' }, { wait = 'b logs assigned' }",
        "{ start = 'restart-the-broker' }, { wait = 'a logs client_error' }",
        "{ stop = 'a' }",
        "{ kill = 'b' }",
    ];
    let (kafka, logs) = (PrivateKafka::start(), tempfile::tempdir().unwrap());
    // Members drop out of the group while the broker is away, which looks like an eviction.
    let scenario = scenario(records, steps, "duplicated = 'any', evictions = 'any'");
    thread::scope(|scope| {
        let lab = scope.spawn(|| run(&scenario, protocol, &kafka.address(), logs.path()));
        let is_time = || {
            member_logs(logs.path())
                .iter()
                .any(|log| log.ends_with("restart-the-broker.log"))
        };
        wait_until(
            "the timeline reaches the restart",
            Duration::from_secs(900),
            || is_time() || lab.is_finished(),
        );
        kafka.run("restart");
    });
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_clean_stops_cost_no_duplicate() {
    thread::scope(|scope| {
        PROTOCOLS
            .into_iter()
            .for_each(|protocol| _ = scope.spawn(move || with_clean_stops(3000, protocol)))
    });
}

#[test]
#[ignore = "needs Java and Maven: make test-kafka"]
fn real_kafka_kills_and_a_broker_restart_cost_no_record() {
    with_kills_and_a_broker_restart(3000, PROTOCOLS[1]);
}

#[test]
#[ignore = "needs a real Kafka and 20 minutes: make test-long"]
fn long_100_000_records_under_each_protocol() {
    for protocol in PROTOCOLS {
        with_clean_stops(100_000, protocol);
        with_kills_and_a_broker_restart(100_000, protocol);
    }
}
