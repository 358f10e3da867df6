//! What is remembered of one group between samples, and how a sample becomes its card. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use audit::{GroupDescription, GroupState, PartitionLag, Record, STUCK_MS, Waiting};
use cluster::admin::CommitMetadata;

use crate::calls::{Activity, Calls, Failing};
use crate::log::{Log, OpenTransaction};
use crate::members::Members;
use crate::reason::{self, Causes};
use crate::snapshot::{Counts, Event, Group, Partition};
use crate::status::{CHART_MS, History, Observation, Status};

/// After this long without a change, every status has settled and a group is quiet.
const QUIET_MS: i64 = STUCK_MS + 5000;
/// How often a quiet group is sampled.
pub(crate) const QUIET_INTERVAL_MS: i64 = 10_000;
/// A transaction that is open for less holds nothing up.
const LONG_TRANSACTION_MS: i64 = 5000;

/// One sample's findings on one group.
pub(crate) struct Findings<'a> {
    pub(crate) now_ms: i64,
    pub(crate) name: &'a str,
    pub(crate) is_share_group: bool,
    pub(crate) topic: &'a str,
    pub(crate) partitions: &'a [PartitionLag],
    pub(crate) metadata: &'a CommitMetadata,
    pub(crate) description: Option<GroupDescription>,
    pub(crate) failing: Option<Failing>,
    pub(crate) log: &'a Log,
    /// Whether the log's records were read to its end.
    pub(crate) is_complete: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Tracker {
    /// When it last had to do with the topic.
    pub(crate) seen_at_ms: i64,
    /// As the broker's list had it at the last sample.
    pub(crate) listed_state: Option<GroupState>,
    pub(crate) calls: Calls,
    /// Where the commit is older than the records that are kept: its offset, and the records
    /// there, which are empty until they have been fetched.
    pub(crate) far_behind: BTreeMap<i32, (i64, Arc<VecDeque<Record>>)>,
    /// The latest card.
    pub(crate) group: Option<Arc<Group>>,
    changed_at_ms: i64,
    history: History,
    members: Members,
    events: VecDeque<(i64, Event)>,
    /// When each partition's oldest uncommitted record was written.
    oldest_ms: BTreeMap<i32, i64>,
    rewinds: u64,
    deleted_unread: i64,
}

impl Tracker {
    /// Something has happened that may change its card.
    pub(crate) fn wake(&mut self, now_ms: i64) {
        self.changed_at_ms = now_ms;
    }

    pub(crate) fn is_due(&self, now_ms: i64) -> bool {
        let is_quiet = |group: &Arc<Group>| {
            let has_members = (group.members.as_ref()).is_some_and(|members| !members.is_empty());
            !group.stale
                && (group.status == Status::CaughtUp || !has_members)
                && group.sampled_at_ms - self.changed_at_ms >= QUIET_MS
                && (0..QUIET_INTERVAL_MS).contains(&(now_ms - group.sampled_at_ms))
        };
        !self.group.as_ref().is_some_and(is_quiet)
    }

    pub(crate) fn has_committed(&self) -> bool {
        let mut partitions = self.group.iter().flat_map(|group| &group.partitions);
        partitions.any(|partition| partition.offsets.committed.is_some())
    }

    /// The broker did not answer for it.
    pub(crate) fn go_stale(&mut self) {
        self.members.lose_sight();
        if let Some(group) = self.group.as_mut().filter(|group| !group.stale) {
            Arc::make_mut(group).stale = true;
        }
    }

    pub(crate) fn activity(&self) -> Activity {
        Activity {
            may_have_members: !self.members.are_none(),
            commit_moved_at_ms: self.history.moved_at_ms(),
        }
    }

    pub(crate) fn observe(&mut self, findings: Findings<'_>) {
        let now_ms = findings.now_ms;
        self.compare_with_last(&findings);
        let (mut partitions, work): (Vec<Partition>, Vec<PartitionLag>) = (findings.partitions)
            .iter()
            .map(|offsets| self.partition(offsets, &findings))
            .unzip();
        let ages = partitions.iter().map(|partition| partition.lag_seconds);
        let lag_seconds = (ages.clone().flatten().reduce(f64::max))
            .filter(|&age| age > 0.0 || ages.clone().all(|age| age.is_some()));
        let (behind_transaction, transaction_ms) = behind_transactions(&findings);
        let waiting = waiting(&findings);

        let sample = Observation {
            now_ms,
            partitions: &work,
            lag_ms: lag_seconds.map(|seconds| (seconds * 1000.0) as i64),
            behind_transaction,
        };
        if self.history.observe(sample) {
            self.members.lose_sight();
        }
        let poll_budget = self.calls.ledger.facts.poll_budget;
        let last_budget = self.group.as_ref().and_then(|group| group.poll_budget);
        if last_budget
            .zip(poll_budget)
            .is_some_and(|(old, new)| old != new)
        {
            self.members.end_loops();
        }
        let described = findings.description.as_ref();
        if let Some(GroupDescription { members, .. }) = described {
            let calls = &self.calls.ledger.records;
            (self.events).extend(self.members.observe(members, &self.history, calls, now_ms));
        } else {
            self.members.lose_sight();
        }
        self.events
            .retain(|&(at_ms, _)| (now_ms - at_ms).abs() <= CHART_MS);

        let is_stopped = described.is_some() && self.members.is_stopped(&self.history, now_ms);
        // A loop that gives each record up in time works through one partition while the others wait.
        let is_only_slow =
            (poll_budget.zip(self.history.moved_at_ms())).is_some_and(|(budget, at_ms)| {
                budget.is_safe()
                    && now_ms - at_ms < STUCK_MS.saturating_add_unsigned(budget.worst_ms)
            });
        let status = match self.history.judge(sample, is_stopped) {
            Status::Stuck if is_only_slow => Status::FallingBehind,
            Status::CaughtUp if transaction_ms >= STUCK_MS => Status::Stuck,
            Status::CaughtUp if behind_transaction > 0 => Status::FallingBehind,
            status => status,
        };
        let stuck = self.history.stuck(now_ms);
        for partition in &mut partitions {
            partition.is_stuck = stuck.contains_key(&partition.offsets.partition);
        }
        let causes = Causes {
            stuck,
            eviction_loop_ms: self.members.eviction_loop_ms(),
            failing: findings.failing,
            transaction_ms: (behind_transaction > 0).then_some(transaction_ms),
        };
        let mut group = Group {
            dead_letters: None,
            group: findings.name.to_owned(),
            share_group: findings.is_share_group,
            topic: findings.topic.to_owned(),
            status,
            reason: String::new(),
            lag: findings.partitions.iter().map(|it| it.lag).sum(),
            lag_seconds,
            waiting,
            behind_transaction,
            deleted_unread: self.deleted_unread,
            rewinds: self.rewinds,
            stale: false,
            sampled_at_ms: now_ms,
            state: described.map(|description| description.state),
            evictions: described.map(|_| self.members.evictions),
            eviction_loop: described.map(|_| causes.eviction_loop_ms.is_some()),
            crashes: described.map(|_| self.members.crashes),
            members: findings.description.map(|description| description.members),
            verdict: self.calls.counts().map(|counts| Counts {
                simulated: counts.simulated && status != Status::Stopped,
                ..counts
            }),
            poll_budget,
            partitions,
            audit: (self.calls.audit.as_ref()).map(|(audit, _)| Arc::clone(audit)),
            points: self.history.points.clone().into(),
            events: self.events.clone().into(),
        };
        group.reason = reason::of(&group, &causes);
        self.group = Some(Arc::new(group));
    }

    /// Notes a change, a commit that has moved backwards, and records deleted before the commit.
    fn compare_with_last(&mut self, findings: &Findings<'_>) {
        let last = self.group.as_deref();
        let members = findings.description.as_ref().map(|it| &it.members);
        let mut has_changed = last.is_none_or(|it| it.stale || it.members.as_ref() != members);
        let mut rewind = None;
        for (index, new) in findings.partitions.iter().enumerate() {
            let old = last.and_then(|group| Some(group.partitions.get(index)?.offsets));
            has_changed |= old != Some(*new);
            let Some(to) = new.committed else { continue };
            let counted_until = old
                .filter(|old| old.committed.is_some())
                .map(|old| old.start);
            self.deleted_unread += (new.start - to.max(counted_until.unwrap_or(0))).max(0);
            if let Some(from) = old.and_then(|old| old.committed).filter(|&from| to < from) {
                let partition = new.partition;
                rewind.get_or_insert(Event::Rewind {
                    partition,
                    from,
                    to,
                });
            }
        }
        // A share group's start offset is known only roughly after the broker has been away.
        let rewind = rewind.filter(|_| !findings.is_share_group);
        self.rewinds += u64::from(rewind.is_some());
        self.events
            .extend(rewind.map(|event| (findings.now_ms, event)));
        if has_changed {
            self.wake(findings.now_ms);
        }
    }

    /// Also returns its offsets with only the lag that the group could work on: neither a
    /// transaction's marker nor what waits behind an open one, which would look stuck for ever.
    fn partition(
        &mut self,
        offsets: &PartitionLag,
        findings: &Findings<'_>,
    ) -> (Partition, PartitionLag) {
        let (id, now_ms) = (offsets.partition, findings.now_ms);
        let at_commit = self.far_behind.get(&id).map(|(_, it)| Arc::clone(it));
        let open = holding_up(offsets, findings.log);
        let mut work = *offsets;
        if let Some(open) = open {
            work.lag -= offsets.end - open.first_offset;
            work.end = open.first_offset;
        }
        let oldest = work.oldest_uncommitted().and_then(|offset| {
            let records = at_commit.as_ref().or(findings.log.records.get(&id))?;
            records.get(records.partition_point(|record| record.offset < offset))
        });
        if oldest.is_none() && at_commit.is_none() && findings.is_complete {
            work.lag = 0;
        }
        let lag_ms = if work.lag == 0 {
            self.oldest_ms.remove(&id);
            Some(open.map_or(0, |open| now_ms - open.seen_since_ms))
        } else {
            // Until a far-off record has been fetched, the one before it stands in.
            (self.oldest_ms).extend(oldest.map(|record| (id, record.written_ms.unwrap_or(0))));
            let written_ms = self.oldest_ms.get(&id).filter(|&&at_ms| at_ms > 0);
            written_ms.map(|at_ms| (now_ms - at_ms).max(0))
        };
        let partition = Partition {
            offsets: *offsets,
            lag_seconds: lag_ms.map(|millis| millis as f64 / 1000.0),
            at_commit,
            is_stuck: false,
        };
        (partition, work)
    }
}

fn waiting(findings: &Findings<'_>) -> Option<Waiting> {
    let told = Vec::from_iter(findings.partitions.iter().map(|lag| {
        let records = findings.log.records.get(&lag.partition)?;
        Waiting::of(lag, findings.metadata.get(&lag.partition)?, records)
    }));
    let each = told.iter().zip(findings.partitions);
    told.iter().any(Option::is_some).then(|| Waiting {
        at_least: each
            .map(|(told, all)| told.map_or(all.lag, |it| it.at_least))
            .sum(),
        is_exact: told.iter().flatten().all(|it| it.is_exact),
    })
}

/// A partition's open transaction, unless the group reads uncommitted records and has passed it.
fn holding_up(offsets: &PartitionLag, log: &Log) -> Option<OpenTransaction> {
    let open = *log.transactions.get(&offsets.partition)?;
    (offsets.end - offsets.lag <= open.first_offset).then_some(open)
}

/// How many records wait behind transactions that have long been open, and the longest wait.
fn behind_transactions(findings: &Findings<'_>) -> (i64, i64) {
    let waits = findings.partitions.iter().filter_map(|offsets| {
        let open = holding_up(offsets, findings.log)?;
        let wait_ms = findings.now_ms - open.seen_since_ms;
        (wait_ms >= LONG_TRANSACTION_MS).then_some((offsets.end - open.first_offset, wait_ms))
    });
    waits.fold((0, 0), |all, one| (all.0 + one.0, all.1.max(one.1)))
}

#[cfg(test)]
mod tests {
    use audit::{Span, lags};

    use super::*;

    fn observe(tracker: &mut Tracker, second: i64, start: i64, committed: i64) -> Arc<Group> {
        observe_in(&Log::default(), tracker, second, start, committed)
    }

    fn observe_in(
        log: &Log,
        tracker: &mut Tracker,
        second: i64,
        start: i64,
        committed: i64,
    ) -> Arc<Group> {
        let spans = [(0, Span { start, end: 100 })].into();
        tracker.observe(Findings {
            now_ms: second * 1000,
            name: "group",
            is_share_group: false,
            topic: "topic",
            partitions: &lags(&spans, &[(0, committed)].into()),
            metadata: &CommitMetadata::new(),
            description: None,
            failing: None,
            log,
            is_complete: true,
        });
        tracker.group.clone().unwrap()
    }

    #[test]
    fn a_group_in_which_nothing_changes_is_sampled_less_often_until_something_does() {
        let mut tracker = Tracker::default();
        let mut sampled = Vec::new();
        for second in 0..80 {
            if second == 70 {
                tracker.wake(second * 1000);
            }
            if tracker.is_due(second * 1000) {
                sampled.push(observe(&mut tracker, second, 0, 100).sampled_at_ms / 1000);
            }
        }
        assert!((0..=35).chain([45, 55, 65]).chain(70..80).eq(sampled));
    }

    #[test]
    fn a_group_that_commits_within_its_poll_budget_is_slow_and_not_stuck() {
        let after = |seconds, max_poll_interval_ms| {
            let mut tracker = Tracker::default();
            tracker.calls.ledger.facts.poll_budget = Some(mock_service::api::PollBudget {
                records: 1,
                calls: 14,
                call_ms: 4000,
                worst_ms: 56_000,
                max_poll_interval_ms,
            });
            let mut log = Log::default();
            log.records
                .insert(0, Arc::new((0..100).map(|it| Record::at(it, 1)).collect()));
            for second in 0..=seconds {
                observe_in(&log, &mut tracker, second, 0, second.min(1));
            }
            tracker.group.unwrap().status
        };
        assert_eq!(after(55, 60_000), Status::FallingBehind);
        assert_eq!([after(90, 60_000), after(55, 50_000)], [Status::Stuck; 2]);
    }

    #[test]
    fn each_deleted_record_is_counted_once_and_stays_counted() {
        let mut tracker = Tracker::default();
        let steps = [(30, 10), (30, 10), (50, 10), (50, 70), (60, 70), (80, 70)];
        let counts =
            steps.map(|(start, commit)| observe(&mut tracker, 0, start, commit).deleted_unread);
        assert_eq!(counts, [20, 20, 40, 40, 40, 50]);
    }
}
