//! Takes messages from the client many at a time.
//!
//! rdkafka's poll reads the clock four times and takes three locks for each message, which costs
//! more than all that this crate does with it. The batch call cannot serve the consumer's own
//! queue, where it would swallow rebalances, so the partitions are forwarded to another.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::time::Duration;

use rdkafka::Timestamp;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::BorrowedMessage;

use super::{Queue, check, slice};
use crate::record::{Fetched, Header};

/// Receives the messages, and the fetch errors, of the partitions that are forwarded to it.
pub(crate) struct Inbox<'a>(Queue<'a>);

/// Messages that were taken together, and are freed together.
pub(crate) struct Messages<'a> {
    messages: Vec<*mut sys::rd_kafka_message_t>,
    _consumer: PhantomData<&'a ()>,
}

/// A record, or an error in its place.
#[derive(Clone, Copy)]
pub(crate) struct Message<'a> {
    /// Not a reference: librdkafka reaches through it to memory around it, and writes there.
    raw: *const sys::rd_kafka_message_t,
    _owner: PhantomData<&'a ()>,
}

impl<'a> Inbox<'a> {
    pub(crate) fn new<C: ConsumerContext>(consumer: &'a BaseConsumer<C>) -> Self {
        Self(Queue::new(consumer))
    }

    /// To be called before the partition is assigned. Should the client ever forget this, the
    /// partition's records come through its ordinary poll.
    pub(crate) fn forward(&self, topic: &str, partition: i32) {
        let Ok(topic) = CString::new(topic) else {
            return;
        };
        // SAFETY: client and queue are alive. Destroying the handle leaves the partition's queue,
        // which holds a reference of its own to ours.
        unsafe {
            let source =
                sys::rd_kafka_queue_get_partition(self.0.client, topic.as_ptr(), partition);
            if !source.is_null() {
                sys::rd_kafka_queue_forward(source, self.0.queue);
                sys::rd_kafka_queue_destroy(source);
            }
        }
    }

    /// Waits for one message, and adds those that are at hand, up to `most` in all.
    pub(crate) fn take(&self, most: usize, wait: Duration) -> Messages<'a> {
        let mut messages = vec![ptr::null_mut(); most];
        let fill = |space: &mut [*mut sys::rd_kafka_message_t], wait: Duration| {
            // SAFETY: the queue is alive, and the call writes no more than `space` holds.
            let count = unsafe {
                sys::rd_kafka_consume_batch_queue(
                    self.0.queue,
                    wait.as_millis() as i32,
                    space.as_mut_ptr(),
                    space.len(),
                )
            };
            usize::try_from(count).unwrap_or(0)
        };
        // The call waits until its space is full, so the wait is for a space of one.
        let mut count = fill(&mut messages[..1], wait);
        if count == 1 {
            count += fill(&mut messages[1..], Duration::ZERO);
        }
        messages.truncate(count);
        Messages {
            messages,
            _consumer: PhantomData,
        }
    }
}

impl Messages<'_> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Message<'_>> {
        self.messages.iter().map(|&message| Message {
            raw: message,
            _owner: PhantomData,
        })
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

impl<'a> From<&'a BorrowedMessage<'_>> for Message<'a> {
    fn from(message: &'a BorrowedMessage<'_>) -> Self {
        Self {
            raw: message.ptr(),
            _owner: PhantomData,
        }
    }
}

impl<'a> Message<'a> {
    fn fields(self) -> &'a sys::rd_kafka_message_t {
        // SAFETY: the message lives for `'a`, and these fields do not change.
        unsafe { &*self.raw }
    }

    /// The methods below are for a message that is no error.
    pub(crate) fn error(self) -> Option<(RDKafkaErrorCode, String)> {
        let code = check(self.fields().err).err()?;
        // SAFETY: an error has a text, which belongs to the message.
        let reason = unsafe { CStr::from_ptr(sys::rd_kafka_message_errstr(self.raw)) };
        Some((code, reason.to_string_lossy().into_owned()))
    }

    pub(crate) fn topic(self) -> Cow<'a, str> {
        // SAFETY: a record holds a reference to its topic, which owns the name.
        unsafe { CStr::from_ptr(sys::rd_kafka_topic_name(self.fields().rkt)) }.to_string_lossy()
    }

    pub(crate) fn partition(self) -> i32 {
        self.fields().partition
    }

    pub(crate) fn offset(self) -> i64 {
        self.fields().offset
    }

    /// Without the headers.
    pub(crate) fn size(self) -> usize {
        self.fields().key_len + self.fields().len
    }

    /// Whether this is a later record of the same partition.
    pub(crate) fn follows(self, other: Self) -> bool {
        check(self.fields().err).is_ok()
            && (self.fields().rkt, self.fields().partition)
                == (other.fields().rkt, other.fields().partition)
            && self.fields().offset > other.fields().offset
    }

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
    pub(crate) fn headers(self) -> impl Iterator<Item = Header<'a>> {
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
                Some(Header {
                    name: CStr::from_ptr(name).to_bytes(),
                    value: slice(value.cast(), len),
                })
            }
        })
    }
}
