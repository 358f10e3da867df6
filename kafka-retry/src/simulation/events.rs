//! The log of a simulation.

use std::sync::{Arc, Mutex, OnceLock};

use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;

#[derive(Clone, Default)]
pub(super) struct Events(Arc<Mutex<Vec<u8>>>);

impl Events {
    pub(super) fn capture() -> (Self, impl Drop) {
        // While tracing knows of one subscriber only, the first thread to reach an event decides
        // for all whether it is wanted, and other tests' threads want none.
        static SECOND: OnceLock<Dispatch> = OnceLock::new();
        SECOND.get_or_init(|| Dispatch::new(NoSubscriber::new()));
        let (events, subscriber) = (Self::default(), tracing_subscriber::fmt().with_ansi(false));
        let writer = events.clone();
        let subscriber = subscriber.with_writer(move || writer.clone()).finish();
        (events, tracing::subscriber::set_default(subscriber))
    }

    pub(super) fn named(&self, event: &str) -> Vec<String> {
        let text = String::from_utf8(self.0.lock().unwrap().clone()).unwrap();
        let lines = text
            .lines()
            .filter(|line| line.contains(&format!("event=\"{event}\"")));
        lines.map(str::to_owned).collect()
    }
}

impl std::io::Write for Events {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
