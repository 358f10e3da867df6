//! Turns a run's samples, and the service's line for each call, into events in the order of time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use audit::{Audit, GroupMember, PartitionLag, Verdict};
use broker::elapsed_ms;
use cluster::lock;
use mock_service::api::{Faults, RecordId, now_ms};
use serde::Deserialize;

use crate::event::{Call, Change, Event, Mark, ProcessState};
use crate::scenario::Target;

/// A recording ends after so many, which keeps it small enough for a browser.
pub const MOST_EVENTS: usize = 100_000;

/// Makes the mock service log each call.
pub(crate) const LOG_CALLS: &str = "info,mock_service::service=debug";

#[derive(Clone)]
pub(crate) struct Recorder(Arc<Mutex<Tape>>);

#[derive(Default)]
struct Tape {
    /// The run's start on the clock of [`elapsed_ms`], and on the service's.
    started_ms: i64,
    started_at_service_ms: i64,
    events: Vec<Event>,
    partitions: BTreeMap<i32, PartitionLag>,
    faults: Option<Faults>,
    group: (Vec<GroupMember>, bool),
    /// Since when each record has its marks. One that is taken back, as a loss can be, is forgotten.
    marks: BTreeMap<(Mark, RecordId), i64>,
}

#[derive(Deserialize)]
struct CallLine {
    ended_ms: i64,
    #[serde(flatten)]
    call: Call,
}

fn marked(verdict: &Verdict, mark: Mark) -> &BTreeSet<RecordId> {
    match mark {
        Mark::Delivered => &verdict.delivered,
        Mark::Reordered => &verdict.reordered,
        Mark::Duplicated => &verdict.duplicated,
        Mark::DeadLettered => &verdict.dead_lettered,
        Mark::Lost => &verdict.lost,
        Mark::Unknown => &verdict.unknown,
    }
}

impl Recorder {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Mutex::new(Tape {
            started_ms: elapsed_ms(),
            started_at_service_ms: now_ms(),
            ..Tape::default()
        })))
    }

    pub(crate) fn step(&self, text: &str) {
        lock(&self.0).add_now(Change::Step { text: text.into() });
    }

    pub(crate) fn process(&self, target: &Target, state: ProcessState) {
        if target.is_member() {
            let member = target.to_string();
            lock(&self.0).add_now(Change::Process { member, state });
        }
    }

    /// Takes a line of the mock service's log. Returns whether it was about a call.
    pub(crate) fn call(&self, line: &str) -> bool {
        if let Ok(CallLine { ended_ms, call }) = serde_json::from_str(line) {
            let mut tape = lock(&self.0);
            let at_ms = ended_ms - tape.started_at_service_ms;
            tape.add(at_ms, Change::Call(call));
        }
        line.contains(r#""event":"call""#)
    }

    pub(crate) fn faults(&self, faults: &Faults) {
        let faults = Faults {
            // The service tells the time left, which would be news in every sample.
            outage_ms: faults.outage_ms.filter(|&left| left > 0).map(|_| 1),
            ..faults.clone()
        };
        let mut tape = lock(&self.0);
        if tape.faults.replace(faults.clone()).as_ref() != Some(&faults) {
            tape.add_now(Change::Faults(faults));
        }
    }

    pub(crate) fn group(&self, members: &[GroupMember], is_rebalancing: bool) {
        let (mut tape, mut members) = (lock(&self.0), members.to_vec());
        members.sort_by(|one, other| one.id.cmp(&other.id));
        let group = (members.clone(), is_rebalancing);
        if tape.group != group {
            tape.group = group;
            tape.add_now(Change::Group {
                members,
                is_rebalancing,
            });
        }
    }

    pub(crate) fn audit(&self, audit: &Audit) {
        let mut tape = lock(&self.0);
        let at_ms = elapsed_ms() - tape.started_ms;
        for now in &audit.partitions {
            let (before, place) = (tape.partitions.insert(now.partition, *now), |offset| {
                RecordId::new(now.partition, offset)
            });
            if before.is_none_or(|it| it.end != now.end) {
                tape.add(at_ms, Change::End(place(now.end)));
            }
            if let Some(commit) = now.committed
                && before.is_none_or(|it| it.committed != now.committed)
            {
                tape.add(at_ms, Change::Commit(place(commit)));
            }
        }
        (tape.marks).retain(|(mark, record), _| marked(&audit.verdict, *mark).contains(record));
        use Mark::{DeadLettered, Delivered, Duplicated, Lost, Reordered, Unknown};
        for mark in [
            Delivered,
            Reordered,
            Duplicated,
            DeadLettered,
            Lost,
            Unknown,
        ] {
            for &record in marked(&audit.verdict, mark) {
                if tape.marks.len() >= MOST_EVENTS {
                    return;
                }
                tape.marks.entry((mark, record)).or_insert(at_ms);
            }
        }
    }

    /// `evictions_ms` are on the clock of [`elapsed_ms`]. They come last, since only the end of the
    /// run shows which departures nothing explains.
    pub(crate) fn finish(&self, evictions_ms: &[i64]) -> Vec<Event> {
        let tape = std::mem::take(&mut *lock(&self.0));
        let mut accepted = BTreeMap::<RecordId, Vec<i64>>::new();
        for Event { at_ms, change } in &tape.events {
            if let Change::Call(call) = change
                && call.outcome.is_accepted()
            {
                accepted.entry(call.record()).or_default().push(*at_ms);
            }
        }
        let marks = tape.marks.into_iter().map(|((mark, record), seen_ms)| {
            // A sample shows a delivery late, and the call has its exact time.
            let calls = accepted.get(&record).into_iter().flatten().copied();
            let calls = calls.filter(|&at_ms| at_ms <= seen_ms + 1);
            let at_ms = match mark {
                Mark::Delivered | Mark::Reordered => calls.min(),
                Mark::Duplicated => calls.max(),
                _ => None,
            };
            (at_ms.unwrap_or(seen_ms), Change::Mark { record, mark })
        });
        let evictions = evictions(
            &tape.events,
            evictions_ms.iter().map(|at| at - tape.started_ms),
        );
        let mut events = tape.events;
        events.extend((marks.chain(evictions)).map(|(at_ms, change)| Event { at_ms, change }));
        events.sort_by_key(|event| event.at_ms);
        events.truncate(MOST_EVENTS);
        events
    }
}

/// Each with the time and the member of the sample that showed it.
fn evictions(events: &[Event], times_ms: impl Iterator<Item = i64>) -> Vec<(i64, Change)> {
    let groups = Vec::from_iter(events.iter().filter_map(|event| match &event.change {
        Change::Group { members, .. } => Some((event.at_ms, members)),
        _ => None,
    }));
    let mut named = BTreeSet::new();
    let evictions = times_ms.map(|left_ms| {
        let pair = groups.windows(2).find(|pair| pair[1].0 >= left_ms);
        let seen = pair.and_then(|pair| {
            let ((_, before), (at_ms, after)) = (pair[0], pair[1]);
            let mut gone = (before.iter()).filter(|it| after.iter().all(|stays| stays.id != it.id));
            let member = gone.find(|it| named.insert((at_ms, &it.id)))?;
            Some((at_ms, Some(member.client_id.clone())))
        });
        let (at_ms, client_id) = seen.unwrap_or((left_ms, None));
        (at_ms, Change::Eviction { client_id })
    });
    evictions.collect()
}

impl Tape {
    fn add_now(&mut self, change: Change) {
        self.add(elapsed_ms() - self.started_ms, change);
    }

    fn add(&mut self, at_ms: i64, change: Change) {
        if self.events.len() < MOST_EVENTS {
            self.events.push(Event { at_ms, change });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_that_the_audit_takes_back_is_no_event() {
        let (recorder, record) = (Recorder::new(), RecordId::new(0, 3));
        let mut audit = Audit::default();
        audit.verdict.lost.insert(record);
        recorder.audit(&audit);
        audit.verdict.delivered = std::mem::take(&mut audit.verdict.lost);
        recorder.audit(&audit);
        let changes = recorder.finish(&[]).into_iter().map(|event| event.change);
        let mark = Mark::Delivered;
        assert_eq!(Vec::from_iter(changes), [Change::Mark { record, mark }]);
    }
}
