//! Waiting for the broker, and creating a topic that is not there.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, Producer};
use serde::Deserialize;
use tracing::{info, warn};

use super::context::ClientLog;
use crate::Shutdown;
use crate::settings::{BadSetting, Count, Env, clean};
use crate::time::Timer;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// A name that Kafka allows for a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicName(pub String);

impl FromStr for TopicName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = clean(text);
        let is_legal = (1..=249).contains(&name.len())
            && !matches!(name, "." | "..")
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character));
        is_legal
            .then(|| Self(name.to_owned()))
            .ok_or("expected up to 249 letters, digits, dots, dashes and underscores")
    }
}

crate::deserialize_from_str!([] TopicName);

/// The default of `DEAD_LETTER_TOPIC`.
pub fn dead_letter_topic(topic: &str) -> String {
    format!("{topic}-dlt")
}

#[derive(Debug, Clone)]
pub struct Topic {
    pub name: String,
    /// The count to create it with. A topic that exists keeps its own.
    pub partitions: i32,
}

#[derive(Deserialize)]
struct Variables {
    kafka_topic: TopicName,
    kafka_partition: Count<1, 1000>,
}

impl Topic {
    pub fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        Ok(Self {
            name: variables.kafka_topic.0,
            partitions: variables.kafka_partition.0 as i32,
        })
    }

    /// Returns when the topic exists, or at the shutdown. Creates it if nobody has after `patience`.
    pub async fn ensure(
        &self,
        config: &ClientConfig,
        patience: Duration,
        shutdown: &Shutdown,
    ) -> anyhow::Result<()> {
        shutdown
            .run_until_cancelled(self.wait_or_create(config, patience))
            .await
            .unwrap_or(Ok(()))
    }

    async fn wait_or_create(
        &self,
        config: &ClientConfig,
        patience: Duration,
    ) -> anyhow::Result<()> {
        let name = &self.name;
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let mut probe = probe(config, false)?;
        let mut broker_reminder = Timer::now_and_every(Duration::from_secs(30));
        let mut topic_reminder = Timer::now_and_every(Duration::from_secs(30));
        let mut missing_since = None;
        loop {
            match self.look(&probe).await? {
                Ok(Some(partitions)) => {
                    info!(
                        event = "topic_ready",
                        "topic {name} has {partitions} partitions"
                    );
                    return Ok(());
                }
                Ok(None) => {
                    let mut reason = "nobody has created it yet".to_owned();
                    if missing_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                        match self.create(config).await? {
                            Ok(()) => reason.clear(),
                            // The embedded broker has no CreateTopics, but creates what a producer asks for.
                            Err(
                                RDKafkaErrorCode::OperationTimedOut
                                | RDKafkaErrorCode::UnsupportedFeature,
                            ) => {
                                probe = self::probe(config, true)?;
                            }
                            Err(code) => reason = format!("it cannot be created: {code}"),
                        }
                    }
                    if !reason.is_empty() && topic_reminder.is_due() {
                        warn!(
                            event = "waiting",
                            "waiting for topic {name}, as {reason}: start the producer, or check KAFKA_TOPIC"
                        );
                    }
                }
                Err(error) if broker_reminder.is_due() => warn!(
                    event = "waiting",
                    error = probe
                        .context()
                        .last_error()
                        .unwrap_or_else(|| error.to_string()),
                    "waiting for the broker at {servers}: start it, or check KAFKA_BOOTSTRAP_SERVER"
                ),
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// The topic's partition count, if it exists. The inner error is one that may pass.
    async fn look(&self, probe: &Arc<Probe>) -> anyhow::Result<Result<Option<usize>, KafkaError>> {
        let (probe, name) = (Arc::clone(probe), self.name.clone());
        tokio::task::spawn_blocking(move || {
            let metadata = probe.client().fetch_metadata(Some(&name), REQUEST_TIMEOUT);
            // Serves the errors that say why the broker did not answer.
            probe.poll(Duration::from_millis(if metadata.is_ok() {
                0
            } else {
                100
            }));
            let metadata = match metadata {
                Ok(metadata) => metadata,
                Err(error) => return Ok(Err(error)),
            };
            let topic = metadata.topics().first();
            match topic
                .and_then(|topic| topic.error())
                .map(RDKafkaErrorCode::from)
            {
                Some(
                    code @ (RDKafkaErrorCode::TopicAuthorizationFailed
                    | RDKafkaErrorCode::InvalidTopic),
                ) => {
                    bail!("cannot use topic {name}: {code}")
                }
                Some(_) => Ok(Ok(None)),
                None => Ok(Ok(topic
                    .map(|topic| topic.partitions().len())
                    .filter(|&count| count > 0))),
            }
        })
        .await?
    }

    async fn create(&self, config: &ClientConfig) -> anyhow::Result<Result<(), RDKafkaErrorCode>> {
        let admin: AdminClient<ClientLog> = config.create_with_context(ClientLog::silent())?;
        // -1 leaves the replication factor to the cluster.
        let topic = NewTopic::new(&self.name, self.partitions, TopicReplication::Fixed(-1));
        let options = AdminOptions::new()
            .request_timeout(Some(2 * REQUEST_TIMEOUT))
            .operation_timeout(Some(REQUEST_TIMEOUT));
        Ok(
            match admin
                .create_topics([&topic], &options)
                .await
                .map(|mut results| results.pop())
            {
                Ok(Some(Ok(_))) => {
                    info!(event = "topic_created", "created topic {}", self.name);
                    Ok(())
                }
                Ok(None | Some(Err((_, RDKafkaErrorCode::TopicAlreadyExists)))) => Ok(()),
                Ok(Some(Err((_, code)))) | Err(KafkaError::AdminOp(code)) => Err(code),
                Err(error) => return Err(error.into()),
            },
        )
    }
}

type Probe = BaseProducer<ClientLog>;

fn probe(config: &ClientConfig, auto_create: bool) -> anyhow::Result<Arc<Probe>> {
    let mut config = config.clone();
    config
        .set("allow.auto.create.topics", auto_create.to_string())
        .set("reconnect.backoff.max.ms", "1000");
    config.remove("enable.idempotence");
    Ok(Arc::new(
        config
            .create_with_context(ClientLog::silent())
            .context("librdkafka refuses these KAFKA_ settings")?,
    ))
}
