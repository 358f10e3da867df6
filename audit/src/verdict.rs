//! What became of each record: a pure function of the commits, the topic, the dead letters and
//! the ledger. A record is called lost only when the ledger would have seen its delivery.

use std::collections::{BTreeSet, HashMap};

use common::wire::{Call, RecordCalls, RecordId};
use serde::Serialize;

use crate::{DeadLetters, LedgerCopy, PartitionLag, Record, Records};

/// How far a producer's clock may be from the mock service's.
const CLOCK_SKEW_MS: i64 = 2000;

#[derive(Debug, Clone, Copy)]
pub struct Evidence<'a> {
    /// Read before the rest.
    pub partitions: &'a [PartitionLag],
    pub records: &'a Records,
    pub dead_letters: &'a DeadLetters,
    pub ledger: &'a LedgerCopy,
    /// The caller knows that the group began at the log's start, calls this mock service, and
    /// did nothing before the ledger began. Then only what a bound has dropped is unknown.
    pub whole_history: bool,
}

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
    /// Not passed by the commit yet, or its call is still in flight.
    pub pending: BTreeSet<RecordId>,
    /// Passed by the commit, at a time or in a way that the ledger cannot speak for.
    pub unknown: BTreeSet<RecordId>,
}

/// The one word that tells most about a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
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

/// The calls in `entry` that can be about `record`. One from before the record was written was
/// about another record at the same offset, in a topic that has since been created again.
pub fn calls_for<'a>(entry: &'a RecordCalls, record: &Record) -> &'a [Call] {
    let written_ms = record.timestamp_ms - CLOCK_SKEW_MS;
    &entry.calls[entry.calls.partition_point(|call| call.at_ms < written_ms)..]
}

/// What the ledger has on one record.
struct Seen<'a> {
    record: &'a Record,
    calls: &'a [Call],
    accepted: usize,
    in_flight: bool,
    /// When a call that seems older than the record was accepted.
    accepted_too_early_ms: Option<i64>,
}

impl<'a> Seen<'a> {
    fn new(record: &'a Record, entry: Option<&'a RecordCalls>, whole_history: bool) -> Self {
        let Some(entry) = entry else {
            return Self {
                record,
                calls: &[],
                accepted: 0,
                in_flight: false,
                accepted_too_early_ms: None,
            };
        };
        let calls = if whole_history {
            &entry.calls
        } else {
            calls_for(entry, record)
        };
        let too_early = &entry.calls[..entry.calls.len() - calls.len()];
        Self {
            record,
            calls,
            accepted: calls
                .iter()
                .filter(|call| call.outcome.is_accepted())
                .count(),
            in_flight: entry.in_flight > 0,
            accepted_too_early_ms: too_early
                .iter()
                .rfind(|call| call.outcome.is_accepted())
                .map(|call| call.at_ms),
        }
    }

    fn was_called(&self) -> bool {
        self.in_flight || !self.calls.is_empty()
    }
}

pub fn judge(evidence: &Evidence<'_>) -> Verdict {
    let seen: Vec<(&PartitionLag, Vec<Seen<'_>>)> = evidence
        .partitions
        .iter()
        .map(|lag| (lag, look_up(evidence, lag.partition)))
        .collect();
    let times = seen
        .iter()
        .flat_map(|(_, seen)| seen)
        .flat_map(|seen| seen.calls)
        .map(|call| call.at_ms);
    let witness = Witness {
        evidence,
        first_call_ms: times.clone().min().unwrap_or(i64::MAX),
        last_call_ms: times.max().unwrap_or(i64::MIN),
    };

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
        let called = seen
            .iter()
            .position(Seen::was_called)
            .zip(seen.iter().rposition(Seen::was_called));
        let mut after_unknown = false;
        for (index, seen) in seen.iter().enumerate() {
            let id = RecordId::new(lag.partition, seen.record.offset);
            let letter = evidence.dead_letters.records.get(&id);
            // A letter with another timestamp is about a topic that has since been created again.
            let is_dead_lettered = letter.is_some_and(|original_ms| {
                evidence.whole_history
                    || original_ms.is_none_or(|ms| ms == seen.record.timestamp_ms)
            });
            if is_dead_lettered {
                dead_lettered.push(id);
            }
            if seen.accepted > 1 {
                duplicated.push(id);
            }
            let place = Place {
                after_a_call: called.is_some_and(|(first, _)| first < index),
                before_a_call: called.is_some_and(|(_, last)| index < last),
                after_unknown: std::mem::take(&mut after_unknown),
            };
            if seen.accepted > 0 {
                delivered.push(id);
            } else if is_dead_lettered {
            } else if seen.in_flight || id.offset >= committed {
                pending.push(id);
            } else if witness.would_have_seen(lag, seen, place) {
                lost.push(id);
            } else {
                unknown.push(id);
                after_unknown = true;
            }
        }
    }
    Verdict {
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
    }
}

/// Walks a partition's records and the ledger side by side: both are in offset order.
fn look_up<'a>(evidence: &Evidence<'a>, partition: i32) -> Vec<Seen<'a>> {
    let range = RecordId::new(partition, 0)..=RecordId::new(partition, i64::MAX);
    let mut entries = evidence
        .ledger
        .records
        .range(range)
        .map(|(_, entry)| entry)
        .peekable();
    let look_up = |record: &'a Record| {
        while entries
            .next_if(|entry| entry.record.offset < record.offset)
            .is_some()
        {}
        Seen::new(
            record,
            entries.next_if(|entry| entry.record.offset == record.offset),
            evidence.whole_history,
        )
    };
    evidence
        .records
        .get(&partition)
        .into_iter()
        .flatten()
        .map(look_up)
        .collect()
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

/// Where a record stands among those of its partition.
#[derive(Clone, Copy)]
struct Place {
    after_a_call: bool,
    before_a_call: bool,
    after_unknown: bool,
}

/// Tells lost from unknown, for a record that the commit has passed with no delivery on record.
struct Witness<'a> {
    evidence: &'a Evidence<'a>,
    first_call_ms: i64,
    last_call_ms: i64,
}

impl Witness<'_> {
    fn would_have_seen(&self, lag: &PartitionLag, seen: &Seen<'_>, place: Place) -> bool {
        let Evidence {
            ledger,
            dead_letters,
            whole_history,
            ..
        } = self.evidence;
        let facts = &ledger.facts;
        let written_ms = seen.record.timestamp_ms;
        let written_by = |at_ms: i64| written_ms <= at_ms.saturating_add(CLOCK_SKEW_MS);

        let among_dropped = facts
            .dropped
            .offsets
            .get(&lag.partition)
            .is_some_and(|&highest| seen.record.offset <= highest);
        let letter_may_be_gone =
            dead_letters.complete_since_ms > 0 && written_by(dead_letters.complete_since_ms);
        if letter_may_be_gone
            || (among_dropped && (*whole_history || written_by(facts.dropped.at_ms)))
        {
            return false;
        }
        if *whole_history {
            return true;
        }
        // Such a commit was made on an earlier topic of this name.
        let commit_is_past_the_end = lag.committed > Some(lag.end);
        // Among this topic's own calls, one "before its record" means a wrong clock, not an old topic.
        let clock_is_wrong = seen
            .accepted_too_early_ms
            .is_some_and(|at_ms| at_ms >= self.first_call_ms);
        if commit_is_past_the_end || clock_is_wrong {
            return false;
        }
        if seen.was_called() {
            return true;
        }

        // No call at all. It was skipped, unless the group began later or does not call this service.
        let group_had_begun = place.after_a_call || !written_by(self.first_call_ms);
        let missed_in_downtime = facts.last_downtime_ms.is_some_and(|(from_ms, until_ms)| {
            let group_still_calls = self.last_call_ms >= until_ms;
            !place.after_unknown
                && written_ms <= until_ms
                && (group_still_calls || written_ms >= from_ms - CLOCK_SKEW_MS)
        });
        !written_by(facts.started_at_ms)
            && group_had_begun
            && (place.before_a_call || missed_in_downtime)
    }
}
