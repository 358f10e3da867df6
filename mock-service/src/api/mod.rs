//! The JSON that the mock service speaks, and a client for it. `docs/http.md` is the reference.

mod client;
mod faults;
mod ledger;
mod lenient;
mod table;

use std::time::{SystemTime, UNIX_EPOCH};

pub use client::{MockClient, MockError};
pub use faults::{CHANGES_KEPT, FaultChange, FaultState, Faults, HeldCall, Hold, RecordRange};
pub use ledger::{
    Call, CallOutcome, Dropped, GroupCalls, LedgerPage, LedgerQuery, LedgerSummary, RecordCalls,
};
use serde::{Deserialize, Serialize};
pub(crate) use table::insert_tightly;
pub use table::{CallTable, Entries, Entry};

pub use crate::caller::parse_key;

/// A record's place in its topic.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(deny_unknown_fields)]
pub struct RecordId {
    #[serde(deserialize_with = "lenient::partition")]
    pub partition: i32,
    #[serde(deserialize_with = "lenient::offset")]
    pub offset: i64,
}

impl RecordId {
    pub fn new(partition: i32, offset: i64) -> Self {
        Self { partition, offset }
    }
}

impl std::fmt::Display for RecordId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.partition, self.offset)
    }
}

/// The body of every refusal.
#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

/// Milliseconds since 1970: the unit of every time on the wire, and of Kafka's timestamps.
pub fn now_ms() -> i64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_millis() as i64)
}
