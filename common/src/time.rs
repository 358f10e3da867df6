//! Intervals, and durations as the log shows them.

use std::time::{Duration, Instant};

pub use settings::Short;
use tokio::runtime::Handle;

use crate::{Shutdown, logging};

/// Tells a loop when an interval has passed.
#[derive(Debug)]
pub struct Timer {
    interval: Duration,
    due: Instant,
}

impl Timer {
    fn new(first: Duration, interval: Duration) -> Self {
        let due = Instant::now() + first;
        Self { interval, due }
    }

    /// First due after one interval.
    pub fn every(interval: Duration) -> Self {
        Self::new(interval, interval)
    }

    /// First due at once: lets a message through, and then holds its repeats back.
    pub fn now_and_every(interval: Duration) -> Self {
        Self::new(Duration::ZERO, interval)
    }

    /// For saying what a service waits for.
    pub fn for_waiting() -> Self {
        Self::new(logging::unsaid_wait(), Duration::from_secs(30))
    }

    /// If so, the next interval starts now.
    pub fn is_due(&mut self) -> bool {
        let now = Instant::now();
        let due = now >= self.due;
        if due {
            self.due = now + self.interval;
        }
        due
    }
}

/// Blocks the thread for `duration`, or until the shutdown.
pub fn sleep(duration: Duration, shutdown: &Shutdown) {
    if !duration.is_zero() {
        Handle::current().block_on(shutdown.run_until_cancelled(tokio::time::sleep(duration)));
    }
}
