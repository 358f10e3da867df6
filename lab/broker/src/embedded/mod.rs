//! librdkafka's mock cluster, served from this process on a loopback port.
//!
//! It answers no question about a group, but its debug log names each member that comes and goes.

pub(crate) mod controls;
mod refusals;
mod roster;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use audit::Membership;
use cluster::lock;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::producer::{DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use rdkafka::{ClientConfig, ClientContext};

use self::refusals::Refusals;
use self::roster::Roster;
use crate::clock::elapsed_ms;

pub struct Embedded {
    pub(crate) config: ClientConfig,
    /// A producer with `test.mock.num.brokers` owns a cluster. It never produces.
    owner: ThreadedProducer<BrokerLog>,
}

impl Embedded {
    pub(crate) fn start(watch_members: bool) -> Result<Self> {
        let mut config = ClientConfig::new();
        config
            .set("test.mock.num.brokers", "1")
            .set_log_level(RDKafkaLogLevel::Debug);
        if watch_members {
            config.set("debug", "mock");
        }
        let owner: ThreadedProducer<BrokerLog> = config
            .create_with_context(BrokerLog::default())
            .context("cannot start the embedded broker")?;
        quicken_groups(&owner);
        let cluster = owner.client().mock_cluster();
        let address = cluster
            .context("the embedded broker did not start")?
            .bootstrap_servers();
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", address);
        Ok(Self { config, owner })
    }

    pub(crate) fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let cluster = self.owner.client().mock_cluster();
        Ok((cluster.context("the embedded broker has gone")?).create_topic(name, partitions, 1)?)
    }

    /// From now on, keeps each group's members in this file.
    pub fn write_members_to(&self, file: PathBuf) -> Result<()> {
        let written = lock(&self.owner.context().roster).write_to(file);
        written.context("cannot write to the scratch folder")
    }

    /// The members of all its groups.
    pub fn membership(&self) -> Membership {
        lock(&self.owner.context().members).clone()
    }

    pub(crate) fn incompatibility(&self) -> Option<String> {
        lock(&self.owner.context().refusals).explain(Instant::now())
    }

    /// While it is down it refuses connections, but its groups' sessions run on.
    pub(crate) fn set_up(&self, is_up: bool) -> Result<()> {
        let cluster = self.owner.client().mock_cluster();
        let cluster = cluster.context("the embedded broker has gone")?;
        Ok(match is_up {
            true => cluster.broker_up(1),
            false => cluster.broker_down(1),
        }?)
    }
}

/// Gives it the group timings of the Compose broker. The crate does not wrap these calls.
#[allow(unsafe_code)]
fn quicken_groups(owner: &ThreadedProducer<BrokerLog>) {
    use rdkafka::bindings as raw;
    // SAFETY: the client is live and owns the cluster, whose handle is checked for null.
    unsafe {
        let cluster = raw::rd_kafka_handle_mock_cluster(owner.client().native_ptr());
        if !cluster.is_null() {
            // With no controller, every admin request would time out and be logged as a fault.
            raw::rd_kafka_mock_set_controller_id(cluster, 1);
            raw::rd_kafka_mock_group_initial_rebalance_delay_ms(cluster, 0);
            raw::rd_kafka_mock_set_group_consumer_session_timeout_ms(cluster, 6000);
            raw::rd_kafka_mock_set_group_consumer_heartbeat_interval_ms(cluster, 500);
        }
    }
}

#[derive(Default)]
struct BrokerLog {
    members: Mutex<Membership>,
    refusals: Mutex<Refusals>,
    roster: Mutex<Roster>,
}

impl ClientContext for BrokerLog {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        let message = line.split_once("]: ").map_or(line, |(_, message)| message);
        lock(&self.refusals).read(message, Instant::now());
        lock(&self.roster).read(message);
        let departures = ["is leaving", "is fenced", "session timed out"];
        if let Some(rest) = message.strip_prefix("Marking mock consumer group member ")
            && let Some(member) = rest.strip_suffix(" as active")
        {
            lock(&self.members).joined(member);
            lock(&self.roster).joined(member);
        } else if let Some(rest) = message.strip_prefix("Member ")
            && let Some((member, what)) = rest.split_once(' ')
            && departures.iter().any(|start| what.starts_with(start))
        {
            lock(&self.members).left(member, elapsed_ms());
            lock(&self.roster).left(member);
        }
    }
}

impl ProducerContext for BrokerLog {
    type DeliveryOpaque = ();

    fn delivery(&self, _: &DeliveryResult<'_>, (): ()) {}
}
