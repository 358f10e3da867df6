//! What every service promises besides its lesson: any record, a late or lost broker, a prompt stop.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use mock_service::api::{MockClient, RecordId, now_ms};
use nix::sys::signal::Signal;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use tokio::runtime::Runtime;

use crate::rig::{Rig, WAIT, real_broker, test_broker};
use crate::support::{PrivateKafka, Running, lab, lab_on_broker, text, wait_until};

const STOP_DEADLINE: Duration = Duration::from_secs(8);

/// A rig with one partition, for tests that block.
struct Stack {
    rig: Rig,
    runtime: Runtime,
}

impl std::ops::Deref for Stack {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

impl Stack {
    fn new(broker: Option<String>, percent_of_error: &str) -> Self {
        let (runtime, faults) = (
            Runtime::new().unwrap(),
            [("PERCENT_OF_ERROR", percent_of_error)],
        );
        let rig = runtime.block_on(Rig::start(broker, 1, &faults));
        runtime.block_on(rig.create(&rig.dead_letter_topic));
        Self { rig, runtime }
    }

    fn service(&self, name: &str) -> Command {
        let mut command = lab(["service", name]);
        command.envs([
            ("KAFKA_BOOTSTRAP_SERVER", &*self.broker),
            ("KAFKA_TOPIC", &self.topic),
            ("KAFKA_PARTITION", "1"),
        ]);
        command
    }

    fn produce(&self, count: i32) {
        self.rig.produce(1, count, "value", now_ms());
    }

    /// The share lesson needs a real Kafka.
    fn consumers(&self) -> Vec<&'static str> {
        let can_run = |name: &&str| self.embedded.is_none() || *name != "share-consumer";
        (lessons::LESSONS.iter().map(|it| it.service))
            .filter(can_run)
            .collect()
    }

    fn start_consumers(&self, variables: &[(&str, &str)]) -> Vec<Running> {
        let started = self.consumers().into_iter().map(|name| {
            let mut command = self.service(name);
            command
                .env("KAFKA_GROUP_ID", format!("{}-{name}", self.topic))
                .env(
                    "KAFKA_EXTERNAL_SERVICE_URL",
                    format!("{}/service", self.mock_url),
                );
            command.envs([
                ("KAFKA_SIMULATE_EXTERNAL", "false"),
                ("DURATION_SLEEP_SERVICE_FAIL", "0"),
                ("BATCH_TIMEOUT_MS", "100"),
            ]);
            // The two lessons that ship broken on purpose.
            command.envs([("REBALANCE_GUARD", "epoch"), ("OFFSET_MODE", "store-after")]);
            Running::start(command.envs(variables.iter().copied()))
        });
        started.collect()
    }

    /// Waits until each group has delivered the first `delivered` records, and committed `committed`.
    fn wait_for_every_group(&self, delivered: i64, committed: Option<i64>) {
        let auditor = self.auditor(true);
        let expected: BTreeSet<RecordId> = (0..delivered)
            .map(|offset| RecordId::new(0, offset))
            .collect();
        for name in self.consumers() {
            wait_until(
                &format!("{name} delivers {delivered} and commits {committed:?}"),
                WAIT,
                || {
                    let audit = self
                        .runtime
                        .block_on(auditor.audit(&format!("{}-{name}", self.topic)));
                    audit.is_ok_and(|audit| {
                        audit.verdict.delivered == expected
                            && audit.partitions[0].committed == committed
                    })
                },
            );
        }
    }
}

fn stop_all(consumers: &mut [Running]) {
    consumers
        .iter()
        .for_each(|consumer| consumer.signal(Signal::SIGTERM));
    let asked = std::time::Instant::now();
    for consumer in consumers {
        assert_eq!(
            consumer.exit_code_within(STOP_DEADLINE.saturating_sub(asked.elapsed())),
            Some(0)
        );
    }
}

#[test]
fn either_broker_every_consumer_takes_any_record_and_commits_on_shutdown() {
    let stack = Stack::new(test_broker(), "0");
    let (binary, big) = (&b"\xff\x00\xfe\n\x1b"[..], vec![b'x'; 900_000]);
    for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
        let producer: FutureProducer = stack
            .config
            .clone()
            .set("compression.type", codec)
            .create()
            .unwrap();
        for (key, value) in [
            (None, None),
            (Some(binary), Some(binary)),
            (Some(&[][..]), Some(&big[..])),
        ] {
            let headers = OwnedHeaders::new().insert(Header { key: "h", value });
            let headers = (value != Some(&big)).then_some(headers);
            let record = FutureRecord {
                key,
                payload: value,
                headers,
                ..FutureRecord::to(&stack.topic)
            };
            stack
                .runtime
                .block_on(producer.send(record, Duration::ZERO))
                .unwrap();
        }
    }
    let mut consumers = stack.start_consumers(&[("KAFKA_COMMIT_INTERVAL_MS", "1h")]);
    consumers
        .iter()
        .for_each(|consumer| _ = consumer.wait_for(&["delivered", "offset=14"]));
    stop_all(&mut consumers);
    stack.wait_for_every_group(15, Some(15));
}

#[test]
fn sigterm_in_a_long_wait_stops_every_consumer_in_time_and_commits_no_failed_record() {
    let stack = Stack::new(test_broker(), "100");
    stack.produce(1);
    let mut consumers = stack.start_consumers(&[
        ("DURATION_SLEEP_SERVICE_FAIL", "1m"),
        ("RETRY_BACKOFF_MS", "1m"),
        ("RETRY_BACKOFF_MAX_MS", "1m"),
    ]);
    let mock = MockClient::new(&stack.mock_url).unwrap();
    wait_until("a call of each", WAIT, || {
        stack.runtime.block_on(mock.ledger()).unwrap().groups.len() == stack.consumers().len()
    });
    stop_all(&mut consumers);
    let auditor = stack.auditor(true);
    for name in stack.consumers() {
        let audit = stack
            .runtime
            .block_on(auditor.audit(&format!("{}-{name}", stack.topic)))
            .unwrap();
        assert_eq!(
            audit.verdict.pending,
            BTreeSet::from([RecordId::new(0, 0)]),
            "{name}"
        );
    }
}

#[test]
fn consumers_wait_for_a_late_broker_with_one_hint_and_stop_in_time_when_it_has_gone() {
    let stack = Stack::new(None, "0");
    let cluster = stack.embedded.as_ref().unwrap();
    stack.produce(3);
    cluster.broker_down(1).unwrap();
    let mut consumers = stack.start_consumers(&[("KAFKA_COMMIT_INTERVAL_MS", "1h")]);
    consumers.iter().for_each(|consumer| {
        _ = consumer.wait_for(&["waiting for the broker", "KAFKA_BOOTSTRAP_SERVER"])
    });
    cluster.broker_up(1).unwrap();
    consumers
        .iter()
        .for_each(|consumer| _ = consumer.wait_for(&["delivered", "offset=2"]));
    cluster.broker_down(1).unwrap();
    stop_all(&mut consumers);
    for consumer in &consumers {
        let lines = consumer.lines_with("");
        assert!(lines.len() < 40, "a flood:\n{}", lines.join("\n"));
    }
}

#[test]
#[ignore = "needs Java and Maven: make test-kafka"]
fn real_kafka_services_survive_a_broker_restart_and_stop_in_time_without_it() {
    let kafka = PrivateKafka::start();
    let stack = Stack::new(Some(kafka.address()), "0");
    let mut consumers = stack.start_consumers(&[("KAFKA_COMMIT_INTERVAL_MS", "500")]);
    let mut producer = Running::start(
        stack
            .service("producer")
            .env("RECORD_COUNT", "40")
            .env("RECORDS_PER_SECOND", "2"),
    );
    consumers
        .iter()
        .for_each(|consumer| _ = consumer.wait_for(&["delivered"]));
    kafka.run("restart");
    assert_eq!(producer.exit_code_within(WAIT), Some(0));
    stack.produce(5);
    stack.wait_for_every_group(45, Some(45));
    kafka.run("stop");
    stop_all(&mut consumers);
}

#[test]
fn a_bad_setting_ends_the_start_and_no_secret_is_logged() {
    for (service, variable, value, message) in [
        (
            "no-retry-consumer",
            "KAFKA_NUMBER_RETRY",
            "3",
            "use consumer-limited",
        ),
        (
            "infinite-retries-consumer",
            "PAUSE_SCOPE",
            "some",
            "expected all or partition",
        ),
        (
            "limited-retries-consumer",
            "KAFKA_ENABLE_AUTO_COMMIT",
            "true",
            "consumer-offsets",
        ),
        (
            "retry-topics-consumer",
            "KAFKA_RESET_STRATEGY",
            "latest",
            "expected earliest",
        ),
        (
            "share-consumer",
            "ON_FAILURE",
            "retry",
            "expected release or hold",
        ),
        ("resilient-consumer", "CONCURRENCY", "0", "from 1 to 10000"),
        ("producer", "RECORDS_PER_SECOND", "1,5", "expected a number"),
    ] {
        let mut command = lab(["service", service]);
        let output = command
            .envs([
                (variable, value),
                ("KAFKA_SASL_PASSWORD", "hunter2"),
                ("KAFKA_SASL_PASWORD", "hunter2"),
            ])
            .output()
            .unwrap();
        let log = text(&output);
        assert_eq!(output.status.code(), Some(2), "{log}");
        assert!(
            log.contains(&format!("{variable}={value:?}"))
                && log.contains(message)
                && !log.contains("hunter2"),
            "{log}"
        );
    }
}

#[test]
fn a_stored_offset_file_is_resumed_and_a_damaged_one_is_left_alone() {
    let (stack, folder) = (Stack::new(test_broker(), "0"), tempfile::tempdir().unwrap());
    stack.produce(5);
    let file = folder
        .path()
        .join(format!("{}-0-offsets-file-group.offset", stack.topic));
    let mut command = stack.service("offsets-consumer");
    command
        .envs([
            ("OFFSET_MODE", "file"),
            ("KAFKA_OFFSET_STORE_SYNC_INTERVAL_MS", "0"),
        ])
        .env("KAFKA_OFFSET_STORE_PATH", folder.path());

    std::fs::write(&file, "3\n").unwrap();
    let mut consumer = [Running::start(&mut command)];
    consumer[0].wait_for(&["delivered", "offset=4"]);
    stop_all(&mut consumer);
    assert!(consumer[0].wait_for(&["delivered"]).contains("offset=3"));
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "5\n");

    std::fs::write(&file, "1x\n").unwrap();
    let output = command.output().unwrap();
    assert!(
        !output.status.success()
            && text(&output).contains(&format!("{} is damaged", file.display())),
        "{}",
        text(&output)
    );
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "1x\n");
}

#[test]
fn the_resilient_consumer_serves_its_metrics() {
    let stack = Stack::new(test_broker(), "0");
    stack.produce(3);
    let mut command = stack.service("resilient-consumer");
    let consumer = Running::start(command.envs([
        ("METRICS_ADDR", "127.0.0.1:0"),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ("KAFKA_GROUP_ID", &stack.topic),
    ]));
    let url = consumer.url_after("address=127.0.0.1:") + "/metrics";
    wait_until("three successes in the metrics", WAIT, || {
        let page = stack
            .runtime
            .block_on(async { stack.http.get(&url).send().await?.text().await })
            .unwrap();
        page.lines().any(|line| {
            line.starts_with("kafka_retry_") && line.contains("success") && line.ends_with(" 3")
        })
    });
}

#[tokio::test]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_a_lesson_tells_its_eviction_when_a_rebalance_already_waits_for_its_poll() {
    let rig = Rig::start(Some(real_broker()), 1, &[]).await;
    rig.produce(1, 1, "value", now_ms());
    let url = format!("{}/service", rig.mock_url);
    let mock = MockClient::new(&url).unwrap();
    mock.hold(None, &Default::default()).await.unwrap();
    let member = || {
        Running::start(lab_on_broker(["service", "no-retry-consumer"]).envs([
            ("KAFKA_TOPIC", &*rig.topic),
            ("KAFKA_GROUP_ID", &rig.topic),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
            ("KAFKA_SIMULATE_EXTERNAL", "false"),
            ("SERVICE_TIMEOUT_MS", "12s"),
            ("KAFKA_MAX_POLL_INTERVAL_MS", "8s"),
        ]))
    };
    let stuck = member();
    let deadline = Instant::now() + WAIT;
    while mock.faults().await.unwrap().held.is_empty() {
        assert!(Instant::now() < deadline);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let _joining = member();

    let skip = stuck.wait_for(&["offset=0", "no answer within"]);
    assert!(skip.contains("gave up, after the eviction"), "{skip}");
    assert_eq!(stuck.lines_with("evicted: no poll").len(), 1);
    rig.delete_topics().await;
}
