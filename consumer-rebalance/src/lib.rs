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

mod batches;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, anyhow};
use batches::{Batches, Place};
use common::Shutdown;
use common::kafka::{
    self, ConsumerSettings, Context, Hooks, Member, POLL_TIMEOUT, lock, log_commit, offset_list,
    partitions_of,
};
use common::service::{self, Service};
use common::settings::{BadSetting, Choice, Defaults, Env};
use common::time::Timer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, Rebalance};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde::Deserialize;
use tracing::{info, warn};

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

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Guard {
    None,
    OwnedPartitions,
    Epoch,
}

impl Guard {
    /// The whole lesson: may the offset of a record that was read at `place` be stored now?
    fn admits(self, place: Place, owned: &Ownership) -> bool {
        match self {
            Self::None => true,
            Self::OwnedPartitions => owned.epoch_of(place.partition).is_some(),
            Self::Epoch => owned.epoch_of(place.partition) == Some(place.epoch),
        }
    }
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
    let settings = ConsumerSettings::read(env)?;
    let service = Service::new(env, shutdown)?;
    let mut batches = Batches::new(env, &settings, &service)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let consumer = Member::join_with(&settings, Ownership::default())?;
    let mut commit_timer = Timer::every(settings.commit_interval);
    let mut is_paused = false;
    while !shutdown.is_cancelled() {
        // Rebalances run in here, while the batches work on.
        if let Some(record) = consumer.poll(POLL_TIMEOUT)? {
            let epoch = consumer
                .hooks()
                .epoch_of(record.partition())
                .unwrap_or_default();
            batches.add(&record, epoch);
            // No room for more: pause, because to stop polling would end in an eviction.
            if batches.are_full() {
                consumer.pause(&consumer.assignment()?)?;
                is_paused = true;
            }
        }
        // Oldest first, or a commit would pass the records of a batch that is still at work.
        while let Some(batch) = batches.take_oldest_if_done() {
            store_and_commit(&consumer, &settings.topic.name, &batch, guard)?;
        }
        batches.start_if_ready();
        if is_paused && !batches.are_full() {
            consumer.resume(&consumer.assignment()?)?;
            is_paused = false;
        }
        // Makes up for a batch's commit that was refused in the middle of a rebalance.
        if commit_timer.is_due() {
            log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
        }
    }
    for batch in batches.finish_calls_in_flight() {
        store_and_commit(&consumer, &settings.topic.name, &batch, guard)?;
    }
    Ok(())
}

fn store_and_commit(
    consumer: &Member<Ownership>,
    topic: &str,
    batch: &[Place],
    guard: Guard,
) -> Result<()> {
    let (admitted, stale): (Vec<Place>, Vec<Place>) = batch
        .iter()
        .partition(|&&place| guard.admits(place, consumer.hooks()));
    if !stale.is_empty() {
        warn!(
            event = "stale_work_dropped",
            records = stale.len(),
            "read before a rebalance: not stored, the new owner repeats them"
        );
    }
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
        let error = |error| {
            anyhow!(
                "cannot store the offset of partition {}: {}",
                element.partition(),
                kafka::describe(&error)
            )
        };
        element.error().map_err(error)?;
    }
    stored?;

    let before = consumer.committed_offsets(offsets.clone(), Duration::from_secs(1));
    // The broker checks that this member is in the group, but not that the offsets move forward.
    if log_commit(consumer, consumer.commit(&offsets, CommitMode::Sync)) {
        before
            .iter()
            .for_each(|before| log_if_backwards(before, &offsets));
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

/// The partitions that this member owns, each with the number of the assignment that brought it.
#[derive(Default)]
struct Ownership {
    epochs: Mutex<BTreeMap<i32, u64>>,
    assignments: AtomicU64,
}

impl Ownership {
    fn epoch_of(&self, partition: i32) -> Option<u64> {
        lock(&self.epochs).get(&partition).copied()
    }
}

impl Hooks for Ownership {
    fn before_rebalance(&self, consumer: &BaseConsumer<Context<Self>>, rebalance: &Rebalance<'_>) {
        let mut epochs = lock(&self.epochs);
        match rebalance {
            Rebalance::Assign(list) => {
                let epoch = self.assignments.fetch_add(1, Relaxed) + 1;
                epochs.extend(
                    partitions_of(list)
                        .into_iter()
                        .map(|partition| (partition, epoch)),
                );
            }
            Rebalance::Revoke(list) => {
                let revoked = partitions_of(list);
                epochs.retain(|partition, _| !revoked.contains(partition));
                // A pause outlives the revoke, and would silence the partition when it comes back.
                _ = consumer.resume(list);
            }
            Rebalance::Error(_) => {}
        }
    }
}
