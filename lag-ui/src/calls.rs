//! One group as the mock service's ledger shows it: its verdict, and how its calls fare. No I/O.

use std::sync::Arc;

use audit::{DeadLetters, KeptVerdict, LedgerCopy, PartitionLag, Records, STUCK_MS, SharedRecords};
use mock_service::api::{Faults, GroupCalls, RecordId};

use crate::snapshot::{Audit, Counts};

/// How long a group that has work gets to make its first call.
const FIRST_CALL_MS: i64 = 8000;
/// So many failures in a row, over so long, are no longer chance.
const STREAK_CALLS: u64 = 10;
const STREAK_MS: i64 = 3000;
/// A streak that has not grown for this long is over.
const LULL_MS: i64 = 15_000;

/// A group's line in the ledger's summary, with the ledger's run.
pub(crate) type LedgerLine = (u32, GroupCalls);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Failing {
    /// So many have failed since the last that was accepted.
    Calls(u64),
    ServiceAway,
}

#[derive(Debug, Default)]
pub(crate) struct Calls {
    pub(crate) ledger: LedgerCopy,
    /// The copy has all that the ledger had when its summary said this.
    pub(crate) copied: Option<LedgerLine>,
    /// With the reader's version of them.
    dead_letters: (Option<(i64, i64, bool)>, Arc<DeadLetters>),
    verdict: KeptVerdict,
    /// The latest verdict.
    pub(crate) audit: Option<(Arc<Audit>, Counts)>,
    pub(crate) audited_at_ms: i64,
    /// Since when the mock service has been there and had no new call.
    silent_since_ms: Option<i64>,
    streak: Streak,
}

/// What tells a group whose calls do not reach the ledger from one that has none to make.
pub(crate) struct Activity {
    pub(crate) may_have_members: bool,
    pub(crate) commit_moved_at_ms: Option<i64>,
}

impl Calls {
    pub(crate) fn note_dead_letters(
        &mut self,
        version: Option<(i64, i64, bool)>,
        read: impl FnOnce() -> DeadLetters,
    ) {
        if std::mem::replace(&mut self.dead_letters.0, version) != version {
            let dead_letters = read();
            if dead_letters != *self.dead_letters.1 {
                self.dead_letters.1 = Arc::new(dead_letters);
            }
        }
    }

    /// Judges with a ledger that was read after the commits.
    pub(crate) fn judge(
        &mut self,
        partitions: &[PartitionLag],
        records: (&Records, &SharedRecords),
        activity: &Activity,
        now_ms: i64,
    ) {
        let dead_letters = &self.dead_letters.1;
        (self.verdict).update(partitions, records, dead_letters, &self.ledger);
        let audit = Audit {
            verdict: self.verdict.clone(),
            ledger: self.ledger.clone(),
            dead_letters: Arc::clone(dead_letters),
        };
        let has_lag = partitions.iter().any(|partition| partition.lag > 0);
        let is_pending = |id: &&RecordId| {
            (self.verdict.partition(id.partition)).is_some_and(|it| it.pending.contains(id))
        };
        let counts = Counts {
            retrying: dead_letters.retrying.keys().filter(is_pending).count(),
            calls: self.ledger.facts.calls,
            simulated: self.calls_elsewhere(has_lag, activity, now_ms)
                || self.ledger.facts.simulated,
            ..Counts::of(self.verdict.all())
        };
        (self.audit, self.audited_at_ms) = (Some((Arc::new(audit), counts)), now_ms);
    }

    /// Newer commits against an older ledger would show losses that never were.
    pub(crate) fn keep_old_verdict(&mut self) {
        self.silent_since_ms = None;
        if let Some((_, counts)) = &mut self.audit {
            counts.stale = true;
        }
    }

    pub(crate) fn counts(&self) -> Option<Counts> {
        self.audit.as_ref().map(|&(_, counts)| counts)
    }

    fn calls_elsewhere(&mut self, has_lag: bool, activity: &Activity, now_ms: i64) -> bool {
        let (calls, last) = (self.ledger.facts.calls, self.counts());
        let no_new_call = last.is_some_and(|counts| counts.calls == calls);
        // Between two members of an eviction loop, the group is what it was.
        let was_simulated = last.is_some_and(|counts| counts.simulated);
        let is_at_work = (has_lag && (was_simulated || activity.may_have_members))
            || activity.commit_moved_at_ms > Some(now_ms - FIRST_CALL_MS);
        let since_ms = (self.silent_since_ms)
            .filter(|_| no_new_call && (is_at_work || calls > 0))
            .unwrap_or(now_ms);
        self.silent_since_ms = Some(since_ms);
        match calls {
            0 => now_ms - since_ms > FIRST_CALL_MS,
            _ => activity.commit_moved_at_ms > Some(since_ms + STUCK_MS),
        }
    }

    /// `service` has the group's totals and the faults that it meets, unless the service is away.
    pub(crate) fn failing(
        &mut self,
        service: Option<(&GroupCalls, &Faults)>,
        now_ms: i64,
    ) -> Option<Failing> {
        let Some((totals, faults)) = service else {
            let calls_it = self
                .counts()
                .is_some_and(|it| it.calls > 0 && !it.simulated);
            return calls_it.then_some(Failing::ServiceAway);
        };
        let streak = &mut self.streak;
        streak.observe(totals, now_ms);
        let all_fail = !totals.simulated
            && (faults.outage_ms > Some(0) || faults.percent_of_error >= Some(100.0));
        let is_long = streak.calls >= STREAK_CALLS
            && streak.last_ms - streak.first_ms >= STREAK_MS
            && now_ms - streak.last_ms <= LULL_MS;
        (is_long || (all_fail && streak.calls > 0)).then_some(Failing::Calls(streak.calls))
    }
}

/// The calls that have failed since the last sample in which one was accepted.
#[derive(Debug, Default)]
struct Streak {
    /// How many were accepted, and how many had failed, at the last sample.
    totals: Option<(u64, u64)>,
    calls: u64,
    first_ms: i64,
    last_ms: i64,
}

impl Streak {
    fn observe(&mut self, totals: &GroupCalls, now_ms: i64) {
        let failed = (totals.calls).saturating_sub(totals.in_flight + totals.accepted);
        match self.totals.replace((totals.accepted, failed)) {
            Some(last) if last == (totals.accepted, failed) => {}
            Some((accepted, earlier)) if accepted == totals.accepted && earlier < failed => {
                if self.calls == 0 {
                    self.first_ms = now_ms;
                }
                (self.calls, self.last_ms) = (self.calls + failed - earlier, now_ms);
            }
            _ => self.calls = 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_group_with_work_and_a_member_is_said_to_simulate() {
        let after_a_minute = |lag: i64, has_member: fn(i64) -> bool| {
            let mut calls = Calls::default();
            let partitions = audit::lags(
                &[(0, audit::Span { start: 0, end: lag })].into(),
                &[].into(),
            );
            for second in 0..60 {
                let activity = Activity {
                    may_have_members: has_member(second),
                    commit_moved_at_ms: None,
                };
                calls.judge(
                    &partitions,
                    (&[].into(), &[].into()),
                    &activity,
                    second * 1000,
                );
            }
            calls.counts().unwrap().simulated
        };
        assert!(after_a_minute(1, |_| true));
        assert!(after_a_minute(1, |second| second < 40));
        assert!(!after_a_minute(0, |_| true));
        assert!(!after_a_minute(1, |_| false));
    }

    #[test]
    fn calls_fail_from_an_outages_first_and_otherwise_only_in_a_long_streak() {
        let failing_from = |outage_ms, accepts_every: u64| {
            let mut calls = Calls::default();
            let faults = Faults {
                outage_ms,
                ..Faults::default()
            };
            (0..60).find(|&second| {
                let totals = GroupCalls {
                    calls: second,
                    accepted: second / accepts_every,
                    ..GroupCalls::default()
                };
                calls
                    .failing(Some((&totals, &faults)), second as i64 * 1000)
                    .is_some()
            })
        };
        assert_eq!(failing_from(Some(9000), 99), Some(1));
        assert_eq!(failing_from(None, 99), Some(10));
        assert_eq!(failing_from(None, 8), None);
    }
}
