//! A lesson's worst case between two polls, against its poll interval.

use maud::{Markup, html};
use mock_service::api::PollBudget;

use crate::words::{exact_duration, number};

pub(super) fn budget(budget: &PollBudget) -> Markup {
    let &PollBudget {
        records,
        calls,
        call_ms,
        worst_ms,
        max_poll_interval_ms,
    } = budget;
    let calls_ms = call_ms.saturating_mul(u64::from(calls) * u64::from(records));
    let share = |ms: u64| {
        format!(
            "{:.1}%",
            ms as f64 * 100.0 / worst_ms.max(max_poll_interval_ms).max(1) as f64
        )
    };
    html! {
        div.budget.over[!budget.is_safe()] title="The worst case by its own settings, against its max.poll.interval.ms" {
            p {
                "Between two polls, at worst: "
                b {
                    @if records > 1 { (number(records)) " records × " }
                    (number(calls)) " × " (exact_duration(call_ms))
                    @if worst_ms > calls_ms { " + waits" }
                    " = " (exact_duration(worst_ms))
                }
                @if budget.is_safe() { ", within " } @else { ", against " }
                b { (exact_duration(max_poll_interval_ms)) } " allowed"
            }
            svg aria-hidden="true" {
                rect.used width=(share(worst_ms)) height="100%" {}
                line x1=(share(max_poll_interval_ms)) x2=(share(max_poll_interval_ms)) y1="-40%" y2="140%" {}
            }
        }
    }
}
