//! The JSON of a call with several records, and of its answer. docs/relay.md defines both.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use common::service::{Answer, CallError};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{HeaderMap, RETRY_AFTER};
use hyper::{Response, StatusCode};
use kafka_retry::Record;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

const MAX_ANSWER_BYTES: usize = 16 << 20;

/// One for each record. `None` if the service has accepted them all at once.
pub(crate) type Results = Option<Vec<Result<(), CallError>>>;

pub(crate) fn body(records: &[Record]) -> Vec<u8> {
    let records = records.iter().map(|record| {
        let headers = record.headers().map(|header| {
            let header = [("name", Some(header.name)), ("value", header.value)];
            with_bytes(json!({}), header)
        });
        let facts = json!({
            "idempotency_key": record.idempotency_key(),
            "topic": record.topic(),
            "partition": record.partition(),
            "offset": record.offset(),
            "timestamp_ms": record.timestamp().to_millis(),
            "attempt": record.attempt(),
            "headers": Value::from_iter(headers),
        });
        with_bytes(facts, [("key", record.key()), ("value", record.value())])
    });
    let mut body = json!({});
    body["records"] = Value::from_iter(records);
    body.to_string().into_bytes()
}

/// What is not UTF-8 has only a `_base64` field, so that no service takes it for text or for null.
fn with_bytes(mut object: Value, fields: [(&str, Option<&[u8]>); 2]) -> Value {
    for (name, bytes) in fields {
        match bytes
            .map(|bytes| str::from_utf8(bytes).map_err(|_| bytes))
            .transpose()
        {
            Ok(text) => object[name] = text.into(),
            Err(bytes) => object[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
        }
    }
    object
}

#[derive(Deserialize)]
struct RecordResult {
    status: u16,
    #[serde(default)]
    error: Value,
}

/// A body that was not read to its end might have refused a record, so it accepts none.
pub(crate) async fn read_results(
    response: Response<Incoming>,
    records: usize,
    deadline: Instant,
) -> Result<Results, CallError> {
    let (head, body) = response.into_parts();
    let body = timeout_at(deadline, Limited::new(body, MAX_ANSWER_BYTES).collect()).await;
    let results = match body {
        Ok(Ok(body)) => parse(head.status, &head.headers, &body.to_bytes(), records),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err("its body is over 16 MiB".into()),
        _ => Err("its body broke off, or took over SERVICE_TIMEOUT_MS".into()),
    };
    results.map_err(CallError::BadAnswer)
}

/// No error quotes the body, which may hold secrets.
fn parse(
    status: StatusCode,
    headers: &HeaderMap,
    body: &[u8],
    records: usize,
) -> Result<Results, String> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    if status != StatusCode::MULTI_STATUS && json.get("results").is_none() {
        return Ok(None);
    }
    let expected = || {
        format!(
            r#"expected {{"results": [{{"status": 200}}, ...]}} with a result for each of {records} records"#
        )
    };
    let results = Vec::<RecordResult>::deserialize(&json["results"]).ok();
    let results = results
        .filter(|it| it.len() == records)
        .ok_or_else(expected)?;
    let retry_after = headers.get(RETRY_AFTER).map(|it| (RETRY_AFTER, it.clone()));
    let results = results.into_iter().map(|result| {
        Ok(
            match StatusCode::from_u16(result.status).map_err(|_| expected())? {
                status if status.is_success() => Ok(()),
                status => Err(CallError::Refused(Box::new(Answer {
                    status,
                    headers: HeaderMap::from_iter(retry_after.clone()),
                    body: match result.error {
                        Value::Null => Vec::new(),
                        Value::String(text) => text.into_bytes(),
                        other => other.to_string().into_bytes(),
                    },
                }))),
            },
        )
    });
    results.collect::<Result<_, _>>().map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_null_and_other_bytes_can_be_told_apart() {
        let record = Record::new("t", 1, 2, Some(b"\xff"), None).with_header("é", Some(b""));
        let sent: Value = serde_json::from_slice(&body(std::slice::from_ref(&record))).unwrap();
        let expected = json!({
            "idempotency_key": record.idempotency_key(), "topic": "t", "partition": 1, "offset": 2,
            "timestamp_ms": null, "attempt": 1, "key_base64": "/w==", "value": null,
            "headers": [{"name": "é", "value": ""}],
        });
        assert_eq!(sent, json!({"records": [expected]}));
    }

    #[test]
    fn results_are_obeyed_under_any_2xx_and_never_guessed() {
        let statuses = |status: u16, body: &str| {
            let results = parse(
                status.try_into().unwrap(),
                &HeaderMap::new(),
                body.as_bytes(),
                2,
            )?;
            let status = |it: Result<(), CallError>| it.err().and_then(|error| error.status());
            Ok::<_, String>(results.map(|it| Vec::from_iter(it.into_iter().map(status))))
        };
        let each = r#"{"results": [{"status": 201}, {"status": 422, "error": {"a": 1}}]}"#;
        for status in [200, 207] {
            assert_eq!(statuses(status, each), Ok(Some(vec![None, Some(422)])));
        }
        for whole in ["", "ok", r#"{"stored": 2}"#] {
            assert_eq!(statuses(200, whole), Ok(None));
            assert!(statuses(207, whole).is_err());
        }
        for results in [
            r#"[{"status": 200}]"#,
            r#"[{"status": 200}, {"status": 7}]"#,
            r#"["hunter2", {}]"#,
        ] {
            let error = statuses(200, &format!(r#"{{"results": {results}}}"#)).unwrap_err();
            assert!(error.contains("each of 2 records") && !error.contains("hunter2"));
        }
    }
}
