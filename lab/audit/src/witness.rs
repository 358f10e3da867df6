//! Tells lost from unknown, for a record that the commit has passed with no delivery on record.

use mock_service::api::{Call, Entry, RecordId};

use crate::record::CLOCK_SKEW_MS;
use crate::{Evidence, PartitionLag, Record};

/// A crash skips the few records in hand. A group that passes more than this much of the log
/// without a call, while the service is there, is simulating its calls or calling another.
const LONGEST_SKIP_MS: i64 = 10_000;

/// Those of an offset's `calls` that can be about `record`.
pub fn calls_for<'a>(calls: &'a [Call], record: &Record) -> &'a [Call] {
    let is_earlier = |call: &&Call| call.at_ms < record.calls_from_ms;
    &calls[calls.iter().take_while(is_earlier).count()..]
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
    pub(crate) fn new(record: &'a Record, entry: Option<&'a Entry>, whole_history: bool) -> Self {
        let all = entry.map_or(&[][..], Entry::calls);
        let calls = match whole_history {
            true => all,
            false => calls_for(all, record),
        };
        let is_accepted = |call: &&Call| call.outcome.is_accepted();
        let too_early = &all[..all.len() - calls.len()];
        Self {
            record,
            calls,
            accepted: calls.iter().filter(is_accepted).count(),
            in_flight: entry.is_some_and(Entry::is_in_flight),
            accepted_too_early_ms: too_early.iter().rfind(is_accepted).map(|call| call.at_ms),
        }
    }

    fn first_call_ms(&self) -> Option<i64> {
        self.calls.first().map(|call| call.at_ms)
    }

    fn was_called(&self) -> bool {
        self.in_flight || !self.calls.is_empty()
    }
}

/// A run of records in one partition that have no call.
#[derive(Clone, Copy)]
pub(crate) struct Gap {
    follows_a_call: bool,
    /// When the record before it was first called for.
    previous_call_ms: Option<i64>,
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
                previous_call_ms: (partition[..end - run.len()].last())
                    .and_then(Seen::first_call_ms),
                next_call_ms: partition
                    .get(end)
                    .map(|next| next.first_call_ms().unwrap_or(i64::MAX)),
                span_ms: last.record.timestamp_ms - first.record.timestamp_ms,
            });
            run.iter().map(move |seen| (seen, gap))
        })
}

/// When a group made its calls: all that one partition's verdict takes from the others.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Calling {
    first_ms: Option<i64>,
    /// For each of the service's downtimes: the last call before it, and whether one came after.
    downtimes: Vec<(Option<i64>, bool)>,
}

impl Calling {
    pub(crate) fn of(evidence: &Evidence<'_>, seen: &[(&PartitionLag, Vec<Seen<'_>>)]) -> Self {
        let all = seen.iter().flat_map(|(_, seen)| seen);
        let times = all.flat_map(|seen| seen.calls).map(|call| call.at_ms);
        let around = |&(from_ms, until_ms): &(i64, i64)| {
            let before = times.clone().filter(|&at_ms| at_ms <= from_ms).max();
            (before, times.clone().any(|at_ms| at_ms >= until_ms))
        };
        let downtimes = evidence.ledger.facts.downtimes_ms.iter();
        Self {
            downtimes: downtimes.map(around).collect(),
            first_ms: times.min(),
        }
    }

    pub(crate) fn merged(mut self, other: &Self) -> Self {
        self.first_ms = self.first_ms.into_iter().chain(other.first_ms).min();
        self.downtimes.resize(other.downtimes.len(), (None, false));
        for (ours, theirs) in self.downtimes.iter_mut().zip(&other.downtimes) {
            *ours = (ours.0.max(theirs.0), ours.1 || theirs.1);
        }
        self
    }
}

pub(crate) struct Witness<'a> {
    evidence: &'a Evidence<'a>,
    calling: &'a Calling,
}

impl<'a> Witness<'a> {
    pub(crate) fn new(evidence: &'a Evidence<'a>, calling: &'a Calling) -> Self {
        Self { evidence, calling }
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
        let first_call_ms = self.calling.first_ms.unwrap_or(i64::MAX);
        // Where its timestamp cannot date a record, the calls around it do.
        let written_ms = (seen.record.written_ms.or(seen.first_call_ms()))
            .or(gap.and_then(|gap| gap.previous_call_ms))
            .unwrap_or(0);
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
        let clock_is_wrong = seen.accepted_too_early_ms >= Some(first_call_ms);
        if commit_is_past_the_end || clock_is_wrong {
            return false;
        }
        let Some(gap) = gap else {
            // A call that failed says nothing of one that succeeded before the ledger began.
            return written_ms >= facts.started_at_ms;
        };

        let group_had_begun = gap.follows_a_call || !written_by(first_call_ms);
        let skipped = gap.next_call_ms.is_some() && gap.span_ms <= LONGEST_SKIP_MS;
        let missed_in =
            |(from_ms, until_ms): (i64, i64), (last_call_ms, called_after): (Option<i64>, bool)| {
                // A group that was silent while this record waited had stopped calling by itself.
                let was_still_calling =
                    last_call_ms.max(Some(written_ms)) >= Some(from_ms - LONGEST_SKIP_MS);
                let gap_lasted_until_then = match gap.next_call_ms {
                    Some(next_call_ms) => next_call_ms >= from_ms,
                    None => called_after || written_ms >= from_ms - CLOCK_SKEW_MS,
                };
                !follows_unknown
                    && was_still_calling
                    && written_by(until_ms)
                    && gap_lasted_until_then
            };
        let mut downtimes = facts.downtimes_ms.iter().zip(&self.calling.downtimes);
        // A simulated call can succeed while the service is away.
        let was_unreachable = downtimes.any(|(&downtime, &calls)| missed_in(downtime, calls));
        !written_by(facts.started_at_ms)
            && group_had_begun
            && if was_unreachable {
                !facts.simulated
            } else {
                skipped
            }
    }
}
