//! A topic of its own on a broker, and a mock service. The tests of `lag-ui` and `retry-lab` use it too.
#![allow(dead_code, reason = "each of the three suites uses a part")]

use std::time::Duration;

use audit::{Auditor, Target};
use common::Shutdown;
use common::settings::Env;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub(crate) const WAIT: Duration = Duration::from_secs(90);

/// `None` stands for the embedded broker.
pub(crate) fn test_broker() -> Option<String> {
    std::env::var("TEST_BOOTSTRAP_SERVER").ok()
}

pub(crate) fn real_broker() -> String {
    test_broker().expect("this test needs a real Kafka in TEST_BOOTSTRAP_SERVER")
}

pub(crate) fn unique(name: &str) -> String {
    format!("test-{name}-{:08x}", rand::random::<u32>())
}

/// [`Rig::commit`], for any thread.
pub(crate) fn commit(
    config: &ClientConfig,
    topic: &str,
    group: &str,
    partitions: i32,
    offset: i64,
) {
    let consumer: BaseConsumer = config.clone().set("group.id", group).create().unwrap();
    let mut list = TopicPartitionList::new();
    for partition in 0..partitions {
        let added = list.add_partition_offset(topic, partition, Offset::Offset(offset));
        added.unwrap();
    }
    consumer.commit(&list, CommitMode::Sync).unwrap();
}

pub(crate) struct Rig {
    pub(crate) embedded: Option<MockCluster<'static, DefaultProducerContext>>,
    pub(crate) broker: String,
    pub(crate) config: ClientConfig,
    pub(crate) topic: String,
    /// It does not exist until a test creates it.
    pub(crate) dead_letter_topic: String,
    pub(crate) partitions: i32,
    pub(crate) mock_url: String,
    pub(crate) http: reqwest::Client,
    mock: Option<(Shutdown, JoinHandle<()>)>,
    ledger_dir: tempfile::TempDir,
}

impl Rig {
    /// The mock service answers every call at once, unless its `variables` say otherwise.
    pub(crate) async fn start(
        broker: Option<String>,
        partitions: i32,
        variables: &[(&str, &str)],
    ) -> Self {
        let embedded = broker.is_none().then(|| MockCluster::new(1).unwrap());
        let broker = broker.unwrap_or_else(|| embedded.as_ref().unwrap().bootstrap_servers());
        let topic = unique("rig");
        let mut rig = Self {
            embedded,
            config: ClientConfig::new()
                .set("bootstrap.servers", &broker)
                .clone(),
            broker,
            dead_letter_topic: format!("{topic}-dlt"),
            topic,
            partitions,
            mock_url: "http://127.0.0.1:0".into(),
            http: http_client(),
            mock: None,
            ledger_dir: tempfile::tempdir().unwrap(),
        };
        rig.create(&rig.topic).await;
        rig.start_mock(variables).await;
        rig
    }

    /// A restart keeps the port and the ledger.
    pub(crate) async fn start_mock(&mut self, variables: &[(&str, &str)]) {
        let folder = self.ledger_dir.path().to_str().unwrap();
        let calm = [
            ("PERCENT_OF_ERROR", "0"),
            ("LATENCY_MS", "0"),
            ("LEDGER_DIR", folder),
        ];
        let env = Env::new(
            mock_service::DEFAULTS,
            calm.iter().chain(variables).copied(),
        );
        let address = self.mock_url.trim_start_matches("http://");
        let listener = TcpListener::bind(address).await.unwrap();
        self.mock_url = format!("http://{}", listener.local_addr().unwrap());
        let shutdown = Shutdown::new();
        let stop = shutdown.clone();
        let serve = async move { mock_service::run(&env, listener, stop).await.unwrap() };
        self.mock = Some((shutdown, tokio::spawn(serve)));
        // The old client may not have noticed yet that the last service closed its connections.
        self.http = http_client();
        // The ledger has begun once it answers.
        let health = self.http.get(format!("{}/health", self.mock_url));
        health.send().await.unwrap();
    }

    pub(crate) async fn stop_mock(&mut self) {
        let (shutdown, task) = self.mock.take().unwrap();
        shutdown.cancel();
        task.await.unwrap();
    }

    pub(crate) async fn create(&self, topic: &str) {
        if let Some(cluster) = &self.embedded {
            return cluster.create_topic(topic, self.partitions, 1).unwrap();
        }
        let admin: AdminClient<_> = self.config.create().unwrap();
        let topic = NewTopic::new(topic, self.partitions, TopicReplication::Fixed(1));
        let results = admin.create_topics([&topic], &AdminOptions::new()).await;
        results.unwrap().remove(0).unwrap();
    }

    pub(crate) async fn delete_topics(&self) {
        if self.embedded.is_none() {
            let admin: AdminClient<_> = self.config.create().unwrap();
            let topics = [&*self.topic, &self.dead_letter_topic];
            let results = admin.delete_topics(&topics, &AdminOptions::new()).await;
            results.unwrap().remove(0).unwrap();
        }
    }

    pub(crate) fn send<'a>(&self, records: impl IntoIterator<Item = BaseRecord<'a, str, str>>) {
        let producer: BaseProducer = self.config.create().unwrap();
        for record in records {
            producer.send(record).unwrap();
        }
        producer.flush(WAIT).unwrap();
    }

    /// `count` records in each of the first `partitions`, with `text` for their key and value.
    pub(crate) fn produce(&self, partitions: i32, count: i32, text: &str, at_ms: i64) {
        self.send((0..partitions * count).map(|index| {
            let record = BaseRecord::to(&self.topic).partition(index % partitions);
            record.key(text).payload(text).timestamp(at_ms)
        }));
    }

    /// Commits `offset` for each of the first `partitions`.
    pub(crate) fn commit(&self, group: &str, partitions: i32, offset: i64) {
        commit(&self.config, &self.topic, group, partitions, offset);
    }

    /// Calls the service as a consumer would, and returns the status.
    pub(crate) async fn call(&self, group: &str, partition: i32, offset: i64) -> u16 {
        let request = (self.http.post(format!("{}/service", self.mock_url)))
            .header("x-consumer-group", group)
            .header(
                "idempotency-key",
                format!("{}-{partition}-{offset}", self.topic),
            );
        let answer = request.send().await.unwrap();
        let status = answer.status().as_u16();
        // Only an answer that was read whole leaves its connection for the next call.
        answer.bytes().await.unwrap();
        status
    }

    pub(crate) fn auditor(&self, whole_history: bool) -> Auditor {
        let target = Target {
            topic: &self.topic,
            dead_letter_topic: Some(&self.dead_letter_topic),
            mock_url: &self.mock_url,
            whole_history,
        };
        Auditor::new(&self.config, target).unwrap()
    }
}

fn http_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}
