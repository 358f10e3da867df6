//! One record as one call.

use std::sync::Mutex;
use std::time::Duration;

use common::Shutdown;
use common::kafka::{ConsumerSettings, lock};
use common::service::{CallError, Service};
use common::settings::{Count, Env, Retries};
use common::time::Timer;
use kafka_retry::{Failure, Record};
use reqwest::Client;
use serde::Deserialize;
use tracing::warn;

use crate::connections::Connections;
use crate::failures::{self, Failures};
use crate::service_headers::ServiceHeaders;
use crate::{record_headers, retry_after};

const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Relay {
    pub(crate) service: Service,
    failures: Failures,
    connections: Connections,
    service_headers: ServiceHeaders,
    retries: Retries,
    max_header_bytes: usize,
    omission_reminder: Mutex<Timer>,
    retry_after_reminder: Mutex<Timer>,
}

#[derive(Deserialize)]
struct Variables {
    max_header_bytes: Count<0, 1_000_000>,
}

impl Relay {
    pub(crate) fn new(
        env: &Env,
        kafka: &ConsumerSettings,
        shutdown: &Shutdown,
    ) -> anyhow::Result<Self> {
        let reminder = || Mutex::new(Timer::now_and_every(Duration::from_secs(30)));
        Ok(Self {
            service: Service::new(env, shutdown)?,
            failures: Failures::read(env, kafka.retries)?,
            connections: Connections::default(),
            service_headers: ServiceHeaders::watch(env)?,
            retries: kafka.retries,
            max_header_bytes: env.read::<Variables>()?.max_header_bytes.0 as usize,
            omission_reminder: reminder(),
            retry_after_reminder: reminder(),
        })
    }

    /// In a rotation some replicas refuse a token that others take, which looks like the record's
    /// fault. So a refused login does not end a record's last attempt until the rotation is over.
    pub(crate) async fn call(&self, record: &Record) -> Result<(), CallError> {
        let is_last_attempt = !self.retries.are_left_after(record.attempt().into());
        loop {
            let Err(error) = self.send(record).await else {
                return Ok(());
            };
            failures::count(&error);
            let is_at_risk = is_last_attempt && self.failures.is_unauthorized(&error);
            if !is_at_risk || !self.service_headers.is_rotating() {
                return Err(error);
            }
            tokio::time::sleep(REPEAT_INTERVAL).await;
        }
    }

    pub(crate) fn failure(&self, record: &Record, error: CallError) -> Failure {
        let asked = retry_after::of(&error);
        if let Some(asked) = asked.filter(|&asked| asked > retry_after::LONGEST)
            && lock(&self.retry_after_reminder).is_due()
        {
            warn!(
                event = "retry_after_capped",
                topic = record.topic(),
                partition = record.partition(),
                offset = record.offset(),
                "the service's Retry-After asks for {} s, and the relay waits {} s at most",
                asked.as_secs(),
                retry_after::LONGEST.as_secs()
            );
        }
        let delay = asked.map(|asked| asked.min(retry_after::LONGEST));
        self.failures.whose_fault(error).with_delay(delay)
    }

    async fn send(&self, record: &Record) -> Result<(), CallError> {
        let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
        let mut headers = self.service_headers.current();
        if !record_headers::add(&mut headers, record, self.max_header_bytes) {
            metrics::counter!("relay_incomplete_calls_total").increment(1);
            if lock(&self.omission_reminder).is_due() {
                warn!(
                    event = "headers_omitted",
                    topic,
                    partition,
                    offset,
                    "a record goes without its key or some headers: they exceed MAX_HEADER_BYTES ({}), or {} headers",
                    self.max_header_bytes,
                    record_headers::MAX_FIELDS
                );
            }
        }
        let (name, key, value) = (record.idempotency_key(), record.key(), record.value());
        let endpoint = &self.service.endpoint;
        let send = async |client: &Client| {
            let request = endpoint.post(client, &name).headers(headers.clone());
            endpoint.send(request, key, value).await
        };
        (self.service.attempt(self.connections.call(endpoint, send))).await
    }
}
