//! How many calls may start in a second, for a service that refuses what is too much.
//!
//! Time passes in rounds, each under one limit. A round with more failures than usual cuts the
//! limit. Otherwise it rises, slowly at first and then ever faster, until it holds nothing back.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::cure::{Cure, Finding, LOWER};
use super::round::{Odds, Round, SIGNIFICANT};
use super::{Answer, Overload, PROBE_INTERVAL};
use crate::engine::symptom::{BySymptom, Symptom};

/// Services count their limits by the second.
const ROUND: Duration = Duration::from_secs(1);
const LEAST_CALLS: f64 = 8.0;
/// So many accepted calls tell a rate to about a tenth, however many others fail.
const ENOUGH_CALLS: f64 = 80.0;
const RECENT_ROUNDS: usize = 8;
/// The share of a service's capacity to aim at.
const MARGIN: f64 = 0.95;
/// The factor by which the limit rises after a cut. It grows with each round, up to a doubling.
const FIRST_STEP: f64 = 1.005;
/// The rate at which throttled calls are first spaced out, where a burst of them says little.
const SPACED_RATE: f64 = 50.0;
/// Only successes raise the limit, so without any call it would outlive its cause.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
const DOUBLE: f64 = 2.0;

pub(super) struct Rate {
    limit: f64,
    step: f64,
    /// The first begins with the first answer.
    round: Option<Round>,
    recent: VecDeque<Round>,
    cures: BySymptom<Cure>,
    /// The symptoms that have hit healthy records under a limit. The others come from bad records.
    is_suspect: BySymptom<bool>,
    /// The symptoms for which the last round ended in a cut, and what the service admitted in it.
    is_cut: BySymptom<bool>,
    admitted: f64,
    /// The highest rate of late that needed no cut, if there was one since the last cut.
    passed: Option<f64>,
    /// Whether a cut has helped.
    has_capacity: bool,
    /// The start of the last one under a limit.
    last_call: Option<Instant>,
}

fn lowest_limit(symptom: Symptom) -> f64 {
    let longest_gap = if symptom.is_throttling() {
        ROUND
    } else {
        PROBE_INTERVAL
    };
    longest_gap.as_secs_f64().recip()
}

fn throttling() -> impl Iterator<Item = Symptom> {
    Symptom::ALL.into_iter().filter(|it| it.is_throttling())
}

impl Rate {
    pub(super) fn new() -> Self {
        Self {
            limit: f64::INFINITY,
            step: DOUBLE,
            round: None,
            recent: VecDeque::new(),
            cures: BySymptom([Cure::new(); Symptom::ALL.len()]),
            is_suspect: BySymptom::default(),
            is_cut: BySymptom::default(),
            admitted: 0.0,
            passed: None,
            has_capacity: false,
            last_call: None,
        }
    }

    #[inline]
    pub(super) fn limit(&self) -> Option<f64> {
        self.limit.is_finite().then_some(self.limit)
    }

    /// The limit, once more than a trial speaks for it.
    pub(super) fn capacity(&self) -> Option<f64> {
        self.limit().filter(|_| self.has_capacity)
    }

    fn last(&self, rounds: usize, symptom: Symptom) -> Odds {
        self.recent
            .iter()
            .rev()
            .take(rounds)
            .map(|it| it.odds(symptom))
            .sum()
    }

    /// This round so far, if it has more such failures than expected, and not all of one record.
    fn surge(&self, symptom: Symptom, own_failures: u8) -> Option<Odds> {
        let odds = self.round?.odds(symptom);
        let expected =
            match self.is_suspect[symptom] || self.recent.is_empty() || odds.hits_healthy_records()
            {
                true => self.cures[symptom].usual,
                false => self.last(1, symptom),
            };
        let of_others = odds.refused - 1.0 - f64::from(own_failures);
        (of_others > 0.0 && odds.worse_than(expected) > SIGNIFICANT).then_some(odds)
    }

    pub(super) fn overload(&self, symptom: Symptom, own_failures: u8, is_chance: bool) -> Overload {
        let (surge, is_suspect) = (self.surge(symptom, own_failures), self.is_suspect[symptom]);
        // In a surge, healthy records may not have shown yet how many calls they need.
        let is_early = |it: Odds| {
            is_chance || it.innocent > 0.0 || (own_failures < 2 && it.refused > LEAST_CALLS)
        };
        if self.is_cut[symptom] || surge.is_some_and(|it| is_suspect || it.hits_healthy_records()) {
            Overload::Seen
        } else if (is_chance && (is_suspect || symptom.is_throttling()))
            || (symptom != Symptom::Permanent && surge.is_some_and(is_early))
        {
            Overload::Possible
        } else {
            Overload::No
        }
    }

    /// An outage says nothing of the capacity.
    pub(super) fn void_round(&mut self, now: Instant) {
        self.round = self.round.map(|_| Round::new(now));
    }

    #[inline]
    pub(super) fn started(&mut self, now: Instant) {
        if self.limit.is_finite()
            && self
                .last_call
                .replace(now)
                .is_some_and(|it| now - it > FORGOTTEN_AFTER)
        {
            *self = Self::new();
        }
        if let Some(round) = self.round.as_mut().filter(|it| now >= it.start) {
            round.sent += 1.0;
        }
    }

    #[inline]
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        let round = self.round.get_or_insert_with(|| Round::new(now));
        if now < round.start {
            return;
        }
        round.note(answer);
        if answer.refusal.is_some() || now - round.start < ROUND / 2 {
            return;
        }
        // A flood of throttled calls is ended early. What has passed then counts as a second's share.
        let is_flood = self.limit.is_infinite()
            && throttling().any(|it| {
                self.cures[it].usual.refused == 0.0
                    && round.odds(it).innocent > round.accepted.max(ENOUGH_CALLS)
            });
        if now - round.start < ROUND && !is_flood {
            return;
        }
        round.length = ROUND.max(now - round.start);
        let (round, before) = (*round, self.limit);
        if !self.is_known(&round)
            && !Symptom::ALL
                .into_iter()
                .any(|symptom| self.is_clear(&round, symptom))
        {
            return;
        }
        self.end_round(round);
        let warm_up = match self.limit < before {
            // The service may still count the calls of the last second against us.
            true => answer.took.max(ROUND),
            false => Duration::ZERO,
        };
        self.round = Some(Round::new(now + warm_up));
    }

    /// Whether the round's share of failures is known well enough.
    fn is_known(&self, round: &Round) -> bool {
        let matters = |symptom: &Symptom| {
            self.is_suspect[*symptom] || round.odds(*symptom).hits_healthy_records()
        };
        let share = |symptom| {
            round
                .odds(symptom)
                .share()
                .max(self.cures[symptom].usual.share())
        };
        let share = Symptom::ALL
            .into_iter()
            .filter(matters)
            .map(share)
            .fold(0.0, f64::max);
        let enough = ENOUGH_CALLS * share.sqrt();
        // A round at a low limit must not cost more time than one at the best.
        let at_best = self.best_goodput() * round.length.as_secs_f64();
        round.calls >= LEAST_CALLS.min(enough) && round.accepted.max(at_best) >= enough
    }

    /// Whether it is enough to know that healthy records fail.
    fn is_clear(&self, round: &Round, symptom: Symptom) -> bool {
        let is_many = symptom.is_throttling() && round.odds(symptom).refused >= ENOUGH_CALLS / 2.0;
        let is_new =
            (self.limit.is_infinite() || is_many) && self.cures[symptom].usual.refused == 0.0;
        (is_new || self.limit <= lowest_limit(symptom))
            && round.odds(symptom).refused >= LEAST_CALLS
            && round.odds(symptom).hits_healthy_records()
    }

    fn best_goodput(&self) -> f64 {
        self.recent.iter().map(Round::goodput).fold(0.0, f64::max)
    }

    fn end_round(&mut self, round: Round) {
        if self.recent.len() == RECENT_ROUNDS {
            self.recent.pop_front();
        }
        self.recent.push_back(round);
        let (rate, goodput) = (round.rate(), round.goodput());
        for symptom in Symptom::ALL {
            self.is_suspect[symptom] |= self.last(RECENT_ROUNDS, symptom).hits_healthy_records();
        }

        let (was_cut, was_throttled) = (
            self.passed.is_none(),
            throttling().any(|it| self.is_cut[it]),
        );
        let (mut cut, mut admitted, mut restored) = (f64::INFINITY, rate, None);
        let mut is_new = self.limit.is_infinite();
        for symptom in Symptom::ALL {
            let (odds, finding) = (round.odds(symptom), self.judge(&round, symptom));
            self.is_cut[symptom] = matches!(finding, Finding::Excess);
            if self.is_cut[symptom] {
                cut = cut.min(self.cut(symptom, odds));
                admitted = admitted.min(rate * odds.admitted(self.cures[symptom].usual));
                is_new &= self.cures[symptom].usual.refused == 0.0;
            } else if let Finding::CutInVain(rate) = finding {
                restored = Some(rate);
            }
        }
        if cut.is_finite() {
            // Calls without a limit come in bursts, and spaced ones may be admitted at a far higher rate.
            let is_guess = is_new && (self.passed.is_some() || cut < SPACED_RATE);
            if is_guess && throttling().any(|it| self.is_cut[it]) {
                cut = cut.max(SPACED_RATE);
            }
            (self.limit, self.admitted, self.passed) = (cut, admitted, None);
            self.last_call = Some(round.start + round.length);
            self.step = if is_guess { DOUBLE } else { FIRST_STEP };
            return;
        }

        self.passed = Some(rate.max(self.passed.unwrap_or(0.0) * MARGIN));
        self.has_capacity |= was_throttled || self.step == FIRST_STEP;
        if let Some(limit) = restored {
            (self.limit, self.step, self.has_capacity) = (limit, DOUBLE, false);
        } else if self.step == DOUBLE && self.limit > rate * DOUBLE * DOUBLE {
            (self.limit, self.has_capacity, self.is_suspect) =
                (f64::INFINITY, false, BySymptom::default());
        } else {
            // Far under what the service has just taken, there is no need to be careful.
            if goodput * DOUBLE < self.best_goodput() && rate > self.limit * LOWER {
                self.step = DOUBLE;
            }
            let capacity = if was_cut { self.admitted * MARGIN } else { 0.0 };
            self.limit = (self.limit * self.step).max(capacity);
            // Where rounds are long, a rise by their number alone would take minutes.
            let growth = 1.5 * round.length.as_secs_f64().sqrt();
            self.step = self.step.powf(growth).min(DOUBLE);
        }
    }

    fn judge(&mut self, round: &Round, symptom: Symptom) -> Finding {
        let (odds, was_cut) = (round.odds(symptom), self.passed.is_none());
        let are_bad_records = odds.refused > 0.0 && !self.last(2, symptom).has_innocent_failures();
        // Their retries may show them to be healthy only later, which a rising rate cannot wait for.
        let mut before = self.recent.iter().rev().skip(1).take(2);
        let is_rising =
            self.step * MARGIN > 1.0 && before.all(|it| it.rate() < round.rate() * MARGIN);
        if !self.is_suspect[symptom] || (are_bad_records && !was_cut && !is_rising) {
            return Finding::Usual;
        }
        // Slowing down would cost more than so few failures do.
        let are_few =
            self.limit.is_infinite() && !symptom.is_throttling() && 1.0 - odds.share() > LOWER;
        let is_futile = self.limit().unwrap_or(round.rate()) <= lowest_limit(symptom)
            || (was_cut && are_bad_records)
            || are_few;
        self.cures[symptom].judge(odds, self.limit, was_cut, is_futile)
    }

    fn cut(&self, symptom: Symptom, round: Odds) -> f64 {
        let admitted = round.admitted(self.cures[symptom].usual);
        let limit = match self.passed {
            // The first is small, so a brief fault costs little.
            Some(passed) => passed.max(round.rate() * admitted).min(self.limit),
            None => {
                // If most failures come by chance, half the rate shows that sooner than a tenth.
                let least = if symptom.is_throttling() {
                    0.0
                } else {
                    DOUBLE.recip().min(admitted * 6.0)
                };
                // Refusals that leave keys idle hold the rate under the limit.
                self.limit().unwrap_or(round.rate()) * admitted.clamp(least, LOWER)
            }
        };
        (limit * MARGIN).max(lowest_limit(symptom))
    }
}
