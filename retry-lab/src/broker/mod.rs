//! The broker under a run: the embedded one, or the user's cluster.

mod embedded;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use common::kafka::{self, ClientLog};
use common::settings::{Env, clean};
pub(crate) use embedded::Embedded;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::producer::{BaseProducer, Producer};

use crate::output::note;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Below this a busy machine loses members by accident, whatever the broker allows.
pub(crate) const SHORTEST_SESSION: Duration = Duration::from_secs(1);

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
        let given = self
            .bootstrap_server
            .clone()
            .filter(|servers| !clean(servers).is_empty());
        let Some(servers) = given
            .or_else(|| std::env::var("KAFKA_BOOTSTRAP_SERVERS").ok())
            .filter(|servers| !clean(servers).is_empty())
        else {
            return Ok(None);
        };
        let process = Env::from_process(&[]);
        let login = process
            .effective()
            .into_iter()
            .filter(|(name, _)| is_login(name));
        let config = kafka::client_config(&Env::new(
            &[kafka::DEFAULTS],
            login.chain([("KAFKA_BOOTSTRAP_SERVER", &*servers)]),
        ))?;
        // It may have come from a variable that the user has forgotten.
        note(&format!("Using the Kafka cluster at {}", clean(&servers)));
        Cluster::connect(config).await.map(Some)
    }
}

pub(crate) fn is_login(variable: &str) -> bool {
    [
        "KAFKA_SECURITY_",
        "KAFKA_SASL_",
        "KAFKA_SSL_",
        "KAFKA_ENABLE_SSL_",
    ]
    .iter()
    .any(|prefix| variable.starts_with(prefix))
}

pub(crate) struct Cluster {
    pub(crate) config: ClientConfig,
    /// The shortest session timeout that the broker accepts.
    pub(crate) shortest_session: Duration,
    admin: AdminClient<ClientLog>,
    brokers: Vec<i32>,
}

impl Cluster {
    async fn connect(config: ClientConfig) -> Result<Self> {
        let probe: BaseProducer<ClientLog> = config.create_with_context(ClientLog::silent())?;
        let answer = tokio::task::spawn_blocking(move || {
            let metadata = probe.client().fetch_metadata(None, REQUEST_TIMEOUT);
            probe.poll(Duration::from_millis(if metadata.is_ok() {
                0
            } else {
                100
            }));
            match metadata {
                Ok(metadata) => Ok(metadata
                    .brokers()
                    .iter()
                    .map(|broker| broker.id())
                    .collect()),
                Err(error) => Err(probe
                    .context()
                    .last_error()
                    .unwrap_or_else(|| error.to_string())),
            }
        });
        let brokers: Vec<i32> = match answer.await? {
            Ok(brokers) => brokers,
            Err(reason) => bail!(
                "no broker answers at {}: {reason}\nStart it, or leave out --bootstrap-server to use the embedded one.",
                config.get("bootstrap.servers").unwrap_or_default()
            ),
        };
        let admin: AdminClient<ClientLog> = config.create_with_context(ClientLog::silent())?;
        let quick = AdminOptions::new().request_timeout(Some(Duration::from_secs(3)));
        let described = admin
            .describe_configs(
                [&ResourceSpecifier::Broker(
                    brokers.first().copied().unwrap_or_default(),
                )],
                &quick,
            )
            .await;
        let minimum = described
            .into_iter()
            .flatten()
            .flatten()
            .find_map(|resource| {
                resource
                    .get("group.min.session.timeout.ms")?
                    .value
                    .as_ref()?
                    .parse()
                    .ok()
            });
        // Kafka's default, for a cluster that does not tell.
        let shortest_session = Duration::from_millis(minimum.unwrap_or(6000)).max(SHORTEST_SESSION);
        Ok(Self {
            config,
            shortest_session,
            admin,
            brokers,
        })
    }

    /// Fails if one exists already, so what is removed later was made here.
    async fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
        let results = self
            .admin
            .create_topics([&topic], &options())
            .await
            .with_context(|| format!("cannot create topic {name}"))?;
        match results.into_iter().find_map(Result::err) {
            Some((_, code)) => bail!("cannot create topic {name}: {code}"),
            None => Ok(()),
        }
    }

    /// Asks broker by broker: librdkafka 2.16 aborts the process if a request times out while it
    /// is looking for the coordinator itself.
    async fn remove_group(&self, group: &str) -> Result<(), RDKafkaErrorCode> {
        for &broker in &self.brokers {
            let results = self
                .admin
                .delete_groups(&[group], &options().broker_id(Some(broker)))
                .await;
            match results.map(|mut results| results.pop()) {
                Ok(Some(Ok(_) | Err((_, RDKafkaErrorCode::GroupIdNotFound)))) => return Ok(()),
                Ok(Some(Err((_, code)))) if code != RDKafkaErrorCode::NotCoordinator => {
                    return Err(code);
                }
                _ => {}
            }
        }
        Err(RDKafkaErrorCode::CoordinatorNotAvailable)
    }

    async fn remove(&self, topics: &[String], group: &str) {
        // A killed member keeps its group alive until its session ends.
        let deadline =
            tokio::time::Instant::now() + self.shortest_session.max(Duration::from_secs(6)) * 2;
        let mut removed = self.remove_group(group).await;
        while removed == Err(RDKafkaErrorCode::NonEmptyGroup)
            && tokio::time::Instant::now() < deadline
        {
            tokio::time::sleep(Duration::from_millis(250)).await;
            removed = self.remove_group(group).await;
        }
        if let Err(code) = removed {
            note(&format!("could not remove the group {group}: {code}"));
        }
        for topic in topics {
            if !self
                .admin
                .delete_topics(&[topic], &options())
                .await
                .is_ok_and(|results| results.iter().all(Result::is_ok))
            {
                note(&format!("could not remove the topic {topic}"));
            }
        }
    }
}

fn options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(2 * REQUEST_TIMEOUT))
        .operation_timeout(Some(REQUEST_TIMEOUT))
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

    pub(crate) fn address(&self) -> String {
        self.config()
            .get("bootstrap.servers")
            .unwrap_or_default()
            .to_owned()
    }

    pub(crate) async fn create_topic(&mut self, name: &str, partitions: i32) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.create_topic(name, partitions),
            Self::Cluster(cluster, created) => {
                cluster.create_topic(name, partitions).await?;
                created.push(name.to_owned());
                Ok(())
            }
        }
    }

    /// Removes the run's group and topics, and nothing else.
    pub(crate) async fn clean_up(&self, group: &str) {
        if let Self::Cluster(cluster, created) = self {
            cluster.remove(created, group).await;
        }
    }
}
