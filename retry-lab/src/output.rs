//! Writing for a terminal or a pipe. A closed pipe is no panic.

use std::collections::BTreeSet;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{MultiProgress, ProgressBar};
use mock_service::api::RecordId;
use tempfile::TempDir;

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

pub(crate) fn paint(text: &str, style: u8) -> String {
    if common::logging::wants_colour() {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}

/// Fills a text to the width of a page, as one indented paragraph.
pub(crate) fn paragraph(text: &str) -> String {
    let words: Vec<String> = text
        .split_whitespace()
        .map(common::logging::printable)
        .collect();
    textwrap::fill(
        &words.join(" "),
        textwrap::Options::new(100)
            .initial_indent("  ")
            .subsequent_indent("  "),
    )
}

/// A table whose first `text_columns` columns are text, and the rest numbers.
pub(crate) fn table(header: &[&str], rows: Vec<Vec<String>>, text_columns: usize) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .skip(text_columns)
        .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
        .lines()
        .map(|line| format!(" {}", line.trim_end()))
        .collect::<Vec<_>>()
        .join("\n")
}

/// A live line for each job on a terminal; elsewhere one line when a job starts.
#[derive(Default)]
pub(crate) struct Progress(MultiProgress);

impl Progress {
    pub(crate) fn start(&self, name: &str) -> ProgressBar {
        if !std::io::stderr().is_terminal() {
            note(&format!("running {name}"));
        }
        let style =
            indicatif::ProgressStyle::with_template("{spinner} {prefix} {elapsed:>3}  {wide_msg}");
        let bar = ProgressBar::new_spinner()
            .with_prefix(name.to_owned())
            .with_finish(indicatif::ProgressFinish::AndClear);
        let bar = self.0.add(
            bar.with_style(style.unwrap_or_else(|_| indicatif::ProgressStyle::default_spinner())),
        );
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
    let folder = std::fs::create_dir_all(&parent).and_then(|()| {
        tempfile::Builder::new()
            .prefix("retry-lab-")
            .tempdir_in(&parent)
    });
    folder.with_context(|| format!("cannot make a folder for the logs in {}", parent.display()))
}

/// The first few records of a set, as `partition@offset`.
pub(crate) fn some_records(records: &BTreeSet<RecordId>) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<String> = records
        .iter()
        .take(SHOWN)
        .map(RecordId::to_string)
        .collect();
    let more = if records.len() > SHOWN {
        format!(" and {} more", records.len() - SHOWN)
    } else {
        String::new()
    };
    shown.join(", ") + &more
}
