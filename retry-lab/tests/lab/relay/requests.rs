//! What a call carries, where it goes, and what of it reaches a log.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use rdkafka::message::{Header, OwnedHeaders};

use super::*;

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
