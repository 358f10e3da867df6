//! What a trial asks of the broker, before the program starts and beside it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use broker::Joined;
use cluster::ClientLog;
use rdkafka::admin::{AdminClient, AdminOptions, AlterConfig, ResourceSpecifier};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

pub(super) const PARTITIONS: i32 = 4;
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
const READY_WITHIN: Duration = Duration::from_secs(60);
const OFFSETS_TOPIC: &str = "__consumer_offsets";

pub(super) struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for Quiet {}

pub(super) type Client = BaseConsumer<Quiet>;

/// A client that never joins `group`.
pub(super) fn connect(config: &ClientConfig, group: &str) -> KafkaResult<Client> {
    (config.clone())
        .set("group.id", group)
        .set("enable.auto.commit", "false")
        .set("auto.offset.reset", "earliest")
        .set("fetch.wait.max.ms", "100")
        .set("reconnect.backoff.max.ms", "1000")
        .create_with_context(Quiet)
}

/// Each partition's offset at `when`: its start, its end, or a time.
pub(super) fn offsets_at(
    client: &Client,
    partitions: impl IntoIterator<Item = (String, i32)>,
    when: Offset,
) -> Result<BTreeMap<(String, i32), Offset>> {
    let asked = partitions.into_iter().map(|place| (place, when)).collect();
    let found = client.offsets_for_times(TopicPartitionList::from_topic_map(&asked)?, TIMEOUT)?;
    found.elements().iter().try_for_each(|it| it.error())?;
    Ok(found.to_topic_map().into_iter().collect())
}

pub(super) fn partitions_of(client: &Client, topic: &str) -> Result<Vec<(String, i32)>> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let partitions = metadata.topics().iter().flat_map(|it| it.partitions());
    let partitions = Vec::from_iter(partitions.map(|it| (topic.to_owned(), it.id())));
    ensure!(!partitions.is_empty(), "the broker does not know {topic}");
    Ok(partitions)
}

fn until_it_works<T>(what: &str, attempt: impl Fn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + READY_WITHIN;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            result => return result.with_context(|| format!("cannot {what}")),
        }
    }
}

/// Blocks until every partition's leader and the group's coordinator answer: several clients give
/// up on a topic that is not ready. With `commit`, the group then stands at the start of `topics[0]`,
/// as one in production has commits, so that `auto.offset.reset` plays no part.
pub(super) fn prepare(client: &Client, topics: &[String], commit: bool) -> Result<()> {
    for topic in topics {
        until_it_works(&format!("read the topic {topic}"), || {
            offsets_at(client, partitions_of(client, topic)?, Offset::End)
        })?;
    }
    let starts = (0..PARTITIONS).map(|id| ((topics[0].clone(), id), Offset::Offset(0)));
    let starts = TopicPartitionList::from_topic_map(&starts.collect())?;
    until_it_works("reach the group's coordinator", || {
        client.committed_offsets(starts.clone(), TIMEOUT)?;
        if commit {
            client.commit(&starts, CommitMode::Sync)?;
        }
        Ok(())
    })
}

/// Changes and reads topics' settings on a real cluster.
pub(super) struct Admin {
    client: AdminClient<ClientLog>,
    brokers: Vec<i32>,
}

impl Admin {
    pub(super) fn new(config: &ClientConfig, client: &Client, topic: &str) -> Result<Self> {
        let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
        Ok(Self {
            client: config.create_with_context(ClientLog::silent())?,
            brokers: Vec::from_iter(metadata.brokers().iter().map(|it| it.id())),
        })
    }

    /// Waits until every broker knows the topic, with that `max.message.bytes` if one is given.
    /// A login that may not read settings never sees that, and so waits out the timeout.
    pub(super) async fn has_spread(&self, topic: &str, max_bytes: Option<&str>) -> bool {
        let (deadline, topic) = (Instant::now() + TIMEOUT, ResourceSpecifier::Topic(topic));
        for &broker in &self.brokers {
            let options = options().broker_id(Some(broker));
            loop {
                let described = self.client.describe_configs([&topic], &options).await;
                let mut described = described.into_iter().flatten().flatten();
                let value = described.find_map(|it| it.get("max.message.bytes")?.value.clone());
                if value.is_some_and(|value| max_bytes.is_none_or(|it| it == value)) {
                    break;
                } else if Instant::now() > deadline {
                    return false;
                }
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
        true
    }

    pub(super) async fn refuse_writes(&self, topic: &str, refuses: bool) -> Result<()> {
        let max_bytes = if refuses { "1" } else { "1048588" };
        let change = AlterConfig::new(ResourceSpecifier::Topic(topic));
        let change = change.set("max.message.bytes", max_bytes);
        let results = self.client.alter_configs([&change], &options()).await?;
        if let Some((_, code)) = results.into_iter().find_map(Result::err) {
            bail!("cannot set max.message.bytes of {topic}: {code}");
        }
        self.has_spread(topic, Some(max_bytes)).await;
        Ok(())
    }
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(4 * TIMEOUT))
}

/// Follows what the coordinator stores about a group's members.
pub(super) struct GroupLog {
    client: Client,
    group: String,
    latest: Option<Joined>,
}

impl GroupLog {
    /// Fails for a login that may not read the offsets topic.
    pub(super) fn follow(client: Client, group: &str) -> Result<Self> {
        let mut partitions = partitions_of(&client, OFFSETS_TOPIC)?;
        // Java's `String.hashCode`, by which Kafka picks the partition.
        let units = group.encode_utf16().map(i32::from);
        let hash = units.fold(0_i32, |hash, it| hash.wrapping_mul(31).wrapping_add(it));
        let wanted = hash.checked_abs().unwrap_or(0) % partitions.len() as i32;
        partitions.retain(|(_, id)| *id == wanted);
        let end = offsets_at(&client, partitions, Offset::End)?;
        client.assign(&TopicPartitionList::from_topic_map(
            &end.into_iter().collect(),
        )?)?;
        Ok(Self {
            client,
            group: group.to_owned(),
            latest: None,
        })
    }

    /// Does not block.
    pub(super) fn joined(&mut self) -> Option<Joined> {
        let records = std::iter::from_fn(|| self.client.poll(Duration::ZERO));
        let members = (records.take(10_000).flatten())
            .filter_map(|it| Joined::stored(&self.group, it.key()?, it.payload()?));
        self.latest = members.last().or(self.latest.take());
        self.latest.clone()
    }
}
