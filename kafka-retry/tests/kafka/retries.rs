//! At least once, never evicted, order, retries, the breaker and the buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use kafka_retry::{Failure, Ordering};
use rdkafka::producer::Producer;

use crate::support::{
    Cluster, Fault, Ledger, Member, Protocol, TIMEOUT, all, ms, number, wait_until,
};

#[test]
fn a_flaky_handler_gets_every_record_once_in_key_order_within_the_concurrency() {
    let cluster = Cluster::any(3);
    cluster.produce(0..2000, 60);
    let (ledger, peak) = (Ledger::default(), Arc::new(AtomicUsize::new(0)));
    let (done, most, running) = (ledger.clone(), Arc::clone(&peak), AtomicUsize::new(0));
    let _member = Member::start(cluster.builder().concurrency(20), async move |record| {
        most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(ms(fastrand::u64(0..3))).await;
        running.fetch_sub(1, SeqCst);
        if fastrand::bool() {
            return Err("unavailable".into());
        }
        done.note(&record);
        Ok(())
    });
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..2000));
    ledger.assert_in_key_order();
    assert_eq!(peak.load(SeqCst), 20);
}

#[test]
fn a_failing_key_waits_alone_and_holds_the_commit() {
    let cluster = Cluster::any(1);
    cluster.produce(0..1000, 10);
    let ledger = Ledger::default();
    let mut member = Member::failing(cluster.builder().concurrency(1), &ledger, |record| {
        number(record) == 13
    });
    ledger.wait_for(901);
    member.stop();
    assert_eq!(
        ledger.numbers(),
        all((0..1000).filter(|n| *n < 13 || n % 10 != 3))
    );
    assert_eq!(cluster.committed_offset(0), Some(13));
}

#[test]
fn partition_order_holds_back_only_the_failing_partition() {
    let cluster = Cluster::any(2);
    cluster.produce(0..200, 10);
    let ledger = Ledger::default();
    let builder = cluster.builder().ordering(Ordering::Partition);
    let mut member = Member::failing(builder, &ledger, |record| number(record) == 20);
    ledger.wait_for(110);
    member.stop();
    assert_eq!(
        ledger.numbers(),
        all((0..200).filter(|n| *n < 20 || n % 2 == 1))
    );
}

#[test]
fn retries_with_a_full_buffer_and_a_blocked_runtime_do_not_get_the_member_evicted() {
    let cluster = Cluster::any(1);
    cluster.produce(0..100, 1);
    let mut config = cluster.config(Protocol::Consumer);
    config.set("max.poll.interval.ms", "2000");
    let (ledger, builder) = (
        Ledger::default(),
        cluster.builder_with(config).max_buffered_records(10),
    );
    let done = ledger.clone();
    let member = Member::start(builder, async move |record| {
        if record.attempt() == 1 && number(&record) == 0 {
            std::thread::sleep(ms(3000));
            return Err(Failure::retry_after(ms(3000), "busy"));
        }
        done.note(&record);
        Ok(())
    });
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..100));
    assert_eq!(ledger.records()[0].attempt(), 2);
    assert_eq!(member.events("assigned").len(), 1);
    assert!(!member.events("paused").is_empty());
}

#[test]
fn a_panic_a_hang_and_a_retry_after_are_failed_attempts() {
    let cluster = Cluster::any(1);
    cluster.produce(0..1, 1);
    let (sender, starts) = std::sync::mpsc::channel();
    let member = Member::start(
        cluster.builder().attempt_timeout(ms(200)),
        async move |record| {
            sender.send(Instant::now()).unwrap();
            match record.attempt() {
                1 => panic!("at once"),
                2 => {
                    tokio::task::yield_now().await;
                    panic!("after a wait")
                }
                3 => std::future::pending().await,
                4 => Err(Failure::retry_after(ms(400), "busy")),
                _ => Ok(()),
            }
        },
    );
    cluster.wait_for_no_lag();
    let starts: Vec<Instant> = starts.try_iter().collect();
    assert_eq!(starts.len(), 5);
    assert!(starts[3] - starts[2] >= ms(200));
    assert!(starts[4] - starts[3] >= ms(400));
    assert!(member.events("attempt_failed")[0].contains("the handler panicked: at once"));
    assert_eq!(member.metric("attempts_total:panic"), 2.0);
    assert_eq!(member.metric("attempts_total:timeout"), 1.0);
}

#[test]
fn an_outage_opens_the_breaker_and_gives_up_nothing() {
    let cluster = Cluster::any(2);
    cluster.produce(0..500, 100);
    let (ledger, outage) = (Ledger::default(), Fault::default());
    let (down, builder) = (
        outage.clone(),
        cluster.builder().max_attempts(2).discard_failed(),
    );
    let member = Member::failing(builder.backoff(ms(1500), ms(1500)), &ledger, move |_| {
        down.lasts()
    });
    member.wait_for_event("breaker_opened");
    let opened_with = member.metric("attempts_total:retry");
    wait_until("ten probes have failed", || {
        member.metric("attempts_total:retry") >= opened_with + 10.0
    });
    assert_eq!(member.metric("breaker_open"), 1.0);

    outage.cure();
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..500));
    assert_eq!(member.events("breaker_closed").len(), 1);
    assert_eq!(member.metric("breaker_open"), 0.0);
}

#[test]
fn a_stuck_partition_stays_within_the_buffer_and_leaves_room_for_the_other() {
    let cluster = Cluster::any(2);
    cluster.produce(0..4000, 2);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let (stuck, builder) = (fault.clone(), cluster.builder().max_buffered_records(400));
    let member = Member::failing(builder, &ledger, move |record| {
        record.partition() == 0 && stuck.lasts()
    });
    ledger.wait_for(2000);
    wait_until("only the stuck record is buffered", || {
        member.metric("buffered_records") == 1.0
    });

    fault.cure();
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..4000));
    ledger.assert_in_key_order();
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_lag_reaches_zero_across_the_gaps_of_transactions() {
    let cluster = Cluster::real(1);
    cluster.produce_with(&[("transactional.id", &cluster.group)], |producer| {
        producer.init_transactions(TIMEOUT).unwrap();
        for round in 0..4 {
            producer.begin_transaction().unwrap();
            (round * 10..round * 10 + 10)
                .for_each(|number| cluster.send(producer, number, number % 5, 0));
            producer.flush(TIMEOUT).unwrap();
            match round % 2 {
                0 => producer.commit_transaction(TIMEOUT).unwrap(),
                _ => producer.abort_transaction(TIMEOUT).unwrap(),
            }
        }
    });
    let ledger = Ledger::default();
    // Not by `attempt()`, which stands still while every call fails.
    let called = Ledger::default();
    let _member = Member::failing(cluster.builder(), &ledger, move |record| {
        let is_first_call = !called.numbers().contains(&number(record));
        called.note(record);
        is_first_call
    });
    wait_until("the commit is past the last marker", || {
        cluster.committed_offset(0) == Some(44)
    });
    assert_eq!(ledger.numbers(), all((0..10).chain(20..30)));
}

#[test]
fn a_small_buffer_that_drains_slowly_does_not_keep_the_thread_from_polling() {
    let cluster = Cluster::any(1);
    cluster.produce(0..150, 150);
    let mut config = cluster.config(Protocol::Consumer);
    config.set("max.poll.interval.ms", "2000");
    let builder = cluster
        .builder_with(config)
        .max_buffered_records(20)
        .concurrency(1);
    let member = Member::start(builder, async |_| {
        tokio::time::sleep(ms(25)).await;
        Ok(())
    });
    cluster.wait_for_no_lag();
    assert_eq!(member.metric("records_total:handled"), 150.0);
    assert_eq!(member.metric("rebalances_total:lost"), 0.0);
}

#[test]
fn healthy_keys_go_on_while_a_stuck_one_holds_most_of_the_room() {
    let cluster = Cluster::any(1);
    cluster.produce(0..70, 1);
    cluster.produce(1001..1100, 1000);
    let ledger = Ledger::default();
    let done = ledger.clone();
    let _member = Member::start(
        cluster.builder().max_buffered_records(200),
        async move |record| {
            if number(&record) < 70 {
                return Err("unavailable".into());
            }
            tokio::time::sleep(ms(200)).await;
            done.note(&record);
            Ok(())
        },
    );
    ledger.wait_for(99);
    assert_eq!(ledger.numbers(), all(1001..1100));
}
