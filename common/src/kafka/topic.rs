//! Waiting for the broker, and creating a topic that is not there.

use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::ClientConfig;
use rdkafka::error::RDKafkaErrorCode::{
    self, InvalidTopic, OperationTimedOut, TopicAuthorizationFailed,
};
use rdkafka::metadata::Metadata;
use serde::Deserialize;
use tracing::{info, warn};

use super::{ClientLog, Probe, creation, with_advice};
use crate::Shutdown;
use crate::settings::{BadSetting, Count, Env, clean};
use crate::time::Timer;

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
        let waiting = self.wait_or_create(config, delay, &[]);
        (shutdown.run_until_cancelled(waiting).await).unwrap_or(Ok(()))
    }

    /// [`Self::ensure`] for the dead-letter topic of `sources`. A new one takes whatever any of
    /// them takes, and keeps it at least as long.
    pub async fn ensure_dead_letters(
        &self,
        sources: &[&str],
        config: &ClientConfig,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let waiting = self.wait_or_create(config, Duration::ZERO, sources);
        (shutdown.run_until_cancelled(waiting).await).unwrap_or(Ok(()))
    }

    async fn wait_or_create(
        &self,
        config: &ClientConfig,
        delay: Duration,
        sources: &[&str],
    ) -> Result<()> {
        let name = &self.name;
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let advice = match sources {
            [] => "start the producer, or check KAFKA_TOPIC",
            _ => "create it, or check DEAD_LETTER_TOPIC",
        };
        let mut probe = Probe::new(config)?;
        let mut broker_reminder = Timer::for_waiting();
        // When the topic was first missed, and the reminder that runs from then.
        let mut missing = None;
        loop {
            let answer = probe.metadata(Some(name)).await?;
            match answer.map(|metadata| partition_count(&metadata, name)) {
                Ok(Ok(count @ 1..)) => {
                    info!(event = "topic_ready", "topic {name} has {count} partitions");
                    return Ok(());
                }
                Ok(Ok(0)) => {
                    let (since, reminder) =
                        missing.get_or_insert((Instant::now(), Timer::for_waiting()));
                    let reason = if since.elapsed() < delay {
                        Some("nobody has created it yet".to_owned())
                    } else if probe.is_embedded() {
                        // It has no CreateTopics, but creates what a producer asks for.
                        probe = Probe::with_auto_create(config, true)?;
                        None
                    } else {
                        let admin = config.create_with_context(ClientLog::silent())?;
                        let refusal = creation::create(&admin, self, sources).await.err();
                        refusal.map(|code| format!("it cannot be created: {}", explained(code)))
                    };
                    if let Some(reason) = reason.filter(|_| reminder.is_due()) {
                        warn!(
                            event = "waiting",
                            "waiting for topic {name}, as {reason}: {advice}"
                        );
                    }
                }
                Ok(Err(error)) => return Err(error),
                Err(error) if broker_reminder.is_due() => {
                    // After its first answer, a client goes by the address that the broker gives.
                    let advice = match missing {
                        None => "start it, or check KAFKA_BOOTSTRAP_SERVER",
                        Some(_) => "it has answered once, so check its advertised.listeners",
                    };
                    warn!(
                        event = "waiting",
                        error, "waiting for the broker at {servers}: {advice}"
                    );
                }
                Err(_) => {}
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

/// Any address answers for metadata, but CreateTopics goes to the one that the broker gives.
fn explained(refusal: RDKafkaErrorCode) -> String {
    match refusal {
        OperationTimedOut => {
            "no answer from the address in the broker's advertised.listeners".into()
        }
        other => with_advice(other),
    }
}

/// 0 for a topic that is not there yet.
fn partition_count(metadata: &Metadata, name: &str) -> Result<usize> {
    let Some(topic) = metadata.topics().first() else {
        return Ok(0);
    };
    match topic.error().map(Into::into) {
        Some(code @ (TopicAuthorizationFailed | InvalidTopic)) => {
            bail!("cannot use topic {name}: {}", with_advice(code))
        }
        Some(_) => Ok(0),
        None => Ok(topic.partitions().len()),
    }
}
