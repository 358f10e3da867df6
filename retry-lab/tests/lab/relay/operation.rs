//! The relay's start, its probes, its credentials and its limits.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use futures_util::{FutureExt, StreamExt, stream};
use rdkafka::mocking::MockCluster;

use super::*;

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
