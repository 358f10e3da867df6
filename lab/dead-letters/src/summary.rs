//! Counts records by error and origin, in bounded memory however many errors differ.

use std::cmp::Reverse;
use std::collections::HashMap;

use cluster::RecordId;

use crate::digest::{Digest, Kind};
use crate::text::shortened;

/// With more rows than this, the smaller half loses its messages.
const MAX_ROWS: usize = 2000;
const SHOWN_ROWS: usize = 30;
const SHOWN_MESSAGE_BYTES: usize = 120;

#[derive(Debug)]
struct Tally {
    records: u64,
    replayed: u64,
    oldest_and_newest_ms: Option<(i64, i64)>,
    first: RecordId,
    /// As long as all its records have the same one.
    message: Option<String>,
}

impl Tally {
    fn merge(&mut self, other: &Self) {
        self.records += other.records;
        self.replayed += other.replayed;
        let both = [self.oldest_and_newest_ms, other.oldest_and_newest_ms];
        self.oldest_and_newest_ms =
            (both.into_iter().flatten()).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        self.first = self.first.min(other.first);
        self.message
            .take_if(|it| Some(&*it) != other.message.as_ref());
    }
}

#[derive(Default)]
pub struct Summary {
    by_pattern: HashMap<Kind, Tally>,
    /// What had to leave `by_pattern`.
    by_class: HashMap<Kind, Tally>,
    records: u64,
}

impl Summary {
    pub fn add(&mut self, record: &Digest, is_replayed: bool) {
        let tally = Tally {
            records: 1,
            replayed: is_replayed.into(),
            oldest_and_newest_ms: record.timestamp_ms.map(|at| (at, at)),
            first: record.id,
            message: record.message.clone(),
        };
        self.count(record.kind.clone(), tally);
    }

    fn count(&mut self, kind: Kind, tally: Tally) {
        self.records += tally.records;
        let row = self.by_pattern.entry(kind);
        row.and_modify(|row| row.merge(&tally)).or_insert(tally);
        if self.by_pattern.len() <= MAX_ROWS {
            return;
        }
        let mut rows = largest_first(self.by_pattern.drain());
        for (kind, tally) in rows.drain(MAX_ROWS / 2..) {
            let pattern = Some("*".to_owned());
            let kind = Kind { pattern, ..kind };
            // Past this, a record is in the total alone.
            if self.by_class.len() < MAX_ROWS || self.by_class.contains_key(&kind) {
                let row = self.by_class.entry(kind);
                row.and_modify(|row| row.merge(&tally)).or_insert(tally);
            }
        }
        self.by_pattern.extend(rows);
    }

    pub fn records(&self) -> u64 {
        self.records
    }

    pub fn into_table(self) -> Table {
        let has_merged_rows = !self.by_class.is_empty();
        let mut rows = largest_first(self.by_pattern.into_iter().chain(self.by_class));
        rows.truncate(SHOWN_ROWS);
        let other_records = self.records - rows.iter().map(|row| row.1.records).sum::<u64>();
        let rows = rows.into_iter().map(|(kind, tally)| {
            let message = tally.message.or(kind.pattern);
            let message = message.map(|it| shortened(&it, SHOWN_MESSAGE_BYTES));
            let error = [kind.class, message].into_iter().flatten();
            Row {
                records: tally.records,
                replayed: tally.replayed,
                oldest_and_newest_ms: tally.oldest_and_newest_ms,
                first: tally.first,
                topic: kind.topic,
                group: kind.group,
                error: error.reduce(|class, message| format!("{class}: {message}")),
            }
        });
        Table {
            rows: rows.collect(),
            other_records,
            has_merged_rows,
        }
    }
}

/// The largest rows of a [`Summary`], the largest first.
#[derive(Debug)]
pub struct Table {
    pub rows: Vec<Row>,
    /// Those in none of the rows.
    pub other_records: u64,
    /// Whether so many errors differ that a row whose message is `*` stands for several.
    pub has_merged_rows: bool,
}

/// The records with one origin and one kind of error. What no header tells is `None`.
#[derive(Debug)]
pub struct Row {
    pub records: u64,
    pub replayed: u64,
    pub oldest_and_newest_ms: Option<(i64, i64)>,
    pub first: RecordId,
    pub topic: Option<String>,
    pub group: Option<String>,
    pub error: Option<String>,
}

fn largest_first(rows: impl Iterator<Item = (Kind, Tally)>) -> Vec<(Kind, Tally)> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable_by_key(|(_, tally)| (Reverse(tally.records), tally.first));
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rows_are_bounded_the_total_is_exact_and_a_late_frequent_error_stands_out() {
        let mut summary = Summary::default();
        let mut count = |offset: i64, class: String, pattern: String| {
            let kind = Kind {
                class: Some(class),
                pattern: Some(pattern),
                ..Kind::default()
            };
            let tally = Tally {
                records: 1,
                replayed: 0,
                oldest_and_newest_ms: None,
                first: RecordId::new(0, offset),
                message: None,
            };
            summary.count(kind, tally);
        };
        for offset in 0..20_000 {
            count(offset, "Same".into(), offset.to_string());
        }
        for offset in 20_000..40_000 {
            count(offset, offset.to_string(), "unique".into());
            count(offset, "Late".into(), "frequent".into());
        }
        assert!(summary.by_pattern.len() <= MAX_ROWS && summary.by_class.len() <= MAX_ROWS);
        let table = summary.into_table();
        let row = |index: usize| {
            (
                table.rows[index].records,
                table.rows[index].error.as_deref(),
            )
        };
        assert_eq!(row(0), (20_000, Some("Late: frequent")));
        assert_eq!(row(1), (19_001, Some("Same: *")));
        assert_eq!((table.other_records, table.has_merged_rows), (20_971, true));
    }
}
