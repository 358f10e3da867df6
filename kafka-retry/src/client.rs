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
    Announcement(BTreeMap<TopicPartition, Load>),
    Records(TopicPartition, Records),
    /// Only a `Rereader` says so, with the offset of the end.
    EndOfLog(TopicPartition, i64),
    /// It has been logged.
    Error {
        code: RDKafkaErrorCode,
        reason: String,
        is_about_records: bool,
    },
}

pub(crate) struct Position {
    pub(crate) partition: TopicPartition,
    pub(crate) offset: i64,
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

/// A source of records.
pub(crate) trait Fetcher {
    /// Waits so long for the first record, then delivers all that are at hand, and any errors.
    async fn fetch(&self, wait: Duration, deliver: impl FnMut(Fetch));
    /// The partition's first offset, as of the last fetch.
    fn log_start(&self, partition: &TopicPartition) -> Option<i64>;
}

/// A member of the consumer group.
pub(crate) trait Client: Fetcher {
    type Rereader: Rereader;

    /// Like `fetch`, but leaves the records where they are, and says how many those are.
    async fn idle(&self, wait: Duration, deliver: impl FnMut(Fetch)) -> usize;
    /// Like `fetch` with no wait, but first says how much each partition is about to get. A pause
    /// just then spares those records, and comes before the client has fetched more.
    async fn fetch_announced(&self, deliver: impl FnMut(Fetch));
    /// Throws away what was prefetched. It outlives the assignment.
    fn pause(&self, partitions: &[TopicPartition]);
    fn resume(&self, partitions: &[TopicPartition]) -> ClientResult<()>;
    /// Returns the partitions for which it worked.
    fn seek(&self, positions: &[Position]) -> Vec<TopicPartition>;
    /// The offsets after what was delivered, and after any transaction markers behind that.
    fn positions(&self) -> Vec<(TopicPartition, i64)>;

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

    /// The offset after the partition's last record, as last heard.
    fn log_end(&self, partition: &TopicPartition) -> Option<i64>;
    /// Refreshes `log_end` in the background, since a paused partition is not fetched.
    fn ask_for_log_ends(&self, partitions: &[TopicPartition]);

    /// Voids any answer that is still under way.
    fn describe_topics(&self, topics: &[&str]);
    async fn topics_answer(&self, wait: Duration) -> Option<ClientResult<Vec<TopicAnswer>>>;
    async fn query_log_start(
        &self,
        partition: &TopicPartition,
        wait: Duration,
    ) -> ClientResult<i64>;

    fn open_rereader(&self) -> Result<Self::Rereader, String>;
    fn unix_time(&self) -> Duration;
}

/// A second reader, outside the group, for what was left in the log.
pub(crate) trait Rereader: Fetcher {
    /// From the log's start, if that is later.
    fn start(&self, partition: &TopicPartition, offset: i64) -> ClientResult<()>;
    /// What was prefetched is never delivered.
    fn stop(&self, partition: &TopicPartition) -> ClientResult<()>;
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
