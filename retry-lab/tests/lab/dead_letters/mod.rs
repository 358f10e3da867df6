//! `retry-lab dead-letters`, on records that the tests write as the other tools would.

mod formats;
mod list;
mod overtaken;
mod replay;
mod requests;
mod round;

use std::process::Command;
use std::time::{Duration, Instant};

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use rdkafka::{ClientConfig, Message};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::rig::{WAIT, unique};
use crate::support::{json_lines, lab, text, wait_until};

type Bytes = Option<Vec<u8>>;
type Sender = ThreadedProducer<DefaultProducerContext>;

#[derive(Debug, Clone, Default, PartialEq)]
struct Record {
    partition: i32,
    key: Bytes,
    value: Bytes,
    headers: Vec<(Vec<u8>, Bytes)>,
}

impl Record {
    /// With `name` for its key and its value.
    fn named(name: impl ToString) -> Self {
        let name = Some(name.to_string().into_bytes());
        Self {
            key: name.clone(),
            value: name,
            ..Self::default()
        }
    }

    fn with(mut self, name: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name.into(), Some(value.into())));
        self
    }

    fn on(self, partition: i32) -> Self {
        Self { partition, ..self }
    }

    fn without_first_place(mut self) -> Self {
        (self.headers).retain(|(name, _)| !name.starts_with(b"replay-first-"));
        self
    }

    /// At an offset whose record is not there.
    fn failed(self, topic: &str, group: &str, error: &str) -> Self {
        self.failed_at(7, topic, group, error)
    }

    /// As `kafka-retry` and Spring would write it to partition 0 of a dead-letter topic.
    fn failed_at(self, offset: i64, topic: &str, group: &str, error: &str) -> Self {
        let partition = self.partition.to_be_bytes();
        (self.on(0).with("kafka_dlt-original-topic", topic))
            .with("kafka_dlt-original-partition", partition)
            .with("kafka_dlt-original-offset", offset.to_be_bytes())
            .with("kafka_dlt-original-consumer-group", group)
            .with("kafka_dlt-exception-fqcn", "example.Rejected")
            .with("kafka_dlt-exception-message", error)
    }
}

/// A topic and its dead-letter topic, of two partitions each. Their names begin with `topic`.
struct Topics {
    embedded: Option<MockCluster<'static, DefaultProducerContext>>,
    config: ClientConfig,
    topic: String,
    dlt: String,
    progress: String,
}

impl Topics {
    fn new(broker: Option<String>) -> Self {
        let embedded = broker.is_none().then(|| MockCluster::new(1).unwrap());
        let broker = broker.unwrap_or_else(|| embedded.as_ref().unwrap().bootstrap_servers());
        let topic = unique("orders");
        let topics = Self {
            embedded,
            config: ClientConfig::new().set("bootstrap.servers", broker).clone(),
            dlt: format!("{topic}-dlt"),
            progress: format!("{topic}-replayed"),
            topic,
        };
        topics.create(&topics.topic, &[]);
        topics.create(&topics.dlt, &[("max.message.bytes", "9000000")]);
        topics
    }

    fn admin<T>(
        &self,
        ask: impl AsyncFnOnce(&AdminClient<rdkafka::client::DefaultClientContext>) -> T,
    ) -> T {
        (Runtime::new().unwrap()).block_on(ask(&self.config.create().unwrap()))
    }

    fn create(&self, name: &str, settings: &[(&str, &str)]) {
        if let Some(cluster) = &self.embedded {
            return cluster.create_topic(name, 2, 1).unwrap();
        }
        let mut topic = NewTopic::new(name, 2, TopicReplication::Fixed(1));
        topic.config = settings.to_vec();
        let options = AdminOptions::new();
        let results = self.admin(async |admin| admin.create_topics([&topic], &options).await);
        results.unwrap().remove(0).unwrap();
        let client: BaseConsumer = self.config.create().unwrap();
        wait_until("the topic has its leaders", WAIT, || {
            (0..2).all(|partition| client.fetch_watermarks(name, partition, WAIT).is_ok())
        });
    }

    fn recreate(&self, name: &str, settings: &[(&str, &str)]) {
        let options = AdminOptions::new();
        let results = self.admin(async |admin| admin.delete_topics(&[name], &options).await);
        results.unwrap().remove(0).unwrap();
        self.create(name, settings);
    }

    fn names(&self) -> Vec<String> {
        let client: BaseConsumer = self.config.create().unwrap();
        let metadata = client.fetch_metadata(None, WAIT).unwrap();
        let names = metadata.topics().iter().map(|it| it.name().to_owned());
        let mut names = Vec::from_iter(names.filter(|name| name.starts_with(&self.topic)));
        names.sort();
        names
    }

    fn sender(&self, settings: &[(&str, &str)]) -> Sender {
        let mut config = self.config.clone();
        let usual = [
            ("enable.idempotence", "true"),
            ("message.max.bytes", "9000000"),
        ];
        for (name, value) in usual.iter().chain(settings) {
            config.set(*name, *value);
        }
        config.create().unwrap()
    }

    fn write_by(&self, sender: &Sender, records: impl IntoIterator<Item = Record>) {
        Self::write_to(&self.dlt, sender, records);
    }

    /// To the original topic.
    fn produce(&self, records: impl IntoIterator<Item = Record>) {
        Self::write_to(&self.topic, &self.sender(&[]), records);
    }

    #[allow(unsafe_code)]
    fn write_to(topic: &str, sender: &Sender, records: impl IntoIterator<Item = Record>) {
        for record in records {
            let headers = record.headers.iter().map(|(name, value)| Header {
                // SAFETY: `insert` never reads the name as text.
                key: unsafe { str::from_utf8_unchecked(name) },
                value: value.as_ref(),
            });
            let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
            let mut outgoing = BaseRecord::to(topic).partition(record.partition);
            (outgoing.key, outgoing.payload) = (record.key.as_ref(), record.value.as_ref());
            sender.send(outgoing.headers(headers)).unwrap();
        }
        sender.flush(WAIT).unwrap();
    }

    /// To the dead-letter topic.
    fn write(&self, records: impl IntoIterator<Item = Record>) {
        self.write_by(&self.sender(&[]), records);
    }

    fn failed(&self, name: impl ToString, error: &str) -> Record {
        Record::named(name).failed(&self.topic, "billing", error)
    }

    /// By partition and offset.
    fn read(&self, topic: &str) -> Vec<Record> {
        let mut config = self.config.clone();
        config
            .set("group.id", "reader")
            .set("enable.auto.commit", "false");
        config
            .set("enable.partition.eof", "true")
            .set("fetch.wait.max.ms", "10");
        let client: BaseConsumer = config.create().unwrap();
        let metadata = client.fetch_metadata(Some(topic), WAIT).unwrap();
        let mut open = metadata.topics()[0].partitions().len();
        let from_start = (0..open as i32).map(|partition| (partition, 0));
        let from_start = common::kafka::offset_list(topic, from_start).unwrap();
        client.assign(&from_start).unwrap();
        let (mut records, deadline) = (Vec::new(), Instant::now() + WAIT);
        let mut ended = vec![false; open];
        while open > 0 {
            assert!(Instant::now() < deadline, "{topic} has no end");
            match client.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let headers = ::dead_letters::DeadLetterHeaders::of(&message);
                    let headers = headers.all().iter();
                    records.push(Record {
                        partition: message.partition(),
                        key: message.key().map(Vec::from),
                        value: message.payload().map(Vec::from),
                        headers: Vec::from_iter(
                            headers.map(|it| (it.0.into(), it.1.map(Vec::from))),
                        ),
                    });
                }
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    ended[partition as usize] = true;
                    open = ended.iter().filter(|&&ended| !ended).count();
                }
                _ => {}
            }
        }
        records.sort_by_key(|record| record.partition);
        records
    }

    /// The keys in the original topic.
    fn replayed(&self) -> Vec<String> {
        let keys = self.read(&self.topic).into_iter().map(|it| it.key.unwrap());
        keys.map(|key| String::from_utf8(key).unwrap()).collect()
    }

    /// `line` is the command's name and its options, without the topic.
    fn command(&self, line: &str) -> Command {
        let (name, options) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = lab(["dead-letters", name, &self.dlt]);
        command.args(options.split_whitespace());
        command.args(["--progress-topic", &self.progress]);
        command.args([
            "--bootstrap-server",
            self.config.get("bootstrap.servers").unwrap(),
        ]);
        command
    }

    /// All that it prints, with each run of blanks as one.
    #[track_caller]
    fn run(&self, line: &str, code: i32) -> String {
        let output = self.command(line).output().unwrap();
        let printed = text(&output);
        assert_eq!(output.status.code(), Some(code), "{line}: {printed}");
        Vec::from_iter(printed.split(' ').filter(|it| !it.is_empty())).join(" ")
    }

    /// One field of each record that `list --json` prints.
    fn listed(&self, options: &str, field: &str) -> Vec<Value> {
        let records = json_lines(&mut self.command(&format!("list --json {options}")), 0);
        records.iter().map(|it| it[field].clone()).collect()
    }
}

impl Drop for Topics {
    fn drop(&mut self) {
        if self.embedded.is_none() && !std::thread::panicking() {
            let (names, options) = (self.names(), AdminOptions::new());
            let names = Vec::from_iter(names.iter().map(String::as_str));
            _ = self.admin(async |admin| admin.delete_topics(&names, &options).await);
        }
    }
}

#[track_caller]
fn assert_has(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "no {part:?} in:\n{printed}");
    }
}
