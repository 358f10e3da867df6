//! Moves records from the reader at the frontier into the engine, as far as there is room.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::warn;

use super::fetch_size::Haul;
use super::turns::RoundEnd;
use super::{BUSY_POLL, Flow, Poller};
use crate::block::{Block, Entry, Records};
use crate::client::{Client, Fetch, Reader, TopicPartition};
use crate::engine::{Checkpoint, Engine, PartitionId, Progress};
use crate::policy::Load;

/// So many offsets before the end of a finished range, there is a record even where transactions
/// have left gaps.
const SKIP_MARGIN: i64 = 32;
/// So much is copied before it goes to the engine. A busy runner holds the engine's lock for much
/// of the time, and the poller would sleep at it for every block.
const LOT: Load = Load {
    records: 8192,
    bytes: 1 << 20,
};

/// The reader seeks past what an earlier owner finished. It lands just short of the end, since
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
    /// Takes in the records that are at hand or come within `wait`, and serves the member's events.
    pub(super) async fn fetch(&mut self, mut wait: Duration) {
        let now = Instant::now();
        let ends_turns = match self.end_round(now) {
            Some(RoundEnd::Crowded) => {
                !(self.sizing.larger(now)).is_some_and(|bytes| self.resize_fetch(bytes))
            }
            end => end.is_some(),
        };
        self.steer_frontier();
        let room = match ends_turns {
            true => Load::UNLIMITED,
            false => self.room(),
        };
        if let Some(haul) = self.haul(wait, room).await {
            self.round.is_held = haul.left > 0;
            self.round.supply += haul.taken;
            self.round.has_taken |= haul.taken.records > 0;
            wait = match haul.left > 0 || room.records == 0 {
                true => wait.min(BUSY_POLL),
                false => Duration::ZERO,
            };
            if ends_turns {
                self.end_turns(&haul);
            }
            if let Some(bytes) = self.sizing.review(&haul, now) {
                self.resize_fetch(bytes);
            }
            // At once, since the reader is about to fetch more.
            self.steer_frontier();
        }
        let client = self.client;
        client.poll(wait, |error| self.on_error(error)).await;
        for (key, offset) in std::mem::take(&mut self.rewound) {
            self.jump_back(&key, offset).await;
        }
    }

    async fn haul(&mut self, wait: Duration, room: Load) -> Option<Haul> {
        let reader = self.frontier.take()?;
        let mut haul = Haul {
            is_fresh: !self.round.is_held,
            ..Haul::default()
        };
        let mut last: Option<(TopicPartition, i64)> = None;
        let mut take_in = |fetch| match fetch {
            Fetch::Error(error) => self.on_error(error),
            // After an error that ends the run, a record may lie beyond some that were unreadable.
            _ if self.has_failed => {}
            Fetch::EndOfLog(key, end) => _ = self.reach_end(&reader, &key, end),
            Fetch::Records(key, records) => {
                haul.buffered
                    .get_or_insert_with(|| self.shared.engine().load());
                let end = records.entries.last().map_or(0, |it| it.offset + 1);
                self.take_records(&reader, &key, records, &mut haul);
                last = Some((key, end));
            }
        };
        let (mut lot, mut load) = (Vec::new(), Load::default());
        let collect = |fetch| {
            if let Fetch::Records(_, records) = &fetch {
                load += Entry::load_of(&records.entries);
            }
            lot.push(fetch);
            if !load.is_below(LOT) {
                lot.drain(..).for_each(&mut take_in);
                load = Load::default();
            }
        };
        let left = reader.fetch(wait, room, collect).await;
        lot.into_iter().for_each(take_in);
        // Once for all: a runner that is woken for each block takes the lock and the core from this.
        if last.is_some() {
            self.shared.runner.wake();
        }
        haul.left = left;
        haul.is_backlog = last.is_some_and(|(key, end)| reader.log_end(&key) > Some(end));
        self.frontier = Some(reader);
        Some(haul)
    }

    /// A transaction's marker and its aborted records are never delivered. Only the log's end
    /// shows that they are behind us, and without it the lag would never reach 0.
    fn reach_end(&mut self, reader: &C::Reader, key: &TopicPartition, end: i64) -> Option<()> {
        let assigned = (self.assigned.get_mut(key)).filter(|it| it.flow == Flow::Fetching)?;
        let mut engine = self.shared.engine();
        assigned.reached_end = Some(end);
        if let Skip::Landing(end) = assigned.skip {
            // No record came that could vouch for the log.
            (assigned.skip, assigned.flow) = (Skip::NotBefore(end), Flow::Seeking);
        } else if let Some(position) = engine.position(assigned.id) {
            let expired = pass_gap(&mut engine, assigned.id, position..end, || {
                reader.log_start(key)
            });
            drop(engine);
            self.report_expired(key, expired);
        } else if self.run.group.resets_to_latest {
            engine.advance(assigned.id, *assigned.began_at.insert(end));
        }
        Some(())
    }

    fn take_records(
        &mut self,
        reader: &C::Reader,
        key: &TopicPartition,
        mut records: Records,
        haul: &mut Haul,
    ) -> Option<()> {
        let assigned = self.assigned.get_mut(key)?;
        let (id, first) = (assigned.id, records.entries.first()?.offset);
        let (load, turn) = (Entry::load_of(&records.entries), &mut assigned.turn);
        haul.run.take_if(|(other, _)| *other != id);
        let (_, run) = haul.run.get_or_insert((id, Load::default()));
        *run += load;
        haul.taken += load;
        (turn.is_served, turn.size) = (true, turn.size.max(*run));
        if assigned.flow != Flow::Fetching {
            return None;
        }

        let mut engine = self.shared.engine();
        if let Skip::Landing(end) = assigned.skip {
            assigned.skip = Skip::NotBefore(end);
            if first < end - SKIP_MARGIN || !engine.skip_to(id, &records.entries[0]) {
                assigned.flow = Flow::Seeking;
                return None;
            }
        }
        let expected = (engine.position(id)).unwrap_or_else(|| *assigned.began_at.insert(first));
        if first < expected {
            assigned.flow = Flow::Paused(Instant::now());
            self.rewound.push((key.clone(), first));
            return None;
        }
        let fitting = engine.room_for(id, &records.entries);
        if fitting < records.entries.len() {
            assigned.pause(key);
            haul.has_dropped = true;
        }
        let expired = pass_gap(&mut engine, id, expected..first, || reader.log_start(key));
        if let Some(last) = records.entries[..fitting].last() {
            assigned.last_fetched = Some((last.offset, last.leader_epoch));
            if fitting < records.entries.len() {
                records = records.slice(0..fitting);
            }
            let block = Block::new(&assigned.source, Instant::now(), records);
            engine.push(id, Arc::clone(&block));
            // Beyond the log's end, `auto.offset.reset` would decide where the reader goes.
            if let Some(Range { start, end }) = engine.finished_ahead(id)
                && assigned.skip != Skip::NotBefore(end)
                && engine.is_worth_a_seek(end - SKIP_MARGIN - start, &block.records.entries)
                && reader.log_end(key) >= Some(end)
            {
                assigned.skip = Skip::Landing(end);
                // One that is paused seeks when it is resumed.
                assigned.flow = assigned.flow.max(Flow::Seeking);
            }
        }
        drop(engine);
        self.report_expired(key, expired);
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
        self.track(key, Some(kept));
        Some(())
    }
}

/// Returns the offsets that retention has deleted. Any other gap is from compaction or a transaction.
fn pass_gap(
    engine: &mut Engine,
    id: PartitionId,
    gap: Range<i64>,
    log_start: impl FnOnce() -> Option<i64>,
) -> Range<i64> {
    engine.advance(id, gap.end);
    let log_start = (!gap.is_empty()).then(log_start).flatten();
    let end = log_start.map_or(gap.start, |start| start.min(gap.end));
    let left = (gap.start < end).then(|| engine.expire(id, end)).flatten();
    left.map_or(gap.start, |it| it.start.min(gap.start))..end
}
