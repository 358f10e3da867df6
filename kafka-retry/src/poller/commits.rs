//! Commits, one at a time so that none overtakes another, and without blocking the poll.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::intake::Skip;
use super::{Assigned, Flow, Poller};
use crate::client::{Client, CommitAnswer, CommitSet, TopicPartition};
use crate::telemetry::LogLimit;

/// The default of the broker's `offset.metadata.max.bytes`.
const MAX_METADATA_BYTES: usize = 4096;
/// After so many commit intervals with no commit landing, no call starts. An interval counts as
/// so long at least, since a commit takes a round trip however often it is due.
const OVERDUE_AFTER: (u32, Duration) = (10, Duration::from_millis(100));

pub(super) struct Commits {
    /// The request that awaits its answer.
    sent: Option<CommitSet>,
    next_due: Instant,
    /// All that was finished by then is committed, and when the request under way was made.
    settled_at: Instant,
    sent_at: Instant,
    is_overdue: bool,
    pub(super) max_metadata_bytes: usize,
    log: LogLimit,
}

impl Commits {
    pub(super) fn new(now: Instant, interval: Duration) -> Self {
        Self {
            sent: None,
            next_due: now + interval,
            settled_at: now,
            sent_at: now,
            is_overdue: false,
            max_metadata_bytes: MAX_METADATA_BYTES,
            log: LogLimit::new(Duration::from_secs(10)),
        }
    }

    pub(super) fn awaits_answer(&self) -> bool {
        self.sent.is_some()
    }

    /// Keeps a late answer from being taken for that of a later assignment.
    pub(super) fn forget(&mut self, key: &TopicPartition) {
        if let Some(sent) = &mut self.sent {
            sent.remove(key);
        }
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) async fn commit_if_due(&mut self, now: Instant) {
        let mut result = self.collect_commit(Duration::ZERO).await;
        for assigned in self.assigned.values_mut() {
            if assigned.overflow.collect() {
                self.commits.next_due = now;
            }
        }
        // With `group.protocol=consumer` the broker would accept a commit even from a lost member.
        if now >= self.commits.next_due
            && !self.commits.awaits_answer()
            && !self.client.is_assignment_lost()
        {
            self.commits.next_due = now + self.run.settings.commit_interval;
            // A partition that is always refused must not be the only one that is sent.
            let changes = self.uncommitted(now, self.commits.is_overdue);
            if changes.is_empty() {
                self.commits.settled_at = now;
            }
            result = result.and(self.send_commit(changes));
        }
        self.hold_calls_if_overdue(now);
        match result {
            Ok(()) => {}
            // Every rebalance can cause these, and the next commit makes up for them.
            Err(
                error @ (RDKafkaErrorCode::RebalanceInProgress
                | RDKafkaErrorCode::IllegalGeneration
                | RDKafkaErrorCode::StaleMemberEpoch),
            ) => {
                debug!(
                    event = "commit_failed",
                    %error,
                    "a commit met a rebalance, will commit again"
                );
            }
            Err(error) => {
                if let Some(unlogged) = self.commits.log.admit(now) {
                    warn!(
                        event = "commit_failed",
                        %error,
                        unlogged,
                        "a commit failed, will commit again"
                    );
                }
            }
        }
    }

    fn hold_calls_if_overdue(&mut self, now: Instant) {
        if self.assigned.values().all(|it| it.awaited.is_some()) {
            self.commits.settled_at = now;
        }
        let interval = self.run.settings.commit_interval.max(OVERDUE_AFTER.1);
        // When the session ends, another member may get the partitions and repeat it all.
        let limit =
            (self.run.group.session_timeout / 4).clamp(interval * 2, interval * OVERDUE_AFTER.0);
        let is_overdue = now.saturating_duration_since(self.commits.settled_at) > limit;
        if std::mem::replace(&mut self.commits.is_overdue, is_overdue) != is_overdue {
            self.shared.engine().set_commit_overdue(is_overdue);
            self.shared.runner.wake();
            match is_overdue {
                true => warn!(
                    event = "commits_overdue",
                    "no commit has landed for {limit:?}: starting no calls until one does, since each might be repeated"
                ),
                false => info!(
                    event = "commits_resumed",
                    "nothing finished is left uncommitted: calls go on"
                ),
            }
        }
    }

    /// The progress of each partition of which the broker knows less, or something else.
    pub(super) fn uncommitted(&mut self, now: Instant, with_unchanged: bool) -> CommitSet {
        self.pass_gaps();
        let progress = self.shared.engine().progress(now);
        let known = self
            .assigned
            .iter()
            .filter_map(|(key, it)| Some((key.clone(), progress.get(&it.id)?)));
        let changes = Vec::from_iter(known)
            .into_iter()
            .filter_map(|(key, progress)| {
                let commit = self.commit_for(&key, progress, now)?;
                (with_unchanged || self.assigned[&key].committed.as_ref() != Some(&commit))
                    .then_some((key, commit))
            });
        changes.collect()
    }

    /// A transaction's marker and its aborted records are never delivered. Only the client's
    /// position shows that they are behind us, and without it the lag would never reach 0.
    fn pass_gaps(&mut self) {
        // After an error, what the client stepped over may have been records.
        if self.has_failed {
            return;
        }
        for (key, position) in self.client.positions() {
            let is_fetching =
                |it: &&mut Assigned| it.flow == Flow::Fetching && it.awaited.is_none();
            let Some(assigned) = self.assigned.get_mut(&key).filter(is_fetching) else {
                continue;
            };
            match assigned.skip {
                Skip::Landing(end) if position < end => {}
                // No record came that could vouch for the log.
                Skip::Landing(end) => {
                    (assigned.skip, assigned.flow) = (Skip::NotBefore(end), Flow::Seeking)
                }
                _ => self.shared.engine().advance(assigned.id, position),
            }
        }
    }

    pub(super) fn send_commit(&mut self, changes: CommitSet) -> Result<(), RDKafkaErrorCode> {
        if changes.is_empty() {
            return Ok(());
        }
        self.client.commit(&changes)?;
        for (key, commit) in &changes {
            let commit = Some(commit.clone());
            let assigned = self.assigned.get_mut(key);
            if let Some(assigned) = assigned.filter(|it| !it.may_be_committed.contains(&commit)) {
                assigned.may_be_committed.push(commit);
            }
        }
        (self.commits.sent, self.commits.sent_at) = (Some(changes), Instant::now());
        Ok(())
    }

    /// Takes the answer to the request under way, if it comes within `wait`.
    pub(super) async fn collect_commit(&mut self, wait: Duration) -> Result<(), RDKafkaErrorCode> {
        if !self.commits.awaits_answer() {
            return Ok(());
        }
        let Some(CommitAnswer { whole, refused }) = self.client.commit_answer(wait).await else {
            return Ok(());
        };
        let mut result = whole;
        for (key, commit) in self.commits.sent.take().unwrap_or_default() {
            let error = refused.get(&key).copied().or(whole.err());
            if error == Some(RDKafkaErrorCode::OffsetMetadataTooLarge) {
                // The broker's limit is not the default. Find it by halves.
                self.commits.max_metadata_bytes = self
                    .commits
                    .max_metadata_bytes
                    .min(commit.metadata.len() / 2);
                self.commits.next_due = Instant::now();
            }
            if let Some(assigned) = self.assigned.get_mut(&key) {
                if error.is_none() {
                    // One partition that is always refused must not stop the others.
                    self.commits.settled_at = self.commits.sent_at;
                    assigned.may_be_committed = vec![Some(commit.clone())];
                    assigned.overflow.note_committed(&commit);
                }
                // A commit that timed out may have landed, so after an error nothing is known.
                assigned.committed = error.is_none().then_some(commit);
            }
            result = result.and(error.map_or(Ok(()), Err));
        }
        match result {
            Ok(()) => self.run.metrics.accepted_commits.increment(1),
            Err(_) => self.run.metrics.refused_commits.increment(1),
        }
        result
    }
}
