//! `resilient-consumer` as a relay, in front of a service that notes what it is sent.

mod batches;
mod certificate;
mod cloud_events;
mod connections;
mod faults;
#[cfg(feature = "tls")]
mod oauth;
mod on_call;
pub(crate) mod progress;
mod secure;
mod service;
mod topics;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::process::Command;
use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use futures_util::{FutureExt, StreamExt, stream};
use nix::sys::signal::Signal;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::block_in_place;

use self::service::{Call, Service};
use crate::rig::{Rig, WAIT, real_broker, test_broker};
use crate::support::{RETRY_LAB, Running, json_lines, lab, text, wait_until};

/// With no retry, so that a failure that counts against a record dead-letters it.
fn relay(rig: &Rig, url: &str) -> Command {
    let mut command = lab(["service", "resilient-consumer"]);
    command.envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*rig.broker),
        ("KAFKA_TOPIC", &rig.topic),
        ("KAFKA_GROUP_ID", &rig.topic),
        ("KAFKA_EXTERNAL_SERVICE_URL", url),
        ("KAFKA_NUMBER_RETRY", "0"),
        ("SERVICE_TIMEOUT_MS", "10min"),
        ("METRICS_ADDR", "127.0.0.1:0"),
        ("LOG_FORMAT", "json"),
    ]);
    command
}

async fn rig_on(broker: Option<String>) -> Rig {
    let rig = Rig::start(broker, 1, &[]).await;
    rig.create(&rig.dead_letter_topic).await;
    rig
}

/// Records with no key, so that none waits for another.
fn produce(rig: &Rig, count: usize) {
    rig.send((0..count).map(|_| BaseRecord::to(&rig.topic).payload("value")));
}

/// The status and the body of a page on `METRICS_ADDR`.
fn get(rig: &Rig, relay: &Running, path: &str) -> String {
    let request = (rig.http).get(relay.url_after(r#""address":"127.0.0.1:"#) + path);
    let answer = async {
        let response = request.send().await.unwrap();
        format!(
            "{} {}",
            response.status().as_u16(),
            response.text().await.unwrap()
        )
    };
    block_in_place(|| Handle::current().block_on(answer))
}

fn wait_for_page(rig: &Rig, relay: &Running, path: &str, text: &str) {
    wait_until(text, WAIT, || get(rig, relay, path).contains(text));
}

/// The offsets in the lines with that event.
fn offsets(relay: &Running, event: &str) -> BTreeSet<i64> {
    let lines = relay.lines_with(&format!(r#""event":"{event}""#));
    let offset =
        |line: &String| serde_json::from_str::<serde_json::Value>(line).unwrap()["offset"].as_i64();
    lines.iter().filter_map(offset).collect()
}

fn wait_until_all_are_delivered(relay: &Running, count: i64) {
    wait_until("all records are delivered", WAIT, || {
        assert_eq!(offsets(relay, "dead_lettered"), [].into());
        offsets(relay, "delivered") == (0..count).collect()
    });
}

fn errors_of_dead_letters(rig: &Rig) -> Vec<serde_json::Value> {
    let mut list = lab(["dead-letters", "list", &rig.dead_letter_topic, "--json"]);
    let records = json_lines(list.env("KAFKA_BOOTSTRAP_SERVER", &rig.broker), 0);
    records.iter().map(|it| it["error"].clone()).collect()
}

fn wait_for_dead_letters(rig: &Rig, source: &str, count: i64) {
    let (producer, topic): (BaseProducer, _) =
        (rig.config.create().unwrap(), format!("{source}-dlt"));
    wait_until(&format!("{topic} has {count} records"), WAIT, || {
        producer.client().fetch_watermarks(&topic, 0, WAIT) == Ok((0, count))
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_call_has_all_of_the_record_and_no_record_forges_a_header() {
    let rig = rig_on(test_broker()).await;
    let service = Service::start(|_| StatusCode::NO_CONTENT.into_response()).await;
    let with = |headers: &[(&str, Option<&[u8]>)]| {
        let add = |all: OwnedHeaders, &(key, value)| all.insert(Header { key, value });
        BaseRecord::<[u8], [u8]>::to(&rig.topic)
            .headers(headers.iter().fold(OwnedHeaders::new(), add))
    };
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let usual = [
        ("Content-Type", Some(&b"application/json"[..])),
        ("traceparent", Some(trace.as_bytes())),
        ("tracestate", Some(b"a=1,b=2")),
        ("tenant", Some(b"\xff\n")),
        ("__TypeId__", Some(b"Order")),
    ];
    let forged = [
        "Authorization",
        "Host",
        "Connection",
        "Content-Length",
        "Transfer-Encoding",
        "Idempotency-Key",
        "Kafka-Key",
        "Kafka-Tombstone",
    ];
    let huge = vec![0xff; 200_000];
    let producer: BaseProducer = rig.config.create().unwrap();
    for record in [
        with(&usual)
            .key(b"user-1")
            .payload(b"{}")
            .timestamp(1_750_000_000_000),
        with(&[("gone", None)]).key("é 1".as_bytes()),
        with(&[]).key(b"").payload(b""),
        with(&forged.map(|name| (name, Some(&b"forged"[..])))).payload(b"\xff"),
        with(&[("huge", Some(&huge))]).key(&huge).payload(b"1"),
        with(&[("a", Some(&b"1"[..])); 5000]).payload(b"1"),
    ] {
        producer.send(record).unwrap();
    }
    producer.flush(WAIT).unwrap();
    let url = format!("{}hooks/hunter2?key=hunter2", service.url);
    let mut relay = Running::start(relay(&rig, &url).envs([
        ("SERVICE_HEADER_AUTHORIZATION", "Bearer hunter2"),
        ("SERVICE_HEADER_X_API_KEY", "hunter2"),
        ("RUST_LOG", "trace"),
    ]));
    wait_until_all_are_delivered(&relay, 6);

    let call = |offset| {
        service
            .calls()
            .into_iter()
            .find(|call| call.offset() == offset)
            .unwrap()
    };
    for (offset, name, value) in [
        (0, "x-consumer-group", Some(&*rig.topic)),
        (
            0,
            "user-agent",
            Some(concat!("retriable-consumer/", env!("CARGO_PKG_VERSION"))),
        ),
        (0, "x-record-key", Some("user-1")),
        (0, "x-api-key", Some("hunter2")),
        (0, "kafka-topic", Some(&rig.topic)),
        (0, "kafka-partition", Some("0")),
        (0, "kafka-key", Some("user-1")),
        (0, "kafka-attempt", Some("1")),
        (0, "kafka-timestamp", Some("1750000000000")),
        (0, "content-type", Some("application/json")),
        (0, "traceparent", Some(trace)),
        (0, "tracestate", Some("a=1,b=2")),
        (0, "kafka-header-tenant", Some("%FF%0A")),
        (0, "kafka-header-%5f%5ftypeid%5f%5f", Some("Order")),
        (1, "kafka-key", Some("%C3%A9%201")),
        (1, "kafka-tombstone", Some("true")),
        (1, "kafka-null-header", Some("gone")),
        (1, "content-length", Some("0")),
        (2, "kafka-key", Some("")),
        (2, "kafka-tombstone", None),
        (3, "kafka-key", None),
        (3, "authorization", Some("Bearer hunter2")),
        (4, "kafka-omitted-key-bytes", Some("200000")),
        (4, "kafka-omitted-headers", Some("1")),
        (5, "kafka-omitted-headers", Some("4950")),
    ] {
        assert_eq!(
            call(offset).header(name),
            value,
            "{name} of record {offset}"
        );
    }
    let forger = call(3);
    let carriers = forger
        .headers
        .iter()
        .filter(|(_, value)| *value == "forged");
    assert_eq!(
        BTreeSet::from_iter(carriers.map(|(name, _)| name.to_string())),
        forged
            .map(|name| format!("kafka-header-{}", name.to_lowercase()))
            .into()
    );
    assert_eq!(forger.body, &b"\xff"[..]);
    wait_for_page(&rig, &relay, "/metrics", "relay_incomplete_calls_total 2");
    wait_for_page(
        &rig,
        &relay,
        "/metrics",
        r#"relay_call_duration_seconds_bucket{le="+Inf"} 6"#,
    );
    relay.wait_for(&["headers_omitted", "MAX_HEADER_BYTES"]);
    relay.signal(Signal::SIGTERM);
    assert_eq!(relay.exit_code_within(WAIT), Some(0));
    relay.wait_for(&["SERVICE_HEADER_AUTHORIZATION=***"]);
    assert_eq!(relay.lines_with("hunter2"), [""; 0]);
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn several_topics_have_a_dead_letter_topic_each_and_a_redirect_is_not_followed() {
    let rig = rig_on(None).await;
    for topic in ["second", "second-dlt"] {
        rig.create(topic).await;
    }
    let elsewhere = Service::start(|_| StatusCode::OK.into_response()).await;
    let location = elsewhere.url.clone();
    let service = Service::start(move |call| match call.offset() {
        0 => StatusCode::OK.into_response(),
        1 => StatusCode::CONFLICT.into_response(),
        2 => Redirect::to(&location).into_response(),
        _ => Redirect::temporary(&location).into_response(),
    })
    .await;
    produce(&rig, 2);
    rig.send((0..4).map(|_| BaseRecord::to("second").payload("value")));
    let relay = Running::start(relay(&rig, &service.url).envs([
        ("KAFKA_TOPIC", &*format!("{}, second", rig.topic)),
        ("KAFKA_NUMBER_RETRY", "1"),
        ("PERMANENT_ON", "409"),
        // No success may follow the four bad records.
        ("CIRCUIT_BREAKER", "false"),
        ("SERVICE_HEADER_X_API_KEY", "hunter2"),
    ]));
    for (topic, dead) in [(&*rig.topic, 1), ("second", 3)] {
        let named = format!(r#""topic":"{topic}""#);
        relay.wait_for(&[r#""event":"delivered""#, &named]);
        relay.wait_for(&["dead_lettered", &named, "HTTP 409", r#""attempt":1"#]);
        wait_for_dead_letters(&rig, topic, dead);
    }
    relay.wait_for(&["dead_lettered", "HTTP 303: redirects are not followed"]);
    assert_eq!(offsets(&relay, "delivered"), [0].into());
    assert_eq!(elsewhere.calls().len(), 0);
    assert!(
        service
            .calls()
            .iter()
            .any(|call| call.header("kafka-attempt") == Some("2"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_after_the_host_reaches_the_log_a_metric_or_a_dead_letter_record() {
    let rig = rig_on(None).await;
    let service = Service::start(|call| match call.offset() {
        0 => Redirect::to("/hooks/hunter2/").into_response(),
        1 => std::panic::resume_unwind(Box::new("drops the connection")),
        _ => ().into_response(),
    })
    .await;
    produce(&rig, 3);
    let mut command = relay(&rig, &format!("{}hooks/T0/hunter2", service.url));
    let relay = Running::start(command.envs([("UNAVAILABLE_ON", "none"), ("RUST_LOG", "trace")]));
    wait_for_dead_letters(&rig, &rig.topic, 2);
    relay.wait_for(&[&format!("KAFKA_EXTERNAL_SERVICE_URL={}***", service.url)]);
    let show = |place| {
        let mut command = lab(["dead-letters", "show", &rig.dead_letter_topic, place]);
        text(
            &command
                .env("KAFKA_BOOTSTRAP_SERVER", &rig.broker)
                .output()
                .unwrap(),
        )
    };
    let shown = show("0@0") + &show("0@1");
    assert!(
        shown.contains("HTTP 303") && shown.contains("connection closed"),
        "{shown}"
    );
    for seen in [
        shown,
        get(&rig, &relay, "/metrics"),
        relay.lines_with("").concat(),
    ] {
        assert!(!seen.contains("hunter2"), "{seen}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_after_of_years_is_capped_at_an_hour() {
    let rig = rig_on(None).await;
    produce(&rig, 1);
    let answers = [
        (StatusCode::TOO_MANY_REQUESTS, "1798609999"),
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "Fri, 31 Dec 9999 23:59:59 GMT",
        ),
    ];
    for (status, wait) in answers {
        let service =
            Service::start(move |_| (status, [("retry-after", wait)]).into_response()).await;
        let mut command = relay(&rig, &service.url);
        let relay = Running::start(command.env("KAFKA_GROUP_ID", status.as_str()));
        relay.wait_for(&["attempt_failed", r#""retry_in_ms":3600000,"#]);
        relay.wait_for(&["WARN", "retry_after_capped", "3600 s at most"]);
    }
}

#[test]
fn the_first_line_has_productions_values_and_no_simulation_that_was_not_given() {
    let mut command = lab(["service", "resilient-consumer"]);
    let cluster = MockCluster::new(1).unwrap();
    command.env("KAFKA_BOOTSTRAP_SERVER", cluster.bootstrap_servers());
    let line = Running::start(&mut command).wait_for(&["starts with"]) + " ";
    for setting in [
        "KAFKA_COMMIT_INTERVAL_MS=1000 ",
        "RETRY_BACKOFF_MAX_MS=10000 ",
    ] {
        assert!(line.contains(setting), "{line}");
    }
    for word in ["SIMULATE", "PERCENTAGE_FAILURES", "DURATION_SLEEP"] {
        assert!(!line.contains(word), "{line}");
    }
    Running::start(command.env("KAFKA_SIMULATE_EXTERNAL", "true"))
        .wait_for(&["starts with", "KAFKA_SIMULATE_EXTERNAL=true"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotation_that_goes_badly_dead_letters_nothing() {
    let (rig, folder) = (rig_on(None).await, tempfile::tempdir().unwrap());
    let file = folder.path().join("token");
    std::fs::write(&file, "old-secret\n").unwrap();
    // As with one replica that knows only the new token, and one that still takes the old.
    let service = Service::start(|call| match (call.header("authorization"), call.offset()) {
        (Some("Bearer old-secret"), 0 | 2..) | (Some("Bearer new-secret"), _) => ().into_response(),
        _ => StatusCode::UNAUTHORIZED.into_response(),
    })
    .await;
    let mut command = relay(&rig, &service.url);
    command.env("SERVICE_HEADER_AUTHORIZATION", "Bearer {file}");
    let relay = Running::start(command.env("SERVICE_HEADER_AUTHORIZATION_FILE", &file));
    relay.wait_for(&[r#""event":"assigned""#]);

    std::fs::remove_file(&file).unwrap();
    relay.wait_for(&["header_file_unreadable", "No such file"]);
    std::fs::write(&file, "").unwrap();
    let mut produced = 0;
    wait_until("record 1 is refused often, among successes", WAIT, || {
        produce(&rig, 1);
        produced += 1;
        assert_eq!(offsets(&relay, "dead_lettered"), [].into());
        service
            .calls()
            .iter()
            .filter(|call| call.offset() == 1)
            .count()
            > 4
    });
    let gauge = r#"relay_header_file_unreadable{variable="SERVICE_HEADER_AUTHORIZATION_FILE"}"#;
    let metrics = get(&rig, &relay, "/metrics");
    assert!(metrics.contains(&format!("{gauge} 1")), "{metrics}");
    assert!(metrics.contains(r#"relay_failed_calls_total{cause="401"}"#));
    assert!(
        (service.calls().iter())
            .all(|call| call.header("authorization") == Some("Bearer old-secret"))
    );

    std::fs::write(&file, "new-secret\r\n").unwrap();
    wait_until_all_are_delivered(&relay, produced);
    relay.wait_for(&["header_rotated"]);
    wait_for_page(&rig, &relay, "/metrics", &format!("{gauge} 0"));
    assert_eq!(relay.lines_with("-secret"), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_alone_get_a_401_are_given_up_and_slow_no_others() {
    let rig = rig_on(None).await;
    let service = Service::start(|call| match call.offset() {
        ..20 => StatusCode::UNAUTHORIZED.into_response(),
        _ => ().into_response(),
    })
    .await;
    produce(&rig, 20);
    let relay = Running::start(relay(&rig, &service.url).envs([
        ("KAFKA_NUMBER_RETRY", "1"),
        ("SERVICE_HEADER_X_API_KEY", "'a'"),
        ("SERVICE_HEADERS_X_TENANT", "a"),
    ]));
    relay.wait_for(&["attempt_failed", "HTTP 401", "SERVICE_HEADER_"]);
    let mut produced = 20;
    wait_until("the refused records are given up", WAIT, || {
        produce(&rig, 10);
        produced += 10;
        offsets(&relay, "dead_lettered") == (0..20).collect()
    });
    wait_until("the others are delivered", WAIT, || {
        offsets(&relay, "delivered") == (20..produced).collect()
    });
    assert_eq!(relay.lines_with(r#""event":"throttled""#), [""; 0]);
    relay.wait_for(&["each call has the headers x-api-key"]);
    relay.wait_for(&["SERVICE_HEADER_X_API_KEY is in quotes"]);
    relay.wait_for(&["SERVICE_HEADERS_X_TENANT is ignored"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_are_kept_when_a_body_comes_late_and_dropped_when_it_never_ends() {
    let rig = rig_on(None).await;
    let service = Service::start(|call| {
        let chunks = stream::repeat(Ok::<_, Infallible>(vec![b'.'; 1000]));
        let late = |chunk| tokio::time::sleep(Duration::from_millis(10)).map(|()| chunk);
        let body = match call.offset() {
            0 => Body::from_stream(chunks),
            1 => Body::from_stream(chunks.then(late)),
            _ => Body::from_stream(chunks.take(2).then(late)),
        };
        body.into_response()
    })
    .await;
    produce(&rig, 2000);
    let relay = Running::start(&mut relay(&rig, &service.url));
    wait_until_all_are_delivered(&relay, 2000);
    let connections = BTreeSet::from_iter(service.calls().iter().map(Call::port));
    assert!(
        connections.len() < 1000,
        "{} connections",
        connections.len()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_low_limit_on_open_files_is_raised_and_then_lowers_the_concurrency() {
    let rig = rig_on(None).await;
    let (is_open, gate) = watch::channel(false);
    let service = Service::start_slow(move |_| {
        let mut gate = gate.clone();
        async move {
            _ = gate.wait_for(|is_open| *is_open).await;
            ().into_response()
        }
    })
    .await;
    produce(&rig, 600);
    let mut limited = Command::new("sh");
    let script = r#"ulimit -Sn 100 && ulimit -Hn 400 && exec "$0" service resilient-consumer"#;
    limited.args(["-c", script, RETRY_LAB]).env_clear();
    let command = relay(&rig, &service.url);
    limited.envs(
        command
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    let relay = Running::start(limited.env("CONCURRENCY", "600"));
    relay.wait_for(&["CONCURRENCY is lowered to 136", "ulimit -n"]);
    wait_until("136 calls run at once", WAIT, || {
        service.calls().len() == 136
    });
    is_open.send_replace(true);
    wait_until_all_are_delivered(&relay, 600);
    assert_eq!(offsets(&relay, "attempt_failed"), [].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn ready_names_what_the_start_waits_for_while_health_stays_up() {
    let mut rig = rig_on(None).await;
    rig.stop_mock().await;
    let cluster = rig.embedded.as_ref().unwrap();
    cluster.broker_down(1).unwrap();
    let relay = Running::start(&mut relay(&rig, &rig.mock_url));
    wait_for_page(
        &rig,
        &relay,
        "/ready",
        "503 starting: waiting for the broker",
    );
    assert_eq!(get(&rig, &relay, "/health"), "200 ok\n");
    cluster.broker_up(1).unwrap();
    wait_for_page(
        &rig,
        &relay,
        "/ready",
        "503 starting: waiting for the service",
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real Kafka: make test-kafka"]
async fn real_kafka_a_relay_is_ready_once_it_has_joined_with_partitions_or_without() {
    let rig = rig_on(Some(real_broker())).await;
    let start =
        || Running::start(relay(&rig, &rig.mock_url).env("KAFKA_SESSION_TIMEOUT_MS", "5min"));
    let first = start();
    wait_for_page(&rig, &first, "/ready", "200 ready");
    // A frozen member holds up the rebalance that the next one needs.
    first.signal(Signal::SIGSTOP);
    let second = start();
    wait_for_page(&rig, &second, "/ready", "503 not a member of the group");
    first.signal(Signal::SIGCONT);
    // The topic has one partition.
    for member in [&second, &first] {
        wait_for_page(&rig, member, "/ready", "200 ready");
    }
    rig.delete_topics().await;
}
