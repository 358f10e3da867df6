//! librdkafka's legacy consumer: the only one that writes offset files as it goes.
//!
//! The crate does not wrap it. Its records are sent to the queue that `poll` reads.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr;

use anyhow::{Result, ensure};
use common::kafka::Member;
use rdkafka::bindings as raw;
use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;

/// `RD_KAFKA_OFFSET_STORED`: start at the offset in the store.
const OFFSET_STORED: i64 = -1000;

/// Must be dropped before the consumer that it was started on.
pub(super) struct Fetching {
    topic: *mut raw::rd_kafka_topic_t,
    started: i32,
}

impl Fetching {
    pub(super) fn start(consumer: &Member, topic: &str, partitions: i32) -> Result<Self> {
        let client = consumer.client().native_ptr();
        let name = CString::new(topic)?;
        // SAFETY: the client is live, the name is copied, and no configuration means the client's.
        let topic = unsafe { raw::rd_kafka_topic_new(client, name.as_ptr(), ptr::null_mut()) };
        ensure!(!topic.is_null(), "cannot open the topic: {}", last_error());
        let mut fetching = Self { topic, started: 0 };
        for partition in 0..partitions {
            // SAFETY: a client with a group id has a consumer queue, and the partition takes a
            // reference of its own before ours is given back.
            let result = unsafe {
                let queue = raw::rd_kafka_queue_get_consumer(client);
                let result =
                    raw::rd_kafka_consume_start_queue(topic, partition, OFFSET_STORED, queue);
                raw::rd_kafka_queue_destroy(queue);
                result
            };
            ensure!(
                result == 0,
                "cannot read partition {partition}: {}",
                last_error()
            );
            fetching.started += 1;
        }
        Ok(fetching)
    }
}

impl Drop for Fetching {
    fn drop(&mut self) {
        // SAFETY: these partitions were started on this topic handle, which is destroyed once.
        unsafe {
            for partition in 0..self.started {
                // Also writes the stored offset to the file.
                raw::rd_kafka_consume_stop(self.topic, partition);
            }
            raw::rd_kafka_topic_destroy(self.topic);
        }
    }
}

fn last_error() -> RDKafkaErrorCode {
    // SAFETY: reads a value of this thread.
    unsafe { raw::rd_kafka_last_error() }.into()
}
