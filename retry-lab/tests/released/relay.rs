//! The relay's request, as its service sees it, and its probes.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, Method};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::facts::{Facts, assert_kept_soon, wait_for};
use crate::stack::Stack;

/// The manual promises nothing of these.
const OF_HTTP: [&str; 4] = ["accept", "content-length", "host", "user-agent"];

/// Notes each call's body and headers, after its record's offset. Returns its URL.
fn serve(runtime: &Runtime, facts: Arc<Mutex<Facts>>) -> String {
    let note = async move |method: Method, headers: HeaderMap, body: Bytes| {
        let offset = headers["kafka-offset"].to_str().unwrap();
        let mut facts = facts.lock().unwrap();
        facts.insert(format!("{offset} {method} {body:?}"));
        for (name, value) in &headers {
            if !OF_HTTP.contains(&name.as_str()) {
                facts.insert(format!("{offset} {name}: {value:?}"));
            }
        }
    };
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    runtime.spawn(axum::serve(listener, Router::new().fallback(note)).into_future());
    url
}

#[test]
fn the_relay_sends_its_headers() {
    let (stack, runtime, facts) = (Stack::embedded(), Runtime::new().unwrap(), Arc::default());
    let url = serve(&runtime, Arc::clone(&facts));
    let with = |headers: &[(&str, Option<&str>)]| {
        let add = |all: OwnedHeaders, &(key, value)| all.insert(Header { key, value });
        let headers = headers.iter().fold(OwnedHeaders::new(), add);
        (BaseRecord::to("orders").headers(headers)).timestamp(1_750_000_000_000)
    };
    let usual = [
        ("Content-Type", Some("application/json")),
        ("traceparent", Some("00-0af7-b7ad-01")),
        ("tracestate", Some("a=1,b=2")),
        ("Tenant.Id", Some("é 1")),
        ("__TypeId__", Some("Order")),
        ("gone", None),
    ];
    let huge = "x".repeat(5000);
    stack.produce([
        with(&usual).key(&b"user/1"[..]).payload(&b"{}"[..]),
        with(&[("huge", Some(&huge))]).key(huge.as_bytes()),
    ]);
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "abc\n").unwrap();
    let variables = [
        ("KAFKA_EXTERNAL_SERVICE_URL", &*url),
        ("KAFKA_GROUP_ID", "billing"),
        ("SERVICE_HEADER_X_API_KEY", "key"),
        ("SERVICE_HEADER_AUTHORIZATION", "Bearer {file}"),
        (
            "SERVICE_HEADER_AUTHORIZATION_FILE",
            token.path().to_str().unwrap(),
        ),
    ];
    let _relay = stack.start("resilient-consumer", &variables);
    assert_kept_soon("relay-request.txt", || facts.lock().unwrap().clone());
}

#[test]
#[ignore = "needs a real Kafka: make test-kafka"]
fn real_kafka_the_relay_answers_its_probes() {
    let stack = Stack::on_real_kafka();
    let _producer = stack.start("producer", &[]);
    let variables = [
        ("KAFKA_GROUP_ID", &*stack.topic),
        ("METRICS_ADDR", "127.0.0.1:0"),
    ];
    let relay = stack.start("resilient-consumer", &variables);
    for probe in ["GET /health", "GET /ready"] {
        wait_for(probe, || (relay.ask(probe, &[], "").0 == 200).then_some(()));
    }
}
