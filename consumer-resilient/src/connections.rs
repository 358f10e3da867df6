//! The connections to the service: how long one is used, and who is to blame when it dies.
//!
//! An HTTP client's own pool has no age limit, and does not say whether a connection was reused.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use common::kafka::lock;
use common::service::{CallError, Endpoint};
use hyper::header::HeaderMap;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use crate::batch::Results;
use crate::connection::{Connection, Target};
use crate::payload::Payload;

/// A TCP balancer or DNS can give a new replica only new connections. Each gets an age limit of its
/// own, so that they are not all opened again at once.
const AGE_LIMIT: Range<Duration> = Duration::from_secs(30)..Duration::from_secs(60);

pub(crate) struct Connections {
    target: Target,
    /// Those that have had an answer, and are in no call, each with the time when it expires. They
    /// take turns, so that each has its share.
    idle: Mutex<VecDeque<(Connection, Instant)>>,
}

impl Connections {
    pub(crate) fn new(target: Target) -> Self {
        let idle = Mutex::default();
        Self { target, idle }
    }

    /// A server may close an idle connection just as it is used again. That says nothing of the
    /// record or of the service, so the call goes once more, on a new connection.
    pub(crate) async fn call(
        &self,
        endpoint: &Endpoint,
        headers: impl Fn() -> HeaderMap,
        payload: Payload<'_>,
    ) -> Result<Results, CallError> {
        let mut reused = self.take();
        loop {
            let (is_reused, deadline) = (reused.is_some(), Instant::now() + endpoint.timeout);
            let (mut connection, expires_at) = match reused.take() {
                Some(reused) => reused,
                None => (
                    Box::pin(Connection::open(&self.target, endpoint)).await?,
                    Instant::now() + rand::random_range(AGE_LIMIT),
                ),
            };
            let mut headers = headers();
            let body = payload.body(&mut headers);
            let response = timeout_at(deadline, connection.send(self.target.post(headers, body)));
            let response = match response.await.map_err(|_| endpoint.timed_out(true))? {
                Err(CallError::Disconnected(error)) if is_reused => {
                    debug!(
                        event = "connection_stale",
                        error, "a reused connection died before any answer: calling on a new one"
                    );
                    continue;
                }
                response => response?,
            };
            let results = payload.read_results(response, deadline).await;
            if connection.is_free().await {
                lock(&self.idle).push_back((connection, expires_at));
            }
            return results;
        }
    }

    fn take(&self) -> Option<(Connection, Instant)> {
        let (mut idle, now) = (lock(&self.idle), Instant::now());
        std::iter::from_fn(|| idle.pop_front())
            .find(|(connection, expires_at)| now < *expires_at && !connection.is_closed())
    }
}
