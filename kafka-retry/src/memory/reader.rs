//! A reader of the Kafka in memory.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::{Instant, sleep};

use super::{Broker, Cluster, MemberId, Observer};
use crate::block::{Entry, Records};
use crate::client::{ClientResult, Fetch, FetchSize, Position, Reader, Role, TopicPartition};
use crate::policy::Load;
use crate::poller::IDLE_POLL;

/// It stops fetching when it holds so many fetches of the least size.
const PREFETCHES: usize = 16;
/// How long it takes to deliver records or a rebalance, so that the clock moves.
pub(super) const DELIVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Connection {
    /// The partitions that it reads, each with the offset after what was fetched.
    pub(crate) positions: BTreeMap<TopicPartition, i64>,
    prefetched: VecDeque<(TopicPartition, Records)>,
    prefetched_bytes: usize,
    last_fetched: Option<TopicPartition>,
    last_fetched_at: Option<Instant>,
    has_told_end: BTreeSet<TopicPartition>,
}

pub(super) struct MemoryReader<O> {
    pub(super) broker: Broker<O>,
    pub(super) member: MemberId,
    pub(super) role: Role,
    pub(super) least: FetchSize,
}

/// A record takes room even if it is empty.
fn size_of(records: &Records) -> usize {
    Entry::load_of(&records.entries).bytes + records.entries.len()
}

impl<O: Observer> MemoryReader<O> {
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut Connection, &Cluster, &mut O) -> T) -> T {
        let (cluster, observer) = &mut *self.broker.lock();
        let mut connection = std::mem::take(self.connection(cluster));
        let result = change(&mut connection, cluster, observer);
        *self.connection(cluster) = connection;
        result
    }

    fn connection<'a>(&self, cluster: &'a mut Cluster) -> &'a mut Connection {
        let member = &mut cluster.members[self.member];
        match self.role {
            Role::Frontier(_) => &mut member.connection,
            Role::Behind(_) => &mut member.rereader,
        }
    }

    /// Makes one fetch if it may, from the next partitions in turn. Says whether it holds records.
    fn prefetch(&self) -> bool {
        let (Role::Frontier(size) | Role::Behind(size)) = self.role;
        self.with(|it, cluster, observer| {
            let is_full = it.prefetched_bytes >= PREFETCHES * self.least.bytes;
            // As with librdkafka, it then starts again with its first partition.
            it.last_fetched.take_if(|_| is_full);
            let is_under_way =
                (it.last_fetched_at).is_some_and(|at| at.elapsed() < cluster.round_trip);
            let fetches = !is_full && !is_under_way && !cluster.is_away;
            for _ in 0..usize::from(fetches) * size.bytes / size.partition_bytes {
                let after = it.last_fetched.as_ref().map_or(Unbounded, Excluded);
                let mut in_turn = it.positions.range((after, Unbounded)).chain(&it.positions);
                let next = in_turn.find(|(other, position)| **position != cluster.logs[other].end);
                let Some((partition, mut position)) = next.map(|(it, at)| (it.clone(), *at)) else {
                    break;
                };
                // A broker sends at least one record, however little is asked for.
                let bytes = (cluster.fetch_bytes * size.partition_bytes / self.least.bytes).max(1);
                for block in cluster.logs[&partition].fetch(&mut position, bytes) {
                    observer.fetched(Entry::load_of(&block.entries).bytes);
                    it.prefetched_bytes += size_of(&block);
                    it.prefetched.push_back((partition.clone(), block));
                }
                it.has_told_end.remove(&partition);
                it.positions.insert(partition.clone(), position);
                (it.last_fetched, it.last_fetched_at) = (Some(partition), Some(Instant::now()));
            }
            !it.prefetched.is_empty()
        })
    }
}

impl Connection {
    fn take(&mut self, room: Load, cluster: &Cluster) -> (Vec<Fetch>, usize) {
        let (mut fetched, mut taken) = (Vec::new(), Load::default());
        while taken.is_below(room)
            && let Some((partition, mut block)) = self.prefetched.pop_front()
        {
            let fitting = block.entries.iter().take_while(|entry| {
                let fits = taken.is_below(room);
                taken += entry.load();
                fits
            });
            let (fitting, all) = (fitting.count(), block.entries.len());
            if fitting < all {
                (self.prefetched).push_front((partition.clone(), block.slice(fitting..all)));
                block = block.slice(0..fitting);
            }
            self.prefetched_bytes -= size_of(&block);
            fetched.push(Fetch::Records(partition, block));
        }
        let tells_ends = self.prefetched.is_empty() && !cluster.is_away;
        for (partition, position) in self.positions.iter().filter(|_| tells_ends) {
            if *position == cluster.logs[partition].end && !self.has_told_end.contains(partition) {
                self.has_told_end.insert(partition.clone());
                fetched.push(Fetch::EndOfLog(partition.clone(), *position));
            }
        }
        let left = self.prefetched.iter().map(|(_, it)| it.entries.len());
        (fetched, left.sum())
    }
}

impl<O: Observer> Reader for MemoryReader<O> {
    async fn fetch(&self, wait: Duration, room: Load, deliver: impl FnMut(Fetch)) -> usize {
        let is_quiet = {
            let cluster = &self.broker.lock().0;
            let has_news = !cluster.members[self.member].rebalances.is_empty();
            (!has_news).then_some(cluster.least_idle_wait)
        };
        let wait = match (self.prefetch(), is_quiet) {
            (false, Some(least)) if wait == IDLE_POLL => wait.max(least),
            (false, Some(_)) => wait,
            _ => wait.min(DELIVERY),
        };
        if !wait.is_zero() && room.records > 0 {
            sleep(wait).await;
            self.prefetch();
        }
        let (fetched, left) = self.with(|it, cluster, _| it.take(room, cluster));
        // As with librdkafka, the next fetch is under way before this one is taken in.
        self.prefetch();
        fetched.into_iter().for_each(deliver);
        left
    }

    fn start(&self, positions: &[Position]) -> ClientResult<()> {
        self.with(|it, cluster, _| {
            let is_behind = matches!(self.role, Role::Behind(_));
            let skips = !is_behind && cluster.members[self.member].resets_to_latest;
            if is_behind && it.positions.is_empty() {
                it.last_fetched_at = Some(Instant::now());
            }
            positions.iter().try_for_each(|to| {
                let log = &cluster.logs[&to.partition];
                let offset = to.offset.unwrap_or(log.start);
                let offset = if offset < log.start && skips {
                    log.end
                } else {
                    offset
                };
                let earlier = it.positions.insert(to.partition.clone(), offset);
                earlier.map_or(Ok(()), |_| Err(RDKafkaErrorCode::Conflict))
            })
        })
    }

    fn stop(&self, partitions: &[TopicPartition]) -> ClientResult<()> {
        self.with(|it, _, _| {
            it.prefetched
                .retain(|(other, _)| !partitions.contains(other));
            it.prefetched_bytes = it.prefetched.iter().map(|(_, it)| size_of(it)).sum();
            partitions.iter().try_for_each(|partition| {
                it.has_told_end.remove(partition);
                let position = it.positions.remove(partition);
                position.map(drop).ok_or(RDKafkaErrorCode::InvalidArgument)
            })
        })
    }

    fn log_start(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.broker.lock().0.logs.get(partition)?.start)
    }

    fn log_end(&self, partition: &TopicPartition) -> Option<i64> {
        Some(self.broker.lock().0.logs.get(partition)?.end)
    }
}
