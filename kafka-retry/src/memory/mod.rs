//! A Kafka in memory, on Tokio's clock, for the test kit and the simulation.
//!
//! It has librdkafka's traps: a stop throws prefetched records away, a reader that had to wait
//! favours its first partitions, and a commit is accepted from anyone.

mod client;
mod log;
mod reader;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use rdkafka::Timestamp;
use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;

use self::client::MemoryClient;
pub(crate) use self::log::Log;
use self::reader::Connection;
use crate::Error;
use crate::block::{Fetched, Source};
use crate::client::{DeadLetterWriter, Rebalance, TopicPartition};
use crate::dead_letter::{self, Detail};
use crate::engine::Commit;
use crate::failure::Reason;
use crate::handler::Handler;
use crate::poller::{Poller, PollerSignals};
use crate::record::Record;
use crate::runner::{Runner, watch_poller};
use crate::shared::{Run, lock};

pub(crate) type MemberId = usize;

/// Sees what the members do to the cluster, and decides which of their requests fail.
pub(crate) trait Observer: Send {
    fn commit(&mut self, member: MemberId, partition: &TopicPartition, log: &Log, commit: &Commit);
    fn dead_letter(&mut self, source: &Record, dead_letter: Record);
    fn progress_written(&mut self, _text: &str) {}
    fn fetched(&mut self, _bytes: usize) {}
    /// The member has acknowledged the change.
    fn rebalanced(&mut self, _member: MemberId, _change: &Rebalance, _cluster: &Cluster) {}
    fn next_request(&mut self) -> (Duration, Result<(), RDKafkaErrorCode>) {
        (Duration::ZERO, Ok(()))
    }
}

pub(crate) struct Cluster {
    pub(crate) logs: BTreeMap<TopicPartition, Log>,
    pub(crate) members: Vec<MemberState>,
    pub(crate) max_metadata_bytes: usize,
    /// The key and text at each offset of the progress topic, if that exists. Compaction leaves gaps.
    pub(crate) progress_topic: Option<Vec<Option<(String, String)>>>,
    pub(crate) refuses_progress: bool,
    /// While the broker is away, nothing is fetched and every request times out.
    pub(crate) is_away: bool,
    /// How many bytes a fetch of the least size unpacks to, but at least one record.
    pub(crate) fetch_bytes: usize,
    /// The time from one fetch to the next.
    pub(crate) round_trip: Duration,
    /// Where nothing can change from outside, idle members may sleep longer than they ask to.
    pub(crate) least_idle_wait: Duration,
    started: (Instant, Duration),
}

#[derive(Default)]
pub(crate) struct MemberState {
    pub(crate) rebalances: VecDeque<Rebalance>,
    pub(crate) is_assignment_lost: bool,
    resets_to_latest: bool,
    pub(crate) connection: Connection,
    rereader: Connection,
}

pub(crate) struct Broker<O>(Arc<Mutex<(Cluster, O)>>);

impl<O> Clone for Broker<O> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<O: Observer> Broker<O> {
    pub(crate) fn new(observer: O) -> Self {
        let unix_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let cluster = Cluster {
            logs: BTreeMap::new(),
            members: Vec::new(),
            max_metadata_bytes: 4096,
            progress_topic: Some(Vec::new()),
            refuses_progress: false,
            is_away: false,
            fetch_bytes: 128 << 10,
            round_trip: Duration::ZERO,
            least_idle_wait: Duration::ZERO,
            started: (Instant::now(), unix_time),
        };
        Self(Arc::new(Mutex::new((cluster, observer))))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, (Cluster, O)> {
        lock(&self.0)
    }

    /// Adds a member, and tells it to take these partitions.
    pub(crate) fn join(&self, partitions: Vec<TopicPartition>) -> MemberId {
        let members = &mut self.lock().0.members;
        members.push(MemberState {
            rebalances: [Rebalance {
                is_assign: true,
                partitions,
            }]
            .into(),
            ..MemberState::default()
        });
        members.len() - 1
    }

    /// What `Consumer::run` does, with the poller in the same task. Dropping it is a crash.
    pub(crate) async fn run(
        &self,
        member: MemberId,
        run: Run,
        handler: impl Handler,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        self.lock().0.members[member].resets_to_latest = run.group.resets_to_latest;
        let client = MemoryClient::new(self.clone(), member, run.settings.clone());
        let producer = Producer(self.clone(), run.group.id.clone());
        let (PollerSignals { committed, closed }, watch) = watch_poller();
        let poller = async {
            Poller::new(&client, &run).run().await;
            let _ = committed.send(());
            drop(closed);
        };
        let runner = Runner::new(&run, handler, Some(&producer));
        tokio::join!(biased; poller, runner.run(watch, shutdown)).1
    }
}

impl Cluster {
    pub(crate) fn unix_time(&self) -> Duration {
        self.started.1 + self.started.0.elapsed()
    }
}

/// With its consumer's group.
struct Producer<O>(Broker<O>, String);

impl<O: Observer> DeadLetterWriter for Producer<O> {
    async fn write(&self, topic: &str, record: &Record, reason: &Reason) -> Result<(), String> {
        let (delay, result) = self.0.lock().1.next_request();
        tokio::time::sleep(delay).await;
        result.map_err(|code| code.to_string())?;
        let (cluster, observer) = &mut *self.0.lock();
        let added = dead_letter::added_headers(record, &self.1, reason, Detail::Full);
        let fetched = Fetched {
            timestamp: Timestamp::CreateTime(cluster.unix_time().as_millis() as i64),
            ..record.fetched()
        };
        let source = Source::new(topic, record.partition());
        let headers = dead_letter::headers(record, &added);
        observer.dead_letter(record, Record::alone(&source, fetched, headers));
        Ok(())
    }
}
