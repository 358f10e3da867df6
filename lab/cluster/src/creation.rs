//! Creating a topic, and the settings that a dead-letter topic takes from its source.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigEntry, ConfigSource, NewTopic, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::Metadata;
use tracing::{info, warn};

use crate::ClientLog;
use crate::durability::{Durability, Facts, MIN_IN_SYNC};

/// For the headers that a dead-letter record has besides its own.
const HEADER_ROOM: i64 = 4096;
/// Kafka's default. A dead-letter record waits for a person, however short its source's retention.
const SHORTEST_RETENTION_MS: i64 = 7 * 24 * 60 * 60 * 1000;

type TopicConfig<'a> = BTreeMap<&'a str, String>;

/// Creates topics. One that exists is left as it is, and an error is worth another try.
pub struct TopicCreator {
    admin: Arc<AdminClient<ClientLog>>,
    timeout: Duration,
}

impl TopicCreator {
    /// `timeout` is for each request.
    pub fn new(config: &ClientConfig, timeout: Duration) -> KafkaResult<Self> {
        let admin: AdminClient<_> = (config.clone().set("allow.auto.create.topics", "false"))
            .create_with_context(ClientLog::silent())?;
        crate::log_in(admin.inner());
        Ok(Self {
            admin: Arc::new(admin),
            timeout,
        })
    }

    /// With the cluster's defaults.
    pub async fn create(&self, topic: &str, partitions: i32) -> Result<(), Code> {
        (self.create_with(
            topic,
            partitions,
            &Durability::default(),
            &TopicConfig::new(),
        ))
        .await
    }

    /// With `settings`, and at least as durable as each of `sources` and as the cluster's defaults.
    /// Returns a warning for the user if the login may not see all that this depends on.
    pub async fn create_as_durable_as(
        &self,
        topic: &str,
        partitions: i32,
        sources: &[&str],
        settings: &[(&str, &str)],
    ) -> Result<Option<String>, Code> {
        let (durability, _) = self.study(sources).await?;
        let config = settings.iter().map(|&(name, it)| (name, it.to_owned()));
        (self.create_with(topic, partitions, &durability, &config.collect())).await?;
        Ok(durability.warning(topic))
    }

    /// One that takes whatever any of `sources` takes, and keeps it at least as long and as safely.
    /// The size and the retention give way to a cluster that refuses them. The durability never does.
    pub async fn create_dead_letters(
        &self,
        topic: &str,
        partitions: i32,
        sources: &[&str],
    ) -> Result<(), Code> {
        let (durability, described) = self.study(sources).await?;
        let sources = sources.join(", ");
        let mut obstacle = Some(format!(
            "the user lacks the ACL DescribeConfigs on {sources}"
        ));
        // A cluster may cap the size at just what the source has.
        for config in [HEADER_ROOM, 0]
            .iter()
            .map_while(|&room| dead_letter_config(&described, room))
        {
            match self
                .create_with(topic, partitions, &durability, &config)
                .await
            {
                Err(Code::InvalidConfig | Code::PolicyViolation) => {
                    obstacle = Some(format!("the cluster refuses {config:?}"));
                }
                result => {
                    obstacle = result.map(|()| None)?;
                    break;
                }
            }
        }
        if let Some(obstacle) = obstacle {
            (self.create_with(topic, partitions, &durability, &TopicConfig::new())).await?;
            warn!(
                event = "topic_defaults",
                "{topic} has the cluster's defaults, as {obstacle}: see that its max.message.bytes and retention.ms are at least those of {sources}"
            );
        }
        if let Some(warning) = durability.warning(topic) {
            warn!(event = "durability_unknown", "{warning}");
        }
        Ok(())
    }

    /// What a topic for the records of `sources` needs, and the settings of each of them.
    async fn study(&self, sources: &[&str]) -> Result<(Durability, Vec<Described>), Code> {
        let (mut replicas, mut brokers, mut described) = (0, Vec::new(), Vec::new());
        for &source in sources {
            let metadata = self.metadata(source).await?;
            let partitions = metadata.topics().iter().flat_map(|it| it.partitions());
            let most = partitions.map(|it| it.replicas().len() as i64).max();
            replicas = replicas.max(most.ok_or(Code::UnknownTopicOrPartition)?);
            brokers = Vec::from_iter(metadata.brokers().iter().map(|it| it.id()));
            described.push(self.describe(ResourceSpecifier::Topic(source)).await?);
        }
        let broker = brokers.first().copied().ok_or(Code::BrokerNotAvailable)?;
        let defaults = self.describe(ResourceSpecifier::Broker(broker)).await?;
        let own = described
            .iter()
            .filter_map(|it| it.own(MIN_IN_SYNC)?.parse().ok());
        let facts = Facts {
            brokers: brokers.len() as i64,
            source_replicas: replicas,
            source_min_in_sync: own.max().unwrap_or(1),
            are_sources_hidden: described.iter().any(|it| it.get(MIN_IN_SYNC).is_none()),
            default_replicas: defaults.number("default.replication.factor"),
            default_min_in_sync: defaults.number(MIN_IN_SYNC),
        };
        Ok((facts.durability(), described))
    }

    async fn metadata(&self, topic: &str) -> Result<Metadata, Code> {
        let (admin, topic, timeout) = (Arc::clone(&self.admin), topic.to_owned(), self.timeout);
        let ask = move || admin.inner().fetch_metadata(Some(&topic), timeout);
        let answer = tokio::task::spawn_blocking(ask).await;
        answer.map_err(|_| Code::Fail)?.map_err(code_of)
    }

    /// Empty if the login may not see them, or the cluster does not tell.
    async fn describe(&self, resource: ResourceSpecifier<'_>) -> Result<Described, Code> {
        let described = match self
            .admin
            .describe_configs([&resource], &self.options())
            .await
        {
            Err(KafkaError::AdminOp(Code::UnsupportedFeature)) => Vec::new(),
            described => described.map_err(code_of)?,
        };
        let entries = described.into_iter().flatten().flat_map(|it| it.entries);
        Ok(Described(entries.collect()))
    }

    async fn create_with(
        &self,
        topic: &str,
        partitions: i32,
        durability: &Durability,
        config: &TopicConfig<'_>,
    ) -> Result<(), Code> {
        // -1 leaves the replication factor to the cluster.
        let replicas = TopicReplication::Fixed(durability.replicas.map_or(-1, |it| it as i32));
        let min_in_sync = durability.min_in_sync.map(|count| count.to_string());
        let mut new = NewTopic::new(topic, partitions, replicas);
        new.config = config.iter().map(|(name, it)| (*name, &**it)).collect();
        (new.config).extend(min_in_sync.as_deref().map(|count| (MIN_IN_SYNC, count)));
        let results = self.admin.create_topics([&new], &self.options()).await;
        match results.map_err(code_of)?.pop() {
            Some(Ok(_)) => info!(event = "topic_created", "created topic {topic}"),
            None | Some(Err((_, Code::TopicAlreadyExists))) => {}
            Some(Err((_, code))) => return Err(code),
        }
        Ok(())
    }

    fn options(&self) -> AdminOptions {
        AdminOptions::new()
            .request_timeout(Some(self.timeout))
            .operation_timeout(Some(self.timeout / 2))
    }
}

fn code_of(error: KafkaError) -> Code {
    match error {
        KafkaError::AdminOp(code) => code,
        other => other.rdkafka_error_code().unwrap_or(Code::Unknown),
    }
}

/// The settings of a topic or a broker.
struct Described(Vec<ConfigEntry>);

impl Described {
    fn get(&self, name: &str) -> Option<&ConfigEntry> {
        self.0.iter().find(|entry| entry.name == name)
    }

    fn number(&self, name: &str) -> Option<i64> {
        self.get(name)?.value.as_ref()?.parse().ok()
    }

    /// Unless the topic has it from the cluster's defaults.
    fn own(&self, name: &str) -> Option<String> {
        let entry = self
            .get(name)
            .filter(|it| it.source == ConfigSource::DynamicTopic);
        entry?.value.clone()
    }
}

/// `None` if it keeps a record for good, as compaction alone does with a key's last one.
fn retention_ms(topic: &Described) -> Option<i64> {
    let policy = topic.get("cleanup.policy")?.value.as_ref()?;
    topic
        .number("retention.ms")
        .filter(|&millis| millis >= 0 && policy.contains("delete"))
}

/// `None` if a source's settings are hidden.
fn dead_letter_config(sources: &[Described], header_room: i64) -> Option<TopicConfig<'static>> {
    let size_of = |topic: &Described| topic.number("max.message.bytes");
    sources.iter().try_for_each(|it| size_of(it).map(drop))?;
    let roomiest = sources.iter().max_by_key(|it| size_of(it))?;
    let size = (size_of(roomiest)?.saturating_add(header_room)).min(i32::MAX.into());
    let retention = (sources.iter()).try_fold(SHORTEST_RETENTION_MS, |longest, source| {
        Some(longest.max(retention_ms(source)?))
    });
    let mut config = TopicConfig::from([
        ("max.message.bytes", size.to_string()),
        ("retention.ms", retention.unwrap_or(-1).to_string()),
        // The failed records may all be in one partition.
        ("retention.bytes", "-1".to_owned()),
        // Compaction would refuse a record without a key, and keep only a key's last failure.
        ("cleanup.policy", "delete".to_owned()),
    ]);
    // These limit a record's size too. Some clusters let nobody set them, so only if the source does.
    for name in ["segment.bytes", "compression.type"] {
        config.extend(roomiest.own(name).map(|value| (name, value)));
    }
    Some(config)
}
