//! The controls that break the service.

use maud::{Markup, html};
use mock_service::api::Faults;

use super::{Choices, Scene, faults};
use crate::mock::MockState;
use crate::snapshot::Group;
use crate::words::{counted, duration};

/// Just above the consumers' default time-out, so that the slider can cause one.
const SLIDER_MS: u64 = 6000;

/// Why the faults have no say in a group's calls, if they have none.
pub(super) fn out_of_reach(group: &Group) -> Option<&'static str> {
    let is_counted = (group.audit.as_ref()).is_some_and(|audit| audit.ledger.facts.simulated);
    group.is_out_of_reach().then_some(match is_counted {
        true => "It simulates its calls. They are counted, but the controls do not change them.",
        false => "It sends its calls elsewhere, or tells nobody of simulated ones: the controls cannot reach it.",
    })
}

pub(super) fn controls(scene: &Scene<'_>, choices: &Choices, mock: &MockState) -> Markup {
    let target = choices.target.as_deref().or(choices.group.as_deref());
    let target = target.filter(|name| !name.is_empty());
    let shared = target.and_then(|name| faults::shared(&mock.faults, name));
    let is_poisoned =
        |it: &Faults| it.poison.iter().flatten().count() > 0 || it.poison_next > Some(0);
    // The poison of all groups cannot be cured for one.
    let cures_all = target.is_some() && is_poisoned(&mock.faults.all);
    let faults = mock.faults.of(target);
    let (percent, latency_ms) = (
        faults.percent_of_error.unwrap_or(0.0),
        faults.latency_ms.unwrap_or(0),
    );
    let outage_ms = faults
        .outage_ms
        .filter(|&left| left > 0 && mock.error.is_none());
    // Ending the outage for all groups ends these too.
    let own_outages = Vec::from_iter(
        (mock.faults.groups.iter())
            .filter(|_| target.is_none() && mock.error.is_none())
            .filter_map(|(name, own)| Some((name, own.outage_ms.filter(|&left| left > 0)?))),
    );
    let has_outage = outage_ms.is_some() || !own_outages.is_empty();
    let has_cure = is_poisoned(&faults)
        || cures_all
        || (target.is_none() && mock.faults.groups.values().any(is_poisoned));
    let poison = faults.poison.as_ref().map_or(0, Vec::len);
    let target_group = target.and_then(|name| scene.snapshot.group(name));
    html! {
        fieldset #controls .down[has_outage] data-key="controls" disabled[mock.error.is_some()] aria-label="Break the service" {
            label.target {
                span { "Break the service for" }
                select #target {
                    option value="" data-key="" selected[target.is_none()] { "all groups" }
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
                    @if let Some(left) = outage_ms { b.bad { "Outage: " (duration(left as i64)) " left" } }
                    @else if has_outage { b.bad { "Outage for " (counted(own_outages.len(), "group")) } }
                    @else { "Outage, in seconds" }
                }
                div {
                    input #seconds type="number" min="1" max="86400" value="45" required;
                    button #start-outage .danger { "Start" }
                    button #end-outage type="button" aria-disabled=(!has_outage) { "End" }
                }
            }
            div {
                span {
                    @if faults.poison_next > Some(0) { b { "Waiting for the next record" } }
                    @else if poison > 0 { b.bad { (counted(poison, "poison record")) } }
                    @else { "Poison" }
                }
                div {
                    button #poison type="button" { "Poison the next record" }
                    button #cure type="button" data-all[cures_all] aria-disabled=(!has_cure) { "Cure" @if cures_all { " for all groups" } }
                }
            }
            div { span { "Faults" } button #reset type="button" data-shared=[shared] { "Reset" } }
            @if let Some(why) = target_group.and_then(out_of_reach) { p.note { (why) } }
            @for (name, left) in own_outages { p.note { "Outage for " (name) " alone: " (duration(left as i64)) " left." } }
        }
    }
}
