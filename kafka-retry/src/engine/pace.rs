//! Spaces calls out: to the user's limit, and to the rate that a throttling service takes.
//!
//! That rate is the most that the service accepted in one of the last seconds, and now and then
//! a higher one is tried. Cutting it at each refusal would drive it to zero on a service that
//! sheds some share of its calls at any rate.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(1);
/// How many windows the rate is taken from. Once in as many, a higher one is tried.
const WINDOWS: usize = 6;
const HIGHER: f64 = 1.3;
/// The higher rate has worked if so much more was accepted.
const GROWTH: f64 = 1.07;
/// From then on, the rate doubles this often until the service is overloaded.
const DOUBLING_INTERVAL: Duration = Duration::from_millis(250);
/// What is refused at this part of the accepted rate is shed, whatever the rate.
const LOWER: f64 = 0.85;
const ENOUGH_ANSWERS: u32 = 10;
/// A service that refuses more than this is not shedding load, but asking for a halt.
const MOST_SHED: f64 = 0.6;
/// After so many refusals in a row the quota is used up, and only probes are sent.
const REFUSALS_TO_HALT: u32 = 16;
const HALTED_RATE: f64 = 5.0;
/// Refusals are about the whole consumer if they hit so many keys within so long.
const SEVERAL_KEYS: usize = 3;
const SEVERAL_KEYS_WITHIN: Duration = Duration::from_secs(5);
/// While so many untried records in a row get through, a refused retry is about its key.
const UNTRIED_IN_A_ROW: u32 = 8;
/// Calls that a late timer has missed are made up for, this far back.
const TIMER_SLACK: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Pace {
    limit: Option<f64>,
    /// When the limit allows the next call, and when the throttle does.
    next_call: [Option<Instant>; 2],
    window: Option<Window>,
    window_end: Option<Instant>,
    /// The calls accepted in the latest windows, newest first.
    accepted: VecDeque<u32>,
    /// The last few keys that were refused, newest last.
    refused_keys: VecDeque<(u64, Instant)>,
    refused_in_a_row: u32,
    untried_accepted_in_a_row: u32,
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
    phase: Phase,
    /// What the service was last seen to take.
    capacity: f64,
    /// The share of calls that it refuses at any rate.
    shed: f64,
    /// Windows in a row in which the rate was not needed.
    calm_windows: usize,
}

#[derive(Clone, Copy)]
enum Phase {
    /// With the answers since the last doubling.
    Doubling(Window),
    /// With the answers at that rate, and the share that was refused before.
    Lower(Window, f64),
    Steady {
        windows_left: usize,
    },
    Higher,
}

impl Pace {
    pub(super) fn new(limit: Option<f64>) -> Self {
        Self {
            limit,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn next_call(&self) -> Option<Instant> {
        self.next_call[0].max(self.next_call[1])
    }

    /// The calls a second that throttling has slowed the consumer to.
    pub(super) fn throttled_rate(&self) -> Option<f64> {
        let rate = self.throttle.as_ref()?.rate;
        Some(match self.refused_in_a_row >= REFUSALS_TO_HALT {
            true => rate.min(HALTED_RATE),
            false => rate,
        })
    }

    #[inline]
    pub(super) fn called(&mut self, now: Instant) {
        let rates = [self.limit, self.throttled_rate()];
        for (next_call, rate) in self.next_call.iter_mut().zip(rates) {
            *next_call = rate.map(|rate| {
                let missed = (now - next_call.unwrap_or(now)).min(TIMER_SLACK);
                now + Duration::from_secs_f64(rate.recip()) - missed
            });
        }
    }

    /// Notes any answer but a refusal.
    #[inline]
    pub(super) fn accepted(&mut self, is_retry: bool, now: Instant) {
        self.window(now).accepted += 1;
        if !is_retry {
            self.untried_accepted_in_a_row = self.untried_accepted_in_a_row.saturating_add(1);
        }
        if std::mem::take(&mut self.refused_in_a_row) >= REFUSALS_TO_HALT {
            self.next_call[1] = None;
        }
        if let Some(throttle) = &mut self.throttle {
            throttle.double_if_due(now, |since| since.accepted += 1);
        }
    }

    pub(super) fn refused(&mut self, key: u64, is_retry: bool, called_at: Instant, now: Instant) {
        if is_retry && self.untried_accepted_in_a_row >= UNTRIED_IN_A_ROW {
            // That call must not take another's turn, but there may be no more such than successes.
            self.untried_accepted_in_a_row -= 1;
            self.next_call[1] = None;
            return;
        }
        self.untried_accepted_in_a_row *= u32::from(is_retry);
        let is_other =
            |(other, at): &(u64, Instant)| *other != key && now - *at < SEVERAL_KEYS_WITHIN;
        self.refused_keys.retain(is_other);
        self.refused_keys.push_back((key, now));
        let Some(surplus) = self.refused_keys.len().checked_sub(SEVERAL_KEYS) else {
            return;
        };
        self.refused_keys.drain(..surplus);

        self.refused_in_a_row = self.refused_in_a_row.saturating_add(1);
        self.window(now).refused += 1;
        let window = *self.window(now);
        match &mut self.throttle {
            // The calls from before the last change say nothing of the rate since.
            Some(throttle) => throttle.double_if_due(now, |since| {
                since.refused += u32::from(called_at > since.start);
            }),
            None if window.refused_share() > 0.1 => {
                self.accepted.truncate(1);
                let rate = f64::from(
                    self.accepted
                        .iter()
                        .fold(window.accepted.max(1), |a, b| a.max(*b)),
                );
                self.throttle = Some(Throttle {
                    // A service that allows no burst has not yet shown what it takes.
                    rate: rate.max(f64::from(ENOUGH_ANSWERS)),
                    phase: Phase::Doubling(Window::new(now)),
                    capacity: rate,
                    shed: 0.0,
                    calm_windows: 0,
                });
            }
            None => {}
        }
    }

    #[inline]
    fn window(&mut self, now: Instant) -> &mut Window {
        if self.window_end <= Some(now) {
            self.window_end = Some(now + WINDOW);
            if let Some(ended) = self.window.take() {
                self.end_window(ended, now);
            }
        }
        self.window.get_or_insert(Window::new(now))
    }

    fn end_window(&mut self, window: Window, now: Instant) {
        // While a quota is used up, nothing shows of the rate.
        if window.accepted == 0 && self.refused_in_a_row >= REFUSALS_TO_HALT {
            return;
        }
        let shed = self.throttle.as_ref().map_or(0.0, |throttle| throttle.shed);
        // More than a higher rate explains: the service takes less than it did.
        let has_fallen = window.excess_share(shed) > 1.0 / 3.0;
        self.accepted.push_front(window.accepted);
        self.accepted.truncate(if has_fallen { 2 } else { WINDOWS });
        let capacity = f64::from(self.accepted.iter().copied().fold(1, u32::max));
        if let Some(throttle) = &mut self.throttle {
            throttle.end_window(window, capacity, now);
        }
        self.throttle
            .take_if(|throttle| throttle.calm_windows == WINDOWS);
    }
}

impl Throttle {
    fn double_if_due(&mut self, now: Instant, count: impl FnOnce(&mut Window)) {
        let Phase::Doubling(since) = &mut self.phase else {
            return;
        };
        count(since);
        let elapsed = now - since.start;
        if elapsed < DOUBLING_INTERVAL {
            return;
        }
        if since.excess_share(self.shed) <= 0.25 {
            let (answers, allowed) = (
                since.accepted + since.refused,
                self.rate * elapsed.as_secs_f64(),
            );
            if f64::from(answers) < allowed / 2.0 {
                *since = Window::new(now);
            } else if answers >= ENOUGH_ANSWERS / 2 {
                (self.rate, *since) = (self.rate * 2.0, Window::new(now));
            }
        } else if since.refused as usize >= SEVERAL_KEYS {
            let accepted = f64::from(since.accepted) / elapsed.as_secs_f64();
            self.rate = accepted.max(self.capacity) / (1.0 - self.shed);
            self.phase = Phase::Steady { windows_left: 0 };
        }
    }

    fn end_window(&mut self, window: Window, capacity: f64, now: Instant) {
        let was_needed =
            f64::from(window.accepted) >= self.rate / 2.0 || window.refused_share() > 0.1;
        self.calm_windows = if was_needed { 0 } else { self.calm_windows + 1 };
        let has_grown = capacity >= std::mem::replace(&mut self.capacity, capacity) * GROWTH;
        let steady = Phase::Steady {
            windows_left: WINDOWS - 2,
        };
        self.phase = match self.phase {
            Phase::Doubling(_) => return,
            Phase::Lower(mut since, before) => {
                (since.accepted, since.refused) = (
                    since.accepted + window.accepted,
                    since.refused + window.refused,
                );
                if since.accepted + since.refused < ENOUGH_ANSWERS {
                    self.phase = Phase::Lower(since, before);
                    return;
                }
                let share = since.refused_share();
                // At a limit, a rate below it is hardly refused at all.
                let is_shed = share > before / 2.0 && share.min(before) <= MOST_SHED;
                self.shed = if is_shed {
                    share.midpoint(before).min(MOST_SHED)
                } else {
                    0.0
                };
                if is_shed { Phase::Higher } else { steady }
            }
            Phase::Steady { windows_left: 0 } if window.refused_share() > 0.1 => {
                Phase::Lower(Window::new(now), window.refused_share())
            }
            Phase::Steady { windows_left: 0 } => {
                self.shed = self.shed.min(window.refused_share());
                Phase::Higher
            }
            Phase::Steady { windows_left } => Phase::Steady {
                windows_left: windows_left - 1,
            },
            Phase::Higher if has_grown && window.excess_share(self.shed) <= 0.25 => {
                Phase::Doubling(Window::new(now))
            }
            Phase::Higher => steady,
        };
        self.rate = match self.phase {
            Phase::Lower(..) => f64::from(window.accepted.max(1)) * LOWER,
            Phase::Steady { .. } => capacity / (1.0 - self.shed),
            Phase::Higher | Phase::Doubling(_) => (capacity * HIGHER + 1.0) / (1.0 - self.shed),
        };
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

    fn refused_share(self) -> f64 {
        f64::from(self.refused) / f64::from(self.accepted + self.refused).max(1.0)
    }

    /// The share that was refused of the calls that were not shed.
    fn excess_share(self, shed: f64) -> f64 {
        (self.refused_share() - shed) / (1.0 - shed)
    }
}
