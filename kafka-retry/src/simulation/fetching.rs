//! Backlogs on generated topics and links: the workers stay busy, and little is fetched twice.

use fastrand::Rng;
use tokio::time::{Instant, sleep};

use super::world::{World, builder, service, simulate};
use super::{ms, secs};
use crate::Record;

/// A sixty-fourth of the default, and so are all other sizes.
const BUFFER: usize = 512 << 10;
const RECORD: usize = 64;

fn backlog(world: &World, partition: usize, records: usize) {
    (0..records).for_each(|_| world.produce(partition, None, RECORD));
}

fn handled(world: &World) -> usize {
    world.oracle(|it| it.all().filter(|it| it.is_done).count())
}

#[test]
fn the_workers_stay_busy_on_any_link_and_little_is_fetched_twice() {
    for seed in 0..40 {
        simulate(async {
            let mut random = Rng::with_seed(seed);
            let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
            let (busy, idle) = (pick(&[1, 3, 12, 50]), pick(&[0, 9]));
            let (round_trip, unpacking) = (pick(&[0, 5, 50, 200]), pick(&[1, 1, 4, 16]));
            let rate = pick(&[100, 1000, 5000]);
            let case = format!(
                "{busy} busy partitions, {round_trip} ms away, unpacking {unpacking} times, {rate} calls a second"
            );
            let builder = builder().max_buffered_bytes(BUFFER).concurrency(rate / 100);
            let mut world = World::new(builder, busy + idle, seed, service(ms(10), |_| Ok(())));
            {
                let cluster = &mut world.broker.lock().0;
                cluster.fetch_bytes *= unpacking;
                cluster.round_trip = ms(round_trip as u64);
            }
            (0..busy).for_each(|it| backlog(&world, it, (rate * 20 + 20_000) / busy));
            let member = world.join(0..busy + idle);
            sleep(secs(20)).await;

            let held = world.members[&member].handle.0.engine().load().bytes;
            let (handled, fetched) = (handled(&world), world.oracle(|it| it.fetched_bytes));
            // The end of each partition's first turn may throw a fetch away.
            let first_turns = busy * world.broker.lock().0.fetch_bytes;
            let used = held + handled * RECORD;
            assert!(handled >= rate * 18, "{case}: {handled} handled");
            assert!(
                fetched <= 2 * used + first_turns,
                "{case}: {fetched} fetched for {used}"
            );
        });
    }
}

#[test]
fn a_backlog_beside_idle_partitions_is_fetched_once_however_small_the_buffer() {
    for buffer in [100, 4000] {
        simulate(async {
            let builder = builder().max_buffered_records(buffer);
            let mut world = World::new(builder, 12, 0, service(ms(10), |_| Ok(())));
            backlog(&world, 5, 60_000);
            world.join(0..12);
            world.expect_no_lag(secs(60)).await;
            assert_eq!(world.oracle(|it| it.fetched_bytes), 60_000 * RECORD);
        });
    }
}

#[test]
fn a_quiet_partition_waits_a_round_or_two_at_most_beside_a_backlog() {
    simulate(async {
        let builder = builder().max_buffered_bytes(BUFFER).concurrency(2);
        let mut world = World::new(builder, 2, 0, service(ms(10), |_| Ok(())));
        backlog(&world, 0, 60_000);
        world.join(0..2);
        for _ in 0..100 {
            sleep(ms(730)).await;
            backlog(&world, 1, 1);
            let is_done = |world: &World| world.oracle(|it| it.all().last().unwrap().is_done);
            world.expect("it is handled", ms(1500), is_done).await;
        }
    });
}

async fn world_whose_fetch_has_grown(records: usize) -> World {
    let builder = builder().max_buffered_bytes(BUFFER);
    let mut world = World::new(builder, 1, 0, service(ms(5), |_| Ok(())));
    world.broker.lock().0.round_trip = ms(200);
    backlog(&world, 0, records);
    world.join([0]);
    sleep(secs(3)).await;
    assert!(handled(&world) > 20_000, "the fetch has grown");
    world
}

#[test]
fn a_compressible_backlog_after_a_quiet_minute_costs_no_large_fetch() {
    simulate(async {
        let world = world_whose_fetch_has_grown(30_000).await;
        sleep(secs(65)).await;
        world.members.values().for_each(|it| it.handle.pause());
        world.broker.lock().0.fetch_bytes *= 16;
        backlog(&world, 0, 40_000);
        sleep(secs(10)).await;
        let ahead = world.oracle(|it| it.fetched_bytes) - handled(&world) * RECORD;
        assert!((BUFFER / 2..BUFFER).contains(&ahead), "{ahead}");
    });
}

#[test]
fn a_backlog_that_turns_compressible_costs_one_large_fetch() {
    simulate(async {
        let world = world_whose_fetch_has_grown(200_000).await;
        world.broker.lock().0.fetch_bytes *= 16;
        sleep(secs(5)).await;
        let unused = world.oracle(|it| it.fetched_bytes) - handled(&world) * RECORD;
        // Three sixteenths of the buffer unpack to three buffers.
        assert!((BUFFER * 2..BUFFER * 4).contains(&unused), "{unused}");
        let most = world.oracle(|it| it.fetched_bytes);
        for _ in 0..100 {
            sleep(ms(20)).await;
            let ahead = world.oracle(|it| it.fetched_bytes) - most;
            assert!(ahead < BUFFER * 4, "{ahead}");
        }
    });
}

#[test]
fn keys_that_recover_catch_up_with_a_frontier_whose_fetch_has_grown() {
    for (round_trip, records_per_second) in [(50, 3000), (1500, 100)] {
        simulate(async {
            let cure = Instant::now() + secs(100);
            let answer = move |record: &Record| match record.key() {
                Some(b"always") => Err("500".into()),
                Some(_) if Instant::now() < cure => Err("500".into()),
                _ => Ok(()),
            };
            let builder = builder().max_buffered_bytes(BUFFER);
            let mut world = World::new(builder, 1, 0, service(ms(1), answer));
            world.broker.lock().0.round_trip = ms(round_trip);
            world.produce(0, Some("always"), RECORD);
            world.join([0]);
            for _ in 0..2000 {
                backlog(&world, 0, records_per_second / 20);
                for number in 0..records_per_second / 20 {
                    world.produce(0, Some(&(number % 10).to_string()), RECORD);
                }
                sleep(ms(100)).await;
            }
            let waiting = world.oracle(|it| it.all().filter(|it| !it.is_done).count());
            assert!(
                waiting < records_per_second * 10,
                "{waiting} wait, {round_trip} ms away"
            );
        });
    }
}
