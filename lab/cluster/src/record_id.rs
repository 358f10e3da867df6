//! Where and when a record is.

use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use settings::Count;

/// A record's place in its topic.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(from = "Written")]
pub struct RecordId {
    pub partition: i32,
    pub offset: i64,
}

/// As a person may write it in a scenario or a request: with numbers or with texts.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a partition and an offset")]
struct Written {
    partition: Count<0, { i32::MAX as u64 }>,
    offset: Count<0, { i64::MAX as u64 }>,
}

impl From<Written> for RecordId {
    fn from(written: Written) -> Self {
        Self::new(written.partition.0 as i32, written.offset.0 as i64)
    }
}

impl RecordId {
    pub fn new(partition: i32, offset: i64) -> Self {
        Self { partition, offset }
    }
}

impl std::fmt::Display for RecordId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.partition, self.offset)
    }
}

/// The partition numbers in a list of one topic.
pub fn partitions_of(list: &TopicPartitionList) -> Vec<i32> {
    list.elements().iter().map(|one| one.partition()).collect()
}

/// A list of one topic's partitions, each with the offset of the next record to read.
pub fn offset_list(
    topic: &str,
    offsets: impl IntoIterator<Item = (i32, i64)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        list.add_partition_offset(topic, partition, Offset::Offset(offset))?;
    }
    Ok(list)
}

/// Milliseconds since 1970: the unit of Kafka's timestamps, and of every time in our JSON.
pub fn now_ms() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as i64)
}
