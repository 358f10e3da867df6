//! What became of each record: a pure function of the commits, the topic, the dead-letter topic
//! and the ledger. A record is called lost only when the ledger would have seen its delivery.

use std::collections::{BTreeSet, HashMap};

use mock_service::api::RecordId;

use crate::witness::{Calling, Seen, Witness, with_gaps};
use crate::{DeadLetters, Evidence, PartitionLag};

/// Every record is in `lost`, `pending` or `unknown`, or else in `delivered`, `dead_lettered` or both.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Verdict {
    /// How many records were judged.
    pub records: usize,
    /// The service accepted it.
    pub delivered: BTreeSet<RecordId>,
    /// The commit has passed it, and it was neither delivered nor dead-lettered.
    pub lost: BTreeSet<RecordId>,
    /// Accepted more than once.
    pub duplicated: BTreeSet<RecordId>,
    /// First accepted after a later record of the same key and partition.
    pub reordered: BTreeSet<RecordId>,
    pub dead_lettered: BTreeSet<RecordId>,
    /// Not passed by the commit yet, waiting in a retry topic, or its call is still in flight.
    pub pending: BTreeSet<RecordId>,
    /// Passed by the commit, at a time or in a way that the ledger cannot speak for.
    pub unknown: BTreeSet<RecordId>,
}

/// The one word that tells most about a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Delivered,
    Duplicated,
    DeadLettered,
    Lost,
    Pending,
    Unknown,
}

impl Verdict {
    pub fn fate(&self, record: RecordId) -> Fate {
        let sets = [
            (&self.duplicated, Fate::Duplicated),
            (&self.delivered, Fate::Delivered),
            (&self.dead_lettered, Fate::DeadLettered),
            (&self.lost, Fate::Lost),
            (&self.pending, Fate::Pending),
        ];
        sets.into_iter()
            .find(|(set, _)| set.contains(&record))
            .map_or(Fate::Unknown, |(_, fate)| fate)
    }
}

pub fn judge(evidence: &Evidence<'_>) -> Verdict {
    judge_part(evidence, None).0
}

/// Judges some of a topic's partitions, given when the group called for `all` of them. Also
/// returns when it called for these.
pub(crate) fn judge_part(evidence: &Evidence<'_>, all: Option<&Calling>) -> (Verdict, Calling) {
    let seen: Vec<(&PartitionLag, Vec<Seen<'_>>)> = evidence
        .partitions
        .iter()
        .map(|lag| (lag, look_up(evidence, lag.partition)))
        .collect();
    let calling = Calling::of(evidence, &seen);
    let witness = Witness::new(evidence, all.unwrap_or(&calling));

    let by_content = dead_lettered_by_content(evidence.dead_letters, &seen);

    // Sets are built much faster from whole sorted lists than one insert at a time.
    let [
        mut delivered,
        mut lost,
        mut duplicated,
        mut dead_lettered,
        mut pending,
        mut unknown,
    ] = [const { Vec::new() }; 6];
    for (lag, seen) in &seen {
        let committed = lag.committed.unwrap_or(0);
        let mut after_unknown = false;
        for (seen, gap) in with_gaps(seen) {
            let id = RecordId::new(lag.partition, seen.record.offset);
            let original_ms = evidence.dead_letters.records.get(&id);
            // Another timestamp is that of a record in a topic that has since been recreated.
            let is_dead_lettered = by_content.contains(&id)
                || original_ms.is_some_and(|original_ms| {
                    evidence.whole_history
                        || original_ms.is_none_or(|ms| ms == seen.record.timestamp_ms)
                });
            if is_dead_lettered {
                dead_lettered.push(id);
            }
            if seen.accepted > 1 {
                duplicated.push(id);
            }
            let follows_unknown = std::mem::take(&mut after_unknown);
            if seen.accepted > 0 {
                delivered.push(id);
            } else if is_dead_lettered {
            } else if seen.in_flight
                || id.offset >= committed
                || evidence.dead_letters.retrying.contains_key(&id)
            {
                pending.push(id);
            } else if witness.would_have_seen(lag, seen, gap, follows_unknown) {
                lost.push(id);
            } else {
                unknown.push(id);
                after_unknown = true;
            }
        }
    }
    let verdict = Verdict {
        records: seen.iter().map(|(_, seen)| seen.len()).sum(),
        delivered: BTreeSet::from_iter(delivered),
        lost: BTreeSet::from_iter(lost),
        duplicated: BTreeSet::from_iter(duplicated),
        reordered: seen
            .iter()
            .flat_map(|(lag, seen)| reordered(lag.partition, seen))
            .collect(),
        dead_lettered: BTreeSet::from_iter(dead_lettered),
        pending: BTreeSet::from_iter(pending),
        unknown: BTreeSet::from_iter(unknown),
    };
    (verdict, calling)
}

/// Walks a partition's records and the ledger side by side: both are in offset order.
fn look_up<'a>(evidence: &Evidence<'a>, partition: i32) -> Vec<Seen<'a>> {
    let entries = evidence.ledger.records.partition(partition).into_iter();
    let mut entries = entries.flat_map(|entries| entries.iter()).peekable();
    let records = evidence.records.get(&partition).into_iter().flatten();
    let seen = records.map(|record| {
        let offset = record.offset;
        while entries.next_if(|entry| entry.offset < offset).is_some() {}
        let entry = entries.next_if(|entry| entry.offset == offset);
        Seen::new(record, entry, evidence.whole_history)
    });
    seen.collect()
}

/// Gives each dead-letter record without headers to one record with its key and value that nothing
/// else accounts for. Among equal records, those that the commit has passed come first.
fn dead_lettered_by_content(
    dead_letters: &DeadLetters,
    seen: &[(&PartitionLag, Vec<Seen<'_>>)],
) -> BTreeSet<RecordId> {
    let mut left = dead_letters.by_content.clone();
    let mut candidates = Vec::new();
    for (lag, seen) in seen {
        for Seen { record, .. } in seen.iter().filter(|seen| seen.accepted == 0) {
            let id = RecordId::new(lag.partition, record.offset);
            if left.contains_key(&record.content_hash) && !dead_letters.records.contains_key(&id) {
                candidates.push((lag.committed <= Some(id.offset), id, record.content_hash));
            }
        }
    }
    candidates.sort_unstable();
    let served = candidates.into_iter().filter_map(|(_, id, content)| {
        let count = left.get_mut(&content)?;
        *count = count.checked_sub(1)?;
        Some(id)
    });
    served.collect()
}

fn reordered(partition: i32, seen: &[Seen<'_>]) -> Vec<RecordId> {
    let mut earliest_of_later: HashMap<u64, u64> = HashMap::new();
    let overtaken = seen.iter().rev().filter_map(|seen| {
        let accepted = seen
            .calls
            .iter()
            .find(|call| call.outcome.is_accepted())?
            .version;
        let earliest = earliest_of_later
            .entry(seen.record.key_hash?)
            .or_insert(accepted);
        *earliest = accepted.min(*earliest);
        (*earliest < accepted).then_some(RecordId::new(partition, seen.record.offset))
    });
    overtaken.collect()
}
