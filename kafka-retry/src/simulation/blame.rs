//! Faults that hit every record, and records that really are bad.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tokio::time::{Instant, sleep};

use super::events::Events;
use super::oracle::Truth;
use super::world::{World, builder, service, simulate};
use super::{ms, secs};
use crate::{Failure, Record};

type Kind = fn(&'static str) -> Failure;
const KINDS: [Kind; 2] = [Failure::permanent, Failure::retry];

fn is_bad(record: &Record) -> bool {
    record.key().is_some_and(|key| key.starts_with(b"bad"))
}

fn count(world: &World, is_meant: impl Fn(&Truth) -> bool) -> usize {
    world.oracle(|oracle| oracle.all().filter(|truth| is_meant(truth)).count())
}

#[test]
fn a_fault_that_hits_every_record_costs_three_at_most() {
    let traffic = [(5000, 5000, 0, 8), (20, 3, 1000, 20)];
    for (kind, (records, keys, interval, seconds)) in KINDS
        .into_iter()
        .flat_map(|kind| traffic.map(|it| (kind, it)))
    {
        simulate(async {
            let cure = Instant::now() + secs(seconds);
            let answer = move |_: &Record| {
                if Instant::now() < cure {
                    Err(kind("no"))
                } else {
                    Ok(())
                }
            };
            let mut world = World::new(builder().max_attempts(4), 1, 0, service(ms(5), answer));
            world.join([0]);
            for number in 0..records {
                world.produce(0, Some(&(number % keys).to_string()), 10);
                if interval > 0 {
                    sleep(ms(interval)).await;
                }
            }
            world.expect_no_lag(secs(25)).await;
            assert!(
                count(&world, |truth| truth.is_dead_lettered) <= 3,
                "of {records}"
            );
        });
    }
}

#[test]
fn a_lone_bad_record_gets_its_attempts_and_no_more() {
    for (kind, attempts) in [(KINDS[0], 1), (KINDS[1], 1), (KINDS[1], 3)] {
        simulate(async {
            let calls = Arc::new(AtomicU32::new(0));
            let counted = Arc::clone(&calls);
            let answer = move |record: &Record| {
                counted.fetch_add(is_bad(record).into(), Relaxed);
                if is_bad(record) {
                    Err(kind("no"))
                } else {
                    Ok(())
                }
            };
            let builder = builder().max_attempts(attempts).concurrency(1);
            let mut world = World::new(builder, 1, 0, service(ms(5), answer));
            for key in ["first", "bad", "last"] {
                world.produce(0, Some(key), 10);
            }
            world.join([0]);
            world.expect_no_lag(secs(25)).await;
            assert_eq!(calls.load(Relaxed), attempts);
        });
    }
}

#[test]
fn a_bad_record_amid_rare_random_failures_gets_its_attempts_and_no_more() {
    simulate(async {
        let mut random = fastrand::Rng::with_seed(1);
        let answer = move |record: &Record| match is_bad(record) || random.u8(..50) == 0 {
            true => Err(Failure::retry("500")),
            false => Ok(()),
        };
        let mut world = World::new(builder().max_attempts(5), 1, 0, service(ms(5), answer));
        world.join([0]);
        for number in 0..12_000 {
            world.produce(0, (number == 5000).then_some("bad"), 10);
            sleep(ms(1)).await;
        }
        let is_meant = |it: &Truth| is_bad(&it.record) && it.is_dead_lettered && it.calls == 5;
        assert_eq!(count(&world, is_meant), 1);
    });
}

#[test]
fn an_outage_does_not_give_up_a_record_that_was_throttled_alone_before() {
    simulate(async {
        let outage = Instant::now() + secs(5)..Instant::now() + secs(10);
        let answer = move |record: &Record| match Instant::now() {
            now if outage.contains(&now) => Err(Failure::unavailable("503").with_delay(ms(500))),
            now if now < outage.start && is_bad(record) => {
                Err(Failure::throttled("429").with_delay(ms(500)))
            }
            _ => Ok(()),
        };
        let mut world = World::new(builder().max_attempts(1), 1, 0, service(ms(5), answer));
        world.produce(0, Some("bad"), 10);
        world.join([0]);
        for _ in 0..100 {
            world.produce(0, None, 10);
            sleep(ms(100)).await;
        }
        world.expect_no_lag(secs(25)).await;
        assert_eq!(count(&world, |truth| truth.is_dead_lettered), 0);
    });
}

#[test]
fn a_run_of_bad_records_under_one_key_goes_by_the_allowance_or_with_the_breaker_off() {
    for (has_breaker, seconds, given_up, reminders) in
        [(true, 30, 3, 1), (true, 170, 5, 3), (false, 5, 100, 0)]
    {
        let (events, _guard) = Events::capture();
        simulate(async {
            let answer = |_: &Record| Err(Failure::permanent("HTTP 422"));
            let mut world = World::new(
                builder().circuit_breaker(has_breaker),
                1,
                0,
                service(ms(5), answer),
            );
            (0..100).for_each(|_| world.produce(0, Some("bad"), 10));
            let member = world.join([0]);
            sleep(secs(seconds)).await;
            assert_eq!(count(&world, |truth| truth.is_dead_lettered), given_up);
            let held = world.members[&member].handle.0.engine().held_records();
            assert_eq!(held, usize::from(has_breaker));
        });
        let held = events.named("records_held");
        assert_eq!(held.len(), reminders);
        assert!(
            held.iter()
                .all(|it| it.contains("HTTP 422") && it.contains("circuit_breaker(false)"))
        );
    }
}

#[test]
fn healthy_records_pass_a_thousand_that_are_refused_for_good_and_those_are_given_up() {
    for latency in [1, 50] {
        simulate(async {
            let answer = |record: &Record| {
                if is_bad(record) {
                    Err(Failure::permanent("422"))
                } else {
                    Ok(())
                }
            };
            let mut world = World::new(builder(), 1, 0, service(ms(latency), answer));
            (0..1000).for_each(|number| world.produce(0, Some(&format!("bad{number}")), 10));
            world.join([0]);
            for number in 0..200 {
                world.produce(0, Some(&number.to_string()), 10);
                sleep(ms(50)).await;
            }
            world.expect_no_lag(secs(5)).await;
            let is_prompt = |it: &Truth| it.first_done_at.unwrap() - it.written_at <= secs(5);
            assert_eq!(
                count(&world, |it| is_bad(&it.record) && it.is_dead_lettered),
                1000
            );
            assert_eq!(
                count(&world, |it| !it.is_dead_lettered && is_prompt(it)),
                200
            );
        });
    }
}

#[test]
fn records_that_have_long_failed_get_a_tenth_of_the_calls_however_many_they_are() {
    simulate(async {
        let answer = |record: &Record| {
            if is_bad(record) {
                Err(Failure::retry("500"))
            } else {
                Ok(())
            }
        };
        let mut world = World::new(
            builder().backoff(ms(100), secs(2)),
            1,
            0,
            service(ms(5), answer),
        );
        for number in 0..30_000 {
            let prefix = if number % 10 == 0 { "bad" } else { "" };
            world.produce(0, Some(&format!("{prefix}{number}")), 10);
        }
        world.join([0]);
        let calls = |world: &World| {
            world.oracle(|it| {
                it.all()
                    .filter(|it| is_bad(&it.record))
                    .map(|it| it.calls)
                    .sum::<u32>()
            })
        };
        let mut before = 0;
        for _ in 0..2 {
            before = calls(&world);
            for _ in 0..3000 {
                world.produce(0, None, 10);
                sleep(ms(10)).await;
            }
        }
        // Beside 3,000 healthy calls in 30 s.
        assert!(
            (100..=300 + 150).contains(&(calls(&world) - before)),
            "{}",
            calls(&world) - before
        );
    });
}

#[test]
fn with_the_breaker_off_bad_records_go_although_the_service_has_throttled_before() {
    simulate(async {
        let quota_is_back = Instant::now() + secs(3);
        let answer = move |_: &Record| match Instant::now() < quota_is_back {
            true => Err(Failure::throttled("429")),
            false => Err(Failure::retry("500")),
        };
        let builder = builder().circuit_breaker(false).max_attempts(2);
        let mut world = World::new(builder, 1, 0, service(ms(5), answer));
        (0..500).for_each(|number| world.produce(0, Some(&format!("bad{number}")), 10));
        world.join([0]);
        world.expect_no_lag(secs(20)).await;
        assert_eq!(count(&world, |truth| truth.is_dead_lettered), 500);
    });
}

#[test]
fn a_bad_record_first_in_every_key_opens_the_breaker_and_still_goes_by_the_allowance() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let answer = |record: &Record| match record.offset() < 8 {
            true => Err(Failure::retry("500")),
            false => Ok(()),
        };
        let mut world = World::new(builder().max_attempts(10), 1, 0, service(ms(5), answer));
        (0..800).for_each(|number| world.produce(0, Some(&(number % 8).to_string()), 10));
        world.join([0]);
        sleep(secs(55)).await;
        assert_eq!(count(&world, |truth| truth.is_done), 0);
        world.expect_no_lag(secs(400)).await;
        assert_eq!(count(&world, |truth| truth.is_dead_lettered), 8);
    });
    assert!(!events.named("breaker_opened").is_empty());
}
