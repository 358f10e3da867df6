//! The topic changes under a running consumer.

use rdkafka::admin::NewPartitions;
use rdkafka::producer::BaseRecord;

use crate::support::{Cluster, Ledger, Member, Protocol, all, for_each, number, wait_until};

/// The old log has a stuck record with finished ones beyond it. None of that may touch the new one.
fn recreate(protocol: Protocol, new_records: usize) {
    let cluster = Cluster::real(1);
    cluster.produce(0..100, 100);
    let ledger = Ledger::default();
    let builder = cluster.builder_with(cluster.config(protocol));
    let member = Member::failing(builder, &ledger, |record| number(record) == 10);
    ledger.wait_for(99);

    cluster.delete_topic(&cluster.topic);
    cluster.create_topic(&cluster.topic, 1, &[]);
    cluster.produce(1000..1000 + new_records, 100);
    member.wait_for_event("topic_recreated");
    wait_until("every record of the new topic is handled", || {
        let mut numbers = ledger.numbers();
        numbers.dedup();
        numbers[99..] == all(1000..1000 + new_records)
    });
    cluster.wait_for_no_lag();
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_recreated_topic_that_is_longer_is_read_from_its_beginning() {
    for_each(Protocol::ALL, |protocol| recreate(protocol, 300));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_recreated_topic_that_is_shorter_is_read_from_its_beginning() {
    for_each(Protocol::ALL, |protocol| recreate(protocol, 30));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_missing_topic_is_logged_and_found_when_it_comes_or_grows() {
    for_each([Protocol::Eager, Protocol::Consumer], |protocol| {
        let cluster = Cluster::real(1);
        cluster.delete_topic(&cluster.topic);
        let ledger = Ledger::default();
        let member = Member::noting(cluster.builder_with(cluster.config(protocol)), &ledger);
        member.wait_for_event("topic_missing");

        cluster.create_topic(&cluster.topic, 1, &[]);
        cluster.produce(0..5, 5);
        ledger.wait_for(5);

        let more = NewPartitions::new(&cluster.topic, 2);
        cluster
            .admin(async |admin, options| admin.create_partitions([&more], options).await)
            .unwrap();
        wait_until("the new partition is assigned", || {
            member
                .events("assigned")
                .concat()
                .contains(&format!("{}-1", cluster.topic))
        });
        let record = BaseRecord::<(), str>::to(&cluster.topic)
            .partition(1)
            .payload("5");
        cluster.produce_with(&[], |producer| producer.send(record).unwrap());
        ledger.wait_for(6);
        assert_eq!(ledger.numbers(), all(0..6));
    });
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_records_deleted_before_they_were_fetched_are_logged_and_passed() {
    let cluster = Cluster::real(1);
    cluster.produce(0..100, 10);
    cluster.commit(20, "");
    cluster.delete_records_before(60);

    let mut strict = cluster.config(Protocol::Consumer);
    strict.set("auto.offset.reset", "error");
    let ledger = Ledger::default();
    let error = Member::noting(cluster.builder_with(strict), &ledger)
        .result()
        .unwrap_err();
    assert!(error.to_string().contains("out of range"), "{error}");

    let member = Member::noting(cluster.builder(), &ledger);
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(60..100));
    assert!(
        member
            .events("client_log")
            .iter()
            .any(|line| line.contains("WARN") && line.contains("offset reset"))
    );
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_backlog_that_was_deleted_whole_is_logged_although_no_record_follows() {
    let cluster = Cluster::real(1);
    cluster.produce(0..100, 10);
    cluster.commit(20, "");
    cluster.delete_records_before(100);

    let member = Member::noting(cluster.builder(), &Ledger::default());
    let expired = member.wait_for_event("records_expired");
    assert!(expired.contains("from=20 to=99"), "{expired}");
    cluster.wait_for_no_lag();
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_with_the_reset_to_latest_what_arrives_between_two_owners_is_delivered() {
    let (cluster, ledger) = (Cluster::real(1), Ledger::default());
    cluster.produce(0..10, 10);
    let mut config = cluster.config(Protocol::Consumer);
    config.set("auto.offset.reset", "latest");
    let mut member = Member::noting(cluster.builder_with(config.clone()), &ledger);
    cluster.wait_for_no_lag();
    member.stop();

    cluster.produce(10..20, 10);
    let _member = Member::noting(cluster.builder_with(config), &ledger);
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(10..20));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_log_that_ends_before_the_commit_is_read_again_without_its_metadata() {
    let cluster = Cluster::real(1);
    cluster.produce(0..50, 10);
    // Offset 60 is unfinished and the 89 after it are finished, with a horizon that admits any record.
    cluster.commit(60, "kr1:60:9:9999999999999:QFk");
    let ledger = Ledger::default();
    let member = Member::noting(cluster.builder(), &ledger);
    member.wait_for_event("log_rewound");
    assert!(member.events("metadata_ignored").is_empty());
    cluster.produce(50..200, 10);
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..200));
}

/// The client remembers where the old log began, and a paused partition has no fetch to correct that.
#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_paused_partition_of_a_recreated_topic_starts_at_its_first_record() {
    let cluster = Cluster::real(1);
    cluster.produce(0..200, 1);
    cluster.delete_records_before(50);
    let ledger = Ledger::default();
    let builder = cluster
        .builder_with(cluster.config(Protocol::Eager))
        .max_buffered_records(100);
    let member = Member::failing(builder, &ledger, |record| number(record) < 1000);
    member.wait_for_event("paused");

    cluster.delete_topic(&cluster.topic);
    cluster.create_topic(&cluster.topic, 1, &[]);
    cluster.produce(1000..1300, 100);
    member.wait_for_event("topic_recreated");
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(1000..1300));
}
