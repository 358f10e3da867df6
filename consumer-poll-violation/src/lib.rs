//! # Lesson: retry inside the loop for too long, be evicted, start over
//!
//! - **What it does:** 21 calls of 4 s for each record, between two polls that must be at most
//!   60 s apart. When it learns of its eviction, it makes a new consumer from scratch.
//! - **What it guarantees:** nothing is lost, but only because nothing is ever committed.
//! - **How it fails:** after 60 s librdkafka takes the loop for dead and leaves the group. The
//!   commit at 84 s is refused, the new consumer reads the same record, and so on for ever.
//! - **What to watch:** `evicted`, `commit refused`, `new consumer, same record`; a lag that only grows.
//! - **What to change:** `KAFKA_MAX_POLL_INTERVAL_MS=90000` or `KAFKA_NUMBER_RETRY=13` ends the
//!   evictions, and then every record is lost instead. The cure is in `consumer-infinite`.
//!
//! The idea is in `consume_until_evicted`.
//! What it needs in order to hold up comes next, and the set-up last.

mod round_log;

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
use round_log::RoundLog;

fn consume_until_evicted(
    consumer: &BaseConsumer<Context>,
    settings: &ConsumerSettings,
    service: &Service,
    shutdown: &Shutdown,
    rounds: &mut RoundLog,
) -> Result<()> {
    let log = &consumer.context().log;
    let mut commit_timer = Timer::every(settings.commit_interval);
    'polling: while !shutdown.is_cancelled() {
        let records = poll_up_to(consumer, settings.max_poll_records)?;
        rounds.polled(&records);
        for record in &records {
            // No poll in here. Heartbeats go on in the background, but they only show that the
            // process lives. That it makes progress is shown by polling.
            for attempt in 1.. {
                if shutdown.is_cancelled() {
                    break 'polling;
                }
                match service.call(record) {
                    Ok(()) => log.delivered(record, attempt),
                    // Not stored, so the next start reads it again.
                    Err(_) if shutdown.is_cancelled() => break 'polling,
                    Err(error) if settings.retries.are_left_after(attempt) => {
                        log.failed(record, attempt, &error, "retrying", Some(log.since_poll()));
                        sleep(settings.retry_backoff, shutdown);
                        continue;
                    }
                    Err(error) => log.skipped(record, attempt, &error, consumer.assignment_lost()),
                }
                break;
            }
            // A commit names the next record to read, so `store_offset` adds 1 to what it is given.
            let stored = consumer.store_offset(record.topic(), record.partition(), record.offset());
            stored.or_else(unless_partition_is_gone)?;
        }
        // librdkafka has left the group, from a thread of its own. This commit comes too late.
        if consumer.assignment_lost() && !records.is_empty() {
            // Explicit offsets reach the broker, which refuses a member that it no longer knows.
            // Under group.protocol=consumer it would take them, so there librdkafka must refuse.
            let result = match kafka::uses_consumer_protocol(&settings.config) {
                false => consumer.commit(&consumer.position()?, CommitMode::Sync),
                true => consumer.commit_consumer_state(CommitMode::Sync),
            };
            let is_refused = result.is_err();
            log.commit(consumer, result);
            if is_refused {
                return Ok(());
            }
        } else if commit_timer.is_due() {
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

/// The variables give bootstrap.servers, group.id, auto.offset.reset and the limit that this lesson
/// breaks, max.poll.interval.ms.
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
        ("KAFKA_GROUP_ID", "max-poll-internal-raising-consumer-group"),
        ("KAFKA_NUMBER_RETRY", "20"),
        ("KAFKA_MAX_POLL_INTERVAL_MS", "60000"),
        ("KAFKA_MAX_POLL_RECORDS", "1"),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", "100"),
        ("DURATION_SLEEP_SERVICE_FAIL", "4000"),
        ("RETRY_BACKOFF_MS", "0"),
    ],
];

pub fn main() -> ExitCode {
    common::run_blocking("max-poll-internal-raising-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let mut settings = ConsumerSettings::read(env)?;
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    let mut service = Service::new(env, shutdown)?;
    kafka::announce_poll_budget(&settings, &mut service);
    settings.block_until_stack_is_up(&service, shutdown)?;

    let mut rounds = RoundLog::default();
    while !shutdown.is_cancelled() {
        // All that a new consumer knows is the group's commit, and that has not moved.
        let log = ConsumerLog::new(&settings);
        let consumer = create_consumer(&settings, Context { log })?;
        consumer.subscribe(&[&settings.topic.name])?;
        let result = kafka::watch(&consumer, || {
            consume_until_evicted(&consumer, &settings, &service, shutdown, &mut rounds)
        });
        hardening::close_within(Duration::from_secs(3), consumer);
        result?;
        rounds.consumer_closed();
    }
    Ok(())
}
