//! The connections whose client keeps the server waiting: each has a deadline, and may be closed for room.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, interval};
use tokio_util::sync::CancellationToken;
use tracing::warn;

/// For a new connection's first request head, and again for each body.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// A connection on which it is the client's turn.
pub(super) struct Wait {
    since: Instant,
    limit: Duration,
    close: CancellationToken,
}

pub(super) type Waits = Arc<Mutex<HashMap<u64, Wait>>>;

fn lock(waits: &Waits) -> MutexGuard<'_, HashMap<u64, Wait>> {
    waits.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets a warning through, and holds its repeats back for [`REMINDER_INTERVAL`].
#[derive(Default)]
pub(super) struct Reminder(Option<Instant>);

impl Reminder {
    pub(super) fn is_due(&mut self) -> bool {
        self.0.take_if(|at| at.elapsed() >= REMINDER_INTERVAL);
        let is_due = self.0.is_none();
        self.0.get_or_insert_with(Instant::now);
        is_due
    }
}

#[derive(Clone)]
pub(super) struct Connection {
    id: u64,
    waits: Waits,
    pub(super) close: CancellationToken,
}

impl Connection {
    pub(super) fn new(waits: &Waits) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, waits) = (NEXT_ID.fetch_add(1, Relaxed), Arc::clone(waits));
        let close = CancellationToken::new();
        Self { id, waits, close }
    }

    /// Closes the connection unless [`Self::stop_waiting`] comes within `limit`.
    pub(super) fn wait_at_most(&self, limit: Duration) {
        let (since, close) = (Instant::now(), self.close.clone());
        let wait = Wait {
            since,
            limit,
            close,
        };
        lock(&self.waits).insert(self.id, wait);
    }

    pub(super) fn stop_waiting(&self) {
        lock(&self.waits).remove(&self.id);
    }
}

pub(super) async fn close_overdue(waits: &Waits) {
    let (mut ticks, mut reminder) = (interval(READ_TIMEOUT / 20), Reminder::default());
    loop {
        ticks.tick().await;
        let mut slow = 0;
        for (_, wait) in lock(waits).extract_if(|_, wait| wait.since.elapsed() >= wait.limit) {
            wait.close.cancel();
            slow += usize::from(wait.limit == READ_TIMEOUT);
        }
        // One alone is a browser's spare connection.
        if slow > 1 && reminder.is_due() {
            warn!(
                event = "slow_clients",
                "closed {slow} connections that sent no whole request within {READ_TIMEOUT:?}"
            );
        }
    }
}

/// Says whether there was one.
pub(super) fn close_longest_waiting(waits: &Waits) -> bool {
    let mut waits = lock(waits);
    let open = waits.iter().filter(|(_, wait)| !wait.close.is_cancelled());
    let longest = open.min_by_key(|(_, wait)| wait.since);
    let longest = longest.map(|(id, _)| *id).and_then(|id| waits.remove(&id));
    longest.map(|wait| wait.close.cancel()).is_some()
}
