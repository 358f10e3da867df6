//! A replay and the newer data that it could overwrite.

use super::{Record, Topics, assert_has};
use crate::rig::test_broker;

/// `a1` has the key `a`.
fn version(name: &str) -> Record {
    Record {
        key: Some(name[..1].into()),
        ..Record::named(name)
    }
}

impl Topics {
    fn with_versions(broker: Option<String>, names: &str) -> Self {
        let topics = Self::new(broker);
        topics.produce(names.split(' ').map(version));
        topics
    }

    /// Dead-letters the records at these offsets, with all their headers.
    fn fail(&self, group: &str, offsets: &[i64]) {
        let all = self.read(&self.topic);
        let failed =
            |&at: &i64| (all[at as usize].clone()).failed_at(at, &self.topic, group, "error");
        self.write(offsets.iter().map(failed));
    }

    fn versions(&self) -> String {
        let values = self
            .read(&self.topic)
            .into_iter()
            .map(|it| it.value.unwrap());
        Vec::from_iter(values.map(|it| String::from_utf8(it).unwrap())).join(" ")
    }
}

#[test]
fn either_broker_newer_data_is_overwritten_only_if_the_user_says_so() {
    let topics = Topics::with_versions(test_broker(), "a1 b1 c1 a2 c2 b2");
    topics.fail("billing", &[0, 1, 2, 4]);
    // To billing, this one is newer data all the same.
    topics.fail("shipping", &[5]);
    let count = [
        "Overtaken, and included: 2 records",
        "first 0@0",
        "--overtaken skip",
    ];
    assert_has(&topics.run("replay --group billing", 0), &count);
    assert_has(&topics.run("replay --group billing --yes", 2), &count);
    assert_eq!(topics.versions(), "a1 b1 c1 a2 c2 b2");

    let skipped = topics.run("replay --group billing --yes --overtaken skip --limit 2", 0);
    assert_has(
        &skipped,
        &["Overtaken, and left out: 2 records", "Replayed 2 of 2"],
    );
    assert_eq!(topics.versions(), "a1 b1 c1 a2 c2 b2 c1 c2");
    topics.run("replay --group billing --yes --overtaken WRITE", 0);
    assert_eq!(topics.versions(), "a1 b1 c1 a2 c2 b2 c1 c2 a1 b1");
}

#[test]
fn either_broker_a_replayed_record_counts_at_its_first_place() {
    let topics = Topics::with_versions(test_broker(), "a1 a2 a3");
    topics.fail("billing", &[0, 1, 2]);
    topics.run("replay --yes --record 0@0", 0);
    topics.run("replay --yes --record 0@2", 0);
    assert_eq!(topics.versions(), "a1 a2 a3 a1 a3");
    assert_has(
        &topics.run("replay --yes", 2),
        &["Overtaken, and included: 1 record"],
    );
}

#[test]
fn a_record_that_fails_again_keeps_its_first_place_and_time() {
    let mut topics = Topics::with_versions(None, "b1 a1 a2");
    topics.fail("billing", &[1, 2]);
    topics.run("replay --yes --limit 1", 0);
    topics.fail("billing", &[3]);
    // In the dead-letter topic, a1 is now behind a2.
    assert_has(
        &topics.run("replay --yes", 2),
        &["1, first 0@2: a later record"],
    );
    topics.run("replay --yes --record 0@2", 0);
    assert_eq!(topics.versions(), "b1 a1 a2 a1 a1");

    let written = topics.read(&topics.topic);
    topics.dlt = topics.topic.clone();
    let first = (version("a1").with("replay-first-topic", &*topics.topic))
        .with("replay-first-partition", "0")
        .with("replay-first-offset", "1")
        .with(
            "replay-first-timestamp",
            topics.listed("", "timestamp_ms")[1].to_string(),
        );
    assert_eq!(written[3..], [first.clone(), first]);
}

#[test]
fn where_it_cannot_tell_it_asks_and_a_record_without_a_key_is_never_overtaken() {
    let topics = Topics::with_versions(None, "a1 b1");
    let failed_at =
        |record: Record, offset| record.failed_at(offset, &topics.topic, "billing", "error");
    // The topic has another record there, and none.
    topics.write([failed_at(version("c1"), 1), failed_at(version("d1"), 9)]);
    let reason = format!("2, first 0@0: {} no longer has the original", topics.topic);
    assert_has(
        &topics.run("replay --yes", 2),
        &["Perhaps overtaken", &reason],
    );
    assert_has(
        &topics.run("replay --yes --overtaken skip", 0),
        &["Nothing of"],
    );

    let keyless = Record {
        key: None,
        ..version("e1")
    };
    topics.write([failed_at(keyless, 0)]);
    topics.run("replay --yes --record 0@2", 0);
    assert_eq!(topics.versions(), "a1 b1 e1");
}
