//! The audit against a broker and a running mock service. The tests play the consumer themselves.
#![allow(clippy::unwrap_used)]

mod dead_letter_headers;
mod rig;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use audit::{Audit, Auditor, GroupState, Reader, Verdict};
use mock_service::api::{Faults, MockClient, RecordId, now_ms};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::{MockCluster, MockCoordinator};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::rig::{Rig, WAIT, real_broker, test_broker};

/// The group has its topic's name.
impl Rig {
    async fn deliver(&self, offsets: impl IntoIterator<Item = i64>) {
        for offset in offsets {
            self.call(&self.topic, 0, offset).await;
        }
    }

    /// A new topic's leaders take a moment to be known.
    async fn audit(&self, auditor: &Auditor) -> Audit {
        let deadline = Instant::now() + WAIT;
        loop {
            match auditor.audit(&self.topic).await {
                Ok(audit) => return audit,
                Err(error) => assert!(Instant::now() < deadline, "{error}"),
            }
        }
    }
}

/// A broker that is slow to answer is an error that passes, and no part of these tests.
fn answered<T>(mut ask: impl FnMut() -> Result<T, audit::Error>) -> Result<T, audit::Error> {
    let deadline = Instant::now() + WAIT;
    loop {
        match ask() {
            Err(audit::Error::Broker(_)) if Instant::now() < deadline => {}
            answer => return answer,
        }
    }
}

fn ids(offsets: impl IntoIterator<Item = i64>) -> BTreeSet<RecordId> {
    offsets
        .into_iter()
        .map(|offset| RecordId::new(0, offset))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_kept_auditor_follows_commits_records_dead_letters_and_calls() {
    let rig = Rig::start(test_broker(), 4, &[]).await;
    let auditor = rig.auditor(true);
    rig.produce(1, 3, "value", now_ms());
    let first = rig.audit(&auditor).await;
    assert_eq!(
        (
            first.lag(),
            first.partitions[0].committed,
            first.verdict.pending
        ),
        (3, None, ids(0..3))
    );

    rig.produce(1, 5, "value", now_ms());
    rig.deliver([1, 0, 2, 2]).await;
    rig.create(&rig.dead_letter_topic).await;
    let dead_lettered = |group: &str, offset: i64| {
        let header = |key, value| Header {
            key,
            value: Some(value),
        };
        let headers = OwnedHeaders::new()
            .insert(header("kafka_dlt-original-topic", rig.topic.as_bytes()))
            .insert(header(
                "kafka_dlt-original-consumer-group",
                group.as_bytes(),
            ))
            .insert(header("kafka_dlt-original-partition", &[0; 4]))
            .insert(header("kafka_dlt-original-offset", &offset.to_be_bytes()));
        BaseRecord::to(&rig.dead_letter_topic).headers(headers)
    };
    rig.send([
        dead_lettered(&rig.topic, 3),
        dead_lettered("another", 4),
        BaseRecord::to(&rig.dead_letter_topic),
    ]);
    rig.commit(&rig.topic, 1, 5);

    let audit = rig.audit(&auditor).await;
    let expected = Verdict {
        records: 8,
        delivered: ids(0..3),
        reordered: ids([0]),
        duplicated: ids([2]),
        dead_lettered: ids([3]),
        lost: ids([4]),
        pending: ids(5..8),
        unknown: ids([]),
    };
    assert_eq!(
        (&audit.verdict, audit.calls, audit.lag()),
        (&expected, 4, 3)
    );
    let bare_copy = BaseRecord::to(&rig.dead_letter_topic)
        .key("value")
        .payload("value");
    rig.send([bare_copy]);
    assert_eq!(rig.audit(&auditor).await.verdict.dead_lettered, ids([3, 4]));
    let shared = rig.audit(&rig.auditor(false)).await.verdict;
    assert_eq!((shared.dead_lettered, shared.unknown), (ids([3]), ids([4])));
    assert_eq!(
        auditor
            .describe(&rig.topic)
            .await
            .unwrap()
            .map(|group| group.state),
        rig.embedded.is_none().then_some(GroupState::Empty)
    );
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn history_survives_a_restart_of_the_mock_and_a_cleared_one_accuses_nobody() {
    let mut rig = Rig::start(test_broker(), 4, &[]).await;
    let auditor = rig.auditor(true);
    rig.produce(1, 6, "value", now_ms());
    rig.deliver(0..3).await;
    assert_eq!(rig.audit(&auditor).await.verdict.delivered, ids(0..3));
    rig.stop_mock().await;
    assert!(matches!(
        auditor.audit(&rig.topic).await,
        Err(audit::Error::Mock(_))
    ));
    rig.start_mock(&[]).await;
    rig.deliver([5]).await;
    rig.commit(&rig.topic, 1, 6);
    let verdict = rig.audit(&auditor).await.verdict;
    assert_eq!(
        (verdict.delivered, verdict.lost),
        (ids([0, 1, 2, 5]), ids([3, 4]))
    );

    rig.http
        .delete(format!("{}/ledger", rig.mock_url))
        .send()
        .await
        .unwrap();
    rig.deliver([0, 5]).await;
    let verdict = rig.audit(&rig.auditor(false)).await.verdict;
    assert_eq!((verdict.lost, verdict.unknown), (ids([]), ids(1..5)));
    assert_eq!(rig.audit(&auditor).await.verdict.delivered, ids([0, 5]));
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_the_ledger_dropped_is_unknown() {
    let rig = Rig::start(test_broker(), 4, &[("LEDGER_MAX_RECORDS", "4")]).await;
    let auditor = rig.auditor(true);
    rig.produce(1, 9, "value", now_ms());
    rig.deliver(0..3).await;
    rig.audit(&auditor).await;
    rig.deliver([3, 4, 5, 6, 8]).await;
    rig.commit(&rig.topic, 1, 9);
    let verdict = rig.audit(&auditor).await.verdict;
    assert_eq!((verdict.unknown, verdict.lost), (ids(0..4), ids([7])));
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_bounded_reader_keeps_the_latest_records_and_fetches_older_ones() {
    let rig = Rig::start(test_broker(), 4, &[]).await;
    let start_ms = now_ms();
    (0..3).for_each(|batch| rig.produce(1, 100, "value", start_ms + batch));
    rig.audit(&rig.auditor(true)).await;
    // The three empty partitions leave their shares to this one.
    let mut reader = Reader::new(&rig.config, &rig.topic, None, 100);
    let (deadline, mut older) = (Instant::now() + WAIT, BTreeMap::new());
    while older.len() < 2 {
        let missing = &ids([5, 150]) - &older.keys().copied().collect();
        let fetched = answered(|| {
            reader
                .sample(&[], WAIT)
                .and_then(|_| reader.fetch(missing.clone()))
        });
        older.extend(fetched.unwrap());
        assert!(Instant::now() < deadline, "{older:?}");
    }
    assert!(
        reader.records()[&0]
            .iter()
            .map(|record| record.offset)
            .eq(200..300)
    );
    let firsts = older.values().map(|it| (it[0].offset, it[0].timestamp_ms));
    assert!(firsts.eq([(5, start_ms), (150, start_ms + 1)]));
    let is_older = |offset| reader.is_older_than_kept(RecordId::new(0, offset));
    assert_eq!([199, 200].map(is_older), [true, false]);
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn records_with_timestamps_in_the_future_get_their_verdict() {
    let rig = Rig::start(test_broker(), 1, &[]).await;
    let watching = rig.auditor(false);
    rig.audit(&watching).await;
    rig.produce(1, 4, "value", now_ms() + 1_800_000);
    let faults = Faults {
        poison: Some(vec![RecordId::new(0, 1)]),
        ..Faults::default()
    };
    let mock = MockClient::new(&rig.mock_url).unwrap();
    mock.set_faults(None, &faults).await.unwrap();
    rig.deliver([0, 1, 2, 2]).await;
    rig.commit(&rig.topic, 1, 3);
    let expected = Verdict {
        records: 4,
        delivered: ids([0, 2]),
        duplicated: ids([2]),
        lost: ids([1]),
        pending: ids([3]),
        ..Verdict::default()
    };
    for auditor in [watching, rig.auditor(false)] {
        assert_eq!(rig.audit(&auditor).await.verdict, expected);
    }
    rig.delete_topics().await;
}

#[test]
fn each_groups_coordinator_is_found_among_several_brokers_and_followed() {
    let cluster = MockCluster::new(3).unwrap();
    cluster.create_topic("topic", 1, 1).unwrap();
    let config = ClientConfig::new()
        .set("bootstrap.servers", cluster.bootstrap_servers())
        .clone();
    let groups = ["a", "b", "c"].map(str::to_owned);
    for (offset, group) in (1..).zip(&groups) {
        let consumer: BaseConsumer = config.clone().set("group.id", group).create().unwrap();
        let mut list = TopicPartitionList::new();
        list.add_partition_offset("topic", 0, Offset::Offset(offset))
            .unwrap();
        consumer.commit(&list, CommitMode::Sync).unwrap();
    }
    let mut reader = Reader::new(&config, "topic", None, 100);
    for brokers in [[1, 2, 3], [3, 1, 1]] {
        for (group, broker) in groups.iter().zip(brokers) {
            cluster
                .coordinator(MockCoordinator::Group(group.clone()), broker)
                .unwrap();
        }
        let commits = reader.sample(&groups, WAIT).unwrap().commits;
        assert!(
            commits
                .into_iter()
                .map(|commits| commits.unwrap()[&0])
                .eq(1..=3)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_missing_topic_is_named_and_not_created() {
    let rig = Rig::start(test_broker(), 4, &[]).await;
    let mut reader = Reader::new(&rig.config, &rig.dead_letter_topic, None, 100);
    for _ in 0..2 {
        assert!(matches!(
            answered(|| reader.sample(&[], WAIT)),
            Err(audit::Error::NoTopic(_))
        ));
    }
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_describes_members_under_both_protocols() {
    let rig = Rig::start(Some(real_broker()), 4, &[]).await;
    let auditor = rig.auditor(true);
    for protocol in ["classic", "consumer"] {
        let group = format!("{}-{protocol}", rig.topic);
        let consumer: BaseConsumer = rig
            .config
            .clone()
            .set("group.id", &group)
            .set("group.protocol", protocol)
            .set("client.id", protocol)
            .create()
            .unwrap();
        consumer.subscribe(&[&rig.topic]).unwrap();
        let deadline = Instant::now() + WAIT;
        let member = loop {
            consumer.poll(Duration::from_millis(50));
            match auditor.describe(&group).await {
                Ok(Some(mut group))
                    if group.state == GroupState::Stable
                        && group.members[0].partitions.len() == 4 =>
                {
                    break group.members.remove(0);
                }
                other => assert!(Instant::now() < deadline, "{other:?}"),
            }
        };
        assert!(member.client_id == protocol && !member.id.is_empty());
        let listed = Reader::new(&rig.config, &rig.topic, None, 100)
            .list_groups()
            .unwrap()
            .unwrap();
        assert!(
            listed.contains(&group)
                && !listed.iter().any(|name| name == "retriable-consumer-audit")
        );
    }
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_recreated_topic_is_judged_afresh() {
    let rig = Rig::start(Some(real_broker()), 4, &[]).await;
    let auditor = rig.auditor(false);
    rig.produce(1, 3, "value", now_ms());
    rig.deliver(0..3).await;
    rig.commit(&rig.topic, 1, 3);
    assert_eq!(rig.audit(&auditor).await.verdict.delivered, ids(0..3));

    rig.delete_topics().await;
    rig.create(&rig.topic).await;
    // Later than the old calls by more than two clocks may differ, and longer than the old log.
    rig.produce(1, 5, "value", now_ms() + 60_000);
    let expected = Verdict {
        records: 5,
        pending: ids(0..5),
        ..Verdict::default()
    };
    assert_eq!(rig.audit(&auditor).await.verdict, expected);
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_aborted_records_and_markers_are_not_lost() {
    let rig = Rig::start(Some(real_broker()), 4, &[]).await;
    let producer: BaseProducer = rig
        .config
        .clone()
        .set("transactional.id", &rig.topic)
        .create()
        .unwrap();
    producer.init_transactions(WAIT).unwrap();
    for end in [
        BaseProducer::commit_transaction,
        BaseProducer::abort_transaction,
    ] {
        producer.begin_transaction().unwrap();
        producer
            .send(
                BaseRecord::<str, str>::to(&rig.topic)
                    .partition(0)
                    .payload("value"),
            )
            .unwrap();
        producer.flush(WAIT).unwrap();
        end(&producer, WAIT).unwrap();
    }
    rig.deliver([0]).await;
    rig.commit(&rig.topic, 1, 4);
    let expected = Verdict {
        records: 1,
        delivered: ids([0]),
        ..Verdict::default()
    };
    assert_eq!(rig.audit(&rig.auditor(true)).await.verdict, expected);
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute: make test-long"]
async fn long_hundred_thousand_records_leave_nothing_unknown() {
    const EACH: i64 = 25_000;
    let rig = Rig::start(test_broker(), 4, &[("LEDGER_MAX_RECORDS", "100000")]).await;
    let auditor = rig.auditor(true);
    rig.produce(4, EACH as i32, "value", now_ms());
    let call_all = async |partition| {
        for offset in (0..EACH).filter(|&offset| offset != 10) {
            for _ in 0..=offset % 2 {
                rig.call(&rig.topic, partition, offset).await;
            }
        }
    };
    tokio::join!(call_all(0), call_all(1), call_all(2), call_all(3));
    rig.commit(&rig.topic, 4, EACH);
    for round in ["first", "repeated"] {
        let start = Instant::now();
        let Audit { verdict, calls, .. } = rig.audit(&auditor).await;
        println!("the {round} audit took {:?}", start.elapsed());
        assert_eq!(
            verdict.lost,
            (0..4)
                .map(|partition| RecordId::new(partition, 10))
                .collect()
        );
        assert_eq!(
            (
                calls,
                verdict.delivered.len(),
                verdict.duplicated.len(),
                verdict.unknown.len()
            ),
            (149_996, 99_996, 50_000, 0)
        );
    }
    rig.delete_topics().await;
}
