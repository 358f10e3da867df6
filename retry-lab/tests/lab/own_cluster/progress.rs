//! The relay's progress topic, as its ACLs are granted one by one.

use std::process::Command;

use super::broker::Operation::{Create, Read, Write};
use super::broker::Resource::{Group, Topic};
use super::broker::{Broker, PASSWORD};
use crate::relay::progress::bench::{Bench, stop};
use crate::relay::progress::{UNSAVED, too_many_failures};
use crate::rig::WAIT;
use crate::support::{Running, wait_until};

fn logged_in(bench: &Bench, broker: &Broker) -> Command {
    let mut command = bench.relay();
    command.envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*broker.sasl),
        ("KAFKA_SECURITY_PROTOCOL", "SASL_PLAINTEXT"),
        ("KAFKA_SASL_MECHANISM", "PLAIN"),
        ("KAFKA_SASL_USERNAME", "relay"),
        ("KAFKA_SASL_PASSWORD", PASSWORD),
    ]);
    command
}

#[test]
#[ignore = "starts a broker, and takes minutes: make test-long-rust"]
fn long_records_flow_without_the_progress_topic_and_each_missing_acl_is_named() {
    let broker = Broker::start();
    broker.create_topic("__consumer_offsets", &[("cleanup.policy", "compact")]);
    let mut bench = Bench::new(&broker.plaintext(), &[]);
    let (mut command, topic) = (logged_in(&bench, &broker), bench.progress_topic.clone());
    broker.allow("relay", &[Read], Topic, &bench.topic);
    broker.allow("relay", &[Read], Group, &bench.topic);
    broker.allow("relay", &[Write], Topic, &format!("{}-dlt", bench.topic));
    bench.produce(too_many_failures());

    let relay = Running::start(&mut command);
    bench.wait_until_delivered();
    relay.wait_for(&[
        "metadata_truncated",
        &topic,
        "the ACLs Write, Read and Describe",
    ]);
    assert!(bench.metric(&relay, UNSAVED) > Some(0));

    // This broker creates any topic that a client lets it, and not compacted.
    broker.allow("relay", &[Write], Topic, &topic);
    relay.wait_for(&["progress_topic_missing", &topic, "Create to create it"]);
    broker.allow("relay", &[Create], Topic, &topic);
    wait_until("all is saved", WAIT, || {
        bench.metric(&relay, UNSAVED) == Some(0)
    });
    assert_eq!(broker.setting(&topic, "cleanup.policy"), "compact");
    assert_eq!(broker.setting(&topic, "segment.bytes"), "67108864");
    stop(relay);

    let relay = bench.restart(&mut command);
    relay.wait_for(&["metadata_ignored", &topic, "the ACLs Read"]);
    stop(relay);
    assert_eq!(bench.take_repeats(), 18_000);

    broker.allow("relay", &[Read], Topic, &topic);
    let relay = bench.restart(&mut command);
    bench.finish(relay);
}
