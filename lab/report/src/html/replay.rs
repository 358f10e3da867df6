//! One run's player: its controls, its moments, and the events that the script draws from.

use maud::{Markup, PreEscaped, html};
use player::{MOST_EVENTS, Recording};

use super::moments::Moment;

const LEGEND: [(&str, &str); 9] = [
    ("pending", "not delivered yet"),
    ("calling", "in a call"),
    ("failed", "its calls have failed"),
    ("delivered", "delivered"),
    ("duplicated", "delivered again"),
    ("reordered", "out of order"),
    ("dead-lettered", "dead-lettered"),
    ("lost", "lost"),
    ("unknown", "unknown"),
];

/// `view` is the name of the view that it stands in.
pub(super) fn replay(view: &str, run: &Recording, moments: &[Moment]) -> Markup {
    if run.events.is_empty() {
        return html! { p { "There is no single run to step through." } };
    }
    let data = serde_json::json!({ "events": run.events, "moments": moments });
    // No text in it can then end the element.
    let data = data.to_string().replace('<', "\\u003c");
    html! {
        .replay {
            script type="application/json" { (PreEscaped(data)) }
            noscript { p { "Stepping through the run needs JavaScript." } }
            .controls {
                button.play { "Play" }
                button.back aria-label="Step back" { "‹" }
                button.forward aria-label="Step forward" { "›" }
                select.speed aria-label="Speed" {
                    @for speed in [0.5, 1.0, 2.0, 5.0, 20.0] {
                        option value=(speed) selected[speed == 1.0] { (speed) "×" }
                    }
                }
                input.scrub type="range" min="0" aria-label="Time";
                span.clock {}
            }
            p.sentence role="status" {}
            .stage {
                .log { .partitions {} p.counts {} }
                dl.state { dt { "Service" } dd.service {} dt { "Group" } dd.group {} }
            }
            .lanes aria-hidden="true" {}
            @if run.events.len() >= MOST_EVENTS {
                p.bad { "The run went on, but a recording holds only its first " (MOST_EVENTS) " events." }
            }
            p.legend {
                @for (mark, meaning) in LEGEND { span data-mark=(mark) { i.cell.(mark) {} (meaning) } }
                span { i.commit {} "the commit" }
            }
            details.moments {
                summary { "Moments and keys" }
                ol {
                    @for moment in moments {
                        li { a href={ "#" (view) "/" (moment.name) } { (moment.sentence) } }
                    }
                }
                p.note {
                    "Space plays. ← and → step, and with Shift go from moment to moment. Home and End go to "
                    "the ends, and N and P turn the page. The address always names what you see. "
                    "Calls have the service's own times. Commits and members are sampled, so they show a little late."
                }
            }
        }
    }
}
