//! Writes records in order, and learns of each whether the broker has it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cluster::Header;
use cluster::RecordId;
use cluster::{ClientLog, lock, set_default};
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};

use crate::connection::{Cluster, no_answer};

/// A broker refuses a whole request for one record in it, so up to this rate each has its own.
const SINGLY_UP_TO: u32 = 100;
/// Far below any usual limit of a topic. A larger record goes alone.
const BATCH_BYTES: usize = 16384;

/// Comes back with the broker's answer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Receipt {
    pub(crate) dead_letter: RecordId,
    pub(crate) topic: String,
}

pub(crate) type Outgoing<'a> = BaseRecord<'a, [u8], [u8], Box<Receipt>>;
type Answer = (Receipt, KafkaResult<()>);

struct Answers {
    log: ClientLog,
    answers: Arc<Mutex<Vec<Answer>>>,
}

cluster::impl_client_context!(Answers, ClientLog);

impl ProducerContext for Answers {
    type DeliveryOpaque = Box<Receipt>;

    fn delivery(&self, result: &DeliveryResult<'_>, receipt: Box<Receipt>) {
        let result = result.as_ref().map(|_| ()).map_err(|it| it.0.clone());
        lock(&self.answers).push((*receipt, result));
    }
}

pub(crate) struct Writer {
    producer: BaseProducer<Answers>,
    config: ClientConfig,
    /// Made when the first record is too large without it. Some services refuse all compression.
    compressing: Option<BaseProducer<Answers>>,
    /// Unless the user has chosen a compression, or none.
    may_compress: bool,
    timeout: Duration,
    sent: usize,
    pub(crate) shares_requests: bool,
    last_had_key: bool,
}

fn new_producer(
    config: &ClientConfig,
    answers: Arc<Mutex<Vec<Answer>>>,
) -> Result<BaseProducer<Answers>> {
    let log = ClientLog::silent();
    (config.create_with_context(Answers { log, answers })).context(cluster::BAD_CONFIG)
}

fn enqueue(producer: &BaseProducer<Answers>, record: Outgoing<'_>) {
    if let Err((error, record)) = producer.send(record) {
        lock(&producer.context().answers).push((*record.delivery_opaque, Err(error)));
    }
}

pub(crate) fn is_too_large(error: &KafkaError) -> bool {
    let code = error.rdkafka_error_code();
    matches!(
        code,
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge)
    )
}

impl Writer {
    pub(crate) fn new(cluster: &Cluster, records_per_second: u32) -> Result<Self> {
        let shares_requests = records_per_second > SINGLY_UP_TO;
        let timeout_ms = cluster.timeout.as_millis().min(i32::MAX as u128);
        let mut config = cluster.config.clone();
        // Either of these keeps the order through the client's retries.
        set_default(&mut config, "enable.idempotence", true);
        let idempotence = config.create_native_config()?.get("enable.idempotence")?;
        if idempotence.starts_with("false") {
            config.set("max.in.flight.requests.per.connection", "1");
        }
        config
            .set("acks", "all")
            // The embedded broker has no other way to create the progress topic.
            .set("allow.auto.create.topics", cluster.is_embedded.to_string())
            .set("message.timeout.ms", timeout_ms.to_string())
            // The topic's limit alone decides what is too large.
            .set("message.max.bytes", "1000000000")
            .set(
                "batch.num.messages",
                if shares_requests { "1000" } else { "1" },
            )
            .set("batch.size", BATCH_BYTES.to_string())
            .set("linger.ms", "0")
            // The Java client's choice of partition for a key.
            .set("partitioner", "murmur2_random")
            .set("reconnect.backoff.max.ms", "1000");
        let compression = (config.get("compression.type")).or(config.get("compression.codec"));
        Ok(Self {
            producer: new_producer(&config, Arc::default())?,
            may_compress: compression.is_none(),
            compressing: None,
            config,
            timeout: cluster.timeout,
            sent: 0,
            shares_requests,
            last_had_key: true,
        })
    }

    /// `bytes` is the size of its key, value and headers.
    pub(crate) fn send(&mut self, record: Outgoing<'_>, bytes: usize) -> Result<()> {
        if self.may_compress && (!self.shares_requests || bytes > BATCH_BYTES) {
            return self.send_alone(record);
        }
        // A compacted topic refuses a record without a key, which must take no other with it.
        if self.shares_requests && record.key.is_some() != self.last_had_key {
            self.last_had_key = record.key.is_some();
            self.wait()?;
        }
        self.sent += 1;
        enqueue(&self.producer, record);
        Ok(())
    }

    /// A record may have fitted its topic only when compressed. This waits for each answer, so
    /// that no later record passes one that has to go again.
    fn send_alone(&mut self, record: Outgoing<'_>) -> Result<()> {
        let again = Outgoing {
            headers: record.headers.clone(),
            delivery_opaque: record.delivery_opaque.clone(),
            ..record
        };
        self.wait()?;
        self.sent += 1;
        enqueue(&self.producer, record);
        self.wait()?;
        let answers = Arc::clone(&self.producer.context().answers);
        let refused = lock(&answers).pop_if(|(_, result)| result.as_ref().is_err_and(is_too_large));
        let Some((_, too_large)) = refused else {
            return Ok(());
        };
        let compressing = match self.compressing.take() {
            Some(producer) => producer,
            // Every client reads gzip.
            None => new_producer(
                self.config.set("compression.type", "gzip"),
                Arc::clone(&answers),
            )?,
        };
        enqueue(self.compressing.insert(compressing), again);
        self.wait()?;
        // Where compression is refused, the record's size is what keeps it out.
        if let Some((_, result)) = lock(&answers).last_mut()
            && let Some(Code::UnsupportedCompressionType | Code::UnsupportedForMessageFormat) =
                result
                    .as_ref()
                    .err()
                    .and_then(KafkaError::rdkafka_error_code)
        {
            *result = too_large;
        }
        Ok(())
    }

    /// Whether one of the answers so far is such an error.
    pub(crate) fn has_error(&self, counts: impl Fn(&KafkaError) -> bool) -> bool {
        let answers = lock(&self.producer.context().answers);
        answers
            .iter()
            .any(|(_, result)| result.as_ref().is_err_and(&counts))
    }

    /// Waits for the answer to each record since the last call.
    pub(crate) fn answers(&mut self) -> Result<Vec<Answer>> {
        self.wait()?;
        self.sent = 0;
        Ok(std::mem::take(&mut lock(&self.producer.context().answers)))
    }

    fn producers(&self) -> impl Iterator<Item = &BaseProducer<Answers>> {
        std::iter::once(&self.producer).chain(&self.compressing)
    }

    fn wait(&self) -> Result<()> {
        // The client answers by its own timeout. This only guards against a hang.
        let (started, longest) = (Instant::now(), self.timeout.saturating_mul(2));
        let answers = &self.producer.context().answers;
        while lock(answers).len() < self.sent {
            anyhow::ensure!(started.elapsed() < longest, self.no_answer());
            let before = lock(answers).len();
            // A poll with a timeout takes all of it, whatever comes.
            for producer in self.producers() {
                producer.poll(Duration::ZERO);
            }
            if lock(answers).len() == before {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    pub(crate) fn explain(&self, error: &KafkaError) -> String {
        match error.rdkafka_error_code() {
            Some(Code::MessageTimedOut) => self.no_answer(),
            _ => (self.producers().find_map(|it| it.client().fatal_error()))
                .map_or_else(|| cluster::describe(error), |(_, reason)| reason),
        }
    }

    fn no_answer(&self) -> String {
        no_answer(self.timeout, self.producer.context().log.last_error())
    }
}

/// rdkafka takes only UTF-8 names, and a replay must keep any.
#[allow(unsafe_code)]
pub(crate) fn owned_headers<'a>(headers: impl Iterator<Item = Header<'a>>) -> OwnedHeaders {
    headers.fold(OwnedHeaders::new(), |headers, (name, value)| {
        // SAFETY: `insert` hands the name's pointer and length to C, and never reads it as text.
        let key = unsafe { str::from_utf8_unchecked(name) };
        headers.insert(rdkafka::message::Header { key, value })
    })
}
