//! Memory is a cache of the log: what cannot run for a while makes room for what can.
//!
//! The records behind a stuck one are dropped, and so are its key's later ones as they arrive. If
//! that is not enough, the stuck record goes too, and only its job stays. `reread` brings both back.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use super::{Activity, Engine, Job, JobId, PartitionId};
use crate::block::{Block, Entry, Records, Source};
use crate::policy::{Load, Ordering};
use crate::record::Record;

/// A record is stuck if it has been failing for so long, or its call running.
const FAILING_FOR: Duration = Duration::from_secs(3);
const RUNNING_FOR: Duration = Duration::from_secs(30);
/// Each evicted record, and each key left in the log, still costs a few hundred bytes.
pub(super) const MAX_EVICTED: usize = 250_000;

impl Engine {
    /// Drops what is stuck. Returns the first record of each key whose later ones are newly left.
    pub(crate) fn make_room(&mut self, now: Instant) -> Vec<Record> {
        let long_calls = self.calls.iter().map(|(_, call)| call);
        let long_calls = long_calls.filter(|call| now - call.started >= RUNNING_FOR);
        let tickets = long_calls.flat_map(|call| &call.tickets);
        let hanging: HashSet<u64> = tickets.map(|ticket| ticket.serial).collect();
        let firsts = self.jobs.iter().filter(|(_, job)| job.is_first_in_lane);
        let stuck = firsts.filter(|(_, job)| {
            // A key whose records are given up one by one does move, so it is cut only once.
            let left = &self.partitions[job.partition].left_in_log;
            let since = job
                .key_failing_since
                .filter(|_| !left.leaves_later(job.record.entry()));
            since.is_some_and(|since| now - since >= FAILING_FOR)
                || self.is_stuck(job, now)
                || hanging.contains(&job.serial)
        });
        let stuck: Vec<JobId> = stuck.map(|(id, _)| id).collect();

        let mut keys = self.keys_left_in_log();
        let newly_left = stuck.iter().filter_map(|id| {
            self.cut_lane(*id, keys < MAX_EVICTED)
                .inspect(|_| keys += 1)
        });
        let newly_left = newly_left.collect();
        if !self.is_buffer_low(Load::default()) {
            stuck.into_iter().for_each(|id| self.evict(id));
        }
        newly_left
    }

    pub(super) fn is_stuck(&self, job: &Job, now: Instant) -> bool {
        let trouble = job.trouble.as_deref();
        trouble.is_some_and(|it| {
            it.is_inherited || now - it.since >= FAILING_FOR || self.blame.stands_out(&it.evidence)
        })
    }

    fn cut_lane(&mut self, first: JobId, takes_new_keys: bool) -> Option<Record> {
        // In a batch, the first few may be in a call.
        let is_kept = |id: &JobId| *id == first || self.jobs[*id].activity != Activity::Waiting;
        let last = self.lane_from(first).take_while(is_kept).last()?;
        let dropped: Vec<JobId> = self.lane_from(last).skip(1).collect();
        let from = self.jobs[*dropped.first()?].record.offset();
        let job = &mut self.jobs[last];
        let (partition, key) = (
            &mut self.partitions[job.partition],
            job.record.entry().key_hash,
        );
        let left = &mut partition.left_in_log;
        if self.policy.ordering != Ordering::Key || !(takes_new_keys || left.has_key(key)) {
            return None;
        }

        job.next_in_lane = None;
        partition.lanes.insert(key, last);
        let is_new = left.leave(key, job.record.offset(), from);
        (dropped.iter()).for_each(|id| left.count(self.jobs[*id].record.entry()));
        for id in dropped {
            self.remove_job(id);
        }
        is_new.then(|| self.jobs[first].record.clone())
    }

    /// One that was read again for its turn stays until it has had that.
    pub(super) fn evict(&mut self, id: JobId) {
        let job = &mut self.jobs[id];
        let is_idle = job.activity == Activity::Waiting && job.trouble.is_some() && !job.is_reread;
        if is_idle && !job.is_evicted && self.evicted < MAX_EVICTED {
            let (partition, record) = (job.partition, job.record.clone());
            job.record.drop_content();
            job.is_evicted = true;
            self.evicted += 1;
            self.unload(partition, &record);
        }
    }

    /// Gives each key that an earlier owner marked the job of an evicted record that has long failed.
    /// So it is read only when its turn comes, and takes few calls from new records.
    pub(crate) fn adopt_inherited(
        &mut self,
        id: PartitionId,
        source: &Arc<Source>,
        now: Instant,
    ) -> bool {
        let (frontier, before) = (self.partitions[id].tracker.frontier(), self.evicted);
        while let Some((key, offset)) = (frontier.filter(|_| self.evicted < MAX_EVICTED))
            .and_then(|it| self.partitions[id].left_in_log.next_inherited(it))
        {
            let partition = &mut self.partitions[id];
            if partition.lanes.contains_key(&key) {
                // It moves on when its earlier record is finished.
            } else if !partition.left_in_log.is_stuck_at(key, offset) {
                // Retention has deleted that record.
                partition.left_in_log.move_on(key);
            } else {
                partition.left_in_log.leave(key, offset, offset + 1);
                let place = Records::place_of(&Entry::of_key(key, offset));
                let (job, _) =
                    self.join_lane(id, Record::in_block(Block::new(source, now, place), 0));
                self.trouble(job, now).is_inherited = true;
                self.jobs[job].is_evicted = true;
                self.evicted += 1;
                self.retries.back_off(job, now);
            }
        }
        if self.evicted > before {
            self.try_youngest_first(now);
        }
        self.evicted > before
    }

    /// Has an evicted record read again, and says whether this job is one.
    pub(super) fn asks_for_record(&mut self, id: JobId) -> bool {
        let job = &self.jobs[id];
        if job.is_evicted {
            let left = &mut self.partitions[job.partition].left_in_log;
            left.want(job.record.offset(), id);
        }
        job.is_evicted
    }

    pub(crate) fn has_evicted(&self) -> bool {
        self.evicted > 0
    }

    pub(crate) fn keys_left_in_log(&self) -> usize {
        let partitions = self.partitions.iter();
        partitions.map(|(_, it)| it.left_in_log.len()).sum()
    }
}
