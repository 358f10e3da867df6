//! The relay at its defaults, before services that refuse everything, refuse some records, or queue.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use common::kafka::lock;
use rdkafka::producer::{BaseRecord, DefaultProducerContext, ThreadedProducer};

use super::service::{Call, Service};
use super::{get, offsets, relay, rig_on, wait_for_dead_letters, wait_for_page};
use crate::rig::{Rig, WAIT, test_broker};
use crate::support::{Running, wait_until};

const CONCURRENCY: usize = 64;
const ALLOWANCE: usize = 3;
const THREE_RETRIES: (&str, &str) = ("KAFKA_NUMBER_RETRY", "3");
const DEAD_LETTERED: &str = r#"outcome="dead_lettered""#;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A relay that has joined its group, and a producer for its topic.
struct Bench {
    relay: Running,
    producer: ThreadedProducer<DefaultProducerContext>,
    rig: Rig,
}

impl Bench {
    async fn start(service: &Service, variables: &[(&str, &str)]) -> Self {
        let rig = rig_on(test_broker()).await;
        let mut command = relay(&rig, &service.url);
        command.env_remove("KAFKA_NUMBER_RETRY");
        command.env_remove("SERVICE_TIMEOUT_MS");
        let relay = Running::start(command.envs(variables.iter().copied()));
        relay.wait_for(&[r#""event":"assigned""#]);
        Self {
            relay,
            producer: rig.config.create().unwrap(),
            rig,
        }
    }

    fn produce(&self, keys: impl IntoIterator<Item = i64>) {
        for key in keys.into_iter().map(|key| key.to_string()) {
            let record = BaseRecord::to(&self.rig.topic).key(&key).payload("value");
            self.producer.send(record).unwrap();
        }
    }

    /// The sum of the series that have this in their name or labels.
    fn metric(&self, name: &str) -> f64 {
        let page = get(&self.rig, &self.relay, "/metrics");
        let page = page.strip_prefix("200 ").unwrap();
        let lines = page
            .lines()
            .filter(|line| !line.starts_with('#') && line.contains(name));
        let value = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap();
        lines.map(value).sum()
    }

    fn expect_it_to_hold(&self, status: u16) {
        let status = format!("HTTP {status}");
        (self.relay).wait_for(&["WARN", "records_held", &status, "CIRCUIT_BREAKER=false"]);
        wait_until("the metric shows held records", WAIT, || {
            self.metric("kafka_retry_held_records") > 0.0
        });
        println!("{status}: {} held", self.metric("kafka_retry_held_records"));
        assert_eq!(get(&self.rig, &self.relay, "/ready"), "200 ready\n");
    }

    /// Waits until so many records are finished, and returns those that were not delivered.
    async fn dead_letters_among(self, count: i64) -> BTreeSet<i64> {
        wait_until("all records are finished", WAIT, || {
            self.metric("kafka_retry_records_total") == count as f64
                && self.metric("kafka_retry_held_records") == 0.0
        });
        let dead = &(0..count).collect() - &offsets(&self.relay, "delivered");
        assert_eq!(self.metric(DEAD_LETTERED), dead.len() as f64);
        wait_for_dead_letters(&self.rig, &self.rig.topic, dead.len() as i64);
        self.rig.delete_topics().await;
        dead
    }
}

fn answer(is_refused: bool, status: u16) -> Response {
    let status = if is_refused { status } else { 200 };
    StatusCode::from_u16(status).unwrap().into_response()
}

/// From the call for that offset on, it refuses every call for a while.
async fn with_fault(status: u16, first_offset: i64, length: Duration) -> Service {
    let start = Arc::new(OnceLock::new());
    Service::start(move |call| {
        if call.offset() >= first_offset {
            start.get_or_init(|| call.at);
        }
        answer(start.get().is_some_and(|it| call.at < *it + length), status)
    })
    .await
}

fn calls_during(service: &Service, time: Range<Instant>) -> Vec<Call> {
    let mut calls = service.calls();
    calls.retain(|call| time.contains(&call.at));
    calls
}

async fn refuse_a_backlog_for_8_s(status: u16, first_offset: i64) {
    let service = with_fault(status, first_offset, secs(8)).await;
    let bench = Bench::start(&service, &[]).await;
    bench.produce(0..5000);
    bench.expect_it_to_hold(status);
    let dead = bench.dead_letters_among(5000).await;
    println!("{status} from {first_offset} on: {} dead", dead.len());
    assert!(dead.len() <= CONCURRENCY + ALLOWANCE, "{dead:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_short_fault_amid_a_backlog_costs_no_more_than_was_in_flight() {
    refuse_a_backlog_for_8_s(422, 1000).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute: make test-long"]
async fn long_a_short_fault_costs_no_more_with_another_status_or_from_the_first_call() {
    for (status, first_offset) in [(400, 0), (415, 1000), (422, 0)] {
        refuse_a_backlog_for_8_s(status, first_offset).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute: make test-long"]
async fn long_a_fault_on_a_quiet_topic_costs_three_records_at_most() {
    for status in [404, 500] {
        let service = with_fault(status, 0, secs(20)).await;
        let bench = Bench::start(&service, &[THREE_RETRIES]).await;
        for number in 0..20 {
            if number == 15 {
                bench.expect_it_to_hold(status);
            }
            bench.produce([number % 3]);
            sleep(secs(1));
        }
        let dead = bench.dead_letters_among(20).await;
        println!("{status}: {dead:?} dead");
        assert!(dead.len() <= ALLOWANCE, "{dead:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes two minutes: make test-long"]
async fn long_a_service_with_a_queue_is_kept_busy_and_gets_few_repeats() {
    // When each worker will have served its queue, the calls that have timed out included.
    let workers = Arc::new(Mutex::new([Instant::now(); 8]));
    let service = Service::start_slow(move |call| {
        let mut workers = lock(&workers);
        let worker = workers.iter_mut().min().unwrap();
        *worker = call.at.max(*worker) + secs(1);
        let done = tokio::time::sleep_until((*worker).into());
        async {
            done.await;
            ().into_response()
        }
    })
    .await;
    let bench = Bench::start(&service, &[]).await;
    bench.produce(0..2000);
    sleep(secs(30));
    let (start, before) = (Instant::now(), offsets(&bench.relay, "delivered").len());
    let called_before = BTreeSet::from_iter(service.calls().iter().map(Call::offset));
    sleep(secs(60));
    let delivered = offsets(&bench.relay, "delivered").len() - before;
    let share = delivered as f64 / (8.0 * start.elapsed().as_secs_f64());
    let calls = calls_during(&service, start..Instant::now());
    let first_calls = &BTreeSet::from_iter(calls.iter().map(Call::offset)) - &called_before;
    let (repeats, calls) = (calls.len() - first_calls.len(), calls.len());
    println!(
        "{before} delivered in 30 s, then {share:.2} of the capacity; {repeats} of {calls} repeat"
    );
    assert!(share >= 0.85 && repeats * 20 <= calls);
    assert_eq!(bench.metric(DEAD_LETTERED), 0.0);
    bench.rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes two minutes: make test-long"]
async fn long_records_that_always_fail_get_a_small_share_of_the_calls() {
    let is_bad = |offset: i64| offset < 15_000 && offset % 5 == 0;
    let long_failed = Arc::new(Mutex::new(BTreeSet::new()));
    let noted = Arc::clone(&long_failed);
    let service = Service::start(move |call| {
        if call.header("kafka-attempt") == Some("10") {
            lock(&noted).insert(call.offset());
        }
        answer(is_bad(call.offset()), 500)
    })
    .await;
    let bench = Bench::start(&service, &[]).await;
    bench.produce(0..15_000);
    let (began, mut produced) = (Instant::now(), 15_000);
    let mut go_on_until = |what, holds: &dyn Fn() -> bool| {
        wait_until(what, secs(300), || {
            bench.produce(produced..produced + 5);
            produced += 5;
            holds()
        });
    };
    go_on_until("each has had ten attempts", &|| {
        lock(&long_failed).len() == 3000
    });
    let start = Instant::now();
    go_on_until("30 s have passed", &|| start.elapsed() > secs(30));
    let calls = calls_during(&service, start..start + secs(30));
    let bad = calls.iter().filter(|call| is_bad(call.offset())).count();
    let calls = calls.len();
    println!(
        "after {:?}, {bad} of {calls} calls in 30 s fail",
        start - began
    );
    // The bound of the library's generated services.
    assert!((1..=calls * 15 / 100 + 6 * 30).contains(&bad));
    let healthy = BTreeSet::from_iter((0..produced).filter(|offset| !is_bad(*offset)));
    wait_until("the healthy ones are delivered", WAIT, || {
        offsets(&bench.relay, "delivered") == healthy
    });
    assert_eq!(bench.metric(DEAD_LETTERED), 0.0);
    bench.rig.delete_topics().await;
}

/// Healthy records follow at about 20 a second. Returns the longest wait of one.
async fn wait_behind_a_thousand_bad(status: u16, variables: &[(&str, &str)]) -> Duration {
    let service = Service::start(move |call| answer(call.offset() < 1000, status)).await;
    let bench = Bench::start(&service, variables).await;
    bench.produce(0..1000);
    let (start, mut produced_at) = (Instant::now(), Vec::new());
    wait_until("the bad records are dead-lettered", WAIT, || {
        produced_at.push(Instant::now());
        bench.produce([999 + produced_at.len() as i64]);
        bench.metric(DEAD_LETTERED) >= 1000.0
    });
    let took = start.elapsed();
    let dead = (bench.dead_letters_among(1000 + produced_at.len() as i64)).await;
    assert_eq!(dead, (0..1000).collect());
    let calls = service.calls();
    let healthy = calls.iter().filter(|call| call.offset() >= 1000);
    let waits = healthy.map(|call| call.at - produced_at[call.offset() as usize - 1000]);
    let longest = waits.max().unwrap();
    println!(
        "{status}: all dead after {took:?} and {} calls; the others waited up to {longest:?}",
        calls.len()
    );
    longest
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_thousand_bad_records_go_and_the_healthy_ones_behind_them_pass() {
    wait_behind_a_thousand_bad(422, &[]).await;
    wait_behind_a_thousand_bad(500, &[THREE_RETRIES]).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs an idle machine: make test-long"]
async fn long_healthy_records_wait_5_s_at_most_behind_a_thousand_bad_ones() {
    assert!(wait_behind_a_thousand_bad(422, &[]).await <= secs(5));
    assert!(wait_behind_a_thousand_bad(500, &[THREE_RETRIES]).await <= secs(5));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_of_bad_records_under_one_key_is_held_unless_the_breaker_is_off() {
    let service = Service::start(|_| answer(true, 422)).await;
    let held = Bench::start(&service, &[]).await;
    held.produce([0; 100]);
    held.expect_it_to_hold(422);
    wait_for_dead_letters(&held.rig, &held.rig.topic, ALLOWANCE as i64);
    held.rig.delete_topics().await;

    let let_go = Bench::start(&service, &[("CIRCUIT_BREAKER", "false")]).await;
    let_go.produce([0; 100]);
    assert_eq!(let_go.dead_letters_among(100).await, (0..100).collect());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_login_gives_up_nothing_with_the_breaker_on_or_off() {
    for breaker in ["true", "false"] {
        let service = with_fault(401, 10, secs(5)).await;
        let variables = [("CIRCUIT_BREAKER", breaker), ("KAFKA_NUMBER_RETRY", "0")];
        let bench = Bench::start(&service, &variables).await;
        bench.produce(0..200);
        wait_for_page(&bench.rig, &bench.relay, "/metrics", r#"{cause="401"}"#);
        assert_eq!(bench.dead_letters_among(200).await, [].into());
    }
}
