//! Finds the records that a replay would write behind newer data for their keys.
//!
//! A replayed record goes to the end of its partition, so its group takes all that is there first,
//! whatever it has committed so far. Every record counts at its first place.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use cluster::{RecordId, headers_of};
use rdkafka::Message;

use super::candidate::{Candidate, Place, hash};
use super::first_place::FirstPlace;
use crate::connection::Cluster;
use crate::record::DeadLetter;
use crate::scan::{CONTINUE, Snapshot};

#[derive(Clone, PartialEq)]
pub(super) enum Standing {
    Newest,
    Overtaken,
    /// With the reason.
    Unknown(String),
}

/// The records that a group has dead-lettered, and so has not delivered.
#[derive(Default)]
pub(super) struct Failed(HashSet<u64>);

impl Failed {
    pub(super) fn note(&mut self, record: &DeadLetter<'_>) {
        if let Some(origin) = record.origin
            && let Some((partition, offset)) = origin.partition.zip(origin.offset)
        {
            let id = RecordId::new(partition, offset);
            self.0
                .insert(hash((record.group().as_deref(), origin.topic, id)));
        }
    }

    fn has(&self, group: Option<&str>, topic: &str, id: RecordId) -> bool {
        self.0.contains(&hash((group, topic.as_bytes(), id)))
    }
}

/// What a topic's log has of the candidates' keys.
#[derive(Default)]
struct Log<'a> {
    /// By partition and key, and then by group: the latest first place of a record that has not failed.
    newest: HashMap<(i32, u64), BTreeMap<Option<&'a str>, i64>>,
    /// The key and the timestamp at each candidate's first place, if a record is there.
    firsts: HashMap<RecordId, Option<(u64, Option<i64>)>>,
    /// By partition: the earliest of those places.
    starts: BTreeMap<i32, i64>,
}

fn first_id(place: Place<'_>) -> RecordId {
    RecordId::new(place.id.partition, place.first.offset)
}

impl<'a> Log<'a> {
    fn watch(&mut self, place: Place<'_>, key_hash: u64, group: Option<&'a str>) {
        let first = first_id(place);
        let groups = self.newest.entry((first.partition, key_hash)).or_default();
        groups.insert(group, -1);
        self.firsts.insert(first, None);
        let start = self.starts.entry(first.partition).or_insert(first.offset);
        *start = first.offset.min(*start);
    }

    fn read(&mut self, cluster: &Cluster, topic: &str, failed: &Failed) -> Result<()> {
        (cluster.note)(&format!(
            "Reading {topic} for later records with the same keys."
        ));
        let wanted = |partition| self.starts.get(&partition).map_or(0..0, |&it| it..i64::MAX);
        Snapshot::take(cluster, topic)?.read_messages(wanted, |message| {
            let id = RecordId::new(message.partition(), message.offset());
            if let Some(key_hash) = message.key().map(hash)
                && let Some(groups) = self.newest.get_mut(&(id.partition, key_hash))
            {
                let own = FirstPlace {
                    offset: id.offset,
                    timestamp_ms: message.timestamp().to_millis(),
                };
                (self.firsts.entry(id)).and_modify(|it| *it = Some((key_hash, own.timestamp_ms)));
                let first = own.or_as_told(topic, id.partition, &headers_of(message));
                for (&group, newest) in groups {
                    if !failed.has(group, topic, id) {
                        *newest = first.offset.max(*newest);
                    }
                }
            }
            CONTINUE
        })
    }
}

/// For each candidate, which are in the order of writing: its standing, and its first timestamp if
/// the log tells it.
pub(super) fn judge(
    cluster: &Cluster,
    candidates: &[Candidate<'_>],
    failed: &Failed,
) -> Vec<(Standing, Option<i64>)> {
    let mut logs = BTreeMap::<&str, Log<'_>>::new();
    for it in candidates {
        if let Some((place, key_hash)) = it.failed_at.zip(it.key_hash) {
            (logs.entry(place.topic).or_default()).watch(place, key_hash, it.group.as_deref());
        }
    }
    let mut troubles = BTreeMap::new();
    for (&topic, log) in &mut logs {
        troubles
            .extend((log.read(cluster, topic, failed).err()).map(|it| (topic, format!("{it:#}"))));
    }
    let standings = candidates.iter().map(|candidate| {
        let Some(key_hash) = candidate.key_hash else {
            return (Standing::Newest, None);
        };
        let Some((place, log)) =
            (candidate.failed_at).and_then(|it| Some((it, logs.get_mut(it.topic)?)))
        else {
            return (
                Standing::Unknown("no header names a place that exists".into()),
                None,
            );
        };
        let (first, topic) = (first_id(place), place.topic);
        // While the original is there, so is all that came after it.
        let original = log
            .firsts
            .get(&first)
            .copied()
            .flatten()
            .filter(|it| it.0 == key_hash);
        let groups = log.newest.entry((first.partition, key_hash)).or_default();
        let newest = groups.entry(candidate.group.as_deref()).or_insert(-1);
        // What this replay writes can overtake the records that it writes afterwards.
        *newest = first.offset.max(*newest);
        let standing = match (troubles.get(topic), original) {
            _ if *newest > first.offset => Standing::Overtaken,
            (Some(trouble), _) => Standing::Unknown(trouble.clone()),
            (None, None) => Standing::Unknown(format!("{topic} no longer has the original")),
            (None, Some(_)) => Standing::Newest,
        };
        (standing, original.and_then(|it| it.1))
    });
    standings.collect()
}
