//! The service as its callers see it.
#![allow(clippy::unwrap_used)]

use std::time::{Duration, Instant};

use common::Shutdown;
use common::settings::Env;
use mock_service::api::{CallOutcome, Hold, LedgerQuery, MockClient, RecordCalls, RecordId};
use reqwest::{Method, RequestBuilder};
use tokio::net::TcpListener;

struct Mock {
    url: String,
    http: reqwest::Client,
    control: MockClient,
}

impl Mock {
    async fn start(variables: &[(&str, &str)]) -> Self {
        let calm = [("PERCENT_OF_ERROR", "0"), ("LATENCY_MS", "0")];
        let env = Env::new(
            mock_service::DEFAULTS,
            calm.iter().chain(variables).copied(),
        );
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            mock_service::run(&env, listener, Shutdown::new())
                .await
                .unwrap()
        });
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self {
            control: MockClient::new(&url).unwrap(),
            url,
            http,
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    fn call(&self, group: &str, partition: i32, offset: i64) -> RequestBuilder {
        let request = self
            .request(Method::POST, "/service")
            .header("x-consumer-group", group);
        request
            .header("idempotency-key", format!("my-topic-{partition}-{offset}"))
            .body("value")
    }

    /// 0 stands for a dropped connection.
    async fn status(&self, group: &str, offset: i64) -> u16 {
        self.call(group, 0, offset)
            .send()
            .await
            .map_or(0, |answer| answer.status().as_u16())
    }

    async fn set(&self, group: Option<&str>, json: &str) {
        self.control
            .set_faults(group, &serde_json::from_str(json).unwrap())
            .await
            .unwrap();
    }

    async fn records(&self, group: &str) -> Vec<RecordCalls> {
        let query = LedgerQuery {
            group: group.into(),
            topic: "my-topic".into(),
            after: 0,
        };
        self.control.ledger_page(&query).await.unwrap().records
    }

    async fn outcomes(&self, group: &str) -> Vec<CallOutcome> {
        self.records(group)
            .await
            .iter()
            .flat_map(|entry| &entry.calls)
            .map(|call| call.outcome)
            .collect()
    }

    async fn held(&self) -> usize {
        self.control.faults().await.unwrap().held.len()
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn the_ledger_has_what_the_caller_saw_and_a_seed_repeats_it() {
    let mut runs = Vec::new();
    for group in ["first", "second"] {
        let mock = Mock::start(&[("PERCENT_OF_ERROR", "75%"), ("SEED", "7")]).await;
        let mut seen = Vec::new();
        for offset in 0..60 {
            seen.push(match mock.status(group, offset).await {
                0 => CallOutcome::Disconnected,
                200 => CallOutcome::Accepted,
                status => CallOutcome::Failed(status),
            });
        }
        assert_eq!(mock.outcomes(group).await, seen);
        assert!(seen.contains(&CallOutcome::Disconnected) && seen.contains(&CallOutcome::Accepted));
        runs.push(seen);
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test]
async fn each_fault_reaches_its_group_only_until_the_reset() {
    let mock = Mock::start(&[]).await;
    mock.set(Some("down"), r#"{"outage_ms": "1h"}"#).await;
    mock.set(
        Some("picky"),
        r#"{"poison": [{"partition": 0, "offset": 1}]}"#,
    )
    .await;
    mock.set(Some("cold"), r#"{"fail_first_attempts": 1}"#)
        .await;
    mock.set(
        Some("busy"),
        r#"{"percent_throttled": 100, "retry_after_seconds": 3}"#,
    )
    .await;
    for (group, expected) in [
        ("down", [503, 503, 503]),
        ("picky", [200, 422, 422]),
        ("cold", [503, 503, 200]),
        ("busy", [429; 3]),
        ("other", [200; 3]),
    ] {
        let statuses = [
            mock.status(group, 0).await,
            mock.status(group, 1).await,
            mock.status(group, 1).await,
        ];
        assert_eq!(statuses, expected, "{group}");
    }
    assert_eq!(
        mock.call("busy", 0, 0).send().await.unwrap().headers()["retry-after"],
        "3"
    );
    mock.control.reset_faults(Some("down")).await.unwrap();
    assert_eq!(
        [mock.status("down", 0).await, mock.status("busy", 0).await],
        [200, 429]
    );
    mock.control.reset_faults(None).await.unwrap();
    assert_eq!(mock.status("busy", 0).await, 200);
}

#[tokio::test]
async fn calls_beyond_the_rate_are_throttled_and_counted_for_each_group() {
    let mock = Mock::start(&[("CALLS_PER_SECOND", "3")]).await;
    let (started, mut accepted) = (Instant::now(), 0);
    let refusal = loop {
        let answer = mock.call("a", 0, accepted as i64).send().await.unwrap();
        if answer.status() != 200 {
            break answer;
        }
        accepted += 1;
        assert!(accepted <= 3 * (started.elapsed().as_secs() + 1));
    };
    assert!(accepted >= 3);
    assert_eq!(refusal.status(), 429);
    assert_eq!(refusal.headers()["retry-after"], "1");
    assert_eq!(mock.status("b", 0).await, 200);
    let line = &mock.control.ledger().await.unwrap().groups[0];
    assert_eq!(
        (line.calls, line.accepted, line.throttled),
        (accepted + 1, accepted, 1)
    );
    mock.set(None, r#"{"calls_per_second": 0}"#).await;
    for offset in 0..10 {
        assert_eq!(mock.status("a", offset).await, 200);
    }
}

#[tokio::test]
async fn a_run_of_records_and_a_key_fail_until_they_are_cured() {
    let mock = Mock::start(&[]).await;
    let statuses = async || {
        let mut seen = Vec::new();
        for (partition, offset, key) in [
            (0, 4, "a"),
            (0, 5, "a"),
            (0, 6, "a"),
            (0, 7, "a"),
            (1, 5, "a"),
            (1, 6, "bad"),
        ] {
            let call = mock
                .call("g", partition, offset)
                .header("x-record-key", key);
            seen.push(call.send().await.unwrap().status().as_u16());
        }
        seen
    };
    let run =
        r#"{"failing": [{"partition": 0, "offset": 5, "count": 2}], "failing_keys": ["bad"]}"#;
    for (change, expected) in [
        (run, [200, 500, 500, 200, 200, 500]),
        (
            r#"{"failing": [], "failing_status": 429}"#,
            [200, 200, 200, 200, 200, 429],
        ),
        (r#"{"failing_keys": []}"#, [200; 6]),
        (r#"{"outage_ms": "1h", "outage_status": 502}"#, [502; 6]),
    ] {
        mock.set(None, change).await;
        assert_eq!(statuses().await, expected, "{change}");
    }
}

#[tokio::test]
async fn a_failing_group_fails_again_after_a_reset() {
    let mock = Mock::start(&[("FAILING_GROUPS", "\"a, b\"")]).await;
    let accepted =
        async || [mock.status("b", 0).await, mock.status("c", 0).await].map(|status| status == 200);
    assert_eq!(accepted().await, [false, true]);
    mock.set(None, r#"{"percent_of_error": 0}"#).await;
    assert_eq!(accepted().await, [true, true]);
    mock.control.reset_faults(None).await.unwrap();
    assert_eq!(accepted().await, [false, true]);
}

#[tokio::test]
async fn a_call_whose_body_never_arrives_is_abandoned() {
    let mock = Mock::start(&[]).await;
    let mut stream = std::net::TcpStream::connect(mock.url.trim_start_matches("http://")).unwrap();
    let head = "POST /service HTTP/1.1\r\nIdempotency-Key: my-topic-0-0\r\nTransfer-Encoding: chunked\r\n\r\n";
    std::io::Write::write_all(&mut stream, head.as_bytes()).unwrap();
    until(async || {
        mock.records("")
            .await
            .first()
            .is_some_and(|entry| entry.in_flight == 1)
    })
    .await;
    drop(stream);
    until(async || mock.outcomes("").await == [CallOutcome::Abandoned]).await;
}

#[tokio::test]
async fn the_next_record_is_poison_for_every_group() {
    let mock = Mock::start(&[]).await;
    mock.status("fast", 0).await;
    mock.set(None, r#"{"poison_next": 1}"#).await;
    for (group, offset, status) in [
        ("slow", 0, 200),
        ("fast", 1, 422),
        ("fast", 2, 200),
        ("slow", 1, 422),
    ] {
        assert_eq!(mock.status(group, offset).await, status, "{group} {offset}");
    }
}

#[tokio::test]
async fn a_held_call_waits_and_meets_the_faults_of_its_release() {
    let mock = Mock::start(&[]).await;
    let hold = Hold {
        partitions: vec![1],
        calls: Some(1),
        ..Hold::default()
    };
    mock.control.hold(None, &hold).await.unwrap();
    assert_eq!(mock.status("g", 0).await, 200);
    let held = tokio::spawn(mock.call("g", 1, 5).send());
    until(async || mock.held().await == 1).await;
    assert_eq!(
        mock.control.faults().await.unwrap().held[0].record,
        Some(RecordId::new(1, 5))
    );
    assert_eq!(mock.call("g", 1, 6).send().await.unwrap().status(), 200);
    assert_eq!(mock.control.ledger().await.unwrap().groups[0].in_flight, 1);
    mock.set(None, r#"{"outage_ms": "1h"}"#).await;
    mock.control.release(None).await.unwrap();
    assert_eq!(held.await.unwrap().unwrap().status(), 503);
}

#[tokio::test]
async fn a_caller_that_hangs_up_abandons_its_call_unless_it_was_accepted() {
    let mock = Mock::start(&[]).await;
    mock.control
        .hold(Some("held"), &Hold::default())
        .await
        .unwrap();
    mock.set(Some("slow"), r#"{"latency_ms": "1h"}"#).await;
    mock.set(Some("mute"), r#"{"percent_unanswered": 100}"#)
        .await;
    for (group, outcome) in [
        ("held", CallOutcome::Abandoned),
        ("slow", CallOutcome::Abandoned),
        ("mute", CallOutcome::Unanswered),
    ] {
        let call = tokio::spawn(mock.call(group, 0, 0).send());
        until(async || !mock.records(group).await.is_empty()).await;
        assert!(!call.is_finished(), "{group}");
        call.abort();
        until(async || mock.outcomes(group).await == [outcome]).await;
        let entry = &mock.records(group).await[0];
        assert_eq!(
            (entry.in_flight, entry.accepted),
            (0, u32::from(group == "mute"))
        );
    }
    assert_eq!(mock.held().await, 0);
}

#[tokio::test]
async fn calls_without_headers_work_and_are_counted() {
    let mock = Mock::start(&[("DEFAULT_GROUP", "mine")]).await;
    assert_eq!(
        mock.request(Method::GET, "/service")
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    for key in ["my-topic:0:1", "my-topic-0-1"] {
        mock.request(Method::POST, "/service")
            .header("idempotency-key", key)
            .send()
            .await
            .unwrap();
    }
    let summary = mock.control.ledger().await.unwrap();
    assert_eq!(
        (
            summary.calls(Some("mine")),
            summary.calls_without_group,
            summary.calls_without_key
        ),
        (3, 3, 2)
    );
    assert_eq!(summary.last_bad_key.as_deref(), Some("my-topic:0:1"));
    assert_eq!(mock.outcomes("mine").await, [CallOutcome::Accepted]);
    assert_eq!(mock.control.clear_ledger().await.unwrap().calls(None), 0);
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_reason_and_changes_nothing() {
    let mock = Mock::start(&[]).await;
    let before = mock.control.faults().await.unwrap();
    let patch = |path, body: &str| {
        mock.request(Method::PATCH, path)
            .header("content-type", "application/json")
            .body(body.to_owned())
    };
    let change = r#"{"percent_of_error": 100}"#;
    let long_list = format!(
        r#"{{"poison": [{}]}}"#,
        vec![r#"{"partition":0,"offset":0}"#; 1001].join(",")
    );
    for (request, status, reason) in [
        (
            patch("/faults", change).header("origin", "http://other.test"),
            403,
            "another site",
        ),
        (
            patch("/faults", change).header("host", "other.test"),
            403,
            "ALLOWED_HOSTS",
        ),
        (
            mock.request(Method::PATCH, "/faults").body(change),
            415,
            "application/json",
        ),
        (
            mock.request(Method::POST, "/service")
                .header("host", "other.test")
                .header("origin", "http://other.test"),
            403,
            "ALLOWED_HOSTS",
        ),
        (
            mock.request(Method::GET, "/service")
                .header("host", "other.test")
                .header("x-consumer-group", "a"),
            403,
            "ALLOWED_HOSTS",
        ),
        (patch("/faults?grup=a", change), 400, "unknown field `grup`"),
        (
            patch("/faults", r#"{"percent_of_error": 200}"#),
            422,
            "percent_of_error",
        ),
        (patch("/faults", &long_list), 422, "at most 1000"),
        (patch("/faults", &" ".repeat(65537)), 413, "65536 bytes"),
        (
            mock.request(Method::DELETE, "/ledger?group=a"),
            400,
            "all groups",
        ),
        (mock.call(&"g".repeat(1025), 0, 0), 431, "1024 bytes"),
        (
            mock.call("g", 0, 0).body(vec![0; 16 * 1024 * 1024 + 1]),
            413,
            "16777216 bytes",
        ),
    ] {
        let answer = request.send().await.unwrap();
        assert_eq!(answer.status(), status, "{reason}");
        let body = answer.text().await.unwrap();
        assert!(body.contains(reason), "{body}");
    }
    assert_eq!(mock.control.faults().await.unwrap(), before);
    assert_eq!(
        mock.call("g", 0, 0)
            .body(vec![0; 3 << 20])
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
}

#[tokio::test]
async fn simulated_calls_reach_the_ledger_whatever_the_faults_and_none_succeeds_unseen() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, stop) = (
        format!("http://{}/service", listener.local_addr().unwrap()),
        Shutdown::new(),
    );
    let env = Env::new(mock_service::DEFAULTS, [("PERCENT_OF_ERROR", "100")]);
    let server = mock_service::run(&env, listener, stop.clone());
    let variables = [
        ("KAFKA_GROUP_ID", "g"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &url),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
    ];
    let simulating = || {
        let env = Env::new(&[common::service::DEFAULTS], variables);
        common::service::Service::new(&env, &Shutdown::new()).unwrap()
    };
    let lesson = simulating();
    let (served, ()) = tokio::join!(server, async {
        lesson.send("t", 0, 0, None, None).await.unwrap();
        let summary = MockClient::new(&url).unwrap().ledger().await.unwrap();
        let line = &summary.groups[0];
        assert_eq!(
            (&*line.group, line.accepted, line.simulated),
            ("g", 1, true)
        );
        stop.cancel();
    });
    served.unwrap();
    let error = lesson.send("t", 0, 1, None, None).await.unwrap_err();
    assert!(
        error.to_string().contains("has not taken this one"),
        "{error}"
    );
    simulating().send("t", 0, 1, None, None).await.unwrap();
}
