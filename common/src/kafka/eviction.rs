//! Telling the log of an eviction when it happens.
//!
//! librdkafka leaves the group from a thread of its own, but says so only in the next `poll`,
//! which is the very call that the loop is not making.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use tracing::{error, info, warn};

use super::lock;
use crate::time::Short;

pub(super) struct EvictionWatch {
    max_poll_interval: Duration,
    last_poll: Mutex<Instant>,
    evicted_at: Mutex<Option<Instant>>,
}

impl EvictionWatch {
    pub(super) fn new(max_poll_interval: Duration) -> Self {
        Self {
            max_poll_interval,
            last_poll: Mutex::new(Instant::now()),
            evicted_at: Mutex::default(),
        }
    }

    pub(super) fn polled(&self) {
        *lock(&self.last_poll) = Instant::now();
    }

    pub(super) fn since_poll(&self) -> Duration {
        lock(&self.last_poll).elapsed()
    }

    /// Takes librdkafka's word on the assignment, and returns whether the member stands evicted.
    pub(super) fn check(&self, assignment_lost: bool) -> bool {
        let mut evicted_at = lock(&self.evicted_at);
        if evicted_at.is_none() && assignment_lost && self.since_poll() >= self.max_poll_interval {
            *evicted_at = Some(Instant::now());
            warn!(
                event = "evicted",
                "evicted: no poll for {}, and this loop has not noticed yet",
                Short(self.max_poll_interval)
            );
        }
        evicted_at.is_some()
    }

    pub(super) fn rejoined(&self) {
        *lock(&self.evicted_at) = None;
    }

    /// Returns false if the commit was refused. Having nothing new to commit is no refusal.
    pub(super) fn log_commit(&self, result: KafkaResult<()>, success: &str) -> bool {
        let Err(error) = result else {
            info!(event = "committed", "{success}");
            return true;
        };
        if error.rdkafka_error_code() == Some(RDKafkaErrorCode::NoOffset) {
            return true;
        }
        let error = super::describe(&error);
        match *lock(&self.evicted_at) {
            Some(at) => error!(
                event = "commit_refused",
                error,
                "commit refused: the group evicted this consumer {} ago",
                Short(at.elapsed())
            ),
            None => warn!(
                event = "commit_refused",
                error, "commit refused: unless a later one succeeds, these records come again"
            ),
        }
        false
    }
}
