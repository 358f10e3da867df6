//! How much finished work a member leaves uncommitted, and when its calls wait for a commit.

use tokio::time::sleep;

use super::events::Events;
use super::world::{World, builder, service, simulate};
use super::{ms, secs};

/// A thousand records, and the 320 that end until the poller looks again.
const PER_COMMIT: usize = 1320;

/// It handles 6,400 records a second.
fn busy_world(session_timeout: &str, partitions: usize) -> World {
    let mut world = World::new(builder(), partitions, 0, service(ms(10), |_| Ok(())));
    (world.builder.config).set("session.timeout.ms", session_timeout);
    (0..40_000).for_each(|number| world.produce(0, Some(&(number % 1000).to_string()), 10));
    world
}

async fn repeats_of_the_next_owner(world: &mut World) -> usize {
    world.join([0]);
    world.expect_no_lag(secs(30)).await;
    world.oracle(|oracle| oracle.repeats)
}

#[test]
fn a_busy_member_that_crashes_repeats_about_a_thousand_records_at_most() {
    for crash_after in [900, 1450, 1950] {
        simulate(async {
            let mut world = busy_world("45000", 1);
            let member = world.join([0]);
            sleep(ms(crash_after)).await;
            world.crash(member).await;
            let repeats = repeats_of_the_next_owner(&mut world).await;
            assert!(repeats <= PER_COMMIT, "{repeats}");
        });
    }
}

#[test]
fn a_session_that_would_not_outlast_the_coordinator_stops_calls_as_soon_as_a_commit_is_late() {
    simulate(async {
        let mut world = busy_world("6000", 1);
        let member = world.join([0]);
        sleep(secs(1)).await;
        world.set_broker_away(true);
        sleep(secs(6)).await;
        world.lose_assignment(member).await;
        world.set_broker_away(false);
        let repeats = repeats_of_the_next_owner(&mut world).await;
        // A commit is late after 200 ms, and the poller sees that within 50 ms more. Then 64 calls end.
        assert!(
            (1000..=PER_COMMIT + 1600 + 64).contains(&repeats),
            "{repeats}"
        );
    });
}

#[test]
fn a_member_whose_work_comes_in_bursts_never_waits_for_commits_that_land() {
    simulate(async {
        let mut world = busy_world("6000", 1);
        world.join([0]);
        world.expect_no_lag(secs(8)).await;
        for pause in [100, 300, 700, 1500, 4000] {
            (0..3200).for_each(|_| world.produce(0, None, 10));
            let is_done = |world: &World| world.oracle(|it| it.all().all(|it| it.is_done));
            world.expect("the burst is done", ms(620), is_done).await;
            sleep(ms(pause)).await;
        }
    });
}

#[test]
fn a_partition_whose_commits_are_refused_stops_no_other() {
    let (events, _guard) = Events::capture();
    simulate(async {
        let mut world = busy_world("45000", 2);
        world.log(0, |log| log.refuses_commits = true);
        world.produce(1, None, 10);
        world.join([0, 1]);
        sleep(secs(30)).await;
        world.produce(1, None, 10);
        let is_committed =
            |world: &World| world.log(1, |log| log.commit.clone().unwrap().offset == 2);
        world.expect("it is committed", secs(4), is_committed).await;
    });
    assert!(!events.named("commit_failed").is_empty());
}
