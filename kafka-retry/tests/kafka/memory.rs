//! A process with the default buffer stays small, whatever waits for it. The peak comes from `/proc`.
#![cfg(target_os = "linux")]

use std::process::Command;

use kafka_retry::Failure;

use crate::support::{Cluster, Deliveries, Process, Protocol, child, ms};

struct Backlog {
    partitions: i32,
    megabytes: usize,
    record_size: usize,
    compression: &'static str,
}

impl Backlog {
    fn of(partitions: i32, megabytes: usize, record_size: usize) -> Self {
        Self {
            partitions,
            megabytes,
            record_size,
            compression: "none",
        }
    }

    fn zstd(megabytes: usize) -> Self {
        Self {
            compression: "zstd",
            ..Self::of(12, megabytes, 1000)
        }
    }

    /// The peak of a member that meets this backlog and finishes none of it.
    fn peak_mb(&self, member: Command, seconds: u64) -> usize {
        let cluster = Cluster::real(self.partitions);
        let settings = [
            ("compression.type", self.compression),
            ("linger.ms", "100"),
            ("message.max.bytes", "1048576"),
        ];
        cluster.produce_with(&settings, |producer| {
            for number in 0..self.megabytes * 1_000_000 / self.record_size {
                cluster.send(producer, number, number % 6000, self.record_size);
            }
        });
        let deliveries = Deliveries::new();
        let member = Process::start(member, &cluster, Protocol::Consumer, 0, &deliveries);
        member.wait_for_event("attempt_failed");
        // A consumer without a bound would read hundreds of megabytes in this time.
        std::thread::sleep(ms(seconds * 1000));
        let peak = member.peak_mb();
        member.stop();
        let Self {
            partitions,
            megabytes,
            record_size,
            compression,
        } = self;
        println!(
            "{megabytes} MB in records of {record_size} B on {partitions} partitions, compression {compression}: peak {peak} MB"
        );
        peak
    }
}

fn consume_during_an_outage() {
    child::consume(
        |builder| builder,
        async || Err(Failure::unavailable("down")),
    );
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_an_outage_with_a_compressed_backlog_stays_under_150_mb() {
    if child::is_child() {
        return consume_during_an_outage();
    }
    let member = Process::rerun(real_kafka_an_outage_with_a_compressed_backlog_stays_under_150_mb);
    // Each partition has its turn in this time.
    assert!(Backlog::zstd(400).peak_mb(member, 13) < 150);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_an_outage_with_large_records_on_many_partitions_stays_under_150_mb() {
    if child::is_child() {
        return consume_during_an_outage();
    }
    let member = Process::rerun(
        real_kafka_an_outage_with_large_records_on_many_partitions_stays_under_150_mb,
    );
    assert!(Backlog::of(200, 200, 1_000_000).peak_mb(member, 4) < 150);
}

#[test]
#[ignore = "needs a real broker and 1 GB of disk: make test-long"]
fn long_an_outage_stays_under_150_mb_with_compressed_or_large_records() {
    if child::is_child() {
        return consume_during_an_outage();
    }
    let member =
        || Process::rerun(long_an_outage_stays_under_150_mb_with_compressed_or_large_records);
    let backlogs = [Backlog::zstd(800), Backlog::of(300, 900, 1_000_000)];
    let peaks = backlogs.map(|backlog| backlog.peak_mb(member(), 20));
    assert!(peaks[0] < 100 && peaks[1] < 150);
}

/// Without the breaker every record is tried and waits for a retry, which takes the most memory.
#[test]
#[ignore = "needs a real broker and 4 GB of disk: make test-long"]
fn long_the_peak_stays_under_100_mb_whatever_the_backlog() {
    if child::is_child() {
        return child::consume(
            |builder| builder.circuit_breaker(false),
            async || Err("down".into()),
        );
    }
    let member = || Process::rerun(long_the_peak_stays_under_100_mb_whatever_the_backlog);
    let backlogs = [
        (300, 1000),
        (3000, 1000),
        (20, 20),
        (100, 100),
        (300, 500_000),
    ];
    let peaks =
        backlogs.map(|(megabytes, size)| Backlog::of(12, megabytes, size).peak_mb(member(), 8));
    assert!(peaks.iter().all(|peak| *peak < 100));
    assert!(peaks[1] < peaks[0] + 15);
}
