//! The connections to the service: how long one is used, and who is to blame when it dies.
//!
//! The HTTP client's own pool has no age limit, and does not say whether a connection was reused.
//! So each call borrows a client of its own, and a connection is closed by dropping its client.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use common::kafka::lock;
use common::service::{CallError, Endpoint};
use reqwest::Client;
use tracing::debug;

/// A TCP balancer or DNS can give a new replica only new connections. Each gets an age limit of its
/// own, so that they are not all opened again at once.
const AGE_LIMIT: Range<Duration> = Duration::from_secs(30)..Duration::from_secs(60);

/// Those that have had an answer, and are in no call. They take turns, so that each has its share.
#[derive(Default)]
pub(crate) struct Connections(Mutex<VecDeque<Connection>>);

struct Connection {
    client: Client,
    expires_at: Instant,
}

impl Connections {
    /// A server may close an idle connection just as it is used again. That says nothing of the
    /// record or of the service, so the call goes once more, on a new connection.
    pub(crate) async fn call<T>(
        &self,
        endpoint: &Endpoint,
        send: impl AsyncFn(&Client) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        if let Some(reused) = self.take() {
            match self.call_on(reused, &send).await {
                Err(CallError::Disconnected(error)) => debug!(
                    event = "connection_stale",
                    error, "a reused connection died before any answer: calling on a new one"
                ),
                result => return result,
            }
        }
        let new = Connection {
            client: (endpoint.new_client())
                .map_err(|error| CallError::Unreachable(error.to_string()))?,
            expires_at: Instant::now() + rand::random_range(AGE_LIMIT),
        };
        self.call_on(new, &send).await
    }

    fn take(&self) -> Option<Connection> {
        let (mut idle, now) = (lock(&self.0), Instant::now());
        std::iter::from_fn(|| idle.pop_front()).find(|it| now < it.expires_at)
    }

    async fn call_on<T>(
        &self,
        connection: Connection,
        send: &impl AsyncFn(&Client) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let result = send(&connection.client).await;
        if let Ok(_) | Err(CallError::Refused(_)) = result {
            lock(&self.0).push_back(connection);
        }
        result
    }
}
