//! Offsets and groups, as the broker tells them.

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use cluster::admin::Client;
use cluster::{ClientLog, Commits};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::metadata::MetadataBroker;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use serde::Serialize;

use crate::Error;

pub(crate) const TIMEOUT: Duration = Duration::from_secs(4);

pub type Spans = BTreeMap<i32, Span>;

/// The offsets that a partition holds: from `start` up to, but not including, `end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub start: i64,
    pub end: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct PartitionLag {
    pub partition: i32,
    /// For a share group, its start offset.
    pub committed: Option<i64>,
    pub start: i64,
    pub end: i64,
    /// Counted from the log's start if there is no commit, or the commit is older than that.
    /// A share group's leaves out the records that are done beyond its start offset.
    pub lag: i64,
}

impl PartitionLag {
    /// The oldest record that the group has not committed, if it lags.
    pub fn oldest_uncommitted(&self) -> Option<i64> {
        (self.lag > 0).then_some(self.committed.unwrap_or(0).max(self.start))
    }
}

pub fn lags(spans: &Spans, commits: &Commits) -> Vec<PartitionLag> {
    let lag = |(&partition, &Span { start, end }): (&i32, &Span)| {
        let committed = commits.get(&partition).copied();
        let lag = (end - committed.unwrap_or(start).max(start)).max(0);
        PartitionLag {
            partition,
            committed,
            start,
            end,
            lag,
        }
    };
    spans.iter().map(lag).collect()
}

/// A host and a port.
pub(crate) type Address = (String, u16);

/// A client that only ever assigns. librdkafka wants a group id for that, but never joins with it.
pub(crate) fn connect(config: &ClientConfig) -> KafkaResult<Client> {
    connect_with(config, &[])
}

pub(crate) fn connect_with(config: &ClientConfig, own: &[(&str, &str)]) -> KafkaResult<Client> {
    let mut config = config.clone();
    config
        .set("group.id", "retriable-consumer-audit")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("allow.auto.create.topics", "false")
        .set("auto.offset.reset", "earliest")
        .set("isolation.level", "read_committed")
        .set("fetch.queue.backoff.ms", "10")
        .set("queued.max.messages.kbytes", "8192")
        .set_log_level(RDKafkaLogLevel::Emerg);
    // The embedded broker always waits this long when it has nothing. Tiered storage may need more.
    if config.get("fetch.wait.max.ms").is_none() {
        config.set("fetch.wait.max.ms", "100");
    }
    for &(property, value) in own {
        config.set(property, value);
    }
    let client: Client = config.create_with_context(ClientLog::silent())?;
    cluster::log_in(client.client());
    Ok(client)
}

/// Serves the client's queued errors, which would pile up, and returns the last one's reason.
pub(crate) fn drain_errors(client: &Client) -> Option<String> {
    while client.poll(Duration::from_millis(1)).is_some() {}
    client.context().take_last_error()
}

pub(crate) fn broker_ids(client: &Client, topic: &str) -> Result<Vec<i32>, Error> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    Ok(metadata.brokers().iter().map(MetadataBroker::id).collect())
}

pub(crate) fn broker_addresses(client: &Client, topic: &str) -> Result<Vec<Address>, Error> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let address = |it: &MetadataBroker| (it.host().to_owned(), it.port() as u16);
    Ok(metadata.brokers().iter().map(address).collect())
}

pub(crate) fn partition_ids(client: &Client, topic: &str) -> Result<Vec<i32>, Error> {
    let metadata = client.fetch_metadata(Some(topic), TIMEOUT)?;
    let missing = || Error::NoTopic(topic.to_owned());
    let found = metadata.topics().first().ok_or_else(missing)?;
    match found.error().map(Code::from) {
        None => Ok(Vec::from_iter(found.partitions().iter().map(|it| it.id()))),
        Some(Code::UnknownTopicOrPartition | Code::UnknownTopic) => Err(missing()),
        Some(code) => Err(Error::Broker(format!("topic {topic}: {code}"))),
    }
}

pub(crate) fn list_of(
    topic: &str,
    offsets: impl IntoIterator<Item = (i32, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition(topic, partition).set_offset(offset)?;
    }
    Ok(list)
}

/// One request for the whole topic, where `fetch_watermarks` makes two for each partition.
pub(crate) fn offsets_at(
    client: &Client,
    topic: &str,
    partitions: &[i32],
    which: Offset,
) -> Result<BTreeMap<i32, i64>, Error> {
    let asked = list_of(topic, partitions.iter().map(|&id| (id, which)))?;
    let mut offsets = BTreeMap::new();
    for entry in client.offsets_for_times(asked, TIMEOUT)?.elements() {
        let id = entry.partition();
        let (Ok(()), Offset::Offset(offset)) = (entry.error(), entry.offset()) else {
            let cause = format!("no offsets for partition {id} of {topic}");
            return Err(Error::Broker(cause));
        };
        offsets.insert(id, offset);
    }
    Ok(offsets)
}

/// Each ends where an open transaction begins, as it does for a `read_committed` consumer.
pub(crate) fn spans(client: &Client, topic: &str, partitions: &[i32]) -> Result<Spans, Error> {
    let starts = offsets_at(client, topic, partitions, Offset::Beginning)?;
    let ends = offsets_at(client, topic, partitions, Offset::End)?;
    let both = starts.into_iter().zip(ends.into_values());
    Ok(both
        .map(|((partition, start), end)| (partition, Span { start, end }))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_counts_only_records_that_exist() {
        let spans = (0..4)
            .map(|partition| (partition, Span { start: 10, end: 30 }))
            .collect();
        let lags = lags(&spans, &[(1, 25), (2, 3), (3, 99)].into());
        assert_eq!(
            lags.iter()
                .map(|partition| partition.lag)
                .collect::<Vec<_>>(),
            [20, 5, 20, 0]
        );
    }
}
