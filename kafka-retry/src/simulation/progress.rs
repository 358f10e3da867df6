//! Many records that always fail, and a broker that goes away: nothing waits, and nothing is repeated.

use tokio::time::{Instant, sleep};

use super::events::Events;
use super::world::{World, builder, key_of, service, simulate};
use super::{ms, secs};
use crate::memory::MemberId;
use crate::{Builder, Failure, Record, State};

/// Its size says so, since it may have no key.
fn is_failing(record: &Record) -> bool {
    record.value().unwrap().len() % 2 == 1
}

fn world(builder: Builder) -> World {
    let answer = |record: &Record| {
        if is_failing(record) {
            Err("500".into())
        } else {
            Ok(())
        }
    };
    World::new(builder, 1, 0, service(ms(2), answer))
}

/// One record in so many fails, with a key of its own or none.
fn produce(world: &World, records: usize, one_in: usize, size: usize, has_key: bool) {
    for number in 0..records {
        match number % one_in {
            0 => world.produce(
                0,
                has_key.then(|| format!("bad{number}")).as_deref(),
                size + 1,
            ),
            _ => world.produce(0, Some(&(number % 1000).to_string()), 10),
        }
    }
}

async fn expect_healthy_records_done(world: &World, seconds: u64) {
    let is_done = |world: &World| {
        world.oracle(|it| {
            it.all()
                .all(|it| it.is_done || it.is_compacted || is_failing(&it.record))
        })
    };
    world
        .expect("healthy records finish", secs(seconds), is_done)
        .await;
}

fn metadata(world: &World) -> String {
    world.log(0, |log| log.commit.clone().unwrap().metadata)
}

fn state(world: &World, member: MemberId) -> State {
    world.members[&member].handle.state()
}

fn repeats(world: &World) -> usize {
    world.oracle(|oracle| oracle.repeats)
}

#[test]
fn failing_records_larger_than_the_buffer_hold_nothing_up_and_are_still_retried() {
    for has_key in [true, false] {
        simulate(async {
            let mut world = world(builder().max_buffered_bytes(32_000));
            produce(&world, 3000, 50, 900, has_key);
            world.join([0]);
            expect_healthy_records_done(&world, 10).await;
            let fewest_calls = || {
                world.oracle(|it| {
                    it.all()
                        .filter(|it| is_failing(&it.record))
                        .map(|it| it.calls)
                        .min()
                        .unwrap()
                })
            };
            let before = fewest_calls();
            sleep(secs(60)).await;
            assert!(fewest_calls() >= before + 4);
        });
    }
}

#[test]
fn progress_of_any_size_outlasts_a_restart_and_a_compaction_and_a_new_record_starts_at_once() {
    for (records, one_in, format) in [
        (60_000, 60_000, "kr1"),
        (60_000, 600, "kr2"),
        (60_000, 10, "kr3"),
    ] {
        simulate(async {
            let mut world = world(builder().max_buffered_bytes(128_000));
            produce(&world, records, one_in, 100, true);
            let first = world.join([0]);
            expect_healthy_records_done(&world, 120).await;
            sleep(secs(5)).await;
            assert_eq!(
                (
                    state(&world, first).backlog,
                    state(&world, first).unsaved_records
                ),
                (0, 0)
            );
            world.stop(first).await;
            assert!(metadata(&world).starts_with(format), "{}", metadata(&world));
            let has_used_topic = world.broker.lock().0.progress_topic != Some(Vec::new());
            assert_eq!(has_used_topic, format == "kr3");

            if format != "kr1" {
                // Every record that a mark is at goes, and a later one of its key takes its place.
                (0..records)
                    .step_by(one_in)
                    .for_each(|it| world.produce(0, Some(&format!("bad{it}")), 1));
                world.compact(0);
            }
            (0..1000).for_each(|number| world.produce(0, Some(&format!("new{number}")), 10));
            let fetched = world.oracle(|oracle| oracle.fetched_bytes);
            world.join([0]);
            expect_healthy_records_done(&world, 5).await;
            let fetched = world.oracle(|oracle| oracle.fetched_bytes) - fetched;
            assert!(
                format != "kr1" || fetched < 40_000,
                "{fetched} bytes were fetched"
            );
            assert_eq!(repeats(&world), 0);
        });
    }
}

#[test]
fn inherited_failures_open_no_breaker_and_take_few_calls_and_all_go_soon_after_the_cure() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let cure = Instant::now() + secs(60);
        let answer = move |record: &Record| match is_failing(record) && Instant::now() < cure {
            true => Err("500".into()),
            false => Ok(()),
        };
        let mut world = World::new(builder(), 1, 0, service(ms(20), answer));
        produce(&world, 60_000, 10, 10, true);
        let first = world.join([0]);
        expect_healthy_records_done(&world, 50).await;
        sleep(secs(4)).await;
        world.stop(first).await;

        let calls = |world: &World| world.oracle(|it| it.all().map(|it| it.calls).sum::<u32>());
        let before = calls(&world);
        (0..1000).for_each(|number| world.produce(0, Some(&number.to_string()), 10));
        world.join([0]);
        expect_healthy_records_done(&world, 2).await;
        assert!(calls(&world) - before <= 1120, "{}", calls(&world) - before);
        sleep(secs(1)).await;
        assert!(
            world
                .members
                .values()
                .all(|it| it.handle.state().backlog == 0)
        );
        tokio::time::sleep_until(cure).await;
        world.expect_no_lag(secs(20)).await;
    });
    assert_eq!(events.named("breaker_opened"), [""; 0]);
}

#[test]
fn keys_that_met_only_an_outage_do_not_wait_behind_inherited_failures() {
    simulate(async {
        let outage = Instant::now() + secs(60)..Instant::now() + secs(66);
        let answer = move |record: &Record| match outage.contains(&Instant::now()) {
            true => Err(Failure::unavailable("503")),
            false if is_failing(record) => Err("500".into()),
            false => Ok(()),
        };
        let mut world = World::new(builder(), 1, 0, service(ms(2), answer));
        produce(&world, 30_000, 10, 10, true);
        let first = world.join([0]);
        sleep(secs(61)).await;
        (0..500).for_each(|number| world.produce(0, Some(&(number % 50).to_string()), 10));
        sleep(secs(5)).await;
        world.stop(first).await;
        world.join([0]);
        expect_healthy_records_done(&world, 5).await;
    });
}

#[test]
fn a_member_that_gets_its_partition_back_repeats_nothing_that_its_commit_left_out() {
    simulate(async {
        let mut world = world(builder());
        world.broker.lock().0.progress_topic = None;
        world.oracle(|oracle| oracle.has_room_for_progress = false);
        produce(&world, 30_000, 4, 10, true);
        let member = world.join([0]);
        expect_healthy_records_done(&world, 60).await;
        world.rebalance(member, false, &[0]).await;
        world.rebalance(member, true, &[0]).await;
        sleep(secs(10)).await;
        assert!(state(&world, member).unsaved_records > 0);
        assert_eq!(repeats(&world), 0);
    });
}

#[test]
fn a_write_that_fails_leaves_the_commit_on_the_last_snapshot() {
    simulate(async {
        let mut world = world(builder());
        let member = member_with_a_snapshot(&mut world).await;
        world.broker.lock().0.refuses_progress = true;
        world.oracle(|oracle| oracle.has_room_for_progress = false);
        (0..100).for_each(|_| world.produce(0, None, 10));
        sleep(secs(5)).await;
        assert_eq!(state(&world, member).unsaved_records, 100);
        world.stop(member).await;
        world.join([0]);
        expect_healthy_records_done(&world, 5).await;
        assert_eq!(repeats(&world), 100);
    });
}

#[test]
fn without_the_topic_records_flow_and_a_warning_says_what_a_restart_would_repeat() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let mut world = world(builder());
        world.broker.lock().0.progress_topic = None;
        world.oracle(|oracle| oracle.has_room_for_progress = false);
        produce(&world, 100_000, 20, 10, true);
        let first = world.join([0]);
        expect_healthy_records_done(&world, 60).await;
        sleep(secs(3)).await;
        let State {
            unsaved_records,
            needs_progress_topic,
            ..
        } = state(&world, first);
        assert!(
            needs_progress_topic
                && events.named("metadata_truncated")[0].contains("progress is missing")
        );
        world.stop(first).await;

        let second = world.join([0]);
        expect_healthy_records_done(&world, 60).await;
        assert!(unsaved_records > 0 && repeats(&world) as u64 == unsaved_records);
        world.broker.lock().0.progress_topic = Some(Vec::new());
        sleep(secs(3)).await;
        assert!(!state(&world, second).needs_progress_topic && metadata(&world).starts_with("kr3"));
    });
}

/// Its commit points to the progress topic.
async fn member_with_a_snapshot(world: &mut World) -> MemberId {
    produce(world, 30_000, 4, 10, true);
    let member = world.join([0]);
    expect_healthy_records_done(world, 60).await;
    sleep(secs(10)).await;
    assert!(metadata(world).starts_with("kr3"));
    member
}

#[test]
fn a_deleted_progress_topic_is_noticed_with_or_without_new_progress() {
    for new_records in [0, 1000] {
        simulate(async {
            let mut world = world(builder());
            let member = member_with_a_snapshot(&mut world).await;
            world.broker.lock().0.progress_topic = None;
            world.oracle(|oracle| oracle.has_room_for_progress = false);
            (0..new_records).for_each(|_| world.produce(0, None, 10));
            sleep(secs(if new_records == 0 { 6 } else { 2 })).await;
            let before = state(&world, member);
            assert!(before.needs_progress_topic && before.unsaved_records > 0);

            world.crash(member).await;
            world.join([0]);
            expect_healthy_records_done(&world, 60).await;
            assert_eq!(repeats(&world) as u64, before.unsaved_records);
        });
    }
}

#[test]
fn a_member_that_comes_back_does_not_write_over_the_snapshot_that_is_committed() {
    // The commit points to each of the two keys in one of these.
    for more_snapshots in 0..2 {
        let (events, _guard) = Events::capture();
        simulate(async {
            let mut world = world(builder());
            let member = member_with_a_snapshot(&mut world).await;
            (0..more_snapshots).for_each(|_| world.produce(0, None, 10));
            sleep(secs(3)).await;
            world.lose_assignment(member).await;
            world.log(0, |log| log.refuses_commits = true);
            world.rebalance(member, true, &[0]).await;
            world.produce(0, None, 10);
            sleep(secs(3)).await;
            world.crash(member).await;
            world.join([0]);
            expect_healthy_records_done(&world, 5).await;
            assert_eq!(repeats(&world), 1);
        });
        assert_eq!(events.named("metadata_ignored"), [""; 0]);
    }
}

#[test]
fn a_snapshot_that_is_gone_or_corrupt_and_a_reset_start_at_the_committed_offset() {
    type Change = fn(&World);
    let changes: [(Change, &str); 3] = [
        (
            |world| world.broker.lock().0.progress_topic = Some(Vec::new()),
            "no such record",
        ),
        (
            |world| {
                (world
                    .broker
                    .lock()
                    .0
                    .progress_topic
                    .iter_mut()
                    .flatten()
                    .flatten())
                .for_each(|it| it.1.push('A'))
            },
            "corrupt",
        ),
        (
            |world| {
                world.log(0, |log| {
                    log.commit
                        .as_mut()
                        .unwrap()
                        .metadata
                        .replace_range(..5, "kr3:1")
                })
            },
            "not for its offset",
        ),
    ];
    for (change, cause) in changes {
        let (events, _guard) = Events::capture();
        simulate(async {
            let mut world = world(builder());
            produce(&world, 30_000, 4, 10, true);
            let first = world.join([0]);
            expect_healthy_records_done(&world, 60).await;
            world.stop(first).await;
            change(&world);
            {
                let (cluster, oracle) = &mut *world.broker.lock();
                oracle.partitions[0].snapshots.clear();
                oracle.partitions[0].lose_owner(&cluster.logs[&key_of(0)]);
            }
            world.join([0]);
            expect_healthy_records_done(&world, 60).await;
            assert_eq!(repeats(&world), 22_500);
        });
        let ignored = events.named("metadata_ignored");
        assert!(
            ignored.len() == 1 && ignored[0].contains(cause),
            "{ignored:?}"
        );
    }
}

#[test]
fn retention_beyond_the_commit_skips_no_backlog_whatever_else_fails() {
    for seed in 0..10 {
        simulate(async {
            let mut world = world(builder());
            world.builder.config.set("auto.offset.reset", "latest");
            produce(&world, 1000, 1000, 10, true);
            let first = world.join([0]);
            expect_healthy_records_done(&world, 10).await;
            world.stop(first).await;
            (0..1000).for_each(|_| world.produce(0, None, 10));
            world.delete_before(0, 1000);
            world.log(0, |log| {
                log.commit
                    .as_mut()
                    .unwrap()
                    .metadata
                    .push_str(&"?".repeat(seed % 2))
            });
            world.oracle(|it| {
                (it.failing_requests_percent, it.random) =
                    (50, fastrand::Rng::with_seed(seed as u64))
            });
            world.join([0]);
            expect_healthy_records_done(&world, 60).await;
        });
    }
}

#[test]
fn an_owner_waits_for_progress_that_is_out_of_reach() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let mut world = world(builder());
        produce(&world, 20_000, 20_000, 10, true);
        let first = world.join([0]);
        expect_healthy_records_done(&world, 10).await;
        world.stop(first).await;
        world.set_broker_away(true);
        world.join([0]);
        sleep(secs(100)).await;
        world.set_broker_away(false);
        world.produce(0, Some("new"), 10);
        expect_healthy_records_done(&world, 5).await;
        assert_eq!(repeats(&world), 0);
    });
    assert_eq!(events.named("progress_awaited").len(), 4);
}

#[test]
fn calls_stop_while_no_commit_lands_and_a_member_that_comes_back_knows_what_it_finished() {
    simulate(async {
        let mut world = World::new(builder(), 1, 0, service(ms(50), |_| Ok(())));
        (0..40_000).for_each(|number| world.produce(0, Some(&(number % 1000).to_string()), 10));
        let member = world.join([0]);
        let done = |world: &World| {
            world.oracle(|it| it.all().filter(|it| it.first_done_at.is_some()).count())
        };
        sleep(secs(2)).await;
        world.set_broker_away(true);
        sleep(secs(11)).await;
        let before = done(&world);
        assert_eq!(state(&world, member).backlog, 40_000 - before as u64);
        sleep(secs(34)).await;
        assert!(done(&world) == before && before > 10_000);

        world.lose_assignment(member).await;
        sleep(secs(10)).await;
        world.set_broker_away(false);
        world.rebalance(member, true, &[0]).await;
        world.expect_no_lag(secs(30)).await;
        assert_eq!(repeats(&world), 0);
    });
}

#[test]
fn a_log_that_was_written_anew_is_not_skipped() {
    simulate(async {
        let mut world = world(builder().max_buffered_bytes(128_000));
        produce(&world, 20_000, 20_000, 10, true);
        let first = world.join([0]);
        expect_healthy_records_done(&world, 60).await;
        world.stop(first).await;
        world.truncate(0, 10_000);
        (0..15_000).for_each(|number| world.produce(0, Some(&number.to_string()), 10));
        world.join([0]);
        expect_healthy_records_done(&world, 60).await;
        assert_eq!(repeats(&world), 0);
    });
}
