//! Requests whose answers are collected later. rdkafka's own commits either block for as long as
//! the broker is silent or hide their result, and it cannot ask for a topic's id.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::bindings::{self as sys, rd_kafka_admin_op_t as Operation};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;

use super::{Queue, check, elements, slice};
use crate::client::{CommitAnswer, TopicAnswer, TopicPartition};

pub(crate) struct Requests<C: ConsumerContext>(Queue<C>);

/// Frees an event when it is dropped.
struct Event(NonNull<sys::rd_kafka_event_t>);

impl<C: ConsumerContext> Requests<C> {
    pub(crate) fn new(consumer: &Arc<BaseConsumer<C>>) -> Self {
        Self(Queue::new(consumer))
    }

    pub(crate) fn commit(&self, offsets: &TopicPartitionList) -> Result<(), RDKafkaErrorCode> {
        // SAFETY: client and queue are alive, and the list is copied.
        check(unsafe {
            sys::rd_kafka_commit_queue(
                self.0.client(),
                offsets.ptr(),
                self.0.queue,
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
                let topic = CStr::from_ptr(element.topic).to_string_lossy();
                Some(((topic.into_owned(), element.partition), code))
            });
            Some(CommitAnswer {
                whole: check(sys::rd_kafka_event_error(event.0.as_ptr())),
                refused: refused.collect(),
            })
        }
    }

    /// The ids of the brokers that the client knows of.
    pub(crate) fn brokers(&self) -> Vec<i32> {
        let mut count = 0;
        // SAFETY: the client is alive. The list has `count` ids, and is ours to free.
        unsafe {
            let list = sys::rd_kafka_brokers_learned_ids(self.0.client(), &mut count);
            let ids = slice(list.cast_const(), count).unwrap_or_default().to_vec();
            sys::rd_kafka_mem_free(self.0.client(), list.cast());
            ids
        }
    }

    /// Asks that broker, or else the one that the client takes for the controller.
    pub(crate) fn describe_topics(
        &self,
        topics: &[String],
        broker: Option<i32>,
        timeout: Duration,
    ) {
        let names = topics.iter().filter_map(|it| CString::new(&**it).ok());
        let names: Vec<CString> = names.collect();
        let mut pointers: Vec<*const c_char> = names.iter().map(|name| name.as_ptr()).collect();
        let options = self.options(Operation::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS, timeout);
        // SAFETY: the names outlive the calls, which copy them and the options. No error text is
        // asked for, and its buffer's size is given as 0.
        unsafe {
            if let Some(broker) = broker {
                sys::rd_kafka_AdminOptions_set_broker(options, broker, ptr::null_mut(), 0);
            }
            let collection =
                sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
            sys::rd_kafka_DescribeTopics(self.0.client(), collection, options, self.0.queue);
            sys::rd_kafka_TopicCollection_destroy(collection);
            sys::rd_kafka_AdminOptions_destroy(options);
        }
    }

    /// Each topic's id or error, unless the request failed as a whole.
    pub(crate) fn topics_answer(
        &self,
        wait: Duration,
    ) -> Option<Result<Vec<TopicAnswer>, RDKafkaErrorCode>> {
        let event = self.next_event(wait)?;
        // SAFETY: the event is alive and owns all that is read. Each pointer that may be null is
        // checked.
        unsafe {
            let result = sys::rd_kafka_event_DescribeTopics_result(event.0.as_ptr());
            if let Err(code) = check(sys::rd_kafka_event_error(event.0.as_ptr())) {
                return Some(Err(code));
            }
            if result.is_null() {
                return Some(Err(RDKafkaErrorCode::InvalidType));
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
            let topics = slice(topics.cast_const(), count).unwrap_or_default();
            Some(Ok(topics.iter().map(describe).collect()))
        }
    }

    /// Asks each partition's leader for the offset that the list names, such as the end.
    pub(crate) fn list_offsets(&self, list: TopicPartitionList, timeout: Duration) {
        let options = self.options(Operation::RD_KAFKA_ADMIN_OP_LISTOFFSETS, timeout);
        // SAFETY: client and queue are alive, and the list and the options are copied.
        unsafe {
            sys::rd_kafka_ListOffsets(self.0.client(), list.ptr(), options, self.0.queue);
            sys::rd_kafka_AdminOptions_destroy(options);
        }
    }

    /// The offsets that could be found, once the answer is there.
    pub(crate) fn offsets_answer(&self) -> Option<Vec<(TopicPartition, i64)>> {
        let event = self.next_event(Duration::ZERO)?;
        // SAFETY: the event is alive and owns all that is read. Each result has a partition, whose
        // topic is a C string.
        unsafe {
            let result = sys::rd_kafka_event_ListOffsets_result(event.0.as_ptr());
            if result.is_null() || check(sys::rd_kafka_event_error(event.0.as_ptr())).is_err() {
                return Some(Vec::new());
            }
            let mut count = 0;
            let infos = sys::rd_kafka_ListOffsets_result_infos(result, &mut count);
            let infos = slice(infos.cast_const(), count).unwrap_or_default();
            let offsets = infos.iter().filter_map(|&info| {
                let element = &*sys::rd_kafka_ListOffsetsResultInfo_topic_partition(info);
                let topic = CStr::from_ptr(element.topic).to_string_lossy().into_owned();
                (check(element.err).is_ok() && element.offset >= 0)
                    .then_some(((topic, element.partition), element.offset))
            });
            Some(offsets.collect())
        }
    }

    /// The caller frees them.
    fn options(
        &self,
        operation: Operation,
        timeout: Duration,
    ) -> *mut sys::rd_kafka_AdminOptions_t {
        let millis = timeout.as_millis() as i32;
        // SAFETY: the client is alive. No error text is asked for, and its buffer's size is 0.
        unsafe {
            let options = sys::rd_kafka_AdminOptions_new(self.0.client(), operation);
            sys::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
            options
        }
    }

    fn next_event(&self, wait: Duration) -> Option<Event> {
        // SAFETY: the queue is alive.
        NonNull::new(unsafe { sys::rd_kafka_queue_poll(self.0.queue, wait.as_millis() as i32) })
            .map(Event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and nothing borrowed from it is left.
        unsafe { sys::rd_kafka_event_destroy(self.0.as_ptr()) }
    }
}
