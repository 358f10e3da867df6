//! What holds the consumer back from outside: its handle, a rate limit and an age limit.

use std::time::{Instant, SystemTime};

use kafka_retry::Failure;
use rdkafka::producer::BaseRecord;

use crate::support::{Cluster, Ledger, Member, Protocol, all, ms, number, wait_until};

#[test]
fn a_paused_consumer_makes_no_call_stays_a_member_and_gives_nothing_up() {
    let cluster = Cluster::any(2);
    let mut config = cluster.config(Protocol::Consumer);
    config.set("max.poll.interval.ms", "2000");
    let ledger = Ledger::default();
    let done = ledger.clone();
    let handler = move |record| {
        done.note(&record);
        std::future::ready(Ok(()))
    };
    let consumer = cluster
        .builder_with(config)
        .max_attempts(1)
        .build(handler)
        .unwrap();
    let handle = consumer.handle();
    assert!(!handle.state().is_member);
    let mut member = Member::run(async |stopped| consumer.run(stopped).await);
    cluster.produce(0..10, 10);
    ledger.wait_for(10);

    handle.pause();
    cluster.produce(10..100, 10);
    // Longer than a member may go without a poll.
    std::thread::sleep(ms(3000));
    assert_eq!(ledger.numbers(), all(0..10));
    wait_until("the new records are fetched", || {
        handle.state().oldest_unfinished.is_some()
    });
    let state = handle.state();
    assert!(
        state.is_paused && state.is_member && state.is_broker_in_reach && !state.is_breaker_open
    );
    assert_eq!(
        state.assignment,
        [0, 1].map(|partition| (cluster.topic.clone(), partition))
    );
    assert_eq!(state.oldest_unfinished.unwrap().offset, 5);

    handle.resume();
    cluster.wait_for_no_lag();
    member.stop();
    assert_eq!(ledger.numbers(), all(0..100));
    assert_eq!(member.events("assigned").len(), 1);
    let state = handle.state();
    assert!(!state.is_member && state.assignment.is_empty());
}

#[test]
fn the_rate_limit_counts_retries_too() {
    let cluster = Cluster::any(1);
    cluster.produce(0..100, 100);
    let (sender, starts) = std::sync::mpsc::channel();
    let builder = cluster
        .builder()
        .circuit_breaker(false)
        .max_calls_per_second(100.0);
    let _member = Member::start(builder, async move |record| {
        sender.send(Instant::now()).unwrap();
        match record.attempt() {
            1 | 2 => Err(Failure::retry("500")),
            _ => Ok(()),
        }
    });
    cluster.wait_for_no_lag();
    let starts: Vec<Instant> = starts.try_iter().collect();
    assert_eq!(starts.len(), 300);
    // A slow machine can only make this longer. A late timer's few calls may go at once.
    assert!(starts[299] - starts[0] >= ms(2890));
}

#[test]
fn a_failing_record_is_given_up_by_its_age_whatever_its_attempts() {
    let cluster = Cluster::any(1).with_dead_letter_topic();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    cluster.produce_with(&[], |producer| {
        for (value, age_ms) in [("0", 7_200_000), ("1", 0)] {
            let record = BaseRecord::<(), str>::to(&cluster.topic).payload(value);
            producer.send(record.timestamp(now - age_ms)).unwrap();
        }
    });
    let calls = Ledger::default();
    let called = calls.clone();
    let builder = cluster
        .builder()
        .max_age(ms(3_600_000))
        .dead_letter_topic(&cluster.dead_letter_topic);
    let _member = Member::start(builder, async move |record| {
        called.note(&record);
        Err(Failure::retry("500"))
    });
    wait_until("the young record has had five calls", || {
        calls
            .records()
            .iter()
            .any(|record| number(record) == 1 && record.attempt() == 5)
    });
    wait_until("the old record is committed", || {
        cluster.committed_offset(0) == Some(1)
    });
    assert_eq!(cluster.dead_letter_numbers(), [0]);
}
