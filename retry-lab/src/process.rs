//! Child processes that can be signalled with all their children, and are never left behind.

use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdin, Command};
use tokio::task::JoinHandle;

use crate::services::Service;

/// How long a process has between SIGTERM and SIGKILL, as under Compose.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(10);

/// Descendants inherit this variable, which finds those that have left the process group.
const FAMILY_VARIABLE: &str = "RETRY_LAB_PROCESS";
const LONGEST_LINE: u64 = 64 * 1024;

pub(crate) struct Process {
    child: Child,
    group: Pid,
    family: String,
    output: Option<JoinHandle<()>>,
    /// Never written to. It closes when this process dies, however it dies.
    _lifeline: Option<ChildStdin>,
}

/// The command that makes this binary `service`.
pub(crate) fn service_command(service: &Service) -> Result<Command> {
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program's own file")?);
    command.args(["service", service.name, "--tied-to-parent"]);
    Ok(command)
}

/// The child's half of the lifeline.
pub(crate) fn exit_with_parent() {
    std::thread::spawn(|| {
        _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
}

impl Process {
    /// Starts `command` in a process group of its own. `on_line` gets its output and its errors.
    pub(crate) fn start(
        mut command: Command,
        mut on_line: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        let family = format!("{:016x}", rand::random::<u64>());
        command.env(FAMILY_VARIABLE, &family).process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot start {:?}", command.as_std().get_program()))?;
        let group = Pid::from_raw(child.id().context("a new process has an id")? as i32);
        let mut reader = BufReader::new(pipe::Receiver::from_owned_fd(OwnedFd::from(reader))?);
        let output = tokio::spawn(async move {
            let mut line = Vec::new();
            while (&mut reader)
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)
                .await
                .is_ok_and(|read| read > 0)
            {
                on_line(String::from_utf8_lossy(&line).trim_end());
                line.clear();
            }
        });
        Ok(Self {
            _lifeline: child.stdin.take(),
            child,
            group,
            family,
            output: Some(output),
        })
    }

    /// Signals the process and all its descendants.
    pub(crate) fn signal(&self, signal: Signal) {
        // Fails only when they have all gone.
        _ = killpg(self.group, signal);
        for stray in self.strays() {
            _ = kill(stray, signal);
        }
    }

    /// `Some` once it has exited.
    pub(crate) fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Whether a descendant still runs, as when a wrapper script has died before its program.
    pub(crate) fn has_survivors(&self) -> bool {
        self.output
            .as_ref()
            .is_some_and(|output| !output.is_finished())
    }

    /// Kills what is left of it, and waits for its last lines.
    pub(crate) async fn finish(mut self) {
        self.signal(Signal::SIGKILL);
        _ = self.child.wait().await;
        if let Some(output) = self.output.take() {
            _ = tokio::time::timeout(Duration::from_secs(1), output).await;
        }
    }

    /// The descendants that have left the process group. Only Linux has `/proc` to find them in.
    fn strays(&self) -> impl Iterator<Item = Pid> {
        let mark = format!("{FAMILY_VARIABLE}={}", self.family);
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(move |entry| {
            let id = Pid::from_raw(OsStr::to_str(&entry.file_name())?.parse().ok()?);
            let environment = (getpgid(Some(id)).ok()? != self.group)
                .then(|| std::fs::read(entry.path().join("environ")))?
                .ok()?;
            environment
                .split(|&byte| byte == 0)
                .any(|pair| pair == mark.as_bytes())
                .then_some(id)
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.output.is_some() {
            self.signal(Signal::SIGKILL);
        }
    }
}

/// "exited with code 1", as Compose says it.
pub(crate) fn describe_exit(status: ExitStatus) -> String {
    match (
        status.code(),
        status
            .signal()
            .and_then(|signal| Signal::try_from(signal).ok()),
    ) {
        (Some(code), _) => format!("exited with code {code}"),
        (None, Some(signal)) => format!("was ended by {signal}"),
        (None, None) => "ended".to_owned(),
    }
}
