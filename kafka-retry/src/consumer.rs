//! The builder and the consumer that it makes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;

use crate::dead_letter::DeadLetters;
use crate::engine::{Backoff, Engine};
use crate::runner::Runner;
use crate::settings::{self, GiveUp, LONGEST_WAIT, Ordering, Settings};
use crate::shared::Shared;
use crate::telemetry::Metrics;
use crate::{Error, Failure, Record, poller};

/// Configures a [`Consumer`]. Start with [`Consumer::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    config: ClientConfig,
    settings: Settings,
}

impl Builder {
    /// Which records wait for one another. The default is [`Ordering::Key`].
    pub fn ordering(mut self, ordering: Ordering) -> Self {
        self.settings.policy.ordering = ordering;
        self
    }

    /// How many attempts run at once, over all partitions. The default is 64.
    pub fn concurrency(mut self, attempts: usize) -> Self {
        self.settings.policy.concurrency = attempts;
        self
    }

    /// How many attempts a record gets, the first included, before it is given up. The default,
    /// `None`, is no limit.
    pub fn max_attempts(mut self, attempts: impl Into<Option<u32>>) -> Self {
        self.settings.policy.max_attempts = attempts.into();
        self
    }

    /// The wait before a retry: `initial`, doubled with each failure up to `max`, and each time
    /// varied at random by up to a quarter, never beyond `max`. The defaults are 100 ms and 10 s.
    pub fn backoff(mut self, initial: Duration, max: Duration) -> Self {
        self.settings.policy.backoff = Backoff {
            initial: initial.min(LONGEST_WAIT),
            max: max.min(LONGEST_WAIT),
        };
        self
    }

    /// How long an attempt may take before its future is dropped and it counts as failed. The
    /// default is 60 s; [`Duration::MAX`] turns it off.
    pub fn attempt_timeout(mut self, timeout: Duration) -> Self {
        self.settings.policy.attempt_timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// Writes records that are given up to this topic, which must exist, on the same cluster.
    ///
    /// With neither this nor [`discard_failed`](Self::discard_failed), such a record ends
    /// [`Consumer::run`] with [`Error::GaveUp`]. Of the two, the last one called holds.
    pub fn dead_letter_topic(mut self, topic: impl Into<String>) -> Self {
        self.settings.policy.give_up = GiveUp::DeadLetter(topic.into());
        self
    }

    /// Logs and **drops** records that are given up.
    pub fn discard_failed(mut self) -> Self {
        self.settings.policy.give_up = GiveUp::Discard;
        self
    }

    /// Whether 40 failures in a row, over at least 5 keys, count as an outage. The consumer then
    /// sends only five probes a second, and spends no attempts, until one succeeds. On by default.
    pub fn circuit_breaker(mut self, enabled: bool) -> Self {
        self.settings.policy.breaker = enabled;
        self
    }

    /// How many unfinished records are held at most. The default is 100,000.
    ///
    /// One partition can fill half of the buffer. The other half keeps each of the others an equal
    /// share. So make it at least twice the concurrency.
    pub fn max_buffered_records(mut self, records: usize) -> Self {
        self.settings.policy.buffer.records = records;
        self
    }

    /// Like [`max_buffered_records`](Self::max_buffered_records), for the bytes of keys, values
    /// and headers. A partition may always hold one record, however big. The default is 32 MiB.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.settings.policy.buffer.bytes = bytes;
        self
    }

    /// How often progress is committed, which bounds what a crash repeats. The default is 1 s.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.settings.commit_interval = interval.min(LONGEST_WAIT);
        self
    }

    /// How long running attempts may go on after a revoke or a shutdown, before they are dropped.
    /// The default is 5 s.
    ///
    /// A shutdown takes at most 2.5 s more than this. Drain and commit together never take more
    /// than half of `max.poll.interval.ms`.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = timeout.min(LONGEST_WAIT);
        self
    }

    /// Checks the settings and adds the handler, which is called once for each attempt.
    ///
    /// Attempts run concurrently inside the future of [`Consumer::run`], not in parallel, so the
    /// handler may borrow. Give work that blocks or computes to [`tokio::task::spawn_blocking`].
    ///
    /// # Errors
    /// [`Error::Config`], with the setting that is wrong.
    pub fn build<H, F>(self, handler: H) -> Result<Consumer<H>, Error>
    where
        H: FnMut(Record) -> F,
        F: Future<Output = Result<(), Failure>>,
    {
        self.settings.validate()?;
        Ok(Consumer {
            group: settings::group_id(&self.config)?,
            max_poll_interval: settings::max_poll_interval(&self.config)?,
            builder: self,
            handler,
        })
    }
}

/// Leaves out the client's properties, which hold secrets.
impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

/// A member of a consumer group that retries its handler. See the [crate's front page](crate).
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer<H> {
    builder: Builder,
    group: String,
    max_poll_interval: Duration,
    handler: H,
}

impl Consumer<()> {
    /// Starts from a client configuration with at least `bootstrap.servers` and `group.id`.
    ///
    /// `auto.offset.reset` defaults to `earliest`. The consumer does its own commits, so it
    /// overrides `enable.auto.commit`, `enable.auto.offset.store` and `enable.partition.eof`.
    pub fn builder(
        config: ClientConfig,
        topics: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Builder {
        let topics = topics
            .into_iter()
            .map(|topic| topic.as_ref().to_owned())
            .collect();
        Builder {
            config,
            settings: Settings::new(topics),
        }
    }
}

impl<H, F> Consumer<H>
where
    H: FnMut(Record) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    /// Consumes until `shutdown` completes, with whatever output, then drains, commits and leaves
    /// the group.
    ///
    /// It needs a Tokio runtime of either flavour with the timer enabled. Dropping the future
    /// drops the running attempts; what had finished is still committed, in the background.
    ///
    /// # Errors
    /// An [`Error`] that waiting would not cure. Passing trouble, such as a broker that is down, is
    /// logged and ridden out. A last commit that fails is logged too: it costs only duplicates.
    pub async fn run(self, shutdown: impl Future) -> Result<(), Error> {
        let Builder { config, settings } = self.builder;
        let dead_letters = match &settings.policy.give_up {
            GiveUp::DeadLetter(topic) => Some(DeadLetters::new(&config, topic, &self.group)?),
            GiveUp::Stop | GiveUp::Discard => None,
        };
        let engine = Engine::new(settings.policy.clone(), fastrand::u64(..));
        let shared = Arc::new(Shared::new(engine, Metrics::register(&self.group)));
        let runner = Runner::new(&shared, &settings, self.handler, dead_letters.as_ref());
        let poller = poller::spawn(
            &config,
            &settings,
            self.max_poll_interval,
            Arc::clone(&shared),
        )?;
        runner.run(poller, shutdown).await
    }
}

impl<H> fmt::Debug for Consumer<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("group", &self.group)
            .field("settings", &self.builder.settings)
            .finish_non_exhaustive()
    }
}
