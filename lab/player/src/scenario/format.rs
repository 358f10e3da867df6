//! The keys of a file, and what they must keep to.

use std::collections::BTreeMap;
use std::ffi::OsString;

use anyhow::Context;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use settings::Flag;

use super::condition::{Bound, Time};
use super::counts::Measure;
use super::services::{NO_CONSUMER, Services};
use super::step::Step;
use super::target::Target;
use crate::stack::MOCK;

const MOST_STEPS: usize = 1000;
const MOST_MEMBERS: usize = 32;

/// A trial is a scenario that names no consumer, and is played against the user's program.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// The file's name, less `.toml`.
    #[serde(skip)]
    pub name: String,
    pub question: String,
    /// How long one step may wait.
    #[serde(alias = "patience")]
    pub step_timeout: Option<Time>,
    pub timeline: Vec<Step>,

    // For a consumer of the stack.
    #[serde(default, deserialize_with = "left_to_the_reader")]
    pub services: Option<Services>,
    #[serde(default)]
    pub explanation: String,
    /// How to see the same under Compose.
    #[serde(default)]
    pub compose: String,
    /// Why the embedded broker cannot show it.
    pub needs_real_kafka: Option<String>,
    #[serde(default)]
    pub expect: BTreeMap<Measure, Bound>,
    /// Texts that a member's log must hold.
    #[serde(default)]
    pub expect_logs: Vec<String>,
    /// What the members run in place of the lesson, unless it is empty.
    #[serde(skip)]
    pub(crate) command: Vec<OsString>,

    // For the user's program.
    /// It runs only when it is named, or with `--all`.
    #[serde(default)]
    pub on_request: bool,
    /// Otherwise the group has commits, and `auto.offset.reset` plays no part.
    #[serde(default)]
    pub new_group: bool,
    /// Its fault must outlast the program's poll interval.
    #[serde(default)]
    pub tests_poll_interval: bool,
    pub needs: Option<Need>,
    /// Its own words for a finding, by `FINDING/CAUSE`.
    #[serde(default)]
    pub causes: BTreeMap<String, Cause>,
}

/// What a fault cannot do without.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Need {
    /// Calls to delay or to fail: to the HTTP service, or through the proxy.
    Calls,
    HttpStatus,
}

/// What to tell the user of a finding.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cause {
    #[serde(default)]
    pub warns: bool,
    pub cause: String,
    pub lesson: String,
}

/// Only the reader knows which services there are.
fn left_to_the_reader<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Services>, D::Error> {
    IgnoredAny::deserialize(input).map(|_| None)
}

impl Scenario {
    /// What the file's shape cannot say: that each step is possible when its turn comes.
    pub(super) fn check(&self) -> Result<(), String> {
        let (steps, unknown) = (self.timeline.len(), self.expect.get(&Measure::Unknown));
        if steps > MOST_STEPS {
            return Err(format!(
                "the timeline has {steps} steps; the limit is {MOST_STEPS}"
            ));
        }
        if unknown.is_some_and(|bound| *bound != Bound::ZERO) {
            return Err("unknown must be 0, or \"0 lost\" could not fail".to_owned());
        }
        let trial_keys = [
            ("on_request", self.on_request),
            ("new_group", self.new_group),
            ("tests_poll_interval", self.tests_poll_interval),
            ("needs", self.needs.is_some()),
            ("causes", !self.causes.is_empty()),
        ];
        if self.services.is_some()
            && let Some((key, _)) = trial_keys.iter().find(|(_, is_given)| *is_given)
        {
            return Err(format!("{key} is only for the trials of check"));
        }
        let mut started: Vec<&Target> = Vec::new();
        for (number, step) in (1..).zip(&self.timeline) {
            let named: Vec<&Target> = match step {
                Step::Start(target) if !started.contains(&target) => {
                    started.push(target);
                    continue;
                }
                Step::Stop(target)
                | Step::Kill(target)
                | Step::Freeze(target)
                | Step::Thaw(target)
                | Step::Restart(target) => vec![target],
                Step::Wait(condition) => condition.targets().collect(),
                Step::Release(Flag(false)) => {
                    return Err(format!(
                        "step {number}: write release = true, or leave the step out"
                    ));
                }
                Step::Require(_)
                | Step::ProduceOdd(_)
                | Step::RefuseWrites(_)
                | Step::AcceptWrites(_)
                | Step::RestartBroker(_)
                    if self.services.is_some() =>
                {
                    return Err(format!(
                        "step {number} ({step}) is only for the trials of check"
                    ));
                }
                _ => continue,
            };
            let is_unknown = |target: &&Target| target.0 != MOCK && !started.contains(target);
            if let Some(target) = named.into_iter().find(is_unknown) {
                return Err(format!(
                    "step {number} ({step}): no earlier step starts {target}"
                ));
            }
        }
        match started.iter().filter(|target| target.is_member()).count() {
            0 => Err("the timeline starts no member: add { start = \"a\" }".to_owned()),
            1..=MOST_MEMBERS => Ok(()),
            members => Err(format!(
                "the timeline has {members} members; the limit is {MOST_MEMBERS}"
            )),
        }
    }

    /// Its services, for playing it against a consumer of the stack.
    pub fn services(&self) -> anyhow::Result<&Services> {
        (self.services.as_ref()).with_context(|| format!("{}: {NO_CONSUMER}", self.name))
    }

    /// Has the members run `command`, if there is one. It must end as the lesson does, but may log
    /// in its own words.
    pub fn replace_lesson(&mut self, command: Vec<OsString>) {
        if !command.is_empty() {
            self.command = command;
            self.expect_logs.clear();
        }
    }

    pub fn restarts_broker(&self) -> bool {
        (self.timeline.iter()).any(|step| matches!(step, Step::RestartBroker(_)))
    }

    /// What must hold at the end. Harm that the file does not expect must be 0.
    pub fn bounds(&self) -> BTreeMap<Measure, Bound> {
        let mut bounds = BTreeMap::from(Measure::HARMS.map(|harm| (harm, Bound::ZERO)));
        bounds.extend(self.expect.clone());
        bounds.insert(Measure::Unknown, Bound::ZERO);
        bounds
    }
}
