//! What an eviction is, for the page, the scenarios and `check`. Pure: the time is passed in.
//!
//! A broker shows that a member has left, and never why. An eviction is a departure that nothing
//! explains, and [`Explanations`] is what the caller knows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::{GroupMember, PartitionLag};

/// A partition with lag whose commit has not moved for this long is stuck.
pub const STUCK_MS: i64 = 30_000;
/// A member that left sooner had no time to commit anyway.
pub const SHORTEST_STAY_MS: i64 = 2000;

/// Who is in a group, and who has left it.
#[derive(Debug, Clone, Default)]
pub struct Membership {
    present: BTreeMap<String, Stay>,
    last_observed: Vec<GroupMember>,
    /// Each with its time.
    departures: Vec<(i64, Stay)>,
    was_sampled: bool,
    has_lost_sight: bool,
}

#[derive(Debug, Clone, Default)]
struct Stay {
    /// The last that it held. During a rebalance a member shows none, and still answers for them.
    partitions: Vec<i32>,
    ever_held: BTreeSet<i32>,
    assigned_at_ms: i64,
    /// False if it held partitions at the first sample.
    was_seen_joining: bool,
    /// When the broker came back, if this member was there before or at once.
    outlasted_broker_ms: Option<i64>,
}

pub enum Explanations<'a> {
    /// The caller runs the members, and knows when one exited, was killed or was frozen.
    Interruptions(Vec<Interruption>),
    /// The caller sees only the broker. A member that is asked to stop commits first, so a recent
    /// commit explains a departure, and so does having had nothing to commit.
    Commits(&'a BTreeMap<i32, CommitProgress>),
}

/// A time in which so many departures are no evictions.
#[derive(Debug, Clone)]
pub struct Interruption {
    pub during_ms: RangeInclusive<i64>,
    pub departures: usize,
}

#[derive(Debug, Clone, Default)]
pub struct CommitProgress {
    /// `None` before the first sample.
    last: Option<PartitionLag>,
    /// When the partition's commit was last seen to change.
    pub moved_at_ms: Option<i64>,
    /// Since when it has had lag and the same commit.
    pub waiting_since_ms: Option<i64>,
}

#[derive(Debug, Clone)]
pub struct Eviction {
    pub at_ms: i64,
    /// How long the member was seen to hold partitions.
    pub stayed_ms: i64,
    /// The partitions that it left with records waiting, where [`Explanations::Commits`] tells.
    pub stalled: Vec<i32>,
}

/// A member that held partitions has left.
#[derive(Debug, Clone)]
pub struct Departure {
    pub at_ms: i64,
    pub assigned_at_ms: i64,
    /// The last that it held.
    pub partitions: Vec<i32>,
    pub ever_held: BTreeSet<i32>,
    /// The broker was away, and the member has not committed since: that may have cost it its place.
    pub follows_broker_outage: bool,
    pub eviction: Option<Eviction>,
}

impl CommitProgress {
    pub fn observe(&mut self, partition: &PartitionLag, now_ms: i64) {
        let last = self.last.replace(*partition);
        if last.is_some_and(|last| last.committed != partition.committed) {
            (self.moved_at_ms, self.waiting_since_ms) = (Some(now_ms), None);
        }
        let since_ms = self.waiting_since_ms.unwrap_or(now_ms);
        self.waiting_since_ms = (partition.lag > 0).then_some(since_ms);
    }
}

impl Membership {
    pub fn joined(&mut self, id: &str) {
        self.present.entry(id.to_owned()).or_default();
    }

    pub fn left(&mut self, id: &str, now_ms: i64) {
        let departure = self.present.remove(id).map(|stay| (now_ms, stay));
        self.departures.extend(departure);
    }

    /// Takes all the members of one moment. Returns whether partitions have changed hands.
    pub fn observe(&mut self, members: &[GroupMember], now_ms: i64) -> bool {
        let was_sampled = std::mem::replace(&mut self.was_sampled, true);
        members.clone_into(&mut self.last_observed);
        let mut rebalanced = false;
        let back_ms = std::mem::take(&mut self.has_lost_sight).then_some(now_ms);
        for stay in self.present.values_mut() {
            stay.outlasted_broker_ms = back_ms.or(stay.outlasted_broker_ms);
        }
        let is_gone = |id: &String, _: &mut Stay| members.iter().all(|member| member.id != *id);
        for (_, stay) in self.present.extract_if(.., is_gone) {
            rebalanced |= !stay.partitions.is_empty();
            self.departures.push((now_ms, stay));
        }
        for member in members {
            let stay = self.present.entry(member.id.clone()).or_default();
            stay.outlasted_broker_ms = back_ms.or(stay.outlasted_broker_ms);
            let mut partitions = member.partitions.clone();
            partitions.sort_unstable();
            if stay.partitions.is_empty() {
                (stay.assigned_at_ms, stay.was_seen_joining) = (now_ms, was_sampled);
            }
            if !partitions.is_empty() && partitions != stay.partitions {
                stay.ever_held.extend(&partitions);
                stay.partitions = partitions;
                rebalanced |= was_sampled;
            }
        }
        rebalanced
    }

    /// The broker did not answer. A client that cannot reach it either gives up its place, and the
    /// broker misses that member only a session after it is back.
    pub fn lose_sight(&mut self) {
        self.has_lost_sight = true;
    }

    /// As the broker last described them.
    pub fn members(&self) -> &[GroupMember] {
        &self.last_observed
    }

    pub fn count(&self) -> usize {
        self.present.len()
    }

    /// The departures that nothing explains, oldest first.
    pub fn evictions(&self, mut explanations: Explanations<'_>) -> Vec<Eviction> {
        let unexplained = self.departures.iter().filter_map(|&(at_ms, ref stay)| {
            let stalled = match &mut explanations {
                Explanations::Interruptions(all) => (!explains(all, at_ms)).then(Vec::new)?,
                Explanations::Commits(commits) => stay.stalled(commits, at_ms)?,
            };
            Some(stay.eviction(at_ms, stalled))
        });
        unexplained.collect()
    }

    /// For a caller that judges each departure once, by the commits of that moment.
    pub fn take_departures(&mut self, commits: &BTreeMap<i32, CommitProgress>) -> Vec<Departure> {
        let departures = self.departures.drain(..);
        let holders = departures.filter(|(_, stay)| !stay.partitions.is_empty());
        let judged = holders.map(|(at_ms, stay)| Departure {
            at_ms,
            assigned_at_ms: stay.assigned_at_ms,
            follows_broker_outage: stay.follows_broker_outage(commits),
            eviction: (stay.stalled(commits, at_ms)).map(|stalled| stay.eviction(at_ms, stalled)),
            partitions: stay.partitions,
            ever_held: stay.ever_held,
        });
        judged.collect()
    }
}

/// Uses up the interruption that ends first, which explains as many departures as can be.
fn explains(interruptions: &mut [Interruption], at_ms: i64) -> bool {
    let first = (interruptions.iter_mut())
        .filter(|open| open.departures > 0 && open.during_ms.contains(&at_ms))
        .min_by_key(|open| *open.during_ms.end());
    first.map(|first| first.departures -= 1).is_some()
}

impl Stay {
    fn eviction(&self, at_ms: i64, stalled: Vec<i32>) -> Eviction {
        Eviction {
            at_ms,
            stayed_ms: at_ms - self.assigned_at_ms,
            stalled,
        }
    }

    fn follows_broker_outage(&self, commits: &BTreeMap<i32, CommitProgress>) -> bool {
        let own = self.partitions.iter().filter_map(|id| commits.get(id));
        let moved_at_ms = own.filter_map(|progress| progress.moved_at_ms).max();
        self.outlasted_broker_ms.is_some() && moved_at_ms <= self.outlasted_broker_ms
    }

    /// The partitions that it left with records waiting, unless it has committed lately.
    fn stalled(&self, commits: &BTreeMap<i32, CommitProgress>, left_ms: i64) -> Option<Vec<i32>> {
        if self.follows_broker_outage(commits) {
            return None;
        }
        let stayed_ms = left_ms - self.assigned_at_ms;
        let quiet_ms = match self.was_seen_joining {
            true => stayed_ms.min(STUCK_MS),
            false => STUCK_MS,
        };
        let mut stalled = Vec::new();
        for (&id, progress) in commits {
            let waited_ms = progress.waiting_since_ms.map(|since_ms| left_ms - since_ms);
            if !self.partitions.contains(&id) {
            } else if progress.moved_at_ms > Some(left_ms - quiet_ms) {
                return None;
            } else if waited_ms >= Some(quiet_ms * 3 / 4) {
                stalled.push(id);
            }
        }
        (!stalled.is_empty() && stayed_ms >= SHORTEST_STAY_MS).then_some(stalled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_explains_one_departure_and_only_in_its_time() {
        let mut membership = Membership::default();
        for at_ms in [1, 5, 6] {
            membership.joined("a");
            membership.left("a", at_ms);
        }
        membership.left("never seen", 7);
        let evicted_at = |exits: &[RangeInclusive<i64>]| {
            let exits = exits.iter().map(|during_ms| Interruption {
                during_ms: during_ms.clone(),
                departures: 1,
            });
            let evictions = membership.evictions(Explanations::Interruptions(exits.collect()));
            Vec::from_iter(evictions.iter().map(|eviction| eviction.at_ms))
        };
        assert_eq!(evicted_at(&[]), [1, 5, 6]);
        assert_eq!(evicted_at(&[4..=9]), [1, 6]);
        assert_eq!(evicted_at(&[2..=4]), [1, 5, 6]);
        assert_eq!(evicted_at(&[0..=9, 0..=2]), [6]);
    }

    /// The stalled partitions of a member that holds 0 and 1 from the first second to `left`.
    fn stalled(left: i64, committed: impl Fn(i32, i64) -> i64) -> Vec<Vec<i32>> {
        let (mut membership, mut commits) = (Membership::default(), BTreeMap::new());
        for second in 0..=left {
            for partition in 0..3 {
                let spans = [(partition, crate::Span { start: 0, end: 99 })].into();
                let lags = crate::lags(&spans, &[(partition, committed(partition, second))].into());
                let progress: &mut CommitProgress = commits.entry(partition).or_default();
                progress.observe(&lags[0], second * 1000);
            }
            let member = (1..left).contains(&second).then(|| GroupMember {
                id: "a".to_owned(),
                client_id: String::new(),
                partitions: vec![1, 0],
            });
            let rebalanced = membership.observe(member.as_slice(), second * 1000);
            assert_eq!(rebalanced, second == 1 || second == left);
        }
        let evictions = membership.evictions(Explanations::Commits(&commits));
        Vec::from_iter(evictions.into_iter().map(|eviction| eviction.stalled))
    }

    #[test]
    fn only_its_own_commit_no_work_or_no_time_explains_a_departure() {
        let moving = |moves| move |partition, second| i64::from(partition == moves) * second;
        assert_eq!(stalled(10, moving(2)), [[0, 1]]);
        assert_eq!(stalled(10, |partition, _| 99 * i64::from(partition)), [[0]]);
        assert!(stalled(10, moving(1)).is_empty());
        assert!(stalled(10, |_, _| 99).is_empty());
        assert!(stalled(2, |_, _| 0).is_empty());
    }
}
