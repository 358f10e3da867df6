//! A member's connection to the Kafka in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::oneshot::{self, Receiver};
use tokio::time::{Instant, sleep};

use super::{Broker, Cluster, MemberId, Observer};
use crate::block::{Entry, Records};
use crate::client::{
    Client, ClientResult, CommitAnswer, CommitSet, Fetch, Fetcher, Place, Position, Rebalance,
    Rereader, TopicAnswer, TopicPartition, Unreadable,
};
use crate::poller::IDLE_POLL;
use crate::shared::lock;

/// How many fetches the client holds before it stops fetching.
const PREFETCHES: usize = 16;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const ROUND_TRIP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Connection {
    /// The assigned partitions, each with the offset after what was delivered.
    pub(crate) positions: BTreeMap<TopicPartition, i64>,
    paused: BTreeSet<TopicPartition>,
    /// Each fetch, with the position after it.
    prefetched: Vec<(TopicPartition, Vec<Records>, i64)>,
    last_fetched: Option<TopicPartition>,
    has_told_end: BTreeSet<TopicPartition>,
}

impl Connection {
    fn purge(&mut self, partition: &TopicPartition) {
        self.prefetched.retain(|(other, ..)| other != partition);
        self.has_told_end.remove(partition);
    }
}

fn answer<T>(value: T) -> Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    let _ = sender.send(value);
    receiver
}

pub(super) struct MemoryClient<O> {
    broker: Broker<O>,
    member: MemberId,
    is_rereader: bool,
    commit_answer: Mutex<Option<(Instant, CommitAnswer)>>,
    topics_answer: Mutex<Option<Vec<TopicAnswer>>>,
}

impl<O: Observer> MemoryClient<O> {
    pub(super) fn new(broker: Broker<O>, member: MemberId) -> Self {
        Self {
            broker,
            member,
            is_rereader: false,
            commit_answer: Mutex::new(None),
            topics_answer: Mutex::new(None),
        }
    }

    fn with<T>(&self, change: impl FnOnce(&mut Connection, &Cluster, &mut O) -> T) -> T {
        let (cluster, observer) = &mut *self.broker.lock();
        let mut connection = std::mem::take(self.connection(cluster));
        let result = change(&mut connection, cluster, observer);
        *self.connection(cluster) = connection;
        result
    }

    fn connection<'a>(&self, cluster: &'a mut Cluster) -> &'a mut Connection {
        let member = &mut cluster.members[self.member];
        match self.is_rereader {
            true => &mut member.rereader,
            false => &mut member.connection,
        }
    }

    /// Fetches from the partitions in turn until the client holds so many, and counts its records.
    fn prefetch(&self, fetches: usize) -> usize {
        self.with(|it, cluster, observer| {
            while it.prefetched.len() < fetches && !cluster.is_away {
                let next = |partition: &TopicPartition| {
                    let held = it.prefetched.iter().rfind(|held| held.0 == *partition);
                    held.map_or(it.positions[partition], |held| held.2)
                };
                let behind = it.positions.keys().filter(|partition| {
                    !it.paused.contains(partition) && next(partition) != cluster.logs[partition].end
                });
                let is_past =
                    |partition: &&TopicPartition| Some(*partition) <= it.last_fetched.as_ref();
                let Some(partition) = behind.min_by_key(is_past).cloned() else {
                    break;
                };
                let mut position = next(&partition);
                let blocks = cluster.logs[&partition].fetch(&mut position, cluster.fetch_bytes);
                observer.fetched(
                    blocks
                        .iter()
                        .map(|it| Entry::load_of(&it.entries).bytes)
                        .sum(),
                );
                it.last_fetched = Some(partition.clone());
                it.prefetched.push((partition, blocks, position));
            }
            let blocks = it.prefetched.iter().flat_map(|(_, blocks, _)| blocks);
            blocks.map(|block| block.entries.len()).sum()
        })
    }
}

impl<O: Observer> Fetcher for MemoryClient<O> {
    async fn fetch(&self, wait: Duration, deliver: impl FnMut(Fetch)) {
        let is_quiet = {
            let cluster = &self.broker.lock().0;
            cluster.members[self.member]
                .rebalances
                .is_empty()
                .then_some(cluster.least_idle_wait)
        };
        let wait = match (self.prefetch(1), is_quiet) {
            (0, Some(least)) if wait == IDLE_POLL => wait.max(least),
            (0, Some(_)) => wait,
            _ => wait.min(ROUND_TRIP),
        };
        if !wait.is_zero() {
            sleep(wait).await;
        }
        self.prefetch(1);
        let fetched = self.with(|it, cluster, _| {
            let mut fetched = Vec::new();
            for (partition, blocks, position) in std::mem::take(&mut it.prefetched) {
                let records = |block| Fetch::Records(partition.clone(), block);
                fetched.extend(blocks.into_iter().map(records));
                it.has_told_end.remove(&partition);
                it.positions.insert(partition, position);
            }
            for (partition, position) in it.positions.iter().filter(|_| self.is_rereader) {
                if *position == cluster.logs[partition].end
                    && it.has_told_end.insert(partition.clone())
                {
                    fetched.push(Fetch::EndOfLog(partition.clone(), *position));
                }
            }
            fetched
        });
        // As with librdkafka, the next fetch is under way before this one is taken in.
        self.prefetch(1);
        fetched.into_iter().for_each(deliver);
    }

    fn log_start(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.broker.lock().0.logs.get(partition)?.start)
    }
}

impl<O: Observer> Rereader for MemoryClient<O> {
    fn start(&self, partition: &TopicPartition, offset: i64) -> ClientResult<()> {
        let earlier = self.with(|it, _, _| it.positions.insert(partition.clone(), offset));
        earlier.map_or(Ok(()), |_| Err(RDKafkaErrorCode::Conflict))
    }

    fn stop(&self, partition: &TopicPartition) -> ClientResult<()> {
        self.with(|it, _, _| {
            it.purge(partition);
            it.positions
                .remove(partition)
                .map(drop)
                .ok_or(RDKafkaErrorCode::InvalidArgument)
        })
    }
}

impl<O: Observer> Client for MemoryClient<O> {
    type Rereader = Self;

    async fn idle(&self, wait: Duration, _: impl FnMut(Fetch)) -> usize {
        sleep(wait).await;
        self.prefetch(PREFETCHES)
    }

    async fn fetch_announced(&self, mut deliver: impl FnMut(Fetch)) {
        let (mut fetched, mut loads) = (Vec::new(), BTreeMap::new());
        self.fetch(Duration::ZERO, |fetch| fetched.push(fetch))
            .await;
        for fetch in &fetched {
            if let Fetch::Records(partition, records) = fetch {
                *loads.entry(partition.clone()).or_default() += Entry::load_of(&records.entries);
            }
        }
        deliver(Fetch::Announcement(loads));
        fetched.into_iter().for_each(deliver);
    }

    fn pause(&self, partitions: &[TopicPartition]) {
        self.with(|it, _, _| {
            partitions.iter().for_each(|partition| it.purge(partition));
            it.paused.extend(partitions.iter().cloned());
        });
    }

    fn resume(&self, partitions: &[TopicPartition]) -> ClientResult<()> {
        self.with(|it, _, _| it.paused.retain(|paused| !partitions.contains(paused)));
        Ok(())
    }

    fn seek(&self, positions: &[Position]) -> Vec<TopicPartition> {
        self.with(|it, _, _| {
            let sought = positions.iter().filter_map(|to| {
                *it.positions.get_mut(&to.partition)? = to.offset;
                it.purge(&to.partition);
                Some(to.partition.clone())
            });
            sought.collect()
        })
    }

    fn positions(&self) -> Vec<(TopicPartition, i64)> {
        self.with(|it, _, _| it.positions.clone().into_iter().collect())
    }

    fn next_rebalance(&self) -> Option<Rebalance> {
        let cluster = &self.broker.lock().0;
        cluster.members[self.member].rebalances.front().cloned()
    }

    fn acknowledge(&self, rebalance: &Rebalance) -> Result<(), String> {
        let (cluster, observer) = &mut *self.broker.lock();
        observer.rebalanced(self.member, rebalance, cluster);
        let member = &mut cluster.members[self.member];
        member.rebalances.pop_front();
        member.is_assignment_lost &= !member.rebalances.is_empty();
        for partition in &rebalance.partitions {
            let (log, connection) = (&cluster.logs[partition], &mut member.connection);
            let committed = log
                .commit
                .as_ref()
                .map_or(log.start, |commit| commit.offset);
            let skips = committed < log.start && member.resets_to_latest;
            let committed = if skips { log.end } else { committed };
            connection.purge(partition);
            match rebalance.is_assign {
                true => connection.positions.insert(partition.clone(), committed),
                false => connection.positions.remove(partition),
            };
        }
        Ok(())
    }

    fn has_generation(&self) -> bool {
        false
    }

    fn is_assignment_lost(&self) -> bool {
        self.broker.lock().0.members[self.member].is_assignment_lost
    }

    fn fatal_error(&self) -> Option<(RDKafkaErrorCode, String)> {
        None
    }

    async fn committed(
        &self,
        partitions: &[TopicPartition],
        timeout: Duration,
    ) -> ClientResult<Vec<(TopicPartition, i64, Vec<u8>)>> {
        if self.broker.lock().0.is_away {
            sleep(timeout).await;
            return Err(RDKafkaErrorCode::OperationTimedOut);
        }
        let cluster = &self.broker.lock().0;
        let commits = partitions.iter().filter_map(|partition| {
            let commit = cluster.logs[partition].commit.clone()?;
            Some((partition.clone(), commit.offset, commit.metadata.into()))
        });
        Ok(commits.collect())
    }

    fn commit(&self, commits: &CommitSet) -> ClientResult<()> {
        let (cluster, observer) = &mut *self.broker.lock();
        let (delay, whole) = match cluster.is_away {
            true => (REQUEST_TIMEOUT, Err(RDKafkaErrorCode::RequestTimedOut)),
            false => observer.next_request(),
        };
        let mut refused = BTreeMap::new();
        for (partition, commit) in commits.iter().filter(|_| whole.is_ok()) {
            if commit.metadata.len() > cluster.max_metadata_bytes {
                refused.insert(partition.clone(), RDKafkaErrorCode::OffsetMetadataTooLarge);
            } else if let Some(log) = cluster.logs.get_mut(partition) {
                observer.commit(self.member, partition, log, commit);
                log.commit = Some(commit.clone());
            }
        }
        *lock(&self.commit_answer) =
            Some((Instant::now() + delay, CommitAnswer { whole, refused }));
        Ok(())
    }

    async fn commit_answer(&self, wait: Duration) -> Option<CommitAnswer> {
        let is_there = |(at, _): &mut (Instant, CommitAnswer)| *at <= Instant::now();
        if !wait.is_zero() && !lock(&self.commit_answer).as_mut().is_some_and(is_there) {
            sleep(wait).await;
        }
        lock(&self.commit_answer)
            .take_if(is_there)
            .map(|(_, answer)| answer)
    }

    fn write_progress(
        &self,
        topic: &str,
        key: String,
        text: String,
    ) -> Receiver<Result<Place, String>> {
        let (cluster, observer) = &mut *self.broker.lock();
        let records = cluster.progress_topic.as_mut().filter(|_| !cluster.is_away);
        answer(
            records
                .ok_or_else(|| format!("{topic} is missing or away"))
                .map(|records| {
                    // Compaction may come at once.
                    (records.iter_mut())
                        .for_each(|record| _ = record.take_if(|(other, _)| *other == key));
                    observer.progress_written(&text);
                    records.push(Some((key, text)));
                    Place {
                        topic: topic.to_owned(),
                        partition: 0,
                        offset: records.len() as i64 - 1,
                    }
                }),
        )
    }

    fn read_progress(&self, place: Place, key: String) -> Receiver<Result<String, Unreadable>> {
        let cluster = &self.broker.lock().0;
        let record = cluster
            .progress_topic
            .as_ref()
            .and_then(|it| it.get(place.offset as usize)?.as_ref());
        answer(match record.filter(|(other, _)| *other == key) {
            _ if cluster.is_away => Err(Unreadable::OutOfReach("the broker is away".into())),
            Some((_, text)) => Ok(text.clone()),
            None => Err(Unreadable::Gone(format!(
                "{} has no such record",
                place.topic
            ))),
        })
    }

    fn log_end(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.broker.lock().0.logs.get(partition)?.end)
    }

    fn ask_for_log_ends(&self, _: &[TopicPartition]) {}

    fn describe_topics(&self, topics: &[&str]) {
        let ids = topics.iter().map(|topic| ((*topic).to_owned(), Ok((1, 1))));
        *lock(&self.topics_answer) = Some(ids.collect());
    }

    async fn topics_answer(&self, _: Duration) -> Option<ClientResult<Vec<TopicAnswer>>> {
        lock(&self.topics_answer).take().map(Ok)
    }

    async fn query_log_start(&self, partition: &TopicPartition, _: Duration) -> ClientResult<i64> {
        let answer = self.broker.lock().1.next_request().1;
        answer.and(
            self.log_start(partition)
                .ok_or(RDKafkaErrorCode::UnknownPartition),
        )
    }

    fn open_rereader(&self) -> Result<Self, String> {
        Ok(Self {
            is_rereader: true,
            ..Self::new(self.broker.clone(), self.member)
        })
    }

    fn unix_time(&self) -> Duration {
        self.broker.lock().0.unix_time()
    }
}
