//! A service that throttles costs no attempts, and gets about the rate that it takes.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kafka_retry::Failure;

use crate::support::{Cluster, Fault, Ledger, Member, all, for_each, ms, number, wait_until};

const CALLS_PER_SECOND: f64 = 100.0;

/// The two ways in which services commonly count.
#[derive(Clone, Copy, Debug)]
enum Limiter {
    FixedWindow,
    TokenBucket { burst: f64 },
}

const LIMITERS: [Limiter; 2] = [Limiter::FixedWindow, Limiter::TokenBucket { burst: 10.0 }];

struct Service {
    limiter: Limiter,
    first_call: Option<Instant>,
    /// Of the last call, in seconds since the first.
    clock: f64,
    tokens: f64,
    refused: usize,
}

impl Service {
    fn accepts(&mut self) -> bool {
        let now = self
            .first_call
            .get_or_insert_with(Instant::now)
            .elapsed()
            .as_secs_f64();
        self.tokens = match self.limiter {
            Limiter::FixedWindow if now.floor() > self.clock.floor() => CALLS_PER_SECOND,
            Limiter::FixedWindow => self.tokens,
            Limiter::TokenBucket { burst } => {
                burst.min(self.tokens + (now - self.clock) * CALLS_PER_SECOND)
            }
        };
        self.clock = now;
        let accepts = self.tokens >= 1.0;
        self.tokens -= f64::from(accepts);
        self.refused += usize::from(!accepts);
        accepts
    }
}

/// Returns the share of the service's rate that was used.
fn deliver_to_a_throttling_service(limiter: Limiter, records: usize) -> f64 {
    let cluster = Cluster::real(4).with_dead_letter_topic();
    cluster.produce(0..records, 1000);
    let service = Service {
        limiter,
        first_call: None,
        clock: 0.0,
        tokens: CALLS_PER_SECOND,
        refused: 0,
    };
    let (ledger, service) = (Ledger::default(), Arc::new(Mutex::new(service)));
    let (done, called) = (ledger.clone(), Arc::clone(&service));
    let _member = Member::start(cluster.builder_with_two_retries(), async move |record| {
        let accepts = called.lock().unwrap().accepts();
        tokio::time::sleep(ms(5)).await;
        if !accepts {
            return Err(Failure::throttled("429").with_delay(ms(1000)));
        }
        done.note(&record);
        Ok(())
    });
    cluster.wait_for_no_lag();

    let Service { clock, refused, .. } = *service.lock().unwrap();
    let share = records as f64 / clock / CALLS_PER_SECOND;
    println!(
        "{limiter:?}: {records} accepted and {refused} refused, at {share:.2} of the service's rate"
    );
    assert_eq!(cluster.dead_letter_numbers(), all([]));
    assert_eq!(ledger.numbers(), all(0..records));
    ledger.assert_in_key_order();
    assert!(ledger.records().iter().all(|record| record.attempt() == 1));
    assert!((1..records).contains(&refused));
    share
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_throttling_gives_nothing_up_and_most_calls_are_accepted() {
    for_each(LIMITERS, |limiter| {
        _ = deliver_to_a_throttling_service(limiter, 1000)
    });
}

#[test]
#[ignore = "needs a real broker and an idle machine: make test-long"]
fn long_a_throttling_service_gets_four_fifths_of_its_rate_or_more() {
    for_each(LIMITERS, |limiter| {
        assert!(deliver_to_a_throttling_service(limiter, 2000) >= 0.8)
    });
}

/// Slowed to any rate that this key could suggest, the others would not be done by the deadline.
#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_one_key_that_is_throttled_alone_does_not_slow_the_rest() {
    const RECORDS: usize = 20_000;
    let cluster = Cluster::real(2).with_dead_letter_topic();
    cluster.produce(0..1, 1000);
    let (ledger, fault, refusals) = (
        Ledger::default(),
        Fault::default(),
        Arc::new(AtomicUsize::new(0)),
    );
    let (done, throttling, refused) = (ledger.clone(), fault.clone(), Arc::clone(&refusals));
    let _member = Member::start(cluster.builder_with_two_retries(), async move |record| {
        if number(&record).is_multiple_of(1000) && throttling.lasts() {
            refused.fetch_add(1, SeqCst);
            return Err(Failure::throttled("429").with_delay(ms(200)));
        }
        tokio::time::sleep(ms(5)).await;
        done.note(&record);
        Ok(())
    });
    wait_until("the key is refused more often than it has attempts", || {
        refusals.load(SeqCst) > 3
    });

    cluster.produce(1..RECORDS, 1000);
    let began = Instant::now();
    ledger.wait_for(RECORDS - RECORDS / 1000);
    println!("the other keys took {:.1?}", began.elapsed());
    // At full speed they take 2 s.
    assert!(began.elapsed() < Duration::from_secs(20));
    fault.cure();
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..RECORDS));
    ledger.assert_in_key_order();
}
