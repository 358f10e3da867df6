//! The librdkafka calls that the crate does not wrap: the admin API for groups and topic ids.
//!
//! The wrapped `fetch_group_list` will not do: it shows a live group under
//! `group.protocol=consumer` as dead.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::bindings::*;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::RDKafkaErrorCode as Code;

use crate::{ClientLog, Commits, GroupDescription, GroupMember, GroupState};

/// A client that only assigns, and so can ask without joining a group.
pub type Client = BaseConsumer<ClientLog>;
/// By partition, where it is not empty.
pub type CommitMetadata = std::collections::BTreeMap<i32, Vec<u8>>;
pub type Answer<T> = Result<T, Code>;

/// Below the guard in [`Request::wait`].
const LONGEST_TIMEOUT: Duration = Duration::from_secs(25);

/// A pointer with the function that frees it.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: each `Owned` is made from a new object and its destructor, and is dropped once.
        unsafe { (self.1)(self.0) }
    }
}

/// A request that was sent. It borrows the client, which must outlive the queue.
struct Request<'a> {
    queue: Owned<rd_kafka_queue_t>,
    _client: &'a Client,
}

impl<'a> Request<'a> {
    /// `send` gets valid pointers for its duration, and must make exactly one admin call.
    fn send(
        client: &'a Client,
        broker: Option<i32>,
        timeout: Duration,
        send: impl FnOnce(*mut rd_kafka_t, *const rd_kafka_AdminOptions_t, *mut rd_kafka_queue_t),
    ) -> Self {
        let handle = rdkafka::consumer::Consumer::client(client).native_ptr();
        // SAFETY: the handle is live; librdkafka copies the options; an empty error buffer is allowed.
        unsafe {
            let queue = Owned(rd_kafka_queue_new(handle), rd_kafka_queue_destroy);
            let options =
                rd_kafka_AdminOptions_new(handle, rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY);
            let options = Owned(options, rd_kafka_AdminOptions_destroy);
            rd_kafka_AdminOptions_set_request_timeout(
                options.0,
                timeout.min(LONGEST_TIMEOUT).as_millis() as i32,
                null_mut(),
                0,
            );
            if let Some(broker) = broker {
                rd_kafka_AdminOptions_set_broker(options.0, broker, null_mut(), 0);
            }
            send(handle, options.0, queue.0);
            Self {
                queue,
                _client: client,
            }
        }
    }

    /// `read` gets the result, which is valid for its duration.
    fn wait<T>(self, read: impl FnOnce(*mut rd_kafka_event_t) -> Answer<T>) -> Answer<T> {
        /// librdkafka answers by the request's own time-out; this only guards against a hang.
        const LONGEST_WAIT_MS: i32 = 30_000;
        // SAFETY: the queue is live, and the event is checked for null.
        unsafe {
            let event = rd_kafka_queue_poll(self.queue.0, LONGEST_WAIT_MS);
            if event.is_null() {
                return Err(Code::OperationTimedOut);
            }
            let event = Owned(event, rd_kafka_event_destroy);
            check(rd_kafka_event_error(event.0))?;
            read(event.0)
        }
    }
}

fn check(code: rd_kafka_resp_err_t) -> Answer<()> {
    match Code::from(code) {
        Code::NoError => Ok(()),
        code => Err(code),
    }
}

/// # Safety
/// `error` is null or valid.
unsafe fn check_error(error: *const rd_kafka_error_t) -> Answer<()> {
    if error.is_null() {
        Ok(())
    } else {
        // SAFETY: by the caller's promise.
        check(unsafe { rd_kafka_error_code(error) })
    }
}

/// # Safety
/// `first` is null, or points to `count` items that outlive `'a`.
unsafe fn slice<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if first.is_null() {
        &[]
    } else {
        // SAFETY: by the caller's promise.
        unsafe { std::slice::from_raw_parts(first, count) }
    }
}

/// # Safety
/// `getter` is one of librdkafka's array getters, and `result` is its live result.
unsafe fn items<'a, T>(
    getter: unsafe extern "C" fn(*const rd_kafka_event_t, *mut usize) -> *mut *const T,
    result: *const rd_kafka_event_t,
) -> &'a [*const T] {
    let mut count = 0;
    // SAFETY: by the caller's promise.
    unsafe {
        let first = getter(result, &mut count);
        slice(first, count)
    }
}

/// # Safety
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        String::new()
    } else {
        // SAFETY: by the caller's promise.
        unsafe { CStr::from_ptr(string) }
            .to_string_lossy()
            .into_owned()
    }
}

/// The partitions of `topic` in a list.
///
/// # Safety
/// `list` is null, or valid for `'a`.
unsafe fn partitions<'a>(
    list: *const rd_kafka_topic_partition_list_t,
    topic: &str,
) -> Vec<&'a rd_kafka_topic_partition_t> {
    // SAFETY: by the caller's promise.
    unsafe {
        let all = list
            .as_ref()
            .map_or(&[][..], |list| slice(list.elems, list.cnt as usize));
        all.iter()
            .filter(|entry| CStr::from_ptr(entry.topic).to_bytes() == topic.as_bytes())
            .collect()
    }
}

fn c_string(name: &str) -> Answer<CString> {
    CString::new(name).map_err(|_| Code::InvalidArgument)
}

/// Each group comes with the broker to ask, which it must: when librdkafka looks for the
/// coordinator itself, it frees a request that times out twice.
/// Sends every group's request before it waits for the first, so that they are in flight together.
fn ask_all<'a, T>(
    groups: &[(i32, &str)],
    send: impl Fn(&(i32, &str)) -> Answer<Request<'a>>,
    read: impl Fn(*mut rd_kafka_event_t) -> Answer<T>,
) -> Vec<Answer<T>> {
    let requests: Vec<_> = groups.iter().map(send).collect();
    requests
        .into_iter()
        .map(|request| request?.wait(&read))
        .collect()
}

/// librdkafka has no name for the new protocol's Assigning and Reconciling.
fn state(state: rd_kafka_consumer_group_state_t) -> GroupState {
    use rd_kafka_consumer_group_state_t::*;
    match state {
        RD_KAFKA_CONSUMER_GROUP_STATE_STABLE => GroupState::Stable,
        RD_KAFKA_CONSUMER_GROUP_STATE_EMPTY => GroupState::Empty,
        _ => GroupState::Rebalancing,
    }
}

pub fn list_groups(client: &Client, timeout: Duration) -> Answer<Vec<(String, GroupState)>> {
    // SAFETY: `Request` gives live pointers, and everything is copied out of the result.
    unsafe {
        Request::send(client, None, timeout, |handle, options, queue| {
            rd_kafka_ListConsumerGroups(handle, options, queue)
        })
        .wait(|result| {
            let groups = items(rd_kafka_ListConsumerGroups_result_valid, result);
            if groups.is_empty() {
                items(rd_kafka_ListConsumerGroups_result_errors, result)
                    .iter()
                    .try_for_each(|&error| check_error(error))?;
            }
            let listed = groups.iter().map(|&group| {
                let name = text(rd_kafka_ConsumerGroupListing_group_id(group));
                (name, state(rd_kafka_ConsumerGroupListing_state(group)))
            });
            Ok(listed.collect())
        })
    }
}

/// Each group's commits for `topic`. Without `wanted` partitions, it asks for all that a group has.
pub fn commits(
    client: &Client,
    timeout: Duration,
    topic: &str,
    wanted: Option<&TopicPartitionList>,
    groups: &[(i32, &str)],
) -> Vec<Answer<(Commits, CommitMetadata)>> {
    let send = |&(broker, group): &(i32, &str)| {
        let name = c_string(group)?;
        // SAFETY: librdkafka copies the name, the list and the query.
        Ok(Request::send(
            client,
            Some(broker),
            timeout,
            |handle, options, queue| unsafe {
                let wanted = wanted.map_or(null_mut(), TopicPartitionList::ptr);
                let query = rd_kafka_ListConsumerGroupOffsets_new(name.as_ptr(), wanted);
                let mut query = Owned(query, rd_kafka_ListConsumerGroupOffsets_destroy);
                rd_kafka_ListConsumerGroupOffsets(handle, &mut query.0, 1, options, queue);
            },
        ))
    };
    // SAFETY: the result is live, and everything is copied out of it.
    let read = |result: *mut rd_kafka_event_t| unsafe {
        let (mut commits, mut metadata) = (Commits::new(), CommitMetadata::new());
        for &group in items(rd_kafka_ListConsumerGroupOffsets_result_groups, result) {
            check_error(rd_kafka_group_result_error(group))?;
            for entry in partitions(rd_kafka_group_result_partitions(group), topic) {
                check(entry.err)?;
                if entry.offset >= 0 {
                    commits.insert(entry.partition, entry.offset);
                    let bytes = slice(entry.metadata.cast::<u8>(), entry.metadata_size);
                    metadata.extend((!bytes.is_empty()).then(|| (entry.partition, bytes.to_vec())));
                }
            }
        }
        Ok((commits, metadata))
    };
    ask_all(groups, send, read)
}

pub fn describe(
    client: &Client,
    timeout: Duration,
    topic: &str,
    groups: &[(i32, &str)],
) -> Vec<Answer<GroupDescription>> {
    let send = |&(broker, group): &(i32, &str)| {
        let name = c_string(group)?;
        // SAFETY: librdkafka copies the name.
        Ok(Request::send(
            client,
            Some(broker),
            timeout,
            |handle, options, queue| unsafe {
                rd_kafka_DescribeConsumerGroups(handle, &mut name.as_ptr(), 1, options, queue);
            },
        ))
    };
    // SAFETY: the result is live, member indexes are below the count, and everything is copied.
    let read = |result: *mut rd_kafka_event_t| unsafe {
        let &group = items(rd_kafka_DescribeConsumerGroups_result_groups, result)
            .first()
            .ok_or(Code::BadMessage)?;
        check_error(rd_kafka_ConsumerGroupDescription_error(group))?;
        let members = (0..rd_kafka_ConsumerGroupDescription_member_count(group)).map(|index| {
            let member = rd_kafka_ConsumerGroupDescription_member(group, index);
            let assigned =
                rd_kafka_MemberAssignment_partitions(rd_kafka_MemberDescription_assignment(member));
            GroupMember {
                id: text(rd_kafka_MemberDescription_consumer_id(member)),
                client_id: text(rd_kafka_MemberDescription_client_id(member)),
                partitions: partitions(assigned, topic)
                    .iter()
                    .map(|entry| entry.partition)
                    .collect(),
            }
        });
        let members: Vec<GroupMember> = members.collect();
        let state = match members.is_empty() {
            true => GroupState::Empty,
            false => state(rd_kafka_ConsumerGroupDescription_state(group)),
        };
        Ok(GroupDescription { state, members })
    };
    ask_all(groups, send, read)
}

/// Differs once a topic has been deleted and recreated. It is 0 on a broker that has no ids.
pub fn topic_id(client: &Client, timeout: Duration, topic: &str) -> Answer<u128> {
    let name = c_string(topic)?;
    // SAFETY: librdkafka copies the name and the collection, and the id is copied out of the result.
    unsafe {
        let topics = Owned(
            rd_kafka_TopicCollection_of_topic_names(&mut name.as_ptr(), 1),
            rd_kafka_TopicCollection_destroy,
        );
        Request::send(client, None, timeout, |handle, options, queue| {
            rd_kafka_DescribeTopics(handle, topics.0, options, queue)
        })
        .wait(|result| {
            let &topic = items(rd_kafka_DescribeTopics_result_topics, result)
                .first()
                .ok_or(Code::BadMessage)?;
            check_error(rd_kafka_TopicDescription_error(topic))?;
            let id = rd_kafka_TopicDescription_topic_id(topic);
            let high = rd_kafka_Uuid_most_significant_bits(id).cast_unsigned();
            let low = rd_kafka_Uuid_least_significant_bits(id).cast_unsigned();
            Ok(u128::from(high) << 64 | u128::from(low))
        })
    }
}
