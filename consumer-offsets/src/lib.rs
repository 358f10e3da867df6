//! # Lesson: store versus commit, and what a crash costs
//!
//! A consumer has three offsets for a partition. The *position* is the next record that `poll`
//! returns. The *stored* offset, in memory, is what the next commit will send. Only the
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
//!
//! The idea is in `Mode` and `consume`.
//! What it needs in order to hold up comes next, and the set-up last.

mod files;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{
    self, ConsumerLog, ConsumerSettings, POLL_TIMEOUT, hardening, offset_list, set_default,
    unless_partition_is_gone,
};
use common::service::{self, Service};
use common::settings::{BadSetting, Choice, Count, Defaults, Env, Name};
use common::time::sleep;
use files::OffsetFiles;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaResult;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use tracing::{error, info, warn};

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    Auto,
    StoreAfter,
    CommitEach,
    OffByOne,
    File,
}

impl Mode {
    /// The default group, `enable.auto.offset.store` and `enable.auto.commit`.
    fn preset(self) -> (&'static str, bool, bool) {
        match self {
            Self::Auto => ("offsets-auto-group", true, true),
            Self::StoreAfter => ("offsets-store-after-group", false, true),
            Self::CommitEach => ("offsets-commit-each-group", false, false),
            Self::OffByOne => ("offsets-off-by-one-group", false, false),
            Self::File => ("offsets-file-group", false, true),
        }
    }
}

fn consume(
    consumer: &BaseConsumer<Context>,
    lesson: &Lesson,
    files: Option<&OffsetFiles<'_>>,
    service: &Service,
    shutdown: &Shutdown,
) -> Result<()> {
    let (log, settings) = (&consumer.context().log, &lesson.settings);
    let committed = |partition| match files {
        Some(files) => files.committed(partition),
        None => committed_on_broker(consumer, &settings.topic.name, partition),
    };
    // librdkafka has no call that reads its stored offsets, so the log needs a copy.
    let mut stored = BTreeMap::new();
    let mut handled = 0;
    while !shutdown.is_cancelled() {
        let polled = consumer.poll(POLL_TIMEOUT);
        log.polled();
        // The client gets over most errors by itself, such as a broker's restart.
        if let Some(Err(error)) = &polled {
            kafka::fail_if_fatal(consumer, error)?;
        }
        let Some(Ok(record)) = polled else { continue };
        let (partition, offset) = (record.partition(), record.offset());
        let position = offset + 1;
        if lesson.auto_store {
            // enable.auto.offset.store=true: the poll has stored it already, before any work is done.
            stored.insert(partition, position);
        }

        if handled > 0 && lesson.variables.crash_after_records == Some(Count(handled)) {
            warn!(
                event = "call_stalled",
                partition, offset, "this call hangs, for longer than the commit interval"
            );
            service.start_stalled_call(&record);
            // enable.auto.commit=true: meanwhile a background thread commits whatever is stored.
            sleep(settings.commit_interval + Duration::from_secs(1), shutdown);
            log_offsets(partition, position, &stored, committed(partition), None);
            error!(
                event = "crash",
                partition,
                offset,
                "crashing in the middle of the call, as CRASH_AFTER_RECORDS asks"
            );
            // Runs no destructor: no last commit, and no goodbye to the group.
            std::process::exit(CRASH_EXIT_CODE);
        }
        for attempt in 1.. {
            if shutdown.is_cancelled() {
                return Ok(());
            }
            match service.call(&record) {
                Ok(()) => log.delivered(&record, attempt),
                Err(error)
                    if settings.retries.are_left_after(attempt) || shutdown.is_cancelled() =>
                {
                    log.failed(&record, attempt, &error, "retrying", None);
                    sleep(settings.retry_backoff, shutdown);
                    continue;
                }
                Err(error) => log.skipped(&record, attempt, &error, consumer.assignment_lost()),
            }
            break;
        }
        handled += 1;

        if !lesson.auto_store {
            // The offset to store is that of the next record to read, not of the last one done.
            // The trap: `store_offset` adds the 1 itself, but `store_offsets` and `commit` do not.
            let next = match lesson.variables.offset_mode.0 {
                Mode::OffByOne => offset,
                _ => offset + 1,
            };
            let result = consumer.store_offsets(&offset_list(record.topic(), [(partition, next)])?);
            result.or_else(unless_partition_is_gone)?;
            stored.insert(partition, next);
        }
        let mut took = None;
        if !lesson.auto_commit {
            // A round trip to the broker for each record is the price of repeating at most one.
            let started = Instant::now();
            commit(consumer);
            took = Some(started.elapsed());
        }
        log_offsets(partition, position, &stored, committed(partition), took);
    }
    // Closing the consumer revokes its partitions, and that commits what is stored.
    Ok(())
}

/// Sends the stored offsets to the broker. If it refuses, they stay stored for the next commit.
fn commit(consumer: &BaseConsumer<Context>) {
    let result = consumer.commit_consumer_state(CommitMode::Sync);
    consumer.context().log.commit(consumer, result);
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

    /// Only the commits of `enable.auto.commit` report here.
    fn commit_callback(&self, result: KafkaResult<()>, _: &TopicPartitionList) {
        self.log
            .commit_result(result, "librdkafka committed in the background");
    }
}

fn committed_on_broker(
    consumer: &BaseConsumer<Context>,
    topic: &str,
    partition: i32,
) -> Result<Option<i64>> {
    let asked = offset_list(topic, [(partition, 0)])?;
    let answer = consumer.committed_offsets(asked, Duration::from_secs(1))?;
    match answer.elements().first().map(|element| element.offset()) {
        Some(Offset::Offset(offset)) => Ok(Some(offset)),
        _ => Ok(None),
    }
}

fn log_offsets(
    partition: i32,
    position: i64,
    stored: &BTreeMap<i32, i64>,
    committed: Result<Option<i64>>,
    commit_took: Option<Duration>,
) {
    let shown = |offset: Option<i64>| offset.map_or("none".to_owned(), |offset| offset.to_string());
    let stored = shown(stored.get(&partition).copied());
    let committed = committed.map_or("unknown".to_owned(), shown);
    let commit_took = commit_took.map(|time| tracing::field::display(format!("{time:.1?}")));
    info!(event = "offsets", partition, position, %stored, %committed, commit_took, "offsets");
}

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

#[derive(Deserialize)]
struct Variables {
    offset_mode: Choice<Mode>,
    crash_after_records: Option<Count>,
    kafka_offset_store_path: Name,
}

/// Each mode has a group of its own, so that one experiment does not start at another's commits.
pub fn default_group(env: &Env) -> Result<&'static str, BadSetting> {
    Ok(env.read::<Variables>()?.offset_mode.0.preset().0)
}

struct Lesson {
    variables: Variables,
    settings: ConsumerSettings,
    auto_store: bool,
    auto_commit: bool,
}

impl Lesson {
    /// A mode is a preset of two real properties, which the user may also set directly.
    fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        let mode = variables.offset_mode.0;
        let (_, auto_store, auto_commit) = mode.preset();
        let mut settings = ConsumerSettings::read_with_any_offset_handling(env)?;
        hardening::fit_session_to_poll_interval(&mut settings);
        hardening::fetch_little_and_often(&mut settings);
        let config = &mut settings.config;
        set_default(config, "enable.auto.offset.store", auto_store);
        set_default(config, "enable.auto.commit", auto_commit);
        // To librdkafka 0 means never, and to the other lessons as often as can be.
        let interval_ms = settings.commit_interval.as_millis().max(10);
        set_default(config, "auto.commit.interval.ms", interval_ms);

        let interval_ms = config.get("auto.commit.interval.ms").unwrap_or_default();
        settings.commit_interval = Duration::from_millis(interval_ms.parse().unwrap_or_default());
        let auto_store = config.get("enable.auto.offset.store") == Some("true");
        let auto_commit = config.get("enable.auto.commit") == Some("true");
        info!(
            event = "offset_properties",
            "enable.auto.offset.store={auto_store} enable.auto.commit={auto_commit} auto.commit.interval.ms={interval_ms}"
        );
        files::check_settings(env, config, mode == Mode::File)?;
        Ok(Self {
            variables,
            settings,
            auto_store,
            auto_commit,
        })
    }
}

pub fn main() -> ExitCode {
    common::run_blocking("offsets-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let env = &env.or("KAFKA_GROUP_ID", default_group(env)?);
    let lesson = Lesson::read(env)?;
    let settings = &lesson.settings;
    let path = &lesson.variables.kafka_offset_store_path.0;
    let service = Service::new(env, shutdown)?;
    settings.block_until_stack_is_up(&service, shutdown)?;
    if shutdown.is_cancelled() {
        return Ok(());
    }

    // bootstrap.servers, group.id and so on from the variables, and the properties of the mode.
    let mut config = settings.config.clone();
    let uses_files = lesson.variables.offset_mode.0 == Mode::File;
    if uses_files {
        // The prefix picks the legacy consumer's properties over the group consumer's of the same name.
        let interval_ms = settings.commit_interval.as_millis().max(10);
        (config.remove("offset.store.method"))
            .set("topic.offset.store.method", "file")
            .set("topic.auto.commit.interval.ms", interval_ms.to_string())
            .set("offset.store.path", path)
            .set("enable.auto.commit", "false");
    } else {
        // Or librdkafka warns that it is deprecated.
        config.remove("offset.store.sync.interval.ms");
    }
    let log = ConsumerLog::new(settings);
    let consumer: BaseConsumer<Context> = config
        .create_with_context(Context { log })
        .context(kafka::BAD_CONFIG)?;
    let result = kafka::watch(&consumer, || {
        // With files it joins no group, and reads every partition.
        let files = uses_files
            .then(|| OffsetFiles::start(&consumer, settings, path.as_ref()))
            .transpose()?;
        if !uses_files {
            consumer.subscribe(&[&settings.topic.name])?;
        }
        consume(&consumer, &lesson, files.as_ref(), &service, shutdown)
    });
    hardening::close_within(Duration::from_secs(3), consumer);
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_property_set_directly_wins_over_the_preset() {
        let read = |variables: &[(&str, &str)]| {
            let env = Env::new(DEFAULTS, variables.iter().copied()).or("KAFKA_GROUP_ID", "g");
            let lesson = Lesson::read(&env).unwrap();
            (lesson.auto_store, lesson.auto_commit)
        };
        assert_eq!(read(&[]), (true, true));
        assert_eq!(
            read(&[("KAFKA_ENABLE_AUTO_OFFSET_STORE", "False")]),
            (false, true)
        );
        assert_eq!(
            read(&[
                ("OFFSET_MODE", "commit-each"),
                ("KAFKA_ENABLE_AUTO_COMMIT", "true")
            ]),
            (false, true)
        );
    }
}
