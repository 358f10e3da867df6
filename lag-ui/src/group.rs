//! What is remembered of one group between samples, and how a sample becomes its card. No I/O.

use std::collections::{BTreeMap, VecDeque};

use audit::{Evidence, GroupDescription, LedgerCopy, PartitionLag, Records, STUCK_MS, Verdict};
use mock_service::api::RecordId;

use crate::members::{Event, Members};
use crate::snapshot::{Counts, Group, Partition};
use crate::status::{CHART_MS, History, Observation, Status};
use crate::{strip, words};

/// How long a group that has work gets to make its first call.
const FIRST_CALL_MS: i64 = 8000;

/// One sample's findings on one group.
pub(crate) struct Findings<'a> {
    pub(crate) now_ms: i64,
    pub(crate) name: &'a str,
    pub(crate) topic: &'a str,
    pub(crate) partitions: &'a [PartitionLag],
    pub(crate) description: Option<GroupDescription>,
    pub(crate) records: &'a Records,
    /// See `Reader::written_ms`.
    pub(crate) written_ms: &'a BTreeMap<RecordId, Option<i64>>,
    pub(crate) cells: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Tracker {
    /// When it last had to do with the topic.
    pub(crate) seen_at_ms: i64,
    pub(crate) ledger: LedgerCopy,
    verdict: Option<(Verdict, Counts)>,
    /// Since when the mock service has been there and had no new call.
    silent_since_ms: Option<i64>,
    history: History,
    members: Members,
    events: VecDeque<(i64, Event)>,
    /// When each partition's oldest uncommitted record was written.
    oldest_ms: BTreeMap<i32, i64>,
}

impl Tracker {
    /// Judges with a ledger that was read after the commits.
    pub(crate) fn audit(
        &mut self,
        partitions: &[PartitionLag],
        records: &Records,
        dead_letters: &audit::DeadLetters,
        now_ms: i64,
    ) {
        let verdict = audit::judge(&Evidence {
            partitions,
            records,
            dead_letters,
            ledger: &self.ledger,
            whole_history: false,
        });
        let calls = self.ledger.facts.calls;
        let no_new_call = self
            .verdict
            .as_ref()
            .is_some_and(|(_, counts)| counts.calls == calls);
        // Between two members of an eviction loop, the group is what it was.
        let was_simulated = self
            .verdict
            .as_ref()
            .is_some_and(|(_, counts)| counts.simulated);
        let has_lag = partitions.iter().any(|partition| partition.lag > 0);
        let is_at_work = (has_lag && (was_simulated || !self.members.are_none()))
            || self.history.moved_at_ms() > Some(now_ms - FIRST_CALL_MS);
        let since_ms = self
            .silent_since_ms
            .filter(|_| no_new_call && (is_at_work || calls > 0))
            .unwrap_or(now_ms);
        self.silent_since_ms = Some(since_ms);
        let simulated = match calls {
            0 => now_ms - since_ms > FIRST_CALL_MS,
            _ => self.history.moved_at_ms() > Some(since_ms + STUCK_MS),
        };
        let counts = Counts {
            calls,
            simulated,
            ..Counts::of(&verdict)
        };
        self.verdict = Some((verdict, counts));
    }

    /// Newer commits against an older ledger would show losses that never were.
    pub(crate) fn keep_old_verdict(&mut self) {
        self.silent_since_ms = None;
        if let Some((_, counts)) = &mut self.verdict {
            counts.stale = true;
        }
    }

    pub(crate) fn observe(&mut self, findings: Findings<'_>) -> Group {
        let now_ms = findings.now_ms;
        let partitions: Vec<Partition> = findings
            .partitions
            .iter()
            .map(|offsets| self.partition(offsets, &findings))
            .collect();
        let ages = partitions
            .iter()
            .filter_map(|partition| partition.lag_seconds);
        let lag_seconds = ages.reduce(f64::max).filter(|&age| {
            age > 0.0
                || partitions
                    .iter()
                    .all(|partition| partition.lag_seconds.is_some())
        });

        // Lag that is only a transaction's marker is no work, and would look stuck for ever.
        let work: Vec<PartitionLag> = findings
            .partitions
            .iter()
            .map(|&offsets| match oldest_written(&offsets, &findings) {
                Some(None) => PartitionLag { lag: 0, ..offsets },
                _ => offsets,
            })
            .collect();
        let sample = Observation {
            now_ms,
            partitions: &work,
            lag_ms: lag_seconds.map(|seconds| (seconds * 1000.0) as i64),
        };
        if self.history.observe(sample) {
            self.members.forget();
        }
        if let Some(description) = &findings.description {
            let event = self
                .members
                .observe(&description.members, &self.history, now_ms);
            self.events.extend(event.map(|event| (now_ms, event)));
        }
        self.events
            .retain(|&(at_ms, _)| (0..=CHART_MS).contains(&(now_ms - at_ms)));
        let is_stopped =
            findings.description.is_some() && self.members.is_stopped(&self.history, now_ms);
        let status = self.history.judge(sample, is_stopped);
        let eviction_loop_ms = self.members.eviction_loop_ms(now_ms);

        let described = findings.description.as_ref();
        let mut group = Group {
            group: findings.name.to_owned(),
            topic: findings.topic.to_owned(),
            status,
            reason: String::new(),
            lag: findings
                .partitions
                .iter()
                .map(|partition| partition.lag)
                .sum(),
            lag_seconds,
            stale: false,
            sampled_at_ms: now_ms,
            state: described.map(|description| description.state),
            evictions: described.map(|_| self.members.evictions),
            eviction_loop: described.map(|_| eviction_loop_ms.is_some()),
            members: findings.description.map(|description| description.members),
            verdict: self.verdict.as_ref().map(|&(_, counts)| Counts {
                simulated: counts.simulated && status != Status::Stopped,
                ..counts
            }),
            partitions,
            points: self.history.points.iter().copied().collect(),
            events: self.events.iter().copied().collect(),
        };
        group.reason = words::reason(&group, &self.history.stuck(now_ms), eviction_loop_ms);
        group
    }

    fn partition(&mut self, offsets: &PartitionLag, findings: &Findings<'_>) -> Partition {
        let id = offsets.partition;
        let lag_ms = match oldest_written(offsets, findings) {
            Some(None) => {
                self.oldest_ms.remove(&id);
                Some(0)
            }
            // Until a far-off record has been fetched, the one before it stands in.
            written_ms => {
                self.oldest_ms
                    .extend(written_ms.flatten().map(|at_ms| (id, at_ms)));
                self.oldest_ms
                    .get(&id)
                    .filter(|&&at_ms| at_ms > 0)
                    .map(|at_ms| (findings.now_ms - at_ms).max(0))
            }
        };
        let audit = self
            .verdict
            .as_ref()
            .map(|(verdict, _)| (verdict, &self.ledger));
        let records = findings.records.get(&id).into_iter();
        Partition {
            offsets: *offsets,
            lag_seconds: lag_ms.map(|millis| millis as f64 / 1000.0),
            cells: records
                .flat_map(|records| strip::cells(offsets, records, audit, findings.cells))
                .collect(),
        }
    }
}

/// When the oldest uncommitted record was written: `Some(None)` if none is, `None` if not known.
fn oldest_written(offsets: &PartitionLag, findings: &Findings<'_>) -> Option<Option<i64>> {
    match offsets.oldest_uncommitted() {
        Some(offset) => findings
            .written_ms
            .get(&RecordId::new(offsets.partition, offset))
            .copied(),
        None => Some(None),
    }
}

#[cfg(test)]
mod tests {
    use audit::{DeadLetters, GroupState, Member};

    use super::*;

    /// Whether a group that makes no call for a minute is said to simulate its calls.
    fn is_simulated(lag: i64, has_member: impl Fn(i64) -> bool) -> bool {
        let mut tracker = Tracker::default();
        let record = audit::Record {
            offset: 0,
            timestamp_ms: 1,
            key_hash: None,
            content_hash: 0,
            preview: None,
        };
        let records = Records::from([(0, [record].into())]);
        let partitions = [PartitionLag {
            partition: 0,
            committed: (lag == 0).then_some(1),
            start: 0,
            end: 1,
            lag,
        }];
        let samples = (0..60).map(|second| {
            let now_ms = second * 1000;
            let member = has_member(second).then(|| Member {
                id: String::new(),
                client_id: String::new(),
                partitions: vec![0],
            });
            tracker.audit(&partitions, &records, &DeadLetters::default(), now_ms);
            tracker.observe(Findings {
                now_ms,
                name: "group",
                topic: "topic",
                partitions: &partitions,
                description: Some(GroupDescription {
                    state: GroupState::Stable,
                    members: Vec::from_iter(member),
                }),
                records: &records,
                written_ms: &BTreeMap::new(),
                cells: 1,
            })
        });
        samples.collect::<Vec<_>>()[59]
            .verdict
            .is_some_and(|counts| counts.simulated)
    }

    #[test]
    fn only_a_group_with_work_and_a_member_is_said_to_simulate() {
        assert!(is_simulated(1, |_| true));
        assert!(is_simulated(1, |second| second < 40));
        assert!(!is_simulated(0, |_| true));
        assert!(!is_simulated(1, |_| false));
    }
}
