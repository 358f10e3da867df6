//! The Rust subjects: the library, and the limits that it is held against.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kafka_retry::{Consumer, Failure, Record};
use rdkafka::consumer::{BaseConsumer, Consumer as _};
use rdkafka::{ClientConfig, Message};
use tokio::task::LocalSet;

use crate::handler::{Handler, fails};
use crate::plan::{Measurement, Subject, Trial};

/// librdkafka allocates each record on one thread and frees it on another, which glibc's allocator
/// does under a lock. The `override` feature replaces it for C code too.
#[cfg(feature = "mimalloc")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub(crate) fn run(trial: Trial) -> Result<Measurement> {
    // The process ends with this trial, and tasks need what lives for good.
    let trial: &Trial = Box::leak(Box::new(trial));
    let handler: &Handler = Box::leak(Box::new(Handler::new(trial)));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()?;
    match trial.subject {
        Subject::KafkaRetry => runtime.block_on(kafka_retry(trial, handler)),
        Subject::Limit if trial.call_ms == 0 => {
            bare_poll_loop(trial, handler)?;
            runtime.block_on(handler.measure())
        }
        Subject::Limit => LocalSet::new().block_on(&runtime, calls_from_memory(trial, handler)),
        peer => bail!("{peer:?} runs in Java"),
    }
}

fn config(trial: &Trial) -> ClientConfig {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", &trial.bootstrap_server)
        .set("group.id", &trial.group);
    config
}

/// All settings but the workload's concurrency and backoff are the defaults.
async fn kafka_retry(trial: &Trial, handler: &Handler<'_>) -> Result<Measurement> {
    // A quarter more leaves room for the jitter, so that a first retry waits `backoff` on average.
    let backoff = Duration::from_millis(trial.backoff_ms);
    let builder = Consumer::builder(config(trial), [&trial.topic])
        .concurrency(trial.concurrency)
        .backoff(backoff, backoff * 5 / 4);
    let consumer = builder.build(async |record: Record| {
        match handler.call(record.value().unwrap_or_default()).await {
            true => Ok(()),
            false => Err(Failure::retry("the call failed")),
        }
    })?;
    let mut measurement = OnceCell::new();
    consumer
        .run(async { measurement.set(handler.measure().await) })
        .await?;
    measurement.take().context("the run ended by itself")?
}

/// No commits, no order, no retries: only the client, with fetch settings that keep it fed.
fn bare_poll_loop(trial: &Trial, handler: &Handler<'_>) -> Result<()> {
    let consumer: BaseConsumer = config(trial)
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("enable.auto.offset.store", "false")
        .set("fetch.queue.backoff.ms", "10")
        .set("fetch.wait.max.ms", "10")
        .create()?;
    consumer.subscribe(&[&trial.topic])?;
    let mut empty_polls = 0;
    while !handler.is_done() {
        match consumer.poll(Duration::from_secs(1)).transpose()? {
            Some(message) => _ = handler.answer(message.payload().unwrap_or_default()),
            None if empty_polls < 60 => empty_polls += 1,
            None => bail!("the records stopped coming"),
        }
    }
    Ok(())
}

/// The same calls with every worker always busy: no Kafka, no order and no backoff to wait for.
async fn calls_from_memory(
    trial: &'static Trial,
    handler: &'static Handler<'_>,
) -> Result<Measurement> {
    let next = Rc::new(Cell::new(0));
    handler.begin();
    for _ in 0..trial.concurrency {
        let next = Rc::clone(&next);
        tokio::task::spawn_local(async move {
            while next.get() < trial.records {
                let number = next.replace(next.get() + 1);
                for attempt in 0.. {
                    tokio::time::sleep(Duration::from_millis(trial.call_ms)).await;
                    if !fails(number, attempt, trial.failure_percent) {
                        break;
                    }
                }
                handler.count();
            }
        });
    }
    handler.measure().await
}
