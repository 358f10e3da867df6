//! How many calls may run at once, for a service that queues them until they time out.
//!
//! Timeouts shrink the window while accepted calls are slow too, which tells a queue from calls
//! that hang by chance. It grows again as far as calls are answered well in time.

use super::Answer;
use crate::failure::FailureKind;

/// The weight of one call in the mean latency, and in forgetting the longest one.
const SMOOTHING: (f64, f64) = (1.0 / 8.0, 1e-5);
/// The share of the timeout that calls may take on average.
const TARGET: f64 = 0.7;

/// Times are in seconds.
pub(super) struct Window {
    size: f64,
    ceiling: f64,
    latency: Option<f64>,
    least_latency: f64,
    longest_call: f64,
    timeout: f64,
    timeouts_in_a_row: f64,
}

impl Window {
    pub(super) fn new(concurrency: usize) -> Self {
        Self {
            size: concurrency as f64,
            ceiling: concurrency as f64,
            latency: None,
            least_latency: f64::INFINITY,
            longest_call: 0.0,
            timeout: 0.0,
            timeouts_in_a_row: 0.0,
        }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size as usize
    }

    fn target(&self) -> f64 {
        (self.timeout * TARGET)
            .max((self.least_latency * 2.0).min(self.timeout.midpoint(self.least_latency)))
    }

    /// Says whether the call timed out in a queue.
    #[inline]
    pub(super) fn answered(&mut self, answer: Answer) -> bool {
        // No call takes no time, and zero would end in slow, subnormal numbers.
        let took = answer.took.as_secs_f64().max(f64::EPSILON);
        if let Some(refusal) = answer.refusal {
            // A timeout is a failure that takes longer than any call that is accepted.
            let is_refusal = matches!(
                refusal.kind,
                FailureKind::Throttled | FailureKind::Permanent
            );
            if is_refusal || self.latency.is_none() || took <= self.longest_call {
                return false;
            }
            self.timeout = took.max(self.timeout * (1.0 - SMOOTHING.0));
            self.timeouts_in_a_row += f64::from(!refusal.has_failed_alone);
            // A queue can be so long that no call gets through to show it.
            if self.timeouts_in_a_row >= self.size.max(SMOOTHING.0.recip()) {
                (self.size, self.timeouts_in_a_row) = ((self.size / 2.0).max(1.0), 0.0);
            }
            let is_queued = self.latency > Some(self.target());
            if is_queued {
                self.size = (self.size.min(answer.in_flight as f64) - 1.0).max(1.0);
            }
            return is_queued;
        }

        self.longest_call = took.max(self.longest_call * (1.0 - SMOOTHING.1));
        let latency = (self.latency).map_or(took, |mean| mean + (took - mean) * SMOOTHING.0);
        (self.latency, self.timeouts_in_a_row) = (Some(latency), 0.0);
        // If even one call at a time is slow, the service has become slower for good.
        let drift = if self.size < 2.0 {
            1.0 + SMOOTHING.0
        } else {
            1.0
        };
        self.least_latency = latency.min(self.least_latency * drift);
        if self.size < self.ceiling {
            let room = ((1.0 - latency.max(took) / self.target()) / 2.0)
                .max(SMOOTHING.0.powi(2) / self.size);
            self.size = (self.size + room).min(self.ceiling);
        }
        false
    }
}
