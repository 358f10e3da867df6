//! The sum to do before retrying inside a poll loop.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::consumer_settings::ConsumerSettings;
use crate::service::Service;
use crate::settings::Retries;
use crate::time::Short;

/// The worst case as a lesson states it with each call, for the page: no broker tells these.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PollBudget {
    pub records: u32,
    /// For each record.
    pub calls: u32,
    pub call_ms: u64,
    /// All calls of one poll, with the waits between them.
    pub worst_ms: u64,
    pub max_poll_interval_ms: u64,
}

impl PollBudget {
    pub fn is_safe(&self) -> bool {
        self.worst_ms < self.max_poll_interval_ms
    }
}

/// What can pass between two polls when every call fails.
struct Budget {
    records: u32,
    retries: Retries,
    call: Duration,
    wait_after_failure: Duration,
    backoff: Duration,
    max_poll_interval: Duration,
}

impl Budget {
    /// records per poll × ((retries + 1) × call time + waits). Each time is at most a day.
    fn worst_case(&self, calls: u32) -> Duration {
        (self.call * calls + self.waits(calls)).saturating_mul(self.records)
    }

    fn waits(&self, calls: u32) -> Duration {
        self.wait_after_failure * calls + self.backoff * (calls - 1)
    }

    /// `None` if the retries have no end.
    fn stated(&self) -> Option<PollBudget> {
        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        self.retries.calls().map(|calls| PollBudget {
            records: self.records,
            calls,
            call_ms: millis(self.call),
            worst_ms: millis(self.worst_case(calls)),
            max_poll_interval_ms: millis(self.max_poll_interval),
        })
    }

    fn is_safe(&self) -> bool {
        self.stated().is_some_and(|budget| budget.is_safe())
    }

    fn sum(&self) -> String {
        let Some(calls) = self.retries.calls() else {
            return "a record is retried without end".to_owned();
        };
        let plural = if calls == 1 { "" } else { "s" };
        let mut sum = format!("{calls} call{plural} × {}", Short(self.call));
        if !self.waits(calls).is_zero() {
            sum = format!("{sum} + {} of waits", Short(self.waits(calls)));
        }
        let total = Short(self.worst_case(calls));
        match self.records {
            1 => format!("a record can take {sum} = {total}"),
            records => format!("a poll can take {records} records × ({sum}) = {total}"),
        }
    }

    fn safe_retries(&self) -> String {
        let room = self.max_poll_interval.saturating_sub(self.worst_case(1));
        let per_retry = (self.call + self.wait_after_failure + self.backoff) * self.records;
        match (room.as_nanos(), per_retry.as_nanos()) {
            (0, _) => "not even 0 retries are safe".to_owned(),
            (_, 0) => "calls take no time, so any limit is safe".to_owned(),
            (room, per_retry) => format!("at most {} retries are safe", (room - 1) / per_retry),
        }
    }
}

/// Logs the worst case of a loop that retries between two polls, against the poll interval, and
/// has each call state it.
pub fn announce_poll_budget(settings: &ConsumerSettings, service: &mut Service) {
    let budget = Budget {
        records: settings.max_poll_records as u32,
        retries: settings.retries,
        call: service.longest_call(),
        wait_after_failure: service.wait_after_failure,
        backoff: settings.retry_backoff,
        max_poll_interval: settings.max_poll_interval,
    };
    service.endpoint.poll_budget = (budget.stated()).and_then(|it| serde_json::to_string(&it).ok());
    let (sum, safe) = (budget.sum(), budget.safe_retries());
    let limit = Short(budget.max_poll_interval);
    if budget.is_safe() {
        info!(
            event = "poll_budget",
            "{sum}, within max.poll.interval.ms of {limit} ({safe})"
        );
        info!(
            event = "advice",
            "no eviction, but a record that fails every call is lost: to keep it, pause and resume as infinite-retries-consumer does"
        );
    } else {
        warn!(
            event = "poll_budget",
            "{sum}, but max.poll.interval.ms is {limit}: expect eviction ({safe})"
        );
        info!(
            event = "advice",
            "a longer interval or fewer retries end the evictions, but then each failing record is lost instead: pause and resume as infinite-retries-consumer does"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shipped() -> Budget {
        Budget {
            records: 1,
            retries: Retries::AtMost(20),
            call: Duration::from_secs(4),
            wait_after_failure: Duration::ZERO,
            backoff: Duration::ZERO,
            max_poll_interval: Duration::from_secs(60),
        }
    }

    #[test]
    fn the_shipped_numbers_overrun_and_reaching_the_limit_is_not_safe() {
        assert_eq!(shipped().sum(), "a record can take 21 calls × 4s = 84s");
        assert_eq!(shipped().safe_retries(), "at most 13 retries are safe");
        let is_safe = |retries| {
            Budget {
                retries,
                ..shipped()
            }
            .is_safe()
        };
        assert_eq!(
            [Retries::AtMost(13), Retries::AtMost(14), Retries::Endless].map(is_safe),
            [true, false, false]
        );
    }

    #[test]
    fn the_largest_settings_do_not_overflow() {
        let day = Duration::from_secs(86_400);
        let budget = Budget {
            records: 100_000,
            retries: Retries::AtMost(i32::MAX as u32),
            call: day,
            wait_after_failure: day,
            backoff: day,
            max_poll_interval: day,
        };
        assert!(!budget.is_safe() && budget.sum().contains("2147483648 calls"));
        assert_eq!(budget.safe_retries(), "not even 0 retries are safe");
    }

    #[test]
    fn records_per_poll_and_waits_count() {
        let second = Duration::from_secs(1);
        let budget = Budget {
            records: 3,
            retries: Retries::AtMost(2),
            wait_after_failure: second,
            backoff: second,
            ..shipped()
        };
        assert_eq!(
            budget.sum(),
            "a poll can take 3 records × (3 calls × 4s + 5s of waits) = 51s"
        );
        assert_eq!(budget.safe_retries(), "at most 2 retries are safe");
        assert_eq!(
            Budget {
                records: 15,
                ..shipped()
            }
            .safe_retries(),
            "not even 0 retries are safe"
        );
    }
}
