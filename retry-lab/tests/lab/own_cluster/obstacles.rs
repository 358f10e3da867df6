//! A setting of the broker or of a topic that holds a consumer up is named.

use std::process::Command;

use super::broker::Broker;
use super::{LESSON, RELAY, assert_ends_with};
use crate::support::{Running, lab};

const RETRY_TOPICS: &[&str] = &["service", "retry-topics-consumer"];
const SHARE: &[&str] = &["service", "share-consumer"];

/// On the port with no login, in a group that is named as the topic is.
fn consumer(broker: &Broker, arguments: &[&str], topic: &str) -> Command {
    let mut command = lab(arguments.iter().copied());
    command.envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*broker.plaintext()),
        ("KAFKA_TOPIC", topic),
        ("KAFKA_GROUP_ID", topic),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
    ]);
    command
}

pub(super) fn an_advertised_address_out_of_reach_is_named(broker: &Broker) {
    broker.create_topic("far", &[]);
    let consumers = [
        (LESSON, "far"),
        (LESSON, "far-and-missing"),
        (SHARE, "far"),
        (RELAY, "far"),
    ]
    .map(|(service, topic)| {
        let mut command = consumer(broker, service, topic);
        Running::start(command.env("KAFKA_BOOTSTRAP_SERVER", &broker.misadvertised))
    });
    for consumer in &consumers {
        consumer.wait_for(&["advertised.listeners"]);
    }
}

pub(super) fn a_group_that_refuses_a_member_is_named(broker: &Broker) {
    broker.create_topic("full", &[]);
    let start = |service| Running::start(&mut consumer(broker, service, "full"));
    let first = start(LESSON);
    first.wait_for(&["partitions assigned"]);
    let mut other_strategy = consumer(broker, RELAY, "full");
    other_strategy.env("KAFKA_PARTITION_ASSIGNMENT_STRATEGY", "cooperative-sticky");
    assert_ends_with(&other_strategy, &["partition.assignment.strategy"]);
    let mut short_session = consumer(broker, RELAY, "full");
    short_session.env("KAFKA_SESSION_TIMEOUT_MS", "100");
    assert_ends_with(&short_session, &["group.min.session.timeout.ms"]);

    let _second = start(LESSON);
    first.wait_for(&["partitions revoked"]);
    for third in &[LESSON, RELAY].map(start) {
        third.wait_for(&["no partitions, as", "group.max.size"]);
    }
}

pub(super) fn a_share_groups_deleted_topic_is_named(broker: &Broker) {
    broker.create_topic("gone", &[]);
    broker.produce("gone", b"value");
    let share = Running::start(&mut consumer(broker, SHARE, "gone"));
    share.wait_for(&["delivered"]);
    broker.delete_topic("gone");
    share.wait_for(&["topic gone does not exist"]);
}

pub(super) fn a_retry_topic_takes_a_compressed_record_or_its_setting_is_named(broker: &Broker) {
    let failing = |topic| {
        let mut command = consumer(broker, RETRY_TOPICS, topic);
        command.env("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", "100");
        Running::start(command.env("RETRY_DELAYS_MS", "100"))
    };
    broker.create_topic("packed", &[]);
    broker.produce("packed", &vec![b'a'; 3_000_000]);
    failing("packed").wait_for(&["given up to packed-dlt"]);

    broker.create_topic("tight", &[]);
    broker.create_topic("tight-dlt", &[("max.message.bytes", "100")]);
    broker.produce("tight", b"value");
    failing("tight").wait_for(&["cannot write to tight-dlt", "max.message.bytes"]);
}
