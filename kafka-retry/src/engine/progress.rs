//! Turns the state of a partition's jobs into a checkpoint.

use std::ops::Range;

use foldhash::HashMap;
use tokio::time::Instant;

use super::checkpoint::{Anchor, KeyMark};
use super::{Activity, Checkpoint, Commit, Engine, PartitionId};
use crate::policy::Ordering;

/// A copy of what a checkpoint is made from. Making one sorts and encodes all that is unfinished,
/// and no call could start for that long if it needed the engine.
pub(crate) struct Progress {
    /// What lies from the tracker's frontier on.
    ahead: Checkpoint,
    /// The keys whose unfinished records are not all known, each with where the unknown ones begin.
    left_in_log: Vec<(u64, i64)>,
    unfinished: Vec<Unfinished>,
}

struct Unfinished {
    offset: i64,
    /// Only where keys are kept in order.
    key: Option<u64>,
    is_first_in_lane: bool,
    is_last_in_lane: bool,
    is_stuck: bool,
}

/// Which keys get a mark, beside those left in the log, which must.
#[derive(Clone, Copy)]
struct Marked {
    /// The next owner then knows whom a new record has to wait for, and need not read them first.
    stuck: bool,
    /// Those with several unfinished records, since a mark may take less room than they do.
    busy: bool,
}

impl Engine {
    /// Of every partition whose position is known.
    pub(crate) fn progress(&self, now: Instant) -> HashMap<PartitionId, Progress> {
        let partitions = self.partitions.iter().filter_map(|(id, partition)| {
            let progress = Progress {
                ahead: partition.tracker.checkpoint()?,
                left_in_log: partition.left_in_log.keys().collect(),
                unfinished: Vec::new(),
            };
            Some((id, progress))
        });
        let mut partitions: HashMap<PartitionId, Progress> = partitions.collect();
        for (_, job) in &self.jobs {
            if let Some(progress) = partitions.get_mut(&job.partition) {
                let lane = self.lane_of(&job.record);
                progress.unfinished.push(Unfinished {
                    offset: job.record.offset(),
                    key: lane.filter(|_| self.policy.ordering == Ordering::Key),
                    is_first_in_lane: job.is_first_in_lane,
                    is_last_in_lane: job.next_in_lane.is_none(),
                    is_stuck: self.is_stuck(job, now),
                });
            }
        }
        partitions
    }

    /// How many records have had a job that is gone: nearly always, since they are finished.
    pub(crate) fn ended_jobs(&self) -> u64 {
        self.last_serial - self.jobs.len() as u64
    }

    /// The records that have been fetched and not tried, whether or not they are in memory.
    pub(crate) fn untried(&self) -> u64 {
        let in_memory = self.jobs.iter().filter(|(_, job)| !job.is_evicted);
        let tried =
            in_memory.filter(|(_, job)| job.trouble.is_some() || job.activity == Activity::Attempt);
        let left = self
            .partitions
            .iter()
            .map(|(_, it)| it.left_in_log.records());
        (self.load.records - tried.count()) as u64 + left.sum::<u64>()
    }

    /// The offsets up to the log's end that are neither fetched nor finished by an earlier owner.
    pub(crate) fn unread(&self, id: PartitionId, log_end: i64) -> u64 {
        let tracker = &self.partitions[id].tracker;
        let position = tracker.position().unwrap_or(log_end);
        let finished = tracker.finished_from(position).map(|it| it.end - it.start);
        (log_end - position - finished.sum::<i64>()).max(0) as u64
    }
}

impl Progress {
    /// All of it, in the form that lets the next owner start soonest.
    pub(crate) fn whole(&self) -> Checkpoint {
        self.checkpoint(Marked {
            stuck: true,
            busy: false,
        })
    }

    /// The same as a commit, or else that checkpoint, which is too large for one.
    pub(crate) fn commit(&self, max_metadata_bytes: usize) -> Result<Commit, Checkpoint> {
        let whole = self.whole();
        let by_key = || {
            self.checkpoint(Marked {
                stuck: true,
                busy: true,
            })
        };
        let commit = whole.commit(max_metadata_bytes);
        commit
            .or_else(|| by_key().commit(max_metadata_bytes))
            .ok_or(whole)
    }

    /// As much as a commit can hold in any form, and how many finished offsets it leaves out.
    pub(crate) fn smallest_commit(&self, max_metadata_bytes: usize) -> (Commit, u64) {
        let cut = |busy| {
            self.checkpoint(Marked { stuck: false, busy })
                .cut_to(max_metadata_bytes)
        };
        std::cmp::min_by_key(cut(false), cut(true), |(_, left_out)| *left_out)
    }

    fn checkpoint(&self, marked: Marked) -> Checkpoint {
        let mut marks: HashMap<u64, (i64, Anchor)> = (self.left_in_log.iter())
            .map(|&(hash, from)| (hash, (from, Anchor::Missing)))
            .collect();
        // The next owner starts at that one anyway.
        let first = self.unfinished.iter().map(|record| record.offset).min();
        for record in self.unfinished.iter().filter(|it| it.is_first_in_lane) {
            let is_marked = (marked.stuck && record.is_stuck && Some(record.offset) != first)
                || (marked.busy && !record.is_last_in_lane);
            if let Some(key) = record
                .key
                .filter(|key| is_marked || marks.contains_key(key))
            {
                marks.insert(key, (record.offset, Anchor::Unfinished));
            }
        }
        let unmarked = (self.unfinished.iter())
            .filter(|record| record.key.is_none_or(|key| !marks.contains_key(&key)));
        let mut unfinished: Vec<i64> = unmarked.map(|record| record.offset).collect();
        unfinished.sort_unstable();

        let marks = marks.into_iter().map(|(hash, (offset, anchor))| KeyMark {
            offset,
            anchor,
            hash,
        });
        let mut marks: Vec<KeyMark> = marks.collect();
        marks.sort_unstable();
        let first_mark = marks.first().map(|mark| mark.offset);
        let firsts = unfinished.first().copied().into_iter().chain(first_mark);
        let offset = firsts.fold(self.ahead.offset, i64::min);
        Checkpoint {
            offset,
            finished: self.finished_from(offset, &unfinished),
            marks,
            ..self.ahead
        }
    }

    /// All but the unfinished offsets, which ascend.
    fn finished_from(&self, offset: i64, unfinished: &[i64]) -> Vec<Range<i64>> {
        let starts = unfinished.iter().map(|offset| offset + 1);
        let ends = unfinished.iter().chain([&self.ahead.offset]);
        let behind = [offset].into_iter().chain(starts).zip(ends);
        let behind = behind.map(|(start, &end)| start..end);
        let mut finished: Vec<Range<i64>> = Vec::new();
        for range in behind.chain(self.ahead.finished.iter().cloned()) {
            match finished.last_mut() {
                _ if range.is_empty() => {}
                Some(last) if last.end == range.start => last.end = range.end,
                _ => finished.push(range),
            }
        }
        finished
    }
}
