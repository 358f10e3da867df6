//! What each run has cost, in a few words, as a table for a terminal or in Markdown.

use comfy_table::{ContentArrangement, Table, presets};
use player::Recording;
use player::scenario::Measure;

/// The harms that a cell counts. What is pending when a run has long stood still is blocked.
const HARMS: [(Measure, &str); 5] = [
    (Measure::Lost, "lost"),
    (Measure::Pending, "blocked"),
    (Measure::DeadLettered, "dead-lettered"),
    (Measure::Duplicated, "repeated"),
    (Measure::Reordered, "reordered"),
];

#[derive(PartialEq)]
pub enum Cell {
    Harms(Vec<String>),
    /// Why the run shows nothing.
    NoResult(String),
    NotRun,
}

impl Cell {
    pub fn of(
        Recording {
            counts, stalled, ..
        }: &Recording,
    ) -> Result<Self, String> {
        if let Some((step, why)) = stalled {
            return Err(format!("{step}: {why}"));
        } else if counts[Measure::Unknown] > 0 {
            return Err(format!("{} records are unknown", counts[Measure::Unknown]));
        }
        let counted = HARMS.iter().filter(|(measure, _)| counts[*measure] > 0);
        let counted = counted.map(|(measure, word)| format!("{} {word}", counts[*measure]));
        let events = [
            (Measure::Evictions, "evicted"),
            (Measure::Crashes, "crashed"),
        ];
        let events = events
            .into_iter()
            .filter(|(measure, _)| counts[*measure] > 0);
        Ok(Self::Harms(
            counted.chain(events.map(|it| it.1.to_owned())).collect(),
        ))
    }

    pub(crate) fn text(&self, separator: &str) -> String {
        match self {
            Self::Harms(harms) if harms.is_empty() => "no harm".to_owned(),
            Self::Harms(harms) => harms.join(separator),
            Self::NoResult(_) => "no result".to_owned(),
            Self::NotRun => "not run".to_owned(),
        }
    }
}

/// `cells` go row by row.
pub fn draw(ways: &[&str], faults: &[&str], cells: &[Cell], as_markdown: bool) -> String {
    let separator = if as_markdown { ", " } else { "\n" };
    let header = Vec::from_iter(["way"].iter().chain(faults).map(|it| it.to_string()));
    let rows = ways
        .iter()
        .zip(cells.chunks(faults.len()))
        .map(|(way, cells)| {
            let texts = cells.iter().map(|cell| cell.text(separator));
            Vec::from_iter([way.to_string()].into_iter().chain(texts))
        });
    if as_markdown {
        let line = |row: Vec<String>| format!("| {} |", row.join(" | "));
        let rule = format!("{}|", "|---".repeat(header.len()));
        let lines = [line(header), rule].into_iter().chain(rows.map(line));
        return Vec::from_iter(lines).join("\n");
    }
    let mut table = Table::new();
    table.load_style(presets::UTF8_HORIZONTAL_ONLY);
    table.set_content_arrangement(ContentArrangement::Disabled);
    table.set_header(header).add_rows(rows).trim_fmt()
}
