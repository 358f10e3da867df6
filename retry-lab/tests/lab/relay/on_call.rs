//! The page and `dead-letters` beside a relay, with no mock service.

use axum::http::StatusCode;
use axum::response::IntoResponse;
use rdkafka::producer::BaseRecord;

use super::service::Service;
use super::{errors_of_dead_letters, get, produce, relay, rig_on, wait_for_page};
use crate::rig::{WAIT, test_broker};
use crate::support::{Running, lab, text, wait_until};

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_the_page_shows_what_really_waits_and_its_command_replays_a_dead_letter() {
    let rig = rig_on(test_broker()).await;
    let service = Service::start(|call| {
        let is_replay = call.header("kafka-header-replay-first-offset") == Some("400");
        let status = match call.header("kafka-key") {
            Some("3" | "5") => StatusCode::INTERNAL_SERVER_ERROR,
            Some("bad") if !is_replay => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::OK,
        };
        status.into_response()
    })
    .await;
    let keys = Vec::from_iter(
        (0..400)
            .map(|it| (it % 20).to_string())
            .chain(["bad".into()]),
    );
    rig.send(
        keys.iter()
            .map(|key| BaseRecord::to(&rig.topic).key(&**key).payload("1")),
    );
    let relay = Running::start(relay(&rig, &service.url).env("KAFKA_NUMBER_RETRY", "-1"));
    let progress = format!("{}-replayed", rig.topic);
    let page = Running::start(lab(["service", "lag-ui"]).envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*rig.broker),
        ("KAFKA_TOPIC", &rig.topic),
        ("KAFKA_GROUP_IDS", &rig.topic),
        ("REPLAY_PROGRESS_TOPIC", &progress),
        ("LISTEN_ADDR", "127.0.0.1:0"),
        ("LOG_FORMAT", "json"),
    ]));
    wait_until("it is all that the two stuck keys have", WAIT, || {
        let groups = get(&rig, &page, "/api/groups");
        groups.contains(r#""lag":398"#)
            && groups.contains(r#""waiting":{"at_least":40,"is_exact":true}"#)
    });
    wait_for_page(&rig, &page, "/", "really waiting");

    let record = format!("/parts/record?group={}&partition=0&offset=400", rig.topic);
    wait_for_page(&rig, &page, &record, "<dt>replayed</dt><dd>no</dd>");
    let html = get(&rig, &page, &record);
    assert!(html.contains("PermanentFailure: HTTP 422"), "{html}");
    let command = html
        .split_once(">retry-lab ")
        .unwrap()
        .1
        .split('<')
        .next()
        .unwrap();
    let words = command.split(' ').map(|word| word.trim_matches('\''));
    let output = lab(words.chain(["--yes"])).output().unwrap();
    assert!(output.status.success(), "{}", text(&output));
    relay.wait_for(&["delivered", r#""offset":401"#]);
    wait_for_page(&rig, &page, &record, "<dt>replayed</dt><dd>yes</dd>");
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusals_body_is_in_the_dead_letter_record_on_request_and_never_in_the_log() {
    for (bytes, error) in [("", "HTTP 422"), ("18", "HTTP 422: hunter2 is no zip")] {
        let rig = rig_on(None).await;
        let answer = (StatusCode::UNPROCESSABLE_ENTITY, "hunter2 is no zip code");
        let service = Service::start(move |_| answer.into_response()).await;
        produce(&rig, 1);
        let variables = [("DEAD_LETTER_BODY_BYTES", bytes), ("RUST_LOG", "trace")];
        let relay = Running::start(relay(&rig, &service.url).envs(variables));
        relay.wait_for(&[r#""event":"dead_lettered""#]);
        assert_eq!(errors_of_dead_letters(&rig), [error]);
        assert_eq!(relay.lines_with("hunter2"), [""; 0]);
    }
}
