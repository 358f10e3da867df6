//! What a plan remembers of a record that the replay may write.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::rc::Rc;

use cluster::RecordId;

use super::first_place::FirstPlace;
use super::route::Destination;
use crate::connection::Cluster;
use crate::record::DeadLetter;

pub(crate) struct Candidate<'a> {
    /// In the dead-letter topic.
    pub(crate) id: RecordId,
    pub(crate) timestamp_ms: Option<i64>,
    pub(crate) destination: Destination<'a>,
    pub(crate) group: Option<Rc<str>>,
    pub(crate) key_hash: Option<u64>,
    /// `None` unless its headers name one record of a topic that exists.
    pub(crate) failed_at: Option<Place<'a>>,
    pub(crate) content: Content,
}

#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) topic: &'a str,
    pub(crate) id: RecordId,
    pub(crate) first: FirstPlace,
}

/// Where its key, value and headers are.
pub(crate) enum Content {
    InDeadLetter,
    /// Its writer leaves the headers out, and unless `has_copy` the key and the value too.
    InOriginal {
        has_copy: bool,
    },
    Fetched(Box<Original>),
}

pub(crate) struct Original {
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) value: Option<Vec<u8>>,
    pub(crate) headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl<'a> Candidate<'a> {
    pub(crate) fn new(
        record: &DeadLetter<'_>,
        destination: Destination<'a>,
        cluster: &'a Cluster,
    ) -> Self {
        let failed_at = record.origin.and_then(|origin| {
            let (topic, _) = cluster.find(origin.topic)?;
            let id = RecordId::new(origin.partition?, origin.offset?);
            let own = FirstPlace {
                offset: id.offset,
                timestamp_ms: origin.timestamp_ms,
            };
            let first = own.or_as_told(topic, id.partition, record.headers.all());
            Some(Place { topic, id, first })
        });
        let has_copy = record.key.or(record.value).is_some();
        Self {
            id: record.id,
            timestamp_ms: record.timestamp_ms,
            destination,
            group: record.group().map(Rc::from),
            key_hash: record.key.map(hash),
            failed_at,
            content: match record.headers.may_omit_content() {
                true => Content::InOriginal { has_copy },
                false => Content::InDeadLetter,
            },
        }
    }
}
