//! # Lesson: concurrent batches finish after their partition has gone
//!
//! - **What it does:** gathers records into batches, works on several at once, and polls all the
//!   while. When the oldest batch is done, it stores that batch's offsets and commits them.
//! - **What it guarantees:** no commit passes an unfinished record, and it is never evicted.
//! - **How it fails:** polling on means that a rebalance can come in the middle of a batch.
//!   - `none`: the store is for a partition that has gone. "Local: Erroneous state" ends the process.
//!   - `owned-partitions`: skips partitions that it does not own. But one that left and came back
//!     is owned again, and the stale batch moves its commit backwards.
//!   - `epoch`: work counts only under the assignment that it was read in. Neither happens.
//! - **What to watch:** start a second member, and read this one's next lines.
//! - **What to change:** `REBALANCE_GUARD`. With `BATCH_SIZE=1` single records fail the same way.
//!
//! The idea is in `Guard` and `consume`.
//! What it needs in order to hold up comes next, and the set-up last.

mod batches;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use batches::{Batch, Batches, Done, Place};
use common::Shutdown;
use common::kafka::{
    self, ConsumerLog, ConsumerSettings, POLL_TIMEOUT, hardening, lock, offset_list, partitions_of,
    unless_partition_is_gone,
};
use common::service::{self, Service};
use common::settings::{BadSetting, Choice, Defaults, Env};
use common::time::Timer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use tracing::{info, warn};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Guard {
    None,
    OwnedPartitions,
    Epoch,
}

impl Guard {
    /// The whole lesson: may the offset of a record that was read at `place` be stored now?
    fn admits(self, place: Place, owned: &Context) -> bool {
        match self {
            Self::None => true,
            Self::OwnedPartitions => owned.epoch_of(place.partition).is_some(),
            Self::Epoch => owned.epoch_of(place.partition) == Some(place.epoch),
        }
    }
}

fn consume(
    consumer: &BaseConsumer<Context>,
    guard: Guard,
    mut batches: Batches,
    worker: &Arc<Worker>,
) -> Result<()> {
    let (context, topic) = (consumer.context(), &worker.settings.topic.name);
    let mut commit_timer = Timer::every(worker.settings.commit_interval);
    let mut is_paused = false;
    while !worker.shutdown.is_cancelled() {
        // Rebalances run in here, while the batches work on.
        let polled = consumer.poll(POLL_TIMEOUT);
        context.log.polled();
        match polled {
            Some(Ok(record)) => {
                let epoch = context.epoch_of(record.partition()).unwrap_or_default();
                batches.add(&record, epoch);
                // No room for more: pause, because to stop polling would end in an eviction.
                if batches.are_full() {
                    consumer.pause(&consumer.assignment()?)?;
                    is_paused = true;
                }
            }
            // The client gets over most errors by itself, such as a broker's restart.
            Some(Err(error)) => kafka::fail_if_fatal(consumer, &error)?,
            None => {}
        }
        // Oldest first, or a commit would pass the records of a batch that is still at work.
        while let Some(batch) = batches.take_oldest_if_done() {
            store_and_commit(consumer, topic, &batch, guard)?;
        }
        batches.start_if_ready(|batch| Arc::clone(worker).work(batch));
        if is_paused && !batches.are_full() {
            consumer.resume(&consumer.assignment()?)?;
            is_paused = false;
        }
        // Makes up for a batch's commit that was refused in the middle of a rebalance.
        if commit_timer.is_due() {
            commit(consumer);
        }
    }
    while let Some(batch) = batches.wait_for_oldest() {
        store_and_commit(consumer, topic, &batch, guard)?;
    }
    Ok(())
}

/// What the task of each batch needs.
struct Worker {
    context: Arc<Context>,
    settings: ConsumerSettings,
    service: Service,
    shutdown: Shutdown,
}

impl Worker {
    async fn work(self: Arc<Self>, batch: Batch) -> Done {
        let (log, retries) = (&self.context.log, self.settings.retries);
        let mut places = Vec::new();
        for (record, place) in batch {
            for attempt in 1.. {
                if self.shutdown.is_cancelled() {
                    return Done::CutShort(places);
                }
                match self.service.call_async(&record).await {
                    Ok(()) => log.delivered(&record, attempt),
                    Err(error)
                        if retries.are_left_after(attempt) || self.shutdown.is_cancelled() =>
                    {
                        log.failed(&record, attempt, &error, "retrying", None);
                        let backoff = tokio::time::sleep(self.settings.retry_backoff);
                        self.shutdown.run_until_cancelled(backoff).await;
                        continue;
                    }
                    Err(error) => log.skipped(&record, attempt, &error, false),
                }
                break;
            }
            places.push(place);
        }
        Done::Whole(places)
    }
}

fn store_and_commit(
    consumer: &BaseConsumer<Context>,
    topic: &str,
    batch: &[Place],
    guard: Guard,
) -> Result<()> {
    let (admitted, stale): (Vec<Place>, Vec<Place>) = batch
        .iter()
        .partition(|&&place| guard.admits(place, consumer.context()));
    if !stale.is_empty() {
        warn!(
            event = "stale_work_dropped",
            records = stale.len(),
            "read before a rebalance: not stored, the new owner repeats them"
        );
    }
    // A commit names the next record to read. Unlike `store_offset`, `store_offsets` does not add the 1.
    let next_offsets: BTreeMap<i32, i64> = admitted
        .iter()
        .map(|place| (place.partition, place.offset + 1))
        .collect();
    if next_offsets.is_empty() {
        return Ok(());
    }
    info!(event = "batch_done", records = admitted.len(), offsets = ?next_offsets, "batch done, storing");
    let offsets = offset_list(topic, next_offsets)?;
    let stored = consumer.store_offsets(&offsets);
    // If any partition is still ours the call returns Ok, and the error is on the element.
    for element in offsets.elements() {
        if let Err(error) = element.error().or_else(unless_partition_is_gone) {
            let (partition, error) = (element.partition(), kafka::describe(&error));
            bail!("cannot store the offset of partition {partition}: {error}");
        }
    }
    stored.or_else(unless_partition_is_gone)?;

    let before = consumer.committed_offsets(offsets.clone(), Duration::from_secs(1));
    // The broker checks that this member is in the group, but not that the offsets move forward.
    let result = consumer.commit(&offsets, CommitMode::Sync);
    let is_committed = result.is_ok();
    consumer.context().log.commit(consumer, result);
    if is_committed && let Ok(before) = before {
        log_if_backwards(&before, &offsets);
    }
    Ok(())
}

fn log_if_backwards(before: &TopicPartitionList, after: &TopicPartitionList) {
    for (before, after) in before.elements().iter().zip(after.elements()) {
        if let (Offset::Offset(from), Offset::Offset(to)) = (before.offset(), after.offset())
            && to < from
        {
            warn!(
                event = "commit_moved_back",
                partition = after.partition(),
                from,
                to,
                "the commit moved BACKWARDS: finished records will be read again"
            );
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
    /// The partitions that this member owns, each with the number of the assignment that brought it.
    epochs: Mutex<BTreeMap<i32, u64>>,
    assignments: AtomicU64,
}

impl Context {
    fn epoch_of(&self, partition: i32) -> Option<u64> {
        lock(&self.epochs).get(&partition).copied()
    }
}

// Only sends librdkafka's lines to the log. An empty `impl ClientContext` would do.
common::impl_client_context!(Context, ConsumerLog);

impl ConsumerContext for Context {
    /// Runs inside `poll`, while the old assignment still holds.
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        match rebalance {
            Rebalance::Assign(list) => {
                let epoch = self.assignments.fetch_add(1, Relaxed) + 1;
                for partition in partitions_of(list) {
                    lock(&self.epochs).insert(partition, epoch);
                }
            }
            Rebalance::Revoke(list) => {
                for partition in partitions_of(list) {
                    lock(&self.epochs).remove(&partition);
                }
                // A pause outlives the revoke, and would silence the partition when it comes back.
                _ = consumer.resume(list);
                // Without this commit the next owner repeats the work since the last one. But a lost
                // partition may have its next owner already, whose work a commit could undo.
                if !consumer.assignment_lost() {
                    commit(consumer);
                }
            }
            Rebalance::Error(_) => {}
        }
        self.log.rebalance(consumer, rebalance);
    }
}

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("REBALANCE_GUARD", "none"),
        ("BATCH_SIZE", "5"),
        ("BATCH_TIMEOUT_MS", "5000"),
        ("CONCURRENCY", "4"),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ("DURATION_SLEEP_SERVICE_FAIL", "3000"),
        ("KAFKA_SESSION_TIMEOUT_MS", "6000"),
        // A backlog would come one partition at a time, and a batch could miss the rebalance.
        ("KAFKA_MAX_PARTITION_FETCH_BYTES", "256"),
        ("KAFKA_NUMBER_RETRY", "-1"),
        ("RETRY_BACKOFF_MS", "100"),
    ],
];

#[derive(Deserialize)]
struct Lesson {
    rebalance_guard: Choice<Guard>,
}

/// Each guard has a group of its own, so that one experiment does not start at another's commits.
pub fn default_group(env: &Env) -> Result<&'static str, BadSetting> {
    Ok(match env.read::<Lesson>()?.rebalance_guard.0 {
        Guard::None => "rebalance-none-group",
        Guard::OwnedPartitions => "rebalance-owned-partitions-group",
        Guard::Epoch => "rebalance-epoch-group",
    })
}

pub fn main() -> ExitCode {
    common::run_blocking("rebalance-consumer", DEFAULTS, run)
}

fn run(env: &Env, shutdown: &Shutdown) -> Result<()> {
    let guard = env.read::<Lesson>()?.rebalance_guard.0;
    let env = &env.or("KAFKA_GROUP_ID", default_group(env)?);
    let mut settings = ConsumerSettings::read(env)?;
    hardening::fit_session_to_poll_interval(&mut settings);
    hardening::fetch_little_and_often(&mut settings);
    let service = Service::new(env, shutdown)?;
    let batches = Batches::new(env)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let context = Context {
        log: ConsumerLog::new(&settings),
        epochs: Mutex::default(),
        assignments: AtomicU64::new(0),
    };
    let consumer = create_consumer(&settings, context)?;
    consumer.subscribe(&[&settings.topic.name])?;
    let worker = Arc::new(Worker {
        context: Arc::clone(consumer.context()),
        settings,
        service,
        shutdown: shutdown.clone(),
    });
    let result = kafka::watch(&consumer, || consume(&consumer, guard, batches, &worker));
    hardening::close_within(Duration::from_secs(3), consumer);
    result
}
