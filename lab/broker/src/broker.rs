//! One run's broker: the embedded one, or a real one with the topics that the run made on it.

use std::time::Duration;

use anyhow::{Context, Result};
use rdkafka::ClientConfig;

use crate::embedded::Embedded;
use crate::joined::Joined;
use crate::real::Cluster;

pub const NO_SHARE_GROUPS: &str = "The embedded broker does not tell where a share group stands.";

/// Below a second a busy machine loses members by accident, whatever the broker allows.
pub fn shortest_session(cluster: Option<&Cluster>) -> Duration {
    let allowed = cluster.map(|cluster| cluster.min_session);
    allowed.unwrap_or_default().max(Duration::from_secs(1))
}

/// Never the user's cluster.
pub fn can_restart(cluster: Option<&Cluster>) -> bool {
    cluster.is_none_or(Cluster::is_local)
}

/// One run's broker, and the topics that the run made on it.
pub enum Broker<'a> {
    Embedded(Embedded),
    Cluster(&'a Cluster, Vec<String>),
}

impl<'a> Broker<'a> {
    /// The real broker, or else an embedded broker for this run alone.
    pub fn new(cluster: Option<&'a Cluster>) -> Result<Self> {
        Ok(match cluster {
            Some(cluster) => Self::Cluster(cluster, Vec::new()),
            None => Self::Embedded(Embedded::start()?),
        })
    }

    pub fn config(&self) -> &ClientConfig {
        match self {
            Self::Embedded(embedded) => &embedded.config,
            Self::Cluster(cluster, _) => &cluster.config,
        }
    }

    pub fn is_embedded(&self) -> bool {
        matches!(self, Self::Embedded(_))
    }

    /// Whether the logins in the environment are meant for it.
    pub fn is_the_users(&self) -> bool {
        matches!(self, Self::Cluster(cluster, _) if !cluster.is_local())
    }

    /// Keeps its data and its address for [`Self::start`]. A real one serves all runs, so it stops
    /// for all of them.
    pub async fn stop(&self) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.stop().await,
            Self::Cluster(cluster, _) => cluster.local().await?.stop().await,
        }
    }

    /// Returns once it answers again.
    pub async fn start(&self) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.start_again().await,
            Self::Cluster(cluster, _) => cluster.local().await?.start().await,
        }
    }

    /// What a client has needed and it does not serve, and what to do.
    pub fn incompatibility(&self) -> Option<String> {
        match self {
            Self::Embedded(embedded) => embedded.incompatibility(),
            Self::Cluster(..) => None,
        }
    }

    pub fn address(&self) -> &str {
        self.config().get("bootstrap.servers").unwrap_or_default()
    }

    pub async fn create_topic(&mut self, name: &str, partitions: i32) -> Result<()> {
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
    pub async fn check_group(&self, group: &str, topic: &str) -> Result<()> {
        match self {
            Self::Embedded(_) => Ok(()),
            Self::Cluster(cluster, _) => cluster.check_group(group, topic).await,
        }
    }

    /// Removes the run's group and topics, and nothing else. `own_topic` is one that the program
    /// may have made for that group. Returns a sentence for each thing that is left.
    pub async fn clean_up(
        &self,
        group: &str,
        own_topic: &str,
        joined: Option<&Joined>,
    ) -> Vec<String> {
        match self {
            Self::Embedded(_) => Vec::new(),
            Self::Cluster(cluster, created) => {
                cluster.remove(created, group, own_topic, joined).await
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use rdkafka::producer::{FutureProducer, FutureRecord};

    use super::*;
    use crate::progress::{Progress, Status};

    /// A new client writes a record, and learns its offset.
    async fn append(broker: &Broker<'_>, topic: &str) -> i64 {
        let producer: FutureProducer = broker.config().create().unwrap();
        let record = FutureRecord::<(), _>::to(topic).payload("a");
        producer.send(record, None).await.unwrap().offset
    }

    async fn restart_keeps_address_and_data(cluster: Option<&Cluster>) {
        let mut broker = Broker::new(cluster).unwrap();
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
        let embedded = Embedded::start().unwrap();
        let users = Cluster::connect(embedded.config.clone()).await.unwrap();
        let broker = Broker::new(Some(&users)).unwrap();
        assert!(!can_restart(Some(&users)) && broker.stop().await.is_err());
    }

    #[tokio::test]
    #[ignore = "needs Docker, or Java and Maven"]
    async fn long_a_started_kafka_restarts_and_creates_a_topic_on_first_use() {
        struct Unseen;
        impl Progress for Unseen {
            fn start(&self, _: &str) -> Status {
                Box::new(|_| ())
            }

            fn note(&self, _: &str) {}
        }
        let launched = Cluster::launch(true, "auto.create.topics.enable=true", &Unseen);
        let cluster = Some(launched.await.unwrap());
        restart_keeps_address_and_data(cluster.as_ref()).await;
        let broker = Broker::new(cluster.as_ref()).unwrap();
        assert_eq!(append(&broker, "never-created").await, 0);
    }
}
