//! `replay`.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::{Record, Topics, assert_has};
use crate::rig::{WAIT, real_broker, test_broker};
use crate::support::{Running, wait_until};

fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

/// A replay of 1,000 records that has finished a batch of 10, and has a minute and more to go.
fn slow_replay(topics: &Topics) -> Running {
    topics.write(numbers(1000).iter().map(|it| topics.failed(it, "error")));
    let replay = Running::start(
        &mut topics.command("replay --yes --overtaken write --rate 10 --timeout 10s"),
    );
    wait_until("it is in its second batch", WAIT, || {
        topics.replayed().len() > 10
    });
    replay
}

/// Replays the rest, and returns how many records were written twice.
fn finish(topics: &Topics) -> usize {
    topics.run("replay --yes --overtaken write --rate 100000", 0);
    let (mut replayed, mut seen) = (topics.replayed(), BTreeSet::new());
    let written = replayed.len();
    replayed.retain(|key| seen.insert(key.clone()));
    assert_eq!(replayed, numbers(1000));
    written - replayed.len()
}

#[test]
fn either_broker_records_return_to_their_partitions_byte_for_byte() {
    let topics = Topics::new(test_broker());
    let mut odd = (Record::named("odd")
        .with("twice", "1")
        .with(*b"\xff\xfe", *b"\0\x80"))
    .with("twice", "2")
    .with("", "");
    odd.headers.push(("null".into(), None));
    let of = |key: Option<&[u8]>, value: Option<&[u8]>| Record {
        key: key.map(Vec::from),
        value: value.map(Vec::from),
        ..Record::default()
    };
    let originals = [
        odd,
        of(None, None),
        of(Some(b""), Some(b"")),
        of(Some(b"\xff\0"), None).on(1),
        // It fits the topic only when it is compressed.
        of(None, Some(&vec![b'x'; 2_000_000])).on(1),
    ];
    let failed = |it: &Record| it.clone().failed(&topics.topic, "billing", "error");
    topics.write(originals.iter().map(failed));
    assert_has(
        &topics.run("replay --yes --overtaken write", 0),
        &["Replayed 5 of 5 records."],
    );
    let written = topics.read(&topics.topic).into_iter();
    assert!(written.map(Record::without_first_place).eq(originals));
}

#[test]
fn either_broker_a_wider_replay_writes_the_rest_and_nothing_twice_unless_told_to() {
    let topics = Topics::new(test_broker());
    let error = |number: i32| ["even", "odd"][number as usize % 2];
    topics.write((0..6).map(|it| topics.failed(it, error(it)).on(it / 3)));

    topics.run("replay --yes --overtaken write --error odd --limit 2", 0);
    assert_eq!(
        topics.listed("", "replayed"),
        [false, true, false, true, false, false]
    );
    topics.run("replay --yes --overtaken write --error odd", 0);
    assert_eq!(topics.replayed(), ["1", "3", "5"]);
    assert_has(
        &topics.run("replay --yes --overtaken write", 0),
        &["left out: 3 records"],
    );
    assert_has(
        &topics.run("replay --yes --overtaken write", 0),
        &["Nothing of"],
    );
    assert_eq!(topics.replayed(), ["1", "3", "5", "0", "2", "4"]);
    topics.run("replay --yes --overtaken write --again --key 3", 0);
    assert_eq!(topics.replayed()[6..], ["3"]);
}

#[test]
fn either_broker_records_with_nowhere_to_go_are_named_and_wait_for_another_topic() {
    let topics = Topics::new(test_broker());
    let (topic, gone) = (&topics.topic, format!("{}-gone", topics.topic));
    topics.write([
        Record::named("bare"),
        Record::named("topic").failed(&gone, "billing", "error"),
        Record::named("partition")
            .on(9)
            .failed(topic, "billing", "error"),
        Record::named("loop").failed(&topics.dlt, "billing", "error"),
        topics.failed("fine", "error"),
    ]);
    let reasons = [
        "2, first 0@0: no header names an original topic",
        &format!("1, first 0@1: the topic {gone} does not exist"),
        &format!("1, first 0@2: {topic} has no partition 9"),
    ];
    assert_has(&topics.run("replay --yes --overtaken write", 1), &reasons);
    assert_eq!(topics.replayed(), ["fine"]);
    assert!(!topics.names().contains(&gone));
    assert_has(
        &topics.run(
            &format!("replay --yes --overtaken write --to {}", topics.dlt),
            2,
        ),
        &["--to must"],
    );

    topics.run(&format!("replay --yes --overtaken write --to {topic}"), 0);
    let mut replayed = topics.replayed();
    replayed.sort();
    assert_eq!(replayed, ["bare", "fine", "loop", "partition", "topic"]);
}

#[test]
fn another_topic_gets_each_key_on_one_partition_and_that_counts_as_replayed() {
    let topics = Topics::new(None);
    let other = format!("{}-other", topics.topic);
    topics.create(&other, &[]);
    let from = |partition| Record::named("key").on(partition);
    topics.write([0, 1].map(|it| from(it).failed(&topics.topic, "billing", "error")));
    topics.run(&format!("replay --yes --overtaken write --to {other}"), 0);
    let written =
        Vec::from_iter((topics.read(&other).into_iter()).map(Record::without_first_place));
    assert_eq!(written, vec![from(written[0].partition); 2]);
    assert_has(
        &topics.run("replay --yes --overtaken write", 0),
        &["left out: 2 records"],
    );
    assert_eq!(topics.replayed(), [""; 0]);
}

#[test]
fn either_broker_a_killed_replay_loses_nothing_and_repeats_at_most_a_batch() {
    let topics = Topics::new(test_broker());
    let mut replay = slow_replay(&topics);
    replay.signal(Signal::SIGKILL);
    assert_eq!(replay.exit_code_within(WAIT), None);
    assert!(finish(&topics) <= 10);
}

#[test]
fn an_interrupted_replay_repeats_nothing() {
    let topics = Topics::new(None);
    let mut replay = slow_replay(&topics);
    replay.signal(Signal::SIGINT);
    assert_eq!(replay.exit_code_within(WAIT), Some(130));
    assert_eq!(finish(&topics), 0);
}

#[test]
fn either_broker_a_second_replay_stops_the_first_and_repeats_nothing() {
    let topics = Topics::new(test_broker());
    let mut first = slow_replay(&topics);
    assert_eq!(finish(&topics), 0);
    assert_eq!(first.exit_code_within(WAIT), Some(2));
}

#[test]
fn a_record_that_was_dead_lettered_twice_is_replayed_once() {
    let topics = Topics::new(None);
    let of_another_group = Record::named("a").failed(&topics.topic, "shipping", "other");
    topics.write([
        topics.failed("a", "first"),
        topics.failed("b", "first"),
        topics.failed("a", "second"),
    ]);
    for line in [
        "replay --yes --overtaken write",
        "replay --yes --overtaken write",
        "replay --yes --overtaken write --error second",
    ] {
        assert_has(
            &topics.run(line, 0),
            &["duplicates of earlier ones: 1 record"],
        );
    }
    assert_eq!(topics.replayed(), ["a", "b"]);
    topics.write([of_another_group]);
    topics.run("replay --yes --overtaken write", 0);
    assert_eq!(topics.replayed(), ["a", "b", "a"]);
}

#[test]
fn a_destination_that_may_not_be_written_holds_up_no_other() {
    let topics = Topics::new(None);
    let other = format!("{}-other", topics.topic);
    topics.create(&other, &[]);
    topics.write([
        Record::named("denied").failed(&other, "billing", "error"),
        topics.failed("a", "error"),
    ]);
    // The first write is to the progress topic.
    let answers = [
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
    ];
    (topics.embedded.as_ref().unwrap()).request_errors(RDKafkaApiKey::Produce, &answers);
    assert_has(
        &topics.run("replay --yes --overtaken write --rate 1", 1),
        &["authorization failed"],
    );
    assert_eq!(topics.replayed(), ["a"]);
}

#[test]
fn a_broker_that_goes_away_ends_the_replay_and_nothing_is_lost() {
    let topics = Topics::new(None);
    let (mut replay, cluster) = (slow_replay(&topics), topics.embedded.as_ref().unwrap());
    cluster.broker_down(1).unwrap();
    assert_eq!(replay.exit_code_within(WAIT), Some(2));
    cluster.broker_up(1).unwrap();
    assert!(finish(&topics) <= 10);
}

#[test]
fn no_record_is_written_if_the_progress_cannot_be() {
    let topics = Topics::new(None);
    topics.write([topics.failed("a", "error")]);
    let denied = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED];
    (topics.embedded.as_ref().unwrap()).request_errors(RDKafkaApiKey::Produce, &denied);
    assert_has(
        &topics.run("replay --yes --overtaken write", 2),
        &["--progress-topic", "authorization failed"],
    );
    assert_eq!(topics.replayed(), [""; 0]);
}

#[test]
fn a_login_that_may_not_see_the_progress_can_look_but_not_replay() {
    let topics = Topics::new(None);
    topics.write([topics.failed("a", "error")]);
    let denied = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
    let cluster = topics.embedded.as_ref().unwrap();
    cluster.topic_error(&topics.progress, denied).unwrap();
    assert_eq!(topics.listed("", "replayed"), [serde_json::Value::Null]);
    assert_has(
        &topics.run("replay", 0),
        &["is unknown", "Would replay 1 record"],
    );
    assert_has(
        &topics.run("replay --yes --overtaken write", 2),
        &["may not see"],
    );
    assert_eq!(topics.replayed(), [""; 0]);
}

#[test]
fn it_stops_at_the_end_that_it_saw_at_its_start() {
    let topics = Topics::new(None);
    topics.write(numbers(4).iter().map(|it| topics.failed(it, "error")));
    topics.write([topics.failed("last", "error").on(1)]);
    let mut replay = Running::start(&mut topics.command("replay --yes --overtaken write --rate 2"));
    replay.wait_for(&["Replaying 5 records"]);
    topics.write([0, 1].map(|partition| topics.failed("later", "error").on(partition)));
    assert_eq!(replay.exit_code_within(WAIT), Some(0));
    assert_eq!(topics.replayed(), ["0", "1", "2", "3", "last"]);
}

#[test]
fn the_rate_is_a_limit() {
    let mut topics = Topics::new(None);
    topics.write(numbers(41).iter().map(|it| topics.failed(it, "error")));
    topics.run("replay --yes --overtaken write --rate 20", 0);
    topics.dlt = topics.topic.clone();
    let times = topics.listed("", "timestamp_ms");
    let [first, last] = [0, 40].map(|index| times[index].as_i64().unwrap());
    assert!(last - first >= 1900, "{times:?}");
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_the_other_groups_are_named_first() {
    let topics = Topics::new(Some(real_broker()));
    let [own, committed, joined, elsewhere] =
        ["own", "committed", "joined", "elsewhere"].map(|it| format!("{}-{it}", topics.topic));
    let member = |group: &str| -> BaseConsumer {
        let mut config = topics.config.clone();
        config.set("group.id", group).create().unwrap()
    };
    for (group, topic) in [
        (&own, &topics.topic),
        (&committed, &topics.topic),
        (&elsewhere, &topics.dlt),
    ] {
        let offsets = common::kafka::offset_list(topic, [(0, 0)]).unwrap();
        member(group).commit(&offsets, CommitMode::Sync).unwrap();
    }
    let live = member(&joined);
    live.subscribe(&[&topics.topic]).unwrap();
    wait_until("it has its partitions", WAIT, || {
        live.poll(std::time::Duration::from_millis(50));
        live.assignment().unwrap().count() > 0
    });

    topics.write([Record::named("a").failed(&topics.topic, &own, "error")]);
    let others = format!("would see them again: {committed}, {joined}");
    let printed = topics.run("replay", 0);
    assert!(
        printed.contains(&others) && !printed.contains(&elsewhere),
        "{printed}"
    );
    assert!(!printed.contains(&format!(", {own}")), "{printed}");
    topics.write([Record::named("b").failed(&topics.topic, &committed, "error")]);
    assert_has(&topics.run("replay", 0), &[&format!("{others}, {own}")]);
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_a_refused_record_holds_up_no_other_and_is_not_marked() {
    let topics = Topics::new(Some(real_broker()));
    topics.recreate(&topics.topic, &[("cleanup.policy", "compact")]);
    let (mut large, mut keyless) = (topics.failed("large", "error"), topics.failed("", "error"));
    large.value = Some((0..1_500_000).map(|_| rand::random()).collect());
    keyless.key = None;
    let [a, b, c] = ["a", "b", "c"].map(|name| topics.failed(name, "error"));
    topics.write([a, large.clone(), b, keyless, c]);

    let reasons = [
        "1, first 0@1: ",
        "too large (raise its max.message.bytes",
        "1, first 0@3: ",
        "Replayed 3 of 5",
    ];
    assert_has(
        &topics.run("replay --yes --overtaken write --rate 100000", 1),
        &reasons,
    );
    assert_eq!(topics.replayed(), ["a", "b", "c"]);
    topics.recreate(&topics.topic, &[("max.message.bytes", "2000000")]);
    topics.run("replay --yes --overtaken write", 0);
    let values = topics.read(&topics.topic).into_iter().map(|it| it.value);
    assert!(values.eq([large.value, Some(Vec::new())]));
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_a_recreated_dead_letter_topic_starts_with_nothing_replayed() {
    let topics = Topics::new(Some(real_broker()));
    for name in ["old", "new"] {
        topics.recreate(&topics.dlt, &[]);
        topics.write([topics.failed(name, "error")]);
        topics.run("replay --yes --overtaken write", 0);
    }
    assert_eq!(topics.replayed(), ["old", "new"]);
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_a_progress_topic_that_would_forget_is_refused() {
    let topics = Topics::new(Some(real_broker()));
    topics.create(&topics.progress, &[]);
    topics.write([topics.failed("a", "error")]);
    assert_has(
        &topics.run("replay --yes --overtaken write", 2),
        &["cleanup.policy=compact"],
    );
    assert_eq!(topics.replayed(), [""; 0]);
}
