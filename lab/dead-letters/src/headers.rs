//! What a dead-letter record's headers say, in any of the [`Format`]s.

use cluster::{Header, headers_of};
use rdkafka::message::BorrowedMessage;

use crate::formats::{Format, SPRING_GROUP, is_added_by_a_failure};

/// No writer adds as many. It bounds the work that a record with thousands of headers makes.
const MAX_HEADERS_OF_A_FAILURE: usize = 32;

/// A place where a record failed. What is missing or malformed is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Origin<'a> {
    pub topic: &'a [u8],
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub timestamp_ms: Option<i64>,
    pub group: Option<&'a [u8]>,
    /// Kafka Connect names this, and no group.
    pub connector: Option<&'a [u8]>,
}

/// Why a record failed the last time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReportedFailure<'a> {
    pub class: Option<&'a [u8]>,
    /// Spring wraps whatever a listener throws in one class of its own. This is what was thrown.
    pub cause_class: Option<&'a [u8]>,
    pub message: Option<&'a [u8]>,
    pub stack_trace: Option<&'a [u8]>,
}

/// All of a record's headers, in their order.
#[derive(Debug, Clone)]
pub struct DeadLetterHeaders<'a> {
    all: Vec<Header<'a>>,
    /// That of the latest failure first.
    formats: Vec<&'static Format>,
}

impl<'a> DeadLetterHeaders<'a> {
    pub fn of(message: &'a BorrowedMessage<'_>) -> Self {
        Self::new(headers_of(message))
    }

    /// The order of the headers cannot tell whether a writer that appends came before or after one
    /// that puts its own first. It is taken to have come after.
    fn new(all: Vec<Header<'a>>) -> Self {
        let names = all.iter().map(|(name, _)| *name);
        let names = names.filter(|name| *name != SPRING_GROUP.as_bytes());
        let found = Vec::from_iter(names.filter_map(Format::of));
        let appended = found.iter().rev().filter(|it| !it.puts_newest_first);
        let mut formats: Vec<&Format> = Vec::new();
        for &format in appended.chain(&found) {
            if !formats.iter().any(|&known| std::ptr::eq(known, format)) {
                formats.push(format);
            }
        }
        Self { all, formats }
    }

    pub fn all(&self) -> &[Header<'a>] {
        &self.all
    }

    /// The headers that the record had before it first failed.
    pub fn own(&self) -> impl Iterator<Item = Header<'a>> {
        (self.all.iter().copied()).filter(|(name, _)| !is_added_by_a_failure(name))
    }

    /// Every place where the record failed, the latest first. Of a way through retry topics, the
    /// main topic comes first.
    pub fn origins(&self) -> Vec<Origin<'a>> {
        let origins = self.formats.iter().flat_map(|it| self.origins_in(it));
        origins.filter(|it| !it.topic.is_empty()).collect()
    }

    pub fn failure(&self) -> ReportedFailure<'a> {
        let Some(format) = self.formats.first() else {
            return ReportedFailure::default();
        };
        // Once a name repeats, the headers are of an earlier failure.
        let mut latest: Vec<Header<'a>> = Vec::new();
        for header in self.latest_first(format).filter(|it| format.has(it.0)) {
            if latest.len() == MAX_HEADERS_OF_A_FAILURE || latest.iter().any(|it| it.0 == header.0)
            {
                break;
            }
            latest.push(header);
        }
        let value = |names: &[&str]| {
            (names.iter()).find_map(|name| latest.iter().find(|it| it.0 == name.as_bytes())?.1)
        };
        ReportedFailure {
            class: value(format.class),
            cause_class: value(format.cause_class),
            message: value(format.message),
            stack_trace: value(format.stack_trace),
        }
    }

    /// How often the record was tried.
    pub fn attempts(&self) -> Option<i32> {
        let format = self.formats.first()?;
        let counted: i32 = format.number(self.values(format, format.attempts).next()?)?;
        (counted.checked_add(format.uncounted_attempts)).filter(|&attempts| attempts > 0)
    }

    /// Whether its writer may have left out the key, the value or the headers of the original.
    pub(crate) fn may_omit_content(&self) -> bool {
        self.formats.iter().any(|format| format.omits_content)
    }

    fn latest_first(&self, format: &Format) -> impl Iterator<Item = Header<'a>> {
        let (mut all, is_in_order) = (self.all.iter().copied(), format.puts_newest_first);
        std::iter::from_fn(move || {
            if is_in_order {
                all.next()
            } else {
                all.next_back()
            }
        })
    }

    fn values(&self, format: &Format, names: &[&str]) -> impl Iterator<Item = Option<&'a [u8]>> {
        let headers = self.latest_first(format);
        let named = headers.filter(|(name, _)| names.iter().any(|it| it.as_bytes() == *name));
        named.map(|(_, value)| value)
    }

    /// Repeated headers belong together by their distance from the latest.
    fn origins_in(&self, format: &Format) -> Vec<Origin<'a>> {
        let [
            topics,
            mut partitions,
            mut offsets,
            mut timestamps,
            mut groups,
            mut connectors,
        ] = [
            format.topic,
            format.partition,
            format.offset,
            format.timestamp,
            format.group,
            format.connector,
        ]
        .map(|names| self.values(format, names));
        let mut origins = Vec::from_iter(topics.map(|topic| Origin {
            topic: topic.unwrap_or_default(),
            partition: format.number(partitions.next().flatten()),
            offset: format.number(offsets.next().flatten()),
            timestamp_ms: (format.number(timestamps.next().flatten())).filter(|&it| it > 0),
            group: groups.next().flatten(),
            connector: connectors.next().flatten(),
        }));
        if format.uses_retry_topics {
            origins.reverse();
        }
        origins
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Owned = Vec<(String, Vec<u8>)>;

    fn texts(pairs: &[(&str, &str)]) -> Owned {
        Vec::from_iter(pairs.iter().map(|&(name, it)| (name.into(), it.into())))
    }

    fn spring(prefix: &str, topic: &str, offset: i64, group: &str) -> Owned {
        vec![
            (format!("{prefix}exception-message"), topic.into()),
            (format!("{prefix}original-topic"), topic.into()),
            (format!("{prefix}original-partition"), vec![0, 0, 0, 2]),
            (
                format!("{prefix}original-offset"),
                offset.to_be_bytes().into(),
            ),
            (SPRING_GROUP.into(), group.into()),
        ]
    }

    fn connect(topic: &str, offset: &str) -> Owned {
        texts(&[
            ("__connect.errors.topic", topic),
            ("__connect.errors.partition", "2"),
            ("__connect.errors.offset", offset),
            ("__connect.errors.connector.name", "sink"),
            ("__connect.errors.exception.message", topic),
        ])
    }

    fn read(owned: &Owned) -> DeadLetterHeaders<'_> {
        let headers = owned.iter().map(|it| (it.0.as_bytes(), Some(&it.1[..])));
        DeadLetterHeaders::new(headers.collect())
    }

    /// The origins, and then the message.
    fn told(owned: &[Owned]) -> Vec<String> {
        let owned = owned.concat();
        let headers = read(&owned);
        let text = |bytes: Option<&[u8]>| bytes.unwrap_or(b"?").escape_ascii().to_string();
        let origins = headers.origins().into_iter().map(|it| {
            let (partition, offset) = (it.partition.unwrap_or(-1), it.offset.unwrap_or(-1));
            let (topic, by) = (text(Some(it.topic)), text(it.group.or(it.connector)));
            format!("{topic} {partition}@{offset} {by}")
        });
        origins.chain([text(headers.failure().message)]).collect()
    }

    #[test]
    fn each_set_is_read() {
        assert_eq!(told(&[spring("kafka_dlt-", "a", 7, "g")]), ["a 2@7 g", "a"]);
        assert_eq!(told(&[spring("kafka_", "a", 7, "g")]), ["a 2@7 g", "a"]);
        assert_eq!(told(&[connect("a", "7")]), ["a 2@7 sink", "a"]);
        assert_eq!(told(&[]), ["?"]);
    }

    #[test]
    fn the_latest_failure_comes_first_within_a_set_and_across_sets() {
        let [a, b] =
            [("a", 7, "g"), ("b", 9, "h")].map(|it| spring("kafka_dlt-", it.0, it.1, it.2));
        assert_eq!(told(&[a.clone(), b]), ["b 2@9 h", "a 2@7 g", "b"]);
        let c = connect("c", "1");
        assert_eq!(
            told(&[a.clone(), c.clone()]),
            ["c 2@1 sink", "a 2@7 g", "c"]
        );
        assert_eq!(told(&[c, a]), ["a 2@7 g", "c 2@1 sink", "a"]);
    }

    #[test]
    fn a_way_through_retry_topics_begins_at_the_main_topic_and_ends_with_the_last_error() {
        let hops = [
            spring("kafka_", "a", 7, "g"),
            spring("kafka_", "a-retry", 0, "g-retry"),
            vec![("retry_topic-attempts".into(), vec![0, 0, 0, 3])],
        ];
        assert_eq!(told(&hops), ["a 2@7 g", "a-retry 2@0 g-retry", "a-retry"]);
        assert_eq!(read(&hops.concat()).attempts(), Some(2));
    }

    #[test]
    fn smallrye_puts_the_latest_failure_first_and_an_earlier_ones_cause_is_not_its_cause() {
        let failed_in = |prefix: &str, topic: &str| -> Owned {
            let facts = [
                ("reason", topic),
                ("topic", topic),
                ("partition", "2"),
                ("offset", "7"),
            ];
            Vec::from(facts.map(|(name, it)| (format!("{prefix}-{name}"), it.into())))
        };
        let cause = texts(&[("dead-letter-cause-class-name", "Old")]);
        let mut first = failed_in("dead-letter", "a");
        first.splice(1..1, cause);
        let twice = [failed_in("dead-letter", "b"), first];
        assert_eq!(told(&twice), ["b 2@7 ?", "a 2@7 ?", "b"]);
        assert_eq!(read(&twice.concat()).failure().cause_class, None);
        let hops = ["a_retry_1", "a"].map(|topic| failed_in("delayed-retry", topic));
        assert_eq!(told(&hops), ["a 2@7 ?", "a_retry_1 2@7 ?", "a_retry_1"]);
    }

    #[test]
    fn a_malformed_number_is_unknown_and_never_an_earlier_failures() {
        let malformed = texts(&[
            ("kafka_dlt-original-topic", "b"),
            ("kafka_dlt-original-partition", "2"),
            ("kafka_dlt-original-offset", ""),
        ]);
        let both = told(&[spring("kafka_dlt-", "a", 7, "g"), malformed]);
        assert!(both[0].starts_with("b -1@-1"), "{both:?}");
        for offset in ["-5", "x", "9223372036854775808"] {
            assert_eq!(told(&[connect("a", offset)])[0], "a 2@-1 sink");
        }
        assert_eq!(told(&[spring("kafka_", "a", -5, "g")])[0], "a 2@-1 g");
        assert_eq!(told(&[connect("", "1")]), [""]);
    }

    #[test]
    fn a_key_that_could_not_be_deserialized_is_the_failure() {
        let key = texts(&[("kafka_dlt-key-exception-message", "bad key")]);
        assert_eq!(told(&[key]), ["bad key"]);
    }

    #[test]
    fn own_headers_are_all_that_no_failure_added() {
        let own = texts(&[
            ("trace", "1"),
            ("kafka_correlationId", "2"),
            ("x-original-url", "/"),
            ("trace", "3"),
        ]);
        let state = texts(&[
            ("retry_topic-backoff-timestamp", ""),
            ("kafka_deliveryAttempt", ""),
            ("springDeserializerExceptionValue", ""),
        ]);
        let spring = ["kafka_", "kafka_dlt-"].map(|prefix| spring(prefix, "a", 1, "g"));
        let all = [spring.concat(), own.clone(), connect("a", "1"), state].concat();
        assert_eq!(Vec::from_iter(read(&all).own()), read(&own).all());
    }
}
