//! Writing for a terminal or a pipe. A closed pipe is no panic.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use clap::error::{ContextKind, ErrorKind};
use comfy_table::{Cell, CellAlignment, Table, presets};
use common::settings::line_without_secret;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use mock_service::api::RecordId;
use tempfile::TempDir;

use crate::scenario::{Counts, Measure};

/// What a shell reports for a command that Ctrl-C ended.
pub(crate) const INTERRUPTED: u8 = 130;

pub(crate) const GREEN: u8 = 32;
pub(crate) const RED: u8 = 31;
pub(crate) const YELLOW: u8 = 33;
pub(crate) const BOLD: u8 = 1;

/// Writes a line of the result. Returns false if nobody reads any more.
pub(crate) fn say(text: &str) -> bool {
    writeln!(std::io::stdout(), "{text}").is_ok()
}

/// Writes a line that is no part of the result.
pub(crate) fn note(text: &str) {
    _ = writeln!(std::io::stderr(), "{text}");
}

/// Clap's message, which repeats the argument that it refuses, without any secret in that.
pub(crate) fn usage_error(error: &clap::Error) -> String {
    let repeated = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        _ => error.get(ContextKind::InvalidValue),
    };
    let argument = repeated.map(ToString::to_string).unwrap_or_default();
    (error.to_string()).replace(&argument, &line_without_secret(&argument))
}

pub(crate) fn paint(text: &str, style: u8) -> String {
    if common::logging::wants_colour() {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}

/// Fills a text to the width of a page, as one indented paragraph.
pub(crate) fn paragraph(text: &str) -> String {
    let words = Vec::from_iter(text.split_whitespace().map(common::logging::printable));
    // A flag or a topic's name stays whole, so that it can be copied.
    let page = textwrap::Options::new(98).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::indent(&textwrap::fill(&words.join(" "), page), "  ")
}

/// A table of texts, each row's followed by its counts.
pub(crate) fn table<'a>(
    header: &[&str],
    columns: &[Measure],
    rows: impl IntoIterator<Item = (Vec<&'a str>, Option<&'a Counts>)>,
) -> String {
    let number = |text: String| Cell::new(text).set_alignment(CellAlignment::Right);
    let names = columns.iter().map(|measure| number(measure.to_string()));
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(header.iter().map(Cell::new).chain(names));
    for (texts, counts) in rows {
        let numbers = columns
            .iter()
            .filter_map(|&it| Some(number(counts?.show(it))));
        table.add_row(texts.iter().map(Cell::new).chain(numbers));
    }
    Vec::from_iter(table.lines().map(|line| format!(" {}", line.trim_end()))).join("\n")
}

/// A live line for each job on a terminal; elsewhere one line when a job starts.
#[derive(Default)]
pub(crate) struct Progress(MultiProgress);

impl Progress {
    pub(crate) fn start(&self, name: &str) -> ProgressBar {
        if !std::io::stderr().is_terminal() {
            note(&format!("running {name}"));
        }
        let style = ProgressStyle::with_template("{spinner} {prefix} {elapsed:>3}  {wide_msg}");
        let bar = ProgressBar::new_spinner()
            .with_prefix(name.to_owned())
            .with_finish(ProgressFinish::AndClear)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        let bar = self.0.add(bar);
        bar.enable_steady_tick(Duration::from_millis(200));
        bar
    }

    /// [`say`], above the live lines.
    pub(crate) fn say(&self, text: &str) -> bool {
        self.0.suspend(|| say(text))
    }
}

/// A new folder for a command's logs: inside `parent`, or among the temporary files.
pub(crate) fn log_folder(parent: Option<&Path>) -> anyhow::Result<TempDir> {
    let parent = parent.map_or_else(std::env::temp_dir, Path::to_owned);
    let made = std::fs::create_dir_all(&parent);
    let folder = made.and_then(|()| TempDir::with_prefix_in("retry-lab-", &parent));
    folder.with_context(|| format!("cannot make a folder for the logs in {}", parent.display()))
}

/// The first few records of a set, as `partition@offset`.
pub(crate) fn some_records(records: &BTreeSet<RecordId>) -> String {
    const SHOWN: usize = 8;
    let shown = Vec::from_iter(records.iter().take(SHOWN).map(RecordId::to_string)).join(", ");
    match records.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
