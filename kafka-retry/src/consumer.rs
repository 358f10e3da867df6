//! The consumer that the builder makes.

use std::fmt;
use std::sync::Arc;

use rdkafka::ClientConfig;

use crate::handler::Handler;
use crate::kafka::{self, DeadLetterProducer};
use crate::runner::{Runner, watch_poller};
use crate::settings::Group;
use crate::shared::{Run, Shared};
use crate::telemetry::Metrics;
use crate::{Builder, Error, Handle};

/// A member of a consumer group that retries its handler. See the [crate's front page](crate).
#[must_use = "a consumer does nothing until it is run"]
pub struct Consumer<H> {
    pub(crate) builder: Builder,
    pub(crate) group: Group,
    pub(crate) shared: Arc<Shared>,
    pub(crate) handler: H,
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
        let topics = topics.into_iter().map(|topic| topic.as_ref().to_owned());
        Builder::new(config, topics.collect())
    }
}

impl<H> Consumer<H> {
    /// A handle to pause and resume this consumer, and to ask for its state.
    pub fn handle(&self) -> Handle {
        Handle(Arc::clone(&self.shared))
    }

    pub(crate) fn new_run(&self) -> Run {
        Run {
            settings: self.builder.settings.clone(),
            group: self.group.clone(),
            shared: Arc::clone(&self.shared),
            metrics: Metrics::register(&self.group.id),
        }
    }
}

impl<H: Handler> Consumer<H> {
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
        let (run, config, login) = (self.new_run(), &self.builder.config, &self.builder.login);
        let dead_letters = (run.settings.dead_letter_topics.is_some())
            .then(|| DeadLetterProducer::new(config, login, &run.group.id));
        let dead_letters = dead_letters.transpose().map_err(kafka::config_error)?;
        let runner = Runner::new(&run, self.handler, dead_letters.as_ref());
        let (signals, poller) = watch_poller();
        kafka::spawn_poller(config, login, run.clone(), signals)?;
        runner.run(poller, shutdown).await
    }
}

impl<H> fmt::Debug for Consumer<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("group", &self.group.id)
            .field("settings", &self.builder.settings)
            .finish_non_exhaustive()
    }
}
