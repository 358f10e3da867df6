//! Accepting connections, up to a limit, and serving each.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::bodies::{self, MAX_LARGE_BODIES};
use crate::waits::{
    Connection, READ_TIMEOUT, Reminder, Waits, close_longest_waiting, close_overdue,
};

/// For taking an answer and sending the next head. HTTP clients' pools give up sooner, so they
/// never send a call into a connection that is being closed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long requests in progress get to finish at shutdown. A held call never would.
const GRACE: Duration = Duration::from_secs(1);

async fn serve_connection(
    connection: Connection,
    mut stream: TcpStream,
    routes: Router,
    large_bodies: Arc<Semaphore>,
    stop: CancellationToken,
) {
    // Without this, a small answer can wait 40 ms for an ACK. Failing to set it costs only that.
    _ = stream.set_nodelay(true);
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|request: Request<Incoming>| {
        let (connection, large_bodies) = (connection.clone(), Arc::clone(&large_bodies));
        connection.stop_waiting();
        let bounded = |body| bodies::bounded(Body::new(body), connection.clone(), large_bodies);
        let response = routes.call(request.map(bounded));
        async move {
            let response = response.await;
            connection.wait_at_most(IDLE_TIMEOUT);
            response
        }
    });
    let until_stopped = async {
        {
            let http = http1::Builder::new().serve_connection(TokioIo::new(&mut stream), service);
            let mut http = pin!(http);
            if stop.run_until_cancelled(http.as_mut()).await.is_none() {
                http.as_mut().graceful_shutdown();
                _ = http.await;
            }
        }
        // Closing with a body unread resets the connection, and the client would miss the refusal.
        connection.wait_at_most(READ_TIMEOUT);
        _ = stream.shutdown().await;
        (stop.run_until_cancelled(copy(&mut stream, &mut sink()))).await;
    };
    connection.close.run_until_cancelled(until_stopped).await;
    connection.stop_waiting();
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
            let connection = Connection::new(&waits);
            connection.wait_at_most(READ_TIMEOUT);
            let large_bodies = Arc::clone(&large_bodies);
            let served = serve_connection(
                connection,
                stream,
                routes.clone(),
                large_bodies,
                stop.clone(),
            );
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
