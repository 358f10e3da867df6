//! However many records fail, the healthy ones flow, and a clean stop repeats nothing.

pub(crate) mod bench;
mod link;

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant, SystemTime};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};

use self::bench::{
    Bench, LONG_WAIT, failing, healthy, is_failing, peak_megabytes, scattered, stop,
};
use self::link::Link;
use crate::rig::{WAIT, commit, real_broker};
use crate::support::{PrivateKafka, Running, wait_until};

const CONCURRENCY: usize = 64;
const MOST_MEGABYTES: usize = 150;
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const BACKLOG: &str = "kafka_retry_backlog_records";
pub(crate) const UNSAVED: &str = "kafka_retry_unsaved_records";

fn one_stuck_record_and(healthy_ones: u64) -> impl Iterator<Item = String> {
    [failing(0)]
        .into_iter()
        .chain((0..healthy_ones).map(healthy))
}

/// Also returns the time from the start of the process to that record's call.
fn restart_with_a_new_record(bench: &mut Bench, relay: &mut Command) -> (Running, Duration) {
    bench.produce([healthy(0)]);
    let (started, new) = (Instant::now(), bench.keys.len() - 1);
    let relay = Running::start(relay);
    wait_until("the new record is called", LONG_WAIT, || {
        bench.service().called.contains(&new)
    });
    println!("the new record waited {:.1?}", started.elapsed());
    (relay, started.elapsed())
}

/// Returns whether that took the progress topic.
fn flows_and_repeats_nothing(keys: impl Iterator<Item = String>, size: fn(&str) -> usize) -> bool {
    let mut bench = Bench::new(&real_broker(), &[]);
    bench.produce_with(keys, size, None);
    let relay = bench.start();
    bench.wait_until_delivered();
    assert!(peak_megabytes(&relay) < MOST_MEGABYTES);
    stop(relay);
    let mut command = bench.relay();
    let (relay, waited) = restart_with_a_new_record(&mut bench, &mut command);
    bench.produce((0..1000).map(healthy));
    bench.wait_until_delivered();
    assert_eq!(bench.take_repeats(), 0);
    bench.service().is_cured = true;
    bench.wait_until_delivered();
    assert!(peak_megabytes(&relay) < MOST_MEGABYTES);
    let has_progress_topic = bench.has_progress_topic();
    bench.finish(relay);
    assert!(waited <= LONGEST_WAIT, "the new record waited {waited:?}");
    has_progress_topic
}

#[test]
#[ignore = "is timed, and so runs alone: make test-long-rust"]
fn long_large_failing_records_stop_no_partition_and_need_no_topic() {
    let size = |key: &str| if is_failing(key) { 900_000 } else { 100 };
    assert!(!flows_and_repeats_nothing(scattered(3020, 151), size));
}

#[test]
#[ignore = "takes minutes, and 2 GB of disk: make test-long-rust"]
fn long_one_in_a_hundred_records_of_10_kb_fails() {
    flows_and_repeats_nothing(scattered(200_000, 100), |_| 10_000);
}

#[test]
#[ignore = "takes minutes: make test-long-rust"]
fn long_one_in_a_hundred_of_300_000_records_fails() {
    assert!(flows_and_repeats_nothing(scattered(300_000, 100), |_| 100));
}

#[test]
#[ignore = "takes minutes: make test-long-rust"]
fn long_100_000_records_of_a_partition_fail() {
    assert!(flows_and_repeats_nothing(scattered(200_000, 2), |_| 100));
}

fn offsets_in_log(bench: &Bench) -> BTreeSet<usize> {
    let mut config = bench.config.clone();
    config
        .set("group.id", "reader")
        .set("enable.auto.commit", "false");
    let reader: BaseConsumer = config.set("enable.partition.eof", "true").create().unwrap();
    let mut list = TopicPartitionList::new();
    (list.add_partition_offset(&bench.topic, 0, Offset::Beginning)).unwrap();
    reader.assign(&list).unwrap();
    let next = || match reader.poll(WAIT).unwrap() {
        Err(KafkaError::PartitionEOF(_)) => None,
        record => Some(record.unwrap().offset() as usize),
    };
    std::iter::from_fn(next).collect()
}

#[test]
#[ignore = "waits for compaction: make test-long-rust"]
fn long_compaction_of_1500_stuck_keys_repeats_nothing() {
    let settings = [
        ("cleanup.policy", "compact"),
        ("segment.ms", "3600000"),
        ("min.cleanable.dirty.ratio", "0"),
    ];
    let mut bench = Bench::new(&real_broker(), &settings);
    let stuck_or_own = |(index, key): (usize, String)| match is_failing(&key) {
        true => failing(index as u64 / 11 % 1500),
        false => format!("own-{index}"),
    };
    // The segment is closed, and so can be compacted, once a record is an hour newer than these.
    let earlier = SystemTime::UNIX_EPOCH.elapsed().unwrap() - Duration::from_secs(7200);
    let keys = scattered(33_000, 11).enumerate().map(stuck_or_own);
    bench.produce_with(keys, |_| 100, Some(earlier.as_millis() as i64));
    let relay = bench.start();
    bench.wait_until_delivered();
    stop(relay);

    bench.produce(["closes-the-segment".to_owned()]);
    wait_until("each stuck key has lost its first record", WAIT, || {
        offsets_in_log(&bench).len() == 33_001 - 1500
    });
    for removed in &(0..bench.keys.len()).collect() - &offsets_in_log(&bench) {
        bench.keys[removed] = None;
    }
    let relay = bench.restart(&mut bench.relay());
    bench.finish(relay);
}

#[test]
#[ignore = "starts a broker, and waits out an outage: make test-long-rust"]
fn long_an_owner_waits_for_a_commit_that_is_out_of_reach() {
    let link = Link::start(Duration::ZERO, Some(Duration::from_secs(12)));
    let mut bench = Bench::new(&link.kafka.address(), &[]);
    bench.produce(one_stuck_record_and(19_999));
    let relay = bench.start();
    bench.wait_until_delivered();
    stop(relay);
    let relay = bench.restart(bench.relay().env("KAFKA_BOOTSTRAP_SERVER", &link.address));
    assert!(link.state.has_broken.load(SeqCst));
    relay.wait_for(&["progress_awaited"]);
    bench.finish(relay);
}

#[test]
#[ignore = "starts a broker, and waits out an outage: make test-long-rust"]
fn long_an_outage_beyond_the_session_repeats_only_the_calls_in_flight() {
    let kafka = PrivateKafka::start();
    let mut bench = Bench::new(&kafka.address(), &[]);
    bench.service().latency = Duration::from_millis(50);
    bench.produce((0..80_000).map(healthy));
    let relay = bench.start();
    wait_until("it is under way", WAIT, || {
        bench.service().accepted.len() > 5000
    });
    kafka.run("stop");
    std::thread::sleep(Duration::from_secs(55));
    relay.wait_for(&["commits_overdue"]);
    println!(
        "{} accepted by the outage's end",
        bench.service().accepted.len()
    );
    bench.service().latency = Duration::ZERO;
    kafka.run("start");
    bench.wait_until_delivered();
    stop(relay);
    assert!(bench.take_repeats() <= CONCURRENCY);
}

#[test]
#[ignore = "starts a broker: make test-long-rust"]
fn long_a_restart_far_from_the_broker_fetches_no_finished_work() {
    let link = Link::start(Duration::from_millis(50), None);
    let mut bench = Bench::new(&link.kafka.address(), &[]);
    bench.produce_with(one_stuck_record_and(20_000), |_| 5000, None);
    let relay = bench.start();
    bench.wait_until_delivered();
    stop(relay);

    let mut command = bench.relay();
    command.env("KAFKA_BOOTSTRAP_SERVER", &link.address);
    let (relay, waited) = restart_with_a_new_record(&mut bench, &mut command);
    let bytes = link.state.bytes_from_broker.load(SeqCst);
    println!("{bytes} bytes came from the broker");
    assert!(bytes < 10_000_000 && waited <= LONGEST_WAIT);
    bench.finish(relay);
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_the_backlog_is_what_is_unread_or_untried() {
    let mut bench = Bench::new(&real_broker(), &[]);
    bench.produce(one_stuck_record_and(3000));
    let relay = bench.start();
    let wait_for_backlog = |bench: &Bench| {
        wait_until("the backlog is what had no call", WAIT, || {
            let uncalled = bench.keys.len() - bench.service().called.len();
            bench.metric(&relay, BACKLOG) == Some(uncalled)
        });
    };
    bench.wait_until_delivered();
    wait_for_backlog(&bench);

    // More than the buffer holds, so that the later records come while nothing is fetched.
    bench.service().latency = Duration::from_secs(3);
    for count in [5000, 2000] {
        bench.produce_with((0..count).map(healthy), |_| 10_000, None);
        wait_for_backlog(&bench);
        println!("a backlog of {:?}", bench.metric(&relay, BACKLOG));
        assert!(bench.metric(&relay, BACKLOG) > Some(4000));
    }
    bench.service().latency = Duration::ZERO;
    bench.wait_until_delivered();
    wait_for_backlog(&bench);
    bench.finish(relay);
}

/// More scattered failures than a commit's metadata can list.
pub(crate) fn too_many_failures() -> impl Iterator<Item = String> {
    scattered(24_000, 4)
}

fn with_progress_in_the_topic() -> (Bench, Running) {
    let mut bench = Bench::new(&real_broker(), &[]);
    bench.produce(too_many_failures());
    let relay = bench.start();
    bench.wait_until_delivered();
    relay.wait_for(&["topic_created", &bench.progress_topic]);
    wait_until("all is saved", WAIT, || {
        bench.metric(&relay, UNSAVED) == Some(0)
    });
    (bench, relay)
}

#[test]
#[ignore = "takes a minute: make test-long-rust"]
fn long_a_reset_of_the_offsets_voids_the_progress() {
    let (mut bench, relay) = with_progress_in_the_topic();
    stop(relay);
    let finished = bench.service().accepted.len();
    // The very offset that is committed, as the first record is stuck.
    commit(&bench.config, &bench.topic, &bench.topic, 1, 0);
    let relay = bench.restart(&mut bench.relay());
    assert_eq!(bench.take_repeats(), finished);
    bench.finish(relay);
}

#[test]
#[ignore = "takes a minute: make test-long-rust"]
fn long_a_deleted_progress_topic_is_created_again_or_its_loss_is_told() {
    let (mut bench, relay) = with_progress_in_the_topic();
    bench.delete(&bench.progress_topic);
    bench.produce((0..1000).map(healthy));
    bench.wait_until_delivered();
    wait_until("it is created again, and all is saved", WAIT, || {
        relay.lines_with("topic_created").len() == 2 && bench.metric(&relay, UNSAVED) == Some(0)
    });
    stop(relay);
    stop(bench.restart(&mut bench.relay()));
    assert_eq!(bench.take_repeats(), 0);

    bench.delete(&bench.progress_topic);
    let finished = bench.service().accepted.len();
    let relay = bench.restart(&mut bench.relay());
    relay.wait_for(&["metadata_ignored", &bench.progress_topic, "does not exist"]);
    assert_eq!(bench.take_repeats(), finished);
    bench.finish(relay);
}
