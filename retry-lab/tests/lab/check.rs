//! `retry-lab check`, on the stack's own consumers and on programs that are wired up wrongly.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{
    RETRY_LAB, Running, json_lines, lab, lab_on_broker, processes_marked, unique, wait_until,
};

/// Returns each failing finding as `trial:finding`, and the reports.
fn check(options: &str, command: &[&str], code: i32) -> (BTreeSet<String>, Vec<Value>) {
    let logs = tempfile::tempdir().unwrap();
    let mut check = lab_on_broker(["check", "--json"]);
    let reports = json_lines(
        check
            .arg("--logs")
            .arg(logs.path())
            .args(options.split_whitespace())
            .arg("--")
            .args(command),
        code,
    );
    let mut failing = BTreeSet::new();
    for report in &reports {
        for finding in report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|finding| finding["fails"] == true)
        {
            failing.insert(format!("{}:{}", report["trial"], finding["finding"]).replace('"', ""));
        }
    }
    (failing, reports)
}

fn set<const N: usize>(findings: [&str; N]) -> BTreeSet<String> {
    findings.map(String::from).into()
}

#[test]
fn an_eviction_is_seen_from_the_outside() {
    let (failing, reports) = check(
        "--trial outage --poll-interval 4s",
        &[RETRY_LAB, "service", "max-poll-internal-raising-consumer"],
        1,
    );
    assert_eq!(failing, set(["outage:evicted"]));
    assert_eq!(reports[0]["evictions"], 1);
}

#[test]
fn the_default_offset_handling_loses_the_record_in_hand() {
    let (failing, reports) = check(
        "--trial sigkill --poll-interval 4s",
        &[RETRY_LAB, "service", "offsets-consumer"],
        1,
    );
    assert_eq!(failing, set(["sigkill:lost"]));
    assert_eq!(
        reports[0]["findings"][0]["records"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
}

#[test]
fn a_blocked_partition_fails_on_request() {
    let (failing, _) = check(
        "--trial poison --fail-on blocked --poll-interval 3s",
        &[RETRY_LAB, "service", "infinite-retries-consumer"],
        1,
    );
    assert_eq!(failing, set(["poison:blocked"]));
}

#[test]
fn a_program_that_exits_at_once_is_told_so_and_its_children_are_ended() {
    let mark = unique("check");
    let script =
        format!("export MARK={mark}; sleep 300 & setsid sleep 300 & echo no config file; exit 3");
    let (failing, reports) = check("", &["sh", "-c", &script], 1);
    assert_eq!(failing, set(["steady:not-wired"]));
    let cause = reports[0]["findings"][0]["cause"].as_str().unwrap();
    assert!(
        cause.contains("exited with code 3") && cause.contains("no config file"),
        "{cause}"
    );
    assert_eq!(processes_marked(&mark), [""; 0]);
}

#[test]
fn even_sigkill_of_the_check_leaves_no_program_behind() {
    let (mark, logs) = (unique("check"), tempfile::tempdir().unwrap());
    let script = format!("export MARK={mark}; setsid sleep 300 & exec sleep 300");
    let check = Running::start(
        lab(["check", "--logs"])
            .arg(logs.path())
            .args(["--", "sh", "-c", &script]),
    );
    wait_until("both run", Duration::from_secs(60), || {
        processes_marked(&mark).len() == 2
    });
    check.signal(Signal::SIGKILL);
    wait_until("both end", Duration::from_secs(30), || {
        processes_marked(&mark).is_empty()
    });
}

#[test]
fn healthy_records_in_the_dead_letters_are_reported() {
    let command = [
        "env",
        "KAFKA_NUMBER_RETRY=0",
        RETRY_LAB,
        "service",
        "resilient-consumer",
    ];
    assert_eq!(
        check("--trial flaky --fail-on dead-lettered", &command, 1).0,
        set(["flaky:dead-lettered"])
    );
}

#[test]
#[ignore = "needs a minute: make test-long"]
fn long_a_second_instance_that_never_joins_is_no_pass() {
    let lock = tempfile::NamedTempFile::new().unwrap();
    let command = [
        "flock",
        lock.path().to_str().unwrap(),
        RETRY_LAB,
        "service",
        "resilient-consumer",
    ];
    assert_eq!(
        check("--trial scale", &command, 1).0,
        set(["scale:not-exercised"])
    );
}

#[test]
#[ignore = "needs a minute: make test-long"]
fn long_a_program_that_starts_slowly_beside_others_is_waited_for() {
    let script = r#"case $KAFKA_TOPIC in *steady*) sleep 5 ;; *) sleep 35 ;; esac
        exec "$0" service resilient-consumer"#;
    assert_eq!(
        check("--trial steady,poison", &["sh", "-c", script, RETRY_LAB], 0)
            .1
            .len(),
        2
    );
}

#[test]
fn a_program_that_omits_the_header_is_told_so() {
    let script = r#"address=${KAFKA_EXTERNAL_SERVICE_URL#http://}; address=${address%/*}
        exec 3<>"/dev/tcp/${address/:/\/}"
        printf 'POST /service HTTP/1.1\r\nHost: %s\r\nContent-Length: 0\r\n\r\n' "$address" >&3; read -r <&3"#;
    let (_, reports) = check("", &["bash", "-c", script], 1);
    assert!(
        reports[0]["findings"][0]["cause"]
            .as_str()
            .unwrap()
            .contains("no Idempotency-Key"),
        "{reports:?}"
    );
}

#[test]
#[ignore = "needs six minutes: make test-long"]
fn long_check_tells_the_lessons_apart() {
    let all_trials = |service, code| check("", &[RETRY_LAB, "service", service], code);
    assert_eq!(
        all_trials("no-retry-consumer", 1).0,
        set(["flaky:lost", "outage:lost", "poison:lost"])
    );
    assert_eq!(
        all_trials("max-poll-internal-raising-consumer", 1).0,
        set(["outage:evicted", "poison:lost"])
    );
    for service in ["infinite-retries-consumer", "resilient-consumer"] {
        let (_, reports) = all_trials(service, 0);
        assert_eq!(
            reports
                .iter()
                .filter(|report| report["passed"] == true && report["evictions"] == 0)
                .count(),
            9
        );
    }
    let (_, reports) = check("", &["sleep", "300"], 1);
    assert!(
        reports[0]["findings"][0]["cause"]
            .as_str()
            .unwrap()
            .contains("never called"),
        "{reports:?}"
    );
}
