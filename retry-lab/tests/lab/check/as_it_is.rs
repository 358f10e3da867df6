//! `check` on a program that was not written for it.

use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::billing;
use crate::support::{RETRY_LAB, Running, json_lines, lab, lab_on_broker, text};

const ID: &str = "7f3c2a10-5b1e-4c8d-9a77-0e2d6c41b9f3";
const WIRING: &str = "--record order.json --json \
    --env BROKERS={broker} --env ORDERS_TOPIC={topic} --env GROUP={group} \
    --env SESSION={session_timeout_ms} --env POLL={poll_interval_ms}";
const HTTP: &str = "--env API={service} --poll-interval 3s";

fn folder_with_order() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let order = format!("\u{feff}{{\"id\": \"{ID}\", \"cents\": 1999}}\r\n");
    std::fs::write(folder.path().join("order.json"), order).unwrap();
    folder
}

/// Checks `billing`. `options` are split at blanks, and `more` are not.
pub(super) fn reports(
    check: Command,
    habits: &str,
    options: &str,
    more: &[&str],
    code: i32,
) -> Vec<Value> {
    let folder = folder_with_order();
    json_lines(&mut command(check, &folder, habits, options, more), code)
}

fn command(
    mut check: Command,
    folder: &TempDir,
    habits: &str,
    options: &str,
    more: &[&str],
) -> Command {
    check.env("TMPDIR", folder.path());
    check.current_dir(folder).args(["check", "--id", ID]);
    check.args(WIRING.split_whitespace().chain(options.split_whitespace()));
    check
        .args(more)
        .args(["--env", &format!("HABITS={habits}"), "--"]);
    check.arg(std::env::current_exe().unwrap());
    check.args(billing::ARGUMENTS.split(' '));
    check
}

pub(super) fn over_http(habits: &str, options: &str, code: i32) -> Vec<Value> {
    reports(lab([]), habits, &format!("{HTTP} {options}"), &[], code)
}

/// A real broker may take no session under 6 s, and so no shorter poll interval.
pub(super) fn on_either(habits: &str, options: &str, code: i32) -> Vec<Value> {
    reports(
        lab_on_broker([]),
        habits,
        &format!("--poll-interval 6s {options}"),
        &[],
        code,
    )
}

/// Each trial as `name result finding…`, in the order of their names.
pub(super) fn summary(reports: &[Value]) -> Vec<String> {
    let line = |report: &Value| {
        let findings = report["findings"].as_array().unwrap().iter();
        let words = [&report["trial"], &report["result"]].into_iter();
        let words = words.chain(findings.map(|it| &it["finding"]));
        Vec::from_iter(words.map(|word| word.as_str().unwrap())).join(" ")
    };
    let mut lines = Vec::from_iter(reports.iter().map(line));
    lines.sort();
    lines
}

#[track_caller]
pub(super) fn assert_finds(reports: &[Value], expected: &[&str], in_a_cause: &str) {
    let all = serde_json::to_string(reports).unwrap();
    assert_eq!(summary(reports), expected, "{all}");
    assert!(all.contains(in_a_cause), "{all}");
}

#[test]
fn a_record_behind_the_commit_is_not_lost_while_the_program_waits_to_call_again() {
    let habits = "stores-early,sleeps-and-retries,dies-on-sigterm";
    let reports = over_http(habits, "--trial quiet-outage", 1);
    assert_eq!(summary(&reports), ["quiet-outage failed evicted"]);
}

#[test]
fn gzipped_batches_are_delivered_and_a_token_can_be_fetched_first() {
    let options = r#"--trial flaky,poison --env DEAD_LETTERS={dead_letters} --stub /oauth/token={"access_token":"t"}"#;
    let reports = over_http("batches,logs-in", options, 0);
    assert_eq!(summary(&reports), ["flaky passed", "poison passed"]);
    assert_eq!(reports[0]["delivered"], reports[0]["records"]);
    assert_eq!(reports[1]["dead_lettered"], 1);
}

#[test]
fn either_broker_default_timeouts_and_latest_are_told_and_lose_nothing() {
    let reports = on_either(
        "own-timeouts,latest",
        "--env API={service} --trial steady,quiet-outage",
        0,
    );
    let expected = [
        "quiet-outage inconclusive not-exercised",
        "steady warned starts-at-latest",
    ];
    assert_finds(&reports, &expected, "add --poll-interval 300s");
}

#[test]
fn either_broker_an_ignored_refusal_of_the_dead_letter_topic_is_a_loss() {
    let options =
        "--env API={service} --env DEAD_LETTERS={dead_letters} --trial dead-letters-refused";
    let reports = on_either("ignores-write-errors", options, 1);
    assert_finds(
        &reports,
        &["dead-letters-refused failed lost"],
        "refused writes",
    );
}

#[test]
fn either_broker_a_record_in_a_retry_topic_waits_and_is_lost_only_when_that_drops_it() {
    let options = "--env API={service} --trial flaky --env RETRY_TOPIC={topic}-retry --retry-topic {topic}-retry";
    let reports = on_either("writes-retries,reads-retries", options, 0);
    assert_eq!(reports[0]["delivered"], reports[0]["records"]);
    let outage = options.replace("flaky", "quiet-outage");
    let reports = over_http(
        "writes-retries,reads-retries,drops",
        &outage.replace("--env API={service}", ""),
        1,
    );
    assert_finds(
        &reports,
        &["quiet-outage failed lost"],
        "was last in retry-lab-",
    );
}

#[test]
fn a_dead_letter_topic_of_its_own_is_found_and_an_unexplained_one_is_no_loss() {
    let reports = over_http("", "--trial poison --env DEAD_LETTERS=billing.DLQ", 0);
    assert_eq!(
        (summary(&reports), &reports[0]["dead_lettered"]),
        (vec!["poison passed".to_owned()], &1.into())
    );
    let reports = over_http("", "--trial poison --env DEAD_LETTERS=attic", 1);
    assert_finds(&reports, &["poison failed unknown"], "They are in attic.");
}

#[test]
fn a_dead_letter_record_without_the_id_is_known_by_each_frameworks_headers() {
    for prefix in [
        "__streams.errors.",
        "x-original-",
        "dead-letter-",
        "__dlq.errors.",
    ] {
        let options =
            format!("--trial poison --env DEAD_LETTERS={{dead_letters}} --env PREFIX={prefix}");
        let reports = over_http("names-only-the-origin", &options, 0);
        assert_eq!(summary(&reports), ["poison passed"], "{prefix}");
        assert_eq!(reports[0]["dead_lettered"], 1, "{prefix}");
    }
}

#[test]
fn either_broker_an_output_topic_is_a_sink_that_can_refuse_writes() {
    let options = "--output-topic {topic}-out --env INVOICES={output_topic} --trial steady,flaky,quiet-outage";
    let reports = on_either("drops", options, 1);
    let expected = [
        "flaky inconclusive not-exercised",
        "quiet-outage failed lost",
        "steady passed",
    ];
    assert_finds(&reports, &expected, "never arrived");
}

#[test]
fn a_crash_names_the_odd_record_that_came_before_it() {
    let reports = over_http("trusts-values", "--trial odd-records", 1);
    assert_finds(
        &reports,
        &["odd-records failed crashed unfinished"],
        "produce a tombstone",
    );
}

#[test]
fn a_hasty_retry_after_429_fails_only_with_strict_and_junit_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let junit = folder.path().join("reports/check.xml");
    let options = format!("--trial throttle --strict --junit {}", junit.display());
    assert_eq!(
        summary(&over_http("", &options, 1)),
        ["throttle failed ignored-retry-after"]
    );
    let junit = std::fs::read_to_string(junit).unwrap();
    assert!(junit.contains(r#"failures="1""#), "{junit}");
    assert!(
        junit.contains(r#"<failure message="ignored-retry-after">"#),
        "{junit}"
    );
}

#[test]
fn a_program_that_is_not_wired_up_is_told_what_was_seen() {
    let reports = over_http("", "--env GROUP=billing", 1);
    assert_finds(
        &reports,
        &["steady failed not-wired"],
        r#"Its group is \"billing\"."#,
    );
}

#[test]
fn a_committed_file_serves_a_program_whose_names_are_fixed() {
    let folder = folder_with_order();
    let mut command = vec![std::env::current_exe().unwrap().display().to_string()];
    command.extend(billing::ARGUMENTS.split(' ').map(String::from));
    let file = format!(
        r#"command = {command:?}
        record = "order.json"
        id = "{ID}"
        topic = "orders"
        group = "billing"
        trials = ["steady"]
        delivery = "PUT /v1/charges"
        stub = "GET /orders/*=404"
        logs = "logs"
        [env]
        BROKERS = "{{broker}}"
        API = "http://{{service_host}}:{{service_port}}"
        ORDERS_TOPIC = "orders"
        GROUP = "billing"
        HABITS = "own-timeouts,looks-up"
        "#
    );
    std::fs::write(folder.path().join("retry-lab.toml"), file).unwrap();
    let output = lab(["check"]).current_dir(&folder).output().unwrap();
    assert!(
        text(&output).contains("1 of 1 trials passed"),
        "{}",
        text(&output)
    );
}

#[test]
fn bad_use_is_refused_with_its_cause() {
    let folder = folder_with_order();
    for (options, message) in [
        ("--record order.json", "--record and --id go together"),
        ("--record order.json --id 4711", "is not in the record"),
        ("--record order.json --id 19", "too short"),
        ("--record /dev/zero --id 4711", "too big"),
        ("--env B={brokers}", "the nearest is {broker}"),
        ("--env O={output_topic}", "needs --output-topic"),
        ("--proxy 127.0.0.1:5432", "--proxy and --stored go together"),
        ("--topic a --output-topic a", "named for two purposes"),
        ("--delivery charges", "expected a method"),
        ("--trial stedy", "the nearest is steady"),
        ("--trial absent.toml", "cannot read absent.toml"),
        ("--seed 1", "--seed needs --explore"),
        ("--explore 10", "unclear"),
        ("--config absent.toml", "cannot read absent.toml"),
    ] {
        let mut check = lab(["check"].into_iter().chain(options.split(' ')));
        let output = check
            .args(["--", "true"])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(2), "{options}");
        assert!(text(&output).contains(message), "{}", text(&output));
    }
}

#[test]
#[ignore = "needs Kafka: make test-kafka"]
fn real_kafka_shows_the_poll_interval_under_the_new_protocol_too() {
    let reports = on_either(
        "new-protocol",
        "--env API={service} --trial quiet-outage",
        0,
    );
    assert_finds(
        &reports,
        &["quiet-outage inconclusive not-exercised"],
        "It joined with 300s",
    );
}

#[test]
#[ignore = "needs Kafka: make test-kafka"]
fn real_kafka_serves_fixed_names_in_turn_and_keeps_what_is_not_the_checks() {
    let name = format!("orders-{}", rand::random::<u32>());
    let options = format!(
        "--env API={{service}} --env DEAD_LETTERS={{dead_letters}} --topic {name} --group {name} --trial steady,poison,broker-restart"
    );
    let expected = [
        "broker-restart inconclusive not-exercised",
        "poison passed",
        "steady passed",
    ];
    assert_finds(&on_either("", &options, 0), &expected, "never restarted");

    // While one check runs, its topic and its group are someone else's to a second one.
    let logs = tempfile::tempdir().unwrap();
    let check = |options: &[&str]| {
        let mut check = lab_on_broker(["check", "--trial", "flaky", "--logs"]);
        check.arg(logs.path()).args(options).args([
            "--",
            "sh",
            "-c",
            "echo started >&3; exec sleep 300",
        ]);
        check
    };
    let mut first = Running::with_descendants(&check(&["--topic", &name, "--group", &name]));
    first.wait_for(&["started"]);
    for (option, refusal) in [
        ("--topic", "exists, and a check"),
        ("--group", "has the group"),
    ] {
        let output = check(&[option, &name]).output().unwrap();
        assert!(
            output.status.code() == Some(2) && text(&output).contains(refusal),
            "{}",
            text(&output)
        );
    }
    first.signal(Signal::SIGINT);
    assert_eq!(first.exit_code_within(Duration::from_secs(60)), Some(130));
}

#[test]
#[ignore = "needs Kafka: make test-kafka"]
fn real_kafka_loses_the_group_of_a_program_that_never_leaves_it() {
    let (folder, options) = (
        folder_with_order(),
        "--env API={service} --trial steady --env SESSION=20000 --env POLL=20000",
    );
    let output = command(lab_on_broker([]), &folder, "dies-on-sigterm", options, &[]).output();
    let output = output.unwrap();
    assert!(
        output.status.success() && !text(&output).contains("could not remove"),
        "{}",
        text(&output)
    );
}

#[test]
fn a_poison_record_in_a_bulk_request_is_named() {
    let reports = over_http("batches,never-splits", "--trial poison", 0);
    assert_finds(&reports, &["poison warned blocked"], "share its request");
    assert_eq!(reports[0]["findings"][0]["records"][0]["offset"], 5);
}

#[test]
fn each_result_is_printed_at_once_and_ctrl_c_prints_the_card() {
    let logs = tempfile::tempdir().unwrap();
    let mut check = lab(["check", "--trial", "steady,outage", "--poll-interval", "1h"]);
    check.arg("--logs").arg(logs.path());
    let mut check = Running::start(check.args(["--", RETRY_LAB, "service", "resilient-consumer"]));
    check.wait_for(&["steady passed after"]);
    check.signal(Signal::SIGINT);
    assert_eq!(check.exit_code_within(Duration::from_secs(60)), Some(130));
    check.wait_for(&["outage", "not run"]);
    check.wait_for(&["1 of 2 trials passed", "Not tested"]);
}

#[test]
fn a_restart_of_the_broker_is_no_eviction_and_loses_nothing() {
    let report = &reports(
        lab([]),
        "",
        "--env API={service} --trial broker-restart",
        &[],
        0,
    )[0];
    assert_eq!(
        (&report["delivered"], &report["evictions"]),
        (&report["records"], &0.into())
    );
}

#[test]
#[ignore = "needs two minutes: make test-long"]
fn long_a_careful_program_fails_no_trial() {
    let options = "--all --env API={service} --env DEAD_LETTERS={dead_letters}";
    for report in reports(lab([]), "two-members", options, &[], 0) {
        assert_eq!(
            (&report["lost"], &report["evictions"]),
            (&0.into(), &0.into())
        );
        assert_ne!(report["result"], "inconclusive", "{report}");
    }
}

#[test]
#[ignore = "needs three minutes: make test-long"]
fn long_what_takes_a_timeout_to_tell() {
    let reports = over_http("sends-no-id", "", 1);
    assert_finds(
        &reports,
        &["steady failed not-wired"],
        "Requests with no record: POST /charges",
    );
    let reports = over_http("", "--env ORDERS_TOPIC=orders", 1);
    assert_finds(
        &reports,
        &["steady failed not-wired"],
        "name its own with --topic",
    );
    let reports = over_http("", "--env INVOICES=invoices", 1);
    assert_finds(
        &reports,
        &["steady failed not-wired"],
        "name it with --output-topic",
    );
    let reports = over_http(
        "writes-retries",
        "--trial quiet-outage --env RETRY_TOPIC=again.retry",
        0,
    );
    assert_finds(
        &reports,
        &["quiet-outage inconclusive waiting"],
        "They are in again.retry.",
    );
    let reports = over_http("looks-up", "--trial steady", 0);
    assert_finds(
        &reports,
        &["steady inconclusive not-exercised"],
        "Only GET or HEAD",
    );
}
