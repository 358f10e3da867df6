//! # Lesson: call once, skip on failure
//!
//! - **What it does:** one call per record. Whatever the answer, it moves on.
//! - **What it guarantees:** it keeps up, and a failing service never holds it back.
//! - **How it fails:** each failed call loses its record, because the commit passes it all the same.
//! - **What to watch:** `skipped: LOST once committed`, while its lag is the lowest on the page.
//! - **What to change:** `PERCENT_OF_ERROR` of `mock-service`. The loss follows it.
//!
//! The idea is in `consume`. What it needs in order to hold up comes next, and the set-up last.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{
    self, ConsumerLog, ConsumerSettings, POLL_TIMEOUT, hardening, unless_partition_is_gone,
};
use common::service::{self, Service};
use common::settings::{Defaults, Env, Retries};
use common::time::Timer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};

fn consume(
    consumer: &BaseConsumer<Context>,
    settings: &ConsumerSettings,
    service: &Service,
    shutdown: &Shutdown,
) -> Result<()> {
    let log = &consumer.context().log;
    let mut commit_timer = Timer::every(settings.commit_interval);
    while !shutdown.is_cancelled() {
        let polled = consumer.poll(POLL_TIMEOUT);
        log.polled();
        match polled {
            Some(Ok(record)) => {
                match service.call(&record) {
                    Ok(()) => log.delivered(&record, 1),
                    // Not stored, so the next start reads it again.
                    Err(_) if shutdown.is_cancelled() => break,
                    Err(error) => log.skipped(&record, 1, &error, consumer.assignment_lost()),
                }
                // Stores the record's offset + 1, which says "everything before this is done".
                // A commit has no way to say "except that one", so a failed record is gone.
                let stored = consumer.store_offset_from_message(&record);
                stored.or_else(unless_partition_is_gone)?;
            }
            // The client gets over most errors by itself, such as a broker's restart.
            Some(Err(error)) => kafka::fail_if_fatal(consumer, &error)?,
            None => {}
        }
        if commit_timer.is_due() {
            commit(consumer);
        }
    }
    commit(consumer);
    Ok(())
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
}

// Only sends librdkafka's lines to the log. An empty `impl ClientContext` would do.
common::impl_client_context!(Context, ConsumerLog);

impl ConsumerContext for Context {
    /// Runs inside `poll`, while the old assignment still holds.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // Without this commit the next owner repeats the work since the last one. But a lost
        // partition may have its next owner already, whose work a commit could undo.
        if matches!(rebalance, Rebalance::Revoke(_)) && !consumer.assignment_lost() {
            commit(consumer);
        }
        self.log.rebalance(consumer, rebalance);
    }
}

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("KAFKA_GROUP_ID", "no-retriable-consumer-group"),
        ("KAFKA_NUMBER_RETRY", "0"),
    ],
];

pub fn main() -> ExitCode {
    common::run_blocking("no-retry-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let mut settings = ConsumerSettings::read(env)?;
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    if settings.retries != Retries::AtMost(0) {
        let advice = "expected 0, as this consumer never retries: use consumer-limited for N retries, or consumer-infinite for -1";
        return Err(env.refuse("KAFKA_NUMBER_RETRY", advice).into());
    }
    let service = Service::new(env, shutdown)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let log = ConsumerLog::new(&settings);
    let consumer = create_consumer(&settings, Context { log })?;
    consumer.subscribe(&[&settings.topic.name])?;
    let result = kafka::watch(&consumer, || {
        consume(&consumer, &settings, &service, shutdown)
    });
    hardening::close_within(Duration::from_secs(3), consumer);
    result
}
