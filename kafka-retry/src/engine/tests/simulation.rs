//! Drives two engines through random histories of a group, on a virtual clock, and checks after
//! every step that nothing is lost, repeated without cause, out of order or over the limits.
//!
//! A history follows from its seed alone. To look into one, call `run_history` with that seed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::model::{Log, MAX_RECORD_BYTES};
use crate::Ordering;
use crate::engine::{Backoff, Engine, Load, Margin, Outcome, PartitionId, Policy, Task, Verdict};
use crate::failure::FailureKind;
use crate::record::{BatchBuilder, Source};
use crate::settings::GiveUp;

const HISTORIES: u64 = 100_000;

#[test]
fn the_promises_hold_in_random_histories() {
    let mut seen = Seen::default();
    for seed in 0..HISTORIES {
        let history = std::panic::AssertUnwindSafe(|| run_history(seed, &mut seen));
        assert!(
            std::panic::catch_unwind(history).is_ok(),
            "in the history with seed {seed}"
        );
    }
    let counts = [
        seen.skipped,
        seen.stale_reports,
        seen.truncated_commits,
        seen.full_buffers,
        seen.open_breakers,
        seen.dead_letters,
    ];
    assert!(
        counts.iter().all(|count| *count > 1000),
        "the histories are too tame: {seen:?}"
    );
}

/// How often the histories reached the cases that the checks are for.
#[derive(Debug, Default)]
struct Seen {
    skipped: u64,
    stale_reports: u64,
    truncated_commits: u64,
    full_buffers: u64,
    open_breakers: u64,
    dead_letters: u64,
}

struct Member {
    engine: Engine,
    running: Vec<Task>,
}

struct Owner {
    member: usize,
    id: PartitionId,
    source: Arc<Source>,
    /// The index of the next record to fetch.
    fetched: usize,
    is_draining: bool,
}

struct World<'a> {
    random: Rng,
    now: Instant,
    policy: Policy,
    keys: u8,
    failure_percent: u8,
    logs: Vec<Log>,
    owners: Vec<Option<Owner>>,
    members: [Member; 2],
    batch: BatchBuilder,
    seen: &'a mut Seen,
}

fn run_history(seed: u64, seen: &mut Seen) {
    let mut world = World::new(seed, seen);
    // Some histories are an outage, long and calm enough for the breaker to open.
    let (steps, calm) = if world.failure_percent == 100 {
        (500, 1000)
    } else {
        (100, 100)
    };
    for _ in 0..steps {
        let (partition, member) = (
            world.random.usize(..world.logs.len()),
            world.random.usize(..2),
        );
        if world.random.u32(..calm) < 12 {
            world.disturb(partition, member);
        } else {
            world.work(partition, member);
        }
    }

    world.failure_percent = 0;
    for _ in 0..1000 {
        if world
            .logs
            .iter()
            .all(|log| log.committed_offset() == log.end)
        {
            return;
        }
        world.settle();
    }
    panic!("the lag never reached 0");
}

impl<'a> World<'a> {
    fn new(seed: u64, seen: &'a mut Seen) -> Self {
        let mut random = Rng::with_seed(seed);
        let policy = Policy {
            ordering: [
                Ordering::Key,
                Ordering::Key,
                Ordering::Partition,
                Ordering::None,
            ][random.usize(..4)],
            concurrency: random.usize(1..8),
            max_attempts: random.bool().then(|| random.u32(1..5)),
            backoff: Backoff {
                initial: Duration::from_millis(10),
                max: Duration::from_millis(100),
            },
            attempt_timeout: Duration::from_secs(1),
            breaker: true,
            give_up: if random.u8(..4) == 0 {
                GiveUp::Discard
            } else {
                GiveUp::DeadLetter(String::new())
            },
            buffer: Load {
                records: random.usize(1..50),
                bytes: random.usize(1..1500),
            },
        };
        let keys = random.u8(1..12);
        let mut logs: Vec<Log> = (0..random.usize(1..4)).map(|_| Log::default()).collect();
        logs.iter_mut()
            .for_each(|log| log.append(random.usize(1..20), keys, &mut random));
        Self {
            now: Instant::now(),
            keys,
            failure_percent: if random.u8(..16) == 0 {
                100
            } else {
                random.u8(..80)
            },
            owners: logs.iter().map(|_| None).collect(),
            logs,
            members: [(); 2].map(|()| Member {
                engine: Engine::new(policy.clone(), seed),
                running: Vec::new(),
            }),
            batch: BatchBuilder::default(),
            policy,
            random,
            seen,
        }
    }

    fn work(&mut self, partition: usize, member: usize) {
        let Some(owner) = &self.owners[partition] else {
            return self.assign(partition, member);
        };
        if owner.is_draining && self.members[owner.member].engine.active(owner.id) == 0 {
            return self.hand_over(partition);
        }
        let member = owner.member;
        match self.random.u8(..10) {
            0..2 => self.fetch(partition),
            2..5 => self.start(member),
            5..8 => (0..self.random.u8(1..4)).for_each(|_| self.complete(member)),
            8 => self.now += Duration::from_millis(self.random.u64(..300)),
            _ => _ = self.commit(partition),
        }
    }

    fn disturb(&mut self, partition: usize, member: usize) {
        match (self.random.u8(..12), &mut self.owners[partition]) {
            (0, _) => self.crash(member),
            (1..3, _) => self.logs[partition].append(3, self.keys, &mut self.random),
            (3..6, None) => self.logs[partition].rewrite_tail(self.keys, &mut self.random),
            (_, None) => {}
            // The assignment is lost.
            (3, Some(_)) => self.release(partition, false),
            // The drain's deadline has come.
            (
                _,
                Some(Owner {
                    is_draining: true, ..
                }),
            ) => self.hand_over(partition),
            (_, Some(owner)) => {
                owner.is_draining = true;
                self.members[owner.member].engine.drain(owner.id);
            }
        }
    }

    /// One round of a group in which nothing goes wrong any more.
    fn settle(&mut self) {
        self.now += Duration::from_secs(1);
        for partition in 0..self.logs.len() {
            match &self.owners[partition] {
                None => self.assign(partition, 0),
                Some(owner) if owner.is_draining => self.hand_over(partition),
                Some(_) => {
                    self.fetch(partition);
                    self.commit(partition);
                }
            }
        }
        for member in [0, 1, 0, 1, 0, 1] {
            self.start(member);
            while !self.members[member].running.is_empty() {
                self.complete(member);
            }
        }
    }

    fn assign(&mut self, partition: usize, member: usize) {
        let log = &mut self.logs[partition];
        log.records
            .iter_mut()
            .for_each(|record| record.is_tried = false);
        self.owners[partition] = Some(Owner {
            member,
            id: self.members[member].engine.assign(log.checkpoint()),
            source: Source::new("", partition as i32),
            fetched: log.index_of(log.committed_offset()),
            is_draining: false,
        });
    }

    fn fetch(&mut self, partition: usize) {
        let (owner, log) = (
            self.owners[partition].as_mut().unwrap(),
            &self.logs[partition],
        );
        let engine = &mut self.members[owner.member].engine;
        let room = engine.room(owner.id, Margin::None);
        if owner.fetched == log.records.len() {
            return engine.advance(owner.id, log.end);
        }
        if room.is_exhausted() {
            assert!(
                engine.partitions[owner.id].load.records > 0,
                "an empty partition has no room"
            );
            self.seen.full_buffers += 1;
            return;
        }
        for record in log.records[owner.fetched..]
            .iter()
            .take(room.records.min(self.random.usize(1..10)))
        {
            if self.batch.size() < room.bytes {
                record.add_to(&mut self.batch);
            }
        }
        owner.fetched += self.batch.len();
        engine.push(owner.id, self.batch.seal(&owner.source, self.now));

        // Promise 8. Each partition may go over by one record.
        let (limit, over) = (self.policy.buffer, self.logs.len());
        assert!(
            engine.load.records <= limit.records + over,
            "too many records"
        );
        assert!(
            engine.load.bytes <= limit.bytes + over * MAX_RECORD_BYTES,
            "too many bytes"
        );
        let held = engine.jobs.len();
        assert!(
            held <= engine.load.records && engine.backoffs.len() <= held,
            "records are held unaccounted"
        );
    }

    fn start(&mut self, index: usize) {
        let member = &mut self.members[index];
        let first_new = member.running.len();
        member.engine.start(self.now, &mut member.running);
        for task in member.running[first_new..]
            .iter()
            .filter(|task| task.dead_letter.is_none())
        {
            let (partition, offset) = (task.record.partition() as usize, task.record.offset());
            let (owner, log) = (
                self.owners[partition].as_ref().unwrap(),
                &mut self.logs[partition],
            );
            let record = log.index_of(offset);
            // Promises 7 and 3.
            assert!(
                owner.member == index && !owner.is_draining,
                "started on a partition that is going"
            );
            assert!(!log.records[record].is_done, "repeated offset {offset}");
            assert!(
                !log.is_blocked(record, self.policy.ordering),
                "offset {offset} is out of order"
            );
            let twins = member.running.iter().filter(|other| {
                Arc::ptr_eq(other.record.source(), &owner.source) && other.record.offset() == offset
            });
            assert_eq!(twins.count(), 1, "offset {offset} runs twice");
            log.records[record].is_tried = true;
        }

        let is_attempt =
            |task: &&Task| task.dead_letter.is_none() && !task.record.source().has_ended();
        let attempts = member.running.iter().filter(is_attempt).count();
        assert!(
            attempts <= self.policy.concurrency,
            "too many attempts at once"
        );
        if member.engine.is_breaker_open() {
            self.seen.open_breakers += 1;
        } else if attempts < self.policy.concurrency {
            self.assert_nothing_waits_needlessly(index);
        }
    }

    /// Promise 3: with a worker free, a record waits only for its own key, or its own backoff.
    fn assert_nothing_waits_needlessly(&self, member: usize) {
        for (owner, log) in self.owners.iter().zip(&self.logs) {
            let Some(owner) = owner
                .as_ref()
                .filter(|owner| owner.member == member && !owner.is_draining)
            else {
                continue;
            };
            for (index, record) in log.records[..owner.fetched].iter().enumerate() {
                let has_cause = record.is_done
                    || record.is_tried
                    || log.is_blocked(index, self.policy.ordering);
                assert!(
                    has_cause,
                    "offset {} waits although a worker is free",
                    record.offset
                );
            }
        }
    }

    /// Ends a random task, which may be one of an assignment that is over.
    fn complete(&mut self, member: usize) {
        let member = &mut self.members[member];
        if member.running.is_empty() {
            return;
        }
        let task = member
            .running
            .swap_remove(self.random.usize(..member.running.len()));
        let fails = self.random.u8(..100) < self.failure_percent;
        let kind = if self.random.u8(..20) == 0 {
            FailureKind::Permanent
        } else {
            FailureKind::Retry
        };
        let outcome = match (fails, &task.dead_letter) {
            (false, _) => Outcome::Done,
            (true, None) => Outcome::Failed(kind, String::new()),
            (true, Some(_)) => Outcome::DeadLetterFailed,
        };
        let verdict = member.engine.report(task.ticket, outcome, self.now);
        if task.record.source().has_ended() {
            assert!(verdict.is_none(), "stale work had an effect");
            self.seen.stale_reports += 1;
            return;
        }
        let gave_up = matches!(verdict, Some(Verdict::GaveUp { .. }));
        if gave_up && kind != FailureKind::Permanent {
            assert_eq!(
                Some(task.record.attempt()),
                self.policy.max_attempts,
                "gave up too early or too late"
            );
        }
        let log = &mut self.logs[task.record.partition() as usize];
        let index = log.index_of(task.record.offset());
        log.records[index].is_done = !fails || (gave_up && self.policy.give_up == GiveUp::Discard);
        self.seen.dead_letters += u64::from(!fails && task.dead_letter.is_some());
    }

    /// Says whether the broker now knows all of the partition's progress.
    fn commit(&mut self, partition: usize) -> bool {
        let owner = self.owners[partition].as_ref().unwrap();
        let Some(checkpoint) = self.members[owner.member]
            .engine
            .checkpoints()
            .remove(&owner.id)
        else {
            return true;
        };
        let commit = match self.random.u8(..10) {
            0 => return false,
            1 => checkpoint.encode(self.random.usize(..20)),
            _ => checkpoint.encode(4096),
        };
        let is_whole = !commit.truncated;
        self.seen.truncated_commits += u64::from(commit.truncated);
        self.logs[partition].accept(commit);
        is_whole
    }

    fn hand_over(&mut self, partition: usize) {
        let is_clean = self.commit(partition);
        self.release(partition, is_clean);
    }

    fn release(&mut self, partition: usize, is_clean: bool) {
        let owner = self.owners[partition].take().unwrap();
        let engine = &mut self.members[owner.member].engine;
        owner.source.end();
        engine.release(owner.id);
        self.seen.skipped += std::mem::take(&mut engine.skipped);
        if engine.partitions.is_empty() {
            assert_eq!(
                (engine.load, engine.jobs.len(), engine.attempts),
                (Load::default(), 0, 0),
                "something leaked"
            );
        }
        if !is_clean {
            self.logs[partition].fall_back_to_commit();
        }
    }

    fn crash(&mut self, member: usize) {
        for partition in 0..self.logs.len() {
            if self.owners[partition]
                .take_if(|owner| owner.member == member)
                .is_some()
            {
                self.logs[partition].fall_back_to_commit();
            }
        }
        self.members[member] = Member {
            engine: Engine::new(self.policy.clone(), self.random.u64(..)),
            running: Vec::new(),
        };
    }
}
