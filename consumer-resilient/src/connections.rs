//! The connections to the service: which one a call gets, and who is to blame when it dies.
//!
//! An HTTP client's own pool has no age limit, and does not say whether a connection was reused.

use std::collections::VecDeque;
use std::sync::Mutex;

use common::kafka::lock;
use common::service::{CallError, Endpoint};
use hyper::header::HeaderMap;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

use crate::batch::Results;
use crate::connection::{Connection, Target};
use crate::payload::Payload;

pub(crate) struct Connections {
    target: Target,
    /// Those that have had an answer, and are in no call. They take turns, so that each has its share.
    idle: Mutex<VecDeque<Connection>>,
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
            let mut connection = match reused.take() {
                Some(reused) => reused,
                // Boxed, or it would make every call's future larger.
                None => Box::pin(Connection::open(&self.target, endpoint)).await?,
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
                lock(&self.idle).push_back(connection);
            }
            return results;
        }
    }

    fn take(&self) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        std::iter::from_fn(|| idle.pop_front()).find(Connection::is_usable)
    }
}
