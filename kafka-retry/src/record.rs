//! A record, as the handler sees it.

use std::fmt;
use std::sync::Arc;

use rdkafka::Timestamp;
use tokio::time::Instant;

use crate::block::{Block, Entry, Fetched, RawHeader, RecordsBuilder, Source};

/// A Kafka record, as the handler sees it.
///
/// Cloning is cheap. A record shares a block of about 32 KiB with its neighbours, so copy out what
/// you keep for long.
#[derive(Clone)]
pub struct Record {
    block: Arc<Block>,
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
        let fetched = Fetched {
            offset,
            timestamp: Timestamp::NotAvailable,
            leader_epoch: -1,
            key,
            value,
        };
        Self::alone(&Source::new(topic, partition), fetched, [])
    }

    /// The same record with one more header, for a test.
    #[must_use]
    pub fn with_header(self, name: &str, value: Option<&[u8]>) -> Self {
        let headers = self.raw_headers().chain([(name.as_bytes(), value)]);
        Self::alone(self.source(), self.fetched(), headers).with_attempt(self.attempt)
    }

    /// The same record with this timestamp, for a test.
    #[must_use]
    pub fn with_timestamp(self, timestamp: Timestamp) -> Self {
        let fetched = Fetched {
            timestamp,
            ..self.fetched()
        };
        Self::alone(self.source(), fetched, self.raw_headers()).with_attempt(self.attempt)
    }

    /// The same record on this attempt, for a handler's unit test.
    #[must_use]
    pub fn with_attempt(mut self, attempt: u32) -> Self {
        self.attempt = attempt;
        self
    }

    /// The topic that the record was read from.
    #[inline]
    pub fn topic(&self) -> &str {
        &self.block.source.topic
    }

    /// The partition that the record was read from.
    #[inline]
    pub fn partition(&self) -> i32 {
        self.block.source.partition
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
        self.block.records.key(self.entry())
    }

    /// The value, unless it is null (a tombstone).
    #[inline]
    pub fn value(&self) -> Option<&[u8]> {
        self.block.records.value(self.entry())
    }

    /// All headers in their order, repeated names included.
    pub fn headers(&self) -> impl Iterator<Item = Header<'_>> {
        (self.raw_headers()).map(|(name, value)| Header { name, value })
    }

    /// The value of the last header with this name, unless there is none or it is null.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let named = self.headers().filter(|h| h.name == name.as_bytes());
        named.last()?.value
    }

    /// Which attempt this is, from 1.
    ///
    /// The number stands still over calls that spend no attempt of a limit, and starts again
    /// when the partition is assigned anew.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    pub(crate) fn in_block(block: Arc<Block>, index: usize) -> Self {
        Self {
            block,
            index: index as u32,
            attempt: 1,
        }
    }

    #[inline]
    pub(crate) fn entry(&self) -> &Entry {
        &self.block.records.entries[self.index as usize]
    }

    pub(crate) fn fetched_at(&self) -> Instant {
        self.block.fetched_at
    }

    #[inline]
    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.block.source
    }

    /// Whether most of its block is finished, if the others that hold the block are of its size.
    pub(crate) fn is_left_behind(&self) -> bool {
        let (holders, all) = (
            Arc::strong_count(&self.block),
            Entry::load_of(&self.block.records.entries),
        );
        holders * 2 < all.records || holders * 2 * self.entry().load().bytes < all.bytes
    }

    /// Moves to a block of its own, so that a record that waits does not pin finished neighbours.
    pub(crate) fn detach(&mut self) {
        if self.block.records.entries.len() > 1 {
            let index = std::mem::take(&mut self.index) as usize;
            let alone = self.block.records.slice(index..index + 1);
            self.block = Block::new(self.source(), self.block.fetched_at, alone);
        }
    }

    pub(crate) fn alone<'a>(
        source: &Arc<Source>,
        fetched: Fetched<'_>,
        headers: impl IntoIterator<Item = RawHeader<'a>>,
    ) -> Self {
        let mut records = RecordsBuilder::default();
        records.push(fetched, headers);
        Self::in_block(Block::new(source, Instant::now(), records.seal()), 0)
    }

    pub(crate) fn fetched(&self) -> Fetched<'_> {
        Fetched {
            offset: self.offset(),
            timestamp: self.timestamp(),
            leader_epoch: self.entry().leader_epoch,
            key: self.key(),
            value: self.value(),
        }
    }

    pub(crate) fn raw_headers(&self) -> impl Iterator<Item = RawHeader<'_>> {
        self.block.records.headers(self.entry())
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
