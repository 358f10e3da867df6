//! One file that needs no server and no network, in which runs can be stepped through.
//!
//! A page is a row of views, and shows one at a time. `replay` draws a run into a view, and
//! `moments` says where it stops. `assets/replay.js` plays it.

mod excerpt;
mod moments;
mod replay;
pub mod tour;

use check::Grade;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use player::Recording;
use player::scenario::Scenario;

use self::replay::replay;
use crate::card;
use crate::comparison::Cell;
use crate::scenario::Report;

/// The page may load nothing, and send nothing.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'";

struct View {
    /// What follows the `#` in a link to it.
    name: String,
    title: String,
    body: Markup,
}

/// A name for a link, which none of `views` has.
fn free_name(wanted: &str, views: &[View]) -> String {
    let mut name = wanted.replace(|it: char| !it.is_ascii_alphanumeric(), "-");
    while name == "overview" || views.iter().any(|view| view.name == name) {
        name += &format!("-{}", views.len() + 1);
    }
    name
}

fn page(title: &str, tools: &Markup, views: &[View]) -> String {
    let turn = |rel: &str, view: Option<&View>| {
        html! { @if let Some(view) = view { a rel=(rel) href={ "#" (view.name) } { (view.title) } } }
    };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (PreEscaped(include_str!("../../assets/replay.css"))) }
            }
            body {
                header { a.brand href="#" { (title) } (tools) }
                main {
                    @for (index, view) in views.iter().enumerate() {
                        section data-view=(view.name) {
                            h1 tabindex="-1" { (view.title) }
                            (view.body)
                            nav.turn aria-label="Pages" {
                                (turn("prev", views[..index].last()))
                                (turn("next", views.get(index + 1)))
                            }
                        }
                        "\n"
                    }
                }
                script type="module" { (PreEscaped(include_str!("../../assets/replay.js"))) }
            }
        }
        "\n"
    };
    page.into_string()
}

fn with_overview(title: &str, heading: &str, body: Markup, mut views: Vec<View>) -> String {
    let overview = View {
        name: "overview".to_owned(),
        title: heading.to_owned(),
        body,
    };
    views.insert(0, overview);
    page(title, &html! {}, &views)
}

fn table(header: &[&str], rows: &[Markup]) -> Markup {
    html! {
        .wide { table {
            thead { tr { @for name in header { th { (name) } } } }
            tbody { @for row in rows { tr { (row) } } }
        } }
    }
}

/// What stands in the file until the command has a result.
pub fn unfinished() -> String {
    let body = html! { p { "The command is still running, or it ended before it had a result." } };
    with_overview("retry-lab", "No result", body, Vec::new())
}

/// The page of `retry-lab run`.
pub fn scenarios(reports: &[&Report<'_>]) -> String {
    let (mut views, mut rows) = (Vec::new(), Vec::new());
    for report in reports {
        let (scenario, (result, _)) = (report.scenario, report.result());
        let name = free_name(&scenario.name, &views);
        let is_bad = report.as_expected() == Some(false);
        rows.push(html! {
            th { a href={ "#" (name) } { (scenario.name) } }
            td.bad[is_bad] { (result) }
            td { (scenario.question) }
        });
        let body = html! {
            p.note { code { (scenario.name) } ": " span.bad[is_bad] { (result) } }
            @for line in report.surprises.iter().chain(&report.plan.remarks).chain(&report.why_skipped()) {
                p.note { (line) }
            }
            @if let Some(run) = &report.run { (replay(&name, run, &moments::of(run))) }
            @if !scenario.explanation.is_empty() {
                h2 { @if is_bad { "What the scenario expects, and why" } @else { "Why" } }
                p { (scenario.explanation) }
            }
        };
        let title = scenario.question.clone();
        views.push(View { name, title, body });
    }
    let (title, body) = (
        "retry-lab run",
        table(&["scenario", "result", "question"], &rows),
    );
    match views.len() {
        1 => page(title, &html! {}, &views),
        _ => with_overview(title, "The scenarios", body, views),
    }
}

/// The page of `retry-lab compare`. `cells` and `runs` go row by row.
pub fn comparison(
    ways: &[&str],
    faults: &[&str],
    cells: &[Cell],
    runs: &[(Scenario, Option<Recording>)],
) -> String {
    let (mut views, mut rows, mut all) = (Vec::new(), Vec::new(), cells.iter().zip(runs));
    for way in ways {
        let mut row = Vec::new();
        for (cell, (scenario, run)) in all.by_ref().take(faults.len()) {
            let name = free_name(&scenario.name, &views);
            let body = html! {
                p.note { (cell.text(", ")) @if let Cell::NoResult(why) = cell { ": " (why) } }
                @if let Some(run) = run { (replay(&name, run, &moments::of(run))) }
            };
            row.push(html! { td { a href={ "#" (name) } { (cell.text(", ")) } } });
            let title = format!("{way}: {}", scenario.question);
            views.push(View { name, title, body });
        }
        rows.push(html! { th { (way) } @for cell in &row { (cell) } });
    }
    let body = table(&[&["way"][..], faults].concat(), &rows);
    with_overview(
        "retry-lab compare",
        "Each way to retry against each fault",
        body,
        views,
    )
}

/// The page of `retry-lab check`, on which each finding leads to its evidence.
pub fn check(grades: &[Grade], not_run: &[&Scenario]) -> String {
    let (mut views, mut rows) = (Vec::new(), Vec::new());
    for grade in grades {
        let name = free_name(&grade.trial.name, &views);
        let (result, is_bad) = (card::word(grade.result()), !grade.passed());
        let (moments, evidence) = moments::with_evidence(&grade.run, &grade.findings);
        let links = Vec::from_iter(grade.findings.iter().zip(evidence).map(|(found, moment)| {
            html! { a.bad[found.fails] href={ "#" (name) "/" (moment) } { (card::headline(found)) } }
        }));
        rows.push(html! {
            th { a href={ "#" (name) } { (grade.trial.name) } }
            td.bad[is_bad] { (result) }
            td { @for link in &links { div { (link) } } }
        });
        let body = html! {
            p.note { code { (grade.trial.name) } ": " span.bad[is_bad] { (result) } }
            (replay(&name, &grade.run, &moments))
            @for (found, link) in grade.findings.iter().zip(&links) {
                .finding { h2 { (link) } p { (found.cause) " See " code { (found.lesson) } "." } }
            }
        };
        let title = grade.trial.question.clone();
        views.push(View { name, title, body });
    }
    rows.extend((not_run.iter()).map(|trial| html! { th { (trial.name) } td { "not run" } td {} }));
    let untested = card::untested(grades, not_run);
    let (heading, _) = card::total(grades, not_run);
    let body = html! {
        p { (untested.trim_start_matches(". ")) }
        @if let Some(line) = card::unobserved(grades) { p.bad { (line) } }
        (table(&["trial", "result", "findings"], &rows))
    };
    with_overview("retry-lab check", &heading, body, views)
}
