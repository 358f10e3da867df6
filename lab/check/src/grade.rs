//! What a trial found, and whether that fails it.

use std::collections::BTreeSet;

use mock_service::api::RecordId;
use player::Recording;
use player::scenario::Scenario;
use serde::Serialize;

use crate::suspicion::{NOT_EXERCISED, NOT_WIRED};

#[derive(Serialize)]
pub struct Finding {
    pub finding: &'static str,
    pub fails: bool,
    pub records: BTreeSet<RecordId>,
    pub cause: String,
    pub lesson: String,
    /// What it leaves untested, if that is not simply the trial's fault.
    #[serde(skip)]
    pub untested: Option<String>,
}

pub struct Grade {
    pub trial: Scenario,
    pub run: Recording,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrialResult {
    Passed,
    /// It has findings, and none of them fails it.
    Warned,
    /// Nothing failed, but the fault was not exercised or its end was not seen.
    Inconclusive,
    Failed,
}

impl Finding {
    /// Whether it says that the trial proves less than it should.
    pub fn is_doubt(&self) -> bool {
        [NOT_EXERCISED, "waiting"].contains(&self.finding)
    }
}

impl Grade {
    pub fn passed(&self) -> bool {
        !self.findings.iter().any(|finding| finding.fails)
    }

    pub fn result(&self) -> TrialResult {
        match &self.findings[..] {
            [] => TrialResult::Passed,
            _ if !self.passed() => TrialResult::Failed,
            all if all.iter().any(Finding::is_doubt) => TrialResult::Inconclusive,
            _ => TrialResult::Warned,
        }
    }

    /// What to fix in a program whose calls cannot be audited at all.
    pub fn wiring_advice(&self) -> Option<&str> {
        let first = self.findings.first()?;
        (first.finding == NOT_WIRED).then_some(&first.cause)
    }
}
