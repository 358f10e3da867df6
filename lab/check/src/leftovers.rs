//! Why a trial ended before everything was delivered and committed.

use std::collections::{BTreeMap, BTreeSet};

use mock_service::api::{CallOutcome, RecordId};
use player::Recording;
use player::scenario::Measure::{Crashes, Evictions, Held, Lag, Members};
use player::scenario::{Scenario, Step, Test};

use crate::suspicion::{NOT_EXERCISED, Suspicion};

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

pub(crate) fn what_is_left(trial: &Scenario, run: &Recording) -> Vec<Suspicion> {
    let (counts, account, partitions) = (&run.counts, &run.seen.account, &run.audit.partitions);
    let waiting = BTreeSet::from_iter(account.waiting.keys().copied());
    let pending = &run.audit.verdict.pending - &waiting;
    let is_hard =
        |record: &RecordId| trial.poison().contains(record) || account.odd.contains_key(record);
    // Only the first pending record of a partition can be what holds it up.
    let first = |partition| pending.iter().find(|it| it.partition == partition).copied();
    let mut blocking = BTreeSet::from_iter(partitions.iter().filter_map(|it| first(it.partition)));
    blocking.retain(is_hard);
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
        "unfinished/pending"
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
        let calls: u32 = blocking
            .iter()
            .filter_map(|it| Some(run.calls.get(it)?.attempts))
            .sum();
        let (odd, others) = (oddities(run, &blocking), pending.len() - blocking.len());
        let evidence =
            format!("{odd} It made {calls} calls for it, and {others} other records still wait.");
        left.push(Suspicion::new(cause).of(blocking).with(evidence.trim()));
    } else if counts[Lag] > 0 || !pending.is_empty() || (run.stalled.is_some() && !only_waits) {
        left.push(match cause == NOT_EXERCISED || pending.is_empty() {
            true => Suspicion::new(cause),
            false => Suspicion::new(cause).of(pending),
        });
    }
    left.push(
        Suspicion::new("waiting")
            .of(waiting)
            .with(topics(&account.waiting)),
    );
    left
}
