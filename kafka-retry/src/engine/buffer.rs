//! What the buffer holds, and how its limit is shared among partitions.
//!
//! Amounts are shares of the limit, which is spent in quarters. Any partition may fill two. The
//! third takes what the reader has when a turn ends, so that it need not be fetched again. The last
//! is reserved in equal parts, so that partitions that are slow cannot crowd out one that moves.
//! What is stuck holds none of them for long: see `eviction`.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Engine, Job, JobId, Partition, PartitionId};
use crate::block::{Block, Entry};
use crate::policy::{Load, Ordering, QUARTER};
use crate::record::Record;

impl Engine {
    pub(crate) fn load(&self) -> Load {
        self.load
    }

    /// Where the next fetched record is expected. One before that means that the log jumped back.
    pub(crate) fn position(&self, id: PartitionId) -> Option<i64> {
        self.partitions[id].tracker.position()
    }

    pub(crate) fn advance(&mut self, id: PartitionId, position: i64) {
        self.partitions[id].tracker.advance(position);
    }

    /// Goes on at the log's start. The caller reports what that passes.
    pub(crate) fn pass_expired(&mut self, id: PartitionId, log_start: i64) {
        let partition = &mut self.partitions[id];
        partition.tracker.advance(log_start);
        partition.log_start = partition.log_start.max(log_start);
    }

    /// The offsets from the position on that an earlier owner finished, all in a row.
    pub(crate) fn finished_ahead(&self, id: PartitionId) -> Option<Range<i64>> {
        let tracker = &self.partitions[id].tracker;
        let position = tracker.position()?;
        (tracker.finished_from(position).next()).filter(|range| range.start == position)
    }

    /// Goes on at a record among those, unless it shows that the log has been written anew.
    pub(crate) fn skip_to(&mut self, id: PartitionId, entry: &Entry) -> bool {
        let tracker = &mut self.partitions[id].tracker;
        let is_inherited = tracker.is_inherited(entry);
        if is_inherited {
            self.tally.skipped += entry
                .offset
                .abs_diff(tracker.position().unwrap_or(entry.offset));
            tracker.advance(entry.offset);
        }
        is_inherited
    }

    /// Whether so many records like these are better passed by a seek, which throws away what the
    /// reader has prefetched.
    pub(crate) fn is_worth_a_seek(&self, records: i64, like: &[Entry]) -> bool {
        let each = Entry::load_of(like).bytes / like.len().max(1) + 1;
        (records.max(0) as usize).saturating_mul(each) > self.policy.buffer.bytes / 32
    }

    pub(super) fn share(&self, load: Load) -> f64 {
        load.share_of(self.policy.buffer)
    }

    fn share_with(&self, mut load: Load, more: Load) -> f64 {
        load += more;
        self.share(load)
    }

    fn reserved(&self) -> f64 {
        QUARTER / self.partitions.len() as f64
    }

    /// The share that the partition may still ask for. That is only half of its reserve, since the
    /// reader goes a little beyond what is asked.
    pub(crate) fn room(&self, id: PartitionId) -> f64 {
        let (total, own) = (self.share(self.load), self.partitions[id].load);
        let reserve = (self.reserved() / 2.0 - self.share(own)).min(1.0 - total);
        reserve.max(2.0 * QUARTER - total)
    }

    /// How many of these records the partition may keep.
    pub(crate) fn room_for(&self, id: PartitionId, entries: &[Entry]) -> usize {
        let own = self.partitions[id].load;
        let fits = |count: usize| {
            let more = Entry::load_of(&entries[..count]);
            let total = self.share_with(self.load, more);
            total <= 3.0 * QUARTER
                || (total <= 1.0 && self.share_with(own, more) <= self.reserved())
        };
        // One record of any size, or a large one would never get in. It must be able to start, or
        // to join a lane from which it can be dropped.
        let takes_one = || {
            (own.records == 0 || self.is_buffer_low(Load::default()))
                && self.share(self.load) < 1.0
                && self.could_use_more(id)
        };
        let fitting = (1..=entries.len()).rev().find(|count| fits(*count));
        fitting.unwrap_or_else(|| takes_one().into())
    }

    pub(crate) fn push(&mut self, id: PartitionId, block: Arc<Block>) {
        let load = Entry::load_of(&block.records.entries);
        self.load += load;
        self.partitions[id].load += load;
        self.blocks.push((Arc::downgrade(&block), load));
        self.partitions[id].tracker.push(block);
        self.enter_rotation(id);

        self.pushed_since_sweep += load;
        if self.share(self.pushed_since_sweep) >= QUARTER {
            self.pushed_since_sweep = Load::default();
            self.sweep();
        }
    }

    /// A record that waits pins its block. Copying each at once would cost more than handling it,
    /// and even a look at each holds up the calls, so this waits until most of what is pinned is finished.
    fn sweep(&mut self) {
        self.blocks.retain(|(block, _)| block.strong_count() > 0);
        let mut pinned = Load::default();
        self.blocks.iter().for_each(|(_, load)| pinned += *load);
        let finished = pinned.records.saturating_sub(self.load.records);
        let is_mostly_finished =
            finished > self.jobs.len() - self.evicted || pinned.bytes > self.load.bytes * 2;
        // The load also counts records that have left their blocks, and each hides a finished one.
        // Stuck keys are many of those, and the records that they drop fill blocks fast.
        if is_mostly_finished || self.share(pinned) >= 1.0 || self.keys_left_in_log() > 0 {
            let jobs = self.jobs.iter_mut().map(|(_, job)| &mut job.record);
            jobs.filter(|record| record.is_left_behind())
                .for_each(Record::detach);
        }
    }

    /// Whether it is time to fetch again, even with `expected` on its way.
    pub(crate) fn is_buffer_low(&self, expected: Load) -> bool {
        self.share_with(self.load, expected) <= QUARTER
    }

    pub(crate) fn has_had_turn(&self, id: PartitionId) -> bool {
        self.share(self.partitions[id].load) >= self.reserved() / 2.0 && self.room(id) <= 0.0
    }

    /// Whether the partition is about to run dry, and more of its records could then start.
    pub(crate) fn is_running_low(&self, id: PartitionId) -> bool {
        self.share(self.partitions[id].load) < self.reserved() / 2.0 && !self.is_blocked(id)
    }

    /// Whether to resume a partition, with `expected` on its way for others.
    pub(crate) fn has_turn(&self, id: PartitionId, expected: Load) -> bool {
        let total = self.share_with(self.load, expected);
        // What there is may be what opened the breaker.
        let is_wanted = !self.is_saturated() || self.controller.is_probing();
        (self.is_buffer_low(Load::default()) && total < 2.0 * QUARTER && !self.is_blocked(id))
            || (is_wanted && self.is_running_low(id) && total < 1.0)
    }

    /// Whether all of the partition waits for a record that has failed.
    fn is_blocked(&self, id: PartitionId) -> bool {
        let mut last_jobs = self.partitions[id].lanes.values();
        self.policy.ordering == Ordering::Partition
            && last_jobs.any(|job| self.jobs[*job].trouble.is_some())
    }

    pub(crate) fn has_nothing_to_start(&self, id: PartitionId) -> bool {
        !self.partitions[id].in_rotation && !self.paused
    }

    /// Whether untried records wait for a call, so that fetching more would start nothing sooner.
    pub(crate) fn is_saturated(&self) -> bool {
        !self.rotation.is_empty() || self.paused
    }

    /// Whether more of the partition's records might be able to start.
    pub(crate) fn could_use_more(&self, id: PartitionId) -> bool {
        let Partition { load, lanes, .. } = &self.partitions[id];
        self.policy.ordering != Ordering::Partition || (load.records == 0 && lanes.is_empty())
    }

    /// The first record of the key that holds most, in the partition that holds most.
    pub(crate) fn biggest_holder(&self) -> Option<Record> {
        let share = |id: &PartitionId| self.share(self.partitions[*id].load);
        let partitions = self.partitions.iter().map(|(id, _)| id);
        let id = partitions.max_by(|a, b| share(a).total_cmp(&share(b)))?;
        let mut keys: HashMap<u64, (Load, &Record)> = HashMap::default();
        for (_, job) in self
            .jobs
            .iter()
            .filter(|(_, job)| job.partition == id && !job.is_evicted)
        {
            let entry = job.record.entry();
            let (load, first) =
                (keys.entry(entry.key_hash)).or_insert((Load::default(), &job.record));
            *load += entry.load();
            if entry.offset < first.offset() {
                *first = &job.record;
            }
        }
        let most = keys.into_values().max_by(|a, b| {
            let by_share = self.share(a.0).total_cmp(&self.share(b.0));
            by_share.then(b.1.offset().cmp(&a.1.offset()))
        });
        most.map(|(_, first)| first.clone())
    }

    /// The unfinished record that was fetched first.
    pub(crate) fn oldest_unfinished(&self) -> Option<Record> {
        let age = |record: &Record| (record.fetched_at(), record.offset());
        let firsts = self.jobs.iter().filter(|(_, job)| job.is_first_in_lane);
        let jobs = firsts.map(|(_, job)| &job.record);
        let handed_out = jobs.min_by_key(|record| age(record)).cloned();
        let waiting = self.partitions.iter();
        let waiting = waiting.filter_map(|(_, partition)| partition.tracker.peek());
        waiting.chain(handed_out).min_by_key(age)
    }

    #[inline]
    pub(super) fn remove_job(&mut self, id: JobId) -> Job {
        self.count_as_ordinary(id);
        let job = self.jobs.remove(id);
        self.reason_bytes -= job.reason_bytes();
        match job.is_evicted {
            true => self.evicted -= 1,
            false => self.unload(job.partition, &job.record),
        }
        job
    }

    #[inline]
    pub(super) fn unload(&mut self, id: PartitionId, record: &Record) {
        self.load -= record.entry().load();
        self.partitions[id].load -= record.entry().load();
    }
}
