//! A group's rebalances, evictions and eviction loops over time. Pure: the time is passed in.

use std::collections::BTreeMap;

use audit::{Eviction, Explanations, Member, Membership, SHORTEST_STAY_MS, STUCK_MS};

use crate::status::History;

/// A restart is not a stop.
const STOPPED_MS: i64 = 5000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Rebalance,
    Eviction,
}

#[derive(Debug, Default)]
pub(crate) struct Members {
    /// `None` before the first sample.
    membership: Option<Membership>,
    empty_since_ms: Option<i64>,
    /// Of each partition that has not moved since; if it repeats the one before, with the time
    /// between the two.
    last_evictions: BTreeMap<i32, (Eviction, Option<i64>)>,
    pub(crate) evictions: u64,
}

impl Members {
    /// After a gap in the samples, a member that is missing may have left for any reason.
    pub(crate) fn forget(&mut self) {
        *self = Self {
            evictions: self.evictions,
            ..Self::default()
        };
    }

    pub(crate) fn observe(
        &mut self,
        members: &[Member],
        history: &History,
        now_ms: i64,
    ) -> Option<Event> {
        let unseen_ms = self.membership.as_ref().map_or(STOPPED_MS, |_| 0);
        let since_ms = self.empty_since_ms.unwrap_or(now_ms - unseen_ms);
        self.empty_since_ms = members.is_empty().then_some(since_ms);
        self.last_evictions.retain(|id, (last, _)| {
            let progress = history.commits.get(id);
            progress.is_some_and(|progress| progress.moved_at_ms < Some(last.at_ms))
        });

        let membership = self.membership.get_or_insert_default();
        let mut event = (membership.observe(members, now_ms)).then_some(Event::Rebalance);
        for eviction in membership.evictions(Explanations::Commits(&history.commits)) {
            // A loop runs like a clock. Restarts by hand do not.
            let is_repeated = |last: &&Eviction| {
                let difference_ms = (last.stayed_ms - eviction.stayed_ms).abs();
                last.at_ms < now_ms && difference_ms <= last.stayed_ms / 4 + 2000
            };
            for &id in &eviction.stalled {
                let last = self.last_evictions.get(&id).map(|(last, _)| last);
                let period_ms = last.filter(is_repeated).map(|last| now_ms - last.at_ms);
                self.last_evictions
                    .insert(id, (eviction.clone(), period_ms));
            }
            self.evictions += 1;
            event = Some(Event::Eviction);
        }
        membership.forget_departures();
        event
    }

    /// If members are evicted again and again from the same records: how long each one stays.
    pub(crate) fn eviction_loop_ms(&self, now_ms: i64) -> Option<i64> {
        self.last_evictions
            .values()
            .find_map(|&(ref last, period_ms)| {
                let period_ms = period_ms?.max(last.stayed_ms);
                (now_ms - last.at_ms <= 2 * period_ms).then_some(last.stayed_ms)
            })
    }

    /// Whether the broker has said that there is no member.
    pub(crate) fn are_none(&self) -> bool {
        self.empty_since_ms.is_some()
    }

    /// A group that assigns its own partitions has no members either, but its commits move.
    pub(crate) fn is_stopped(&self, history: &History, now_ms: i64) -> bool {
        self.empty_since_ms.is_some_and(|since_ms| {
            let commits_anyway =
                history.moved_at_ms() > Some((since_ms + SHORTEST_STAY_MS).max(now_ms - STUCK_MS));
            now_ms - since_ms >= STOPPED_MS
                && !commits_anyway
                && self.eviction_loop_ms(now_ms).is_none()
        })
    }
}

#[cfg(test)]
mod tests {
    use audit::PartitionLag;

    use super::*;
    use crate::status::Observation;

    /// Evictions, whether it is a loop, and whether it is stopped, after `seconds`.
    fn after(
        seconds: i64,
        member: impl Fn(i64) -> Option<i64>,
        committed: impl Fn(i64) -> i64,
    ) -> (u64, bool, bool) {
        after_on_partitions(seconds, |second| vec![member(second)], committed)
    }

    /// `owners` gives each partition's member.
    fn after_on_partitions(
        seconds: i64,
        owners: impl Fn(i64) -> Vec<Option<i64>>,
        committed: impl Fn(i64) -> i64,
    ) -> (u64, bool, bool) {
        let (mut history, mut members) = (History::default(), Members::default());
        for second in 0..=seconds {
            let (end, committed) = (second + 5, committed(second));
            let (mut partitions, mut present) = (Vec::new(), Vec::new());
            for (partition, owner) in (0..).zip(owners(second)) {
                partitions.push(PartitionLag {
                    partition,
                    committed: Some(committed),
                    start: 0,
                    end,
                    lag: end - committed,
                });
                present.extend(owner.map(|id| Member {
                    id: id.to_string(),
                    client_id: String::new(),
                    partitions: vec![partition],
                }));
            }
            history.observe(Observation {
                now_ms: second * 1000,
                partitions: &partitions,
                lag_ms: None,
            });
            members.observe(&present, &history, second * 1000);
        }
        let now_ms = seconds * 1000;
        (
            members.evictions,
            members.eviction_loop_ms(now_ms).is_some(),
            members.is_stopped(&history, now_ms),
        )
    }

    /// In for 60 s, out for 24 s.
    fn evicted(second: i64) -> Option<i64> {
        (second % 84 < 60).then_some(second / 84)
    }

    #[test]
    fn the_second_eviction_makes_a_loop_and_a_loop_is_not_stopped() {
        assert_eq!(after(100, evicted, |_| 0), (1, false, false));
        assert_eq!(after(160, evicted, |_| 0), (2, true, false));
        assert_eq!(
            after(40, |second| (second % 10 < 7).then_some(second / 10), |_| 0),
            (3, true, false)
        );
    }

    #[test]
    fn a_loop_ends_with_a_commit_or_when_nobody_comes_back() {
        assert_eq!(
            after(200, evicted, |second| second / 190),
            (2, false, false)
        );
        assert_eq!(
            after(400, |second| evicted(second.min(160)), |_| 0),
            (2, false, true)
        );
    }

    #[test]
    fn members_that_commit_are_not_evicted_and_uneven_restarts_are_no_loop() {
        assert_eq!(after(200, evicted, |second| second / 10), (0, false, false));
        let restarted =
            |second| Some([5, 65, 80].iter().filter(|&&at| second >= at).count() as i64);
        assert_eq!(after(90, restarted, |_| 0), (2, false, false));
    }

    #[test]
    fn a_restart_after_a_long_stay_and_another_soon_after_are_no_loop() {
        let restarted = |second| Some(i64::from(second >= 60) + i64::from(second >= 70));
        assert_eq!(after(75, restarted, |_| 0), (2, false, false));
    }

    #[test]
    fn members_on_different_partitions_loop_together_or_in_turn() {
        for shift in [0, 30] {
            let two = |second| {
                vec![
                    evicted(second),
                    evicted(second + 84 - shift).map(|id| id + 100),
                ]
            };
            assert!(after_on_partitions(200, two, |_| 0).1, "{shift}");
        }
    }

    #[test]
    fn no_members_is_stopped_unless_commits_move() {
        assert_eq!(after(0, |_| None, |_| 0), (0, false, true));
        assert_eq!(
            after(
                30,
                |second| (second < 20).then_some(0),
                |second| second.min(20)
            ),
            (0, false, true)
        );
        assert_eq!(after(65, |_| None, |second| second / 10), (0, false, false));
    }
}
