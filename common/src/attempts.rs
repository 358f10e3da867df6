//! Counting the calls for one record, and telling the log how they went.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use rdkafka::Message;
use tracing::{info, warn};

use crate::service::Failure;
use crate::settings::{Count, clean};
use crate::time::{Short, Timer};

/// `KAFKA_NUMBER_RETRY`: how often a failed call is repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retries {
    /// So many retries after the first call.
    AtMost(u32),
    /// Written `-1`.
    Endless,
}

impl Retries {
    /// The most calls that one record gets.
    pub fn calls(self) -> Option<u32> {
        match self {
            Self::AtMost(retries) => Some(retries + 1),
            Self::Endless => None,
        }
    }
}

impl FromStr for Retries {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MOST: u64 = i32::MAX as u64;
        match text.parse::<Count<0, MOST>>() {
            Ok(retries) => Ok(Self::AtMost(retries.0 as u32)),
            Err(_) if clean(text) == "-1" => Ok(Self::Endless),
            Err(_) => Err(
                "expected 0 (no retry), -1 (without end) or a number of retries up to 2147483647",
            ),
        }
    }
}

crate::deserialize_from_str!([] Retries);

/// The calls made so far for one record.
#[derive(Debug)]
pub struct Attempts {
    partition: i32,
    offset: i64,
    made: u64,
    retries: Retries,
    reminder: Timer,
}

impl Attempts {
    /// Beyond this many, failures are logged every few seconds, so that an outage is no flood.
    const LOGGED_ONE_BY_ONE: u64 = 25;

    pub fn new(record: &impl Message, retries: Retries) -> Self {
        let reminder = Timer::now_and_every(Duration::from_secs(5));
        Self {
            partition: record.partition(),
            offset: record.offset(),
            made: 0,
            retries,
            reminder,
        }
    }

    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// Counts the call that is about to be made.
    pub fn count(&mut self) {
        self.made += 1;
    }

    pub fn any_left(&self) -> bool {
        self.retries
            .calls()
            .is_none_or(|calls| self.made < u64::from(calls))
    }

    pub fn log_delivered(&self) {
        info!(event = "delivered", partition = self.partition, offset = self.offset, attempt = %self, "delivered");
    }

    /// `next` says how the consumer goes on, such as "retrying".
    pub fn log_failed(&mut self, next: &str, failure: &Failure, since_poll: Option<Duration>) {
        if self.made <= Self::LOGGED_ONE_BY_ONE || self.reminder.is_due() {
            warn!(
                event = "call_failed", partition = self.partition, offset = self.offset, attempt = %self,
                since_poll = since_poll.map(|time| display(Short(time))),
                error = failure.to_string(), "call failed, {next}"
            );
        }
    }

    /// An evicted member cannot commit its skip, so that record is not lost: it comes again.
    pub fn log_skipped(&self, failure: &Failure, is_evicted: bool) {
        let (event, message) = match is_evicted {
            false => ("lost", "skipped: LOST once committed"),
            true => ("gave_up", "gave up, after the eviction"),
        };
        warn!(
            event, partition = self.partition, offset = self.offset, attempt = %self,
            error = failure.to_string(), "{message}"
        );
    }
}

impl fmt::Display for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.retries.calls() {
            Some(calls) => write!(f, "{}/{calls}", self.made),
            None => write!(f, "{}", self.made),
        }
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::Timestamp;
    use rdkafka::message::OwnedMessage;

    use super::*;

    #[test]
    fn n_retries_are_n_plus_one_calls() {
        let record = OwnedMessage::new(None, None, "t".into(), Timestamp::NotAvailable, 0, 0, None);
        let calls = ["0", "20", "'-1'"].map(|retries| {
            let mut attempts = Attempts::new(&record, retries.parse().unwrap());
            while attempts.any_left() && attempts.made < 1000 {
                attempts.count();
            }
            attempts.to_string()
        });
        assert_eq!(calls, ["1/1", "21/21", "1000"]);
        assert!("-2".parse::<Retries>().is_err());
    }
}
