//! Logs and counts what becomes of records that fail.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, error, info, warn};

use crate::Error;
use crate::engine::{DeadLetterWrite, RetryDecision};
use crate::policy::GiveUp;
use crate::shared::Run;
use crate::telemetry::LogLimit;

const REPEAT_INTERVAL: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);
const HELD_INTERVAL: Duration = Duration::from_secs(60);
const LET_GO: &str = "If you know that the records are bad, turn the circuit breaker off: \
    circuit_breaker(false), or CIRCUIT_BREAKER=false in the relay";

/// A dead-letter write that has ended.
pub(super) struct Written {
    pub(super) write: DeadLetterWrite,
    pub(super) result: Result<(), String>,
}

pub(super) struct Reporter<'a> {
    run: &'a Run,
    is_throttled: bool,
    breaker_opened_at: Option<Instant>,
    next_reminder: Instant,
    failure_log: LogLimit,
    held_log: LogLimit,
    write_log: LogLimit,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(run: &'a Run) -> Self {
        Self {
            run,
            is_throttled: false,
            breaker_opened_at: None,
            next_reminder: Instant::now(),
            failure_log: LogLimit::new(REPEAT_INTERVAL),
            held_log: LogLimit::new(HELD_INTERVAL),
            write_log: LogLimit::new(REPEAT_INTERVAL),
        }
    }

    pub(super) fn announce(&mut self, decision: RetryDecision, now: Instant) {
        let (RetryDecision::Retry { record, .. } | RetryDecision::GiveUp { record, .. }) =
            &decision;
        let (topic, partition, offset, attempt) = (
            record.topic(),
            record.partition(),
            record.offset(),
            record.attempt(),
        );
        match (&decision, self.run.settings.policy.give_up) {
            (
                RetryDecision::Retry {
                    delay,
                    message,
                    is_held,
                    ..
                },
                _,
            ) => {
                if *is_held && self.held_log.admit(now).is_some() {
                    warn!(
                        event = "records_held",
                        topic,
                        partition,
                        offset,
                        error = message,
                        "no call has succeeded of late, so this may be the service's fault: giving up one record a minute until a call succeeds. {LET_GO}"
                    );
                }
                if self.breaker_opened_at.is_some() && now >= self.next_reminder {
                    self.next_reminder = now + REMINDER_INTERVAL;
                    warn!(
                        event = "breaker_still_open",
                        topic,
                        partition,
                        offset,
                        error = message,
                        "no probe has succeeded: either the service is down, or only bad records are left to try, and these are not given up until a call succeeds. {LET_GO}"
                    );
                }
                let retry_in_ms = delay.as_millis() as u64;
                match self.failure_log.admit(now) {
                    Some(unlogged) => warn!(
                        event = "attempt_failed",
                        topic,
                        partition,
                        offset,
                        attempt,
                        retry_in_ms,
                        unlogged,
                        error = message,
                        "attempt failed, will retry"
                    ),
                    None => debug!(
                        event = "attempt_failed",
                        topic,
                        partition,
                        offset,
                        attempt,
                        retry_in_ms,
                        error = message,
                        "attempt failed, will retry"
                    ),
                }
            }
            (RetryDecision::GiveUp { reason, .. }, GiveUp::Discard) => {
                self.run.metrics.discarded.increment(1);
                warn!(
                    event = "discarded",
                    topic,
                    partition,
                    offset,
                    attempt,
                    error = reason.message,
                    "gave up on a record and dropped it"
                );
            }
            (RetryDecision::GiveUp { reason, .. }, GiveUp::Stop) => {
                let reason = reason.message.clone();
                self.run.shared.fail(Error::GaveUp {
                    topic: topic.to_owned(),
                    partition,
                    offset,
                    reason,
                });
            }
            // Logged when the write is acknowledged.
            (RetryDecision::GiveUp { .. }, GiveUp::DeadLetter) => {}
        }
    }

    pub(super) fn log_write(&mut self, Written { write, result }: &Written) {
        let DeadLetterWrite { record, reason, .. } = write;
        let (topic, partition, offset, attempt) = (
            record.topic(),
            record.partition(),
            record.offset(),
            record.attempt(),
        );
        match result {
            Ok(()) => {
                self.run.metrics.dead_lettered.increment(1);
                warn!(
                    event = "dead_lettered",
                    topic,
                    partition,
                    offset,
                    attempt,
                    error = reason.message,
                    "gave up on a record and wrote it to the dead-letter topic"
                );
            }
            Err(error) => {
                self.run.metrics.dead_letter_failures.increment(1);
                if let Some(unlogged) = self.write_log.admit(Instant::now()) {
                    error!(
                        event = "dead_letter_failed",
                        topic,
                        partition,
                        offset,
                        unlogged,
                        error,
                        "could not write a dead-letter record, will retry the write"
                    );
                }
            }
        }
    }

    pub(super) fn log_throttling(&mut self, is_throttled: bool) {
        match (
            std::mem::replace(&mut self.is_throttled, is_throttled),
            is_throttled,
        ) {
            (false, true) => warn!(
                event = "throttled",
                "the service is throttling or overloaded: slowing down to the rate that it takes"
            ),
            (true, false) => info!(
                event = "unthrottled",
                "the service keeps up: no longer slowing down"
            ),
            _ => {}
        }
    }

    pub(super) fn log_breaker(&mut self, is_open: bool, now: Instant) {
        match (self.breaker_opened_at, is_open) {
            (None, true) => {
                self.breaker_opened_at = Some(now);
                self.next_reminder = now + REMINDER_INTERVAL;
                warn!(
                    event = "breaker_opened",
                    "circuit breaker opened: every call fails, so only probes are sent, and they spend no attempts"
                );
            }
            (Some(opened_at), false) => {
                self.breaker_opened_at = None;
                let open_ms = (now - opened_at).as_millis() as u64;
                info!(
                    event = "breaker_closed",
                    open_ms, "circuit breaker closed: a call succeeded"
                );
            }
            _ => return,
        }
        self.run.metrics.breaker_open.set(u8::from(is_open));
    }
}
