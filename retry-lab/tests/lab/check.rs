//! `retry-lab check`, on the stack's own consumers and on programs that are wired up wrongly.

mod as_it_is;
mod billing;
mod meeting_faults;
mod postgres;

use std::collections::BTreeSet;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{RETRY_LAB, Running, json_lines, lab, lab_on_broker};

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
fn either_broker_an_eviction_is_seen_from_the_outside() {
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

/// Checks a shell script, which can tell the test something on descriptor 3.
fn check_script(script: &str, logs: &TempDir) -> Running {
    let mut check = lab(["check", "--json", "--logs"]);
    Running::with_descendants(check.arg(logs.path()).args(["--", "sh", "-c", script]))
}

fn assert_nothing_outlives_the_program(child: &str) {
    let logs = tempfile::tempdir().unwrap();
    let mut check = check_script(&format!("{child} & echo no config file; exit 3"), &logs);
    assert_eq!(check.exit_code_within(Duration::from_secs(60)), Some(1));
    check.wait_for(&[
        "steady",
        "not-wired",
        "exited with code 3",
        "no config file",
    ]);
    assert_eq!(check.lines_with("").len(), 1);
}

fn assert_nothing_outlives_sigkill_of_the_check(launcher: &str) {
    let logs = tempfile::tempdir().unwrap();
    let child = "sh -c 'echo the child runs >&3; exec sleep 300'";
    let mut check = check_script(&format!("{launcher} {child} & exec sleep 300"), &logs);
    check.wait_for(&["the child runs"]);
    check.signal(Signal::SIGKILL);
    assert_eq!(check.exit_code_within(Duration::from_secs(30)), None);
}

#[test]
fn a_program_that_exits_at_once_is_told_so_and_its_children_are_ended() {
    assert_nothing_outlives_the_program("sleep 300");
}

#[test]
fn even_sigkill_of_the_check_leaves_no_program_behind() {
    assert_nothing_outlives_sigkill_of_the_check("");
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux can find such a child")]
fn a_child_that_left_the_process_group_is_ended_too() {
    assert_nothing_outlives_the_program("setsid sleep 300");
    assert_nothing_outlives_sigkill_of_the_check("setsid");
}

#[test]
#[ignore = "needs a minute: make test-long"]
fn long_a_program_that_has_stopped_calling_does_not_pass_sigkill() {
    let folder = tempfile::tempdir().unwrap();
    // The first instance makes one call. The one after the kill would deliver everything.
    let script = r#"mkdir "$1/first" || exec "$0" service resilient-consumer
        curl -s --noproxy '*' -d '' -H "Idempotency-Key: $KAFKA_TOPIC-3-0" "$KAFKA_EXTERNAL_SERVICE_URL"
        exec sleep 300"#;
    let command = [
        "sh",
        "-c",
        script,
        RETRY_LAB,
        folder.path().to_str().unwrap(),
    ];
    assert_eq!(
        check("--trial sigkill", &command, 1).0,
        set(["sigkill:not-exercised"])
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
        set([
            "flaky:lost",
            "outage:lost",
            "poison:lost",
            "scale-in-outage:lost",
            "sigkill-in-retry:lost"
        ])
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
            11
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
