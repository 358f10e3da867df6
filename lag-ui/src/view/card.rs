//! One group's card.

use std::cmp::Reverse;

use audit::GroupState;
use maud::{Markup, html};

use super::controls::OUT_OF_REACH;
use super::{Scene, chart, controls, record};
use crate::lessons;
use crate::snapshot::{Counts, Group, Partition};
use crate::status::Status;
use crate::strip::{FEW_CELLS, MANY_CELLS, window};
use crate::words::{counted, duration, number};

/// The page of all groups shows about this many strips; a group's own page shows all of its own.
const STRIPS: usize = 100;
const MOST_STRIPS_PER_CARD: usize = 8;

pub(super) fn card(scene: &Scene<'_>, group: &Group) -> Markup {
    let status: &str = group.status.into();
    let in_loop = group.eviction_loop == Some(true);
    let is_alone = scene.choices.group.is_some();
    let room = if is_alone {
        usize::MAX
    } else {
        (STRIPS / scene.snapshot.groups.len()).clamp(1, MOST_STRIPS_PER_CARD)
    };
    let mut partitions: Vec<&Partition> = group.partitions.iter().collect();
    partitions.sort_by_key(|partition| Reverse(partition.offsets.lag));
    partitions.truncate(room);
    partitions.sort_by_key(|partition| partition.offsets.partition);

    html! {
        article.card.stale[group.stale] data-key=(group.group) data-group=(group.group) data-status=(status) aria-label=(group.group) {
            header {
                @if let Some(lesson) = lessons::of(&group.group) {
                    h2 { a href={ "/docs/lessons.md#" (lesson.anchor()) } title="Read the lesson" { (lesson.title) } }
                    code.name { (group.group) }
                } @else {
                    h2.plain { (group.group) }
                }
            }
            div.why {
                p.badges {
                    span.badge.status { (status.replace('-', " ")) }
                    @if in_loop { a.badge.loop href="/docs/eviction-loop.md" { "eviction loop →" } }
                    @if group.stale { span.badge { "stale" } }
                }
                p.reason {
                    (group.reason)
                    // Without members to watch, a loop can only be suspected.
                    @if group.eviction_loop.is_none() && group.status == Status::NeverCommitted && group.lag_seconds > Some(60.0) {
                        " " a href="/docs/eviction-loop.md" { "An eviction loop?" }
                    }
                }
            }
            (figures(group))
            (chart::chart(scene, group))
            div.audit {
                @if scene.mock.is_some() { (verdict(group.verdict)) }
                @if let Some(note) = controls::own_faults(scene, group) { p.note { (note) } }
            }
            div.strips {
                @for partition in &partitions { (strip(partition, if is_alone { MANY_CELLS } else { FEW_CELLS })) }
                form.more action="/" {
                    @if is_alone {
                        button { "← All groups" }
                    } @else {
                        button name="group" value=(group.group) {
                            @if partitions.len() < group.partitions.len() { "All " (group.partitions.len()) " partitions →" } @else { "More records →" }
                        }
                    }
                }
            }
        }
    }
}

fn figures(group: &Group) -> Markup {
    html! {
        div.figures {
            dl.lag {
                div { dt { "lag, records" } dd data-figure="lag" { (number(group.lag)) } }
                div title="The age of the oldest uncommitted record" {
                    dt { "lag, time" }
                    dd { (group.lag_seconds.map_or_else(|| "unknown".to_owned(), |seconds| duration((seconds * 1000.0) as i64))) }
                }
            }
            p.members {
                @if let (Some(members), Some(evictions)) = (&group.members, group.evictions) {
                    span { (counted(members.len(), "member")) @if group.state == Some(GroupState::Rebalancing) { ", rebalancing" } }
                    span.bad[evictions > 0] title="Members that left with records waiting and nothing committed" { (counted(evictions, "eviction")) }
                } @else {
                    span title="This broker does not describe its groups" { "members and evictions unknown" }
                }
            }
        }
    }
}

fn verdict(counts: Option<Counts>) -> Markup {
    // Zeros would say "nothing lost" of a group that the ledger knows nothing about.
    let known = counts.filter(|counts| counts.calls > 0 || counts.dead_lettered > 0);
    let simulated = counts.is_some_and(|counts| counts.simulated);
    html! {
        @if let Some(known) = known {
            dl.verdict.stale[known.stale] {
                @for (word, count) in [("delivered", known.delivered), ("lost", known.lost), ("duplicated", known.duplicated), ("dead-lettered", known.dead_lettered)] {
                    div.(word).some[count > 0] { dt { (word) } dd data-figure=(word) { (number(count)) } }
                }
            }
            @if simulated { p.note { (OUT_OF_REACH) } }
        } @else {
            p.no-verdict {
                b { "Delivered and lost: unknown" }
                @if simulated { (OUT_OF_REACH) } @else { "The mock service has no call from this group." }
            }
        }
        @if let Some(counts) = counts {
            p.rest {
                @if counts.stale { span.bad { "stale" } }
                span { (counted(counts.calls, "call")) }
                span { (number(counts.pending)) " pending" }
                @if counts.reordered > 0 { span { (number(counts.reordered)) " reordered" } }
                @if counts.unknown > 0 { span { (number(counts.unknown)) " unknown" } }
            }
        }
    }
}

fn strip(Partition { offsets, cells, .. }: &Partition, count: usize) -> Markup {
    let commit = offsets.committed.unwrap_or(0);
    let cells = &cells[window(
        cells.len(),
        cells.partition_point(|cell| cell.record.offset < commit),
        count,
    )];
    let (behind, ahead) = cells.split_at(cells.partition_point(|cell| cell.record.offset < commit));
    html! {
        section.strip data-key=(offsets.partition) data-partition=(offsets.partition) {
            p {
                b { "P" (offsets.partition) }
                span { @if let Some(committed) = offsets.committed { "commit " (number(committed)) } @else { "no commit" } }
                span { "end " (number(offsets.end)) }
                span { "lag " (number(offsets.lag)) }
            }
            div.cells role="toolbar" aria-label={ "Records of partition " (offsets.partition) } {
                @for (index, cell) in behind.iter().enumerate() { (record::cell(cell, ahead.is_empty() && index + 1 == behind.len())) }
                @if offsets.committed.is_some() { span.commit data-key="commit" title="The commit" {} }
                @for (index, cell) in ahead.iter().enumerate() { (record::cell(cell, index == 0)) }
            }
        }
    }
}
