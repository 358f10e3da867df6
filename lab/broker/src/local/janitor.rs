//! Runs the programs that a local Kafka needs, and removes what they leave however this one ends.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{PipeWriter, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use process::describe_exit;
use settings::printable;
use tempfile::TempDir;

/// Each line of its input names the process group that runs now. The input ends when this process
/// does, even by SIGKILL. Its arguments are the scratch folder and a command that cleans up.
const SCRIPT: &str = r#"
trap '' HUP INT TERM
while read -r line; do group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
folder=$1
shift
"$@"
rm -rf "$folder"
"#;

pub(super) struct Janitor {
    pub(super) folder: PathBuf,
    shell: Child,
    lifeline: Option<PipeWriter>,
    running: Option<Child>,
}

impl Janitor {
    /// It removes `folder` at the end, after it has run `clean_up`.
    pub(super) fn start(folder: TempDir, clean_up: &[&OsStr]) -> Result<Self> {
        let (input, lifeline) = std::io::pipe()?;
        let mut shell = Command::new("sh");
        shell.args(["-c", SCRIPT, "retry-lab-janitor"]);
        shell.arg(folder.path()).args(clean_up).process_group(0);
        shell
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self {
            shell: shell.spawn().context("cannot start sh")?,
            folder: folder.keep(),
            lifeline: Some(lifeline),
            running: None,
        })
    }

    fn lifeline(&self) -> Result<&PipeWriter> {
        self.lifeline.as_ref().context("the janitor has gone")
    }

    fn spawn_only(&mut self, command: &mut Command) -> Result<u32> {
        let log = File::create(self.folder.join("output"))?;
        command
            .process_group(0)
            .stdout(log.try_clone()?)
            .stderr(log);
        let child = (command.spawn())
            .with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(self.running.insert(child).id())
    }

    /// Starts a program that is killed at the end. One runs at a time.
    pub(super) fn spawn(&mut self, command: &mut Command) -> Result<()> {
        let group = self.spawn_only(command.stdin(Stdio::null()))?;
        Ok(writeln!(self.lifeline()?, "{group}")?)
    }

    /// Starts a short program that the clean-up must wait for: it holds the lifeline too.
    pub(super) fn spawn_awaited(&mut self, command: &mut Command) -> Result<()> {
        command.stdin(self.lifeline()?.try_clone()?);
        let spawned = self.spawn_only(command);
        command.stdin(Stdio::null());
        spawned.map(drop)
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn terminate(&self) {
        if let Some(child) = &self.running {
            _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        }
    }

    /// `Some` once, when the program has exited.
    pub(super) fn reap(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.running.as_mut().map(Child::try_wait).transpose()?;
        let status = status.flatten();
        if status.is_some() {
            self.running = None;
            // Its id is free for another process now.
            writeln!(self.lifeline()?)?;
        }
        Ok(status)
    }

    /// Waits for the program to exit, and shows its latest line meanwhile.
    pub(super) async fn wait(&mut self, show: &(dyn Fn(&str) + Sync)) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.reap()? {
                return Ok(status);
            }
            show(&printable(&self.last_lines(1)));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// The same for a program that must succeed.
    pub(super) async fn finish(&mut self, name: &str, show: &(dyn Fn(&str) + Sync)) -> Result<()> {
        match self.wait(show).await? {
            status if status.success() => Ok(()),
            status => Err(self.failure(&format!("{name} {}", describe_exit(status)))),
        }
    }

    fn last_lines(&self, count: usize) -> String {
        let output = fs::read(self.folder.join("output")).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        // Without a stack trace's frames, which would push its message out.
        let says_something = |line: &&str| !line.is_empty() && !line.starts_with("\tat ");
        let lines = Vec::from_iter(output.lines().filter(says_something));
        lines[lines.len().saturating_sub(count)..].join("\n")
    }

    pub(super) fn failure(&self, what: &str) -> anyhow::Error {
        anyhow!("{what}. Its last lines:\n{}", self.last_lines(12))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        self.lifeline = None;
        _ = self.shell.wait();
    }
}
