//! When a commit is due, and when it is so late that calls must wait for it.
//!
//! All that is finished and not committed may be repeated. So a busy member commits more often than
//! once an interval, and stops the sooner, the likelier it is to lose its partitions.

use std::time::Duration;

use tokio::time::Instant;

/// So many finished records are worth a commit of their own.
const MANY_RECORDS: u64 = 1000;
/// No commit is expected to land sooner, however often it is due.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
/// The extra commits take no more than one part in so many of the poller's time.
const TIME_PER_COST: u32 = 30;
/// About how long a cluster takes to replace a coordinator. A shorter session ends meanwhile.
const FAILOVER: Duration = Duration::from_secs(15);

/// A moment, and how many records had ended by then.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub(super) at: Instant,
    pub(super) ended: u64,
}

pub(super) struct Pace {
    interval: Duration,
    session_timeout: Duration,
    next_due: Instant,
    /// The last commit that was made, and how long it took to make.
    made: Mark,
    cost: Duration,
    /// The last one that has landed, and how long that took.
    settled: Mark,
    round_trip: Duration,
    /// When the first one after it was made.
    awaited_since: Option<Instant>,
}

impl Pace {
    pub(super) fn new(at: Instant, interval: Duration, session_timeout: Duration) -> Self {
        let start = Mark { at, ended: 0 };
        Self {
            interval,
            session_timeout,
            next_due: at + interval,
            made: start,
            cost: Duration::ZERO,
            settled: start,
            round_trip: Duration::ZERO,
            awaited_since: None,
        }
    }

    fn is_much_at_stake(&self, now: Mark) -> bool {
        now.ended - self.settled.ended >= MANY_RECORDS
    }

    pub(super) fn is_due(&self, now: Mark) -> bool {
        let gap = (self.interval / 10).max(self.cost * TIME_PER_COST);
        now.at >= self.next_due
            || (self.is_much_at_stake(now) && now.at - self.made.at >= gap.max(SHORTEST_GAP))
    }

    pub(super) fn hurry(&mut self, now: Instant) {
        self.next_due = now;
    }

    /// Notes a commit that was begun then, and is made now.
    pub(super) fn note_made(&mut self, began: Mark) {
        (self.made, self.cost) = (began, began.at.elapsed());
        self.next_due = began.at + self.interval;
        self.awaited_since.get_or_insert(began.at);
    }

    pub(super) fn note_landed(&mut self) {
        if self.awaited_since.is_some() {
            self.round_trip = self.made.at.elapsed();
            self.settle(self.made);
        }
    }

    /// Nothing that was finished by then is left to commit.
    pub(super) fn settle(&mut self, mark: Mark) {
        (self.settled, self.awaited_since) = (mark, None);
    }

    /// For how long no commit has landed, if that is too long.
    pub(super) fn overdue(&self, now: Mark) -> Option<Duration> {
        let usual = self.round_trip.max(SHORTEST_GAP) * 2;
        let limit = self.session_timeout.saturating_sub(FAILOVER).max(usual);
        let is_at_risk = (self.awaited_since).is_some_and(|since| now.at - since > limit);
        let waited = now.at - self.settled.at;
        let is_long = waited > self.interval.max(SHORTEST_GAP) * 10;
        (is_long || (is_at_risk && self.is_much_at_stake(now))).then_some(waited)
    }
}
