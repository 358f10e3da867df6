//! Child processes that can be signalled with all their children, and are never left behind.

use std::ffi::OsStr;
use std::io::{PipeWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStdin, Command};
use tokio::task::JoinHandle;

/// How long a process has between SIGTERM and SIGKILL, as under Compose.
pub const STOP_GRACE: Duration = Duration::from_secs(10);

/// Descendants inherit this variable, which finds those that have left the process group.
const FAMILY_VARIABLE: &str = "RETRY_LAB_PROCESS";
const LONGEST_LINE: u64 = 64 * 1024;

pub struct Process {
    child: Child,
    family: Family,
    /// With its lifeline.
    guard: Option<(Child, PipeWriter)>,
    output: Option<JoinHandle<()>>,
    /// Never written to. It closes when this process dies, however it dies.
    _lifeline: Option<ChildStdin>,
}

fn this_program() -> Result<Command> {
    let file = std::env::current_exe().context("cannot find this program's own file")?;
    // A rebuild replaces the file. Linux still has the one that is running.
    let running = Path::new("/proc/self/exe");
    let is_replaced = !file.exists() && running.exists();
    Ok(Command::new(if is_replaced { running } else { &file }))
}

/// The command that makes this binary, which is `retry-lab`, the `service` of that name.
pub fn service_command(service: &str) -> Result<Command> {
    let mut command = this_program()?;
    command.args(["service", service, "--tied-to-parent"]);
    Ok(command)
}

/// The child's half of the lifeline.
pub fn exit_with_parent() {
    std::thread::spawn(|| {
        _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
}

fn new_mark() -> String {
    format!("{:016x}", rand::random::<u64>())
}

impl Process {
    /// Starts `command` in a process group of its own. `on_line` gets its output and its errors.
    pub fn start(command: Command, on_line: impl FnMut(&str) + Send + 'static) -> Result<Self> {
        Self::start_marked(command, new_mark(), on_line)
    }

    fn start_marked(
        mut command: Command,
        mark: String,
        mut on_line: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        command.env(FAMILY_VARIABLE, &mark).process_group(0);
        command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot start {:?}", command.as_std().get_program()))?;
        let group = child.id().context("a new process has an id")? as i32;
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
            family: Family {
                group: Some(group),
                mark,
            },
            guard: None,
            output: Some(output),
        })
    }

    /// For the user's program, which does not watch the lifeline: a guard process does that for it.
    /// The guard starts first, so that the program is never without one.
    pub fn start_guarded(
        command: Command,
        on_line: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        let (mark, (input, mut lifeline)) = (new_mark(), std::io::pipe()?);
        let mut guard = this_program()?;
        guard
            .args(["guard", &mark])
            .process_group(0)
            .kill_on_drop(true)
            .stdin(input)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let guard = guard.spawn().context("cannot start a guard process")?;
        let mut process = Self::start_marked(command, mark, on_line)?;
        let group = process.family.group.unwrap_or_default().to_string();
        lifeline.write_all(group.as_bytes())?;
        process.guard = Some((guard, lifeline));
        Ok(process)
    }

    /// Signals the process and all its descendants.
    pub fn signal(&self, signal: Signal) {
        self.family.signal(signal);
    }

    /// `Some` once it has exited.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Whether a descendant still runs, as when a wrapper script has died before its program.
    pub fn has_survivors(&self) -> bool {
        self.output
            .as_ref()
            .is_some_and(|output| !output.is_finished())
    }

    /// Kills what is left of it, and waits for its last lines.
    pub async fn finish(mut self) {
        self.signal(Signal::SIGKILL);
        _ = self.child.wait().await;
        if let Some(output) = self.output.take() {
            _ = tokio::time::timeout(Duration::from_secs(1), output).await;
        }
    }
}

/// A process and all its descendants.
#[derive(Clone, clap::Args)]
pub struct Family {
    /// A guard reads it from its input, once the process has started.
    #[arg(skip)]
    group: Option<i32>,
    /// The value of `RETRY_LAB_PROCESS`.
    mark: String,
}

impl Family {
    fn signal(&self, signal: Signal) {
        // Fails only when they have all gone.
        _ = self.group.map(|group| killpg(Pid::from_raw(group), signal));
        for stray in self.strays() {
            _ = kill(stray, signal);
        }
    }

    /// The descendants that have left the process group.
    fn strays(&self) -> impl Iterator<Item = Pid> {
        let mark = format!("{FAMILY_VARIABLE}={}", self.mark);
        let marked = match cfg!(target_os = "linux") {
            true => marked_in_proc(&mark),
            false => marked_in_ps(&mark),
        };
        let has_left =
            |id: &Pid| getpgid(Some(*id)).is_ok_and(|it| Some(it.as_raw()) != self.group);
        marked.into_iter().filter(has_left)
    }

    /// The whole life of a guard: see [`Process::start_guarded`].
    pub fn kill_when_parent_dies(mut self) {
        let group = std::io::read_to_string(std::io::stdin()).unwrap_or_default();
        self.group = group.parse().ok().filter(|&group| group > 1);
        self.signal(Signal::SIGKILL);
    }
}

/// The processes whose environment has `mark`.
fn marked_in_proc(mark: &str) -> Vec<Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let marked = entries.filter_map(|entry| {
        let id = Pid::from_raw(OsStr::to_str(&entry.file_name())?.parse().ok()?);
        let environment = std::fs::read(entry.path().join("environ")).ok()?;
        let mut pairs = environment.split(|&byte| byte == 0);
        pairs.any(|pair| pair == mark.as_bytes()).then_some(id)
    });
    marked.collect()
}

/// The same for a system without `/proc`, such as macOS.
fn marked_in_ps(mark: &str) -> Vec<Pid> {
    let mut ps = std::process::Command::new("ps");
    let listed = ps.args(["axeww", "-o", "pid=", "-o", "command="]).output();
    let listed = listed.map(|output| output.stdout).unwrap_or_default();
    let listed = String::from_utf8_lossy(&listed);
    let marked = listed.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        let id = Pid::from_raw(words.next()?.parse().ok()?);
        words.any(|word| word == mark).then_some(id)
    });
    marked.collect()
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.output.is_some() {
            self.signal(Signal::SIGKILL);
        }
    }
}

/// "exited with code 1", as Compose says it.
pub fn describe_exit(status: ExitStatus) -> String {
    let signal = (status.signal()).and_then(|signal| Signal::try_from(signal).ok());
    match (status.code(), signal) {
        (Some(code), _) => format!("exited with code {code}"),
        (None, Some(signal)) => format!("was ended by {signal}"),
        (None, None) => "ended".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ps_finds_a_process_by_its_mark() {
        let mark = new_mark();
        let mut cat = std::process::Command::new("cat");
        cat.env(FAMILY_VARIABLE, &mark);
        let cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut cat = cat.unwrap();
        // Once it echoes, it has its environment.
        cat.stdin.as_ref().unwrap().write_all(b"x").unwrap();
        cat.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let found = marked_in_ps(&format!("{FAMILY_VARIABLE}={mark}"));
        cat.wait().unwrap();
        assert_eq!(found, [Pid::from_raw(cat.id() as i32)]);
    }
}
