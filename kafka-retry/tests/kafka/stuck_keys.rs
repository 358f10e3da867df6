//! A stuck key's records wait in the log: they hold nothing up, and all come in order after the cure.

use std::collections::HashSet;
use std::process::Command;

use crate::support::{
    Cluster, Deliveries, Fault, Ledger, Member, Process, Protocol, all, child, field, for_each, ms,
    number, wait_until,
};

/// Every third record has the key 0, and the others share a thousand keys.
fn every_third_is_key_0(number: usize) -> usize {
    if number.is_multiple_of(3) {
        0
    } else {
        1 + number % 1000
    }
}

fn one_stuck_key(member: impl Fn() -> Command, records: usize, size: usize) {
    let (cluster, deliveries) = (Cluster::real(1), Deliveries::new());
    let start = |stuck_keys| {
        Process::start(
            member(),
            &cluster,
            Protocol::Consumer,
            stuck_keys,
            &deliveries,
        )
    };
    let healthy = |end: usize| (0..end).filter(|number| !number.is_multiple_of(3));
    cluster.produce_padded(0..records, size, every_third_is_key_0);

    let first = start(1);
    deliveries.wait_for_distinct(healthy(records).count());
    #[cfg(target_os = "linux")]
    {
        let peak = first.peak_mb();
        println!("a stuck key among {records} records of {size} B: peak {peak} MB");
        assert!(peak < 100);
    }
    first.stop();
    assert_eq!(cluster.committed_offset(0), Some(0));

    let (second, end) = (start(1), records + 300);
    cluster.produce_padded(records..end, size, every_third_is_key_0);
    deliveries.wait_for_distinct(healthy(end).count());
    second.stop();
    assert_eq!(deliveries.assert_complete_in_key_order(healthy(end)), 0);

    let cured = start(0);
    cluster.wait_for_no_lag();
    cured.stop();
    assert_eq!(deliveries.assert_complete_in_key_order(0..end), 0);
    assert_eq!(cluster.committed(0), Some((end as i64, String::new())));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_stuck_key_larger_than_the_buffer_holds_nothing_up_and_repeats_nothing() {
    if child::is_child() {
        return child::consume(|builder| builder, async || Ok(()));
    }
    let member = || {
        Process::rerun(
            real_kafka_a_stuck_key_larger_than_the_buffer_holds_nothing_up_and_repeats_nothing,
        )
    };
    one_stuck_key(member, 30_000, 4000);
    one_stuck_key(member, 60_000, 1000);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_many_stuck_keys_outlast_a_rebalance_and_a_crash() {
    const KEYS: usize = 500;
    const STUCK_KEYS: usize = 100;
    if child::is_child() {
        // The stuck keys' records are several times what the buffer holds.
        let call = async || {
            tokio::time::sleep(ms(2)).await;
            Ok(())
        };
        return child::consume(
            |builder| builder.max_buffered_records(1000).commit_interval(ms(200)),
            call,
        );
    }
    for_each(Protocol::ALL, |protocol| {
        let (cluster, deliveries) = (Cluster::real(4), Deliveries::new());
        let join = |stuck_keys| {
            let command =
                Process::rerun(real_kafka_many_stuck_keys_outlast_a_rebalance_and_a_crash);
            let member = Process::start(command, &cluster, protocol, stuck_keys, &deliveries);
            member.wait_for_event("assigned");
            member
        };
        let healthy = |end: usize| (0..end).filter(|number| number % KEYS >= STUCK_KEYS);

        let first = join(STUCK_KEYS);
        cluster.produce(0..15_000, KEYS);
        deliveries.wait_for_distinct(healthy(15_000).count());
        let second = join(STUCK_KEYS);
        cluster.produce(15_000..20_000, KEYS);
        deliveries.wait_for_distinct(healthy(20_000).count());
        assert_eq!(
            deliveries.assert_complete_in_key_order(healthy(20_000)),
            0,
            "{protocol:?}"
        );

        cluster.produce(20_000..25_000, KEYS);
        first.crash();
        deliveries.wait_for_distinct(healthy(25_000).count());
        let repeats = deliveries.assert_complete_in_key_order(healthy(25_000));
        second.stop();

        // One member stops and the next crashes, each in the middle of catching up.
        let mut cured = join(0);
        deliveries.wait_for_distinct(healthy(25_000).count() + 500);
        cured.stop();
        cured = join(0);
        deliveries.wait_for_distinct(healthy(25_000).count() + 2500);
        cured.crash();
        cured = join(0);
        cluster.wait_for_no_lag();
        cured.stop();
        let all_repeats = deliveries.assert_complete_in_key_order(0..25_000);
        // The last crash may repeat the stuck keys' records, but none that was long committed.
        assert!(all_repeats - repeats <= 5000, "{protocol:?}: {all_repeats}");
    });
}

/// Retention deletes the log up to offset 2000 while key 0 waits there.
fn expire_waiting_records(restarts: bool) {
    let cluster = Cluster::real(1);
    cluster.produce_padded(0..3000, 0, every_third_is_key_0);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let start = || {
        let fault = fault.clone();
        let builder = cluster.builder().max_buffered_records(200);
        Member::failing(builder, &ledger, move |record| {
            number(record).is_multiple_of(3) && fault.lasts()
        })
    };
    let mut member = start();
    ledger.wait_for(2000);
    if restarts {
        member.stop();
    }
    cluster.delete_records_before(2000);
    fault.cure();
    if restarts {
        member = start();
    }
    cluster.wait_for_no_lag();

    let expired = member.events("records_expired");
    let offset = |line: &str, name| field(line, name).parse::<usize>().unwrap();
    let is_reported = |number: usize| {
        expired
            .iter()
            .any(|line| (offset(line, "from")..=offset(line, "to")).contains(&number))
    };
    for line in &expired {
        assert_eq!(
            (field(line, "topic"), field(line, "partition")),
            (&*cluster.topic, "0")
        );
        assert!(line.contains("WARN") || line.contains("ERROR"), "{line}");
        assert!(offset(line, "to") < 2000, "{line}");
    }
    let delivered: HashSet<usize> = ledger.numbers().into_iter().collect();
    let lost = all((0..3000).filter(|number| !delivered.contains(number)));
    assert!(!lost.is_empty());
    for number in lost {
        assert!(
            number.is_multiple_of(3) && number < 2000,
            "{number} is still in the log"
        );
        assert!(is_reported(number), "{number} is not in {expired:?}");
    }
    ledger.assert_in_key_order();
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_records_that_expire_while_they_wait_are_reported_and_the_key_goes_on() {
    expire_waiting_records(false);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_records_that_expire_between_two_owners_are_reported_and_nothing_is_repeated() {
    expire_waiting_records(true);
}

#[test]
fn commit_metadata_is_kr2_only_while_records_are_left_in_the_log() {
    let cluster = Cluster::any(1);
    cluster.produce_padded(0..3000, 0, every_third_is_key_0);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let (stuck, builder) = (fault.clone(), cluster.builder().max_buffered_records(200));
    // Record 2999, the last of its key, stays unfinished. This one is finished beyond it.
    cluster.produce(3001..3002, 5000);
    let _member = Member::failing(builder, &ledger, move |record| {
        number(record) == 2999 || (number(record).is_multiple_of(3) && stuck.lasts())
    });
    let wait_for_commit = |offset: i64, version: &str| {
        wait_until(&format!("{offset} is committed with {version}"), || {
            cluster
                .committed(0)
                .is_some_and(|(at, metadata)| at == offset && metadata.starts_with(version))
        });
    };
    ledger.wait_for(2000);
    wait_for_commit(0, "kr2:");
    fault.cure();
    wait_for_commit(2999, "kr1:");
}

#[test]
fn failing_records_that_outgrow_the_buffer_hold_nothing_up() {
    let cluster = Cluster::any(1);
    cluster.produce(0..200, 200);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let stuck = fault.clone();
    let builder = cluster
        .builder()
        .max_buffered_records(20)
        .circuit_breaker(false);
    let _member = Member::failing(builder, &ledger, move |record| {
        number(record) < 40 && stuck.lasts()
    });
    ledger.wait_for(160);
    assert_eq!(ledger.numbers(), all(40..200));
    fault.cure();
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..200));
}

#[test]
fn a_slow_key_that_fills_the_buffer_is_named() {
    let cluster = Cluster::any(1);
    cluster.produce(0..200, 1);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let (done, slow) = (ledger.clone(), fault.clone());
    let member = Member::start(
        cluster.builder().max_buffered_records(20),
        async move |record| {
            if slow.lasts() {
                tokio::time::sleep(ms(2000)).await;
            }
            done.note(&record);
            Ok(())
        },
    );
    let warning = member.wait_for_event("buffer_full");
    assert!(warning.contains("WARN"), "{warning}");
    assert_eq!(
        (field(&warning, "topic"), field(&warning, "partition")),
        (&*cluster.topic, "0")
    );
    let key: usize = field(&warning, "key").parse().unwrap();
    assert_eq!(key, 0);
    let gauge = format!("buffer_held_by:{}:0:{key}", cluster.topic);
    wait_until("the metric names the key too", || {
        member.metric(&gauge) == 1.0
    });

    fault.cure();
    cluster.wait_for_no_lag();
    wait_until("the metric is back at 0", || member.metric(&gauge) == 0.0);
    assert_eq!(ledger.numbers(), all(0..200));
}
