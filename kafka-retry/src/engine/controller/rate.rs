//! How many calls may start in a second, for a service that refuses what is too much.
//!
//! Time passes in rounds, each under one limit. A round that seems to have been over the service's
//! capacity cuts the limit to that, and a cut that cures nothing is taken back. Otherwise the limit
//! rises, slowly at first and then ever faster, until it holds nothing back.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::history::{FEW, History};
use super::model::Model;
use super::round::{Odds, ROUND, Round};
use super::{Answer, Luck, Overload, PROBE_INTERVAL};
use crate::engine::symptom::{BySymptom, Symptom};

/// A round with failures ends after so many successes, or after so many failures that are news.
const ENOUGH_ACCEPTED: f64 = 30.0;
const ENOUGH_REFUSED: f64 = 8.0;
const RECENT_ROUNDS: usize = 8;
/// The share of a service's capacity to aim at.
const MARGIN: f64 = 0.95;
/// A round may have met a fault or a run of bad records. So one cut keeps this share of the limit,
/// or of the best recent rate of successes if that is lower.
const DEEPEST_CUT: f64 = 0.25;
/// The factor by which the limit rises after a cut. It is squared with each round, up to a doubling, and
/// starts small where the cut before found about the same capacity.
const FIRST_STEP: f64 = 1.1;
const CAREFUL_STEP: f64 = 1.005;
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
    histories: BySymptom<History>,
    /// The symptoms that have hit healthy records. The others come from bad records.
    is_suspect: BySymptom<bool>,
    /// The symptoms for which the last round was over the capacity, and the limit before the cuts began.
    is_cut: BySymptom<bool>,
    before_cuts: Option<f64>,
    /// The limit that the last cut set.
    last_cut: Option<f64>,
    /// Whether a cut has helped.
    has_capacity: bool,
    /// When the last call under a limit started.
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

impl Rate {
    pub(super) fn new() -> Self {
        Self {
            limit: f64::INFINITY,
            step: DOUBLE,
            round: None,
            recent: VecDeque::new(),
            histories: BySymptom(Symptom::ALL.map(|_| History::new())),
            is_suspect: BySymptom::default(),
            is_cut: BySymptom::default(),
            before_cuts: None,
            last_cut: None,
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

    pub(super) fn overload(&self, symptom: Symptom, own_failures: u8, luck: Luck) -> Overload {
        let (history, is_suspect) = (&self.histories[symptom], self.is_suspect[symptom]);
        let surge = (self.round.as_ref())
            .filter(|it| history.is_surge(it.sample(symptom, self.limit)))
            .map(|it| it.odds(symptom))
            .filter(|it| it.refused > 1.0 + f64::from(own_failures));
        // In a surge, healthy records may not have shown yet how many calls they need.
        let is_early = |it: Odds| {
            luck != Luck::Unusual
                || it.innocent > 0.0
                || (own_failures < 2 && it.refused > ENOUGH_REFUSED)
        };
        let is_open =
            surge.is_some_and(is_early) || (luck == Luck::Usual && !history.rules_out_load());
        let is_over_capacity = is_suspect && history.model.capacity < self.limit;
        if self.is_cut[symptom] || surge.is_some_and(|it| is_suspect || it.hits_healthy_records()) {
            Overload::Seen
        } else if is_over_capacity
            || (luck != Luck::Unusual && (is_suspect || symptom.is_throttling()))
            || (symptom != Symptom::Permanent && is_open)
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
        round.length = ROUND.max(now - round.start);
        let round = *round;
        if !self.says_enough(&round, now) {
            return;
        }
        let (cut, has_helped) = self.learn(round);
        if cut < self.limit {
            self.cut(cut, now);
            // The service may still count the calls of the last second against us.
            self.round = Some(Round::new(now + answer.took.max(ROUND)));
            return;
        }
        self.has_capacity |= has_helped;
        match self.before_cuts.take().filter(|_| !has_helped) {
            Some(before) => (self.limit, self.step, self.has_capacity) = (before, DOUBLE, false),
            None => self.raise(&round),
        }
        // Only a success ends a round, so a limit that cures nothing rises until one call a second succeeds.
        if !self.suspects_capacity() && self.suspected().any(Model::has_chance_failures) {
            self.limit /= round.goodput().min(1.0);
        }
        self.round = Some(Round::new(now));
    }

    fn says_enough(&self, round: &Round, now: Instant) -> bool {
        let is_news = |symptom: Symptom| {
            let odds = round.odds(symptom);
            (self.limit.is_infinite() || symptom.is_throttling())
                && !self.histories[symptom].model.has_chance_failures()
                && odds.refused >= ENOUGH_REFUSED
                && odds.hits_healthy_records()
        };
        if now - round.start < ROUND {
            // A flood of throttled calls is ended early. What has passed counts as a second's share.
            let is_flood = |it: Symptom| {
                it.is_throttling() && round.odds(it).innocent > round.accepted && is_news(it)
            };
            return self.limit.is_infinite() && Symptom::ALL.into_iter().any(is_flood);
        }
        // A round at a low limit must not cost more time than one at the best.
        let at_best = self.best_goodput() * round.length.as_secs_f64();
        round.accepted == round.calls
            || round.accepted.max(at_best) >= ENOUGH_ACCEPTED
            || Symptom::ALL.into_iter().any(is_news)
    }

    /// What explains each symptom that has hit healthy records.
    fn suspected(&self) -> impl Iterator<Item = Model> {
        let symptoms = Symptom::ALL.into_iter().filter(|it| self.is_suspect[*it]);
        symptoms.map(|it| self.histories[it].model)
    }

    fn suspects_capacity(&self) -> bool {
        self.suspected().any(|it| it.capacity.is_finite())
    }

    fn best_goodput(&self) -> f64 {
        self.recent.iter().map(Round::goodput).fold(0.0, f64::max)
    }

    /// Says what limit the round allows, and whether a cut before it has helped.
    fn learn(&mut self, round: Round) -> (f64, bool) {
        if self.recent.len() == RECENT_ROUNDS {
            self.recent.pop_front();
        }
        self.recent.push_back(round);
        let (mut cut, mut has_helped) = (self.limit, false);
        let deepest = self.limit.min(self.best_goodput()) * DEEPEST_CUT;
        for symptom in Symptom::ALL {
            let recent: Odds = self.recent.iter().map(|it| it.odds(symptom)).sum();
            // A limit that cures a symptom makes it rare, so it takes many failures to clear one.
            let hits_only_bad = recent.innocent == 0.0 && recent.refused >= ENOUGH_REFUSED;
            self.is_suspect[symptom] &= !hits_only_bad || self.histories[symptom].proves_load();
            self.is_suspect[symptom] |= recent.hits_healthy_records();
            let (refused, was_cut) = (round.odds(symptom).refused, self.is_cut[symptom]);
            let may_cut = self.is_suspect[symptom] && self.is_worth_a_cut(&round, symptom);
            let history = &mut self.histories[symptom];
            history.add(round.sample(symptom, self.limit), was_cut, may_cut);
            let capacity = history.model.capacity;
            has_helped |= was_cut && (capacity.is_finite() || refused == 0.0);
            // A cut that has cured its symptom stays, whatever comes of the next one.
            self.before_cuts.take_if(|_| was_cut && refused == 0.0);
            self.is_cut[symptom] = self.is_suspect[symptom]
                && history.was_over_capacity()
                && (may_cut || history.model.has_chance_failures());
            if self.is_cut[symptom] {
                let is_first = self.last_cut.is_none() && symptom.is_throttling();
                let least = if is_first {
                    SPACED_RATE
                } else {
                    lowest_limit(symptom)
                };
                cut = cut.min(least.max(deepest).max(capacity * MARGIN));
            }
        }
        (cut, has_helped)
    }

    /// A few scattered failures cost less than a lower rate would, unless the service asks for one.
    fn is_worth_a_cut(&self, round: &Round, symptom: Symptom) -> bool {
        let (refused, lowest) = (round.odds(symptom).refused, lowest_limit(symptom));
        let are_runs = refused > 0.0 && round.fails_in_runs() && round.rate() > lowest;
        match self.limit() {
            Some(limit) => limit > lowest,
            None => symptom.is_throttling() || refused >= FEW * round.calls || are_runs,
        }
    }

    fn cut(&mut self, limit: f64, now: Instant) {
        self.before_cuts.get_or_insert(self.limit);
        self.step = match self.last_cut.replace(limit) {
            Some(last) if (0.78..1.28).contains(&(limit / last)) => CAREFUL_STEP,
            None if limit == SPACED_RATE => DOUBLE,
            _ => FIRST_STEP,
        };
        (self.limit, self.last_call) = (limit, Some(now));
    }

    fn raise(&mut self, round: &Round) {
        // Calls that stay far under the limit say nothing against a capacity.
        if round.rate() * DOUBLE < self.limit && self.suspects_capacity() {
            return;
        }
        if self.step == DOUBLE && self.limit > round.rate() * DOUBLE * DOUBLE {
            (self.limit, self.has_capacity) = (f64::INFINITY, false);
            (self.is_suspect, self.last_cut) = (BySymptom::default(), None);
            return;
        }
        // Far under what the service has just taken, there is no need to be careful.
        if round.goodput() * DOUBLE < self.best_goodput()
            && round.rate() > self.limit * MARGIN * MARGIN
        {
            self.step = DOUBLE;
        }
        self.limit *= self.step;
        self.step = (self.step * self.step).min(DOUBLE);
    }
}
