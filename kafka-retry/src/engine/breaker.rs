//! Tells an outage from bad luck and from bad records.

use std::time::Duration;

use tokio::time::Instant;

use crate::policy::Policy;

pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// If an untried record succeeds this soon after the breaker opened, the records were at fault.
const FALSE_ALARM: Duration = Duration::from_secs(2);
/// Each false alarm doubles the failures that it takes, so often at most and for so long.
const MAX_DOUBLINGS: u32 = 6;
const DOUBLED_FOR: Duration = Duration::from_secs(10);

/// Which record a probe takes. One that has failed may be a bad one, and so may its neighbours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Probe {
    Newest,
    AnyUntried,
    Retry,
}

struct Open {
    since: Instant,
    next_probe: Instant,
    probes: usize,
}

#[derive(Default)]
pub(super) struct Breaker {
    failures_in_a_row: u32,
    failed_keys: foldhash::HashSet<u64>,
    open: Option<Open>,
    /// How many false alarms there were in a row, and when the last one was.
    false_alarms: Option<(u32, Instant)>,
}

impl Breaker {
    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn next_probe(&self) -> Option<Instant> {
        self.open.as_ref().map(|open| open.next_probe)
    }

    #[inline]
    pub(super) fn succeeded(&mut self, was_retry: bool, now: Instant) {
        if self.failures_in_a_row > 0 {
            self.failures_in_a_row = 0;
            self.failed_keys.clear();
        }
        if let Some(open) = self.open.take() {
            let doublings = (self.doublings(now) + 1).min(MAX_DOUBLINGS);
            self.false_alarms = (now - open.since <= FALSE_ALARM).then_some((doublings, now));
        }
        // What failed can succeed, so it was the service after all.
        if was_retry {
            self.false_alarms = None;
        }
    }

    pub(super) fn failed(&mut self, key: u64, policy: &Policy, now: Instant) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failed_keys.len() < policy.keys_to_open {
            self.failed_keys.insert(key);
        }
        if policy.breaker
            && self.failures_in_a_row >> self.doublings(now) >= policy.failures_to_open
            && self.failed_keys.len() >= policy.keys_to_open
        {
            self.open.get_or_insert(Open {
                since: now,
                next_probe: now + PROBE_INTERVAL,
                probes: 0,
            });
        }
    }

    fn doublings(&self, now: Instant) -> u32 {
        let recent = self.false_alarms.filter(|(_, at)| now - *at < DOUBLED_FOR);
        recent.map_or(0, |(doublings, _)| doublings)
    }

    pub(super) fn probe(&self) -> Option<Probe> {
        let turns = [
            Probe::Newest,
            Probe::AnyUntried,
            Probe::Newest,
            Probe::Retry,
        ];
        (self.open.as_ref()).map(|open| turns[open.probes % turns.len()])
    }

    pub(super) fn probed(&mut self, next: Instant) {
        if let Some(open) = &mut self.open {
            (open.probes, open.next_probe) = (open.probes + 1, next);
        }
    }

    /// A probe did not call the service, so another may go at once.
    pub(super) fn probe_again(&mut self, now: Instant) {
        if let Some(open) = &mut self.open {
            open.next_probe = now;
        }
    }
}
