//! The librdkafka calls that rdkafka does not wrap, or wraps with a panic on bytes from outside.
#![allow(unsafe_code)]

mod messages;
mod requests;

use std::ffi::CString;
use std::sync::Arc;

use rdkafka::TopicPartitionList;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::message::OwnedHeaders;
use rdkafka::types::RDKafkaRespErr;

pub(super) use self::messages::{Inbox, Message, Polled};
pub(super) use self::requests::Requests;
use crate::block::RawHeader;
use crate::client::{ClientResult, TopicPartition};

#[inline]
fn check(code: RDKafkaRespErr) -> ClientResult<()> {
    match code {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        error => Err(error.into()),
    }
}

/// # Safety
/// Unless it is null, `data` points to `len` items that stay as they are for `'a`.
unsafe fn slice<'a, T>(data: *const T, len: usize) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    (!data.is_null()).then(|| unsafe { std::slice::from_raw_parts(data, len) })
}

/// rdkafka takes only UTF-8 names, and a dead-letter record must keep any.
pub(super) fn add_header(headers: OwnedHeaders, (name, value): RawHeader<'_>) -> OwnedHeaders {
    // SAFETY: `insert` hands the name's pointer and length to C, and never reads it as text.
    let key = unsafe { str::from_utf8_unchecked(name) };
    headers.insert(rdkafka::message::Header { key, value })
}

/// Each element's commit metadata. rdkafka's accessor panics on what is not UTF-8.
///
/// It takes the list, since rdkafka lets a shared one replace, and so free, its metadata.
pub(super) fn metadata(list: TopicPartitionList) -> Vec<Vec<u8>> {
    // SAFETY: the list is ours alone, and owns its elements and their metadata.
    let copy = |element: &sys::rd_kafka_topic_partition_t| unsafe {
        slice(element.metadata.cast::<u8>(), element.metadata_size).map(<[u8]>::to_vec)
    };
    // SAFETY: as above.
    let elements = unsafe { elements(list.ptr()) }.iter();
    elements.map(|it| copy(it).unwrap_or_default()).collect()
}

/// # Safety
/// Unless it is null, the list stays as it is for `'a`.
unsafe fn elements<'a>(
    list: *const sys::rd_kafka_topic_partition_list_t,
) -> &'a [sys::rd_kafka_topic_partition_t] {
    // SAFETY: the caller's promise; a list has `cnt` elements.
    unsafe {
        list.as_ref()
            .and_then(|list| slice(list.elems, list.cnt as usize))
    }
    .unwrap_or_default()
}

pub(super) fn set_last_leader_epoch(list: &mut TopicPartitionList, epoch: i32) {
    if let Some(last) = list.count().checked_sub(1) {
        // SAFETY: the list is ours alone and has that element.
        unsafe {
            sys::rd_kafka_topic_partition_set_leader_epoch((*list.ptr()).elems.add(last), epoch)
        }
    }
}

/// The low and the high watermark that came with the last fetch.
pub(super) fn cached_watermarks<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    (topic, partition): &TopicPartition,
) -> (Option<i64>, Option<i64>) {
    let (client, Ok(topic)) = (consumer.client().native_ptr(), CString::new(&**topic)) else {
        return (None, None);
    };
    let (mut low, mut high) = (0, 0);
    // SAFETY: all pointers are alive for the call, which keeps none.
    let code = unsafe {
        sys::rd_kafka_get_watermark_offsets(client, topic.as_ptr(), *partition, &mut low, &mut high)
    };
    let known = |offset| (check(code).is_ok() && offset >= 0).then_some(offset);
    (known(low), known(high))
}

/// The group's generation, or the member's epoch. It is above 0 once the consumer has joined.
pub(super) fn generation<C: ConsumerContext>(consumer: &BaseConsumer<C>) -> i32 {
    // SAFETY: the client is alive. The metadata is a copy of our own, which is checked and freed.
    unsafe {
        let metadata = sys::rd_kafka_consumer_group_metadata(consumer.client().native_ptr());
        if metadata.is_null() {
            return -1;
        }
        let generation = sys::rd_kafka_consumer_group_metadata_generation_id(metadata);
        sys::rd_kafka_consumer_group_metadata_destroy(metadata);
        generation
    }
}

/// Frees a consumer without leaving the group. After a fatal error, dropping it would hang.
pub(super) fn destroy_without_closing<C: ConsumerContext>(consumer: BaseConsumer<C>) {
    let client = consumer.client().native_ptr();
    std::mem::forget(consumer);
    // SAFETY: the only owner of the client was forgotten, so nothing uses or frees it again.
    unsafe { sys::rd_kafka_destroy_flags(client, sys::RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE) }
}

/// A queue of our own in a client, which it keeps alive. Once it is dropped, the client discards
/// what is sent to it.
struct Queue<C: ConsumerContext> {
    queue: *mut sys::rd_kafka_queue_t,
    consumer: Arc<BaseConsumer<C>>,
}

impl<C: ConsumerContext> Queue<C> {
    fn new(consumer: &Arc<BaseConsumer<C>>) -> Self {
        Self {
            // SAFETY: the client outlives the queue, which holds it.
            queue: unsafe { sys::rd_kafka_queue_new(consumer.client().native_ptr()) },
            consumer: Arc::clone(consumer),
        }
    }

    fn client(&self) -> *mut sys::rd_kafka_t {
        self.consumer.client().native_ptr()
    }
}

impl<C: ConsumerContext> Drop for Queue<C> {
    fn drop(&mut self) {
        // SAFETY: the queue is ours.
        unsafe { sys::rd_kafka_queue_destroy(self.queue) }
    }
}
