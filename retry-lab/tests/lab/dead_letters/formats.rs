//! The dead-letter records of other frameworks.

use std::process::Command;

use audit::Reader;
use cluster::RecordId;
use serde_json::json;

use super::{Record, Topics, assert_has};
use crate::rig::{WAIT, real_broker, test_broker};
use crate::support::{Running, wait_until};

/// As the broker writes it unless the group has errors.deadletterqueue.copy.record.enable.
fn of_share_group(topics: &Topics, offset: i64) -> Record {
    (Record::default().with("__dlq.errors.topic", &*topics.topic))
        .with("__dlq.errors.partition", "0")
        .with("__dlq.errors.offset", offset.to_string())
        .with("__dlq.errors.group", "billing")
        .with("__dlq.errors.delivery.count", "5")
        .with("__dlq.errors.message", "Offset rejected by client.")
}

#[test]
fn either_broker_a_share_groups_record_is_replayed_from_its_original_and_never_as_a_tombstone() {
    let topics = Topics::new(test_broker());
    let (kept, overtaken) = (Record::named("a").with("own", "1"), Record::named("b"));
    topics.produce([kept.clone(), overtaken.clone(), overtaken]);
    let copied = Record {
        headers: of_share_group(&topics, 8).headers,
        ..Record::named("copied")
    };
    topics.write([0, 1, 9].map(|offset| of_share_group(&topics, offset)));
    assert_eq!(topics.listed("--group billing", "attempts"), [5, 5, 5]);
    assert_has(
        &topics.run("replay --yes --overtaken skip", 1),
        &[
            "1, first 0@2: it has no key or value, and its original is gone",
            "1, first 0@1: a later",
        ],
    );
    topics.write([copied]);
    topics.run(
        "replay --yes --overtaken write --record 0@2 --record 0@3",
        1,
    );
    let written = topics.read(&topics.topic).into_iter().skip(3);
    assert!(
        written
            .map(Record::without_first_place)
            .eq([kept, Record::named("copied")])
    );
}

/// Lists, audits and replays the dead-letter record that `fail` makes of the record at 0@1.
fn assert_is_understood(
    topics: &Topics,
    fail: impl FnOnce(Record),
    class: &str,
    has_message: bool,
) {
    let poison = Record::named("poison").with("x-original-url", "/orders");
    topics.produce([Record::named("healthy"), poison.clone()]);
    fail(poison.clone());
    for (field, value) in [
        ("original_topic", json!(topics.topic)),
        ("original_partition", json!(0)),
        ("original_offset", json!(1)),
    ] {
        assert_eq!(topics.listed("", field), [value], "{class}");
    }
    assert_has(&topics.run("list", 0), &[class]);
    assert_eq!(
        topics.listed("", "error")[0].is_string(),
        has_message,
        "{class}"
    );

    let mut reader = Reader::new(&topics.config, &topics.topic, Some(&topics.dlt), 10);
    reader.sample(&[], WAIT).unwrap();
    let audited = reader.dead_letters("billing", true).records;
    assert!(audited.keys().eq([&RecordId::new(0, 1)]), "{class}");

    topics.run("replay --yes", 0);
    let written = topics.read(&topics.topic).remove(2);
    assert_eq!(written.without_first_place(), poison);
}

#[test]
fn streams_cloud_stream_and_smallrye_are_listed_audited_and_replayed() {
    let streams = |record: Record, topic: &str| {
        let mut record = (record.with("__streams.errors.exception", "a.Rejected"))
            .with("__streams.errors.topic", topic)
            .with("__streams.errors.partition", "0")
            .with("__streams.errors.offset", "1");
        record
            .headers
            .push(("__streams.errors.message".into(), None));
        record
    };
    let cloud_stream = |record: Record, topic: &str| {
        (record.with("x-original-topic", topic))
            .with("x-original-partition", 0_i32.to_be_bytes())
            .with("x-original-offset", 1_i64.to_be_bytes())
            .with("x-original-timestamp-type", "CreateTime")
            .with("x-exception-fqcn", "a.Rejected")
    };
    let smallrye = |mut record: Record, topic: &str| {
        let added = (Record::default().with("dead-letter-exception-class-name", "a.Rejected"))
            .with("dead-letter-topic", topic)
            .with("dead-letter-partition", "0")
            .with("dead-letter-offset", "1");
        record.headers.splice(..0, added.headers);
        record
    };
    for failed in [streams, cloud_stream, smallrye] {
        let topics = Topics::new(None);
        let fail = |record| topics.write([failed(record, &topics.topic)]);
        assert_is_understood(&topics, fail, "Rejected", false);
    }
}

#[test]
#[ignore = "needs a real Kafka and the Java programs: make test-long-java"]
fn java_what_each_framework_really_writes_is_listed_audited_and_replayed() {
    for (module, argument, class, has_message) in [
        ("streams", "", "IllegalStateException", false),
        ("cloud-stream", "", "poison", true),
        (
            "smallrye",
            "dead-letter-queue",
            "IllegalStateException",
            true,
        ),
        (
            "smallrye",
            "delayed-retry-topic",
            "IllegalStateException",
            true,
        ),
    ] {
        let topics = Topics::new(Some(real_broker()));
        topics.create(&format!("{}_retry_100", topics.topic), &[]);
        let built = format!(
            "{}/tests/frameworks/{module}/target",
            env!("CARGO_MANIFEST_DIR")
        );
        let mut java = Command::new("java");
        java.args([
            "-cp",
            &format!("{built}/classes:{built}/dependency/*"),
            "example.Main",
        ]);
        java.args([&real_broker(), &topics.topic, &topics.dlt, argument]);
        let fail = |_| {
            let _program = Running::start(&mut java);
            wait_until(module, WAIT, || !topics.read(&topics.dlt).is_empty());
        };
        assert_is_understood(&topics, fail, class, has_message);
    }
}
