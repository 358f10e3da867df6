//! The broker under a run: the embedded one, or the user's cluster.

mod cluster;
mod embedded;

use std::time::Duration;

use anyhow::{Context, Result};
pub(crate) use cluster::Cluster;
use common::kafka;
use common::settings::{Env, clean};
use embedded::Embedded;
use rdkafka::ClientConfig;

use crate::output::note;

#[derive(clap::Args)]
#[group(id = "broker")]
pub(crate) struct Args {
    /// Use this cluster, not the embedded broker. Logins are read from KAFKA_SASL_USERNAME and the like
    #[arg(long, value_name = "HOST:PORT", env = "KAFKA_BOOTSTRAP_SERVER")]
    bootstrap_server: Option<String>,
}

impl Args {
    /// The user's cluster, once it has answered. `None` for the embedded broker.
    pub(crate) async fn connect(&self) -> Result<Option<Cluster>> {
        let plural = std::env::var("KAFKA_BOOTSTRAP_SERVERS").ok();
        let mut given = self.bootstrap_server.iter().chain(&plural);
        let Some(servers) = given.find(|servers| !clean(servers).is_empty()) else {
            return Ok(None);
        };
        let process = Env::from_process(&[]);
        let mut variables = process.effective();
        variables.retain(|name, _| is_login(name));
        variables.insert("KAFKA_BOOTSTRAP_SERVER", servers);
        let config = kafka::client_config(&Env::new(&[kafka::DEFAULTS], variables))?;
        // It may have come from a variable that the user has forgotten.
        note(&format!("Using the Kafka cluster at {}", clean(servers)));
        Cluster::connect(config).await.map(Some)
    }
}

pub(crate) fn is_login(variable: &str) -> bool {
    let starts = |word| variable.starts_with(&format!("KAFKA_{word}_"));
    ["SECURITY", "SASL", "SSL", "ENABLE_SSL"]
        .into_iter()
        .any(starts)
}

/// Below a second a busy machine loses members by accident, whatever the broker allows.
pub(crate) fn shortest_session(cluster: Option<&Cluster>) -> Duration {
    let allowed = cluster.map(|cluster| cluster.min_session);
    allowed.unwrap_or_default().max(Duration::from_secs(1))
}

/// One run's broker, and the topics that the run made on it.
pub(crate) enum Broker<'a> {
    Embedded(Embedded),
    Cluster(&'a Cluster, Vec<String>),
}

impl<'a> Broker<'a> {
    /// The user's cluster, or else an embedded broker for this run alone.
    pub(crate) fn new(cluster: Option<&'a Cluster>, watch_members: bool) -> Result<Self> {
        Ok(match cluster {
            Some(cluster) => Self::Cluster(cluster, Vec::new()),
            None => Self::Embedded(Embedded::start(watch_members)?),
        })
    }

    pub(crate) fn config(&self) -> &ClientConfig {
        match self {
            Self::Embedded(embedded) => &embedded.config,
            Self::Cluster(cluster, _) => &cluster.config,
        }
    }

    pub(crate) fn is_embedded(&self) -> bool {
        matches!(self, Self::Embedded(_))
    }

    pub(crate) fn address(&self) -> &str {
        self.config().get("bootstrap.servers").unwrap_or_default()
    }

    pub(crate) async fn create_topic(&mut self, name: &str, partitions: i32) -> Result<()> {
        let result = match self {
            Self::Embedded(embedded) => embedded.create_topic(name, partitions),
            Self::Cluster(cluster, created) => {
                let result = cluster.create_topic(name, partitions).await;
                result.map(|()| created.push(name.to_owned()))
            }
        };
        result.with_context(|| format!("cannot create topic {name}"))
    }

    /// Removes the run's group and topics, and nothing else.
    pub(crate) async fn clean_up(&self, group: &str) {
        if let Self::Cluster(cluster, created) = self {
            cluster.remove(created, group).await;
        }
    }
}
