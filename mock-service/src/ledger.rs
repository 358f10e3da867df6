//! Every call by group and record, with its outcome: the audit's evidence.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::api::{
    Call, CallOutcome, Dropped, GroupCalls, LedgerPage, LedgerQuery, LedgerSummary, RecordCalls,
    RecordId,
};
use crate::book::Book;
use crate::caller::Caller;
use crate::decision::THROTTLED;
use crate::journal::{Journal, Line};
use crate::limits::{MAX_GROUPS, OverLimit};

const PAGE_RECORDS: usize = 2000;
const DOWNTIMES_KEPT: usize = 100;
/// The journal gets a snapshot when it has grown by so many lines more than there are records.
const SPARE_LINES: usize = 1000;
/// How many records each call adds to a snapshot that is under way.
const SNAPSHOT_STEP: usize = 16;

/// A group and a topic.
type BookName = (String, String);

/// A call that has begun.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Ticket {
    pub(crate) attempt: u32,
    run: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    max_records: usize,
    run: u32,
    version: u64,
    downtimes_ms: Vec<(i64, i64)>,
    /// Everything of the summary but its groups.
    totals: LedgerSummary,
    books: BTreeMap<BookName, Book>,
    journal: Option<Journal>,
    /// The book and the version that a snapshot under way has come to.
    snapshot_at: Option<(BookName, u64)>,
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
        let mut alive_at_ms = None;
        if let Err(error) =
            journal.replay(|line| alive_at_ms = alive_at_ms.max(ledger.restore(line)))
        {
            // A history with holes would turn delivered records into lost ones.
            tracing::warn!(event = "ledger_damaged", %error, "the saved ledger is damaged: starting a new one");
            ledger = Self::in_memory(max_records, now_ms);
        } else if let Some(from_ms) = alive_at_ms {
            let downtimes = &mut ledger.downtimes_ms;
            downtimes.push((from_ms, now_ms));
            downtimes.drain(..downtimes.len().saturating_sub(DOWNTIMES_KEPT));
        }
        for book in ledger.books.values_mut() {
            book.trim(max_records);
        }
        ledger.rewrite(&mut journal)?;
        ledger.journal = Some(journal);
        Ok(ledger)
    }

    /// Returns a time at which the line shows that the service was running.
    fn restore(&mut self, line: Line) -> Option<i64> {
        match line {
            Line::Started {
                at_ms,
                downtimes_ms,
            } => {
                let restarted_at_ms = downtimes_ms.last().map(|&(_, until_ms)| until_ms);
                (self.totals.started_at_ms, self.downtimes_ms) = (at_ms, downtimes_ms);
                restarted_at_ms.or(Some(at_ms))
            }
            Line::StoppedAtMs(at_ms) => Some(at_ms),
            Line::Book {
                totals,
                entry,
                dropped,
            } => self.restore_book(totals, Vec::from_iter(entry), dropped),
            Line::Entries(totals, entries) => self.restore_book(totals, entries, None),
        }
    }

    fn restore_book(
        &mut self,
        totals: GroupCalls,
        entries: Vec<RecordCalls>,
        dropped: Option<Dropped>,
    ) -> Option<i64> {
        let name = (totals.group.clone(), totals.topic.clone());
        let book = self.books.entry(name).or_default();
        book.totals = GroupCalls {
            in_flight: 0,
            ..totals
        };
        if let Some(dropped) = dropped {
            book.dropped = dropped;
        }
        let alive_at_ms = entries.iter().map(|entry| entry.changed_at_ms).max();
        for entry in entries {
            self.version = self.version.max(entry.version);
            book.restore(entry);
        }
        alive_at_ms
    }

    fn start_snapshot(&mut self, journal: &mut Journal) -> io::Result<()> {
        self.snapshot_at = Some(Default::default());
        journal.start_snapshot()?;
        journal.add_to_snapshot(&Line::Started {
            at_ms: self.totals.started_at_ms,
            downtimes_ms: self.downtimes_ms.clone(),
        })
    }

    /// Writes the next of the lines from which `restore` builds this ledger.
    fn continue_snapshot(&mut self, journal: &mut Journal) -> io::Result<()> {
        let Some((first, version)) = self.snapshot_at.take() else {
            return Ok(());
        };
        for (name, book) in self.books.range(first.clone()..) {
            let changed = book.after(if *name == first { version } else { 0 });
            let entries = Vec::from_iter(changed.take(SNAPSHOT_STEP));
            let last = entries.get(SNAPSHOT_STEP - 1).map(|entry| entry.version);
            journal.add_to_snapshot(&Line::Entries(book.totals.clone(), entries))?;
            if let Some(version) = last {
                self.snapshot_at = Some((name.clone(), version));
                return Ok(());
            }
            // Last, so that it covers what was dropped before the snapshot came to it.
            journal.add_to_snapshot(&book_line(book, None))?;
        }
        journal.finish_snapshot()
    }

    fn rewrite(&mut self, journal: &mut Journal) -> io::Result<()> {
        self.start_snapshot(journal)?;
        while self.snapshot_at.is_some() {
            self.continue_snapshot(journal)?;
        }
        Ok(())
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
        let book = self.books.entry(name.clone()).or_default();
        (book.totals.group, book.totals.topic) = name;
        (book.totals.simulated, book.totals.poll_budget) =
            (caller.is_simulating, caller.poll_budget);
        book.totals.calls += 1;
        book.totals.in_flight += 1;
        let attempt = match caller.record {
            Some(record) => book.begin(record, self.version, now_ms),
            None => u32::try_from(book.totals.calls).unwrap_or(u32::MAX),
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
        outcome: CallOutcome,
        now_ms: i64,
    ) {
        let name = (caller.group.clone(), caller.topic.clone());
        // A call from before the ledger was cleared is no part of the new history.
        let Some(book) = self.books.get_mut(&name).filter(|_| ticket.run == self.run) else {
            return;
        };
        book.totals.in_flight -= 1;
        book.totals.accepted += u64::from(outcome.is_accepted());
        book.totals.throttled += u64::from(outcome == CallOutcome::Failed(THROTTLED));
        let Some(record) = caller.record else { return };
        self.version += 1;
        let call = Call {
            attempt: ticket.attempt,
            at_ms: now_ms,
            version: self.version,
            outcome,
        };
        let entry = book.finish(record, call);
        book.trim(self.max_records);
        let line = book_line(book, Some(entry));
        self.write(|ledger, journal| {
            journal.append(&line)?;
            let is_due = |ledger: &Self| {
                journal.appended > ledger.books.values().map(Book::len).sum::<usize>() + SPARE_LINES
            };
            if ledger.snapshot_at.is_none() && is_due(ledger) {
                ledger.start_snapshot(journal)?;
            }
            ledger.continue_snapshot(journal)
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
        LedgerSummary {
            run: self.run,
            groups: self.books.values().map(Book::summary).collect(),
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
            downtimes_ms: self.downtimes_ms.clone(),
            calls: book.totals.calls,
            simulated: book.totals.simulated,
            poll_budget: book.totals.poll_budget,
            dropped: book.dropped.clone(),
            records: changed.by_ref().take(PAGE_RECORDS).collect(),
            more: changed.next().is_some(),
        }
    }

    pub(crate) fn clear(&mut self, now_ms: i64) {
        *self = Self {
            journal: self.journal.take(),
            ..Self::in_memory(self.max_records, now_ms)
        };
        self.write(Self::rewrite);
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
                let erased = journal.erase().is_ok();
                tracing::warn!(event = "ledger_not_saved", %error, erased, "cannot write to LEDGER_DIR: the history will not survive a restart");
            }
        }
    }
}

fn book_line(book: &Book, entry: Option<RecordCalls>) -> Line {
    Line::Book {
        totals: book.totals.clone(),
        dropped: entry.is_none().then(|| book.dropped.clone()),
        entry,
    }
}

#[cfg(test)]
mod tests;
