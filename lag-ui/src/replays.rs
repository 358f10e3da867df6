//! What `retry-lab dead-letters` has replayed, and how to have it replay a record.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use dead_letters::{Cluster, DEFAULT_PROGRESS_TOPIC, Marks, Progress};
use mock_service::api::RecordId;
use rdkafka::ClientConfig;
use tokio::sync::watch;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Or why it is unknown what was replayed.
type Known = Result<Arc<Marks>, String>;

#[derive(Debug)]
pub(crate) struct Replays {
    pub(crate) dead_letter_topic: String,
    progress_topic: String,
    servers: String,
    requests: mpsc::SyncSender<()>,
    known: watch::Receiver<Known>,
}

impl Replays {
    /// Its thread connects at the first [`Self::refresh`], and ends when this is dropped.
    pub(crate) fn start(
        config: &ClientConfig,
        dead_letter_topic: &str,
        progress_topic: &str,
    ) -> std::io::Result<Self> {
        let (requests, received) = mpsc::sync_channel(1);
        let (publish, known) = watch::channel(Err("it is being read".to_owned()));
        let replays = Self {
            dead_letter_topic: dead_letter_topic.to_owned(),
            progress_topic: progress_topic.to_owned(),
            servers: config
                .get("bootstrap.servers")
                .unwrap_or_default()
                .to_owned(),
            requests,
            known,
        };
        let (config, topics) = (
            config.clone(),
            [dead_letter_topic, progress_topic].map(String::from),
        );
        let mut connection = None;
        let mut read = move || {
            let (cluster, mut progress) = match connection.take() {
                Some(connection) => connection,
                None => {
                    let cluster = Cluster::with(config.clone(), TIMEOUT, |_| {})?;
                    let progress = Progress::read(&cluster, &topics[0], &topics[1])?;
                    (cluster, progress)
                }
            };
            let marks = Arc::new(progress.refresh(&cluster)?.clone());
            connection = Some((cluster, progress));
            anyhow::Ok(marks)
        };
        std::thread::Builder::new().spawn(move || {
            for () in received {
                let known = read().map_err(|error| format!("{error:#}"));
                // A login that may not read the marks should not connect anew every second.
                let rest = if known.is_err() {
                    TIMEOUT
                } else {
                    Duration::ZERO
                };
                _ = publish.send_replace(known);
                std::thread::sleep(rest);
            }
        })?;
        Ok(replays)
    }

    /// Does not wait for the answer.
    pub(crate) fn refresh(&self) {
        _ = self.requests.try_send(());
    }

    pub(crate) fn known(&self) -> Known {
        self.known.borrow().clone()
    }

    /// It prints a plan, and writes nothing without `--yes`. An address has no quote in it.
    pub(crate) fn command(&self, retry_lab: &str, id: RecordId) -> String {
        let (topic, servers) = (&self.dead_letter_topic, &self.servers);
        let mut command = format!(
            "{retry_lab} dead-letters replay {topic} --record {id} --bootstrap-server '{servers}'"
        );
        if self.progress_topic != DEFAULT_PROGRESS_TOPIC {
            command += &format!(" --progress-topic {}", self.progress_topic);
        }
        command
    }
}
