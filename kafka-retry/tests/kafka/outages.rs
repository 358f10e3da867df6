//! An outage gives nothing up, and bad records are not taken for one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kafka_retry::{Failure, Record};
use tokio::net::{TcpSocket, TcpStream};

use crate::support::{Cluster, Fault, Ledger, Member, TIMEOUT, all, ms, number, wait_until};

/// Sends each number as a record with a key of its own, and returns when each was sent.
fn produce_steadily(
    cluster: &Cluster,
    numbers: impl Iterator<Item = usize>,
    interval: Duration,
) -> HashMap<usize, Instant> {
    let mut sent = HashMap::new();
    cluster.produce_with(&[], |producer| {
        for number in numbers {
            cluster.send(producer, number, number, 0);
            sent.insert(number, Instant::now());
            std::thread::sleep(interval);
        }
    });
    sent
}

/// One record a second arrives while `call` fails, until `cure`.
fn ride_out_a_quiet_outage(
    seconds: usize,
    call: impl AsyncFn() -> Result<(), Failure> + Send + 'static,
    cure: impl FnOnce(),
) {
    let cluster = Cluster::real(4).with_dead_letter_topic();
    let (calls, ledger) = (Ledger::default(), Ledger::default());
    let (called, done) = (calls.clone(), ledger.clone());
    let member = Member::start(cluster.builder_with_two_retries(), async move |record| {
        called.note(&record);
        call().await?;
        done.note(&record);
        Ok(())
    });
    member.wait_for_event("assigned");
    let began = Instant::now();
    produce_steadily(&cluster, 0..seconds, ms(1000));
    let calls_per_second = calls.len() as f64 / began.elapsed().as_secs_f64();
    assert_eq!(ledger.numbers(), all([]));
    cure();
    cluster.wait_for_no_lag();

    println!("the outage cost {calls_per_second:.1} calls a second");
    assert_eq!(cluster.dead_letter_numbers(), all([]));
    assert_eq!(ledger.numbers(), all(0..seconds));
    assert!(calls_per_second <= 10.0);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_quiet_outage_gives_nothing_up() {
    let outage = Fault::default();
    let down = outage.clone();
    let call = async move || match down.lasts() {
        true => Err(Failure::unavailable("503")),
        false => Ok(()),
    };
    ride_out_a_quiet_outage(20, call, || outage.cure());
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_refused_connections_give_nothing_up() {
    // Bound, so that the port stays this test's, but not yet listening.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let call = async move || {
        TcpStream::connect(address)
            .await
            .map(drop)
            .map_err(Failure::unavailable)
    };
    let (runtime, mut _listener) = (tokio::runtime::Runtime::new().unwrap(), None);
    ride_out_a_quiet_outage(8, call, || {
        _listener = Some(runtime.block_on(async { socket.listen(64).unwrap() }))
    });
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_record_that_alone_finds_the_service_unavailable_gets_its_three_calls() {
    let cluster = Cluster::real(4).with_dead_letter_topic();
    let calls = Ledger::default();
    let called = calls.clone();
    let member = Member::start(cluster.builder_with_two_retries(), async move |record| {
        called.note(&record);
        match number(&record) {
            10 => Err(Failure::unavailable("503")),
            _ => Ok(()),
        }
    });
    member.wait_for_event("assigned");
    // Others succeed between any two of its calls, however slow the machine.
    let mut produced = 0;
    cluster.produce_with(&[("linger.ms", "0")], |producer| {
        wait_until("the record is given up", || {
            cluster.send(producer, produced, produced, 0);
            produced += 1;
            !member.events("dead_lettered").is_empty()
        });
    });
    cluster.wait_for_no_lag();

    assert_eq!(cluster.dead_letter_numbers(), [10]);
    let mut its_calls = calls.records();
    its_calls.retain(|record| number(record) == 10);
    assert_eq!(
        its_calls.iter().map(Record::attempt).collect::<Vec<_>>(),
        [1, 2, 3]
    );
}

/// A thousand records that always fail come first, and healthy ones follow at 20 a second for as
/// long as their evidence is needed.
/// Returns the longest wait of a healthy one, and when the last bad one had its last call.
fn work_through_a_bad_run() -> (Duration, Duration) {
    const BAD: usize = 1000;
    let cluster = Cluster::real(4).with_dead_letter_topic();
    cluster.produce(0..BAD, BAD);
    let calls = Arc::new(Mutex::new(HashMap::<usize, Vec<(Instant, u32)>>::new()));
    let called = Arc::clone(&calls);
    let member = Member::start(cluster.builder_with_two_retries(), async move |record| {
        tokio::time::sleep(ms(5)).await;
        let call = (Instant::now(), record.attempt());
        called
            .lock()
            .unwrap()
            .entry(number(&record))
            .or_default()
            .push(call);
        match number(&record) {
            ..BAD => Err(Failure::retry("500")),
            _ => Ok(()),
        }
    });
    member.wait_for_event("attempt_failed");
    let began = Instant::now();
    let healthy = (BAD..).take_while(|_| {
        assert!(began.elapsed() < TIMEOUT, "the bad records stay");
        member.metric("records_total:dead_lettered") < BAD as f64
    });
    let sent = produce_steadily(&cluster, healthy, ms(50));
    cluster.wait_for_no_lag();

    assert_eq!(cluster.dead_letter_numbers(), all(0..BAD));
    let calls = calls.lock().unwrap();
    let last_call = |number: usize| *calls[&number].last().unwrap();
    assert!((0..BAD).all(|number| last_call(number).1 == 3 && calls[&number].len() >= 3));
    assert!(sent.keys().all(|number| calls[number].len() == 1));
    let longest_wait = sent
        .iter()
        .map(|(number, sent)| last_call(*number).0 - *sent)
        .max()
        .unwrap();
    let given_up = (0..BAD)
        .map(|number| last_call(number).0 - began)
        .max()
        .unwrap();
    println!(
        "a healthy record waited {longest_wait:.1?} at most; the bad ones were given up after {given_up:.1?}"
    );
    (longest_wait, given_up)
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_run_of_bad_records_is_given_up_and_the_healthy_ones_are_delivered() {
    work_through_a_bad_run();
}

#[test]
#[ignore = "needs a real broker and an idle machine: make test-long"]
fn long_healthy_records_behind_a_run_of_bad_ones_wait_5_s_at_most() {
    let (longest_wait, given_up) = work_through_a_bad_run();
    assert!(longest_wait <= ms(5000));
    assert!(given_up <= ms(25_000));
}

#[test]
fn the_breaker_opens_at_the_thresholds_that_are_set() {
    let cluster = Cluster::any(1);
    cluster.produce(0..2, 2);
    // At the defaults two keys would never open it.
    let builder = cluster.builder().breaker_thresholds(4, 2);
    let member = Member::failing(builder, &Ledger::default(), |_| true);
    member.wait_for_event("breaker_opened");
    assert!(member.metric("attempts_total:retry") >= 4.0);
}
