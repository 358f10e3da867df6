//! What a consumer leaves behind: each format is still written the same, and still read.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::json;

use crate::facts::{
    DEADLINE, Facts, assert_kept, assert_kept_soon, from_hex, is_recording, released, to_hex,
    wait_for,
};
use crate::stack::{Service, Stack};

const GROUP: &str = "billing";
/// Not 0, whose bytes are the same in either order.
const PARTITION: i32 = 1;
const ORDERS: (&str, i32) = ("orders", PARTITION);
const DEAD_LETTERS: (&str, i32) = ("orders-dlt", 0);
const TIMESTAMP: i64 = 1_750_000_000_000;
const UNFINISHED: [i64; 5] = [1, 6, 7, 8, 30];
const RECORDS: i64 = 40;
/// In `kr2`'s pin, two of ten keys are stuck from these offsets on, and one more record is in a call.
const STUCK_FROM: [i64; 2] = [3, 47];
const IN_A_CALL: i64 = 295;
const RECORDS_OF_TEN_KEYS: i64 = 300;

/// Each record with the number of its key.
fn produce(
    stack: &Stack,
    (topic, partition): (&str, i32),
    records: impl IntoIterator<Item = (i64, OwnedHeaders)>,
) {
    let named = |(key, headers)| (format!("key-{key}"), headers);
    let records = Vec::from_iter(records.into_iter().map(named));
    stack.produce((TIMESTAMP..).zip(&records).map(|(time, (key, headers))| {
        let record = BaseRecord::to(topic).partition(partition).timestamp(time);
        let record = record.key(key.as_bytes()).payload(&b"value"[..]);
        record.headers(headers.clone())
    }));
}

fn stack_with(records: i64) -> Stack {
    stack_with_keys(records, records)
}

fn stack_with_keys(records: i64, keys: i64) -> Stack {
    let stack = Stack::with_partitions(PARTITION + 1);
    let own = OwnedHeaders::new().insert(Header {
        key: "trace",
        value: Some("abc"),
    });
    let records = (0..records).map(|offset| (offset % keys, own.clone()));
    produce(&stack, ORDERS, records);
    stack
}

fn start(stack: &Stack, name: &str, variables: &[(&str, &str)]) -> Service {
    let common = [
        ("KAFKA_GROUP_ID", GROUP),
        ("KAFKA_COMMIT_INTERVAL_MS", "100"),
        ("KAFKA_SIMULATE_EXTERNAL", "false"),
        ("SERVICE_TIMEOUT_MS", "5m"),
    ];
    stack.start(name, &[&common, variables].concat())
}

pub(crate) fn client(stack: &Stack) -> BaseConsumer {
    stack.config().set("group.id", GROUP).create().unwrap()
}

pub(crate) fn position((topic, partition): (&str, i32), offset: Offset) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(topic, partition, offset).unwrap();
    list
}

fn committed(client: &BaseConsumer) -> (Offset, String) {
    let asked = position(ORDERS, Offset::Invalid);
    let list = client.committed_offsets(asked, DEADLINE).unwrap();
    let element = &list.elements()[0];
    (element.offset(), element.metadata().to_owned())
}

fn commit(client: &BaseConsumer, offset: i64, metadata: &str) {
    let list = position(ORDERS, Offset::Offset(offset));
    list.elements()[0].set_metadata(metadata);
    client.commit(&list, CommitMode::Sync).unwrap();
}

fn called_offsets(stack: &Stack) -> BTreeSet<i64> {
    let request = format!("GET /ledger/records?group={GROUP}&topic=orders&after=0");
    let ledger = stack.mock.json(&request, "");
    (ledger["records"].as_array().unwrap().iter())
        .map(|entry| entry["record"]["offset"].as_i64().unwrap())
        .collect()
}

fn last_line(name: &str) -> (String, String) {
    let line = released(name).pop_last().unwrap();
    let (first, second) = line.split_once(' ').unwrap();
    (first.to_owned(), second.to_owned())
}

#[test]
fn commit_metadata_is_written_the_same() {
    let stack = stack_with(RECORDS);
    let records = UNFINISHED.map(|offset| json!({"partition": PARTITION, "offset": offset}));
    let hold = json!({ "records": records }).to_string();
    stack.mock.json("POST /holds", &hold);
    let _consumer = start(&stack, "resilient-consumer", &[]);
    let client = client(&stack);
    assert_kept_soon("commit-metadata.txt", || {
        let (offset, metadata) = committed(&client);
        Facts::from([format!("{} {metadata}", offset.to_raw().unwrap())])
    });
}

#[test]
fn released_commit_metadata_spares_the_finished_records() {
    let stack = stack_with(RECORDS + 1);
    let (client, (offset, metadata)) = (client(&stack), last_line("commit-metadata.txt"));
    commit(&client, offset.parse().unwrap(), &metadata);
    let _consumer = start(&stack, "resilient-consumer", &[]);
    wait_for("the last commit", || {
        (committed(&client).0 == Offset::Offset(RECORDS + 1)).then_some(())
    });
    let expected = UNFINISHED.into_iter().chain([RECORDS]).collect();
    assert_eq!(called_offsets(&stack), expected);
}

fn unfinished_with_stuck_keys() -> BTreeSet<i64> {
    let stuck = STUCK_FROM.map(|from| (from..RECORDS_OF_TEN_KEYS).step_by(10));
    stuck.into_iter().flatten().chain([IN_A_CALL]).collect()
}

/// When a release chooses `kr2` is no promise, so only the reading is pinned.
fn record_kr2() {
    let stack = stack_with_keys(RECORDS_OF_TEN_KEYS, 10);
    let place = |offset| json!({"partition": PARTITION, "offset": offset});
    let faults = json!({"failing": STUCK_FROM.map(place), "latency_ms": 0});
    stack.mock.json("PATCH /faults", &faults.to_string());
    let hold = json!({"records": [place(IN_A_CALL)]});
    stack.mock.json("POST /holds", &hold.to_string());
    let _consumer = start(
        &stack,
        "resilient-consumer",
        &[("MAX_BUFFERED_RECORDS", "32")],
    );
    let client = client(&stack);
    assert_kept_soon("kr2.txt", || {
        let (offset, metadata) = committed(&client);
        Facts::from([format!("{} {metadata}", offset.to_raw().unwrap())])
    });
}

#[test]
fn released_kr2_gives_the_stuck_keys_their_records_and_spares_all_others() {
    if is_recording("kr2.txt") {
        record_kr2();
    }
    for line in released("kr2.txt") {
        let (offset, metadata) = line.split_once(' ').unwrap();
        assert!(metadata.starts_with("kr2:"), "{metadata}");
        // One more record for each key has come since.
        let end = RECORDS_OF_TEN_KEYS + 10;
        let stack = stack_with_keys(end, 10);
        let client = client(&stack);
        commit(&client, offset.parse().unwrap(), metadata);
        let _consumer = start(&stack, "resilient-consumer", &[]);
        wait_for("the last commit", || {
            (committed(&client).0 == Offset::Offset(end)).then_some(())
        });
        let mut expected = unfinished_with_stuck_keys();
        expected.extend(RECORDS_OF_TEN_KEYS..end);
        assert_eq!(called_offsets(&stack), expected);
    }
}

/// One record is refused for good, and one runs out of attempts.
#[test]
fn dead_letter_headers_are_written_the_same() {
    let stack = stack_with(2);
    let faults = r#"{"poison": [{"partition": 1, "offset": 1}], "fail_first_attempts": 9}"#;
    stack.mock.json("PATCH /faults", faults);
    // The upgrade step for a lone 503, from CHANGELOG.md.
    let variables = [("KAFKA_NUMBER_RETRY", "1"), ("UNAVAILABLE_ON", "none")];
    let _consumer = start(&stack, "resilient-consumer", &variables);
    let client = client(&stack);
    (client.assign(&position(DEAD_LETTERS, Offset::Beginning))).unwrap();
    let mut facts = Facts::new();
    for _ in 0..2 {
        let record = wait_for("a dead-letter record", || client.poll(Duration::ZERO)).unwrap();
        assert_eq!(record.payload(), Some(&b"value"[..]));
        let key = record.key_view::<str>().unwrap().unwrap();
        for Header { key: name, value } in record.headers().unwrap().iter() {
            let value = match name {
                // Its wording may change.
                "kafka_dlt-exception-message" => b"text",
                _ => value.unwrap(),
            };
            let (hex, text) = (to_hex(value), value.escape_ascii());
            facts.insert(format!("{key} {name} {hex} {text}"));
        }
    }
    assert_kept("dead-letter-headers.txt", &facts);
}

/// Those of the record at offset 1.
pub(crate) fn released_dead_letter_headers() -> OwnedHeaders {
    let mut headers = OwnedHeaders::new();
    for line in released("dead-letter-headers.txt") {
        if let ["key-1", key, hex, ..] = line.split(' ').collect::<Vec<_>>()[..] {
            let value = Some(&from_hex(hex));
            headers = headers.insert(Header { key, value });
        }
    }
    headers
}

#[test]
fn released_dead_letter_headers_name_their_record_to_the_audit() {
    let (stack, headers) = (stack_with(2), released_dead_letter_headers());
    // Under another key, so that only the headers can tell which record this was.
    produce(&stack, DEAD_LETTERS, [(99, headers)]);
    commit(&client(&stack), 2, "");
    let page = stack.start("lag-ui", &[("KAFKA_GROUP_IDS", GROUP)]);
    wait_for("one dead-lettered record on the page", || {
        (page.json("GET /api/groups", "")[0]["verdict"]["dead_lettered"] == 1).then_some(())
    });
}

fn start_with_offset_files(stack: &Stack, folder: &tempfile::TempDir) -> Service {
    let path = folder.path().to_str().unwrap();
    let variables = [("OFFSET_MODE", "file"), ("KAFKA_OFFSET_STORE_PATH", path)];
    start(stack, "offsets-consumer", &variables)
}

#[test]
fn offset_files_are_written_the_same() {
    let (stack, folder) = (stack_with(12), tempfile::tempdir().unwrap());
    let _consumer = start_with_offset_files(&stack, &folder);
    assert_kept_soon("offset-file.txt", || {
        let describe = |file: std::fs::DirEntry| {
            let content = std::fs::read(file.path()).unwrap();
            format!("{} {}", file.file_name().display(), content.escape_ascii())
        };
        let files = folder.path().read_dir().unwrap();
        files.flatten().map(describe).collect()
    });
}

#[test]
fn a_released_offset_file_says_where_to_go_on() {
    let (stack, folder) = (stack_with(14), tempfile::tempdir().unwrap());
    let (name, content) = last_line("offset-file.txt");
    std::fs::write(folder.path().join(name), content.replace("\\n", "\n")).unwrap();
    let _consumer = start_with_offset_files(&stack, &folder);
    let called = wait_for("a call for the last record", || {
        Some(called_offsets(&stack)).filter(|offsets| offsets.contains(&13))
    });
    assert_eq!(called, BTreeSet::from([12, 13]));
}
