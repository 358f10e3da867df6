//! What the mock service can be told to do wrong.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{RecordId, lenient};

/// Declares [`Faults`], so that what treats all faults alike cannot leave a new one out.
macro_rules! faults {
    ($($(#[$attribute:meta])* $name:ident: $type:ty,)*) => {
        /// A set of faults. As a change, a field that is left out keeps its value.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Faults {$(
            $(#[$attribute])*
            #[serde(skip_serializing_if = "Option::is_none")]
            pub $name: Option<$type>,
        )*}

        impl Faults {
            /// These faults, with `base` filling what they leave out.
            #[must_use]
            pub fn or(&self, base: &Self) -> Self {
                Self { $($name: self.$name.as_ref().or(base.$name.as_ref()).cloned()),* }
            }

            /// These faults, less the ones that `other` sets.
            #[must_use]
            pub fn without(&self, other: &Self) -> Self {
                Self { $($name: self.$name.as_ref().filter(|_| other.$name.is_none()).cloned()),* }
            }
        }
    };
}

faults! {
    /// The share of calls that fail with 408, 500, 502, 503 or a dropped connection.
    #[serde(with = "lenient::percent")]
    percent_of_error: f64,
    /// How long an accepted call takes.
    #[serde(deserialize_with = "lenient::millis")]
    latency_ms: u64,
    /// How long a failed call takes. Unset, it follows `latency_ms`.
    #[serde(deserialize_with = "lenient::millis")]
    failure_latency_ms: u64,
    /// Every call fails for this long from now; 0 ends an outage. Reads back as the time left.
    #[serde(deserialize_with = "lenient::millis")]
    outage_ms: u64,
    /// The status of those calls; 503 if unset.
    #[serde(deserialize_with = "lenient::status")]
    outage_status: u16,
    /// Records that always get 422. Replaces the list. A group's list adds to the one for all.
    poison: Vec<RecordId>,
    /// This many records become poison when their first call arrives.
    #[serde(deserialize_with = "lenient::count")]
    poison_next: u32,
    /// Records that always get `failing_status`. Replaces the list.
    failing: Vec<RecordRange>,
    /// The same for every record whose `X-Record-Key` is one of these.
    failing_keys: Vec<String>,
    /// 500 if unset.
    #[serde(deserialize_with = "lenient::status")]
    failing_status: u16,
    /// Each record's first N calls get 503.
    #[serde(deserialize_with = "lenient::count")]
    fail_first_attempts: u32,
    /// A group's calls beyond so many in any one second get 429 with `Retry-After`; 0 is no limit.
    #[serde(deserialize_with = "lenient::count")]
    calls_per_second: u32,
    /// The share of calls that get 429 with `Retry-After`, whatever their rate.
    #[serde(with = "lenient::percent")]
    percent_throttled: f64,
    /// The value of that header; 1 if unset.
    #[serde(deserialize_with = "lenient::count")]
    retry_after_seconds: u32,
    /// The share of accepted calls that are never answered: delivered, but the caller times out.
    #[serde(with = "lenient::percent")]
    percent_unanswered: f64,
}

/// `count` records of a partition, from `offset` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordRange {
    #[serde(deserialize_with = "lenient::partition")]
    pub partition: i32,
    #[serde(deserialize_with = "lenient::offset")]
    pub offset: i64,
    /// 1 if unset.
    #[serde(default, deserialize_with = "lenient::count")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u32>,
}

impl RecordRange {
    pub fn contains(&self, record: RecordId) -> bool {
        record.partition == self.partition
            && record.offset >= self.offset
            && record.offset - self.offset < self.count.unwrap_or(1).into()
    }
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
    /// When the service last started, with the faults of its variables.
    #[serde(default)]
    pub started_at_ms: i64,
}

impl Faults {
    /// A group's own faults over those of `all` groups. Its poison adds to theirs.
    pub(crate) fn over(&self, all: &Self) -> Self {
        let lists = all.poison.iter().chain(&self.poison);
        let poison = Some(lists.flatten().copied().collect());
        Self {
            poison,
            ..self.or(all)
        }
    }
}

impl FaultState {
    /// The faults that a group's calls meet; `None` asks for those of all groups.
    pub fn of(&self, group: Option<&str>) -> Faults {
        let own = group.and_then(|group| self.groups.get(group));
        own.map_or_else(|| self.all.clone(), |own| own.over(&self.all))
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
            (r#"{"outage_status": 200}"#, "400 to 599"),
            (r#"{"latency": 5}"#, "unknown field `latency`"),
        ] {
            let error = serde_json::from_str::<Faults>(text)
                .unwrap_err()
                .to_string();
            assert!(error.contains(message), "{text}: {error}");
        }
    }
}
