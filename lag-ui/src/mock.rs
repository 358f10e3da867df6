//! The mock service's faults, followed apart from the broker: the controls work without one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::kafka::lock;
use mock_service::api::{FaultChange, FaultState, Faults, MockClient, MockError, now_ms};

const INTERVAL: Duration = Duration::from_millis(500);
/// A service that takes longer over its faults hangs.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
const MARKS_KEPT: usize = 200;
/// Steps of one slider that are closer than this are one change.
const ONE_MOVE_MS: i64 = 5000;

#[derive(Debug, Clone, Default)]
pub(crate) struct MockState {
    /// The last that were seen.
    pub(crate) faults: FaultState,
    pub(crate) error: Option<String>,
    /// The changes to mark on a chart, oldest first. They outlast the service.
    pub(crate) marks: Vec<FaultChange>,
    /// When it came back, and the faults that it had before. A change of the faults ends this.
    pub(crate) restart: Option<(i64, FaultState)>,
    answered_at_ms: i64,
}

impl MockState {
    fn note(&mut self, faults: FaultState, now_ms: i64) {
        let last = self.faults.changes.last();
        let known = faults.changes.iter().rposition(|it| Some(it) == last);
        if self.answered_at_ms > 0 && faults.started_at_ms != self.faults.started_at_ms {
            self.restart = Some((now_ms, self.faults.clone()));
            self.marks.push(FaultChange {
                at_ms: self.answered_at_ms,
                group: None,
                faults: None,
            });
        }
        for change in &faults.changes[known.map_or(0, |index| index + 1)..] {
            self.restart = None;
            self.marks.pop_if(|last| is_one_move(last, change));
            self.marks.push(change.clone());
        }
        self.marks
            .drain(..self.marks.len().saturating_sub(MARKS_KEPT));
        (self.faults, self.answered_at_ms) = (faults, now_ms);
    }
}

fn is_one_move(first: &FaultChange, second: &FaultChange) -> bool {
    let (Some(before), Some(after)) = (&first.faults, &second.faults) else {
        return false;
    };
    let differs =
        [before.without(after), after.without(before)] != [Faults::default(), Faults::default()];
    (after.percent_of_error.is_some() || after.latency_ms.is_some())
        && after.outage_ms.is_none()
        && !differs
        && first.group == second.group
        && second.at_ms - first.at_ms < ONE_MOVE_MS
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
            let answer = tokio::time::timeout(ANSWER_TIMEOUT, self.ask(self.client.faults()));
            let error = match answer.await {
                Ok(answer) => answer.err().map(|error| error.to_string()),
                Err(_) => Some(format!(
                    "the mock service does not answer within {ANSWER_TIMEOUT:?}"
                )),
            };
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

    /// Ends when the service is found to be away, so that no other request waits for it longer.
    pub(crate) async fn until_away(&self) {
        while lock(&self.state).error.is_none() {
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
        lock(&self.state).note(faults.clone(), now_ms());
        Ok(faults)
    }
}
