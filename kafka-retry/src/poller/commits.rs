//! Commits, one at a time so that none overtakes another, and without blocking the poll.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::Poller;
use super::pace::{Mark, Pace};
use crate::client::{Client, CommitAnswer, CommitSet, TopicPartition};
use crate::shared::Run;
use crate::telemetry::LogLimit;

/// The default of the broker's `offset.metadata.max.bytes`.
const MAX_METADATA_BYTES: usize = 4096;
/// A busy member's calls may wait for a commit for a moment. Only a longer wait is news.
const WARN_AFTER: Duration = Duration::from_secs(2);

pub(super) struct Commits {
    /// The request that awaits its answer.
    sent: Option<CommitSet>,
    pub(super) pace: Pace,
    is_overdue: bool,
    has_warned: bool,
    pub(super) max_metadata_bytes: usize,
    log: LogLimit,
}

impl Commits {
    pub(super) fn new(now: Instant, run: &Run) -> Self {
        Self {
            sent: None,
            pace: Pace::new(now, run.settings.commit_interval, run.group.session_timeout),
            is_overdue: false,
            has_warned: false,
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
                self.commits.pace.hurry(now);
                // The last snapshot is no use if its topic has gone.
                if assigned.overflow.lacks_topic() && assigned.overflow.topic().is_some() {
                    self.topics.next_check = now;
                }
            }
        }
        let ended = self.shared.engine().ended_jobs();
        let mark = Mark {
            at: Instant::now(),
            ended,
        };
        // With `group.protocol=consumer` the broker would accept a commit even from a lost member.
        if self.commits.pace.is_due(mark)
            && !self.commits.awaits_answer()
            && !self.client.is_assignment_lost()
        {
            // A partition that is always refused must not be the only one that is sent.
            let changes = self.uncommitted(now, self.commits.is_overdue);
            self.commits.pace.note_made(mark);
            if changes.is_empty() {
                self.commits.pace.settle(mark);
            }
            result = result.and(self.send_commit(changes));
        }
        self.hold_calls_if_overdue(mark);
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

    fn hold_calls_if_overdue(&mut self, now: Mark) {
        if self.assigned.values().all(|it| it.awaited.is_some()) {
            self.commits.pace.settle(now);
        }
        let overdue = self.commits.pace.overdue(now);
        let is_overdue = overdue.is_some();
        if std::mem::replace(&mut self.commits.is_overdue, is_overdue) != is_overdue {
            self.shared.engine().set_commit_overdue(is_overdue);
            self.shared.runner.wake();
        }
        let long = overdue.filter(|waited| *waited >= WARN_AFTER);
        match (
            std::mem::replace(&mut self.commits.has_warned, long.is_some()),
            long,
        ) {
            (false, Some(waited)) => warn!(
                event = "commits_overdue",
                "no commit has landed for {waited:.0?}: starting no calls until one does, since each might be repeated"
            ),
            (true, None) => info!(
                event = "commits_resumed",
                "nothing finished is left uncommitted: calls go on"
            ),
            _ => {}
        }
    }

    /// The progress of each partition of which the broker knows less, or something else.
    pub(super) fn uncommitted(&mut self, now: Instant, with_unchanged: bool) -> CommitSet {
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
        self.commits.sent = Some(changes);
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
                self.commits.pace.hurry(Instant::now());
            }
            if let Some(assigned) = self.assigned.get_mut(&key) {
                if error.is_none() {
                    // One partition that is always refused must not stop the others.
                    self.commits.pace.note_landed();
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
