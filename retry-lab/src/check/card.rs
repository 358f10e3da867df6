//! The report card: what each trial found, and whether that fails it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use mock_service::api::RecordId;
use serde::Serialize;

use super::causes::{self, Cause};
use super::trials::{POISON, Trial};
use crate::lab::Outcome;
use crate::output::{BOLD, GREEN, RED, paint, paragraph, some_records, table};
use crate::scenario::{Counts, Measure};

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
struct Finding {
    finding: &'static str,
    fails: bool,
    records: BTreeSet<RecordId>,
    #[serde(flatten)]
    cause: Cause,
}

pub(super) struct Grade {
    trial: Trial,
    outcome: Outcome,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Json<'a> {
    trial: String,
    passed: bool,
    #[serde(flatten)]
    counts: &'a Counts,
    seconds: f64,
    findings: &'a [Finding],
    logs: Option<&'a Path>,
}

const NOT_WIRED: &str = "not-wired";

impl Grade {
    pub(super) fn new(
        trial: Trial,
        outcome: Outcome,
        fail_on: &[Concern],
        is_embedded: bool,
    ) -> Self {
        let (counts, verdict, none) = (&outcome.counts, &outcome.audit.verdict, BTreeSet::new());
        let mut findings = Vec::new();
        let mut find = |finding, fails, records: &BTreeSet<RecordId>, cause| {
            findings.push(Finding {
                finding,
                fails,
                records: records.clone(),
                cause,
            })
        };
        if let Some(cause) = causes::of_no_audit(&outcome, is_embedded) {
            find(NOT_WIRED, true, &none, cause);
            return Self {
                trial,
                outcome,
                findings,
            };
        }
        if counts.lost > 0 {
            find("lost", true, &verdict.lost, causes::of_loss(trial));
        }
        if counts.evictions.is_some_and(|evictions| evictions > 0) {
            find("evicted", true, &none, causes::of_eviction(trial));
        }
        if counts.crashes > 0 {
            find("crashed", true, &none, causes::of_crash(trial, &outcome));
        }
        if trial == Trial::Poison && verdict.pending.contains(&POISON) && counts.crashes == 0 {
            find(
                "blocked",
                fail_on.contains(&Concern::Blocked),
                &BTreeSet::from([POISON]),
                causes::of_blockage(),
            );
        } else if let Some(cause) = causes::of_no_exercise(&outcome) {
            find("not-exercised", true, &none, cause);
        } else if outcome.stalled.is_some() || counts.lag > 0 {
            find(
                "unfinished",
                true,
                &verdict.pending,
                causes::of_standstill(&outcome),
            );
        }
        let mut healthy = verdict.dead_lettered.clone();
        healthy.retain(|record| trial != Trial::Poison || *record != POISON);
        if !healthy.is_empty() {
            find(
                "dead-lettered",
                fail_on.contains(&Concern::DeadLettered),
                &healthy,
                causes::of_dead_letters(),
            );
        }
        if counts.unknown > 0 {
            find("unknown", true, &verdict.unknown, causes::of_unknown());
        }
        if counts.duplicated > 0 {
            find(
                "duplicated",
                fail_on.contains(&Concern::Duplicated),
                &verdict.duplicated,
                causes::of_duplicates(trial, is_embedded),
            );
        }
        if counts.reordered > 0 {
            find(
                "reordered",
                fail_on.contains(&Concern::Reordered),
                &verdict.reordered,
                causes::of_reordering(),
            );
        }
        if counts.rewinds > 0 {
            find("rewound", false, &none, causes::of_rewind());
        }
        if outcome.ignored_sigterm {
            find(
                "ignored-sigterm",
                false,
                &none,
                causes::of_ignored_sigterm(),
            );
        }
        Self {
            trial,
            outcome,
            findings,
        }
    }

    pub(super) fn trial(&self) -> Trial {
        self.trial
    }

    pub(super) fn passed(&self) -> bool {
        !self.findings.iter().any(|finding| finding.fails)
    }

    pub(super) fn wiring_advice(&self) -> Option<&str> {
        self.findings
            .iter()
            .find(|finding| finding.finding == NOT_WIRED)
            .map(|finding| finding.cause.cause.as_str())
    }

    pub(super) fn is_wired_up(&self) -> bool {
        self.wiring_advice().is_none()
    }

    pub(super) fn json(&self) -> String {
        let json = Json {
            trial: self.trial.to_string(),
            passed: self.passed(),
            counts: &self.outcome.counts,
            seconds: self.outcome.seconds,
            findings: &self.findings,
            logs: self
                .outcome
                .member_logs
                .first()
                .and_then(|log| log.parent())
                .filter(|folder| folder.to_str().is_some()),
        };
        serde_json::to_string(&json).unwrap_or_default()
    }
}

pub(super) fn text(grades: &[Grade], not_run: &[Trial]) -> String {
    use Measure::{
        Crashes, DeadLettered, Delivered, Duplicated, Evictions, Lost, Pending, Records, Reordered,
    };
    let columns = [
        Records,
        Delivered,
        Lost,
        Duplicated,
        Reordered,
        DeadLettered,
        Pending,
        Evictions,
        Crashes,
    ];
    let header: Vec<&str> = ["trial", "verdict"]
        .into_iter()
        .chain(columns.map(Measure::name))
        .collect();
    let rows = grades.iter().map(|grade| {
        let counts = columns
            .iter()
            .filter(|_| grade.is_wired_up())
            .map(|measure| measure.show(&grade.outcome.counts));
        [
            grade.trial.to_string(),
            if grade.passed() { "passed" } else { "FAILED" }.to_owned(),
        ]
        .into_iter()
        .chain(counts)
        .collect()
    });
    let mut text = table(
        &header,
        rows.chain(
            not_run
                .iter()
                .map(|trial| vec![trial.to_string(), "not run".to_owned()]),
        )
        .collect(),
        2,
    ) + "\n";
    for grade in grades.iter().filter(|grade| !grade.findings.is_empty()) {
        _ = writeln!(
            text,
            "\n{}: {}",
            paint(&grade.trial.to_string(), BOLD),
            grade.trial.description()
        );
        for Finding {
            finding,
            fails,
            records,
            cause,
        } in &grade.findings
        {
            let word = if *fails {
                paint(&finding.to_uppercase(), RED)
            } else {
                format!("{finding} (does not fail it)")
            };
            let records = if records.is_empty() {
                String::new()
            } else {
                format!(", partition@offset {}", some_records(records))
            };
            _ = writeln!(
                text,
                " {word}{records}\n{}\n  See {}",
                paragraph(&cause.cause),
                cause.lesson
            );
        }
    }
    if grades
        .iter()
        .any(|grade| grade.is_wired_up() && grade.outcome.counts.evictions.is_none())
    {
        text += "\nEvictions were not observed: the broker does not describe the group. The verdicts say nothing of them.\n";
    }
    let failed = grades.iter().filter(|grade| !grade.passed()).count();
    let total = format!(
        "{} of {} trials passed",
        grades.len() - failed,
        grades.len() + not_run.len()
    );
    format!(
        "{text}\n{}",
        paint(&total, if failed == 0 { GREEN } else { RED })
    )
}
