//! `retry-lab run`. One pass of the scenarios is the end-to-end suite of the lessons.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use serde_json::{Value, json};

use crate::rig::{real_broker, test_broker, unique};
use crate::support::{json_lines, lab, lab_on_broker, scenario_file, text, wait_until};

fn assert_one_pass(broker: Option<&str>) {
    let mut command = lab(["run", "--all", "--json", "--jobs", "6"]);
    let reports = json_lines(
        command.args(
            broker
                .iter()
                .flat_map(|address| ["--bootstrap-server", address]),
        ),
        0,
    );
    let names = |objects: &[Value], wanted: &dyn Fn(&Value) -> bool| -> BTreeSet<String> {
        objects
            .iter()
            .filter(|object| wanted(object))
            .map(|object| object["scenario"].to_string())
            .collect()
    };
    let listed = json_lines(&mut lab(["list", "--json"]), 0);
    let possible = names(&listed, &|scenario| {
        broker.is_some() || scenario["needs_real_kafka"].is_null()
    });
    assert!(possible.contains("\"poll-violation\""));
    assert_eq!(
        names(&reports, &|report| report["as_expected"] == true
            && report["unknown"] == 0),
        possible
    );
    assert_eq!(
        names(&reports, &|report| report["skipped"].is_string()),
        &names(&listed, &|_| true) - &possible
    );
}

#[test]
fn either_broker_every_scenario_ends_as_it_says() {
    assert_one_pass(test_broker().as_deref());
}

#[test]
#[ignore = "needs a real Kafka and 20 minutes: make test-long"]
fn long_every_scenario_ends_as_it_says_ten_times_out_of_ten() {
    for _ in 0..10 {
        assert_one_pass(Some(&real_broker()));
        assert_one_pass(None);
    }
}

#[test]
fn a_scenario_that_ends_otherwise_exits_with_1_and_says_how() {
    let logs = tempfile::tempdir().unwrap();
    let mut command = lab_on_broker([
        "run",
        "limited-gives-up",
        "--json",
        "--set",
        "KAFKA_NUMBER_RETRY=0",
        "--logs",
    ]);
    let report = &json_lines(command.arg(logs.path()), 1)[0];
    assert_eq!(report["as_expected"], false);
    assert_eq!(
        report["surprises"],
        json!([
            "delivered is 0, expected 10",
            "lost is 20, expected 10",
            "calls is 20, expected 80"
        ])
    );
}

#[test]
fn bad_use_exits_with_2_and_names_the_cause() {
    for (arguments, message) in [
        ("run pol-violation", "the nearest is poll-violation"),
        ("run missing.toml", "cannot read missing.toml"),
        (
            "run poll-violation --set KAFKA_NUMBER_RETRY=many",
            "KAFKA_NUMBER_RETRY=\"many\"",
        ),
        (
            "run poll-violation --set KAFKA_RESET_STRATEGY=soon",
            "KAFKA_RESET_STRATEGY=\"soon\"",
        ),
        ("run poll-violation --set PERCENT_OF_ERROR=0.5", "unclear"),
        (
            "run poll-violation --set PAUSE_SCOPE=all",
            "none of the services that run here",
        ),
        (
            "run poll-violation --set KAFKA_TOPIC=mine",
            "each run sets it for itself",
        ),
        (
            "run poll-violation --set RUST_LOG=warn",
            "each run sets it for itself",
        ),
        (
            "run poll-violation --set session.timeout.ms=6000",
            "KAFKA_SESSION_TIMEOUT_MS",
        ),
        (
            "up --set KAFKA_BOOTSTRAP_SERVER=127.0.0.1:1",
            "--bootstrap-server",
        ),
        ("run poll-violation --speed 0", "from 0.01 to 10000"),
        ("run share-outage-drops", "--bootstrap-server"),
        ("up share-consumer", "--broker kafka"),
        (
            "run poll-violation --html /dev/null/run.html",
            "cannot write /dev/null/run.html",
        ),
        (
            "run poll-violation -- ./no-such-program",
            "cannot start \"./no-such-program\"",
        ),
        ("compare outgae", "the nearest is outage"),
    ] {
        let output = lab(arguments.split(' ')).output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(2),
            "{arguments}: {}",
            text(&output)
        );
        assert!(
            text(&output).contains(message),
            "{arguments}: {}",
            text(&output)
        );
    }
}

#[test]
fn variables_pasted_from_compose_run_at_speed() {
    let folder = tempfile::tempdir().unwrap();
    let scenario = r#"
question = "?"
timeline = [{ produce = 1 }, { start = "a" }, { wait = "a logs same_record" }]
expect_logs = ["21 calls × 200ms = 4.2s, but max.poll.interval.ms is 3s"]
expect = { evictions = ">= 1", pending = 1, calls = ">= 21" }
services.max-poll-internal-raising-consumer = '''
  KAFKA_NUMBER_RETRY: 20 # 0 = none, -1 = endless
  KAFKA_GROUP_ID: "pasted"
  KAFKA_MAX_POLL_INTERVAL_MS: 60000 # 1 min
  KAFKA_SIMULATE_EXTERNAL: "true" # in the process
  KAFKA_EXTERNAL_PERCENTAGE_FAILURES: 100
  DURATION_SLEEP_SERVICE_FAIL: 4000
'''"#;
    let file = scenario_file(&folder, "pasted", &scenario.replace('\n', "\r\n"));
    let page = folder.path().join("run.html");
    let mut run = lab_on_broker(["run", "--json", "--speed", "20", &file, "--html"]);
    assert_eq!(json_lines(run.arg(&page), 0)[0]["as_expected"], true);
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.matches(r#""kind":"call""#).count() >= 21);
}

#[test]
fn what_is_skipped_while_the_service_is_stopped_is_lost_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let scenario = r#"
question = "?"
timeline = [
  { produce = 5 }, { start = "a" }, { wait = "done" },
  { stop = "mock-service" }, { produce = 1 }, { wait = "done" },
  { start = "mock-service" }, { produce = 5 }, { wait = "done" },
]
services.mock-service.PERCENT_OF_ERROR = 0
services.no-retry-consumer.KAFKA_COMMIT_INTERVAL_MS = 200
expect = { delivered = 10, lost = 1 }"#;
    let file = scenario_file(&folder, "stopped", scenario);
    assert_eq!(
        json_lines(&mut lab_on_broker(["run", "--json", &file]), 0)[0]["lost"],
        1
    );
}

/// With `latest` and no commit, a new start would begin behind the record that failed.
#[test]
fn infinite_keeps_a_failed_first_record_across_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let scenario = r#"
question = "?"
timeline = [
  { start = "producer" }, { start = "a" }, { wait = "a logs call_failed" }, { wait = "calls rises" },
  { stop = "producer" }, { stop = "a" }, { wait = "lag >= 1" },
  { faults = { percent_of_error = 0 } }, { start = "a" }, { wait = "done" },
]
services.producer = { KAFKA_PARTITION = 1, RECORDS_PER_SECOND = 10 }
services.mock-service.PERCENT_OF_ERROR = 100
services.infinite-retries-consumer = { KAFKA_RESET_STRATEGY = "latest", KAFKA_COMMIT_INTERVAL_MS = 200 }
expect = { delivered = ">= 1", lost = "any" }"#;
    let file = scenario_file(&folder, "latest", scenario);
    let logs = tempfile::tempdir().unwrap();
    let mut command = lab_on_broker(["run", "--json", &file, "--logs"]);
    let report = &json_lines(command.arg(logs.path()), 0)[0];
    assert_eq!(report["as_expected"], true);
    let run = logs.path().read_dir().unwrap().next().unwrap().unwrap();
    let log = std::fs::read_to_string(run.path().join("latest/a.log")).unwrap();
    let restart = log
        .lines()
        .rfind(|line| line.contains("starts_at"))
        .unwrap();
    let restart: serde_json::Value = serde_json::from_str(restart).unwrap();
    let offset = restart["starts_at"]
        .as_str()
        .unwrap()
        .trim_matches(['[', ']']);
    assert!(offset.parse::<u64>().is_ok(), "no commit: {restart}");
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_lessons_hold_under_the_other_rebalance_protocols() {
    for protocol in [
        "KAFKA_PARTITION_ASSIGNMENT_STRATEGY=cooperative-sticky",
        "KAFKA_GROUP_PROTOCOL=consumer",
    ] {
        let scenarios = [
            "infinite-outlasts-outage",
            "poll-violation",
            "rebalance-epoch",
            "rebalance-stale-commit",
        ];
        let mut command = lab([
            "run",
            "--json",
            "--jobs",
            "4",
            "--set",
            protocol,
            "--bootstrap-server",
            &real_broker(),
        ]);
        assert_eq!(json_lines(command.args(scenarios), 0).len(), 4);
    }
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_run_removes_its_own_topics_and_group_and_no_others() {
    let (folder, name, broker) = (tempfile::tempdir().unwrap(), unique("tidy"), real_broker());
    let bystander = format!("retry-lab-{name}-bystander");
    let mut producer = lab(["service", "producer"]);
    assert!(
        producer
            .envs([
                ("KAFKA_BOOTSTRAP_SERVER", &*broker),
                ("KAFKA_TOPIC", &bystander),
                ("RECORD_COUNT", "1")
            ])
            .output()
            .unwrap()
            .status
            .success()
    );
    let file = scenario_file(
        &folder,
        &name,
        include_str!("../../../scenarios/no-retry-loses.toml"),
    );
    json_lines(
        &mut lab(["run", "--json", &file, "--bootstrap-server", &broker]),
        0,
    );

    let client: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", &broker)
        .create()
        .unwrap();
    let groups = audit::Reader::new(
        ClientConfig::new().set("bootstrap.servers", &broker),
        &bystander,
        None,
        1,
    )
    .list_groups()
    .unwrap()
    .unwrap();
    assert_eq!(groups.iter().find(|group| group.contains(&name)), None);
    wait_until(
        "only the bystander's topic is left",
        Duration::from_secs(30),
        || {
            let metadata = client
                .fetch_metadata(None, Duration::from_secs(10))
                .unwrap();
            metadata
                .topics()
                .iter()
                .map(|topic| topic.name())
                .filter(|topic| topic.contains(&name))
                .eq([bystander.as_str()])
        },
    );
}
