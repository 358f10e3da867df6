//! Comparing what the binary does with what the released one did.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) type Facts = BTreeSet<String>;

pub(crate) const DEADLINE: Duration = Duration::from_secs(90);
const RECORDING_TIME: Duration = Duration::from_secs(30);

/// Fields whose values are names that programs compare with.
const NAMING_FIELDS: [&str; 5] = ["finding", "outcome", "scenario", "state", "trial"];

/// With `RELEASED_BINARY` set, the tests run that binary, and write the files that are missing.
fn released_binary() -> Option<String> {
    std::env::var("RELEASED_BINARY").ok()
}

pub(crate) fn binary() -> String {
    released_binary().unwrap_or_else(|| env!("CARGO_BIN_EXE_retry-lab").to_owned())
}

/// The command, with none of the shell's settings.
pub(crate) fn retry_lab(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    let kept = std::env::vars().filter(|(name, _)| name == "PATH" || name == "TMPDIR");
    command.args(arguments.split_whitespace());
    command.env_clear().envs(kept);
    command
}

pub(crate) fn output_of(command: &mut Command, exit_code: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    let code = output.status.code();
    assert_eq!(code, Some(exit_code), "{command:?}\n{stdout}{stderr}");
    (stdout, stderr)
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/released/78e2d7b")
        .join(name)
}

pub(crate) fn released(name: &str) -> Facts {
    let text = std::fs::read_to_string(fixture(name)).unwrap();
    assert!(!text.is_empty(), "{name} pins nothing");
    text.lines().map(String::from).collect()
}

fn is_recording(name: &str) -> bool {
    released_binary().is_some() && !fixture(name).exists()
}

pub(crate) fn assert_kept(name: &str, facts: &Facts) {
    if is_recording(name) {
        let is_implied = |fact: &&String| {
            let says_more = |rest: &str| rest.starts_with([':', '.', '[']);
            (facts.iter()).any(|other| other.strip_prefix(*fact).is_some_and(says_more))
        };
        let lines: String = (facts.iter().filter(|fact| !is_implied(fact)))
            .map(|fact| format!("{fact}\n"))
            .collect();
        std::fs::write(fixture(name), lines).unwrap();
    }
    let released = released(name);
    let (broken, new) = (&released - facts, facts - &released);
    assert!(
        broken.is_empty(),
        "{name}: no longer true: {broken:#?}\nnew since the release: {new:#?}"
    );
}

/// [`assert_kept`] for facts that take a running stack some time to show.
pub(crate) fn assert_kept_soon(name: &str, mut observe: impl FnMut() -> Facts) {
    let (released, timeout) = match is_recording(name) {
        true => (None, RECORDING_TIME),
        false => (Some(released(name)), DEADLINE),
    };
    let deadline = Instant::now() + timeout;
    loop {
        let facts = observe();
        if Instant::now() > deadline || released.as_ref().is_some_and(|all| facts.is_superset(all))
        {
            return assert_kept(name, &facts);
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}

pub(crate) fn wait_for<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(Instant::now() < deadline, "not within {DEADLINE:?}: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Every field under `path`, and its type. A null says only that the field is there.
pub(crate) fn shape(path: &str, value: &Value) -> Facts {
    let is_name = NAMING_FIELDS.contains(&path.rsplit('.').next().unwrap());
    let one = |kind: &str| Facts::from([format!("{path}: {kind}")]);
    let mut facts = match value {
        Value::Null => Facts::new(),
        Value::Bool(_) => one("boolean"),
        Value::Number(_) => one("number"),
        Value::String(name) if is_name => one(&format!("{name:?}")),
        Value::String(_) => one("string"),
        Value::Array(items) => (items.iter())
            .flat_map(|item| shape(&format!("{path}[]"), item))
            .collect(),
        Value::Object(fields) => (fields.iter())
            .flat_map(|(name, field)| shape(&format!("{path}.{name}"), field))
            .collect(),
    };
    facts.insert(path.to_owned());
    facts
}

pub(crate) fn shape_of_lines(path: &str, lines: &str) -> Facts {
    (lines.lines())
        .flat_map(|line| shape(path, &serde_json::from_str(line).unwrap()))
        .collect()
}
