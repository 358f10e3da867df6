use std::net::TcpListener;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering::SeqCst};

use tempfile::TempDir;

/// A real Kafka that belongs to one test, which may stop it or give it settings of its own.
pub(crate) struct Broker {
    pub(crate) port: u16,
    pub(crate) folder: TempDir,
    pub(crate) scram_user: String,
}

impl Broker {
    /// Not yet started. It has three ports in a row: plaintext, the controller's and a spare one.
    pub(crate) fn new() -> Self {
        // Below the range from which the system picks the ports of outgoing connections. They are
        // dealt in turn, since those of a broker that is not started yet look free.
        static TURN: AtomicU16 = AtomicU16::new(0);
        let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
        let first = (std::process::id() % 300) as u16;
        let port = (0..300)
            .map(|_| 31100 + (first + TURN.fetch_add(1, SeqCst)) % 300 * 3)
            .find(|&port| (port..port + 3).all(is_free))
            .expect("no free ports");
        let broker = Self {
            port,
            folder: TempDir::new().unwrap(),
            scram_user: String::new(),
        };
        broker.set_properties("");
        broker
    }

    pub(crate) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub(crate) fn set_properties(&self, properties: &str) {
        std::fs::write(self.folder.path().join("overrides"), properties).unwrap();
    }

    #[track_caller]
    pub(crate) fn run(&self, command: &str) {
        let output = self.script(command).output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }

    pub(crate) fn signal(&self, signal: &str) {
        let id = std::fs::read_to_string(self.folder.path().join("broker.pid")).unwrap();
        super::process::signal(id.trim().parse().unwrap(), signal);
    }

    fn script(&self, command: &str) -> Command {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/kafka"));
        script
            .arg(command)
            // A broker that lives for minutes would spend most of its CPU on optimising itself.
            .env("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
            .env("BROKER_PORT", self.port.to_string())
            .env("BROKER_DIR", self.folder.path())
            .env("BROKER_PROPERTIES", self.folder.path().join("overrides"))
            .env("BROKER_SCRAM", &self.scram_user);
        script
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.script("stop").output();
    }
}
