//! The call to the flaky service: over HTTP, or simulated in the process.

mod error;
mod http;
mod simulation;
mod tls;

use std::time::Duration;

use rdkafka::Message;
use reqwest::Client;
use reqwest::header::CONTENT_LENGTH;
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

pub use self::error::{Answer, CallError};
pub use self::http::{Endpoint, explain, plain_key, read_answer};
use self::simulation::Simulation;
use crate::Shutdown;
use crate::settings::{Env, Flag, Millis, Percent};

pub const DEFAULTS: &[(&str, &str)] = &[
    (
        "KAFKA_EXTERNAL_SERVICE_URL",
        "http://127.0.0.1:8090/service",
    ),
    ("KAFKA_SIMULATE_EXTERNAL", "false"),
    ("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", "0"),
    ("DURATION_SLEEP_SERVICE_FAIL", "0"),
    ("SERVICE_TIMEOUT_MS", "5000"),
    ("SERVICE_CA_FILE", ""),
];

/// After SIGTERM a call may still finish for this long, which saves its record a repeat.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
struct Variables {
    kafka_simulate_external: Option<Flag>,
    kafka_external_percentage_failures: Option<Percent>,
    /// The time of a simulated call, or the wait after a failed real one.
    duration_sleep_service_fail: Option<Millis>,
}

pub struct Service {
    pub endpoint: Endpoint,
    client: Client,
    simulation: Option<Simulation>,
    pub(crate) wait_after_failure: Duration,
    shutdown: Shutdown,
}

impl Service {
    pub fn new(env: &Env, shutdown: &Shutdown) -> anyhow::Result<Self> {
        let (endpoint, variables) = (Endpoint::read(env)?, env.read::<Variables>()?);
        let wait = (variables.duration_sleep_service_fail).map_or(Duration::ZERO, |it| it.0);
        let is_simulated = variables.kafka_simulate_external.is_some_and(|it| it.0);
        let simulation = Simulation {
            call_time: wait,
            failure_percent: (variables.kafka_external_percentage_failures).map_or(0.0, |it| it.0),
            // At the default address may be the mock service of another stack, with the same groups.
            has_ledger: OnceCell::new_with(
                (!env.is_given("KAFKA_EXTERNAL_SERVICE_URL")).then_some(false),
            ),
        };
        Ok(Self {
            client: endpoint.new_client()?,
            endpoint,
            simulation: is_simulated.then_some(simulation),
            wait_after_failure: if is_simulated { Duration::ZERO } else { wait },
            shutdown: shutdown.clone(),
        })
    }

    /// Waits for the service to listen, so that a slow start does not count as an outage.
    pub async fn wait_until_up(&self) {
        if self.simulation.is_none() {
            (self
                .shutdown
                .run_until_cancelled(self.endpoint.wait_until_listening()))
            .await;
        }
    }

    /// The longest that one call can take.
    pub(crate) fn longest_call(&self) -> Duration {
        (self.simulation.as_ref()).map_or(self.endpoint.timeout, |it| it.call_time)
    }

    /// One call for `record`, blocking the thread as a poll loop does.
    pub fn call(&self, record: &impl Message) -> Result<(), CallError> {
        Handle::current().block_on(self.call_async(record))
    }

    pub async fn call_async(&self, record: &impl Message) -> Result<(), CallError> {
        let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
        (self.send(topic, partition, offset, record.key(), record.payload())).await
    }

    /// One call for the record with this place, key and value.
    pub async fn send(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Result<(), CallError> {
        let (endpoint, client, place) = (
            &self.endpoint,
            &self.client,
            place(topic, partition, offset),
        );
        let call = async {
            match &self.simulation {
                Some(simulation) => simulation.call_on_record(endpoint, client, &place).await,
                None => {
                    endpoint
                        .send(endpoint.post(client, &place), key, value)
                        .await
                }
            }
        };
        self.finish(call).await
    }

    /// Makes `real_call` unless calls are simulated.
    pub async fn attempt<T: Default>(
        &self,
        real_call: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let call = async {
            match &self.simulation {
                Some(simulation) => simulation.call().await.map(|()| T::default()),
                None => real_call.await,
            }
        };
        self.finish(call).await
    }

    /// Waits after a failed `call`, and cuts it short soon after the shutdown.
    async fn finish<T>(
        &self,
        call: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let call = async {
            let result = call.await;
            if result.is_err() {
                let wait = tokio::time::sleep(self.wait_after_failure);
                self.shutdown.run_until_cancelled(wait).await;
            }
            result
        };
        let grace = async {
            self.shutdown.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            result = call => result,
            () = grace => Err(CallError::Stopped),
        }
    }

    /// Starts a call for `record` that announces a body and never sends it, so the service can never accept it.
    pub fn start_stalled_call(&self, record: &impl Message) {
        if self.simulation.is_none() {
            let place = place(record.topic(), record.partition(), record.offset());
            let request = self.endpoint.post(&self.client, &place);
            tokio::spawn(request.header(CONTENT_LENGTH, 1).send());
        }
    }
}

/// What a lesson names a record by. The audit needs no more, but offsets can be used again.
fn place(topic: &str, partition: i32, offset: i64) -> String {
    format!("{topic}-{partition}-{offset}")
}

#[cfg(test)]
mod tests;
