//! # Lesson: retry N times inside the poll loop, then skip
//!
//! - **What it does:** up to N + 1 calls per record, one after the other, between two polls.
//! - **What it guarantees:** order, and that no record holds it up for more than N + 1 calls.
//! - **How it fails:** an outage that outlasts the retries still loses records. And while it
//!   retries it does not poll: enough retries, slow calls or records per poll get it evicted.
//! - **What to watch:** `attempt=11/11` and `LOST`; its first warning or note, the worst case.
//! - **What to change:** `KAFKA_NUMBER_RETRY`. At 75% failures, N retries lose 0.75^(N + 1) of the records.

use std::process::ExitCode;

use anyhow::Result;
use common::Shutdown;
use common::attempts::Attempts;
use common::kafka::{self, ConsumerSettings, Member, log_commit, log_poll_budget};
use common::service::{self, Service};
use common::settings::{Defaults, Env};
use common::time::{Timer, sleep};
use rdkafka::Message;
use rdkafka::consumer::{CommitMode, Consumer};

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
    let settings = ConsumerSettings::read(env)?;
    let service = Service::new(env, shutdown)?;
    log_poll_budget(&settings, &service);
    settings.block_until_stack_is_up(&service, shutdown)?;

    let consumer = Member::join(&settings)?;
    let mut commit_timer = Timer::every(settings.commit_interval);
    'polling: while !shutdown.is_cancelled() {
        // The clock of max.poll.interval.ms starts here, and runs through all of these records.
        for record in consumer.poll_records(settings.max_poll_records)? {
            let mut attempts = Attempts::new(&record, settings.retries);
            loop {
                if shutdown.is_cancelled() {
                    break 'polling;
                }
                attempts.count();
                match service.call(&record) {
                    Ok(()) => break attempts.log_delivered(),
                    // Not stored, so the next start reads it again.
                    Err(_) if shutdown.is_cancelled() => break 'polling,
                    Err(failure) if attempts.any_left() => {
                        attempts.log_failed("retrying", &failure, Some(consumer.since_poll()));
                        sleep(settings.retry_backoff, shutdown);
                    }
                    Err(failure) => break attempts.log_skipped(&failure, consumer.is_evicted()),
                }
            }
            // Delivered or given up: the offset cannot tell the two apart.
            consumer.store_offset(record.topic(), record.partition(), record.offset())?;
        }
        // After an eviction this is refused. The next poll joins again, at the old commit.
        if commit_timer.is_due() {
            log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
        }
    }
    log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
    Ok(())
}
