//! Waiting for the broker, and creating a topic that is not there.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rdkafka::ClientConfig;
use rdkafka::error::RDKafkaErrorCode::{
    self, InvalidTopic, OperationTimedOut, TopicAuthorizationFailed,
};
use rdkafka::metadata::Metadata;
use serde::Deserialize;
use settings::{BadSetting, Count, Env, nearest};
use tracing::{info, warn};

use crate::advice::with_advice;
use crate::creation::TopicCreator;
use crate::probe::BrokerProbe;
use crate::topic_name::TopicName;

const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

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

#[derive(Clone, Copy)]
pub enum IfMissing<'a> {
    /// Wait for somebody else to create it.
    Wait,
    /// Create it, if nobody has after this time.
    CreateAfter(Duration),
    /// Create it as the dead-letter topic of these. It takes whatever any of them takes, and keeps
    /// it at least as long and as safely.
    CreateFor(&'a [&'a str]),
}

impl IfMissing<'_> {
    async fn advice(self, missing: &str, probe: &BrokerProbe) -> Result<String> {
        Ok(match self {
            Self::CreateAfter(_) => "start the producer, or check KAFKA_TOPIC".to_owned(),
            Self::CreateFor(_) => "create it, or check DEAD_LETTER_TOPIC".to_owned(),
            Self::Wait => {
                let all = probe.metadata(None).await?;
                let existing = (all.iter().flat_map(Metadata::topics))
                    .filter(|it| !it.partitions().is_empty() && !it.name().starts_with("__"));
                let hint = nearest(missing, existing.map(|it| it.name()))
                    .map(|name| format!("; the nearest is {name}"));
                format!(
                    "create it, or check KAFKA_TOPIC{}",
                    hint.unwrap_or_default()
                )
            }
        })
    }
}

impl Topic {
    pub fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        Ok(Self {
            name: variables.kafka_topic.0,
            partitions: variables.kafka_partition.0 as i32,
        })
    }

    /// Returns when the topic exists. It says what it waits for once that has lasted `silence`.
    pub async fn wait(
        &self,
        config: &ClientConfig,
        if_missing: IfMissing<'_>,
        silence: Duration,
    ) -> Result<()> {
        let name = &self.name;
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let mut probe = BrokerProbe::new(config)?;
        let creator = || TopicCreator::new(config, Duration::from_secs(4));
        let mut broker_reminder = Instant::now() + silence;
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
                        missing.get_or_insert((Instant::now(), Instant::now() + silence));
                    let reason = match if_missing {
                        IfMissing::Wait => Some("it does not exist".to_owned()),
                        IfMissing::CreateAfter(delay) if since.elapsed() < delay => {
                            Some("nobody has created it yet".to_owned())
                        }
                        _ if probe.is_embedded() => {
                            // It has no CreateTopics, but creates what a producer asks for.
                            probe = BrokerProbe::with_auto_create(config, true)?;
                            None
                        }
                        IfMissing::CreateAfter(_) => {
                            refusal(creator()?.create(name, self.partitions).await)
                        }
                        IfMissing::CreateFor(sources) => refusal(
                            creator()?
                                .create_dead_letters(name, self.partitions, sources)
                                .await,
                        ),
                    };
                    if let Some(reason) = reason.filter(|_| is_due(reminder)) {
                        let advice = if_missing.advice(name, &probe).await?;
                        warn!(
                            event = "waiting",
                            "waiting for topic {name}, as {reason}: {advice}"
                        );
                    }
                }
                Ok(Err(error)) => return Err(error),
                Err(error) if is_due(&mut broker_reminder) => {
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

/// If so, the reminder is put off.
fn is_due(reminder: &mut Instant) -> bool {
    let is_due = Instant::now() >= *reminder;
    if is_due {
        *reminder = Instant::now() + REMINDER_INTERVAL;
    }
    is_due
}

/// Any address answers for metadata, but CreateTopics goes to the one that the broker gives.
fn refusal(creation: Result<(), RDKafkaErrorCode>) -> Option<String> {
    let why = match creation.err()? {
        OperationTimedOut => {
            "no answer from the address in the broker's advertised.listeners".into()
        }
        other => with_advice(other),
    };
    Some(format!("it cannot be created: {why}"))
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
