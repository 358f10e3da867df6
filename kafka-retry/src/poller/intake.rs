//! Moves records from the client into the engine, in batches, as far as there is room.

use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tracing::{debug, warn};

use super::context::list_of;
use super::{BUSY_POLL, Flow, Poller, TopicPartition};
use crate::engine::{Load, Margin, PartitionId};
use crate::native;
use crate::record::Fetched;

/// A running attempt pins its batch, so batches stay small.
const MAX_BATCH: Load = Load {
    records: 512,
    bytes: 32 << 10,
};
/// How long a full partition may keep the others waiting before it is paused.
const PATIENCE: Duration = Duration::from_millis(50);
const SEEK_TIMEOUT: Duration = Duration::from_millis(200);

impl<'a> Poller<'a> {
    /// Polls, and takes in the records that are at hand.
    pub(super) fn fetch(&mut self, wait: Duration) {
        let mut next = self.poll(wait);
        let deadline = Instant::now() + BUSY_POLL;
        // The record that ends a batch by not belonging to it begins another. It cannot be kept for
        // later, since the client's position is beyond it, so the last batch is that record alone.
        while let Some(first) = next {
            let most = if Instant::now() < deadline {
                MAX_BATCH.records
            } else {
                1
            };
            next = self.take_batch(first, most);
        }
    }

    fn poll(&mut self, wait: Duration) -> Option<BorrowedMessage<'a>> {
        match self.client.poll(wait)? {
            // After an error that ends the run, a record may lie beyond some that were unreadable.
            Ok(message) => Some(message).filter(|_| self.error.is_none()),
            Err(error) => {
                self.on_error(&error);
                None
            }
        }
    }

    /// Takes in `first` and what follows it in its partition. Returns a record that does not.
    fn take_batch(
        &mut self,
        first: BorrowedMessage<'a>,
        most: usize,
    ) -> Option<BorrowedMessage<'a>> {
        let key: TopicPartition = (first.topic().to_owned(), first.partition());
        let (id, room) = self.prepare(&key, first.offset())?;
        let topic = first.topic_ptr();
        let mut message = first;
        let mut leader_epoch;
        let stranger = loop {
            let offset = message.offset();
            leader_epoch = native::leader_epoch(&message);
            let fetched = Fetched {
                offset,
                timestamp: message.timestamp(),
                leader_epoch,
                key: message.key(),
                value: message.payload(),
            };
            self.batch.push(fetched, native::headers(&message));
            if self.batch.len() >= room.records.min(most)
                || self.batch.size() >= room.bytes.min(MAX_BATCH.bytes)
            {
                break None;
            }
            match self.poll(Duration::ZERO) {
                Some(next)
                    if next.topic_ptr() == topic
                        && next.partition() == key.1
                        && next.offset() > offset =>
                {
                    message = next
                }
                other => break other,
            }
        };

        let assigned = self.assigned.get_mut(&key)?;
        assigned.leader_epoch = leader_epoch;
        let batch = self.batch.seal(&assigned.source, Instant::now());
        let mut engine = self.shared.engine();
        engine.push(id, batch);
        let is_full = engine.room(id, Margin::None).is_exhausted();
        drop(engine);
        self.shared.runner.wake();
        if is_full && !self.room_comes_soon(id) {
            self.pause(&key);
        }
        stranger
    }

    /// Finds the partition's room. If `offset` shows that the log jumped back, starts afresh.
    fn prepare(&mut self, key: &TopicPartition, offset: i64) -> Option<(PartitionId, Load)> {
        let position = self.shared.engine().position(self.fetching(key)?);
        if let Some(expected) = position.filter(|expected| offset < *expected) {
            // If the topic is a new one, finding that out later would mean reading it twice.
            self.check_topics_now(&[], Instant::now() + self.max_poll_interval / 8);
            self.fetching(key)?;
            let (topic, partition) = key;
            warn!(
                event = "log_rewound",
                topic,
                partition,
                expected,
                offset,
                "the partition jumped back: forgetting what was buffered and finished"
            );
            self.track(key, None);
        }
        let id = self.fetching(key)?;
        Some((id, self.shared.engine().room(id, Margin::None)))
    }

    fn fetching(&self, key: &TopicPartition) -> Option<PartitionId> {
        self.assigned
            .get(key)
            .filter(|assigned| assigned.flow != Flow::Rewinding)
            .map(|assigned| assigned.id)
    }

    /// A pause throws the client's prefetched records away. While the workers have enough to do and
    /// the partition moves quickly, it is cheaper to wait for it.
    fn room_comes_soon(&self, id: PartitionId) -> bool {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let engine = self.shared.engine();
            if !engine.room(id, Margin::Slim).is_exhausted() {
                return true;
            }
            if !engine.is_saturated()
                || Instant::now() >= deadline
                || self.shared.stopped_at().is_some()
            {
                return false;
            }
            drop(engine);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn pause(&mut self, key: &TopicPartition) {
        if let Some(assigned) = self.assigned.get_mut(key)
            && self.client.pause(&list_of([key])).is_ok()
        {
            assigned.flow = Flow::Paused;
            debug!(
                event = "paused",
                topic = key.0,
                partition = key.1,
                "the buffer is full"
            );
        }
    }

    /// Resumes the partitions that have room again, and rewinds those that must.
    pub(super) fn restore_flow(&mut self) {
        let held = self
            .assigned
            .iter_mut()
            .filter(|(_, assigned)| assigned.flow != Flow::Fetching);
        for (key, assigned) in held {
            let engine = self.shared.engine();
            let (room, position) = (
                engine.room(assigned.id, Margin::Half),
                engine.position(assigned.id),
            );
            drop(engine);
            let seek = |offset: Offset, timeout: Duration| {
                let mut list = TopicPartitionList::new();
                list.add_partition_offset(&key.0, key.1, offset)?;
                native::set_leader_epoch(&mut list, assigned.leader_epoch);
                let list = self.client.seek_partitions(list, timeout)?;
                list.elements()
                    .iter()
                    .try_for_each(|element| element.error())
            };
            if assigned.flow == Flow::Rewinding {
                if seek(Offset::Beginning, SEEK_TIMEOUT).is_ok() {
                    assigned.flow = Flow::Fetching;
                }
            } else if !room.is_exhausted() && self.client.resume(&list_of([key])).is_ok() {
                // Only to wake the fetcher, which would take up to a second to see the resume.
                if let Some(position) = position {
                    let _ = seek(Offset::Offset(position), Duration::ZERO);
                }
                assigned.flow = Flow::Fetching;
                debug!(
                    event = "resumed",
                    topic = key.0,
                    partition = key.1,
                    "the buffer has room"
                );
            }
        }
    }
}
