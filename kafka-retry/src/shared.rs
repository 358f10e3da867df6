//! What the poller, the runner and the handles have in common.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use futures_util::task::AtomicWaker;
use tokio::time::Instant;

use crate::Error;
use crate::client::TopicPartition;
use crate::engine::Engine;
use crate::settings::{Group, Settings};
use crate::telemetry::Metrics;

/// All that one run of a consumer works with, but for Kafka and the handler.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) settings: Settings,
    pub(crate) group: Group,
    pub(crate) shared: Arc<Shared>,
    pub(crate) metrics: Metrics,
}

/// What the poller knows of the group.
#[derive(Clone, Default)]
pub(crate) struct Membership {
    pub(crate) is_member: bool,
    pub(crate) is_broker_in_reach: bool,
    pub(crate) missing_topics: Vec<String>,
    pub(crate) assignment: Vec<TopicPartition>,
    /// Whether the last join was refused for that.
    pub(crate) is_group_full: bool,
    pub(crate) backlog: u64,
    pub(crate) unsaved_records: u64,
    pub(crate) needs_progress_topic: bool,
}

pub(crate) struct Shared {
    /// Never held while a handler runs, so a handler that blocks cannot hold up the poll.
    engine: Mutex<Engine>,
    membership: Mutex<Membership>,
    stopped_at: OnceLock<Instant>,
    error: Mutex<Option<Error>>,
    pub(crate) runner: AtomicWaker,
}

impl Shared {
    pub(crate) fn new(engine: Engine) -> Self {
        Self {
            engine: Mutex::new(engine),
            membership: Mutex::default(),
            stopped_at: OnceLock::new(),
            error: Mutex::new(None),
            runner: AtomicWaker::new(),
        }
    }

    pub(crate) fn membership(&self) -> MutexGuard<'_, Membership> {
        lock(&self.membership)
    }

    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        lock(&self.engine)
    }

    /// Begins the shutdown, if it has not begun, and says when it did.
    pub(crate) fn stop(&self) -> Instant {
        self.engine().stop();
        *self.stopped_at.get_or_init(Instant::now)
    }

    /// Begins the shutdown, after which `run` returns the first such error.
    pub(crate) fn fail(&self, error: Error) {
        lock(&self.error).get_or_insert(error);
        self.stop();
        self.runner.wake();
    }

    pub(crate) fn take_error(&self) -> Option<Error> {
        lock(&self.error).take()
    }

    pub(crate) fn stopped_at(&self) -> Option<Instant> {
        self.stopped_at.get().copied()
    }
}

/// A panic on either side ends the run, and the other side still has to wind down.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
