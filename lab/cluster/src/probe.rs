//! Clients that only ask, and can say why there is no answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::metadata::Metadata;
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{ClientConfig, TopicPartitionList};

use crate::{BAD_CONFIG, ClientLog, describe, log_in, with_advice};
use settings::BadSetting;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// For serving the errors that say why the broker did not answer.
const ERRORS_TIMEOUT: Duration = Duration::from_millis(100);
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(5);

/// Asks a cluster for its brokers and topics.
pub struct BrokerProbe {
    client: Arc<BaseProducer<ClientLog>>,
    servers: String,
    /// Then the login is good, whatever one broker has said of it.
    has_answered: AtomicBool,
}

impl BrokerProbe {
    pub fn new(config: &ClientConfig) -> Result<Self> {
        Self::with_auto_create(config, false)
    }

    /// With `auto_create`, asking for a topic creates it on a broker that allows that.
    pub fn with_auto_create(config: &ClientConfig, auto_create: bool) -> Result<Self> {
        let client = (config.clone().remove("enable.idempotence"))
            .set("allow.auto.create.topics", auto_create.to_string())
            .set("reconnect.backoff.max.ms", "1000")
            .create_with_context(ClientLog::silent());
        let client: BaseProducer<_> = client.context(BAD_CONFIG)?;
        log_in(client.client());
        Ok(Self {
            client: Arc::new(client),
            has_answered: AtomicBool::new(false),
            servers: config.get("bootstrap.servers").unwrap_or_default().into(),
        })
    }

    /// Waits 2 s for an answer. The inner error says why there was none, and is worth asking
    /// again. The outer one is for a login that the broker has refused.
    pub async fn metadata(&self, topic: Option<&str>) -> Result<Result<Metadata, String>> {
        let (client, topic) = (Arc::clone(&self.client), topic.map(str::to_owned));
        let answer = tokio::task::spawn_blocking(move || {
            let answer = (client.client()).fetch_metadata(topic.as_deref(), REQUEST_TIMEOUT);
            answer.inspect_err(|_| client.poll(ERRORS_TIMEOUT))
        });
        let (answer, log) = (answer.await?, self.client.context());
        let has_answered = self.has_answered.fetch_or(answer.is_ok(), Relaxed) || answer.is_ok();
        if let Some(refusal) = log.refusal().filter(|_| !has_answered) {
            let message = format!("cannot log in at {}: {refusal}", self.servers);
            return Err(BadSetting(message).into());
        }
        Ok(answer.map_err(|error| log.last_error().unwrap_or(error.to_string())))
    }

    /// Whether the broker that has answered is librdkafka's mock cluster.
    pub fn is_embedded(&self) -> bool {
        let id = self.client.client().fetch_cluster_id(Duration::ZERO);
        id.is_some_and(|id| id.starts_with("mockCluster"))
    }
}

/// Why a consumer with this `config` cannot reach its group's coordinator, if it cannot. It blocks
/// for some seconds. The client is a new one, as a member's requests wait behind its JoinGroup.
pub fn coordinator_trouble(config: &ClientConfig, topic: &str) -> Option<String> {
    let client = (config.clone().remove("group.instance.id"))
        .set("enable.auto.commit", "false")
        .set("allow.auto.create.topics", "false")
        .create_with_context(ClientLog::silent());
    let client: BaseConsumer<ClientLog> = client.ok()?;
    log_in(client.client());
    let connection_error = || {
        while client.poll(ERRORS_TIMEOUT).is_some() && client.context().last_error().is_none() {}
        client.context().last_error()
    };
    let metadata = match client.fetch_metadata(Some(topic), COORDINATOR_TIMEOUT) {
        Ok(metadata) => metadata,
        Err(error) => {
            let error = connection_error().unwrap_or(error.to_string());
            return Some(format!("the broker is away: {error}"));
        }
    };
    let topic_error = metadata.topics().first().and_then(|it| it.error());
    if let Some(code) = topic_error.map(RDKafkaErrorCode::from) {
        return Some(with_advice(format!("topic {topic}: {code}")));
    }
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(topic, 0);
    let error = describe(&(client.committed_offsets(partitions, COORDINATOR_TIMEOUT)).err()?);
    let brokers = metadata.brokers().len();
    Some(match connection_error() {
        Some(error) if error.contains("authorization failed") => error,
        Some(error) => format!(
            "the group's coordinator is out of reach, at the address in its advertised.listeners: {error}"
        ),
        None if error.contains("authorization failed") => with_advice(error),
        None => format!(
            "the group has no coordinator. Usually the broker cannot create __consumer_offsets, as its \
             offsets.topic.replication.factor (3 by default) is more than the number of brokers ({brokers}): {error}"
        ),
    })
}
