//! Every call by group and record, with its outcome: the audit's evidence.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::api::{
    Call, CallOutcome, GroupCalls, LedgerPage, LedgerQuery, LedgerSummary, RecordCalls, RecordId,
};
use crate::book::Book;
use crate::caller::Caller;
use crate::journal::{Journal, Line};
use crate::limits::{MAX_GROUPS, OverLimit};

const PAGE_RECORDS: usize = 2000;
const DOWNTIMES_KEPT: usize = 100;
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
    downtimes_ms: Vec<(i64, i64)>,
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
        let mut alive_at_ms = None;
        if let Err(error) =
            journal.replay(|line| alive_at_ms = alive_at_ms.max(ledger.restore(line)))
        {
            // A history with holes would turn delivered records into lost ones.
            tracing::warn!(event = "ledger_damaged", %error, "the saved ledger is damaged: starting a new one");
            ledger = Self::in_memory(max_records, now_ms);
            journal.clear()?;
        } else if let Some(from_ms) = alive_at_ms {
            ledger.downtimes_ms.push((from_ms, now_ms));
            ledger
                .downtimes_ms
                .drain(..ledger.downtimes_ms.len().saturating_sub(DOWNTIMES_KEPT));
        }
        ledger
            .books
            .values_mut()
            .for_each(|book| book.trim(max_records));
        journal.append(&ledger.start_line())?;
        ledger.carry = journal.has_previous().then(|| ledger.carry_everything());
        ledger.journal = Some(journal);
        Ok(ledger)
    }

    /// Returns a time at which the line shows that the service was running.
    fn restore(&mut self, line: Line<'_>) -> Option<i64> {
        match line {
            Line::Started {
                at_ms,
                downtimes_ms,
            } => {
                (self.totals.started_at_ms, self.downtimes_ms) = (at_ms, downtimes_ms);
                Some(
                    self.downtimes_ms
                        .last()
                        .map_or(at_ms, |&(_, until_ms)| until_ms),
                )
            }
            Line::StoppedAtMs(at_ms) => Some(at_ms),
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
                let entry = entry?.into_owned();
                let at_ms = entry.changed_at_ms;
                self.version = self.version.max(entry.version);
                // Trimming waits for the end: carried entries come out of order.
                book.restore(entry);
                Some(at_ms)
            }
        }
    }

    fn start_line(&self) -> Line<'static> {
        Line::Started {
            at_ms: self.totals.started_at_ms,
            downtimes_ms: self.downtimes_ms.clone(),
        }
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
        outcome: CallOutcome,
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
            downtimes_ms: self.downtimes_ms.clone(),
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
        self.write(|ledger, journal| {
            journal.clear()?;
            journal.append(&ledger.start_line())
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
                journal.append(&self.start_line())?;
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
mod tests;
