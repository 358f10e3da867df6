//! What one sample found. `/api/groups` is its groups as JSON.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use audit::{
    DeadLetterList, DeadLetters, GroupMember, GroupState, KeptVerdict, LedgerCopy, PartitionLag,
    Record, SharedRecords, Spans, Verdict, Waiting,
};
use mock_service::api::PollBudget;
use serde::Serialize;

use crate::status::{CHART_MS, Point, Status};

pub(crate) type Snapshots = tokio::sync::watch::Receiver<Arc<Snapshot>>;

#[derive(Debug, Clone)]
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
    pub(crate) records: SharedRecords,
    /// Or why they are unknown.
    pub(crate) dead_letters: Result<Arc<DeadLetterList>, String>,
    pub(crate) groups: Vec<Arc<Group>>,
    /// Groups that are named in the settings, or were seen lately, and that the broker has not.
    pub(crate) absent: BTreeSet<String>,
    /// Groups whose card has gone lately, each with the time.
    pub(crate) gone: BTreeMap<String, i64>,
    /// Whether the topic has more groups than are shown.
    pub(crate) too_many_groups: bool,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Group {
    pub(crate) group: String,
    /// Its start offsets then stand in place of commits.
    pub(crate) share_group: bool,
    pub(crate) topic: String,
    pub(crate) status: Status,
    pub(crate) reason: String,
    pub(crate) lag: i64,
    pub(crate) lag_seconds: Option<f64>,
    /// Of the lag, what is not finished. `None` unless a commit tells of records finished beyond it.
    pub(crate) waiting: Option<Waiting>,
    /// Of the lag, what waits behind a transaction that has long been open.
    pub(crate) behind_transaction: i64,
    /// Since the page started: records that the broker deleted before the commit had passed them,
    pub(crate) deleted_unread: i64,
    /// and the times that a commit moved backwards.
    pub(crate) rewinds: u64,
    /// The broker did not answer for this group: everything is as of `sampled_at_ms`.
    pub(crate) stale: bool,
    pub(crate) sampled_at_ms: i64,
    /// This and the next four are `None` where the broker does not describe groups.
    pub(crate) state: Option<GroupState>,
    pub(crate) members: Option<Vec<GroupMember>>,
    pub(crate) evictions: Option<u64>,
    pub(crate) eviction_loop: Option<bool>,
    pub(crate) crashes: Option<u64>,
    /// `None` without a mock service, and until it has answered.
    pub(crate) verdict: Option<Counts>,
    /// As its calls to the mock service state it.
    pub(crate) poll_budget: Option<PollBudget>,
    /// `None` if the dead-letter topic is missing or cannot be read.
    pub(crate) dead_letters: Option<DeadLetterCounts>,
    pub(crate) partitions: Vec<Partition>,
    #[serde(skip)]
    pub(crate) audit: Option<Arc<Audit>>,
    #[serde(skip)]
    pub(crate) points: Vec<Point>,
    #[serde(skip)]
    pub(crate) events: Vec<(i64, Event)>,
}

impl Group {
    /// Whether the mock service's faults are known to have no say in its calls.
    pub(crate) fn is_out_of_reach(&self) -> bool {
        self.verdict.is_some_and(|counts| counts.simulated)
            || self
                .audit
                .as_ref()
                .is_some_and(|it| it.ledger.facts.simulated)
    }

    /// What `kafka-consumer-groups.sh` adds up to: it has no lag for a partition with no commit.
    pub(crate) fn lag_by_kafkas_tool(&self) -> i64 {
        let all = self.partitions.iter().map(|partition| &partition.offsets);
        all.filter_map(|it| Some((it.end - it.committed?).max(0)))
            .sum()
    }
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct Partition {
    #[serde(flatten)]
    pub(crate) offsets: PartitionLag,
    pub(crate) lag_seconds: Option<f64>,
    /// The records at a commit that is older than the snapshot's. Empty until they are fetched.
    #[serde(skip)]
    pub(crate) at_commit: Option<Arc<VecDeque<Record>>>,
    #[serde(skip)]
    pub(crate) is_stuck: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(crate) struct DeadLetterCounts {
    pub(crate) records: usize,
    /// They may be this group's too.
    pub(crate) without_group: usize,
    /// Otherwise the topic has older ones than the page keeps.
    pub(crate) is_exact: bool,
}

impl DeadLetterCounts {
    pub(crate) fn of(list: &DeadLetterList, group: &str) -> Self {
        Self {
            records: list.of_group(Some(group)).len(),
            without_group: list.of_group(None).len(),
            is_exact: !list.is_cut_short,
        }
    }
}

/// A group's verdict, and the evidence that a record's details are taken from.
#[derive(Debug)]
pub(crate) struct Audit {
    pub(crate) verdict: KeptVerdict,
    pub(crate) ledger: LedgerCopy,
    pub(crate) dead_letters: Arc<DeadLetters>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Rebalance,
    Eviction,
    Crash,
    Rewind { partition: i32, from: i64, to: i64 },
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
    /// Of those, the ones that wait in a retry topic.
    pub(crate) retrying: usize,
    pub(crate) unknown: usize,
    pub(crate) calls: u64,
    /// The group simulates its calls, or works and sends the mock service none: no fault reaches it.
    pub(crate) simulated: bool,
    /// The mock service did not answer, or the topic was not read to its end: these are older counts.
    pub(crate) stale: bool,
}

impl Counts {
    pub(crate) fn of<'a>(verdicts: impl Iterator<Item = &'a Verdict>) -> Self {
        verdicts.fold(Self::default(), |sum, verdict| Self {
            records: sum.records + verdict.records,
            delivered: sum.delivered + verdict.delivered.len(),
            lost: sum.lost + verdict.lost.len(),
            duplicated: sum.duplicated + verdict.duplicated.len(),
            reordered: sum.reordered + verdict.reordered.len(),
            dead_lettered: sum.dead_lettered + verdict.dead_lettered.len(),
            pending: sum.pending + verdict.pending.len(),
            unknown: sum.unknown + verdict.unknown.len(),
            ..sum
        })
    }
}

impl Snapshot {
    pub(crate) fn of(topic: &str) -> Self {
        Self {
            topic: topic.to_owned(),
            sampled_at_ms: None,
            problem: None,
            unread: Vec::new(),
            lists_groups: false,
            spans: Spans::new(),
            records_per_second: None,
            records: SharedRecords::new(),
            dead_letters: Err("they have not been read yet".to_owned()),
            groups: Vec::new(),
            absent: BTreeSet::new(),
            gone: BTreeMap::new(),
            too_many_groups: false,
        }
    }

    /// Takes over the groups that have gone, and adds those that had a card in the `last`.
    pub(crate) fn note_gone(&mut self, last: &Self, now_ms: i64) {
        let mut gone = last.gone.clone();
        gone.extend(last.groups().map(|group| (group.group.clone(), now_ms)));
        gone.retain(|name, at_ms| {
            now_ms - *at_ms < CHART_MS && self.group(name).is_none() && !self.absent.contains(name)
        });
        self.gone = gone;
    }

    pub(crate) fn groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().map(|group| &**group)
    }

    pub(crate) fn group(&self, name: &str) -> Option<&Group> {
        self.groups().find(|group| group.group == name)
    }
}
