//! A topic of its own on the test broker, and the servers under test.

use std::time::{Duration, Instant};

use common::Shutdown;
use common::settings::Env;
use mock_service::api::now_ms;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde_json::Value;
use tokio::net::TcpListener;

pub(crate) const WAIT: Duration = Duration::from_secs(90);

pub(crate) struct Stack {
    pub(crate) embedded: Option<MockCluster<'static, DefaultProducerContext>>,
    pub(crate) config: ClientConfig,
    pub(crate) topic: String,
    partitions: i32,
    page: String,
    mock: String,
    pub(crate) stop_mock: Shutdown,
    stop_page: Shutdown,
    http: reqwest::Client,
}

async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, url)
}

impl Stack {
    pub(crate) async fn start(bootstrap: Option<String>, partitions: i32, with_mock: bool) -> Self {
        let embedded = bootstrap.is_none().then(|| MockCluster::new(1).unwrap());
        let bootstrap = bootstrap.unwrap_or_else(|| embedded.as_ref().unwrap().bootstrap_servers());
        let config = ClientConfig::new()
            .set("bootstrap.servers", &bootstrap)
            .clone();
        let topic = format!("page-{}", rand::random::<u32>());
        if let Some(cluster) = &embedded {
            cluster.create_topic(&topic, partitions, 1).unwrap();
        } else {
            let new = NewTopic::new(&topic, partitions, TopicReplication::Fixed(1));
            config
                .create::<AdminClient<_>>()
                .unwrap()
                .create_topics([&new], &AdminOptions::new())
                .await
                .unwrap()
                .remove(0)
                .unwrap();
        }

        let ((mock_listener, mock), (page_listener, page)) = (listen().await, listen().await);
        let (stop_mock, stop_page) = (Shutdown::new(), Shutdown::new());
        let (env, stop) = (
            Env::new(
                mock_service::DEFAULTS,
                [("PERCENT_OF_ERROR", "0"), ("LATENCY_MS", "0")],
            ),
            stop_mock.clone(),
        );
        tokio::spawn(async move { mock_service::run(&env, mock_listener, stop).await.unwrap() });
        let variables = [
            ("KAFKA_BOOTSTRAP_SERVER", bootstrap.as_str()),
            ("KAFKA_TOPIC", &topic),
            (
                "KAFKA_GROUP_IDS",
                if embedded.is_some() && !with_mock {
                    &topic
                } else {
                    ""
                },
            ),
            ("MOCK_SERVICE_URL", if with_mock { &mock } else { "" }),
        ];
        let (env, stop) = (Env::new(lag_ui::DEFAULTS, variables), stop_page.clone());
        tokio::spawn(async move { lag_ui::run(&env, page_listener, stop).await.unwrap() });
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        // The ledger has begun once it answers.
        http.get(format!("{mock}/health")).send().await.unwrap();
        Self {
            embedded,
            config,
            topic,
            partitions,
            page,
            mock,
            stop_mock,
            stop_page,
            http,
        }
    }

    /// `count` records in every partition, written `age_ms` ago.
    pub(crate) fn produce(&self, count: i32, value: &str, age_ms: i64) {
        let producer: BaseProducer = self.config.create().unwrap();
        for index in 0..count * self.partitions {
            let record = BaseRecord::to(&self.topic)
                .partition(index % self.partitions)
                .key(value)
                .payload(value);
            producer.send(record.timestamp(now_ms() - age_ms)).unwrap();
        }
        producer.flush(WAIT).unwrap();
    }

    pub(crate) fn commit(&self, group: &str, offset: i64) {
        let consumer: BaseConsumer = self.config.clone().set("group.id", group).create().unwrap();
        let mut list = TopicPartitionList::new();
        (0..self.partitions).for_each(|partition| {
            list.add_partition_offset(&self.topic, partition, Offset::Offset(offset))
                .unwrap()
        });
        consumer.commit(&list, CommitMode::Sync).unwrap();
    }

    pub(crate) async fn call(&self, group: &str, partition: i32, offset: i64) -> u16 {
        let request = self
            .http
            .post(format!("{}/service", self.mock))
            .header("x-consumer-group", group);
        request
            .header(
                "idempotency-key",
                format!("{}-{partition}-{offset}", self.topic),
            )
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    }

    pub(crate) async fn get(&self, path: &str, query: &[(&str, &str)]) -> String {
        let answer = self
            .http
            .get(format!("{}{path}", self.page))
            .query(query)
            .send()
            .await
            .unwrap();
        answer.error_for_status().unwrap().text().await.unwrap()
    }

    pub(crate) fn change(&self, faults: Value) -> reqwest::RequestBuilder {
        self.http
            .patch(format!("{}/api/faults", self.page))
            .json(&faults)
    }

    pub(crate) async fn groups_when(&self, condition: impl Fn(&Value) -> bool) -> Value {
        let parse = |text: &str| serde_json::from_str(text).unwrap();
        parse(
            &self
                .get_when("/api/groups", |text| condition(&parse(text)))
                .await,
        )
    }

    pub(crate) async fn get_when(&self, path: &str, condition: impl Fn(&str) -> bool) -> String {
        let deadline = Instant::now() + WAIT;
        loop {
            let text = self.get(path, &[]).await;
            if condition(&text) {
                return text;
            }
            assert!(Instant::now() < deadline, "{text}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub(crate) async fn stop(self) {
        self.stop_page.cancel();
        if self.embedded.is_none() {
            self.config
                .create::<AdminClient<_>>()
                .unwrap()
                .delete_topics(&[&self.topic], &AdminOptions::new())
                .await
                .unwrap();
        }
    }
}
