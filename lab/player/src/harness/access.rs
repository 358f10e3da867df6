//! Watches the group and makes a topic refuse writes, each in the way that the broker allows.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use broker::Broker;
use cluster::lock;
use tokio::net::TcpListener;
use tokio::task::{JoinSet, spawn_blocking};

use super::copies::Role;
use super::kafka::{self, Admin, GroupLog};
use super::tap::Tap;
use super::wire::Timeouts;
use crate::plan::Plan;

/// On a free port of the loopback.
pub(super) async fn listen() -> Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

pub(crate) struct Access(Kind);

enum Kind {
    Embedded(Arc<Tap>),
    Cluster(Admin, Option<Mutex<GroupLog>>),
}

impl Access {
    /// Returns when the topics and the group are ready.
    pub(super) async fn open(
        plan: &Plan,
        broker: &Broker<'_>,
        topics: &[(String, Role)],
        servers: &mut JoinSet<()>,
    ) -> Result<Self> {
        let mut embedded = None;
        if let Broker::Embedded(own) = broker {
            let (listener, port) = listen().await?;
            let tap = embedded.insert(Arc::new(Tap {
                broker: broker.address().to_owned(),
                controls: own.controls(),
                groups: Mutex::default(),
                asked_topics: Mutex::default(),
                refusing: Mutex::default(),
            }));
            servers.spawn(Arc::clone(tap).serve(listener));
            tap.controls.advertise(port);
        }
        let names = Vec::from_iter(topics.iter().map(|(name, _)| name.clone()));
        let (config, group, commit) = (
            broker.config().clone(),
            plan.group.clone(),
            !plan.is_new_group,
        );
        let access = spawn_blocking(move || {
            let client = kafka::connect(&config, &group)?;
            kafka::prepare(&client, &names, commit)?;
            anyhow::Ok(match embedded {
                Some(tap) => Kind::Embedded(tap),
                None => {
                    let admin = Admin::new(&config, &client, &names[0])?;
                    Kind::Cluster(admin, GroupLog::follow(client, &group).ok().map(Mutex::new))
                }
            })
        });
        let access = access.await??;
        if let Kind::Cluster(admin, _) = &access {
            for (topic, _) in topics {
                if !admin.has_spread(topic, None).await {
                    break;
                }
            }
        }
        Ok(Self(access))
    }

    pub(super) fn is_embedded(&self) -> bool {
        matches!(self.0, Kind::Embedded(_))
    }

    pub(super) async fn refuse_writes(&self, topic: &str, refuses: bool) -> Result<()> {
        match &self.0 {
            Kind::Embedded(tap) if refuses => _ = lock(&tap.refusing).insert(topic.to_owned()),
            Kind::Embedded(tap) => _ = lock(&tap.refusing).remove(topic),
            Kind::Cluster(admin, _) => admin.refuse_writes(topic, refuses).await?,
        }
        Ok(())
    }

    pub(super) fn timeouts(&self, group: &str) -> Option<Timeouts> {
        match &self.0 {
            Kind::Embedded(tap) => Some(lock(&tap.groups).get(group)?.timeouts),
            Kind::Cluster(_, log) => lock(log.as_ref()?).timeouts(),
        }
    }

    /// Only for the embedded broker, as the next two. A real one tells these itself.
    pub(crate) fn is_rebalancing(&self) -> bool {
        matches!(&self.0, Kind::Embedded(tap)
            if lock(&tap.groups).values().any(|group| group.is_rebalancing))
    }

    pub(super) fn asked_topics(&self) -> Vec<String> {
        match &self.0 {
            Kind::Embedded(tap) => lock(&tap.asked_topics).iter().cloned().collect(),
            Kind::Cluster(..) => Vec::new(),
        }
    }

    pub(super) fn joined_groups(&self) -> Vec<String> {
        match &self.0 {
            Kind::Embedded(tap) => lock(&tap.groups).keys().cloned().collect(),
            Kind::Cluster(..) => Vec::new(),
        }
    }
}
