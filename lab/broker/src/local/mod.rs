//! A real one-node Kafka on a loopback port, for the length of one command.

mod docker;
mod janitor;
mod java;
mod properties;

use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cluster::ClientLog;
use janitor::Janitor;
use process::describe_exit;
use properties::version;
use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, Producer};
use settings::Short;
use tempfile::TempDir;

use crate::progress::Progress;

const START_TIMEOUT: Duration = Duration::from_secs(180);
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct LocalKafka {
    pub(crate) config: ClientConfig,
    /// False from the beginning of a stop to the end of a start.
    pub(crate) is_serving: bool,
    janitor: Janitor,
    /// Runs the broker in the foreground.
    serve: Command,
    container: Option<String>,
}

impl LocalKafka {
    pub(crate) async fn launch(
        may_use_docker: bool,
        more_properties: &str,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let folder = TempDir::with_prefix("retry-lab-kafka-");
        let folder = folder.context("cannot make a folder for Kafka")?;
        let port = free_port()?;
        let address = format!("127.0.0.1:{port}");
        let by_docker = may_use_docker && docker::has_engine().await;
        let container = by_docker.then(|| format!("retry-lab-kafka-{:08x}", rand::random::<u32>()));
        let (janitor, serve) = if let Some(name) = &container {
            docker::prepare(name, folder, port, more_properties, progress).await?
        } else {
            let prepared = java::prepare(folder, port, more_properties, progress).await;
            prepared.context(match may_use_docker {
                true => "no Docker engine answers, and Kafka cannot be run with Java",
                false => "Kafka cannot be run with Java",
            })?
        };
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &address);
        // Its address never changes, so a restart need not make a client forget it.
        config.set("metadata.recovery.strategy", "none");
        let mut kafka = Self {
            config,
            is_serving: false,
            janitor,
            serve,
            container,
        };
        let status = progress.start(&format!("Kafka {}", version()?));
        status("waiting for it to answer");
        kafka.start().await?;
        drop(status);
        let way = if by_docker { "in Docker" } else { "with Java" };
        progress.note(&format!(
            "Started Kafka {} {way} on {address}. It is removed at the end.",
            version()?
        ));
        Ok(kafka)
    }

    /// Returns once it answers.
    pub(crate) async fn start(&mut self) -> Result<()> {
        if !self.janitor.is_running() {
            self.janitor.spawn(&mut self.serve)?;
        }
        let deadline = Instant::now() + START_TIMEOUT;
        while !answers(&self.config).await? {
            if let Some(status) = self.janitor.reap()? {
                let what = format!("Kafka {}", describe_exit(status));
                return Err(self.janitor.failure(&what));
            } else if Instant::now() > deadline {
                let what = format!("Kafka did not answer within {}", Short(START_TIMEOUT));
                return Err(self.janitor.failure(&what));
            }
        }
        self.is_serving = true;
        Ok(())
    }

    /// A controlled shutdown, which keeps its data.
    pub(crate) async fn stop(&mut self) -> Result<()> {
        self.is_serving = false;
        if self.janitor.is_running() {
            match &self.container {
                Some(name) => docker::stop(name).await?,
                None => self.janitor.terminate(),
            }
            let stopped = tokio::time::timeout(STOP_TIMEOUT, self.janitor.wait(&|_| ())).await;
            let what = format!("Kafka did not stop within {}", Short(STOP_TIMEOUT));
            stopped.map_err(|_| self.janitor.failure(&what))??;
        }
        Ok(())
    }
}

/// An open port proves nothing: Docker accepts connections before the broker listens.
async fn answers(config: &ClientConfig) -> Result<bool> {
    let probe: BaseProducer<ClientLog> = config.create_with_context(ClientLog::silent())?;
    let asked = tokio::task::spawn_blocking(move || {
        let metadata = probe.client().fetch_metadata(None, Duration::from_secs(1));
        metadata.is_ok_and(|metadata| !metadata.brokers().is_empty())
    });
    Ok(asked.await?)
}

/// The next port is free too, for the controller. Both lie below the range that the system hands
/// out, so no connection takes one while the broker restarts.
fn free_port() -> Result<u16> {
    let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut ports = (0..100).map(|_| rand::random_range(7500..9500) * 2);
    let free = ports.find(|&port| is_free(port) && is_free(port + 1));
    free.context("cannot find a free port for Kafka from 15000 to 18999")
}
