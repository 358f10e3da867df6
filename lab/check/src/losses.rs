//! Sorts the lost records by what the ledger and the topics show of each.

use std::collections::{BTreeMap, BTreeSet};

use mock_service::api::{CallOutcome, RecordId};
use player::Recording;

use crate::suspicion::Suspicion;

pub(crate) fn explain(run: &Recording) -> Vec<Suspicion> {
    let (account, poison) = (&run.seen.account, &run.poison);
    let mut groups = BTreeMap::<&str, (BTreeSet<RecordId>, String)>::new();
    for &record in &run.audit.verdict.lost {
        let calls = run.calls.get(&record);
        let last = calls
            .and_then(|it| it.calls.last())
            .map(|call| call.outcome);
        let attempts = calls.map_or(0, |it| it.attempts);
        let after = |how: &str| format!("Call {attempts} for {record} was its last, and {how}.");
        let (cause, evidence) = match (last, account.retried.get(&record)) {
            _ if account.backlog.contains(&record) => ("lost/at-latest", String::new()),
            (Some(_), None) if poison.contains(&record) => ("lost/poison", after("got 422")),
            (_, Some(topic)) => ("lost/retried", format!("{record} was last in {topic}.")),
            (Some(CallOutcome::Failed(status)), _) => {
                ("lost/gave-up", after(&format!("got {status}")))
            }
            (Some(CallOutcome::Disconnected), _) => ("lost/gave-up", after("was cut off")),
            (Some(CallOutcome::Abandoned), _) => ("lost/abandoned", after("was never answered")),
            (Some(_), _) => ("lost/not-stored", String::new()),
            (None, _) if run.audit.calls == 0 => ("lost/not-stored", String::new()),
            (None, _) => ("lost/never-sent", String::new()),
        };
        let (records, _) = groups.entry(cause).or_insert((BTreeSet::new(), evidence));
        records.insert(record);
    }
    let suspicions = (groups.into_iter())
        .map(|(cause, (records, evidence))| Suspicion::new(cause).of(records).with(evidence));
    suspicions.collect()
}
