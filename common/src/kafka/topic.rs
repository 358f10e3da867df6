//! Waiting for the broker, and creating a topic that is not there.

use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::error::KafkaError;
use rdkafka::error::RDKafkaErrorCode::{
    self, InvalidTopic, OperationTimedOut, TopicAuthorizationFailed, UnsupportedFeature,
};
use rdkafka::producer::{BaseProducer, Producer};
use serde::Deserialize;
use tracing::{info, warn};

use super::{BAD_CONFIG, ClientLog};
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

    /// Returns when the topic exists, or at the shutdown. Creates it if nobody has after `delay`.
    pub async fn ensure(
        &self,
        config: &ClientConfig,
        delay: Duration,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let waiting = shutdown.run_until_cancelled(self.wait_or_create(config, delay));
        waiting.await.unwrap_or(Ok(()))
    }

    async fn wait_or_create(&self, config: &ClientConfig, delay: Duration) -> Result<()> {
        let name = &self.name;
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let mut probe = new_probe(config, false)?;
        let mut broker_reminder = Timer::for_waiting();
        // When the topic was first missed, and the reminder that runs from then.
        let mut missing = None;
        loop {
            let (client, topic) = (Arc::clone(&probe), name.clone());
            match tokio::task::spawn_blocking(move || look_up(&client, &topic)).await?? {
                Lookup::Partitions(count) => {
                    info!(event = "topic_ready", "topic {name} has {count} partitions");
                    return Ok(());
                }
                Lookup::Missing => {
                    let (since, reminder) =
                        missing.get_or_insert((Instant::now(), Timer::for_waiting()));
                    let mut reason = "nobody has created it yet".to_owned();
                    if since.elapsed() >= delay {
                        match self.create(config).await? {
                            Ok(()) => reason.clear(),
                            // The embedded broker has no CreateTopics, but creates what a producer asks for.
                            Err(OperationTimedOut | UnsupportedFeature) => {
                                probe = new_probe(config, true)?
                            }
                            Err(code) => reason = format!("it cannot be created: {code}"),
                        }
                    }
                    if !reason.is_empty() && reminder.is_due() {
                        warn!(
                            event = "waiting",
                            "waiting for topic {name}, as {reason}: start the producer, or check KAFKA_TOPIC"
                        );
                    }
                }
                Lookup::NoAnswer(error) if broker_reminder.is_due() => warn!(
                    event = "waiting",
                    error,
                    "waiting for the broker at {servers}: start it, or check KAFKA_BOOTSTRAP_SERVER"
                ),
                Lookup::NoAnswer(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// The inner error is the broker's refusal.
    async fn create(&self, config: &ClientConfig) -> Result<Result<(), RDKafkaErrorCode>> {
        let admin: AdminClient<ClientLog> = config.create_with_context(ClientLog::silent())?;
        // -1 leaves the replication factor to the cluster.
        let topic = NewTopic::new(&self.name, self.partitions, TopicReplication::Fixed(-1));
        let options = AdminOptions::new()
            .request_timeout(Some(2 * REQUEST_TIMEOUT))
            .operation_timeout(Some(REQUEST_TIMEOUT));
        let results = admin.create_topics([&topic], &options).await;
        match results.map(|mut results| results.pop()) {
            Ok(Some(Ok(_))) => info!(event = "topic_created", "created topic {}", self.name),
            Ok(None | Some(Err((_, RDKafkaErrorCode::TopicAlreadyExists)))) => {}
            Ok(Some(Err((_, code)))) | Err(KafkaError::AdminOp(code)) => return Ok(Err(code)),
            Err(error) => return Err(error.into()),
        }
        Ok(Ok(()))
    }
}

enum Lookup {
    Partitions(usize),
    Missing,
    NoAnswer(String),
}

fn look_up(probe: &BaseProducer<ClientLog>, name: &str) -> Result<Lookup> {
    let metadata = match probe.client().fetch_metadata(Some(name), REQUEST_TIMEOUT) {
        Ok(metadata) => metadata,
        Err(error) => {
            // Serves the errors that say why the broker did not answer.
            probe.poll(Duration::from_millis(100));
            let reason = probe.context().last_error();
            return Ok(Lookup::NoAnswer(reason.unwrap_or(error.to_string())));
        }
    };
    let Some(topic) = metadata.topics().first() else {
        return Ok(Lookup::Missing);
    };
    match (topic.error().map(Into::into), topic.partitions().len()) {
        (Some(code @ (TopicAuthorizationFailed | InvalidTopic)), _) => {
            bail!("cannot use topic {name}: {code}")
        }
        (None, count @ 1..) => Ok(Lookup::Partitions(count)),
        _ => Ok(Lookup::Missing),
    }
}

fn new_probe(config: &ClientConfig, auto_create: bool) -> Result<Arc<BaseProducer<ClientLog>>> {
    let probe = (config.clone().remove("enable.idempotence"))
        .set("allow.auto.create.topics", auto_create.to_string())
        .set("reconnect.backoff.max.ms", "1000")
        .create_with_context(ClientLog::silent());
    Ok(Arc::new(probe.context(BAD_CONFIG)?))
}
