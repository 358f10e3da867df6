//! A partition that is assigned starts from its committed progress, and waits until that is known.

use std::time::Duration;

use tokio::sync::oneshot::{Receiver, error::TryRecvError};
use tokio::time::Instant;
use tracing::warn;

use super::progress_topic::{Overflow, Snapshot};
use super::{Assigned, Poller, names};
use crate::client::{Client, TopicPartition, Unreadable};
use crate::engine::{Checkpoint, Commit};
use crate::telemetry::LogLimit;

/// How long one question may block the poller, and how long it pauses after one that failed.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const WARN_EVERY: Duration = Duration::from_secs(30);

type Answer = Receiver<Result<String, Unreadable>>;

/// What a partition that has not started waits for.
#[derive(Default)]
pub(super) struct Awaited {
    /// The commit, once that is known, and the snapshot that it points to.
    snapshot: Option<(Commit, Snapshot, Answer)>,
}

/// What this member had finished of a partition that it gave up. Its last commit may say less.
pub(super) struct Remembered {
    checkpoint: Checkpoint,
    /// It counts only if the broker has one of these: any other is a reset, or another owner's.
    commits: Vec<Option<Commit>>,
}

pub(super) struct Lookups {
    next: Instant,
    log: LogLimit,
}

impl Lookups {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next: now,
            log: LogLimit::new(WARN_EVERY),
        }
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) fn remember(&mut self, partitions: &[TopicPartition]) {
        let progress = self.shared.engine().progress(Instant::now());
        for key in partitions {
            if let Some(assigned) = self.assigned.get_mut(key)
                && let Some(progress) = progress.get(&assigned.id)
            {
                // Only as a finished range is it checked against a log that was written anew.
                let checkpoint = progress.whole();
                let remembered = Remembered {
                    checkpoint: checkpoint
                        .seen_from(assigned.began_at.unwrap_or(checkpoint.offset)),
                    commits: std::mem::take(&mut assigned.may_be_committed),
                };
                self.remembered.insert(key.clone(), remembered);
            }
        }
    }

    /// Starts the partitions whose progress can be read by now. Returns those that have no commit.
    pub(super) async fn inherit(&mut self, is_new_assignment: bool) -> Vec<TopicPartition> {
        let awaited = self
            .assigned
            .iter()
            .filter_map(|(key, it)| Some((key, it.awaited.as_ref()?)));
        let (unknown, pointed): (Vec<_>, Vec<_>) =
            awaited.partition(|(_, it)| it.snapshot.is_none());
        let [mut unknown, pointed]: [Vec<TopicPartition>; 2] =
            [unknown, pointed].map(|list| list.into_iter().map(|(key, _)| key.clone()).collect());
        for key in pointed {
            self.collect_snapshot(&key).await;
        }
        if unknown.is_empty() || (Instant::now() < self.lookups.next && !is_new_assignment) {
            return Vec::new();
        }

        let commits = match self.client.committed(&unknown, self.lookup_timeout()).await {
            Ok(commits) => commits,
            Err(error) => {
                self.keep_waiting(&unknown, &error.to_string());
                return Vec::new();
            }
        };
        for (key, offset, metadata) in commits {
            unknown.retain(|other| *other != key);
            let metadata = String::from_utf8_lossy(&metadata).into_owned();
            self.read_commit(&key, Commit { offset, metadata }).await;
        }
        for key in &unknown {
            let checkpoint = self.recall(key, None);
            self.start(key, None, checkpoint, None).await;
        }
        unknown
    }

    fn lookup_timeout(&self) -> Duration {
        LOOKUP_TIMEOUT.min(self.run.group.max_poll_interval / 4)
    }

    fn keep_waiting(&mut self, partitions: &[TopicPartition], error: &str) {
        let now = Instant::now();
        self.lookups.next = now + RETRY_PAUSE;
        if self.lookups.log.admit(now).is_some() {
            warn!(
                event = "progress_awaited",
                partitions = names(partitions),
                error,
                "the committed progress is out of reach: these partitions wait for it"
            );
        }
    }

    fn recall(&self, key: &TopicPartition, commit: Option<&Commit>) -> Option<Checkpoint> {
        let Remembered {
            checkpoint,
            commits,
        } = self.remembered.get(key)?;
        let is_ours = commits.iter().any(|ours| ours.as_ref() == commit);
        is_ours.then(|| checkpoint.seen_from(commit.map_or(checkpoint.offset, |it| it.offset)))
    }

    async fn read_commit(&mut self, key: &TopicPartition, commit: Commit) -> Option<()> {
        let checkpoint = self.recall(key, Some(&commit));
        let mut snapshot = Snapshot::of(&commit);
        if let Some(snapshot) = snapshot.take_if(|_| checkpoint.is_none()) {
            let name = snapshot.key(&self.run.group.id, key);
            let answer = self.client.read_progress(snapshot.place.clone(), name);
            self.assigned.get_mut(key)?.awaited.as_mut()?.snapshot =
                Some((commit, snapshot, answer));
            return Some(());
        }
        let checkpoint =
            checkpoint.or_else(|| Checkpoint::decode(commit.offset, commit.metadata.as_bytes()));
        let checkpoint = checkpoint.unwrap_or_else(|| {
            ignore(
                key,
                &commit,
                "its metadata is not ours, or not for its offset",
            )
        });
        self.start(key, Some(commit), Some(checkpoint), snapshot)
            .await
    }

    async fn collect_snapshot(&mut self, key: &TopicPartition) -> Option<()> {
        let awaited = self.assigned.get_mut(key)?.awaited.as_mut()?;
        let text = match awaited.snapshot.as_mut()?.2.try_recv() {
            Err(TryRecvError::Empty) => return None,
            answer => answer
                .unwrap_or_else(|_| Err(Unreadable::OutOfReach("its reader has ended".into()))),
        };
        let (commit, snapshot, _) = awaited.snapshot.take()?;
        let checkpoint = match text {
            Err(Unreadable::OutOfReach(error)) => {
                self.keep_waiting(std::slice::from_ref(key), &error);
                return None;
            }
            Err(Unreadable::Gone(cause)) => Err(cause),
            Ok(text) => (Checkpoint::of_text(&text).filter(|_| snapshot.has_text(&text)))
                .ok_or_else(|| format!("what it points to in {} is corrupt", snapshot.place.topic)),
        };
        let snapshot = checkpoint.is_ok().then_some(snapshot);
        let checkpoint = checkpoint.map_or_else(
            |cause| ignore(key, &commit, &cause),
            |it| it.seen_from(commit.offset),
        );
        self.start(key, Some(commit), Some(checkpoint), snapshot)
            .await
    }

    async fn start(
        &mut self,
        key: &TopicPartition,
        commit: Option<Commit>,
        checkpoint: Option<Checkpoint>,
        snapshot: Option<Snapshot>,
    ) -> Option<()> {
        // A stuck key can hold the commit until retention passes it. The reader would then
        // reset the offset to the end, and so skip the other keys' backlog too.
        let may_be_stuck = commit.as_ref().is_some_and(|it| !it.metadata.is_empty())
            || checkpoint
                .as_ref()
                .is_some_and(|it| !it.finished.is_empty());
        let log_start = match may_be_stuck && self.run.group.resets_to_latest {
            true => self.query_log_start(key).await?,
            false => 0,
        };

        self.remembered.remove(key);
        let offset = checkpoint.as_ref().map(|it| it.offset);
        let saved = checkpoint.as_ref().map_or(0, Checkpoint::all_finished);
        let assigned: &mut Assigned = self.track(key, checkpoint);
        assigned.began_at = offset.filter(|_| commit.is_none());
        (assigned.may_be_committed, assigned.committed) = (vec![commit.clone()], commit);
        assigned.overflow = Overflow::new(snapshot, saved);
        let expired = offset
            .map(|offset| offset..log_start)
            .filter(|it| !it.is_empty());
        if let Some(expired) = expired {
            let id = assigned.id;
            self.shared.engine().pass_expired(id, log_start);
            self.report_expired(key, expired);
        }
        Some(())
    }

    /// After one failure the other partitions wait too, so that the poller is not held for long.
    async fn query_log_start(&mut self, key: &TopicPartition) -> Option<i64> {
        if Instant::now() < self.lookups.next {
            return None;
        }
        let start = self
            .client
            .query_log_start(key, self.lookup_timeout())
            .await;
        (start.map_err(|error| self.keep_waiting(std::slice::from_ref(key), &error.to_string())))
            .ok()
    }
}

fn ignore(key: &TopicPartition, commit: &Commit, cause: &str) -> Checkpoint {
    if !commit.metadata.is_empty() {
        warn!(
            event = "metadata_ignored",
            partitions = names([key]),
            offset = commit.offset,
            "starting at the committed offset, and repeating what was finished beyond it: {cause}"
        );
    }
    Checkpoint::at(commit.offset)
}
