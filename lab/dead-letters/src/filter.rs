//! Which records the user means.

use std::ops::Range;
use std::time::UNIX_EPOCH;

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use cluster::TopicName;
use cluster::{RecordId, now_ms};

use crate::record::DeadLetter;
use crate::text::visible;

// An empty value is refused: it is a shell variable that was not set, and could match everything.
#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Filters (a record must pass all)")]
pub struct Filter {
    /// It failed in this consumer group
    #[arg(long, value_parser = NonEmpty::new())]
    group: Option<String>,
    /// It came from this topic
    #[arg(long, value_name = "TOPIC")]
    original_topic: Option<TopicName>,
    /// Its error's class or message has this text, in any case; * stands for anything
    #[arg(long, value_name = "TEXT", value_parser = NonEmpty::new())]
    error: Option<String>,
    /// Its key is exactly this, as `show` prints it
    #[arg(long, value_parser = NonEmpty::new())]
    key: Option<String>,
    /// Its timestamp is this or later: an age such as 2h, or 2026-03-01T14:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<i64>,
    /// Its timestamp is before this
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<i64>,
    /// It is this record of the dead-letter topic; may be repeated
    #[arg(long = "record", value_name = "PARTITION@OFFSET", value_parser = parse_record)]
    pub records: Vec<RecordId>,
}

impl Filter {
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    /// The offsets that are worth reading.
    pub(crate) fn offsets_in(&self, partition: i32) -> Range<i64> {
        if self.records.is_empty() {
            return 0..i64::MAX;
        }
        let here = self.records.iter().filter(|id| id.partition == partition);
        let named = here.map(|id| id.offset);
        let ends = named.clone().min().zip(named.max());
        ends.map_or(0..0, |(first, last)| first..last.saturating_add(1))
    }

    pub(crate) fn passes(&self, record: &DeadLetter<'_>) -> bool {
        let is_from = |topic: &TopicName| {
            (record.origin).is_some_and(|origin| origin.topic == topic.0.as_bytes())
        };
        let has_key = |wanted: &String| {
            (record.key).is_some_and(|key| visible(key) == visible(wanted.as_bytes()))
        };
        let has_error = |pattern: &String| {
            let failure = record.failure;
            let [class, cause, message] = [failure.class, record.error_class(), failure.message]
                .map(|part| visible(part.unwrap_or_default()));
            has_pattern(&format!("{class} {cause}: {message}"), pattern)
        };
        let at = record.timestamp_ms;
        (self.records.is_empty() || self.records.contains(&record.id))
            && (self.since).is_none_or(|since| at.is_some_and(|at| at >= since))
            && (self.until).is_none_or(|until| at.is_some_and(|at| at < until))
            && self.original_topic.as_ref().is_none_or(is_from)
            && (self.group.is_none() || self.group == record.group())
            && self.key.as_ref().is_none_or(has_key)
            && self.error.as_ref().is_none_or(has_error)
    }
}

/// `…` is a wildcard too, so that an error can be pasted as `list` prints it.
fn has_pattern(text: &str, pattern: &str) -> bool {
    let (text, pattern) = (
        text.to_lowercase(),
        visible(pattern.as_bytes()).to_lowercase(),
    );
    let mut parts = pattern.split(['*', '…']);
    let rest = parts.try_fold(&*text, |rest, part| Some(rest.split_once(part)?.1));
    rest.is_some()
}

fn parse_time(text: &str) -> Result<i64, &'static str> {
    let text = text.trim();
    let millis = |it: std::time::Duration| i64::try_from(it.as_millis()).unwrap_or(i64::MAX);
    if let Ok(age) = humantime::parse_duration(&text.to_lowercase()) {
        if text
            .split(|it: char| !it.is_alphabetic())
            .any(|unit| unit == "M")
        {
            return Err("M may be minutes or months: write 90m or 90months");
        }
        return Ok(now_ms() - millis(age));
    }
    let upper = text.to_uppercase();
    // A day alone, or a time without its seconds.
    let times = ["", "T00:00:00", ":00"].map(|rest| format!("{upper}{rest}"));
    let time = (times.iter()).find_map(|time| humantime::parse_rfc3339_weak(time).ok());
    // After a fraction of a second, humantime ignores a zone where it should refuse it.
    let time = time.filter(|_| !text.trim_end_matches("+00:00").contains('+'));
    let since_1970 = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    since_1970
        .map(millis)
        .ok_or("expected an age such as 90m or 2d, or a time in UTC such as 2026-03-01T14:00:00Z")
}

pub fn parse_record(text: &str) -> Result<RecordId, &'static str> {
    let id = text
        .trim()
        .split_once(['@', ':'])
        .and_then(|(partition, offset)| {
            Some(RecordId::new(partition.parse().ok()?, offset.parse().ok()?))
        });
    id.filter(|id| id.partition >= 0 && id.offset >= 0)
        .ok_or("expected PARTITION@OFFSET, such as 0@17")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_its_parts_in_order_and_in_any_case() {
        let text = "Rejected: order 17 has no Address";
        for pattern in ["ORDER * has", "rej…address", "17"] {
            assert!(has_pattern(text, pattern), "{pattern}");
        }
        for pattern in ["address*order", "order has", "1.*7"] {
            assert!(!has_pattern(text, pattern), "{pattern}");
        }
    }

    #[test]
    fn a_time_is_an_age_or_in_utc_and_another_zone_is_refused() {
        for text in ["1970-01-02", "1970-01-02 00:00", " 1970-01-02t00:00:00z\r"] {
            assert_eq!(parse_time(text), Ok(86_400_000), "{text}");
        }
        let (before, time, after) = (now_ms(), parse_time("2H").unwrap(), now_ms());
        assert!((before..=after).contains(&(time + 7_200_000)));
        for text in [
            "1970-01-02T00:00:00+02:00",
            "1970-01-02T00:00:00.5+02:00",
            "1970-01-02T00:00:00.5-05:00",
            "1970-01-0注T00:00:00",
            "12",
            "90M",
            "",
        ] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
