//! Reads a topic up to the end that it had at the start, and holds one record at a time.

use std::collections::VecDeque;
use std::ops::{ControlFlow, Range};
use std::panic::resume_unwind;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cluster::{describe, offset_list};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::connection::{Client, Cluster, POLL, ask, last_error, no_answer};
use crate::filter::Filter;
use crate::record::DeadLetter;

/// Whether to read on.
pub type Next = Result<ControlFlow<()>>;
pub const CONTINUE: Next = Ok(ControlFlow::Continue(()));
pub const STOP: Next = Ok(ControlFlow::Break(()));

/// Each partition has its own client, or its first fetch would queue behind the last one's idle
/// wait. So many connect and fetch at once, ahead of their turns.
const READERS: usize = 8;

/// A topic as it was when this was made.
pub struct Snapshot<'a> {
    cluster: &'a Cluster,
    topic: &'a str,
    /// By partition.
    offsets: Vec<Range<i64>>,
}

impl<'a> Snapshot<'a> {
    pub fn take(cluster: &'a Cluster, topic: &'a str) -> Result<Self> {
        let partitions = 0..cluster.partitions(topic)?;
        let reader = PartitionReader::new(cluster, topic, cluster.fetch_wait())?;
        let written = reader.offsets_by(&cluster.uncommitted, partitions.clone())?;
        let offsets = reader.offsets_by(&reader.client, partitions)?;
        for (partition, (stable, written)) in offsets.iter().zip(written).enumerate() {
            if stable.end < written.end {
                (cluster.note)(&format!(
                    "An open transaction hides partition {partition} of {topic} from offset {} on.",
                    stable.end
                ));
            }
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
        let wanted = |partition| filter.offsets_in(partition);
        self.read_messages(wanted, |message| match DeadLetter::of(message) {
            record if filter.passes(&record) => visit(&record),
            _ => CONTINUE,
        })
    }

    /// Visits the records at the offsets that are `wanted` of each partition, in their order.
    pub(crate) fn read_messages(
        &self,
        wanted: impl Fn(i32) -> Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Next,
    ) -> Result<()> {
        let parts = (0..).zip(&self.offsets).map(|(partition, held)| {
            let wanted = wanted(partition);
            (
                partition,
                wanted.start.max(held.start)..wanted.end.min(held.end),
            )
        });
        let mut parts = parts.filter(|(_, offsets)| !offsets.is_empty());
        std::thread::scope(|threads| {
            let mut begun = VecDeque::new();
            loop {
                for (partition, offsets) in parts.by_ref().take(READERS - begun.len()) {
                    begun.push_back(threads.spawn(move || {
                        let wait = self.cluster.fetch_wait();
                        let reader = PartitionReader::new(self.cluster, self.topic, wait)?;
                        reader.begin(partition, offsets.start)?;
                        anyhow::Ok((reader, partition, offsets))
                    }));
                }
                let Some(next) = begun.pop_front() else {
                    return Ok(());
                };
                let (reader, partition, offsets) =
                    next.join().unwrap_or_else(|panic| resume_unwind(panic))?;
                let next = reader.read_on(partition, offsets, &mut visit);
                threads.spawn(|| drop(reader));
                if next?.is_break() {
                    return Ok(());
                }
            }
        })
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
        let offsets = self.offsets_by(&self.client, partition..partition + 1)?;
        Ok(offsets.into_iter().next().unwrap_or_default())
    }

    fn offsets_by(&self, client: &Client, partitions: Range<i32>) -> Result<Vec<Range<i64>>> {
        let topic = &self.topic;
        let offsets_at = |which| {
            ask(client, self.timeout, |timeout| {
                let mut asked = TopicPartitionList::new();
                for partition in partitions.clone() {
                    asked.add_partition_offset(topic, partition, which)?;
                }
                let answer = client.offsets_for_times(asked, timeout)?;
                let offsets = answer.elements().into_iter().map(|it| match it.offset() {
                    Offset::Offset(offset) => it.error().map(|()| offset),
                    _ => it
                        .error()
                        .and(Err(KafkaError::OffsetFetch(Code::LeaderNotAvailable))),
                });
                offsets.collect::<Result<Vec<i64>, _>>()
            })
            .with_context(|| format!("cannot get the offsets of {topic}"))
        };
        let (starts, ends) = (offsets_at(Offset::Beginning)?, offsets_at(Offset::End)?);
        Ok(Vec::from_iter(
            starts.into_iter().zip(ends).map(|(start, end)| start..end),
        ))
    }

    pub(crate) fn read(
        &self,
        partition: i32,
        offsets: Range<i64>,
        visit: impl FnMut(&BorrowedMessage<'_>) -> Next,
    ) -> Next {
        if offsets.is_empty() {
            return CONTINUE;
        }
        self.begin(partition, offsets.start)?;
        let next = self.read_on(partition, offsets, visit)?;
        self.client.unassign()?;
        Ok(next)
    }

    fn begin(&self, partition: i32, offset: i64) -> Result<()> {
        let start = offset_list(&self.topic, [(partition, offset)])?;
        Ok(self.client.assign(&start)?)
    }

    /// No offset is sure to hold a record: it may be a transaction's marker, aborted, compacted or
    /// past its retention. So a later record ends the reading too, and so does the end of the log.
    fn read_on(
        &self,
        partition: i32,
        mut left: Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Next,
    ) -> Next {
        let topic = &self.topic;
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
