//! The audit against a broker and a running mock service. The tests play the consumer themselves.
#![allow(clippy::unwrap_used)]

mod stack;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use audit::{Audit, GroupState, Reader, Verdict};
use mock_service::api::{RecordId, now_ms};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::{MockCluster, MockCoordinator};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::task::JoinSet;

use crate::stack::{Stack, WAIT};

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
async fn a_kept_auditor_follows_commits_records_dead_letters_and_calls() {
    let stack = Stack::start(&[]).await;
    let auditor = stack.auditor(true);
    stack.produce(0, 3, now_ms());
    let first = stack.audit(&auditor).await;
    assert_eq!(
        (
            first.lag(),
            first.partitions[0].committed,
            first.verdict.pending
        ),
        (3, None, ids(0..3))
    );

    stack.produce(0, 5, now_ms());
    stack.call([1, 0, 2, 2]).await;
    stack.create(&stack.dead_letters).await;
    let letter = |group: &str, offset: i64| {
        let header = |key, value| Header {
            key,
            value: Some(value),
        };
        let headers = OwnedHeaders::new()
            .insert(header("kafka_dlt-original-topic", stack.name.as_bytes()))
            .insert(header(
                "kafka_dlt-original-consumer-group",
                group.as_bytes(),
            ))
            .insert(header("kafka_dlt-original-partition", &[0; 4]))
            .insert(header("kafka_dlt-original-offset", &offset.to_be_bytes()));
        BaseRecord::to(&stack.dead_letters).headers(headers)
    };
    stack.send(
        [
            letter(&stack.name, 3),
            letter("another", 4),
            BaseRecord::to(&stack.dead_letters),
        ]
        .into_iter(),
    );
    stack.commit(0, 5);

    let audit = stack.audit(&auditor).await;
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
    let bare_copy = BaseRecord::to(&stack.dead_letters)
        .key("key")
        .payload("value");
    stack.send([bare_copy].into_iter());
    assert_eq!(
        stack.audit(&auditor).await.verdict.dead_lettered,
        ids([3, 4])
    );
    let shared = stack.audit(&stack.auditor(false)).await.verdict;
    assert_eq!((shared.dead_lettered, shared.unknown), (ids([3]), ids([4])));
    assert_eq!(
        auditor
            .describe(&stack.name)
            .await
            .unwrap()
            .map(|group| group.state),
        stack.embedded.is_none().then_some(GroupState::Empty)
    );
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn history_survives_a_restart_of_the_mock_and_a_cleared_one_accuses_nobody() {
    let mut stack = Stack::start(&[]).await;
    let auditor = stack.auditor(true);
    stack.produce(0, 6, now_ms());
    stack.call(0..3).await;
    assert_eq!(stack.audit(&auditor).await.verdict.delivered, ids(0..3));
    stack.stop_mock().await;
    assert!(matches!(
        auditor.audit(&stack.name).await,
        Err(audit::Error::Mock(_))
    ));
    stack.start_mock(&[]).await;
    stack.call([5]).await;
    stack.commit(0, 6);
    let verdict = stack.audit(&auditor).await.verdict;
    assert_eq!(
        (verdict.delivered, verdict.lost),
        (ids([0, 1, 2, 5]), ids([3, 4]))
    );

    stack
        .http
        .delete(format!("{}/ledger", stack.mock_url))
        .send()
        .await
        .unwrap();
    stack.call([0, 5]).await;
    let verdict = stack.audit(&stack.auditor(false)).await.verdict;
    assert_eq!((verdict.lost, verdict.unknown), (ids([]), ids(1..5)));
    assert_eq!(stack.audit(&auditor).await.verdict.delivered, ids([0, 5]));
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_the_ledger_dropped_is_unknown() {
    let stack = Stack::start(&[("LEDGER_MAX_RECORDS", "4")]).await;
    let auditor = stack.auditor(true);
    stack.produce(0, 9, now_ms());
    stack.call(0..3).await;
    stack.audit(&auditor).await;
    stack.call([3, 4, 5, 6, 8]).await;
    stack.commit(0, 9);
    let verdict = stack.audit(&auditor).await.verdict;
    assert_eq!((verdict.unknown, verdict.lost), (ids(0..4), ids([7])));
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bounded_reader_keeps_the_latest_records_and_still_dates_older_ones() {
    let stack = Stack::start(&[]).await;
    let start_ms = now_ms();
    (0..3).for_each(|batch| stack.produce(0, 100, start_ms + batch));
    stack.audit(&stack.auditor(true)).await;
    let mut reader = Reader::new(&stack.config, &stack.name, None, 400);
    let (deadline, places) = (Instant::now() + WAIT, ids([5, 150, 250, 300]));
    let written = loop {
        let written = answered(|| {
            reader
                .sample(&[], WAIT)
                .and_then(|_| reader.written_ms(places.clone()))
        })
        .unwrap();
        if written.len() == places.len() {
            break written.into_values();
        }
        assert!(Instant::now() < deadline, "{written:?}");
    };
    assert!(
        reader.records()[&0]
            .iter()
            .map(|record| record.offset)
            .eq(200..300)
    );
    assert!(written.eq([Some(start_ms), Some(start_ms + 1), Some(start_ms + 2), None]));
    stack.delete_topics().await;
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
async fn a_missing_topic_is_named_and_not_created() {
    let stack = Stack::start(&[]).await;
    let mut reader = Reader::new(&stack.config, &stack.dead_letters, None, 100);
    for _ in 0..2 {
        assert!(matches!(
            answered(|| reader.sample(&[], WAIT)),
            Err(audit::Error::NoTopic(_))
        ));
    }
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_describes_members_under_both_protocols() {
    let stack = Stack::start_real().await;
    let auditor = stack.auditor(true);
    for protocol in ["classic", "consumer"] {
        let group = format!("{}-{protocol}", stack.name);
        let consumer: BaseConsumer = stack
            .config
            .clone()
            .set("group.id", &group)
            .set("group.protocol", protocol)
            .set("client.id", protocol)
            .create()
            .unwrap();
        consumer.subscribe(&[&stack.name]).unwrap();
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
        let listed = Reader::new(&stack.config, &stack.name, None, 100)
            .list_groups()
            .unwrap()
            .unwrap();
        assert!(
            listed.contains(&group)
                && !listed.iter().any(|name| name == "retriable-consumer-audit")
        );
    }
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_recreated_topic_is_judged_afresh() {
    let stack = Stack::start_real().await;
    let auditor = stack.auditor(false);
    stack.produce(0, 3, now_ms());
    stack.call(0..3).await;
    stack.commit(0, 3);
    assert_eq!(stack.audit(&auditor).await.verdict.delivered, ids(0..3));

    stack.delete_topics().await;
    stack.create(&stack.name).await;
    // Later than the old calls by more than two clocks may differ, and longer than the old log.
    stack.produce(0, 5, now_ms() + 60_000);
    let expected = Verdict {
        records: 5,
        pending: ids(0..5),
        ..Verdict::default()
    };
    assert_eq!(stack.audit(&auditor).await.verdict, expected);
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_aborted_records_and_markers_are_not_lost() {
    let stack = Stack::start_real().await;
    let producer: BaseProducer = stack
        .config
        .clone()
        .set("transactional.id", &stack.name)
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
                BaseRecord::<str, str>::to(&stack.name)
                    .partition(0)
                    .payload("value"),
            )
            .unwrap();
        producer.flush(WAIT).unwrap();
        end(&producer, WAIT).unwrap();
    }
    stack.call([0]).await;
    stack.commit(0, 4);
    let expected = Verdict {
        records: 1,
        delivered: ids([0]),
        ..Verdict::default()
    };
    assert_eq!(stack.audit(&stack.auditor(true)).await.verdict, expected);
    stack.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute: make test-long"]
async fn long_hundred_thousand_records_leave_nothing_unknown() {
    const EACH: i64 = 25_000;
    let stack = Stack::start(&[("LEDGER_MAX_RECORDS", "100000")]).await;
    let auditor = stack.auditor(true);
    (0..4).for_each(|partition| stack.produce(partition, EACH as usize, now_ms()));
    let mut callers = JoinSet::new();
    for partition in 0..4 {
        let offsets =
            (0..EACH).flat_map(|offset| std::iter::repeat_n(offset, 1 + offset as usize % 2));
        let requests: Vec<_> = offsets
            .filter(|&offset| offset != 10)
            .map(|offset| stack.request(partition, offset))
            .collect();
        callers.spawn(async move {
            for request in requests {
                request.send().await.unwrap().bytes().await.unwrap();
            }
        });
    }
    callers.join_all().await;
    (0..4).for_each(|partition| stack.commit(partition, EACH));
    for round in ["first", "repeated"] {
        let start = Instant::now();
        let Audit { verdict, calls, .. } = stack.audit(&auditor).await;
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
    stack.delete_topics().await;
}
