//! Faults in words.

use mock_service::api::{FaultState, Faults};

use crate::words::{counted, duration};

pub(super) fn describe(faults: &Faults) -> String {
    let some = |count: u64, noun: &str| match count {
        0 => format!("no {noun}"),
        _ => counted(count, noun),
    };
    let parts = [
        (faults.percent_of_error).map(|percent| format!("{percent}% of calls fail")),
        faults.latency_ms.map(|ms| format!("latency {ms} ms")),
        (faults.failure_latency_ms).map(|ms| format!("failures take {ms} ms")),
        faults.outage_ms.map(|millis| match millis {
            0 => "no outage".to_owned(),
            _ => format!("outage for {}", duration(millis as i64)),
        }),
        (faults.outage_status).map(|status| format!("an outage answers {status}")),
        (faults.poison.as_ref()).map(|records| some(records.len() as u64, "poison record")),
        (faults.poison_next > Some(0)).then(|| "the next record is poison".to_owned()),
        faults.failing.as_ref().map(|ranges| {
            let counts = ranges.iter().map(|range| range.count.map_or(1, u64::from));
            some(counts.sum(), "failing record")
        }),
        (faults.failing_keys.as_ref()).map(|keys| some(keys.len() as u64, "failing key")),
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

/// Leaves out each fault that does nothing, and the two that the sliders show.
fn in_force(faults: &Faults) -> Faults {
    let faults = faults.clone();
    let failing = faults.failing.filter(|list| !list.is_empty());
    let failing_keys = faults.failing_keys.filter(|list| !list.is_empty());
    let has_failing = failing.is_some() || failing_keys.is_some();
    Faults {
        percent_of_error: None,
        latency_ms: None,
        outage_ms: faults.outage_ms.filter(|&left| left > 0),
        outage_status: faults.outage_status.filter(|_| faults.outage_ms > Some(0)),
        poison: faults.poison.filter(|list| !list.is_empty()),
        poison_next: faults.poison_next.filter(|&count| count > 0),
        failing,
        failing_keys,
        failing_status: faults.failing_status.filter(|_| has_failing),
        fail_first_attempts: faults.fail_first_attempts.filter(|&count| count > 0),
        calls_per_second: faults.calls_per_second.filter(|&limit| limit > 0),
        percent_throttled: faults.percent_throttled.filter(|&percent| percent > 0.0),
        percent_unanswered: faults.percent_unanswered.filter(|&percent| percent > 0.0),
        ..faults
    }
}

/// What the service had `before` it restarted, and has no more.
pub(super) fn ended(before: &FaultState, now: &FaultState) -> Option<String> {
    let (old, new) = (&before.all, &now.all);
    let for_all = describe(&Faults {
        percent_of_error: old
            .percent_of_error
            .filter(|&it| Some(it) != new.percent_of_error),
        latency_ms: old.latency_ms.filter(|&it| Some(it) != new.latency_ms),
        ..in_force(old)
    });
    let changed =
        (before.groups.keys()).filter(|name| before.groups.get(*name) != now.groups.get(*name));
    let single = changed.filter_map(|name| Some(format!("{} for {name}", own(before, name)?)));
    let parts = Some(for_all)
        .filter(|it| !it.is_empty())
        .into_iter()
        .chain(single);
    Some(Vec::from_iter(parts).join("; ")).filter(|it| !it.is_empty())
}

/// What is set for all groups and hits this one too.
pub(super) fn shared(state: &FaultState, group: &str) -> Option<String> {
    let own = state.groups.get(group).cloned().unwrap_or_default();
    // A group's poison adds to that of all, where its other faults replace theirs.
    let replaced = Faults {
        poison: None,
        poison_next: None,
        ..own
    };
    let met = in_force(&replaced.or(&state.all));
    Some(describe(&met.without(&replaced))).filter(|text| !text.is_empty())
}

/// What is set for this group alone: its own faults, and those of all that it is spared.
pub(super) fn own(state: &FaultState, group: &str) -> Option<String> {
    let own = state.groups.get(group)?;
    let met = in_force(&Faults {
        poison: own.poison.clone(),
        poison_next: own.poison_next,
        ..own.or(&state.all)
    });
    let spared = Faults {
        poison: None,
        ..in_force(&state.all)
    };
    let idle = Faults {
        percent_of_error: None,
        latency_ms: None,
        ..own.without(&met.or(&spared))
    };
    Some(describe(&own.without(&idle))).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_fault_that_a_group_meets_or_is_spared_has_its_note() {
        let notes = |all, ours| {
            let state = json!({"all": all, "groups": {"g": ours}, "held": [], "changes": []});
            let state = serde_json::from_value(state).unwrap();
            [shared(&state, "g"), own(&state, "g")].map(Option::unwrap_or_default)
        };
        let many = json!({
            "outage_ms": 5000, "outage_status": 500, "failing_status": 504, "calls_per_second": 100,
            "failing": [{"partition": 0, "offset": 0, "count": 999}, {"partition": 1, "offset": 0}],
            "failing_keys": ["a"],
        });
        let text = "outage for 5 s, an outage answers 500, 1,000 failing records, 1 failing key, \
                    failing ones get 504, at most 100 calls a second";
        assert_eq!(notes(many.clone(), json!({})), [text, ""]);
        assert_eq!(notes(json!({}), many.clone()), ["", text]);

        let spared =
            json!({"outage_ms": 0, "failing": [], "failing_keys": [], "calls_per_second": 0});
        let text = "no outage, no failing record, no failing key, no rate limit";
        assert_eq!(notes(many, spared.clone()), ["", text]);
        assert_eq!(notes(json!({"percent_of_error": 75}), spared), ["", ""]);
        let poison = json!({"poison": [{"partition": 0, "offset": 1}]});
        assert_eq!(
            notes(poison, json!({"poison": [], "latency_ms": 5})),
            ["1 poison record", "latency 5 ms"]
        );
    }
}
