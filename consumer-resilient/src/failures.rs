//! Tells the library whose fault a failed call is.

use std::str::FromStr;

use common::service::CallError;
use common::settings::clean;
use kafka_retry::Failure;

pub(crate) fn whose_fault(error: CallError, unavailable_on: &UnavailableOn) -> Failure {
    let (status, retry_after) = match error {
        CallError::Refused {
            status,
            retry_after,
        } => (Some(status.as_u16()), retry_after),
        _ => (None, None),
    };
    let is_connection = matches!(
        error,
        CallError::Unreachable(_) | CallError::Disconnected(_)
    );
    let failure = match status {
        Some(status) if unavailable_on.statuses.contains(&status) => Failure::unavailable(error),
        None if is_connection && unavailable_on.connection => Failure::unavailable(error),
        // These say that the record is wrong, not that the service is unwell.
        Some(400 | 413 | 415 | 422) => Failure::permanent(error),
        Some(429) => Failure::throttled(error),
        _ => Failure::retry(error),
    };
    failure.with_delay(retry_after)
}

/// `UNAVAILABLE_ON`: the failures that mean that the service is away.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct UnavailableOn {
    connection: bool,
    statuses: Vec<u16>,
}

impl FromStr for UnavailableOn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, mut parsed) = (clean(text).to_lowercase(), Self::default());
        for word in text.split([',', ' ']).filter(|word| !word.is_empty()) {
            match (word, word.parse()) {
                ("none", _) if text == "none" => {}
                ("connection", _) => parsed.connection = true,
                (_, Ok(status @ 300..600)) => parsed.statuses.push(status),
                _ => return Err("expected none, or a list such as connection,502,503,504"),
            }
        }
        Ok(parsed)
    }
}

common::deserialize_from_str!([] UnavailableOn);

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn refused(status: u16) -> CallError {
        CallError::Refused {
            status: status.try_into().unwrap(),
            retry_after: Some(Duration::from_secs(7)),
        }
    }

    #[test]
    fn the_setting_decides_what_is_unavailable() {
        for (text, expected) in [
            ("Connection, 503", [true, false, true]),
            ("NONE", [false; 3]),
        ] {
            let errors = [
                refused(503),
                refused(502),
                CallError::Unreachable(String::new()),
            ];
            let failures = errors.map(|error| whose_fault(error, &text.parse().unwrap()));
            assert_eq!(failures[0].delay(), Some(Duration::from_secs(7)));
            assert_eq!(failures.map(|failure| failure.is_unavailable()), expected);
        }
        assert!(whose_fault(refused(429), &UnavailableOn::default()).is_throttled());
        for text in ["5xx", "200", "none,503"] {
            assert!(text.parse::<UnavailableOn>().is_err(), "{text}");
        }
    }
}
