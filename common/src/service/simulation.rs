//! `KAFKA_SIMULATE_EXTERNAL`: a call that the process decides by itself. A mock service hears how
//! it ended, so that the page can count it. No record's key or value ever leaves the process.

use std::time::Duration;

use reqwest::{Client, Response};
use serde::Deserialize;
use tokio::sync::OnceCell;

use super::error::CallError;
use super::http::Endpoint;

const LEDGER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Simulation {
    pub(super) call_time: Duration,
    pub(super) failure_percent: f64,
    /// Whether the service is a mock service. Empty until it has answered.
    pub(super) has_ledger: OnceCell<bool>,
}

impl Simulation {
    pub(super) async fn call(&self) -> Result<(), CallError> {
        tokio::time::sleep(self.call_time).await;
        match rand::random_bool(self.failure_percent / 100.0) {
            true => Err(CallError::Simulated),
            false => Ok(()),
        }
    }

    /// Once a ledger counts the calls, none succeeds unseen: its record would be counted as lost.
    pub(super) async fn call_on_record(
        &self,
        endpoint: &Endpoint,
        client: &Client,
        place: &str,
    ) -> Result<(), CallError> {
        let result = self.call().await;
        let has_ledger = (self.has_ledger).get_or_try_init(|| has_ledger(endpoint, client));
        if !matches!(has_ledger.await, Ok(true)) {
            return result;
        }
        let entry = (endpoint.at("/ledger/simulated").post(client, place))
            .query(&[("accepted", result.is_ok())])
            .timeout(LEDGER_TIMEOUT);
        let entered = entry.send().await.and_then(Response::error_for_status);
        result.and(entered.map(drop).map_err(|_| CallError::NotInLedger))
    }
}

/// Only reads, since the address may be that of a real service.
async fn has_ledger(endpoint: &Endpoint, client: &Client) -> reqwest::Result<bool> {
    #[derive(Deserialize)]
    struct Ledger {
        #[serde(rename = "calls_without_key")]
        _only_ours_has_this: u64,
    }
    let request = client.get(endpoint.at("/ledger").url);
    let answer = request.timeout(LEDGER_TIMEOUT).send().await?;
    Ok(answer.json::<Ledger>().await.is_ok())
}
