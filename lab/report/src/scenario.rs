//! A scenario's run, and whether it ended as expected.

use std::fmt::Write;

use player::scenario::{Counts, Measure, Scenario};
use player::{Plan, Recording};
use serde::Serialize;
use settings::printable;

use crate::style::{BOLD, GREEN, RED, YELLOW, paint, paragraph, some_records, table};

pub struct Report<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) plan: &'a Plan,
    /// `None` if it was skipped.
    pub(crate) run: Option<Recording>,
    pub(crate) surprises: Vec<String>,
}

#[derive(Serialize)]
struct Json<'a> {
    scenario: &'a str,
    as_expected: Option<bool>,
    skipped: Option<String>,
    #[serde(flatten)]
    counts: Option<&'a Counts>,
    seconds: Option<f64>,
    surprises: &'a [String],
    remarks: &'a [String],
}

impl<'a> Report<'a> {
    pub fn new(scenario: &'a Scenario, plan: &'a Plan, run: Option<Recording>) -> Self {
        Self {
            scenario,
            plan,
            surprises: (run.as_ref()).map_or(Vec::new(), |run| run.surprises(scenario)),
            run,
        }
    }

    /// `None` if it was skipped: that is no pass.
    pub fn as_expected(&self) -> Option<bool> {
        self.run.as_ref().map(|_| self.surprises.is_empty())
    }

    fn counts(&self) -> Option<&Counts> {
        self.run.as_ref().map(|run| &run.counts)
    }

    pub(crate) fn why_skipped(&self) -> Option<String> {
        let reason = self.scenario.needs_real_kafka.as_ref()?.trim();
        self.run.is_none().then_some(format!(
            "{reason} Run it with --broker kafka, or with --bootstrap-server HOST:PORT."
        ))
    }

    pub fn json(&self) -> String {
        let json = Json {
            scenario: &self.scenario.name,
            as_expected: self.as_expected(),
            skipped: self.why_skipped(),
            counts: self.counts(),
            seconds: self.run.as_ref().map(|run| run.seconds),
            surprises: &self.surprises,
            remarks: &self.plan.remarks,
        };
        serde_json::to_string(&json).unwrap_or_default()
    }

    pub(crate) fn result(&self) -> (&'static str, u8) {
        match self.as_expected() {
            Some(true) => ("as expected", GREEN),
            Some(false) => ("NOT as expected", RED),
            None => ("skipped", YELLOW),
        }
    }

    pub fn text(&self) -> String {
        let (scenario, (result, colour)) = (self.scenario, self.result());
        let (name, result) = (paint(&scenario.name, BOLD), paint(result, colour));
        let mut text = format!("{name}: {}\n\n", printable(&scenario.question));
        let Some(run) = &self.run else {
            let why = paragraph(&self.why_skipped().unwrap_or_default());
            return format!("{text}{result}\n{why}\n");
        };
        for entry in &run.timeline {
            _ = writeln!(text, "{entry}");
        }
        let counts = table(&[], &Measure::columns(&[]), [(Vec::new(), self.counts())]);
        _ = writeln!(text, "\n{counts}");
        let verdict = &run.audit.verdict;
        for (word, records) in [
            ("lost", &verdict.lost),
            ("duplicated", &verdict.duplicated),
            ("dead-lettered", &verdict.dead_lettered),
        ] {
            if !records.is_empty() {
                _ = writeln!(
                    text,
                    "  {word} (partition@offset): {}",
                    some_records(records)
                );
            }
        }
        _ = writeln!(text, "\n{result}, in {}s", run.seconds);
        for line in self.surprises.iter().chain(&self.plan.remarks) {
            _ = writeln!(text, "  {line}");
        }
        if !scenario.explanation.is_empty() {
            let heading = match self.surprises.is_empty() {
                true => paint("Why", BOLD),
                false => paint("What the scenario expects, and why", BOLD),
            };
            _ = writeln!(text, "\n{heading}\n{}", paragraph(&scenario.explanation));
        }
        if !scenario.compose.is_empty() {
            _ = writeln!(text, "\n{}", paint("The same under Compose", BOLD));
        }
        for line in scenario.compose.trim().lines() {
            _ = writeln!(text, "  {}", printable(line));
        }
        if let Some(services) = &scenario.services {
            _ = writeln!(
                text,
                "\nThe lesson: docs/lessons.md#{}",
                services.consumer.lesson()
            );
        }
        text
    }
}

/// One row for each scenario, and the totals.
pub fn summary(reports: &[&Report<'_>]) -> String {
    let columns = Measure::columns(&[Measure::Unknown, Measure::Rewinds]);
    let rows = (reports.iter()).map(|it| (vec![&*it.scenario.name, it.result().0], it.counts()));
    let table = table(&["scenario", "result"], &columns, rows);
    let [expected, not, skipped] = [Some(true), Some(false), None].map(|result| {
        reports
            .iter()
            .filter(|it| it.as_expected() == result)
            .count()
    });
    format!("{table}\n\n{expected} as expected, {not} not, {skipped} skipped")
}
