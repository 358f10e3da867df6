//! Turns the state of a partition's jobs into a checkpoint.

use foldhash::HashMap;

use super::checkpoint::{Anchor, KeyMark};
use super::{Checkpoint, Commit, Engine, Job, PartitionId};
use crate::policy::Ordering;

impl Engine {
    /// The progress of every partition whose position is known, with `max_bytes` of metadata each.
    pub(crate) fn commits(&self, max_bytes: usize) -> HashMap<PartitionId, Commit> {
        let mut jobs: Vec<Vec<&Job>> = vec![Vec::new(); self.partitions.capacity()];
        for (_, job) in &self.jobs {
            jobs[job.partition].push(job);
        }
        let commit = |(id, _)| {
            let encode = |by_key| Some(self.describe(id, &jobs[id], by_key)?.encode(max_bytes));
            let commit = encode(false)?;
            let is_short = commit.truncated && self.policy.ordering == Ordering::Key;
            Some((id, if is_short { encode(true)? } else { commit }))
        };
        self.partitions.iter().filter_map(commit).collect()
    }

    pub(crate) fn checkpoint(&self, id: PartitionId) -> Option<Checkpoint> {
        let jobs = self.jobs.iter().map(|(_, job)| job);
        let jobs: Vec<&Job> = jobs.filter(|job| job.partition == id).collect();
        self.describe(id, &jobs, false)
    }

    /// Marks the keys whose unfinished records are not all known, and with `by_key` also those
    /// that have several, since a mark takes less room than they do.
    fn describe(&self, id: PartitionId, jobs: &[&Job], by_key: bool) -> Option<Checkpoint> {
        let partition = &self.partitions[id];
        let left_in_log = partition.left_in_log.iter();
        let left_in_log = left_in_log.map(|(hash, key)| (*hash, key.last_in_lane));
        let passed = partition.tracker.inherited_keys().chain(left_in_log);
        let mut marks: HashMap<u64, (i64, Anchor)> = passed
            .map(|(hash, offset)| (hash, (offset, Anchor::Passed)))
            .collect();

        let key_of = |job: &Job| {
            let lane = self.lane_of(&job.record);
            lane.filter(|_| self.policy.ordering == Ordering::Key)
        };
        for job in jobs.iter().filter(|job| job.is_first_in_lane) {
            if let Some(key) = key_of(job)
                && (marks.contains_key(&key) || (by_key && job.next_in_lane.is_some()))
            {
                marks.insert(key, (job.record.offset(), Anchor::Unfinished));
            }
        }
        let unmarked = jobs
            .iter()
            .filter(|job| key_of(job).is_none_or(|key| !marks.contains_key(&key)));
        let mut unfinished: Vec<i64> = unmarked.map(|job| job.record.offset()).collect();
        unfinished.sort_unstable();

        let marks = marks.into_iter().map(|(hash, (offset, anchor))| KeyMark {
            offset,
            anchor,
            hash,
        });
        partition.tracker.checkpoint(&unfinished, marks.collect())
    }
}
