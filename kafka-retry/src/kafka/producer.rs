//! Writes the records that were given up to their dead-letter topics.

use std::error::Error;
use std::sync::OnceLock;
use std::time::Duration;

use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, ClientContext};
use tracing::{debug, warn};

use super::config::{Login, with_system_cas};
use super::native;
use crate::client::DeadLetterWriter;
use crate::dead_letter::{self, Detail};
use crate::failure::Reason;
use crate::record::Record;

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
    // An idempotent producer can fail for good. This one can at worst write a record twice.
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

pub(super) fn producer_config(user: &ClientConfig) -> ClientConfig {
    let mut config = with_system_cas(user);
    for name in REMOVED {
        config.remove(name);
    }
    for (name, value) in FIXED {
        config.set(name, value);
    }
    // A topic that the broker creates may keep fewer copies of a record than its source did.
    let auto_create = "allow.auto.create.topics";
    config.set(auto_create, user.get(auto_create).unwrap_or("false"));
    config
}

pub(crate) struct DeadLetterProducer {
    group: String,
    config: ClientConfig,
    login: Login,
    /// Taken only when this is dropped.
    plain: Option<FutureProducer<Context>>,
    /// Made when the first record is too large without it.
    compressing: OnceLock<KafkaResult<FutureProducer<Context>>>,
}

impl DeadLetterProducer {
    pub(crate) fn new(user: &ClientConfig, login: &Login, group: &str) -> KafkaResult<Self> {
        let config = producer_config(user);
        Ok(Self {
            group: group.to_owned(),
            plain: Some(config.create_with_context(Context(login.clone()))?),
            compressing: OnceLock::new(),
            login: login.clone(),
            config,
        })
    }

    /// The inner error is the setting of the topic that the record is too large for.
    async fn send(
        &self,
        producer: &FutureProducer<Context>,
        topic: &str,
        record: &Record,
        reason: &Reason,
        detail: Detail,
    ) -> Result<Result<(), &'static str>, String> {
        let added = dead_letter::added_headers(record, &self.group, reason, detail);
        let headers = dead_letter::headers(record, &added);
        let dead_letter = FutureRecord::<[u8], [u8]> {
            topic,
            partition: None,
            key: record.key(),
            payload: record.value(),
            // With the record's own timestamp, retention could delete it at once.
            timestamp: None,
            headers: Some(headers.fold(OwnedHeaders::new(), native::add_header)),
        };
        let Err((error, _)) = producer.send(dead_letter, Duration::ZERO).await else {
            return Ok(Ok(()));
        };
        use RDKafkaErrorCode as Code;
        let advice = match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge) => return Ok(Err("max.message.bytes")),
            Some(Code::MessageBatchTooLarge) => return Ok(Err("segment.bytes")),
            Some(Code::MessageTimedOut | Code::NotEnoughReplicas) => {
                "does the topic exist, is its leader up, and are min.insync.replicas in sync?"
            }
            Some(Code::InvalidRecord) if record.key().is_none() => {
                "a compacted topic takes no record without a key: set its cleanup.policy to delete"
            }
            Some(Code::InvalidRecord) => "does the topic validate its records against a schema?",
            Some(Code::InvalidTimestamp) => {
                "this machine's clock is outside the topic's message.timestamp.before.max.ms or \
                 message.timestamp.after.max.ms"
            }
            Some(Code::TopicAuthorizationFailed) => "the user needs the ACL Write on it",
            _ => return Err(format!("{topic}: {error}")),
        };
        Err(format!("{topic}: {error}: {advice}"))
    }
}

impl DeadLetterWriter for DeadLetterProducer {
    /// A record may have fitted its topic only because it was compressed, or with no byte to spare.
    /// So one that is too large is compressed, and then loses the added headers in two steps.
    async fn write(&self, topic: &str, record: &Record, reason: &Reason) -> Result<(), String> {
        if let Some(plain) = &self.plain
            && self
                .send(plain, topic, record, reason, Detail::Full)
                .await?
                .is_ok()
        {
            return Ok(());
        }
        let compressing = self.compressing.get_or_init(|| {
            let mut config = self.config.clone();
            config
                .set("compression.type", "zstd")
                .set("compression.level", "12");
            config.create_with_context(Context(self.login.clone()))
        });
        let compressing = compressing.as_ref().map_err(KafkaError::to_string)?;
        let mut limit = "";
        for detail in [Detail::Full, Detail::Origin, Detail::None] {
            let sent = self.send(compressing, topic, record, reason, detail);
            if let Err(setting) = sent.await? {
                limit = setting;
            } else {
                if detail != Detail::Full {
                    let (topic, partition, offset) =
                        (record.topic(), record.partition(), record.offset());
                    warn!(
                        event = "dead_letter_trimmed",
                        topic,
                        partition,
                        offset,
                        kept = ?detail,
                        "the dead-letter record fitted its topic only without some or all of the \
                         added headers"
                    );
                }
                return Ok(());
            }
        }
        Err(format!(
            "the record ({} bytes) is too large for {topic}, even compressed and with no header added: raise that topic's {limit}",
            record.entry().size,
        ))
    }
}

/// Closing a producer blocks, which must not happen on the runtime or delay the shutdown.
impl Drop for DeadLetterProducer {
    fn drop(&mut self) {
        let producers = (self.plain.take(), self.compressing.take());
        // Without a thread, the closure is dropped here, and the producers with it.
        let _ = std::thread::Builder::new().spawn(move || drop(producers));
    }
}

/// Keeps the producer quiet. The consumer logs the same connection trouble, a failed write is
/// logged with its record, and warnings about the consumer's properties are expected.
struct Context(Login);

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        self.0.token()
    }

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
