//! The builder.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::client::OAuthToken;
use tracing::Instrument;

use crate::engine::Engine;
use crate::handler::Spawned;
use crate::kafka::{self, Login};
use crate::policy::{Backoff, GiveUp, LONGEST_WAIT, Ordering};
use crate::settings::{DeadLetterTopics, Settings};
use crate::shared::Shared;
use crate::{BatchResult, Batches, Consumer, Error, Failure, Handler, Record};

/// Configures a [`Consumer`]. Start with [`Consumer::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) config: ClientConfig,
    pub(crate) login: Login,
    pub(crate) settings: Settings,
}

impl Builder {
    pub(crate) fn new(config: ClientConfig, topics: Vec<String>) -> Self {
        Self {
            config,
            login: Login::default(),
            settings: Settings::new(topics),
        }
    }

    /// Which records wait for one another. The default is [`Ordering::Key`].
    pub fn ordering(mut self, ordering: Ordering) -> Self {
        self.settings.policy.ordering = ordering;
        self
    }

    /// How many calls of the handler run at once at most, over all partitions. The default is 64.
    /// Fewer run while calls time out in the service's queue.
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

    /// Gives a record up at its first failed attempt after it has reached this age, by its
    /// timestamp. Unlike the count of attempts, that survives a restart. The default is no limit.
    ///
    /// Age alone gives up nothing: an old backlog is still tried, and a service that is
    /// [unavailable](Failure::unavailable) or [throttling](Failure::throttled) is waited for.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.settings.policy.max_age = age.into();
        self
    }

    /// Spaces this consumer's calls evenly, retries and probes included. The default is no limit.
    pub fn max_calls_per_second(mut self, calls: impl Into<Option<f64>>) -> Self {
        self.settings.policy.max_calls_per_second = calls.into();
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
        self.settings.policy.give_up = GiveUp::DeadLetter;
        self.settings.dead_letter_topics = Some(DeadLetterTopics::One(topic.into()));
        self
    }

    /// Like [`dead_letter_topic`](Self::dead_letter_topic), with a name for each source topic.
    pub fn dead_letter_topic_for(
        mut self,
        name: impl Fn(&str) -> String + Send + Sync + 'static,
    ) -> Self {
        self.settings.policy.give_up = GiveUp::DeadLetter;
        self.settings.dead_letter_topics = Some(DeadLetterTopics::ForEach(Arc::new(name)));
        self
    }

    /// Logs and **drops** records that are given up.
    pub fn discard_failed(mut self) -> Self {
        self.settings.policy.give_up = GiveUp::Discard;
        self.settings.dead_letter_topics = None;
        self
    }

    /// Whether failures may be taken for the service's fault. On by default.
    ///
    /// Many failures in a row, over several keys, then count as an outage: the consumer sends only
    /// five probes a second, and spends no attempts, until one succeeds. And while no call succeeds,
    /// it gives up only three records, and then one a minute.
    ///
    /// Turn it off if you know that a long run of records is bad. Every record is then given up as
    /// soon as its own failures say so.
    pub fn circuit_breaker(mut self, enabled: bool) -> Self {
        self.settings.policy.breaker = enabled;
        self
    }

    /// How many failures in a row open the circuit breaker, and over how many keys at least. The
    /// defaults are 40 and 5. It takes more on a service where long runs of failures are usual.
    pub fn breaker_thresholds(mut self, failures: u32, keys: usize) -> Self {
        self.settings.policy.failures_to_open = failures;
        self.settings.policy.keys_to_open = keys;
        self
    }

    /// How many unfinished records are held at most. The default is 100,000.
    ///
    /// Fetching stops when the buffer is half full, and goes on at a quarter. So make it at least
    /// four times the records that are in calls at once.
    pub fn max_buffered_records(mut self, records: usize) -> Self {
        self.settings.policy.buffer.records = records;
        self
    }

    /// Like [`max_buffered_records`](Self::max_buffered_records), for the bytes of keys, values
    /// and headers. A record that is larger still gets through. The default is 32 MiB.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.settings.policy.buffer.bytes = bytes;
        self
    }

    /// How often progress is committed, which bounds what a crash repeats. The default is 1 s.
    /// A busy member commits up to ten times as often. After ten intervals in which no commit has
    /// landed, or sooner with a short `session.timeout.ms`, no call starts until one does.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.settings.commit_interval = interval.min(LONGEST_WAIT);
        self
    }

    /// Where progress goes that a commit's metadata cannot hold, as when thousands of records keep
    /// failing. The topic must be compacted, and on the same cluster. Groups may share one.
    ///
    /// It is not touched until it is needed. Without it, a restart or a rebalance then repeats
    /// finished records, and [`State::unsaved_records`](crate::State::unsaved_records) says how many.
    pub fn progress_topic(mut self, topic: impl Into<String>) -> Self {
        self.settings.progress_topic = Some(topic.into());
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

    /// Where tokens for `sasl.mechanism=OAUTHBEARER` come from. It needs the feature `tls`.
    ///
    /// Each of the consumer's clients, the dead-letter producer too, asks at its start and before
    /// its token expires. They ask outside the runtime, so the callback may block, but the consumer
    /// does not poll meanwhile.
    pub fn oauth_token(
        mut self,
        token: impl Fn() -> Result<OAuthToken, Box<dyn StdError + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        self.login = Login(Some(Arc::new(token)));
        self
    }

    /// Checks the settings and adds the handler, which is called once for each attempt.
    ///
    /// Attempts run concurrently inside the future of [`Consumer::run`], not in parallel, so the
    /// handler may borrow. For work that computes, see [`build_parallel`](Self::build_parallel).
    ///
    /// # Errors
    /// [`Error::Config`], with the setting that is wrong.
    pub fn build<H, F>(self, handler: H) -> Result<Consumer<H>, Error>
    where
        H: FnMut(Record) -> F,
        F: Future<Output = Result<(), Failure>>,
    {
        self.with_handler(handler)
    }

    /// Like [`build`](Self::build), but each attempt is a task of its own, so that a multi-thread
    /// runtime runs them on all cores.
    ///
    /// An attempt that times out or loses its partition ends at its next `await`.
    ///
    /// # Errors
    /// [`Error::Config`], with the setting that is wrong.
    pub fn build_parallel<H, F>(
        self,
        handler: H,
    ) -> Result<Consumer<impl Handler<Future: Send> + Send + use<H, F>>, Error>
    where
        H: Fn(Record) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        self.build(move |record| {
            let handler = Arc::clone(&handler);
            Spawned(tokio::spawn(
                async move { handler(record).await }.in_current_span(),
            ))
        })
    }

    /// Like [`build`](Self::build), for a handler that takes up to `max_size` records at once. A
    /// record waits at most `max_wait` for its batch to fill.
    ///
    /// A batch may span partitions, and may hold many records of one key, in their order. If one
    /// of those fails, the ones after it are not done, whatever their results, and come again. A
    /// batch that fails as a whole is halved, at no cost in attempts, until its bad record is alone.
    ///
    /// # Errors
    /// [`Error::Config`], with the setting that is wrong.
    pub fn build_batch<H, F>(
        mut self,
        max_size: usize,
        max_wait: Duration,
        handler: H,
    ) -> Result<Consumer<Batches<H>>, Error>
    where
        H: FnMut(Vec<Record>) -> F,
        F: Future<Output = BatchResult>,
    {
        self.settings.policy.max_batch_size = max_size;
        self.settings.policy.max_batch_wait = max_wait.min(LONGEST_WAIT);
        self.with_handler(Batches(handler))
    }

    fn with_handler<H>(self, handler: H) -> Result<Consumer<H>, Error> {
        self.settings.validate()?;
        let engine = Engine::new(self.settings.policy.clone(), fastrand::u64(..));
        Ok(Consumer {
            group: kafka::read_group(&self.config)?,
            shared: Arc::new(Shared::new(engine)),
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
