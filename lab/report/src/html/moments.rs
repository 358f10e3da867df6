//! The moments of a run that matter, each in a sentence. Pure.

use std::collections::{BTreeMap, BTreeSet};

use check::Finding;
use mock_service::api::{CallOutcome, RecordId};
use player::Recording;
use player::event::{Call, Change, Event, Mark, ProcessState};
use serde::Serialize;

const END: &str = "end";

#[derive(Debug, Serialize)]
pub(super) struct Moment {
    /// What a link calls it.
    pub(super) name: String,
    at_ms: i64,
    pub(super) sentence: String,
    /// The record to look at.
    record: Option<RecordId>,
}

/// The first of each kind, in the order of time. The last one is the end.
pub(super) fn of(run: &Recording) -> Vec<Moment> {
    with_evidence(run, &[]).0
}

/// The same with a moment for each finding's own records, and for each finding its moment's name.
pub(super) fn with_evidence(run: &Recording, findings: &[Finding]) -> (Vec<Moment>, Vec<String>) {
    let (story, verdict) = (Story(&run.events), &run.audit.verdict);
    let (mut moments, mut evidence) = (Vec::<Moment>::new(), Vec::new());
    for found in findings {
        let moment = story
            .first(found.finding, &found.records)
            .map(|mut moment| {
                if evidence.contains(&moment.name) {
                    moment.name += &format!("-{}", evidence.len() + 1);
                }
                moment
            });
        evidence.push(moment.as_ref().map_or(END, |it| &it.name).to_owned());
        moments.extend(moment);
    }
    let none = &BTreeSet::new();
    for (name, records) in [
        ("lost", &verdict.lost),
        ("duplicated", &verdict.duplicated),
        ("reordered", &verdict.reordered),
        ("dead-lettered", &verdict.dead_lettered),
        ("unfinished", &verdict.pending),
        ("recovered", &verdict.delivered),
        ("evicted", none),
        ("read-again", none),
        ("crashed", none),
        ("rewound", none),
        ("rebalanced", none),
    ] {
        if !evidence.iter().any(|it| it == name) {
            moments.extend(story.first(name, records));
        }
    }
    moments.sort_by_key(|moment| moment.at_ms);
    moments.push(Moment {
        name: END.to_owned(),
        at_ms: run.events.last().map_or(0, |event| event.at_ms),
        sentence: ending(run),
        record: None,
    });
    (moments, evidence)
}

fn ending(run: &Recording) -> String {
    let verdict = &run.audit.verdict;
    let mut text = format!(
        "The run ends with {} of {} records delivered",
        verdict.delivered.len(),
        verdict.records
    );
    for (records, word) in [
        (&verdict.lost, "lost"),
        (&verdict.pending, "still waiting"),
        (&verdict.dead_lettered, "dead-lettered"),
        (&verdict.duplicated, "repeated"),
        (&verdict.reordered, "out of order"),
        (&verdict.unknown, "unknown"),
    ] {
        if !records.is_empty() {
            text += &format!(", {} {word}", records.len());
        }
    }
    format!("{text}. The lag is {}.", run.audit.lag())
}

fn place(record: RecordId) -> String {
    format!("offset {} of partition {}", record.offset, record.partition)
}

/// A time, a sentence, and the record that it is about.
type Found = Option<(i64, String, Option<RecordId>)>;

#[derive(Clone, Copy)]
struct Story<'a>(&'a [Event]);

impl<'a> Story<'a> {
    /// When what `name` says first happened, to one of `records` if it is about records. The names
    /// are those of `check`'s findings, with some more.
    fn first(self, name: &str, records: &BTreeSet<RecordId>) -> Option<Moment> {
        let marked = |mark, what: &str| self.marked(mark, records, what);
        let (at_ms, sentence, record) = match name {
            "lost" | "skipped" | "starts-at-latest" | "unknown" => self.passed(name, records),
            "duplicated" => marked(Mark::Duplicated, "is delivered again"),
            "reordered" => marked(
                Mark::Reordered,
                "is delivered after a later one with the same key",
            ),
            "dead-lettered" => marked(Mark::DeadLettered, "is now in the dead-letter topic"),
            "unfinished" | "blocked" | "waiting" => self.unfinished(records),
            "ignored-retry-after" => self.hasty(records),
            "recovered" => self.recovered(records),
            "evicted" => self.evicted(),
            "read-again" => self.read_again(),
            "rewound" => self.rewound(),
            "rebalanced" => self.rebalanced(),
            "crashed" => self.process(ProcessState::Crashed, "crashes: nobody asked it to exit"),
            "ignored-sigterm" => self.process(
                ProcessState::IgnoredSigterm,
                "still runs long after SIGTERM, and is killed",
            ),
            _ => None,
        }?;
        Some(Moment {
            name: name.to_owned(),
            at_ms,
            sentence,
            record,
        })
    }

    fn changes(self) -> impl DoubleEndedIterator<Item = (i64, &'a Change)> {
        self.0.iter().map(|event| (event.at_ms, &event.change))
    }

    fn calls(self) -> impl DoubleEndedIterator<Item = (i64, &'a Call)> {
        self.changes().filter_map(|(at_ms, change)| match change {
            Change::Call(call) => Some((at_ms, call)),
            _ => None,
        })
    }

    fn commits(self) -> impl Iterator<Item = (i64, RecordId)> {
        self.changes().filter_map(|(at_ms, change)| match change {
            Change::Commit(commit) => Some((at_ms, *commit)),
            _ => None,
        })
    }

    fn passed(self, name: &str, records: &BTreeSet<RecordId>) -> Found {
        let (at_ms, record) = self.commits().find_map(|(at_ms, commit)| {
            let mut passed = records.range(RecordId::new(commit.partition, i64::MIN)..commit);
            Some((at_ms, *passed.next()?))
        })?;
        let calls = Vec::from_iter(self.calls().filter(|(_, call)| call.record() == record));
        let was_refused = !calls.is_empty() && calls.iter().all(|it| !it.1.outcome.is_accepted());
        let is_running = (calls.iter())
            .any(|(ended_ms, it)| (ended_ms - it.took_ms..*ended_ms).contains(&at_ms));
        let why = match name {
            "unknown" => "and nothing shows what became of it",
            _ if is_running => "while its call is still running",
            _ if was_refused => "which the service never accepted",
            _ => "which was never delivered",
        };
        let sentence = format!("The commit passes {}, {why}.", place(record));
        Some((at_ms, sentence, Some(record)))
    }

    fn marked(self, wanted: Mark, records: &BTreeSet<RecordId>, what: &str) -> Found {
        self.changes().find_map(|(at_ms, change)| match *change {
            Change::Mark { record, mark } if mark == wanted && records.contains(&record) => {
                let sentence = format!("The record at {} {what}.", place(record));
                Some((at_ms, sentence, Some(record)))
            }
            _ => None,
        })
    }

    /// The last call for any of them, or else the end.
    fn unfinished(self, records: &BTreeSet<RecordId>) -> Found {
        let (at_ms, record, how) = match self
            .calls()
            .rfind(|(_, call)| records.contains(&call.record()))
        {
            Some((at_ms, call)) => (
                at_ms,
                call.record(),
                format!("after call {} for it", call.attempt),
            ),
            None => (
                self.0.last()?.at_ms,
                *records.first()?,
                "with no call for it".to_owned(),
            ),
        };
        let sentence = format!(
            "The record at {} is still unfinished, {how}.",
            place(record)
        );
        Some((at_ms, sentence, Some(record)))
    }

    /// Each call for one of `records` that follows another, with that one.
    fn retries(
        self,
        records: &'a BTreeSet<RecordId>,
    ) -> impl Iterator<Item = [(i64, &'a Call); 2]> {
        let mut last = BTreeMap::new();
        let calls = self
            .calls()
            .filter(|(_, call)| records.contains(&call.record()));
        calls.filter_map(move |it| Some([last.insert(it.1.record(), it)?, it]))
    }

    fn hasty(self, records: &'a BTreeSet<RecordId>) -> Found {
        let throttled = (self.retries(records))
            .filter(|[(_, before), _]| before.outcome == CallOutcome::Failed(429));
        let [(refused_ms, _), (at_ms, call)] =
            throttled.min_by_key(|[before, it]| it.0 - before.0)?;
        let (record, waited_ms) = (call.record(), at_ms - call.took_ms - refused_ms);
        let sentence = format!(
            "The call for {} comes {} ms after a 429 that asked for a longer wait.",
            place(record),
            waited_ms.max(0)
        );
        Some((at_ms, sentence, Some(record)))
    }

    fn recovered(self, records: &'a BTreeSet<RecordId>) -> Found {
        let [_, (at_ms, call)] = (self.retries(records))
            .find(|[before, it]| !before.1.outcome.is_accepted() && it.1.outcome.is_accepted())?;
        let (record, attempt) = (call.record(), call.attempt);
        let sentence = format!(
            "A retry succeeds: the service accepts {} at call {attempt}.",
            place(record)
        );
        Some((at_ms, sentence, Some(record)))
    }

    fn process(self, wanted: ProcessState, what: &str) -> Found {
        self.changes().find_map(|(at_ms, change)| match change {
            Change::Process { member, state } if *state == wanted => {
                Some((at_ms, format!("Member {member} {what}."), None))
            }
            _ => None,
        })
    }

    fn evicted(self) -> Found {
        let (at_ms, client_id) = self.changes().find_map(|(at_ms, change)| match change {
            Change::Eviction { client_id } => Some((at_ms, client_id.as_ref())),
            _ => None,
        })?;
        // The user's program has client ids of its own, which do not say which instance it is.
        let is_process = |id: &&String| {
            (self.changes())
                .any(|it| matches!(it.1, Change::Process { member, .. } if member == *id))
        };
        let who = (client_id.filter(is_process))
            .map_or("A member".to_owned(), |it| format!("Member {it}"));
        let sentence =
            format!("{who} is evicted: it is out of the group, though its process runs on.");
        Some((at_ms, sentence, None))
    }

    /// The first call in the next member's time for a record that the evicted one had called for.
    fn read_again(self) -> Found {
        let (evicted_ms, ..) = self.evicted()?;
        let (back_ms, _) = self.changes().find(|(at_ms, change)| {
            *at_ms >= evicted_ms
                && matches!(change, Change::Group { members, is_rebalancing: false } if !members.is_empty())
        })?;
        let before = self.calls().take_while(|(at_ms, _)| *at_ms < evicted_ms);
        let called = BTreeSet::from_iter(before.map(|(_, call)| call.record()));
        let (at_ms, call) = (self.calls()).find(|(at_ms, call)| {
            at_ms - call.took_ms >= back_ms && called.contains(&call.record())
        })?;
        let (record, attempt) = (call.record(), call.attempt);
        let sentence = format!(
            "After the eviction the group is at {} again: this is call {attempt} for it.",
            place(record)
        );
        Some((at_ms, sentence, Some(record)))
    }

    fn rebalanced(self) -> Found {
        self.changes().find_map(|(at_ms, change)| match change {
            Change::Group {
                members,
                is_rebalancing: false,
            } if members.len() > 1 => {
                let sentence = format!(
                    "After a rebalance, {} members share the partitions.",
                    members.len()
                );
                Some((at_ms, sentence, None))
            }
            _ => None,
        })
    }

    fn rewound(self) -> Found {
        let mut commits = BTreeMap::new();
        self.commits().find_map(|(at_ms, commit)| {
            let RecordId { partition, offset } = commit;
            let before = commits
                .insert(partition, offset)
                .filter(|&it| it > offset)?;
            let sentence = format!(
                "The commit of partition {partition} moves back from {before} to {offset}."
            );
            Some((at_ms, sentence, Some(commit)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(offset: i64, outcome: CallOutcome) -> Change {
        Change::Call(Call {
            member: "a".to_owned(),
            partition: 0,
            offset,
            key: None,
            attempt: 1,
            took_ms: 0,
            outcome,
        })
    }

    fn finding(name: &'static str, offsets: &[i64]) -> Finding {
        Finding {
            finding: name,
            fails: true,
            records: offsets.iter().map(|&it| RecordId::new(0, it)).collect(),
            cause: String::new(),
            lesson: String::new(),
            untested: None,
        }
    }

    #[test]
    fn each_finding_has_the_moment_of_its_own_records() {
        let commit = |partition, offset| Change::Commit(RecordId::new(partition, offset));
        let changes = [
            call(3, CallOutcome::Failed(429)),
            call(3, CallOutcome::Failed(503)),
            commit(1, 9),
            commit(0, 3),
            commit(0, 4),
            commit(0, 6),
            commit(0, 2),
        ];
        let run = Recording {
            events: Vec::from_iter(
                (0..)
                    .zip(changes)
                    .map(|(at_ms, change)| Event { at_ms, change }),
            ),
            ..Recording::default()
        };
        let findings = [
            finding("lost", &[3]),
            finding("lost", &[5]),
            finding("ignored-retry-after", &[3]),
            finding("not-exercised", &[]),
        ];
        let (moments, evidence) = with_evidence(&run, &findings);
        assert_eq!(evidence, ["lost", "lost-2", "ignored-retry-after", END]);
        let told = moments
            .iter()
            .map(|it| format!("{} {}", it.at_ms, it.sentence));
        assert_eq!(
            Vec::from_iter(told)[..4],
            [
                "1 The call for offset 3 of partition 0 comes 1 ms after a 429 that asked for a longer wait.",
                "4 The commit passes offset 3 of partition 0, which the service never accepted.",
                "5 The commit passes offset 5 of partition 0, which was never delivered.",
                "6 The commit of partition 0 moves back from 6 to 2.",
            ]
        );
    }
}
