//! What a trial's run shows of the program. A cause is named only where the run has its evidence.

use std::collections::{BTreeMap, BTreeSet};

use mock_service::api::{CallOutcome, RecordCalls, RecordId};
use player::Recording;
use player::scenario::Measure::{Crashes, Evictions, Members, Rewinds};
use player::scenario::{Cause, Odd, Scenario, Step, Timing};
use player::subject::{Sink, Subject};
use settings::Short;

use crate::clients::{Client, Clients};
use crate::grade::Finding;
use crate::last_words::{last_words, port_was_taken};
use crate::leftovers::{oddities, topics, what_is_left};
use crate::poll_interval::{Interval, Told};
use crate::suspicion::Suspicion;
use crate::{losses, wiring};

/// The service asks for a second. A little less allows for the program's clock.
const RETRY_AFTER_MS: i64 = 900;

/// What is reported, but fails a trial only on request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Concern {
    Duplicated,
    Reordered,
    Blocked,
    DeadLettered,
}

#[derive(serde::Deserialize)]
pub(crate) struct UsualCause {
    /// For a trial that has none of its own.
    #[serde(flatten)]
    words: Cause,
    /// Which of a client's cures it takes.
    cure: Option<String>,
    untested: Option<String>,
}

pub(crate) fn usual_causes() -> anyhow::Result<BTreeMap<String, UsualCause>> {
    Ok(toml::from_str(include_str!("causes.toml"))?)
}

pub(crate) struct Judge<'a> {
    pub(crate) causes: BTreeMap<String, UsualCause>,
    pub(crate) subject: &'a Subject,
    pub(crate) timing: Timing,
    pub(crate) clients: Clients,
    pub(crate) told: Told,
    pub(crate) fail_on: &'a [Concern],
    pub(crate) strict: bool,
    /// Whether an earlier trial has shown that its records can be followed.
    pub(crate) is_wired: bool,
}

impl Judge<'_> {
    pub(crate) fn find(&self, trial: &Scenario, run: &Recording) -> Vec<Finding> {
        let suspicions = match wiring::diagnose(self.subject, trial, run) {
            Some(it)
                if self.is_wired
                    && ["not-wired/silent", "not-wired/joined"].contains(&it.cause) =>
            {
                vec![Suspicion::new("not-exercised/slow-start")]
            }
            Some(advice) => vec![advice],
            None => self.suspect(trial, run),
        };
        let real = (suspicions.into_iter())
            .filter(|it| !it.records.as_ref().is_some_and(BTreeSet::is_empty));
        real.map(|it| self.describe(trial, it, self.client(run)))
            .collect()
    }

    fn client(&self, run: &Recording) -> Option<&Client> {
        self.clients.recognise(run.seen.joined.as_ref()?)
    }

    fn poll_interval(&self, run: &Recording) -> Interval {
        let joined = run.seen.joined.as_ref();
        Interval::of(joined, self.client(run), self.told, self.timing)
    }

    pub(crate) fn describe(
        &self,
        trial: &Scenario,
        suspicion: Suspicion,
        client: Option<&Client>,
    ) -> Finding {
        let Suspicion {
            cause,
            records,
            evidence,
        } = suspicion;
        let usual = &self.causes[cause];
        let known = trial.causes.get(cause).unwrap_or(&usual.words);
        let cure = (client.zip(usual.cure.as_ref())).and_then(|(client, kind)| client.cure(kind));
        let finding = cause.split_once('/').map_or(cause, |(finding, _)| finding);
        let is_asked =
            clap::ValueEnum::from_str(finding, false).is_ok_and(|it| self.fail_on.contains(&it));
        let mut sentences = vec![
            &*known.cause,
            cure.as_deref().unwrap_or_default(),
            &evidence,
        ];
        sentences.retain(|sentence| !sentence.is_empty());
        Finding {
            finding,
            fails: !known.warns || is_asked || self.strict,
            records: records.unwrap_or_default(),
            cause: sentences.join(" "),
            lesson: known.lesson.clone(),
            untested: usual.untested.clone(),
        }
    }

    fn suspect(&self, trial: &Scenario, run: &Recording) -> Vec<Suspicion> {
        let (counts, verdict, account) = (&run.counts, &run.audit.verdict, &run.seen.account);
        let some = |cause, records| Suspicion::new(cause).of(records);
        let crashed = counts[Crashes] > 0;
        if crashed && port_was_taken(run) {
            return vec![Suspicion::new("not-exercised/port").with(last_words(run))];
        }
        if let Some(why) = &run.incompatibility {
            return vec![Suspicion::new("not-exercised/broker").with(why)];
        }
        let mut found = losses::explain(run);
        found.extend((counts[Evictions] > 0).then(|| self.why_evicted(trial, run)));
        found.extend(crashed.then(|| Suspicion::new("crashed").with(last_words(run))));
        found.extend(what_is_left(run));
        let odd = BTreeSet::from_iter(account.odd.keys().copied());
        let elsewhere = BTreeSet::from_iter(account.elsewhere.keys().copied());
        let mut skipped = account.skipped.clone();
        skipped.retain(|record| account.odd.get(record) != Some(&Odd::Tombstone));
        let unreadable = run.seen.requests.unreadable.as_ref();
        found.extend([
            some(
                "dead-lettered",
                &(&verdict.dead_lettered - &run.poison) - &odd,
            ),
            some("unknown", &verdict.unknown - &elsewhere).with(String::from_iter(
                unreadable.map(|why| format!("It sent {why}, which cannot be searched for ids.")),
            )),
            some("unknown/elsewhere", elsewhere).with(topics(&account.elsewhere)),
            some(why_duplicated(run), verdict.duplicated.clone()),
            some("reordered", verdict.reordered.clone()),
            some("skipped", skipped.clone()).with(oddities(run, &skipped)),
            some("starts-at-latest", &account.backlog - &verdict.lost),
            some("ignored-retry-after", called_too_soon(run)),
        ]);
        found.extend((counts[Rewinds] > 0).then(|| Suspicion::new("rewound")));
        found.extend(
            run.ignored_sigterm
                .then(|| Suspicion::new("ignored-sigterm")),
        );
        // A fault that did harm was exercised.
        if !crashed && verdict.lost.is_empty() && counts[Evictions] == 0 {
            found.extend(self.doubts(trial, run));
        }
        found
    }

    fn why_evicted(&self, trial: &Scenario, run: &Recording) -> Suspicion {
        let Some(after) = run.evicted_after else {
            return Suspicion::new("evicted");
        };
        let left = format!("It left {}s after the fault began", after.as_secs());
        let Interval::Known(interval) = self.poll_interval(run) else {
            return Suspicion::new("evicted").with(left + ".");
        };
        let is_overdue = trial.tests_poll_interval && after >= interval.mul_f64(0.9);
        Suspicion::new(if is_overdue {
            "evicted/poll-interval"
        } else {
            "evicted"
        })
        .with(format!(
            "{left}, and its poll interval is {}.",
            Short(interval)
        ))
    }

    /// Why a run that shows no harm proves less than it seems to.
    fn doubts(&self, trial: &Scenario, run: &Recording) -> Vec<Suspicion> {
        let mut doubts = Vec::new();
        let holds_calls = trial
            .timeline
            .iter()
            .any(|step| matches!(step, Step::Hold(_)));
        if run.missed_fault {
            doubts.push(Suspicion::new("not-exercised/missed"));
        } else if holds_calls && run.audit.calls == 0 && matches!(self.subject.sink, Sink::Topic(_))
        {
            doubts.push(Suspicion::new("not-exercised/no-hold"));
        }
        let starts_second = |step: &Step| matches!(step, Step::Start(it) if it.0 == "b");
        if run.counts.get(Members).is_none()
            && (trial.tests_poll_interval || trial.timeline.iter().any(starts_second))
        {
            doubts.push(Suspicion::new("not-exercised/unobserved"));
        }
        if trial.tests_poll_interval {
            doubts.extend(self.poll_interval(run).doubt(self.timing.poll_interval));
        }
        let requests = &run.seen.requests;
        let is_unsaid = self.subject.sample.is_the_users && self.subject.answers.delivery.is_none();
        if is_unsaid && requests.only_reads() && matches!(self.subject.sink, Sink::Http) {
            doubts.push(Suspicion::new("not-exercised/only-reads"));
        }
        let routes = Vec::from_iter(&requests.rival_routes() | &requests.detours()).join(", ");
        if !routes.is_empty() && matches!(self.subject.sink, Sink::Http) {
            doubts.push(
                Suspicion::new("not-exercised/several-requests")
                    .with(format!("They are: {routes}.")),
            );
        }
        doubts
    }
}

/// The records that were sent again before a 429's `Retry-After` was over.
fn called_too_soon(run: &Recording) -> BTreeSet<RecordId> {
    let is_hasty = |entry: &&RecordCalls| {
        entry.calls.windows(2).any(|pair| {
            pair[0].outcome == CallOutcome::Failed(429)
                && pair[1].at_ms - pair[0].at_ms < RETRY_AFTER_MS
        })
    };
    run.calls
        .values()
        .filter(is_hasty)
        .map(|entry| entry.record)
        .collect()
}

/// The trial's own cause holds if every repeat came after its signal, rebalance or restart.
fn why_duplicated(run: &Recording) -> &'static str {
    let came_after = |record| {
        let calls = run.calls.get(record).into_iter().flat_map(|it| &it.calls);
        let second = calls.filter(|call| call.outcome.is_accepted()).nth(1);
        (second.zip(run.disturbed_at_ms)).is_some_and(|(call, at_ms)| call.at_ms >= at_ms)
    };
    match run.audit.verdict.duplicated.iter().all(came_after) {
        true => "duplicated/disturbed",
        false => "duplicated",
    }
}

#[cfg(test)]
mod tests;
