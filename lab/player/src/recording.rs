//! What a run has shown.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use audit::Audit;
use mock_service::api::{RecordCalls, RecordId};

use crate::event::Event;
use crate::harness::Sightings;
use crate::journal::Entry;
use crate::scenario::{Counts, Scenario, Step, Target};

#[derive(Default)]
pub struct Recording {
    pub counts: Counts,
    pub audit: Audit,
    pub timeline: Vec<Entry>,
    /// In the order of time. Unlike the timeline, they hold nothing that a member has logged.
    pub events: Vec<Event>,
    /// The step at which the timeline was given up, and why.
    pub stalled: Option<(Step, String)>,
    /// Whether a member had to be killed, because it outlived SIGTERM.
    pub ignored_sigterm: bool,
    pub member_logs: BTreeMap<Target, PathBuf>,
    pub seconds: f64,
    /// Whether a step that the fault needs did not come about.
    pub missed_fault: bool,
    /// How long after the first fault, or the first call if that was later, a member was evicted.
    pub evicted_after: Option<Duration>,
    /// When the first process or the broker was signalled, or a second member started, by the ledger's clock.
    pub disturbed_at_ms: Option<i64>,
    /// When the timeline ended or was given up, by the same clock.
    pub ended_at_ms: i64,
    /// The records that could never succeed.
    pub poison: BTreeSet<RecordId>,
    /// What the program needed, and the broker does not serve.
    pub incompatibility: Option<String>,
    /// Only of the user's program, as the next.
    pub calls: BTreeMap<RecordId, RecordCalls>,
    pub seen: Sightings,
}

impl Recording {
    /// Each way in which it is not what `scenario` expects.
    pub fn surprises(&self, scenario: &Scenario) -> Vec<String> {
        let mut all =
            Vec::from_iter((self.stalled.iter()).map(|(step, why)| format!("{step}: {why}")));
        for (measure, bound) in scenario.bounds() {
            if !bound.admits(self.counts.get(measure)) {
                let count = self.counts.show(measure);
                all.push(format!("{measure} is {count}, expected {bound}"));
            }
        }
        for text in &scenario.expect_logs {
            let logs = self.member_logs.values().flat_map(File::open);
            let mut lines = logs.flat_map(|log| BufReader::new(log).lines().map_while(Result::ok));
            if !lines.any(|line| line.contains(text)) {
                all.push(format!("no member logged {text:?}"));
            }
        }
        if self.ignored_sigterm {
            all.push("a process outlived SIGTERM, and was killed".to_owned());
        }
        all
    }
}
