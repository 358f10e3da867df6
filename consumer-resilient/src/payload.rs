//! What one call carries, and how its answer is read.

use common::service::{CallError, plain_key, read_answer};
use hyper::Response;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use kafka_retry::Record;
use tokio::time::Instant;

use crate::batch::{self, Results};

#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Record(&'a Record),
    Batch(&'a [Record]),
}

impl Payload<'_> {
    /// Adds the headers that go with it.
    pub(crate) fn body(self, headers: &mut HeaderMap) -> Vec<u8> {
        match self {
            Self::Record(record) => {
                if let Ok(name) = record.idempotency_key().try_into() {
                    headers.insert("idempotency-key", name);
                }
                if let Some(key) = record.key().and_then(plain_key) {
                    headers.insert("x-record-key", key);
                }
                record.value().unwrap_or_default().to_vec()
            }
            Self::Batch(records) => {
                headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                batch::body(records)
            }
        }
    }

    pub(crate) async fn read_results(
        self,
        response: Response<Incoming>,
        deadline: Instant,
    ) -> Result<Results, CallError> {
        match self {
            Self::Batch(records) if response.status().is_success() => {
                batch::read_results(response, records.len(), deadline).await
            }
            _ => read_answer(response).await.map(|()| None),
        }
    }
}
