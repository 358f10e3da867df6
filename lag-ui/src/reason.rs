//! Why a group has its status, in a sentence or two.

use std::collections::BTreeMap;

use crate::calls::Failing;
use crate::snapshot::{Event, Group};
use crate::status::Status;
use crate::words::{counted, duration, exact_duration, number};

/// What is known of a group besides its card.
pub(crate) struct Causes {
    /// Each stuck partition, with its wait.
    pub(crate) stuck: BTreeMap<i32, i64>,
    /// How long each member of an eviction loop stays.
    pub(crate) eviction_loop_ms: Option<i64>,
    pub(crate) failing: Option<Failing>,
    /// How long a transaction has held records up.
    pub(crate) transaction_ms: Option<i64>,
}

pub(crate) fn of(group: &Group, causes: &Causes) -> String {
    let eviction_loop = causes.eviction_loop_ms.map(|stay_ms| {
        format!(
            "Each member is evicted after about {} without a commit, and the next one starts at the same commit.",
            duration(stay_ms)
        )
    });
    let failing = causes.failing.map(|failing| match failing {
        Failing::Calls(1) => "Its calls fail: the last one was not accepted.".to_owned(),
        Failing::Calls(count) => format!(
            "Its calls fail: none of the last {} was accepted.",
            number(count)
        ),
        Failing::ServiceAway => {
            "The mock service does not answer, so its calls may be failing.".to_owned()
        }
    });
    let (failing, deleted) = (
        failing.filter(|_| group.status != Status::Stopped),
        deleted(group),
    );
    let transaction = causes.transaction_ms.map(|open_ms| {
        format!(
            "A producer's open transaction holds up {}: they have waited behind it for {}.",
            counted(group.behind_transaction, "record"),
            duration(open_ms)
        )
    });
    let status = match group.status {
        Status::CaughtUp => despite_its_lag(group).or_else(|| {
            let is_well = failing.is_none() && deleted.is_none();
            is_well.then(|| "It commits records about as fast as they are written.".to_owned())
        }),
        Status::Stuck if causes.stuck.is_empty() => None,
        Status::CatchingUp | Status::FallingBehind
            if failing.is_some() || transaction.is_some() =>
        {
            let lost = group.verdict.map(|it| it.lost).filter(|&lost| lost > 0);
            lost.map(|lost| format!("It has lost {}.", counted(lost, "record")))
        }
        _ => Some(behind(group, &causes.stuck)),
    };
    let sentences = [failing, eviction_loop.or(status), transaction, deleted];
    Vec::from_iter(sentences.into_iter().flatten()).join(" ")
}

fn despite_its_lag(group: &Group) -> Option<String> {
    let counts = group.verdict?;
    let records = |count| counted(count, "record");
    let harm = if counts.lost > 0 && group.share_group {
        format!(
            "the broker has dropped {} that the service never accepted: rejected, or delivered too often",
            records(counts.lost)
        )
    } else if counts.lost > 0 {
        format!(
            "the commit has passed {} that the service never accepted",
            records(counts.lost)
        )
    } else if counts.duplicated > 0 {
        format!(
            "the service accepted {} more than once",
            records(counts.duplicated)
        )
    } else if counts.reordered > 0 {
        format!(
            "the service accepted {} after a later one of the same key",
            records(counts.reordered)
        )
    } else if counts.retrying > 0 {
        format!(
            "it leaves out {} waiting in retry topics",
            records(counts.retrying)
        )
    } else {
        return None;
    };
    Some(format!("The lag looks healthy, but {harm}."))
}

fn behind(group: &Group, stuck: &BTreeMap<i32, i64>) -> String {
    let wait = duration(stuck.values().copied().min().unwrap_or_default());
    let broken_budget = group.poll_budget.filter(|budget| !budget.is_safe());
    let was_just_evicted = matches!(group.events.last(), Some((_, Event::Eviction)));
    match (group.status, stuck.keys().next()) {
        (Status::NeverCommitted | Status::Stopped, _)
            if let Some(budget) = broken_budget
                && (was_just_evicted || group.status == Status::NeverCommitted && group.evictions > Some(0)) =>
        {
            format!(
                "A member was evicted: it did not poll for {}. Its commit comes too late, so the next starts on the same records.",
                exact_duration(budget.max_poll_interval_ms)
            )
        }
        (Status::Stuck, Some(only)) if stuck.len() == 1 => {
            format!(
                "Partition {only} has records waiting, and its commit has not moved for {wait}."
            )
        }
        (Status::Stuck, _) => format!(
            "{} partitions have records waiting, and their commits have not moved for {wait}.",
            stuck.len()
        ),
        (Status::Stopped, _) => "The group has no members, so nothing reads its partitions.".into(),
        (Status::NeverCommitted, _) if group.evictions > Some(0) && group.poll_budget.is_none() => {
            "A member was evicted or killed before its first commit, so the next starts on the same records.".into()
        }
        (Status::NeverCommitted, _) => {
            "It has not committed one offset, so its lag counts from the start of the log.".into()
        }
        (Status::CatchingUp, _) => {
            "It is behind, but commits records faster than they are written.".into()
        }
        _ => "It is behind, and is not gaining on the records being written.".into(),
    }
}

/// For a group whose commit is older than the log's start.
fn deleted(group: &Group) -> Option<String> {
    let all = group.partitions.iter().map(|partition| &partition.offsets);
    let gone: i64 = all
        .filter_map(|it| Some((it.start - it.committed?).max(0)))
        .sum();
    (gone > 0).then(|| {
        format!(
            "The broker has deleted {} unread. The lag leaves them out; Kafka's own tool says {}.",
            counted(gone, "record"),
            number(group.lag_by_kafkas_tool())
        )
    })
}
