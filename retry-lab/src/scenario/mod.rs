//! A scenario: services, a timeline, and the verdict that it must end with. `docs/scenarios.md` is the reference.

mod catalog;
mod condition;
mod counts;
mod file;
mod variables;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

pub(crate) use catalog::{built_in, load};
use common::settings::{Count, Flag, clean};
pub(crate) use condition::{Bound, Condition, Test, Time};
pub(crate) use counts::{Counts, Measure};
use mock_service::api::{Faults, Hold};
use serde::Deserialize;
pub(crate) use variables::{Services, check_not_managed};

use crate::services::{MOCK, PRODUCER};

/// The producer of a `produce` step. No file can name it, for the dot.
pub(crate) const BURST: &str = "producer.burst";
const MOST_STEPS: usize = 1000;
const MOST_MEMBERS: usize = 32;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Scenario {
    /// The file's name, less `.toml`.
    #[serde(skip)]
    pub(crate) name: String,
    pub(crate) question: String,
    #[serde(default)]
    pub(crate) explanation: String,
    /// How to see the same under Compose.
    #[serde(default)]
    pub(crate) compose: String,
    /// Why the embedded broker cannot show it.
    pub(crate) needs_real_kafka: Option<String>,
    /// How long one step may wait.
    pub(crate) patience: Option<Time>,
    pub(crate) services: Services,
    pub(crate) timeline: Vec<Step>,
    #[serde(default)]
    pub(crate) expect: BTreeMap<Measure, Bound>,
    /// Texts that a member's log must hold.
    #[serde(default)]
    pub(crate) expect_logs: Vec<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    /// Writes so many records at once.
    Produce(Count<1, 1_000_000>),
    Start(Target),
    /// SIGTERM, and waits for the exit.
    Stop(Target),
    /// SIGKILL.
    Kill(Target),
    /// SIGSTOP.
    Freeze(Target),
    /// SIGCONT.
    Thaw(Target),
    Restart(Target),
    /// The service fails every call for so long. The timeline goes on meanwhile.
    Outage(Time),
    Faults(Faults),
    Hold(Hold),
    Release(Flag),
    Wait(Condition),
}

/// `producer`, `mock-service`, or any other word for a member of the group.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target(pub(crate) String);

impl Target {
    pub(crate) fn is_member(&self) -> bool {
        ![PRODUCER, BURST, MOCK].contains(&self.0.as_str())
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = clean(text).to_lowercase();
        // It names a log file and a folder.
        if !(1..=40).contains(&name.len())
            || !name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || character == '-')
        {
            return Err("expected producer, mock-service, or a member's name of up to 40 letters, digits and dashes".to_owned());
        }
        match [PRODUCER, MOCK]
            .into_iter()
            .find(|service| (1..=2).contains(&strsim::damerau_levenshtein(service, &name)))
        {
            Some(service) => Err(format!(
                "{name} would be a member of the group; the nearest service is {service}"
            )),
            None => Ok(Self(name)),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

common::deserialize_from_str!([] Target, [] Condition, [] Bound, [] Measure, [] Time);

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fields = |value: serde_json::Result<serde_json::Value>| {
            let fields = value
                .ok()
                .and_then(|value| value.as_object().cloned())
                .unwrap_or_default();
            let set = fields.iter().filter(|(name, value)| {
                *name == "poison" || value.as_array().is_none_or(|list| !list.is_empty())
            });
            set.map(|(name, value)| format!(" {name}={value}").replace('"', ""))
                .collect::<String>()
        };
        match self {
            Self::Produce(count) => write!(f, "produce {} records", count.0),
            Self::Start(target) => write!(f, "start {target}"),
            Self::Stop(target) => write!(f, "stop {target} (SIGTERM)"),
            Self::Kill(target) => write!(f, "kill {target} (SIGKILL)"),
            Self::Freeze(target) => write!(f, "freeze {target} (SIGSTOP)"),
            Self::Thaw(target) => write!(f, "thaw {target} (SIGCONT)"),
            Self::Restart(target) => write!(f, "restart {target}"),
            Self::Outage(length) => write!(f, "outage for {}", common::time::Short(length.0)),
            Self::Faults(faults) => write!(f, "set faults{}", fields(serde_json::to_value(faults))),
            Self::Hold(hold) => write!(
                f,
                "the service holds calls{}",
                fields(serde_json::to_value(hold))
            ),
            Self::Release(_) => write!(f, "the service releases the calls"),
            Self::Wait(condition) => write!(f, "wait for {condition}"),
        }
    }
}

impl Scenario {
    /// What the file's shape cannot say: that each step is possible when its turn comes.
    fn check_timeline(&self) -> Result<(), String> {
        if self.timeline.len() > MOST_STEPS {
            return Err(format!(
                "the timeline has {} steps; the limit is {MOST_STEPS}",
                self.timeline.len()
            ));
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
                _ => continue,
            };
            if let Some(target) = named
                .into_iter()
                .find(|target| target.0 != MOCK && !started.contains(target))
            {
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

    /// What must hold at the end. Harm that the file does not expect must be 0.
    pub(crate) fn bounds(&self) -> BTreeMap<Measure, Bound> {
        let harmless = Measure::HARMS
            .into_iter()
            .map(|measure| (measure, Bound::ZERO));
        harmless
            .chain(self.expect.clone())
            .chain([(Measure::Unknown, Bound::ZERO)])
            .collect()
    }
}
