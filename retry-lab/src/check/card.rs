//! The report card: what each trial found, and whether that fails it.

use std::fmt::Write;

use serde::Serialize;

use super::findings::{Finding, NOT_WIRED};
use super::trial::Trial;
use crate::lab::RunResult;
use crate::output::{BOLD, GREEN, RED, paint, paragraph, some_records, table};
use crate::scenario::{Counts, Measure};

pub(super) struct Grade<'a> {
    pub(super) trial: &'a Trial,
    pub(super) run: RunResult,
    pub(super) findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Json<'a> {
    trial: &'a str,
    passed: bool,
    #[serde(flatten)]
    counts: &'a Counts,
    seconds: f64,
    findings: &'a [Finding],
    logs: Option<&'a str>,
}

impl Grade<'_> {
    pub(super) fn passed(&self) -> bool {
        !self.findings.iter().any(|finding| finding.fails)
    }

    /// What to fix in a program whose calls cannot be audited at all.
    pub(super) fn wiring_advice(&self) -> Option<&str> {
        let first = self.findings.first()?;
        (first.finding == NOT_WIRED).then_some(&first.cause)
    }

    pub(super) fn json(&self) -> String {
        let json = Json {
            trial: self.trial.name,
            passed: self.passed(),
            counts: &self.run.counts,
            seconds: self.run.seconds,
            findings: &self.findings,
            logs: (self.run.member_logs.values().next()).and_then(|log| log.parent()?.to_str()),
        };
        serde_json::to_string(&json).unwrap_or_default()
    }
}

pub(super) fn text(grades: &[Grade<'_>], not_run: &[Trial]) -> String {
    let columns = Measure::columns(&[Measure::Unknown, Measure::Calls, Measure::Rewinds]);
    let (mut rows, mut details, mut is_blind) = (Vec::new(), String::new(), false);
    for grade in grades {
        let (trial, counts) = (grade.trial, &grade.run.counts);
        let result = if grade.passed() { "passed" } else { "FAILED" };
        let audited = grade.wiring_advice().is_none().then_some(counts);
        is_blind |= audited.is_some_and(|counts| counts.get(Measure::Evictions).is_none());
        rows.push((vec![trial.name, result], audited));
        if !grade.findings.is_empty() {
            let name = paint(trial.name, BOLD);
            _ = writeln!(details, "\n{name}: {}", trial.description);
        }
        for found in &grade.findings {
            let mut line = match found.fails {
                true => paint(&found.finding.to_uppercase(), RED),
                false => format!("{} (does not fail it)", found.finding),
            };
            if !found.records.is_empty() {
                line += &format!(", partition@offset {}", some_records(&found.records));
            }
            let cause = paragraph(&found.cause);
            _ = writeln!(details, " {line}\n{cause}\n  See {}", found.lesson);
        }
    }
    rows.extend(not_run.iter().map(|it| (vec![it.name, "not run"], None)));
    if is_blind {
        details += "\nEvictions were not observed: the broker does not describe the group. The results say nothing of them.\n";
    }
    let passed = grades.iter().filter(|grade| grade.passed()).count();
    let total = format!("{passed} of {} trials passed", rows.len());
    let total = paint(&total, if passed == grades.len() { GREEN } else { RED });
    let table = table(&["trial", "result"], &columns, rows);
    format!("{table}\n{details}\n{total}")
}
