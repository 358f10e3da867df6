//! Assigns and revokes, and the last commit that is left for the next owner.

use std::collections::BTreeSet;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{info, warn};

use super::inherit::Awaited;
use super::{BUSY_POLL, COMMIT_GRACE, Poller, names};
use crate::client::{Client, Rebalance, TopicPartition};
use crate::engine::Active;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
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
        // It connects while the commits are looked up.
        if self.frontier.is_none() {
            self.open_frontier();
        }
        let deadline = Instant::now() + self.run.group.max_poll_interval / 4;
        self.check_topics_now(partitions, deadline).await;
        for key in partitions {
            self.track(key, None).awaited = Some(Awaited::default());
        }
        let without_commit = names(&self.inherit(true).await);
        self.run.metrics.assigned.increment(1);

        // The broker deletes an idle group's offsets, which then look like those of a new group.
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

    async fn revoke(&mut self, partitions: &[TopicPartition], is_shutdown: bool) {
        let deadlines = self.deadlines();
        self.drain(partitions, deadlines.drain).await;
        if !self.is_lost() {
            // Offsets of a topic that has gone must not be committed for its successor.
            let halfway = Instant::now() + (deadlines.commit - Instant::now()) / 2;
            self.check_topics_now(&[], halfway).await;
            let result = self
                .commit_last(partitions, deadlines.commit, is_shutdown)
                .await;
            if let Err(error) = result {
                warn!(
                    event = "commit_refused",
                    partitions = names(partitions),
                    error,
                    "the last commit failed: another owner will repeat what was finished since the last commit"
                );
            }
        }
        if self.is_lost() {
            self.run.metrics.lost.increment(1);
            warn!(
                event = "assignment_lost",
                partitions = names(partitions),
                "the group has moved on without this consumer: committing nothing, so another owner will repeat what was finished since the last commit"
            );
        } else {
            self.run.metrics.revoked.increment(1);
            info!(
                event = "revoked",
                partitions = names(partitions),
                "partitions revoked"
            );
        }
        if !is_shutdown {
            self.remember(partitions);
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
        // Which records count as stuck changes with the time, and is no progress worth waiting for.
        let began = Instant::now();
        let mut next_try = began;
        (self
            .assigned
            .iter_mut()
            .filter(|(key, _)| partitions.contains(key)))
        .for_each(|(_, it)| it.overflow.hurry());
        loop {
            (self.assigned.values_mut()).for_each(|it| _ = it.overflow.collect());
            let mut result = self.collect_commit(BUSY_POLL).await;
            if !self.commits.awaits_answer() && result.is_ok() && Instant::now() >= next_try {
                let mut changes = self.uncommitted(began, false);
                changes.retain(|key, _| partitions.contains(key));
                let is_being_saved = |key| {
                    self.assigned
                        .get(key)
                        .is_some_and(|it| it.overflow.is_being_saved())
                };
                if changes.is_empty() && !partitions.iter().any(is_being_saved) {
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
}
