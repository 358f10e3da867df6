//! Load follows what the service accepts: the one place that says when a call may start.
//!
//! It seeks the most accepted calls with the fewest wasted ones, and has three brakes for that:
//! `rate` for calls that are refused, `window` for calls that time out in a queue, and `halt` for
//! when calls only fail. Failures that no lower load cures pull none of them.

mod halt;
mod history;
mod model;
mod rate;
mod round;
mod window;

use std::time::Duration;

use tokio::time::Instant;

use self::halt::Halt;
use self::halt::PROBE_INTERVAL;
use self::rate::Rate;
use self::window::Window;
use super::symptom::{Failures, Symptom};
use crate::failure::FailureKind;
use crate::policy::Policy;

/// Calls that a late timer has missed are made up for, this far back.
const TIMER_SLACK: Duration = Duration::from_millis(10);

/// What a call has shown of the service.
#[derive(Clone, Copy)]
pub(super) struct Answer {
    pub(super) took: Duration,
    /// How many calls were running, itself included.
    pub(super) in_flight: usize,
    /// How often its record had failed before, outages apart.
    pub(super) earlier_failures: Failures,
    pub(super) refusal: Option<Refusal>,
}

#[derive(Clone, Copy)]
pub(super) struct Refusal {
    pub(super) key: u64,
    pub(super) kind: FailureKind,
    pub(super) symptom: Symptom,
    /// Whether the record has failed twice with another's success in between, or its key has.
    pub(super) has_failed_alone: bool,
    pub(super) has_long_failed: bool,
}

/// Whether a failure comes from too much load.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Overload {
    No,
    Possible,
    /// Healthy records fail in this way just now.
    Seen,
}

/// Whether healthy records fail as often as one record has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Luck {
    Usual,
    /// It was usual until this failure.
    UsualSoFar,
    Unusual,
}

pub(super) struct Controller {
    concurrency: usize,
    max_calls_per_second: Option<f64>,
    halt: Halt,
    rate: Rate,
    window: Window,
    /// Whether the call that ended last timed out in a queue.
    has_timed_out_in_queue: bool,
    /// When the rate allows the next call.
    next_call: Option<Instant>,
    /// Whether a call could have started since the last one, but had no record.
    was_idle: bool,
}

impl Controller {
    pub(super) fn new(policy: &Policy) -> Self {
        Self {
            concurrency: policy.concurrency,
            max_calls_per_second: policy.max_calls_per_second,
            halt: Halt::new(policy),
            rate: Rate::new(),
            window: Window::new(policy.concurrency),
            has_timed_out_in_queue: false,
            next_call: None,
            was_idle: false,
        }
    }

    /// How many calls may start in a second.
    #[inline]
    fn calls_per_second(&self) -> Option<f64> {
        let rates = self.rate.limit().into_iter();
        rates.chain(self.max_calls_per_second).reduce(f64::min)
    }

    /// How far apart calls go that will hardly achieve anything, when there is nothing else to do.
    /// They leave a limited rate room for a record that comes meanwhile.
    #[inline]
    pub(super) fn idle_interval(&self) -> Duration {
        let rate = self.calls_per_second().filter(|_| !self.is_probing());
        PROBE_INTERVAL.max(rate.map_or(Duration::ZERO, |it| Duration::from_secs_f64(2.0 / it)))
    }

    /// How many calls may run at once.
    #[inline]
    pub(super) fn max_in_flight(&self) -> usize {
        match self.is_probing() {
            true => self.concurrency,
            false => self.window.size(),
        }
    }

    /// When the next call may start, if calls are spaced out.
    #[inline]
    pub(super) fn next_call(&self) -> Option<Instant> {
        self.next_call.max(self.halt.next_probe())
    }

    /// A call starts. For a probe, `running` says when those that still run have started.
    #[inline]
    pub(super) fn started(&mut self, now: Instant, running: impl Iterator<Item = Instant>) {
        self.next_call = self.calls_per_second().map(|rate| {
            // After a pause, a burst would only be refused.
            let due = self
                .next_call
                .filter(|it| !self.was_idle && now - *it < PROBE_INTERVAL);
            let missed = TIMER_SLACK.min(now - due.unwrap_or(now));
            now + Duration::from_secs_f64(rate.recip()) - missed
        });
        self.was_idle = false;
        self.rate.started(now);
        self.halt.started(now, running, self.concurrency);
    }

    #[inline]
    pub(super) fn answered(&mut self, answer: Answer, now: Instant) {
        let was_outage = self.halt.is_outage(now);
        self.has_timed_out_in_queue = self.window.answered(answer);
        // Such a call tells how long the queue is, but its failure is expected.
        if answer.refusal.is_some_and(|it| it.has_long_failed) {
            return;
        }
        self.halt.answered(answer, now);
        if was_outage {
            self.rate.void_round(now);
        } else if !self.has_timed_out_in_queue {
            self.rate.answered(answer, now);
        }
    }

    /// A call may start, but no record is ready.
    #[inline]
    pub(super) fn idle(&mut self) {
        self.was_idle = true;
    }

    /// A call has ended without asking the service.
    pub(super) fn skipped(&mut self, now: Instant) {
        self.halt.probe_again(now);
        if self.max_calls_per_second.is_none() {
            self.next_call = None;
        }
    }

    /// Whether calls only fail, so that no more than probes are sent.
    #[inline]
    pub(super) fn is_probing(&self) -> bool {
        self.halt.next_probe().is_some()
    }

    /// Whether so many calls have failed in a row that the next ones should look for a healthy record.
    #[inline]
    pub(super) fn is_near_halt(&self) -> bool {
        self.halt.is_near()
    }

    pub(super) fn is_breaker_open(&self) -> bool {
        self.is_probing() && !self.halt.is_throttled()
    }

    /// Whether the last failure comes from too much load. Its record has had `own_failures` like it,
    /// and `luck` compares those with healthy records' failures.
    pub(super) fn overload(&self, symptom: Symptom, own_failures: u8, luck: Luck) -> Overload {
        let in_queue = match self.has_timed_out_in_queue && luck != Luck::Unusual {
            true => Overload::Possible,
            false => Overload::No,
        };
        in_queue.max(self.rate.overload(symptom, own_failures, luck))
    }

    /// The calls a second that the service has slowed the consumer to.
    pub(super) fn throttled_rate(&self) -> Option<f64> {
        let halted = self.is_probing() && self.halt.is_throttled();
        let probes = halted.then(|| PROBE_INTERVAL.as_secs_f64().recip());
        probes
            .into_iter()
            .chain(self.rate.capacity())
            .reduce(f64::min)
    }
}
