//! Everything that the service refuses for its size. `docs/page.md` lists the main ones.

use axum::http::StatusCode;
use serve::Refusal;

pub(crate) const MAX_RECORD_BYTES: usize = 16 * 1024 * 1024;
pub(crate) const MAX_GROUPS: usize = 200;
const MAX_GROUP_BYTES: usize = 1024;
pub(crate) const MAX_LISTED_RECORDS: usize = 1000;
pub(crate) const MAX_HOLDS: usize = 100;
pub(crate) const MAX_PARTITIONS: i32 = 100_000;
/// Kafka's own limit.
pub(crate) const MAX_TOPIC_BYTES: usize = 249;

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum OverLimit {
    #[error(
        "the ledger is full, with {MAX_GROUPS} groups (one counts once for each topic): clear it with DELETE /ledger"
    )]
    LedgerGroups,
    #[error("{MAX_GROUPS} groups already have faults of their own: reset them with DELETE /faults")]
    GroupFaults,
    #[error("a group's name is at most {MAX_GROUP_BYTES} bytes")]
    GroupName,
    #[error("a list names at most {MAX_LISTED_RECORDS} records, keys or partitions")]
    ListedRecords,
    #[error("{MAX_HOLDS} holds are already set: release them with DELETE /holds")]
    Holds,
}

impl From<OverLimit> for Refusal {
    fn from(limit: OverLimit) -> Self {
        let status = match limit {
            // Not a 4xx, which a consumer may take for a bad record and dead-letter.
            OverLimit::LedgerGroups => StatusCode::INSUFFICIENT_STORAGE,
            OverLimit::GroupName => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Refusal(status, limit.to_string())
    }
}

pub(crate) fn check_group(name: Option<&str>) -> Result<(), OverLimit> {
    let fits = name.unwrap_or_default().len() <= MAX_GROUP_BYTES;
    fits.then_some(()).ok_or(OverLimit::GroupName)
}

pub(crate) fn check_list(list: impl IntoIterator) -> Result<(), OverLimit> {
    let beyond = list.into_iter().nth(MAX_LISTED_RECORDS);
    beyond.map_or(Ok(()), |_| Err(OverLimit::ListedRecords))
}
