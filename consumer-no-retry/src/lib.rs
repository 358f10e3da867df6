//! # Lesson: call once, skip on failure
//!
//! - **What it does:** one call per record. Whatever the answer, it moves on.
//! - **What it guarantees:** it keeps up, and a failing service never holds it back.
//! - **How it fails:** each failed call loses its record, because the commit passes it all the same.
//! - **What to watch:** `skipped: LOST once committed`, while its lag is the lowest on the page.
//! - **What to change:** `PERCENT_OF_ERROR` of `mock-service`. The loss follows it.

use std::process::ExitCode;

use anyhow::Result;
use common::Shutdown;
use common::kafka::{self, ConsumerSettings, Member, POLL_TIMEOUT, log_commit};
use common::service::{self, Service};
use common::settings::{Defaults, Env};
use common::time::Timer;
use common::{attempts::Attempts, settings::Retries};
use rdkafka::consumer::{CommitMode, Consumer};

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
    let settings = ConsumerSettings::read(env)?;
    if settings.retries != Retries::AtMost(0) {
        let advice = "expected 0, as this consumer never retries: use consumer-limited for N retries, or consumer-infinite for -1";
        return Err(env.refuse("KAFKA_NUMBER_RETRY", advice).into());
    }
    let service = Service::new(env, shutdown)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let consumer = Member::join(&settings)?;
    let mut commit_timer = Timer::every(settings.commit_interval);
    while !shutdown.is_cancelled() {
        if let Some(record) = consumer.poll(POLL_TIMEOUT)? {
            let mut attempts = Attempts::new(&record, settings.retries);
            attempts.count();
            match service.call(&record) {
                Ok(()) => attempts.log_delivered(),
                // Not stored, so the next start reads it again.
                Err(_) if shutdown.is_cancelled() => break,
                Err(failure) => attempts.log_skipped(&failure, consumer.is_evicted()),
            }
            // An offset says "everything before this is done". Kafka has no way to say
            // "except that one", so a failed record is gone once this is committed.
            consumer.store_offset_from_message(&record)?;
        }
        if commit_timer.is_due() {
            log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
        }
    }
    log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
    Ok(())
}
