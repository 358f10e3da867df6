//! What a dead-letter record's headers say: those of `kafka-retry`, Spring Kafka and Kafka Connect.

use cluster::{Header, headers_of};
use rdkafka::message::BorrowedMessage;

/// Both of Spring's sets name the group with this one header.
const SPRING_GROUP: &str = "kafka_dlt-original-consumer-group";

/// How the headers begin that a failure adds to a record, besides those of a [`HeaderSet`].
const RETRY_STATE: [&str; 3] = [
    "kafka_deliveryAttempt",
    "retry_topic-",
    "springDeserializerException",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum HeaderSet {
    /// Of `kafka-retry`, and of Spring's `DeadLetterPublishingRecoverer`.
    SpringDeadLetter,
    /// Of Spring's `@RetryableTopic`, in its retry topics and its dead-letter topic alike.
    SpringRetryTopic,
    Connect,
}

impl HeaderSet {
    fn of(name: &[u8]) -> Option<Self> {
        let sets = [
            ("kafka_dlt-", Self::SpringDeadLetter),
            ("kafka_original-", Self::SpringRetryTopic),
            ("kafka_exception-", Self::SpringRetryTopic),
            ("kafka_key-exception-", Self::SpringRetryTopic),
            ("__connect.errors.", Self::Connect),
        ];
        let mut sets = sets.into_iter();
        sets.find_map(|(start, set)| name.starts_with(start.as_bytes()).then_some(set))
    }

    fn prefix(self) -> &'static str {
        match self {
            Self::SpringDeadLetter => "kafka_dlt-",
            Self::SpringRetryTopic => "kafka_",
            Self::Connect => "__connect.errors.",
        }
    }
}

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
pub struct DeadLetterHeaders<'a>(Vec<Header<'a>>);

impl<'a> DeadLetterHeaders<'a> {
    pub fn of(message: &'a BorrowedMessage<'_>) -> Self {
        Self(headers_of(message))
    }

    pub fn all(&self) -> &[Header<'a>] {
        &self.0
    }

    /// The headers that the record had before it first failed.
    pub fn own(&self) -> impl Iterator<Item = Header<'a>> {
        self.0.iter().copied().filter(|(name, _)| {
            let begins = |start: &&str| name.starts_with(start.as_bytes());
            HeaderSet::of(name).is_none() && !RETRY_STATE.iter().any(begins)
        })
    }

    /// Every place where the record failed, the latest first. Of a way through Spring's retry
    /// topics, the main topic comes first.
    pub fn origins(&self) -> Vec<Origin<'a>> {
        let of_set = |set| match set {
            HeaderSet::SpringDeadLetter => self.spring_origins(set.prefix()),
            HeaderSet::SpringRetryTopic => {
                let mut origins = self.spring_origins(set.prefix());
                origins.reverse();
                origins
            }
            HeaderSet::Connect => self.connect_origins(),
        };
        let origins = self.sets_latest_first().into_iter().flat_map(of_set);
        origins.filter(|it| !it.topic.is_empty()).collect()
    }

    pub fn failure(&self) -> ReportedFailure<'a> {
        let Some(&set) = self.sets_latest_first().first() else {
            return ReportedFailure::default();
        };
        let last = |name: &str| self.latest_first(set.prefix(), name).next().flatten();
        if set == HeaderSet::Connect {
            return ReportedFailure {
                class: last("exception.class.name"),
                cause_class: None,
                message: last("exception.message"),
                stack_trace: last("exception.stacktrace"),
            };
        }
        // A key that could not be deserialized has headers of its own.
        let or_of_key = |name: &str| last(name).or_else(|| last(&format!("key-{name}")));
        ReportedFailure {
            class: or_of_key("exception-fqcn"),
            cause_class: last("exception-cause-fqcn"),
            message: or_of_key("exception-message"),
            stack_trace: or_of_key("exception-stacktrace"),
        }
    }

    /// How often the record was tried.
    pub fn attempts(&self) -> Option<i32> {
        let last = |name| big_endian(self.latest_first("", name).next()?).map(i32::from_be_bytes);
        let attempts = match self.sets_latest_first().first()? {
            HeaderSet::SpringDeadLetter => last("kafka_deliveryAttempt"),
            // It numbers the attempt that would come next.
            HeaderSet::SpringRetryTopic => last("retry_topic-attempts")?.checked_sub(1),
            HeaderSet::Connect => None,
        };
        attempts.filter(|&attempts| attempts > 0)
    }

    /// Each writer appends, so the set with the last header tells of the last failure.
    fn sets_latest_first(&self) -> Vec<HeaderSet> {
        let mut sets = Vec::new();
        for (name, _) in self.0.iter().rev() {
            if *name != SPRING_GROUP.as_bytes()
                && let Some(set) = HeaderSet::of(name)
                && !sets.contains(&set)
            {
                sets.push(set);
            }
        }
        sets
    }

    fn latest_first(&self, prefix: &str, name: &str) -> impl Iterator<Item = Option<&'a [u8]>> {
        self.0.iter().rev().filter_map(move |&(found, value)| {
            (found.strip_prefix(prefix.as_bytes()) == Some(name.as_bytes())).then_some(value)
        })
    }

    /// Repeated headers belong together by their distance from the end.
    fn spring_origins(&self, prefix: &str) -> Vec<Origin<'a>> {
        let mut partitions = self.latest_first(prefix, "original-partition");
        let mut offsets = self.latest_first(prefix, "original-offset");
        let mut timestamps = self.latest_first(prefix, "original-timestamp");
        let mut groups = self.latest_first("", SPRING_GROUP);
        let int = |value| big_endian(value).map(i32::from_be_bytes);
        let long = |value| big_endian(value).map(i64::from_be_bytes);
        let origin = |topic: Option<&'a [u8]>| Origin {
            topic: topic.unwrap_or_default(),
            partition: partitions.next().and_then(int).filter(|&it| it >= 0),
            offset: offsets.next().and_then(long).filter(|&it| it >= 0),
            timestamp_ms: timestamps.next().and_then(long).filter(|&it| it > 0),
            group: groups.next().flatten(),
            connector: None,
        };
        let topics = self.latest_first(prefix, "original-topic");
        topics.map(origin).collect()
    }

    fn connect_origins(&self) -> Vec<Origin<'a>> {
        let values = |name| self.latest_first(HeaderSet::Connect.prefix(), name);
        let (mut partitions, mut offsets) = (values("partition"), values("offset"));
        let mut connectors = values("connector.name");
        let origin = |topic: Option<&'a [u8]>| Origin {
            topic: topic.unwrap_or_default(),
            partition: partitions.next().and_then(decimal),
            offset: offsets.next().and_then(decimal),
            connector: connectors.next().flatten(),
            ..Origin::default()
        };
        values("topic").map(origin).collect()
    }
}

fn big_endian<const BYTES: usize>(value: Option<&[u8]>) -> Option<[u8; BYTES]> {
    value?.try_into().ok()
}

fn decimal<T: TryFrom<u64>>(value: Option<&[u8]>) -> Option<T> {
    let number: u64 = str::from_utf8(value?).ok()?.parse().ok()?;
    number.try_into().ok()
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
        DeadLetterHeaders(headers.collect())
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
        let own = texts(&[("trace", "1"), ("kafka_correlationId", "2"), ("trace", "3")]);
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
