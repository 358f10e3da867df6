//! What the audit keeps of a topic's records.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use xxhash_rust::xxh3::xxh3_64;

use crate::tail::{Arrival, Keep};

/// How far a producer's clock, or ours, may be from the mock service's.
pub(crate) const CLOCK_SKEW_MS: i64 = 2000;
/// How many of a partition's latest records keep a preview: all that the page shows.
const PREVIEWS: usize = 40_000;
const PREVIEW_BYTES: usize = 200;

/// Each partition's records, oldest first.
pub type Records = BTreeMap<i32, VecDeque<Record>>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Record {
    pub offset: i64,
    /// 0 for a record that has none.
    pub timestamp_ms: i64,
    /// Its timestamp, or when it was seen to come if that is sooner. `None` if neither tells.
    pub written_ms: Option<i64>,
    /// An earlier call was about another record at this offset, in a topic since recreated.
    pub calls_from_ms: i64,
    /// XXH3, as in the commit metadata of `kafka-retry`.
    pub key_hash: Option<u64>,
    /// Of its key and value together.
    pub content_hash: u64,
    pub preview: Option<Arc<Preview>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Preview {
    pub key: Option<Excerpt>,
    pub value: Option<Excerpt>,
}

/// The start of a key or a value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Excerpt {
    pub start: Box<[u8]>,
    /// Of the whole.
    pub len: usize,
}

impl Record {
    /// A record without key or value, whose timestamp is right.
    pub fn at(offset: i64, timestamp_ms: i64) -> Self {
        Self {
            offset,
            timestamp_ms,
            written_ms: (timestamp_ms > 0).then_some(timestamp_ms),
            calls_from_ms: timestamp_ms - CLOCK_SKEW_MS,
            key_hash: None,
            content_hash: 0,
            preview: None,
        }
    }

    pub fn has_key(&self, key: &[u8]) -> bool {
        self.key_hash == Some(xxh3_64(key))
    }

    /// For a record that was there at the first look, if its timestamp may be ahead of time.
    fn distrust_timestamp(&mut self, earlier_topic_ms: i64) {
        (self.written_ms, self.calls_from_ms) = (None, earlier_topic_ms);
    }
}

pub(crate) fn timestamp_ms(message: &BorrowedMessage<'_>) -> i64 {
    message.timestamp().to_millis().unwrap_or(0).max(0)
}

pub(crate) fn content_hash(message: &BorrowedMessage<'_>) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((message.key(), message.payload()))
}

impl Keep for Record {
    fn keep(kept: &mut VecDeque<Self>, message: &BorrowedMessage<'_>, arrival: Arrival) {
        let excerpt = |bytes: &[u8]| Excerpt {
            start: bytes[..bytes.len().min(PREVIEW_BYTES)].into(),
            len: bytes.len(),
        };
        if let Some(aged) = kept.len().checked_sub(PREVIEWS) {
            kept[aged].preview = None;
        }
        let record = Record {
            key_hash: message.key().map(xxh3_64),
            content_hash: content_hash(message),
            preview: Some(Arc::new(Preview {
                key: message.key().map(excerpt),
                value: message.payload().map(excerpt),
            })),
            ..Record::at(message.offset(), timestamp_ms(message))
        };
        add_dated(kept, record, arrival);
    }
}

/// A producer may give a record any timestamp, so what the reader saw itself comes first.
fn add_dated(kept: &mut VecDeque<Record>, mut record: Record, arrival: Arrival) {
    if let Some(absent_ms) = arrival.absent_ms {
        record.written_ms = (record.written_ms).map(|at_ms| at_ms.min(arrival.read_ms));
        record.calls_from_ms = record.calls_from_ms.min(absent_ms - CLOCK_SKEW_MS);
    } else if record.timestamp_ms > arrival.read_ms + CLOCK_SKEW_MS {
        // The timestamps before it were as far ahead, although their time has come since.
        let dated = kept
            .iter_mut()
            .rev()
            .take_while(|it| it.written_ms.is_some());
        for record in dated.chain([&mut record]) {
            record.distrust_timestamp(arrival.earlier_topic_ms);
        }
    }
    kept.push_back(record);
}
