//! Fetches the original of each dead-letter record that is no whole copy of it, as a share group's.

use std::collections::BTreeMap;

use anyhow::Result;
use cluster::{RecordId, headers_of};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use super::candidate::{Candidate, Content, Original, hash};
use crate::connection::Cluster;
use crate::scan::{CONTINUE, STOP, Snapshot};

/// They stay in memory until they are written.
const MAX_BYTES: usize = 256 << 20;
/// How far a producer's clock may be ahead of the broker's.
const CLOCK_SKEW_MS: i64 = 2000;

/// Takes out the candidates that would be written without their content, and gives each to `leave`
/// with the reason.
pub(super) fn fetch(
    cluster: &Cluster,
    candidates: &mut Vec<Candidate<'_>>,
    mut leave: impl FnMut(String, RecordId),
) {
    let mut wanted = BTreeMap::<&str, BTreeMap<RecordId, Vec<&mut Candidate<'_>>>>::new();
    for candidate in candidates.iter_mut() {
        if let (Content::InOriginal { .. }, Some(place)) = (&candidate.content, candidate.failed_at)
        {
            let of_topic = wanted.entry(place.topic).or_default();
            of_topic.entry(place.id).or_default().push(candidate);
        }
    }
    let (mut room, mut troubles) = (MAX_BYTES, BTreeMap::new());
    for (topic, wanted) in wanted {
        match read(cluster, topic, wanted, &mut room) {
            Err(error) => _ = troubles.insert(topic, format!("{error:#}")),
            Ok(()) if room == 0 => {
                _ = troubles.insert(
                    topic,
                    "one replay has room for no more, so run another".into(),
                )
            }
            Ok(()) => {}
        }
    }
    candidates.retain(|candidate| {
        let Content::InOriginal { has_copy } = candidate.content else {
            return true;
        };
        let reason = match candidate.failed_at.and_then(|it| troubles.get(it.topic)) {
            Some(trouble) => format!("its original was not fetched: {trouble}"),
            None if has_copy => return true,
            None => "it has no key or value, and its original is gone".to_owned(),
        };
        leave(reason, candidate.id);
        false
    });
}

fn read(
    cluster: &Cluster,
    topic: &str,
    mut wanted: BTreeMap<RecordId, Vec<&mut Candidate<'_>>>,
    room: &mut usize,
) -> Result<()> {
    let mut spans = BTreeMap::new();
    for id in wanted.keys() {
        spans.entry(id.partition).or_insert(id.offset..0).end = id.offset.saturating_add(1);
    }
    let span = |partition| spans.get(&partition).cloned().unwrap_or_default();
    Snapshot::take(cluster, topic)?.read_messages(span, |message| {
        let id = RecordId::new(message.partition(), message.offset());
        for candidate in wanted.remove(&id).into_iter().flatten() {
            *room = room.saturating_sub(adopt(candidate, message));
        }
        if *room == 0 { STOP } else { CONTINUE }
    })
}

/// Returns the bytes that it keeps. A record that is younger than its dead-letter record is another
/// one, in a topic that was recreated.
fn adopt(candidate: &mut Candidate<'_>, message: &BorrowedMessage<'_>) -> usize {
    let (written_ms, headers) = (message.timestamp().to_millis(), headers_of(message));
    let is_younger =
        (written_ms.zip(candidate.timestamp_ms)).is_some_and(|(written_ms, failed_ms)| {
            written_ms > failed_ms.saturating_add(CLOCK_SKEW_MS)
        });
    let Some(place) = candidate.failed_at.as_mut().filter(|_| !is_younger) else {
        return 0;
    };
    place.first.timestamp_ms = written_ms;
    place.first = (place.first).or_as_told(place.topic, place.id.partition, &headers);
    candidate.key_hash = message.key().map(hash);
    let owned = headers
        .iter()
        .map(|&(name, it)| (name.into(), it.map(Vec::from)));
    candidate.content = Content::Fetched(Box::new(Original {
        key: message.key().map(Vec::from),
        value: message.payload().map(Vec::from),
        headers: owned.collect(),
    }));
    let header_bytes = headers
        .iter()
        .map(|(name, it)| name.len() + it.map_or(0, <[u8]>::len));
    message.key_len() + message.payload_len() + header_bytes.sum::<usize>()
}
