//! The headers of a dead-letter record, which are Spring Kafka's.

use rdkafka::Timestamp;

use crate::block::RawHeader;
use crate::failure::{GaveUpBecause, Reason};
use crate::record::Record;

const PREFIX: &[u8] = b"kafka_dlt-";
const ATTEMPTS: &str = "kafka_deliveryAttempt";

/// How many headers are added to the record's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    Full,
    /// Only those that say which record this is.
    Origin,
    None,
}

/// The record's own headers, but for those of an earlier failure, and then the added ones.
pub(crate) fn headers<'a>(
    record: &'a Record,
    added: &'a [(&str, Vec<u8>)],
) -> impl Iterator<Item = RawHeader<'a>> {
    let is_own =
        |(name, _): &RawHeader<'_>| !name.starts_with(PREFIX) && *name != ATTEMPTS.as_bytes();
    let added = added
        .iter()
        .map(|(name, value)| (name.as_bytes(), Some(&value[..])));
    record.raw_headers().filter(is_own).chain(added)
}

pub(crate) fn added_headers(
    record: &Record,
    group: &str,
    reason: &Reason,
    detail: Detail,
) -> Vec<(&'static str, Vec<u8>)> {
    let (timestamp_type, timestamp) = match record.timestamp() {
        Timestamp::CreateTime(millis) => ("CreateTime", millis),
        Timestamp::LogAppendTime(millis) => ("LogAppendTime", millis),
        Timestamp::NotAvailable => ("NoTimestampType", -1),
    };
    let class = match reason.because {
        GaveUpBecause::Permanent => "kafka_retry.PermanentFailure",
        GaveUpBecause::AttemptsExhausted => "kafka_retry.AttemptsExhausted",
        GaveUpBecause::TooOld => "kafka_retry.TooOld",
    };
    let attempts = i32::try_from(record.attempt()).unwrap_or(i32::MAX);
    let mut headers: Vec<(&str, Vec<u8>)> = vec![
        ("kafka_dlt-original-topic", record.topic().into()),
        (
            "kafka_dlt-original-partition",
            record.partition().to_be_bytes().into(),
        ),
        (
            "kafka_dlt-original-offset",
            record.offset().to_be_bytes().into(),
        ),
        ("kafka_dlt-original-consumer-group", group.into()),
        (
            "kafka_dlt-original-timestamp",
            timestamp.to_be_bytes().into(),
        ),
        ("kafka_dlt-original-timestamp-type", timestamp_type.into()),
        ("kafka_dlt-exception-fqcn", class.into()),
        (
            "kafka_dlt-exception-message",
            reason.message_with_detail().into(),
        ),
        (ATTEMPTS, attempts.to_be_bytes().into()),
    ];
    match detail {
        Detail::Full => {}
        Detail::Origin => headers.truncate(4),
        Detail::None => headers.clear(),
    }
    headers
}
