//! The lengths that follow from the poll interval of the user's program. `${2 * session}` in a
//! timeline is a product of numbers and of these.

use std::time::Duration;

use anyhow::{Context, Result};
use broker::{Cluster, shortest_session};

#[derive(Clone, Copy)]
pub struct Timing {
    pub poll_interval: Duration,
    pub session: Duration,
    pub(crate) call_timeout: Duration,
}

impl Timing {
    pub fn new(poll_interval: Duration, cluster: Option<&Cluster>) -> Self {
        Self {
            poll_interval,
            session: (poll_interval.min(Duration::from_secs(6))).max(shortest_session(cluster)),
            // One call always fits between two polls. It can also outlast the usual 5 s auto-commit.
            call_timeout: poll_interval.mul_f64(0.7).min(Duration::from_secs(7)),
        }
    }

    /// Times are in milliseconds.
    fn length(self, name: &str) -> Result<f64> {
        let [poll_interval, session, call_timeout] =
            [self.poll_interval, self.session, self.call_timeout].map(|it| it.as_millis() as f64);
        let slow_call = (call_timeout / 2.0).min(1000.0);
        Ok(match name.trim() {
            "poll_interval" => poll_interval,
            "session" => session,
            "call_timeout" => call_timeout,
            "slow_call" => slow_call,
            "slow_failure" => (poll_interval / 10.0).min(call_timeout / 2.0),
            // Enough to overrun the poll interval if one poll takes even half of them.
            "slow_records" => (2.0 * poll_interval / slow_call).floor() + 4.0,
            other => other.parse().context(format!("no length is {other:?}"))?,
        })
    }

    pub(super) fn fill_in(self, text: &str) -> Result<String> {
        let Some((before, rest)) = text.split_once("${") else {
            return Ok(text.to_owned());
        };
        let (factors, after) = rest.split_once('}').context("a ${ has no }")?;
        let lengths = factors.split('*').map(|name| self.length(name));
        let product = lengths.product::<Result<f64>>()? as u64;
        Ok(format!("{before}{product}{}", self.fill_in(after)?))
    }
}
