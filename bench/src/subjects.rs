//! The Rust subjects: the library, and the limits that it is held against.

use std::time::Duration;

use anyhow::{Result, bail};
use kafka_retry::{Builder, Consumer, Failure, Record};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message};
use tokio::runtime::Runtime;
use tokio::sync::oneshot::Receiver;

use crate::handler::Handler;
use crate::plan::{Subject, Trial, is_bad};

const BATCH_SIZE: usize = 1000;
const BATCH_WAIT: Duration = Duration::from_millis(5);

/// One pass over the topic. `stopped` comes only after its last record.
pub(crate) fn run(
    trial: &'static Trial,
    group: &str,
    handler: &'static Handler,
    stopped: Receiver<()>,
) -> Result<()> {
    let computes = trial.cpu_steps > 0;
    let call = move |record: Record| async move {
        outcome(handler.call(record.value().unwrap_or_default()).await)
    };
    let builder = builder(trial, group);
    match trial.subject {
        Subject::Limit if computes => calls_from_memory(trial, handler, &Runtime::new()?, stopped),
        Subject::Limit if trial.call_ms > 0 => {
            calls_from_memory(trial, handler, &one_thread()?, stopped);
        }
        Subject::Limit | Subject::LimitSmallPrefetch => bare_poll_loop(trial, group, handler)?,
        Subject::KafkaRetry if computes => {
            let (runtime, consumer) = (Runtime::new()?, builder.build_parallel(call)?);
            runtime.block_on(runtime.spawn(consumer.run(stopped)))??;
        }
        Subject::KafkaRetry | Subject::KafkaRetryDefaultAllocator | Subject::KafkaRetryOneCore => {
            one_thread()?.block_on(builder.build(call)?.run(stopped))?;
        }
        Subject::KafkaRetryBatch => {
            let answer =
                |record: &Record| outcome(handler.answer(record.value().unwrap_or_default()));
            let calls = async |records: Vec<Record>| Ok(records.iter().map(answer).collect());
            let consumer = builder.build_batch(BATCH_SIZE, BATCH_WAIT, calls)?;
            one_thread()?.block_on(consumer.run(stopped))?;
        }
        peer => bail!("{peer:?} is not written in Rust"),
    }
    Ok(())
}

fn one_thread() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
}

fn outcome(succeeded: bool) -> Result<(), Failure> {
    match succeeded {
        true => Ok(()),
        false => Err(Failure::retry("the call failed")),
    }
}

fn config(trial: &Trial, group: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &trial.bootstrap_server)
        .set("group.id", group);
    config
}

/// All settings but the workload's concurrency, backoff and timeout are the defaults.
fn builder(trial: &Trial, group: &str) -> Builder {
    // A quarter more leaves room for the jitter, so that a first retry waits `backoff` on average.
    let backoff = Duration::from_millis(trial.backoff_ms);
    let builder = Consumer::builder(config(trial, group), [&trial.topic])
        .concurrency(trial.concurrency)
        .backoff(backoff, backoff * 5 / 4);
    match trial.overload {
        Some(overload) => builder.attempt_timeout(Duration::from_millis(overload.timeout_ms)),
        None => builder,
    }
}

/// No commits, no order, no retries: only the client, with fetch settings that keep it fed.
fn bare_poll_loop(trial: &Trial, group: &str, handler: &Handler) -> Result<()> {
    let mut config = config(trial, group);
    config
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("fetch.queue.backoff.ms", "10")
        .set("fetch.wait.max.ms", "10");
    if trial.subject == Subject::LimitSmallPrefetch {
        config
            .set("queued.min.messages", "5000")
            .set("fetch.queue.backoff.ms", "1");
    }
    let consumer: BaseConsumer = config.create()?;
    consumer.subscribe(&[&trial.topic])?;
    while !handler.is_finished() {
        if let Some(message) = consumer.poll(Duration::from_secs(1)).transpose()? {
            handler.answer(message.payload().unwrap_or_default());
        }
    }
    Ok(())
}

/// The same calls with every worker always busy: no Kafka, and no backoff to wait for.
fn calls_from_memory(
    trial: &'static Trial,
    handler: &'static Handler,
    runtime: &Runtime,
    stopped: Receiver<()>,
) {
    // Twice the service's workers keep it busy, and are answered in time.
    let workers = (trial.overload).map_or(trial.concurrency, |it| it.workers as usize * 2);
    // The keys are a multiple of the workers, so each key has one worker and stays in order.
    for first in 0..workers as u64 {
        runtime.spawn(async move {
            for number in (first..trial.records).step_by(workers) {
                let is_hopeless = trial.has_bad_records && is_bad(number);
                while !handler.call(&number.to_be_bytes()).await && !is_hopeless {}
            }
        });
    }
    let _ = runtime.block_on(stopped);
}
