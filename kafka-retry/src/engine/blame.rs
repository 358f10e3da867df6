//! Blame needs evidence: a record is given up only while the service is seen to accept others.
//!
//! The evidence is a witness: the record failed, a call that started later succeeded, and the
//! record failed again just after that. Without a witness, only a small allowance may be given up.

use std::time::Duration;

use tokio::time::Instant;

use super::Call;

/// How long a success speaks for the service, and so how long a record waits for one.
pub(super) const WITNESS_LIFETIME: Duration = Duration::from_secs(3);
const ALLOWANCE: usize = 3;
/// Without a success, one more record may be given up this often.
pub(super) const ALLOWANCE_INTERVAL: Duration = Duration::from_secs(60);
/// How many accepted records the usual number of failures is taken from.
pub(super) const USUAL_OVER: f64 = 64.0;
/// By chance, about one healthy record in a thousand fails so often that it looks bad.
const CHANCE: f64 = 1e-3;

/// Calls are known by their numbers, which ascend in the order in which they start.
pub(super) struct Blame {
    witness: Option<Witness>,
    /// How many calls have had a witness.
    witnessed_calls: u64,
    successes: u64,
    allowance: usize,
    /// The call that last drew on the allowance, and since when that has been coming back.
    last_drawn: Option<(u64, Instant)>,
    /// A moving average of how often a record has failed before it is accepted.
    usual_failures: f64,
}

struct Witness {
    call: u64,
    ended: Instant,
    /// How many calls had had a witness when it started.
    witnessed_before: u64,
}

impl Blame {
    pub(super) fn new() -> Self {
        Self {
            witness: None,
            witnessed_calls: 0,
            successes: 0,
            allowance: ALLOWANCE,
            last_drawn: None,
            usual_failures: 0.0,
        }
    }

    #[inline]
    pub(super) fn accepted(&mut self, call: &Call, earlier_failures: u32, now: Instant) {
        // The least keeps an average that only decays from ending in slow, subnormal numbers.
        let failures = f64::from(earlier_failures).max(f64::EPSILON);
        self.usual_failures += (failures - self.usual_failures) / USUAL_OVER;
        self.successes += 1;
        let latest = self
            .witness
            .as_ref()
            .map(|it| (it.call, it.witnessed_before));
        let (latest, witnessed_before) = latest
            .unwrap_or_default()
            .max((call.number, call.witnessed_before));
        self.witness = Some(Witness {
            call: latest,
            ended: now,
            witnessed_before,
        });
        // A call that was already running may be the last to pass before a fault. It pays for one
        // record, unless retries have had witnesses since.
        let is_news = self.last_drawn.is_none_or(|(drawn, _)| call.number > drawn);
        let is_unused = call.witnessed_before >= self.witnessed_calls;
        let earned = if is_news { ALLOWANCE } else { is_unused.into() };
        self.allowance = ALLOWANCE.min(self.allowance + earned);
    }

    /// Whether a retry that starts now has a witness, if its record last failed in this call.
    ///
    /// A fault may begin just after a success, so that speaks only for as many calls as are in
    /// flight.
    pub(super) fn has_witness(&self, failed_call: u64, in_flight: usize, now: Instant) -> bool {
        let speaks = |it: &Witness| {
            it.call > failed_call
                && self.witnessed_calls.saturating_sub(it.witnessed_before) <= in_flight as u64
        };
        self.witness.as_ref().is_some_and(speaks) && !self.is_in_the_dark(now)
    }

    /// A call starts. Returns how many have had a witness, itself included.
    #[inline]
    pub(super) fn started(&mut self, has_witness: bool) -> u64 {
        self.witnessed_calls += u64::from(has_witness);
        self.witnessed_calls
    }

    pub(super) fn allowance(&self, now: Instant) -> usize {
        let has_come_back = |(_, since): (u64, Instant)| now - since >= ALLOWANCE_INTERVAL;
        (self.allowance).max(self.last_drawn.is_some_and(has_come_back).into())
    }

    /// Whether the record that failed in this call may be given up although it has no witness.
    pub(super) fn draw_on_allowance(&mut self, call: u64, now: Instant) -> bool {
        let is_allowed = self.allowance(now) > 0;
        if is_allowed {
            self.allowance = self.allowance.saturating_sub(1);
            self.last_drawn = Some((call, now));
        }
        is_allowed
    }

    pub(super) fn has_succeeded_since(&self, call: u64) -> bool {
        self.witness.as_ref().is_some_and(|it| it.call > call)
    }

    pub(super) fn successes(&self) -> u64 {
        self.successes
    }

    /// Whether healthy records too fail so often, on this service.
    pub(super) fn chance_explains(&self, failures: u32) -> bool {
        let share = self.usual_failures / (self.usual_failures + 1.0);
        share.powf(failures.into()) > CHANCE
    }

    /// Whether no call has succeeded of late.
    pub(super) fn is_in_the_dark(&self, now: Instant) -> bool {
        self.dark_from() <= Some(now)
    }

    pub(super) fn dark_from(&self) -> Option<Instant> {
        (self.witness.as_ref()).map(|it| it.ended + WITNESS_LIFETIME)
    }
}
