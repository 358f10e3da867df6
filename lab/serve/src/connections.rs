//! Accepting connections, and closing those whose client keeps the server waiting.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::bodies::{self, MAX_LARGE_BODIES};

/// For a new connection's first request head, and again for each body.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// For taking an answer and sending the next head. HTTP clients' pools give up sooner, so they
/// never send a call into a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long requests in progress get to finish at shutdown. A held call never would.
const GRACE: Duration = Duration::from_secs(1);
const REMINDER_INTERVAL: Duration = Duration::from_secs(30);

/// A connection on which it is the client's turn.
struct Wait {
    since: Instant,
    limit: Duration,
    close: CancellationToken,
}

type Waits = Arc<Mutex<HashMap<u64, Wait>>>;

fn lock(waits: &Waits) -> MutexGuard<'_, HashMap<u64, Wait>> {
    waits.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lets a warning through, and holds its repeats back for [`REMINDER_INTERVAL`].
#[derive(Default)]
struct Reminder(Option<Instant>);

impl Reminder {
    fn is_due(&mut self) -> bool {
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
    close: CancellationToken,
}

impl Connection {
    fn new(waits: &Waits, close: CancellationToken) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, waits) = (NEXT_ID.fetch_add(1, Relaxed), Arc::clone(waits));
        Self { id, waits, close }
    }

    /// The same connection with a deadline of its own, as a refused body outlives its request.
    fn for_body(&self) -> Self {
        Self::new(&self.waits, self.close.clone())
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

    async fn serve(
        self,
        stream: TcpStream,
        routes: Router,
        large_bodies: Arc<Semaphore>,
        stop: CancellationToken,
    ) {
        // Without this, a small answer can wait 40 ms for an ACK. Failing to set it costs only that.
        _ = stream.set_nodelay(true);
        let routes = TowerToHyperService::new(routes);
        let service = service_fn(|request: Request<Incoming>| {
            let (connection, large_bodies) = (self.clone(), Arc::clone(&large_bodies));
            connection.stop_waiting();
            let bounded = |body| bodies::bounded(Body::new(body), self.for_body(), large_bodies);
            let response = routes.call(request.map(bounded));
            async move {
                let response = response.await;
                connection.wait_at_most(IDLE_TIMEOUT);
                response
            }
        });
        let http = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        let mut http = pin!(http);
        let until_stopped = async {
            if stop.run_until_cancelled(http.as_mut()).await.is_none() {
                http.as_mut().graceful_shutdown();
                _ = http.await;
            }
        };
        self.close.run_until_cancelled(until_stopped).await;
        self.stop_waiting();
    }
}

async fn close_overdue(waits: &Waits) {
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
fn close_longest_waiting(waits: &Waits) -> bool {
    let mut waits = lock(waits);
    let open = waits.iter().filter(|(_, wait)| !wait.close.is_cancelled());
    let longest = open.min_by_key(|(_, wait)| wait.since);
    let longest = longest.map(|(id, _)| *id).and_then(|id| waits.remove(&id));
    longest.map(|wait| wait.close.cancel()).is_some()
}

/// Serves `routes` on at most `limit` connections at once, until `shutdown` completes.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    limit: u32,
    shutdown: impl Future<Output = ()>,
) {
    let (waits, stop) = (Waits::default(), CancellationToken::new());
    let room = Arc::new(Semaphore::new(limit as usize));
    let large_bodies = Arc::new(Semaphore::new(MAX_LARGE_BODIES));
    let accept = async {
        let mut reminder = Reminder::default();
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    if reminder.is_due() {
                        warn!(event = "accept_failed", %error, "cannot accept a connection");
                    }
                    // Other files than connections can use up the limit.
                    let has_made_room = error.kind() != ErrorKind::ConnectionAborted
                        && close_longest_waiting(&waits);
                    sleep(Duration::from_millis(if has_made_room { 1 } else { 50 })).await;
                    continue;
                }
            };
            if room.available_permits() == 0 {
                if reminder.is_due() {
                    warn!(
                        event = "connection_limit",
                        "{limit} connections are open, the most that this server and ulimit -n allow: \
                         closing the one that has waited longest, or the new one if all are at work"
                    );
                }
                if !close_longest_waiting(&waits) {
                    continue;
                }
            }
            let Ok(place) = Arc::clone(&room).acquire_owned().await else {
                break;
            };
            let connection = Connection::new(&waits, CancellationToken::new());
            connection.wait_at_most(READ_TIMEOUT);
            let large_bodies = Arc::clone(&large_bodies);
            let served = connection.serve(stream, routes.clone(), large_bodies, stop.clone());
            tokio::spawn(async move { (served.await, drop(place)) });
        }
    };
    tokio::select! {
        () = accept => {}
        () = close_overdue(&waits) => {}
        () = shutdown => {}
    }
    drop(listener);
    stop.cancel();
    _ = timeout(GRACE, room.acquire_many(limit)).await;
}
