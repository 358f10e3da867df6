//! The mock cluster itself. The crate wraps few of its calls.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::time::Duration;

use anyhow::{Context, Result};
use cluster::ClientLog;
use rdkafka::producer::{Producer, ThreadedProducer};
use rdkafka::{ClientConfig, bindings as raw};

use super::versions::PRODUCE;

/// Under `group.protocol=consumer` the broker decides it. This is the Compose broker's.
pub(super) const CONSUMER_SESSION: Duration = Duration::from_secs(6);

pub(super) struct Mock {
    /// Where it really listens.
    pub(super) address: String,
    /// A producer with `test.mock.num.brokers` owns a cluster. It never produces.
    owner: ThreadedProducer<ClientLog>,
}

impl Mock {
    /// It sends its clients to `front_port` of the loopback.
    pub(super) fn start(front_port: u16) -> Result<Self> {
        let owner: ThreadedProducer<ClientLog> = ClientConfig::new()
            .set("test.mock.num.brokers", "1")
            .create_with_context(ClientLog::silent())?;
        let address = (owner.client().mock_cluster())
            .context("librdkafka has no mock cluster")?
            .bootstrap_servers();
        let mock = Self { address, owner };
        let (cluster, host) = (mock.cluster(), c"127.0.0.1".as_ptr());
        let session_ms = CONSUMER_SESSION.as_millis() as c_int;
        // SAFETY: the cluster is live, and copies the host under its lock.
        unsafe {
            raw::rd_kafka_mock_broker_set_host_port(cluster, 1, host, front_port.into());
            // With no controller, every admin request would time out and be logged as a fault.
            raw::rd_kafka_mock_set_controller_id(cluster, 1);
            raw::rd_kafka_mock_set_group_consumer_session_timeout_ms(cluster, session_ms);
            raw::rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(cluster, 500);
        }
        Ok(mock)
    }

    /// Never null: `start` has seen it, and it lives as long as its owner.
    fn cluster(&self) -> *mut raw::rd_kafka_mock_cluster_t {
        // SAFETY: the client is live.
        unsafe { raw::rd_kafka_handle_mock_cluster(self.owner.client().native_ptr()) }
    }

    pub(super) fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let cluster = self.owner.client().mock_cluster();
        Ok((cluster.context("the embedded broker has gone")?).create_topic(name, partitions, 1)?)
    }

    pub(super) fn refuse_next_write(&self, topic: &str, partition: i32) {
        let error = raw::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE as c_int;
        if let (Ok(topic), 0..) = (CString::new(topic), partition) {
            let push = raw::rd_kafka_mock_partition_push_request_errors;
            // SAFETY: the cluster is live, and copies the name. One error follows its count.
            unsafe { push(self.cluster(), topic.as_ptr(), partition, PRODUCE, 1, error) };
        }
    }
}
