//! One group's card.

use audit::GroupState;
use maud::{Markup, html};

use super::controls::out_of_reach;
use super::{Choices, Scene, address, budget, chart, dead_letters, experiments, faults, record};
use crate::snapshot::{Event, Group, Partition};
use crate::status::Status;
use crate::strip::Strip;
use crate::words::{counted, duration, number, short};

/// The page of all groups shows about this many strips; a group's own page shows all of its own.
const STRIPS: usize = 100;
const MOST_STRIPS_PER_CARD: usize = 8;
/// In a strip on the page of all groups, and on one group's own.
const FEW_CELLS: usize = 12;
const MANY_CELLS: usize = 48;

pub(super) fn card(scene: &Scene<'_>, choices: &Choices, group: &Group) -> Markup {
    let status: &str = group.status.into();
    let in_loop = group.eviction_loop == Some(true);
    let is_alone = choices.group.is_some();
    let room = if is_alone {
        usize::MAX
    } else {
        (STRIPS / scene.snapshot.groups.len()).clamp(1, MOST_STRIPS_PER_CARD)
    };
    let mut partitions: Vec<&Partition> = group.partitions.iter().collect();
    // Not by lag, which changes every second: strips would keep swapping places.
    let held = choices
        .held_partition
        .filter(|_| choices.held_group.as_ref() == Some(&group.group));
    partitions.sort_by_key(|it| (held != Some(it.offsets.partition), !it.is_stuck));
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
                    @if in_loop { a.badge.loop href="/docs/on-call.md#an-eviction-loop" { "eviction loop →" } }
                    @if group.share_group { span.badge title="Its start offset stands where a consumer group has its commit" { "share group" } }
                    @if group.stale { span.badge { "stale" } }
                }
                p.reason {
                    (group.reason)
                    // Without members to watch, a loop can only be suspected.
                    @if group.eviction_loop.is_none() && group.status == Status::NeverCommitted && group.lag_seconds > Some(60.0) {
                        " " a href="/docs/on-call.md#an-eviction-loop" { "An eviction loop?" }
                    }
                }
                @if let Some(stated) = &group.poll_budget { (budget::budget(stated)) }
            }
            (figures(group))
            (chart::chart(scene, group))
            div.audit {
                @if scene.mock.is_some() { (verdict(group)) }
                @if scene.mock.is_none() || has_unjudged_dead_letters(group) { (dead_letters::count(scene, group)) }
                (notes(scene, group))
            }
            div.next { (experiments::try_this(scene, lessons::of(&group.group))) }
            div.strips {
                @for partition in &partitions { (strip(scene, group, partition, if is_alone { MANY_CELLS } else { FEW_CELLS })) }
                p.more data-key="more" {
                    a href=(records(group, &[])) { "Find a record" }
                    @if is_alone {
                        a href="/" { "← All groups" }
                    } @else {
                        a.alone href=(address("/", &[("group", &group.group)])) {
                            @if partitions.len() < group.partitions.len() { (group.partitions.len()) " partitions →" } @else { "More →" }
                        }
                    }
                }
            }
        }
    }
}

/// The verdict counts only those that name the group, and whose originals the page keeps.
fn has_unjudged_dead_letters(group: &Group) -> bool {
    let judged = group.verdict.map_or(0, |counts| counts.dead_lettered);
    (group.dead_letters).is_some_and(|all| all.records + all.without_group > judged)
}

/// The address of a list of the group's records.
fn records(group: &Group, query: &[(&str, &str)]) -> String {
    address("/records", &[&[("group", &*group.group)], query].concat())
}

fn notes(scene: &Scene<'_>, group: &Group) -> Markup {
    let latest =
        |is_kind: fn(&Event) -> bool| group.events.iter().rfind(|(_, event)| is_kind(event));
    let crash = latest(|event| *event == Event::Crash);
    let rewind = latest(|event| matches!(event, Event::Rewind { .. }));
    let state = scene
        .mock
        .filter(|mock| mock.error.is_none() && !group.is_out_of_reach())
        .map(|mock| &mock.faults);
    let is_reached = group.verdict.is_some_and(|counts| counts.calls > 0);
    html! {
        @for &(at_ms, event) in crash.into_iter().chain(rewind) {
            p.note.bad { (chart::describe(event, scene.now_ms - at_ms)) "." }
        }
        @if let Some(own) = state.and_then(|state| faults::own(state, &group.group)) { p.note { "For this group only: " (own) "." } }
        @if let Some(shared) = state.filter(|_| is_reached).and_then(|state| faults::shared(state, &group.group)) { p.note { "For all groups: " (shared) "." } }
    }
}

fn figures(group: &Group) -> Markup {
    let offsets = group.partitions.iter().map(|partition| &partition.offsets);
    let uncommitted = offsets
        .filter(|it| it.committed.is_none() && it.lag > 0)
        .count();
    let is_partly_committed =
        uncommitted > 0 && group.status != Status::NeverCommitted && !group.share_group;
    html! {
        div.figures {
            dl.lag {
                div { dt { "lag, records" } dd data-figure="lag" title=(number(group.lag)) { (short(group.lag)) } }
                @if let Some(waiting) = group.waiting {
                    div title="The lag without the records that the group has finished behind an unfinished one, as its commits tell" {
                        dt { "really waiting" }
                        dd data-figure="waiting" { @if !waiting.is_exact { "≥ " } (short(waiting.at_least)) }
                    }
                }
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
                @if let Some(crashes @ 1..) = group.crashes {
                    span.bad title="Members that left in the middle of a call" { (number(crashes)) @if crashes == 1 { " crash" } @else { " crashes" } }
                }
                @if group.rewinds > 0 { span.bad title="Times that a commit moved backwards" { (counted(group.rewinds, "rewind")) } }
                @if group.deleted_unread > 0 {
                    span.bad title="Records that the broker deleted before the commit had passed them" { (number(group.deleted_unread)) " deleted unread" }
                }
            }
            @if is_partly_committed {
                p.note { "Kafka's own tool says " (number(group.lag_by_kafkas_tool())) ": it leaves out " (counted(uncommitted, "partition")) " with no commit." }
            }
        }
    }
}

fn verdict(group: &Group) -> Markup {
    let (counts, list) = (group.verdict, |word| records(group, &[("verdict", word)]));
    // Zeros would say "nothing lost" of a group that the ledger knows nothing about.
    let known = counts.filter(|counts| counts.calls > 0 || counts.dead_lettered > 0);
    html! {
        @if let Some(known) = known {
            div.verdict.stale[known.stale] {
                @for (word, count) in [("delivered", known.delivered), ("lost", known.lost), ("duplicated", known.duplicated), ("dead-lettered", known.dead_lettered)] {
                    a.(word).some[count > 0] href=(list(word)) { b data-figure=(word) { (number(count)) } " " span { (word) } }
                }
            }
            @if let Some(why) = out_of_reach(group) { p.note { (why) } }
        } @else {
            p.no-verdict {
                b { "Delivered and lost: unknown" }
                (out_of_reach(group).unwrap_or("The mock service has no call from this group."))
            }
        }
        @if let Some(counts) = counts {
            p.rest {
                @if counts.stale { span.bad { "stale" } }
                span { (counted(counts.calls, "call")) }
                @for (word, count) in [("pending", counts.pending), ("reordered", counts.reordered), ("unknown", counts.unknown)] {
                    @if count > 0 || word == "pending" { a data-key=(word) href=(list(word)) { (number(count)) " " (word) } }
                }
                @if counts.retrying > 0 { span data-key="retrying" { (number(counts.retrying)) " in retry topics" } }
            }
        }
    }
}

fn strip(scene: &Scene<'_>, group: &Group, partition: &Partition, count: usize) -> Markup {
    let offsets = partition.offsets;
    let far_behind = Strip::far_behind(scene.snapshot, group, partition);
    let has_gap = far_behind.is_some();
    let strip = far_behind.unwrap_or_else(|| Strip::latest(scene.snapshot, group, partition));
    let (behind, ahead) = strip.around_commit(count - usize::from(has_gap));
    let id = offsets.partition.to_string();
    let commit = if group.share_group { "start" } else { "commit" };
    html! {
        section.strip data-key=(id) data-partition=(id) {
            p {
                a href=(records(group, &[("partition", &id)])) title="Page back through this partition" { b { "P" (id) } }
                span { @if let Some(committed) = offsets.committed { (commit) " " (number(committed)) } @else { "no " (commit) } }
                span.end { "end " (number(offsets.end)) }
                span { "lag " (number(offsets.lag)) }
            }
            div.cells role="toolbar" aria-label={ "Records of partition " (id) } {
                @for (index, cell) in behind.iter().enumerate() { (record::cell(cell, ahead.is_empty() && index + 1 == behind.len())) }
                @if offsets.committed.is_some() { span.commit data-key="commit" title={ "The " (commit) } {} }
                @for (index, cell) in ahead.iter().enumerate() { (record::cell(cell, index == 0)) }
                @if has_gap { span.gap data-key="gap" title="Many more records follow" { "…" } }
            }
        }
    }
}
