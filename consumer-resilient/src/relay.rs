//! A record or a batch as one call, and the call's end as the library's result.

use std::sync::Mutex;
use std::time::Duration;

use common::Shutdown;
use common::kafka::{ConsumerSettings, lock};
use common::service::{CallError, Endpoint};
use common::settings::{Count, Env, Retries};
use common::time::Timer;
use kafka_retry::{BatchResult, Failure, Record};
use reqwest::Client;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::Deserialize;
use tracing::warn;

use crate::caller::Caller;
use crate::failures::{self, Failures};
use crate::{batch, record_headers, retry_after};

const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Relay {
    pub(crate) caller: Caller,
    failures: Failures,
    retries: Retries,
    max_header_bytes: usize,
    dead_letter_body_bytes: usize,
    omission_reminder: Mutex<Timer>,
    retry_after_reminder: Mutex<Timer>,
}

#[derive(Deserialize)]
struct Variables {
    max_header_bytes: Count<0, 1_000_000>,
    dead_letter_body_bytes: Count<0, 1000>,
}

impl Relay {
    pub(crate) fn new(
        env: &Env,
        kafka: &ConsumerSettings,
        shutdown: &Shutdown,
    ) -> anyhow::Result<Self> {
        let reminder = || Mutex::new(Timer::now_and_every(Duration::from_secs(30)));
        let variables: Variables = env.read()?;
        Ok(Self {
            caller: Caller::new(env, shutdown)?,
            failures: Failures::read(env, kafka.retries)?,
            retries: kafka.retries,
            max_header_bytes: variables.max_header_bytes.0 as usize,
            dead_letter_body_bytes: variables.dead_letter_body_bytes.0 as usize,
            omission_reminder: reminder(),
            retry_after_reminder: reminder(),
        })
    }

    pub(crate) async fn deliver(&self, record: &Record) -> Result<(), Failure> {
        let (name, key, value) = (record.idempotency_key(), record.key(), record.value());
        let send = async |endpoint: &Endpoint, client: &Client, headers: HeaderMap| {
            (endpoint.send(endpoint.post(client, &name).headers(headers), key, value)).await
        };
        self.call(record, || self.headers_of(record), send).await
    }

    pub(crate) async fn deliver_batch(&self, records: &[Record]) -> BatchResult {
        let Some(most_tried) = records.iter().max_by_key(|it| it.attempt()) else {
            return Ok(Vec::new());
        };
        let headers = || {
            let mut headers = self.caller.headers.current();
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
            headers
        };
        let send = async |endpoint: &Endpoint, client: &Client, headers: HeaderMap| {
            let response = endpoint.send_body(
                endpoint.request(client).headers(headers),
                batch::body(records),
            );
            batch::read_results(response.await?, records.len()).await
        };
        let Some(results) = self.call(most_tried, headers, send).await? else {
            return Ok(records.iter().map(|_| Ok(())).collect());
        };
        let results = records.iter().zip(results).map(|(record, result)| {
            (result.inspect_err(failures::count)).map_err(|error| self.failure(record, error))
        });
        Ok(results.collect())
    }

    /// In a rotation some replicas refuse a token that others take, which looks like the record's
    /// fault. So a refused login does not end a record's last attempt until the rotation is over.
    async fn call<T: Default>(
        &self,
        record: &Record,
        headers: impl Fn() -> HeaderMap,
        send: impl AsyncFn(&Endpoint, &Client, HeaderMap) -> Result<T, CallError>,
    ) -> Result<T, Failure> {
        let is_last_attempt = !self.retries.are_left_after(record.attempt().into());
        loop {
            let error = match self.caller.attempt(headers(), &send).await {
                Ok(answer) => return Ok(answer),
                // Not the record's fault, so it must not count as its last attempt. The drain drops it.
                Err(CallError::Stopped) => std::future::pending().await,
                Err(error) => error,
            };
            let is_at_risk = is_last_attempt && self.failures.is_unauthorized(&error);
            if !is_at_risk || !self.caller.headers.is_rotating() {
                return Err(self.failure(record, error));
            }
            tokio::time::sleep(REPEAT_INTERVAL).await;
        }
    }

    fn failure(&self, record: &Record, error: CallError) -> Failure {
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
        let body = match &error {
            CallError::Refused(it) => &it.body[..it.body.len().min(self.dead_letter_body_bytes)],
            _ => &[],
        };
        let detail = String::from_utf8_lossy(body.trim_ascii()).into_owned();
        (self.failures.whose_fault(error).with_delay(delay)).with_detail(&detail)
    }

    fn headers_of(&self, record: &Record) -> HeaderMap {
        let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
        let mut headers = self.caller.headers.current();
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
        headers
    }
}
