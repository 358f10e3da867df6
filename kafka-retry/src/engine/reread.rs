//! Takes what was left in the log back into memory, from a second reader that scans the log
//! behind the frontier.

use std::ops::Range;
use std::sync::Arc;

use tokio::time::Instant;

use super::left_in_log::CohortId;
use super::{Engine, JobId, Partition, PartitionId};
use crate::block::Block;
use crate::policy::{Load, QUARTER};
use crate::record::Record;

/// The first offsets, from some offset on, at which a scan has something to take.
#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    /// The later records of keys that have moved on.
    pub(crate) keys: Option<i64>,
    /// An evicted record that is due.
    pub(crate) record: Option<i64>,
}

impl Needs {
    pub(crate) fn first(self) -> Option<i64> {
        self.keys.into_iter().chain(self.record).min()
    }
}

impl Partition {
    /// Not while a key's records may lie in ranges that the frontier takes for finished.
    fn release_keys(&mut self) {
        if let Some(frontier) = self.tracker.frontier()
            && !self.tracker.has_inheritance_ahead()
        {
            self.left_in_log.release(frontier);
        }
    }
}

impl Engine {
    pub(crate) fn needs(&mut self, id: PartitionId, at: i64) -> Needs {
        let partition = &mut self.partitions[id];
        partition.release_keys();
        let Some(frontier) = partition.tracker.frontier().filter(|_| !partition.draining) else {
            return Needs::default();
        };
        let left = &mut partition.left_in_log;
        Needs {
            keys: left.next_cohort(at).filter(|from| *from < frontier),
            record: left.wanted(at..i64::MAX).next().map(|(offset, _)| offset),
        }
    }

    /// Whether there is enough room to be worth a scan, if so many partitions need one.
    pub(crate) fn has_room_to_reread(&self, id: PartitionId, partitions: usize) -> bool {
        let own = self.partitions[id].reread;
        self.may_reread(own, partitions)
            && self.share(own) * partitions as f64 <= QUARTER / 2.0
            && self.share(self.reread) < QUARTER
    }

    /// Records that are read again get a quarter of the buffer, in equal parts.
    fn may_reread(&self, own: Load, partitions: usize) -> bool {
        match own.records {
            // What fills the buffer may be waiting for this very record.
            0 => self.reread.records == 0 || self.share(self.load) < 1.0,
            _ => {
                self.share(self.load) < 1.0
                    && self
                        .share(self.reread)
                        .max(self.share(own) * partitions as f64)
                        < QUARTER
            }
        }
    }

    /// Takes what is needed of a block, in a scan that has come up to `from`. Returns how far it has
    /// come then, unless it has run out of room or reached the frontier.
    pub(crate) fn reread(
        &mut self,
        id: PartitionId,
        mut from: i64,
        block: &Arc<Block>,
        partitions: usize,
    ) -> Option<i64> {
        let (frontier, now) = (self.partitions[id].tracker.frontier()?, block.fetched_at);
        let mut end = from;
        for (index, entry) in block.records.entries.iter().enumerate() {
            if entry.offset < from {
                continue;
            }
            let cohort = self.note_scanned(id, from..entry.offset, now);
            let (partition, left) = (&self.partitions[id], &self.partitions[id].left_in_log);
            let mut wanted = left
                .wanted(entry.offset..entry.offset + 1)
                .map(|(_, job)| job);
            let evicted =
                wanted.find(|job| self.jobs[*job].record.entry().key_hash == entry.key_hash);
            drop(wanted);
            let is_needed = evicted.is_some() || cohort.is_some_and(|it| left.is_in(it, entry));
            if entry.offset >= frontier
                || (is_needed && !self.may_reread(partition.reread, partitions))
            {
                return None;
            }
            match evicted {
                Some(job) => self.refill(job, Record::in_block(Arc::clone(block), index), now),
                None if is_needed => self.restore(id, Record::in_block(Arc::clone(block), index)),
                None => {}
            }
            (from, end) = (entry.offset, entry.offset + 1);
        }
        self.note_scanned(id, from..end, now);
        Some(end)
    }

    /// Notes that nothing is left to take in this part of the log.
    pub(crate) fn note_scanned(
        &mut self,
        id: PartitionId,
        scanned: Range<i64>,
        now: Instant,
    ) -> Option<CohortId> {
        let end = scanned.end.min(self.partitions[id].tracker.frontier()?);
        let start = Some(scanned.start).filter(|start| *start <= end)?;
        // Compaction or retention has deleted these.
        for (offset, job) in Vec::from_iter(self.partitions[id].left_in_log.wanted(start..end)) {
            self.partitions[id].left_in_log.forget_wanted(offset, job);
            self.finish(job, now);
            self.earn_doubtful_calls(true, now);
        }
        let partition = &mut self.partitions[id];
        let cohort = partition.left_in_log.pass(start..=end);
        // At once, or a frontier that keeps moving would never be reached.
        partition.release_keys();
        cohort
    }

    fn refill(&mut self, id: JobId, mut record: Record, now: Instant) {
        let job = &mut self.jobs[id];
        record.take_place_of(&job.record);
        (job.record, job.is_evicted) = (record, false);
        self.evicted -= 1;
        self.partitions[job.partition]
            .left_in_log
            .forget_wanted(job.record.offset(), id);
        match job.reason() {
            Some(_) => self.due_dead_letters.push_back(id),
            None => self.retries.push_due(id, now),
        }
        self.count_as_reread(id);
    }

    fn restore(&mut self, id: PartitionId, mut record: Record) {
        record.detach();
        self.partitions[id].left_in_log.take(record.entry());
        let (job, previous) = self.join_lane(id, record);
        self.count_as_reread(job);
        if previous.is_none() {
            self.partitions[id].ready.push_back(job);
            self.enter_rotation(id);
        }
    }

    fn count_as_reread(&mut self, id: JobId) {
        let job = &mut self.jobs[id];
        job.is_reread = true;
        let partition = &mut self.partitions[job.partition];
        for load in [
            &mut partition.load,
            &mut partition.reread,
            &mut self.load,
            &mut self.reread,
        ] {
            *load += job.record.entry().load();
        }
    }

    /// A record that fails must not keep the others that are read again from their room.
    #[inline]
    pub(super) fn count_as_ordinary(&mut self, id: JobId) {
        let job = &mut self.jobs[id];
        if std::mem::take(&mut job.is_reread) {
            self.reread -= job.record.entry().load();
            self.partitions[job.partition].reread -= job.record.entry().load();
        }
    }

    /// Gives up on what was left in the log before its start, and says which offsets those are.
    pub(crate) fn expire(&mut self, id: PartitionId, log_start: i64) -> Option<Range<i64>> {
        let partition = &mut self.partitions[id];
        let end = log_start.min(partition.tracker.frontier()?);
        let known = Some(partition.log_start).filter(|known| *known < end)?;
        partition.log_start = end;
        let evicted = self
            .jobs
            .iter()
            .filter(|(_, job)| job.is_evicted && job.partition == id);
        let evicted = evicted.map(|(_, job)| job.record.offset());
        let start = (evicted.filter(|offset| (known..end).contains(offset)))
            .chain(partition.left_in_log.expire(end))
            .min();
        Some(start?.max(known)..end)
    }
}
