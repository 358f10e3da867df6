//! What the broker and the mock service's ledger say about a group. No consumer's word is trusted,
//! and no group is ever joined.
//!
//! [`Auditor`] is the one call for one group. It is made of [`Reader`], which reads the broker,
//! [`LedgerCopy`], which follows the ledger, and [`judge`], a pure function of what they saw.
//! [`Membership`] tells which members were evicted.

mod auditor;
mod broker;
mod commit_records;
mod coordinators;
mod dead_letter_list;
mod error;
mod eviction;
mod evidence;
mod groups;
mod kept_verdict;
mod ledger;
mod reader;
mod record;
mod records;
mod retry_topics;
mod share;
mod tail;
mod verdict;
mod waiting;
pub mod wire;
mod witness;
mod writers;

pub use auditor::{Audit, Auditor, Target};
pub use broker::{PartitionLag, Span, Spans, lags};
pub use cluster::{Commits, GroupDescription, GroupMember, GroupState};
pub use dead_letter_list::{DeadLetterList, Listed};
pub use error::Error;
pub use eviction::{
    CommitProgress, Departure, Eviction, Explanations, Interruption, Membership, SHORTEST_STAY_MS,
    STUCK_MS,
};
pub use evidence::Evidence;
pub use groups::ShareLags;
pub use kept_verdict::{KeptVerdict, SharedRecords};
pub use ledger::LedgerCopy;
pub use reader::{Reader, Sample};
pub use record::{Excerpt, Preview, Record, Records};
pub use records::DeadLetters;
pub use verdict::{Fate, Verdict, judge};
pub use waiting::Waiting;
pub use witness::calls_for;
pub use writers::Writers;
