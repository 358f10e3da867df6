//! Comparing what the binary does with what the released one did.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

pub(crate) type Facts = BTreeSet<String>;

/// The oldest first.
pub(crate) const RELEASES: [&str; 2] = ["78e2d7b", "6fd061e"];

pub(crate) const DEADLINE: Duration = Duration::from_secs(90);
const RECORDING_TIME: Duration = Duration::from_secs(30);

/// Fields whose values are names that programs compare with.
const NAMING_FIELDS: [&str; 6] = ["finding", "outcome", "result", "scenario", "state", "trial"];

/// With `RELEASED_BINARY` set, the tests run that binary as the last release, and write the files
/// that its folder lacks.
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

/// `path` begins with a release's folder.
pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/released")
        .join(path)
}

fn files(name: &str) -> [PathBuf; RELEASES.len()] {
    RELEASES.map(|release| fixture(release).join(name))
}

fn facts_so_far(name: &str) -> Facts {
    let files = files(name).into_iter().filter(|file| file.exists());
    let text: String = files.map(|file| read_to_string(file).unwrap()).collect();
    text.lines().map(String::from).collect()
}

/// The lines of that file, in every release that has it.
pub(crate) fn released(name: &str) -> Facts {
    let facts = facts_so_far(name);
    assert!(!facts.is_empty(), "{name} pins nothing");
    facts
}

pub(crate) fn is_recording(name: &str) -> bool {
    released_binary().is_some() && !files(name).last().unwrap().exists()
}

pub(crate) fn assert_kept(name: &str, facts: &Facts) {
    if is_recording(name) {
        let is_implied = |fact: &&String| {
            let says_more = |rest: &str| rest.starts_with([':', '.', '[']);
            (facts.iter()).any(|other| other.strip_prefix(*fact).is_some_and(says_more))
        };
        let added = facts - &facts_so_far(name);
        let lines: String = (added.iter().filter(|fact| !is_implied(fact)))
            .map(|fact| format!("{fact}\n"))
            .collect();
        if !lines.is_empty() {
            std::fs::write(files(name).last().unwrap(), lines).unwrap();
        }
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

pub(crate) fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn from_hex(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}
