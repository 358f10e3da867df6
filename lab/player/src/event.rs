//! One thing that happened in a run: a step of the timeline, or what the broker or the service saw.

use audit::GroupMember;
use mock_service::api::{CallOutcome, Faults, RecordId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Event {
    /// Since the run began.
    pub at_ms: i64,
    #[serde(flatten)]
    pub change: Change,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Change {
    Step {
        text: String,
    },
    Process {
        member: String,
        state: ProcessState,
    },
    /// What the service does from now on. An outage's length is 1 while it lasts.
    Faults(Faults),
    /// The partition now ends before this offset.
    End(RecordId),
    Commit(RecordId),
    /// The event's time is the call's end.
    Call(Call),
    /// The record has this mark from now until the end.
    Mark {
        #[serde(flatten)]
        record: RecordId,
        mark: Mark,
    },
    Group {
        members: Vec<GroupMember>,
        is_rebalancing: bool,
    },
    /// It has no client id if the member was back by the next sample.
    Eviction {
        client_id: Option<String>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProcessState {
    Running,
    Frozen,
    Ended,
    /// No step asked for its exit.
    Crashed,
    IgnoredSigterm,
}

/// As the mock service logs it when it writes it to the ledger.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub member: String,
    pub partition: i32,
    pub offset: i64,
    pub key: Option<String>,
    pub attempt: u32,
    pub took_ms: i64,
    #[serde(deserialize_with = "from_json")]
    pub outcome: CallOutcome,
}

impl Call {
    pub fn record(&self) -> RecordId {
        RecordId::new(self.partition, self.offset)
    }
}

/// A log's fields are flat, so the outcome is JSON within a text.
fn from_json<'de, D: serde::Deserializer<'de>>(input: D) -> Result<CallOutcome, D::Error> {
    serde_json::from_str(&String::deserialize(input)?).map_err(serde::de::Error::custom)
}

/// The sets of the audit's verdict. A record in none of them is pending.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mark {
    Delivered,
    Reordered,
    Duplicated,
    DeadLettered,
    Lost,
    Unknown,
}
