//! Batches, the handle and the limits, as a user of the test kit sees them.

use std::time::{Duration, SystemTime};

use rdkafka::Timestamp;
use tokio::time::sleep;

use super::world::{TOPIC, builder, simulate};
use super::{ms, secs};
use crate::testing::{Report, run};
use crate::{Consumer, Error, Failure, Record, testing};

fn records(count: i64, keys: i64) -> impl Iterator<Item = Record> {
    (0..count).map(move |it| Record::new(TOPIC, 0, it, Some(&(it % keys).to_be_bytes()), None))
}

fn batches(report: &Report) -> Vec<Vec<i64>> {
    let offsets = |call: &testing::Call| call.records.iter().map(Record::offset).collect();
    report.calls.iter().map(offsets).collect()
}

fn dead_letters(report: &Report) -> Vec<i64> {
    report.dead_letters.iter().map(Record::offset).collect()
}

#[test]
fn a_batch_takes_many_records_of_one_key_and_the_last_one_waits_its_time() {
    let handler = async |batch: Vec<Record>| Ok(batch.iter().map(|_| Ok(())).collect());
    let consumer = builder().build_batch(100, secs(5), handler).unwrap();
    let report = simulate(run(consumer, records(250, 1), secs(60))).unwrap();
    assert_eq!(
        batches(&report),
        [0..100, 100..200, 200..250].map(Vec::from_iter)
    );
    let seconds: Vec<u64> = report.calls.iter().map(|call| call.at.as_secs()).collect();
    assert_eq!(seconds, [0, 0, 5]);
}

#[test]
fn what_follows_a_failed_record_in_its_key_comes_again() {
    let answer = |record: &Record| match (record.offset(), record.attempt()) {
        (2, 1) => Err(Failure::retry("conflict")),
        _ => Ok(()),
    };
    let handler = async |batch: Vec<Record>| Ok(batch.iter().map(answer).collect());
    let consumer = builder().build_batch(8, ms(10), handler).unwrap();
    let report = simulate(run(consumer, records(8, 2), secs(60))).unwrap();
    assert_eq!(batches(&report), [(0..8).collect(), vec![2, 4, 6]]);
    assert_eq!(report.committed(TOPIC, 0), Some(8));
}

#[test]
fn the_bad_record_of_a_batch_that_fails_as_a_whole_is_given_up_alone() {
    let failures: [fn(&'static str) -> Failure; 2] = [Failure::permanent, Failure::retry];
    for (failure, keys) in failures
        .into_iter()
        .flat_map(|it| [(it, 1), (it, 10), (it, 1000)])
    {
        let handler = async |batch: Vec<Record>| match batch.iter().any(|it| it.offset() == 337) {
            true => Err(failure("constraint violated")),
            false => Ok(batch.iter().map(|_| Ok(())).collect()),
        };
        let consumer = builder()
            .max_attempts(2)
            .build_batch(500, ms(10), handler)
            .unwrap();
        let report = simulate(run(consumer, records(1000, keys), secs(10))).unwrap();
        assert_eq!(
            (dead_letters(&report), report.committed(TOPIC, 0)),
            (vec![337], Some(1000))
        );
        assert!(report.calls.len() < 100, "{} calls", report.calls.len());
    }
}

#[test]
fn a_batch_is_halved_although_its_first_record_once_had_a_result_of_its_own() {
    let calls = std::cell::Cell::new(0);
    let handler = async |batch: Vec<Record>| {
        calls.set(calls.get() + 1);
        tokio::time::sleep(ms(10)).await;
        let has_bad_record = batch.iter().any(|it| it.offset() == 2);
        match calls.get() {
            1 => Ok(vec![Err(Failure::retry("conflict")), Ok(()), Ok(())]),
            _ if has_bad_record => Err(Failure::permanent("constraint violated")),
            _ => Ok(batch.iter().map(|_| Ok(())).collect()),
        }
    };
    let consumer = builder().build_batch(3, ms(10), handler).unwrap();
    let report = simulate(run(consumer, records(3, 1), secs(10))).unwrap();
    assert_eq!(
        (dead_letters(&report), report.committed(TOPIC, 0)),
        (vec![2], Some(3))
    );
}

#[test]
fn a_batch_that_is_filtered_as_a_whole_passes_over_only_the_record_that_is_meant() {
    let written = std::cell::RefCell::new(Vec::new());
    let handler = async |batch: Vec<Record>| {
        if batch.iter().any(|record| record.offset() == 5) {
            return Err(Failure::filtered());
        }
        written
            .borrow_mut()
            .extend(batch.iter().map(Record::offset));
        Ok(batch.iter().map(|_| Ok(())).collect())
    };
    let consumer = builder().build_batch(8, ms(10), handler).unwrap();
    let report = simulate(run(consumer, records(8, 1), secs(10))).unwrap();
    assert_eq!(written.take(), [0, 1, 2, 3, 4, 6, 7]);
    assert_eq!(report.committed(TOPIC, 0), Some(8));
}

#[test]
fn a_throttled_batch_comes_again_in_one_piece() {
    let mut is_first = true;
    let handler = |batch: Vec<Record>| {
        std::future::ready(match std::mem::take(&mut is_first) {
            true => Err(Failure::throttled("429")),
            false => Ok(batch.iter().map(|_| Ok(())).collect()),
        })
    };
    let consumer = builder().build_batch(100, ms(10), handler).unwrap();
    let report = simulate(run(consumer, records(100, 100), secs(10))).unwrap();
    assert_eq!(
        report
            .calls
            .iter()
            .map(|it| it.records.len())
            .collect::<Vec<_>>(),
        [100, 100]
    );
}

#[test]
fn a_record_that_alone_is_unavailable_is_given_up_beside_slow_calls_too() {
    let handler = async |record: Record| {
        if record.offset() == 0 {
            return Err(Failure::unavailable("503"));
        }
        sleep(secs(5)).await;
        Ok(())
    };
    let consumer = builder()
        .max_attempts(3)
        .concurrency(3)
        .build(handler)
        .unwrap();
    let report = simulate(run(consumer, records(100, 100), secs(60))).unwrap();
    assert_eq!(dead_letters(&report), [0]);
}

#[test]
fn too_few_results_finish_nothing() {
    let consumer = builder()
        .max_attempts(1)
        .build_batch(2, ms(10), async |_| Ok(Vec::new()));
    let report = simulate(run(consumer.unwrap(), records(2, 2), secs(10))).unwrap();
    let message = report.dead_letters[0].header("kafka_dlt-exception-message");
    assert_eq!(
        message,
        Some(&b"the handler gave 0 results for 1 records"[..])
    );
    assert_eq!(report.dead_letters.len(), 2);
}

#[test]
fn a_pause_starts_no_call_and_spends_no_attempt() {
    let consumer = builder()
        .max_attempts(1)
        .build(async |_| {
            sleep(secs(1)).await;
            Ok(())
        })
        .unwrap();
    let handle = consumer.handle();
    assert!(!handle.state().is_member);
    let steer = async {
        sleep(ms(2500)).await;
        handle.pause();
        sleep(secs(600)).await;
        let state = handle.state();
        assert!(state.is_member && state.is_paused && state.is_broker_in_reach);
        assert_eq!(state.assignment, [(TOPIC.to_owned(), 0)]);
        let oldest = state.oldest_unfinished.unwrap();
        assert_eq!((oldest.offset, oldest.waited.as_secs()), (3, 602));
        handle.resume();
    };
    let report = simulate(async { tokio::join!(run(consumer, records(5, 1), secs(900)), steer).0 });
    let seconds: Vec<u64> = report
        .unwrap()
        .calls
        .iter()
        .map(|it| it.at.as_secs())
        .collect();
    assert_eq!(seconds, [0, 1, 2, 602, 603]);
    assert!(!handle.state().is_member);
}

#[test]
fn the_rate_limit_counts_retries() {
    let handler = async |it: Record| {
        if it.attempt() == 1 {
            Err("flaky".into())
        } else {
            Ok(())
        }
    };
    for rate in [0.5, 50.0, 5000.0] {
        let consumer = builder()
            .max_calls_per_second(rate)
            .circuit_breaker(false)
            .backoff(ms(1), ms(1));
        let report = simulate(run(
            consumer.build(handler).unwrap(),
            records(5000, 5000),
            secs(30_000),
        ));
        let times: Vec<Duration> = report.unwrap().calls.iter().map(|call| call.at).collect();
        // So many failures have the consumer try lower rates now and then.
        let spans = times.windows(101).map(|calls| calls[100] - calls[0]);
        let mut spans = Vec::from_iter(spans);
        spans.sort_unstable();
        let span = spans[spans.len() / 4].as_secs_f64();
        assert!(
            (0.99..1.01).contains(&(span * rate / 100.0)),
            "{span} s at {rate}"
        );
        let most = (rate * 1.011) as usize + 2;
        assert!(
            times
                .windows(most)
                .all(|calls| calls[most - 1] - calls[0] >= secs(1))
        );
    }
}

#[test]
fn the_age_limit_goes_by_the_timestamp_and_spares_what_succeeds_or_meets_an_outage() {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let aged = |record: Record| match [Some(7200), Some(7200), Some(7200), Some(3000), None]
        [record.offset() as usize]
    {
        Some(age) => record.with_timestamp(Timestamp::CreateTime(now - age * 1000)),
        None => record,
    };
    let handler = async |record: Record| match record.offset() {
        0 => Ok(()),
        1 => Err(Failure::unavailable("503")),
        _ => Err(Failure::retry("500")),
    };
    for (limit, expected) in [
        (5, vec![2]),
        (590, vec![2]),
        (620, vec![2, 3]),
        (3620, vec![2, 3, 4]),
    ] {
        let consumer = builder().max_age(secs(3600)).build(handler).unwrap();
        let report = simulate(run(consumer, records(5, 5).map(aged), secs(limit))).unwrap();
        assert_eq!(dead_letters(&report), expected);
        let class = report.dead_letters[0].header("kafka_dlt-exception-fqcn");
        assert_eq!(class, Some(&b"kafka_retry.TooOld"[..]));
    }
}

#[test]
fn each_topic_has_its_dead_letter_topic_and_the_attempts_are_in_a_header() {
    let builder = Consumer::builder(testing::config(), ["a", "b"]).max_attempts(3);
    let consumer = builder
        .clone()
        .dead_letter_topic_for(|topic| format!("{topic}-dlt"));
    let consumer = consumer.build(async |_| Err("500".into())).unwrap();
    let record =
        |topic| Record::new(topic, 0, 7, None, None).with_header("kafka_deliveryAttempt", None);
    let report = simulate(run(consumer, ["a", "b"].map(record), secs(10))).unwrap();
    for dead_letter in &report.dead_letters {
        let source = dead_letter.header("kafka_dlt-original-topic").unwrap();
        assert_eq!(dead_letter.topic().as_bytes(), [source, b"-dlt"].concat());
        let attempts = dead_letter
            .headers()
            .filter(|it| it.name == b"kafka_deliveryAttempt");
        assert_eq!(
            attempts.map(|it| it.value).collect::<Vec<_>>(),
            [Some(&[0, 0, 0, 3][..])]
        );
    }
    assert_eq!(report.dead_letters.len(), 2);

    let circular = builder
        .dead_letter_topic_for(|_| "b".into())
        .build(async |_| Ok(()));
    assert!(circular.unwrap_err().to_string().contains("also consumed"));
}

#[test]
fn the_kit_refuses_records_that_no_broker_would_deliver() {
    for records in [
        [("other", 0), (TOPIC, 1)],
        [(TOPIC, 1), (TOPIC, 1)],
        [(TOPIC, -1), (TOPIC, 1)],
    ] {
        let records = records.map(|(topic, offset)| Record::new(topic, 0, offset, None, None));
        let result = simulate(run(
            builder().build(async |_| Ok(())).unwrap(),
            records,
            secs(1),
        ));
        assert!(matches!(result, Err(Error::Config { .. })), "{result:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn parallel_attempts_run_at_the_same_time_and_a_panic_is_a_failure() {
    let meeting = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let handler = move |record: Record| {
        let (meeting, order) = (
            std::sync::Arc::clone(&meeting),
            std::sync::atomic::Ordering::SeqCst,
        );
        async move {
            assert!(record.offset() < 2, "the third one");
            // Neither gives its thread up before the other has started.
            let began = std::time::Instant::now();
            meeting.fetch_add(1, order);
            while meeting.load(order) < 2 {
                assert!(began.elapsed() < secs(60));
                std::thread::yield_now();
            }
            Ok(())
        }
    };
    let consumer = builder()
        .max_attempts(1)
        .commit_interval(ms(10))
        .build_parallel(handler)
        .unwrap();
    let report = tokio::spawn(run(consumer, records(3, 3), secs(120)))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(dead_letters(&report), [2]);
    let message = report.dead_letters[0].header("kafka_dlt-exception-message");
    assert_eq!(message, Some(&b"the handler panicked: the third one"[..]));
}
