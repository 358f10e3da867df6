//! When the backlog is larger than the buffer, partitions take turns at being fetched.
//!
//! Records that find no room stay with the reader, which then fetches no more. That costs nothing,
//! but it holds back all partitions, and the reader favours its first ones. So if a round passes
//! one over, those that have had their turn are paused, although that throws a fetch away.

use std::time::Duration;

use tokio::time::Instant;
use tracing::debug;

use super::fetch_size::Haul;
use super::{Assigned, Flow, Poller};
use crate::client::{Client, TopicPartition};
use crate::policy::{Load, QUARTER};

/// How long a round lasts while the workers are busy. With less, the first turns
/// of many partitions come faster than the workers make room, and most of what they bring is dropped.
const ROUND: Duration = Duration::from_millis(700);

pub(super) struct Round {
    began: Instant,
    /// Whether the reader has records that found no room.
    pub(super) is_held: bool,
    /// What the buffer held at its start, and all that was taken since.
    pub(super) supply: Load,
    pub(super) has_taken: bool,
    /// What the partitions that were resumed in it are expected to bring.
    expected: Load,
}

#[derive(Default)]
pub(super) struct Turn {
    /// Whether the partition has had records in this round.
    pub(super) is_served: bool,
    /// The most that it was given at one go since it was resumed, whether or not it could keep that.
    pub(super) size: Load,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RoundEnd {
    /// All that the reader has is taken, and then the turns end.
    EndTurns,
    /// Likewise, but the workers are swift, so a fetch with room for more partitions would be better.
    Crowded,
}

impl Round {
    pub(super) fn new(began: Instant) -> Self {
        Self {
            began,
            is_held: false,
            supply: Load::default(),
            has_taken: false,
            expected: Load::default(),
        }
    }
}

impl Assigned {
    pub(super) fn pause(&mut self, (topic, partition): &TopicPartition) {
        self.flow = Flow::Paused(Instant::now());
        debug!(event = "paused", topic, partition, "the buffer is full");
    }

    fn resume(&mut self, (topic, partition): &TopicPartition) {
        self.flow = Flow::Seeking;
        debug!(event = "resumed", topic, partition, "the buffer has room");
    }

    pub(super) fn is_paused(&self) -> bool {
        matches!(self.flow, Flow::Paused(_))
    }
}

impl<C: Client> Poller<'_, C> {
    /// What fits whichever partition it comes for.
    pub(super) fn room(&self) -> Load {
        let engine = self.shared.engine();
        let fetching = (self.assigned.values()).filter(|it| it.flow == Flow::Fetching);
        let share = fetching.map(|it| engine.room(it.id)).fold(1.0, f64::min);
        self.run.settings.policy.buffer.part(share)
    }

    /// Begins the next round if it is time, and says whether to stop waiting for room.
    pub(super) fn end_round(&mut self, now: Instant) -> Option<RoundEnd> {
        let (length, engine) = (now - self.round.began, self.shared.engine());
        let (load, buffer) = (engine.load(), self.run.settings.policy.buffer);
        let worked_off = self.round.supply.share_of(buffer) - load.share_of(buffer);
        let is_over = match (engine.is_saturated(), self.round.has_taken) {
            // Swift workers would have run a paused partition dry by the end of that time.
            (true, _) => length >= ROUND || worked_off >= QUARTER,
            // No call may have ended yet, to make room.
            (false, false) => length >= ROUND / 10,
            (false, true) => length >= ROUND / 100,
        };
        drop(engine);
        if !is_over {
            return None;
        }
        let Round {
            is_held, has_taken, ..
        } = std::mem::replace(&mut self.round, Round::new(now));
        (self.round.is_held, self.round.supply) = (is_held, load);
        let (mut is_passed_over, mut has_line) = (false, false);
        for (key, it) in self.assigned.iter().filter(|_| is_held) {
            if !it.turn.is_served && self.shared.engine().is_running_low(it.id) {
                has_line |= it.is_paused();
                is_passed_over |= it.flow == Flow::Fetching && self.is_behind(key);
            }
        }
        (self.assigned.values_mut()).for_each(|it| it.turn.is_served = false);

        let is_swift = worked_off >= QUARTER * length.div_duration_f64(ROUND);
        match (is_swift, is_passed_over) {
            _ if !is_held => None,
            (true, true) => Some(RoundEnd::Crowded),
            // The buffer would run dry between one turn and the next.
            (true, false) => {
                let paused = self.assigned.iter_mut().filter(|(_, it)| it.is_paused());
                paused.for_each(|(key, it)| it.resume(key));
                None
            }
            (false, _) => (is_passed_over || has_line || !has_taken).then_some(RoundEnd::EndTurns),
        }
    }

    pub(super) fn end_turns(&mut self, haul: &Haul) {
        // Large batches would otherwise be dropped at a higher rate than small ones.
        let share = haul.taken.share_of(self.run.settings.policy.buffer);
        if haul.has_dropped && share > QUARTER / 3.0 {
            self.round.began += ROUND / 2;
        }
        let engine = self.shared.engine();
        // What was dropped just now was not worked off.
        (self.round.supply, self.round.has_taken) = (engine.load(), false);
        for (key, it) in &mut self.assigned {
            if it.flow == Flow::Fetching && engine.has_had_turn(it.id) {
                it.pause(key);
            }
        }
    }

    /// Resumes as many partitions as there is room for, first those that have waited longest.
    pub(super) fn begin_turns(&mut self) {
        let mut line = Vec::from_iter(self.assigned.iter_mut().filter(|(_, it)| it.is_paused()));
        line.sort_by_key(|(_, it)| it.flow);
        let engine = self.shared.engine();
        for (key, it) in line {
            if engine.has_turn(it.id, self.round.expected) {
                self.round.expected += std::mem::take(&mut it.turn.size);
                it.resume(key);
            }
        }
    }

    /// The partitions that would get more records if there were room.
    pub(super) fn kept_waiting(&self) -> impl Iterator<Item = &Assigned> {
        (self.assigned.values()).filter(|it| it.is_paused() || self.round.is_held)
    }
}
