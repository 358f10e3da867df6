//! What a check does to the embedded broker. The crate does not wrap these calls.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};

use rdkafka::bindings as raw;
use rdkafka::producer::{Producer, ThreadedProducer};

use super::{BrokerLog, Embedded};

/// Keeps the broker alive.
pub struct Controls(ThreadedProducer<BrokerLog>);

impl Embedded {
    pub fn controls(&self) -> Controls {
        Controls(self.owner.clone())
    }
}

impl Controls {
    fn cluster(&self) -> Option<*mut raw::rd_kafka_mock_cluster_t> {
        // SAFETY: the client is live.
        let cluster = unsafe { raw::rd_kafka_handle_mock_cluster(self.0.client().native_ptr()) };
        (!cluster.is_null()).then_some(cluster)
    }

    /// Sends its clients to another port of the loopback.
    pub fn advertise(&self, port: u16) {
        if let Some(cluster) = self.cluster() {
            let host = c"127.0.0.1".as_ptr();
            // SAFETY: the client owns the cluster, which copies the host under its lock.
            unsafe { raw::rd_kafka_mock_broker_set_host_port(cluster, 1, host, port.into()) }
        }
    }

    /// With the error that a topic's `max.message.bytes` gives on Kafka.
    pub fn refuse_next_write(&self, topic: &str, partition: i32) {
        const PRODUCE: i16 = 0;
        let error = raw::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE as c_int;
        if let (Some(cluster), Ok(topic), 0..) = (self.cluster(), CString::new(topic), partition) {
            let push = raw::rd_kafka_mock_partition_push_request_errors;
            // SAFETY: the client owns the cluster, which copies the name. One error follows its count.
            unsafe { push(cluster, topic.as_ptr(), partition, PRODUCE, 1, error) };
        }
    }
}
