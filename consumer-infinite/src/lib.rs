//! # Lesson: pause, rewind, keep polling, resume
//!
//! - **What it does:** after a failed call it pauses, seeks back to the failed record and polls on.
//!   Those polls come back empty, and are the backoff. Then it resumes, and a poll returns the record again.
//! - **What it guarantees:** no record is lost, order is kept, and it is never evicted, however
//!   long the outage: there is a poll between any two calls.
//! - **How it fails:** a record that can never succeed blocks its partition for good.
//! - **What to watch:** `call failed, pausing`; a lag that rises in an outage and falls after it.
//! - **What to change:** `PAUSE_SCOPE=partition` lets the other partitions go on meanwhile;
//!   `RETRY_BACKOFF_MS` is the length of the pause.
//!
//! The idea is in `consume`. What it needs in order to hold up comes next, and the set-up last.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use common::Shutdown;
use common::kafka::{
    self, ConsumerLog, ConsumerSettings, POLL_TIMEOUT, hardening, lock, offset_list,
    unless_partition_is_gone,
};
use common::service::{self, Service};
use common::settings::{Choice, Defaults, Env};
use common::time::Timer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use tracing::warn;

const SEEK_TIMEOUT: Duration = Duration::from_secs(5);

fn consume(consumer: &BaseConsumer<Context>, lesson: &mut Lesson<'_>) -> Result<()> {
    let (backoffs, topic) = (&consumer.context().backoffs, &lesson.settings.topic.name);
    while !lesson.shutdown.is_cancelled() {
        // While paused this returns nothing, and still tells the group that the loop is alive.
        if let Some(record) = poll(consumer)? {
            let (partition, offset) = (record.partition(), record.offset());
            if lesson.is_finished_by_one_call(consumer, &record) {
                // The next record to read. Unlike `store_offset`, `store_offsets` does not add the 1.
                let stored =
                    consumer.store_offsets(&offset_list(topic, [(partition, offset + 1)])?);
                stored.or_else(unless_partition_is_gone)?;
            } else {
                consumer.pause(&lesson.scope_of(consumer, partition)?)?;
                // Back to the failed record itself. There may be no earlier success to go back to.
                let rewound = consumer.seek(topic, partition, Offset::Offset(offset), SEEK_TIMEOUT);
                rewound.or_else(unless_partition_is_gone)?;
                hold_the_commit_at(consumer, &record)?;
                backoffs.start(partition, lesson.settings.retry_backoff);
            }
        }
        for partition in backoffs.take_ended() {
            consumer.resume(&lesson.scope_of(consumer, partition)?)?;
            wake_the_fetcher(consumer, topic, partition);
        }
        lesson.committer.commit_if_due();
    }
    commit(consumer);
    Ok(())
}

struct Lesson<'a> {
    settings: &'a ConsumerSettings,
    service: &'a Service,
    shutdown: &'a Shutdown,
    scope: Scope,
    committer: BackgroundCommitter,
    /// By partition: the offset whose call failed last, and which attempt that was.
    failing: BTreeMap<i32, (i64, u64)>,
}

impl Lesson<'_> {
    fn is_finished_by_one_call(
        &mut self,
        consumer: &BaseConsumer<Context>,
        record: &BorrowedMessage<'_>,
    ) -> bool {
        let (log, partition, offset) =
            (&consumer.context().log, record.partition(), record.offset());
        let attempt = match self.failing.remove(&partition) {
            Some((failed, attempt)) if failed == offset => attempt + 1,
            _ => 1,
        };
        let may_retry = self.settings.retries.are_left_after(attempt);
        match self.service.call(record) {
            Ok(()) => log.delivered(record, attempt),
            Err(error) if may_retry || self.shutdown.is_cancelled() => {
                log.failed(record, attempt, &error, "pausing", None);
                self.failing.insert(partition, (offset, attempt));
                return false;
            }
            // Only with a KAFKA_NUMBER_RETRY other than -1.
            Err(error) => log.skipped(record, attempt, &error, consumer.assignment_lost()),
        }
        true
    }

    /// What is paused for a failure in `partition`.
    fn scope_of(
        &self,
        consumer: &BaseConsumer<Context>,
        partition: i32,
    ) -> KafkaResult<TopicPartitionList> {
        match self.scope {
            Scope::All => consumer.assignment(),
            Scope::Partition => offset_list(&self.settings.topic.name, [(partition, 0)]),
        }
    }
}

/// Waits for a record, but not past the end of a backoff.
fn poll(consumer: &BaseConsumer<Context>) -> Result<Option<BorrowedMessage<'_>>> {
    let Context { log, backoffs } = &**consumer.context();
    let polled = consumer.poll(backoffs.time_left().min(POLL_TIMEOUT));
    log.polled();
    // The client gets over most errors by itself, such as a broker's restart.
    if let Some(Err(error)) = &polled {
        kafka::fail_if_fatal(consumer, error)?;
    }
    Ok(polled.and_then(Result::ok))
}

/// With no commit at all, the partition's next owner would go by the reset strategy, and might
/// skip the failed record.
fn hold_the_commit_at(consumer: &BaseConsumer<Context>, record: &impl Message) -> KafkaResult<()> {
    let offsets = offset_list(record.topic(), [(record.partition(), record.offset())])?;
    (consumer.store_offsets(&offsets)).or_else(unless_partition_is_gone)
}

/// A resume alone leaves librdkafka's fetcher asleep for up to a second. Any request wakes it.
fn wake_the_fetcher(consumer: &BaseConsumer<Context>, topic: &str, partition: i32) {
    _ = consumer.fetch_watermarks(topic, partition, POLL_TIMEOUT);
}

/// When the backoff of each failing partition ends. It has a lock, since a rebalance clears it.
#[derive(Default)]
struct Backoffs(Mutex<BTreeMap<i32, Instant>>);

impl Backoffs {
    fn start(&self, partition: i32, backoff: Duration) {
        lock(&self.0).insert(partition, Instant::now() + backoff);
    }

    fn time_left(&self) -> Duration {
        let first_end = lock(&self.0).values().min().copied();
        first_end.map_or(Duration::MAX, |end| end - Instant::now())
    }

    fn take_ended(&self) -> Vec<i32> {
        let mut ends = lock(&self.0);
        let ended = ends.extract_if(.., |_, end| *end <= Instant::now());
        ended.map(|(partition, _)| partition).collect()
    }

    fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// While the broker is away a commit blocks for a minute or more, and the loop must poll on.
struct BackgroundCommitter {
    requests: mpsc::SyncSender<()>,
    timer: Timer,
}

impl BackgroundCommitter {
    /// Its thread ends when it is dropped.
    fn start<'a>(
        threads: &'a thread::Scope<'a, '_>,
        consumer: &'a BaseConsumer<Context>,
        interval: Duration,
    ) -> Self {
        let (requests, received) = mpsc::sync_channel(1);
        threads.spawn(move || received.iter().for_each(|()| commit(consumer)));
        let timer = Timer::every(interval);
        Self { requests, timer }
    }

    fn commit_if_due(&mut self) {
        if self.timer.is_due() {
            _ = self.requests.try_send(());
        }
    }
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
    backoffs: Backoffs,
}

// Only sends librdkafka's lines to the log. An empty `impl ClientContext` would do.
common::impl_client_context!(Context, ConsumerLog);

impl ConsumerContext for Context {
    /// Runs inside `poll`, while the old assignment still holds.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // A pause outlives a rebalance: a partition that left and came back would stay silent.
        // So every backoff ends here. The rewind is done, and the failed record comes again.
        self.backoffs.clear();
        if let Err(error) = consumer.assignment().and_then(|all| consumer.resume(&all)) {
            let error = error.to_string();
            warn!(
                event = "resume_failed",
                error, "cannot resume before the rebalance"
            );
        }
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
        ("KAFKA_GROUP_ID", "infinite-retriable-consumer-group"),
        ("KAFKA_NUMBER_RETRY", "-1"),
        ("RETRY_BACKOFF_MS", "100"),
        ("PAUSE_SCOPE", "all"),
    ],
];

#[derive(Deserialize)]
struct Variables {
    pause_scope: Choice<Scope>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Scope {
    All,
    Partition,
}

pub fn main() -> ExitCode {
    common::run_blocking("infinite-retries-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let mut settings = ConsumerSettings::read(env)?;
    // A resumed partition has to wait for the fetch that is under way for the others.
    settings.set_defaults([("fetch.wait.max.ms", 50)]);
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    let scope = env.read::<Variables>()?.pause_scope.0;
    let service = Service::new(env, shutdown)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let (log, backoffs) = (ConsumerLog::new(&settings), Backoffs::default());
    let consumer = create_consumer(&settings, Context { log, backoffs })?;
    consumer.subscribe(&[&settings.topic.name])?;
    let result = kafka::watch(&consumer, || {
        thread::scope(|threads| {
            let mut lesson = Lesson {
                settings: &settings,
                service: &service,
                shutdown,
                scope,
                committer: BackgroundCommitter::start(threads, &consumer, settings.commit_interval),
                failing: BTreeMap::new(),
            };
            consume(&consumer, &mut lesson)
        })
    });
    hardening::close_within(Duration::from_secs(3), consumer);
    result
}
