//! The truth about each record, kept apart from anything that a consumer believes, and the
//! promises that are checked against it at every call, commit and revoke.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use fastrand::Rng;
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;

use crate::client::{Rebalance, TopicPartition};
use crate::engine::{Checkpoint, Commit};
use crate::memory::{Cluster, Log, MemberId, Observer};
use crate::poller::Snapshot;
use crate::{Ordering, Record};

pub(super) struct Truth {
    pub(super) record: Record,
    pub(super) written_at: Instant,
    /// The index of the record that must be finished before this one starts.
    pub(super) previous: Option<usize>,
    /// Finished, as far as the present or next owner has to know.
    pub(super) is_done: bool,
    pub(super) first_done_at: Option<Instant>,
    /// When its present owner finished it.
    done_at: Option<Instant>,
    /// The members that have finished it, or known that it was, and may not have committed that.
    pub(super) known_to: Vec<MemberId>,
    pub(super) is_compacted: bool,
    pub(super) is_dead_lettered: bool,
    pub(super) is_running: bool,
    pub(super) calls: u32,
}

#[derive(Default)]
pub(super) struct Partition {
    pub(super) records: Vec<Truth>,
    pub(super) owner: Option<MemberId>,
    /// Whether something has happened since the revoke began that excuses repeats.
    pub(super) is_disturbed: bool,
    /// Retention has deleted what lies before.
    pub(super) log_start: i64,
    /// All that was written to the progress topic.
    pub(super) snapshots: Vec<String>,
    /// The member that last lost it, the commit at that time, and what that member had finished.
    lost_by: Option<(MemberId, Option<Commit>, Vec<bool>)>,
    last_in_lane: HashMap<Vec<u8>, usize>,
}

/// How often the histories reached the cases that the checks are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Seen {
    CleanRevokeWithMetadata,
    KeyInheritedByMark,
    ProgressInheritedFromTopic,
    ProgressRemembered,
    CallCutShort,
    CallWhileBreakerOpen,
    BatchWithOneKeyTwice,
    DeadLetter,
}

pub(super) struct Oracle {
    pub(super) ordering: Ordering,
    pub(super) partitions: Vec<Partition>,
    pub(super) lost: HashSet<MemberId>,
    pub(super) failing_requests_percent: u8,
    /// Whether a commit can say all that is finished.
    pub(super) has_room_for_progress: bool,
    pub(super) fetched_bytes: usize,
    pub(super) was_away_at: Option<Instant>,
    pub(super) repeats: usize,
    pub(super) broken: Option<&'static str>,
    pub(super) seen: HashSet<Seen>,
    pub(super) random: Rng,
}

impl Partition {
    pub(super) fn append(&mut self, record: Record, ordering: Ordering) {
        let lane = match ordering {
            Ordering::Key => record.key(),
            Ordering::Partition => Some(&[][..]),
            Ordering::None => None,
        };
        let index = self.records.len();
        self.records.push(Truth {
            previous: lane.and_then(|lane| self.last_in_lane.insert(lane.to_vec(), index)),
            record,
            written_at: Instant::now(),
            is_done: false,
            first_done_at: None,
            done_at: None,
            known_to: Vec::new(),
            is_compacted: false,
            is_dead_lettered: false,
            is_running: false,
            calls: 0,
        });
    }

    pub(super) fn truncate(&mut self, end: i64) {
        let kept = self.index_of(end);
        self.last_in_lane.retain(|_, last| {
            let mut earlier = std::iter::successors(Some(*last), |it| self.records[*it].previous);
            earlier.find(|it| *it < kept).map(|it| *last = it).is_some()
        });
        self.records.truncate(kept);
        self.lost_by = None;
    }

    fn index_of(&self, offset: i64) -> usize {
        (self.records).partition_point(|truth| truth.record.offset() < offset)
    }

    fn covered_by(&self, commit: Option<&Commit>) -> Vec<bool> {
        self.records.iter().map(self.coverage(commit)).collect()
    }

    /// Whether the commit says that a record is finished.
    fn coverage(&self, commit: Option<&Commit>) -> impl Fn(&Truth) -> bool {
        let checkpoint = commit.map_or(Checkpoint::at(0), |commit| {
            let read = match Snapshot::of(commit) {
                Some(snapshot) => (self.snapshots.iter().rfind(|text| snapshot.has_text(text)))
                    .map(|text| Checkpoint::of_text(text).unwrap()),
                None => Checkpoint::decode(commit.offset, commit.metadata.as_bytes()),
            };
            read.unwrap_or(Checkpoint::at(commit.offset))
        });
        let marks: HashMap<u64, i64> = checkpoint
            .marks
            .iter()
            .map(|it| (it.hash, it.offset))
            .collect();
        let committed = commit.map_or(0, |it| it.offset);
        move |Truth { record, .. }: &Truth| {
            let offset = record.offset();
            let is_marked = marks
                .get(&record.entry().key_hash)
                .is_some_and(|from| offset >= *from);
            let range = checkpoint.finished.partition_point(|it| it.end <= offset);
            offset < committed
                || (checkpoint
                    .finished
                    .get(range)
                    .is_some_and(|it| it.contains(&offset))
                    && record.entry().leader_epoch <= checkpoint.horizon.leader_epoch
                    && !(is_marked && record.key().is_some()))
        }
    }

    /// However an assignment ends, what it leaves to repeat was finished within ten commit intervals,
    /// and the calls that were running by then.
    pub(super) fn assert_little_is_uncommitted(&self, log: &Log) {
        let records = self
            .records
            .iter()
            .zip(self.covered_by(log.commit.as_ref()));
        let times = records.filter_map(|(truth, is_covered)| {
            truth
                .done_at
                .filter(|_| !is_covered && !truth.is_dead_lettered)
        });
        let span = times
            .clone()
            .max()
            .zip(times.min())
            .map(|(last, first)| last - first);
        assert!(
            span <= Some(Duration::from_millis(12_500)),
            "{span:?} of work is uncommitted"
        );
    }

    /// From now on, only what the commit vouches for may not be repeated.
    pub(super) fn lose_owner(&mut self, log: &Log) {
        let covered = self.covered_by(log.commit.as_ref());
        for (truth, is_covered) in self.records.iter_mut().zip(covered) {
            truth
                .known_to
                .extend(self.owner.filter(|_| truth.is_done && !is_covered));
            (truth.is_done, truth.done_at) = (is_covered, None);
        }
        self.owner = None;
    }
}

impl Oracle {
    pub(super) fn truth(&mut self, record: &Record) -> &mut Truth {
        let partition = &mut self.partitions[record.partition() as usize];
        let index = partition.index_of(record.offset());
        &mut partition.records[index]
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Truth> {
        self.partitions.iter().flat_map(|it| &it.records)
    }

    pub(super) fn begin_call(&mut self, member: MemberId, records: &[Record]) {
        for (position, record) in records.iter().enumerate() {
            let partition = &self.partitions[record.partition() as usize];
            let truth = &partition.records[partition.index_of(record.offset())];
            assert_eq!(
                partition.owner,
                Some(member),
                "{record:?} is not this member's"
            );
            assert!(!truth.is_running, "{record:?} runs twice at once");
            assert!(!truth.is_done, "{record:?} is repeated");
            let mut earlier =
                std::iter::successors(Some(truth), |it| Some(&partition.records[it.previous?]))
                    .skip(1);
            let is_beside = |it: &Truth| {
                records.iter().any(|other| {
                    other.partition() == record.partition() && other.offset() == it.record.offset()
                })
            };
            if let Some(previous) =
                earlier.find(|it| !it.is_compacted || it.is_done || it.is_running || is_beside(it))
            {
                let place = |it: &Record| (it.partition(), it.offset());
                let is_ahead = |it: &Record| place(it) == place(&previous.record);
                let is_in_batch = records[..position].iter().any(is_ahead);
                let is_over = previous.is_done || previous.record.offset() < partition.log_start;
                let is_over = is_over || previous.known_to.contains(&member);
                assert!(
                    is_in_batch || (is_over && !previous.is_running),
                    "{record:?} is out of order, before {:?}",
                    previous.record
                );
                self.seen
                    .extend(is_in_batch.then_some(Seen::BatchWithOneKeyTwice));
            }
            self.repeats += usize::from(truth.first_done_at.is_some());
            let truth = self.truth(record);
            (truth.is_running, truth.calls) = (true, truth.calls + 1);
        }
    }

    pub(super) fn finish(&mut self, record: &Record) {
        let truth = self.truth(record);
        (truth.is_done, truth.done_at) = (true, Some(Instant::now()));
        truth.first_done_at.get_or_insert_with(Instant::now);
    }
}

impl Observer for Oracle {
    fn commit(&mut self, member: MemberId, key: &TopicPartition, log: &Log, commit: &Commit) {
        let partition = &mut self.partitions[key.1 as usize];
        let is_owner = partition.owner == Some(member) && !self.lost.contains(&member);
        assert!(is_owner, "a commit for {key:?} is not from its owner");
        let before = log.commit.as_ref().map_or(0, |it| it.offset);
        assert!(commit.offset >= before, "the commit of {key:?} moved back");
        let covers = partition.coverage(Some(commit));
        for truth in &partition.records {
            let is_over = truth.first_done_at.is_some()
                || truth.record.offset() < log.start
                || truth.is_compacted;
            assert!(
                is_over || !covers(truth),
                "{commit:?} passes the unfinished {:?}",
                truth.record
            );
        }
    }

    fn progress_written(&mut self, text: &str) {
        (self.partitions.iter_mut()).for_each(|it| it.snapshots.push(text.to_owned()));
    }

    fn dead_letter(&mut self, source: &Record, _: Record) {
        if !source.source().has_ended() {
            self.finish(source);
            self.truth(source).is_dead_lettered = true;
            self.seen.insert(Seen::DeadLetter);
        }
    }

    fn fetched(&mut self, bytes: usize) {
        self.fetched_bytes += bytes;
    }

    fn rebalanced(&mut self, member: MemberId, change: &Rebalance, cluster: &Cluster) {
        for key in &change.partitions {
            let (partition, log) = (&mut self.partitions[key.1 as usize], &cluster.logs[key]);
            let metadata = log.commit.as_ref().map_or("", |it| &it.metadata);
            if change.is_assign {
                assert_eq!(partition.owner.replace(member), None);
                self.seen.extend(
                    metadata
                        .starts_with("kr2")
                        .then_some(Seen::KeyInheritedByMark),
                );
                self.seen.extend(
                    metadata
                        .starts_with("kr3")
                        .then_some(Seen::ProgressInheritedFromTopic),
                );
                if let Some((loser, commit, done)) = partition.lost_by.take()
                    && (loser, &commit) == (member, &log.commit)
                {
                    for (truth, _) in (partition.records.iter_mut().zip(done))
                        .filter(|(it, was_done)| *was_done && !it.is_done)
                    {
                        truth.is_done = true;
                        self.seen.insert(Seen::ProgressRemembered);
                    }
                }
                continue;
            }
            if self.lost.contains(&member) && partition.owner == Some(member) {
                let done = partition.records.iter().map(|it| it.is_done).collect();
                partition.lost_by = Some((member, log.commit.clone(), done));
            }
            if self.has_room_for_progress {
                partition.assert_little_is_uncommitted(log);
            }
            let has_excuse = partition.is_disturbed
                || self.lost.contains(&member)
                || cluster.is_away
                || !self.has_room_for_progress;
            if !has_excuse {
                partition.assert_all_is_committed(log);
                self.seen
                    .extend((!metadata.is_empty()).then_some(Seen::CleanRevokeWithMetadata));
            }
            partition.lose_owner(log);
        }
        self.lost.remove(&member);
    }

    fn next_request(&mut self) -> (Duration, Result<(), RDKafkaErrorCode>) {
        if self.random.u8(..100) >= self.failing_requests_percent {
            return (Duration::from_millis(self.random.u64(..5)), Ok(()));
        }
        (self.partitions.iter_mut()).for_each(|partition| partition.is_disturbed = true);
        match self.random.u8(..3) {
            0 => (Duration::from_millis(self.random.u64(..3000)), Ok(())),
            1 => (Duration::ZERO, Err(RDKafkaErrorCode::RebalanceInProgress)),
            _ => (
                Duration::from_millis(500),
                Err(RDKafkaErrorCode::RequestTimedOut),
            ),
        }
    }
}

impl Partition {
    pub(super) fn assert_all_is_committed(&self, log: &Log) {
        for (truth, is_covered) in self
            .records
            .iter()
            .zip(self.covered_by(log.commit.as_ref()))
        {
            let (record, commit) = (&truth.record, &log.commit);
            assert!(
                is_covered || !truth.is_done,
                "a clean revoke left {record:?} out of {commit:?}"
            );
        }
    }
}
