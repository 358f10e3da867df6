//! The likely cause of each finding, and the lesson that explains it.

use std::io::{Read, Seek, SeekFrom};

use common::logging::printable;
use serde::Serialize;

use super::trials::Trial;
use crate::lab::Outcome;
use crate::scenario::{Measure, Step, Test};

const NO_RETRY: &str = "docs/lessons.md#no-retry";
const LIMITED: &str = "docs/lessons.md#limited";
const INFINITE: &str = "docs/lessons.md#infinite";
const POLL_VIOLATION: &str = "docs/lessons.md#poll-violation";
const REBALANCE: &str = "docs/lessons.md#rebalance";
const OFFSETS: &str = "docs/lessons.md#offsets";
const RESILIENT: &str = "docs/lessons.md#resilient";
const EVICTION_LOOP: &str = "docs/eviction-loop.md";
const CHECK: &str = "docs/check.md";

#[derive(Serialize)]
pub(super) struct Cause {
    pub(super) cause: String,
    pub(super) lesson: &'static str,
}

fn see(lesson: &'static str, cause: impl Into<String>) -> Cause {
    Cause {
        cause: cause.into(),
        lesson,
    }
}

/// What to fix in a program whose calls cannot be audited at all.
pub(super) fn of_no_audit(outcome: &Outcome, is_embedded: bool) -> Option<Cause> {
    let (counts, ledger) = (&outcome.counts, &outcome.ledger);
    let key = "Send the header Idempotency-Key: <topic>-<partition>-<offset> with each call.";
    let cause = match &ledger.last_bad_key {
        _ if outcome.audit.calls > 0 => return None,
        Some(bad) => format!("Its Idempotency-Key is {bad:?}, which names no record. {key}"),
        None if ledger.calls_without_key > 0 => format!(
            "Its calls have no Idempotency-Key, so nobody can tell which record they are for. {key}"
        ),
        None if counts.calls > 0 => format!(
            "Its calls name another topic or group than KAFKA_TOPIC and KAFKA_GROUP_ID. {key} X-Consumer-Group is optional."
        ),
        None if counts.crashes > 0 => format!(
            "It exited before its first call, and must stay in the foreground until SIGTERM. {}",
            last_words(outcome)
        ),
        None => format!(
            "It never called the service. It must read KAFKA_TOPIC from KAFKA_BOOTSTRAP_SERVERS, and POST each record to KAFKA_EXTERNAL_SERVICE_URL.{} {}",
            if is_embedded {
                " The Java client cannot talk to the embedded broker: name a real one with --bootstrap-server."
            } else {
                ""
            },
            last_words(outcome)
        ),
    };
    Some(see(CHECK, cause))
}

fn last_words(outcome: &Outcome) -> String {
    let crashed = outcome
        .timeline
        .iter()
        .find_map(|entry| Some((entry.member.as_ref()?, &entry.text)));
    let log = outcome.member_logs.iter().find(|log| {
        crashed.is_none_or(|(member, _)| log.file_stem().is_some_and(|stem| *stem == *member.0))
    });
    let mut tail = Vec::new();
    if let Some(mut log) = log.and_then(|log| std::fs::File::open(log).ok()) {
        // Fails for a short log, which is then read whole.
        _ = log.seek(SeekFrom::End(-2000));
        _ = log.read_to_end(&mut tail);
    }
    let exit = crashed.map_or_else(String::new, |(_, how)| format!("It {how}. "));
    match String::from_utf8_lossy(&tail)
        .lines()
        .rfind(|line| !line.trim().is_empty())
    {
        Some(line) => format!(
            "{exit}Its last line: {}",
            printable(line).chars().take(300).collect::<String>()
        ),
        None => format!("{exit}It printed nothing."),
    }
}

pub(super) fn of_loss(trial: Trial) -> Cause {
    match trial {
        Trial::Steady => see(
            OFFSETS,
            "It committed past records that it never sent. A new group must start at the earliest offset.",
        ),
        Trial::Flaky => see(
            NO_RETRY,
            "A failed call is skipped, or the retries run out, and the commit passes the record.",
        ),
        Trial::Outage => see(
            LIMITED,
            "It gave up before the outage ended. Pause, and keep polling until the service is back.",
        ),
        Trial::Poison => see(
            RESILIENT,
            "The poison record was dropped. Write it to DEAD_LETTER_TOPIC before the commit passes it.",
        ),
        Trial::Sigterm | Trial::Sigkill | Trial::Slow => see(
            OFFSETS,
            "An offset was stored before its call had succeeded, as enable.auto.offset.store does. Store after the call.",
        ),
        Trial::Scale | Trial::Freeze => see(
            REBALANCE,
            "The commit at a rebalance passed work that was not finished, or a call that timed out was skipped.",
        ),
    }
}

pub(super) fn of_eviction(trial: Trial) -> Cause {
    match trial {
        Trial::Outage | Trial::Poison | Trial::Flaky => see(
            POLL_VIOLATION,
            "It retries inside the poll loop for longer than max.poll.interval.ms. Pause, and keep polling.",
        ),
        Trial::Slow => see(
            LIMITED,
            "Records per poll × call time is more than max.poll.interval.ms. Take fewer records per poll.",
        ),
        _ => see(
            EVICTION_LOOP,
            "It left the group while it was running: it did not poll in time, or it made a new consumer.",
        ),
    }
}

pub(super) fn of_crash(trial: Trial, outcome: &Outcome) -> Cause {
    let (lesson, cause) = match trial {
        Trial::Scale | Trial::Freeze => (
            REBALANCE,
            "A store or commit for a partition that has gone must not end the process.",
        ),
        Trial::Flaky | Trial::Outage | Trial::Poison | Trial::Slow => (
            INFINITE,
            "A failed call or a refused commit must not end the process.",
        ),
        Trial::Steady | Trial::Sigterm | Trial::Sigkill => (CHECK, "It must run until SIGTERM."),
    };
    see(lesson, format!("{cause} {}", last_words(outcome)))
}

pub(super) fn of_standstill(outcome: &Outcome) -> Cause {
    let (counts, partitions) = (&outcome.counts, &outcome.audit.partitions);
    if counts.crashes > 0 || counts.evictions.is_some_and(|evictions| evictions > 0) {
        see(
            EVICTION_LOOP,
            "The work never finished, for the reason above.",
        )
    } else if counts.pending > 0 {
        see(
            INFINITE,
            "These never got through. A partition may have stayed paused, or a backoff is too long.",
        )
    } else if partitions
        .iter()
        .all(|partition| partition.committed.is_none())
    {
        see(
            OFFSETS,
            "Everything was delivered, but the group KAFKA_GROUP_ID never committed.",
        )
    } else if partitions.iter().all(|partition| partition.lag <= 1) && counts.lag > 0 {
        see(
            OFFSETS,
            "Everything was delivered, but the commit stays one short. Commit the last offset + 1.",
        )
    } else {
        see(
            OFFSETS,
            "Everything was delivered, but the commit did not follow while it ran. Commit on an interval too.",
        )
    }
}

pub(super) fn of_duplicates(trial: Trial, is_embedded: bool) -> Cause {
    match trial {
        Trial::Sigkill | Trial::Freeze => see(
            OFFSETS,
            "The work since the last commit is repeated. No consumer can avoid all of that.",
        ),
        Trial::Sigterm => see(
            OFFSETS,
            "It did not finish its call and commit before it exited.",
        ),
        Trial::Scale if is_embedded => see(
            REBALANCE,
            "Finished work was not committed at the revoke. The embedded broker refuses that commit: confirm with --bootstrap-server.",
        ),
        Trial::Scale => see(REBALANCE, "Finished work was not committed at the revoke."),
        _ => see(
            LIMITED,
            "Records that had succeeded were sent again, after an eviction or with the retry of a whole batch.",
        ),
    }
}

/// A trial in which the group never had the members that it needs has shown nothing.
pub(super) fn of_no_exercise(outcome: &Outcome) -> Option<Cause> {
    let (Step::Wait(condition), _) = outcome.stalled.as_ref()? else {
        return None;
    };
    let is_about_members = matches!(condition.0.first(), Some(Test::Count(Measure::Members, _)));
    (is_about_members && outcome.counts.crashes == 0).then(|| {
        see(CHECK, "The second instance never joined KAFKA_GROUP_ID, or the frozen one never left it. Two must be able to run side by side, with KAFKA_SESSION_TIMEOUT_MS.")
    })
}

pub(super) fn of_dead_letters() -> Cause {
    see(
        RESILIENT,
        "These would have succeeded later. A retry limit with no circuit breaker empties the topic into the dead letters in an outage.",
    )
}

pub(super) fn of_blockage() -> Cause {
    see(
        INFINITE,
        "The poison record is retried without end, and holds up what is behind it. Dead-letter a record that can never succeed.",
    )
}

pub(super) fn of_reordering() -> Cause {
    see(
        RESILIENT,
        "Records of one key ran side by side, or a retry went behind later records.",
    )
}

pub(super) fn of_rewind() -> Cause {
    see(
        REBALANCE,
        "A commit moved backwards: stale work was committed after a rebalance.",
    )
}

pub(super) fn of_ignored_sigterm() -> Cause {
    see(
        OFFSETS,
        "It still ran 10 s after SIGTERM, and was killed as Docker would.",
    )
}

pub(super) fn of_unknown() -> Cause {
    see(
        "docs/scenarios.md#the-verdict",
        "The audit cannot tell what became of these, so it cannot pass them.",
    )
}
