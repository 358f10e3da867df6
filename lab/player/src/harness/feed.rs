//! Writes a trial's records, and knows the place of each id.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use cluster::lock;
use mock_service::api::RecordId;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DeliveryResult, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message};
use tokio::task::JoinSet;

use super::kafka::PARTITIONS;
use crate::scenario::Odd;
use crate::subject::Subject;

const STEADY_GAP: Duration = Duration::from_millis(250);

#[derive(Debug, Clone)]
pub(super) struct Written {
    /// `None` until the broker has acknowledged it.
    pub(super) place: Option<RecordId>,
    pub(super) key: Option<Vec<u8>>,
    pub(super) odd: Option<Odd>,
}

/// Every record of the trial, by the number of its id.
#[derive(Default)]
pub(super) struct Catalog {
    records: Mutex<BTreeMap<u64, Written>>,
    failure: Mutex<Option<String>>,
}

impl Catalog {
    pub(super) fn records(&self) -> BTreeMap<u64, Written> {
        lock(&self.records).clone()
    }

    pub(super) fn has(&self, id: u64) -> bool {
        lock(&self.records).contains_key(&id)
    }

    pub(super) fn key_at(&self, place: RecordId) -> Option<Vec<u8>> {
        let records = lock(&self.records);
        records
            .values()
            .find(|it| it.place == Some(place))?
            .key
            .clone()
    }

    /// The places of those ids that are this trial's. A program can be quicker than the acknowledgement.
    pub(super) async fn places(&self, ids: &[u64]) -> Vec<RecordId> {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let places = Vec::from_iter(
                (ids.iter()).filter_map(|id| Some(lock(&self.records).get(id)?.place)),
            );
            if places.iter().all(Option::is_some) || Instant::now() > deadline {
                return places.into_iter().flatten().collect();
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

struct Receipts(Arc<Catalog>);

impl ClientContext for Receipts {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}

impl ProducerContext for Receipts {
    type DeliveryOpaque = Box<u64>;

    fn delivery(&self, result: &DeliveryResult<'_>, id: Box<u64>) {
        match result {
            Ok(message) => {
                let place = RecordId::new(message.partition(), message.offset());
                (lock(&self.0.records).entry(*id)).and_modify(|it| it.place = Some(place));
            }
            Err((error, _)) => *lock(&self.0.failure) = Some(error.to_string()),
        }
    }
}

struct Writer {
    producer: ThreadedProducer<Receipts>,
    catalog: Arc<Catalog>,
    subject: Arc<Subject>,
    topic: String,
}

impl Writer {
    fn write(&self, odd: Option<Odd>) -> Result<()> {
        let (sample, mut records) = (&self.subject.sample, lock(&self.catalog.records));
        let (id, nth) = (sample.ids.next()?, records.len() as u64);
        let record = sample.copy(id, nth, odd);
        let mut message = BaseRecord::<[u8], [u8], _>::with_opaque_to(&self.topic, Box::new(id));
        (message.key, message.payload) = (record.key.as_deref(), record.value.as_deref());
        // In turn, so that a trial can name a record by its place.
        message.partition = Some((nth % PARTITIONS as u64) as i32);
        for (key, value) in &record.headers {
            let headers = message.headers.take().unwrap_or_else(OwnedHeaders::new);
            let value = Some(value);
            message.headers = Some(headers.insert(Header { key, value }));
        }
        self.producer.send(message).map_err(|(error, _)| error)?;
        let (place, key) = (None, record.key);
        records.insert(id, Written { place, key, odd });
        Ok(())
    }
}

pub(crate) struct Feed {
    writer: Arc<Writer>,
    steady: Mutex<JoinSet<()>>,
}

impl Feed {
    pub(super) fn new(config: &ClientConfig, topic: &str, subject: &Arc<Subject>) -> Result<Self> {
        let catalog = Arc::<Catalog>::default();
        let producer = (config.clone())
            .set("enable.idempotence", "true")
            // A record waits through a restart of the broker.
            .set("message.timeout.ms", "0")
            .set("reconnect.backoff.max.ms", "1000")
            .create_with_context(Receipts(Arc::clone(&catalog)))?;
        let writer = Writer {
            producer,
            catalog,
            subject: Arc::clone(subject),
            topic: topic.to_owned(),
        };
        Ok(Self {
            writer: Arc::new(writer),
            steady: Mutex::default(),
        })
    }

    pub(super) fn catalog(&self) -> &Arc<Catalog> {
        &self.writer.catalog
    }

    pub(crate) fn write(&self, odd: Option<Odd>) -> Result<()> {
        self.writer.write(odd)
    }

    pub(crate) fn start(&self) {
        let writer = Arc::clone(&self.writer);
        lock(&self.steady).spawn(async move {
            let error = loop {
                match writer.write(None) {
                    Ok(()) => tokio::time::sleep(STEADY_GAP).await,
                    Err(error) => break error,
                }
            };
            *lock(&writer.catalog.failure) = Some(error.to_string());
        });
    }

    pub(crate) async fn stop(&self) {
        let mut steady = std::mem::take(&mut *lock(&self.steady));
        steady.shutdown().await;
    }

    /// Returns when the broker has acknowledged all records so far.
    pub(crate) async fn flush(&self) -> Result<()> {
        let (catalog, deadline) = (self.catalog(), Instant::now() + Duration::from_secs(120));
        loop {
            let is_flushed = (lock(&catalog.records).values()).all(|it| it.place.is_some());
            if let Some(why) = &*lock(&catalog.failure) {
                bail!("cannot write a record: {why}");
            } else if is_flushed {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "the broker does not take the trial's records"
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}
