//! Services that throttle or are away, runs of bad records, and many partitions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::oracle::Truth;
use super::world::{World, builder, service, simulate};
use super::{ms, secs};
use crate::{Failure, Record};

fn has_key(record: &Record, start: &str) -> bool {
    record
        .key()
        .is_some_and(|key| key.starts_with(start.as_bytes()))
}

fn count(world: &World, is_meant: impl Fn(&Truth) -> bool) -> usize {
    world.oracle(|oracle| oracle.all().filter(|truth| is_meant(truth)).count())
}

fn calls(world: &World) -> u32 {
    world.oracle(|oracle| oracle.all().map(|truth| truth.calls).sum())
}

fn backlog(world: &World, partitions: usize, records: usize, keys: usize) {
    for number in 0..records {
        let key = number % keys;
        world.produce(key % partitions, Some(&key.to_string()), 10);
    }
}

/// The ways in which services count 100 calls a second.
fn limiter(kind: &str, phase: u64) -> Box<dyn FnMut() -> bool> {
    let began = Instant::now();
    let (mut second, mut taken, mut recent) = (0, 0, Vec::<Instant>::new());
    let burst = if kind == "no burst" { 2.0 } else { 100.0 };
    let (mut tokens, mut last) = (burst, began);
    match kind {
        "fixed window" => Box::new(move || {
            let now = (began.elapsed() + ms(phase)).as_secs();
            taken = if std::mem::replace(&mut second, now) == now {
                taken + 1
            } else {
                1
            };
            taken <= 100
        }),
        "sliding window" => Box::new(move || {
            recent.retain(|at| at.elapsed() < secs(1));
            (recent.len() < 100)
                .then(|| recent.push(Instant::now()))
                .is_some()
        }),
        _ => Box::new(move || {
            let refill = std::mem::replace(&mut last, Instant::now())
                .elapsed()
                .as_secs_f64();
            tokens = f64::min(tokens + refill * 100.0, burst);
            (tokens >= 1.0).then(|| tokens -= 1.0).is_some()
        }),
    }
}

#[test]
fn a_throttling_service_gets_its_rate_and_nothing_is_given_up() {
    for kind in ["fixed window", "sliding window", "token bucket", "no burst"] {
        for (keys, phase, latency) in [(2000, 0, 1), (2000, 700, 50), (100, 300, 5), (10, 900, 1)] {
            simulate(async {
                let mut admits = limiter(kind, phase);
                let throttled = || Failure::throttled("429").with_delay(secs(1));
                let service = service(ms(latency), move |_| {
                    admits().then_some(()).ok_or_else(throttled)
                });
                let mut world = World::new(builder().max_attempts(3), 3, phase, service);
                backlog(&world, 3, 2000, keys);
                world.join(0..3);
                let began = Instant::now();
                world.expect_no_lag(secs(60)).await;
                let last = world.oracle(|it| it.all().filter_map(|it| it.first_done_at).max());
                let (took, refused) = (last.unwrap() - began, calls(&world) - 2000);
                println!("{kind}, {keys} keys: {took:?}, {refused} refused");
                assert!(took <= secs(25), "{kind}, {keys} keys");
                assert!(refused < 1000, "{kind}, {keys} keys");
                assert_eq!(count(&world, |truth| truth.is_dead_lettered), 0);
            });
        }
    }
}

#[test]
fn a_quota_over_a_longer_time_is_used_up_with_few_refusals() {
    for (quota, period, batches) in [
        (1000, 10, None),
        (600, 60, None),
        (2, 1, Some((100, ms(50)))),
    ] {
        simulate(async {
            let (began, answers) = (Instant::now(), Rc::new(Cell::new((0, 0))));
            let (counted, mut current, mut taken) = (Rc::clone(&answers), 0, 0);
            let service = move |records: &[Record]| {
                let now = began.elapsed().as_secs() / period;
                taken = if std::mem::replace(&mut current, now) == now {
                    taken + 1
                } else {
                    1
                };
                let is_accepted = taken <= quota;
                counted.update(|(yes, no)| {
                    (yes + u64::from(is_accepted), no + u64::from(!is_accepted))
                });
                let results = is_accepted.then(|| records.iter().map(|_| Ok(())).collect());
                (ms(20), results.ok_or_else(|| Failure::throttled("429")))
            };
            let mut world = World::new(builder(), 1, 0, Box::new(service));
            world.batches = batches;
            backlog(&world, 1, 30_000, 30_000);
            world.join([0]);
            sleep(secs(120)).await;
            let (accepted, refused) = answers.get();
            println!("{quota} in {period} s: {accepted} accepted, {refused} refused");
            assert!(accepted >= 120 / period * quota * 8 / 10 && refused < accepted);
        });
    }
}

#[test]
fn full_speed_comes_back_when_throttling_ends() {
    simulate(async {
        let (mut admits, until) = (limiter("token bucket", 0), Instant::now() + secs(10));
        let service = service(ms(10), move |_| match Instant::now() >= until || admits() {
            true => Ok(()),
            false => Err(Failure::throttled("429")),
        });
        let mut world = World::new(builder(), 1, 0, service);
        backlog(&world, 1, 40_000, 1000);
        world.join([0]);
        world.expect_no_lag(secs(28)).await;
    });
}

#[test]
fn keys_that_are_throttled_alone_and_a_share_of_all_calls_slow_nothing_to_a_crawl() {
    for (throttled_keys, percent, within) in
        [(1, 0, 3), (20, 0, 3), (0, 15, 10), (0, 35, 20), (0, 50, 30)]
    {
        simulate(async {
            let mut random = Rng::with_seed(1);
            let service = service(ms(10), move |record| {
                match has_key(record, "hot") || random.u8(..100) < percent {
                    true => Err(Failure::throttled("429")),
                    false => Ok(()),
                }
            });
            let mut world = World::new(
                builder().max_attempts(1).backoff(ms(100), ms(200)),
                1,
                0,
                service,
            );
            for number in 0..10_000 {
                world.produce(0, Some(&(number % 1000).to_string()), 10);
                if number % 50 == 0 && throttled_keys > 0 {
                    world.produce(0, Some(&format!("hot{}", number / 50 % throttled_keys)), 10);
                }
            }
            world.join([0]);
            let is_done = |world: &World| count(world, |truth| truth.is_done) == 10_000;
            world
                .expect("the other keys finish", secs(within), is_done)
                .await;
            assert_eq!(count(&world, |truth| truth.is_dead_lettered), 0);
        });
    }
}

#[test]
fn a_key_that_is_throttled_on_a_quiet_topic_does_not_slow_a_later_backlog() {
    for (quiet_for, later) in [(700, 0), (1100, 0), (3000, 0), (1100, 500), (30_000, 0)] {
        simulate(async {
            let service = service(ms(5), |record| match has_key(record, "hot") {
                true => Err(Failure::throttled("429").with_delay(ms(200))),
                false => Ok(()),
            });
            let mut world = World::new(builder().max_attempts(3), 1, 0, service);
            world.produce(0, Some("hot"), 10);
            world.join([0]);
            sleep(ms(quiet_for)).await;
            world.produce(0, Some("first"), 10);
            sleep(ms(later)).await;
            backlog(&world, 1, 5000, 1000);
            let is_done = |world: &World| count(world, |truth| truth.is_done) == 5001;
            let took = world.expect("the others finish", secs(3), is_done).await;
            println!("after {quiet_for} ms: {took:?}");
        });
    }
}

#[test]
fn a_brief_failure_on_a_quiet_topic_does_not_slow_a_later_backlog() {
    simulate(async {
        let service = service(ms(5), |record| {
            match has_key(record, "unlucky") && record.attempt() <= 3 {
                true => Err(Failure::retry("500")),
                false => Ok(()),
            }
        });
        let mut world = World::new(builder(), 1, 0, service);
        world.produce(0, Some("unlucky"), 10);
        world.join([0]);
        sleep(secs(30)).await;
        backlog(&world, 1, 5000, 1000);
        world.expect_no_lag(secs(3)).await;
    });
}

#[test]
fn an_unavailable_service_spends_no_attempt_at_any_traffic() {
    for (interval, max_attempts, has_breaker) in [
        (1000, 3, true),
        (1000, 1, false),
        (9000, 1, true),
        (2, 1, true),
    ] {
        simulate(async {
            let outage = Instant::now() + ms(2500)..Instant::now() + ms(22_500);
            let times = Rc::new(RefCell::new(Vec::new()));
            let (down, refused) = (outage.clone(), Rc::clone(&times));
            let service = service(ms(5), move |_| match down.contains(&Instant::now()) {
                true => Err(Failure::unavailable("503"))
                    .inspect_err(|_| refused.borrow_mut().push(Instant::now())),
                false => Ok(()),
            });
            let builder = builder()
                .max_attempts(max_attempts)
                .circuit_breaker(has_breaker);
            let mut world = World::new(builder, 1, 0, service);
            world.join([0]);
            for number in 0..25_000 / interval {
                world.produce(0, Some(&number.to_string()), 10);
                sleep(ms(interval)).await;
            }
            world.expect_no_lag(secs(15)).await;
            assert_eq!(count(&world, |truth| truth.is_dead_lettered), 0);
            assert!(
                (1..=200).contains(&times.borrow().len()),
                "{}",
                times.borrow().len()
            );
        });
    }
}

#[test]
fn a_record_that_alone_is_unavailable_gets_exactly_its_attempts() {
    for (interval, bad_records) in [(10, 1), (1000, 1), (1000, 10)] {
        simulate(async {
            let answer = |record: &Record| match has_key(record, "bad") {
                true => Err(Failure::unavailable("503")),
                false => Ok(()),
            };
            let mut world = World::new(builder().max_attempts(3), 1, 0, service(ms(5), answer));
            (0..bad_records).for_each(|number| world.produce(0, Some(&format!("bad{number}")), 10));
            world.join([0]);
            for _ in 0..5000 / interval {
                sleep(ms(interval)).await;
                world.produce(0, Some("good"), 10);
            }
            world.expect_no_lag(secs(2)).await;
            assert_eq!(
                count(&world, |it| it.is_dead_lettered && it.calls == 3),
                bad_records
            );
        });
    }
}

#[test]
fn healthy_records_pass_a_run_of_bad_ones_which_is_given_up() {
    for (partitions, latency, interval, head_start) in
        [(1, 1, 50, 0), (3, 50, 50, 0), (3, 5, 50, 20), (3, 5, 0, 0)]
    {
        simulate(async {
            let answer = |record: &Record| match has_key(record, "bad") {
                true => Err(Failure::retry("500")),
                false => Ok(()),
            };
            let mut world = World::new(
                builder().max_attempts(3),
                partitions,
                0,
                service(ms(latency), answer),
            );
            (0..1000).for_each(|it| world.produce(it % partitions, Some(&format!("bad{it}")), 10));
            let member = world.join(0..partitions);
            sleep(secs(head_start)).await;
            assert_eq!(
                world.members[&member].handle.state().is_breaker_open,
                head_start > 0
            );
            let began = Instant::now();
            for number in 0..500 {
                world.produce(number % partitions, Some(&number.to_string()), 10);
                if interval > 0 {
                    sleep(ms(interval)).await;
                }
            }
            world.expect_no_lag(secs(5)).await;

            let is_prompt =
                |it: &Truth| it.first_done_at.unwrap() - it.written_at.max(began) <= secs(5);
            let is_right = |it: &Truth| it.is_dead_lettered == has_key(&it.record, "bad");
            assert_eq!(
                count(&world, |it| is_prompt(it) && is_right(it)),
                1500,
                "{latency} ms"
            );
            assert!((3500..4100).contains(&calls(&world)), "{}", calls(&world));
        });
    }
}

#[test]
fn it_keeps_up_when_three_calls_in_four_fail_in_every_way() {
    simulate(async {
        let mut random = Rng::with_seed(1);
        let service = service(ms(5), move |_| match random.u8(..20) {
            0..5 => Ok(()),
            5..14 => Err(Failure::unavailable("503")),
            14..16 => Err(Failure::throttled("429")),
            _ => Err(Failure::retry("500")),
        });
        let mut world = World::new(builder().backoff(ms(100), secs(2)), 1, 0, service);
        world.join([0]);
        for number in 0..3000 {
            world.produce(0, Some(&(number % 100).to_string()), 10);
            sleep(ms(100)).await;
        }
        assert!(count(&world, |truth| !truth.is_done) < 100);
    });
}

/// At a sixteenth of the real sizes: a buffer of 2 MiB, and records of 64 bytes.
#[test]
fn every_partition_gets_a_call_and_little_is_fetched_twice() {
    // A producer's batch can be larger than a fetch is meant to be.
    for (partitions, records, fetch_kb, keys) in [
        (500, 300, 8, 300),
        (500, 300, 12, 300),
        (80, 1500, 64, 50),
        (12, 12_000, 64, 1000),
        (12, 12_000, 8, 1),
    ] {
        simulate(async {
            let builder = builder().max_buffered_bytes(2 << 20);
            let mut world = World::new(builder, partitions, 0, service(ms(50), |_| Ok(())));
            world.broker.lock().0.fetch_bytes = fetch_kb << 10;
            for number in 0..partitions * records {
                world.produce(number / records, Some(&format!("{:04}", number % keys)), 60);
            }
            let member = world.join(0..partitions);
            for _ in 0..2 {
                sleep(secs(30)).await;
                let held = world.members[&member].handle.0.engine().load().bytes;
                let handled = count(&world, |truth| truth.is_done);
                let fetched = world.oracle(|oracle| oracle.fetched_bytes);
                println!(
                    "{partitions} partitions: fetched {fetched}, held {held}, handled {handled}"
                );
                assert!(fetched <= 2 * (held + handled * 64) && held <= 2 << 20);
                assert_eq!(
                    count(&world, |it| it.record.offset() == 0 && it.is_done),
                    partitions
                );
                assert!(handled >= 30 * 18 * 64.min(partitions * keys));
            }
        });
    }
}

#[test]
fn large_records_on_many_partitions_exceed_the_buffer_by_two_records_at_most() {
    simulate(async {
        let is_down = Rc::new(Cell::new(true));
        let down = Rc::clone(&is_down);
        let service = service(ms(5), move |_| {
            if down.get() {
                Err("down".into())
            } else {
                Ok(())
            }
        });
        let mut world = World::new(builder().max_buffered_bytes(32_000), 300, 0, service);
        (0..900).for_each(|number| world.produce(number % 300, Some(&number.to_string()), 1000));
        let member = world.join(0..300);
        sleep(secs(60)).await;
        assert!(world.members[&member].handle.0.engine().load().bytes <= 34_006);
        is_down.set(false);
        world.expect_no_lag(secs(20)).await;
    });
}

#[test]
fn a_log_that_jumps_back_loses_no_record_that_was_waiting_before_the_cut() {
    simulate(async {
        let cure = Instant::now() + secs(5);
        let answer = move |record: &Record| match record.offset() == 2 && Instant::now() < cure {
            true => Err(Failure::retry("500")),
            false => Ok(()),
        };
        let mut world = World::new(builder(), 1, 0, service(ms(5), answer));
        backlog(&world, 1, 20, 20);
        let member = world.join([0]);
        sleep(secs(2)).await;
        world.truncate(0, 10);
        world.broker.lock().0.members[member]
            .connection
            .positions
            .insert(super::world::key_of(0), 10);
        backlog(&world, 1, 2, 2);
        world.expect_no_lag(secs(20)).await;
        assert_eq!(count(&world, |truth| truth.is_done), 12);
    });
}
