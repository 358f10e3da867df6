//! What the last rounds say of a failure's cause: the rate, or something that came with the time.

use std::ops::Deref;

use tokio::time::Instant;

use super::round::{ByKind, KINDS, Odds, Round, SIGNIFICANT};
use crate::failure::FailureKind;

const ROUNDS: usize = 40;
/// Limits that differ by less than this factor are the same.
pub(super) const ALIKE: f64 = 1.02;

#[derive(Default)]
pub(super) struct History {
    rounds: Vec<Round>,
    /// When the service last changed how often it fails.
    changed: ByKind<Option<Instant>>,
}

/// The rounds since the service last changed, each part from its lowest limit to its highest.
pub(super) struct ByLimit {
    /// Never empty.
    pub(super) passed: Vec<Round>,
    /// They had more failures than those with a lower limit.
    pub(super) overloaded: Vec<Round>,
}

impl Deref for History {
    type Target = [Round];

    fn deref(&self) -> &[Round] {
        &self.rounds
    }
}

impl History {
    pub(super) fn push(&mut self, round: Round) {
        // A failure often proves innocent only in the next round, when its record is accepted.
        if let Some(last) = self.rounds.last_mut() {
            KINDS
                .into_iter()
                .for_each(|kind| last.innocent[kind] += round.innocent[kind]);
        }
        if self.rounds.len() == ROUNDS {
            self.rounds.remove(0);
        }
        self.rounds.push(round);
    }

    pub(super) fn forget_from(&mut self, limit: f64) {
        self.rounds.retain(|it| it.limit < limit);
    }

    pub(super) fn by_limit(&mut self, kind: FailureKind) -> ByLimit {
        let cut_by_limit = |rounds: &[Round]| {
            let may_cut =
                |at: usize, rise| rise > 0.0 && rounds[at - 1].limit * ALIKE < rounds[at].limit;
            best_cut(rounds, kind, may_cut)
        };
        loop {
            let old = self
                .rounds
                .partition_point(|it| Some(it.start) < self.changed[kind]);
            let recent = &self.rounds[old..];
            let mut passed = recent.to_vec();
            passed.sort_by(|a, b| a.limit.total_cmp(&b.limit));
            let by_limit = cut_by_limit(&passed).map_or(0.0, |(_, strength)| strength);
            // In doubt the rate is the cause, since the next round at a lower one tests that.
            if let Some((at, strength)) = best_cut(recent, kind, |_, _| true)
                && strength > by_limit * 2.0
            {
                self.changed[kind] = Some(recent[at].start);
                continue;
            }
            let mut end = passed.len();
            while let Some((at, _)) = cut_by_limit(&passed[..end]) {
                end = at;
            }
            let overloaded = passed.split_off(end);
            return ByLimit { passed, overloaded };
        }
    }
}

/// Of the places where `rounds` may be cut, the one with the greatest difference in failures, and
/// the strength of that, if it is beyond chance.
fn best_cut(
    rounds: &[Round],
    kind: FailureKind,
    may_cut: impl Fn(usize, f64) -> bool,
) -> Option<(usize, f64)> {
    let cuts = (1..rounds.len()).filter_map(|at| {
        let (before, after) = rounds.split_at(at);
        let rise = Odds::of(after, kind).worse_than(Odds::of(before, kind));
        let (worse, better) = if rise > 0.0 {
            (after, before)
        } else {
            (before, after)
        };
        let counts = may_cut(at, rise) && Odds::of(worse, kind).hits_healthy_records();
        counts.then_some((at, rise.abs(), better))
    });
    let (at, strength, better) = cuts.max_by(|a, b| a.1.total_cmp(&b.1))?;
    // Failures that come in runs make rounds differ more than chance alone would.
    let (mut sum, mut pairs) = (1.0, 1.0);
    for pair in better.windows(2).filter(|it| it[0].limit == it[1].limit) {
        sum += pair[0].odds(kind).worse_than(pair[1].odds(kind)).abs();
        pairs += 1.0;
    }
    let scatter = f64::max(sum / pairs, 1.0);
    (strength > SIGNIFICANT * scatter).then_some((at, strength))
}
