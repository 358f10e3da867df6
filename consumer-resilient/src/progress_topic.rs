//! `PROGRESS_TOPIC`, for progress that does not fit a commit. Most groups never need it, so it is
//! created only when the library asks for it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use cluster::{BrokerProbe, TopicCreator, TopicName, with_advice};
use common::kafka::ConsumerSettings;
use common::settings::{BadSetting, Env};
use common::time::Timer;
use kafka_retry::Handle;
use rdkafka::ClientConfig;
use rdkafka::error::RDKafkaErrorCode as Code;
use serde::Deserialize;
use tokio::time::sleep;
use tracing::warn;

use crate::topics::Topics;

const CHECK_EVERY: Duration = Duration::from_millis(100);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const WARN_EVERY: Duration = Duration::from_secs(60);
const COMPACT: (&str, &str) = ("cleanup.policy", "compact");
/// Compaction spares the newest segment, which by default grows to 1 GiB.
const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "67108864");

pub(crate) struct ProgressTopic {
    pub(crate) name: String,
    sources: Vec<String>,
    config: ClientConfig,
}

#[derive(Deserialize)]
struct Variables {
    progress_topic: TopicName,
}

/// The default of `PROGRESS_TOPIC`. Groups that get the same name can share the topic, as its keys
/// name the group.
pub fn default_progress_topic(group: &str) -> String {
    const SUFFIX: &str = "-relay-progress";
    let legal = |it: char| match it.is_ascii_alphanumeric() || "._".contains(it) {
        true => it,
        false => '-',
    };
    String::from_iter(group.chars().map(legal).take(249 - SUFFIX.len())) + SUFFIX
}

impl ProgressTopic {
    pub(crate) fn read(
        env: &Env,
        topics: &Topics,
        kafka: &ConsumerSettings,
    ) -> Result<Self, BadSetting> {
        let group = kafka.config.get("group.id").unwrap_or_default();
        let env = env.or("PROGRESS_TOPIC", default_progress_topic(group));
        let name = env.read::<Variables>()?.progress_topic.0;
        if (topics.sources.iter()).any(|it| *it == name || topics.dead_letter_topic(it) == name) {
            let expected = "expected another topic than KAFKA_TOPIC and DEAD_LETTER_TOPIC";
            return Err(env.refuse("PROGRESS_TOPIC", expected));
        }
        Ok(Self {
            name,
            sources: topics.sources.clone(),
            config: kafka.config.clone(),
        })
    }

    /// Never ends, since the topic may be deleted, or an ACL granted, at any time.
    pub(crate) async fn create_when_needed(self, consumer: Handle) {
        let mut reminder = Timer::now_and_every(WARN_EVERY);
        loop {
            while !consumer.state().needs_progress_topic {
                sleep(CHECK_EVERY).await;
            }
            if let Err(error) = self.create_if_missing().await
                && reminder.is_due()
            {
                warn!(
                    event = "progress_topic_missing",
                    "cannot create {}, so a restart would repeat finished records: {error}. Have it created with cleanup.policy=compact, or name another in PROGRESS_TOPIC",
                    self.name
                );
            }
            sleep(REQUEST_TIMEOUT).await;
        }
    }

    /// Of every other cause, such as a broker that is away, the library's own warning tells.
    async fn create_if_missing(&self) -> Result<()> {
        let metadata = BrokerProbe::new(&self.config)?
            .metadata(Some(&self.name))
            .await?;
        let error = metadata.ok().and_then(|it| it.topics().first()?.error());
        if error.map(Code::from) != Some(Code::UnknownTopicOrPartition) {
            return Ok(());
        }
        let creator = TopicCreator::new(&self.config, REQUEST_TIMEOUT)?;
        let sources = Vec::from_iter(self.sources.iter().map(String::as_str));
        let create = |settings| creator.create_as_durable_as(&self.name, 1, &sources, settings);
        let created = match create(&[COMPACT, SMALL_SEGMENTS]).await {
            // Some clusters let nobody set a segment's size.
            Err(Code::InvalidConfig | Code::PolicyViolation) => create(&[COMPACT]).await,
            created => created,
        };
        if let Some(warning) = created.map_err(|code| anyhow!(with_advice(code)))? {
            warn!(event = "durability_unknown", "{warning}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::env_with;

    fn name(variable: &str, value: &str) -> Result<String, String> {
        let env = env_with(&[("KAFKA_TOPIC", "a,b"), (variable, value)]);
        let (topics, kafka) = Topics::read(&env).unwrap();
        let topic = ProgressTopic::read(&env, &topics, &kafka);
        topic.map(|it| it.name).map_err(|error| error.0)
    }

    #[test]
    fn every_group_gets_a_valid_name() {
        let of = |group| name("KAFKA_GROUP_ID", group).unwrap();
        assert_eq!(of("eu.billing_2"), "eu.billing_2-relay-progress");
        assert_eq!(of("a/b é"), "a-b---relay-progress");
        assert_eq!(of(&"g".repeat(255)).len(), 249);
    }

    #[test]
    fn a_bad_name_and_a_topic_with_another_use_are_refused() {
        assert_eq!(name("PROGRESS_TOPIC", "c").unwrap(), "c");
        for taken in ["b", "b-dlt", "no good"] {
            let error = name("PROGRESS_TOPIC", taken).unwrap_err();
            assert!(error.starts_with(&format!("PROGRESS_TOPIC={taken:?}: expected")));
        }
    }
}
