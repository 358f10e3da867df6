//! A librdkafka consumer, as a member of the group.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::sync::oneshot::Receiver;

use super::config::{self, Login};
use super::connection::{Connection, code_of};
use super::context::{Context, acknowledge, list_of};
use super::log_ends::LogEnds;
use super::native::{self, Requests};
use super::progress::ProgressTopic;
use super::topic_check::TopicCheck;
use crate::client::{
    Client, ClientResult, CommitAnswer, CommitSet, Fetch, Fetcher, Place, Position, Rebalance,
    TopicAnswer, TopicPartition, Unreadable,
};

/// A seek waits only for the client's own thread.
const SEEK_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) struct Member {
    commits: Requests<Context>,
    topics: RefCell<Option<TopicCheck>>,
    log_ends: RefCell<LogEnds>,
    progress: ProgressTopic,
    connection: Connection,
    config: ClientConfig,
    login: Login,
}

impl Member {
    pub(super) fn new(consumer: BaseConsumer<Context>, config: ClientConfig, login: Login) -> Self {
        let connection = Connection::new(consumer);
        Self {
            commits: Requests::new(&connection.consumer),
            topics: RefCell::default(),
            log_ends: RefCell::new(LogEnds::new(&connection.consumer)),
            progress: ProgressTopic::new(&config, &login),
            connection,
            config,
            login,
        }
    }

    fn consumer(&self) -> &BaseConsumer<Context> {
        &self.connection.consumer
    }

    /// Leaves the group.
    pub(super) fn close(self) {
        let consumer = Arc::clone(&self.connection.consumer);
        drop(self);
        consumer.context().begin_closing(&consumer);
        if consumer.client().fatal_error().is_some()
            && let Some(consumer) = Arc::into_inner(consumer)
        {
            native::destroy_without_closing(consumer);
        }
    }
}

impl Fetcher for Member {
    async fn fetch(&self, wait: Duration, deliver: impl FnMut(Fetch)) {
        self.connection.fetch(wait, deliver).await;
    }

    fn log_start(&self, partition: &TopicPartition) -> Option<i64> {
        self.connection.log_start(partition)
    }
}

impl Client for Member {
    type Rereader = Connection;

    async fn idle(&self, wait: Duration, mut deliver: impl FnMut(Fetch)) -> usize {
        std::thread::sleep(wait);
        self.connection.serve_events(&mut deliver);
        self.connection.inbox.len()
    }

    async fn fetch_announced(&self, deliver: impl FnMut(Fetch)) {
        self.connection.fetch_announced(deliver);
    }

    fn pause(&self, partitions: &[TopicPartition]) {
        // Should the client not pause, the poller drops its records, and fetches them again later.
        let _ = self.consumer().pause(&list_of(partitions));
    }

    fn resume(&self, partitions: &[TopicPartition]) -> ClientResult<()> {
        (self.consumer().resume(&list_of(partitions))).map_err(code_of)
    }

    fn seek(&self, positions: &[Position]) -> Vec<TopicPartition> {
        let seek = || -> KafkaResult<TopicPartitionList> {
            let mut list = TopicPartitionList::new();
            for position in positions {
                let (topic, partition) = &position.partition;
                list.add_partition_offset(topic, *partition, Offset::Offset(position.offset))?;
                if let Some(epoch) = position.leader_epoch {
                    native::set_last_leader_epoch(&mut list, epoch);
                }
            }
            self.consumer().seek_partitions(list, SEEK_TIMEOUT)
        };
        let list = seek().unwrap_or_default();
        let sought = list.elements().into_iter().filter(|it| it.error().is_ok());
        sought
            .map(|element| (element.topic().to_owned(), element.partition()))
            .collect()
    }

    fn positions(&self) -> Vec<(TopicPartition, i64)> {
        let list = self.consumer().position().unwrap_or_default();
        let known = list
            .elements()
            .into_iter()
            .filter_map(|it| match it.offset() {
                Offset::Offset(offset) => Some(((it.topic().to_owned(), it.partition()), offset)),
                _ => None,
            });
        known.collect()
    }

    fn next_rebalance(&self) -> Option<Rebalance> {
        self.consumer().context().next_rebalance()
    }

    fn acknowledge(&self, rebalance: &Rebalance) -> Result<(), String> {
        let assigned = rebalance.partitions.iter().filter(|_| rebalance.is_assign);
        let forward = |partition| self.connection.inbox.forward(partition);
        assigned.clone().for_each(forward);
        acknowledge(self.consumer(), rebalance).map_err(|error| error.to_string())?;
        assigned.for_each(forward);
        Ok(())
    }

    fn has_generation(&self) -> bool {
        native::generation(self.consumer()) > 0
    }

    fn is_assignment_lost(&self) -> bool {
        self.consumer().assignment_lost()
    }

    fn fatal_error(&self) -> Option<(RDKafkaErrorCode, String)> {
        self.consumer().client().fatal_error()
    }

    async fn committed(
        &self,
        partitions: &[TopicPartition],
        timeout: Duration,
    ) -> ClientResult<Vec<(TopicPartition, i64, Vec<u8>)>> {
        let list = self
            .consumer()
            .committed_offsets(list_of(partitions), timeout);
        let list = list.map_err(code_of)?;
        let mut offsets = Vec::new();
        for element in list.elements() {
            element.error().map_err(code_of)?;
            let partition = (element.topic().to_owned(), element.partition());
            offsets.push((partition, element.offset()));
        }
        let commits = offsets.into_iter().zip(native::metadata(list));
        let commits = commits.filter_map(|((partition, offset), metadata)| match offset {
            Offset::Offset(offset) => Some((partition, offset, metadata)),
            _ => None,
        });
        Ok(commits.collect())
    }

    fn commit(&self, commits: &CommitSet) -> ClientResult<()> {
        let mut list = TopicPartitionList::new();
        for ((topic, partition), commit) in commits {
            let mut element = list.add_partition(topic, *partition);
            (element.set_offset(Offset::Offset(commit.offset))).map_err(code_of)?;
            if !commit.metadata.is_empty() {
                element.set_metadata(&commit.metadata);
            }
        }
        self.commits.commit(&list)
    }

    async fn commit_answer(&self, wait: Duration) -> Option<CommitAnswer> {
        self.commits.commit_answer(wait)
    }

    fn describe_topics(&self, topics: &[&str]) {
        let requests = Requests::new(&self.connection.consumer);
        *self.topics.borrow_mut() = Some(TopicCheck::start(requests, topics));
    }

    async fn topics_answer(&self, wait: Duration) -> Option<ClientResult<Vec<TopicAnswer>>> {
        self.topics.borrow_mut().as_mut()?.answer(wait)
    }

    async fn query_log_start(
        &self,
        partition: &TopicPartition,
        wait: Duration,
    ) -> ClientResult<i64> {
        let watermarks = (self.consumer()).fetch_watermarks(&partition.0, partition.1, wait);
        watermarks.map(|(low, _)| low).map_err(code_of)
    }

    fn log_end(&self, partition: &TopicPartition) -> Option<i64> {
        self.log_ends.borrow_mut().get(partition)
    }

    fn ask_for_log_ends(&self, partitions: &[TopicPartition]) {
        self.log_ends.borrow_mut().ask(partitions);
    }

    fn write_progress(
        &self,
        topic: &str,
        key: String,
        text: String,
    ) -> Receiver<Result<Place, String>> {
        self.progress.write(topic, key, text)
    }

    fn read_progress(&self, place: Place, key: String) -> Receiver<Result<String, Unreadable>> {
        self.progress.read(place, key)
    }

    fn open_rereader(&self) -> Result<Connection, String> {
        let config = config::for_rereader(&self.config);
        let consumer = config.create_with_context(Context::new(&self.login));
        let consumer = consumer.map_err(|error| config::config_error(error).to_string())?;
        Ok(Connection::new(consumer))
    }

    fn unix_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}
