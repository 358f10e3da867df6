//! Takes messages from the client many at a time.
//!
//! rdkafka's poll reads the clock four times and takes three locks for each message, which costs
//! more than all that this crate does with it. The batch call cannot serve the consumer's own
//! queue, where it would swallow rebalances, so the partitions are forwarded to another.

use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Timestamp;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::BorrowedMessage;

use super::{Queue, check, slice};
use crate::block::{Fetched, RawHeader};
use crate::client::TopicPartition;

/// Receives the messages, and the fetch errors, of the partitions that are forwarded to it.
pub(crate) struct Inbox<C: ConsumerContext>(Queue<C>);

/// Messages that were taken together, and are freed together.
pub(crate) struct Messages<'a> {
    messages: Vec<*mut sys::rd_kafka_message_t>,
    _inbox: PhantomData<&'a ()>,
}

pub(crate) enum Polled<'a> {
    Record(Message<'a>),
    EndOfLog(TopicPartition, i64),
    Error(RDKafkaErrorCode, String),
}

/// A message that is known to be a record. Only such a one has a topic, a timestamp and headers.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    /// Not a reference: librdkafka reaches through it to memory around it, and writes there.
    raw: *const sys::rd_kafka_message_t,
    _owner: PhantomData<&'a ()>,
}

impl<C: ConsumerContext> Inbox<C> {
    pub(crate) fn new(consumer: &Arc<BaseConsumer<C>>) -> Self {
        Self(Queue::new(consumer))
    }

    pub(crate) fn len(&self) -> usize {
        // SAFETY: the queue is alive.
        unsafe { sys::rd_kafka_queue_length(self.0.queue) }
    }

    /// To be called before the partition is assigned, or its first records go to the ordinary poll.
    /// And afterwards: an unassign undoes this on the client's own thread, at some time before the
    /// next assign returns, and the partition would be silent.
    pub(crate) fn forward(&self, (topic, partition): &TopicPartition) {
        let Ok(topic) = CString::new(&**topic) else {
            return;
        };
        let client = self.0.client();
        // SAFETY: client and queue are alive. Destroying the handles leaves the topic and the
        // partition's queue, which holds a reference of its own to ours.
        unsafe {
            // Only this has the client ask for a new topic's leaders at once, and not a second later.
            let handle = sys::rd_kafka_topic_new(client, topic.as_ptr(), ptr::null_mut());
            let source = sys::rd_kafka_queue_get_partition(client, topic.as_ptr(), *partition);
            if !source.is_null() {
                sys::rd_kafka_queue_forward(source, self.0.queue);
                sys::rd_kafka_queue_destroy(source);
            }
            if !handle.is_null() {
                sys::rd_kafka_topic_destroy(handle);
            }
        }
    }

    /// Waits until there are `most` messages, or the wait is over.
    pub(crate) fn take(&self, most: usize, wait: Duration) -> Messages<'_> {
        let mut messages = vec![ptr::null_mut(); most];
        let wait = i32::try_from(wait.as_millis()).unwrap_or(i32::MAX);
        // SAFETY: the queue is alive, and the call writes no more than `most` pointers.
        let count = unsafe {
            sys::rd_kafka_consume_batch_queue(self.0.queue, wait, messages.as_mut_ptr(), most)
        };
        messages.truncate(usize::try_from(count).unwrap_or(0));
        Messages {
            messages,
            _inbox: PhantomData,
        }
    }
}

impl Messages<'_> {
    pub(crate) fn len(&self) -> usize {
        self.messages.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Polled<'_>> {
        // SAFETY: the messages live for as long as `self` is borrowed.
        (self.messages.iter()).map(|&message| unsafe { Polled::new(message) })
    }
}

impl Drop for Messages<'_> {
    fn drop(&mut self) {
        for &message in &self.messages {
            // SAFETY: the message is ours, and nothing borrowed from it is left.
            unsafe { sys::rd_kafka_message_destroy(message) }
        }
    }
}

impl<'a> From<&'a BorrowedMessage<'_>> for Polled<'a> {
    fn from(message: &'a BorrowedMessage<'_>) -> Self {
        // SAFETY: the message is borrowed for `'a`.
        unsafe { Self::new(message.ptr()) }
    }
}

impl Polled<'_> {
    /// # Safety
    /// The message lives for as long as the result does.
    #[inline]
    unsafe fn new(raw: *const sys::rd_kafka_message_t) -> Self {
        let message = Message {
            raw,
            _owner: PhantomData,
        };
        let fields = message.fields();
        match (check(fields.err), fields.rkt.is_null()) {
            (Ok(()), false) => Self::Record(message),
            (Ok(()), true) => Self::Error(RDKafkaErrorCode::BadMessage, "it has no topic".into()),
            (Err(RDKafkaErrorCode::PartitionEOF), false) => {
                Self::EndOfLog(message.partition(), fields.offset)
            }
            (Err(code), _) => {
                // SAFETY: an error has a text, which belongs to the message.
                let reason = unsafe { CStr::from_ptr(sys::rd_kafka_message_errstr(raw)) };
                Self::Error(code, reason.to_string_lossy().into_owned())
            }
        }
    }
}

impl<'a> Message<'a> {
    fn fields(self) -> &'a sys::rd_kafka_message_t {
        // SAFETY: the message lives for `'a`, and these fields do not change.
        unsafe { &*self.raw }
    }

    pub(crate) fn partition(self) -> TopicPartition {
        // SAFETY: the message holds a reference to its topic, which owns the name.
        let topic = unsafe { CStr::from_ptr(sys::rd_kafka_topic_name(self.fields().rkt)) };
        (
            topic.to_string_lossy().into_owned(),
            self.fields().partition,
        )
    }

    /// Without the headers.
    #[inline]
    pub(crate) fn size(self) -> usize {
        self.fields().key_len + self.fields().len
    }

    /// Whether this is a later record of the same partition.
    #[inline]
    pub(crate) fn follows(self, other: Self) -> bool {
        let (this, other) = (self.fields(), other.fields());
        (this.rkt, this.partition) == (other.rkt, other.partition) && this.offset > other.offset
    }

    #[inline]
    pub(crate) fn record(self) -> Fetched<'a> {
        use sys::rd_kafka_timestamp_type_t as Kind;
        let mut kind = Kind::RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
        // SAFETY: the message is alive, and owns its key and value, each null or of that length.
        unsafe {
            let millis = sys::rd_kafka_message_timestamp(self.raw, &mut kind);
            Fetched {
                offset: self.fields().offset,
                timestamp: match kind {
                    Kind::RD_KAFKA_TIMESTAMP_CREATE_TIME if millis != -1 => {
                        Timestamp::CreateTime(millis)
                    }
                    Kind::RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME => Timestamp::LogAppendTime(millis),
                    _ => Timestamp::NotAvailable,
                },
                leader_epoch: sys::rd_kafka_message_leader_epoch(self.raw),
                key: slice(self.fields().key.cast(), self.fields().key_len),
                value: slice(self.fields().payload.cast(), self.fields().len),
            }
        }
    }

    /// rdkafka's accessors would panic on a name that is not UTF-8.
    pub(crate) fn headers(self) -> impl Iterator<Item = RawHeader<'a>> {
        let mut list = ptr::null_mut();
        // SAFETY: the message is alive and keeps the list. Without headers the pointer stays null.
        unsafe { sys::rd_kafka_message_headers(self.raw, &mut list) };
        (0..).map_while(move |index| {
            let list = NonNull::new(list)?.as_ptr();
            let (mut name, mut value, mut len) = (ptr::null::<c_char>(), ptr::null::<c_void>(), 0);
            // SAFETY: on success the name is a C string, and the value is null or has `len` bytes.
            // Both belong to the message.
            unsafe {
                check(sys::rd_kafka_header_get_all(
                    list, index, &mut name, &mut value, &mut len,
                ))
                .ok()?;
                Some((CStr::from_ptr(name).to_bytes(), slice(value.cast(), len)))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use rdkafka::config::RDKafkaLogLevel;
    use rdkafka::consumer::Consumer;
    use rdkafka::mocking::MockCluster;
    use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

    use super::*;

    struct Log(Sender<String>);

    impl ConsumerContext for Log {}

    impl ClientContext for Log {
        fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
            let _ = self.0.send(line.into());
        }
    }

    #[test]
    fn a_connected_client_asks_for_a_new_topics_leaders_without_waiting_for_its_scan() {
        let (cluster, (log, lines)) = (MockCluster::new(1).unwrap(), channel());
        let consumer = ClientConfig::new()
            .set("bootstrap.servers", cluster.bootstrap_servers())
            .set("group.id", "g")
            .set("enable.partition.eof", "true")
            .set("debug", "metadata")
            .set_log_level(RDKafkaLogLevel::Debug)
            .create_with_context(Log(log));
        let consumer: Arc<BaseConsumer<Log>> = Arc::new(consumer.unwrap());
        let inbox = Inbox::new(&consumer);
        let read_to_the_end = |topic: &str| {
            cluster.create_topic(topic, 1, 1).unwrap();
            inbox.forward(&(topic.into(), 0));
            let mut list = TopicPartitionList::new();
            (list.add_partition_offset(topic, 0, Offset::Offset(0))).unwrap();
            consumer.incremental_assign(&list).unwrap();
            assert_eq!(inbox.take(1, Duration::from_secs(30)).len(), 1);
            consumer.poll(Duration::from_millis(100));
        };
        read_to_the_end("first");
        lines.try_iter().for_each(drop);

        read_to_the_end("second");
        let requests = Vec::from_iter(lines.try_iter().filter(|it| it.contains("Requesting")));
        let is_at_once = |line: &String| line.contains("partition leader query");
        assert!(requests.iter().any(is_at_once), "{requests:#?}");
    }
}
