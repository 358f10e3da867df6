//! # Lesson: retry N times inside the poll loop, then skip
//!
//! - **What it does:** up to N + 1 calls per record, one after the other, between two polls.
//! - **What it guarantees:** order, and that no record holds it up for more than N + 1 calls.
//! - **How it fails:** an outage that outlasts the retries still loses records. And while it
//!   retries it does not poll: enough retries, slow calls or records per poll get it evicted.
//! - **What to watch:** `attempt=11/11` and `LOST`; its first warning or note, the worst case.
//! - **What to change:** `KAFKA_NUMBER_RETRY`. At 75% failures, N retries lose 0.75^(N + 1) of the records.
//!
//! The idea is in `consume`. What it needs in order to hold up comes next, and the set-up last.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{
    self, ConsumerLog, ConsumerSettings, POLL_TIMEOUT, hardening, partitions_of,
    unless_partition_is_gone,
};
use common::service::{self, Service};
use common::settings::{Defaults, Env};
use common::time::{Timer, sleep};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::message::{Message, OwnedMessage};

fn consume(
    consumer: &BaseConsumer<Context>,
    settings: &ConsumerSettings,
    service: &Service,
    shutdown: &Shutdown,
) -> Result<()> {
    let log = &consumer.context().log;
    let mut commit_timer = Timer::every(settings.commit_interval);
    'polling: while !shutdown.is_cancelled() {
        // The clock of max.poll.interval.ms starts here, and runs through all of these records.
        for record in poll_up_to(consumer, settings.max_poll_records)? {
            for attempt in 1.. {
                if shutdown.is_cancelled() {
                    break 'polling;
                }
                match service.call(&record) {
                    Ok(()) => log.delivered(&record, attempt),
                    // Not stored, so the next start reads it again.
                    Err(_) if shutdown.is_cancelled() => break 'polling,
                    Err(error) if settings.retries.are_left_after(attempt) => {
                        log.failed(&record, attempt, &error, "retrying", Some(log.since_poll()));
                        sleep(settings.retry_backoff, shutdown);
                        continue;
                    }
                    Err(error) => log.skipped(&record, attempt, &error, consumer.assignment_lost()),
                }
                break;
            }
            // Delivered or given up: the offset cannot tell the two apart. `store_offset` adds 1,
            // as a commit names the next record to read. `store_offsets` and `commit` do not.
            let stored = consumer.store_offset(record.topic(), record.partition(), record.offset());
            stored.or_else(unless_partition_is_gone)?;
        }
        // After an eviction this is refused. The next poll joins again, at the old commit.
        if commit_timer.is_due() {
            commit(consumer);
        }
    }
    commit(consumer);
    Ok(())
}

/// Up to `most` records that are ready, as one `poll` of the Java client returns them.
fn poll_up_to(consumer: &BaseConsumer<Context>, most: usize) -> Result<Vec<OwnedMessage>> {
    let (mut records, mut timeout) = (Vec::new(), POLL_TIMEOUT);
    while records.len() < most {
        let polled = consumer.poll(timeout);
        consumer.context().log.polled();
        match polled {
            Some(Ok(record)) => records.push(record.detach()),
            // The client gets over most errors by itself, such as a broker's restart.
            Some(Err(error)) => kafka::fail_if_fatal(consumer, &error)?,
            None => {
                // That poll may have run a revoke. The next owner reads those records again.
                let owned = partitions_of(&consumer.assignment()?);
                records.retain(|record| owned.contains(&record.partition()));
                break;
            }
        }
        timeout = Duration::ZERO;
    }
    Ok(records)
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
        ("KAFKA_GROUP_ID", "limited-retriable-consumer-group"),
        ("KAFKA_NUMBER_RETRY", "10"),
        ("KAFKA_MAX_POLL_RECORDS", "1"),
        ("RETRY_BACKOFF_MS", "0"),
    ],
];

pub fn main() -> ExitCode {
    common::run_blocking("limited-retries-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let mut settings = ConsumerSettings::read(env)?;
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    let mut service = Service::new(env, shutdown)?;
    kafka::announce_poll_budget(&settings, &mut service);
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
