//! A run of one partition's records, as one group has fared with them. Made when a viewer asks.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use audit::{DeadLetterList, Evidence, Fate, PartitionLag, Record, Verdict, calls_for};
use mock_service::api::{Call, RecordId};

use crate::snapshot::{Audit, Group, Partition, Snapshot};

static NO_RECORDS: VecDeque<Record> = VecDeque::new();

pub(crate) struct Strip<'a> {
    pub(crate) offsets: PartitionLag,
    pub(crate) records: &'a VecDeque<Record>,
    /// `None` without a mock service, and until it has answered.
    pub(crate) verdict: Option<Cow<'a, Verdict>>,
    audit: Option<&'a Audit>,
    group: &'a str,
    dead_letters: Option<&'a DeadLetterList>,
}

#[derive(Debug, Clone)]
pub(crate) struct Cell<'a> {
    pub(crate) id: RecordId,
    pub(crate) record: &'a Record,
    /// `None` for a committed record when there is no mock service to tell more.
    pub(crate) fate: Option<Fate>,
    /// Where it waits, if it is pending in one.
    pub(crate) retry_topic: Option<&'a String>,
    pub(crate) reordered: bool,
    pub(crate) attempts: u32,
    pub(crate) in_flight: bool,
    pub(crate) calls: Vec<Call>,
}

/// Which `count` of `len` records to show: the latest, unless that would hide the commit.
/// `committed` is how many of them it has passed.
fn window(len: usize, committed: usize, count: usize) -> Range<usize> {
    let start = len
        .saturating_sub(count)
        .min(committed.saturating_sub(count / 3));
    start..len.min(start + count)
}

impl<'a> Strip<'a> {
    /// The partition's latest records: those that the verdict counts.
    pub(crate) fn latest(snapshot: &'a Snapshot, group: &'a Group, of: &Partition) -> Self {
        let (id, audit) = (of.offsets.partition, group.audit.as_deref());
        Self {
            offsets: of.offsets,
            records: snapshot.records.get(&id).map_or(&NO_RECORDS, |it| it),
            verdict: audit.and_then(|audit| audit.verdict.partition(id).map(Cow::Borrowed)),
            audit,
            group: &group.group,
            dead_letters: snapshot.dead_letters.as_deref().ok(),
        }
    }

    /// The records at the commit, if that is older than all the latest.
    pub(crate) fn far_behind(
        snapshot: &'a Snapshot,
        group: &'a Group,
        of: &'a Partition,
    ) -> Option<Self> {
        let (records, audit) = (of.at_commit.as_deref()?, group.audit.as_deref());
        let verdict = audit.map(|audit| {
            audit::judge(&Evidence {
                partitions: &[of.offsets],
                records: &[(of.offsets.partition, records.clone())].into(),
                dead_letters: &audit.dead_letters,
                ledger: &audit.ledger,
                whole_history: false,
            })
        });
        Some(Self {
            records,
            verdict: verdict.map(Cow::Owned),
            ..Self::latest(snapshot, group, of)
        })
    }

    /// The cell of one record of the group, wherever it is kept.
    pub(crate) fn find(snapshot: &'a Snapshot, group: &'a Group, id: RecordId) -> Option<Cell<'a>> {
        let of = (group.partitions.iter()).find(|it| it.offsets.partition == id.partition)?;
        let in_strip = |strip: Self| {
            let index = strip
                .records
                .binary_search_by_key(&id.offset, |it| it.offset);
            Some(strip.cell(&strip.records[index.ok()?]))
        };
        in_strip(Self::latest(snapshot, group, of))
            .or_else(|| in_strip(Self::far_behind(snapshot, group, of)?))
    }

    /// Up to `count` cells: those that the commit has passed, and those ahead of it.
    pub(crate) fn around_commit(&self, count: usize) -> (Vec<Cell<'a>>, Vec<Cell<'a>>) {
        let commit = self.offsets.committed.unwrap_or(0);
        let passed = self.records.partition_point(|it| it.offset < commit);
        let shown = self
            .records
            .range(window(self.records.len(), passed, count));
        (shown.map(|record| self.cell(record))).partition(|cell| cell.id.offset < commit)
    }

    pub(crate) fn cell(&self, record: &'a Record) -> Cell<'a> {
        let id = RecordId::new(self.offsets.partition, record.offset);
        let entry = self.audit.and_then(|audit| audit.ledger.records.get(id));
        let entry = entry.map(|it| it.unpack(id.partition)).unwrap_or_default();
        let (calls, in_flight) = (calls_for(&entry.calls, record), entry.in_flight > 0);
        // After a topic is recreated, the ledger counts on from the old record's attempts.
        let earlier = (entry.calls.iter().rev().nth(calls.len())).map_or(0, |call| call.attempt);
        let is_passed = self.offsets.committed > Some(record.offset);
        let retry_topic = (self.audit).and_then(|audit| audit.dead_letters.retrying.get(&id));
        let is_dead_lettered = |it: &DeadLetterList| {
            it.of_record(Some(self.group), id, Some(record))
                .next()
                .is_some()
        };
        let fate = match self.verdict.as_ref().map(|verdict| verdict.fate(id)) {
            None if self.dead_letters.is_some_and(is_dead_lettered) => Some(Fate::DeadLettered),
            // A stale verdict knows nothing of newer records or commits.
            None | Some(Fate::Unknown) if !is_passed => Some(Fate::Pending),
            Some(Fate::Pending) if is_passed && !in_flight && retry_topic.is_none() => {
                Some(Fate::Unknown)
            }
            fate => fate,
        };
        let renumbered = |call: &Call| Call {
            attempt: call.attempt.saturating_sub(earlier),
            ..*call
        };
        Cell {
            id,
            record,
            fate,
            retry_topic: retry_topic.filter(|_| fate == Some(Fate::Pending)),
            reordered: (self.verdict.as_ref()).is_some_and(|it| it.reordered.contains(&id)),
            attempts: match in_flight || !calls.is_empty() {
                true => entry.attempts.saturating_sub(earlier),
                false => 0,
            },
            in_flight,
            calls: calls.iter().map(renumbered).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commit_is_always_in_view() {
        assert_eq!(window(3, 1, 15), 0..3);
        assert_eq!(window(100, 98, 15), 85..100);
        assert_eq!(window(100, 40, 15), 35..50);
        assert_eq!(window(100, 0, 15), 0..15);
    }
}
