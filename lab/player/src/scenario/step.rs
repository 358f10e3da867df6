//! One step of a timeline.

use std::fmt;

use mock_service::api::{Faults, Hold};
use serde::Deserialize;
use settings::{Count, Flag, Name};

use super::condition::{Condition, Time};
use super::target::Target;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Writes so many records at once.
    Produce(Count<1, 1_000_000>),
    /// For the producers that start from here on.
    KeyPrefix(Name),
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
    // The rest are only played against the user's program.
    /// Unless this holds now, the trial has not exercised its fault.
    Require(Condition),
    ProduceOdd(Odd),
    RefuseWrites(Outlet),
    AcceptWrites(Outlet),
    /// The broker is away for so long, and then starts again.
    RestartBroker(Time),
}

/// A topic that the checked program writes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outlet {
    DeadLetters,
    Output,
}

impl fmt::Display for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DeadLetters => "the dead-letter topic",
            Self::Output => "an output topic",
        })
    }
}

/// What a topic may hold, and a program may not expect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Odd {
    Tombstone,
    NullKey,
    Unparsable,
}

impl fmt::Display for Odd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tombstone => "a tombstone",
            Self::NullKey => "a record with a null key",
            Self::Unparsable => "a record with an unparsable value",
        })
    }
}

/// ` name=value` for each field that is set.
fn fields(value: impl serde::Serialize) -> String {
    let json = serde_json::json!(value);
    let shown = json.as_object().into_iter().flatten();
    let shown = shown.map(|(name, value)| format!(" {name}={value}").replace('"', ""));
    shown
        .filter(|it| ![" partitions=[]", " records=[]"].contains(&it.as_str()))
        .collect()
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Produce(Count(1)) => write!(f, "produce 1 record"),
            Self::Produce(count) => write!(f, "produce {} records", count.0),
            Self::KeyPrefix(Name(prefix)) => write!(f, "keys now begin with {prefix}"),
            Self::Start(target) if target.is_member() => {
                write!(f, "start member \"{target}\" of the consumer group")
            }
            Self::Start(target) => write!(f, "start {target}"),
            Self::Stop(target) => write!(f, "stop {target} (SIGTERM)"),
            Self::Kill(target) => write!(f, "kill {target} (SIGKILL)"),
            Self::Freeze(target) => write!(f, "freeze {target} (SIGSTOP)"),
            Self::Thaw(target) => write!(f, "thaw {target} (SIGCONT)"),
            Self::Restart(target) => write!(f, "restart {target}"),
            Self::Outage(length) if length.0.is_zero() => write!(f, "end the outage"),
            Self::Outage(length) => write!(f, "outage for {}", settings::Short(length.0)),
            Self::Faults(faults) => write!(f, "set faults{}", fields(faults)),
            Self::Hold(hold) => write!(f, "the service holds calls{}", fields(hold)),
            Self::Release(_) => write!(f, "the service releases the calls"),
            Self::Wait(condition) => write!(f, "wait for {condition}"),
            Self::Require(condition) => write!(f, "require {condition}"),
            Self::ProduceOdd(odd) => write!(f, "produce {odd}"),
            Self::RefuseWrites(outlet) => write!(f, "{outlet} refuses writes"),
            Self::AcceptWrites(outlet) => write!(f, "{outlet} accepts writes"),
            Self::RestartBroker(_) => write!(f, "restart the broker"),
        }
    }
}
