//! A record, as the handler sees it.

use std::fmt;
use std::sync::Arc;

use rdkafka::Timestamp;
use tokio::time::Instant;
use xxhash_rust::xxh3::Xxh3Default;

use crate::block::{Block, Entry, Fetched, RawHeader, Records, RecordsBuilder, Source};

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

    /// A name by which a service can skip a record that it has already handled, such as
    /// `orders-2-7.81863648fcb2f433`: the topic, the partition, the offset, and a hash of the
    /// timestamp, the key, the value and the headers.
    ///
    /// The place alone would not do, since a recreated topic, a truncated log and another cluster
    /// all use its offset again. The name is the same on every attempt, for every member and in
    /// every release, and for an exact copy of the record at the same place.
    pub fn idempotency_key(&self) -> String {
        // Services store these, so never change what is hashed. The topic's id is left out: a member
        // learns it apart from the records, late or not at all, so two could name a record differently.
        let mut hash = Xxh3Default::new();
        hash.update(&self.timestamp().to_millis().unwrap_or(-1).to_be_bytes());
        let headers = (self.raw_headers()).flat_map(|(name, value)| [Some(name), value]);
        for field in [self.key(), self.value()].into_iter().chain(headers) {
            hash.update(&field.map_or(-1, |it| it.len() as i64).to_be_bytes());
            hash.update(field.unwrap_or_default());
        }
        let (topic, partition, offset) = (self.topic(), self.partition(), self.offset());
        format!("{topic}-{partition}-{offset}.{:016x}", hash.digest())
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

    pub(crate) fn drop_content(&mut self) {
        self.block = Block::new(
            self.source(),
            self.fetched_at(),
            Records::place_of(self.entry()),
        );
        self.index = 0;
    }

    /// Moves to a block of its own, with the attempt and the age of its earlier copy.
    pub(crate) fn take_place_of(&mut self, earlier: &Self) {
        let index = std::mem::take(&mut self.index) as usize;
        let alone = self.block.records.slice(index..index + 1);
        (self.block, self.attempt) = (
            Block::new(self.source(), earlier.fetched_at(), alone),
            earlier.attempt,
        );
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn record(key: Option<&str>, value: Option<&str>) -> Record {
        let (key, value) = (key.map(str::as_bytes), value.map(str::as_bytes));
        Record::new("orders", 2, 7, key, value)
    }

    #[test]
    fn records_at_one_place_that_differ_in_anything_have_different_idempotency_keys() {
        let plain = || record(Some("a"), Some("b"));
        let records = [
            plain(),
            record(Some("ab"), Some("")),
            record(Some("ab"), None),
            record(Some(""), Some("ab")),
            record(None, Some("ab")),
            plain().with_timestamp(Timestamp::CreateTime(1)),
            plain().with_timestamp(Timestamp::CreateTime(2)),
            plain().with_header("", None),
            plain().with_header("cd", None),
            plain().with_header("cd", Some(b"")),
            plain().with_header("c", Some(b"d")),
            plain().with_header("c", None).with_header("d", None),
            plain().with_header("d", None).with_header("c", None),
        ];
        let keys = BTreeSet::from_iter(records.iter().map(Record::idempotency_key));
        assert_eq!(keys.len(), records.len());
    }

    /// Services have stored such keys: never change this one.
    #[test]
    fn an_idempotency_key_is_the_same_on_every_attempt_and_in_every_release() {
        let record = record(Some("user-1"), Some("{}"))
            .with_timestamp(Timestamp::CreateTime(1_750_000_000_000))
            .with_header("tenant", Some(b"a"))
            .with_header("gone", None);
        for record in [record.clone(), record.with_attempt(9)] {
            assert_eq!(record.idempotency_key(), "orders-2-7.81863648fcb2f433");
        }
    }
}
