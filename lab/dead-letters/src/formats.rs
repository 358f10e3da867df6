//! The headers that each writer of dead-letter records adds. docs/dead-letters.md names each writer.

/// Of several names for one fact, the first that a record has counts.
type Names = &'static [&'static str];

#[derive(Debug)]
pub(crate) struct Format {
    /// How the names of its headers begin.
    starts: Names,
    pub(crate) topic: Names,
    pub(crate) partition: Names,
    pub(crate) offset: Names,
    pub(crate) timestamp: Names,
    pub(crate) group: Names,
    pub(crate) connector: Names,
    pub(crate) class: Names,
    pub(crate) cause_class: Names,
    pub(crate) message: Names,
    pub(crate) stack_trace: Names,
    pub(crate) attempts: Names,
    /// What to add to that header's number to get the attempts made.
    pub(crate) uncounted_attempts: i32,
    /// Otherwise its numbers are decimal text.
    pub(crate) is_big_endian: bool,
    /// Otherwise a failure's headers follow those that the record had.
    pub(crate) puts_newest_first: bool,
    /// Then each hop adds an origin, and the earliest is the main topic.
    pub(crate) uses_retry_topics: bool,
    /// Whether the record's own key, value or headers may be missing.
    pub(crate) omits_content: bool,
}

/// Both of Spring Kafka's formats name the group with this one header.
pub(crate) const SPRING_GROUP: &str = "kafka_dlt-original-consumer-group";

/// How the headers begin that a failure adds, and that tell neither its place nor its error.
const RETRY_STATE: Names = &[
    "kafka_deliveryAttempt",
    "retry_topic-",
    "springDeserializerException",
    "deserialization-failure-",
];

const PLAIN: Format = Format {
    starts: &[],
    topic: &[],
    partition: &[],
    offset: &[],
    timestamp: &[],
    group: &[],
    connector: &[],
    class: &[],
    cause_class: &[],
    message: &[],
    stack_trace: &[],
    attempts: &[],
    uncounted_attempts: 0,
    is_big_endian: false,
    puts_newest_first: false,
    uses_retry_topics: false,
    omits_content: false,
};

static FORMATS: [Format; 8] = [
    // kafka-retry, and Spring Kafka's DeadLetterPublishingRecoverer. A key that could not be
    // deserialized has headers of its own.
    Format {
        starts: &["kafka_dlt-"],
        topic: &["kafka_dlt-original-topic"],
        partition: &["kafka_dlt-original-partition"],
        offset: &["kafka_dlt-original-offset"],
        timestamp: &["kafka_dlt-original-timestamp"],
        group: &[SPRING_GROUP],
        class: &["kafka_dlt-exception-fqcn", "kafka_dlt-key-exception-fqcn"],
        cause_class: &["kafka_dlt-exception-cause-fqcn"],
        message: &[
            "kafka_dlt-exception-message",
            "kafka_dlt-key-exception-message",
        ],
        stack_trace: &[
            "kafka_dlt-exception-stacktrace",
            "kafka_dlt-key-exception-stacktrace",
        ],
        attempts: &["kafka_deliveryAttempt"],
        is_big_endian: true,
        ..PLAIN
    },
    // Spring Kafka's @RetryableTopic, which numbers the attempt that would come next.
    Format {
        starts: &[
            "kafka_original-",
            "kafka_exception-",
            "kafka_key-exception-",
        ],
        topic: &["kafka_original-topic"],
        partition: &["kafka_original-partition"],
        offset: &["kafka_original-offset"],
        timestamp: &["kafka_original-timestamp"],
        group: &[SPRING_GROUP],
        class: &["kafka_exception-fqcn", "kafka_key-exception-fqcn"],
        cause_class: &["kafka_exception-cause-fqcn"],
        message: &["kafka_exception-message", "kafka_key-exception-message"],
        stack_trace: &[
            "kafka_exception-stacktrace",
            "kafka_key-exception-stacktrace",
        ],
        attempts: &["retry_topic-attempts"],
        uncounted_attempts: -1,
        is_big_endian: true,
        uses_retry_topics: true,
        ..PLAIN
    },
    // Spring Cloud Stream. A record's own headers may begin with `x-original-` too.
    Format {
        starts: &[
            "x-original-topic",
            "x-original-partition",
            "x-original-offset",
            "x-original-timestamp",
            "x-exception-",
        ],
        topic: &["x-original-topic"],
        partition: &["x-original-partition"],
        offset: &["x-original-offset"],
        timestamp: &["x-original-timestamp"],
        class: &["x-exception-fqcn"],
        message: &["x-exception-message"],
        stack_trace: &["x-exception-stacktrace"],
        is_big_endian: true,
        ..PLAIN
    },
    // Kafka Connect.
    Format {
        starts: &["__connect.errors."],
        topic: &["__connect.errors.topic"],
        partition: &["__connect.errors.partition"],
        offset: &["__connect.errors.offset"],
        connector: &["__connect.errors.connector.name"],
        class: &["__connect.errors.exception.class.name"],
        message: &["__connect.errors.exception.message"],
        stack_trace: &["__connect.errors.exception.stacktrace"],
        ..PLAIN
    },
    // Kafka Streams.
    Format {
        starts: &["__streams.errors."],
        topic: &["__streams.errors.topic"],
        partition: &["__streams.errors.partition"],
        offset: &["__streams.errors.offset"],
        class: &["__streams.errors.exception"],
        message: &["__streams.errors.message"],
        stack_trace: &["__streams.errors.stacktrace"],
        ..PLAIN
    },
    // SmallRye and Quarkus, with the failure strategy dead-letter-queue.
    Format {
        starts: &["dead-letter-"],
        topic: &["dead-letter-topic"],
        partition: &["dead-letter-partition"],
        offset: &["dead-letter-offset"],
        class: &["dead-letter-exception-class-name"],
        cause_class: &["dead-letter-cause-class-name"],
        message: &["dead-letter-reason"],
        puts_newest_first: true,
        ..PLAIN
    },
    // The same with delayed-retry-topic, which counts the retries.
    Format {
        starts: &["delayed-retry-"],
        topic: &["delayed-retry-topic"],
        partition: &["delayed-retry-partition"],
        offset: &["delayed-retry-offset"],
        class: &["delayed-retry-exception-class-name"],
        cause_class: &["delayed-retry-cause-class-name"],
        message: &["delayed-retry-reason"],
        attempts: &["delayed-retry-count"],
        uncounted_attempts: 1,
        puts_newest_first: true,
        uses_retry_topics: true,
        ..PLAIN
    },
    // The broker, for a share group (KIP-1191).
    Format {
        starts: &["__dlq.errors."],
        topic: &["__dlq.errors.topic"],
        partition: &["__dlq.errors.partition"],
        offset: &["__dlq.errors.offset"],
        group: &["__dlq.errors.group"],
        message: &["__dlq.errors.message"],
        attempts: &["__dlq.errors.delivery.count"],
        omits_content: true,
        ..PLAIN
    },
];

fn begins(name: &[u8], starts: Names) -> bool {
    starts.iter().any(|it| name.starts_with(it.as_bytes()))
}

pub(crate) fn is_added_by_a_failure(name: &[u8]) -> bool {
    Format::of(name).is_some() || begins(name, RETRY_STATE)
}

impl Format {
    pub(crate) fn of(header_name: &[u8]) -> Option<&'static Self> {
        FORMATS.iter().find(|format| format.has(header_name))
    }

    pub(crate) fn has(&self, header_name: &[u8]) -> bool {
        begins(header_name, self.starts)
    }

    /// `None` for a value that is null, malformed or negative.
    pub(crate) fn number<T: TryFrom<i64>>(&self, value: Option<&[u8]>) -> Option<T> {
        let value = value?;
        let number = match (self.is_big_endian, size_of::<T>()) {
            (false, _) => str::from_utf8(value).ok()?.parse().ok()?,
            (true, 4) => i32::from_be_bytes(value.try_into().ok()?).into(),
            (true, _) => i64::from_be_bytes(value.try_into().ok()?),
        };
        (number >= 0).then_some(number)?.try_into().ok()
    }
}
