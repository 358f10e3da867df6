//! A member's connection to the Kafka in memory.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::sync::oneshot::{self, Receiver};
use tokio::time::{Instant, sleep};

use super::reader::{Connection, DELIVERY, MemoryReader};
use super::{Broker, MemberId, Observer};
use crate::client::{
    Client, ClientError, ClientResult, CommitAnswer, CommitSet, FetchSize, Place, Rebalance, Role,
    TopicAnswer, TopicPartition, Unreadable,
};
use crate::settings::Settings;
use crate::shared::lock;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

fn answer<T>(value: T) -> Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    let _ = sender.send(value);
    receiver
}

pub(super) struct MemoryClient<O> {
    broker: Broker<O>,
    member: MemberId,
    settings: Settings,
    commit_answer: Mutex<Option<(Instant, CommitAnswer)>>,
    topics_answer: Mutex<Option<Vec<TopicAnswer>>>,
}

impl<O: Observer> MemoryClient<O> {
    pub(super) fn new(broker: Broker<O>, member: MemberId, settings: Settings) -> Self {
        Self {
            broker,
            member,
            settings,
            commit_answer: Mutex::new(None),
            topics_answer: Mutex::new(None),
        }
    }
}

impl<O: Observer> Client for MemoryClient<O> {
    type Reader = MemoryReader<O>;

    async fn poll(&self, wait: Duration, _: impl FnMut(ClientError)) {
        if !wait.is_zero() {
            sleep(self.next_rebalance().map_or(wait, |_| DELIVERY)).await;
        }
    }

    fn open_reader(&self, role: Role) -> Result<Self::Reader, String> {
        let reader = MemoryReader {
            broker: self.broker.clone(),
            member: self.member,
            role,
            least: FetchSize::least(self.settings.policy.buffer),
        };
        reader.with(|it, _, _| *it = Connection::default());
        Ok(reader)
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
            } else if cluster.logs[partition].refuses_commits {
                refused.insert(
                    partition.clone(),
                    RDKafkaErrorCode::TopicAuthorizationFailed,
                );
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
        let is_writable = !cluster.is_away && !cluster.refuses_progress;
        let records = cluster.progress_topic.as_mut().filter(|_| is_writable);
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
        let lacks_progress = self.broker.lock().0.progress_topic.is_none();
        let id = |topic: &str| match self.settings.progress_topic.as_deref() {
            Some(progress) if progress == topic && lacks_progress => {
                Err(RDKafkaErrorCode::UnknownTopicOrPartition)
            }
            _ => Ok((1, 1)),
        };
        let ids = topics.iter().map(|topic| ((*topic).to_owned(), id(topic)));
        *lock(&self.topics_answer) = Some(ids.collect());
    }

    async fn topics_answer(&self, _: Duration) -> Option<ClientResult<Vec<TopicAnswer>>> {
        lock(&self.topics_answer).take().map(Ok)
    }

    async fn query_log_start(&self, partition: &TopicPartition, _: Duration) -> ClientResult<i64> {
        let (cluster, observer) = &mut *self.broker.lock();
        (observer.next_request().1).map(|()| cluster.logs[partition].start)
    }

    fn unix_time(&self) -> Duration {
        self.broker.lock().0.unix_time()
    }
}
