//! What a trial's run shows of the program, and the likely cause of each finding.

use std::collections::BTreeSet;
use std::io::{Read, Seek, SeekFrom};

use common::logging::printable;
use mock_service::api::RecordId;
use serde::Serialize;

use super::trial::Trial;
use crate::lab::RunResult;
use crate::scenario::Measure::{Calls, Crashes, Evictions, Held, Lag, Members, Rewinds};
use crate::scenario::{Step, Test};

pub(super) const NOT_WIRED: &str = "not-wired";

/// What is reported, but fails a trial only on request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Concern {
    #[value(alias = "duplicates")]
    Duplicated,
    #[value(alias = "reordering")]
    Reordered,
    Blocked,
    DeadLettered,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) finding: &'static str,
    pub(super) fails: bool,
    pub(super) records: BTreeSet<RecordId>,
    pub(super) cause: String,
    pub(super) lesson: String,
}

pub(super) fn find(trial: &Trial, run: &RunResult, fail_on: &[Concern]) -> Vec<Finding> {
    let (counts, verdict, none) = (&run.counts, &run.audit.verdict, &BTreeSet::new());
    let describe = |cause: &'static str, records: &BTreeSet<RecordId>, fails| {
        let known = &trial.causes[cause];
        let on_embedded = known.on_embedded.clone().filter(|_| run.was_embedded);
        let evidence = match cause {
            "crashed" | "not-wired/exited" | "not-wired/silent" => Some(last_words(run)),
            "not-wired/bad-key" => {
                (run.ledger.last_bad_key.as_ref()).map(|key| format!("It sent {key:?}."))
            }
            _ => None,
        };
        let sentences = [Some(known.cause.clone()), on_embedded, evidence];
        Finding {
            finding: cause.split_once('/').map_or(cause, |(finding, _)| finding),
            fails,
            records: records.clone(),
            cause: Vec::from_iter(sentences.into_iter().flatten()).join(" "),
            lesson: known.lesson.clone(),
        }
    };
    if run.audit.calls == 0 {
        return vec![describe(why_not_wired(run), none, true)];
    }
    let asked = |concern| fail_on.contains(&concern);
    let some = |cause, records: &BTreeSet<RecordId>, fails| {
        (!records.is_empty()).then(|| describe(cause, records, fails))
    };
    let when = |holds: bool, cause, fails| holds.then(|| describe(cause, none, fails));
    let (poison, crashed) = (trial.poison(), counts[Crashes] > 0);
    let (blocked, healthy) = (&verdict.pending & &poison, &verdict.dead_lettered - &poison);
    let is_unfinished = run.stalled.is_some() || counts[Lag] > 0;
    let findings = [
        some("lost", &verdict.lost, true),
        when(counts[Evictions] > 0, "evicted", true),
        when(crashed, "crashed", true),
        some("blocked", &blocked, asked(Concern::Blocked))
            .or(when(missed_its_fault(run), "not-exercised", true))
            .filter(|_| !crashed)
            .or(is_unfinished.then(|| describe(why_unfinished(run), &verdict.pending, true))),
        some("dead-lettered", &healthy, asked(Concern::DeadLettered)),
        some("unknown", &verdict.unknown, true),
        some(
            "duplicated",
            &verdict.duplicated,
            asked(Concern::Duplicated),
        ),
        some("reordered", &verdict.reordered, asked(Concern::Reordered)),
        when(counts[Rewinds] > 0, "rewound", false),
        when(run.ignored_sigterm, "ignored-sigterm", false),
    ];
    findings.into_iter().flatten().collect()
}

/// Whether the group never had the members that the trial needs, or no call was there to hold.
fn missed_its_fault(run: &RunResult) -> bool {
    let Some((Step::Wait(condition), _)) = &run.stalled else {
        return false;
    };
    matches!(condition.0.first(), Some(Test::Count(Members | Held, _)))
}

fn why_not_wired(run: &RunResult) -> &'static str {
    match run.ledger.last_bad_key {
        Some(_) => "not-wired/bad-key",
        None if run.ledger.calls_without_key > 0 => "not-wired/no-key",
        None if run.counts[Calls] > 0 => "not-wired/other-topic",
        None if run.counts[Crashes] > 0 => "not-wired/exited",
        None => "not-wired/silent",
    }
}

fn why_unfinished(run: &RunResult) -> &'static str {
    let (counts, partitions) = (&run.counts, &run.audit.partitions);
    if counts[Crashes] > 0 || counts[Evictions] > 0 {
        "unfinished/interrupted"
    } else if !run.audit.verdict.pending.is_empty() {
        "unfinished/pending"
    } else if partitions.iter().all(|lag| lag.committed.is_none()) {
        "unfinished/no-commit"
    } else if partitions.iter().map(|partition| partition.lag).max() == Some(1) {
        "unfinished/one-short"
    } else {
        "unfinished/late-commit"
    }
}

/// How the first member that crashed has ended, and the last line of its log.
fn last_words(run: &RunResult) -> String {
    let crash = run.timeline.iter().find(|entry| entry.member.is_some());
    let log = match crash.and_then(|crash| crash.member.as_ref()) {
        Some(member) => run.member_logs.get(member),
        None => run.member_logs.values().next(),
    };
    let mut tail = Vec::new();
    if let Some(mut log) = log.and_then(|log| std::fs::File::open(log).ok()) {
        // Fails for a short log, which is then read whole.
        _ = log.seek(SeekFrom::End(-2000));
        _ = log.read_to_end(&mut tail);
    }
    let exit = crash.map_or_else(String::new, |crash| format!("It {}. ", crash.text));
    match String::from_utf8_lossy(&tail).trim_end().lines().last() {
        Some(line) => format!("{exit}Its last line: {:.300}", printable(line)),
        None => format!("{exit}It printed nothing."),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::trial::Timing;
    use super::*;

    fn findings_of(trial: &str, change: impl Fn(&Trial, &mut RunResult)) -> Vec<Finding> {
        let timing = Timing::new(Duration::from_secs(10), None);
        let trial = Trial::load(&[trial.to_owned()], timing).unwrap().remove(0);
        let mut run = RunResult::default();
        run.audit.calls = 1;
        change(&trial, &mut run);
        find(&trial, &run, &[Concern::DeadLettered])
    }

    #[test]
    fn every_cause_that_is_named_here_has_its_text() {
        let causes = include_str!("causes.toml");
        let (code, _) = include_str!("findings.rs")
            .split_once("#[cfg(test)]")
            .unwrap();
        let named = code.split('"').skip(1).step_by(2);
        let several: BTreeSet<&str> = named.filter(|text| text.contains('/')).collect();
        assert_eq!(several.len(), causes.matches("\n[\"").count());
        assert!(
            several
                .iter()
                .all(|name| causes.contains(&format!("[{name:?}]")))
        );

        let all = findings_of("poison", |trial, run| {
            let (verdict, other) = (
                &mut run.audit.verdict,
                BTreeSet::from([RecordId::new(1, 1)]),
            );
            verdict.pending = trial.poison();
            [
                verdict.lost,
                verdict.dead_lettered,
                verdict.unknown,
                verdict.duplicated,
                verdict.reordered,
            ] = std::array::from_fn(|_| other.clone());
            run.counts.0.extend([(Evictions, 1), (Rewinds, 1)]);
            run.ignored_sigterm = true;
        });
        let names = |fails| {
            let found = all.iter().filter(|finding| finding.fails == fails);
            Vec::from_iter(found.map(|finding| finding.finding)).join(" ")
        };
        assert_eq!(names(true), "lost evicted dead-lettered unknown");
        assert_eq!(
            names(false),
            "blocked duplicated reordered rewound ignored-sigterm"
        );
    }

    #[test]
    fn sigkill_with_no_call_to_interrupt_is_no_pass() {
        let found = findings_of("sigkill", |trial, run| {
            let timing = Timing::new(Duration::from_secs(10), None);
            let program = crate::lab::Program::Command(Vec::new());
            let steps = trial.plan(program, timing).timeline;
            let hold = steps.iter().position(|step| matches!(step, Step::Hold(_)));
            let wait = steps[hold.unwrap() + 1].clone();
            assert!(matches!(&wait, Step::Wait(condition) if condition.time_limit().is_none()));
            run.stalled = Some((wait, String::new()));
        });
        assert_eq!(
            (found.len(), found[0].finding, found[0].fails),
            (1, "not-exercised", true)
        );
        assert!(found[0].cause.contains("no call to kill it in"));
    }
}
