//! How many calls may start in a second, for a service that refuses what is too much.
//!
//! When more calls fail than is usual, a lower rate is tried. What fails there too fails at any
//! rate, and the rest gives the capacity. From time to time a higher rate is tried.

use std::time::Duration;

use tokio::time::Instant;

use super::round::{Round, SIGNIFICANT};
use super::{Answer, PROBE_INTERVAL};
use crate::failure::FailureKind;

/// Services count their limits by the second.
const ROUND: Duration = Duration::from_secs(1);
/// The largest step shows at once, and there may be many to take.
const LEAP: Duration = Duration::from_millis(250);
/// A round goes on until it has this many calls.
const LEAST_CALLS: f64 = 8.0;
/// So many accepted calls end a round early.
const AMPLE_CALLS: f64 = 2000.0;
/// The smallest and the largest factor between two rates.
const SMALL_STEP: f64 = 1.09;
const LARGE_STEP: f64 = 2.0;
/// After so many rounds at the capacity, a higher rate is tried.
const ROUNDS_TO_STAY: u32 = 10;
/// Failures have to show again that they do not depend on the rate, after that many rounds at
/// first, and then after twice as many each time, up to this.
const ROUNDS_TO_FORGET: u32 = 320;

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// At the capacity, or with no limit if none is known.
    Steady { rounds_left: u32 },
    /// One bad round may be the start of an outage, or a run of bad records.
    Doubtful(Round),
    /// A lower rate is on trial, with the round that led to the first such trial, and the last round.
    Lower { first: Round, last: Round },
    /// The capacity times `step` is on trial.
    Higher,
}

pub(super) struct Rate {
    /// The failures that it takes for refusals. `Retry` stands for all that may be retried.
    kind: FailureKind,
    /// The limit between trials, and the rounds at it.
    capacity: Option<f64>,
    at_capacity: Round,
    trial: Option<f64>,
    phase: Phase,
    step: f64,
    /// What the service accepts when it is not overloaded, and for how many rounds that has stood.
    usual: Round,
    usual_for: u32,
    forget_after: u32,
    round: Round,
    /// Answers before this time are to calls at the rate before.
    round_start: Option<Instant>,
}

impl Rate {
    pub(super) fn new(kind: FailureKind) -> Self {
        Self {
            kind,
            capacity: None,
            at_capacity: Round::default(),
            trial: None,
            phase: Phase::Steady { rounds_left: 0 },
            step: LARGE_STEP,
            usual: Round::FLAWLESS,
            usual_for: 0,
            forget_after: ROUNDS_TO_STAY,
            round: Round::default(),
            round_start: None,
        }
    }

    #[inline]
    pub(super) fn limit(&self) -> Option<f64> {
        self.trial.or(self.capacity)
    }

    pub(super) fn capacity(&self) -> Option<f64> {
        self.capacity
    }

    pub(super) fn suspects_overload(&self) -> bool {
        let is_at_edge = self.capacity.is_some() && self.round.healthy.is_below(self.usual.healthy);
        matches!(self.phase, Phase::Lower { .. })
            || is_at_edge
            || self.round.is_worse_than(&self.usual)
    }

    /// An outage says nothing of the capacity.
    pub(super) fn void_round(&mut self) {
        (self.trial, self.phase) = (None, Phase::Steady { rounds_left: 0 });
        (self.round, self.round_start) = (Round::default(), None);
    }

    #[inline]
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        let start = *self.round_start.get_or_insert(now);
        if now < start {
            return;
        }
        let is_refused = match answer.refusal.map(|refusal| refusal.kind) {
            None => false,
            Some(kind @ (FailureKind::Throttled | FailureKind::Permanent)) => kind == self.kind,
            Some(_) => self.kind == FailureKind::Retry,
        };
        self.round.note(answer, is_refused);
        let has_lasted = now >= start + self.round_length()
            || (self.round.share.accepted >= AMPLE_CALLS && now > start);
        if has_lasted && answer.refusal.is_none() && self.has_enough_calls() {
            self.round.seconds = (now - start).as_secs_f64();
            let limit = self.limit();
            self.end_round();
            let warm_up = match self.phase {
                // The service may still count the calls of the last second against us.
                Phase::Lower { .. } => answer.took.max(ROUND.min(now - start)),
                _ if self.limit() != limit => answer.took,
                _ => Duration::ZERO,
            };
            self.round_start = Some(now + warm_up);
        }
    }

    #[inline]
    fn round_length(&self) -> Duration {
        match self.phase {
            Phase::Higher if self.step == LARGE_STEP => LEAP,
            Phase::Steady { .. } if self.is_plainly_throttled(self.round) => ROUND / 2,
            _ => ROUND,
        }
    }

    /// The more calls fail by chance, and the smaller the change of rate, the more it takes to tell.
    fn has_enough_calls(&self) -> bool {
        let share = self.round.share;
        let (noise, change) = match self.phase {
            Phase::Steady { .. } | Phase::Doubtful(_) => (self.usual.share, LARGE_STEP),
            // Enough for a round without a refusal to be no luck.
            Phase::Lower { first, .. } if !self.is_plainly_throttled(self.round) => {
                let expected = share.calls() * (1.0 - first.share.value());
                return share.accepted.min(expected * 2.0) >= 2.0 * LEAST_CALLS;
            }
            Phase::Lower { .. } => (self.usual.share, LARGE_STEP),
            Phase::Higher if share.is_below(self.at_capacity.share) => return true,
            Phase::Higher => (self.usual.share, self.step),
        };
        let by_chance =
            (SIGNIFICANT / (1.0 - change.recip())).powi(2) * noise.refused / noise.accepted;
        share.calls() >= LEAST_CALLS + by_chance
    }

    fn end_round(&mut self) {
        let round = std::mem::take(&mut self.round);
        self.phase = match (self.phase, self.trial.take()) {
            (Phase::Lower { first, last }, Some(tried)) => {
                self.judge_lower(tried, first, last, round)
            }
            (Phase::Higher, Some(tried)) => self.judge_higher(tried, round),
            (Phase::Doubtful(doubtful), _) if self.is_worse(round) => {
                // Either may have caught a limit that counts by the second at its worst moment.
                let accepted = doubtful.accepted_rate().max(round.accepted_rate());
                self.try_lower(accepted, round, round)
            }
            (Phase::Steady { rounds_left }, _) => self.judge_steady(rounds_left, round),
            _ => self.judge_steady(0, round),
        };
    }

    /// Then there is no doubt, and waiting would only waste more calls.
    fn is_plainly_throttled(&self, round: Round) -> bool {
        self.kind == FailureKind::Throttled
            && self.capacity.is_none()
            && self.usual.share.refused == 0.0
            && round.share.refused > round.share.accepted * LARGE_STEP
    }

    /// A slight overload shows only over many rounds.
    fn is_worse(&self, round: Round) -> bool {
        round.is_worse_than(&self.usual)
            || (self.capacity.is_some()
                && round.share.value() < self.usual.share.value()
                && self.at_capacity.is_worse_than(&self.usual))
    }

    fn judge_steady(&mut self, rounds_left: u32, round: Round) -> Phase {
        self.at_capacity += round;
        if self.is_worse(round) {
            if self.is_plainly_throttled(round) {
                // What was accepted may be a burst, or next to nothing where no burst is allowed.
                let accepted = round.share.accepted / round.seconds.max(ROUND.as_secs_f64());
                return self.try_lower(
                    accepted.max(LEAST_CALLS / LEAP.as_secs_f64()),
                    round,
                    round,
                );
            }
            return Phase::Doubtful(round);
        }
        self.usual_for += 1;
        if self.usual_for >= self.forget_after {
            (self.usual, self.usual_for) = (Round::FLAWLESS, 0);
        } else if self.usual.share.is_below(round.share) {
            self.usual = round;
        }
        match rounds_left.checked_sub(1) {
            Some(rounds_left) => Phase::Steady { rounds_left },
            None => self.try_higher(round),
        }
    }

    /// A little under what the service has just accepted. If it does not say that it is the rate,
    /// the failures may have any cause, and a trial must not cost much.
    fn try_lower(&mut self, accepted: f64, first: Round, last: Round) -> Phase {
        let least = match self.kind == FailureKind::Throttled {
            true => ROUND.as_secs_f64().recip(),
            false => (last.rate() / LARGE_STEP.powi(2)).max(PROBE_INTERVAL.as_secs_f64().recip()),
        };
        self.trial = Some((accepted / SMALL_STEP).max(least));
        Phase::Lower { first, last }
    }

    fn judge_lower(&mut self, tried: f64, first: Round, last: Round, round: Round) -> Phase {
        // While as many are accepted as before, the service may still be overloaded.
        let is_saturated = round.accepted_rate() * LARGE_STEP.sqrt() > last.accepted_rate();
        // A burst that was allowed at first makes it seem that fewer are accepted now.
        let may_be_burst = self.kind == FailureKind::Throttled
            && last.share.value() * LARGE_STEP.sqrt() < round.share.value();
        if (is_saturated || may_be_burst) && round.share.value() < SMALL_STEP.powi(-2) {
            let accepted = round.accepted_rate().min(round.rate() / LARGE_STEP);
            let next = self.try_lower(accepted, first, round);
            if self
                .trial
                .take_if(|next| *next * SMALL_STEP > tried)
                .is_none()
            {
                return next;
            }
        }

        let mut usual = round;
        if !last.share.is_below(round.share) && !round.share.is_below(last.share) {
            usual += last;
        }
        (self.usual, self.usual_for, self.at_capacity) = (Round::FLAWLESS, 0, round);
        self.forget_after = (self.forget_after * 2).min(ROUNDS_TO_FORGET);
        if round.share.refused == 0.0 {
            // Only a service that accepted most calls has shown where its capacity is.
            self.step = if self.is_plainly_throttled(last) {
                LARGE_STEP
            } else {
                SMALL_STEP
            };
            (self.capacity, self.forget_after) = (Some(tried), ROUNDS_TO_STAY);
            return self.try_higher(round);
        } else if first.share.is_below(round.share) {
            let capacity = last.accepted_rate() / usual.share.value() / SMALL_STEP;
            self.capacity = Some(capacity.max(tried));
            (self.usual.share, self.usual.healthy) = (usual.share, usual.share);
            (self.at_capacity, self.step) = (usual, LARGE_STEP.sqrt());
            self.forget_after = self.forget_after.min(2 * ROUNDS_TO_STAY);
        } else {
            (self.usual, self.at_capacity, self.step) = (usual, usual, LARGE_STEP);
        }
        Phase::Steady { rounds_left: 0 }
    }

    fn try_higher(&mut self, round: Round) -> Phase {
        // A limit so far above the calls holds none back.
        self.capacity
            .take_if(|limit| *limit > round.rate() * LARGE_STEP.powi(3));
        self.step = self.step.max(self.least_step());
        self.trial = self.capacity.map(|limit| limit * self.step);
        match self.trial {
            Some(_) => Phase::Higher,
            None => Phase::Steady { rounds_left: 0 },
        }
    }

    /// A small step is lost among failures by chance.
    fn least_step(&self) -> f64 {
        SMALL_STEP + (1.0 - self.usual.share.value()) / 2.0
    }

    fn judge_higher(&mut self, tried: f64, round: Round) -> Phase {
        // Halfway between the shares if all of the added calls are accepted, and if none is.
        let enough = self.at_capacity.share.value() * 1f64.midpoint(self.step.recip());
        // With few keys, a handful of refusals blocks them all, and so hardly lowers the share.
        let is_blocked = self.usual.share.refused == 0.0
            && round.share.refused > 0.0
            && round.accepted_rate() < self.at_capacity.accepted_rate();
        if round.share.value() >= enough && !is_blocked && !round.is_worse_than(&self.usual) {
            if self.usual.share.refused > 0.0 {
                self.usual.share += self.at_capacity.share;
            }
            (self.capacity, self.at_capacity) = (Some(tried), round);
            self.step = self.step.powi(2).min(LARGE_STEP);
            return self.try_higher(round);
        }
        let is_measured = round.seconds >= ROUND.as_secs_f64();
        let rounds_left = if !is_measured { 0 } else { ROUNDS_TO_STAY };
        self.step = self.step.sqrt().sqrt();
        // The trial has measured the capacity too, if roughly.
        let shown = tried * round.share.value() / self.usual.share.value() / SMALL_STEP;
        // Bad records spoil trials at any rate, and would drag the capacity down with each one.
        let most_fall = match round.healthy.is_below(self.usual.healthy) {
            true => LARGE_STEP.sqrt(),
            false => 1.0,
        };
        let near = |limit: f64| shown.min(tried / SMALL_STEP).max(limit / most_fall);
        self.capacity = self.capacity.map(near);
        Phase::Steady { rounds_left }
    }
}
