//! The wait that a refusal asks for.

use std::time::{Duration, SystemTime};

use common::service::CallError;
use hyper::header::RETRY_AFTER;

/// The record's key and the commit wait with it. Some services send a time since 1970 by mistake.
pub(crate) const LONGEST: Duration = Duration::from_secs(60 * 60);

pub(crate) fn of(error: &CallError) -> Option<Duration> {
    let CallError::Refused(answer) = error else {
        return None;
    };
    parse(answer.headers.get(RETRY_AFTER)?.to_str().ok()?)
}

/// `Retry-After` holds seconds or a date.
fn parse(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let waits = ["3", "Sun, 06 Nov 1994 08:49:37 GMT", "soon"].map(parse);
        assert_eq!(
            waits,
            [Some(Duration::from_secs(3)), Some(Duration::ZERO), None]
        );
    }
}
