//! The broker under a run: the embedded one, a real one that is started for it, or the user's cluster.

mod cluster;
mod embedded;
mod local;
mod refusals;
mod roster;

use std::time::Duration;

use ::cluster::is_about_connecting;
use anyhow::{Context, Result};
pub(crate) use cluster::Cluster;
use common::kafka;
use common::settings::{Env, clean};
use embedded::Embedded;
pub(crate) use embedded::controls::Controls;
use local::LocalKafka;
use rdkafka::ClientConfig;

use crate::output::note;

pub(crate) const NO_SHARE_GROUPS: &str =
    "The embedded broker does not tell where a share group stands.";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    /// librdkafka's mock cluster, in this process
    Embedded,
    /// A real Kafka: in Docker if there is an engine, else from Maven's jars with Java
    Kafka,
    /// A real Kafka from Maven's jars, even where there is Docker
    KafkaJava,
}

#[derive(clap::Args)]
#[group(id = "broker")]
pub(crate) struct Args {
    /// The broker to start, and to remove at the end [default: embedded]
    #[arg(
        long = "broker",
        ignore_case = true,
        conflicts_with = "bootstrap_server"
    )]
    pub(crate) kind: Option<Kind>,
    /// Use this cluster instead; so does KAFKA_BOOTSTRAP_SERVER. Logins are read from KAFKA_SASL_USERNAME and the like
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) bootstrap_server: Option<String>,
}

impl Args {
    /// The real broker, once it has answered. `None` for the embedded broker.
    /// One that is started here creates a topic on first use, as Kafka does by default: the user's
    /// program may count on that for its dead-letter topic.
    pub(crate) async fn connect(&self) -> Result<Option<Cluster>> {
        self.connect_with("auto.create.topics.enable=true").await
    }

    /// The stack's services create their topics, with as many partitions as they are told.
    pub(crate) async fn connect_for_the_stack(&self) -> Result<Option<Cluster>> {
        self.connect_with("").await
    }

    async fn connect_with(&self, more_properties: &str) -> Result<Option<Cluster>> {
        match self.kind.filter(|_| self.bootstrap_server.is_none()) {
            Some(Kind::Embedded) => return Ok(None),
            Some(kind) => {
                let kafka = LocalKafka::launch(kind == Kind::Kafka, more_properties).await?;
                return Cluster::of_local(kafka).await.map(Some);
            }
            None => {}
        }
        let [singular, plural] =
            ["KAFKA_BOOTSTRAP_SERVER", "KAFKA_BOOTSTRAP_SERVERS"].map(|it| std::env::var(it).ok());
        let mut given = self
            .bootstrap_server
            .as_ref()
            .or(singular.as_ref())
            .into_iter()
            .chain(&plural);
        let Some(servers) = given.find(|servers| !clean(servers).is_empty()) else {
            return Ok(None);
        };
        let process = Env::from_process(&[]);
        let mut variables = process.effective();
        variables.retain(|name, _| is_about_connecting(name));
        variables.insert("KAFKA_BOOTSTRAP_SERVER", servers);
        let config = kafka::client_config(&Env::new(&[kafka::DEFAULTS], variables))?;
        // It may have come from a variable that the user has forgotten.
        note(&format!("Using the Kafka cluster at {}", clean(servers)));
        Cluster::connect(config).await.map(Some)
    }
}

/// Below a second a busy machine loses members by accident, whatever the broker allows.
pub(crate) fn shortest_session(cluster: Option<&Cluster>) -> Duration {
    let allowed = cluster.map(|cluster| cluster.min_session);
    allowed.unwrap_or_default().max(Duration::from_secs(1))
}

/// Never the user's cluster.
pub(crate) fn can_restart(cluster: Option<&Cluster>) -> bool {
    cluster.is_none_or(Cluster::is_local)
}

/// One run's broker, and the topics that the run made on it.
pub(crate) enum Broker<'a> {
    Embedded(Embedded),
    Cluster(&'a Cluster, Vec<String>),
}

impl<'a> Broker<'a> {
    /// The real broker, or else an embedded broker for this run alone.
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

    /// Whether the logins in the environment are meant for it.
    pub(crate) fn is_the_users(&self) -> bool {
        matches!(self, Self::Cluster(cluster, _) if !cluster.is_local())
    }

    /// Keeps its data and its address for [`Self::start`]. A real one serves all runs, so it stops
    /// for all of them.
    pub(crate) async fn stop(&self) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.set_up(false),
            Self::Cluster(cluster, _) => cluster.local().await?.stop().await,
        }
    }

    /// Returns once it answers again.
    pub(crate) async fn start(&self) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.set_up(true),
            Self::Cluster(cluster, _) => cluster.local().await?.start().await,
        }
    }

    /// Why a client cannot talk to it, and what to do, if its own log shows that.
    pub(crate) fn incompatibility(&self) -> Option<String> {
        match self {
            Self::Embedded(embedded) => embedded.incompatibility(),
            Self::Cluster(..) => None,
        }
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

    /// Fails, with the cause, if no consumer of `topic` could join `group`.
    pub(crate) async fn check_group(&self, group: &str, topic: &str) -> Result<()> {
        match self {
            Self::Embedded(_) => Ok(()),
            Self::Cluster(cluster, _) => cluster.check_group(group, topic).await,
        }
    }

    /// A share group's settings outlast the group.
    pub(crate) async fn remove_share_settings(&self, group: &str) {
        if self.is_the_users() {
            let (config, name) = (self.config().clone(), group.to_owned());
            let defaults = consumer_share::GROUP_SETTINGS.map(|setting| (setting, None));
            let remove = move || consumer_share::set_group_config(&config, &name, &defaults);
            if let Ok(Err((_, why))) = tokio::task::spawn_blocking(remove).await {
                note(&format!(
                    "could not remove the settings of the group {group}: {why}"
                ));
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

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use rdkafka::producer::{FutureProducer, FutureRecord};

    use super::*;

    /// A new client writes a record, and learns its offset.
    async fn append(broker: &Broker<'_>, topic: &str) -> i64 {
        let producer: FutureProducer = broker.config().create().unwrap();
        let record = FutureRecord::<(), _>::to(topic).payload("a");
        producer.send(record, None).await.unwrap().offset
    }

    async fn restart_keeps_address_and_data(cluster: Option<&Cluster>) {
        let mut broker = Broker::new(cluster, false).unwrap();
        assert!(can_restart(cluster) && !broker.is_the_users());
        broker.create_topic("kept", 1).await.unwrap();
        assert_eq!(append(&broker, "kept").await, 0);
        broker.stop().await.unwrap();
        assert!(TcpStream::connect(broker.address()).is_err());
        broker.start().await.unwrap();
        assert_eq!(append(&broker, "kept").await, 1);
    }

    #[tokio::test]
    async fn the_embedded_broker_restarts_and_a_users_cluster_does_not() {
        restart_keeps_address_and_data(None).await;
        let embedded = Embedded::start(false).unwrap();
        let users = Cluster::connect(embedded.config.clone()).await.unwrap();
        let broker = Broker::new(Some(&users), false).unwrap();
        assert!(!can_restart(Some(&users)) && broker.stop().await.is_err());
    }

    #[tokio::test]
    #[ignore = "needs Docker, or Java and Maven"]
    async fn long_a_started_kafka_restarts_and_creates_a_topic_on_first_use() {
        let args = Args {
            kind: Some(Kind::Kafka),
            bootstrap_server: None,
        };
        let cluster = args.connect().await.unwrap();
        restart_keeps_address_and_data(cluster.as_ref()).await;
        let broker = Broker::new(cluster.as_ref(), false).unwrap();
        assert_eq!(append(&broker, "never-created").await, 0);
    }
}
