//! A real cluster, and what a run creates on it and removes again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use cluster::{BrokerProbe, ClientLog, coordinator_trouble, with_advice};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::{Mutex, MutexGuard};

use crate::joined::Joined;
use crate::local::LocalKafka;
use crate::progress::Progress;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const KAFKAS_DEFAULT_SESSION: Duration = Duration::from_secs(45);
const KAFKAS_MIN_SESSION: Duration = Duration::from_secs(6);

pub struct Cluster {
    pub(crate) config: ClientConfig,
    /// The shortest session timeout that the broker accepts.
    pub(crate) min_session: Duration,
    admin: AdminClient<ClientLog>,
    brokers: Vec<i32>,
    /// `None` for the user's cluster.
    local: Option<Mutex<LocalKafka>>,
}

impl Cluster {
    /// The user's cluster, once it has answered.
    pub async fn connect(config: ClientConfig) -> Result<Self> {
        anyhow::ensure!(
            !cluster::uses_tokens(&config),
            "this command cannot log in with OAUTHBEARER: use another login, or --broker kafka"
        );
        let (probe, deadline) = (BrokerProbe::new(&config)?, Instant::now() + REQUEST_TIMEOUT);
        let answer = loop {
            let answer = probe.metadata(None).await?;
            if answer.is_ok() || Instant::now() >= deadline {
                break answer;
            }
        };
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let advice =
            "Start it, or let --broker kafka or --broker embedded stand in for --bootstrap-server.";
        let brokers = answer
            .map(|all| Vec::from_iter(all.brokers().iter().map(|it| it.id())))
            .map_err(|why| anyhow!("no broker answers at {servers}: {why}\n{advice}"))?;
        let admin: AdminClient<ClientLog> = config.create_with_context(ClientLog::silent())?;
        let quick = AdminOptions::new().request_timeout(Some(Duration::from_secs(3)));
        let first = ResourceSpecifier::Broker(brokers.first().copied().unwrap_or_default());
        let described = admin.describe_configs([&first], &quick).await;
        let minimum = described.into_iter().flatten().flatten().find_map(|it| {
            let entry = it.get("group.min.session.timeout.ms")?;
            entry.value.as_ref()?.parse().ok()
        });
        Ok(Self {
            config,
            min_session: minimum.map_or(KAFKAS_MIN_SESSION, Duration::from_millis),
            admin,
            brokers,
            local: None,
        })
    }

    /// Starts a Kafka, which is removed when this is dropped.
    pub async fn launch(
        may_use_docker: bool,
        more_properties: &str,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let kafka = LocalKafka::launch(may_use_docker, more_properties, progress).await?;
        let mut cluster = Self::connect(kafka.config.clone()).await?;
        cluster.local = Some(Mutex::new(kafka));
        Ok(cluster)
    }

    pub(crate) fn is_local(&self) -> bool {
        self.local.is_some()
    }

    pub(crate) async fn local(&self) -> Result<MutexGuard<'_, LocalKafka>> {
        let local = self.local.as_ref();
        let local = local.context("only a broker that retry-lab has started can be restarted")?;
        Ok(local.lock().await)
    }

    /// Fails if one exists already, so what is removed later was made here.
    pub(crate) async fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(-1));
        let results = self.admin.create_topics([&topic], &options()).await?;
        let refusal = results.into_iter().find_map(Result::err);
        match refusal {
            None => Ok(()),
            Some((_, code @ Code::TopicAuthorizationFailed)) => bail!(with_advice(code)),
            Some((_, code)) => Err(code.into()),
        }
    }

    /// Without this, a group that cannot form would look like a consumer that does nothing.
    pub(crate) async fn check_group(&self, group: &str, topic: &str) -> Result<()> {
        // A new cluster creates its offsets topic only now.
        let deadline = Instant::now() + 2 * REQUEST_TIMEOUT;
        loop {
            let (mut config, topic) = (self.config.clone(), topic.to_owned());
            config.set("group.id", group);
            let trouble = tokio::task::spawn_blocking(move || coordinator_trouble(&config, &topic));
            match trouble.await? {
                None => return Ok(()),
                Some(cause) if Instant::now() >= deadline => bail!("no consumer can join: {cause}"),
                Some(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    }

    /// Asks broker by broker: librdkafka 2.16 aborts the process if a request times out while it
    /// is looking for the coordinator itself.
    async fn remove_group(&self, group: &str) -> Result<(), Code> {
        for &broker in &self.brokers {
            let options = options().broker_id(Some(broker));
            let results = self.admin.delete_groups(&[group], &options).await;
            match results.ok().and_then(|mut results| results.pop()) {
                Some(Ok(_) | Err((_, Code::GroupIdNotFound))) => return Ok(()),
                Some(Err((_, code))) if code != Code::NotCoordinator => return Err(code),
                _ => {}
            }
        }
        Err(Code::CoordinatorNotAvailable)
    }

    pub(crate) async fn remove(
        &self,
        topics: &[String],
        group: &str,
        own_topic: &str,
        joined: Option<&Joined>,
    ) -> Vec<String> {
        let mut left = Vec::new();
        if self.local().await.is_ok_and(|kafka| !kafka.is_serving) {
            return left;
        }
        // A killed member keeps its group alive until its session ends. A name that the user has
        // fixed must be free for the next run. Any other goes with a broker of our own.
        let is_fixed = !group.starts_with("retry-lab-");
        // The program's session may be its own. If it was joining, that began only after the rebalance.
        let session = joined.and_then(|it| it.session).unwrap_or_default();
        let deadline =
            Instant::now() + self.min_session.max(session).max(KAFKAS_DEFAULT_SESSION) * 2;
        while (is_fixed || !self.is_local())
            && let Err(code) = self.remove_group(group).await
        {
            if code != Code::NonEmptyGroup || Instant::now() >= deadline {
                left.push(format!("could not remove the group {group}: {code}"));
                break;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        for topic in topics {
            let results = self.admin.delete_topics(&[topic], &options()).await;
            if !results.is_ok_and(|results| results.iter().all(Result::is_ok)) {
                left.push(format!("could not remove the topic {topic}"));
            }
        }
        if !is_fixed {
            _ = self.admin.delete_topics(&[own_topic], &options()).await;
        }
        left
    }
}

fn options() -> AdminOptions {
    AdminOptions::new()
        .request_timeout(Some(2 * REQUEST_TIMEOUT))
        .operation_timeout(Some(REQUEST_TIMEOUT))
}
