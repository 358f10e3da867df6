//! Watches the group and makes a topic refuse writes, each in the way that the broker allows.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::Result;
use broker::{Broker, Embedded, Joined};
use cluster::lock;
use tokio::task::spawn_blocking;

use super::copies::Role;
use super::kafka::{self, Admin, GroupLog};
use crate::plan::Plan;

pub(super) enum Access {
    Embedded(Embedded),
    Cluster(Admin, Option<Box<Mutex<GroupLog>>>),
}

impl Access {
    /// Returns when the topics and the group are ready.
    pub(super) async fn open(
        plan: &Plan,
        broker: &Broker<'_>,
        topics: &[(String, Role)],
    ) -> Result<Self> {
        let embedded = match broker {
            Broker::Embedded(embedded) => Some(embedded.clone()),
            Broker::Cluster(..) => None,
        };
        let names = Vec::from_iter(topics.iter().map(|(name, _)| name.clone()));
        let (config, group) = (broker.config().clone(), plan.group.clone());
        let commit = !plan.is_new_group;
        let access = spawn_blocking(move || {
            let client = kafka::connect(&config, &group)?;
            kafka::prepare(&client, &names, commit)?;
            anyhow::Ok(match embedded {
                Some(embedded) => Self::Embedded(embedded),
                None => {
                    let admin = Admin::new(&config, &client, &names[0])?;
                    Self::Cluster(
                        admin,
                        GroupLog::follow(client, &group)
                            .ok()
                            .map(|it| Box::new(Mutex::new(it))),
                    )
                }
            })
        });
        let access = access.await??;
        if let Self::Cluster(admin, _) = &access {
            for (topic, _) in topics {
                if !admin.has_spread(topic, None).await {
                    break;
                }
            }
        }
        Ok(access)
    }

    pub(super) async fn refuse_writes(&self, topic: &str, refuses: bool) -> Result<()> {
        match self {
            Self::Embedded(embedded) => embedded.refuse_writes(topic, refuses),
            Self::Cluster(admin, _) => admin.refuse_writes(topic, refuses).await?,
        }
        Ok(())
    }

    pub(super) fn joined(&self, group: &str) -> Option<Joined> {
        match self {
            Self::Embedded(embedded) => embedded.joined(group),
            Self::Cluster(_, log) => lock(log.as_ref()?).joined(),
        }
    }

    /// A real broker does not tell.
    pub(super) fn asked_topics(&self) -> Option<BTreeSet<String>> {
        match self {
            Self::Embedded(embedded) => Some(embedded.asked_topics()),
            Self::Cluster(..) => None,
        }
    }

    /// A real broker lists its groups itself.
    pub(super) fn joined_groups(&self) -> Vec<String> {
        match self {
            Self::Embedded(embedded) => embedded.groups(),
            Self::Cluster(..) => Vec::new(),
        }
    }
}
