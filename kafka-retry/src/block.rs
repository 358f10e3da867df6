//! Where records' bytes are kept: copied out of the client, since a borrowed message would pin its
//! whole fetch response, and many to a block, since an allocation for each would cost more.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdkafka::Timestamp;
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::policy::Load;

/// A running attempt pins its block, so blocks stay small.
pub(crate) const MAX_BLOCK: Load = Load {
    records: 256,
    bytes: 32 << 10,
};

/// With this many bits, a thousand stuck keys among a billion have a twin once in 280 times.
pub(crate) const KEY_HASH_BITS: u32 = 48;

/// A header's name and value.
pub(crate) type RawHeader<'a> = (&'a [u8], Option<&'a [u8]>);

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

pub(crate) struct Block {
    pub(crate) source: Arc<Source>,
    pub(crate) fetched_at: Instant,
    pub(crate) records: Records,
}

impl Block {
    pub(crate) fn new(source: &Arc<Source>, fetched_at: Instant, records: Records) -> Arc<Self> {
        Arc::new(Self {
            source: Arc::clone(source),
            fetched_at,
            records,
        })
    }
}

/// Consecutive records of one partition.
pub(crate) struct Records {
    pub(crate) entries: Box<[Entry]>,
    bytes: Box<[u8]>,
}

impl Records {
    /// A copy of some of them, at least one.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let entries = &self.entries[range];
        let (start, size) = (entries[0].start, Entry::load_of(entries).bytes);
        let moved = entries.iter().map(|entry| Entry {
            start: entry.start - start,
            ..*entry
        });
        Self {
            entries: moved.collect(),
            bytes: self.bytes[start as usize..][..size].into(),
        }
    }

    /// A record's place and the hash of its key, without its bytes.
    pub(crate) fn place_of(entry: &Entry) -> Self {
        let place = Entry {
            size: 0,
            start: 0,
            key_len: entry.key_len.and(Some(0)),
            value_len: None,
            ..*entry
        };
        Self {
            entries: [place].into(),
            bytes: [].into(),
        }
    }

    #[inline]
    pub(crate) fn key(&self, entry: &Entry) -> Option<&[u8]> {
        Some(&self.bytes[entry.start as usize..][..entry.key_len? as usize])
    }

    #[inline]
    pub(crate) fn value(&self, entry: &Entry) -> Option<&[u8]> {
        let start = entry.start + entry.key_len.unwrap_or(0);
        Some(&self.bytes[start as usize..][..entry.value_len? as usize])
    }

    pub(crate) fn headers(&self, entry: &Entry) -> impl Iterator<Item = RawHeader<'_>> {
        let start = entry.start + entry.key_len.unwrap_or(0) + entry.value_len.unwrap_or(0);
        let mut rest = &self.bytes[start as usize..(entry.start + entry.size) as usize];
        std::iter::from_fn(move || Some((take_field(&mut rest)?, take_field(&mut rest))))
    }
}

/// A record's place among its neighbours. Its bytes are the key, the value, then the headers.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) offset: i64,
    pub(crate) timestamp: Timestamp,
    pub(crate) leader_epoch: i32,
    /// Stands for the key, in commit metadata too. Two keys that collide share an order, which
    /// costs only concurrency.
    pub(crate) key_hash: u64,
    pub(crate) size: u32,
    start: u32,
    key_len: Option<u32>,
    value_len: Option<u32>,
}

impl Entry {
    /// For a record of which nothing else is known.
    pub(crate) fn of_key(key_hash: u64, offset: i64) -> Self {
        Self {
            offset,
            timestamp: Timestamp::NotAvailable,
            leader_epoch: -1,
            key_hash,
            size: 0,
            start: 0,
            key_len: Some(0),
            value_len: None,
        }
    }

    pub(crate) fn has_key(&self) -> bool {
        self.key_len.is_some()
    }

    #[inline]
    pub(crate) fn load(&self) -> Load {
        Load {
            records: 1,
            bytes: self.size as usize,
        }
    }

    /// For entries that are neighbours.
    #[inline]
    pub(crate) fn load_of(entries: &[Self]) -> Load {
        let ends = entries.first().zip(entries.last());
        Load {
            records: entries.len(),
            bytes: ends.map_or(0, |(first, last)| last.start + last.size - first.start) as usize,
        }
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

/// Collects records in space that is reused, so that each lot is allocated once, at its exact size.
#[derive(Default)]
pub(crate) struct RecordsBuilder {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
}

impl RecordsBuilder {
    pub(crate) fn push<'a>(
        &mut self,
        record: Fetched<'_>,
        headers: impl IntoIterator<Item = RawHeader<'a>>,
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(record.key.unwrap_or_default());
        self.bytes
            .extend_from_slice(record.value.unwrap_or_default());
        for (name, value) in headers {
            put_field(&mut self.bytes, Some(name));
            put_field(&mut self.bytes, value);
        }
        self.entries.push(Entry {
            offset: record.offset,
            timestamp: record.timestamp,
            leader_epoch: record.leader_epoch,
            // To the controller, each record without a key counts as a key of its own.
            key_hash: record.key.map_or(record.offset as u64, |key| {
                xxh3_64(key) & !(u64::MAX >> KEY_HASH_BITS)
            }),
            size: (self.bytes.len() - start) as u32,
            start: start as u32,
            key_len: record.key.map(|key| key.len() as u32),
            value_len: record.value.map(|value| value.len() as u32),
        });
    }

    /// Whether one more record, of this size, keeps the block small.
    #[inline]
    pub(crate) fn has_room_for(&self, size: usize) -> bool {
        self.entries.len() < MAX_BLOCK.records && self.bytes.len() + size < MAX_BLOCK.bytes
    }

    pub(crate) fn seal(&mut self) -> Records {
        let records = Records {
            entries: self.entries.as_slice().into(),
            bytes: self.bytes.as_slice().into(),
        };
        self.entries.clear();
        self.bytes.clear();
        records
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
