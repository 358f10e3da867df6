//! What to do next: a lesson's "try this", and starting over.

use lessons::Lesson;
use maud::{Markup, html};

use super::Scene;

pub(super) fn command(text: &str) -> Markup {
    html! { div.copy { code.command { (text) } button type="button" data-action="copy" { "Copy" } } }
}

pub(super) fn try_this(scene: &Scene<'_>, lesson: Option<&Lesson>) -> Markup {
    html! {
        @if let Some(experiment) = lesson.filter(|_| scene.mock.is_some()).and_then(Lesson::experiment) {
            details.try {
                summary { "Try this: " (experiment.title) }
                p {
                    "It sets "
                    @for (index, (name, value)) in experiment.variables.iter().enumerate() {
                        @if index > 0 { " and " } code { (name) "=" (value) }
                    }
                    " for " (experiment.service) ". " (scene.commands.instruction())
                }
                (command(&scene.commands.to_try(&experiment)))
                p { b { "What to expect. " } (experiment.expectation) }
            }
        }
    }
}

pub(super) fn start_over(scene: &Scene<'_>) -> Markup {
    html! {
        @if let Some(text) = scene.commands.to_start_over().filter(|_| scene.mock.is_some()) {
            details #start-over .try data-key="start-over" {
                summary { "Start over" }
                p { (scene.commands.instruction()) }
                (command(&text))
                p { b { "What to expect. " } "The topic starts empty, every count is 0, and the faults that you set here are gone." }
            }
        }
    }
}
