//! The backoff, the breaker and fairness, on a virtual clock.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rdkafka::Timestamp;

use crate::Record;
use crate::engine::{Backoff, Engine, Margin, Outcome, PartitionId, Policy, Task, Verdict};
use crate::failure::FailureKind;
use crate::record::{Batch, BatchBuilder, Fetched, Source};
use crate::settings::{GiveUp, LONGEST_WAIT, Settings};
use crate::telemetry::Throttle;

const TICK: Duration = Duration::from_millis(10);

/// An engine with the default policy, whose every attempt takes one tick.
struct Rig {
    engine: Engine,
    now: Instant,
    calls: Vec<Record>,
    given_up: usize,
}

impl Rig {
    fn new(change: impl FnOnce(&mut Policy)) -> Self {
        let mut policy = Policy {
            give_up: GiveUp::Discard,
            ..Settings::new(Vec::new()).policy
        };
        change(&mut policy);
        let mut engine = Engine::new(policy, 1);
        engine.assign(None);
        Self {
            engine,
            now: Instant::now(),
            calls: Vec::new(),
            given_up: 0,
        }
    }

    fn push(&mut self, id: PartitionId, offsets: Range<i64>, keys: i64) -> Weak<Batch> {
        let mut batch = BatchBuilder::default();
        for offset in offsets {
            let key = (offset % keys).to_be_bytes();
            batch.push(
                Fetched {
                    offset,
                    timestamp: Timestamp::NotAvailable,
                    leader_epoch: 0,
                    key: Some(&key),
                    value: None,
                },
                [],
            );
        }
        let batch = batch.seal(&Source::new("", id as i32), self.now);
        self.engine.push(id, Arc::clone(&batch));
        Arc::downgrade(&batch)
    }

    fn start(&mut self) -> Vec<Task> {
        let mut tasks = Vec::new();
        self.engine.start(self.now, &mut tasks);
        tasks
    }

    fn end(&mut self, task: Task, fails: bool) {
        let outcome = if fails {
            Outcome::Failed(FailureKind::Retry, String::new())
        } else {
            Outcome::Done
        };
        let verdict = self.engine.report(task.ticket, outcome, self.now);
        self.given_up += usize::from(matches!(verdict, Some(Verdict::GaveUp { .. })));
        self.calls.push(task.record);
    }

    fn run(&mut self, seconds: u32, mut fails: impl FnMut(&Record) -> bool) {
        for _ in 0..seconds * 100 {
            let tasks = self.start();
            self.now += TICK;
            for task in tasks {
                let fails = fails(&task.record);
                self.end(task, fails);
            }
        }
    }
}

#[test]
fn the_backoff_doubles_with_jitter_up_to_its_cap_and_never_overflows() {
    let backoff = Backoff {
        initial: Duration::from_millis(100),
        max: Duration::from_secs(1),
    };
    let mut random = fastrand::Rng::with_seed(1);
    for (failures, low, high) in [
        (1, 75, 125),
        (2, 150, 250),
        (4, 600, 1000),
        (5, 750, 1000),
        (u32::MAX, 750, 1000),
    ] {
        let delays: Vec<u128> = (0..5000)
            .map(|_| backoff.delay(failures, &mut random).as_millis())
            .collect();
        assert_eq!(
            (delays.iter().min(), delays.iter().max()),
            (Some(&low), Some(&(high - 1)))
        );
    }
    for (initial, max) in [(Duration::ZERO, LONGEST_WAIT), (LONGEST_WAIT, LONGEST_WAIT)] {
        assert!(Backoff { initial, max }.delay(u32::MAX, &mut random) <= initial);
    }
}

#[test]
fn in_an_outage_five_probes_a_second_go_to_changing_keys_and_spend_nothing() {
    let mut rig = Rig::new(|policy| policy.max_attempts = Some(2));
    rig.push(0, 0..1000, 50);
    rig.run(1, |_| true);
    assert!(rig.engine.is_breaker_open());
    rig.calls.clear();

    rig.run(600, |_| true);
    assert_eq!((rig.calls.len(), rig.given_up), (3000, 0));
    assert_eq!(
        rig.calls[..50]
            .iter()
            .map(Record::key)
            .collect::<HashSet<_>>()
            .len(),
        50
    );

    rig.run(5, |_| false);
    assert!(!rig.engine.is_breaker_open());
    assert_eq!((rig.engine.load.records, rig.given_up), (0, 0));
}

#[test]
fn without_the_breaker_an_outage_spends_the_attempts() {
    let mut rig = Rig::new(|policy| (policy.max_attempts, policy.breaker) = (Some(2), false));
    rig.push(0, 0..1000, 50);
    rig.run(10, |_| true);
    assert_eq!(rig.given_up, 1000);
}

#[test]
fn four_bad_keys_do_not_open_the_breaker() {
    let mut rig = Rig::new(|_| ());
    rig.push(0, 0..100, 4);
    rig.run(600, |_| true);
    assert!(rig.calls.len() > 200 && !rig.engine.is_breaker_open());
}

#[test]
fn a_healthy_record_gets_through_a_breaker_that_bad_keys_opened() {
    let mut rig = Rig::new(|_| ());
    rig.push(0, 0..500, 1000);
    rig.run(200, |_| true);
    assert!(rig.engine.is_breaker_open());
    rig.push(0, 500..1000, 1000);
    rig.run(1, |record| record.offset() < 500);
    assert_eq!(rig.engine.load.records, 500);
}

#[test]
fn it_keeps_up_when_three_calls_in_four_fail() {
    let mut rig = Rig::new(|policy| policy.backoff.max = Duration::from_secs(2));
    let mut random = fastrand::Rng::with_seed(1);
    for second in 0..1000 {
        rig.push(0, second * 10..second * 10 + 10, 100);
        rig.run(1, |_| random.u8(..4) > 0);
        assert!(rig.engine.load.records < 100, "behind after {second} s");
    }
}

#[test]
fn retries_leave_half_of_the_workers_to_untried_records() {
    let mut rig = Rig::new(|policy| (policy.concurrency, policy.breaker) = (10, false));
    rig.push(0, 0..30, 1000);
    rig.run(1, |_| true);
    rig.now += Duration::from_secs(60);
    rig.push(0, 30..60, 1000);
    assert_eq!(
        rig.start()
            .iter()
            .filter(|task| task.record.attempt() == 1)
            .count(),
        5
    );
}

#[test]
fn partitions_take_turns() {
    let mut rig = Rig::new(|policy| policy.concurrency = 10);
    let other = rig.engine.assign(None);
    rig.push(0, 0..1000, 1000);
    rig.push(other, 0..1000, 1000);
    assert_eq!(
        rig.start()
            .iter()
            .filter(|task| task.record.partition() == 0)
            .count(),
        5
    );
}

#[test]
fn stuck_partitions_leave_the_last_one_its_share() {
    let mut rig = Rig::new(|policy| policy.buffer.records = 800);
    let ids = [
        0,
        rig.engine.assign(None),
        rig.engine.assign(None),
        rig.engine.assign(None),
    ];
    let rooms = ids.map(|id| {
        let room = rig.engine.room(id, Margin::None).records;
        rig.push(id, 0..room as i64, 1);
        room
    });
    assert_eq!(rooms, [400, 100, 100, 100]);
}

#[test]
fn a_record_that_waits_does_not_pin_its_batch() {
    let mut rig = Rig::new(|_| ());
    let batch = rig.push(0, 0..100, 50);
    rig.run(1, |record| record.offset() == 7);
    rig.calls.clear();
    assert_eq!(rig.engine.load.records, 2);
    assert!(batch.upgrade().is_none());
}

#[test]
fn a_throttle_lets_one_event_through_per_interval_and_counts_the_rest() {
    let (mut throttle, start) = (Throttle::new(TICK * 3), Instant::now());
    assert_eq!(
        [0, 1, 2, 3, 4].map(|ticks| throttle.admit(start + TICK * ticks)),
        [Some(0), None, None, Some(2), None]
    );
}

#[test]
fn filtered_records_do_not_close_the_breaker_or_use_up_its_probes() {
    let mut rig = Rig::new(|_| ());
    rig.push(0, 0..50, 1000);
    rig.run(1, |_| true);
    rig.push(0, 50..60, 1000);
    rig.now += Duration::from_secs(1);
    for _ in 0..2 {
        let probe = rig.start().remove(0);
        let filtered = Outcome::Failed(FailureKind::Filtered, String::new());
        assert!(rig.engine.report(probe.ticket, filtered, rig.now).is_none());
    }
    assert!(rig.engine.is_breaker_open());
    assert_eq!(rig.engine.load.records, 58);
}

#[test]
fn probes_that_hang_leave_a_worker_for_the_next_until_they_time_out() {
    let mut rig = Rig::new(|_| ());
    rig.push(0, 0..1000, 1000);
    rig.run(1, |_| true);
    let mut last_probe_tick = 0;
    for tick in 0..6000 {
        rig.now += TICK;
        if !rig.start().is_empty() {
            last_probe_tick = tick;
        }
    }
    assert!(last_probe_tick > 5700, "{last_probe_tick}");
}

#[test]
fn the_reasons_of_waiting_dead_letters_are_bounded() {
    let mut rig = Rig::new(|policy| {
        (policy.give_up, policy.concurrency) = (GiveUp::DeadLetter(String::new()), 20_000)
    });
    rig.push(0, 0..20_000, 20_000);
    for task in rig.start() {
        rig.engine.report(
            task.ticket,
            Outcome::Failed(FailureKind::Permanent, "x".repeat(1000)),
            rig.now,
        );
    }
    let held: usize = rig
        .engine
        .jobs
        .iter()
        .map(|(_, job)| job.reason_bytes())
        .sum();
    assert!((8_000_000..10_000_000).contains(&held), "{held}");
    rig.engine.release(0);
    assert_eq!(rig.engine.reason_bytes, 0);
}
