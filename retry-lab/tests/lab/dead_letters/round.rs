//! The manual's recipe, with its commands taken from the page.

use audit::{Auditor, Target};
use mock_service::api::RecordId;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::assert_has;
use crate::rig::WAIT;
use crate::support::{Running, json_lines, lab, text, wait_until};

const PAGE: &str = include_str!("../../../../docs/on-call.md");

/// The lines of the recipe that call `program`, without it and without their comments.
fn steps(program: &str) -> impl Iterator<Item = &'static str> {
    let (_, recipe) = PAGE.split_once("## Dead letters").unwrap();
    let lines = recipe.lines().take_while(|line| !line.starts_with("## "));
    lines.filter_map(move |line| line.strip_prefix(program)?.split(" #").next())
}

#[test]
fn poison_is_dead_lettered_and_after_the_cure_replayed_and_delivered() {
    let (mut commands, mut calls) = (steps("retry-lab "), steps("curl -X "));
    let mut up = lab(commands.next().unwrap().split_whitespace());
    let stack = Running::with_descendants(up.args(["--set", "LISTEN_ADDR=127.0.0.1:0"]));
    let broker = stack
        .url_after("broker on 127.0.0.1:")
        .replace("http://", "");
    let mock_url = stack.url_after("mock-service on http://127.0.0.1:");
    stack.wait_for(&["resilient-consumer", "delivered"]);

    let runtime = Runtime::new().unwrap();
    let mut call_next = || {
        let line = calls.next().unwrap();
        let (method, _) = line.split_once(" localhost:8090/faults").unwrap();
        let body = line
            .split_once("-d '")
            .map_or("", |it| it.1.trim_end_matches([' ', '\'']));
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let request = http.request(method.parse().unwrap(), format!("{mock_url}/faults"));
        let request = request
            .header("content-type", "application/json")
            .body(body);
        let answer = runtime.block_on(async { request.send().await });
        answer.unwrap().error_for_status().unwrap();
    };
    let on_broker = |line: &str| {
        let mut command = lab(line.split_whitespace().map(|word| word.trim_matches('\'')));
        command.env("KAFKA_BOOTSTRAP_SERVER", &broker);
        command
    };
    let mut run_next = || {
        let output = on_broker(commands.next().unwrap()).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
        text(&output)
    };
    let all_of = |topic| {
        json_lines(
            &mut on_broker(&format!("dead-letters list --json {topic}")),
            0,
        )
    };

    call_next();
    wait_until("two are dead-lettered", WAIT, || {
        all_of("sample-retry-dlt").len() >= 2
    });
    assert_has(
        &run_next(),
        &["resilient-consumer-group", "PermanentFailure: HTTP 422"],
    );
    assert_has(&run_next(), &["user-1", "HTTP 422"]);
    call_next();
    assert_has(&run_next(), &["Would replay"]);
    assert_has(&run_next(), &["Replayed"]);
    assert_eq!((commands.next(), calls.next()), (None, None));

    let mut dead_letters = all_of("sample-retry-dlt");
    dead_letters.retain(|record| record["replayed"] == true);
    assert!(dead_letters.len() >= 2);
    let records = all_of("sample-retry");
    let copy_of = |dead_letter: &Value| {
        let same = records
            .iter()
            .filter(|it| it["value"] == dead_letter["value"]);
        let [original, copy] = Vec::from_iter(same).try_into().unwrap();
        assert_eq!(original["offset"], dead_letter["original_offset"]);
        let [partition, offset] = ["partition", "offset"].map(|it| copy[it].as_i64().unwrap());
        RecordId::new(partition as i32, offset)
    };
    let copies = dead_letters.iter().map(copy_of).collect();
    let target = Target {
        topic: "sample-retry",
        dead_letter_topic: Some("sample-retry-dlt"),
        mock_url: &mock_url,
        whole_history: true,
    };
    let mut config = rdkafka::ClientConfig::new();
    let auditor = Auditor::new(config.set("bootstrap.servers", &broker), target).unwrap();
    wait_until("each copy is delivered", WAIT, || {
        let audit = runtime.block_on(auditor.audit("resilient-consumer-group"));
        audit.is_ok_and(|audit| audit.verdict.delivered.is_superset(&copies))
    });
}
