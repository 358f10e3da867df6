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

mod rounds;

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use common::Shutdown;
use common::attempts::Attempts;
use common::kafka::{self, ConsumerSettings, Member, log_commit, log_poll_budget, offset_list};
use common::service::{self, Service};
use common::settings::{Defaults, Env};
use common::time::{Timer, sleep};
use rdkafka::Message;
use rdkafka::consumer::{CommitMode, Consumer};
use rounds::Rounds;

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
    let settings = ConsumerSettings::read(env)?;
    let service = Service::new(env, shutdown)?;
    log_poll_budget(&settings, &service);
    settings.block_until_stack_is_up(&service, shutdown)?;

    let mut rounds = Rounds::default();
    while !shutdown.is_cancelled() {
        // All that a new consumer knows is the group's commit, and that has not moved.
        let consumer = Member::join(&settings)?;
        rounds.begin();
        consume_until_evicted(&consumer, &settings, &service, &mut rounds, shutdown)?;
    }
    Ok(())
}

fn consume_until_evicted(
    consumer: &Member,
    settings: &ConsumerSettings,
    service: &Service,
    rounds: &mut Rounds,
    shutdown: &Shutdown,
) -> Result<()> {
    let mut commit_timer = Timer::every(settings.commit_interval);
    'polling: while !shutdown.is_cancelled() {
        let mut next_offsets = BTreeMap::new();
        for record in rounds.poll_records(consumer, settings.max_poll_records)? {
            let mut attempts = Attempts::new(&record, settings.retries);
            // No poll in here. Heartbeats go on in the background, but they only show that the
            // process lives. That it makes progress is shown by polling.
            loop {
                if shutdown.is_cancelled() {
                    break 'polling;
                }
                attempts.count();
                match service.call(&record) {
                    Ok(()) => break attempts.log_delivered(),
                    Err(_) if shutdown.is_cancelled() => break 'polling,
                    Err(failure) if attempts.any_left() => {
                        attempts.log_failed("retrying", &failure, Some(consumer.since_poll()));
                        sleep(settings.retry_backoff, shutdown);
                    }
                    Err(failure) => break attempts.log_skipped(&failure, consumer.is_evicted()),
                }
            }
            consumer.store_offset(record.topic(), record.partition(), record.offset())?;
            next_offsets.insert(record.partition(), record.offset() + 1);
        }
        if commit_timer.is_due() || consumer.is_evicted() {
            // Explicit offsets reach the broker, which refuses a member that it no longer knows.
            // Under group.protocol=consumer it would take them, so there librdkafka must refuse.
            let result = if consumer.is_evicted() && !settings.uses_consumer_protocol() {
                consumer.commit(
                    &offset_list(&settings.topic.name, next_offsets)?,
                    CommitMode::Sync,
                )
            } else {
                consumer.commit_consumer_state(CommitMode::Sync)
            };
            if !log_commit(consumer, result) && consumer.is_evicted() {
                return Ok(());
            }
        }
    }
    log_commit(consumer, consumer.commit_consumer_state(CommitMode::Sync));
    Ok(())
}
