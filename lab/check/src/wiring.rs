//! Tells a program that is not wired up what was seen of it, and what to change.

use player::Recording;
use player::scenario::Measure::{Calls, Crashes};
use player::scenario::Scenario;
use player::subject::{Sink, Subject};

use crate::last_words::{last_words, port_was_taken};
use crate::suspicion::Suspicion;

fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(names.into_iter().take(5).map(|name| format!("{name:?}"))).join(", ")
}

/// Whether, with no fault at all, it repeats or dead-letters most records that the service accepted.
fn takes_success_for_failure(run: &Recording) -> bool {
    let (accepted, verdict) = (&run.seen.requests.accepted, &run.audit.verdict);
    let given_up = accepted.iter().filter(|(record, requests)| {
        requests.values().any(|&times| times > 2) || verdict.dead_lettered.contains(record)
    });
    2 * given_up.count() > accepted.len()
}

/// `None` if its records can be followed.
pub(crate) fn diagnose(subject: &Subject, trial: &Scenario, run: &Recording) -> Option<Suspicion> {
    let (seen, requests) = (&run.seen, &run.seen.requests);
    let has_commits = (run.audit.partitions.iter()).any(|it| it.committed > Some(0));
    let is_stored = matches!(subject.sink, Sink::Http) || !run.audit.verdict.delivered.is_empty();
    let in_another_group = !seen.other_groups.is_empty() && seen.joined.is_none();
    // A fault may come before the first record is stored, and a crash is a finding of its own.
    let never_arrives = !is_stored && run.audit.partitions.iter().all(|it| it.lag == 0);
    if run.counts[Calls] > 0 && !in_another_group && !never_arrives {
        let verdict = &run.audit.verdict;
        let skips_most =
            verdict.lost.len() > 2 * verdict.delivered.len() && seen.account.backlog.is_empty();
        if trial.new_group && subject.sample.is_the_users && skips_most {
            let (delivered, records) = (verdict.delivered.len(), verdict.records);
            let evidence = format!("It delivered {delivered} of {records}.");
            return Some(Suspicion::new("not-wired/repeats").with(evidence));
        }
        let is_misunderstood = trial.new_group && takes_success_for_failure(run);
        return is_misunderstood
            .then(|| Suspicion::new("not-wired/response").with(last_words(run)));
    }
    let routes =
        (requests.without_record.iter()).map(|(route, count)| format!("{route} (×{count})"));
    let routes = Vec::from_iter(routes).join(", ");
    let has_read = has_commits || !routes.is_empty() && seen.joined.is_some();
    let mut facts = Vec::new();
    let cause = if let Some(why) = run.incompatibility.as_ref().filter(|_| !has_commits) {
        return Some(Suspicion::new("not-wired/broker").with(why));
    } else if run.counts[Crashes] > 0 && port_was_taken(run) {
        "not-wired/port"
    } else if in_another_group {
        facts.push(format!("Its group is {}.", list(&seen.other_groups)));
        "not-wired/other-group"
    } else if let Some(why) = &requests.unreadable {
        facts.push(format!("It sent {why}."));
        "not-wired/unreadable"
    } else if let Some(topic) = seen.account.elsewhere.values().next() {
        facts.push(format!("The records are in the topic {topic}."));
        "not-wired/other-sink"
    } else if !run.audit.verdict.dead_lettered.is_empty() || !seen.account.waiting.is_empty() {
        "not-wired/rejected"
    } else if let (Sink::Tcp { .. }, true) = (&subject.sink, has_commits) {
        facts.push(format!(
            "It made {} connections to the proxy.",
            seen.proxy_connections
        ));
        "not-wired/not-stored"
    } else if let (Sink::Topic(_), true) = (&subject.sink, has_commits) {
        "not-wired/no-output"
    } else if requests.has_set_aside {
        "not-wired/set-aside"
    } else if !routes.is_empty() && (has_read || !subject.sample.is_the_users) {
        match &requests.last_idempotency_key {
            _ if subject.sample.is_the_users => "not-wired/no-id",
            Some(key) => {
                facts.push(format!("It sent {key:?}."));
                "not-wired/bad-key"
            }
            None => "not-wired/no-key",
        }
    } else if run.counts[Crashes] > 0 {
        if !subject.sample.is_the_users {
            facts.push("If it parses its records, give one with --record and --id.".to_owned());
        }
        "not-wired/exited"
    } else if requests.connections > 0 && routes.is_empty() {
        "not-wired/no-http"
    } else if has_commits {
        "not-wired/no-call"
    } else if !seen.new_topics.is_empty() {
        "not-wired/other-topic"
    } else if seen.joined.is_some() {
        "not-wired/joined"
    } else {
        "not-wired/silent"
    };
    if !seen.new_topics.is_empty() {
        facts.push(format!(
            "It asked the broker for {}.",
            list(&seen.new_topics)
        ));
    }
    if !routes.is_empty() {
        facts.push(format!("Requests with no record: {routes}."));
    }
    let unused = [
        ("broker", true),
        ("topic", subject.topic.is_none()),
        ("group", subject.group.is_none()),
    ];
    let unused = unused
        .iter()
        .filter(|(name, is_needed)| *is_needed && !subject.uses(name));
    let unused = Vec::from_iter(unused.map(|(name, _)| format!("{{{name}}}")));
    if cause == "not-wired/silent" && !unused.is_empty() {
        facts.push(format!("No --env or argument has {}.", unused.join(", ")));
    }
    facts.push(last_words(run));
    Some(Suspicion::new(cause).with(facts.join(" ")))
}
