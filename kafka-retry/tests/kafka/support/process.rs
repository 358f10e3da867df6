use std::collections::{HashMap, HashSet};
use std::process::{Child, Command, Stdio};

use tempfile::NamedTempFile;

use super::{Cluster, Protocol, wait_until};

/// A member that can be killed, frozen or measured. It runs `child::consume`.
pub(crate) struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// A command that runs this test again, which must then ask `child::is_child` first.
    pub(crate) fn rerun<T: Fn()>(_test: T) -> Command {
        let (_crate, name) = std::any::type_name::<T>().split_once("::").unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([name, "--exact", "--include-ignored", "--nocapture"]);
        command
    }

    /// Keys below `stuck_keys` always fail.
    pub(crate) fn start(
        mut command: Command,
        cluster: &Cluster,
        protocol: Protocol,
        stuck_keys: usize,
        deliveries: &Deliveries,
    ) -> Self {
        let config = cluster.config(protocol);
        let properties = config.config_map().into_iter();
        let lines = properties.map(|(name, value)| format!("{name}={value}\n"));
        let log = NamedTempFile::new().unwrap();
        command
            .env("MEMBER_CONFIG", lines.collect::<String>())
            .env("MEMBER_TOPIC", &cluster.topic)
            .env("MEMBER_STUCK_KEYS", stuck_keys.to_string())
            .env("MEMBER_DELIVERIES", deliveries.0.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log.reopen().unwrap());
        let child = command.spawn().unwrap();
        Self { child, log }
    }

    pub(crate) fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub(crate) fn wait_for_event(&self, event: &str) {
        let field = format!("event={event:?}");
        wait_until(&format!("{event} is logged"), || {
            self.log().contains(&field)
        });
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(self.child.id(), name);
    }

    #[track_caller]
    pub(crate) fn stop(mut self) {
        self.child.stdin = None;
        wait_until("the member ends", || {
            self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.wait().unwrap().success());
    }

    /// Fails if the member had ended by itself.
    #[track_caller]
    pub(crate) fn crash(mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None);
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn peak_mb(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let peak = status.split_once("VmHWM:").unwrap().1;
        let kibibytes: usize = peak.split_whitespace().next().unwrap().parse().unwrap();
        kibibytes * 1024 / 1_000_000
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let notable = |line: &&str| !line.contains("attempt_failed");
            let lines: Vec<&str> = log.lines().filter(notable).collect();
            eprintln!("{}\n", lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

pub(super) fn signal(process: u32, name: &str) {
    let mut kill = Command::new("kill");
    let status = kill.args(["-s", name, &process.to_string()]).status();
    assert!(status.unwrap().success());
}

/// The successful calls of all of a test's processes, as a service would have seen them.
pub(crate) struct Deliveries(NamedTempFile);

impl Deliveries {
    pub(crate) fn new() -> Self {
        Self(NamedTempFile::new().unwrap())
    }

    /// Repeats included.
    pub(crate) fn len(&self) -> usize {
        self.0.as_file().metadata().unwrap().len() as usize / 8
    }

    /// The key and the number of each record's first delivery, in their order.
    fn firsts(&self) -> Vec<(usize, usize)> {
        let bytes = std::fs::read(self.0.path()).unwrap();
        let entries = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| u64::from_be_bytes(*entry));
        let mut seen = HashSet::new();
        let firsts = entries.filter(|entry| seen.insert(*entry));
        firsts
            .map(|entry| ((entry >> 32) as usize, entry as u32 as usize))
            .collect()
    }

    #[track_caller]
    pub(crate) fn wait_for_distinct(&self, count: usize) {
        wait_until(&format!("{count} records are delivered"), || {
            self.len() >= count && self.firsts().len() >= count
        });
    }

    /// Exactly these records were delivered, and none before all earlier ones of its key. Returns
    /// how many deliveries were repeats.
    #[track_caller]
    pub(crate) fn assert_complete_in_key_order(
        &self,
        numbers: impl IntoIterator<Item = usize>,
    ) -> usize {
        let firsts = self.firsts();
        let (mut missing, mut last): (HashSet<usize>, _) =
            (numbers.into_iter().collect(), HashMap::new());
        for &(key, number) in &firsts {
            assert!(missing.remove(&number), "{number} was not expected");
            let before = last.insert(key, number);
            assert!(before < Some(number), "{number} came after {before:?}");
        }
        let first = missing.iter().min();
        assert!(
            missing.is_empty(),
            "{} are missing, from {first:?} on",
            missing.len()
        );
        self.len() - firsts.len()
    }
}
