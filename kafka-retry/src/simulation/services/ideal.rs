//! What is possible: a client that knows the service's capacity, and keeps the same order, ceilings,
//! backoff and attempts, but gives up no healthy record. It takes the keys in the order in which they become ready.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;

use super::case::Case;
use crate::failure::FailureKind::{Permanent, Throttled, Unavailable};

/// A key's first unfinished record, and how often that has failed.
#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    pub(super) record: usize,
    pub(super) failures: u32,
    /// Those of the failures that could spend an attempt.
    pub(super) attempts: u32,
    /// When its backoff ends.
    pub(super) due: f64,
}

impl Head {
    pub(super) fn new(record: usize) -> Self {
        Self {
            record,
            ..Self::default()
        }
    }

    /// Says whether the call was one for a bad record that no client can do without: one of its
    /// attempts, the one that shows it to be bad, or one before it has failed for long.
    pub(super) fn fail(&mut self, case: &Case, is_unlucky: bool) -> bool {
        let is_needed = match case.attempts_of_bad() {
            Some(attempts) => self.attempts <= attempts,
            None => !case.is_long(self.failures + 1),
        };
        let is_free = case.random_failures.1 == Throttled || case.bad_records.2 == Permanent;
        self.failures += 1;
        self.attempts += u32::from(!(is_unlucky && is_free));
        is_needed && case.is_bad(self.record)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Useful {
    /// With those that spent their attempts by chance, or were refused permanently amid successes.
    pub(super) healthy: usize,
    /// The calls for bad records that no client can do without.
    pub(super) calls_for_bad: usize,
}

impl Useful {
    /// Clients may divide their calls between healthy and bad records as they like.
    pub(super) fn is_share_of(self, share: f64, other: Self) -> bool {
        let all = |it: Self| (it.healthy + it.calls_for_bad) as f64;
        self.healthy as f64 >= share * other.healthy as f64 || all(self) >= share * all(other)
    }
}

/// Orders like the time, which is never negative.
fn at(time: f64) -> Reverse<u64> {
    Reverse(time.to_bits())
}

/// What it gets done from `start` to `end`.
pub(super) fn useful(case: &Case, mut heads: Vec<Head>, start: f64, end: f64) -> Useful {
    let (rate, workers) = case.ceilings(start);
    let (backoff, mut random) = (case.policy().backoff, Rng::with_seed(case.seed));
    let arrival = |record: usize| record as f64 / case.records_per_second;
    let attempts = case.attempts_of_bad();
    // No client can tell a record that will never succeed before it has failed for long.
    let is_stuck =
        |head: &Head| attempts.is_none() && case.is_bad(head.record) && case.is_long(head.failures);
    let ready = heads.iter().enumerate().map(|(key, head)| {
        (
            at(arrival(head.record).max(head.due).max(start)),
            Reverse(key),
        )
    });
    let mut ready: BinaryHeap<(Reverse<u64>, Reverse<usize>)> = ready.collect();
    let mut workers: BinaryHeap<Reverse<u64>> = (0..workers).map(|_| at(start)).collect();
    let (mut next_call, mut useful) = (start, Useful::default());
    let (mut successes_before, mut allowance) = (vec![0; heads.len()], 3);

    while let Some(&(Reverse(first), _)) = ready.peek() {
        let free = workers.peek().unwrap().0;
        let now = f64::from_bits(first.max(free)).max(next_call);
        let done = now + case.latency;
        if done > end {
            break;
        }
        let (mut room, mut is_unlucky, mut again) = (case.batch_size, None, Vec::new());
        while room > 0
            && let Some(&(since, Reverse(key))) = ready.peek()
            && since >= at(now)
        {
            ready.pop();
            let (head, mut wait) = (&mut heads[key], 0.0);
            while room > 0 && arrival(head.record) <= now && !is_stuck(head) {
                room -= 1;
                let is_unlucky =
                    *is_unlucky.get_or_insert(case.fails_by_chance(head.record, head.failures));
                let is_bad = case.is_bad(head.record);
                useful.calls_for_bad += usize::from(head.fail(case, is_unlucky));
                let has_witness =
                    std::mem::replace(&mut successes_before[key], useful.healthy) < useful.healthy;
                let is_spent =
                    !is_unlucky && is_bad && attempts.is_some_and(|max| head.attempts >= max);
                let is_allowed = allowance > 0 && case.bad_records.2 != Unavailable;
                let is_given_up = is_spent && (has_witness || is_allowed);
                allowance -= u32::from(is_given_up && !has_witness);
                if is_given_up || (!is_unlucky && !is_bad) {
                    *head = Head::new(head.record + case.keys);
                    successes_before[key] = usize::MAX;
                } else {
                    wait = backoff.delay(head.failures, &mut random).as_secs_f64();
                }
                if is_unlucky || is_bad {
                    // What follows in its key has been sent in vain.
                    let waiting = (now - arrival(head.record)) * case.records_per_second;
                    room = room.saturating_sub(waiting.max(0.0) as usize / case.keys);
                    break;
                }
                (useful.healthy, allowance) = (useful.healthy + 1, 3);
            }
            if !is_stuck(head) {
                again.push((at(arrival(head.record).max(done + wait)), Reverse(key)));
            }
        }
        ready.extend(again);
        if is_unlucky.is_some() {
            next_call = now + rate.recip();
            *workers.peek_mut().unwrap() = at(done);
        }
    }
    useful
}
