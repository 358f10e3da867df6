//! Tells lost from unknown, for a record that the commit has passed with no delivery on record.

use mock_service::api::{Call, RecordCalls, RecordId};

use crate::{Evidence, PartitionLag, Record};

/// How far a producer's clock may be from the mock service's.
const CLOCK_SKEW_MS: i64 = 2000;

/// A crash skips the few records in hand. A group that passes more than this much of the log
/// without a call, while the service is there, is simulating its calls or calling another.
const LONGEST_SKIP_MS: i64 = 10_000;

/// The calls in `entry` that can be about `record`. One from before the record was written was
/// about another record at the same offset, in a topic that has since been recreated.
pub fn calls_for<'a>(entry: &'a RecordCalls, record: &Record) -> &'a [Call] {
    let written_ms = record.timestamp_ms - CLOCK_SKEW_MS;
    &entry.calls[entry.calls.partition_point(|call| call.at_ms < written_ms)..]
}

/// What the ledger has on one record.
pub(crate) struct Seen<'a> {
    pub(crate) record: &'a Record,
    pub(crate) calls: &'a [Call],
    pub(crate) accepted: usize,
    pub(crate) in_flight: bool,
    /// When a call that seems older than the record was accepted.
    accepted_too_early_ms: Option<i64>,
}

impl<'a> Seen<'a> {
    pub(crate) fn new(
        record: &'a Record,
        entry: Option<&'a RecordCalls>,
        whole_history: bool,
    ) -> Self {
        let all = entry.map_or(&[][..], |entry| &entry.calls);
        let calls = match entry {
            Some(entry) if !whole_history => calls_for(entry, record),
            _ => all,
        };
        let is_accepted = |call: &&Call| call.outcome.is_accepted();
        let too_early = &all[..all.len() - calls.len()];
        Self {
            record,
            calls,
            accepted: calls.iter().filter(is_accepted).count(),
            in_flight: entry.is_some_and(|entry| entry.in_flight > 0),
            accepted_too_early_ms: too_early.iter().rfind(is_accepted).map(|call| call.at_ms),
        }
    }

    fn was_called(&self) -> bool {
        self.in_flight || !self.calls.is_empty()
    }
}

/// A run of records in one partition that have no call.
#[derive(Clone, Copy)]
pub(crate) struct Gap {
    follows_a_call: bool,
    /// When the record after it was called for; `None` if the gap reaches the log's end.
    next_call_ms: Option<i64>,
    /// How long its records took to be written.
    span_ms: i64,
}

/// Each record, with the gap that it is in.
pub(crate) fn with_gaps<'s, 'a>(
    partition: &'s [Seen<'a>],
) -> impl Iterator<Item = (&'s Seen<'a>, Option<Gap>)> {
    let mut end = 0;
    partition
        .chunk_by(|a, b| a.was_called() == b.was_called())
        .flat_map(move |run| {
            let (first, last) = (&run[0], &run[run.len() - 1]);
            end += run.len();
            let gap = (!first.was_called()).then(|| Gap {
                follows_a_call: end > run.len(),
                next_call_ms: partition
                    .get(end)
                    .map(|next| next.calls.first().map_or(i64::MAX, |call| call.at_ms)),
                span_ms: last.record.timestamp_ms - first.record.timestamp_ms,
            });
            run.iter().map(move |seen| (seen, gap))
        })
}

pub(crate) struct Witness<'a> {
    evidence: &'a Evidence<'a>,
    first_call_ms: i64,
    last_call_ms: i64,
    /// For each of the service's downtimes, the group's last call before it.
    last_calls_before_ms: Vec<i64>,
}

impl<'a> Witness<'a> {
    pub(crate) fn new(
        evidence: &'a Evidence<'a>,
        all: impl Iterator<Item = &'a Seen<'a>> + Clone,
    ) -> Self {
        let times = all.flat_map(|seen| seen.calls).map(|call| call.at_ms);
        let downtimes = evidence.ledger.facts.downtimes_ms.iter();
        let last_call_before = |&(from_ms, _): &(i64, i64)| {
            times
                .clone()
                .filter(|&at_ms| at_ms <= from_ms)
                .max()
                .unwrap_or(i64::MIN)
        };
        Self {
            evidence,
            last_calls_before_ms: downtimes.map(last_call_before).collect(),
            first_call_ms: times.clone().min().unwrap_or(i64::MAX),
            last_call_ms: times.max().unwrap_or(i64::MIN),
        }
    }

    /// Whether a delivery of this record, or its dead-letter record, would be in the evidence.
    pub(crate) fn would_have_seen(
        &self,
        lag: &PartitionLag,
        seen: &Seen<'_>,
        gap: Option<Gap>,
        follows_unknown: bool,
    ) -> bool {
        let Evidence {
            ledger,
            dead_letters,
            whole_history,
            ..
        } = self.evidence;
        let facts = &ledger.facts;
        let written_ms = seen.record.timestamp_ms;
        let written_by = |at_ms: i64| written_ms <= at_ms.saturating_add(CLOCK_SKEW_MS);

        let among_dropped = facts.dropped.offsets.get(&lag.partition) >= Some(&seen.record.offset);
        let dead_letter_may_be_gone =
            dead_letters.complete_since_ms > 0 && written_by(dead_letters.complete_since_ms);
        let id = RecordId::new(lag.partition, seen.record.offset);
        let dead_letter_may_be_ours = dead_letters.unclaimed_records.contains(&id)
            || dead_letters
                .unclaimed_contents
                .contains(&seen.record.content_hash);
        if dead_letter_may_be_gone
            || dead_letter_may_be_ours
            || (among_dropped && (*whole_history || written_by(facts.dropped.at_ms)))
        {
            return false;
        }
        if *whole_history {
            return true;
        }
        // Such a commit was made on an earlier topic of this name.
        let commit_is_past_the_end = lag.committed > Some(lag.end);
        // Among this topic's own calls, one "before its record" means a wrong clock, not an old topic.
        let clock_is_wrong = seen.accepted_too_early_ms >= Some(self.first_call_ms);
        if commit_is_past_the_end || clock_is_wrong {
            return false;
        }
        let Some(gap) = gap else {
            // A call that failed says nothing of one that succeeded before the ledger began.
            return written_ms >= facts.started_at_ms;
        };

        let group_had_begun = gap.follows_a_call || !written_by(self.first_call_ms);
        let skipped = gap.next_call_ms.is_some() && gap.span_ms <= LONGEST_SKIP_MS;
        let missed_in = |(&(from_ms, until_ms), &last_call_ms): (&(i64, i64), &i64)| {
            // A group that was silent while this record waited had stopped calling by itself.
            let was_still_calling = last_call_ms.max(written_ms) >= from_ms - LONGEST_SKIP_MS;
            let gap_lasted_until_then = match gap.next_call_ms {
                Some(next_call_ms) => next_call_ms >= from_ms,
                None => self.last_call_ms >= until_ms || written_ms >= from_ms - CLOCK_SKEW_MS,
            };
            !follows_unknown && was_still_calling && written_by(until_ms) && gap_lasted_until_then
        };
        let mut downtimes = facts.downtimes_ms.iter().zip(&self.last_calls_before_ms);
        !written_by(facts.started_at_ms) && group_had_begun && (skipped || downtimes.any(missed_in))
    }
}
