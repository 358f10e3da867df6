//! The page's HTML. maud escapes every value, so names, keys and values stay text.

mod card;
mod chart;
mod controls;
mod record;

use maud::{DOCTYPE, Markup, html};
pub(crate) use record::record;
use serde::Deserialize;

use crate::mock::MockState;
use crate::sampler::MAX_GROUPS;
use crate::snapshot::Snapshot;
use crate::words::{counted, duration, number};

/// What the viewer has chosen, from the query.
#[derive(Debug, Deserialize)]
pub(crate) struct Choices {
    /// Show only this group, with all its partitions.
    group: Option<String>,
    /// The group that the controls act on.
    target: Option<String>,
}

pub(crate) struct Scene<'a> {
    pub(crate) snapshot: &'a Snapshot,
    /// `None` if no mock service is set.
    pub(crate) mock: Option<&'a MockState>,
    pub(crate) choices: &'a Choices,
    pub(crate) now_ms: i64,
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

pub(crate) fn whole_page(topic: &str, live: Markup) -> Markup {
    document(
        topic,
        html! {
            p #offline .banner role="alert" hidden { "The page's server does not answer. These figures are stale; they resume by themselves." }
            div #live { (live) }
            aside #detail aria-label="The selected record" hidden {
                button #close type="button" aria-label="Close" { "✕" }
                div #record aria-live="polite" {}
            }
            p #refusal role="alert" hidden {}
        },
    )
}

/// Everything that the script replaces each second.
pub(crate) fn live(scene: &Scene<'_>) -> Markup {
    let Scene {
        snapshot, choices, ..
    } = scene;
    let written: i64 = snapshot
        .spans
        .values()
        .map(|span| span.end - span.start)
        .sum();
    let subject = html! {
        h1 { "Topic " code { (snapshot.topic) } }
        @if snapshot.sampled_at_ms.is_some() {
            span { (counted(snapshot.spans.len(), "partition")) }
            span { (counted(written, "record")) }
            @if let Some(rate) = snapshot.records_per_second {
                span { @if rate < 10.0 { (format!("{rate:.1}")) } @else { (number(rate.round())) } " a second" }
            }
        }
    };
    let shown: Vec<_> = snapshot
        .groups
        .iter()
        .filter(|group| {
            choices
                .group
                .as_ref()
                .is_none_or(|name| *name == group.group)
        })
        .collect();
    let judged = shown
        .iter()
        .filter_map(|group| group.verdict)
        .map(|counts| counts.records)
        .max();
    html! {
        (masthead(subject))
        div.banners data-key="banners" role="status" { (banners(scene)) }
        @if let Some(mock) = scene.mock { (controls::controls(scene, mock)) }
        main.groups.single[choices.group.is_some()] data-key="groups" {
            @for group in &shown { (card::card(scene, group)) }
            @if shown.is_empty() && snapshot.problem.is_none() && snapshot.unread.is_empty() {
                p.empty {
                    @if snapshot.sampled_at_ms.is_none() { "Connecting to the broker…" }
                    @else if choices.group.is_some() { "No such group reads this topic. " a href="/" { "All groups" } }
                    @else if snapshot.lists_groups { "No group reads this topic yet. One appears here as soon as it joins or commits." }
                    @else { "This broker does not list its groups. Name them in KAFKA_GROUP_IDS." }
                }
            }
        }
        footer data-key="legend" {
            (record::legend(scene.mock.is_some()))
            (chart::legend(scene.mock.is_some()))
            @if let Some(judged) = judged.filter(|&judged| (judged as i64) < written) {
                p { "Verdicts count the latest " (counted(judged, "record")) "." }
            }
        }
    }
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
        @if snapshot.problem.is_none() && !snapshot.unread.is_empty() {
            p.banner data-key="unread" { strong { "Not all could be read" } ": " (snapshot.unread.join("; ")) "." }
        }
        @if snapshot.too_many_groups {
            p.banner data-key="groups" { "The topic has more groups than the " (MAX_GROUPS) " that this page follows." }
        }
    }
}
