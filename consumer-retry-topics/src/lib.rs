//! # Lesson: move a failed record to a retry topic, and go on
//!
//! - **What it does:** what Spring's `@RetryableTopic` does. A failed record is written to
//!   `<topic>-retry-1000`, and tried again a second later. Each failure moves it to a topic with a
//!   longer delay, and the last to `<topic>-dlt`.
//! - **What it guarantees:** no record is lost, and none holds up another: the commit passes a
//!   failed record only once the broker has its copy.
//! - **How it fails:** later records of a key overtake the one that waits. And an outage that
//!   outlasts the delays sends healthy records to the dead-letter topic.
//! - **What to watch:** `an older value overwrites a newer one`.
//! - **What to change:** `RETRY_DELAYS_MS` has one delay for each retry topic.
//!
//! The idea is in `consume` and `Worker::handle`.
//! What it needs in order to hold up comes next, and the set-up last.

mod headers;
mod overwrites;
mod tiers;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{
    self, ClientLog, ConsumerLog, ConsumerSettings, hardening, unless_partition_is_gone,
};
use common::kafka::{POLL_TIMEOUT, lock, offset_list, set_default};
use common::service::{self, Service};
use common::settings::{BadSetting, Defaults, Env};
use common::time::{Short, Timer};
use headers::Attempt;
use overwrites::Overwrites;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError::MessageProduction, RDKafkaErrorCode::MessageSizeTooLarge};
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{Message, Offset};
pub use tiers::Tiers;
use tokio::runtime::Handle;
use tracing::{info, warn};

const SEEK_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a partition waits after a record of it could not be moved.
const WRITE_BACKOFF: Duration = Duration::from_secs(1);

fn consume(
    consumer: &BaseConsumer<Context>,
    worker: &mut Worker<'_>,
    settings: &ConsumerSettings,
    shutdown: &Shutdown,
) -> Result<()> {
    let Context { log, paused } = &**consumer.context();
    let mut commit_timer = Timer::every(settings.commit_interval);
    while !shutdown.is_cancelled() {
        let polled = consumer.poll(POLL_TIMEOUT);
        log.polled();
        match polled {
            Some(Ok(record)) => match worker.handle(&record) {
                Progress::Done => {
                    let stored = consumer.store_offset_from_message(&record);
                    stored.or_else(unless_partition_is_gone)?;
                }
                // A topic has one delay, so no record behind this one is due sooner. To sleep
                // would hold up the other topics, and risk an eviction.
                Progress::AgainIn(wait) => {
                    let (topic, partition) = (record.topic(), record.partition());
                    consumer.pause(&offset_list(topic, [(partition, 0)])?)?;
                    let offset = Offset::Offset(record.offset());
                    let rewound = consumer.seek(topic, partition, offset, SEEK_TIMEOUT);
                    rewound.or_else(unless_partition_is_gone)?;
                    lock(paused).insert((topic.to_owned(), partition), Instant::now() + wait);
                }
            },
            // The client gets over most errors by itself, such as a broker's restart.
            Some(Err(error)) => kafka::fail_if_fatal(consumer, &error)?,
            None => {}
        }
        for ((topic, partition), _) in lock(paused).extract_if(.., |_, at| *at <= Instant::now()) {
            consumer.resume(&offset_list(&topic, [(partition, 0)])?)?;
            // Any request wakes the fetcher, which a resume alone leaves asleep for up to a second.
            _ = consumer.fetch_watermarks(&topic, partition, POLL_TIMEOUT);
        }
        if commit_timer.is_due() {
            commit(consumer);
        }
    }
    commit(consumer);
    Ok(())
}

enum Progress {
    /// Delivered, or safe in the next topic: the commit may pass it.
    Done,
    AgainIn(Duration),
}

struct Worker<'a> {
    group: &'a str,
    tiers: &'a Tiers,
    service: Service,
    producer: FutureProducer<ClientLog>,
    /// For a record that fitted its own topic only because it was compressed.
    compressing: FutureProducer<ClientLog>,
    overwrites: Overwrites,
    shutdown: &'a Shutdown,
}

impl Worker<'_> {
    fn handle(&mut self, record: &BorrowedMessage<'_>) -> Progress {
        let this = match self.tiers.is_retry_topic(record.topic()) {
            true => Attempt::from_headers(record, self.group),
            false => Attempt::first(record, self.group),
        };
        // Each group that reads the topic writes to the same retry topics.
        if this.group != self.group {
            return Progress::Done;
        }
        if let Some(wait) = this.time_until_due() {
            return Progress::AgainIn(wait);
        }
        // The call and the log name the record by its first place, so that its attempts match up.
        let (partition, offset, attempt) = (this.partition, this.offset, this.number);
        let (key, value) = (record.key(), record.payload());
        let call = self.service.send(this.topic, partition, offset, key, value);
        let error = match Handle::current().block_on(call) {
            Ok(()) => {
                info!(event = "delivered", partition, offset, attempt, "delivered");
                self.overwrites.note_delivery(partition, offset, key, value);
                return Progress::Done;
            }
            // Not stored, so the next start reads it again.
            Err(_) if self.shutdown.is_cancelled() => return Progress::AgainIn(Duration::ZERO),
            Err(error) => error.to_string(),
        };

        let (topic, delay) = self.tiers.after(record.topic());
        let write_with = |producer: &FutureProducer<ClientLog>| {
            let copy = FutureRecord {
                key,
                payload: value,
                headers: Some(this.headers_for_next(record, &error, delay.unwrap_or_default())),
                ..FutureRecord::to(topic)
            };
            // Waits for the acknowledgement. Without that, a commit and a crash would lose the record.
            let sent = Handle::current().block_on(producer.send(copy, Duration::ZERO));
            sent.map_err(|(error, _)| error)
        };
        let written = match write_with(&self.producer) {
            Err(MessageProduction(MessageSizeTooLarge)) => write_with(&self.compressing),
            written => written,
        };
        match (written, delay.map(Short)) {
            (Ok(_), Some(delay)) => {
                warn!(
                    event = "moved",
                    partition, offset, attempt, error, "call failed, waits {delay} in {topic}"
                )
            }
            (Ok(_), None) => {
                warn!(
                    event = "dead_lettered",
                    partition, offset, attempt, error, "call failed, given up to {topic}"
                )
            }
            (Err(error), _) => {
                let error = kafka::with_advice(kafka::describe(&error));
                warn!(
                    event = "write_failed",
                    partition, offset, error, "cannot write to {topic}, so its partition waits"
                );
                return Progress::AgainIn(WRITE_BACKOFF);
            }
        }
        Progress::Done
    }
}

/// Sends the stored offsets to the broker. If it refuses, they stay stored for the next commit.
fn commit(consumer: &BaseConsumer<Context>) {
    let result = consumer.commit_consumer_state(CommitMode::Sync);
    consumer.context().log.commit(consumer, result);
}

/// The variables give bootstrap.servers, group.id, auto.offset.reset and max.poll.interval.ms.
fn create_consumer(settings: &ConsumerSettings, context: Context) -> Result<BaseConsumer<Context>> {
    (settings.config.clone())
        // Both are on by default: `poll` would store each offset before its record is worked on,
        // and a timer would commit it. This loop does both itself.
        .set("enable.auto.offset.store", "false")
        .set("enable.auto.commit", "false")
        .create_with_context(context)
        .context(kafka::BAD_CONFIG)
}

struct Context {
    log: ConsumerLog,
    /// By topic and partition: when its first record is due.
    paused: Mutex<BTreeMap<(String, i32), Instant>>,
}

// Only sends librdkafka's lines to the log. An empty `impl ClientContext` would do.
common::impl_client_context!(Context, ConsumerLog);

impl ConsumerContext for Context {
    /// Runs inside `poll`, while the old assignment still holds.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // A pause outlives a rebalance: a partition that left and came back would stay silent.
        // A record that comes too early now only pauses its partition again.
        lock(&self.paused).clear();
        if let Err(error) = consumer.assignment().and_then(|all| consumer.resume(&all)) {
            let error = error.to_string();
            warn!(
                event = "resume_failed",
                error, "cannot resume before the rebalance"
            );
        }
        // Without this commit the next owner repeats the work since the last one. But a lost
        // partition may have its next owner already, whose work a commit could undo.
        if matches!(rebalance, Rebalance::Revoke(_)) && !consumer.assignment_lost() {
            commit(consumer);
        }
        self.log.rebalance(consumer, rebalance);
    }
}

const GROUP: &str = "retry-topics-group";

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("KAFKA_GROUP_ID", GROUP),
        ("RETRY_DELAYS_MS", "1000,2000,4000"),
        ("DEAD_LETTER_TOPIC", ""),
    ],
];

pub fn default_group(_: &Env) -> Result<&'static str, BadSetting> {
    Ok(GROUP)
}

pub fn main() -> ExitCode {
    common::run_blocking("retry-topics-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let mut settings = ConsumerSettings::read(env)?;
    // A resumed partition has to wait for the fetch that is under way for the others.
    settings.set_defaults([("fetch.wait.max.ms", 50)]);
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    if settings.config.get("auto.offset.reset") != Some("earliest") {
        let why =
            "expected earliest, or a retry topic with no commit yet would skip what waits in it";
        return Err(env.refuse("KAFKA_RESET_STRATEGY", why).into());
    }
    let (tiers, service) = (Tiers::read(env)?, Service::new(env, shutdown)?);
    settings.block_until_stack_is_up(&service, shutdown)?;
    Handle::current().block_on(tiers.create(&settings, shutdown))?;

    let mut config = settings.config.clone();
    // So that any record that could be read can be moved, as far as the broker allows.
    set_default(&mut config, "message.max.bytes", 100_000_000);
    set_default(&mut config, "message.timeout.ms", 5000);
    set_default(&mut config, "partitioner", "murmur2_random");
    let producer = (config.set("acks", "all"))
        .create_with_context(ClientLog::silent())
        .context(kafka::BAD_CONFIG)?;
    let compressing = (config.remove("compression.codec"))
        .set("compression.type", "zstd")
        .set("compression.level", "12")
        .create_with_context(ClientLog::silent())?;

    let (log, paused) = (ConsumerLog::new(&settings), Mutex::default());
    let consumer = create_consumer(&settings, Context { log, paused })?;
    // Spring has a consumer and a group for each of these. One does as well, since it can pause.
    let topics = tiers.retry_topics().chain([settings.topic.name.as_str()]);
    consumer.subscribe(&Vec::from_iter(topics))?;
    let mut worker = Worker {
        group: settings.config.get("group.id").unwrap_or_default(),
        tiers: &tiers,
        service,
        producer,
        compressing,
        overwrites: Overwrites::default(),
        shutdown,
    };
    let result = kafka::watch(&consumer, || {
        consume(&consumer, &mut worker, &settings, shutdown)
    });
    hardening::close_within(Duration::from_secs(3), consumer);
    result
}
