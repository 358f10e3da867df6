//! Random histories of a group. One follows from its seed alone: to look into it, run that seed.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use fastrand::Rng;
use tokio::time::sleep;

use super::oracle::{Oracle, Seen};
use super::world::{Service, World, builder, simulate};
use super::{ms, secs};
use crate::{Failure, Ordering, Record};

#[test]
fn the_promises_hold_in_random_histories() {
    run_histories(0..1000);
}

#[test]
#[ignore = "takes minutes: make test-long"]
fn long_the_promises_hold_in_5000_histories() {
    run_histories(0..5000);
}

fn run_histories(seeds: Range<u64>) {
    let mut seen: HashMap<Seen, u64> = HashMap::new();
    for seed in seeds.clone() {
        let history = std::panic::catch_unwind(|| simulate(run_history(seed)));
        for case in history.unwrap_or_else(|_| panic!("in the history with seed {seed}")) {
            *seen.entry(case).or_default() += 1;
        }
    }
    let often = seen.values().filter(|count| **count > seeds.end / 100);
    assert_eq!(often.count(), 8, "the histories are too tame: {seen:?}");
}

#[derive(Clone, Copy, PartialEq)]
enum Weather {
    Flaky(u8),
    Outage,
    Throttling,
    /// Only the stuck keys fail.
    Fair,
    Cured,
}

fn is_stuck(record: &Record) -> bool {
    record
        .key()
        .map_or(record.value().unwrap().len() % 2 == 1, |key| {
            key.starts_with(b"stuck")
        })
}

fn random_service(weather: Rc<Cell<Weather>>, mut random: Rng) -> Service {
    Box::new(move |records| {
        let weather = weather.get();
        let latency = match random.u8(..40) {
            0..10 => ms(0),
            10 if matches!(weather, Weather::Flaky(_)) => secs(3600),
            _ => ms(random.u64(..300)),
        };
        let fails_as_a_whole = random.u8(..4) == 0;
        let answer = |record: &Record| match (weather, random.u8(..100)) {
            (Weather::Cured, _) => Ok(()),
            (Weather::Outage, _) => Err(Failure::unavailable("down")),
            (Weather::Throttling, ..70) => Err(Failure::throttled("slow down").with_delay(ms(300))),
            _ if is_stuck(record) => Err(Failure::retry("stuck")),
            (Weather::Flaky(_), 0) => Err(Failure::permanent("malformed")),
            (Weather::Flaky(percent), roll) if roll < percent => Err(Failure::retry("flaky")),
            _ => Ok(()),
        };
        let results: Vec<Result<(), Failure>> = records.iter().map(answer).collect();
        match fails_as_a_whole {
            true => (latency, results.into_iter().map(|it| it.map(Ok)).collect()),
            false => (latency, Ok(results)),
        }
    })
}

struct History {
    world: World,
    random: Rng,
    weather: Rc<Cell<Weather>>,
    partitions: usize,
    keys: u8,
    stuck_percent: u8,
    stuck_keys: u8,
    stuck_size: usize,
}

async fn run_history(seed: u64) -> HashSet<Seen> {
    let mut history = History::new(seed);
    for partition in 0..history.partitions {
        history.produce(partition, 60);
    }
    history.assign_all().await;
    for _ in 0..12 {
        let pause = [20, 500, 4000][history.random.usize(..3)];
        sleep(ms(history.random.u64(..pause))).await;
        history.disturb().await;
    }

    history.weather.set(Weather::Fair);
    history.world.set_broker_away(false);
    history
        .world
        .oracle(|oracle| oracle.failing_requests_percent = 0);
    history.assign_all().await;
    let world = &history.world;
    world
        .members
        .values()
        .for_each(|member| member.handle.resume());
    let is_done = |world: &World| world.oracle(|oracle| are_healthy_records_done(oracle));
    world
        .expect("healthy records finish", secs(180), is_done)
        .await;
    history.weather.set(Weather::Cured);
    world.expect_no_lag(secs(180)).await;

    // A member that crashed with a second reader keeps the broker alive.
    world
        .broker
        .lock()
        .0
        .logs
        .values_mut()
        .for_each(|log| log.records = Vec::new());
    for id in history.members() {
        history.world.crash(id).await;
    }
    history.world.oracle(|oracle| {
        oracle.partitions = Vec::new();
        std::mem::take(&mut oracle.seen)
    })
}

fn are_healthy_records_done(oracle: &Oracle) -> bool {
    oracle.partitions.iter().all(|partition| {
        let mut is_blocked = false;
        partition.records.iter().all(|truth| {
            is_blocked |= oracle.ordering == Ordering::Partition && is_stuck(&truth.record);
            let is_exempt = is_blocked || is_stuck(&truth.record) || truth.is_compacted;
            let is_remembered = partition
                .owner
                .is_some_and(|owner| truth.known_to.contains(&owner));
            is_exempt
                || truth.is_done
                || is_remembered
                || truth.record.offset() < partition.log_start
        })
    })
}

impl History {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let orderings = [
            Ordering::Key,
            Ordering::Key,
            Ordering::Key,
            Ordering::Partition,
            Ordering::None,
        ];
        let builder = builder()
            .ordering(orderings[random.usize(..5)])
            .concurrency(random.usize(1..8))
            .max_attempts((random.u8(..3) == 0).then(|| random.u32(1..5)))
            .max_calls_per_second((random.u8(..8) == 0).then_some(30.0))
            .backoff(ms(50), ms(1000))
            .attempt_timeout(secs(2))
            .drain_timeout(ms(500))
            .breaker_thresholds(random.u32(3..20), random.usize(1..4))
            .max_buffered_records(random.usize(1..80))
            .max_buffered_bytes(random.usize(1..5000));
        let weather = Rc::new(Cell::new(Weather::Flaky(random.u8(..60))));
        let (partitions, service) = (
            random.usize(1..4),
            random_service(weather.clone(), random.fork()),
        );
        let mut world = World::new(builder, partitions, seed, service);
        world.batches = (random.u8(..3) == 0).then(|| (random.usize(1..10), ms(random.u64(..200))));
        {
            let (cluster, oracle) = &mut *world.broker.lock();
            cluster.fetch_bytes = random.usize(1..300);
            cluster.max_metadata_bytes = if random.u8(..6) == 0 {
                random.usize(..60)
            } else {
                [4096, 84, 84][random.usize(..3)]
            };
            cluster.progress_topic.take_if(|_| random.u8(..8) == 0);
            let has_topic = cluster.progress_topic.is_some() && cluster.max_metadata_bytes >= 84;
            oracle.has_room_for_progress = has_topic || cluster.max_metadata_bytes == 4096;
            oracle.failing_requests_percent = if random.u8(..4) == 0 { 30 } else { 0 };
        }
        Self {
            keys: random.u8(1..12),
            stuck_keys: [1, 2, 40][random.usize(..3)],
            stuck_size: [20, 1000][random.usize(..2)],
            stuck_percent: if random.u8(..3) == 0 {
                0
            } else {
                random.u8(..60)
            },
            world,
            random,
            weather,
            partitions,
        }
    }

    fn members(&self) -> Vec<usize> {
        let mut members: Vec<usize> = self.world.members.keys().copied().collect();
        members.sort_unstable();
        members
    }

    fn produce(&mut self, partition: usize, most: usize) {
        for _ in 0..self.random.usize(1..most) {
            let is_stuck = self.random.u8(..100) < self.stuck_percent;
            let key = match (is_stuck, self.random.u8(..10)) {
                (_, 0) => None,
                (true, _) => Some(format!("stuck{}", self.random.u8(..self.stuck_keys))),
                (false, _) => Some(self.random.u8(..self.keys).to_string()),
            };
            // Without a key, an odd size marks it as stuck.
            let size = self
                .random
                .usize(..if is_stuck { self.stuck_size } else { 20 })
                * 2;
            self.world
                .produce(partition, key.as_deref(), size + usize::from(is_stuck));
            // Compaction and transactions leave gaps.
            let gap = self.random.i64(-8..3).max(0);
            self.world.log(partition, |log| log.end += gap);
        }
    }

    async fn assign_all(&mut self) {
        while self.world.members.len() < 2 {
            let id = self.world.join([]);
            self.world.settle(id).await;
        }
        for partition in 0..self.partitions {
            if self
                .world
                .oracle(|oracle| oracle.partitions[partition].owner.is_none())
            {
                let member = self.members()[self.random.usize(..2)];
                self.world.rebalance(member, true, &[partition]).await;
            }
        }
    }

    async fn disturb(&mut self) {
        let member = self.members()[self.random.usize(..2)];
        let partition = self.random.usize(..self.partitions);
        let owner = self
            .world
            .oracle(|oracle| oracle.partitions[partition].owner);
        match (self.random.u8(..19), owner) {
            (0, _) => self.world.crash(member).await,
            (1, _) => self.world.stop(member).await,
            (2, _) => self.world.lose_assignment(member).await,
            (3..7, Some(owner)) => self.world.rebalance(owner, false, &[partition]).await,
            (7, Some(owner)) => {
                self.world.rebalance(owner, false, &[partition]).await;
                // Until the dropped calls have been noted.
                sleep(ms(1)).await;
                let (committed, end) = self.world.log(partition, |log| {
                    (
                        log.commit.as_ref().map_or(0, |it| it.offset).max(log.start),
                        log.end,
                    )
                });
                self.world
                    .truncate(partition, self.random.i64(committed..=end));
                self.produce(partition, 6);
            }
            (8, _) if self.random.bool() => {
                let (start, end) = self.world.log(partition, |log| (log.start, log.end));
                self.world
                    .delete_before(partition, self.random.i64(start..=end));
            }
            (9, _) => {
                let handle = &self.world.members[&member].handle;
                if handle.state().is_paused {
                    handle.resume()
                } else {
                    handle.pause()
                }
            }
            (10..13, _) => {
                let flaky = Weather::Flaky(self.random.u8(..100));
                let weathers = [
                    flaky,
                    Weather::Outage,
                    Weather::Throttling,
                    Weather::Fair,
                    Weather::Cured,
                ];
                self.weather.set(weathers[self.random.usize(..5)]);
            }
            (13, _) => self.world.compact(partition),
            (14..16, _) => {
                let is_away = self.world.broker.lock().0.is_away;
                self.world.set_broker_away(!is_away);
                sleep(secs(self.random.u64(..20))).await;
            }
            _ => self.produce(partition, 40),
        }
        self.assign_all().await;
    }
}
