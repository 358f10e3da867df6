//! `list` and `show`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Stdio};

use rdkafka::admin::AdminOptions;
use rdkafka::producer::Producer;
use serde_json::{Value, json};

use super::{Record, Topics, assert_has};
use crate::rig::{WAIT, real_broker, test_broker};
use crate::support::{json_lines, text, wait_until};

#[test]
fn either_broker_each_writers_headers_are_read_and_reading_changes_nothing() {
    let topics = Topics::new(test_broker());
    let topic = &*topics.topic;
    topics.write([
        (Record::named("connect").on(1))
            .with("__connect.errors.topic", "sunk")
            .with("__connect.errors.partition", "12")
            .with("__connect.errors.offset", "34")
            .with("__connect.errors.connector.name", "s3"),
        Record::default().on(1),
        topics.failed("a", "order 17: HTTP 422"),
        topics.failed("b", "order 18: HTTP 422"),
        topics.failed("c", "order 19: HTTP 400"),
        Record::named("retried")
            .with("kafka_original-topic", "main")
            .with("kafka_original-partition", 3_i32.to_be_bytes())
            .with("kafka_original-offset", "malformed"),
    ]);

    let records = json_lines(&mut topics.command("list --json"), 0);
    let fields = "partition offset original_topic original_partition original_offset group";
    let told = |record: &Value| Value::from_iter(fields.split(' ').map(|it| record[it].clone()));
    let expected = json!([
        [0, 0, topic, 0, 7, "billing"],
        [0, 1, topic, 0, 7, "billing"],
        [0, 2, topic, 0, 7, "billing"],
        [0, 3, "main", 3, null, null],
        [1, 0, "sunk", 12, 34, "connect-s3"],
        [1, 1, null, null, null, null],
    ]);
    assert_eq!(Value::from_iter(records.iter().map(told)), expected);

    let rows = [
        "has 6 records.",
        "\n 2 0 ",
        &format!("0@0 {topic} billing Rejected: order *: HTTP 422\n"),
        &format!("0@2 {topic} billing Rejected: order 19: HTTP 400\n"),
        "1@1 ? ? ?\n",
    ];
    assert_has(&topics.run("list", 0), &rows);
    assert_has(&topics.run("show 1@0", 0), &["original sunk 12@34\n"]);
    assert_has(
        &topics.run("show --key b", 0),
        &["error order 18: HTTP 422\n"],
    );
    assert_has(&topics.run("show 1@2", 1), &["has no record 1@2"]);
    assert_has(
        &topics.run("replay", 0),
        &["Would replay 3 records", "Add --yes"],
    );

    assert_eq!(topics.names(), [topic, &topics.dlt]);
    assert_eq!(topics.read(topic), []);
}

#[test]
fn each_filter_narrows_and_several_all_apply() {
    let topics = Topics::new(None);
    topics.write([
        topics.failed("a", "Timeout after 5s"),
        topics.failed("ab", "no address"),
        Record::named("c").failed("other", "shipping", "timeout"),
        Record::named("bare"),
    ]);
    for (options, keys) in [
        ("--group billing", &["a", "ab"][..]),
        ("--error TIMEOUT", &["a", "c"]),
        ("--error rejected:*after", &["a"]),
        ("--error timeout --group shipping", &["c"]),
        ("--key a", &["a"]),
        ("--original-topic other", &["c"]),
        ("--record 0@3 --record 0@1 --record 5@0", &["ab", "bare"]),
        ("--since 1h --until 2999-01-01", &["a", "ab", "c", "bare"]),
        ("--until 1h", &[]),
        ("--since 2999-01-01", &[]),
    ] {
        assert_eq!(topics.listed(options, "key"), keys, "{options}");
    }
    assert_has(&topics.run("replay --yes --error=", 2), &["--error"]);
}

#[test]
fn either_broker_a_topic_that_does_not_exist_is_an_error_and_is_not_created() {
    let mut topics = Topics::new(test_broker());
    let (names, right) = (topics.names(), topics.dlt.clone());
    let to_nowhere = topics.run(&format!("replay --yes --overtaken write --to {right}s"), 2);
    topics.dlt.push('s');
    let printed =
        ["list", "show", "replay --yes --overtaken write"].map(|line| topics.run(line, 2));
    for printed in printed.iter().chain([&to_nowhere]) {
        assert_has(
            printed,
            &["does not exist", &format!("nearest is {right}\n")],
        );
    }
    assert_eq!(topics.names(), names);
}

#[test]
fn no_part_of_a_record_can_steer_the_terminal() {
    const HOSTILE: &str = "\x1b]0;x\x07\u{9b}2J\u{202e}\r\x7f";
    let topics = Topics::new(None);
    let record = Record::named(HOSTILE)
        .with(HOSTILE, HOSTILE)
        .with(*b"\xff", *b"\xfe\0");
    topics.write([
        (record.clone().failed(HOSTILE, HOSTILE, HOSTILE))
            .with("kafka_dlt-exception-cause-fqcn", HOSTILE)
            .with("kafka_dlt-exception-stacktrace", HOSTILE),
        record.failed(&topics.topic, HOSTILE, HOSTILE),
    ]);
    for line in ["list", "show", "replay", "list --json", "show --json"] {
        let printed = topics.run(line, 0);
        let is_plain = |it: char| it.is_ascii_graphic() || " \n…".contains(it);
        assert!(printed.chars().all(is_plain), "{line}: {printed:?}");
        assert_has(&printed, &["202e"]);
    }
    let shown = json_lines(&mut topics.command("show --json"), 0).remove(0);
    assert_eq!(
        [&shown["key"], &shown["error"], &shown["group"]],
        [HOSTILE; 3]
    );
    let binary = json!({"name": r"\xff", "name_base64": "/w==", "value": r"\xfe\x00", "value_base64": "/gA="});
    assert_eq!(shown["headers"][1], binary);
}

/// A `list --json` that has printed its first line, and waits for room in its pipe.
fn blocked_listing(topics: &Topics) -> (Child, BufReader<ChildStdout>) {
    // More than a client fetches ahead, which is 2,000 records and a megabyte.
    let error = "x".repeat(1000);
    topics.write((0..3600).map(|index| topics.failed(index, &error)));
    let mut command = topics.command("list --json --timeout 5s");
    let piped = command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap());
    assert!(output.read_line(&mut String::new()).unwrap() > 0);
    (child, output)
}

#[test]
fn a_closed_pipe_is_no_error() {
    let topics = Topics::new(None);
    let (child, output) = blocked_listing(&topics);
    drop(output);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", text(&output));
    assert_eq!(text(&output).lines().count(), 1, "{}", text(&output));
}

#[test]
fn a_broker_that_goes_away_is_an_error_and_no_short_list() {
    let topics = Topics::new(None);
    let (child, mut output) = blocked_listing(&topics);
    topics.embedded.as_ref().unwrap().broker_down(1).unwrap();
    output.read_to_end(&mut Vec::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_has(&text(&output), &["cannot read", "no answer for 5s"]);
    assert_has(
        &topics.run("list --timeout 1s", 2),
        &["no broker answers at"],
    );
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_markers_aborted_records_and_an_open_transaction_are_passed_over() {
    let topics = Topics::new(Some(real_broker()));
    let sender = topics.sender(&[("transactional.id", &topics.topic)]);
    sender.init_transactions(WAIT).unwrap();
    let begin_with = |name: &str, partition| {
        sender.begin_transaction().unwrap();
        topics.write_by(&sender, [topics.failed(name, "error").on(partition)]);
    };
    begin_with("committed", 0);
    sender.commit_transaction(WAIT).unwrap();
    begin_with("aborted", 1);
    sender.abort_transaction(WAIT).unwrap();
    // It begins only once the markers before it are written.
    begin_with("open", 0);

    assert_eq!(topics.listed("", "key"), ["committed"]);
    assert_has(
        &topics.run("replay --yes --overtaken write", 0),
        &["hides partition 0 of", "from offset 2 on"],
    );
    sender.commit_transaction(WAIT).unwrap();
    wait_until("the marker is written", WAIT, || {
        topics.listed("", "key").len() == 2
    });
    // So that both of a replay's readings have to get past partition 0's last marker.
    topics.write([topics.failed("plain", "error").on(1)]);
    topics.run("replay --yes --overtaken write", 0);
    assert_eq!(topics.replayed(), ["committed", "open", "plain"]);
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_offsets_that_retention_and_compaction_took_are_passed_over() {
    let topics = Topics::new(Some(real_broker()));
    let eager = [
        ("cleanup.policy", "compact,delete"),
        ("segment.ms", "1"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    topics.recreate(&topics.dlt, &eager);
    topics.write([topics.failed("gone", "error").on(1)]);
    for name in ["expired", "a", "b", "b", "b", "c"] {
        topics.write([topics.failed(name, "error")]);
    }
    let before = common::kafka::offset_list(&topics.dlt, [(0, 1), (1, 1)]).unwrap();
    let options = AdminOptions::new();
    (topics.admin(async |admin| admin.delete_records(&before, &options).await)).unwrap();

    wait_until("it is compacted", WAIT, || {
        topics.listed("", "offset") == [1, 4, 5]
    });
    for missing in ["0@0", "0@2", "1@0"] {
        assert_has(
            &topics.run(&format!("show {missing}"), 1),
            &["has no record"],
        );
    }
    topics.run("replay --yes --overtaken write", 0);
    assert_eq!(topics.replayed(), ["a", "b", "c"]);
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_a_topic_that_is_deleted_midway_is_an_error_and_no_short_list() {
    let topics = Topics::new(Some(real_broker()));
    let (child, mut output) = blocked_listing(&topics);
    let (names, options) = ([&*topics.dlt], AdminOptions::new());
    (topics.admin(async |admin| admin.delete_topics(&names, &options).await)).unwrap();
    wait_until("it is gone", WAIT, || !topics.names().contains(&topics.dlt));
    output.read_to_end(&mut Vec::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_has(&text(&output), &["the topic has been deleted"]);
}
