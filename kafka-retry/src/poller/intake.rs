//! Moves records from the client into the engine, as far as there is room.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::{Flow, Poller};
use crate::block::{Block, Entry, Records};
use crate::client::{Client, Fetch, TopicPartition};
use crate::engine::{Checkpoint, Progress};
use crate::policy::Load;

/// Long enough for the client to fill its own queue and fall silent, so that a pause throws no
/// fetch away.
const SETTLE: Duration = Duration::from_millis(10);

/// So many offsets before the end of a finished range, there is a record even where transactions
/// have left gaps.
const SKIP_MARGIN: i64 = 32;

/// The client seeks past what an earlier owner finished. It lands just short of the end, since
/// only a record from there shows that the log has not been truncated and written anew.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Skip {
    No,
    /// With the end of the range.
    Landing(i64),
    /// That showed nothing, so all up to this offset is read.
    NotBefore(i64),
}

impl Skip {
    pub(super) fn target(self) -> Option<i64> {
        match self {
            Self::Landing(end) => Some(end - SKIP_MARGIN),
            _ => None,
        }
    }
}

impl<C: Client> Poller<'_, C> {
    /// One round: takes in the records that are at hand or come within `wait`, serves the client's
    /// events, and pauses the partitions that have had their turn.
    pub(super) async fn fetch(&mut self, mut wait: Duration) {
        let client = self.client;
        self.round += 1;
        let mut ends_turns = false;
        let mut takes_records = true;
        if self.is_room_short() {
            wait = Duration::ZERO;
            let prefetched = client.idle(SETTLE, |fetch| self.take_in(fetch)).await;
            ends_turns = self.is_room_short();
            takes_records = !self.puts_off_fetch(prefetched);
        }
        if takes_records {
            self.last_taken = self.round;
            match ends_turns {
                true => client.fetch_announced(|fetch| self.take_in(fetch)).await,
                false => client.fetch(wait, |fetch| self.take_in(fetch)).await,
            }
        }
        self.end_round();
        for (key, offset) in std::mem::take(&mut self.rewound) {
            self.jump_back(&key, offset).await;
        }
    }

    fn take_in(&mut self, fetch: Fetch) {
        match fetch {
            Fetch::Announcement(loads) => self.end_turns(&loads),
            Fetch::Error {
                code,
                reason,
                is_about_records,
            } => self.on_error(code, reason, is_about_records),
            // After an error that ends the run, a record may lie beyond some that were unreadable.
            Fetch::Records(key, records) if !self.has_failed => _ = self.take_records(key, records),
            Fetch::Records(..) | Fetch::EndOfLog(..) => {}
        }
    }

    fn take_records(&mut self, key: TopicPartition, mut records: Records) -> Option<()> {
        let assigned = self.assigned.get_mut(&key)?;
        let (id, first) = (assigned.id, records.entries.first()?.offset);
        if assigned
            .last_turn
            .is_none_or(|(round, _)| round < self.round)
        {
            assigned.last_turn = Some((self.round, Load::default()));
        }
        assigned.last_turn.as_mut()?.1 += Entry::load_of(&records.entries);
        if !matches!(assigned.flow, Flow::Fetching | Flow::LastRound) {
            return None;
        }
        assigned.resumed_at = None;
        if let Some(awaited) = &mut assigned.awaited {
            (awaited.first_fetched, assigned.flow) = (Some(first), Flow::Overflowed);
            return None;
        }

        let mut engine = self.shared.engine();
        if let Skip::Landing(end) = assigned.skip {
            assigned.skip = Skip::NotBefore(end);
            if first < end - SKIP_MARGIN || !engine.skip_to(id, &records.entries[0]) {
                assigned.seek();
                return None;
            }
        }
        let expected = (engine.position(id)).unwrap_or_else(|| *assigned.began_at.insert(first));
        if first < expected {
            assigned.flow = Flow::Overflowed;
            self.rewound.push((key, first));
            return None;
        }
        let fitting = engine.room_for(id, &records.entries);
        if fitting < records.entries.len() {
            assigned.flow = Flow::Overflowed;
        }
        engine.advance(id, first);
        // Any other gap is from compaction or a transaction.
        let log_start = (first > expected)
            .then(|| self.client.log_start(&key))
            .flatten();
        let expired = expected..log_start.map_or(expected, |start| start.min(first));
        let left = (!expired.is_empty())
            .then(|| engine.expire(id, expired.end))
            .flatten();
        let expired = left.map_or(expired.start, |it| it.start.min(expired.start))..expired.end;
        if let Some(last) = records.entries[..fitting].last() {
            assigned.last_fetched = Some((last.offset, last.leader_epoch));
            if fitting < records.entries.len() {
                records = records.slice(0..fitting);
            }
            let block = Block::new(&assigned.source, Instant::now(), records);
            engine.push(id, Arc::clone(&block));
            // Beyond the log's end, `auto.offset.reset` would decide where the client goes.
            if let Some(Range { start, end }) = engine.finished_ahead(id)
                && assigned.skip != Skip::NotBefore(end)
                && engine.is_worth_a_seek(end - SKIP_MARGIN - start, &block.records.entries)
                && self.client.log_end(&key) >= Some(end)
            {
                assigned.skip = Skip::Landing(end);
                assigned.seek();
            }
        }
        drop(engine);
        self.shared.runner.wake();
        self.report_expired(&key, expired);
        Some(())
    }

    pub(super) fn report_expired(&self, (topic, partition): &TopicPartition, offsets: Range<i64>) {
        if !offsets.is_empty() {
            let count = offsets.end.abs_diff(offsets.start);
            self.run.metrics.expired_offsets.increment(count);
            warn!(
                event = "records_expired",
                topic,
                partition,
                from = offsets.start,
                to = offsets.end - 1,
                offsets = count,
                "retention deleted records that were still waiting: going on without them"
            );
        }
    }

    async fn jump_back(&mut self, key: &TopicPartition, offset: i64) -> Option<()> {
        let source = Arc::clone(&self.assigned.get(key)?.source);
        // If the topic is a new one, finding that out later would mean reading it twice.
        let deadline = Instant::now() + self.run.group.max_poll_interval / 8;
        self.check_topics_now(&[], deadline).await;
        let id = self.assigned.get(key).filter(|_| !source.has_ended())?.id;
        let (expected, progress) = {
            let engine = self.shared.engine();
            (
                engine.position(id),
                engine
                    .progress(Instant::now())
                    .get(&id)
                    .map(Progress::whole),
            )
        };
        let (topic, partition) = key;
        warn!(
            event = "log_rewound",
            topic,
            partition,
            expected,
            offset,
            "the partition jumped back: forgetting what was buffered and finished beyond there"
        );
        // What is unfinished before that offset is still in the log, and has to be fetched again.
        let kept = progress.map_or(Checkpoint::at(offset), |progress| progress.before(offset));
        // Taking messages in batches never lowers the client's position. A seek does.
        self.track(key, Some(kept)).flow = Flow::Seeking;
        Some(())
    }
}
