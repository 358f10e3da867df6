//! A partition's recent records, one cell each.

use std::collections::VecDeque;
use std::ops::Range;

use audit::{Fate, LedgerCopy, PartitionLag, Record, Verdict, calls_for};
use mock_service::api::{Call, RecordId};

/// On the page of all groups, and on one group's own.
pub(crate) const FEW_CELLS: usize = 16;
pub(crate) const MANY_CELLS: usize = 48;

#[derive(Debug, Clone)]
pub(crate) struct Cell {
    pub(crate) record: Record,
    /// `None` for a committed record when there is no mock service to tell more.
    pub(crate) fate: Option<Fate>,
    pub(crate) reordered: bool,
    pub(crate) attempts: u32,
    pub(crate) in_flight: bool,
    pub(crate) calls: Vec<Call>,
}

/// Which `count` of `len` records to show: the latest, unless that would hide the commit.
/// `committed` is how many of them it has passed.
pub(crate) fn window(len: usize, committed: usize, count: usize) -> Range<usize> {
    let start = len
        .saturating_sub(count)
        .min(committed.saturating_sub(count / 3));
    start..len.min(start + count)
}

pub(crate) fn cells(
    partition: &PartitionLag,
    records: &VecDeque<Record>,
    audit: Option<(&Verdict, &LedgerCopy)>,
    count: usize,
) -> impl Iterator<Item = Cell> {
    let commit = partition.committed.unwrap_or(0);
    let shown = window(
        records.len(),
        records.partition_point(|record| record.offset < commit),
        count,
    );
    records.range(shown).map(move |record| {
        let id = RecordId::new(partition.partition, record.offset);
        let entry = audit.and_then(|(_, ledger)| ledger.records.get(&id));
        let calls = entry.map_or(&[][..], |entry| calls_for(entry, record));
        // After a topic is recreated, the ledger counts on from the old record's attempts.
        let earlier = entry
            .and_then(|entry| entry.calls.iter().rev().nth(calls.len()))
            .map_or(0, |call| call.attempt);
        let in_flight = entry.is_some_and(|entry| entry.in_flight > 0);
        let fate = match audit.map(|(verdict, _)| verdict.fate(id)) {
            // A stale verdict knows nothing of newer records or commits.
            None | Some(Fate::Unknown) if record.offset >= commit => Some(Fate::Pending),
            Some(Fate::Pending) if record.offset < commit && !in_flight => Some(Fate::Unknown),
            fate => fate,
        };
        Cell {
            record: record.clone(),
            fate,
            reordered: audit.is_some_and(|(verdict, _)| verdict.reordered.contains(&id)),
            attempts: entry
                .filter(|_| in_flight || !calls.is_empty())
                .map_or(0, |entry| entry.attempts.saturating_sub(earlier)),
            in_flight,
            calls: calls
                .iter()
                .map(|call| Call {
                    attempt: call.attempt.saturating_sub(earlier),
                    ..*call
                })
                .collect(),
        }
    })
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
