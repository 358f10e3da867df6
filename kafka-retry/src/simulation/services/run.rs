//! Drives the engine that ships against a case's service, from one event to the next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::time::Duration;

use rdkafka::Timestamp;
use tokio::time::Instant;

use super::case::Case;
use super::ideal::{self, Head, Useful};
use super::service::{Cause, Service};
use crate::block::{Block, Fetched, RecordsBuilder, Source};
use crate::engine::{CallId, CallResult, Engine, Failed, RetryDecision, Work};
use crate::failure::FailureKind;

#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub(super) handled: usize,
    /// For each fault: the healthy records that it cost, and the most that were in flight around it.
    pub(super) faults: Vec<(usize, usize)>,
    pub(super) given_up_for_load: usize,
    pub(super) given_up_by_chance: usize,
    pub(super) most_in_flight: usize,
    pub(super) given_up_early: usize,
    pub(super) settled: Counts,
    pub(super) possible: Useful,
}

#[derive(Debug, Default)]
pub(super) struct Counts {
    pub(super) useful: Useful,
    pub(super) calls: usize,
    /// Calls that began with a record which had been in one before.
    pub(super) repeats: usize,
    pub(super) refused_for_load: usize,
    /// Calls that began with a bad record which had failed many times already.
    pub(super) long_failed: usize,
}

struct Call {
    id: CallId,
    records: Vec<usize>,
    failure: Option<(Cause, FailureKind)>,
}

struct Run<'a> {
    case: &'a Case,
    engine: Engine,
    zero: Instant,
    now: f64,
    heads: Vec<Head>,
    /// By record: its failed calls of any cause, and how many records were handled before those.
    failed_calls: HashMap<usize, (u32, usize)>,
    /// The next record of each key that has room in the engine. The others' records stay in the log.
    unread: BinaryHeap<Reverse<usize>>,
    room: usize,
    waits_for_room: Vec<Option<usize>>,
    in_flight: usize,
    /// The keys whose first unfinished record is a bad one.
    bad_heads: usize,
    outcome: Outcome,
}

pub(super) fn run(case: &Case) -> Outcome {
    let mut run = Run {
        case,
        engine: Engine::new(case.policy(), case.seed),
        zero: Instant::now(),
        now: 0.0,
        heads: (0..case.keys).map(Head::new).collect(),
        failed_calls: HashMap::new(),
        unread: (0..case.keys).map(Reverse).collect(),
        room: (case.batch_size * 2).max(10_000 / case.keys) * case.keys,
        waits_for_room: vec![None; case.keys],
        in_flight: 0,
        bad_heads: (0..case.keys).filter(|it| case.is_bad(*it)).count(),
        outcome: Outcome {
            faults: vec![(0, 0); case.faults.len()],
            ..Outcome::default()
        },
    };
    run.engine.assign(None);
    let (mut service, mut calls) = (Service::new(case), BTreeMap::new());
    let (mut settled_heads, mut no_evidence) = (None, 0.0);
    let end = case.settled_at + case.window;
    while run.now < end {
        if run.now >= case.settled_at && settled_heads.is_none() {
            (settled_heads, run.outcome.settled) = (Some(run.heads.clone()), Counts::default());
        }
        while let Some(entry) = calls
            .first_entry()
            .filter(|it| *it.key() <= (run.now.to_bits(), CallId::MAX))
        {
            run.end(entry.remove());
        }
        let arrival = run.feed();
        let started = run.start(&mut service);
        let has_started = !started.is_empty();
        calls.extend(
            started
                .into_iter()
                .map(|(end, call): (f64, Call)| ((end.to_bits(), call.id), call)),
        );
        if has_started {
            continue;
        }

        let wake = run
            .engine
            .next_wake(run.instant())
            .map(|it| (it - run.zero).as_secs_f64() + 1e-8);
        let answer = calls
            .first_key_value()
            .map(|((end, _), _)| f64::from_bits(*end));
        let settling = settled_heads.is_none().then_some(case.settled_at);
        let next = [arrival, wake, answer, settling]
            .into_iter()
            .flatten()
            .fold(end, f64::min);
        // With a bad record first in every key no call can succeed, and no client has evidence.
        if settled_heads.is_some() && run.bad_heads == case.keys {
            no_evidence += next - run.now;
        }
        run.now = next;
    }
    run.outcome.possible = ideal::useful(
        case,
        settled_heads.unwrap(),
        case.settled_at,
        end - no_evidence,
    );
    run.outcome
}

impl Run<'_> {
    fn instant(&self) -> Instant {
        self.zero + Duration::from_secs_f64(self.now)
    }

    /// Gives the engine the records that have arrived, and says when to look again.
    fn feed(&mut self) -> Option<f64> {
        let case = self.case;
        let arrived = (self.now * case.records_per_second + 1e-6) as usize + 1;
        if self.unread.peek()?.0 < arrived {
            let mut records = RecordsBuilder::default();
            while let Some(&Reverse(record)) = self.unread.peek().filter(|it| it.0 < arrived) {
                self.unread.pop();
                if record + case.keys < self.heads[record % case.keys].record + self.room {
                    self.unread.push(Reverse(record + case.keys));
                } else {
                    self.waits_for_room[record % case.keys] = Some(record + case.keys);
                }
                let fetched = Fetched {
                    offset: record as i64,
                    timestamp: Timestamp::NotAvailable,
                    leader_epoch: 0,
                    key: Some(&(record % case.keys).to_be_bytes()),
                    value: None,
                };
                records.push(fetched, []);
            }
            self.engine.push(
                0,
                Block::new(&Source::new("", 0), self.instant(), records.seal()),
            );
        }
        Some((self.unread.peek()?.0 as f64 / case.records_per_second).max(self.now + 0.002))
    }

    fn start(&mut self, service: &mut Service<'_>) -> Vec<(f64, Call)> {
        let (case, mut work) = (self.case, Work::default());
        self.engine.start(self.instant(), &mut work);
        let mut records = work.records.iter().map(|record| record.offset() as usize);
        let mut started = Vec::new();
        for (id, len) in work.calls {
            let records = Vec::from_iter(records.by_ref().take(len));
            let first = records[0];
            let is_unlucky = case.fails_by_chance(first, self.heads[first % case.keys].failures);
            let (took, failure) = service.call(self.now, is_unlucky);
            let counts = &mut self.outcome.settled;
            let is_long = |(calls, handled): &(u32, usize)| {
                case.is_long(calls / 2) && *handled < self.outcome.handled
            };
            let calls = self.failed_calls.get(&first);
            counts.calls += 1;
            counts.repeats += usize::from(calls.is_some());
            counts.refused_for_load += usize::from(failure.is_some_and(|(cause, kind)| {
                cause == Cause::Load && kind != FailureKind::Permanent
            }));
            counts.long_failed += usize::from(calls.is_some_and(is_long) && case.is_bad(first));
            self.in_flight += len;
            self.outcome.most_in_flight = self.outcome.most_in_flight.max(self.in_flight);
            if let Some((Cause::Fault(index), _)) = failure {
                let most = &mut self.outcome.faults[index].1;
                *most = self.in_flight.max(*most);
            }
            started.push((
                self.now + took,
                Call {
                    id,
                    records,
                    failure,
                },
            ));
        }
        started
    }

    fn end(&mut self, call: Call) {
        let case = self.case;
        self.in_flight -= call.records.len();
        let failed = |kind, delay: Option<f64>| {
            let (delay, message) = (delay.map(Duration::from_secs_f64), String::new());
            Err(Box::new(Failed {
                detail: Default::default(),
                kind,
                delay,
                message,
            }))
        };
        let result = match call.failure {
            Some((_, FailureKind::Timeout)) => CallResult::Whole(failed(case.timeouts_as, None)),
            Some((Cause::Load, kind)) => CallResult::Whole(failed(kind, case.retry_after)),
            Some((_, kind)) => CallResult::Whole(failed(kind, None)),
            None => {
                let answer = |it: &usize| {
                    if case.is_bad(*it) {
                        failed(case.bad_records.2, None)
                    } else {
                        Ok(())
                    }
                };
                CallResult::Each(call.records.iter().map(answer).collect())
            }
        };
        for &record in &call.records {
            let head = &mut self.heads[record % case.keys];
            if head.record != record {
                continue;
            }
            if call.failure.is_none() && !case.is_bad(record) {
                self.outcome.handled += 1;
                self.outcome.settled.useful.healthy += 1;
                self.finish(record);
            } else {
                if matches!(call.failure, None | Some((Cause::Chance, _))) {
                    self.outcome.settled.useful.calls_for_bad +=
                        usize::from(head.fail(case, call.failure.is_some()));
                }
                self.failed_calls
                    .entry(record)
                    .or_insert((0, self.outcome.handled))
                    .0 += 1;
            }
        }

        let mut decisions = Vec::new();
        self.engine
            .report(call.id, result, self.instant(), &mut decisions);
        for decision in decisions {
            let record = match decision {
                RetryDecision::GiveUp { record, .. } => record.offset() as usize,
                RetryDecision::Retry { record, delay, .. } => {
                    let head = &mut self.heads[record.offset() as usize % case.keys];
                    head.due = self.now + delay.as_secs_f64();
                    continue;
                }
            };
            let kind = call.failure.map_or(case.bad_records.2, |(_, kind)| kind);
            let is_spent = case
                .max_attempts
                .is_some_and(|max| self.failed_calls[&record].0 >= max);
            self.outcome.given_up_early += usize::from(kind != FailureKind::Permanent && !is_spent);
            match call.failure.filter(|_| !case.is_bad(record)) {
                Some((Cause::Fault(index), _)) => self.outcome.faults[index].0 += 1,
                // A record that is refused permanently amid successes counts as bad.
                Some((Cause::Load, _)) if kind != FailureKind::Permanent => {
                    self.outcome.given_up_for_load += 1
                }
                Some((cause, _)) => {
                    self.outcome.given_up_by_chance += usize::from(cause == Cause::Chance);
                    self.outcome.settled.useful.healthy += 1;
                }
                None => {}
            }
            self.finish(record);
        }
    }

    fn finish(&mut self, record: usize) {
        let (case, next) = (self.case, record + self.case.keys);
        self.failed_calls.remove(&record);
        (self.unread).extend(self.waits_for_room[record % case.keys].take().map(Reverse));
        self.heads[record % case.keys] = Head::new(next);
        self.bad_heads =
            self.bad_heads + usize::from(case.is_bad(next)) - usize::from(case.is_bad(record));
    }
}
