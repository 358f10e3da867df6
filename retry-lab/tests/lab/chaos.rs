//! `kafka-retry` on real Kafka with 20% failures, while members and the broker come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::real_broker;
use crate::support::{PrivateKafka, json_lines, lab, scenario_file, wait_until};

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
        step_timeout = '5m'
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

fn run(scenario: &str, protocol: &str, broker: &str, logs: &Path) -> Value {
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
    let read = |path| {
        let log = std::fs::read_to_string(path).unwrap();
        Vec::from_iter(log.lines().map(|line| serde_json::from_str(line).unwrap()))
    };
    let logs = Vec::from_iter(member_logs(logs.path()).into_iter().map(read));
    let (duplicated, unexplained) = duplicates(&logs);
    assert_eq!(
        report["duplicated"],
        duplicated.len(),
        "the logs and the audit differ"
    );
    assert_eq!(unexplained, BTreeSet::new(), "{protocol}");
}

/// A partition and an offset.
type Place = (i64, i64);

/// The records that the members delivered more than once, and those of them that no refused commit
/// explains. One explains a single repeat of what its member had delivered, from its partitions,
/// since they were last assigned.
fn duplicates(logs: &[Vec<Value>]) -> (BTreeSet<Place>, BTreeSet<Place>) {
    let (mut deliveries, mut allowed) = (BTreeMap::<Place, u32>::new(), BTreeMap::new());
    for log in logs {
        let mut since_assigned: Vec<Place> = Vec::new();
        for line in log {
            let names = line["partitions"].as_str().unwrap_or_default().split(',');
            let named = Vec::from_iter(
                names.filter_map(|name| name.rsplit('-').next()?.parse::<i64>().ok()),
            );
            match line["event"].as_str() {
                Some("delivered") => {
                    let place = ["partition", "offset"]
                        .map(|field| line[field].as_i64().unwrap())
                        .into();
                    *deliveries.entry(place).or_default() += 1;
                    since_assigned.push(place);
                }
                Some("assigned") => since_assigned.retain(|place| !named.contains(&place.0)),
                Some("commit_refused") => {
                    for place in since_assigned.extract_if(.., |place| named.contains(&place.0)) {
                        *allowed.entry(place).or_insert(1) += 1;
                    }
                }
                _ => {}
            }
        }
    }
    deliveries.retain(|_, count| *count > 1);
    let unexplained = deliveries
        .iter()
        .filter(|&(place, count)| Some(count) > allowed.get(place));
    let unexplained = unexplained.map(|(place, _)| *place).collect();
    (deliveries.into_keys().collect(), unexplained)
}

#[test]
fn a_refused_commit_explains_only_what_it_would_have_covered() {
    let delivered = |(partition, offset): Place| json!({"event": "delivered", "partition": partition, "offset": offset});
    let about = |event, partitions| json!({"event": event, "partitions": partitions});
    let [earlier, covered, thrice, other_partition, other_member] =
        [(0, 1), (0, 2), (0, 3), (1, 1), (0, 4)];
    let first = vec![
        delivered(earlier),
        about("assigned", "t-0,t-1"),
        delivered(covered),
        delivered(thrice),
        delivered(other_partition),
        about("commit_refused", "t-0,t-2"),
    ];
    let second = [
        earlier,
        covered,
        thrice,
        thrice,
        other_partition,
        other_member,
        other_member,
    ];
    let (duplicated, unexplained) = duplicates(&[first, second.map(delivered).into()]);
    assert_eq!(duplicated, second.into());
    assert_eq!(
        unexplained,
        [earlier, thrice, other_partition, other_member].into()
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
            .for_each(|protocol| _ = scope.spawn(move || with_clean_stops(1800, protocol)))
    });
}

#[test]
#[ignore = "needs Java and Maven: make test-kafka"]
fn real_kafka_kills_and_a_broker_restart_cost_no_record() {
    with_kills_and_a_broker_restart(1800, PROTOCOLS[1]);
}

#[test]
#[ignore = "needs a real Kafka and 20 minutes: make test-long"]
fn long_100_000_records_under_each_protocol() {
    for protocol in PROTOCOLS {
        with_clean_stops(100_000, protocol);
        with_kills_and_a_broker_restart(100_000, protocol);
    }
}
