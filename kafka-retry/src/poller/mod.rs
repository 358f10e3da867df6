//! Drives the Kafka client. It never waits for a handler, so it always polls.

mod commits;
mod fetch_size;
mod frontier;
mod gauges;
mod inherit;
mod intake;
mod pace;
mod progress_topic;
mod rebalance;
mod reread;
mod topics;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::commits::Commits;
use self::fetch_size::Sizing;
use self::gauges::Gauges;
use self::inherit::{Awaited, Lookups, Remembered};
use self::intake::Skip;
use self::progress_topic::Overflow;
#[cfg(test)]
pub(crate) use self::progress_topic::Snapshot;
use self::reread::{Rereading, Scan};
use self::topics::TopicWatch;
use self::turns::{Round, Turn};
use crate::Error;
use crate::block::Source;
use crate::client::{Client, ClientError, FetchSize, Reader, TopicPartition};
use crate::engine::{Checkpoint, Commit, PartitionId};
use crate::shared::{Membership, Run, Shared};

/// How long the last commit may go on beyond the drain's deadline.
pub(crate) const COMMIT_GRACE: Duration = Duration::from_millis(1500);
/// The longest that one poll waits, and so how late a shutdown or a due commit is noticed.
pub(crate) const IDLE_POLL: Duration = Duration::from_millis(50);
/// The same, while something other than a record is awaited.
const BUSY_POLL: Duration = Duration::from_millis(5);

/// How whoever runs the poller tells the runner of its end.
pub(crate) struct PollerSignals {
    /// Sent once the last commit is made or given up.
    pub(crate) committed: oneshot::Sender<()>,
    /// Nothing is sent: it is dropped once the group has been left, or in a panic.
    pub(crate) closed: oneshot::Sender<()>,
}

/// A partition that this member owns.
struct Assigned {
    id: PartitionId,
    source: Arc<Source>,
    flow: Flow,
    /// Whether the reader at the frontier has been told to fetch it.
    is_in_reader: bool,
    /// Where it began, if no commit said so.
    began_at: Option<i64>,
    /// The offset and leader epoch of the last record taken in.
    last_fetched: Option<(i64, i32)>,
    /// Where the reader last found the log's end.
    reached_end: Option<i64>,
    turn: Turn,
    scan: Scan,
    skip: Skip,
    /// Until its committed progress is known.
    awaited: Option<Awaited>,
    /// What the broker is known to hold, and all that it may hold, since an answer can get lost.
    committed: Option<Commit>,
    may_be_committed: Vec<Option<Commit>>,
    overflow: Overflow,
}

/// Unless a partition is fetching, its records are dropped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Flow {
    Fetching,
    /// The reader has yet to go to the engine's position.
    Seeking,
    /// It has waited for its turn since then.
    Paused(Instant),
}

pub(crate) struct Poller<'a, C: Client> {
    client: &'a C,
    run: &'a Run,
    shared: &'a Shared,
    assigned: BTreeMap<TopicPartition, Assigned>,
    /// Opened with the first assignment.
    frontier: Option<C::Reader>,
    sizing: Sizing,
    round: Round,
    /// Partitions whose log has jumped back, each with the offset that came.
    rewound: Vec<(TopicPartition, i64)>,
    has_joined: bool,
    has_failed: bool,
    next_chores: Instant,
    remembered: BTreeMap<TopicPartition, Remembered>,
    lookups: Lookups,
    commits: Commits,
    topics: TopicWatch,
    rereading: Rereading<C::Reader>,
    gauges: Gauges,
}

impl<'a, C: Client> Poller<'a, C> {
    pub(crate) fn new(client: &'a C, run: &'a Run) -> Self {
        let now = Instant::now();
        Self {
            client,
            run,
            shared: &run.shared,
            assigned: BTreeMap::new(),
            frontier: None,
            sizing: Sizing::new(run.settings.policy.buffer, now),
            round: Round::new(now),
            rewound: Vec::new(),
            has_joined: false,
            has_failed: false,
            next_chores: now,
            remembered: BTreeMap::new(),
            lookups: Lookups::new(now),
            commits: Commits::new(now, run),
            topics: TopicWatch::new(now),
            rereading: Rereading::new(FetchSize::least(run.settings.policy.buffer), now),
            gauges: Gauges::new(now),
        }
    }

    /// Polls until the run is stopped, then drains and commits.
    pub(crate) async fn run(mut self) {
        self.do_chores().await;
        while self.shared.stopped_at().is_none() {
            let is_held = |it: &Assigned| {
                it.flow != Flow::Fetching
                    || it.scan.is_open()
                    || it.awaited.is_some()
                    || it.overflow.is_being_saved()
            };
            let is_busy = self.assigned.values().any(is_held);
            self.fetch(if is_busy { BUSY_POLL } else { IDLE_POLL })
                .await;
            while let Some(rebalance) = self.client.next_rebalance() {
                self.rebalance(&rebalance).await;
            }
            self.do_chores().await;
        }
        self.shared.membership().is_member = false;
        self.shut_down().await;
        *self.shared.membership() = Membership::default();
        self.publish_gauges(Instant::now());
        // Those that are left are being dropped.
        self.run.metrics.in_flight.set(0);
    }

    async fn do_chores(&mut self) {
        let now = Instant::now();
        if now < self.next_chores {
            return;
        }
        self.next_chores = now + BUSY_POLL / 2;
        self.inherit(false).await;
        self.begin_turns();
        self.reread(now).await;
        self.watch_topics(now).await;
        self.commit_if_due(now).await;
        if self.gauges.are_due(now) {
            self.notice_silent_join();
            self.publish_gauges(now);
        }
    }

    /// Starts a partition afresh, in place of whatever was known about it.
    fn track(&mut self, key: &TopicPartition, from: Option<Checkpoint>) -> &mut Assigned {
        self.forget(key);
        self.assigned.entry(key.clone()).or_insert(Assigned {
            id: self.shared.engine().assign(from),
            source: Source::new(&key.0, key.1),
            flow: Flow::Seeking,
            is_in_reader: false,
            began_at: None,
            last_fetched: None,
            reached_end: None,
            turn: Turn::default(),
            scan: Scan::default(),
            skip: Skip::No,
            awaited: None,
            committed: None,
            may_be_committed: Vec::new(),
            overflow: Overflow::new(None, 0),
        })
    }

    fn forget(&mut self, key: &TopicPartition) {
        self.close_scan(key);
        if let Some(assigned) = self.assigned.remove(key) {
            assigned.source.end();
            self.shared.engine().release(assigned.id);
            self.shared.runner.wake();
            self.commits.forget(key);
            if assigned.is_in_reader {
                self.tell_frontier(|reader| reader.stop(std::slice::from_ref(key)));
            }
        }
    }

    /// The client has logged the error. This decides whether to ride it out.
    fn on_error(&mut self, error: ClientError) {
        use RDKafkaErrorCode as Code;
        let code = error.code;
        if let Some((code, reason)) = self.client.fatal_error() {
            return self.fail(code, reason);
        }

        let is_fatal = match code {
            // The client would step over records that it cannot read, or stop fetching.
            Code::BadCompression | Code::NotImplemented | Code::AutoOffsetReset => true,
            // Otherwise it may be any garbled response.
            Code::BadMessage => error.is_about_records,
            Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed => true,
            Code::InvalidSessionTimeout
            | Code::InconsistentGroupProtocol
            | Code::InvalidGroupId => true,
            // Credentials that have worked may be failing only while they are rotated.
            Code::Authentication | Code::SaslAuthenticationFailed => !self.has_joined,
            _ => false,
        };
        let advice = match code {
            Code::InvalidSessionTimeout => {
                "; session.timeout.ms must lie between the broker's group.min.session.timeout.ms \
                 and group.max.session.timeout.ms"
            }
            Code::InconsistentGroupProtocol => {
                "; take the other members' partition.assignment.strategy, or another group.id, \
                 as you must if it is a share group"
            }
            _ => "",
        };
        if is_fatal {
            self.fail(code, error.reason + advice);
        } else if code == Code::GroupMaxSizeReached {
            self.shared.membership().is_group_full = true;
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
