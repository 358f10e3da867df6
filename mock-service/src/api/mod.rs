//! The JSON that the mock service speaks, and a client for it. `docs/page.md` is the reference.

mod client;
mod faults;
mod ledger;
mod lenient;
mod table;

pub use client::{MockClient, MockError};
pub use cluster::{RecordId, now_ms};
pub use common::kafka::PollBudget;
pub use faults::{FaultChange, FaultState, Faults, HeldCall, Hold, RecordRange};
pub use ledger::{
    Call, CallOutcome, Dropped, GroupCalls, LedgerPage, LedgerQuery, LedgerSummary, RecordCalls,
};
pub use serve::ErrorBody;
pub(crate) use table::insert_tightly;
pub use table::{CallTable, Entries, Entry};

pub use crate::caller::parse_key;
