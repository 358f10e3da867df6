//! A librdkafka consumer outside the group, as a source of records.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::context::{Context, code_of, list_of, serve_events};
use super::native::{self, Inbox, Message, Polled};
use crate::block::{Entry, MAX_BLOCK, RecordsBuilder};
use crate::client::{ClientError, ClientResult, Fetch, Position, Reader, TopicPartition};
use crate::policy::Load;

/// A seek waits only for the client's own thread.
const SEEK_TIMEOUT: Duration = Duration::from_millis(200);
/// How often a stopped partition's queue is emptied, and for how long after the stop.
const PURGE_INTERVAL: Duration = Duration::from_millis(100);
const PURGED_FOR: Duration = Duration::from_secs(10);

pub(crate) struct KafkaReader {
    inbox: Inbox<Context>,
    discarded: Inbox<Context>,
    stopped: RefCell<HashMap<TopicPartition, Instant>>,
    purged_at: Cell<Instant>,
    consumer: Arc<BaseConsumer<Context>>,
    builder: RefCell<RecordsBuilder>,
    /// Where a partition without a position starts.
    reset: Offset,
    /// The last field, so that it has the last reference.
    _closer: Closer,
}

/// Closes the client on a thread of its own, since that can wait for a broker.
struct Closer(Option<Arc<BaseConsumer<Context>>>);

impl Drop for Closer {
    fn drop(&mut self) {
        let (consumer, thread) = (self.0.take(), std::thread::Builder::new());
        let _ = (thread.name("kafka-retry-close".into())).spawn(|| drop(consumer));
    }
}

impl KafkaReader {
    pub(super) fn new(consumer: BaseConsumer<Context>, reset: Offset) -> Self {
        let consumer = Arc::new(consumer);
        Self {
            inbox: Inbox::new(&consumer),
            discarded: Inbox::new(&consumer),
            stopped: RefCell::default(),
            purged_at: Cell::new(Instant::now()),
            builder: RefCell::default(),
            reset,
            _closer: Closer(Some(Arc::clone(&consumer))),
            consumer,
        }
    }

    fn offsets_of<'a>(
        &self,
        positions: impl IntoIterator<Item = &'a Position>,
    ) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        for position in positions {
            let (topic, partition) = &position.partition;
            let offset = position.offset.map_or(self.reset, Offset::Offset);
            list.add_partition_offset(topic, *partition, offset)?;
            if let Some(epoch) = position.leader_epoch {
                native::set_last_leader_epoch(&mut list, epoch);
            }
        }
        Ok(list)
    }

    /// Only a seek has the client ask whether the log was truncated since that leader epoch.
    fn check_epochs(&self, positions: &[Position]) -> KafkaResult<bool> {
        let list = self.offsets_of(positions.iter().filter(|it| it.leader_epoch.is_some()))?;
        if list.count() == 0 {
            return Ok(true);
        }
        let list = self.consumer.seek_partitions(list, SEEK_TIMEOUT)?;
        Ok(list.elements().iter().all(|it| it.error().is_ok()))
    }

    /// A fetch that is being unpacked when its partition stops ends up in that partition's own
    /// queue. It would stay in memory until the partition starts again, for each partition.
    fn purge_stopped(&self) {
        let mut stopped = self.stopped.borrow_mut();
        if stopped.is_empty() || self.purged_at.get().elapsed() < PURGE_INTERVAL {
            return;
        }
        self.purged_at.set(Instant::now());
        stopped.retain(|partition, since| {
            self.discarded.forward(partition);
            since.elapsed() < PURGED_FOR
        });
        drop(self.discarded.take(self.discarded.len(), Duration::ZERO));
    }

    /// Returns how much it has delivered.
    fn copy_out<'m>(
        &self,
        polled: impl Iterator<Item = Polled<'m>>,
        deliver: &mut impl FnMut(Fetch),
    ) -> Load {
        let mut load = Load::default();
        let (mut polled, mut builder) = (polled.peekable(), self.builder.borrow_mut());
        while let Some(next) = polled.next() {
            let mut last: Message<'m> = match next {
                Polled::Record(first) => first,
                Polled::EndOfLog(partition, end) => {
                    deliver(Fetch::EndOfLog(partition, end));
                    continue;
                }
                Polled::Error(code, reason) => {
                    self.consumer.context().log_error(code, &reason);
                    deliver(Fetch::Error(ClientError {
                        code,
                        reason,
                        is_about_records: true,
                    }));
                    continue;
                }
            };
            builder.push(last.record(), last.headers());
            while let Some(&Polled::Record(next)) = polled.peek()
                && next.follows(last)
                && builder.has_room_for(next.size())
            {
                builder.push(next.record(), next.headers());
                last = next;
                polled.next();
            }
            let records = builder.seal();
            load += Entry::load_of(&records.entries);
            deliver(Fetch::Records(last.partition(), records));
        }
        load
    }
}

impl Reader for KafkaReader {
    async fn fetch(&self, wait: Duration, room: Load, mut deliver: impl FnMut(Fetch)) -> usize {
        self.purge_stopped();
        let (mut taken, mut last) = (Load::default(), Load::default());
        if taken.is_below(room) {
            // The call waits until its space is full, so the wait is for a space of one.
            last = self.copy_out(self.inbox.take(1, wait).iter(), &mut deliver);
            taken += last;
        }
        // Not what arrives meanwhile, or this would never end while there is a backlog.
        let mut at_hand = self.inbox.len();
        while at_hand > 0 && taken.is_below(room) {
            // The next records are taken to be as large as the last.
            let fitting =
                (room.bytes - taken.bytes).saturating_mul(last.records) / (last.bytes + 1);
            let fitting = fitting.clamp(1, room.records - taken.records);
            let most = at_hand.min(fitting).min(MAX_BLOCK.records);
            let messages = self.inbox.take(most, Duration::ZERO);
            at_hand = if messages.len() < most {
                0
            } else {
                at_hand - most
            };
            last = self.copy_out(messages.iter(), &mut deliver);
            taken += last;
        }
        serve_events(&self.consumer, |polled| match polled {
            Ok(message) => _ = self.copy_out([Polled::from(&message)].into_iter(), &mut deliver),
            Err(error) => deliver(Fetch::Error(error)),
        });
        at_hand
    }

    fn start(&self, positions: &[Position]) -> ClientResult<()> {
        for position in positions {
            self.stopped.borrow_mut().remove(&position.partition);
        }
        let forward = || (positions.iter()).for_each(|it| self.inbox.forward(&it.partition));
        forward();
        let list = self.offsets_of(positions).map_err(code_of)?;
        self.consumer.incremental_assign(&list).map_err(code_of)?;
        forward();
        // After a stop, the first seek may overtake the start. The second one cannot.
        let _ = (0..2).any(|_| self.check_epochs(positions) == Ok(true));
        Ok(())
    }

    fn stop(&self, partitions: &[TopicPartition]) -> ClientResult<()> {
        let stops = partitions.iter().map(|it| (it.clone(), Instant::now()));
        self.stopped.borrow_mut().extend(stops);
        let list = list_of(partitions);
        self.consumer.incremental_unassign(&list).map_err(code_of)
    }

    fn log_start(&self, partition: &TopicPartition) -> Option<i64> {
        native::cached_watermarks(&self.consumer, partition).0
    }

    fn log_end(&self, partition: &TopicPartition) -> Option<i64> {
        native::cached_watermarks(&self.consumer, partition).1
    }
}
