//! Counting evictions from the outside, for a consumer in any language.
//!
//! A client that misses its poll interval leaves the group while its process lives on. So an
//! eviction is a departure that no exit, kill or freeze accounts for.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Instant;

#[derive(Debug, Clone, Default)]
pub(crate) struct Membership {
    present: BTreeSet<String>,
    departures: Vec<Instant>,
}

/// A time in which so many departures are the timeline's doing.
#[derive(Debug, Clone)]
pub(super) struct Excuse {
    pub(super) during: RangeInclusive<Instant>,
    pub(super) departures: usize,
}

impl Membership {
    pub(crate) fn saw(&mut self, member: &str) {
        self.present.insert(member.to_owned());
    }

    pub(crate) fn left(&mut self, member: &str) {
        if self.present.remove(member) {
            self.departures.push(Instant::now());
        }
    }

    pub(super) fn is_now(&mut self, members: BTreeSet<String>) {
        self.departures
            .extend(self.present.difference(&members).map(|_| Instant::now()));
        self.present = members;
    }

    pub(super) fn count(&self) -> u64 {
        self.present.len() as u64
    }

    pub(super) fn evictions(&self, excuses: &[Excuse]) -> u64 {
        let mut excuses = excuses.to_vec();
        // The one that runs out first is used first, which explains as many as can be.
        excuses.sort_by_key(|excuse| *excuse.during.end());
        let mut is_excused = |departure: &Instant| {
            let excuse = excuses
                .iter_mut()
                .find(|excuse| excuse.departures > 0 && excuse.during.contains(departure));
            excuse.map(|excuse| excuse.departures -= 1).is_some()
        };
        self.departures
            .iter()
            .filter(|departure| !is_excused(departure))
            .count() as u64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_exit_excuses_one_departure_and_only_in_its_time() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let membership = Membership {
            present: BTreeSet::new(),
            departures: vec![at(1), at(5), at(6)],
        };
        let exit = |from, to| Excuse {
            during: at(from)..=at(to),
            departures: 1,
        };
        assert_eq!(membership.evictions(&[]), 3);
        assert_eq!(membership.evictions(&[exit(4, 9)]), 2);
        assert_eq!(membership.evictions(&[exit(2, 4)]), 3);
        assert_eq!(membership.evictions(&[exit(0, 9), exit(0, 2)]), 1);
    }
}
