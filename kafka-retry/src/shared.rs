//! What the polling thread and the runner have in common.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use futures_util::task::AtomicWaker;

use crate::Error;
use crate::engine::Engine;
use crate::telemetry::Metrics;

pub(crate) struct Shared {
    /// Never held while a handler runs, so a handler that blocks cannot hold up the poll.
    engine: Mutex<Engine>,
    stopped_at: OnceLock<Instant>,
    error: Mutex<Option<Error>>,
    pub(crate) runner: AtomicWaker,
    pub(crate) metrics: Metrics,
}

impl Shared {
    pub(crate) fn new(engine: Engine, metrics: Metrics) -> Self {
        Self {
            engine: Mutex::new(engine),
            stopped_at: OnceLock::new(),
            error: Mutex::new(None),
            runner: AtomicWaker::new(),
            metrics,
        }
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
