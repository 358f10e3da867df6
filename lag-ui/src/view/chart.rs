//! A group's lag over the last 15 minutes, with what happened to it.

use std::fmt::Write;

use maud::{Markup, html};
use mock_service::api::{FaultChange, Faults};

use super::{Scene, faults};
use crate::snapshot::{Event, Group};
use crate::status::{CHART_MS, Point};
use crate::tracker::QUIET_INTERVAL_MS;
use crate::words::{duration, number, short};

const WIDTH: i64 = 600;
const HEIGHT: i64 = 100;
const MOST_POINTS: i64 = 180;
/// The axis holds at least this much of the producer's output, so a healthy saw-tooth looks small.
const LEAST_SECONDS: f64 = 30.0;
/// A longer pause between samples breaks the line.
const GAP_MS: i64 = QUIET_INTERVAL_MS + 3000;

pub(super) fn chart(scene: &Scene<'_>, group: &Group) -> Markup {
    let now_ms = group.sampled_at_ms;
    // All charts share a time axis, which grows until it holds the whole history.
    let firsts = scene
        .snapshot
        .groups
        .iter()
        .filter_map(|group| group.points.first());
    let history_ms = firsts.map(|point| now_ms - point.at_ms).max().unwrap_or(0);
    let span_ms = ((history_ms / 60_000 + 1) * 60_000).clamp(120_000, CHART_MS);
    let highest = group
        .points
        .iter()
        .map(|point| point.lag)
        .max()
        .unwrap_or(0);
    let top = round_up(
        highest
            .max((scene.snapshot.records_per_second.unwrap_or(0.0) * LEAST_SECONDS) as i64)
            .max(10),
    );

    let share =
        |at_ms: i64| (100.0 - (now_ms - at_ms) as f64 * 100.0 / span_ms as f64).clamp(0.0, 100.0);
    let is_reached = group.verdict.is_some() && !group.is_out_of_reach();
    let changes: Vec<&FaultChange> = scene
        .mock
        .iter()
        .filter(|_| is_reached)
        .flat_map(|mock| &mock.marks)
        .filter(|change| {
            change
                .group
                .as_ref()
                .is_none_or(|name| *name == group.group)
        })
        .collect();
    let (line, area) = paths(&group.points, now_ms, span_ms, top);
    html! {
        figure.chart {
            svg role="img" aria-label={ "Lag over the last " (span_ms / 60_000) " minutes, at most " (highest) } {
                @for (from_ms, until_ms) in outages(&changes) {
                    rect.outage x={ (share(from_ms)) "%" } width={ (share(until_ms) - share(from_ms)) "%" } height="100%" {}
                }
                line.grid x2="100%" {}
                line.grid x2="100%" y1="50%" y2="50%" {}
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                    path.area d=(area) {}
                    path.line d=(line) {}
                }
                text.scale x="2" y="15" { (short(top)) }
                @for change in changes.iter().filter(|change| now_ms - change.at_ms < span_ms) {
                    (mark("fault", share(change.at_ms), &change.faults.as_ref().map_or_else(|| "faults reset".to_owned(), faults::describe)))
                }
                @for &(at_ms, event) in &group.events {
                    (mark(kind(event), share(at_ms), &describe(event, now_ms - at_ms)))
                }
            }
            figcaption { span { (span_ms / 60_000) " min ago" } span { @if group.stale { "last sample" } @else { "now" } } }
        }
    }
}

fn kind(event: Event) -> &'static str {
    match event {
        Event::Rebalance => "rebalance",
        Event::Eviction => "eviction",
        Event::Crash => "crash",
        Event::Rewind { .. } => "rewind",
    }
}

pub(super) fn describe(event: Event, ago_ms: i64) -> String {
    let what = match event {
        Event::Rebalance => "Partitions changed hands".to_owned(),
        Event::Eviction => "A member was evicted".to_owned(),
        Event::Crash => "A member hung up on its call and left, as in a crash".to_owned(),
        Event::Rewind {
            partition,
            from,
            to,
        } => format!(
            "The commit of partition {partition} moved back from {} to {}",
            number(from),
            number(to)
        ),
    };
    format!("{what}, {} ago", duration(ago_ms))
}

fn symbol(kind: &str) -> &'static str {
    match kind {
        "fault" => "M-4.5 -9H4.5L0 -1Z",
        "eviction" => "M-3.5 -9L3.5 -2M3.5 -9L-3.5 -2",
        "crash" => "M2 -11L-4 -4.5H-0.5L-2 0.5L4 -6.5H0.5Z",
        "rewind" => "M0 -9L-4 -5.5L0 -2M4.5 -9L0.5 -5.5L4.5 -2",
        _ => "M0 -9.5L4 -5.5L0 -1.5L-4 -5.5Z",
    }
}

fn mark(kind: &str, percent: f64, title: &str) -> Markup {
    html! {
        svg.mark.(kind) x=(format!("{percent:.2}%")) {
            title { (title) }
            line y2="100%" {}
            path d=(symbol(kind)) {}
        }
    }
}

pub(super) fn legend(has_mock: bool) -> Markup {
    let kinds = [
        ("rebalance", "rebalance"),
        ("eviction", "eviction"),
        ("rewind", "rewind"),
        ("crash", "crash"),
        ("fault", "fault changed"),
    ];
    html! {
        ul.legend {
            @for (kind, words) in &kinds[..if has_mock { 5 } else { 3 }] {
                li { svg.mark.(kind) viewBox="-6 -11 12 12" width="14" height="14" aria-hidden="true" { path d=(symbol(kind)) {} } (words) }
            }
            @if has_mock { li { svg width="14" height="14" aria-hidden="true" { rect.outage width="14" height="14" {} } "outage" } }
        }
    }
}

/// From and until when each outage lasted: a later outage or a reset ends it early.
fn outages(changes: &[&FaultChange]) -> Vec<(i64, i64)> {
    let mut outages: Vec<(i64, i64)> = Vec::new();
    let mut for_all_until_ms = 0;
    for change in changes {
        let length_ms = match (&change.faults, &change.group) {
            (
                Some(Faults {
                    outage_ms: Some(millis),
                    ..
                }),
                _,
            ) => *millis as i64,
            (None, None) => 0,
            // A group's reset removes only its own faults.
            (None, Some(_)) => (for_all_until_ms - change.at_ms).max(0),
            _ => continue,
        };
        if change.group.is_none() {
            for_all_until_ms = change.at_ms + length_ms;
        }
        if let Some((_, until_ms)) = outages.last_mut() {
            *until_ms = change.at_ms.min(*until_ms);
        }
        outages.push((change.at_ms, change.at_ms + length_ms));
    }
    outages.retain(|(from_ms, until_ms)| from_ms < until_ms);
    outages
}

/// The next round number whose half is round too.
fn round_up(value: i64) -> i64 {
    let power = 10_i64.pow(value.max(1).ilog10());
    [1, 2, 3, 4, 6, 8, 10]
        .map(|factor| power.saturating_mul(factor))
        .into_iter()
        .find(|&top| top >= value)
        .unwrap_or(value)
}

/// The line, and the area below it. Buckets are fixed in time, so the line does not shimmer.
fn paths(points: &[Point], now_ms: i64, span_ms: i64, top: i64) -> (String, String) {
    let (mut line, mut area) = (String::new(), String::new());
    let bucket = |point: &Point| point.at_ms / (span_ms / MOST_POINTS);
    let x = |point: &Point| WIDTH - (now_ms - point.at_ms) * WIDTH / span_ms;
    for run in points.chunk_by(|earlier, later| later.at_ms - earlier.at_ms < GAP_MS) {
        let peaks = run
            .chunk_by(|a, b| bucket(a) == bucket(b))
            .filter_map(|bucket| bucket.iter().max_by_key(|point| point.lag));
        let mut steps = String::new();
        for point in peaks.chain(run.last()) {
            let _ = write!(
                steps,
                "{},{} ",
                x(point),
                HEIGHT - point.lag.saturating_mul(HEIGHT) / top
            );
        }
        let _ = write!(line, "M{steps}");
        let _ = write!(area, "M{steps}V{HEIGHT}H{}Z", x(&run[0]));
    }
    (line, area)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_reset_ends_its_own_outage_and_not_the_one_for_all() {
        let change = |at_ms, group: Option<&str>, outage_ms: Option<u64>| FaultChange {
            at_ms,
            group: group.map(str::to_owned),
            faults: outage_ms.map(|_| Faults {
                outage_ms,
                ..Faults::default()
            }),
        };
        let reset = change(20, Some("a"), None);
        assert_eq!(
            outages(&[&change(10, Some("a"), Some(45)), &reset]),
            [(10, 20)]
        );
        assert_eq!(
            outages(&[&change(10, None, Some(45)), &reset]),
            [(10, 20), (20, 55)]
        );
    }
}
