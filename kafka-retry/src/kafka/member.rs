//! A librdkafka consumer, as a member of the group.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::sync::oneshot::Receiver;

use super::config::{self, Login};
use super::context::{Context, acknowledge, code_of, list_of, serve_events};
use super::log_ends::LogEnds;
use super::native::{self, Requests};
use super::progress::ProgressTopic;
use super::reader::KafkaReader;
use super::topic_check::TopicCheck;
use crate::client::{
    Client, ClientError, ClientResult, CommitAnswer, CommitSet, Place, Rebalance, Role,
    TopicAnswer, TopicPartition, Unreadable,
};
use crate::settings::Group;

pub(super) struct KafkaMember {
    commits: Requests<Context>,
    topics: RefCell<Option<TopicCheck>>,
    log_ends: RefCell<LogEnds>,
    progress: ProgressTopic,
    consumer: Arc<BaseConsumer<Context>>,
    config: ClientConfig,
    group: Group,
}

impl KafkaMember {
    pub(super) fn new(
        consumer: BaseConsumer<Context>,
        config: ClientConfig,
        login: Login,
        group: &Group,
    ) -> Self {
        let consumer = Arc::new(consumer);
        Self {
            commits: Requests::new(&consumer),
            topics: RefCell::default(),
            log_ends: RefCell::new(LogEnds::new(&consumer)),
            progress: ProgressTopic::new(&config, &login),
            consumer,
            config,
            group: group.clone(),
        }
    }

    /// Leaves the group.
    pub(super) fn close(self) {
        let consumer = Arc::clone(&self.consumer);
        drop(self);
        consumer.context().begin_closing(&consumer);
        if consumer.client().fatal_error().is_some()
            && let Some(consumer) = Arc::into_inner(consumer)
        {
            native::destroy_without_closing(consumer);
        }
    }
}

impl Client for KafkaMember {
    type Reader = KafkaReader;

    async fn poll(&self, wait: Duration, mut deliver: impl FnMut(ClientError)) {
        std::thread::sleep(wait);
        serve_events(&self.consumer, |polled| _ = polled.map_err(&mut deliver));
    }

    fn open_reader(&self, role: Role) -> Result<KafkaReader, String> {
        let (mut config, size) = match role {
            Role::Frontier(size) => (config::for_reader(&self.config), size),
            Role::Behind(size) => (config::for_reader_behind(&self.config), size),
        };
        if !self.group.has_own_fetch_size {
            config::set_fetch_size(&mut config, size);
        }
        let consumer = config.create_with_context(self.consumer.context().sibling());
        let consumer = consumer.map_err(|error| config::config_error(error).to_string())?;
        let reset = match self.group.resets_to_latest {
            true => Offset::End,
            // The reader finds no commit either, and then has the error to report.
            false if self.group.reset_policy.eq_ignore_ascii_case("error") => Offset::Stored,
            false => Offset::Beginning,
        };
        Ok(KafkaReader::new(consumer, reset))
    }

    fn next_rebalance(&self) -> Option<Rebalance> {
        self.consumer.context().next_rebalance()
    }

    fn acknowledge(&self, rebalance: &Rebalance) -> Result<(), String> {
        acknowledge(&self.consumer, rebalance).map_err(|error| error.to_string())
    }

    fn has_generation(&self) -> bool {
        native::generation(&self.consumer) > 0
    }

    fn is_assignment_lost(&self) -> bool {
        self.consumer.assignment_lost()
    }

    fn fatal_error(&self) -> Option<(RDKafkaErrorCode, String)> {
        self.consumer.client().fatal_error()
    }

    async fn committed(
        &self,
        partitions: &[TopicPartition],
        timeout: Duration,
    ) -> ClientResult<Vec<(TopicPartition, i64, Vec<u8>)>> {
        let list = self
            .consumer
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
        let requests = Requests::new(&self.consumer);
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
        let watermarks = self
            .consumer
            .fetch_watermarks(&partition.0, partition.1, wait);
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

    fn unix_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
}
