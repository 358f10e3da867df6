//! The seam between the poller and Kafka. `kafka/` implements it on librdkafka, and `memory/` on
//! a broker in memory.
//!
//! A method that waits is `async`. On librdkafka it blocks the poller's thread instead.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;

use tokio::sync::oneshot::Receiver;

use crate::block::Records;
use crate::engine::Commit;
use crate::failure::Reason;
use crate::policy::Load;
use crate::record::Record;

pub(crate) type TopicPartition = (String, i32);
pub(crate) type CommitSet = BTreeMap<TopicPartition, Commit>;
pub(crate) type ClientResult<T> = Result<T, RDKafkaErrorCode>;
/// A topic's UUID, which changes when the topic is recreated.
pub(crate) type TopicId = (i64, i64);
pub(crate) type TopicAnswer = (String, ClientResult<TopicId>);

/// A change of assignment. The group waits until it is acknowledged.
#[derive(Clone)]
pub(crate) struct Rebalance {
    pub(crate) is_assign: bool,
    pub(crate) partitions: Vec<TopicPartition>,
}

pub(crate) enum Fetch {
    Records(TopicPartition, Records),
    /// With the offset of the end. Before it, no record is left to deliver.
    EndOfLog(TopicPartition, i64),
    Error(ClientError),
}

/// It has been logged.
pub(crate) struct ClientError {
    pub(crate) code: RDKafkaErrorCode,
    pub(crate) reason: String,
    pub(crate) is_about_records: bool,
}

pub(crate) struct Position {
    pub(crate) partition: TopicPartition,
    /// Without one, `auto.offset.reset` applies.
    pub(crate) offset: Option<i64>,
    /// That of the record before. With it, the client notices that the log was truncated.
    pub(crate) leader_epoch: Option<i32>,
}

/// A commit's error for the whole request, and for each partition that has one.
pub(crate) struct CommitAnswer {
    pub(crate) whole: ClientResult<()>,
    pub(crate) refused: BTreeMap<TopicPartition, RDKafkaErrorCode>,
}

/// Where progress was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) topic: String,
    pub(crate) partition: i32,
    pub(crate) offset: i64,
}

/// Why progress could not be read, with the cause.
pub(crate) enum Unreadable {
    OutOfReach(String),
    Gone(String),
}

/// The most that one fetch asks for, as the broker stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FetchSize {
    pub(crate) bytes: usize,
    pub(crate) partition_bytes: usize,
}

impl FetchSize {
    /// Kafka's default for a fetch.
    pub(crate) const MOST_BYTES: usize = 50 << 20;
    /// Kafka's default for a partition, which holds any batch that a broker accepts by default.
    const PARTITION_BYTES: usize = 1 << 20;

    /// So small that even records which are nearly all padding unpack to a part of the buffer.
    pub(crate) fn least(buffer: Load) -> Self {
        Self::shared_by((buffer.bytes / 256).clamp(1, 2 << 20), 1)
    }

    pub(crate) fn shared_by(bytes: usize, partitions: usize) -> Self {
        // The broker fills a partition's share with a part of a batch, which is then fetched again.
        // Shares that are much too large leave the last partitions out of each fetch.
        let batches =
            (bytes / partitions.max(1) + Self::PARTITION_BYTES / 2) / Self::PARTITION_BYTES;
        let share = batches.max(1) * Self::PARTITION_BYTES;
        Self {
            bytes,
            partition_bytes: share.min(bytes),
        }
    }
}

/// What a reader is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// The records that have not been read yet.
    Frontier(FetchSize),
    /// What was left in the log. Before the log's start, it goes on there.
    Behind(FetchSize),
}

/// A source of records, outside the group. Dropping it does not wait.
pub(crate) trait Reader {
    /// Waits so long for the first record, then delivers those at hand until they fill `room`, and
    /// any errors. Says how many are left. While those are many, it fetches no more.
    async fn fetch(&self, wait: Duration, room: Load, deliver: impl FnMut(Fetch)) -> usize;
    fn start(&self, positions: &[Position]) -> ClientResult<()>;
    /// What was prefetched is never delivered.
    fn stop(&self, partitions: &[TopicPartition]) -> ClientResult<()>;
    /// The partition's first offset, and the one after its last record, as of the last fetch.
    fn log_start(&self, partition: &TopicPartition) -> Option<i64>;
    fn log_end(&self, partition: &TopicPartition) -> Option<i64>;
}

/// A member of the consumer group. It fetches no records itself.
pub(crate) trait Client {
    type Reader: Reader;

    /// Waits so long, then serves the client's events and delivers its errors.
    async fn poll(&self, wait: Duration, deliver: impl FnMut(ClientError));
    fn open_reader(&self, role: Role) -> Result<Self::Reader, String>;

    fn next_rebalance(&self) -> Option<Rebalance>;
    fn acknowledge(&self, rebalance: &Rebalance) -> Result<(), String>;
    /// With `group.protocol=consumer`, a member that gets no partition sees no rebalance.
    fn has_generation(&self) -> bool;
    fn is_assignment_lost(&self) -> bool;
    fn fatal_error(&self) -> Option<(RDKafkaErrorCode, String)>;

    /// The offset and metadata of each partition that has a commit.
    async fn committed(
        &self,
        partitions: &[TopicPartition],
        timeout: Duration,
    ) -> ClientResult<Vec<(TopicPartition, i64, Vec<u8>)>>;
    fn commit(&self, commits: &CommitSet) -> ClientResult<()>;
    async fn commit_answer(&self, wait: Duration) -> Option<CommitAnswer>;

    fn write_progress(
        &self,
        topic: &str,
        key: String,
        text: String,
    ) -> Receiver<Result<Place, String>>;
    fn read_progress(&self, place: Place, key: String) -> Receiver<Result<String, Unreadable>>;

    /// The offset after the partition's last record, by the last answer.
    fn log_end(&self, partition: &TopicPartition) -> Option<i64>;
    /// Refreshes `log_end` in the background, since a partition without room is not fetched.
    fn ask_for_log_ends(&self, partitions: &[TopicPartition]);

    /// Voids any answer that is still under way.
    fn describe_topics(&self, topics: &[&str]);
    async fn topics_answer(&self, wait: Duration) -> Option<ClientResult<Vec<TopicAnswer>>>;
    async fn query_log_start(
        &self,
        partition: &TopicPartition,
        wait: Duration,
    ) -> ClientResult<i64>;

    fn unix_time(&self) -> Duration;
}

pub(crate) trait DeadLetterWriter: Sync {
    /// Ends when all in-sync replicas have the record, or with the reason why not.
    fn write(
        &self,
        topic: &str,
        record: &Record,
        reason: &Reason,
    ) -> impl Future<Output = Result<(), String>> + Send;
}
