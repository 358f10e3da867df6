//! How many calls may run at once, for a service that queues them until they time out.
//!
//! Timeouts shrink the window while accepted calls are slow too, which tells a queue from calls
//! that hang by chance. It grows again as far as calls are answered well in time.

use super::Answer;
use crate::failure::FailureKind;

/// The weight of one call in the mean latency.
const SMOOTHING: f64 = 1.0 / 8.0;
/// The longest call is remembered for one to two spans of so many answers.
const SPAN: u32 = 256;
/// The share of the timeout that calls may take on average.
const TARGET: f64 = 0.7;
/// Timers are a little late, so two calls take equally long if one takes this share of the other.
const ALIKE: f64 = 0.97;

/// Times are in seconds.
pub(super) struct Window {
    size: f64,
    ceiling: f64,
    latency: Option<f64>,
    least_latency: f64,
    quickest_answer: f64,
    /// Of the answers in this span, and in the one before.
    longest_calls: [f64; 2],
    calls_in_span: u32,
    /// How long the calls took that seem to have timed out.
    timeout: Option<f64>,
    timeouts_in_a_row: f64,
    /// How long the last failure took that was as slow as any answer.
    slow_failure: f64,
}

impl Window {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            size: concurrency as f64,
            ceiling: concurrency as f64,
            latency: None,
            least_latency: f64::INFINITY,
            quickest_answer: f64::INFINITY,
            longest_calls: [0.0; 2],
            calls_in_span: 0,
            timeout: None,
            slow_failure: 0.0,
            timeouts_in_a_row: 0.0,
        }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size as usize
    }

    /// A call that takes no longer than this has hardly waited in a queue.
    fn unqueued_latency(&self) -> f64 {
        self.least_latency * 2.0
    }

    /// The mean latency to stay under. A service that is slow without any queue gets some room.
    fn target(&self) -> f64 {
        self.timeout.map_or(f64::INFINITY, |timeout| {
            let halfway = timeout.midpoint(self.least_latency);
            self.unqueued_latency().min(halfway).max(timeout * TARGET)
        })
    }

    /// Says whether the call timed out in a queue.
    #[inline]
    pub(super) fn answered(&mut self, answer: Answer) -> bool {
        // No call takes no time, and zero would end in slow, subnormal numbers.
        let took = answer.took.as_secs_f64().max(f64::EPSILON);
        self.quickest_answer = self.quickest_answer.min(took);
        let Some(refusal) = answer.refusal else {
            self.accepted(took);
            return false;
        };
        if !self.is_timeout(refusal.kind, took) {
            self.timeouts_in_a_row = 0.0;
            return false;
        }
        self.timeout = Some(took.max(self.timeout.unwrap_or(0.0) * (1.0 - SMOOTHING)));
        // A queue can be so long that no call gets through to show it. But it has grown to that
        // length, so some answer was nearly as slow, which is not so before a run of bad records.
        // A record that always fails, called alone, has no calls to queue behind.
        let is_expected = refusal.has_long_failed && answer.in_flight == 1;
        self.timeouts_in_a_row += f64::from(!is_expected && took < self.slowest_answer() * 2.0);
        // Two slow answers may be alike by chance, but a timeout leaves room for a queue.
        let has_waited =
            refusal.kind == FailureKind::Timeout || took > self.unqueued_latency() * 1.5;
        let is_queued = has_waited && self.latency > Some(self.target());
        if is_queued || (!is_expected && self.timeouts_in_a_row > SMOOTHING.recip()) {
            self.size = (self.size.min(answer.in_flight as f64) - 1.0).max(1.0);
        }
        is_queued
    }

    /// A handler's own timeouts are failures that all take equally long, and no answer takes longer.
    fn is_timeout(&mut self, kind: FailureKind, took: f64) -> bool {
        let is_refusal = matches!(kind, FailureKind::Throttled | FailureKind::Permanent);
        let is_slow = took > self.quickest_answer * 2.0;
        if kind == FailureKind::Timeout {
            return true;
        } else if is_refusal || !is_slow || took < self.slowest_answer() * ALIKE {
            self.note_answer(took);
            // Where most calls fail by chance, their answers show the queue too.
            if let Some(mean) = self.latency.as_mut().filter(|_| took > self.least_latency) {
                *mean += (took - *mean) * SMOOTHING;
            }
            return false;
        }
        let before = std::mem::replace(&mut self.slow_failure, took);
        if before < took * ALIKE {
            self.note_answer(before);
        }
        before.min(took) >= before.max(took) * ALIKE
    }

    fn slowest_answer(&self) -> f64 {
        self.longest_calls[0].max(self.longest_calls[1])
    }

    #[inline]
    fn note_answer(&mut self, took: f64) {
        if self.calls_in_span == SPAN {
            (self.longest_calls, self.calls_in_span) = ([0.0, self.longest_calls[0]], 0);
        }
        self.calls_in_span += 1;
        self.longest_calls[0] = self.longest_calls[0].max(took);
    }

    #[inline]
    fn accepted(&mut self, took: f64) {
        self.note_answer(took);
        // Few calls at once renew the mean as fast, or it would show a queue that has long gone.
        let weight = SMOOTHING.max(self.size.recip());
        let latency = (self.latency).map_or(took, |mean| mean + (took - mean) * weight);
        (self.latency, self.timeouts_in_a_row) = (Some(latency), 0.0);
        // Then those failures were only slower than the service used to be.
        self.timeout.take_if(|timeout| latency > *timeout);
        // If even one call at a time is slow, the service has become slower for good.
        if self.size < 2.0 {
            self.least_latency *= 1.0 + SMOOTHING;
        }
        self.least_latency = self.least_latency.min(latency);
        if self.size < self.ceiling {
            let room = (1.0 - latency.max(took) / self.target()) / 2.0;
            let creep = SMOOTHING.powi(2) / self.size;
            self.size = (self.size + room.max(creep)).min(self.ceiling);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::engine::controller::Refusal;
    use crate::engine::symptom::Symptom;

    fn answer(window: &mut Window, calls: usize, millis: u64, failure: Option<FailureKind>) {
        for _ in 0..calls {
            window.answered(Answer {
                took: Duration::from_millis(millis),
                in_flight: window.size(),
                earlier_failures: Default::default(),
                refusal: failure.map(|kind| Refusal {
                    key: 0,
                    kind,
                    symptom: Symptom::Other,
                    has_failed_alone: false,
                    has_long_failed: false,
                }),
            });
        }
    }

    #[test]
    fn a_service_that_is_slower_after_an_outage_soon_gets_all_calls_again() {
        let mut window = Window::new(64);
        answer(&mut window, 100, 20, None);
        answer(&mut window, 1, 30, None);
        answer(&mut window, 200, 50, Some(FailureKind::Timeout));
        assert_eq!(window.size(), 1);
        answer(&mut window, 200, 200, None);
        assert_eq!(window.size(), 64);
    }

    #[test]
    fn a_run_of_failures_that_are_slower_than_a_success_is_no_queue() {
        for millis in [25, 50, 500] {
            let mut window = Window::new(64);
            answer(&mut window, 2, 20, None);
            answer(&mut window, 1000, millis, Some(FailureKind::Retry));
            assert_eq!(window.size(), 64, "{millis} ms");
        }
    }

    #[test]
    fn failures_of_uneven_length_are_no_queue_after_only_two_successes() {
        let mut window = Window::new(64);
        answer(&mut window, 1, 20, None);
        answer(&mut window, 1, 60, None);
        for _ in 0..100 {
            answer(&mut window, 3, 95, Some(FailureKind::Retry));
            answer(&mut window, 1, 105, Some(FailureKind::Retry));
        }
        assert_eq!(window.size(), 64);
    }

    #[test]
    fn a_record_that_always_fails_slowly_on_a_quiet_topic_is_no_queue() {
        let mut window = Window::new(64);
        answer(&mut window, 100, 10, None);
        answer(&mut window, 1, 60, None);
        let kind = FailureKind::Retry;
        for _ in 0..100 {
            window.answered(Answer {
                took: Duration::from_millis(100),
                in_flight: 1,
                earlier_failures: Default::default(),
                refusal: Some(Refusal {
                    key: 0,
                    kind,
                    symptom: Symptom::Other,
                    has_failed_alone: true,
                    has_long_failed: true,
                }),
            });
        }
        assert_eq!(window.size(), 64);
    }

    #[test]
    fn a_pause_of_the_process_does_not_hide_timeouts_for_long() {
        let mut window = Window::new(64);
        answer(&mut window, 100, 1000, None);
        answer(&mut window, 64, 30_000, None);
        answer(&mut window, 600, 4500, None);
        answer(&mut window, 11, 5000, Some(FailureKind::Retry));
        assert_eq!(window.size(), 54);
    }
}
