//! librdkafka's legacy consumer: the only one that writes offset files as it goes.
//!
//! The crate does not wrap it. Its records are sent to the queue that `poll` reads.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};
use rdkafka::bindings as raw;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::RDKafkaErrorCode;

/// `RD_KAFKA_OFFSET_STORED`: start at the offset in the store.
const OFFSET_STORED: i64 = -1000;

/// Borrows its consumer, so the topic handle cannot outlive the client that owns it.
pub(super) struct Fetching<'consumer> {
    topic: NonNull<raw::rd_kafka_topic_t>,
    started: i32,
    consumer: PhantomData<&'consumer ()>,
}

impl<'consumer> Fetching<'consumer> {
    pub(super) fn start<C: ConsumerContext>(
        consumer: &'consumer BaseConsumer<C>,
        topic: &str,
        partitions: i32,
    ) -> Result<Self> {
        let client = consumer.client().native_ptr();
        let name = CString::new(topic)?;
        // SAFETY: the client is live, the name is copied, and no configuration means the client's.
        let topic = unsafe { raw::rd_kafka_topic_new(client, name.as_ptr(), ptr::null_mut()) };
        let mut fetching = Self {
            topic: NonNull::new(topic)
                .with_context(|| format!("cannot open the topic: {}", last_error()))?,
            started: 0,
            consumer: PhantomData,
        };
        for partition in 0..partitions {
            // SAFETY: the handles are live and not null, and the partition takes a reference to
            // the queue before ours is given back.
            let result = unsafe {
                let queue = raw::rd_kafka_queue_get_consumer(client);
                ensure!(
                    !queue.is_null(),
                    "a consumer without a group.id has no queue"
                );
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

impl Drop for Fetching<'_> {
    fn drop(&mut self) {
        // SAFETY: the client is still borrowed, these partitions were started on this topic
        // handle, and it is destroyed once.
        unsafe {
            for partition in 0..self.started {
                // Also writes the stored offset to the file.
                raw::rd_kafka_consume_stop(self.topic.as_ptr(), partition);
            }
            raw::rd_kafka_topic_destroy(self.topic.as_ptr());
        }
    }
}

fn last_error() -> RDKafkaErrorCode {
    // SAFETY: reads a value of this thread.
    unsafe { raw::rd_kafka_last_error() }.into()
}
