//! Assigns and revokes: what is inherited from the last owner, and left for the next.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{BUSY_POLL, COMMIT_GRACE, Flow, Poller, names};
use crate::client::{Client, ClientResult, Rebalance, TopicPartition};
use crate::engine::{Active, Checkpoint, Commit};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long to try to read what the last owner committed, and how long to wait for one answer.
const LOOKUP_LIMIT: Duration = Duration::from_secs(10);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a revoke's commit is tried while the broker answers that it is rebalancing. If that
/// does not pass at once, the rebalance is waiting for us.
const TRIES_DURING_REBALANCE: u32 = 5;

struct Deadlines {
    drain: Instant,
    commit: Instant,
}

impl<C: Client> Poller<'_, C> {
    pub(super) async fn rebalance(&mut self, rebalance: &Rebalance) {
        // The cooperative protocols also deliver empty lists.
        if !rebalance.partitions.is_empty() {
            match rebalance.is_assign {
                true => self.assign(&rebalance.partitions).await,
                false => self.revoke(&rebalance.partitions, false).await,
            }
        }
        self.has_joined = true;
        let (is_lost, mut membership) = (self.is_lost(), self.shared.membership());
        membership.is_member = rebalance.is_assign || !is_lost;
        membership.is_group_full = false;
        membership.assignment = self.assigned.keys().cloned().collect();
        drop(membership);
        self.realign();
        if let Err(error) = self.client.acknowledge(rebalance) {
            let unexpected = (
                RDKafkaErrorCode::Fail,
                format!("could not change the assignment: {error}"),
            );
            let (code, reason) = self.client.fatal_error().unwrap_or(unexpected);
            self.fail(code, reason);
        }
    }

    pub(super) fn notice_silent_join(&mut self) {
        let is_member = self.shared.membership().is_member;
        if !is_member && !self.is_lost() && self.client.has_generation() {
            (self.has_joined, self.shared.membership().is_member) = (true, true);
        }
    }

    pub(super) async fn shut_down(&mut self) {
        let partitions: Vec<TopicPartition> = self.assigned.keys().cloned().collect();
        if !partitions.is_empty() {
            self.revoke(&partitions, true).await;
        }
    }

    async fn assign(&mut self, partitions: &[TopicPartition]) {
        let topics = self.assigned.keys().chain(partitions);
        let topics: BTreeSet<&str> = topics.map(|key| key.0.as_str()).collect();
        if let Err(error) = (self.run.settings).validate_dead_letter_topics(topics.iter().copied())
        {
            return self.shared.fail(error);
        }
        let deadline = Instant::now() + LOOKUP_LIMIT.min(self.run.group.max_poll_interval / 4);
        self.check_topics_now(partitions, deadline).await;
        for key in partitions {
            self.track(key, None);
        }
        let mut is_inherited = true;
        while let Err(error) = self.inherit(partitions, deadline).await {
            if Instant::now() >= deadline || self.shared.stopped_at().is_some() {
                warn!(
                    event = "metadata_ignored",
                    partitions = names(partitions),
                    %error,
                    "could not read the last commit: records finished beyond it will be \
                     repeated"
                );
                is_inherited = false;
                break;
            }
            self.fetch(RETRY_PAUSE).await;
        }
        self.last_assigned = Instant::now();
        self.run.metrics.assigned.increment(1);
        self.log_assigned(partitions, is_inherited);
    }

    /// The broker deletes an idle group's offsets, which then look like those of a new group.
    fn log_assigned(&self, partitions: &[TopicPartition], is_inherited: bool) {
        let has_no_commit = |key: &&TopicPartition| {
            is_inherited && (self.assigned.get(*key)).is_some_and(|it| it.committed.is_none())
        };
        let without_commit = names(partitions.iter().filter(has_no_commit));
        let event = "assigned";
        let partitions = names(partitions);
        if without_commit.is_empty() {
            return info!(event, partitions, "partitions assigned");
        }
        info!(
            event,
            partitions,
            without_commit,
            "partitions assigned; auto.offset.reset={} applies to those without a commit, as in \
             a new group or after its offsets have expired",
            self.run.group.reset_policy
        );
    }

    /// Reads the last owner's commits. The client reads them again for itself, and later, so it
    /// cannot start before these offsets unless the log has jumped back.
    async fn inherit(
        &mut self,
        partitions: &[TopicPartition],
        deadline: Instant,
    ) -> ClientResult<()> {
        let timeout = || LOOKUP_TIMEOUT.min(deadline - Instant::now());
        for (key, offset, metadata) in self.client.committed(partitions, timeout()).await? {
            let checkpoint = Checkpoint::decode(offset, &metadata).unwrap_or_else(|| {
                if !metadata.is_empty() {
                    warn!(
                        event = "metadata_ignored",
                        partitions = names([&key]),
                        offset,
                        "the last commit's metadata is not ours, or not for its offset: starting \
                         at that offset"
                    );
                }
                Checkpoint::at(offset)
            });
            let may_be_stuck = !checkpoint.finished.is_empty();
            self.track(&key, Some(checkpoint)).committed = Some(Commit {
                offset,
                metadata: String::from_utf8_lossy(&metadata).into_owned(),
                truncated: false,
            });
            // A stuck key can hold the commit until retention passes it. The client would then
            // reset the offset to the end, and so skip the other keys' backlog too.
            if may_be_stuck
                && self.run.group.resets_to_latest
                && let Ok(start) = self.client.query_log_start(&key, timeout()).await
                && let Some(assigned) = self.assigned.get_mut(&key).filter(|_| start > offset)
            {
                assigned.flow = Flow::Seeking;
                self.shared.engine().advance(assigned.id, start);
                self.report_expired(&key, offset..start);
            }
        }
        Ok(())
    }

    async fn revoke(&mut self, partitions: &[TopicPartition], is_shutdown: bool) {
        let deadlines = self.deadlines();
        self.drain(partitions, deadlines.drain).await;
        if !self.is_lost() {
            // Offsets of a topic that has gone must not be committed for its successor.
            let halfway = Instant::now() + (deadlines.commit - Instant::now()) / 2;
            self.check_topics_now(&[], halfway).await;
            if let Err(error) = self
                .commit_last(partitions, deadlines.commit, is_shutdown)
                .await
            {
                warn!(
                    event = "commit_refused",
                    partitions = names(partitions),
                    error,
                    "the last commit failed: the next owner will repeat what was finished since the last commit"
                );
            }
        }
        if self.is_lost() {
            self.run.metrics.lost.increment(1);
            warn!(
                event = "assignment_lost",
                partitions = names(partitions),
                "the group has moved on without this consumer: committing nothing, so the next owner will repeat what was finished since the last commit"
            );
        } else {
            self.run.metrics.revoked.increment(1);
            info!(
                event = "revoked",
                partitions = names(partitions),
                "partitions revoked"
            );
        }
        for key in partitions {
            self.forget(key);
        }
    }

    fn is_lost(&self) -> bool {
        self.client.is_assignment_lost() || self.client.fatal_error().is_some()
    }

    /// The group waits a poll interval for a member that drains. Half of it is ours.
    fn deadlines(&self) -> Deadlines {
        let began = self.shared.stopped_at().unwrap_or_else(Instant::now);
        let whole = (self.run.settings.drain_timeout + COMMIT_GRACE)
            .min(self.run.group.max_poll_interval / 2);
        let drain = self
            .run
            .settings
            .drain_timeout
            .min(self.run.group.max_poll_interval * 3 / 8);
        Deadlines {
            drain: began + drain,
            commit: began + whole,
        }
    }

    async fn drain(&mut self, partitions: &[TopicPartition], deadline: Instant) {
        loop {
            let mut active = Active::default();
            for assigned in partitions.iter().filter_map(|key| self.assigned.get(key)) {
                active += self.shared.engine().drain(assigned.id);
            }
            if active == Active::default() || self.is_lost() {
                return;
            }
            if Instant::now() >= deadline {
                return warn!(
                    event = "drain_timed_out",
                    partitions = names(partitions),
                    unfinished = active.attempts + active.dead_letter_writes,
                    "at the drain's deadline {active}: the next owner will repeat those records"
                );
            }
            self.fetch(BUSY_POLL).await;
            // For the partitions that stay.
            self.commit_if_due(Instant::now()).await;
        }
    }

    /// Commits until the broker holds the partitions' progress, or there is no hope or time left.
    async fn commit_last(
        &mut self,
        partitions: &[TopicPartition],
        deadline: Instant,
        is_shutdown: bool,
    ) -> Result<(), String> {
        let mut last_error: Option<RDKafkaErrorCode> = None;
        let mut tries_during_rebalance = 0;
        let mut next_try = Instant::now();
        loop {
            let mut result = self.collect_commit(BUSY_POLL).await;
            if !self.commits.awaits_answer() && result.is_ok() && Instant::now() >= next_try {
                let mut changes = self.uncommitted();
                changes.retain(|key, _| partitions.contains(key));
                if changes.is_empty() {
                    self.log_truncated(partitions);
                    return Ok(());
                }
                if !self.is_lost() {
                    result = self.send_commit(changes);
                }
            }
            if let Err(error) = result {
                last_error = Some(error);
                next_try = Instant::now() + RETRY_PAUSE;
                tries_during_rebalance +=
                    u32::from(error == RDKafkaErrorCode::RebalanceInProgress && !is_shutdown);
            }
            if Instant::now() >= deadline
                || self.is_lost()
                || tries_during_rebalance >= TRIES_DURING_REBALANCE
            {
                return Err(
                    last_error.map_or("no answer from the broker".into(), |error| {
                        error.to_string()
                    }),
                );
            }
            self.fetch(if self.commits.awaits_answer() {
                Duration::ZERO
            } else {
                BUSY_POLL
            })
            .await;
        }
    }

    fn log_truncated(&self, partitions: &[TopicPartition]) {
        let committed = |key: &TopicPartition| self.assigned.get(key)?.committed.as_ref();
        let truncated = names(
            partitions
                .iter()
                .filter(|key| committed(key).is_some_and(|commit| commit.truncated)),
        );
        if !truncated.is_empty() {
            warn!(
                event = "metadata_truncated",
                partitions = truncated,
                "more was finished beyond the commit than its metadata can hold: the next owner will repeat some records"
            );
        }
    }
}
