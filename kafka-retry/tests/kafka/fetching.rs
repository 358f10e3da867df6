//! With a backlog on many partitions, each gets its turn, and little is fetched twice.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::support::{Cluster, Member, Protocol, ms, wait_until};

const RECORD_SIZE: usize = 1000;
/// What 64 workers handle in 30 s. Counting them, and not the time, lets a slow machine pass.
const HANDLED: f64 = 38_000.0;

/// What the member's clients have received, by the last statistics of each.
fn received_bytes(member: &Member) -> f64 {
    let value = |json: &str, name: &str| {
        let (_, rest) = json.split_once(&format!("\"{name}\":")).unwrap();
        rest.split([',', '}']).next().unwrap().trim().to_owned()
    };
    let statistics = member.events("client_stats");
    let by_client: HashMap<String, f64> = statistics
        .iter()
        .map(|json| {
            (
                value(json, "name"),
                value(json, "rx_bytes").parse().unwrap(),
            )
        })
        .collect();
    by_client.values().sum()
}

/// Works on a backlog with 50 ms calls until `HANDLED` records are done. Asserts that every
/// partition had a call by then, and returns how long that took.
///
/// A broker sends a producer's batch whole, and at most 70 MB are handled or held by then. So both
/// can hold only if one batch of each partition comes to less than about 100 MB.
fn work_on_a_backlog(partitions: i32, records: usize, batch_size: &str) -> Duration {
    let cluster = Cluster::real(partitions);
    cluster.produce_with(&[("batch.size", batch_size)], |producer| {
        (0..records).for_each(|number| cluster.send(producer, number, number % 6000, RECORD_SIZE));
    });
    let mut config = cluster.config(Protocol::Cooperative);
    config.set("statistics.interval.ms", "1000");
    let first_calls = Arc::new(Mutex::new(HashMap::new()));
    let (began, calls) = (Instant::now(), Arc::clone(&first_calls));
    let builder = cluster.builder_with(config).commit_interval(ms(1000));
    let member = Member::start(builder, async move |record| {
        calls
            .lock()
            .unwrap()
            .entry(record.partition())
            .or_insert(began.elapsed());
        tokio::time::sleep(ms(50)).await;
        Ok(())
    });
    wait_until("enough records are handled", || {
        member.metric("records_total:handled") >= HANDLED
    });
    let first_calls = first_calls.lock().unwrap().clone();
    let statistics = member.events("client_stats").len();
    wait_until("there are new statistics", || {
        member.events("client_stats").len() > statistics
    });

    let used = member.metric("records_total:handled") * RECORD_SIZE as f64
        + member.metric("buffered_bytes");
    let (ratio, slowest) = (
        received_bytes(&member) / used,
        *first_calls.values().max().unwrap(),
    );
    println!(
        "{partitions} partitions: {} had a call, the last after {slowest:.1?}; fetched {ratio:.2} times what is handled or held",
        first_calls.len()
    );
    assert_eq!(
        first_calls.into_keys().collect::<HashSet<i32>>(),
        (0..partitions).collect()
    );
    // Less than all that was used would mean that the statistics miss a client.
    assert!((0.9..=2.0).contains(&ratio));
    slowest
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_each_of_many_partitions_gets_a_call_and_little_is_fetched_twice() {
    work_on_a_backlog(200, 200_000, "300000");
}

#[test]
#[ignore = "needs a real broker and 1 GB of disk: make test-long"]
fn long_each_of_500_partitions_gets_a_call_within_30_s_and_little_is_fetched_twice() {
    for (partitions, batch_size) in [
        (12, "1000000"),
        (100, "700000"),
        (500, "16384"),
        (500, "150000"),
    ] {
        assert!(work_on_a_backlog(partitions, 600_000, batch_size) < ms(30_000));
    }
}
