//! `retry-lab dead-letters`: its JSON, its exit codes, and `krp1`.

use std::time::Duration;

use rdkafka::consumer::Consumer;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use rdkafka::{Message, Offset};
use serde_json::Value;

use crate::facts::{
    Facts, assert_kept, assert_kept_soon, from_hex, output_of, released, retry_lab, shape_of_lines,
    to_hex,
};
use crate::stack::Stack;
use crate::stored::{client, position, released_dead_letter_headers};

const PROGRESS: &str = "retry-lab-replayed";
/// In two bytes of the first bitmap, and in the second bitmap.
const REPLAYED: [i64; 3] = [1, 10, 4099];

fn stack_with_dead_letters() -> Stack {
    let (stack, headers) = (Stack::with_partitions(2), released_dead_letter_headers());
    let keys = Vec::from_iter((0..4100).map(|offset| format!("key-{offset}")));
    stack.produce(keys.iter().map(|key| {
        let record = BaseRecord::to("orders-dlt").headers(headers.clone());
        record.key(key.as_bytes()).payload(&b"value"[..])
    }));
    stack
}

fn dead_letters(stack: &Stack, line: &str, exit_code: i32) -> String {
    let line = format!("dead-letters {line} --bootstrap-server {}", stack.broker);
    output_of(&mut retry_lab(&line), exit_code).0
}

#[test]
fn list_and_show_have_their_fields_and_exit_codes() {
    let (stack, binary) = (Stack::embedded(), &b"\xff"[..]);
    let add = |headers: OwnedHeaders, (key, value)| headers.insert(Header { key, value });
    let added = [
        ("binary", Some(binary)),
        ("kafka_deliveryAttempt", Some(&[0, 0, 0, 3][..])),
        ("kafka_dlt-exception-stacktrace", Some(b"trace")),
    ];
    let headers = added.into_iter().fold(released_dead_letter_headers(), add);
    let record = BaseRecord::to("orders-dlt").key(binary).payload(binary);
    stack.produce([record.headers(headers)]);

    for line in ["list orders-dlt --json", "show orders-dlt 0@0 --json"] {
        let json = dead_letters(&stack, line, 0);
        assert_kept("dead-letters.txt", &shape_of_lines("record", &json));
    }
    dead_letters(&stack, "show orders-dlt 0@1", 1);
    dead_letters(&stack, "list absent", 2);
}

#[test]
fn krp1_is_written_the_same() {
    let stack = stack_with_dead_letters();
    let records = REPLAYED.map(|offset| format!("--record 0@{offset}"));
    let replay = format!(
        "replay orders-dlt --yes --overtaken write {}",
        records.join(" ")
    );
    dead_letters(&stack, &replay, 0);
    let client = client(&stack);
    (client.assign(&position((PROGRESS, 0), Offset::Beginning))).unwrap();
    // As compaction would leave it.
    let mut latest = std::collections::BTreeMap::new();
    assert_kept_soon("krp1.txt", || {
        while let Some(record) = client.poll(Duration::ZERO) {
            let record = record.unwrap();
            let key = record.key_view::<str>().unwrap().unwrap().to_owned();
            latest.insert(key, record.payload().map(to_hex));
        }
        let kept = |(key, value): (_, &Option<_>)| Some(format!("{key} {}", value.as_ref()?));
        Facts::from_iter(latest.iter().filter_map(kept))
    });
}

#[test]
fn released_krp1_says_what_was_replayed() {
    let (stack, lines) = (stack_with_dead_letters(), released("krp1.txt"));
    let marks = lines.iter().map(|line| line.rsplit_once(' ').unwrap());
    let marks = Vec::from_iter(marks.map(|(key, hex)| (key.as_bytes(), from_hex(hex))));
    stack.produce((marks.iter()).map(|(key, bits)| {
        let record = BaseRecord::to(PROGRESS).partition(0);
        record.key(*key).payload(&bits[..])
    }));
    let replayed: Vec<Value> = (dead_letters(&stack, "list orders-dlt --json", 0).lines())
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|record| record["replayed"] == true)
        .map(|record| record["offset"].clone())
        .collect();
    assert_eq!(replayed, REPLAYED);
}
