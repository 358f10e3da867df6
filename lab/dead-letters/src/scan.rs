//! Reads a topic up to the end that it had at the start, and holds one record at a time.

use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cluster::{describe, offset_list};
use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;

use crate::connection::{Client, Cluster, POLL, ask, last_error, no_answer};
use crate::filter::Filter;
use crate::record::DeadLetter;

/// Whether to read on.
pub type Next = Result<ControlFlow<()>>;
pub const CONTINUE: Next = Ok(ControlFlow::Continue(()));
pub const STOP: Next = Ok(ControlFlow::Break(()));

/// A dead-letter topic as it was when this was made.
pub struct Snapshot<'a> {
    cluster: &'a Cluster,
    topic: &'a str,
    /// By partition.
    offsets: Vec<Range<i64>>,
}

impl<'a> Snapshot<'a> {
    pub fn take(cluster: &'a Cluster, topic: &'a str) -> Result<Self> {
        let partitions = cluster.partitions(topic)?;
        let reader = PartitionReader::new(cluster, topic, cluster.fetch_wait())?;
        let mut offsets = Vec::new();
        for partition in 0..partitions {
            let written = reader.offsets_by(&cluster.uncommitted, partition)?;
            let stable = reader.offsets(partition)?;
            if stable.end < written.end {
                (cluster.note)(&format!(
                    "An open transaction hides partition {partition} from offset {} on.",
                    stable.end
                ));
            }
            offsets.push(stable);
        }
        Ok(Self {
            cluster,
            topic,
            offsets,
        })
    }

    /// Visits the records that pass the filter, one partition after the other.
    pub fn read(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(&DeadLetter<'_>) -> Next,
    ) -> Result<()> {
        self.read_unfiltered(filter, |record| {
            if filter.passes(record) {
                return visit(record);
            }
            CONTINUE
        })
    }

    /// Leaves out only the offsets that cannot pass the filter.
    pub(crate) fn read_unfiltered(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(&DeadLetter<'_>) -> Next,
    ) -> Result<()> {
        for (partition, offsets) in (0..).zip(&self.offsets) {
            let offsets = filter.narrow(partition, offsets.clone());
            let visit = |message: &BorrowedMessage<'_>| visit(&DeadLetter::of(message));
            if offsets.is_empty() {
                continue;
            }
            // With one client, a partition's first fetch would queue behind the last one's idle wait.
            let reader = PartitionReader::new(self.cluster, self.topic, self.cluster.fetch_wait())?;
            if reader.read(partition, offsets, visit)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

pub(crate) struct PartitionReader {
    client: Client,
    topic: String,
    timeout: Duration,
}

impl PartitionReader {
    pub(crate) fn new(cluster: &Cluster, topic: &str, fetch_wait: Duration) -> Result<Self> {
        Ok(Self {
            client: cluster.client(fetch_wait)?,
            topic: topic.to_owned(),
            timeout: cluster.timeout,
        })
    }

    /// From the log's start to its last stable offset.
    pub(crate) fn offsets(&self, partition: i32) -> Result<Range<i64>> {
        self.offsets_by(&self.client, partition)
    }

    fn offsets_by(&self, client: &Client, partition: i32) -> Result<Range<i64>> {
        let topic = &self.topic;
        let (start, end) = ask(client, self.timeout, |timeout| {
            client.fetch_watermarks(topic, partition, timeout)
        })
        .with_context(|| format!("cannot get the offsets of {topic}, partition {partition}"))?;
        Ok(start..end)
    }

    /// No offset is sure to hold a record: it may be a transaction's marker, aborted, compacted or
    /// past its retention. So a later record ends the reading too, and so does the end of the log.
    pub(crate) fn read(
        &self,
        partition: i32,
        mut left: Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Next,
    ) -> Next {
        if left.is_empty() {
            return CONTINUE;
        }
        let topic = &self.topic;
        self.client
            .assign(&offset_list(topic, [(partition, left.start)])?)?;
        let failed = |at, why| format!("cannot read {topic} at {partition}@{at}: {why}");
        let (mut advanced, mut next) = (Instant::now(), ControlFlow::Continue(()));
        let mut position = None;
        while !left.is_empty() && next.is_continue() {
            let before = (left.start, position);
            match self.client.poll(POLL) {
                Some(Ok(message)) if message.partition() == partition => {
                    if left.contains(&message.offset()) {
                        next = visit(&message)?;
                    }
                    left.start = left.start.max(message.offset() + 1);
                }
                Some(Err(KafkaError::PartitionEOF(ended))) if ended == partition => break,
                Some(Err(error)) if is_lasting(&error) => {
                    bail!(failed(left.start, describe(&error)))
                }
                Some(_) => {}
                // A long run of aborted records shows only here.
                None => position = self.position()?,
            }
            // The client tells of the log's end only after an idle fetch.
            if position.is_some_and(|position| position >= left.end) {
                break;
            } else if (left.start, position) != before {
                advanced = Instant::now();
            } else if advanced.elapsed() >= self.timeout {
                bail!(failed(left.start, self.why_silent()));
            }
        }
        self.client.unassign()?;
        Ok(next)
    }

    fn why_silent(&self) -> String {
        let metadata = self.client.fetch_metadata(Some(&self.topic), 10 * POLL);
        let error = metadata.ok().and_then(|it| it.topics().first()?.error());
        if error.map(Code::from) == Some(Code::UnknownTopicOrPartition) {
            return "the topic has been deleted".to_owned();
        }
        no_answer(self.timeout, last_error(&self.client))
    }

    fn position(&self) -> Result<Option<i64>> {
        let positions = self.client.position()?;
        let positions = positions.elements();
        Ok(positions.first().and_then(|it| it.offset().to_raw()))
    }
}

/// Waiting does not mend these, and after some the client would go on without the records.
fn is_lasting(error: &KafkaError) -> bool {
    matches!(error, KafkaError::MessageConsumptionFatal(_))
        || matches!(
            error.rdkafka_error_code(),
            Some(
                Code::TopicAuthorizationFailed
                    | Code::BadCompression
                    | Code::BadMessage
                    | Code::NotImplemented
            )
        )
}
