//! The librdkafka calls that rdkafka does not wrap, or wraps with a panic on bytes from outside.
#![allow(unsafe_code)]

mod messages;
mod requests;

use std::marker::PhantomData;

use rdkafka::TopicPartitionList;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::OwnedHeaders;
use rdkafka::types::RDKafkaRespErr;

pub(crate) use self::messages::{Inbox, Message};
pub(crate) use self::requests::{CommitAnswer, Requests, TopicId};
use crate::record::Header;

fn check(code: RDKafkaRespErr) -> Result<(), RDKafkaErrorCode> {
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

/// rdkafka takes only UTF-8 names, and a dead letter must keep any.
pub(crate) fn add_header(headers: OwnedHeaders, header: Header<'_>) -> OwnedHeaders {
    // SAFETY: `insert` hands the name's pointer and length to C, and never reads it as text.
    let key = unsafe { str::from_utf8_unchecked(header.name) };
    headers.insert(rdkafka::message::Header {
        key,
        value: header.value,
    })
}

/// Each element's commit metadata. rdkafka's accessor panics on what is not UTF-8.
pub(crate) fn metadata(list: &TopicPartitionList) -> impl Iterator<Item = &[u8]> {
    // SAFETY: the list is borrowed, and owns its elements and their metadata.
    unsafe { elements(list.ptr()) }.iter().map(|element| {
        // SAFETY: as above.
        unsafe { slice(element.metadata.cast::<u8>(), element.metadata_size) }.unwrap_or_default()
    })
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

/// Sets the first element's leader epoch, with which a seek notices that the log was truncated.
pub(crate) fn set_leader_epoch(list: &mut TopicPartitionList, epoch: i32) {
    if list.count() > 0 {
        // SAFETY: the list is ours alone and has a first element.
        unsafe { sys::rd_kafka_topic_partition_set_leader_epoch((*list.ptr()).elems, epoch) }
    }
}

/// Frees a consumer without leaving the group. After a fatal error, dropping it would hang.
pub(crate) fn destroy_without_closing<C: ConsumerContext>(consumer: BaseConsumer<C>) {
    let client = consumer.client().native_ptr();
    std::mem::forget(consumer);
    // SAFETY: the only owner of the client was forgotten, so nothing uses or frees it again.
    unsafe { sys::rd_kafka_destroy_flags(client, sys::RD_KAFKA_DESTROY_F_NO_CONSUMER_CLOSE) }
}

/// A queue of our own in a client. Once it is dropped, the client discards what is sent to it.
struct Queue<'a> {
    client: *mut sys::rd_kafka_t,
    queue: *mut sys::rd_kafka_queue_t,
    _consumer: PhantomData<&'a ()>,
}

impl<'a> Queue<'a> {
    fn new<C: ConsumerContext>(consumer: &'a BaseConsumer<C>) -> Self {
        let client = consumer.client().native_ptr();
        // SAFETY: the client outlives the queue, by `'a`.
        let queue = unsafe { sys::rd_kafka_queue_new(client) };
        Self {
            client,
            queue,
            _consumer: PhantomData,
        }
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        // SAFETY: the queue is ours.
        unsafe { sys::rd_kafka_queue_destroy(self.queue) }
    }
}
