//! The thread that owns the Kafka client. It never waits for a handler, so it always polls.

mod commits;
mod context;
mod intake;
mod rebalance;
mod topics;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use rdkafka::ClientConfig;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::oneshot;

use self::commits::Commits;
use self::context::{Client, Context};
use self::topics::TopicWatch;
use crate::engine::{Checkpoint, Commit, PartitionId};
use crate::native::Inbox;
use crate::record::{BatchBuilder, Source};
use crate::settings::{self, Settings};
use crate::shared::Shared;
use crate::{Error, native};

/// How long the last commit may go on beyond the drain's deadline.
pub(crate) const COMMIT_GRACE: Duration = Duration::from_millis(1500);
/// The longest that one poll waits, and so how late a shutdown or a due commit is noticed.
const IDLE_POLL: Duration = Duration::from_millis(50);
/// The same, while something other than a record is awaited.
const BUSY_POLL: Duration = Duration::from_millis(5);
const GAUGE_INTERVAL: Duration = Duration::from_millis(500);

type TopicPartition = (String, i32);

/// The runner's view of the polling thread.
pub(crate) struct PollerHandle {
    handed_over: oneshot::Receiver<()>,
    /// Nothing is sent: the sender is dropped when the client is.
    closed: Option<oneshot::Receiver<()>>,
}

impl PollerHandle {
    pub(crate) fn has_died(&mut self, cx: &mut task::Context<'_>) -> bool {
        self.closed
            .take_if(|closed| Pin::new(closed).poll(cx).is_ready());
        self.closed.is_none()
    }

    pub(crate) fn poll_handed_over(
        &mut self,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let result = Pin::new(&mut self.handed_over).poll(cx);
        result.map_err(|_| Error::thread("it panicked"))
    }

    pub(crate) async fn closed(self) {
        if let Some(closed) = self.closed {
            let _ = closed.await;
        }
    }
}

pub(crate) fn spawn(
    config: &ClientConfig,
    settings: &Settings,
    max_poll_interval: Duration,
    shared: Arc<Shared>,
) -> Result<PollerHandle, Error> {
    let client: Client = settings::consumer_config(config)
        .create_with_context(Context::default())
        .map_err(settings::config_error)?;
    let topics: Vec<&str> = settings.topics.iter().map(String::as_str).collect();
    client.subscribe(&topics).map_err(settings::config_error)?;

    let (handed_over_sender, handed_over) = oneshot::channel();
    let (closed_sender, closed) = oneshot::channel();
    let settings = settings.clone();
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let span = tracing::Span::current();
    let poll = move || {
        let _subscriber = tracing::dispatcher::set_default(&subscriber);
        let _span = span.enter();
        let _closed_sender: oneshot::Sender<()> = closed_sender;
        // Dropping the client in a panic could hang before the runner hears of it.
        let client = std::mem::ManuallyDrop::new(client);
        Poller::new(&client, &shared, &settings, max_poll_interval).run();
        let _ = handed_over_sender.send(());
        close(std::mem::ManuallyDrop::into_inner(client));
    };
    // Not Tokio's blocking pool, for which a runtime waits at exit however long a close takes.
    let thread = std::thread::Builder::new().name("kafka-retry".into());
    thread
        .spawn(poll)
        .map_err(|error| Error::thread(error.to_string()))?;
    Ok(PollerHandle {
        handed_over,
        closed: Some(closed),
    })
}

fn close(client: Client) {
    client.context().begin_closing(&client);
    if client.client().fatal_error().is_some() {
        native::destroy_without_closing(client);
    }
}

/// A partition that this member owns.
struct Assigned {
    id: PartitionId,
    source: Arc<Source>,
    flow: Flow,
    /// The offset and leader epoch of the last record taken in.
    last_fetched: Option<(i64, i32)>,
    /// What the broker is known to hold.
    committed: Option<Commit>,
}

/// Unless a partition is fetching, its records are dropped and the client's position is ignored.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Fetching,
    Paused {
        since: Instant,
    },
    /// The client has yet to go to the engine's position.
    Seeking,
}

struct Poller<'a> {
    client: &'a Client,
    shared: &'a Shared,
    settings: &'a Settings,
    max_poll_interval: Duration,
    assigned: BTreeMap<TopicPartition, Assigned>,
    has_joined: bool,
    inbox: Inbox<'a>,
    batch: BatchBuilder,
    commits: Commits<'a>,
    topics: TopicWatch<'a>,
    next_chores: Instant,
    next_gauges: Instant,
    has_failed: bool,
}

impl<'a> Poller<'a> {
    fn new(
        client: &'a Client,
        shared: &'a Shared,
        settings: &'a Settings,
        max_poll_interval: Duration,
    ) -> Self {
        let now = Instant::now();
        Self {
            client,
            shared,
            settings,
            max_poll_interval,
            assigned: BTreeMap::new(),
            has_joined: false,
            inbox: Inbox::new(client),
            batch: BatchBuilder::default(),
            commits: Commits::new(client, now + settings.commit_interval),
            topics: TopicWatch::new(client, now),
            next_chores: now,
            next_gauges: now,
            has_failed: false,
        }
    }

    fn run(mut self) {
        while self.shared.stopped_at().is_none() {
            let all_fetching = self
                .assigned
                .values()
                .all(|assigned| assigned.flow == Flow::Fetching);
            self.fetch(if all_fetching { IDLE_POLL } else { BUSY_POLL });
            while let Some(rebalance) = self.client.context().next_rebalance() {
                self.rebalance(&rebalance);
            }
            self.do_chores();
        }
        self.shut_down();
        self.publish_gauges(Instant::now());
    }

    fn do_chores(&mut self) {
        let now = Instant::now();
        if now < self.next_chores {
            return;
        }
        self.next_chores = now + BUSY_POLL / 2;
        self.restore_flow();
        self.watch_topics(now);
        self.commit_if_due(now);
        if now >= self.next_gauges {
            self.publish_gauges(now);
        }
    }

    fn publish_gauges(&mut self, now: Instant) {
        self.next_gauges = now + GAUGE_INTERVAL;
        let stats = self.shared.engine().take_stats();
        self.shared.metrics.publish(&stats, now);
    }

    /// Starts a partition afresh, in place of whatever was known about it.
    fn track(&mut self, key: &TopicPartition, from: Option<Checkpoint>) -> &mut Assigned {
        self.forget(key);
        self.assigned.entry(key.clone()).or_insert(Assigned {
            id: self.shared.engine().assign(from),
            source: Source::new(&key.0, key.1),
            flow: Flow::Fetching,
            last_fetched: None,
            committed: None,
        })
    }

    fn forget(&mut self, key: &TopicPartition) {
        if let Some(assigned) = self.assigned.remove(key) {
            assigned.source.end();
            self.shared.engine().release(assigned.id);
            self.shared.runner.wake();
            self.commits.forget(key);
            if matches!(assigned.flow, Flow::Paused { .. }) {
                // A pause outlives the assignment, and would silence the partition if it came back.
                let _ = self.client.resume(&context::list_of([key]));
            }
        }
    }

    /// The context has logged the error. This decides whether to ride it out.
    fn on_error(&mut self, code: RDKafkaErrorCode, reason: String) {
        use RDKafkaErrorCode as Code;
        if let Some((code, reason)) = self.client.client().fatal_error() {
            return self.fail(code, reason);
        }

        let is_fatal = match code {
            // The client would step over records that it cannot read, or stop fetching.
            Code::BadCompression | Code::NotImplemented | Code::AutoOffsetReset => true,
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed => true,
            Code::InvalidSessionTimeout
            | Code::InconsistentGroupProtocol
            | Code::InvalidGroupId => true,
            // Credentials that have worked may be failing only while they are rotated.
            Code::Authentication | Code::SaslAuthenticationFailed => !self.has_joined,
            _ => false,
        };
        if is_fatal {
            self.fail(code, reason);
        }
    }

    fn fail(&mut self, code: RDKafkaErrorCode, reason: String) {
        self.has_failed = true;
        self.shared.fail(Error::Kafka { code, reason });
    }
}

/// For a log line: `orders-0,orders-1`.
fn names<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> String {
    let names = partitions
        .into_iter()
        .map(|(topic, partition)| format!("{topic}-{partition}"));
    names.collect::<Vec<String>>().join(",")
}
