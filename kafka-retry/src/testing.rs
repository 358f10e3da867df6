//! Runs a consumer over given records with no broker. It needs the feature `testing`.
//!
//! This is the code that ships, on a Kafka in memory. On Tokio's paused clock, waiting takes no time.
//!
//! ```
//! use kafka_retry::{Consumer, Failure, Record, testing};
//! use std::time::Duration;
//!
//! #[tokio::main(flavor = "current_thread", start_paused = true)] // Or `tokio::test`.
//! async fn main() -> Result<(), kafka_retry::Error> {
//!     let ten_minutes = Duration::from_secs(600);
//!     let consumer = Consumer::builder(testing::config(), ["orders"])
//!         .max_attempts(2)
//!         .backoff(ten_minutes, ten_minutes)
//!         .dead_letter_topic("orders-dlt")
//!         .build(async |record: Record| match record.header("tenant") {
//!             Some(_) => Ok(()),
//!             None => Err(Failure::retry("no tenant")),
//!         })?;
//!     let order = |offset| Record::new("orders", 0, offset, Some(b"key"), Some(b"{}"));
//!     let records = [order(0), order(1).with_header("tenant", Some(b"north"))];
//!
//!     let report = testing::run(consumer, records, ten_minutes * 2).await?;
//!
//!     assert_eq!(report.offsets_called(), [0, 0, 1]);
//!     assert!(report.calls[1].at >= ten_minutes * 3 / 4);
//!     let dead_letter = &report.dead_letters[0];
//!     assert_eq!(dead_letter.header("kafka_dlt-exception-message"), Some(&b"no tenant"[..]));
//!     assert_eq!(report.committed("orders", 0), Some(2));
//!     Ok(())
//! }
//! ```

use std::time::Duration;

use rdkafka::ClientConfig;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::client::TopicPartition;
use crate::handler::sealed::{self, Answer};
use crate::memory::{Broker, Log, MemberId, Observer};
use crate::{Consumer, Error, Handler, Record, engine};

/// What a run did, each list in the order of time.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The calls of the handler.
    pub calls: Vec<Call>,
    /// Each with its dead-letter topic, its headers, and the partition and offset of its source.
    pub dead_letters: Vec<Record>,
    /// The commits.
    pub commits: Vec<Commit>,
}

/// One call of the handler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call {
    /// When it started, from the start of the run.
    pub at: Duration,
    /// One record, or a batch.
    pub records: Vec<Record>,
}

/// One commit of one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Commit {
    /// When it was made, from the start of the run.
    pub at: Duration,
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: i32,
    /// The first offset that is not finished.
    pub offset: i64,
}

impl Report {
    /// The offset of each record in each call.
    pub fn offsets_called(&self) -> Vec<i64> {
        let records = self.calls.iter().flat_map(|call| &call.records);
        records.map(Record::offset).collect()
    }

    /// The partition's last commit.
    pub fn committed(&self, topic: &str, partition: i32) -> Option<i64> {
        let is_meant = |commit: &&Commit| commit.topic == topic && commit.partition == partition;
        self.commits
            .iter()
            .rfind(is_meant)
            .map(|commit| commit.offset)
    }
}

/// A client configuration that the builder accepts. [`run`] connects to nothing.
pub fn config() -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", "in-memory.invalid");
    config.set("group.id", "test");
    config
}

/// Runs the consumer until all records are committed or `limit` has passed, then shuts it down.
///
/// It is assigned the partitions of all records, which start at their first attempt.
///
/// # Errors
/// What [`Consumer::run`] would return. [`Error::Config`] if a record's topic is not subscribed to,
/// or the offsets of a partition do not ascend.
pub async fn run<H: Handler>(
    consumer: Consumer<H>,
    records: impl IntoIterator<Item = Record>,
    limit: Duration,
) -> Result<Report, Error> {
    let (run, started, progress) = (consumer.new_run(), Instant::now(), Notify::new());
    let mut calls = Vec::new();
    let broker = Broker::new(Recorder {
        report: Report::default(),
        started,
        progress: &progress,
    });
    let has_pattern = run.settings.named_topics().count() < run.settings.topics.len();
    let partitions = {
        let cluster = &mut broker.lock().0;
        for record in records {
            let key = (record.topic().to_owned(), record.partition());
            if !has_pattern && !run.settings.topics.contains(&key.0) {
                return Err(Error::config(format!(
                    "the topic of {record:?} is not subscribed to"
                )));
            }
            let log = cluster.logs.entry(key).or_default();
            if !(log.end..i64::MAX).contains(&record.offset()) {
                return Err(Error::config(format!(
                    "offsets must ascend from 0, unlike {record:?}"
                )));
            }
            log.start = log.records.first().unwrap_or(&record).offset();
            log.end = record.offset() + 1;
            log.records.push(record);
        }
        cluster.least_idle_wait = run.settings.commit_interval.min(Duration::from_secs(1));
        cluster.logs.keys().cloned().collect()
    };

    let is_committed = |log: &Log| log.commit.as_ref().is_some_and(|it| it.offset == log.end);
    let all_committed = async {
        while !broker.lock().0.logs.values().all(is_committed) {
            progress.notified().await;
        }
    };
    let handler = Recorded {
        handler: consumer.handler,
        calls: &mut calls,
        started,
    };
    let shutdown = timeout(limit, all_committed);
    broker
        .run(broker.join(partitions), run, handler, shutdown)
        .await?;
    let report = std::mem::take(&mut broker.lock().1.report);
    Ok(Report { calls, ..report })
}

struct Recorder<'a> {
    report: Report,
    started: Instant,
    progress: &'a Notify,
}

impl Observer for Recorder<'_> {
    fn commit(&mut self, _: MemberId, key: &TopicPartition, _: &Log, commit: &engine::Commit) {
        self.report.commits.push(Commit {
            at: self.started.elapsed(),
            topic: key.0.clone(),
            partition: key.1,
            offset: commit.offset,
        });
        self.progress.notify_one();
    }

    fn dead_letter(&mut self, _: &Record, dead_letter: Record) {
        self.report.dead_letters.push(dead_letter);
    }
}

struct Recorded<'a, H> {
    handler: H,
    calls: &'a mut Vec<Call>,
    started: Instant,
}

impl<H: Handler> sealed::Call for Recorded<'_, H> {
    type Future = H::Future;

    fn call(&mut self, records: impl Iterator<Item = Record>) -> Option<H::Future> {
        let (at, records) = (self.started.elapsed(), Vec::from_iter(records));
        let copies = records.clone().into_iter();
        self.calls.push(Call { at, records });
        self.handler.call(copies)
    }

    fn answer(output: <H::Future as Future>::Output) -> Answer {
        H::answer(output)
    }
}
