//! What the audit keeps of a topic's dead-letter records, and of the copies in its retry topics.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use dead_letters::{DeadLetter, Digest};
use mock_service::api::RecordId;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::record::{content_hash, timestamp_ms};
use crate::tail::{Arrival, Keep, Tail};

/// One group's dead-letter records.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct DeadLetters {
    /// With the original record's timestamp, if a header has it.
    pub records: BTreeMap<RecordId, Option<i64>>,
    /// How many without headers there are for each [`crate::Record::content_hash`].
    pub by_content: BTreeMap<u64, usize>,
    /// Of those that name no group, and so may be anyone's: the records that they name,
    pub unclaimed_records: BTreeSet<RecordId>,
    /// or without headers their [`crate::Record::content_hash`].
    pub unclaimed_contents: BTreeSet<u64>,
    /// The records that are on their way there: each with the retry topic that it waits in.
    pub retrying: BTreeMap<RecordId, String>,
    /// Those that the group wrote before this time may be missing.
    pub complete_since_ms: i64,
}

pub(crate) struct DeadLetterRecord {
    pub(crate) offset: i64,
    pub(crate) written_ms: i64,
    content_hash: u64,
    /// As in [`dead_letters::DeadLetterHeaders::origins`], but only those that name one record.
    pub(crate) origins: Box<[Origin]>,
    pub(crate) digest: Arc<Digest>,
}

pub(crate) struct Origin {
    pub(crate) topic: Box<[u8]>,
    pub(crate) group: Option<Box<[u8]>>,
    pub(crate) record: RecordId,
    pub(crate) timestamp_ms: Option<i64>,
}

impl Keep for DeadLetterRecord {
    fn keep(kept: &mut VecDeque<Self>, message: &BorrowedMessage<'_>, _: Arrival) {
        let record = DeadLetter::of(message);
        let origins = record.headers.origins().into_iter().filter_map(|origin| {
            Some(Origin {
                topic: origin.topic.into(),
                group: origin.group.map(Box::from),
                record: RecordId::new(origin.partition?, origin.offset?),
                timestamp_ms: origin.timestamp_ms,
            })
        });
        kept.push_back(Self {
            offset: message.offset(),
            written_ms: timestamp_ms(message),
            content_hash: content_hash(message),
            origins: origins.collect(),
            digest: Arc::new(Digest::of(&record)),
        });
    }
}

impl DeadLetterRecord {
    /// The record of `topic` that this is a copy of, if `group` has made it.
    pub(crate) fn original(&self, topic: &str, group: &str) -> Option<RecordId> {
        let origin = (self.origins.iter()).find(|origin| *origin.topic == *topic.as_bytes())?;
        (origin
            .group
            .as_deref()
            .is_none_or(|name| name == group.as_bytes()))
        .then_some(origin.record)
    }
}

impl Tail<DeadLetterRecord> {
    /// It keeps every record of the partition from this offset on.
    pub(crate) fn kept_from(&self, partition: i32) -> i64 {
        let first = self.kept[&partition].front().map(|it| it.offset);
        let first = first
            .or(self.next(partition))
            .filter(|_| self.cut_short[&partition]);
        first.unwrap_or(0)
    }

    /// The groups that its records name.
    pub(crate) fn groups(&self) -> BTreeSet<&[u8]> {
        let origins = self.kept.values().flatten().flat_map(|it| &it.origins);
        origins.filter_map(|it| it.group.as_deref()).collect()
    }

    /// `nameless_too` also takes those that name no group, or have no headers at all.
    pub(crate) fn of_group(&self, topic: &str, group: &str, nameless_too: bool) -> DeadLetters {
        let mut found = DeadLetters::default();
        for record in self.kept.values().flatten() {
            let mut origins = record.origins.iter();
            match origins.find(|origin| *origin.topic == *topic.as_bytes()) {
                None if !record.origins.is_empty() => {}
                None if nameless_too => {
                    *found.by_content.entry(record.content_hash).or_default() += 1
                }
                None => _ = found.unclaimed_contents.insert(record.content_hash),
                Some(origin) => match origin.group.as_deref() {
                    Some(name) if name != group.as_bytes() => {}
                    None if !nameless_too => _ = found.unclaimed_records.insert(origin.record),
                    _ => _ = found.records.insert(origin.record, origin.timestamp_ms),
                },
            }
        }
        found
    }
}
