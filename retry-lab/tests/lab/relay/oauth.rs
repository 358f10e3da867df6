//! OAuth2's client credentials, toward the service and toward Kafka.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use cluster::now_ms;
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};

use super::service::{Call, Service};
use super::{get, offsets, produce, relay, rig_on, wait_for_page, wait_until_all_are_delivered};
use crate::rig::WAIT;
use crate::support::{PrivateKafka, Running, free_port, lab, text, wait_until};

/// An unsigned JWT, which the broker's validator for tests accepts until it expires.
fn jwt(lifetime_ms: i64) -> String {
    let (iat, exp) = (
        now_ms() as f64 / 1000.0,
        (now_ms() + lifetime_ms) as f64 / 1000.0,
    );
    let parts = [
        json!({"alg": "none"}),
        json!({"sub": "hunter2", "iat": iat, "exp": exp}),
    ];
    let [header, claims] = parts.map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()));
    format!("{header}.{claims}.")
}

/// Of the token in a call, in ms.
fn claim(call: &Call, name: &str) -> i64 {
    let token = call
        .header("authorization")
        .unwrap()
        .strip_prefix("Bearer ")
        .unwrap();
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(token.split('.').nth(1).unwrap())
        .unwrap();
    (serde_json::from_slice::<Value>(&claims).unwrap()[name]
        .as_f64()
        .unwrap()
        * 1000.0) as i64
}

struct Issuer {
    service: Service,
    is_down: Arc<AtomicBool>,
}

impl Issuer {
    async fn start(lifetime_s: i64) -> Self {
        let is_down = Arc::<AtomicBool>::default();
        let fails = Arc::clone(&is_down);
        let service = Service::start(move |call| {
            let login = format!("Basic {}", BASE64_STANDARD.encode("relay:hunter2%26"));
            if fails.load(SeqCst) {
                return StatusCode::SERVICE_UNAVAILABLE.into_response();
            }
            if call.header("authorization") != Some(&login) || call.body != "grant_type=client_credentials&scope=a+b" {
                return (StatusCode::UNAUTHORIZED, Json(json!({"error": "invalid_client"}))).into_response();
            }
            Json(json!({"access_token": jwt(lifetime_s * 1000), "token_type": "Bearer", "expires_in": lifetime_s})).into_response()
        })
        .await;
        Self { service, is_down }
    }

    fn give_to<'a>(&self, command: &'a mut Command, prefix: &str) -> &'a mut Command {
        let variables = [
            ("TOKEN_ENDPOINT_URL", &*self.service.url),
            ("CLIENT_ID", "relay"),
            ("CLIENT_SECRET", "hunter2&"),
            ("SCOPE", "a b"),
        ];
        command.envs(variables.map(|(name, value)| (format!("{prefix}{name}"), value)))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_renewed_in_time_and_an_endpoint_that_is_down_gives_up_no_record() {
    let (rig, issuer) = (rig_on(None).await, Issuer::start(4).await);
    let service = Service::start(|_| ().into_response()).await;
    issuer.is_down.store(true, SeqCst);
    produce(&rig, 1);
    let mut command = relay(&rig, &service.url);
    let relay = Running::start(
        issuer
            .give_to(&mut command, "SERVICE_OAUTH_")
            .env("RUST_LOG", "trace"),
    );
    relay.wait_for(&["token_failed", "HTTP 503"]);
    wait_until("it has asked again and again", WAIT, || {
        issuer.service.calls().len() > 2
    });
    assert!(service.calls().is_empty());
    issuer.is_down.store(false, SeqCst);

    let mut count = 1;
    wait_until("a token has come before the last one's end", WAIT, || {
        produce(&rig, 1);
        count += 1;
        let mut lives = Vec::from_iter(
            service
                .calls()
                .iter()
                .map(|it| (claim(it, "iat"), claim(it, "exp"))),
        );
        lives.sort_unstable();
        lives.dedup();
        assert!(
            lives.windows(2).all(|it| it[1].0 - it[0].0 > 2000),
            "{lives:?}"
        );
        lives.windows(2).any(|it| it[1].0 < it[0].1 - 300)
    });
    wait_until_all_are_delivered(&relay, count);
    let token = service.calls()[0].header("authorization").unwrap()[7..].to_owned();
    assert_eq!(
        [relay.lines_with("hunter2"), relay.lines_with(&token)].concat(),
        [""; 0]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lifetime_may_come_as_a_string() {
    let answer = json!({"access_token": "t", "token_type": "BearerToken", "expires_in": "1799"});
    let issuer = Issuer {
        service: Service::start(move |_| Json(answer.clone()).into_response()).await,
        is_down: Arc::default(),
    };
    let (rig, service) = (
        rig_on(None).await,
        Service::start(|_| ().into_response()).await,
    );
    produce(&rig, 1);
    let relay = Running::start(issuer.give_to(&mut relay(&rig, &service.url), "SERVICE_OAUTH_"));
    wait_until_all_are_delivered(&relay, 1);
    assert_eq!(service.calls()[0].header("authorization"), Some("Bearer t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_token_is_replaced_once_for_all_calls_and_costs_no_attempt() {
    for status in [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN] {
        let (rig, issuer) = (rig_on(None).await, Issuer::start(3600).await);
        let revoked = Arc::new(AtomicI64::new(0));
        let service = Service::start(move |call| {
            // The first token works once.
            match revoked.compare_exchange(0, claim(call, "iat"), SeqCst, SeqCst) {
                Err(first) if first == claim(call, "iat") => status.into_response(),
                _ => ().into_response(),
            }
        })
        .await;
        produce(&rig, 50);
        let relay =
            Running::start(issuer.give_to(&mut relay(&rig, &service.url), "SERVICE_OAUTH_"));
        wait_until_all_are_delivered(&relay, 50);
        assert_eq!(
            (
                issuer.service.calls().len(),
                offsets(&relay, "attempt_failed")
            ),
            (2, [].into())
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_are_forbidden_with_any_token_are_given_up_without_a_token_each() {
    let (rig, issuer) = (rig_on(None).await, Issuer::start(3600).await);
    let service = Service::start(|call| match call.offset() {
        offset @ ..400 if offset % 4 == 0 => StatusCode::FORBIDDEN.into_response(),
        _ => ().into_response(),
    })
    .await;
    produce(&rig, 400);
    let relay = Running::start(issuer.give_to(&mut relay(&rig, &service.url), "SERVICE_OAUTH_"));
    wait_until("they are dead-lettered", WAIT, || {
        // A record is given up only while others succeed.
        produce(&rig, 5);
        offsets(&relay, "dead_lettered") == (0..400).step_by(4).collect()
    });
    // The pauses of 1, 2, 4 s and so on leave room for no more within WAIT.
    assert!(issuer.service.calls().len() <= 9);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: make test-tls"]
async fn tls_the_relay_the_page_and_dead_letters_log_in_to_kafka_with_tokens_that_expire() {
    let secure = format!("127.0.0.1:{}", free_port());
    // With connections.max.reauth.ms, the broker closes a connection that outlives its token.
    let kafka = PrivateKafka::start_with("", |port| {
        let listeners = format!("PLAINTEXT://127.0.0.1:{port},SASL_PLAINTEXT://{secure}");
        format!(
            "listeners={listeners},CONTROLLER://127.0.0.1:{}
             advertised.listeners={listeners}
             connections.max.reauth.ms=60000
             sasl.enabled.mechanisms=OAUTHBEARER
             listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config=\
             org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \
             unsecuredLoginStringClaim_sub=\"broker\";\n",
            port + 1
        )
    });
    let (rig, issuer) = (
        crate::rig::Rig::start(Some(kafka.address()), 1, &[]).await,
        Issuer::start(10).await,
    );
    let login = [
        ("KAFKA_BOOTSTRAP_SERVER", &*secure),
        ("KAFKA_SECURITY_PROTOCOL", "SASL_PLAINTEXT"),
        ("KAFKA_SASL_MECHANISM", "OAUTHBEARER"),
    ];
    let start = |mut command: Command| {
        Running::start(
            issuer
                .give_to(&mut command, "KAFKA_SASL_OAUTHBEARER_")
                .envs(login),
        )
    };
    let service = Service::start(|call| match call.offset() {
        0 => StatusCode::UNPROCESSABLE_ENTITY.into_response(),
        _ => ().into_response(),
    })
    .await;
    let relay = start(relay(&rig, &service.url));
    let mut page = lab(["service", "lag-ui"]);
    page.envs([
        ("KAFKA_TOPIC", &*rig.topic),
        ("LISTEN_ADDR", "127.0.0.1:0"),
        ("LOG_FORMAT", "json"),
    ]);
    let page = start(page);
    wait_for_page(&rig, &relay, "/ready", "200 ready");
    wait_for_page(&rig, &page, "/api/groups", &rig.topic);

    // Every token so far expires while there are none to be had.
    issuer.is_down.store(true, SeqCst);
    wait_for_page(&rig, &relay, "/ready", "503");
    rig.send([BaseRecord::to(&rig.topic).key("key").payload("1")]);
    issuer.is_down.store(false, SeqCst);
    relay.wait_for(&["dead_lettered"]);
    let record = format!("/parts/record?group={}&partition=0&offset=0", rig.topic);
    wait_for_page(&rig, &page, &record, "<dt>replayed</dt><dd>no</dd>");
    assert!(!get(&rig, &page, "/").contains("share groups may be missing"));

    let file = tempfile::NamedTempFile::new().unwrap();
    let replay = |token: &str| {
        std::fs::write(&file, format!("{token}\r\n")).unwrap();
        let mut command = lab(["dead-letters", "replay", &rig.dead_letter_topic, "--yes"]);
        let command = command
            .envs(login)
            .env("KAFKA_SASL_OAUTHBEARER_TOKEN_FILE", file.path());
        text(&command.output().unwrap())
    };
    for (token, printed) in [
        (jwt(-1000), "its token has expired"),
        ("nonsense".to_owned(), "the broker refuses the token"),
        (jwt(600_000), "Replayed 1 of 1"),
    ] {
        let output = replay(&token);
        assert!(output.contains(printed), "{output}");
    }
    relay.wait_for(&["delivered", r#""offset":1"#]);
    wait_for_page(&rig, &page, &record, "<dt>replayed</dt><dd>yes</dd>");
    assert_eq!(
        [relay.lines_with("hunter2"), page.lines_with("hunter2")].concat(),
        [""; 0]
    );
}
