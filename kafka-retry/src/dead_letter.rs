//! Writes records that were given up to the dead-letter topic, with Spring Kafka's headers.

use std::sync::OnceLock;
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, ClientContext, Timestamp};
use tracing::{debug, warn};

use crate::failure::Reason;
use crate::record::{Header, Record};
use crate::settings::config_error;
use crate::{Error, native};

const HEADER_PREFIX: &[u8] = b"kafka_dlt-";

/// Of the user's properties these are dropped, being other names of ours or at odds with them.
const REMOVED: [&str; 5] = [
    "request.required.acks",
    "delivery.timeout.ms",
    "queue.buffering.max.ms",
    "compression.codec",
    "transactional.id",
];

const FIXED: [(&str, &str); 9] = [
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // An idempotent producer can fail for good. This one can at worst write a letter twice.
    ("enable.idempotence", "false"),
    // So that a write that cannot succeed is logged soon.
    ("message.timeout.ms", "10000"),
    // The topic's limit alone decides what is too large, and it applies to a whole batch.
    ("message.max.bytes", "1000000000"),
    ("batch.num.messages", "1"),
    ("linger.ms", "0"),
    ("compression.type", "none"),
    // The Java client's choice of partition for a key.
    ("partitioner", "murmur2_random"),
];

/// How many headers are added to the record's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Detail {
    Full,
    /// Only those that say which record this is.
    Origin,
    None,
}

pub(crate) struct DeadLetters {
    topic: String,
    group: String,
    config: ClientConfig,
    /// Taken only when this is dropped.
    plain: Option<FutureProducer<Context>>,
    /// Made when the first record is too large without it.
    compressing: OnceLock<Result<FutureProducer<Context>, KafkaError>>,
}

impl DeadLetters {
    pub(crate) fn new(user: &ClientConfig, topic: &str, group: &str) -> Result<Self, Error> {
        let mut config = user.clone();
        for name in REMOVED {
            config.remove(name);
        }
        for (name, value) in FIXED {
            config.set(name, value);
        }
        Ok(Self {
            topic: topic.to_owned(),
            group: group.to_owned(),
            plain: Some(config.create_with_context(Context).map_err(config_error)?),
            compressing: OnceLock::new(),
            config,
        })
    }

    /// Ends when all in-sync replicas have the letter, or with the reason why not.
    ///
    /// A record may have fitted its topic only because it was compressed, or with no byte to spare.
    /// So one that is too large is compressed, and then loses the added headers in two steps.
    pub(crate) async fn write(&self, record: &Record, reason: &Reason) -> Result<(), String> {
        if let Some(plain) = &self.plain
            && self.send(plain, record, reason, Detail::Full).await?
        {
            return Ok(());
        }
        let compressing = self.compressing.get_or_init(|| {
            let mut config = self.config.clone();
            config
                .set("compression.type", "zstd")
                .set("compression.level", "12");
            config.create_with_context(Context)
        });
        let compressing = compressing.as_ref().map_err(KafkaError::to_string)?;
        for detail in [Detail::Full, Detail::Origin, Detail::None] {
            if self.send(compressing, record, reason, detail).await? {
                if detail != Detail::Full {
                    let (topic, partition, offset) =
                        (record.topic(), record.partition(), record.offset());
                    warn!(
                        event = "dead_letter_trimmed",
                        topic,
                        partition,
                        offset,
                        kept = ?detail,
                        "the dead letter fitted its topic only without some or all kafka_dlt-* \
                         headers"
                    );
                }
                return Ok(());
            }
        }
        Err(format!(
            "the record ({} bytes) is too large for {}, even compressed and with no header added: raise that topic's max.message.bytes",
            record.entry().size,
            self.topic
        ))
    }

    /// Says whether the letter fitted.
    async fn send(
        &self,
        producer: &FutureProducer<Context>,
        record: &Record,
        reason: &Reason,
        detail: Detail,
    ) -> Result<bool, String> {
        let added = added_headers(record, &self.group, reason, detail);
        let added = added.iter().map(|(name, value)| Header {
            name: name.as_bytes(),
            value: Some(value),
        });
        let own = record
            .headers()
            .filter(|header| !header.name.starts_with(HEADER_PREFIX));
        let letter = FutureRecord::<[u8], [u8]> {
            topic: &self.topic,
            partition: None,
            key: record.key(),
            payload: record.value(),
            // With the record's own timestamp, retention could delete the letter at once.
            timestamp: None,
            headers: Some(
                own.chain(added)
                    .fold(OwnedHeaders::new(), native::add_header),
            ),
        };
        let Err((error, _)) = producer.send(letter, Duration::ZERO).await else {
            return Ok(true);
        };
        match error.rdkafka_error_code() {
            Some(
                RDKafkaErrorCode::MessageSizeTooLarge | RDKafkaErrorCode::MessageBatchTooLarge,
            ) => Ok(false),
            Some(RDKafkaErrorCode::MessageTimedOut) => Err(format!(
                "{}: {error}: does the topic exist, and is its leader up?",
                self.topic
            )),
            _ => Err(format!("{}: {error}", self.topic)),
        }
    }
}

/// Closing a producer blocks, which must not happen on the runtime or delay the shutdown.
impl Drop for DeadLetters {
    fn drop(&mut self) {
        let producers = (self.plain.take(), self.compressing.take());
        // Without a thread, the closure is dropped here, and the producers with it.
        let _ = std::thread::Builder::new().spawn(move || drop(producers));
    }
}

fn added_headers(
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
    let class = if reason.permanent {
        "kafka_retry.PermanentFailure"
    } else {
        "kafka_retry.AttemptsExhausted"
    };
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
            reason.message.as_str().into(),
        ),
    ];
    match detail {
        Detail::Full => {}
        Detail::Origin => headers.truncate(4),
        Detail::None => headers.clear(),
    }
    headers
}

/// Keeps the producer quiet. The consumer logs the same connection trouble, a failed write is
/// logged with its record, and warnings about the consumer's properties are expected.
struct Context;

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        debug!(
            event = "client_log",
            facility, "dead-letter producer: {message}"
        );
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!(event = "client_error", %error, "dead-letter producer: {reason}");
    }
}
