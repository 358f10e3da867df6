//! # Lesson: store versus commit, and what a crash costs
//!
//! A consumer has three offsets for a partition. The *position* is the next record that `poll`
//! hands over. The *stored* offset, in memory, is what the next commit will send. Only the
//! *committed* offset survives a crash.
//!
//! - **What it does:** logs the three side by side, and crashes on request in the middle of a call.
//! - **What it guarantees, and how it fails,** depends on `OFFSET_MODE`:
//!   - `auto`, librdkafka's default: stores as `poll` returns, so a crash loses the record in hand.
//!   - `store-after`: stores after the call. A crash repeats up to one commit interval.
//!   - `commit-each`: also commits after each call. A crash repeats at most one record.
//!   - `off-by-one`: commits the record's offset, not the next. Each start repeats a record.
//!   - `file`: commits to local files, which no lag tool and no other instance can see.
//! - **What to watch:** `position`, `stored` and `committed` in the last line before the crash.
//! - **What to change:** `CRASH_AFTER_RECORDS=10`, and then `OFFSET_MODE`.

mod files;
mod mode;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::Shutdown;
use common::kafka::{self, Member, POLL_TIMEOUT, log_commit, offset_list};
use common::service::{self, Service};
use common::settings::{Defaults, Env};
use common::time::sleep;
use files::FileConsumer;
pub use mode::default_group;
use mode::{Lesson, Mode};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio::runtime::Handle;
use tracing::{error, info, warn};

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("OFFSET_MODE", "auto"),
        ("CRASH_AFTER_RECORDS", ""),
        ("KAFKA_OFFSET_STORE_PATH", "."),
        ("KAFKA_OFFSET_STORE_SYNC_INTERVAL_MS", "-1"),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ("KAFKA_SESSION_TIMEOUT_MS", "6000"),
        ("KAFKA_NUMBER_RETRY", "-1"),
        ("RETRY_BACKOFF_MS", "100"),
    ],
];

/// `EX_SOFTWARE`, so that a crash on request can be told from an error.
pub const CRASH_EXIT_CODE: i32 = 70;

pub fn main() -> ExitCode {
    common::run_blocking("offsets-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let lesson = Lesson::read(env)?;
    let service = Service::new(&lesson.env, shutdown)?;
    lesson
        .settings
        .block_until_stack_is_up(&service, shutdown)?;
    if shutdown.is_cancelled() {
        return Ok(());
    }
    if lesson.mode == Mode::File {
        let files = FileConsumer::start(&lesson)?;
        consume(
            &files.consumer,
            &lesson,
            &service,
            &|partition| files.committed(partition),
            shutdown,
        )
    } else {
        let consumer = Member::join(&lesson.settings)?;
        let ask_broker = |partition| {
            let asked = offset_list(&lesson.settings.topic.name, [(partition, 0)])?;
            Ok(offset_in(
                &consumer.committed_offsets(asked, Duration::from_secs(1))?,
                partition,
            ))
        };
        consume(&consumer, &lesson, &service, &ask_broker, shutdown)
    }
}

type ReadCommitted<'a> = &'a dyn Fn(i32) -> Result<Option<i64>>;

fn consume(
    consumer: &Member,
    lesson: &Lesson,
    service: &Service,
    committed: ReadCommitted<'_>,
    shutdown: &Shutdown,
) -> Result<()> {
    let settings = &lesson.settings;
    // librdkafka has no call that reads its stored offsets, so the log needs a copy.
    let mut stored = BTreeMap::new();
    let mut handled = 0;
    while !shutdown.is_cancelled() {
        let Some(record) = consumer.poll(POLL_TIMEOUT)? else {
            continue;
        };
        let (partition, offset) = (record.partition(), record.offset());
        let position = offset + 1;
        if lesson.auto_store {
            // enable.auto.offset.store=true: the poll has stored it already, before any work is done.
            stored.insert(partition, position);
        }

        if lesson.crash_after_records == Some(handled) {
            warn!(
                event = "call_stalled",
                partition, offset, "this call hangs, for longer than the commit interval"
            );
            service.start_stalled_call(&record);
            // enable.auto.commit=true: meanwhile a background thread commits whatever is stored.
            sleep(settings.commit_interval + Duration::from_secs(1), shutdown);
            log_offsets(partition, position, stored.get(&partition), committed, None);
            error!(
                event = "crash",
                partition,
                offset,
                "crashing in the middle of the call, as CRASH_AFTER_RECORDS asks"
            );
            // Runs no destructor: no last commit, and no goodbye to the group.
            std::process::exit(CRASH_EXIT_CODE);
        }
        if !Handle::current().block_on(service.call_with_retries(
            &record,
            settings.retries,
            settings.retry_backoff,
        )) {
            break;
        }
        handled += 1;

        if !lesson.auto_store {
            // The offset to store is that of the next record to read, not of the last one done.
            let next = if lesson.mode == Mode::OffByOne {
                offset
            } else {
                offset + 1
            };
            consumer.store_offsets(&offset_list(record.topic(), [(partition, next)])?)?;
            stored.insert(partition, next);
        }
        let mut commit_took = None;
        if !lesson.auto_commit {
            // A round trip to the broker for each record is the price of repeating at most one.
            let started = Instant::now();
            log_commit(consumer, consumer.commit_consumer_state(CommitMode::Sync));
            commit_took = Some(started.elapsed());
        }
        log_offsets(
            partition,
            position,
            stored.get(&partition),
            committed,
            commit_took,
        );
    }
    // Closing the consumer commits what is stored.
    Ok(())
}

fn log_offsets(
    partition: i32,
    position: i64,
    stored: Option<&i64>,
    committed: ReadCommitted<'_>,
    commit_took: Option<Duration>,
) {
    let shown =
        |offset: Option<i64>| offset.map_or_else(|| "none".to_owned(), |offset| offset.to_string());
    let committed = committed(partition).map_or_else(|_| "unknown".to_owned(), shown);
    let commit_took = commit_took.map(|time| tracing::field::display(format!("{time:.1?}")));
    info!(event = "offsets", partition, position, stored = %shown(stored.copied()), %committed, commit_took, "offsets");
}

fn offset_in(list: &TopicPartitionList, partition: i32) -> Option<i64> {
    match list
        .elements()
        .iter()
        .find(|element| element.partition() == partition)?
        .offset()
    {
        Offset::Offset(offset) => Some(offset),
        _ => None,
    }
}
