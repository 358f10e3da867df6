//! A group's rebalances, crashes, evictions and eviction loops over time. Pure: the time is passed in.

use std::collections::BTreeMap;

use audit::{Departure, Eviction, GroupMember, Membership, SHORTEST_STAY_MS, STUCK_MS};
use mock_service::api::CallTable;

use crate::crash::{self, SETTLING_MS};
use crate::snapshot::Event;
use crate::status::History;

/// A restart is not a stop.
const STOPPED_MS: i64 = 5000;

#[derive(Debug, Default)]
pub(crate) struct Members {
    membership: Membership,
    was_sampled: bool,
    has_lost_sight: bool,
    empty_since_ms: Option<i64>,
    /// Those that the ledger may yet show to be crashes.
    unsettled: Vec<Departure>,
    /// Of each partition that has not moved since; if it repeats the one before, with the loop.
    last_evictions: BTreeMap<i32, (Eviction, Option<Loop>)>,
    last_crash_ms: i64,
    pub(crate) evictions: u64,
    pub(crate) crashes: u64,
}

#[derive(Debug, Clone, Copy)]
struct Loop {
    period_ms: i64,
    /// It is over two periods after this.
    seen_at_ms: i64,
}

impl Members {
    /// The broker was not heard for a while, so a member may have left for that reason.
    pub(crate) fn lose_sight(&mut self) {
        if self.was_sampled {
            self.has_lost_sight = true;
            self.membership.lose_sight();
        }
    }

    /// Returns what has happened, each with its time.
    pub(crate) fn observe(
        &mut self,
        members: &[GroupMember],
        history: &History,
        calls: &CallTable,
        now_ms: i64,
    ) -> Vec<(i64, Event)> {
        let was_sampled = std::mem::replace(&mut self.was_sampled, true);
        let unseen_ms = if was_sampled { 0 } else { STOPPED_MS };
        let since_ms = self.empty_since_ms.unwrap_or(now_ms - unseen_ms);
        self.empty_since_ms = members.is_empty().then_some(since_ms);

        let rebalanced = self.membership.observe(members, now_ms);
        let (excused, departures): (Vec<_>, _) =
            (self.membership.take_departures(&history.commits))
                .into_iter()
                .partition(|departure| departure.follows_broker_outage);
        let is_interrupted = std::mem::take(&mut self.has_lost_sight) || !excused.is_empty();
        self.age_loops(history, is_interrupted, now_ms);

        let is_eviction = departures.iter().any(|it| it.eviction.is_some());
        let mut events =
            Vec::from_iter((rebalanced && !is_eviction).then_some((now_ms, Event::Rebalance)));
        self.unsettled.extend(departures);
        let is_settled = |left: &mut Departure| {
            (now_ms - left.at_ms).abs() >= SETTLING_MS || calls.iter().next().is_none()
        };
        for left in Vec::from_iter(self.unsettled.extract_if(.., is_settled)) {
            if let Some(at_ms) = crash::crashed_at_ms(&left, calls, self.last_crash_ms) {
                (self.last_crash_ms, self.crashes) = (at_ms, self.crashes + 1);
                events.push((at_ms, Event::Crash));
            } else if let Some(eviction) = left.eviction {
                events.push((eviction.at_ms, Event::Eviction));
                self.note_eviction(&eviction);
            }
        }
        events
    }

    /// A commit ends a loop, and so does a long wait for its next round. The broker's absence
    /// does not: the wait then starts anew.
    fn age_loops(&mut self, history: &History, is_interrupted: bool, now_ms: i64) {
        self.last_evictions.retain(|id, (last, known)| {
            if let Some(known) = known.as_mut().filter(|_| is_interrupted) {
                known.seen_at_ms = now_ms;
            }
            known.take_if(|known| now_ms - known.seen_at_ms > 2 * known.period_ms);
            let progress = history.commits.get(id);
            progress.is_some_and(|progress| progress.moved_at_ms < Some(last.at_ms))
        });
    }

    /// Its members have other settings now, so the evictions so far foretell nothing.
    pub(crate) fn end_loops(&mut self) {
        self.last_evictions.clear();
    }

    fn note_eviction(&mut self, eviction: &Eviction) {
        self.evictions += 1;
        // A loop runs like a clock. Restarts by hand do not.
        let is_repeated = |last: &&Eviction| {
            let difference_ms = (last.stayed_ms - eviction.stayed_ms).abs();
            last.at_ms < eviction.at_ms && difference_ms <= last.stayed_ms / 4 + 2000
        };
        for &id in &eviction.stalled {
            let last = self.last_evictions.get(&id).map(|(last, _)| last);
            let known = last.filter(is_repeated).map(|last| Loop {
                period_ms: (eviction.at_ms - last.at_ms).max(eviction.stayed_ms),
                seen_at_ms: eviction.at_ms,
            });
            self.last_evictions.insert(id, (eviction.clone(), known));
        }
    }

    /// If members are evicted again and again from the same records: how long each one stays.
    pub(crate) fn eviction_loop_ms(&self) -> Option<i64> {
        (self.last_evictions.values()).find_map(|(last, known)| known.map(|_| last.stayed_ms))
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
            now_ms - since_ms >= STOPPED_MS && !commits_anyway && self.eviction_loop_ms().is_none()
        })
    }
}

#[cfg(test)]
mod tests {
    use audit::PartitionLag;

    use super::*;
    use crate::status::Observation;

    /// In place of a commit.
    const BROKER_AWAY: i64 = -1;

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
            if committed(second) == BROKER_AWAY {
                members.lose_sight();
                continue;
            }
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
                present.extend(owner.map(|id| GroupMember {
                    id: id.to_string(),
                    client_id: String::new(),
                    partitions: vec![partition],
                }));
            }
            if history.observe(Observation {
                now_ms: second * 1000,
                partitions: &partitions,
                lag_ms: None,
                behind_transaction: 0,
            }) {
                members.lose_sight();
            }
            members.observe(&present, &history, &CallTable::default(), second * 1000);
        }
        let now_ms = seconds * 1000;
        (
            members.evictions,
            members.eviction_loop_ms().is_some(),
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
    fn a_restart_of_the_broker_evicts_nobody_and_ends_no_loop() {
        for away in [3, 10, 40, 300] {
            let unless_away = |commit: fn(i64) -> i64| {
                move |second| match (170..170 + away).contains(&second) {
                    true => BROKER_AWAY,
                    false => commit(second),
                }
            };
            // The broker misses the old member only after a session, and nothing is committed until then.
            let rejoined = |second| Some(i64::from(second >= 170 + away + 45));
            let healthy = unless_away(|second| second.min(160));
            assert_eq!(
                after(220 + away, rejoined, healthy),
                (0, false, false),
                "{away}"
            );
            for seconds in (170 + away..500 + away).step_by(7) {
                assert!(
                    after(seconds, evicted, unless_away(|_| 0)).1,
                    "{away} {seconds}"
                );
            }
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
