//! Keys that always fail, with far more records than the buffer holds.

use std::cell::Cell;
use std::rc::Rc;

use tokio::time::sleep;

use super::events::Events;
use super::world::{World, builder, service, simulate};
use super::{ms, secs};
use crate::Record;

const RECORDS: usize = 12_000;

fn is_stuck(record: &Record) -> bool {
    record.key().is_some_and(|key| key.starts_with(b"stuck"))
}

/// Every third record has a stuck key. Returns the cure.
fn stuck_world(stuck_keys: usize, buffer: usize) -> (World, Rc<Cell<bool>>) {
    let is_cured = Rc::new(Cell::new(false));
    let cured = Rc::clone(&is_cured);
    let answer = move |record: &Record| match is_stuck(record) && !cured.get() {
        true => Err("500".into()),
        false => Ok(()),
    };
    let builder = builder()
        .max_buffered_records(buffer)
        .backoff(ms(100), secs(2));
    let world = World::new(builder, 1, 0, service(ms(2), answer));
    world.broker.lock().0.fetch_bytes = 400;
    produce(&world, stuck_keys, RECORDS);
    (world, is_cured)
}

fn produce(world: &World, stuck_keys: usize, records: usize) {
    for number in 0..records {
        let key = match number % 3 {
            0 => format!("stuck{}", number / 3 % stuck_keys),
            _ => (number % 1000).to_string(),
        };
        world.produce(0, Some(&key), 10);
    }
}

async fn expect_healthy_records_done(world: &World) {
    let is_done =
        |world: &World| world.oracle(|it| it.all().all(|it| it.is_done || is_stuck(&it.record)));
    world
        .expect("healthy records finish", secs(30), is_done)
        .await;
}

#[test]
fn healthy_records_finish_and_nothing_is_repeated_after_a_restart_a_crash_and_a_cure() {
    for (stuck_keys, buffer) in [(1, 400), (50, 400), (1000, 4000)] {
        simulate(async {
            let (mut world, is_cured) = stuck_world(stuck_keys, buffer);
            let first = world.join([0]);
            expect_healthy_records_done(&world).await;
            world.stop(first).await;

            let second = world.join([0]);
            produce(&world, stuck_keys, 300);
            expect_healthy_records_done(&world).await;
            sleep(secs(2)).await;
            world.crash(second).await;

            let third = world.join([0]);
            sleep(secs(20)).await;
            is_cured.set(true);
            let is_halfway =
                |world: &World| world.oracle(|it| it.all().filter(|it| !it.is_done).count() < 2000);
            world
                .expect("half of the stuck records finish", secs(20), is_halfway)
                .await;
            world.stop(third).await;

            world.join([0]);
            world.expect_no_lag(secs(30)).await;
            let repeats = world.oracle(|oracle| oracle.repeats);
            assert_eq!(repeats, 0, "with {stuck_keys} keys");
        });
    }
}

#[test]
fn records_that_retention_deletes_while_they_wait_are_reported_and_passed() {
    for (has_owner_meanwhile, reset) in [(true, "latest"), (false, "earliest"), (false, "latest")] {
        let (events, _guard) = Events::capture();
        simulate(async {
            let (mut world, is_cured) = stuck_world(1, 400);
            world.builder.config.set("auto.offset.reset", reset);
            let member = world.join([0]);
            expect_healthy_records_done(&world).await;
            if !has_owner_meanwhile {
                world.stop(member).await;
            }
            world.delete_before(0, 6000);
            if !has_owner_meanwhile {
                world.join([0]);
            }
            sleep(secs(1)).await;
            is_cured.set(true);
            world.expect_no_lag(secs(30)).await;
            assert!(world.oracle(|it| it.repeats == 0 && it.all().skip(6000).all(|it| it.is_done)));
        });
        let expired = events.named("records_expired");
        let from = if has_owner_meanwhile { 3 } else { 0 };
        assert_eq!(expired.len(), 1);
        assert!(
            expired[0].contains(&format!("from={from} to=5999")),
            "{expired:?}"
        );
    }
}

#[test]
fn the_backlog_leaves_out_waiting_records_that_retention_has_deleted() {
    simulate(async {
        let (mut world, _) = stuck_world(4, 400);
        let member = world.join([0]);
        expect_healthy_records_done(&world).await;
        for (start, waiting) in [(0, 3996), (9000, 1000), (12_000, 0)] {
            world.delete_before(0, start);
            sleep(secs(1)).await;
            let backlog = world.members[&member].handle.state().backlog;
            assert!(backlog.abs_diff(waiting) <= waiting / 100, "{backlog}");
        }
    });
}

#[test]
fn the_backlog_leaves_out_a_cured_keys_records_that_compaction_has_deleted() {
    simulate(async {
        let cure = tokio::time::Instant::now() + secs(30);
        let answer = move |record: &Record| match record.key() {
            Some(b"stuck0") => Err("500".into()),
            Some(b"stuck1") if tokio::time::Instant::now() < cure => Err("500".into()),
            _ => Ok(()),
        };
        let builder = builder()
            .max_buffered_records(400)
            .backoff(ms(100), secs(2));
        let mut world = World::new(builder, 1, 0, service(ms(2), answer));
        produce(&world, 2, RECORDS);
        let member = world.join([0]);
        expect_healthy_records_done(&world).await;
        world.log(0, |log| {
            (log.records).retain(|it| it.key() != Some(b"stuck1"))
        });
        world.oracle(|oracle| {
            let truths = oracle.partitions[0].records.iter_mut();
            truths.for_each(|it| it.is_compacted = it.record.key() == Some(b"stuck1"));
        });
        tokio::time::sleep_until(cure + secs(20)).await;
        assert_eq!(world.members[&member].handle.state().backlog, 1999);
    });
}

#[test]
fn a_key_whose_records_are_given_up_one_by_one_does_not_hold_the_buffer() {
    simulate(async {
        let (mut world, _) = stuck_world(1, 400);
        world.builder = world.builder.clone().max_attempts(3);
        world.join([0]);
        expect_healthy_records_done(&world).await;
        sleep(secs(60)).await;
        let fetched = world.oracle(|oracle| oracle.fetched_bytes);
        assert!(fetched < 2 * RECORDS * 14, "{fetched}");
    });
}

#[test]
fn a_key_that_recovers_in_the_middle_of_anothers_scan_starts_from_its_own_first_record() {
    simulate(async {
        let began = tokio::time::Instant::now();
        let answer = move |record: &Record| match record.key() {
            Some(b"stuck0") if began.elapsed() < secs(20) => Err("500".into()),
            Some(b"stuck1") if began.elapsed() < ms(20_500) => Err("500".into()),
            _ => Ok(()),
        };
        let builder = builder().max_buffered_records(400).backoff(ms(50), ms(50));
        let mut world = World::new(builder, 1, 0, service(ms(0), answer));
        world.broker.lock().0.fetch_bytes = 400;
        produce(&world, 2, RECORDS);
        world.join([0]);
        world.expect_no_lag(secs(40)).await;
    });
}

#[test]
fn a_slow_key_that_holds_the_buffer_is_named() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let builder = builder().max_buffered_records(100);
        let mut world = World::new(builder, 2, 0, service(secs(1), |_| Ok(())));
        (0..500).for_each(|_| world.produce(1, Some("slow\n"), 10));
        world.join([0, 1]);
        sleep(secs(10)).await;
    });
    let warnings = events.named("buffer_full");
    assert_eq!(warnings.len(), 1);
    assert!(
        warnings[0].contains("partition=1") && warnings[0].contains(r#"key="slow\\n""#),
        "{warnings:?}"
    );
}

#[test]
fn a_key_that_has_recovered_catches_up_with_a_frontier_that_keeps_moving() {
    simulate(async {
        let (mut world, is_cured) = stuck_world(1, 400);
        let member = world.join([0]);
        expect_healthy_records_done(&world).await;
        is_cured.set(true);
        for _ in 0..20_000 {
            produce(&world, 1, 3);
            sleep(ms(3)).await;
        }
        assert_eq!(
            world.members[&member].handle.0.engine().keys_left_in_log(),
            0
        );
    });
}
