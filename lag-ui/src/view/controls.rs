//! The controls that break the service.

use maud::{Markup, html};
use mock_service::api::Faults;

use super::Scene;
use crate::mock::MockState;
use crate::snapshot::Group;
use crate::words::{counted, duration};

/// Just above the consumers' default time-out, so that the slider can cause one.
const SLIDER_MS: u64 = 6000;
pub(super) const OUT_OF_REACH: &str =
    "This group simulates its calls or sends them elsewhere: the controls cannot reach it.";

pub(super) fn controls(scene: &Scene<'_>, mock: &MockState) -> Markup {
    let target = scene
        .choices
        .target
        .as_deref()
        .filter(|name| !name.is_empty());
    let faults = mock.faults.of(target);
    let (percent, latency_ms) = (
        faults.percent_of_error.unwrap_or(0.0),
        faults.latency_ms.unwrap_or(0),
    );
    let outage_ms = faults
        .outage_ms
        .filter(|&left| left > 0 && mock.error.is_none());
    let poison = faults.poison.as_ref().map_or(0, Vec::len);
    let target_group = target.and_then(|name| scene.snapshot.group(name));
    html! {
        fieldset #controls .down[outage_ms.is_some()] data-key="controls" disabled[mock.error.is_some()] aria-label="Break the service" {
            label.target {
                span { "Break the service for" }
                select #target {
                    option value="" data-key="" { "all groups" }
                    @for group in &scene.snapshot.groups {
                        option value=(group.group) data-key=(group.group) selected[target == Some(&group.group)] { (group.group) }
                    }
                    @if let (Some(name), None) = (target, target_group) { option value=(name) data-key=(name) selected { (name) } }
                }
            }
            label.slider {
                span { "Calls that fail " b data-unit="%" { (percent) } }
                input #percent type="range" data-fault="percent_of_error" min="0" max="100" value=(percent);
            }
            label.slider {
                span { "Latency " b data-unit=" ms" { (latency_ms) } }
                input #latency type="range" data-fault="latency_ms" min="0" max=(latency_ms.max(SLIDER_MS)) step="10" value=(latency_ms);
            }
            form #outage {
                label for="seconds" {
                    @if let Some(left) = outage_ms { b.bad { "Outage: " (duration(left as i64)) " left" } } @else { "Outage, in seconds" }
                }
                div {
                    input #seconds type="number" min="1" max="86400" value="45" required;
                    button #start-outage .danger { "Start" }
                    button #end-outage type="button" aria-disabled=(outage_ms.is_none()) { "End" }
                }
            }
            div {
                span {
                    @if faults.poison_next > Some(0) { b { "Waiting for the next record" } }
                    @else if poison > 0 { b.bad { (counted(poison, "poison record")) } }
                    @else { "Poison" }
                }
                button #poison type="button" { "Poison the next record" }
            }
            div { span { "Faults" } button #reset type="button" { "Reset" } }
            @if target_group.and_then(|group| group.verdict).is_some_and(|counts| counts.simulated) { p.note { (OUT_OF_REACH) } }
        }
    }
}

/// The faults that are set for this group alone.
pub(super) fn own_faults(scene: &Scene<'_>, group: &Group) -> Option<String> {
    let own = scene.mock?.faults.groups.get(&group.group)?;
    let own = describe(&Faults {
        outage_ms: own.outage_ms.filter(|&left| left > 0),
        ..own.clone()
    });
    (!own.is_empty()).then(|| format!("For this group only: {own}."))
}

pub(super) fn describe(faults: &Faults) -> String {
    let failing = |count: u64, noun| format!("{} failing", counted(count, noun));
    let parts = [
        (faults.percent_of_error).map(|percent| format!("{percent}% of calls fail")),
        faults.latency_ms.map(|ms| format!("latency {ms} ms")),
        (faults.failure_latency_ms).map(|ms| format!("failures take {ms} ms")),
        faults.outage_ms.map(|millis| match millis {
            0 => "outage ended".to_owned(),
            _ => format!("outage of {}", duration(millis as i64)),
        }),
        (faults.outage_status).map(|status| format!("an outage answers {status}")),
        (faults.poison.as_ref()).map(|records| counted(records.len(), "poison record")),
        (faults.poison_next > Some(0)).then(|| "the next record is poison".to_owned()),
        faults.failing.as_ref().map(|ranges| {
            let counts = ranges.iter().map(|range| range.count.map_or(1, u64::from));
            failing(counts.sum(), "record")
        }),
        (faults.failing_keys.as_ref()).map(|keys| failing(keys.len() as u64, "key")),
        (faults.failing_status).map(|status| format!("failing ones get {status}")),
        (faults.fail_first_attempts)
            .map(|count| format!("each record fails {}", counted(count, "time"))),
        faults.calls_per_second.map(|limit| match limit {
            0 => "no rate limit".to_owned(),
            _ => format!("at most {} a second", counted(limit, "call")),
        }),
        (faults.percent_throttled).map(|percent| format!("{percent}% get 429")),
        (faults.retry_after_seconds).map(|seconds| format!("Retry-After {seconds} s")),
        (faults.percent_unanswered).map(|percent| format!("{percent}% get no answer")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn throttling_and_failing_records_are_described() {
        let faults = serde_json::json!({
            "failing": [{"partition": 0, "offset": 0, "count": 999}, {"partition": 1, "offset": 0}],
            "failing_keys": ["a"],
            "calls_per_second": 100,
        });
        assert_eq!(
            describe(&serde_json::from_value(faults).unwrap()),
            "1,000 records failing, 1 key failing, at most 100 calls a second"
        );
    }
}
