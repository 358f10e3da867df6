//! Moves records from the client into the engine, in batches, as far as there is room.

use std::iter::Peekable;
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};
use tracing::{debug, warn};

use super::context::list_of;
use super::{Flow, Poller, TopicPartition};
use crate::engine::{Checkpoint, Load, Margin, PartitionId};
use crate::native::{self, Message};

/// A running attempt pins its batch, so batches stay small.
const MAX_BATCH: Load = Load {
    records: 256,
    bytes: 32 << 10,
};
/// How long full partitions may keep one poll's messages waiting before they are paused.
const PATIENCE: Duration = Duration::from_millis(50);
/// How often a partition with nothing to start is resumed for little room.
const STARVED_RESUME_INTERVAL: Duration = Duration::from_secs(1);
/// A seek waits only for the client's own thread.
const SEEK_TIMEOUT: Duration = Duration::from_millis(200);
/// So that a flood of log lines cannot keep the thread from its other work.
const MAX_EVENTS: usize = 100;

impl Poller<'_> {
    /// Takes in the records that are at hand or come within `wait`, and serves the client's events.
    pub(super) fn fetch(&mut self, wait: Duration) {
        self.take_in(self.inbox.take(MAX_BATCH.records, wait).iter());
        for _ in 0..MAX_EVENTS {
            match self.client.poll(Duration::ZERO) {
                Some(Ok(message)) => self.take_in([Message::from(&message)].into_iter()),
                Some(Err(error)) => {
                    let code = error
                        .rdkafka_error_code()
                        .unwrap_or(RDKafkaErrorCode::Unknown);
                    self.on_error(code, self.client.context().last_error());
                }
                None if self.client.context().take_was_called() => {}
                None => break,
            }
        }
    }

    fn take_in<'m>(&mut self, messages: impl Iterator<Item = Message<'m>>) {
        let mut messages = messages.peekable();
        let patient_until = Instant::now() + PATIENCE;
        while let Some(message) = messages.next() {
            match message.error() {
                Some((code, reason)) => {
                    self.client.context().log_error(code, &reason);
                    match code {
                        // Here it is a record that cannot be read. From the poll it may be any garbled response.
                        RDKafkaErrorCode::BadMessage => self.fail(code, reason),
                        _ => self.on_error(code, reason),
                    }
                }
                // After an error that ends the run, a record may lie beyond some that were unreadable.
                None if self.has_failed => {}
                None => _ = self.take_batch(message, &mut messages, patient_until),
            }
        }
    }

    /// Takes in `first` and what follows it in its partition, unless that is not fetching.
    fn take_batch<'m>(
        &mut self,
        first: Message<'m>,
        rest: &mut Peekable<impl Iterator<Item = Message<'m>>>,
        patient_until: Instant,
    ) -> Option<()> {
        let key: TopicPartition = (first.topic().into_owned(), first.partition());
        let id = self.fetching(&key)?;
        let engine = self.shared.engine();
        let (room, position) = (engine.room(id, Margin::None), engine.position(id));
        drop(engine);
        if let Some(expected) = position.filter(|expected| first.offset() < *expected) {
            self.jump_back(&key, expected, first.offset());
            return None;
        }

        let mut last = first;
        self.batch.push(first.record(), first.headers());
        while self.batch.len() < room.records
            && let space = room
                .bytes
                .min(MAX_BATCH.bytes)
                .saturating_sub(self.batch.size())
            && let Some(next) = rest.next_if(|next| next.follows(last) && next.size() < space)
        {
            self.batch.push(next.record(), next.headers());
            last = next;
        }

        let assigned = self.assigned.get_mut(&key)?;
        assigned.last_fetched = Some((last.offset(), last.record().leader_epoch));
        let batch = self.batch.seal(&assigned.source, Instant::now());
        let mut engine = self.shared.engine();
        engine.push(id, batch);
        let is_full = engine.room(id, Margin::None).is_exhausted();
        drop(engine);
        self.shared.runner.wake();
        if is_full && !self.room_comes_by(id, patient_until) {
            self.pause(&key);
        }
        Some(())
    }

    fn fetching(&self, key: &TopicPartition) -> Option<PartitionId> {
        self.assigned
            .get(key)
            .filter(|assigned| assigned.flow == Flow::Fetching)
            .map(|assigned| assigned.id)
    }

    fn jump_back(&mut self, key: &TopicPartition, expected: i64, offset: i64) {
        // If the topic is a new one, finding that out later would mean reading it twice.
        self.check_topics_now(&[], Instant::now() + self.max_poll_interval / 8);
        if self.fetching(key).is_some() {
            let (topic, partition) = key;
            warn!(
                event = "log_rewound",
                topic,
                partition,
                expected,
                offset,
                "the partition jumped back: forgetting what was buffered and finished"
            );
            // Taking messages in batches never lowers the client's position. A seek does.
            self.track(key, Some(Checkpoint::at(offset))).flow = Flow::Seeking;
        }
    }

    /// A pause throws the client's prefetched records away. While the workers have enough to do and
    /// the partition moves quickly, it is cheaper to wait for it.
    fn room_comes_by(&self, id: PartitionId, deadline: Instant) -> bool {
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
        if let Some(assigned) = self.assigned.get_mut(key) {
            // Should the client not pause, its records are dropped here, and fetched again later.
            let _ = self.client.pause(&list_of([key]));
            assigned.flow = Flow::Paused {
                since: Instant::now(),
            };
            debug!(
                event = "paused",
                topic = key.0,
                partition = key.1,
                "the buffer is full"
            );
        }
    }

    /// For a rebalance the client pauses all partitions by itself, at a position that may lack the
    /// batch that was being taken just then. Getting that again would look like a jump back.
    pub(super) fn realign(&mut self) {
        for assigned in self.assigned.values_mut() {
            if assigned.flow == Flow::Fetching && assigned.last_fetched.is_some() {
                assigned.flow = Flow::Seeking;
            }
        }
    }

    /// Resumes the partitions that have room again, and sends the client where the engine is.
    pub(super) fn restore_flow(&mut self) {
        let held = self
            .assigned
            .iter_mut()
            .filter(|(_, assigned)| assigned.flow != Flow::Fetching);
        for (key, assigned) in held {
            let engine = self.shared.engine();
            let has_room = |margin: Margin| !engine.room(assigned.id, margin).is_exhausted();
            let may_resume = match assigned.flow {
                // Stuck records may hold more than half of the room for good, and healthy keys must go on.
                Flow::Paused { since }
                    if since.elapsed() >= STARVED_RESUME_INTERVAL
                        && engine.is_starved(assigned.id) =>
                {
                    has_room(Margin::Slim)
                }
                Flow::Paused { .. } => has_room(Margin::Half),
                Flow::Fetching | Flow::Seeking => false,
            };
            let position = engine.position(assigned.id);
            drop(engine);
            if may_resume && self.client.resume(&list_of([key])).is_ok() {
                assigned.flow = Flow::Seeking;
                debug!(
                    event = "resumed",
                    topic = key.0,
                    partition = key.1,
                    "the buffer has room"
                );
            }
            // The seek also wakes the fetcher, which would take up to a second to see a resume.
            let seek = || -> KafkaResult<()> {
                let mut list = TopicPartitionList::new();
                // Not `Beginning`, for which the client would use the start of a log that may have gone.
                let offset = Offset::Offset(position.unwrap_or(0));
                list.add_partition_offset(&key.0, key.1, offset)?;
                if let Some((_, epoch)) = assigned
                    .last_fetched
                    .filter(|(last, _)| position == Some(last + 1))
                {
                    native::set_leader_epoch(&mut list, epoch);
                }
                let list = self.client.seek_partitions(list, SEEK_TIMEOUT)?;
                list.elements()
                    .iter()
                    .try_for_each(|element| element.error())
            };
            if assigned.flow == Flow::Seeking && seek().is_ok() {
                assigned.flow = Flow::Fetching;
            }
        }
    }
}
