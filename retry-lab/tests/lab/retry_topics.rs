//! The lesson of retry topics, the audit that follows it, and Spring's `@RetryableTopic` beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use audit::{Audit, Auditor, LedgerCopy};
use common::kafka::headers_of;
use mock_service::api::{Faults, MockClient, RecordId, now_ms};
use nix::sys::signal::Signal;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use tokio::runtime::Runtime;

use crate::rig::{Rig, WAIT, commit, real_broker, test_broker};
use crate::support::{Running, lab, wait_until};

/// One partition with one record, and a service that fails every call. The topic names the group.
struct Stack {
    rig: Rig,
    auditor: Auditor,
    runtime: Runtime,
}

impl Stack {
    fn new(broker: Option<String>) -> Self {
        let runtime = Runtime::new().unwrap();
        let faults = [("PERCENT_OF_ERROR", "100")];
        let rig = runtime.block_on(Rig::start(broker, 1, &faults));
        let value = Some("1");
        let headers = OwnedHeaders::new().insert(Header { key: "own", value });
        let record = BaseRecord::to(&rig.topic).key("key").payload("value");
        rig.send([record.headers(headers).timestamp(now_ms())]);
        let auditor = rig.auditor(true);
        Self {
            rig,
            auditor,
            runtime,
        }
    }

    fn start(&self, mut command: Command) -> Running {
        let url = format!("{}/service", self.rig.mock_url);
        Running::start(command.envs([
            ("KAFKA_BOOTSTRAP_SERVERS", &*self.rig.broker),
            ("KAFKA_TOPIC", &self.rig.topic),
            ("KAFKA_GROUP_ID", &self.rig.topic),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
            ("KAFKA_COMMIT_INTERVAL_MS", "100"),
            ("KAFKA_SESSION_TIMEOUT_MS", "4000"),
            ("KAFKA_PARTITION", "1"),
        ]))
    }

    fn lesson(&self, delays: &str) -> Running {
        let mut command = lab(["service", "retry-topics-consumer"]);
        command.env("RETRY_DELAYS_MS", delays);
        self.start(command)
    }

    fn spring(&self, first_delay_ms: i64) -> Running {
        let built = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/frameworks/spring-retry-topics/target"
        );
        let mut command = Command::new("java");
        command.args([
            "-cp",
            &format!("{built}/classes:{built}/dependency/*"),
            "example.Application",
        ]);
        command.arg(format!("--first-delay-ms={first_delay_ms}"));
        self.start(command)
    }

    /// No audit on the way may call the record lost.
    fn wait_for(&self, what: &str, holds: impl Fn(&Audit) -> bool) -> Audit {
        let mut last = Audit::default();
        wait_until(what, WAIT, || {
            let Ok(audit) = self.runtime.block_on(self.auditor.audit(&self.rig.topic)) else {
                return false;
            };
            last = audit;
            assert!(last.verdict.lost.is_empty() || holds(&last), "{last:?}");
            holds(&last)
        });
        last
    }

    /// Stops the consumer when it has moved the record and committed.
    fn leave_it_waiting(&self, mut consumer: Running) {
        let audit = self.wait_for("a commit", |it| it.lag() == 0);
        assert_eq!((audit.verdict.pending, audit.calls), (the_record(), 1));
        consumer.signal(Signal::SIGTERM);
        consumer.exit_code_within(WAIT);
    }

    fn mock(&self) -> MockClient {
        MockClient::new(&self.rig.mock_url).unwrap()
    }

    fn cure(&self) {
        let faults = Faults {
            percent_of_error: Some(0.0),
            ..Faults::default()
        };
        (self.runtime.block_on(self.mock().set_faults(None, &faults))).unwrap();
    }

    fn first_wait_ms(&self) -> i64 {
        let (mut ledger, topic, mock) = (LedgerCopy::default(), &self.rig.topic, self.mock());
        self.runtime
            .block_on(ledger.refresh(&mock, topic, topic))
            .unwrap();
        let calls = ledger.records.get(RecordId::new(0, 0)).unwrap().calls();
        calls[1].at_ms - calls[0].at_ms
    }

    /// Of the first record in the topic with this suffix.
    fn headers(&self, suffix: &str) -> BTreeMap<String, Vec<u8>> {
        let mut config = self.rig.config.clone();
        let reader: BaseConsumer = config.set("group.id", "reader").create().unwrap();
        let start = common::kafka::offset_list(&format!("{}{suffix}", self.rig.topic), [(0, 0)]);
        reader.assign(&start.unwrap()).unwrap();
        let record = reader.poll(WAIT).unwrap().unwrap();
        let headers = headers_of(&record).into_iter();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        headers
            .map(|(name, value)| (text(name), value.unwrap_or_default().to_vec()))
            .collect()
    }
}

fn the_record() -> BTreeSet<RecordId> {
    [RecordId::new(0, 0)].into()
}

#[test]
fn either_broker_a_record_is_pending_in_a_retry_topic_and_lost_once_a_commit_passes_it_there() {
    let stack = Stack::new(test_broker());
    let (rig, group) = (&stack.rig, &stack.rig.topic);
    let retry_topic = format!("{}-retry-3600000", rig.topic);
    stack.runtime.block_on(rig.create(&retry_topic));
    stack.leave_it_waiting(stack.lesson("1h"));
    // Under Spring's name for the group of that topic.
    commit(
        &rig.config,
        &retry_topic,
        &format!("{group}-retry-3600000"),
        1,
        1,
    );
    stack.wait_for("the loss", |it| it.verdict.lost == the_record());
}

#[test]
fn either_broker_a_record_waits_out_its_delay_across_a_restart() {
    let stack = Stack::new(test_broker());
    stack.leave_it_waiting(stack.lesson("15s"));
    stack.cure();
    let lesson = stack.lesson("15s");
    let audit = stack.wait_for("the delivery", |it| it.verdict.delivered == the_record());
    assert!(audit.calls == 2 && stack.first_wait_ms() >= 15_000);
    lesson.wait_for(&["delivered", "offset=0 attempt=2"]);
}

#[test]
#[ignore = "needs a real Kafka and the Java example: make test-long-java"]
fn java_spring_and_the_lesson_each_take_over_the_others_retry_topic() {
    let [ours, theirs] = [(); 2].map(|()| Stack::new(Some(real_broker())));
    ours.leave_it_waiting(ours.lesson("20000,40000,80000"));
    ours.cure();
    let _spring = ours.spring(20_000);
    theirs.leave_it_waiting(theirs.spring(20_000));
    theirs.cure();
    let lesson = theirs.lesson("20000,40000,80000");
    for stack in [&ours, &theirs] {
        let audit = stack.wait_for("the delivery", |it| it.verdict.delivered == the_record());
        assert!(audit.calls == 2 && stack.first_wait_ms() >= 20_000);
    }
    lesson.wait_for(&["delivered", "offset=0 attempt=2"]);
}

#[test]
#[ignore = "needs a real Kafka and the Java example: make test-long-java"]
fn java_spring_and_the_lesson_write_the_same_topics_and_headers() {
    let [ours, theirs] = [(); 2].map(|()| Stack::new(Some(real_broker())));
    let _consumers = (ours.lesson("1000,2000,4000"), theirs.spring(1000));
    for stack in [&ours, &theirs] {
        let audit = stack.wait_for("the dead letter", |it| {
            it.verdict.dead_lettered == the_record()
        });
        assert_eq!(audit.calls, 4);
    }
    for suffix in ["-retry-1000", "-retry-2000", "-retry-4000", "-dlt"] {
        let (ours, mut theirs) = (ours.headers(suffix), theirs.headers(suffix));
        for of_java in ["fqcn", "cause-fqcn", "stacktrace"] {
            theirs.remove(&format!("kafka_exception-{of_java}"));
        }
        assert!(ours.keys().eq(theirs.keys()), "{ours:?}\n{theirs:?}");
        for (name, value) in &ours {
            if ["timestamp", "original-topic", "group"]
                .iter()
                .any(|it| name.ends_with(it))
            {
                assert_eq!(value.len(), theirs[name].len(), "{suffix} {name}");
            } else if name != "kafka_exception-message" {
                assert_eq!(*value, theirs[name], "{suffix} {name}");
            }
        }
    }
}
