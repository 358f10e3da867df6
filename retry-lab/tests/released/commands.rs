//! Commands, flags, exit codes, and the JSON that the commands print.

use crate::facts::{assert_kept, binary, fixture, output_of, retry_lab, shape_of_lines};
use crate::stack::CONSUMERS;

/// `--help` at the end stops a command once all before it has been accepted. So an alias that the
/// help no longer lists passes too.
#[test]
fn every_command_and_flag_is_accepted() {
    let broker = "--bootstrap-server 127.0.0.1:1";
    let trials = "steady,flaky,slow,outage,poison,scale,sigterm,sigkill,freeze";
    let findings = "duplicated,reordered,blocked,dead-lettered";
    let added_trials = "throttle,quiet-outage,dead-letters-refused,odd-records,broker-restart";
    let source = format!(
        "orders-dlt --group g --original-topic t --error e --key k --since 90m --until 2026-03-01 \
         --record 0@1 --record 0@2 --progress-topic p --timeout 5s {broker}"
    );
    let packages = "no-retry limited infinite poll-violation rebalance offsets resilient";
    let mut lines = vec![
        "--version".to_owned(),
        "-V".to_owned(),
        "list --json".to_owned(),
        format!("up producer lag-ui --no-deps --set producer.KEY_COUNT=1 {broker}"),
        format!("run a b.toml --set KEY_COUNT=1 --speed 2.5 --jobs 32 --json --logs x {broker}"),
        "run --all -j 2".to_owned(),
        format!("check --trial {trials} --fail-on {findings} --poll-interval 5m {broker}"),
        "check --jobs 2 --json --logs x".to_owned(),
        "check -j 2".to_owned(),
        // Since 6fd061e.
        "up --broker embedded".to_owned(),
        "run --all --broker kafka".to_owned(),
        "compare --broker kafka-java".to_owned(),
        "service retry-topics-consumer".to_owned(),
        "service share-consumer".to_owned(),
        format!("check --trial {added_trials} --strict --extra-time 2m --junit x --config x"),
        "check --all --broker kafka --record x --id a --id b --key @x --header a=b".to_owned(),
        "check --env A={topic} --topic t --group g --output-topic {topic}-out".to_owned(),
        "check --dead-letter-topic {topic}.DLT --retry-topic r --proxy db:1 --stored x".to_owned(),
        "check --response @x --response-status 201 --response-header a=b".to_owned(),
        "check --stub /charges/*=404 --delivery POST".to_owned(),
        format!("dead-letters list {source} --json"),
        format!("dead-letters show {source} --json"),
        "dead-letters show orders-dlt 0@17".to_owned(),
        format!("dead-letters replay {source} --yes --to t --rate 5 --limit 5 --again"),
    ];
    let services = ["producer", "mock-service", "lag-ui"]
        .iter()
        .chain(&CONSUMERS);
    lines.extend(services.map(|name| format!("service {name}")));
    lines.extend((packages.split(' ')).map(|name| format!("service consumer-{name}")));
    for line in lines {
        output_of(retry_lab(&line).arg("--help"), 0);
    }
    for unknown in ["list --jsn", "check --trial stedy", "service prodcer"] {
        output_of(retry_lab(unknown).arg("--help"), 2);
    }
}

#[test]
fn list_has_its_fields_and_scenarios() {
    let (lines, _) = output_of(&mut retry_lab("list --json"), 0);
    assert_kept("list.txt", &shape_of_lines("list", &lines));
}

#[test]
fn check_has_its_fields_and_exits_with_1_for_a_loss() {
    let logs = tempfile::tempdir().unwrap();
    let mut check = retry_lab("check --json --trial steady,poison --logs");
    check.arg(logs.path());
    check.args(["--", &binary(), "service", "no-retry-consumer"]);
    let (lines, _) = output_of(&mut check, 1);
    assert_kept("check.txt", &shape_of_lines("check", &lines));
}

#[test]
fn check_gives_a_program_its_variables() {
    let folder = tempfile::tempdir().unwrap();
    let mut check = retry_lab("check --trial steady --logs .");
    check.args(["--", "sh", "-c", "env >variables"]);
    output_of(check.current_dir(&folder), 1);
    let variables = std::fs::read_to_string(folder.path().join("variables")).unwrap();
    let prefixes = ["KAFKA_", "DEAD_", "DURATION_", "SERVICE_"];
    let names = (variables.lines())
        .filter(|line| prefixes.iter().any(|prefix| line.starts_with(prefix)))
        .map(|line| line.split_once('=').unwrap().0.to_owned());
    assert_kept("check-variables.txt", &names.collect());
}

#[test]
fn check_reads_its_file_and_fills_in_the_placeholders() {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    std::fs::copy(fixture("6fd061e/retry-lab.toml"), file("retry-lab.toml")).unwrap();
    std::fs::write(file("order.json"), r#"{"id": "70482913"}"#).unwrap();
    output_of(retry_lab("check").current_dir(&folder), 1);

    let variables = std::fs::read_to_string(file("variables")).unwrap();
    let value = |name| variables.lines().find_map(|line| line.strip_prefix(name));
    let names = "orders billing orders.DLT orders-out 12000 6000";
    assert_eq!(value("NAMES="), Some(names));
    assert_eq!(value("LEFT_ALONE="), Some("${topic}"));
    let without_ports = value("PLACES=").unwrap().replace(char::is_numeric, "");
    assert_eq!(without_ports, "...: http://...: ...  ");
    let report = std::fs::read_to_string(file("report.xml")).unwrap();
    assert!(report.contains("<testcase") && report.contains("<failure"));
    assert!(file("logs").is_dir());
}
