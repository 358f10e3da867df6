//! Whether a lower rate cures the failures with one symptom, or they are the service's usual ones.

use super::round::{Odds, SIGNIFICANT};

/// A rate says something new about failures only under this share of the one at which they came.
pub(super) const LOWER: f64 = 0.9;
/// Chance gives a statistic above this in one comparison of twenty.
const LIKELY: f64 = SIGNIFICANT / 3.0;
/// Failures may look usual by mistake, so that is tested again: after so many rounds, and then
/// ever more rarely.
const FIRST_LIFETIME: u64 = 8;

pub(super) enum Finding {
    Usual,
    /// More calls have failed than usual.
    Excess,
    /// The cuts have cured nothing, so this rate was not too high.
    CutInVain(f64),
}

#[derive(Clone, Copy)]
pub(super) struct Cure {
    pub(super) usual: Odds,
    /// The rounds since `usual` was found, and how many it holds for.
    age: u64,
    lifetime: u64,
    /// All rounds since the last excess, so that rare failures add up.
    since_excess: Odds,
    /// The excess that the cuts are to cure.
    before: Option<Odds>,
}

impl Cure {
    pub(super) fn new() -> Self {
        Self {
            usual: Odds::NO_FAILURES,
            age: 0,
            lifetime: 0,
            since_excess: Odds::default(),
            before: None,
        }
    }

    /// With `is_futile`, no further cut can help.
    pub(super) fn judge(
        &mut self,
        round: Odds,
        limit: f64,
        was_cut: bool,
        is_futile: bool,
    ) -> Finding {
        if self.is_usual(round) {
            let since = self.since_excess;
            self.before.take_if(|it| it.worse_than(since) > SIGNIFICANT);
            return Finding::Usual;
        }
        self.since_excess = Odds::default();
        let before = *self.before.get_or_insert(round);
        let if_cured = match limit < before.rate() * (1.0 - before.share()) * LOWER * LOWER {
            true => Odds::NO_FAILURES,
            false => before.at_rate(limit),
        };
        // A share that has changed by itself says nothing about the cuts.
        let change = round.worse_than(before).abs();
        let is_uncured = limit < before.rate() * LOWER
            && change < SIGNIFICANT
            && round.worse_than(if_cured) > LIKELY * change.max(1.0);
        if is_futile || is_uncured {
            self.lifetime = match (1..=self.age).contains(&self.lifetime) {
                true => self.lifetime * 4,
                false => FIRST_LIFETIME,
            };
            (self.usual, self.age, self.before) = (round, 0, None);
            return Finding::CutInVain((before.rate() * before.admitted(round)).max(limit));
        }
        if change > LIKELY || (!was_cut && limit >= before.rate()) {
            self.before = Some(round);
        }
        Finding::Excess
    }

    /// Also learns from the round what is usual.
    fn is_usual(&mut self, round: Odds) -> bool {
        self.since_excess += round;
        self.age += 1;
        if self.age == self.lifetime {
            (self.usual, self.since_excess, self.before) = (Odds::NO_FAILURES, round, None);
        }
        let mut rise = f64::NEG_INFINITY;
        for odds in [self.since_excess, round] {
            if odds.worse_than(self.usual) < -SIGNIFICANT {
                (self.usual, self.since_excess) = (odds, odds);
            }
            rise = rise.max(odds.worse_than(self.usual));
        }
        let is_usual = rise <= SIGNIFICANT || round.share() <= self.usual.share();
        // A slight overload must not creep into it.
        if is_usual
            && self.usual.refused > 0.0
            && (rise < LIKELY || round.rate() <= self.usual.rate())
        {
            self.usual += round;
        }
        is_usual
    }
}
