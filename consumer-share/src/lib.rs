//! # Lesson: a share group, with an answer for each record
//!
//! - **What it does:** Kafka 4.2's queue. The broker lends it records under a lock, and it answers
//!   for each: *accept* when done, *release* to have it again, *reject* to drop it.
//! - **What it guarantees:** no record holds up another, and there may be more members than partitions.
//! - **How it fails:** a released record comes back at once, and after five deliveries the broker
//!   drops it. So an outage loses records in seconds, with a lag of 0. Work that outlasts the lock
//!   is repeated, and there is no order.
//! - **What to watch:** `delivery=5`, after which that record is never seen again.
//! - **What to change:** `ON_FAILURE=hold` keeps a failed record and calls again, which outlasts an outage;
//!   `RECORD_LOCK_MS` is how long the broker waits for an answer.
//!
//! The idea is in `consume` and `work_on`. The set-up comes last.

mod group;
mod native;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{self, ConsumerSettings, POLL_TIMEOUT};
use common::service::{self, Service};
use common::settings::{BadSetting, Choice, Defaults, Env, Millis};
use common::time::{Short, Timer};
pub use group::GROUP_SETTINGS;
pub use native::set_group_config;
use native::{Acknowledgement, Acquired, ShareConsumer};
use rdkafka::Message;
use rdkafka::error::RDKafkaErrorCode as Code;
use serde::Deserialize;
use tracing::{info, warn};

/// What the service answers to a record that can never succeed.
const PERMANENT: [u16; 4] = [400, 413, 415, 422];
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);

fn consume(
    consumer: &mut ShareConsumer,
    lesson: &Lesson,
    settings: &ConsumerSettings,
    service: &Service,
    shutdown: &Shutdown,
) -> Result<()> {
    while !shutdown.is_cancelled() {
        let records = consumer.poll(POLL_TIMEOUT).context("cannot poll")?;
        let acquired_at = Instant::now();
        for record in &records {
            let acknowledgement = match shutdown.is_cancelled() {
                true => Acknowledgement::Release,
                false => work_on(record, lesson, settings, service, shutdown),
            };
            consumer.acknowledge(record, acknowledgement)?;
        }
        // So far the answers are only in memory. The next poll would send them too, but this
        // call tells whether the broker has taken them.
        for (partition, error) in consumer.commit_sync(COMMIT_TIMEOUT)? {
            let (held, lock) = (acquired_at.elapsed(), lesson.record_lock_ms.0);
            if error == Code::InvalidRecordState {
                let (held, lock) = (Short(held), Short(lock));
                warn!(
                    event = "lock_expired",
                    partition,
                    polled = records.len(),
                    "too late after {held}, with a lock of {lock}: these records come again"
                );
            } else {
                let error = error.to_string();
                warn!(
                    event = "commit_refused",
                    partition, error, "acknowledgements refused: these records come again"
                );
            }
        }
    }
    Ok(())
}

fn work_on(
    Acquired { message, delivery }: &Acquired,
    lesson: &Lesson,
    settings: &ConsumerSettings,
    service: &Service,
    shutdown: &Shutdown,
) -> Acknowledgement {
    let (partition, offset) = (message.partition(), message.offset());
    let mut reminder = Timer::now_and_every(Duration::from_secs(5));
    loop {
        let Err(failure) = service.call(message) else {
            info!(
                event = "delivered",
                partition, offset, delivery, "delivered: accept"
            );
            return Acknowledgement::Accept;
        };
        let error = failure.to_string();
        if failure.status().is_some_and(|it| PERMANENT.contains(&it)) {
            // Kafka 4.2 has no dead-letter topic for it: this line is all that is left.
            warn!(
                event = "rejected",
                partition, offset, delivery, error, "failed for good: reject"
            );
            return Acknowledgement::Reject;
        }
        if lesson.on_failure.0 == OnFailure::Release || shutdown.is_cancelled() {
            // It comes back with no backoff, until its deliveries reach the broker's
            // group.share.delivery.count.limit. Then it is dropped, and nobody is told.
            warn!(
                event = "released",
                partition, offset, delivery, error, "call failed: release"
            );
            return Acknowledgement::Release;
        }
        // Only a poll spends deliveries, so a member that does not poll spends none. But the locks
        // in its hand run out, and this client cannot renew them.
        if reminder.is_due() {
            warn!(
                event = "call_failed",
                partition, offset, delivery, error, "call failed, holding it and calling again"
            );
        }
        common::time::sleep(settings.retry_backoff, shutdown);
    }
}

const GROUP: &str = "share-group";

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("KAFKA_GROUP_ID", GROUP),
        ("KAFKA_MAX_POLL_RECORDS", "10"),
        ("ON_FAILURE", "release"),
        ("RETRY_BACKOFF_MS", "100"),
        ("RECORD_LOCK_MS", "30000"),
    ],
];

#[derive(Deserialize)]
struct Lesson {
    on_failure: Choice<OnFailure>,
    record_lock_ms: Millis<1000>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OnFailure {
    Release,
    Hold,
}

pub fn default_group(_: &Env) -> Result<&'static str, BadSetting> {
    Ok(GROUP)
}

pub fn main() -> ExitCode {
    common::run_blocking("share-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let (settings, lesson) = (ConsumerSettings::read(env)?, env.read::<Lesson>()?);
    let service = Service::new(env, shutdown)?;
    let mut config = settings.config.clone();
    anyhow::ensure!(
        !kafka::uses_tokens(&config),
        "this lesson cannot log in with OAUTHBEARER"
    );
    // The broker decides these for a share group, and librdkafka refuses them.
    for property in ["heartbeat.interval.ms", "auto.offset.reset"] {
        config.remove(property);
    }
    // By default the next poll accepts all records of the last, whatever became of them.
    config.set("share.acknowledgement.mode", "explicit");
    // All locks of one poll start together, so the last record's runs during the others' calls.
    // The broker goes over this number rather than split a producer's batch.
    config.set("max.poll.records", settings.max_poll_records.to_string());
    settings.block_until_stack_is_up(&service, shutdown)?;
    if shutdown.is_cancelled() {
        return Ok(());
    }
    let mut consumer = ShareConsumer::new(&config)
        .map_err(|why| BadSetting(format!("{}: {why}", kafka::BAD_CONFIG)))?;
    group::configure(env, &settings, lesson.record_lock_ms.0)?;
    consumer.subscribe(&settings.topic.name)?;
    tokio::spawn(group::explain_silence(settings.clone()));
    consume(&mut consumer, &lesson, &settings, &service, shutdown)
}
