//! Writes progress, for many partitions at once.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};

use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext, Message};
use tokio::sync::oneshot;
use xxhash_rust::xxh3::xxh3_64;

use super::{TIMEOUT, part_key, partition_count};
use crate::client::Place;
use crate::kafka::config::{Login, config_error};
use crate::kafka::context::code_of;
use crate::kafka::producer::producer_config;
use crate::shared::lock;

/// With the longest key, this is still under Kafka's default `max.message.bytes`.
const PART_BYTES: usize = 900_000;

pub(super) struct Job {
    pub(super) topic: String,
    pub(super) key: String,
    pub(super) text: String,
    pub(super) answer: oneshot::Sender<Result<Place, String>>,
}

pub(super) fn serve(member: &ClientConfig, login: &Login, jobs: &mpsc::Receiver<Job>) {
    let mut config = producer_config(member);
    config.set("message.timeout.ms", TIMEOUT.as_millis().to_string());
    // The user's limits are meant for dead-letter records.
    config.remove("queue.buffering.max.kbytes");
    config.remove("queue.buffering.max.messages");
    let context = Context {
        login: login.clone(),
        has_failed: AtomicBool::new(false),
    };
    let producer: ThreadedProducer<Context> = match config.create_with_context(context) {
        Ok(producer) => producer,
        Err(error) => {
            let error = format!(
                "no producer for the progress topic: {}",
                config_error(error)
            );
            return jobs
                .iter()
                .for_each(|job| drop(job.answer.send(Err(error.clone()))));
        }
    };
    // The producer would wait for a topic that is missing. Asking first names the cause at once.
    let mut counts = BTreeMap::new();
    while let Ok(first) = jobs.recv() {
        let has_failed = producer.context().has_failed.swap(false, Relaxed);
        counts.retain(|_, count: &mut Result<_, _>| count.is_ok() && !has_failed);
        for job in std::iter::once(first).chain(jobs.try_iter()) {
            let count = counts.entry(job.topic.clone());
            match *count.or_insert_with(|| partition_count(producer.client(), &job.topic)) {
                Ok(count) => send(&producer, job, count),
                Err(code) => drop(job.answer.send(Err(explain(&job.topic, code)))),
            }
        }
    }
}

fn send(producer: &ThreadedProducer<Context>, job: Job, partitions: usize) {
    let Job {
        topic,
        key,
        text,
        answer,
    } = job;
    let partition = (xxh3_64(key.as_bytes()) % partitions as u64) as i32;
    let parts = text.as_bytes().chunks(PART_BYTES);
    let count = parts.len();
    let write = Arc::new(Mutex::new(Write {
        place: Place {
            topic: topic.clone(),
            partition,
            offset: i64::MAX,
        },
        unanswered: count,
        answer: Some(answer),
    }));
    for (index, part) in parts.enumerate() {
        let (key, value) = (
            part_key(&key, index),
            [format!("{count} ").as_bytes(), part].concat(),
        );
        let record = BaseRecord::with_opaque_to(&topic, Arc::clone(&write));
        if let Err((error, _)) =
            producer.send(record.partition(partition).key(&key).payload(&value))
        {
            return producer.context().note(&write, Err(error));
        }
    }
}

fn explain(topic: &str, code: Code) -> String {
    let advice = match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::UnknownPartition => {
            return format!(
                "the topic {topic} does not exist: create it with cleanup.policy=compact"
            );
        }
        Code::TopicAuthorizationFailed => "the user needs the ACLs Write, Read and Describe on it",
        Code::MessageSizeTooLarge => "raise its max.message.bytes to Kafka's default of 1048588",
        Code::MessageBatchTooLarge => "raise its segment.bytes to 1048576 or more",
        Code::InvalidRecord => "does it validate its records against a schema?",
        Code::InvalidTimestamp => {
            "this machine's clock is outside its message.timestamp.before.max.ms or \
             message.timestamp.after.max.ms"
        }
        _ => "does it exist, is its leader up, and are min.insync.replicas in sync?",
    };
    format!("the topic {topic} cannot be written: {code}: {advice}")
}

/// A text whose parts are under way.
struct Write {
    place: Place,
    unanswered: usize,
    answer: Option<oneshot::Sender<Result<Place, String>>>,
}

struct Context {
    login: Login,
    /// Whether the topic has to be looked up again.
    has_failed: AtomicBool,
}

impl Context {
    fn note(&self, write: &Mutex<Write>, offset: Result<i64, KafkaError>) {
        let mut write = lock(write);
        write.unanswered -= 1;
        let result = match offset {
            Ok(offset) => {
                write.place.offset = write.place.offset.min(offset);
                if write.unanswered > 0 {
                    return;
                }
                Ok(write.place.clone())
            }
            Err(error) => {
                self.has_failed.store(true, Relaxed);
                Err(explain(&write.place.topic, code_of(error)))
            }
        };
        if let Some(answer) = write.answer.take() {
            let _ = answer.send(result);
        }
    }
}

impl ProducerContext for Context {
    type DeliveryOpaque = Arc<Mutex<Write>>;

    fn delivery(&self, result: &DeliveryResult<'_>, write: Self::DeliveryOpaque) {
        let offset = result.as_ref().map(Message::offset);
        self.note(&write, offset.map_err(|(error, _)| error.clone()));
    }
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        self.login.token()
    }

    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, _: KafkaError, _: &str) {}
}
