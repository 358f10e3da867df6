//! How many calls may start in a second, for a service that refuses what is too much.
//!
//! Time passes in rounds, each under one limit. The limit rises from round to round, but stays
//! under those that had more failures than lower ones. Failures that even the lowest limit has get
//! a trial at a lower rate, and if that does not cure them, they are the service's usual ones.

use std::cmp::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::history::{ALIKE, ByLimit, History};
use super::round::{ByKind, KINDS, Odds, Round, SIGNIFICANT};
use super::{Answer, PROBE_INTERVAL};
use crate::failure::FailureKind::{self, Permanent, Throttled};

/// Services count their limits by the second.
const ROUND: Duration = Duration::from_secs(1);
const LEAST_CALLS: f64 = 8.0;
/// A limit that is too low also makes answers rare, so no round waits longer than at this rate.
const LEAST_HOPED_RATE: f64 = 20.0;
/// The rate at which calls are first spaced out, where a burst of them says little.
const SPACED_RATE: f64 = 50.0;
/// The share of a service's capacity to aim at.
const MARGIN: f64 = 0.95;
/// The limit rises by a factor between these: slowly near an overload, and ever faster without.
const SMALL_STEP: f64 = 1.1;
const LARGE_STEP: f64 = 2.0;
/// Rounds at a lower rate that may leave open whether it helps, before it is taken not to.
const MOST_TRIALS: usize = 5;
/// How long the limit stays under an overload before it looks for more capacity.
const STAY: Duration = Duration::from_secs(12);

pub(super) struct Rate {
    step: f64,
    history: History,
    /// The first begins with the first answer.
    round: Option<Round>,
    /// The failures that no lower rate is known to cure.
    usual: ByKind<Odds>,
    is_suspect: ByKind<bool>,
    has_capacity: bool,
}

impl Rate {
    pub(super) fn new() -> Self {
        Self {
            step: LARGE_STEP,
            history: History::default(),
            round: None,
            usual: ByKind([Odds::default().with_share(0.0); KINDS.len()]),
            is_suspect: ByKind::default(),
            has_capacity: false,
        }
    }

    #[inline]
    pub(super) fn limit(&self) -> Option<f64> {
        let limit = self.round.as_ref()?.limit;
        limit.is_finite().then_some(limit)
    }

    /// The limit, once more than a trial speaks for it.
    pub(super) fn capacity(&self) -> Option<f64> {
        self.limit().filter(|_| self.has_capacity)
    }

    pub(super) fn suspects_overload(&self, kind: FailureKind) -> bool {
        let has_surged = |round: Round| round.odds(kind).worse_than(self.usual[kind]) > SIGNIFICANT;
        self.is_suspect[kind] || (kind != Permanent && self.round.is_some_and(has_surged))
    }

    /// An outage says nothing of the capacity, and ends a trial.
    pub(super) fn void_round(&mut self, now: Instant) {
        let mut rounds = self.history.iter().chain(&self.round);
        let limit = rounds.rfind(|it| !it.is_trial).map(|it| it.limit);
        self.round = limit.map(|limit| Round::new(now, limit, false));
    }

    #[inline]
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        // So long without a success is an outage, also where long runs of failures are usual.
        let is_silent =
            |it: &Round| (now - it.start).as_secs_f64() > it.seconds + STAY.as_secs_f64();
        if self.round.as_ref().is_some_and(is_silent) {
            self.void_round(now);
        }
        let round = (self.round).get_or_insert_with(|| Round::new(now, f64::INFINITY, false));
        if now < round.start {
            return;
        }
        round.note(answer);
        if answer.refusal.is_some() || now - round.start < ROUND / 4 {
            return;
        }
        round.seconds = (now - round.start).as_secs_f64();
        let round = *round;
        if !self.is_over(&round) {
            return;
        }
        self.history.push(round);
        let (limit, is_trial) = self.next_limit(&round, now);
        let warm_up = match limit.total_cmp(&round.limit) {
            Ordering::Equal => Duration::ZERO,
            Ordering::Greater => answer.took,
            // The service may still count the calls of the last second against us.
            Ordering::Less => answer.took.max(ROUND),
        };
        self.round = Some(Round::new(now + warm_up, limit, is_trial));
    }

    /// A round lasts until its share of failures is known well enough, or is clearly a new one.
    fn is_over(&self, round: &Round) -> bool {
        let rise = |kind| round.odds(kind).worse_than(self.usual[kind]);
        // While the limit doubles and no failure is new, there is nothing to wait for.
        let is_leap = || {
            let has_doubled = |last: &Round| last.limit * LARGE_STEP * MARGIN < round.limit;
            self.step == LARGE_STEP
                && round.limit.is_finite()
                && self.history.last().is_some_and(has_doubled)
                && KINDS
                    .into_iter()
                    .all(|kind| rise(kind) <= SIGNIFICANT / 4.0)
        };
        if round.calls < LEAST_CALLS || (round.seconds < ROUND.as_secs_f64() && !is_leap()) {
            return false;
        }
        let shares = KINDS.map(|kind| round.odds(kind).share().max(self.usual[kind].share()));
        let enough = 10.0 * LEAST_CALLS * shares.into_iter().fold(0.0, f64::max).sqrt();
        // A round at a low limit must not cost more time than one at the best.
        let rates = self.history.iter().map(|it| it.accepted / it.seconds);
        let possible = rates.fold(LEAST_HOPED_RATE, f64::max) * round.seconds;
        let possible = possible / if round.is_trial { LARGE_STEP } else { 1.0 };
        let is_clear = |kind| {
            rise(kind) < -2.0 * SIGNIFICANT
                || (rise(kind) > 2.0 * SIGNIFICANT && round.odds(kind).hits_healthy_records())
        };
        round.accepted.max(possible) >= enough || KINDS.into_iter().any(is_clear)
    }

    /// The limit after this round, and whether that is a trial.
    fn next_limit(&mut self, round: &Round, now: Instant) -> (f64, bool) {
        let (mut limit, mut trial, mut is_near_overload) = (f64::INFINITY, f64::INFINITY, false);
        for kind in KINDS {
            let rounds = self.history.by_limit(kind);
            let highest = rounds.passed[rounds.passed.len() - 1].limit;
            let before = std::mem::replace(&mut self.usual[kind], Odds::of(&rounds.passed, kind));
            let says_so = kind == Throttled && before.share() * 2.0 < self.usual[kind].share();
            let admitted = |it: Odds| it.rate() * (1.0 - it.share());
            let has_cost_nothing = round.odds(kind).rate() * LARGE_STEP < before.rate()
                && admitted(round.odds(kind)) * LARGE_STEP.sqrt() > admitted(before);
            let has_helped = round.is_trial && (has_cost_nothing || !rounds.overloaded.is_empty());
            if let Some(lower) = self.trial(&rounds.passed, kind, says_so || has_helped) {
                trial = trial.min(lower);
                self.is_suspect[kind] = true;
            }
            let Some(overload) = rounds.overloaded.first().map(|it| it.limit) else {
                // A limit far above the calls holds none back.
                if highest <= round.odds(kind).rate() * LARGE_STEP.powi(2) {
                    limit = limit.min(highest * self.step);
                }
                continue;
            };
            if round.limit >= overload || (round.is_trial && overload.is_finite()) {
                self.step = SMALL_STEP;
            }
            let next = self.under_overload(&rounds, round, kind);
            limit = limit.min(next);
            is_near_overload |= next < highest * self.step;
            self.is_suspect[kind] = true;
            self.has_capacity |= overload.is_finite();
            let mut last_rounds = self.history.iter().rev().take(6);
            if rounds.overloaded.iter().all(|it| now - it.start > STAY)
                && last_rounds.all(|it| it.limit < overload)
            {
                self.history.forget_from(overload);
            }
        }
        if is_near_overload {
            self.step = SMALL_STEP;
        } else if trial.is_infinite() {
            self.step = self.step.powi(2).min(LARGE_STEP);
        }
        if limit.min(trial).is_infinite() {
            (self.is_suspect, self.has_capacity) = (ByKind::default(), false);
        }
        (limit.min(trial), trial < limit)
    }

    /// Closes in on the capacity, which is what the service admitted when it was overloaded.
    fn under_overload(&self, rounds: &ByLimit, round: &Round, kind: FailureKind) -> f64 {
        let (usual, overloaded) = (self.usual[kind], rounds.overloaded[0].odds(kind));
        let highest = rounds.passed[rounds.passed.len() - 1].limit;
        let overload = rounds.overloaded[0].limit;
        // With few keys, each refusal leaves the service idle, so it admits less than it could.
        let at_least = overloaded.rate() * overloaded.admitted(usual) * MARGIN;
        let admitted = |it: &Round| it.limit * it.odds(kind).admitted(usual);
        let at_most = rounds
            .overloaded
            .iter()
            .map(admitted)
            .fold(f64::INFINITY, f64::min)
            * MARGIN;
        let is_refuted = at_most * LARGE_STEP.sqrt() < highest;
        let at_most = if is_refuted {
            overload * MARGIN
        } else {
            at_most
        };
        let mut next = (highest * self.step)
            .min((highest * at_most).sqrt())
            .max(at_least.min(overload * MARGIN))
            .max(highest * MARGIN);
        if round.limit >= overload {
            next = next.min(highest.max(at_least));
        }
        match next < round.limit * ALIKE && round.limit < next * ALIKE {
            true => round.limit,
            false => next,
        }
    }

    /// The rate to try, while it is open whether a lower one cures the usual failures.
    fn trial(&self, passed: &[Round], kind: FailureKind, expects_cure: bool) -> Option<f64> {
        let usual = self.usual[kind];
        if usual.refused < LEAST_CALLS / 2.0 || !usual.hits_healthy_records() {
            return None;
        }
        let highest = passed.last()?.limit;
        let is_high = |it: &&Round| it.limit * SMALL_STEP >= highest;
        let sent = Odds::of(passed.iter().filter(is_high), kind).rate();
        // If the rate causes all failures, this one has none. If it causes only some, half the
        // rate shows that sooner, since it makes more calls.
        let cure = sent * (1.0 - usual.share()) / SMALL_STEP;
        let lower = match expects_cure {
            // Calls without any limit come in bursts, and spaced ones may fare far better.
            true if passed[0].limit.is_infinite() && sent < SPACED_RATE => SPACED_RATE,
            true if passed[0].limit.is_infinite() && cure < SPACED_RATE => {
                SPACED_RATE.min(cure * LARGE_STEP)
            }
            // The service may have let a burst pass.
            true => cure / SMALL_STEP.powi(3),
            false => (sent / LARGE_STEP).clamp(cure, cure * 5.5),
        };
        let longest_gap = if kind == Throttled {
            ROUND
        } else {
            PROBE_INTERVAL
        };
        // Refusals that leave keys idle hold `sent` under limits that had no failure at all.
        let clean = passed
            .iter()
            .take_while(|it| !is_high(it) && it.odds(kind).refused == 0.0);
        let clean = clean.last().map_or(0.0, |it| it.limit);
        let lower = lower.max(clean).max(longest_gap.as_secs_f64().recip());

        let is_low = |it: &&Round| {
            !is_high(it) && it.limit < lower * SMALL_STEP.powi(if it.is_trial { 4 } else { 1 })
        };
        let (low, high): (Vec<&Round>, Vec<&Round>) = passed.iter().partition(is_low);
        let trials = low.iter().filter(|it| it.is_trial).count();
        let (low, high) = (Odds::of(low, kind), Odds::of(high, kind));
        let is_no_cure = low.calls > 0.0 && {
            let if_cured = 1.0 - (1.0 - high.share()) * (sent / low.rate()).min(LARGE_STEP);
            let against_cure = low.worse_than(low.with_share(if_cured.max(0.0)));
            against_cure > high.worse_than(low).max(0.0) + SIGNIFICANT / 4.0
        };
        (!is_no_cure && trials < MOST_TRIALS && lower * SMALL_STEP < highest).then_some(lower)
    }
}
