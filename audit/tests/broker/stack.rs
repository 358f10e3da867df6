//! A topic of its own on the test broker, and the servers under test.

use std::time::{Duration, Instant};

use audit::{Audit, Auditor, Target};
use common::Shutdown;
use common::settings::Env;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub(crate) const WAIT: Duration = Duration::from_secs(60);

pub(crate) struct Stack {
    pub(crate) embedded: Option<MockCluster<'static, DefaultProducerContext>>,
    pub(crate) config: ClientConfig,
    /// Of the topic and of the group.
    pub(crate) name: String,
    pub(crate) dead_letters: String,
    pub(crate) mock_url: String,
    mock: Option<(Shutdown, JoinHandle<()>)>,
    ledger_dir: tempfile::TempDir,
    pub(crate) http: reqwest::Client,
}

impl Stack {
    pub(crate) async fn start(variables: &[(&str, &str)]) -> Self {
        let real = std::env::var("TEST_BOOTSTRAP_SERVER").ok();
        let embedded = real.is_none().then(|| MockCluster::new(1).unwrap());
        let mut config = ClientConfig::new();
        config.set(
            "bootstrap.servers",
            real.unwrap_or_else(|| embedded.as_ref().unwrap().bootstrap_servers()),
        );
        let name = format!("audit-{}", rand::random::<u32>());
        let mut stack = Self {
            embedded,
            config,
            dead_letters: format!("{name}-dlt"),
            name,
            mock_url: "http://127.0.0.1:0".into(),
            mock: None,
            ledger_dir: tempfile::tempdir().unwrap(),
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
        };
        stack.create(&stack.name).await;
        stack.start_mock(variables).await;
        stack
    }

    pub(crate) async fn start_real() -> Self {
        assert!(
            std::env::var("TEST_BOOTSTRAP_SERVER").is_ok(),
            "needs TEST_BOOTSTRAP_SERVER"
        );
        Self::start(&[]).await
    }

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
        let listener = TcpListener::bind(self.mock_url.trim_start_matches("http://"))
            .await
            .unwrap();
        self.mock_url = format!("http://{}", listener.local_addr().unwrap());
        let shutdown = Shutdown::new();
        let stop = shutdown.clone();
        self.mock = Some((
            shutdown,
            tokio::spawn(async move { mock_service::run(&env, listener, stop).await.unwrap() }),
        ));
    }

    pub(crate) async fn stop_mock(&mut self) {
        let (shutdown, task) = self.mock.take().unwrap();
        shutdown.cancel();
        task.await.unwrap();
    }

    pub(crate) async fn create(&self, topic: &str) {
        if let Some(cluster) = &self.embedded {
            return cluster.create_topic(topic, 4, 1).unwrap();
        }
        let admin: AdminClient<_> = self.config.create().unwrap();
        let topic = NewTopic::new(topic, 4, TopicReplication::Fixed(1));
        admin
            .create_topics([&topic], &AdminOptions::new())
            .await
            .unwrap()
            .remove(0)
            .unwrap();
    }

    pub(crate) async fn delete_topics(&self) {
        if self.embedded.is_none() {
            let admin: AdminClient<_> = self.config.create().unwrap();
            admin
                .delete_topics(&[&self.name, &self.dead_letters], &AdminOptions::new())
                .await
                .unwrap()
                .remove(0)
                .unwrap();
        }
    }

    pub(crate) fn send<'a>(&self, records: impl Iterator<Item = BaseRecord<'a, str, str>>) {
        let producer: BaseProducer = self.config.create().unwrap();
        records.for_each(|record| producer.send(record).unwrap());
        producer.flush(WAIT).unwrap();
    }

    pub(crate) fn produce(&self, partition: i32, count: usize, at_ms: i64) {
        self.send((0..count).map(|_| {
            BaseRecord::to(&self.name)
                .partition(partition)
                .key("key")
                .payload("value")
                .timestamp(at_ms)
        }));
    }

    pub(crate) fn request(&self, partition: i32, offset: i64) -> reqwest::RequestBuilder {
        let request = self
            .http
            .post(format!("{}/service", self.mock_url))
            .header("x-consumer-group", &self.name);
        request.header(
            "idempotency-key",
            format!("{}-{partition}-{offset}", self.name),
        )
    }

    pub(crate) async fn call(&self, offsets: impl IntoIterator<Item = i64>) {
        for offset in offsets {
            self.request(0, offset).send().await.unwrap();
        }
    }

    pub(crate) fn commit(&self, partition: i32, offset: i64) {
        let consumer: BaseConsumer = self
            .config
            .clone()
            .set("group.id", &self.name)
            .create()
            .unwrap();
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.name, partition, Offset::Offset(offset))
            .unwrap();
        consumer.commit(&list, CommitMode::Sync).unwrap();
    }

    pub(crate) fn auditor(&self, whole_history: bool) -> Auditor {
        let target = Target {
            topic: &self.name,
            dead_letter_topic: Some(&self.dead_letters),
            mock_url: &self.mock_url,
            whole_history,
        };
        Auditor::new(&self.config, target).unwrap()
    }

    /// A new topic's leaders take a moment to be known.
    pub(crate) async fn audit(&self, auditor: &Auditor) -> Audit {
        let deadline = Instant::now() + WAIT;
        loop {
            match auditor.audit(&self.name).await {
                Ok(audit) => return audit,
                Err(error) => assert!(Instant::now() < deadline, "{error}"),
            }
        }
    }
}
