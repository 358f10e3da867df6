//! A lesson's consumer: rdkafka's own, with the waiting and logging that every lesson needs.

use std::ops::Deref;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Context as _, bail};
use rdkafka::Message;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, OwnedMessage};
use tracing::warn;

use super::{ConsumerSettings, Context, Hooks, NoHooks, POLL_TIMEOUT, lock, set_default};

/// Dereferences to [`BaseConsumer`]: store, commit, pause and seek are rdkafka's own calls.
pub struct Member<H: Hooks = NoHooks> {
    consumer: Arc<BaseConsumer<Context<H>>>,
    /// Declared last, so that the watcher's reference is the last one and it does the closing.
    _watcher: Watcher,
}

impl Member {
    /// Subscribes to the topic. The group is joined in the polls that follow.
    pub fn join(settings: &ConsumerSettings) -> anyhow::Result<Self> {
        Self::join_with(settings, NoHooks)
    }
}

impl<H: Hooks> Member<H> {
    pub fn join_with(settings: &ConsumerSettings, hooks: H) -> anyhow::Result<Self> {
        let member = Self::unsubscribed(settings, hooks)?;
        member.subscribe(&[&settings.topic.name])?;
        Ok(member)
    }

    /// A consumer that joins no group.
    pub fn unsubscribed(settings: &ConsumerSettings, hooks: H) -> anyhow::Result<Self> {
        let mut config = settings.config.clone();
        // A stuck lesson would otherwise prefetch 64 MB, and a resumed one wait out a 500 ms fetch.
        set_default(
            &mut config,
            "queued.min.messages",
            settings.max_poll_records.max(1000),
        );
        set_default(&mut config, "max.partition.fetch.bytes", 65_536);
        set_default(&mut config, "fetch.queue.backoff.ms", 50);
        set_default(&mut config, "fetch.wait.max.ms", 100);
        set_default(&mut config, "reconnect.backoff.max.ms", 2000);
        let consumer = config.create_with_context(Context::new(settings, hooks));
        let consumer = Arc::new(consumer.context("librdkafka refuses these KAFKA_ settings")?);
        Ok(Self {
            _watcher: Watcher::start(Arc::clone(&consumer)),
            consumer,
        })
    }

    /// rdkafka's `poll`, less the errors that pass by themselves, such as a broker's restart.
    pub fn poll(&self, timeout: Duration) -> anyhow::Result<Option<BorrowedMessage<'_>>> {
        // The poll clears the lost assignment, and the watcher may not have looked yet.
        self.is_evicted();
        let context = self.context();
        context.eviction.polled();
        let polled = self.consumer.poll(timeout);
        context.eviction.polled();
        match polled.transpose() {
            Ok(record) => Ok(record),
            Err(KafkaError::MessageConsumptionFatal(code)) => {
                bail!(
                    "{}",
                    self.client()
                        .fatal_error()
                        .map_or_else(|| code.to_string(), |(_, reason)| reason)
                )
            }
            Err(KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset)) => {
                bail!(
                    "a partition has no usable commit, and KAFKA_RESET_STRATEGY is neither earliest nor latest"
                )
            }
            Err(KafkaError::MessageConsumption(RDKafkaErrorCode::InvalidSessionTimeout)) => bail!(
                "the broker refuses this session timeout: KAFKA_SESSION_TIMEOUT_MS, which follows a short \
                 KAFKA_MAX_POLL_INTERVAL_MS down, must be at least its group.min.session.timeout.ms (6000 by default)"
            ),
            // The context has logged it.
            Err(_) => Ok(None),
        }
    }

    /// Up to `most` records that are ready, as one `poll` of the Java client returns them.
    pub fn poll_records(&self, most: usize) -> anyhow::Result<Vec<OwnedMessage>> {
        let mut records: Vec<OwnedMessage> = Vec::new();
        while records.len() < most {
            let polled = self.poll(if records.is_empty() {
                POLL_TIMEOUT
            } else {
                Duration::ZERO
            })?;
            // Any of these polls may run a rebalance. The next owner reads those records again.
            let revoked = std::mem::take(&mut *lock(&self.context().revoked));
            if !revoked.is_empty() {
                records.retain(|record| !revoked.contains(&record.partition()));
            }
            let Some(record) = polled else { break };
            records.push(record.detach());
        }
        Ok(records)
    }

    pub fn hooks(&self) -> &H {
        &self.context().hooks
    }

    pub fn since_poll(&self) -> Duration {
        self.context().eviction.since_poll()
    }

    /// Whether librdkafka has left the group for want of a poll, and has not joined again.
    pub fn is_evicted(&self) -> bool {
        self.context().eviction.check(self.assignment_lost())
    }
}

impl<H: Hooks> Deref for Member<H> {
    type Target = BaseConsumer<Context<H>>;

    fn deref(&self) -> &Self::Target {
        &self.consumer
    }
}

/// Logs how a commit went, and returns false if it was refused.
pub fn log_commit<H: Hooks>(consumer: &BaseConsumer<Context<H>>, result: KafkaResult<()>) -> bool {
    let eviction = &consumer.context().eviction;
    eviction.check(consumer.assignment_lost());
    eviction.log_commit(result, "committed")
}

/// A thread that looks out for an eviction, and in the end closes the consumer.
struct Watcher {
    stop: mpsc::Sender<()>,
    closed: mpsc::Receiver<()>,
}

impl Watcher {
    /// Closing blocks while the broker is away, and for good after a fatal error.
    const CLOSE_DEADLINE: Duration = Duration::from_secs(3);

    fn start<H: Hooks>(consumer: Arc<BaseConsumer<Context<H>>>) -> Self {
        let (stop, stopped) = mpsc::channel();
        let (report_closed, closed) = mpsc::channel();
        thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(100))
                == Err(mpsc::RecvTimeoutError::Timeout)
            {
                consumer
                    .context()
                    .eviction
                    .check(consumer.assignment_lost());
            }
            drop(consumer);
            _ = report_closed.send(());
        });
        Self { stop, closed }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        _ = self.stop.send(());
        if self.closed.recv_timeout(Self::CLOSE_DEADLINE).is_err() {
            warn!(
                event = "close_timed_out",
                "the broker did not confirm that this consumer left: its session will time out"
            );
        }
    }
}
