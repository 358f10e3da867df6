//! A client's threads may still run while the process exits.
#![cfg(feature = "tls")]
#![allow(clippy::unwrap_used, unsafe_code)]

use std::process::Command;
use std::time::Duration;

use cluster as _;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, Producer};

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
}

extern "C" fn use_a_client() {
    let cluster = MockCluster::new(1).unwrap();
    let mut config = rdkafka::ClientConfig::new();
    config.set("bootstrap.servers", cluster.bootstrap_servers());
    let producer: BaseProducer = config.create().unwrap();
    let timeout = Duration::from_secs(60);
    producer.client().fetch_metadata(None, timeout).unwrap();
}

#[test]
fn openssl_outlasts_main() {
    if std::env::var_os("EXITING_CHILD").is_some() {
        // Handlers run last first, so this one comes after any that the first client brings.
        atexit(use_a_client);
        return use_a_client();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.env("EXITING_CHILD", "1").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}
