//! The requests that the embedded broker serves.

use std::ops::RangeInclusive;

pub(super) const PRODUCE: i16 = 0;
pub(super) const FETCH: i16 = 1;
const LIST_OFFSETS: i16 = 2;
pub(super) const METADATA: i16 = 3;
pub(super) const OFFSET_COMMIT: i16 = 8;
const OFFSET_FETCH: i16 = 9;
const FIND_COORDINATOR: i16 = 10;
pub(super) const JOIN_GROUP: i16 = 11;
pub(super) const HEARTBEAT: i16 = 12;
pub(super) const LEAVE_GROUP: i16 = 13;
pub(super) const SYNC_GROUP: i16 = 14;
pub(super) const API_VERSIONS: i16 = 18;
const INIT_PRODUCER_ID: i16 = 22;
const OFFSET_FOR_LEADER_EPOCH: i16 = 23;
const ADD_PARTITIONS_TO_TXN: i16 = 24;
const ADD_OFFSETS_TO_TXN: i16 = 25;
const END_TXN: i16 = 26;
pub(super) const TXN_OFFSET_COMMIT: i16 = 28;
pub(super) const CONSUMER_GROUP_HEARTBEAT: i16 = 68;

/// Each key with its versions, and the first version that is flexible.
pub(super) const SERVED: [(i16, RangeInclusive<i16>, i16); 19] = [
    (PRODUCE, 0..=10, 9),
    (FETCH, 0..=16, 12),
    (LIST_OFFSETS, 0..=7, 6),
    (METADATA, 0..=13, 9),
    (OFFSET_COMMIT, 0..=9, 8),
    (OFFSET_FETCH, 0..=6, 6),
    (FIND_COORDINATOR, 0..=3, 3),
    (JOIN_GROUP, 0..=5, 6),
    (HEARTBEAT, 0..=3, 4),
    (LEAVE_GROUP, 0..=2, 4),
    (SYNC_GROUP, 0..=3, 4),
    (API_VERSIONS, 0..=4, 3),
    (INIT_PRODUCER_ID, 0..=4, 2),
    (OFFSET_FOR_LEADER_EPOCH, 2..=2, 4),
    (ADD_PARTITIONS_TO_TXN, 0..=1, 3),
    (ADD_OFFSETS_TO_TXN, 0..=1, 3),
    (END_TXN, 0..=1, 3),
    (TXN_OFFSET_COMMIT, 0..=3, 3),
    (CONSUMER_GROUP_HEARTBEAT, 1..=1, 0),
];

/// `None` if it is not served.
pub(super) fn is_flexible(key: i16, version: i16) -> Option<bool> {
    let (_, versions, first_flexible) = SERVED.iter().find(|served| served.0 == key)?;
    (versions.contains(&version)).then_some(version >= *first_flexible)
}
