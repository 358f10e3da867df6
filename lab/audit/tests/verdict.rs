//! The verdict on made-up histories, against the definitions written out plainly.

use std::collections::BTreeSet;
use std::sync::Arc;

use audit::{
    DeadLetters, Evidence, KeptVerdict, LedgerCopy, PartitionLag, Record, Records, Span, Verdict,
    judge, lags,
};
use mock_service::api::{Call, CallOutcome, RecordCalls, RecordId};
use proptest::prelude::*;

const FAILED: CallOutcome = CallOutcome::Failed(500);
const OK: CallOutcome = CallOutcome::Accepted;

/// Two partitions. The record at offset N is written at `written(N)`, and the ledger began at 0.
#[derive(Debug, Clone, Default)]
struct History {
    records: Records,
    commits: [i64; 2],
    ledger: LedgerCopy,
    dead_letters: DeadLetters,
    calls: u64,
}

fn written(offset: i64) -> i64 {
    100_000 + offset * 10_000
}

fn ids(offsets: impl IntoIterator<Item = i64>) -> BTreeSet<RecordId> {
    offsets
        .into_iter()
        .map(|offset| RecordId::new(0, offset))
        .collect()
}

impl History {
    /// Partition 0 with these keys, all committed, and no calls yet.
    fn of(keys: &[Option<u64>]) -> Self {
        let record = |(offset, &key_hash)| Record {
            key_hash,
            content_hash: 7,
            ..Record::at(offset, written(offset))
        };
        Self {
            records: [(0, (0..).zip(keys).map(record).collect())].into(),
            commits: [keys.len() as i64, 0],
            ..Self::default()
        }
    }

    /// Ten committed records of one key, with one accepted call for each of `offsets`, in that order.
    fn delivering(offsets: impl IntoIterator<Item = i64>) -> Self {
        let mut history = Self::of(&[Some(1); 10]);
        offsets
            .into_iter()
            .for_each(|offset| history.call(offset, OK));
        history
    }

    fn change(&mut self, record: RecordId, change: impl FnOnce(&mut RecordCalls)) {
        let old = self.ledger.records.get(record);
        let mut entry = RecordCalls {
            record,
            ..old
                .map(|old| old.unpack(record.partition))
                .unwrap_or_default()
        };
        change(&mut entry);
        self.ledger.records.insert(entry);
    }

    fn call_at(&mut self, record: RecordId, outcome: CallOutcome, at_ms: i64) {
        self.calls += 1;
        let call = Call {
            attempt: 1,
            at_ms,
            version: self.calls,
            outcome,
        };
        self.change(record, |entry| entry.calls.push(call));
    }

    fn call(&mut self, offset: i64, outcome: CallOutcome) {
        self.call_at(RecordId::new(0, offset), outcome, written(offset) + 5);
    }

    fn lags(&self) -> Vec<PartitionLag> {
        let spans = self.records.iter().map(|(&partition, records)| {
            (
                partition,
                Span {
                    start: 0,
                    end: records.len() as i64,
                },
            )
        });
        lags(&spans.collect(), &(0..).zip(self.commits).collect())
    }

    fn judge(&self, whole_history: bool) -> Verdict {
        judge(&Evidence {
            partitions: &self.lags(),
            records: &self.records,
            dead_letters: &self.dead_letters,
            ledger: &self.ledger,
            whole_history,
        })
    }

    #[track_caller]
    fn assert_lost_and_unknown(
        &self,
        lost: impl IntoIterator<Item = i64>,
        unknown: impl IntoIterator<Item = i64>,
    ) {
        let verdict = self.judge(false);
        assert_eq!((verdict.lost, verdict.unknown), (ids(lost), ids(unknown)));
    }
}

#[test]
fn one_planted_loss_duplicate_and_reordering_are_each_found() {
    let clean = Verdict {
        records: 10,
        delivered: ids(0..10),
        ..Verdict::default()
    };
    assert_eq!(History::delivering(0..10).judge(false), clean);
    let planted = History::delivering([0, 1, 3, 4, 4, 5, 7, 6, 8, 9]).judge(false);
    let delivered = &clean.delivered - &ids([2]);
    assert_eq!(
        planted,
        Verdict {
            delivered,
            lost: ids([2]),
            duplicated: ids([4]),
            reordered: ids([6]),
            ..clean
        }
    );
}

#[test]
fn a_dead_letter_record_without_headers_accounts_for_one_undelivered_record() {
    let mut history = History::delivering([0, 1, 3, 5, 7, 8, 9]);
    history
        .dead_letters
        .records
        .insert(RecordId::new(0, 2), None);
    history.dead_letters.by_content = [(7, 1), (8, 5)].into();
    let verdict = history.judge(true);
    assert_eq!(
        (verdict.dead_lettered, verdict.lost),
        (ids([2, 4]), ids([6]))
    );
}

#[test]
fn a_group_that_never_calls_is_unknown_unless_it_is_known_to_call() {
    History::delivering([]).assert_lost_and_unknown([], 0..10);
    assert_eq!(History::delivering([]).judge(true).lost, ids(0..10));
}

#[test]
fn records_before_the_groups_start_or_after_its_last_call_are_unknown() {
    History::delivering([4, 6]).assert_lost_and_unknown([5], [0, 1, 2, 3, 7, 8, 9]);
}

#[test]
fn gaps_from_before_the_ledgers_start_are_unknown() {
    let mut history = History::delivering([0, 6, 8, 9]);
    history.ledger.facts.started_at_ms = written(5);
    history.assert_lost_and_unknown([7], 1..6);
    // It may have been delivered before, however it fares when it is read again.
    history.call_at(RecordId::new(0, 4), FAILED, written(6));
    history.assert_lost_and_unknown([7], 1..6);
}

#[test]
fn a_dead_letter_record_that_names_no_group_leaves_its_record_unknown() {
    let mut history = History::delivering([0, 1, 3, 5, 6, 7, 8, 9]);
    history.dead_letters.unclaimed_records = ids([2]);
    history.assert_lost_and_unknown([4], [2]);
    history.dead_letters.unclaimed_contents = [7].into();
    history.assert_lost_and_unknown([], [2, 4]);
}

#[test]
fn a_restart_of_the_service_at_the_end_of_a_simulation_accuses_nobody() {
    let mut history = History::delivering([0, 1, 8, 9]);
    history.ledger.facts.downtimes_ms = vec![(written(7) + 9, written(8) - 9)];
    history.assert_lost_and_unknown([], 2..8);
}

#[test]
fn what_was_skipped_while_the_service_was_away_is_lost() {
    let mut history = History::delivering(0..4);
    history.ledger.facts.downtimes_ms = vec![(written(3) + 9, written(7) + 9)];
    history.assert_lost_and_unknown(4..8, 8..10);
    // But not by a group that had stopped calling before.
    history.ledger.records.remove(RecordId::new(0, 3));
    history.ledger.records.remove(RecordId::new(0, 2));
    history.assert_lost_and_unknown([], 2..10);
}

#[test]
fn a_long_gap_is_lost_if_the_service_was_away_and_unknown_if_the_group_simulated() {
    let mut history = History::delivering([0, 1, 8, 9]);
    history.ledger.facts.downtimes_ms = vec![(written(9) + 9, written(12))];
    history.assert_lost_and_unknown([], 2..8);
    history
        .ledger
        .facts
        .downtimes_ms
        .insert(0, (written(1) + 9, written(7) + 9));
    history.assert_lost_and_unknown(2..8, []);
}

#[test]
fn what_a_bound_dropped_is_unknown_even_with_the_whole_history() {
    let mut history = History::delivering([0, 5, 7, 8, 9]);
    history.ledger.facts.dropped.offsets.insert(0, 4);
    history.ledger.facts.dropped.at_ms = written(9);
    history.assert_lost_and_unknown([6], 1..5);
    assert_eq!(history.judge(true).unknown, ids(1..5));
    history.dead_letters.complete_since_ms = written(6);
    history.assert_lost_and_unknown([], [1, 2, 3, 4, 6]);
}

#[test]
fn a_later_loss_says_nothing_of_a_record_whose_dead_letter_record_may_be_gone() {
    let mut history = History::delivering([0, 2, 3, 4, 5, 6, 8, 9]);
    history.call(1, FAILED);
    history.call(7, FAILED);
    history.dead_letters.complete_since_ms = written(5);
    history.assert_lost_and_unknown([7], [1]);
}

#[test]
fn the_history_of_an_earlier_topic_of_the_same_name_does_not_count() {
    let mut history = History::of(&[Some(1); 6]);
    (0..6).for_each(|offset| history.call_at(RecordId::new(0, offset), OK, 50));
    history.ledger.facts.dropped.offsets.insert(0, 99);
    history
        .dead_letters
        .records
        .insert(RecordId::new(0, 3), Some(40));
    history.assert_lost_and_unknown([], 0..6);
    [(2, OK), (3, FAILED), (5, OK)]
        .into_iter()
        .for_each(|(offset, outcome)| history.call(offset, outcome));
    let expected = Verdict {
        records: 6,
        delivered: ids([2, 5]),
        lost: ids([3, 4]),
        unknown: ids([0, 1]),
        ..Verdict::default()
    };
    assert_eq!(history.judge(false), expected);
    history.commits[0] = 500;
    history.assert_lost_and_unknown([], [0, 1, 3, 4]);
}

#[test]
fn a_clock_that_ran_ahead_unseen_is_no_loss() {
    let mut history = History::delivering(0..10);
    history.records.get_mut(&0).unwrap()[4] = Record::at(4, i64::MAX);
    history.assert_lost_and_unknown([], [4]);
}

prop_compose! {
    fn record_id()(partition in 0..2, offset in 0..8_i64) -> RecordId {
        RecordId::new(partition, offset)
    }
}

prop_compose! {
    fn any_history()(
        keys in prop::collection::vec(prop::option::of(0..3_u64), 8),
        commits in [0..=8_i64, 0..=8_i64],
        calls in prop::collection::vec((record_id(), prop::sample::select(vec![OK, FAILED, CallOutcome::Unanswered, CallOutcome::Abandoned])), 0..30),
        in_flight in prop::collection::vec(record_id(), 0..3),
        dead_letters in prop::collection::vec(record_id(), 0..3),
    ) -> History {
        let mut history = History { commits, ..History::of(&keys) };
        history.records.insert(1, history.records[&0].clone());
        calls.into_iter().for_each(|(record, outcome)| history.call_at(record, outcome, written(9)));
        in_flight.into_iter().for_each(|record| history.change(record, |entry| entry.in_flight = 1));
        history.dead_letters.records = dead_letters.into_iter().map(|record| (record, None)).collect();
        history
    }
}

proptest! {
    #[test]
    fn every_word_means_what_it_is_defined_to(history in any_history()) {
        let verdict = history.judge(true);
        let accepts = |id| -> Vec<u64> {
            let calls = history.ledger.records.get(id).into_iter().flat_map(|entry| entry.calls());
            calls.filter(|call| call.outcome.is_accepted()).map(|call| call.version).collect()
        };
        for (&partition, records) in &history.records {
            for record in records {
                let id = RecordId::new(partition, record.offset);
                let done = !accepts(id).is_empty() || history.dead_letters.records.contains_key(&id);
                let in_flight = history.ledger.records.get(id).is_some_and(|entry| entry.is_in_flight());
                let lost = !done && !in_flight && id.offset < history.commits[partition as usize];
                let overtaken = records.iter().any(|later| {
                    let firsts = accepts(RecordId::new(partition, later.offset)).first().copied().zip(accepts(id).first().copied());
                    later.offset > id.offset && later.key_hash.is_some() && later.key_hash == record.key_hash && firsts.is_some_and(|(theirs, ours)| theirs < ours)
                });
                prop_assert_eq!(verdict.delivered.contains(&id), !accepts(id).is_empty());
                prop_assert_eq!(verdict.duplicated.contains(&id), accepts(id).len() > 1);
                prop_assert_eq!(verdict.dead_lettered.contains(&id), history.dead_letters.records.contains_key(&id));
                prop_assert_eq!(verdict.reordered.contains(&id), overtaken);
                prop_assert_eq!(verdict.lost.contains(&id), lost);
                prop_assert_eq!(verdict.pending.contains(&id), !done && !lost);
            }
        }
        prop_assert!(verdict.unknown.is_empty());
    }

    #[test]
    fn a_kept_verdict_equals_a_new_one_and_judges_nothing_twice(
        steps in prop::collection::vec((0..5, record_id(), 0..12_i64), 1..30),
    ) {
        let mut history = History::of(&[Some(1); 8]);
        history.records.insert(1, history.records[&0].clone());
        let (mut kept, mut dead_letters) = (KeptVerdict::default(), Arc::default());
        let shared = (history.records.iter()).map(|(&id, records)| (id, Arc::new(records.clone()))).collect();
        for (kind, record, time) in steps {
            match kind {
                0 => history.commits[record.partition as usize] = record.offset + 1,
                1 => history.call_at(record, OK, written(time)),
                2 => history.call_at(record, FAILED, written(time)),
                3 => history.ledger.facts.downtimes_ms.push((written(time), written(time + 2))),
                _ => {
                    history.dead_letters.records.insert(record, None);
                    dead_letters = Arc::new(history.dead_letters.clone());
                }
            }
            let mut update = || kept.update(&history.lags(), (&history.records, &shared), &dead_letters, &history.ledger);
            update();
            prop_assert_eq!(update(), 0);
            let whole = history.judge(false);
            for id in (0..16).map(|index| RecordId::new(index % 2, i64::from(index / 2))) {
                prop_assert_eq!(kept.partition(id.partition).unwrap().fate(id), whole.fate(id));
            }
        }
    }

    #[test]
    fn knowing_less_only_turns_lost_into_unknown(history in any_history()) {
        let (known, unsure) = (history.judge(true), history.judge(false));
        prop_assert_eq!(Verdict { lost: &unsure.lost | &unsure.unknown, unknown: BTreeSet::new(), ..unsure }, known);
    }

    #[test]
    fn a_ledger_that_drops_records_accuses_nobody_anew(history in any_history(), dropped in prop::collection::vec(record_id(), 0..6), whole: bool) {
        let mut bounded = history.clone();
        for id in dropped {
            bounded.ledger.records.remove(id);
            let highest = bounded.ledger.facts.dropped.offsets.entry(id.partition).or_default();
            *highest = id.offset.max(*highest);
            bounded.ledger.facts.dropped.at_ms = written(9);
        }
        prop_assert!(bounded.judge(whole).lost.is_subset(&history.judge(true).lost));
    }
}
