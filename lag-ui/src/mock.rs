//! The mock service's faults, followed apart from the broker: the controls work without one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::kafka::lock;
use mock_service::api::{FaultState, MockClient, MockError};

const INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Default)]
pub(crate) struct MockState {
    /// The last that were seen.
    pub(crate) faults: FaultState,
    pub(crate) error: Option<String>,
}

#[derive(Clone)]
pub(crate) struct Mock {
    pub(crate) client: MockClient,
    state: Arc<Mutex<MockState>>,
    /// One request at a time, so that an old answer never replaces a newer one.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Mock {
    pub(crate) fn new(client: MockClient) -> Self {
        Self {
            client,
            state: Arc::default(),
            turn: Arc::default(),
        }
    }

    pub(crate) fn state(&self) -> MockState {
        lock(&self.state).clone()
    }

    pub(crate) async fn follow(self) {
        loop {
            let error = self
                .ask(self.client.faults())
                .await
                .err()
                .map(|error| error.to_string());
            match (
                std::mem::replace(&mut lock(&self.state).error, error.clone()),
                error,
            ) {
                (None, Some(error)) => tracing::warn!(
                    event = "mock_away",
                    "{error}: verdicts are stale until it is back at MOCK_SERVICE_URL"
                ),
                (Some(_), None) => {
                    tracing::info!(event = "mock_back", "the mock service answers again")
                }
                _ => {}
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Makes a request that answers with the faults, and remembers them.
    pub(crate) async fn ask(
        &self,
        request: impl Future<Output = Result<FaultState, MockError>>,
    ) -> Result<FaultState, MockError> {
        let _turn = self.turn.lock().await;
        let faults = request.await?;
        lock(&self.state).faults = faults.clone();
        Ok(faults)
    }
}
