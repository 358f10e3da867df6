//! Services as processes, around a broker.

use std::fs::File;
use std::process::Child;

use rdkafka::ClientConfig;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::facts::{DEADLINE, retry_lab, wait_for};

pub(crate) const CONSUMERS: [&str; 7] = [
    "no-retry-consumer",
    "limited-retries-consumer",
    "infinite-retries-consumer",
    "max-poll-internal-raising-consumer",
    "rebalance-consumer",
    "offsets-consumer",
    "resilient-consumer",
];

/// Killed when it is dropped.
pub(crate) struct Service {
    pub(crate) process: Child,
    folder: TempDir,
}

impl Service {
    pub(crate) fn start(name: &str, variables: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let process = retry_lab(&format!("service {name}"))
            .envs([("LOG_FORMAT", "json"), ("LISTEN_ADDR", "127.0.0.1:0")])
            .envs(variables.iter().copied())
            .current_dir(&folder)
            .stdout(File::create(folder.path().join("log")).unwrap())
            .spawn()
            .unwrap();
        Self { process, folder }
    }

    pub(crate) fn log(&self) -> Vec<Value> {
        let text = std::fs::read(self.folder.path().join("log")).unwrap();
        (text.split_inclusive(|&byte| byte == b'\n'))
            .filter(|line| line.ends_with(b"\n"))
            .map(|line| serde_json::from_slice(line).unwrap())
            .collect()
    }

    pub(crate) fn wait_for_event(&self, event: &str) -> Value {
        wait_for(event, || {
            self.log().into_iter().find(|line| line["event"] == event)
        })
    }

    pub(crate) fn url(&self) -> String {
        let listening = self.wait_for_event("listening");
        format!("http://{}", listening["address"].as_str().unwrap())
    }

    /// The status and the body of the answer to a request such as `GET /health`.
    pub(crate) fn ask(&self, request: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
        let (method, path) = request.split_once(' ').unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = client.request(method.parse().unwrap(), self.url() + path);
        let request = (headers.iter())
            .fold(request, |request, (name, value)| {
                request.header(*name, *value)
            })
            .header("Content-Type", "application/json")
            .body(body.to_owned());
        Runtime::new().unwrap().block_on(async {
            let answer = request.send().await.unwrap();
            (answer.status().as_u16(), answer.text().await.unwrap())
        })
    }

    pub(crate) fn json(&self, request: &str, body: &str) -> Value {
        let (status, answer) = self.ask(request, &[], body);
        assert_eq!(status, 200, "{request}: {answer}");
        serde_json::from_str(&answer).unwrap()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if std::thread::panicking() {
            let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("{}\n", lines[lines.len().saturating_sub(5)..].join("\n"));
        }
    }
}

/// A topic, and a mock service that accepts every call.
pub(crate) struct Stack {
    pub(crate) mock: Service,
    pub(crate) topic: String,
    pub(crate) broker: String,
    _embedded: Option<MockCluster<'static, DefaultProducerContext>>,
}

impl Stack {
    pub(crate) fn embedded() -> Self {
        Self::with_partitions(1)
    }

    pub(crate) fn with_partitions(partitions: i32) -> Self {
        let cluster = MockCluster::new(1).unwrap();
        cluster.create_topic("orders", partitions, 1).unwrap();
        cluster.create_topic("orders-dlt", 1, 1).unwrap();
        Self {
            mock: Service::start("mock-service", &[("PERCENT_OF_ERROR", "0")]),
            topic: "orders".to_owned(),
            broker: cluster.bootstrap_servers(),
            _embedded: Some(cluster),
        }
    }

    pub(crate) fn on_real_kafka() -> Self {
        Self {
            mock: Service::start("mock-service", &[("PERCENT_OF_ERROR", "0")]),
            topic: format!("released-{:08x}", rand::random::<u32>()),
            broker: std::env::var("TEST_BOOTSTRAP_SERVER")
                .expect("this test needs a real Kafka in TEST_BOOTSTRAP_SERVER"),
            _embedded: None,
        }
    }

    pub(crate) fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.broker);
        config
    }

    pub(crate) fn produce<'a>(
        &self,
        records: impl IntoIterator<Item = BaseRecord<'a, [u8], [u8]>>,
    ) {
        let producer: BaseProducer = self.config().create().unwrap();
        for record in records {
            producer.send(record).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(DEADLINE).unwrap();
    }

    /// Tells a service where the others are, and no more than that and `variables`.
    pub(crate) fn start(&self, name: &str, variables: &[(&str, &str)]) -> Service {
        let mock = self.mock.url();
        let places = [
            ("KAFKA_BOOTSTRAP_SERVER", &*self.broker),
            ("KAFKA_TOPIC", &self.topic),
            ("KAFKA_EXTERNAL_SERVICE_URL", &format!("{mock}/service")),
            ("MOCK_SERVICE_URL", &mock),
        ];
        Service::start(name, &[&places, variables].concat())
    }
}
