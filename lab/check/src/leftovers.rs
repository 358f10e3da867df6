//! Why a trial ended before everything was delivered and committed.

use std::collections::{BTreeMap, BTreeSet};

use mock_service::api::{CallOutcome, RecordCalls, RecordId};
use player::Recording;
use player::scenario::Measure::{Crashes, Evictions, Held, Lag, Members, Rewinds};
use player::scenario::{Step, Test};

use crate::suspicion::{NOT_EXERCISED, Suspicion};

const REJECTED: CallOutcome = CallOutcome::Failed(422);
/// What happened this shortly before the end was still going on.
const RECENT_MS: i64 = 10_000;

pub(crate) fn topics(places: &BTreeMap<RecordId, String>) -> String {
    let names = BTreeSet::from_iter(places.values().map(String::as_str));
    format!("They are in {}.", Vec::from_iter(names).join(", "))
}

/// Says which of `records` are odd, and how.
pub(crate) fn oddities(run: &Recording, records: &BTreeSet<RecordId>) -> String {
    let odd = (run.seen.account.odd.iter()).filter(|(record, _)| records.contains(record));
    Vec::from_iter(odd.map(|(record, odd)| format!("{record} is {odd}."))).join(" ")
}

/// Whether the program's own timeout is why these never got through.
fn always_hangs_up(run: &Recording, pending: &BTreeSet<RecordId>) -> bool {
    let called = pending.iter().filter_map(|record| run.calls.get(record));
    let outcomes = Vec::from_iter(called.clone().flat_map(|it| &it.calls).map(|it| it.outcome));
    let has_retried = called.clone().any(|it| it.attempts > 2);
    has_retried && outcomes.iter().all(|&it| it == CallOutcome::Abandoned)
}

/// The hard records that hold others up.
fn blocking(run: &Recording, pending: &BTreeSet<RecordId>) -> BTreeSet<RecordId> {
    let is_first = |record: &RecordId| {
        pending.iter().find(|it| it.partition == record.partition) == Some(record)
    };
    // In one request with its neighbours, a poison record holds up those before it too.
    let is_blocking = |record: &RecordId| match run.poison.contains(record) {
        true => is_first(record) || last_outcome(run, record) == Some(REJECTED),
        false => is_first(record) && run.seen.account.odd.contains_key(record),
    };
    pending.iter().copied().filter(is_blocking).collect()
}

fn last_outcome(run: &Recording, record: &RecordId) -> Option<CallOutcome> {
    Some(run.calls.get(record)?.calls.last()?.outcome)
}

fn blocked(
    run: &Recording,
    blocking: BTreeSet<RecordId>,
    pending: &BTreeSet<RecordId>,
) -> Suspicion {
    let called = blocking.iter().filter_map(|it| run.calls.get(it));
    let calls: u32 = called.map(|it| it.attempts).sum();
    let (odd, others) = (oddities(run, &blocking), pending - &blocking);
    let waiting = others.len();
    let mut evidence =
        format!("{odd} It made {calls} calls for it, and {waiting} other records still wait.");
    let rejected = others
        .iter()
        .filter(|it| last_outcome(run, it) == Some(REJECTED));
    if let rejected @ 1.. = rejected.count() {
        evidence += &format!(
            " {rejected} of them share its request, and are rejected with it: split a rejected batch."
        );
    }
    Suspicion::new("blocked").of(blocking).with(evidence.trim())
}

/// What the calls show of a program that has not finished `pending`: the cause and its evidence.
fn why_pending(run: &Recording, pending: &BTreeSet<RecordId>) -> (&'static str, String) {
    let is_recent = |at_ms: i64| run.ended_at_ms - at_ms < RECENT_MS;
    let is_news = |it: &RecordCalls| {
        let first = it.calls.iter().find(|call| call.outcome.is_accepted());
        first.is_some_and(|call| is_recent(call.at_ms))
    };
    let active = run.calls.values().filter(|it| is_recent(it.changed_at_ms));
    let repeated = active.clone().max_by_key(|it| it.accepted);
    let waiting = run.calls.values().filter(|it| pending.contains(&it.record));
    let latest = waiting.max_by_key(|it| it.changed_at_ms);
    if let Some(it) = repeated.filter(|it| it.accepted > 2) {
        let evidence = format!("{} was delivered {} times.", it.record, it.accepted);
        ("unfinished/restarts", evidence)
    } else if active.clone().any(is_news) {
        ("unfinished/slow", String::new())
    } else if let Some(it) = latest {
        let (calls, record) = (it.attempts, it.record);
        let ago = (run.ended_at_ms - it.changed_at_ms).max(0) / 1000;
        let evidence =
            format!("It made {calls} calls for {record}, the last {ago}s before the end.");
        match is_recent(it.changed_at_ms) {
            true => ("unfinished/failing", evidence),
            false => ("unfinished/stopped", evidence),
        }
    } else {
        ("unfinished/never-sent", String::new())
    }
}

pub(crate) fn what_is_left(run: &Recording) -> Vec<Suspicion> {
    let (counts, account, partitions) = (&run.counts, &run.seen.account, &run.audit.partitions);
    let waiting = BTreeSet::from_iter(account.waiting.keys().copied());
    let pending = &run.audit.verdict.pending - &waiting;
    let (blocking, mut evidence) = (blocking(run, &pending), String::new());
    let awaited = match &run.stalled {
        Some((Step::Wait(condition), _)) => condition.0.first(),
        _ => None,
    };
    let lags = || partitions.iter().map(|it| it.lag);
    let cause = if counts[Crashes] > 0 {
        "unfinished/interrupted"
    } else if !blocking.is_empty() {
        "blocked"
    } else if matches!(
        awaited,
        Some(Test::Count(Members | Held, _) | Test::Stable | Test::Rises(_))
    ) {
        NOT_EXERCISED
    } else if counts[Evictions] > 0 && counts[Lag] > 0 {
        "unfinished/interrupted"
    } else if always_hangs_up(run, &pending) {
        "not-exercised/timeout"
    } else if !pending.is_empty() {
        let cause;
        (cause, evidence) = why_pending(run, &pending);
        cause
    } else if counts[Rewinds] > 0 {
        "unfinished/rewound"
    } else if partitions.iter().all(|it| it.committed < Some(1)) {
        "unfinished/no-commit"
    } else if lags().all(|lag| lag == 1) {
        "unfinished/one-short"
    } else {
        "unfinished/late-commit"
    };
    let only_waits = !waiting.is_empty() && awaited == Some(&Test::Done);
    let mut left = Vec::new();
    if cause == "blocked" {
        left.push(blocked(run, blocking, &pending));
    } else if counts[Lag] > 0 || !pending.is_empty() || (run.stalled.is_some() && !only_waits) {
        left.push(match cause == NOT_EXERCISED || pending.is_empty() {
            true => Suspicion::new(cause),
            false => Suspicion::new(cause).of(pending).with(evidence),
        });
    }
    left.push(
        Suspicion::new("waiting")
            .of(waiting)
            .with(topics(&account.waiting)),
    );
    left
}
