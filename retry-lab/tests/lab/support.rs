//! Running `retry-lab` and watching what it prints.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::rig::{WAIT, test_broker};

pub(crate) const RETRY_LAB: &str = env!("CARGO_BIN_EXE_retry-lab");

/// The command, with none of the shell's settings.
pub(crate) fn lab<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(RETRY_LAB);
    command
        .args(arguments)
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| ["PATH", "TMPDIR"].contains(&name.as_str())));
    command
}

/// [`lab`] on the broker under test.
pub(crate) fn lab_on_broker<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = lab(arguments);
    command.envs(test_broker().map(|address| ("KAFKA_BOOTSTRAP_SERVER", address)));
    command
}

pub(crate) fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

/// Runs a `--json` command that must exit with `code`, and returns its objects.
pub(crate) fn json_lines(command: &mut Command, code: i32) -> Vec<Value> {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(code), "{}", text(&output));
    output
        .stdout
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
        .collect()
}

/// Writes a scenario into `folder`, and returns its path.
pub(crate) fn scenario_file(folder: &TempDir, name: &str, text: &str) -> String {
    let path = folder.path().join(format!("{name}.toml"));
    std::fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

pub(crate) fn wait_until(what: &str, timeout: Duration, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + timeout;
    while !holds() {
        assert!(Instant::now() < deadline, "not within {timeout:?}: {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// A process in the background, killed with its process group when this is dropped.
pub(crate) struct Running {
    child: Child,
    lines: Arc<Mutex<Vec<String>>>,
    reader: thread::JoinHandle<()>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let spawned = command.process_group(0).stdout(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let (output, lines) = (
            child.stdout.take().unwrap(),
            Arc::new(Mutex::new(Vec::new())),
        );
        let sink = Arc::clone(&lines);
        let reader = thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .for_each(|line| sink.lock().unwrap().push(line.unwrap()))
        });
        Self {
            child,
            lines,
            reader,
        }
    }

    /// Gives it its output as descriptor 3 too, which every descendant inherits. The output then
    /// closes only when the last of them has ended, and [`Self::exit_code_within`] waits for that.
    pub(crate) fn with_descendants(command: &Command) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"exec "$0" "$@" 3>&1"#]).env_clear();
        shell.arg(command.get_program()).args(command.get_args());
        Self::start(
            shell.envs(
                command
                    .get_envs()
                    .filter_map(|(name, it)| Some((name, it?))),
            ),
        )
    }

    /// The port that follows `marker` in a line, as a URL.
    pub(crate) fn url_after(&self, marker: &str) -> String {
        let line = self.wait_for(&[marker]);
        let port = line
            .split_once(marker)
            .unwrap()
            .1
            .chars()
            .take_while(char::is_ascii_digit);
        format!("http://127.0.0.1:{}", port.collect::<String>())
    }

    pub(crate) fn lines_with(&self, text: &str) -> Vec<String> {
        self.lines
            .lock()
            .unwrap()
            .iter()
            .filter(|line| line.contains(text))
            .cloned()
            .collect()
    }

    /// The first line that has all of `texts`.
    pub(crate) fn wait_for(&self, texts: &[&str]) -> String {
        let find = || {
            self.lines_with("")
                .into_iter()
                .find(|line| texts.iter().all(|text| line.contains(text)))
        };
        wait_until(&format!("a line with {texts:?}"), WAIT, || find().is_some());
        find().unwrap()
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub(crate) fn exit_code_within(&mut self, timeout: Duration) -> Option<i32> {
        wait_until("it exits, and its output closes", timeout, || {
            self.child.try_wait().unwrap().is_some() && self.reader.is_finished()
        });
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|exit| exit.is_none()) {
            _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
        }
        _ = self.child.wait();
        if thread::panicking() {
            let lines = self.lines_with("");
            eprintln!("{}\n", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

/// The next one is free too. They are below the range that the system hands out, so nothing takes
/// them during a restart, and are dealt in turn, since those of a broker that is starting look free.
pub(crate) fn free_port() -> u16 {
    static TURN: AtomicU32 = AtomicU32::new(0);
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    std::iter::repeat_with(|| std::process::id() % 400 * 10 + TURN.fetch_add(1, SeqCst))
        .map(|turn| 20_000 + (turn % 4000) as u16 * 2)
        .find(|&port| is_free(port) && is_free(port + 1))
        .unwrap()
}

/// A real Kafka for one test, which may stop it.
pub(crate) struct PrivateKafka {
    port: u16,
    folder: TempDir,
}

impl PrivateKafka {
    pub(crate) fn start() -> Self {
        Self::start_with("", |_| String::new())
    }

    /// With the properties that `overrides` makes of its port. `scripts/kafka` explains both.
    pub(crate) fn start_with(scram_user: &str, overrides: impl FnOnce(u16) -> String) -> Self {
        let port = free_port();
        Self::start_on(port, scram_user, &overrides(port))
    }

    /// For a broker whose port others must know before it starts.
    pub(crate) fn start_on(port: u16, scram_user: &str, overrides: &str) -> Self {
        let kafka = Self {
            port,
            folder: tempfile::tempdir().unwrap(),
        };
        std::fs::write(kafka.folder.path().join("overrides"), overrides).unwrap();
        let mut start = kafka.script("start");
        let output = start.env("BROKER_SCRAM", scram_user).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
        kafka
    }

    pub(crate) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub(crate) fn run(&self, verb: &str) {
        let output = self.script(verb).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
    }

    fn script(&self, verb: &str) -> Command {
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/kafka"));
        command
            .arg(verb)
            .env("BROKER_PORT", self.port.to_string())
            // A broker that lives for a minute would spend most of its CPU on optimising itself.
            .env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
            .env("BROKER_PROPERTIES", self.folder.path().join("overrides"))
            .env("BROKER_DIR", self.folder.path().join("broker"));
        command
    }
}

impl Drop for PrivateKafka {
    fn drop(&mut self) {
        _ = self.script("stop").output();
    }
}
