//! librdkafka's mock cluster, served from this process on a loopback port.
//!
//! The `mock` keeps the records and the commits. Clients reach it through the `front`, which mends
//! the answers that only librdkafka can read, keeps a classic `rebalance` to Kafka's rules, and so
//! knows the members of all `groups`.

mod front;
mod groups;
mod mock;
mod rebalance;
mod requests;
mod responses;
#[cfg(test)]
mod tests;
mod versions;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use audit::Membership;
use cluster::lock;
use rdkafka::ClientConfig;
use tokio::net::TcpSocket;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use self::front::Front;
use self::mock::Mock;
use crate::joined::Joined;

/// A clone is the same broker, which ends with the last of them.
#[derive(Clone)]
pub struct Embedded {
    pub(crate) config: ClientConfig,
    address: SocketAddr,
    front: Arc<Front>,
    port: Arc<Mutex<Port>>,
}

enum Port {
    Serving(JoinSet<()>),
    /// It refuses connections, and nobody else can take it.
    Closed(TcpSocket),
}

fn bind(address: SocketAddr) -> Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    let bound = socket.bind(address);
    bound.with_context(|| format!("the embedded broker cannot listen on {address}"))?;
    Ok(socket)
}

fn serve(front: &Arc<Front>, socket: TcpSocket) -> Result<Port> {
    let mut tasks = JoinSet::new();
    tasks.spawn(Arc::clone(front).serve(socket.listen(1024)?));
    Ok(Port::Serving(tasks))
}

impl Embedded {
    pub(crate) fn start() -> Result<Self> {
        let socket = bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let address = socket.local_addr()?;
        let mock = Mock::start(address.port()).context("cannot start the embedded broker")?;
        let front = Arc::new(Front::new(mock));
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", address.to_string());
        Ok(Self {
            config,
            address,
            port: Arc::new(Mutex::new(serve(&front, socket)?)),
            front,
        })
    }

    pub(crate) fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        self.front.mock.create_topic(name, partitions)
    }

    pub(crate) async fn stop(&self) -> Result<()> {
        let mut port = self.port.lock().await;
        if let Port::Serving(tasks) = &mut *port {
            tasks.shutdown().await;
            *port = Port::Closed(bind(self.address)?);
        }
        Ok(())
    }

    /// As on Kafka, every member's session begins anew.
    pub(crate) async fn start_again(&self) -> Result<()> {
        let mut port = self.port.lock().await;
        lock(&self.front.groups).renew_sessions(Instant::now());
        *port = match std::mem::replace(&mut *port, Port::Serving(JoinSet::new())) {
            Port::Closed(socket) => serve(&self.front, socket)?,
            serving => serving,
        };
        Ok(())
    }

    /// From now on, keeps each group's members in this file.
    pub fn write_members_to(&self, file: PathBuf) -> Result<()> {
        let written = lock(&self.front.groups).write_to(file);
        written.context("cannot write to the scratch folder")
    }

    /// Who has come and gone, and whether the group is in a rebalance.
    pub fn membership(&self, group: &str) -> (Membership, bool) {
        lock(&self.front.groups).membership(group)
    }

    /// What the group's latest member has joined with.
    pub fn joined(&self, group: &str) -> Option<Joined> {
        lock(&self.front.groups).joined(group)
    }

    /// Those that a member has asked to join.
    pub fn groups(&self) -> Vec<String> {
        lock(&self.front.groups).names()
    }

    /// Also those that do not exist. A consumer of only such topics never joins its group.
    pub fn asked_topics(&self) -> BTreeSet<String> {
        lock(&self.front.asked_topics).clone()
    }

    /// With the error that a topic's `max.message.bytes` gives on Kafka.
    pub fn refuse_writes(&self, topic: &str, refuses: bool) {
        let mut refusing = lock(&self.front.refusing);
        match refuses {
            true => refusing.insert(topic.to_owned()),
            false => refusing.remove(topic),
        };
    }

    pub(crate) fn incompatibility(&self) -> Option<String> {
        let what = self.front.lack()?;
        Some(format!(
            "The embedded broker does not serve {what}. Use a real one: --broker kafka"
        ))
    }
}
