//! What the mock service remembers about the calls it got.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{PollBudget, RecordId};

/// How a call ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallOutcome {
    /// Answered with 200.
    Accepted,
    /// Accepted, but the answer was withheld.
    Unanswered,
    /// Answered with this status.
    Failed(u16),
    /// The service closed the connection.
    Disconnected,
    /// The caller hung up while the call was held or slow, so the work was never done.
    Abandoned,
}

impl CallOutcome {
    /// Whether the service did the work.
    pub fn is_accepted(self) -> bool {
        matches!(self, Self::Accepted | Self::Unanswered)
    }
}

/// One finished call.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// 1 for the record's first call.
    pub attempt: u32,
    /// When it ended.
    pub at_ms: i64,
    /// The ledger's version at its end, which orders calls exactly.
    pub version: u64,
    pub outcome: CallOutcome,
}

/// One group's calls for one record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordCalls {
    pub record: RecordId,
    /// The ledger's version when this last changed.
    pub version: u64,
    /// When a call last began or ended.
    pub changed_at_ms: i64,
    pub attempts: u32,
    pub accepted: u32,
    pub in_flight: u32,
    /// A few of the calls, oldest first. The first and the last accepted one are always kept.
    pub calls: Vec<Call>,
}

/// What the ledger has dropped to stay within its bound.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// Every record that last changed at or before this version is gone.
    pub version: u64,
    /// No dropped call is later than this.
    pub at_ms: i64,
    /// The highest dropped offset of each partition.
    pub offsets: BTreeMap<i32, i64>,
}

/// The query of `GET /ledger/records`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LedgerQuery {
    #[serde(default)]
    pub group: String,
    pub topic: String,
    /// Only what changed after this version.
    #[serde(default)]
    pub after: u64,
}

/// One group's records of one topic, in the order of their last change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerPage {
    /// Changes when the service restarts or the ledger is cleared: read again from version 0.
    pub run: u32,
    /// When the history begins.
    pub started_at_ms: i64,
    /// From and until when the service was away, for the latest stops that the history survived.
    pub downtimes_ms: Vec<(i64, i64)>,
    /// All of the group's calls for the topic, dropped ones too.
    pub calls: u64,
    /// These two are as in [`GroupCalls`].
    #[serde(default)]
    pub simulated: bool,
    pub poll_budget: Option<PollBudget>,
    pub dropped: Dropped,
    pub records: Vec<RecordCalls>,
    /// Whether to ask again, after the last record's version.
    pub more: bool,
}

/// One line of the summary.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct GroupCalls {
    /// Empty for calls that named no group.
    pub group: String,
    /// Empty for calls without a usable `Idempotency-Key`.
    pub topic: String,
    pub calls: u64,
    /// Of those, how many the service accepted, and how many it refused with 429.
    pub accepted: u64,
    pub throttled: u64,
    pub in_flight: u64,
    /// How many records the ledger holds now.
    pub records: usize,
    /// The latest call was simulated by the consumer, so no fault had a say in it.
    pub simulated: bool,
    /// What the latest call stated in `X-Poll-Budget`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll_budget: Option<PollBudget>,
}

/// The answer of `GET /ledger`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LedgerSummary {
    /// See [`LedgerPage::run`].
    #[serde(default)]
    pub run: u32,
    pub started_at_ms: i64,
    pub groups: Vec<GroupCalls>,
    /// Calls with no `X-Consumer-Group`, since the service started.
    pub calls_without_group: u64,
    /// Calls with no usable `Idempotency-Key`, since the service started.
    pub calls_without_key: u64,
    /// The latest key that was not `<topic>-<partition>-<offset>`.
    pub last_bad_key: Option<String>,
}

impl LedgerSummary {
    /// A group's calls, whatever their key; `None` counts every group's.
    pub fn calls(&self, group: Option<&str>) -> u64 {
        self.sum(group, |line| line.calls)
    }

    /// One of the counts, over a group's topics; `None` sums over every group's.
    pub fn sum(&self, group: Option<&str>, count: impl Fn(&GroupCalls) -> u64) -> u64 {
        let is_asked = |line: &&GroupCalls| group.is_none_or(|name| line.group == name);
        self.groups.iter().filter(is_asked).map(count).sum()
    }
}
