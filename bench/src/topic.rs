//! The topics that the subjects read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::handler::value;
use crate::plan::{Content, PARTITIONS, is_bad};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A topic of our own, deleted when this is dropped.
pub(crate) struct Topic {
    pub(crate) name: String,
    pub(crate) content: Content,
    config: ClientConfig,
    producer: BaseProducer,
}

pub(crate) fn unique_name() -> String {
    format!(
        "bench-{}",
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_micros()
    )
}

impl Topic {
    pub(crate) fn create(bootstrap_server: &str, content: Content, linger_ms: u32) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", bootstrap_server);
        let name = unique_name();
        let new_topic = NewTopic::new(&name, PARTITIONS, TopicReplication::Fixed(1));
        let created = administer(&config, async |admin, options| {
            admin.create_topics([&new_topic], options).await
        })?;
        for result in created.with_context(|| format!("no answer from {bootstrap_server}"))? {
            result.map_err(|(name, code)| anyhow!("could not create {name}: {code}"))?;
        }
        let producer = config
            .clone()
            .set("enable.idempotence", "true")
            .set("delivery.report.only.error", "true")
            .set("linger.ms", linger_ms.to_string())
            .create()?;
        let topic = Self {
            name,
            content,
            config,
            producer,
        };
        let deadline = Instant::now() + TIMEOUT;
        while let Err(error) = topic.len() {
            ensure!(
                Instant::now() < deadline,
                "the new topic has no leader: {error}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(topic)
    }

    pub(crate) fn fill(&self) -> Result<()> {
        let records = self.content.records;
        (0..records).try_for_each(|number| self.send(number))?;
        self.producer.flush(TIMEOUT)?;
        let written = self.len()?;
        ensure!(
            written == records,
            "only {written} of {records} records were written"
        );
        Ok(())
    }

    /// Writes at a steady rate until `stop` is set.
    pub(crate) fn feed(&self, per_second: u32, stop: &AtomicBool) -> Result<()> {
        let began = Instant::now();
        for number in (0..).take_while(|_| !stop.load(Relaxed)) {
            let due = began + Duration::from_secs(number) / per_second;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.send(number)?;
        }
        Ok(())
    }

    fn send(&self, number: u64) -> Result<()> {
        let key = match self.content.has_lone_bad_records && is_bad(number) {
            true => (number + self.content.keys) as i32,
            false => (number % self.content.keys) as i32,
        };
        let (key_bytes, value) = (key.to_be_bytes(), value(number, self.content.value_bytes));
        loop {
            let record = BaseRecord::to(&self.name)
                .partition(key % PARTITIONS)
                .key(&key_bytes)
                .payload(&value);
            match self.producer.send(record) {
                Err((error, _))
                    if error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull) =>
                {
                    self.producer.poll(Duration::from_millis(5));
                }
                sent => return sent.map_err(|(error, _)| error.into()),
            }
        }
    }

    fn len(&self) -> Result<u64> {
        let end = |partition| {
            Ok(self
                .producer
                .client()
                .fetch_watermarks(&self.name, partition, TIMEOUT)?
                .1 as u64)
        };
        (0..PARTITIONS).map(end).sum()
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        let deleted = administer(&self.config, async |admin, options| {
            admin.delete_topics(&[&self.name], options).await
        });
        if !matches!(deleted, Ok(Ok(_))) {
            eprintln!("could not delete the topic {}", self.name);
        }
    }
}

fn administer<T>(
    config: &ClientConfig,
    call: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
) -> Result<T> {
    let (admin, options) = (
        config.create()?,
        AdminOptions::new().request_timeout(Some(TIMEOUT)),
    );
    Ok(tokio::runtime::Builder::new_current_thread()
        .build()?
        .block_on(call(&admin, &options)))
}
