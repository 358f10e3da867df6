//! Counting the calls for one record, and telling the log how they went.

use std::fmt;
use std::time::Duration;

use rdkafka::Message;
use tracing::{info, warn};

use crate::service::CallError;
use crate::settings::Retries;
use crate::time::{Short, Timer};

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
    pub fn log_failed(&mut self, next: &str, failure: &CallError, since_poll: Option<Duration>) {
        if self.made <= Self::LOGGED_ONE_BY_ONE || self.reminder.is_due() {
            warn!(
                event = "call_failed", partition = self.partition, offset = self.offset, attempt = %self,
                since_poll = since_poll.map(|time| display(Short(time))),
                error = failure.to_string(), "call failed, {next}"
            );
        }
    }

    /// An evicted member cannot commit its skip, so that record is not lost: it comes again.
    pub fn log_skipped(&self, failure: &CallError, is_evicted: bool) {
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
