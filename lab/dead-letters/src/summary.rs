//! Counts records by error and origin, in bounded memory however many errors differ.

use std::cmp::Reverse;
use std::collections::HashMap;

use cluster::RecordId;

use crate::record::DeadLetter;
use crate::text::{shortened, visible};

/// With more rows than this, the smaller half loses its messages.
const MAX_ROWS: usize = 2000;
const SHOWN_ROWS: usize = 30;
const KEPT_BYTES: usize = 600;
const SHOWN_MESSAGE_BYTES: usize = 120;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct Kind {
    topic: Option<String>,
    group: Option<String>,
    /// Without its package.
    class: Option<String>,
    pattern: Option<String>,
}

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
    pub fn add(&mut self, record: &DeadLetter<'_>, is_replayed: bool) {
        let kept = |bytes: &[u8]| shortened(&visible(bytes), KEPT_BYTES);
        let class = record.error_class();
        let class = class.and_then(|class| class.rsplit(|&byte| byte == b'.').next());
        let message = record.failure.message.map(visible);
        let kind = Kind {
            topic: record.origin.map(|origin| kept(origin.topic)),
            group: record.group().map(|group| shortened(&group, KEPT_BYTES)),
            class: class.map(kept),
            pattern: (message.as_ref()).map(|it| shortened(&without_ids(it), KEPT_BYTES)),
        };
        let tally = Tally {
            records: 1,
            replayed: is_replayed.into(),
            oldest_and_newest_ms: record.timestamp_ms.map(|at| (at, at)),
            first: record.id,
            message: message.map(|message| shortened(&message, KEPT_BYTES)),
        };
        self.count(kind, tally);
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

/// Puts `*` for each word with a digit or an `@` in it, unless it is an HTTP status.
fn without_ids(message: &str) -> String {
    let is_gap = |character: char| !character.is_alphanumeric() && !"-_.@".contains(character);
    let (mut pattern, mut previous) = (String::new(), "");
    for piece in message.split_inclusive(is_gap) {
        let word = piece.trim_end_matches(is_gap).trim_end_matches('.');
        let follows = |name: &&str| previous.eq_ignore_ascii_case(name);
        let is_status = word.len() == 3
            && matches!(word.parse(), Ok(100..600))
            && ["", "http", "status", "code"].iter().any(follows);
        let is_id = !is_status && word.contains(|it: char| it.is_ascii_digit() || it == '@');
        pattern += if is_id { "*" } else { word };
        pattern += &piece[word.len()..];
        if !word.is_empty() {
            previous = word;
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_left_out_and_a_status_is_not() {
        for (message, pattern) in [
            (
                "order 422 of a@b.test: HTTP 422.",
                "order * of *: HTTP 422.",
            ),
            ("id=0f8e-aaaa-bbbb, status: 503", "id=*, status: 503"),
            (
                "404 on /users/u17/cart in 1.5s",
                "404 on /users/*/cart in *",
            ),
            ("注文 «7»", "注文 «*»"),
        ] {
            assert_eq!(without_ids(message), pattern);
        }
    }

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
