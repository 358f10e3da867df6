//! One dead-letter record, as its headers explain it.

use crate::headers::{DeadLetterHeaders, Origin, ReportedFailure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cluster::RecordId;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use serde::Serialize;

use crate::text::{time_and_age, visible, visible_json};

pub struct DeadLetter<'a> {
    pub topic: &'a str,
    pub id: RecordId,
    pub timestamp_ms: Option<i64>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: DeadLetterHeaders<'a>,
    pub origin: Option<Origin<'a>>,
    pub failure: ReportedFailure<'a>,
}

#[derive(Serialize)]
struct Json<'a> {
    topic: &'a str,
    partition: i32,
    offset: i64,
    timestamp_ms: Option<i64>,
    original_topic: Option<String>,
    original_partition: Option<i32>,
    original_offset: Option<i64>,
    original_timestamp_ms: Option<i64>,
    group: Option<String>,
    attempts: Option<i32>,
    error_class: Option<String>,
    error: Option<String>,
    stack_trace: Option<String>,
    replayed: Option<bool>,
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    headers: Vec<JsonHeader>,
}

#[derive(Serialize)]
struct JsonHeader {
    name: String,
    name_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

impl<'a> DeadLetter<'a> {
    pub fn of(message: &'a BorrowedMessage<'_>) -> Self {
        let (headers, topic) = (DeadLetterHeaders::of(message), message.topic());
        // A consumer of the dead-letter topic may have failed too, and have put it back there.
        let mut origins = headers.origins().into_iter();
        Self {
            topic,
            id: RecordId::new(message.partition(), message.offset()),
            timestamp_ms: message.timestamp().to_millis().filter(|&it| it >= 0),
            key: message.key(),
            value: message.payload(),
            origin: origins.find(|origin| origin.topic != topic.as_bytes()),
            failure: headers.failure(),
            headers,
        }
    }

    /// For Kafka Connect, the group that a sink connector has unless it overrides it.
    pub fn group(&self) -> Option<String> {
        let origin = self.origin?;
        let of_connector = |name| format!("connect-{}", visible(name));
        (origin.group.map(visible)).or_else(|| origin.connector.map(of_connector))
    }

    pub fn error_class(&self) -> Option<&'a [u8]> {
        self.failure.cause_class.or(self.failure.class)
    }

    pub fn to_json(&self, replayed: Option<bool>) -> serde_json::Result<String> {
        let text = |bytes: &[u8]| str::from_utf8(bytes).map_or_else(|_| visible(bytes), Into::into);
        let if_binary = |bytes: &[u8]| {
            let is_binary = str::from_utf8(bytes).is_err();
            is_binary.then(|| BASE64_STANDARD.encode(bytes))
        };
        let headers = self.headers.own().map(|(name, value)| JsonHeader {
            name: text(name),
            name_base64: if_binary(name),
            value: value.map(text),
            value_base64: value.and_then(if_binary),
        });
        let json = Json {
            topic: self.topic,
            partition: self.id.partition,
            offset: self.id.offset,
            timestamp_ms: self.timestamp_ms,
            original_topic: self.origin.map(|it| text(it.topic)),
            original_partition: self.origin.and_then(|it| it.partition),
            original_offset: self.origin.and_then(|it| it.offset),
            original_timestamp_ms: self.origin.and_then(|it| it.timestamp_ms),
            group: (self.origin.and_then(|it| it.group).map(text)).or_else(|| self.group()),
            attempts: self.headers.attempts(),
            error_class: self.error_class().map(text),
            error: self.failure.message.map(text),
            stack_trace: self.failure.stack_trace.map(text),
            replayed,
            key: self.key.map(text),
            key_base64: self.key.and_then(if_binary),
            value: self.value.map(text),
            value_base64: self.value.and_then(if_binary),
            headers: headers.collect(),
        };
        serde_json::to_string(&json).map(visible_json)
    }

    pub fn in_full(&self, replayed: Option<bool>) -> String {
        let or_null = |bytes: Option<&[u8]>| match bytes {
            None => "(null)".to_owned(),
            Some([]) => "(empty)".to_owned(),
            Some(bytes) => visible(bytes),
        };
        let origin = self.origin.map_or("unknown".to_owned(), |origin| {
            let number = |it: Option<i64>| it.map_or("?".to_owned(), |it| it.to_string());
            let (partition, offset) = (number(origin.partition.map(i64::from)), origin.offset);
            format!("{} {partition}@{}", visible(origin.topic), number(offset))
        });
        let first_written = self.origin.and_then(|it| it.timestamp_ms);
        let facts = [
            ("record", Some(format!("{} {}", self.topic, self.id))),
            ("timestamp", self.timestamp_ms.map(time_and_age)),
            ("original", Some(origin)),
            ("original time", first_written.map(time_and_age)),
            ("group", self.group()),
            ("attempts", self.headers.attempts().map(|it| it.to_string())),
            ("error class", self.error_class().map(visible)),
            ("error", self.failure.message.map(visible)),
            (
                "replayed",
                replayed.map(|it| if it { "yes" } else { "no" }.into()),
            ),
            ("key", Some(or_null(self.key))),
            ("value", Some(or_null(self.value))),
        ];
        let facts = facts.into_iter();
        let mut lines =
            Vec::from_iter(facts.filter_map(|(name, it)| Some(format!("{name:15}{}", it?))));
        lines.push("headers".to_owned());
        for &(name, value) in self.headers.all() {
            let is_trace = value.zip(self.failure.stack_trace);
            let value = match is_trace {
                Some((value, trace)) if std::ptr::eq(value, trace) => "(below)".to_owned(),
                _ => or_null(value),
            };
            lines.push(format!("  {}: {value}", visible(name)));
        }
        if let Some(trace) = self.failure.stack_trace {
            lines.push("stack trace".to_owned());
            let frames = trace.trim_ascii().split(|&byte| byte == b'\n');
            lines.extend(frames.map(|frame| format!("  {}", visible(frame.trim_ascii()))));
        }
        lines.join("\n")
    }
}
