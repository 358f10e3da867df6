//! The librdkafka calls that rdkafka does not wrap, or wraps with a panic on bytes from outside.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{BorrowedMessage, OwnedHeaders};
use rdkafka::types::RDKafkaRespErr;

use crate::record::Header;

/// A topic's UUID, which changes when the topic is deleted and made again.
pub(crate) type TopicId = (i64, i64);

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

pub(crate) fn leader_epoch(message: &BorrowedMessage<'_>) -> i32 {
    // SAFETY: the message is alive.
    unsafe { sys::rd_kafka_message_leader_epoch(message.ptr()) }
}

/// rdkafka's accessors panic on a name that is not UTF-8.
pub(crate) fn headers<'a>(message: &'a BorrowedMessage<'_>) -> impl Iterator<Item = Header<'a>> {
    let mut list = ptr::null_mut();
    // SAFETY: the message is alive, and keeps the list. Without headers the pointer stays null.
    unsafe { sys::rd_kafka_message_headers(message.ptr(), &mut list) };
    (0..).map_while(move |index| {
        let list = NonNull::new(list)?.as_ptr();
        let (mut name, mut value, mut len) = (ptr::null::<c_char>(), ptr::null::<c_void>(), 0);
        // SAFETY: on success the name is a C string and the value has `len` bytes or is null. Both
        // belong to the message.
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

/// Requests whose answers are collected later. rdkafka's own commits either block for as long as
/// the broker is silent or hide their result, and it cannot ask for a topic's id.
pub(crate) struct Requests<'a> {
    client: *mut sys::rd_kafka_t,
    answers: *mut sys::rd_kafka_queue_t,
    _consumer: PhantomData<&'a ()>,
}

/// Frees an event when it is dropped.
struct Event(NonNull<sys::rd_kafka_event_t>);

/// A commit's error for each partition that has one, or for the whole request.
pub(crate) struct CommitAnswer {
    pub(crate) whole: Result<(), RDKafkaErrorCode>,
    pub(crate) refused: Vec<(String, i32, RDKafkaErrorCode)>,
}

impl<'a> Requests<'a> {
    pub(crate) fn new<C: ConsumerContext>(consumer: &'a BaseConsumer<C>) -> Self {
        let client = consumer.client().native_ptr();
        // SAFETY: the client outlives the queue, by `'a`.
        let answers = unsafe { sys::rd_kafka_queue_new(client) };
        Self {
            client,
            answers,
            _consumer: PhantomData,
        }
    }

    pub(crate) fn commit(&self, offsets: &TopicPartitionList) -> Result<(), RDKafkaErrorCode> {
        // SAFETY: client and queue are alive, and the list is copied.
        check(unsafe {
            sys::rd_kafka_commit_queue(
                self.client,
                offsets.ptr(),
                self.answers,
                None,
                ptr::null_mut(),
            )
        })
    }

    pub(crate) fn commit_answer(&self, wait: Duration) -> Option<CommitAnswer> {
        let event = self.next_event(wait)?;
        // SAFETY: the event is alive and owns the list, whose topics are C strings.
        unsafe {
            let list = sys::rd_kafka_event_topic_partition_list(event.0.as_ptr());
            let refused = elements(list).iter().filter_map(|element| {
                let code = check(element.err).err()?;
                Some((
                    CStr::from_ptr(element.topic).to_string_lossy().into_owned(),
                    element.partition,
                    code,
                ))
            });
            Some(CommitAnswer {
                whole: check(sys::rd_kafka_event_error(event.0.as_ptr())),
                refused: refused.collect(),
            })
        }
    }

    pub(crate) fn describe_topics<'t>(
        &self,
        topics: impl Iterator<Item = &'t str>,
        timeout: Duration,
    ) {
        let names: Vec<CString> = topics
            .filter_map(|topic| CString::new(topic).ok())
            .collect();
        let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the names outlive the calls, which copy them and the options. No error text is
        // asked for, and its buffer's size is given as 0.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(
                self.client,
                sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS,
            );
            sys::rd_kafka_AdminOptions_set_request_timeout(
                options,
                timeout.as_millis() as i32,
                ptr::null_mut(),
                0,
            );
            let collection =
                sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            sys::rd_kafka_DescribeTopics(self.client, collection, options, self.answers);
            sys::rd_kafka_TopicCollection_destroy(collection);
            sys::rd_kafka_AdminOptions_destroy(options);
        }
    }

    /// Each topic's id or error. An empty list if the request failed as a whole.
    pub(crate) fn topics_answer(
        &self,
        wait: Duration,
    ) -> Option<Vec<(String, Result<TopicId, RDKafkaErrorCode>)>> {
        let event = self.next_event(wait)?;
        // SAFETY: the event is alive and owns all that is read. Each pointer that may be null is
        // checked.
        unsafe {
            let result = sys::rd_kafka_event_DescribeTopics_result(event.0.as_ptr());
            if result.is_null() || check(sys::rd_kafka_event_error(event.0.as_ptr())).is_err() {
                return Some(Vec::new());
            }
            let mut count = 0;
            let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
            let describe = |&topic: &*const sys::rd_kafka_TopicDescription_t| {
                let name = CStr::from_ptr(sys::rd_kafka_TopicDescription_name(topic));
                // A null error has the code for "no error".
                let error = sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic));
                let id = sys::rd_kafka_TopicDescription_topic_id(topic);
                let id = (
                    sys::rd_kafka_Uuid_most_significant_bits(id),
                    sys::rd_kafka_Uuid_least_significant_bits(id),
                );
                (
                    name.to_string_lossy().into_owned(),
                    check(error).map(|()| id),
                )
            };
            Some(
                slice(topics.cast_const(), count)
                    .unwrap_or_default()
                    .iter()
                    .map(describe)
                    .collect(),
            )
        }
    }

    fn next_event(&self, wait: Duration) -> Option<Event> {
        // SAFETY: the queue is alive.
        NonNull::new(unsafe { sys::rd_kafka_queue_poll(self.answers, wait.as_millis() as i32) })
            .map(Event)
    }
}

impl Drop for Requests<'_> {
    fn drop(&mut self) {
        // SAFETY: the queue is ours. An answer that comes later is dropped by librdkafka.
        unsafe { sys::rd_kafka_queue_destroy(self.answers) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and nothing borrowed from it is left.
        unsafe { sys::rd_kafka_event_destroy(self.0.as_ptr()) }
    }
}
