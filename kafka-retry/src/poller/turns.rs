//! When the backlog is larger than the buffer, partitions take turns at being fetched.
//!
//! A pause throws away what the client has prefetched. So a partition keeps all that it got in its
//! turn, and only as many are resumed as there is room for.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use tracing::debug;

use super::{Assigned, Flow, Poller};
use crate::client::{Client, Position, TopicPartition};
use crate::policy::{FETCHES_PER_BUFFER, Load};

/// How often fetching may be put off in a row, and between two pauses. Fast workers make room
/// sooner than a pause would, but meanwhile the client favours its first partitions.
const MAX_PUT_OFF_IN_A_ROW: u64 = 3;
const MAX_PUT_OFF: u32 = 50;
/// By then every new partition gets a first turn, even if most of what it fetches does not fit.
const FIRST_TURN_WITHIN: Duration = Duration::from_secs(22);
/// After so long, no room is kept for a resumed partition: it may have no more records.
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);
/// Even with every worker busy, the line of paused partitions moves this often.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(5);

impl Assigned {
    fn turn_size(&self) -> Load {
        self.last_turn.map_or(Load::default(), |(_, load)| load)
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) fn is_room_short(&self) -> bool {
        // Partitions wait for a first turn without being paused, so the others have to be.
        let was_put_off = self.round - self.last_taken > 1;
        let has_line = !self.paused.is_empty() || (was_put_off && self.is_first_round());
        let engine = self.shared.engine();
        engine.is_buffer_high() || (has_line && !engine.is_buffer_low(Load::default()))
    }

    /// Whether the partitions that have had no turn yet would overflow the buffer, and can still wait.
    fn is_first_round(&self) -> bool {
        let (assigned, limit) = (self.assigned.values(), self.run.settings.policy.buffer);
        let unserved = assigned.clone().filter(|it| it.last_turn.is_none());
        let turns = assigned.map(|it| it.turn_size().share_of(limit));
        self.last_assigned.elapsed() < FIRST_TURN_WITHIN
            && unserved.count() as f64 * turns.fold(0.0, f64::max) > 0.25
    }

    /// Whether to leave so many records with the client, which then fetches no more, until the
    /// workers have made room. A trickle from quiet partitions is always taken.
    pub(super) fn puts_off_fetch(&mut self, prefetched: usize) -> bool {
        let engine = self.shared.engine();
        let (load, limit) = (engine.load(), self.run.settings.policy.buffer);
        let prefetched = Load {
            records: prefetched,
            bytes: prefetched.saturating_mul(load.bytes / load.records.max(1)),
        };
        let is_backlog = prefetched.share_of(limit) >= 1.0 / FETCHES_PER_BUFFER as f64;
        if !is_backlog || !engine.is_buffer_high() || !engine.is_saturated() {
            return false;
        }
        drop(engine);

        self.put_off += 1;
        self.is_first_round()
            || (self.put_off <= MAX_PUT_OFF && self.round - self.last_taken <= MAX_PUT_OFF_IN_A_ROW)
    }

    /// Pauses the partitions that will have had their turn once they have these records.
    pub(super) fn end_turns(&mut self, coming: &BTreeMap<TopicPartition, Load>) {
        let engine = self.shared.engine();
        let mut ended: Vec<TopicPartition> = Vec::new();
        for (key, assigned) in &mut self.assigned {
            let more = coming.get(key).copied();
            if assigned.flow == Flow::Fetching
                && assigned.awaited.is_none()
                && (assigned.resumed_at.is_none() || more.is_some())
                && engine.has_had_turn(assigned.id, more.unwrap_or_default())
            {
                assigned.flow = Flow::LastRound;
                ended.push(key.clone());
            }
        }
        drop(engine);
        if !ended.is_empty() {
            self.client.pause(&ended);
        }
    }

    /// Puts the partitions that this round has stopped into the line for their next turn.
    pub(super) fn end_round(&mut self) {
        let mut overflowed: Vec<TopicPartition> = Vec::new();
        for (key, assigned) in &mut self.assigned {
            if matches!(assigned.flow, Flow::LastRound | Flow::Overflowed) {
                overflowed.extend((assigned.flow == Flow::Overflowed).then(|| key.clone()));
                (assigned.flow, self.put_off) = (Flow::Paused, 0);
                if assigned.awaited.is_some() {
                    continue;
                }
                self.paused.push_back(key.clone());
                debug!(
                    event = "paused",
                    topic = key.0,
                    partition = key.1,
                    "the buffer is full"
                );
            }
        }
        if !overflowed.is_empty() {
            self.client.pause(&overflowed);
        }
    }

    /// For a rebalance the client pauses all partitions by itself, at a position that may lack the
    /// records that were being taken just then. Getting those again would look like a jump back.
    pub(super) fn realign(&mut self) {
        for assigned in self.assigned.values_mut() {
            if assigned.flow == Flow::Fetching && assigned.last_fetched.is_some() {
                assigned.flow = Flow::Seeking;
            }
        }
    }

    /// Resumes the partitions whose turn has come, and sends the client where the engine is.
    pub(super) fn restore_flow(&mut self, now: Instant) {
        let next = self.next_turns(now);
        if !next.is_empty() && self.client.resume(&next).is_ok() {
            self.last_resumed = now;
            for key in &next {
                if let Some(assigned) = self.assigned.get_mut(key) {
                    // The seek also wakes the fetcher, which takes up to a second to see a resume.
                    (assigned.flow, assigned.resumed_at) = (Flow::Seeking, Some(now));
                }
                debug!(
                    event = "resumed",
                    topic = key.0,
                    partition = key.1,
                    "the buffer has room"
                );
            }
            self.paused
                .retain(|key| self.assigned[key].flow == Flow::Paused);
        }

        let seeking = self
            .assigned
            .iter()
            .filter(|(_, it)| it.flow == Flow::Seeking);
        let positions = seeking.map(|(key, assigned)| {
            // Not `Beginning`, for which the client would use the start of a log that may have gone.
            let position = self.shared.engine().position(assigned.id);
            let offset = assigned.skip.target().or(position).unwrap_or(0);
            let last = assigned.last_fetched.filter(|(last, _)| offset == last + 1);
            Position {
                partition: key.clone(),
                offset,
                leader_epoch: last.map(|(_, epoch)| epoch),
            }
        });
        let positions: Vec<Position> = positions.collect();
        if !positions.is_empty() {
            for key in self.client.seek(&positions) {
                (self.assigned.entry(key)).and_modify(|it| it.flow = Flow::Fetching);
            }
        }
    }

    fn next_turns(&self, now: Instant) -> Vec<TopicPartition> {
        let mut next = Vec::new();
        if self.paused.is_empty() {
            return next;
        }
        let mut expected = Load::default();
        let is_awaited = |it: &&Assigned| it.resumed_at.is_some_and(|at| now - at < RESUME_TIMEOUT);
        let awaited = self.assigned.values().filter(is_awaited);
        awaited.for_each(|assigned| expected += assigned.turn_size());

        let engine = self.shared.engine();
        let is_low = engine.is_buffer_low(expected);
        let has_idle_workers = !engine.is_saturated() || engine.is_breaker_open();
        let is_overdue = now - self.last_resumed >= LONGEST_STANDSTILL;
        for key in &self.paused {
            let assigned = &self.assigned[key];
            let has_turn = ((is_low || engine.is_running_low(assigned.id, Load::default())) && engine.has_common_room(expected))
                // Records that are slow may hold the common room for long.
                || (!is_low
                    && (has_idle_workers || (is_overdue && next.is_empty()))
                    && engine.is_starved(assigned.id, expected));
            if has_turn {
                expected += assigned.turn_size();
                next.push(key.clone());
            }
        }
        next
    }
}
