//! A record or a batch as one call, and the call's end as the library's result.

use std::sync::Mutex;
use std::time::Duration;

use common::Shutdown;
use common::kafka::{ConsumerSettings, lock};
use common::service::CallError;
use common::settings::{Count, Env, Retries};
use common::time::Timer;
use hyper::header::HeaderMap;
use kafka_retry::{BatchResult, Failure, Record};
use serde::Deserialize;
use tracing::warn;

use crate::batch::Results;
use crate::caller::Caller;
use crate::failures::{self, Failures};
use crate::payload::Payload;
use crate::{record_headers, retry_after};

const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
const USUAL_HEADERS: usize = 20;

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
        let headers = || self.headers_of(record);
        self.call(record, headers, Payload::Record(record)).await?;
        Ok(())
    }

    pub(crate) async fn deliver_batch(&self, records: &[Record]) -> BatchResult {
        let Some(most_tried) = records.iter().max_by_key(|it| it.attempt()) else {
            return Ok(Vec::new());
        };
        let headers = || self.caller.headers.current();
        let Some(results) = self
            .call(most_tried, headers, Payload::Batch(records))
            .await?
        else {
            return Ok(records.iter().map(|_| Ok(())).collect());
        };
        let results = records.iter().zip(results).map(|(record, result)| {
            (result.inspect_err(failures::count)).map_err(|error| self.failure(record, error))
        });
        Ok(results.collect())
    }

    /// In a rotation some replicas refuse a token that others take, which looks like the record's
    /// fault. So a refused login does not end a record's last attempt until the rotation is over.
    async fn call(
        &self,
        record: &Record,
        headers: impl Fn() -> HeaderMap,
        payload: Payload<'_>,
    ) -> Result<Results, Failure> {
        let is_last_attempt = !self.retries.are_left_after(record.attempt().into());
        loop {
            let error = match self.caller.attempt(&headers, payload).await {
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
        // Growing it header by header would cost more.
        headers.reserve(USUAL_HEADERS);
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
