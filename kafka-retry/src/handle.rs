//! Steers and watches a consumer from outside its handler.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::shared::Shared;

/// Pauses a [`Consumer`](crate::Consumer) and tells its state. Clones all mean the same one.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Shared>);

/// A consumer's state at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct State {
    /// Whether it is in its group, with partitions or without.
    pub is_member: bool,
    /// Whether a broker answered the last check. Checks are 3 s apart, and time out after 5 s.
    pub is_broker_in_reach: bool,
    /// Of the topics that it reads, those that did not exist at the last check.
    pub missing_topics: Vec<String>,
    /// Its topics and partitions, sorted.
    pub assignment: Vec<(String, i32)>,
    /// Whether [`Handle::pause`] holds.
    pub is_paused: bool,
    /// Whether the circuit breaker is open.
    pub is_breaker_open: bool,
    /// The records of its partitions that are unread or untried. Unlike the group's lag, this
    /// leaves out what is finished behind a stuck record, and so suits an autoscaler.
    pub backlog: u64,
    /// How many finished records a restart would repeat at most, for want of a
    /// [progress topic](crate::Builder::progress_topic).
    pub unsaved_records: u64,
    /// Whether there is progress for that topic, and it is not named or cannot be written.
    pub needs_progress_topic: bool,
    /// Of the records that are not finished, the one that was fetched first.
    pub oldest_unfinished: Option<Unfinished>,
}

/// A record that is not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Its topic.
    pub topic: String,
    /// Its partition.
    pub partition: i32,
    /// Its offset.
    pub offset: i64,
    /// The time since it was fetched.
    pub waited: Duration,
}

impl Handle {
    /// Starts no more calls. Those that are running finish, and the consumer keeps its partitions.
    pub fn pause(&self) {
        self.0.engine().set_paused(true);
    }

    /// Goes on after a pause.
    pub fn resume(&self) {
        self.0.engine().set_paused(false);
        self.0.runner.wake();
    }

    /// The state now. It asks no broker, and so suits a readiness probe.
    pub fn state(&self) -> State {
        let membership = self.0.membership().clone();
        let engine = self.0.engine();
        State {
            is_member: membership.is_member,
            is_broker_in_reach: membership.is_broker_in_reach,
            missing_topics: membership.missing_topics,
            assignment: membership.assignment,
            backlog: membership.backlog,
            unsaved_records: membership.unsaved_records,
            needs_progress_topic: membership.needs_progress_topic,
            is_paused: engine.is_paused(),
            is_breaker_open: engine.is_breaker_open(),
            oldest_unfinished: engine.oldest_unfinished().map(|record| Unfinished {
                topic: record.topic().to_owned(),
                partition: record.partition(),
                offset: record.offset(),
                waited: record.fetched_at().elapsed(),
            }),
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
