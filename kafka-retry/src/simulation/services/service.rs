//! The service of a case. It decides how a call ends when that arrives.

use fastrand::Rng;

use super::case::{Capacity, Case};
use crate::failure::FailureKind;

const TIMER_TICK: f64 = 0.001;

/// Why a call failed as a whole.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    Fault(usize),
    Load,
    Chance,
}

pub(super) struct Service<'a> {
    case: &'a Case,
    random: Rng,
    tokens: f64,
    last_call: f64,
    /// When each worker will have served its queue.
    workers: Vec<f64>,
}

impl<'a> Service<'a> {
    pub(super) fn new(case: &'a Case) -> Self {
        Self {
            case,
            random: Rng::with_seed(case.seed),
            tokens: 0.0,
            last_call: -1.0,
            workers: Vec::new(),
        }
    }

    /// How long the call takes, and how it fails.
    pub(super) fn call(
        &mut self,
        now: f64,
        is_unlucky: bool,
    ) -> (f64, Option<(Cause, FailureKind)>) {
        let case = self.case;
        let mut latency = case.latency * (1.0 + case.spread * (self.random.f64() - 0.5));
        // A refusal is quicker than the work.
        let refuse = |cause, kind| (latency / 4.0, Some((cause, kind)));
        if let Some(index) = case.faults.iter().position(|it| it.during.contains(&now)) {
            let (fault, cause) = (&case.faults[index], Cause::Fault(index));
            return match fault.hangs {
                true => (case.timeout, Some((cause, fault.kind))),
                false => refuse(cause, fault.kind),
            };
        }

        let last_call = std::mem::replace(&mut self.last_call, now);
        self.tokens = match case.capacity_at(now) {
            Capacity::TokenBucket(rate, burst) => burst.min(self.tokens + (now - last_call) * rate),
            Capacity::FixedWindow(rate) if now.floor() > last_call.floor() => rate,
            Capacity::FixedWindow(_) => self.tokens,
            Capacity::Workers(_) | Capacity::Unlimited => 1.0,
        };
        if self.tokens < 1.0 {
            return refuse(Cause::Load, case.refusal);
        }
        self.tokens -= 1.0;
        if let Capacity::Workers(count) = case.capacity_at(now) {
            self.workers.resize(count, now);
            let worker = self
                .workers
                .iter_mut()
                .min_by(|a, b| a.total_cmp(b))
                .unwrap();
            *worker = worker.max(now) + latency;
            latency = *worker - now;
        }
        // An answer may still be read when the timer is just due.
        match latency > case.timeout + TIMER_TICK {
            true => (case.timeout, Some((Cause::Load, FailureKind::Timeout))),
            false => (
                latency,
                is_unlucky.then_some((Cause::Chance, case.random_failures.1)),
            ),
        }
    }
}
