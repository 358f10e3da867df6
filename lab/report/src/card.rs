//! The report card of a check: what each trial found, and whether that fails it.

use std::collections::BTreeMap;
use std::fmt::Write;

use check::{Finding, Grade, TrialResult};
use player::scenario::{Counts, Measure, Scenario};
use serde::Serialize;
use settings::printable;

use crate::style::{BOLD, GREEN, RED, YELLOW, paint, paragraph, some_records, table};

#[derive(Serialize)]
struct Json<'a> {
    trial: &'a str,
    passed: bool,
    result: TrialResult,
    #[serde(flatten)]
    counts: &'a Counts,
    seconds: f64,
    findings: &'a [Finding],
    logs: Option<&'a str>,
}

pub fn json(grade: &Grade) -> String {
    let json = Json {
        trial: &grade.trial.name,
        passed: grade.passed(),
        result: grade.result(),
        counts: &grade.run.counts,
        seconds: grade.run.seconds,
        findings: &grade.findings,
        logs: (grade.run.member_logs.values().next()).and_then(|log| log.parent()?.to_str()),
    };
    serde_json::to_string(&json).unwrap_or_default()
}

/// A finding's name, and its first records.
pub(crate) fn headline(found: &Finding) -> String {
    match found.records.is_empty() {
        true => found.finding.to_owned(),
        false => format!(
            "{}, partition@offset {}",
            found.finding,
            some_records(&found.records)
        ),
    }
}

pub(crate) fn word(result: TrialResult) -> &'static str {
    match result {
        TrialResult::Passed => "passed",
        TrialResult::Warned => "warned",
        TrialResult::Inconclusive => "inconclusive",
        TrialResult::Failed => "FAILED",
    }
}

/// One trial's result, for the moment at which it ends.
pub fn line(grade: &Grade) -> String {
    let (name, result, seconds) = (&grade.trial.name, word(grade.result()), grade.run.seconds);
    let mut findings = Vec::from_iter(grade.findings.iter().map(|it| it.finding));
    findings.dedup();
    let colon = if findings.is_empty() { "" } else { ": " };
    format!(
        "{name} {result} after {seconds:.0}s{colon}{}",
        findings.join(", ")
    )
}

/// What the results say nothing of, each with its trials. Empty if there is nothing.
pub(crate) fn untested(grades: &[Grade], not_run: &[&Scenario]) -> String {
    let mut all = BTreeMap::<&str, Vec<&str>>::new();
    for grade in grades {
        for doubt in grade.findings.iter().filter(|it| it.is_doubt()) {
            let what = doubt.untested.as_deref().unwrap_or("the fault");
            all.entry(what).or_default().push(&grade.trial.name);
        }
    }
    for trial in not_run {
        all.entry("the fault").or_default().push(&trial.name);
    }
    let parts = all.into_iter().map(|(what, mut trials)| {
        trials.dedup();
        format!("{what} in {}", trials.join(", "))
    });
    match Vec::from_iter(parts).join("; ") {
        parts if parts.is_empty() => parts,
        parts => format!(". Not tested: {parts}."),
    }
}

fn audited(grade: &Grade) -> Option<&Counts> {
    let counts = &grade.run.counts;
    (grade.wiring_advice().is_none() && !counts.0.is_empty()).then_some(counts)
}

pub(crate) fn unobserved(grades: &[Grade]) -> Option<&'static str> {
    let is_blind =
        (grades.iter().filter_map(audited)).any(|it| it.get(Measure::Evictions).is_none());
    is_blind.then_some("Evictions were not observed: the broker does not describe the group. The results say nothing of them.")
}

/// How many trials had each result, and the colour of the worst.
pub(crate) fn total(grades: &[Grade], not_run: &[&Scenario]) -> (String, u8) {
    let count = |result| grades.iter().filter(|it| it.result() == result).count();
    let (passed, all) = (count(TrialResult::Passed), grades.len() + not_run.len());
    let mut total = format!("{passed} of {all} trials passed");
    let mut colour = if not_run.is_empty() { GREEN } else { YELLOW };
    for (result, words, its_colour) in [
        (TrialResult::Warned, "warned", YELLOW),
        (TrialResult::Inconclusive, "inconclusive", YELLOW),
        (TrialResult::Failed, "failed", RED),
    ] {
        if let count @ 1.. = count(result) {
            _ = write!(total, ", {count} {words}");
            colour = its_colour;
        }
    }
    (total, colour)
}

pub fn text(grades: &[Grade], not_run: &[&Scenario]) -> String {
    let columns = Measure::columns(&[Measure::Unknown, Measure::Calls, Measure::Rewinds]);
    let (mut rows, mut details) = (Vec::new(), String::new());
    for grade in grades {
        let trial = &grade.trial;
        rows.push((vec![&*trial.name, word(grade.result())], audited(grade)));
        if !grade.findings.is_empty() {
            let name = paint(&trial.name, BOLD);
            _ = writeln!(details, "\n{name}: {}", printable(&trial.question));
        }
        for found in &grade.findings {
            let line = match found.fails {
                true => paint(&found.finding.to_uppercase(), RED),
                false => paint(found.finding, YELLOW) + " (fails it with --strict)",
            };
            let line = headline(found).replacen(found.finding, &line, 1);
            let cause = paragraph(&found.cause);
            _ = writeln!(details, " {line}\n{cause}\n  See {}", found.lesson);
        }
    }
    rows.extend(not_run.iter().map(|it| (vec![&*it.name, "not run"], None)));
    details.extend(unobserved(grades).map(|line| format!("\n{line}\n")));
    let (total, colour) = total(grades, not_run);
    let total = paint(&total, colour) + &untested(grades, not_run);
    let table = table(&["trial", "result"], &columns, rows);
    format!("{table}\n{details}\n{total}")
}
