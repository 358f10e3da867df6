//! One record: its cell in a strip, and its calls when it is selected.

use audit::{Excerpt, Fate};
use maud::{Markup, html};
use mock_service::api::{Call, CallOutcome, RecordId};

use super::{Scene, address, dead_letters};
use crate::snapshot::Group;
use crate::strip::{Cell, Strip};
use crate::words::{self, counted, number};

const REORDERED: &str = "A later record of its key was accepted first.";

/// The word for a fate, which is its CSS class too, and what it means.
fn meaning(fate: Option<Fate>) -> (&'static str, &'static str) {
    match fate {
        Some(Fate::Delivered) => ("delivered", "The service accepted it."),
        Some(Fate::Duplicated) => ("duplicated", "The service accepted it more than once."),
        Some(Fate::DeadLettered) => (
            "dead-lettered",
            "It is in the dead-letter topic, for this group.",
        ),
        Some(Fate::Lost) => (
            "lost",
            "The commit has passed it, and it was neither delivered nor dead-lettered.",
        ),
        Some(Fate::Pending) => (
            "pending",
            "The commit has not passed it, it waits in a retry topic, or its call is still in flight.",
        ),
        Some(Fate::Unknown) => (
            "unknown",
            "The commit has passed it, but the ledger cannot say what happened.",
        ),
        None => (
            "committed",
            "The commit has passed it. Only a mock service's ledger could say more.",
        ),
    }
}

pub(super) fn word(cell: &Cell<'_>) -> &'static str {
    match (cell.fate, cell.reordered) {
        (Some(Fate::Delivered), true) => "reordered",
        (fate, _) => meaning(fate).0,
    }
}

pub(super) fn excerpt(excerpt: Option<&Excerpt>) -> Markup {
    html! {
        @match excerpt.map(|excerpt| (words::bytes(excerpt), excerpt.len)) {
            None => span.note { "none" },
            Some((_, 0)) => span.note { "empty" },
            Some(((text, true), _)) => code { (text) },
            Some(((hex, false), len)) => { code { (hex) } " " span.note { "(" (counted(len, "byte")) ", not text)" } }
        }
    }
}

/// A strip is one tab stop; the arrow keys move within it.
pub(super) fn cell(cell: &Cell<'_>, is_tab_stop: bool) -> Markup {
    let (word, _) = meaning(cell.fate);
    html! {
        button.cell.(word).reordered[cell.reordered].tried[cell.attempts > 0] type="button" data-key=(cell.record.offset) tabindex=(if is_tab_stop { 0 } else { -1 })
            aria-label={ "Offset " (cell.record.offset) ": " (word) @if cell.reordered { ", reordered" } @if cell.attempts > 0 { ", " (counted(cell.attempts, "call")) } } {
            @match cell.attempts {
                0 => {}
                ..100 => (cell.attempts),
                _ => small { "99+" },
            }
        }
    }
}

pub(super) fn legend(has_mock: bool) -> Markup {
    use Fate::{DeadLettered, Delivered, Duplicated, Lost, Pending, Unknown};
    let fates: &[Option<Fate>] = if has_mock {
        &[Delivered, Lost, Duplicated, DeadLettered, Pending, Unknown].map(Some)
    } else {
        &[None, Some(DeadLettered), Some(Pending)]
    };
    html! {
        ul.legend {
            @for &fate in fates {
                @let (word, text) = meaning(fate);
                li title=(text) { span.cell.(word) aria-hidden="true" {} (word) }
            }
            @if has_mock { li title=(REORDERED) { span.cell.delivered.reordered aria-hidden="true" {} "reordered" } }
            @if has_mock { li { span.cell.pending.tried aria-hidden="true" {} "pending, tried" } }
            li { span.commit {} "commit" }
            @if has_mock { li { "Numbers count calls. Select a cell to see them." } }
        }
    }
}

pub(crate) fn record(scene: &Scene<'_>, group: &str, id: RecordId) -> Markup {
    let snapshot = scene.snapshot;
    let found = snapshot
        .group(group)
        .and_then(|group| Some((group, Strip::find(snapshot, group, id)?)));
    let record = found.as_ref().map(|(_, cell)| cell.record);
    let (partition, offset) = (id.partition.to_string(), id.offset.to_string());
    let own = address(
        "/records",
        &[
            ("group", group),
            ("partition", &partition),
            ("offset", &offset),
        ],
    );
    html! {
        h2 { a href=(own) title="This record's own address" { "Partition " (partition) ", offset " (number(offset)) } }
        code.name { (group) }
        @if let Some((group, cell)) = found { (details(group, &cell)) }
        @else { p.note { "The page no longer keeps this record." } }
        @if let Ok(list) = &snapshot.dead_letters {
            @for listed in list.of_record(Some(group), id, record).chain(list.of_record(None, id, record)).take(5) {
                (dead_letters::details(scene, listed))
            }
        }
    }
}

fn details(group: &Group, cell: &Cell<'_>) -> Markup {
    let (word, text) = meaning(cell.fate);
    let not_kept =
        (cell.attempts as usize).saturating_sub(cell.calls.len() + usize::from(cell.in_flight));
    html! {
        @if group.stale || group.verdict.is_some_and(|counts| counts.stale) { p.bad { "These details are stale." } }
        p.fate {
            span.cell.(word).reordered[cell.reordered] aria-hidden="true" {}
            span {
                strong { (word) } ". "
                @match (cell.retry_topic, cell.fate) {
                    (Some(topic), _) => { "It waits in " code { (topic) } "." }
                    (None, Some(Fate::Lost)) if group.share_group => "The broker has dropped it: it was rejected, or delivered too often.",
                    _ => (text),
                }
                @if cell.reordered { " " (REORDERED) }
            }
        }
        @if let Some(preview) = &cell.record.preview {
            dl {
                @for (name, bytes) in [("key", &preview.key), ("value", &preview.value)] {
                    dt { (name) }
                    dd { (excerpt(bytes.as_ref())) }
                }
            }
        }
        @if cell.attempts > 0 {
            table {
                thead { tr { th { "call" } th { "after writing" } th { "outcome" } } }
                tbody {
                    @for call in &cell.calls { (call_row(call, cell.record.written_ms)) }
                    @if cell.in_flight { tr { td { (number(cell.attempts)) } td { "now" } td { "in flight" } } }
                }
            }
            @if group.is_out_of_reach() { p.note { "This group simulates its calls, and the ledger enters a failed one as 500." } }
            @if not_kept > 0 { p.note { "The ledger keeps no detail of " (counted(not_kept, "earlier call")) "." } }
        } @else if group.verdict.is_some() {
            p.note { "The mock service has no call for it from this group." }
        }
    }
}

fn call_row(call: &Call, written_ms: Option<i64>) -> Markup {
    html! {
        tr.accepted[call.outcome.is_accepted()] {
            td { (number(call.attempt)) }
            td { @if let Some(written_ms) = written_ms { (format!("{:.2} s", (call.at_ms - written_ms).max(0) as f64 / 1000.0)) } }
            td {
                @match call.outcome {
                    CallOutcome::Accepted => "✓ 200 accepted",
                    CallOutcome::Unanswered => "✓ accepted, never answered",
                    CallOutcome::Failed(422) => "✕ 422 poison",
                    CallOutcome::Failed(status) => {
                        @let reason = axum::http::StatusCode::from_u16(status).ok().and_then(|status| status.canonical_reason());
                        "✕ " (status) " " (reason.unwrap_or_default().to_lowercase())
                    }
                    CallOutcome::Disconnected => "✕ connection dropped",
                    CallOutcome::Abandoned => "✕ the caller hung up",
                }
            }
        }
    }
}
