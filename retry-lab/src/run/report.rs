//! Comparing a run with what its scenario expects, and telling the result.

use std::fmt::Write;
use std::fs::File;
use std::io::{BufRead, BufReader};

use common::logging::printable;
use serde::Serialize;

use crate::lab::{Outcome, Plan};
use crate::output::{BOLD, GREEN, RED, YELLOW, paint, paragraph, some_records, table};
use crate::scenario::{Counts, Measure, Scenario};

const COLUMNS: [Measure; 12] = [
    Measure::Records,
    Measure::Delivered,
    Measure::Lost,
    Measure::Duplicated,
    Measure::Reordered,
    Measure::DeadLettered,
    Measure::Pending,
    Measure::Unknown,
    Measure::Calls,
    Measure::Evictions,
    Measure::Crashes,
    Measure::Rewinds,
];

pub(super) struct Report<'a> {
    scenario: &'a Scenario,
    plan: &'a Plan,
    /// `None` if it was skipped.
    outcome: Option<Outcome>,
    surprises: Vec<String>,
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
    pub(super) fn skipped(scenario: &'a Scenario, plan: &'a Plan) -> Self {
        Self {
            scenario,
            plan,
            outcome: None,
            surprises: Vec::new(),
        }
    }

    pub(super) fn judge(scenario: &'a Scenario, plan: &'a Plan, outcome: Outcome) -> Self {
        let mut surprises = Vec::from_iter(
            outcome
                .stalled
                .iter()
                .map(|(step, reason)| format!("{step}: {reason}")),
        );
        for (measure, bound) in scenario.bounds() {
            if !bound.admits(measure.of(&outcome.counts)) {
                surprises.push(format!(
                    "{measure} is {}, expected {bound}",
                    measure.show(&outcome.counts)
                ));
            }
        }
        for text in &scenario.expect_logs {
            let logs = outcome
                .member_logs
                .iter()
                .filter_map(|path| File::open(path).ok());
            if !logs
                .flat_map(|log| BufReader::new(log).lines().map_while(Result::ok))
                .any(|line| line.contains(text))
            {
                surprises.push(format!("no member logged {text:?}"));
            }
        }
        if outcome.ignored_sigterm {
            surprises.push("a process outlived SIGTERM, and was killed".to_owned());
        }
        Self {
            scenario,
            plan,
            outcome: Some(outcome),
            surprises,
        }
    }

    /// `None` if it was skipped: that is no pass.
    pub(super) fn as_expected(&self) -> Option<bool> {
        self.outcome.as_ref().map(|_| self.surprises.is_empty())
    }

    fn why_skipped(&self) -> Option<String> {
        let Scenario {
            name,
            needs_real_kafka,
            ..
        } = self.scenario;
        let reason = needs_real_kafka
            .as_ref()
            .filter(|_| self.outcome.is_none())?;
        Some(format!(
            "{} Run it with --bootstrap-server HOST:PORT, or: docker compose run --rm lab run {name}",
            reason.trim()
        ))
    }

    pub(super) fn json(&self) -> String {
        let json = Json {
            scenario: &self.scenario.name,
            as_expected: self.as_expected(),
            skipped: self.why_skipped(),
            counts: self.outcome.as_ref().map(|outcome| &outcome.counts),
            seconds: self.outcome.as_ref().map(|outcome| outcome.seconds),
            surprises: &self.surprises,
            remarks: &self.plan.remarks,
        };
        serde_json::to_string(&json).unwrap_or_default()
    }

    fn result(&self) -> (&'static str, u8) {
        match self.as_expected() {
            Some(true) => ("as expected", GREEN),
            Some(false) => ("NOT as expected", RED),
            None => ("skipped", YELLOW),
        }
    }

    pub(super) fn text(&self) -> String {
        let scenario = self.scenario;
        let (result, colour) = self.result();
        let mut text = format!(
            "{}: {}\n\n",
            paint(&scenario.name, BOLD),
            printable(&scenario.question)
        );
        let Some(outcome) = &self.outcome else {
            return format!(
                "{text}{}\n{}\n",
                paint(result, colour),
                paragraph(&self.why_skipped().unwrap_or_default())
            );
        };
        for entry in &outcome.timeline {
            let member = entry
                .member
                .as_ref()
                .map_or_else(String::new, |member| format!("  {member}: "));
            let times = if entry.times > 1 {
                format!(" (×{})", entry.times)
            } else {
                String::new()
            };
            _ = writeln!(
                text,
                "{:7.1}s  {member}{}{times}",
                entry.at.as_secs_f64(),
                entry.text
            );
        }
        let row = COLUMNS
            .map(|measure| measure.show(&outcome.counts))
            .to_vec();
        _ = writeln!(
            text,
            "\n{}",
            table(&COLUMNS.map(Measure::name), vec![row], 0)
        );
        let verdict = &outcome.audit.verdict;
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
        _ = writeln!(text, "\n{}, in {}s", paint(result, colour), outcome.seconds);
        for line in self.surprises.iter().chain(&self.plan.remarks) {
            _ = writeln!(text, "  {line}");
        }
        if !scenario.explanation.is_empty() {
            let heading = if self.surprises.is_empty() {
                "Why"
            } else {
                "What the scenario expects, and why"
            };
            _ = writeln!(
                text,
                "\n{}\n{}",
                paint(heading, BOLD),
                paragraph(&scenario.explanation)
            );
        }
        if !scenario.compose.is_empty() {
            _ = writeln!(text, "\n{}", paint("The same under Compose", BOLD));
            scenario
                .compose
                .trim()
                .lines()
                .for_each(|line| _ = writeln!(text, "  {}", printable(line)));
        }
        _ = writeln!(
            text,
            "\nThe lesson: docs/lessons.md#{}",
            scenario.services.consumer.lesson()
        );
        text
    }
}

/// One row for each scenario, and the totals.
pub(super) fn summary(reports: &[Report<'_>]) -> String {
    let columns = COLUMNS
        .into_iter()
        .filter(|measure| ![Measure::Unknown, Measure::Rewinds].contains(measure));
    let header: Vec<&str> = ["scenario", "result"]
        .into_iter()
        .chain(columns.clone().map(Measure::name))
        .collect();
    let rows = reports.iter().map(|report| {
        let counts = report
            .outcome
            .iter()
            .flat_map(|outcome| columns.clone().map(|measure| measure.show(&outcome.counts)));
        [report.scenario.name.clone(), report.result().0.to_owned()]
            .into_iter()
            .chain(counts)
            .collect()
    });
    let count = |result: Option<bool>| {
        reports
            .iter()
            .filter(|report| report.as_expected() == result)
            .count()
    };
    format!(
        "{}\n\n{} as expected, {} not, {} skipped",
        table(&header, rows.collect(), 2),
        count(Some(true)),
        count(Some(false)),
        count(None)
    )
}
