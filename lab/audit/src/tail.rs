//! Follows a topic and keeps something of its latest records.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use mock_service::api::now_ms;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message, Offset};

use crate::Error;
use crate::broker::{self, Client, Span, Spans};

const POLL: Duration = Duration::from_millis(20);
/// However many partitions share the bound, each keeps enough for a strip on the page.
const LEAST_PER_PARTITION: usize = 64;

pub(crate) type Kept<T> = BTreeMap<i32, VecDeque<T>>;

/// What the reader itself saw of when a record came, whatever its timestamp says.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Arrival {
    /// When the log last ended before it. `None` if it was there at the first look.
    pub(crate) absent_ms: Option<i64>,
    /// Until when its topic's name was seen to be another topic's, or nobody's. Else 0.
    pub(crate) earlier_topic_ms: i64,
    pub(crate) read_ms: i64,
}

/// What is kept of a record.
pub(crate) trait Keep: Sized {
    /// Adds a record to what its partition keeps.
    fn keep(kept: &mut VecDeque<Self>, message: &BorrowedMessage<'_>, arrival: Arrival);
}

pub(crate) struct Tail<T> {
    client: Client,
    topic: String,
    max_records: usize,
    pub(crate) kept: Kept<T>,
    /// For each partition, the next offset to read.
    next: BTreeMap<i32, i64>,
    /// The partitions that have, or had, older records than the ones kept.
    pub(crate) cut_short: BTreeMap<i32, bool>,
    /// Whether the last reading got to the end.
    pub(crate) complete: bool,
    pub(crate) started_at_ms: i64,
    /// The client's last error since a record came.
    last_error: Option<String>,
    /// See [`Arrival::earlier_topic_ms`].
    earlier_topic_ms: i64,
    /// The last reading's spans, and a time before they were asked for.
    last_look: Option<(Spans, i64)>,
}

impl<T: Keep> Tail<T> {
    pub(crate) fn new(
        config: &ClientConfig,
        topic: &str,
        max_records: usize,
        earlier_topic_ms: i64,
    ) -> KafkaResult<Self> {
        Ok(Self {
            client: broker::connect(config)?,
            topic: topic.to_owned(),
            max_records,
            kept: Kept::new(),
            next: BTreeMap::new(),
            cut_short: BTreeMap::new(),
            complete: false,
            started_at_ms: now_ms(),
            last_error: None,
            earlier_topic_ms,
            last_look: None,
        })
    }

    /// Whether the log has shrunk below what was read, as when the topic is recreated.
    pub(crate) fn is_ahead_of(&self, spans: &Spans) -> bool {
        self.next
            .iter()
            .any(|(partition, &next)| spans.get(partition).is_none_or(|span| span.end < next))
    }

    /// Reads up to the ends in `spans`, which are no older than `asked_ms`. If it does not get
    /// there within `timeout`, it says why.
    pub(crate) fn catch_up(
        &mut self,
        (spans, asked_ms): (&Spans, i64),
        timeout: Duration,
    ) -> KafkaResult<Option<Error>> {
        let behind = self.read_to(spans, timeout);
        self.last_look = Some((spans.clone(), asked_ms));
        behind
    }

    /// Changes whenever what is kept does, or what retention has left of it.
    pub(crate) fn progress(&self) -> i64 {
        (self
            .next
            .iter()
            .map(|(&id, next)| next + self.log_start(id)))
        .sum()
    }

    /// At the last reading. What was read before may be kept from further back.
    pub(crate) fn log_start(&self, partition: i32) -> i64 {
        let span = self.last_look.as_ref().and_then(|it| it.0.get(&partition));
        span.map_or(0, |span| span.start)
    }

    pub(crate) fn next(&self, partition: i32) -> Option<i64> {
        self.next.get(&partition).copied()
    }

    /// The most that a partition may keep. Small ones leave the rest of their share to the others.
    fn share_of_each(&self, spans: &Spans) -> usize {
        let size = |(id, span): (&i32, &Span)| {
            let kept = self.kept.get(id).map_or(0, VecDeque::len);
            let from = self
                .next
                .get(id)
                .map_or(span.start, |&next| next.max(span.start));
            kept + (span.end - from).max(0) as usize
        };
        let mut sizes = Vec::from_iter(spans.iter().map(size));
        sizes.sort_unstable();
        let (mut room, mut share) = (self.max_records, 0);
        for (index, size) in sizes.iter().enumerate() {
            share = room / (sizes.len() - index);
            if *size > share {
                break;
            }
            room -= size;
        }
        share.max(LEAST_PER_PARTITION)
    }

    fn read_to(&mut self, spans: &Spans, timeout: Duration) -> KafkaResult<Option<Error>> {
        let each = self.share_of_each(spans);
        self.assign(spans, each)?;
        self.complete = false;
        let deadline = Instant::now() + timeout;
        let is_behind =
            |next: &BTreeMap<i32, i64>| spans.iter().any(|(id, span)| next[id] < span.end);
        if !is_behind(&self.next) {
            self.poll(Duration::ZERO, each)?;
        }
        while is_behind(&self.next) {
            if Instant::now() > deadline {
                let (topic, cause) = (self.topic.clone(), self.last_error.clone());
                let cause = cause.unwrap_or("there is more than could be read in time".to_owned());
                return Ok(Some(Error::Behind { topic, cause }));
            }
            self.poll(POLL, each)?;
        }
        self.complete = true;
        Ok(None)
    }

    /// Starts on new partitions, and jumps over whatever would be dropped as soon as it is read.
    fn assign(&mut self, spans: &Spans, each: usize) -> KafkaResult<()> {
        let mut changed = false;
        for (&partition, span) in spans {
            let from = span.start.max(span.end - each as i64);
            if self.next.get(&partition).is_none_or(|&next| next < from) {
                self.next.insert(partition, from);
                self.kept.insert(partition, VecDeque::new());
                self.cut_short.insert(partition, from > 0);
                changed = true;
            } else if let Some(kept) = self.kept.get_mut(&partition).filter(|it| it.len() > each) {
                kept.drain(..kept.len() - each);
                self.cut_short.insert(partition, true);
            }
        }
        if changed {
            let offsets = (self.next.iter()).map(|(&id, &next)| (id, Offset::Offset(next)));
            let list = broker::list_of(&self.topic, offsets)?;
            self.client.assign(&list)?;
        }
        Ok(())
    }

    fn poll(&mut self, timeout: Duration, each: usize) -> KafkaResult<()> {
        match self.client.poll(timeout) {
            Some(Ok(message)) => {
                self.last_error = None;
                let partition = message.partition();
                let next = self.next.entry(partition).or_default();
                if message.offset() >= *next {
                    *next = message.offset() + 1;
                    let kept = self.kept.entry(partition).or_default();
                    while kept.len() >= each {
                        kept.pop_front();
                        self.cut_short.insert(partition, true);
                    }
                    let absent_ms = self.last_look.as_ref().and_then(|(spans, at_ms)| {
                        (message.offset() >= spans.get(&partition)?.end).then_some(*at_ms)
                    });
                    let arrival = Arrival {
                        absent_ms,
                        earlier_topic_ms: self.earlier_topic_ms,
                        read_ms: now_ms(),
                    };
                    T::keep(kept, &message, arrival);
                }
            }
            // The client heals by itself, and the deadline covers the rest.
            Some(Err(error)) => self.last_error = Some(error.to_string()),
            None if timeout.is_zero() => {}
            // A transaction's marker has an offset but is no record: only the position passes it.
            None => {
                for entry in self.client.position()?.elements() {
                    if let (Offset::Offset(position), Some(next)) =
                        (entry.offset(), self.next.get_mut(&entry.partition()))
                    {
                        *next = position.max(*next);
                    }
                }
            }
        }
        Ok(())
    }
}
