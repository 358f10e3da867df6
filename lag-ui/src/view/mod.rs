//! The page's HTML. maud escapes every value, so names, keys and values stay text.

mod budget;
mod card;
mod chart;
mod controls;
mod dead_letters;
mod experiments;
mod faults;
mod list;
mod record;

pub(crate) use list::list;
use maud::{DOCTYPE, Markup, html};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub(crate) use record::record;
use serde::Deserialize;

use crate::commands::Commands;
use crate::mock::MockState;
use crate::replays::Replays;
use crate::sampler::MAX_GROUPS;
use crate::snapshot::Snapshot;
use crate::words::{counted, duration, number};

/// How long the mock service's restart is news.
const RESTART_SHOWN_MS: i64 = 120_000;

/// What the viewer has chosen, from the query.
#[derive(Debug, Deserialize)]
pub(crate) struct Choices {
    /// Show only this group, with all its partitions.
    group: Option<String>,
    /// The group that the controls act on; empty for all. Unset, it is the one that is shown.
    target: Option<String>,
    /// The strip that the viewer is using, which must stay.
    held_group: Option<String>,
    held_partition: Option<i32>,
}

pub(crate) struct Scene<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// `None` if no mock service is set.
    pub(crate) mock: Option<&'a MockState>,
    pub(crate) replays: &'a Replays,
    pub(crate) commands: &'a Commands,
    pub(crate) now_ms: i64,
}

/// Leaves out the empty values.
fn address(path: &str, query: &[(&str, &str)]) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let pairs: Vec<String> = (query.iter().filter(|(_, value)| !value.is_empty()))
        .map(|(name, value)| format!("{name}={}", utf8_percent_encode(value, ESCAPED)))
        .collect();
    format!("{path}?{}", pairs.join("&"))
}

fn document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · retriable-consumer" }
                link rel="icon" href="/assets/icon.svg";
                link rel="stylesheet" href="/assets/page.css";
                script src="/assets/page.js" defer {}
            }
            body { (body) }
        }
    }
}

fn masthead(subject: Markup) -> Markup {
    html! {
        header.masthead data-key="masthead" {
            a.brand href="/" { img src="/assets/icon.svg" alt="" width="26" height="26"; "retriable-consumer" }
            div.subject { (subject) }
            nav {
                a href="/docs/lessons.md" { "Lessons" }
                a href="/docs/page.md" { "Help" }
                a href="/docs/lessons.md#troubleshooting" { "Troubleshooting" }
                a href="/docs/" { "Manual" }
                a href="/api/groups" { "JSON" }
                a href="/metrics" { "Metrics" }
                button #theme type="button" aria-label="Switch between light and dark" { "◐" }
            }
        }
    }
}

pub(crate) fn doc_page(name: &str, body: Markup) -> Markup {
    document(
        name,
        html! { (masthead(html! { a href="/" { "← Back to the groups" } })) (body) },
    )
}

/// The script replaces `live` each second with what `/parts/PART` answers.
pub(crate) fn whole_page(scene: &Scene<'_>, part: &str, live: Markup) -> Markup {
    document(
        &scene.snapshot.topic,
        html! {
            p #offline .banner role="alert" hidden { "The page's server does not answer. These figures are stale; they resume by themselves." }
            div #live data-part=(part) { (live) }
            aside #detail aria-label="The selected record" hidden {
                button #close type="button" aria-label="Close" { "✕" }
                div #record aria-live="polite" {}
            }
            p #notice role="alert" hidden {}
        },
    )
}

fn written(snapshot: &Snapshot) -> i64 {
    let spans = snapshot.spans.values();
    spans.map(|span| span.end - span.start).sum()
}

/// Puts the topic's figures and the banners above `body`.
fn frame(scene: &Scene<'_>, body: Markup) -> Markup {
    let snapshot = scene.snapshot;
    let subject = html! {
        h1 { "Topic " code { (snapshot.topic) } }
        @if snapshot.sampled_at_ms.is_some() {
            span { (counted(snapshot.spans.len(), "partition")) }
            span { (counted(written(snapshot), "record")) }
            @if let Some(rate) = snapshot.records_per_second {
                span { @if rate < 10.0 { (format!("{rate:.1}")) } @else { (number(rate.round())) } " a second" }
            }
        }
    };
    html! {
        (masthead(subject))
        div.banners data-key="banners" role="status" { (banners(scene)) }
        (body)
    }
}

/// Says so if the page keeps fewer records than the topic has.
fn coverage(Scene { snapshot, mock, .. }: &Scene<'_>) -> Markup {
    let kept: usize = snapshot.records.values().map(|records| records.len()).sum();
    let is_cut_short = snapshot.records.iter().any(|(id, records)| {
        records
            .front()
            .zip(snapshot.spans.get(id))
            .is_some_and(|(first, span)| first.offset > span.start)
    });
    html! {
        @if is_cut_short {
            p { @if mock.is_some() { "Verdicts and lists" } @else { "Lists" } " cover the latest " (counted(kept, "record")) "." }
        }
    }
}

pub(crate) fn groups(scene: &Scene<'_>, choices: &Choices) -> Markup {
    let snapshot = scene.snapshot;
    let shown: Vec<_> = (snapshot.groups())
        .filter(|group| {
            choices
                .group
                .as_ref()
                .is_none_or(|name| *name == group.group)
        })
        .collect();
    let body = html! {
        @if let Some(mock) = scene.mock { (controls::controls(scene, choices, mock)) }
        main.groups.single[choices.group.is_some()] data-key="groups" {
            @for group in &shown { (card::card(scene, choices, group)) }
            @if shown.is_empty() && snapshot.problem.is_none() && snapshot.unread.is_empty() {
                p.empty {
                    @if snapshot.sampled_at_ms.is_none() { "Connecting to the broker…" }
                    @else if choices.group.is_some() { "No such group reads this topic. " a href="/" { "All groups" } }
                    @else if snapshot.lists_groups { "No group reads this topic yet. One appears here as soon as it joins or commits." }
                    @else { "This broker does not list its groups. Name them in KAFKA_GROUP_IDS." }
                }
            }
        }
        (experiments::start_over(scene))
        footer data-key="legend" {
            (record::legend(scene.mock.is_some()))
            (chart::legend(scene.mock.is_some()))
            (coverage(scene))
        }
    };
    frame(scene, body)
}

fn banners(
    Scene {
        snapshot,
        mock,
        now_ms,
        ..
    }: &Scene<'_>,
) -> Markup {
    html! {
        @if let Some(problem) = &snapshot.problem {
            p.banner data-key="broker" {
                @if let Some(at_ms) = snapshot.sampled_at_ms {
                    strong { "The broker is away, so the figures are stale" } span aria-hidden="true" { " (" (duration(now_ms - at_ms)) " old)" } ". "
                } @else {
                    strong { "Waiting for the broker and the topic" } ". "
                }
                span aria-hidden="true" { "Last try: " (problem) }
            }
        }
        @if let Some(error) = mock.and_then(|mock| mock.error.as_ref()) {
            p.banner data-key="mock" { strong { "The mock service is away, so the verdicts are stale" } ". Last try: " (error) }
        }
        @if let Some(MockState { error: None, restart: Some((at_ms, before)), faults, .. }) = mock {
            @if now_ms - at_ms < RESTART_SHOWN_MS {
                p.banner data-key="restart" {
                    strong { "The mock service has restarted" } ", so its faults are those of its variables."
                    @if let Some(ended) = faults::ended(before, faults) { " These have ended: " (ended) "." }
                }
            }
        }
        @if !snapshot.gone.is_empty() {
            p.banner data-key="gone" {
                strong { "No longer on this topic" } ": " (Vec::from_iter(snapshot.gone.keys().map(String::as_str)).join(", "))
                ". A group loses its card when the broker has neither a commit nor a member of it, as after a deletion or a wipe. "
                "If it should be back by now, its consumer's log says why it is not."
            }
        }
        @if snapshot.problem.is_none() && !snapshot.unread.is_empty() {
            p.banner data-key="unread" { strong { "Not all could be read" } ": " (snapshot.unread.join("; ")) "." }
        }
        @if !snapshot.absent.is_empty() {
            p.banner data-key="absent" { "The broker has no group named " (Vec::from_iter(snapshot.absent.iter().map(String::as_str)).join(" or ")) "." }
        }
        @if snapshot.too_many_groups {
            p.banner data-key="groups" { "The topic has more groups than the " (MAX_GROUPS) " that this page follows." }
        }
    }
}
