//! What the mock service can be told to do wrong.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{RecordId, lenient};

/// A set of faults. As a change, a field that is left out keeps its value.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Faults {
    /// The share of calls that fail with 408, 500, 502, 503 or a dropped connection.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::percent",
        serialize_with = "lenient::write_percent"
    )]
    pub percent_of_error: Option<f64>,
    /// How long an accepted call takes.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::millis"
    )]
    pub latency_ms: Option<u64>,
    /// How long a failed call takes. Unset, it follows `latency_ms`.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::millis"
    )]
    pub failure_latency_ms: Option<u64>,
    /// Every call gets 503 for this long from now; 0 ends an outage. Reads back as the time left.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::millis"
    )]
    pub outage_ms: Option<u64>,
    /// Records that always get 422. Replaces the list. A group's list adds to the one for all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poison: Option<Vec<RecordId>>,
    /// This many records become poison when their first call arrives.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::count"
    )]
    pub poison_next: Option<u32>,
    /// Each record's first N calls get 503.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::count"
    )]
    pub fail_first_attempts: Option<u32>,
    /// The share of calls that get 429 with `Retry-After`.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::percent",
        serialize_with = "lenient::write_percent"
    )]
    pub percent_throttled: Option<f64>,
    /// The value of that header; 1 if unset.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::count"
    )]
    pub retry_after_seconds: Option<u32>,
    /// The share of accepted calls that are never answered: delivered, but the caller times out.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::percent",
        serialize_with = "lenient::write_percent"
    )]
    pub percent_unanswered: Option<f64>,
}

/// Which calls wait, undecided, until they are released. The default holds every call.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hold {
    /// Only calls for these partitions, or for `records`.
    #[serde(deserialize_with = "lenient::partitions")]
    pub partitions: Vec<i32>,
    /// Only calls for these records, or for `partitions`.
    pub records: Vec<RecordId>,
    /// Only the next N calls that match.
    #[serde(
        skip_serializing_if = "Option::is_none",
        deserialize_with = "lenient::count"
    )]
    pub calls: Option<u32>,
}

/// A call that is waiting to be released.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HeldCall {
    pub group: String,
    /// `None` for a call without a usable `Idempotency-Key`.
    pub record: Option<RecordId>,
}

/// One change to the faults, for marking on a chart.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FaultChange {
    pub at_ms: i64,
    /// `None` for all groups.
    pub group: Option<String>,
    /// What was set; `None` for a reset.
    pub faults: Option<Faults>,
}

/// The answer of every `/faults` and `/holds` route.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FaultState {
    pub all: Faults,
    /// What differs for single groups.
    pub groups: BTreeMap<String, Faults>,
    pub held: Vec<HeldCall>,
    /// The latest changes, oldest first.
    pub changes: Vec<FaultChange>,
}

impl Faults {
    /// These faults, with `base` filling what they leave out.
    #[must_use]
    pub fn or(&self, base: &Faults) -> Faults {
        Faults {
            percent_of_error: self.percent_of_error.or(base.percent_of_error),
            latency_ms: self.latency_ms.or(base.latency_ms),
            failure_latency_ms: self.failure_latency_ms.or(base.failure_latency_ms),
            outage_ms: self.outage_ms.or(base.outage_ms),
            poison: self.poison.as_ref().or(base.poison.as_ref()).cloned(),
            poison_next: self.poison_next.or(base.poison_next),
            fail_first_attempts: self.fail_first_attempts.or(base.fail_first_attempts),
            percent_throttled: self.percent_throttled.or(base.percent_throttled),
            retry_after_seconds: self.retry_after_seconds.or(base.retry_after_seconds),
            percent_unanswered: self.percent_unanswered.or(base.percent_unanswered),
        }
    }

    /// These faults, less the ones that `other` sets.
    #[must_use]
    pub fn without(&self, other: &Faults) -> Faults {
        Faults {
            percent_of_error: self
                .percent_of_error
                .filter(|_| other.percent_of_error.is_none()),
            latency_ms: self.latency_ms.filter(|_| other.latency_ms.is_none()),
            failure_latency_ms: self
                .failure_latency_ms
                .filter(|_| other.failure_latency_ms.is_none()),
            outage_ms: self.outage_ms.filter(|_| other.outage_ms.is_none()),
            poison: self.poison.clone().filter(|_| other.poison.is_none()),
            poison_next: self.poison_next.filter(|_| other.poison_next.is_none()),
            fail_first_attempts: self
                .fail_first_attempts
                .filter(|_| other.fail_first_attempts.is_none()),
            percent_throttled: self
                .percent_throttled
                .filter(|_| other.percent_throttled.is_none()),
            retry_after_seconds: self
                .retry_after_seconds
                .filter(|_| other.retry_after_seconds.is_none()),
            percent_unanswered: self
                .percent_unanswered
                .filter(|_| other.percent_unanswered.is_none()),
        }
    }
}

impl FaultState {
    /// The faults that a group's calls meet; `None` asks for those of all groups.
    pub fn of(&self, group: Option<&str>) -> Faults {
        let Some(own) = group.and_then(|group| self.groups.get(group)) else {
            return self.all.clone();
        };
        let lists = self.all.poison.iter().chain(&own.poison);
        Faults {
            poison: Some(lists.flatten().copied().collect()),
            ..own.or(&self.all)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_people_write_them() {
        let text = r#"{"percent_of_error": " 75 % ", "latency_ms": "2S", "outage_ms": "500",
                       "poison": [{"partition": "1", "offset": 7}], "poison_next": 2}"#;
        let expected = Faults {
            percent_of_error: Some(75.0),
            latency_ms: Some(2000),
            outage_ms: Some(500),
            poison: Some(vec![RecordId::new(1, 7)]),
            poison_next: Some(2),
            ..Faults::default()
        };
        assert_eq!(serde_json::from_str::<Faults>(text).unwrap(), expected);
    }

    #[test]
    fn a_holds_partitions_are_read_like_any_other() {
        let read = |text| serde_json::from_str::<Hold>(text).map(|hold| hold.partitions);
        assert_eq!(read(r#"{"partitions": ["1", 2]}"#).unwrap(), [1, 2]);
        assert!(read(r#"{"partitions": [-1]}"#).is_err());
    }

    #[test]
    fn half_a_percent_reads_back() {
        let faults = Faults {
            percent_of_error: Some(0.5),
            ..Faults::default()
        };
        let text = serde_json::to_string(&faults).unwrap();
        assert_eq!(serde_json::from_str::<Faults>(&text).unwrap(), faults);
    }

    #[test]
    fn a_bad_value_is_refused_with_what_is_allowed() {
        for (text, message) in [
            (r#"{"percent_of_error": 101}"#, "0 to 100"),
            (r#"{"latency_ms": -1}"#, "milliseconds"),
            (
                r#"{"poison": [{"partition": -1, "offset": 0}]}"#,
                "whole number",
            ),
            (r#"{"latency": 5}"#, "unknown field `latency`"),
        ] {
            let error = serde_json::from_str::<Faults>(text)
                .unwrap_err()
                .to_string();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
