//! A group's dead-letter records: their count on its card, their list by error, and one in full.

use audit::Listed;
use dead_letters::{Summary, parse_record};
use maud::{Markup, html};
use mock_service::api::RecordId;

use super::{Scene, address, experiments};
use crate::search::{PAGE_RECORDS, Search, start_holding};
use crate::snapshot::Group;
use crate::words::{counted, duration, number};

pub(super) const VERDICT: &str = "dead-lettered";

fn link(group: &str, query: &[(&str, &str)]) -> String {
    address(
        "/records",
        &[&[("group", group), ("verdict", VERDICT)], query].concat(),
    )
}

pub(super) fn count(scene: &Scene<'_>, group: &Group) -> Markup {
    html! {
        p.rest data-key="dead-letters" {
            @if let Some(counts) = group.dead_letters {
                a.bad[counts.records > 0] href=(link(&group.group, &[])) {
                    @if !counts.is_exact { "at least " } (counted(counts.records, "dead-letter record"))
                    @if counts.without_group > 0 { ", and " (number(counts.without_group)) " of an unknown group" }
                }
            } @else if let Err(why) = &scene.snapshot.dead_letters {
                span title="DEAD_LETTER_TOPIC names the topic" { "Dead-letter records are unknown: " (why) }
            }
        }
    }
}

pub(super) fn list(scene: &Scene<'_>, search: &Search) -> Result<Markup, String> {
    let list = scene.snapshot.dead_letters.as_ref();
    let list = list.map_err(|why| format!("Its dead-letter records are unknown: {why}."))?;
    let (found, marks) = (search.dead_letters(list)?, scene.replays.known());
    let is_replayed = |it: &Listed| {
        marks
            .as_ref()
            .ok()
            .map(|marks| marks.contains(it.digest.id))
    };
    let index_of = |place: &str| {
        let id = parse_record(place).ok()?;
        Some(found.partition_point(|it| it.digest.id < id))
    };
    let shown = index_of(&search.record).and_then(|index| found.get(index));
    let shown = shown.filter(|it| parse_record(&search.record) == Ok(it.digest.id));
    let first = index_of(&search.from)
        .unwrap_or(0)
        .min(found.len().saturating_sub(1));
    let first = start_holding(
        first,
        found
            .iter()
            .position(|it| Some(it.digest.id) == search.held()),
    );
    let end = found.len().min(first + PAGE_RECORDS);
    let same_search = |from: usize, record: Option<RecordId>| {
        let [from, record] = [found.get(from).map(|it| it.digest.id), record]
            .map(|id| id.map(|id| id.to_string()).unwrap_or_default());
        link(
            &search.group,
            &[
                ("partition", &search.partition),
                ("offset", &search.offset),
                ("key", &search.key),
                ("like", &search.like),
                ("from", &from),
                ("record", &record),
            ],
        )
    };
    Ok(html! {
        @if let Some(shown) = shown { (details(scene, shown)) }
        @if list.is_cut_short { p.note data-key="cut" { "The page keeps only the latest. " code { "retry-lab dead-letters list" } " counts all." } }
        @if !found.is_empty() { (by_error(scene, &search.group, &found, is_replayed)) }
        nav.pager data-key="pages" aria-label="Pages" {
            @if first > 0 { a rel="prev" data-key="prev" href=(same_search(first.saturating_sub(PAGE_RECORDS), None)) { "← Earlier" } }
            span {
                @if found.is_empty() { "No record of " (scene.replays.dead_letter_topic) " matches." }
                @else { (number(first + 1)) " to " (number(end)) " of " (counted(found.len(), "record")) " in " (scene.replays.dead_letter_topic) }
            }
            @if end < found.len() { a rel="next" data-key="next" href=(same_search(end, None)) { "Later →" } }
        }
        @if !found.is_empty() {
            table data-key="dead-letters" {
                thead { tr { th { "place" } th { "original" } th { "key" } th.wide { "error" } th { "replayed" } } }
                tbody {
                    @for it in &found[first..end] {
                        tr data-key=(it.digest.id) {
                            td { a href=(same_search(first, Some(it.digest.id))) { (it.digest.id) } }
                            td { @if let Some(id) = it.original { (id) } @else { "?" } }
                            td.bytes.key { @if let Some(key) = &it.digest.key { code { (key) } } @else { span.note { "none" } } }
                            td.bytes.wide { (it.digest.error().as_deref().unwrap_or("?")) }
                            td { (is_replayed(it).map_or("?", yes_or_no)) }
                        }
                    }
                }
            }
        }
    })
}

fn yes_or_no(it: bool) -> &'static str {
    if it { "yes" } else { "no" }
}

/// The table of `retry-lab dead-letters list`.
fn by_error(
    scene: &Scene<'_>,
    group: &str,
    found: &[&Listed],
    is_replayed: impl Fn(&Listed) -> Option<bool>,
) -> Markup {
    let mut summary = Summary::default();
    (found.iter()).for_each(|it| summary.add(&it.digest, is_replayed(it) == Some(true)));
    let (table, knows_replayed) = (
        summary.into_table(),
        found.iter().all(|it| is_replayed(it).is_some()),
    );
    html! {
        table.errors data-key="errors" {
            thead { tr { th { "records" } th { "replayed" } th.wide { "oldest" } th.wide { "newest" } th { "error" } } }
            tbody {
                @for row in &table.rows {
                    tr {
                        td { a href=(link(group, &[("like", &row.first.to_string())])) { (number(row.records)) } }
                        td { @if knows_replayed { (number(row.replayed)) } @else { "?" } }
                        @for at_ms in [row.oldest_and_newest_ms.map(|it| it.0), row.oldest_and_newest_ms.map(|it| it.1)] {
                            td.wide { @if let Some(at_ms) = at_ms { (duration(scene.now_ms - at_ms)) " ago" } }
                        }
                        td.error { (row.error.as_deref().unwrap_or("?")) @if row.group.is_none() { " " span.note { "(of an unknown group)" } } }
                    }
                }
            }
        }
        @if table.other_records > 0 { p.note data-key="others" { "And " (counted(table.other_records, "record")) " of other kinds." } }
        @if table.has_merged_rows { p.note data-key="merged" { "Too many errors differ to count each: a row whose message is * stands for several." } }
    }
}

pub(super) fn details(scene: &Scene<'_>, listed: &Listed) -> Markup {
    let (digest, replays) = (&listed.digest, scene.replays);
    html! {
        dl.dead-letter data-key={ "dead-letter " (digest.id.partition) "-" (digest.id.offset) } {
            dt { "error" }
            dd { (digest.error().as_deref().unwrap_or("No header tells it.")) }
            dt { "dead letter" }
            dd { code { (replays.dead_letter_topic) " " (digest.id) } @if digest.group().is_none() { ", of an unknown group" } }
            dt { "replayed" }
            dd { @match replays.known() { Ok(marks) => (yes_or_no(marks.contains(digest.id))), Err(why) => { "unknown: " (why) } } }
            dt { "to replay" }
            dd {
                (experiments::command(&replays.command(&scene.commands.retry_lab(), digest.id)))
                span.note { "It prints a plan, and writes only with " code { "--yes" } "." }
            }
        }
    }
}
