//! Colours, paragraphs and tables for a terminal.

use std::collections::BTreeSet;

use comfy_table::{Cell, CellAlignment, Table, presets};
use mock_service::api::RecordId;
use player::scenario::{Counts, Measure};

pub const GREEN: u8 = 32;
pub const RED: u8 = 31;
pub const YELLOW: u8 = 33;
pub const BOLD: u8 = 1;

pub fn paint(text: &str, style: u8) -> String {
    if common::logging::wants_colour() {
        format!("\x1b[{style}m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}

/// Fills a text to the width of a page, as one indented paragraph.
pub fn paragraph(text: &str) -> String {
    let words = Vec::from_iter(text.split_whitespace().map(settings::printable));
    // A flag or a topic's name stays whole, so that it can be copied.
    let page = textwrap::Options::new(98).word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::indent(&textwrap::fill(&words.join(" "), page), "  ")
}

/// A table of texts, each row's followed by its counts.
pub fn table<'a>(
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

/// The first few records of a set, as `partition@offset`.
pub(crate) fn some_records(records: &BTreeSet<RecordId>) -> String {
    const SHOWN: usize = 8;
    let shown = Vec::from_iter(records.iter().take(SHOWN).map(RecordId::to_string)).join(", ");
    match records.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
