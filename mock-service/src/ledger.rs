//! Every call by group and record, with its outcome: the audit's evidence.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use common::wire::{
    Call, GroupCalls, LedgerPage, LedgerQuery, LedgerSummary, Outcome, RecordCalls, RecordId,
};

use crate::book::Book;
use crate::caller::Caller;
use crate::journal::{Journal, Line};
use crate::limits::{MAX_GROUPS, OverLimit};

const PAGE_RECORDS: usize = 2000;
/// The journal is rotated when it has this many lines more than twice the records.
const SPARE_LINES: usize = 1000;
/// Old entries written again with each call. A whole snapshot at once would stall every caller.
const CARRIED_PER_CALL: usize = 2;

/// A group and a topic.
type BookName = (String, String);

/// A call that has begun.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ticket {
    pub(crate) attempt: u32,
    run: u32,
}

/// How far the entries that only the previous journal file has are written again.
#[derive(Debug)]
struct Carry {
    books: Vec<BookName>,
    after_version: u64,
    up_to_version: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    max_records: usize,
    run: u32,
    version: u64,
    last_downtime_ms: Option<(i64, i64)>,
    /// Everything of the summary but its groups.
    totals: LedgerSummary,
    books: BTreeMap<BookName, Book>,
    journal: Option<Journal>,
    carry: Option<Carry>,
    closed: bool,
}

impl Ledger {
    pub(crate) fn in_memory(max_records: usize, now_ms: i64) -> Self {
        let totals = LedgerSummary {
            started_at_ms: now_ms,
            ..LedgerSummary::default()
        };
        Self {
            max_records,
            run: rand::random(),
            totals,
            ..Self::default()
        }
    }

    /// Goes on with the history in `folder`, if there is one.
    pub(crate) fn in_folder(folder: &Path, max_records: usize, now_ms: i64) -> io::Result<Self> {
        let mut journal = Journal::open(folder)?;
        let mut ledger = Self::in_memory(max_records, now_ms);
        if let Err(error) = journal.replay(|line| ledger.restore(line, now_ms)) {
            // A history with holes would turn delivered records into lost ones.
            tracing::warn!(event = "ledger_damaged", %error, "the saved ledger is damaged: starting a new one");
            ledger = Self::in_memory(max_records, now_ms);
            journal.clear()?;
        }
        ledger
            .books
            .values_mut()
            .for_each(|book| book.trim(max_records));
        journal.append(&Line::StartedAtMs(ledger.totals.started_at_ms))?;
        ledger.carry = journal.has_previous().then(|| ledger.carry_everything());
        ledger.journal = Some(journal);
        Ok(ledger)
    }

    fn restore(&mut self, line: Line<'_>, now_ms: i64) {
        let alive_at_ms = match line {
            Line::StartedAtMs(at_ms) => {
                self.totals.started_at_ms = at_ms;
                at_ms
            }
            Line::StoppedAtMs(at_ms) => at_ms,
            Line::Book {
                group,
                topic,
                calls,
                entry,
                dropped,
            } => {
                let book = self.books.entry((group.into(), topic.into())).or_default();
                book.calls = calls;
                if let Some(dropped) = dropped {
                    book.dropped = dropped.into_owned();
                }
                let Some(entry) = entry else { return };
                let at_ms = entry.changed_at_ms;
                self.version = self.version.max(entry.version);
                // Trimming waits for the end: carried entries come out of order.
                book.restore(entry.into_owned());
                at_ms
            }
        };
        let from_ms = self
            .last_downtime_ms
            .map_or(alive_at_ms, |(from_ms, _)| from_ms.max(alive_at_ms));
        self.last_downtime_ms = Some((from_ms, now_ms));
    }

    pub(crate) fn begin(&mut self, caller: &Caller, now_ms: i64) -> Result<Ticket, OverLimit> {
        let name = (caller.group.clone(), caller.topic.clone());
        if self.books.len() >= MAX_GROUPS && !self.books.contains_key(&name) {
            return Err(OverLimit::LedgerGroups);
        }
        self.totals.calls_without_group += u64::from(!caller.named_group);
        self.totals.calls_without_key += u64::from(caller.record.is_none());
        if caller.bad_key.is_some() {
            self.totals.last_bad_key.clone_from(&caller.bad_key);
        }
        self.version += 1;
        let book = self.books.entry(name).or_default();
        book.calls += 1;
        book.in_flight += 1;
        let attempt = match caller.record {
            Some(record) => book.begin(record, self.version, now_ms),
            None => u32::try_from(book.calls).unwrap_or(u32::MAX),
        };
        book.trim(self.max_records);
        Ok(Ticket {
            attempt,
            run: self.run,
        })
    }

    pub(crate) fn finish(
        &mut self,
        caller: &Caller,
        ticket: Ticket,
        outcome: Outcome,
        now_ms: i64,
    ) {
        let name = (caller.group.clone(), caller.topic.clone());
        // A call from before the ledger was cleared is no part of the new history.
        let Some(book) = self.books.get_mut(&name).filter(|_| ticket.run == self.run) else {
            return;
        };
        book.in_flight -= 1;
        let Some(record) = caller.record else { return };
        self.version += 1;
        let call = Call {
            attempt: ticket.attempt,
            at_ms: now_ms,
            version: self.version,
            outcome,
        };
        let entry = book.finish(record, call).clone();
        book.trim(self.max_records);
        let line = entry_line(&name, book.calls, &entry);
        self.write(|ledger, journal| {
            journal.append(&line)?;
            ledger.compact_a_little(journal)
        });
    }

    /// How many groups have called for this record.
    pub(crate) fn groups_that_called(&self, topic: &str, record: RecordId) -> usize {
        self.books
            .iter()
            .filter(|((_, name), book)| name == topic && book.contains(record))
            .count()
    }

    pub(crate) fn summary(&self) -> LedgerSummary {
        let groups = self.books.iter().map(|((group, topic), book)| GroupCalls {
            group: group.clone(),
            topic: topic.clone(),
            calls: book.calls,
            in_flight: book.in_flight,
            records: book.len(),
        });
        LedgerSummary {
            groups: groups.collect(),
            ..self.totals.clone()
        }
    }

    pub(crate) fn page(&self, query: LedgerQuery) -> LedgerPage {
        let empty = Book::default();
        let book = self
            .books
            .get(&(query.group, query.topic))
            .unwrap_or(&empty);
        let mut changed = book.after(query.after);
        LedgerPage {
            run: self.run,
            started_at_ms: self.totals.started_at_ms,
            last_downtime_ms: self.last_downtime_ms,
            calls: book.calls,
            dropped: book.dropped.clone(),
            records: changed.by_ref().take(PAGE_RECORDS).cloned().collect(),
            more: changed.next().is_some(),
        }
    }

    pub(crate) fn clear(&mut self, now_ms: i64) {
        *self = Self {
            journal: self.journal.take(),
            ..Self::in_memory(self.max_records, now_ms)
        };
        self.write(|_, journal| {
            journal.clear()?;
            journal.append(&Line::StartedAtMs(now_ms))
        });
    }

    /// Notes the stop and frees the folder.
    pub(crate) fn close(&mut self, now_ms: i64) {
        self.write(|_, journal| journal.append(&Line::StoppedAtMs(now_ms)));
        self.journal = None;
        self.closed = true;
    }

    /// A call that ends after the close is not saved, so its caller must not hear of a success.
    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    fn write(&mut self, write: impl FnOnce(&mut Self, &mut Journal) -> io::Result<()>) {
        let Some(mut journal) = self.journal.take() else {
            return;
        };
        match write(self, &mut journal) {
            Ok(()) => self.journal = Some(journal),
            Err(error) => {
                let erased = journal.clear().is_ok();
                tracing::warn!(event = "ledger_not_saved", %error, erased, "cannot write to LEDGER_DIR: the history will not survive a restart");
            }
        }
    }

    fn carry_everything(&self) -> Carry {
        Carry {
            books: self.books.keys().cloned().collect(),
            after_version: 0,
            up_to_version: self.version,
        }
    }

    fn compact_a_little(&mut self, journal: &mut Journal) -> io::Result<()> {
        let Some(carry) = &mut self.carry else {
            if journal.lines > 2 * self.books.values().map(Book::len).sum::<usize>() + SPARE_LINES {
                journal.rotate()?;
                journal.append(&Line::StartedAtMs(self.totals.started_at_ms))?;
                self.carry = Some(self.carry_everything());
            }
            return Ok(());
        };
        let Some((name, book)) = carry
            .books
            .last()
            .and_then(|name| self.books.get_key_value(name))
        else {
            self.carry = None;
            return journal.delete_previous();
        };
        for _ in 0..CARRIED_PER_CALL {
            // An entry whose call began after the rotation is saved only when that call ends.
            let unsaved =
                |entry: &&RecordCalls| entry.version <= carry.up_to_version || entry.in_flight > 0;
            let Some(entry) = book.after(carry.after_version).find(unsaved) else {
                carry.books.pop();
                carry.after_version = 0;
                let (group, topic) = (Cow::from(&name.0), Cow::from(&name.1));
                let dropped = Some(Cow::Borrowed(&book.dropped));
                return journal.append(&Line::Book {
                    group,
                    topic,
                    calls: book.calls,
                    entry: None,
                    dropped,
                });
            };
            carry.after_version = entry.version;
            journal.append(&entry_line(name, book.calls, entry))?;
        }
        Ok(())
    }
}

fn entry_line<'a>((group, topic): &'a BookName, calls: u64, entry: &'a RecordCalls) -> Line<'a> {
    Line::Book {
        group: group.into(),
        topic: topic.into(),
        calls,
        entry: Some(Cow::Borrowed(entry)),
        dropped: None,
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn caller(group: &str, offset: i64) -> Caller {
        Caller {
            group: group.into(),
            named_group: true,
            topic: "t".into(),
            record: Some(RecordId::new(0, offset)),
            bad_key: None,
        }
    }

    fn call(ledger: &mut Ledger, group: &str, offset: i64) {
        let caller = caller(group, offset);
        let ticket = ledger.begin(&caller, 10).unwrap();
        ledger.finish(&caller, ticket, Outcome::Accepted, 10);
    }

    fn page(ledger: &Ledger, group: &str) -> LedgerPage {
        let query = LedgerQuery {
            group: group.into(),
            topic: "t".into(),
            after: 0,
        };
        LedgerPage {
            run: 0,
            last_downtime_ms: None,
            ..ledger.page(query)
        }
    }

    #[test]
    fn the_history_survives_a_kill_at_any_point_of_compaction_in_bounded_files() {
        let folder = tempfile::tempdir().unwrap();
        let open = |now_ms| Ledger::in_folder(folder.path(), 60, now_ms).unwrap();
        let mut ledger = open(1);
        (0..70).for_each(|offset| call(&mut ledger, "quiet", offset));
        let mut kills_while_carrying = 0;
        for offset in 0..4000 {
            call(&mut ledger, "busy", offset);
            if offset % 900 == 0
                || (ledger.carry.is_some() && offset % 50 == 0 && kills_while_carrying < 2)
            {
                kills_while_carrying += usize::from(ledger.carry.is_some());
                let before = [page(&ledger, "quiet"), page(&ledger, "busy")];
                drop(ledger);
                ledger = open(99);
                assert_eq!(
                    [page(&ledger, "quiet"), page(&ledger, "busy")],
                    before,
                    "at {offset}"
                );
            }
        }
        assert!(kills_while_carrying > 0);
        assert_eq!(ledger.last_downtime_ms, Some((10, 99)));
        let files = fs::read_dir(folder.path()).unwrap();
        let lines: usize = files
            .map(|file| {
                fs::read_to_string(file.unwrap().path())
                    .unwrap()
                    .lines()
                    .count()
            })
            .sum();
        assert!(lines < 2000, "{lines} lines");
    }

    #[test]
    fn half_a_last_line_is_ignored_but_other_damage_starts_a_new_history() {
        for (damage, started_at_ms, records) in [("{\"book\":{\"gro", 1, 2), ("nonsense\n", 50, 1)]
        {
            let folder = tempfile::tempdir().unwrap();
            call(&mut Ledger::in_folder(folder.path(), 9, 1).unwrap(), "g", 0);
            let path = folder.path().join("ledger.jsonl");
            fs::write(&path, fs::read_to_string(&path).unwrap() + damage).unwrap();
            call(
                &mut Ledger::in_folder(folder.path(), 9, 50).unwrap(),
                "g",
                1,
            );
            let page = page(&Ledger::in_folder(folder.path(), 9, 60).unwrap(), "g");
            assert_eq!(
                (page.started_at_ms, page.records.len()),
                (started_at_ms, records)
            );
        }
    }

    #[test]
    fn a_cleared_history_stays_cleared() {
        let folder = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::in_folder(folder.path(), 9, 1).unwrap();
        call(&mut ledger, "g", 0);
        assert!(
            Ledger::in_folder(folder.path(), 9, 2)
                .unwrap_err()
                .to_string()
                .contains("another mock")
        );
        ledger.clear(20);
        ledger.close(30);
        let summary = Ledger::in_folder(folder.path(), 9, 40).unwrap().summary();
        assert_eq!((summary.started_at_ms, summary.groups), (20, vec![]));
    }

    #[test]
    fn a_full_ledger_refuses_new_groups_only() {
        let mut ledger = Ledger::in_memory(9, 0);
        (0..MAX_GROUPS).for_each(|group| call(&mut ledger, &group.to_string(), 0));
        assert_eq!(
            ledger.begin(&caller("new", 0), 0).unwrap_err(),
            OverLimit::LedgerGroups
        );
        assert_eq!(ledger.begin(&caller("7", 0), 0).unwrap().attempt, 2);
    }
}
