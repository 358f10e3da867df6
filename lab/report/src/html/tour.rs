//! The tour: the slides of `tour/tour.toml`, with their runs and the loops that they quote.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use maud::{Markup, PreEscaped, html};
use player::Recording;
use player::scenario::{Bound, Measure};
use serde::Deserialize;

use super::excerpt::Excerpt;
use super::replay::replay;
use super::{View, moments, page};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tour {
    pub slides: Vec<Slide>,
    pub loops: BTreeMap<String, Loop>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slide {
    /// What a link calls it.
    name: String,
    pub title: String,
    /// Markdown.
    text: String,
    /// The answers to guess from. Each part of the tour opens with a guess.
    #[serde(default)]
    choices: Vec<String>,
    /// The name of a loop to quote, and texts whose lines stand out in it.
    quote: Option<String>,
    #[serde(default)]
    marks: Vec<String>,
    pub run: Option<Run>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub scenario: String,
    /// A program in place of the lesson, and where it must end otherwise than the scenario says.
    #[serde(default)]
    pub command: Vec<String>,
    #[serde(default)]
    pub expect: BTreeMap<Measure, Bound>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Loop {
    /// The tests play each language's program through these.
    pub scenarios: Vec<String>,
    rust: Excerpt,
    pub java: Excerpt,
    pub python: Excerpt,
}

const LANGUAGES: [&str; 3] = ["Java", "Python", "Rust"];

impl Tour {
    /// Each slide's HTML without its run. The quoted files are under `root`.
    pub fn texts(&self, root: &Path) -> Result<Vec<String>> {
        let text = |slide: &Slide| Ok(self.text(slide, root)?.into_string());
        self.slides.iter().map(text).collect()
    }

    fn text(&self, slide: &Slide, root: &Path) -> Result<Markup> {
        let mut prose = String::new();
        let options = pulldown_cmark::Options::ENABLE_TABLES;
        pulldown_cmark::html::push_html(
            &mut prose,
            pulldown_cmark::Parser::new_ext(&slide.text, options),
        );
        let mut quotes = Vec::new();
        if let Some(name) = &slide.quote {
            let quoted =
                (self.loops.get(name)).with_context(|| format!("there is no loop {name}"))?;
            for excerpt in [&quoted.java, &quoted.python, &quoted.rust] {
                quotes.push(excerpt.quote(root, &slide.marks)?);
            }
        }
        Ok(html! {
            .prose { (PreEscaped(prose)) }
            @if !slide.choices.is_empty() {
                fieldset.guess {
                    legend { "Your guess" }
                    @for choice in &slide.choices { label { input type="radio" name=(slide.name); (choice) } }
                }
            }
            @for (language, quote) in LANGUAGES.iter().zip(quotes) { figure.(language) { (quote) } }
        })
    }

    /// `texts` are those of [`Self::texts`], and `runs` has a place for each slide too.
    pub fn page(&self, texts: Vec<String>, runs: &[Option<Recording>]) -> String {
        let slides = self.slides.iter().zip(texts).zip(runs);
        let views = slides.map(|((slide, text), run)| View {
            name: slide.name.clone(),
            title: slide.title.clone(),
            body: html! {
                .slide.with-run[run.is_some()] { (PreEscaped(text)) }
                @if let Some(run) = run { (replay(&slide.name, run, &moments::of(run))) }
            },
        });
        let parts = self.slides.iter().filter(|it| !it.choices.is_empty());
        let tools = html! {
            nav.parts aria-label="The parts" {
                @for (number, part) in (1..).zip(parts) {
                    a href={ "#" (part.name) } title=(part.title) { (number) }
                }
            }
            .languages role="radiogroup" aria-label="The language of the code" {
                @for language in LANGUAGES {
                    label { input id=(language) type="radio" name="language" checked[language == LANGUAGES[0]]; (language) }
                }
            }
        };
        page(
            "Retrying in a Kafka consumer: a tour",
            &tools,
            &Vec::from_iter(views),
        )
    }
}
