//! Taking partitions over, and handing them on.

use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaResult, RDKafkaErrorCode};
use tracing::{info, warn};

use super::context::{Rebalance, list_of};
use super::{BUSY_POLL, COMMIT_GRACE, Poller, TopicPartition, names};
use crate::engine::Checkpoint;
use crate::native;
use crate::settings::{GiveUp, own_dead_letters};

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

impl Poller<'_> {
    pub(super) fn rebalance(&mut self, rebalance: &Rebalance) {
        // The cooperative protocols also deliver empty lists.
        if !rebalance.partitions.is_empty() {
            match rebalance.is_assign {
                true => self.take_over(&rebalance.partitions),
                false => self.hand_over(&rebalance.partitions, false),
            }
        }
        self.has_joined = true;
        self.realign();
        if let Err(error) = rebalance.acknowledge(self.client) {
            let unexpected = (
                RDKafkaErrorCode::Fail,
                format!("could not change the assignment: {error}"),
            );
            let (code, reason) = self.client.client().fatal_error().unwrap_or(unexpected);
            self.fail(code, reason);
        }
    }

    pub(super) fn shut_down(&mut self) {
        let partitions: Vec<TopicPartition> = self.assigned.keys().cloned().collect();
        if !partitions.is_empty() {
            self.hand_over(&partitions, true);
        }
    }

    fn take_over(&mut self, partitions: &[TopicPartition]) {
        if let GiveUp::DeadLetter(topic) = &self.settings.policy.give_up
            && partitions.iter().any(|key| key.0 == *topic)
        {
            // Only a pattern gets this far.
            return self.shared.fail(own_dead_letters(topic));
        }
        let deadline = Instant::now() + LOOKUP_LIMIT.min(self.max_poll_interval / 4);
        self.check_topics_now(partitions, deadline);
        for key in partitions {
            self.track(key, None);
            self.inbox.forward(&key.0, key.1);
        }
        while let Err(error) = self.inherit(partitions, deadline) {
            if Instant::now() >= deadline || self.shared.stopped_at().is_some() {
                warn!(
                    event = "metadata_ignored",
                    partitions = names(partitions),
                    %error,
                    "could not read the last commit: records finished beyond it will be \
                     repeated"
                );
                break;
            }
            self.fetch(RETRY_PAUSE);
        }
        self.shared.metrics.assigned.increment(1);
        info!(
            event = "assigned",
            partitions = names(partitions),
            "partitions assigned"
        );
    }

    /// Reads the last owner's commits. The client reads them again for itself, and later, so it
    /// cannot start before these offsets unless the log has jumped back.
    fn inherit(&mut self, partitions: &[TopicPartition], deadline: Instant) -> KafkaResult<()> {
        let timeout = LOOKUP_TIMEOUT.min(deadline.saturating_duration_since(Instant::now()));
        let list = self
            .client
            .committed_offsets(list_of(partitions), timeout)?;
        for (element, metadata) in list.elements().iter().zip(native::metadata(&list)) {
            element.error()?;
            let Offset::Offset(offset) = element.offset() else {
                continue;
            };
            let key: TopicPartition = (element.topic().to_owned(), element.partition());
            let checkpoint = Checkpoint::decode(offset, metadata).unwrap_or_else(|| {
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
            let committed = checkpoint.encode(metadata.len());
            self.track(&key, Some(checkpoint)).committed = Some(committed);
        }
        Ok(())
    }

    fn hand_over(&mut self, partitions: &[TopicPartition], is_shutdown: bool) {
        let deadlines = self.deadlines();
        self.drain(partitions, deadlines.drain);
        if !self.is_lost() {
            // Offsets of a topic that has gone must not be committed for its successor.
            let halfway =
                Instant::now() + deadlines.commit.saturating_duration_since(Instant::now()) / 2;
            self.check_topics_now(&[], halfway);
            if let Err(error) = self.commit_last(partitions, deadlines.commit, is_shutdown) {
                warn!(
                    event = "commit_refused",
                    partitions = names(partitions),
                    error,
                    "the hand-over commit failed: the next owner will repeat what was finished since the last commit"
                );
            }
        }
        if self.is_lost() {
            self.shared.metrics.lost.increment(1);
            warn!(
                event = "assignment_lost",
                partitions = names(partitions),
                "the group has moved on without this consumer: committing nothing, so the next owner will repeat what was finished since the last commit"
            );
        } else {
            self.shared.metrics.revoked.increment(1);
            info!(
                event = "revoked",
                partitions = names(partitions),
                "partitions handed over"
            );
        }
        for key in partitions {
            self.forget(key);
        }
    }

    fn is_lost(&self) -> bool {
        self.client.assignment_lost() || self.client.client().fatal_error().is_some()
    }

    /// The group waits a poll interval for a member that hands over. Half of it is ours.
    fn deadlines(&self) -> Deadlines {
        let began = self.shared.stopped_at().unwrap_or_else(Instant::now);
        let whole = (self.settings.drain_timeout + COMMIT_GRACE).min(self.max_poll_interval / 2);
        let drain = self
            .settings
            .drain_timeout
            .min(self.max_poll_interval * 3 / 8);
        Deadlines {
            drain: began + drain,
            commit: began + whole,
        }
    }

    fn drain(&mut self, partitions: &[TopicPartition], deadline: Instant) {
        loop {
            let mut engine = self.shared.engine();
            let mut unfinished = 0;
            for assigned in partitions.iter().filter_map(|key| self.assigned.get(key)) {
                engine.drain(assigned.id);
                unfinished += engine.active(assigned.id);
            }
            drop(engine);
            if unfinished == 0 || self.is_lost() {
                return;
            }
            if Instant::now() >= deadline {
                warn!(
                    event = "drain_timed_out",
                    partitions = names(partitions),
                    unfinished,
                    "calls were still running at the drain's deadline: the next owner will repeat them"
                );
                return;
            }
            self.fetch(BUSY_POLL);
            // For the partitions that stay.
            self.commit_if_due(Instant::now());
        }
    }

    /// Commits until the broker holds the partitions' progress, or there is no hope or time left.
    fn commit_last(
        &mut self,
        partitions: &[TopicPartition],
        deadline: Instant,
        is_shutdown: bool,
    ) -> Result<(), String> {
        let mut last_error: Option<RDKafkaErrorCode> = None;
        let mut tries_during_rebalance = 0;
        let mut next_try = Instant::now();
        loop {
            let mut result = self.collect_commit(BUSY_POLL);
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
            });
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
