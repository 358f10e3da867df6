//! `/records`: one page of a group's records, and the form that finds others.

use maud::{Markup, html};
use mock_service::api::RecordId;

use super::{Scene, address, dead_letters, frame, record};
use crate::search::{Found, Search, VERDICTS};
use crate::snapshot::Group;
use crate::strip::Cell;
use crate::words::{counted, duration, number};

pub(crate) fn list(scene: &Scene<'_>, search: &Search) -> Markup {
    let Some(group) = scene.snapshot.group(&search.group) else {
        return frame(
            scene,
            html! { p.empty data-key="list" { "No such group reads this topic. " a href="/" { "All groups" } } },
        );
    };
    let title = lessons::of(&group.group).map_or(&*group.group, |lesson| lesson.title);
    let found = match &*search.verdict {
        dead_letters::VERDICT => dead_letters::list(scene, search),
        _ => (search.run(scene.snapshot, group)).map(|found| table(scene, search, &found)),
    };
    let body = html! {
        main.list.stale[group.stale] data-key="list" data-group=(group.group) {
            h2 {
                a href=(address("/", &[("group", &group.group)])) { (title) }
                ": " (search.verdict) " records"
            }
            (form(group, search))
            @match found {
                Ok(found) => (found),
                Err(why) => p.banner data-key="refused" role="alert" { (why) },
            }
        }
        footer data-key="legend" { (record::legend(scene.mock.is_some())) (super::coverage(scene)) }
    };
    frame(scene, body)
}

fn form(group: &Group, search: &Search) -> Markup {
    html! {
        form.search data-key="search" action="/records" {
            input type="hidden" name="group" value=(group.group);
            label {
                span { "Verdict" }
                select name="verdict" {
                    option value="" { "any" }
                    @for (word, _) in VERDICTS {
                        @if group.verdict.is_some() || word == dead_letters::VERDICT { option selected[search.verdict == word] { (word) } }
                    }
                }
            }
            label { span { "Partition" } input name="partition" inputmode="numeric" size="6" placeholder="all" value=(search.partition); }
            label { span { "Offset" } input name="offset" inputmode="numeric" size="12" value=(search.offset); }
            label { span { "Key, as text or as 0x00ff" } input name="key" value=(search.key); }
            button { "Go" }
        }
    }
}

fn table(scene: &Scene<'_>, search: &Search, found: &Found<'_>) -> Markup {
    let is_missing = |wanted: &RecordId| found.cells.iter().all(|cell| cell.id != *wanted);
    html! {
        @if let Some(wanted) = found.wanted.filter(is_missing) {
            p.banner data-key="missing" { (missing(scene, wanted)) }
        }
        @if found.not_searched > 0 && found.wanted.is_none() && (found.total == 0 || !(search.offset.trim().is_empty() && search.key.is_empty())) {
            p.banner data-key="older" {
                strong { "Not all was searched" } ". The page keeps only the latest records. "
                @if search.offset.trim().is_empty() { "The topic has up to " (counted(found.not_searched, "older record")) "." }
                @else { "In " (counted(found.not_searched, "partition")) " this offset is older than those, and the broker still has it." }
            }
        }
        (pager("top", search, found))
        @if !found.cells.is_empty() {
            table data-key="records" {
                thead { tr { th { span.wide { "partition" } abbr.narrow title="partition" { "P" } } th { "offset" } th { "verdict" } th { "key" } th.wide { "value" } th.wide { "written" } } }
                tbody { @for cell in &found.cells { (row(scene, cell, found.wanted == Some(cell.id))) } }
            }
            (pager("bottom", search, found))
        }
    }
}

fn missing(scene: &Scene<'_>, RecordId { partition, offset }: RecordId) -> String {
    let first = (scene.snapshot.records.get(&partition)).and_then(|records| records.front());
    let why = match (scene.snapshot.spans.get(&partition), first) {
        (None, _) => "the topic has no such partition".to_owned(),
        (Some(span), _) if offset >= span.end => {
            format!("the partition ends at {}", number(span.end))
        }
        (Some(span), _) if offset < span.start => {
            format!("the partition starts at {}", number(span.start))
        }
        (_, Some(first)) if offset < first.offset => format!(
            "the broker has it, but the page keeps only the records from {} on",
            number(first.offset)
        ),
        _ => "it does not match, or is no record that a consumer can read".to_owned(),
    };
    format!(
        "Offset {} of partition {partition} is not here: {why}.",
        number(offset)
    )
}

fn pager(key: &str, search: &Search, found: &Found<'_>) -> Markup {
    let page_from = |id: RecordId| {
        // With a partition, the offset only said where to begin.
        let offset = if found.wanted.is_some() {
            ""
        } else {
            &search.offset
        };
        let from = format!("{}-{}", id.partition, id.offset);
        let query = [
            ("group", &*search.group),
            ("verdict", &search.verdict),
            ("partition", &search.partition),
            ("offset", offset),
            ("key", &search.key),
            ("from", &from),
        ];
        address("/records", &query)
    };
    html! {
        nav.pager data-key=(key) aria-label="Pages" {
            @if let Some(id) = found.earlier { a rel="prev" data-key="prev" href=(page_from(id)) { "← Earlier" } }
            span {
                @if found.cells.is_empty() { "No record " @if found.not_searched > 0 { "that the page keeps " } "matches." } @else {
                    (number(found.before + 1)) " to " (number(found.before + found.cells.len())) " of " (counted(found.total, "record"))
                }
            }
            @if let Some(id) = found.later { a rel="next" data-key="next" href=(page_from(id)) { "Later →" } }
        }
    }
}

fn row(scene: &Scene<'_>, cell: &Cell<'_>, is_wanted: bool) -> Markup {
    let preview = cell.record.preview.as_deref();
    html! {
        tr.wanted[is_wanted] data-key=(cell.id) data-partition=(cell.id.partition) {
            td { (cell.id.partition) }
            td { (number(cell.id.offset)) }
            td { label.fate { (record::cell(cell, true)) (record::word(cell)) } }
            td.bytes.key { (record::excerpt(preview.and_then(|it| it.key.as_ref()))) }
            td.bytes.wide { (record::excerpt(preview.and_then(|it| it.value.as_ref()))) }
            td.wide { @if let Some(at_ms) = cell.record.written_ms { (duration(scene.now_ms - at_ms)) " ago" } }
        }
    }
}
