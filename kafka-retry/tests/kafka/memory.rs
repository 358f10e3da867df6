//! With the service down, a process with the default settings stays small whatever the backlog.
#![cfg(target_os = "linux")]

use std::process::Command;

use kafka_retry::Consumer;
use rdkafka::ClientConfig;
use rdkafka::producer::BaseRecord;

use crate::support::{Cluster, Member, ms, wait_until};

const TEST: &str = "memory::long_the_peak_stays_under_100_mb_whatever_the_backlog";
const PARTITIONS: i32 = 12;

/// A peak belongs to a process, so this test starts itself again for each measurement.
#[test]
#[ignore = "needs a real broker and 4 GB of disk: make test-long"]
fn long_the_peak_stays_under_100_mb_whatever_the_backlog() {
    if let Ok(topic) = std::env::var("MEASURED_TOPIC") {
        return consume_during_an_outage(&topic);
    }
    let cluster = Cluster::real(PARTITIONS);
    let small = add_backlog_and_measure(&cluster, 300, 1000);
    let large = add_backlog_and_measure(&cluster, 2700, 1000);
    drop(cluster);
    let others = [20, 100, 500_000]
        .map(|size| add_backlog_and_measure(&Cluster::real(PARTITIONS), size.min(300), size));
    println!(
        "peak MB: 1 kB records {small} (300 MB) and {large} (3 GB); 20 B, 100 B, 500 kB: {others:?}"
    );
    assert!(
        others
            .iter()
            .chain([&small, &large])
            .all(|peak| *peak < 100)
    );
    assert!(large < small + 15);
}

fn add_backlog_and_measure(cluster: &Cluster, megabytes: usize, record_size: usize) -> usize {
    let value = vec![b'x'; record_size];
    let settings = [("queue.buffering.max.kbytes", "65536"), ("linger.ms", "50")];
    cluster.produce_with(&settings, |producer| {
        for number in 0..megabytes * 1_000_000 / record_size {
            let key = (number % 6000).to_string();
            let record = || BaseRecord::to(&cluster.topic).key(&key).payload(&value);
            while producer
                .send(record().partition(number as i32 % PARTITIONS))
                .is_err()
            {
                producer.poll(ms(5));
            }
        }
    });
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args([TEST, "--exact", "--ignored", "--nocapture"])
        .env("MEASURED_TOPIC", &cluster.topic);
    let output = child.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let peak = stdout
        .split_once("VmHWM:")
        .unwrap_or_else(|| panic!("{output:?}"))
        .1;
    peak.split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        * 1024
        / 1_000_000
}

fn consume_during_an_outage(topic: &str) {
    let mut config = ClientConfig::new();
    config.set(
        "bootstrap.servers",
        std::env::var("TEST_BOOTSTRAP_SERVER").unwrap(),
    );
    config.set("group.id", format!("{topic}-{}", std::process::id()));
    // The breaker would leave most records in their batches. Without it each is copied to wait in
    // its key's queue, which takes more memory.
    let builder = Consumer::builder(config, [topic]).circuit_breaker(false);
    let member = Member::run(async |stopped| {
        let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
        builder
            .build(async |_| Err("down".into()))?
            .run(stopped)
            .await
    });
    wait_until("half of the buffer is full", || {
        member.metric("buffered_records") >= 50_000.0
            || member.metric("buffered_bytes") >= f64::from(16 << 20)
    });
    // A consumer without a bound would read hundreds of megabytes more in this time.
    std::thread::sleep(ms(5000));
    println!("{}", std::fs::read_to_string("/proc/self/status").unwrap());
}
