use std::time::Duration;

use broker::Joined;
use mock_service::api::Call;
use player::scenario::Measure::{Calls, Lag};
use player::scenario::Reader;
use player::subject::{Answers, Record, Sample};

use super::*;
use crate::suspicion::NOT_WIRED;

const RECORD: RecordId = RecordId {
    partition: 1,
    offset: 1,
};

fn subject() -> Subject {
    Subject {
        command: vec!["x".into()],
        folder: ".".into(),
        env: Vec::new(),
        sample: Sample::stand_in(Record::default()).unwrap(),
        sink: Sink::Http,
        answers: Answers::default(),
        topic: None,
        group: None,
        dead_letter_topic: None,
        retry_topics: Vec::new(),
        extra_time: Duration::ZERO,
        shares_broker: false,
    }
}

/// Under their files' names.
fn trials() -> impl Iterator<Item = Scenario> {
    let reader = Reader {
        find_service: |name| Err(format!("a trial has no {name}")),
        timing: Some(timing()),
    };
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/trials")).unwrap();
    files.map(move |file| reader.read(&file.unwrap().path()).unwrap())
}

fn timing() -> Timing {
    Timing::new(Duration::from_secs(10), None)
}

fn joined(client_id: &str, rebalance_timeout: u64) -> Option<Joined> {
    Some(Joined {
        session: Some(Duration::from_secs(10)),
        rebalance_timeout: Duration::from_secs(rebalance_timeout),
        client_id: client_id.to_owned(),
        subscription_version: Some(0),
        ..Joined::default()
    })
}

fn findings_of(
    trial: &str,
    strict: bool,
    change: impl Fn(&Scenario, &mut Recording),
) -> Vec<Finding> {
    let trial = &trials().find(|it| it.name[3..] == *trial).unwrap();
    let mut run = Recording::default();
    run.audit.calls = 1;
    run.counts.0.extend([(Calls, 1), (Members, 1)]);
    run.seen.joined = joined("rdkafka", 10);
    change(trial, &mut run);
    let judge = Judge {
        causes: usual_causes().unwrap(),
        subject: &subject(),
        timing: timing(),
        clients: Clients::known().unwrap(),
        told: Told::No,
        fail_on: &[Concern::DeadLettered],
        strict,
        is_wired: !trial.new_group,
    };
    judge.find(trial, &run)
}

fn call(run: &mut Recording, record: RecordId, at_ms: i64, outcome: CallOutcome) {
    let entry = run.calls.entry(record).or_default();
    (entry.record, entry.attempts) = (record, entry.attempts + 1);
    entry.changed_at_ms = at_ms;
    entry.accepted += u32::from(outcome.is_accepted());
    entry.calls.push(Call {
        attempt: entry.attempts,
        at_ms,
        version: 0,
        outcome,
    });
}

#[test]
fn a_program_that_was_wired_up_in_the_first_trial_is_only_slow_to_start_in_a_later_one() {
    let silent = |_: &Scenario, run: &mut Recording| _ = run.counts.0.insert(Calls, 0);
    for (trial, finding, fails) in [
        ("steady", "not-wired", true),
        ("sigkill", "not-exercised", false),
    ] {
        let found = &findings_of(trial, false, silent)[0];
        assert_eq!((found.finding, found.fails), (finding, fails));
    }
}

#[test]
fn the_code_names_every_cause_and_no_other() {
    let causes = usual_causes().unwrap();
    let code = [
        include_str!("../judge.rs"),
        include_str!("../leftovers.rs"),
        include_str!("../losses.rs"),
        include_str!("../poll_interval.rs"),
        include_str!("../wiring.rs"),
        include_str!("../surroundings.rs"),
        include_str!("../suspicion.rs"),
    ]
    .concat();
    let quoted = BTreeSet::from_iter(code.split('"'));
    let is_key = |text: &&&str| {
        let is_word = |word: &str| {
            !word.is_empty() && word.chars().all(|it| it.is_ascii_lowercase() || it == '-')
        };
        text.split_once('/')
            .is_some_and(|(finding, cause)| is_word(finding) && is_word(cause))
    };
    for key in quoted.iter().filter(is_key) {
        assert!(causes.contains_key(*key), "{key}");
    }
    for key in causes.keys() {
        assert!(quoted.contains(key.as_str()), "{key}");
    }
    for key in trials().flat_map(|trial| trial.causes.into_keys()) {
        assert!(causes.contains_key(&key), "{key}");
    }
}

#[test]
fn some_findings_fail_a_trial_only_on_request_and_all_with_strict() {
    let names = |strict, fails| {
        let all = findings_of("poison", strict, |_, run| {
            run.poison = [RecordId::new(0, 5)].into();
            let verdict = &mut run.audit.verdict;
            verdict.pending = run.poison.clone();
            [
                verdict.lost,
                verdict.dead_lettered,
                verdict.unknown,
                verdict.duplicated,
                verdict.reordered,
            ] = std::array::from_fn(|_| [RECORD].into());
            let span = audit::Span { start: 0, end: 9 };
            run.audit.partitions = audit::lags(&[(0, span)].into(), &[(0, 5)].into());
            run.counts.0.extend([(Evictions, 1), (Rewinds, 1)]);
            run.ignored_sigterm = true;
        });
        let found = all.iter().filter(|finding| finding.fails == fails);
        Vec::from_iter(found.map(|finding| finding.finding)).join(" ")
    };
    assert_eq!(names(false, true), "lost evicted dead-lettered unknown");
    assert_eq!(
        names(false, false),
        "blocked duplicated reordered rewound ignored-sigterm"
    );
    assert_eq!(names(true, false), "");
}

#[test]
fn each_loss_gets_the_cause_that_its_own_calls_show() {
    let found = findings_of("outage", false, |_, run| {
        let [failed, cut_short, unsent] = [0, 1, 2].map(|offset| RecordId::new(0, offset));
        run.audit.verdict.lost = [failed, cut_short, unsent].into();
        call(run, failed, 0, CallOutcome::Failed(503));
        call(run, cut_short, 0, CallOutcome::Abandoned);
    });
    for (offset, words) in [
        (0, "gave up before the outage"),
        (1, "never finished"),
        (2, "no call ever"),
    ] {
        let record = BTreeSet::from([RecordId::new(0, offset)]);
        let finding = found.iter().find(|it| it.records == record).unwrap();
        assert!(finding.cause.contains(words), "{}", finding.cause);
    }
}

#[test]
fn the_poll_interval_is_blamed_only_for_an_eviction_that_came_after_it() {
    let blames_it = |seconds| {
        let found = findings_of("outage", false, |_, run| {
            run.counts.0.insert(Evictions, 1);
            run.evicted_after = Some(Duration::from_secs(seconds));
        });
        found[0].cause.contains("retries between two polls")
    };
    assert_eq!((blames_it(3), blames_it(11)), (false, true));
}

#[test]
fn sigterm_is_blamed_only_for_duplicates_that_came_after_it() {
    let blames_it = |again_at_ms| {
        let found = findings_of("sigterm", false, |_, run| {
            (run.audit.verdict.duplicated, run.disturbed_at_ms) = ([RECORD].into(), Some(50));
            call(run, RECORD, 0, CallOutcome::Accepted);
            call(run, RECORD, again_at_ms, CallOutcome::Accepted);
        });
        found[0].cause.contains("before it exited")
    };
    assert_eq!((blames_it(10), blames_it(90)), (false, true));
}

#[test]
fn what_could_not_be_seen_or_served_is_inconclusive() {
    let unobserved = findings_of("scale", false, |_, run| _ = run.counts.0.remove(&Members));
    let impatient = findings_of("slow", false, |_, run| {
        run.audit.verdict.pending = [RECORD].into();
        run.counts.0.insert(Lag, 1);
        (0..3).for_each(|_| call(run, RECORD, 0, CallOutcome::Abandoned));
    });
    for (found, words) in [
        (unobserved, "does not describe"),
        (impatient, "its own timeout"),
    ] {
        assert_eq!(
            (found.len(), found[0].finding, found[0].fails),
            (1, "not-exercised", false)
        );
        assert!(found[0].cause.contains(words), "{}", found[0].cause);
    }
}

#[test]
fn a_program_that_repeats_every_success_is_told_to_give_the_response() {
    let found = findings_of("steady", false, |_, run| {
        let request = ("POST /charges".to_owned(), 0);
        run.seen.requests.accepted = [(RECORD, [(request, 9)].into())].into();
    });
    assert!(found[0].finding == NOT_WIRED && found[0].cause.contains("--response"));
}

#[test]
fn sigkill_with_no_call_to_interrupt_is_no_pass() {
    let found = findings_of("sigkill", false, |trial, run| {
        let steps = &trial.timeline;
        let hold = steps.iter().position(|step| matches!(step, Step::Hold(_)));
        let wait = steps[hold.unwrap() + 1].clone();
        assert!(matches!(&wait, Step::Wait(condition) if condition.time_limit().is_none()));
        run.stalled = Some((wait, String::new()));
    });
    assert_eq!(
        (found.len(), found[0].finding, found[0].fails),
        (1, "not-exercised", true)
    );
    assert!(found[0].cause.contains("no call to kill it in"));
}

#[test]
fn only_a_known_poll_interval_is_outlasted() {
    let clients = Clients::known().unwrap();
    for (client_id, sent, told, is_outlasted) in [
        ("rdkafka", 10, Told::No, true),
        ("rdkafka", 300, Told::Certainly, false),
        ("faststream-0.7.8", 10, Told::No, false),
        ("faststream-0.7.8", 10, Told::ByVariable, false),
        ("aiokafka-0.14.0", 45, Told::Certainly, true),
        ("sarama", 60, Told::No, true),
        ("billing", 10, Told::No, false),
        ("billing", 10, Told::ByVariable, false),
        ("billing", 10, Told::Certainly, true),
        ("billing", 300, Told::Certainly, false),
    ] {
        let joined = joined(client_id, sent).unwrap();
        let interval = Interval::of(Some(&joined), clients.recognise(&joined), told, timing());
        let doubt = interval.doubt(timing().poll_interval);
        assert_eq!(doubt.is_none(), is_outlasted, "{client_id} {sent}");
    }
    for trial in ["slow", "outage", "quiet-outage"] {
        let found = findings_of(trial, true, |_, run| {
            run.seen.joined = joined("aiokafka-1", 10)
        });
        assert!(found[0].fails && found[0].is_doubt(), "{trial}");
    }
}

#[test]
fn a_cure_is_in_the_words_of_the_client_at_hand() {
    let cause = |client_id| {
        let mut found = findings_of("sigkill", false, |_, run| {
            (run.audit.verdict.lost, run.seen.joined) = ([RECORD].into(), joined(client_id, 10));
            call(run, RECORD, 0, CallOutcome::Abandoned);
        });
        found.remove(0).cause
    };
    let cures = [
        ("rdkafka", "enable.auto.offset.store"),
        ("aiokafka-0.14.0", "enable_auto_commit"),
        ("a@b (github.com/segmentio/kafka-go)", "FetchMessage"),
    ];
    for client_id in cures.map(|it| it.0).into_iter().chain(["billing"]) {
        for (owner, cure) in cures {
            assert_eq!(
                cause(client_id).contains(cure),
                owner == client_id,
                "{client_id}"
            );
        }
    }
}

#[test]
fn unfinished_work_gets_the_cause_that_the_calls_show_and_more_time_only_with_progress() {
    use CallOutcome::{Accepted, Failed};
    let done = RecordId::new(1, 0);
    for (calls, words) in [
        (
            &[
                (done, 1, Accepted),
                (done, 2, Accepted),
                (done, 59, Accepted),
            ][..],
            "starts its batch again",
        ),
        (&[(done, 59, Accepted)], "--extra-time"),
        (
            &[(done, 1, Accepted), (RECORD, 59, Failed(503))],
            "still calling",
        ),
        (
            &[(done, 1, Accepted), (RECORD, 2, Failed(503))],
            "58s before the end",
        ),
        (&[(done, 1, Accepted)], "no call ever carried"),
    ] {
        let found = findings_of("flaky", false, |_, run| {
            (run.audit.verdict.pending, run.ended_at_ms) = ([RECORD].into(), 60_000);
            for &(record, seconds, outcome) in calls {
                call(run, record, seconds * 1000, outcome);
            }
        });
        let cause = &found[0].cause;
        assert!(cause.contains(words), "{cause}");
        assert_eq!(cause.contains("--extra-time"), words == "--extra-time");
    }
}

#[test]
fn a_poison_record_is_named_from_the_middle_of_a_bulk_request() {
    let batch = [0, 1, 2].map(|offset| RecordId::new(0, offset));
    let found = findings_of("poison", false, |_, run| {
        (run.audit.verdict.pending, run.poison) = (batch.into(), [batch[1]].into());
        batch
            .into_iter()
            .for_each(|it| call(run, it, 0, CallOutcome::Failed(422)));
    });
    assert_eq!(
        (found[0].finding, &found[0].records),
        ("blocked", &[batch[1]].into())
    );
    assert!(found[0].cause.contains("2 of them share its request"));
}
