//! What one sample found. `/api/groups` is its groups as JSON.

use std::sync::Arc;

use audit::{GroupState, Member, PartitionLag, Spans, Verdict};
use serde::Serialize;

use crate::members::Event;
use crate::status::{Point, Status};
use crate::strip::Cell;

pub(crate) type Snapshots = tokio::sync::watch::Receiver<Arc<Snapshot>>;

#[derive(Debug, Clone, Default)]
pub(crate) struct Snapshot {
    pub(crate) topic: String,
    /// When the broker last answered. `None` if it never has.
    pub(crate) sampled_at_ms: Option<i64>,
    /// Why the latest sample failed. The rest is then from the last one that did not.
    pub(crate) problem: Option<String>,
    /// What the latest sample could not read, although the broker answered.
    pub(crate) unread: Vec<String>,
    pub(crate) lists_groups: bool,
    pub(crate) spans: Spans,
    pub(crate) records_per_second: Option<f64>,
    pub(crate) groups: Vec<Group>,
    /// Whether the topic has more groups than are shown.
    pub(crate) too_many_groups: bool,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Group {
    pub(crate) group: String,
    pub(crate) topic: String,
    pub(crate) status: Status,
    pub(crate) reason: String,
    pub(crate) lag: i64,
    pub(crate) lag_seconds: Option<f64>,
    /// The broker did not answer for this group: everything is as of `sampled_at_ms`.
    pub(crate) stale: bool,
    pub(crate) sampled_at_ms: i64,
    /// This and the next three are `None` where the broker does not describe groups.
    pub(crate) state: Option<GroupState>,
    pub(crate) members: Option<Vec<Member>>,
    pub(crate) evictions: Option<u64>,
    pub(crate) eviction_loop: Option<bool>,
    /// `None` without a mock service, and until it has answered.
    pub(crate) verdict: Option<Counts>,
    pub(crate) partitions: Vec<Partition>,
    #[serde(skip)]
    pub(crate) points: Vec<Point>,
    #[serde(skip)]
    pub(crate) events: Vec<(i64, Event)>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Partition {
    #[serde(flatten)]
    pub(crate) offsets: PartitionLag,
    pub(crate) lag_seconds: Option<f64>,
    #[serde(skip)]
    pub(crate) cells: Arc<[Cell]>,
}

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub(crate) struct Counts {
    pub(crate) records: usize,
    pub(crate) delivered: usize,
    pub(crate) lost: usize,
    pub(crate) duplicated: usize,
    pub(crate) reordered: usize,
    pub(crate) dead_lettered: usize,
    pub(crate) pending: usize,
    pub(crate) unknown: usize,
    pub(crate) calls: u64,
    /// The group works, but the mock service gets no calls from it.
    pub(crate) simulated: bool,
    /// The mock service did not answer, or the topic was not read to its end: these are older counts.
    pub(crate) stale: bool,
}

impl Counts {
    pub(crate) fn of(verdict: &Verdict) -> Self {
        Self {
            records: verdict.records,
            delivered: verdict.delivered.len(),
            lost: verdict.lost.len(),
            duplicated: verdict.duplicated.len(),
            reordered: verdict.reordered.len(),
            dead_lettered: verdict.dead_lettered.len(),
            pending: verdict.pending.len(),
            unknown: verdict.unknown.len(),
            ..Self::default()
        }
    }
}

impl Snapshot {
    pub(crate) fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.group == name)
    }
}
