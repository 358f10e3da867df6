//! What a verdict rests on.

use crate::{DeadLetters, LedgerCopy, PartitionLag, Records};

#[derive(Debug, Clone, Copy)]
pub struct Evidence<'a> {
    /// Read before the rest.
    pub partitions: &'a [PartitionLag],
    pub records: &'a Records,
    pub dead_letters: &'a DeadLetters,
    pub ledger: &'a LedgerCopy,
    /// The caller knows that the group began at the log's start, calls this mock service, and
    /// did nothing before the ledger began. Then only what a bound has dropped is unknown.
    pub whole_history: bool,
}
