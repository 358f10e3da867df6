//! Tells an outage from bad luck and from bad records.

use std::time::{Duration, Instant};

/// A service that fails three calls in four gives such a run once in 100,000 tries.
const FAILURES_TO_OPEN: u32 = 40;
/// Fewer keys than this may simply be bad ones.
const KEYS_TO_OPEN: usize = 5;
pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Breaker {
    failures_in_a_row: u32,
    failed_keys: Vec<u64>,
    /// Set while the breaker is open.
    next_probe: Option<Instant>,
    probes: u32,
}

impl Breaker {
    pub(super) fn is_open(&self) -> bool {
        self.next_probe.is_some()
    }

    pub(super) fn next_probe(&self) -> Option<Instant> {
        self.next_probe
    }

    pub(super) fn succeeded(&mut self) {
        self.failures_in_a_row = 0;
        self.failed_keys.clear();
        self.next_probe = None;
    }

    pub(super) fn failed(&mut self, key: u64, now: Instant) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failed_keys.len() < KEYS_TO_OPEN && !self.failed_keys.contains(&key) {
            self.failed_keys.push(key);
        }
        if self.failures_in_a_row >= FAILURES_TO_OPEN && self.failed_keys.len() >= KEYS_TO_OPEN {
            self.next_probe.get_or_insert(now + PROBE_INTERVAL);
        }
    }

    pub(super) fn probed(&mut self, next: Instant) {
        self.probes = self.probes.wrapping_add(1);
        self.next_probe = Some(next);
    }

    /// A probe did not call the service, so another may go at once.
    pub(super) fn probe_again(&mut self, now: Instant) {
        self.next_probe = self.next_probe.and(Some(now));
    }

    /// An untried record is the better witness, since those that failed may be bad ones. But the
    /// untried ones may be, too.
    pub(super) fn probes_with_a_retry(&self) -> bool {
        self.probes % 4 == 3
    }
}
