//! # The answer: `kafka-retry` in a page
//!
//! - **What it does:** calls the service for many keys at once, retries a failed record from
//!   memory while the other keys go on, and dead-letters what can never succeed.
//! - **What it guarantees:** no loss, order by key, no eviction, and no duplicates when
//!   members come and go cleanly. `docs/library.md` has the whole list, with its limits.
//! - **How it fails:** a crash repeats the work since the last commit.
//! - **What to watch:** `circuit breaker opened` in an outage; a poison record that blocks nothing.
//! - **What to change:** `KAFKA_NUMBER_RETRY`, `ORDERING`, `CONCURRENCY`.
//!
//! The other files make it a relay for a service in any language: see `docs/relay.md`.

mod batch;
mod caller;
mod client_certificate;
mod connection;
mod connections;
mod failures;
mod open_files;
mod payload;
mod probes;
mod progress_topic;
mod record_headers;
mod relay;
mod retry_after;
mod service_headers;
mod settings;
mod topics;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use common::Shutdown;
use common::settings::Env;
use kafka_retry::{Consumer, Failure, Handle, Handler, Record};
use tracing::info;

use crate::probes::Stage;
use crate::progress_topic::ProgressTopic;
pub use crate::progress_topic::default_progress_topic;
use crate::relay::Relay;
pub use crate::service_headers::is_header_variable;
pub use crate::settings::DEFAULTS;
use crate::settings::Settings;
use crate::topics::Topics;

pub fn main() -> ExitCode {
    common::run("resilient-consumer", DEFAULTS, run)
}

async fn run(env: Env, shutdown: Shutdown) -> Result<()> {
    let (topics, mut kafka) = Topics::read(&env)?;
    settings::set_properties(&mut kafka);
    let settings = Settings::read(&env, &kafka)?;
    let progress_topic = ProgressTopic::read(&env, &topics, &kafka)?;
    let relay = Relay::new(&env, &kafka, &shutdown)?;
    let stage = probes::serve(settings.metrics_addr, &shutdown).await?;
    topics.ensure(&kafka, &shutdown).await?;
    stage.send_replace(Stage::WaitingForService);
    relay.caller.service.wait_until_up().await;

    let has_several_topics = topics.sources.len() > 1;
    let builder = Consumer::builder(kafka.config, topics.sources.clone())
        .ordering(settings.ordering())
        .concurrency(open_files::make_room_for(settings.concurrency.0))
        .max_attempts(kafka.retries.calls())
        .backoff(kafka.retry_backoff, settings.retry_backoff_max_ms.0)
        .circuit_breaker(settings.circuit_breaker.0)
        .max_calls_per_second(settings.max_calls_per_second.map(|rate| rate.0))
        .max_buffered_records(settings.max_buffered_records.0 as usize)
        .max_buffered_bytes(settings.max_buffered_bytes.0 as usize)
        // The call has its own: SERVICE_TIMEOUT_MS.
        .attempt_timeout(Duration::MAX)
        .dead_letter_topic_for(move |source| topics.dead_letter_topic(source))
        .progress_topic(&progress_topic.name)
        .commit_interval(kafka.commit_interval.max(Duration::from_millis(1)))
        // Leaves time for the last commit before the process's own deadline.
        .drain_timeout(Duration::from_secs(4))
        .oauth_token(cluster::oauth_token);
    let (relay, on_start) = (&relay, |handle: Handle| {
        stage.send_replace(Stage::Running(handle.clone()));
        tokio::spawn(progress_topic.create_when_needed(handle));
    });
    let Some(batch_size) = settings.max_batch_records else {
        let consumer = builder.build(|record| async move {
            noted(&record, relay.deliver(&record).await, has_several_topics)
        })?;
        return consume(consumer, on_start, &shutdown).await;
    };
    let (size, wait) = (batch_size.0 as usize, settings.max_batch_wait_ms.0);
    let consumer = builder.build_batch(size, wait, |records| async move {
        let results = records.iter().zip(relay.deliver_batch(&records).await?);
        Ok(results
            .map(|(record, result)| noted(record, result, has_several_topics))
            .collect())
    })?;
    consume(consumer, on_start, &shutdown).await
}

async fn consume(
    consumer: Consumer<impl Handler>,
    on_start: impl FnOnce(Handle),
    shutdown: &Shutdown,
) -> Result<()> {
    on_start(consumer.handle());
    Ok(consumer.run(shutdown.cancelled()).await?)
}

fn noted(record: &Record, result: Result<(), Failure>, names_topic: bool) -> Result<(), Failure> {
    result.inspect(|()| {
        let topic = names_topic.then(|| record.topic());
        let (partition, offset) = (record.partition(), record.offset());
        info!(event = "delivered", topic, partition, offset, attempt = %record.attempt(), "delivered");
    })
}
