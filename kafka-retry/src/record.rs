//! Records, and the batches that hold their bytes.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use foldhash::quality::FixedState;
use rdkafka::Timestamp;

/// A Kafka record, as the handler sees it.
///
/// Cloning is cheap. A record shares a block of about 32 KiB with its neighbours, so copy out what
/// you keep for long.
#[derive(Clone)]
pub struct Record {
    batch: Arc<Batch>,
    index: u32,
    pub(crate) attempt: u32,
}

/// One header of a [`Record`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header<'a> {
    /// The name. Brokers do not check that it is UTF-8.
    pub name: &'a [u8],
    /// The value, which may be null.
    pub value: Option<&'a [u8]>,
}

impl Record {
    /// A record on its first attempt, with no headers or timestamp, for a handler's unit test.
    pub fn new(
        topic: &str,
        partition: i32,
        offset: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Self {
        let mut batch = BatchBuilder::default();
        batch.push(
            Fetched {
                offset,
                timestamp: Timestamp::NotAvailable,
                leader_epoch: -1,
                key,
                value,
            },
            [],
        );
        Self::in_batch(
            batch.seal(&Source::new(topic, partition), Instant::now()),
            0,
        )
    }

    /// The topic that the record was read from.
    #[inline]
    pub fn topic(&self) -> &str {
        &self.batch.source.topic
    }

    /// The partition that the record was read from.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.batch.source.partition
    }

    /// The record's offset in its partition.
    #[inline]
    pub fn offset(&self) -> i64 {
        self.entry().offset
    }

    /// When the record was created or appended.
    pub fn timestamp(&self) -> Timestamp {
        self.entry().timestamp
    }

    /// The key, unless it is null.
    #[inline]
    pub fn key(&self) -> Option<&[u8]> {
        let len = self.entry().key_len?;
        Some(&self.bytes()[..len as usize])
    }

    /// The value, unless it is null (a tombstone).
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        let entry = self.entry();
        let start = entry.key_len.unwrap_or(0) as usize;
        Some(&self.bytes()[start..][..entry.value_len? as usize])
    }

    /// All headers in their order, repeated names included.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        let entry = self.entry();
        let start = entry.key_len.unwrap_or(0) + entry.value_len.unwrap_or(0);
        let mut rest = &self.bytes()[start as usize..];
        std::iter::from_fn(move || {
            let name = take_field(&mut rest)?;
            let value = take_field(&mut rest);
            Some(Header { name, value })
        })
    }

    /// The value of the last header with this name, unless there is none or it is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let named = self.headers().filter(|h| h.name == name.as_bytes());
        named.last()?.value
    }

    /// Which attempt this is, from 1.
    ///
    /// The number stands still while the circuit breaker is open, and starts again when the
    /// partition is assigned anew.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    pub(crate) fn in_batch(batch: Arc<Batch>, index: usize) -> Self {
        Self {
            batch,
            index: index as u32,
            attempt: 1,
        }
    }

    #[inline]
    pub(crate) fn entry(&self) -> &Entry {
        &self.batch.entries[self.index as usize]
    }

    pub(crate) fn fetched_at(&self) -> Instant {
        self.batch.fetched_at
    }

    #[inline]
    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.batch.source
    }

    /// Moves to a batch of its own, so that a record that waits does not pin finished neighbours.
    pub(crate) fn detach(&mut self) {
        if self.batch.entries.len() > 1 {
            self.batch = Arc::new(Batch {
                source: Arc::clone(&self.batch.source),
                fetched_at: self.batch.fetched_at,
                entries: Box::new([Entry {
                    start: 0,
                    ..*self.entry()
                }]),
                bytes: self.bytes().into(),
            });
            self.index = 0;
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        let entry = self.entry();
        &self.batch.bytes[entry.start as usize..][..entry.size as usize]
    }
}

/// Shows where the record is from, and none of its content.
impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("topic", &self.topic())
            .field("partition", &self.partition())
            .field("offset", &self.offset())
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}

/// One assignment of one partition. If the partition comes back, it gets a new source.
pub(crate) struct Source {
    pub(crate) topic: String,
    pub(crate) partition: i32,
    ended: AtomicBool,
}

impl Source {
    pub(crate) fn new(topic: &str, partition: i32) -> Arc<Self> {
        Arc::new(Self {
            topic: topic.to_owned(),
            partition,
            ended: AtomicBool::new(false),
        })
    }

    pub(crate) fn end(&self) {
        self.ended.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.load(Relaxed)
    }
}

/// Consecutive records of one partition, copied out of the client's buffers: a borrowed message
/// would pin its whole fetch response.
pub(crate) struct Batch {
    source: Arc<Source>,
    pub(crate) fetched_at: Instant,
    pub(crate) entries: Box<[Entry]>,
    bytes: Box<[u8]>,
}

impl Batch {
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// A record's place in its batch. Its bytes are the key, the value, then the headers.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) offset: i64,
    pub(crate) timestamp: Timestamp,
    pub(crate) leader_epoch: i32,
    /// Stands for the key. Two keys that collide share an order, which costs only concurrency.
    pub(crate) key_hash: u64,
    pub(crate) size: u32,
    start: u32,
    key_len: Option<u32>,
    value_len: Option<u32>,
}

impl Entry {
    pub(crate) fn has_key(&self) -> bool {
        self.key_len.is_some()
    }
}

/// A record that still lies in the client's buffers.
pub(crate) struct Fetched<'a> {
    pub(crate) offset: i64,
    pub(crate) timestamp: Timestamp,
    pub(crate) leader_epoch: i32,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
}

/// Collects records in space that is reused, so that a batch is allocated once, at its exact size.
#[derive(Default)]
pub(crate) struct BatchBuilder {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
}

impl BatchBuilder {
    pub(crate) fn push<'a>(
        &mut self,
        record: Fetched<'_>,
        headers: impl IntoIterator<Item = Header<'a>>,
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(record.key.unwrap_or_default());
        self.bytes
            .extend_from_slice(record.value.unwrap_or_default());
        for header in headers {
            put_field(&mut self.bytes, Some(header.name));
            put_field(&mut self.bytes, header.value);
        }
        self.entries.push(Entry {
            offset: record.offset,
            timestamp: record.timestamp,
            leader_epoch: record.leader_epoch,
            // To the breaker, each record without a key counts as a key of its own.
            key_hash: record.key.map_or(record.offset as u64, |key| {
                FixedState::default().hash_one(key)
            }),
            size: (self.bytes.len() - start) as u32,
            start: start as u32,
            key_len: record.key.map(|key| key.len() as u32),
            value_len: record.value.map(|value| value.len() as u32),
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn seal(&mut self, source: &Arc<Source>, fetched_at: Instant) -> Arc<Batch> {
        let batch = Batch {
            source: Arc::clone(source),
            fetched_at,
            entries: self.entries.as_slice().into(),
            bytes: self.bytes.as_slice().into(),
        };
        self.entries.clear();
        self.bytes.clear();
        Arc::new(batch)
    }
}

const NULL_FIELD: u32 = u32::MAX;

fn put_field(bytes: &mut Vec<u8>, field: Option<&[u8]>) {
    let len = field.map_or(NULL_FIELD, |field| field.len() as u32);
    bytes.extend_from_slice(&len.to_ne_bytes());
    bytes.extend_from_slice(field.unwrap_or_default());
}

fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    match u32::from_ne_bytes(*len) {
        NULL_FIELD => None,
        len => bytes.split_off(..len as usize),
    }
}
