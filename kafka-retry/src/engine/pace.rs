//! Spaces calls out: to the user's limit, and to the rate that a throttling service takes.
//!
//! That rate is the most that the service accepted in one of the last seconds, and now and then
//! a higher one is tried. Cutting it at each refusal would drive it to zero on a service that
//! refuses some share of its calls at any rate.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(1);
/// How many windows the rate is taken from. Once in as many, a higher one is tried.
const WINDOWS: usize = 6;
const TRIAL_FACTOR: f64 = 1.3;
/// A trial has succeeded if so much more was accepted.
const GROWTH: f64 = 1.07;
/// From then on, the rate doubles this often until the service is overloaded.
const DOUBLING_INTERVAL: Duration = Duration::from_millis(250);
/// Refusals are about the whole consumer if they hit so many keys within so long.
const SEVERAL_KEYS: usize = 3;
const SEVERAL_KEYS_WITHIN: Duration = Duration::from_secs(5);
/// Calls that a late timer has missed are made up for, this far back.
const TIMER_SLACK: Duration = Duration::from_millis(10);

pub(super) struct Pace {
    limit: Option<f64>,
    next_call: Option<Instant>,
    window: Option<Window>,
    /// The calls accepted in the latest windows, newest first.
    accepted: VecDeque<u32>,
    /// The last few keys that were refused, newest last.
    refused_keys: VecDeque<(u64, Instant)>,
    throttle: Option<Throttle>,
}

#[derive(Clone, Copy)]
struct Window {
    start: Instant,
    accepted: u32,
    refused: u32,
}

struct Throttle {
    rate: f64,
    /// What the service was last seen to take.
    capacity: f64,
    windows: usize,
    /// Windows in a row in which the rate was not needed.
    calm_windows: usize,
    /// While the rate doubles: the answers since it last did.
    doubling: Option<Window>,
}

impl Pace {
    pub(super) fn new(limit: Option<f64>) -> Self {
        Self {
            limit,
            next_call: None,
            window: None,
            accepted: VecDeque::new(),
            refused_keys: VecDeque::new(),
            throttle: None,
        }
    }

    pub(super) fn next_call(&self) -> Option<Instant> {
        self.next_call
    }

    /// The calls a second that throttling has slowed the consumer to.
    pub(super) fn throttled_rate(&self) -> Option<f64> {
        self.throttle.as_ref().map(|throttle| throttle.rate)
    }

    #[inline]
    pub(super) fn called(&mut self, now: Instant) {
        let rates = self.limit.into_iter().chain(self.throttled_rate());
        self.next_call = rates.reduce(f64::min).map(|rate| {
            let due = self.next_call.unwrap_or(now);
            let missed = (now - due).min(TIMER_SLACK);
            now + Duration::from_secs_f64(rate.recip()) - missed
        });
    }

    /// Notes any answer but a refusal.
    #[inline]
    pub(super) fn accepted(&mut self, now: Instant) {
        self.window(now).accepted += 1;
        if let Some(throttle) = &mut self.throttle {
            throttle.double_if_due(now, |since| since.accepted += 1);
        }
    }

    pub(super) fn refused(&mut self, key: u64, called_at: Instant, now: Instant) {
        let is_other =
            |(other, at): &(u64, Instant)| *other != key && now - *at < SEVERAL_KEYS_WITHIN;
        self.refused_keys.retain(is_other);
        self.refused_keys.push_back((key, now));
        if self.refused_keys.len() < SEVERAL_KEYS {
            return;
        }
        self.refused_keys
            .drain(..self.refused_keys.len() - SEVERAL_KEYS);

        self.window(now).refused += 1;
        let window = *self.window(now);
        match &mut self.throttle {
            // The calls from before the last change say nothing of the rate since.
            Some(throttle) => throttle.double_if_due(now, |since| {
                since.refused += u32::from(called_at > since.start);
            }),
            None if window.is_throttled() => {
                let before = self.accepted.front().copied().unwrap_or(0);
                self.accepted.truncate(1);
                let rate = f64::from(window.accepted.max(before).max(1));
                self.throttle = Some(Throttle {
                    rate,
                    capacity: rate,
                    windows: 0,
                    calm_windows: 0,
                    // A service that allows no burst has not yet shown what it takes.
                    doubling: Some(Window::new(now)),
                });
            }
            None => {}
        }
    }

    #[inline]
    fn window(&mut self, now: Instant) -> &mut Window {
        if let Some(ended) = self.window.take_if(|window| now >= window.start + WINDOW) {
            self.end_window(ended, now);
        }
        self.window.get_or_insert(Window::new(now))
    }

    fn end_window(&mut self, window: Window, now: Instant) {
        self.accepted.push_front(window.accepted);
        // More than a trial explains: the service takes less than it did.
        let has_fallen = window.refused > window.accepted / 2;
        self.accepted.truncate(if has_fallen { 2 } else { WINDOWS });
        let Some(throttle) = &mut self.throttle else {
            return;
        };

        let was_needed = f64::from(window.accepted) >= throttle.rate / 2.0;
        throttle.calm_windows = match was_needed || window.is_throttled() {
            true => 0,
            false => throttle.calm_windows + 1,
        };
        if throttle.calm_windows == WINDOWS {
            self.throttle = None;
        } else if throttle.doubling.is_none() {
            let capacity = f64::from(self.accepted.iter().copied().fold(1, u32::max));
            let has_grown = capacity >= throttle.capacity * GROWTH;
            let was_trial = throttle.rate > throttle.capacity;
            let has_more = was_trial && has_grown && !window.is_overloaded();
            throttle.doubling = has_more.then(|| Window::new(now));
            throttle.windows += 1;
            throttle.capacity = capacity;
            throttle.rate = match has_grown || throttle.windows.is_multiple_of(WINDOWS) {
                true => capacity * TRIAL_FACTOR + 1.0,
                false => capacity,
            };
        }
    }
}

impl Throttle {
    fn double_if_due(&mut self, now: Instant, count: impl FnOnce(&mut Window)) {
        let Some(since) = &mut self.doubling else {
            return;
        };
        count(since);
        let elapsed = now - since.start;
        if elapsed < DOUBLING_INTERVAL {
            return;
        }
        if !since.is_overloaded() {
            if f64::from(since.accepted) >= self.rate * elapsed.as_secs_f64() / 2.0 {
                self.rate *= 2.0;
            }
            *since = Window::new(now);
        } else if since.refused as usize >= SEVERAL_KEYS {
            self.doubling = None;
        }
    }
}

impl Window {
    fn new(start: Instant) -> Self {
        Self {
            start,
            accepted: 0,
            refused: 0,
        }
    }

    fn is_overloaded(self) -> bool {
        self.refused > self.accepted / 3
    }

    fn is_throttled(self) -> bool {
        self.refused > self.accepted / 10
    }
}
