//! The circuit breaker: after more failures in a row than chance explains, only probes are sent.

use std::time::Duration;

use tokio::time::Instant;

use super::Answer;
use crate::engine::blame::USUAL_OVER;
use crate::failure::FailureKind;
use crate::policy::Policy;

pub(super) const PROBE_INTERVAL: Duration = Duration::from_millis(200);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// Limits count by the second, so none of them refuses every call for this long.
const OUTAGE: Duration = Duration::from_secs(2);
/// By chance, a run of failures is this many times the usual one once in 100,000 runs.
const UNUSUAL: f64 = 12.0;

pub(super) struct Halt {
    /// Without the breaker, only a service that throttles gets a halt.
    has_breaker: bool,
    least_failures: u32,
    least_keys: usize,
    failures_in_a_row: u32,
    failed_keys: foldhash::HashSet<u64>,
    /// Since when calls have only failed, and whether a retry is among them. Without one, all keys
    /// may just be waiting as `Retry-After` has asked.
    failing: Option<(Instant, bool)>,
    /// A moving average of the calls from one success to the next.
    usual_calls: f64,
    /// Whether the service has done nothing but throttle since the halt began.
    is_throttled: bool,
    /// Set for as long as the halt lasts.
    next_probe: Option<Instant>,
}

impl Halt {
    pub(super) fn new(policy: &Policy) -> Self {
        Self {
            has_breaker: policy.breaker,
            least_failures: policy.failures_to_open,
            least_keys: policy.keys_to_open,
            failures_in_a_row: 0,
            failed_keys: foldhash::HashSet::default(),
            failing: None,
            usual_calls: 1.0,
            is_throttled: false,
            next_probe: None,
        }
    }

    #[inline]
    pub(super) fn next_probe(&self) -> Option<Instant> {
        self.next_probe
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    fn longest_run_by_chance(&self) -> f64 {
        (self.usual_calls - 1.0) * UNUSUAL
    }

    fn is_unusual(&self) -> bool {
        f64::from(self.failures_in_a_row) >= self.longest_run_by_chance()
    }

    /// Whether the run of failures is half as long as one that opens the breaker.
    #[inline]
    pub(super) fn is_near(&self) -> bool {
        let to_open = self.longest_run_by_chance().max(self.least_failures.into());
        self.has_breaker && f64::from(self.failures_in_a_row) * 2.0 >= to_open
    }

    /// Whether calls have only failed for longer than a limit on their rate explains, with however
    /// few keys.
    #[inline]
    pub(super) fn is_outage(&self, now: Instant) -> bool {
        let is_long = |(since, has_retry): (Instant, bool)| {
            (has_retry || self.next_probe.is_some()) && now - since > OUTAGE
        };
        self.failing.is_some_and(is_long) && self.is_unusual()
    }

    #[inline]
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        let Some(refusal) = answer.refusal else {
            let was_brief = !std::mem::take(&mut self.is_throttled)
                && self.failing.is_some_and(|(since, _)| now - since < OUTAGE);
            if self.failing.take().is_some() {
                self.next_probe = None;
                self.failed_keys.clear();
            }
            let calls = f64::from(std::mem::take(&mut self.failures_in_a_row)) + 1.0;
            self.usual_calls += (calls - self.usual_calls) / USUAL_OVER;
            // Where failures are quick and successes slow, runs are longer than by chance alone.
            if was_brief {
                self.usual_calls = self.usual_calls.max(1.0 + 2.0 * calls / UNUSUAL);
            }
            return;
        };
        let is_throttled = refusal.kind == FailureKind::Throttled;
        if !self.has_breaker && !is_throttled {
            (self.next_probe, self.is_throttled) = (None, false);
        }
        if refusal.has_failed_alone {
            return;
        }
        self.failing.get_or_insert((now, false)).1 |= answer.earlier_failures.total() > 0;
        if self.next_probe.is_some() {
            self.is_throttled &= is_throttled;
            return;
        }
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failed_keys.len() < self.least_keys {
            self.failed_keys.insert(refusal.key);
        }
        if self.failures_in_a_row >= self.least_failures
            && self.is_unusual()
            && (self.has_breaker || is_throttled)
            && self.failed_keys.len() >= self.least_keys
        {
            self.is_throttled = is_throttled;
            self.next_probe = Some(now + PROBE_INTERVAL);
        }
    }

    /// The longer probes hang, the further apart they go, or they would take every worker and
    /// keep a queue at the service full.
    #[inline]
    pub(super) fn started(
        &mut self,
        now: Instant,
        running: impl Iterator<Item = Instant>,
        workers: usize,
    ) {
        if let Some(next_probe) = &mut self.next_probe {
            let (busy, oldest) = running.fold((0, now), |(n, oldest), it| (n + 1, oldest.min(it)));
            let hanging = now - oldest;
            let per_free_worker =
                hanging / workers.saturating_sub(busy).clamp(1, u32::MAX as usize) as u32;
            let spread = per_free_worker.max(OUTAGE.min(hanging / 2));
            *next_probe = now + spread.clamp(PROBE_INTERVAL, LONGEST_PROBE_INTERVAL);
        }
    }

    pub(super) fn probe_again(&mut self, now: Instant) {
        self.next_probe = self.next_probe.map(|_| now);
    }
}
