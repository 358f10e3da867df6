//! The backoff, the breaker and fairness, on a virtual clock.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rdkafka::Timestamp;
use tokio::time::Instant;

use crate::Record;
use crate::block::{Block, Fetched, RecordsBuilder, Source};
use crate::engine::{CallId, CallResult, Engine, Failed, PartitionId, RetryDecision, Work};
use crate::failure::FailureKind;
use crate::policy::{Backoff, GiveUp, LONGEST_WAIT, Policy};
use crate::telemetry::LogLimit;

const TICK: Duration = Duration::from_millis(10);

struct Task {
    id: CallId,
    record: Record,
}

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
            ..Policy::default()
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

    /// As many of these records as there is room for.
    fn push(&mut self, id: PartitionId, offsets: Range<i64>, keys: i64) -> Weak<Block> {
        let mut records = RecordsBuilder::default();
        for offset in offsets {
            let key = (offset % keys).to_be_bytes();
            let fetched = Fetched {
                offset,
                timestamp: Timestamp::NotAvailable,
                leader_epoch: 0,
                key: Some(&key),
                value: None,
            };
            records.push(fetched, []);
        }
        let records = records.seal();
        let records = records.slice(0..self.engine.room_for(id, &records.entries));
        let block = Block::new(&Source::new("", id as i32), self.now, records);
        self.engine.push(id, Arc::clone(&block));
        Arc::downgrade(&block)
    }

    fn start(&mut self) -> Vec<Task> {
        let mut work = Work::default();
        self.engine.start(self.now, &mut work);
        let calls = work.calls.into_iter().zip(work.records);
        calls.map(|((id, _), record)| Task { id, record }).collect()
    }

    fn end(&mut self, task: Task, failure: Option<(FailureKind, &str)>) {
        let failed = failure.map(|(kind, message)| Failed {
            kind,
            delay: None,
            message: message.to_owned(),
            detail: Default::default(),
        });
        let result = CallResult::Whole(failed.map_or(Ok(()), |failed| Err(failed.into())));
        let mut decisions = Vec::new();
        self.engine
            .report(task.id, result, self.now, &mut decisions);
        self.given_up += usize::from(matches!(decisions[..], [RetryDecision::GiveUp { .. }]));
        self.calls.push(task.record);
    }

    fn run(&mut self, seconds: u32, mut fails: impl FnMut(&Record) -> bool) {
        for _ in 0..seconds * 100 {
            let tasks = self.start();
            self.now += TICK;
            for task in tasks {
                let fails = fails(&task.record);
                self.end(task, fails.then_some((FailureKind::Retry, "")));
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
fn in_an_outage_five_probes_a_second_go_to_changing_keys_and_spend_only_the_allowance() {
    let mut rig = Rig::new(|policy| policy.max_attempts = Some(2));
    rig.push(0, 0..1000, 50);
    rig.run(1, |_| true);
    assert!(rig.engine.is_breaker_open());
    rig.calls.clear();

    rig.run(58, |_| true);
    assert_eq!(rig.given_up, 0);
    // Then three, and one a minute.
    rig.run(572, |_| true);
    assert_eq!((rig.calls.len(), rig.given_up), (3150, 12));
    let keys: HashSet<_> = rig.calls[..200].iter().map(Record::key).collect();
    assert_eq!(keys.len(), 50);

    rig.run(5, |_| false);
    assert!(!rig.engine.is_breaker_open());
    assert_eq!((rig.engine.load.records, rig.given_up), (0, 12));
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
    rig.push(0, 0..5000, 10_000);
    rig.run(2, |_| true);
    assert!(
        rig.engine.is_breaker_open() && rig.calls.len() < 100,
        "most are untried"
    );
    rig.push(0, 5000..5001, 10_000);
    rig.calls.clear();
    rig.run(1, |record| record.offset() < 5000);
    let healthy = rig.calls.iter().position(|record| record.offset() == 5000);
    assert!(matches!(healthy, Some(0 | 1)), "it was call {healthy:?}");
    assert_eq!(rig.engine.load.records, 5000);
}

#[test]
fn the_thresholds_of_the_breaker_are_settings() {
    for (failures, keys, opens) in [(10, 10, true), (11, 10, false), (10, 11, false)] {
        let mut rig = Rig::new(|policy| {
            (policy.failures_to_open, policy.keys_to_open) = (failures, keys);
            // Each record fails once.
            policy.backoff.initial = policy.backoff.max;
        });
        rig.push(0, 0..10, 10);
        rig.run(1, |_| true);
        assert_eq!(rig.engine.is_breaker_open(), opens);
    }
}

#[test]
fn a_batch_that_is_refused_permanently_goes_again_at_once_only_in_halves() {
    let mut rig = Rig::new(|policy| policy.max_batch_size = 4);
    rig.push(0, 0..4, 4);
    let refusal = Box::new(Failed {
        kind: FailureKind::Permanent,
        delay: None,
        message: String::new(),
        detail: Default::default(),
    });
    let mut answer = |result: CallResult| {
        rig.now += Duration::from_secs(1);
        let (mut decisions, call) = (Vec::new(), rig.start()[0].id);
        rig.engine.report(call, result, rig.now, &mut decisions);
        let waits = |it: &RetryDecision| matches!(it, RetryDecision::Retry { delay, .. } if !delay.is_zero());
        Vec::from_iter(decisions.iter().map(waits))
    };
    // Records that have had results of their own are not taken for the cause at first.
    let kind = FailureKind::Retry;
    let own = Err(Box::new(Failed {
        kind,
        ..*refusal.clone()
    }));
    assert_eq!(answer(CallResult::Each(vec![own; 4])), [true; 4]);
    assert_eq!(answer(CallResult::Whole(Err(refusal.clone()))), [true; 4]);
    assert_eq!(answer(CallResult::Whole(Err(refusal))), [false; 4]);
}

#[test]
fn before_the_breaker_opens_a_record_from_further_on_is_tried_in_a_call_of_its_own() {
    let mut rig = Rig::new(|policy| (policy.max_batch_size, policy.concurrency) = (4, 1));
    rig.push(0, 0..1000, 1000);
    let failure = Err(Box::new(Failed {
        kind: FailureKind::Retry,
        delay: None,
        message: String::new(),
        detail: Default::default(),
    }));
    let (mut tried, mut far_calls) = (HashSet::new(), Vec::new());
    while !rig.engine.is_breaker_open() {
        rig.now += Duration::from_secs(1);
        let mut work = Work::default();
        rig.engine.start(rig.now, &mut work);
        let offsets = Vec::from_iter(work.records.iter().map(Record::offset));
        if offsets.iter().any(|it| tried.insert(*it) && *it >= 200) {
            far_calls.push(offsets.len());
        }
        for (call, size) in work.calls {
            let result = CallResult::Each(vec![failure.clone(); size]);
            rig.engine.report(call, result, rig.now, &mut Vec::new());
        }
    }
    assert_eq!(far_calls.into_iter().max(), Some(1));
}

#[test]
fn an_outage_that_begins_within_a_batch_gives_up_nothing() {
    let mut rig = Rig::new(|policy| (policy.max_batch_size, policy.max_attempts) = (2, Some(2)));
    rig.push(0, 0..4, 4);
    let unavailable = Err(Box::new(Failed {
        kind: FailureKind::Unavailable,
        delay: None,
        message: String::new(),
        detail: Default::default(),
    }));
    for task in rig.start() {
        let result = CallResult::Each(vec![Ok(()), unavailable.clone()]);
        rig.engine.report(task.id, result, rig.now, &mut Vec::new());
    }
    for _ in 0..10 {
        rig.now += Duration::from_secs(5);
        for task in rig.start() {
            let result = CallResult::Each(vec![unavailable.clone(); 2]);
            rig.engine.report(task.id, result, rig.now, &mut Vec::new());
        }
    }
    assert_eq!(rig.engine.load.records, 2);
}

#[test]
fn after_an_outage_a_few_live_keys_do_not_wait_behind_all_that_always_fail() {
    let mut rig = Rig::new(|policy| {
        (policy.keys_to_open, policy.backoff.max) = (5000, Duration::from_secs(1))
    });
    let is_bad = |record: &Record| record.offset() < 1000;
    rig.push(0, 0..1000, 100_000);
    for offset in 1000..1030 {
        rig.push(0, offset..offset + 1, 100_000);
        rig.run(1, is_bad);
    }
    rig.push(0, 1030..1033, 100_000);
    rig.run(60, |_| true);
    assert_eq!(rig.engine.load.records, 1003);
    rig.run(3, is_bad);
    assert_eq!(rig.engine.load.records, 1000);
}

#[test]
fn a_record_that_waits_for_a_success_is_woken_although_another_call_hangs() {
    let mut rig = Rig::new(|policy| policy.max_attempts = Some(5));
    rig.push(0, 0..3, 3);
    rig.push(0, 5..6, 3);
    let mut tasks = rig.start();
    let failing = tasks.pop().unwrap();
    rig.end(tasks.remove(0), None);
    rig.end(failing, Some((FailureKind::Unavailable, "")));
    let retried = loop {
        rig.now = rig.engine.next_wake(rig.now).expect("a wake-up");
        if let Some(task) = rig.start().pop() {
            break task.record.offset();
        }
    };
    assert_eq!(retried, 2);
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
    let held = ids.map(|id| {
        rig.push(id, 0..1000, 1);
        rig.engine.partitions[id].load.records
    });
    assert_eq!(held, [600, 50, 50, 50]);
}

#[test]
fn a_record_that_waits_does_not_pin_its_block() {
    let mut rig = Rig::new(|policy| policy.buffer.records = 400);
    let block = rig.push(0, 0..100, 50);
    rig.run(1, |record| record.offset() == 7);
    rig.calls.clear();
    assert_eq!(rig.engine.load.records, 2);
    rig.push(0, 100..200, 50);
    assert!(block.upgrade().is_none());
}

#[test]
fn failed_records_do_not_hide_the_blocks_that_others_pin() {
    let mut rig = Rig::new(|policy| {
        (policy.buffer.records, policy.concurrency) = (1000, 1000);
        policy.backoff.initial = policy.backoff.max;
        policy.breaker = false;
    });
    rig.push(0, 0..400, 400);
    rig.run(1, |_| true);
    rig.calls.clear();
    // The last record of each has the key of one that failed.
    let blocks = [400, 650, 900, 1150].map(|first| {
        let block = rig.push(0, first..first + 250, first + 249);
        rig.run(1, |_| false);
        rig.calls.clear();
        block
    });
    assert_eq!(rig.engine.load.records, 404);
    assert!(blocks[0].upgrade().is_none());
}

#[test]
fn a_record_does_not_pin_neighbours_that_are_left_in_the_log() {
    let mut rig = Rig::new(|policy| {
        (policy.buffer.records, policy.max_attempts) = (1500, None);
        policy.breaker = false;
    });
    rig.push(0, 0..1000, 500);
    rig.run(4, |_| true);
    assert_eq!(rig.engine.make_room(rig.now).len(), 500);
    // Of one more key, the first record fails and the others wait behind it.
    let blocks = [1000, 1380, 1760].map(|first| {
        let block = rig.push(0, first..first + 380, 501);
        rig.run(1, |_| true);
        rig.calls.clear();
        block
    });
    assert_eq!(rig.engine.load.records, 3);
    assert!(blocks[1].upgrade().is_none());
}

#[test]
fn a_log_limit_lets_one_event_through_per_interval_and_counts_the_rest() {
    let (mut limit, start) = (LogLimit::new(TICK * 3), Instant::now());
    assert_eq!(
        [0, 1, 2, 3, 4].map(|ticks| limit.admit(start + TICK * ticks)),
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
        rig.end(probe, Some((FailureKind::Filtered, "")));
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
        (policy.give_up, policy.concurrency) = (GiveUp::DeadLetter, 20_000);
        policy.breaker = false;
    });
    rig.push(0, 0..20_000, 20_000);
    while let tasks = rig.start()
        && !tasks.is_empty()
    {
        for task in tasks {
            rig.end(task, Some((FailureKind::Permanent, &"x".repeat(1000))));
        }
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
