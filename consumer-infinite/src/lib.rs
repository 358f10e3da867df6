//! # Lesson: pause, rewind, keep polling, resume
//!
//! - **What it does:** after a failed call it pauses, seeks back to the failed record and polls on.
//!   Those polls come back empty, and are the backoff. Then it resumes, and Kafka hands the record over again.
//! - **What it guarantees:** no record is lost, order is kept, and it is never evicted, however
//!   long the outage: there is a poll between any two calls.
//! - **How it fails:** a record that can never succeed blocks its partition for good.
//! - **What to watch:** `call failed, pausing`; a lag that rises in an outage and falls after it.
//! - **What to change:** `PAUSE_SCOPE=partition` lets the other partitions go on meanwhile;
//!   `RETRY_BACKOFF_MS` is the length of the pause.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use common::Shutdown;
use common::attempts::Attempts;
use common::kafka::{
    self, ConsumerSettings, Context, Hooks, Member, POLL_TIMEOUT, lock, log_commit, offset_list,
};
use common::service::{self, Service};
use common::settings::{Choice, Defaults, Env};
use common::time::Timer;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, Rebalance};
use rdkafka::{Message, Offset};
use serde::Deserialize;
use tracing::warn;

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

const SEEK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
struct Lesson {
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
    kafka::set_default(&mut settings.config, "fetch.wait.max.ms", 50);
    let scope = env.read::<Lesson>()?.pause_scope.0;
    let service = Service::new(env, shutdown)?;
    settings.block_until_stack_is_up(&service, shutdown)?;

    let topic = &settings.topic.name;
    let consumer = Member::join_with(&settings, Backoffs::default())?;
    let backoffs = consumer.hooks();
    let to_pause = |partition: i32| match scope {
        Scope::All => consumer.assignment(),
        Scope::Partition => offset_list(topic, [(partition, 0)]),
    };
    let mut failing: BTreeMap<i32, Attempts> = BTreeMap::new();
    let mut commit_timer = Timer::every(settings.commit_interval);
    while !shutdown.is_cancelled() {
        // While paused this returns nothing, and still tells the group that the loop is alive.
        if let Some(record) = consumer.poll(backoffs.poll_timeout())? {
            let (partition, offset) = (record.partition(), record.offset());
            let earlier = failing
                .remove(&partition)
                .filter(|attempts| attempts.offset() == offset);
            let mut attempts = earlier.unwrap_or_else(|| Attempts::new(&record, settings.retries));
            attempts.count();
            let next_offset = match service.call(&record) {
                Ok(()) => {
                    attempts.log_delivered();
                    offset + 1
                }
                Err(failure) if attempts.any_left() || shutdown.is_cancelled() => {
                    attempts.log_failed("pausing", &failure, None);
                    consumer.pause(&to_pause(partition)?)?;
                    // Back to the failed record itself. There may be no earlier success to go back to.
                    consumer.seek(topic, partition, Offset::Offset(offset), SEEK_TIMEOUT)?;
                    backoffs.start(partition, settings.retry_backoff);
                    failing.insert(partition, attempts);
                    // Stored too: with no commit at all, the next owner would go by the reset strategy.
                    offset
                }
                // Only with a KAFKA_NUMBER_RETRY other than -1.
                Err(failure) => {
                    attempts.log_skipped(&failure, consumer.is_evicted());
                    offset + 1
                }
            };
            consumer.store_offsets(&offset_list(topic, [(partition, next_offset)])?)?;
        }
        for partition in backoffs.take_ended() {
            consumer.resume(&to_pause(partition)?)?;
            // Any request wakes the fetcher, which a resume alone leaves asleep for up to a second.
            _ = consumer.fetch_watermarks(topic, partition, POLL_TIMEOUT);
        }
        if commit_timer.is_due() {
            log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
        }
    }
    log_commit(&consumer, consumer.commit_consumer_state(CommitMode::Sync));
    Ok(())
}

/// When the backoff of each failing partition ends.
#[derive(Default)]
struct Backoffs(Mutex<BTreeMap<i32, Instant>>);

impl Backoffs {
    fn start(&self, partition: i32, backoff: Duration) {
        lock(&self.0).insert(partition, Instant::now() + backoff);
    }

    fn poll_timeout(&self) -> Duration {
        let first_end = lock(&self.0).values().min().copied();
        first_end.map_or(POLL_TIMEOUT, |end| {
            end.saturating_duration_since(Instant::now())
                .min(POLL_TIMEOUT)
        })
    }

    fn take_ended(&self) -> Vec<i32> {
        let mut backoffs = lock(&self.0);
        let ended = backoffs.extract_if(.., |_, end| *end <= Instant::now());
        ended.map(|(partition, _)| partition).collect()
    }
}

impl Hooks for Backoffs {
    /// A pause outlives a rebalance: a partition that left and came back would stay silent.
    /// So every backoff ends here. The rewind is done, and the failed record comes again.
    fn before_rebalance(&self, consumer: &BaseConsumer<Context<Self>>, _: &Rebalance<'_>) {
        lock(&self.0).clear();
        if let Err(error) = consumer
            .assignment()
            .and_then(|partitions| consumer.resume(&partitions))
        {
            warn!(
                event = "resume_failed",
                error = error.to_string(),
                "cannot resume before the rebalance"
            );
        }
    }
}
