//! All that stands around the user's program in one trial, so that it can run as it is.
//!
//! `feed` writes copies of its sample record, each with an id of its own. The program calls the
//! `gateway` or the `proxy`, or writes to a topic that `copies` reads. `account` sums it up.

mod access;
mod account;
mod copies;
mod feed;
mod gateway;
mod kafka;
mod proxy;
mod requests;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use access::Access;
pub use account::Account;
use account::{Deliveries, Evidence};
use anyhow::Result;
use audit::{Audit, Auditor, Commits};
use broker::{Broker, Joined};
use cluster::lock;
use copies::{Copies, Role};
use feed::Feed;
use gateway::{Gateway, Referee};
use mock_service::api::MockClient;
use proxy::Proxy;
pub use requests::Requests;
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::task::{JoinSet, spawn_blocking};

use crate::plan::Plan;
use crate::scenario::{Outlet, Target};
use crate::subject::{Sink, Subject, fill_in, fill_in_word};

/// Between two runs of `--stored`, each of which starts a client and reads a table.
const STORED_GAP: Duration = Duration::from_millis(400);

/// What was seen of the program, beyond the counts.
#[derive(Default)]
pub struct Sightings {
    pub account: Account,
    pub requests: Requests,
    pub proxy_connections: u64,
    pub joined: Option<Joined>,
    /// Other groups that it joined, or that have commits for the trial's topic.
    pub other_groups: BTreeSet<String>,
    /// The topics that it asked the embedded broker for, and that are not the trial's.
    pub new_topics: BTreeSet<String>,
}

pub(crate) struct Harness {
    pub(crate) feed: Feed,
    subject: Arc<Subject>,
    topic: String,
    group: String,
    is_new_group: bool,
    placeholders: Vec<(&'static str, String)>,
    /// The topics that this trial made, and so may change.
    outlets: Vec<(Outlet, String)>,
    gateway: Arc<Gateway>,
    proxy: Option<Arc<Proxy>>,
    access: Access,
    copies: Arc<Mutex<Copies>>,
    account: Mutex<Account>,
    servers: Mutex<JoinSet<()>>,
}

/// On a free port of the loopback.
async fn listen() -> Result<(TcpListener, u16)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

impl Harness {
    /// Returns when the program can start. `created` are the topics that were made for it.
    pub(crate) async fn start(
        plan: &Plan,
        subject: &Arc<Subject>,
        broker: &Broker<'_>,
        created: &[String],
        mock_url: &str,
    ) -> Result<Self> {
        let mut topics = vec![
            (plan.topic.clone(), Role::Retries),
            (plan.dead_letter_topic.clone(), Role::DeadLetters),
        ];
        topics.extend((plan.retry_topics.iter()).map(|name| (name.clone(), Role::Retries)));
        topics.extend((plan.output_topic.clone()).map(|name| (name, Role::Output)));
        let access = Access::open(plan, broker, &topics).await?;
        let feed = Feed::new(broker.config(), &plan.topic, subject)?;
        let (config, is_embedded) = (broker.config().clone(), broker.is_embedded());
        let (owner, catalog) = (Arc::clone(subject), Arc::clone(feed.catalog()));
        let copies = move || Copies::new(&config, is_embedded, &topics, &owner, &catalog);
        let copies = spawn_blocking(copies).await??;

        let gateway = Arc::new(Gateway {
            subject: Arc::clone(subject),
            catalog: Arc::clone(feed.catalog()),
            referee: Referee::new(mock_url, &plan.topic, feed.catalog())?,
            requests: Mutex::default(),
        });
        let mut proxy = None;
        if let Sink::Tcp { address, stored } = &subject.sink {
            // This may fail until the program has made its table.
            let stored = fill_in(stored, &[("topic", &plan.topic), ("group", &plan.group)]);
            let earlier = stored::print(&stored, &subject.folder).await;
            subject.sample.ids.avoid(&earlier.unwrap_or_default());
            proxy = Some(Arc::new(Proxy {
                gateway: Arc::clone(&gateway),
                mock: MockClient::on_loopback(mock_url)?,
                address: address.clone(),
                connections: 0.into(),
                has_seen_an_id: false.into(),
                is_blind: false.into(),
                holds_calls: false.into(),
            }));
        }

        let variable = |name| plan.member.get(name).cloned().unwrap_or_default();
        let outlets = [
            Some((Outlet::DeadLetters, plan.dead_letter_topic.clone())),
            plan.output_topic.clone().map(|it| (Outlet::Output, it)),
        ];
        let outlets = outlets.into_iter().flatten();
        Ok(Self {
            placeholders: vec![
                ("broker", broker.address().to_owned()),
                ("topic", plan.topic.clone()),
                ("group", plan.group.clone()),
                ("dead_letters", plan.dead_letter_topic.clone()),
                (
                    "output_topic",
                    plan.output_topic.clone().unwrap_or_default(),
                ),
                ("service_host", "127.0.0.1".to_owned()),
                ("poll_interval_ms", variable("KAFKA_MAX_POLL_INTERVAL_MS")),
                ("session_timeout_ms", variable("KAFKA_SESSION_TIMEOUT_MS")),
            ],
            outlets: outlets.filter(|(_, it)| created.contains(it)).collect(),
            feed,
            subject: Arc::clone(subject),
            topic: plan.topic.clone(),
            group: plan.group.clone(),
            is_new_group: plan.is_new_group,
            gateway,
            proxy,
            access,
            copies: Arc::new(Mutex::new(copies)),
            account: Mutex::default(),
            servers: Mutex::default(),
        })
    }

    /// Returns `{service}` and `{service_port}`. Each instance has its own, which tells whose a call is.
    async fn serve(&self, member: &Target) -> Result<(String, String)> {
        let (listener, http_port) = listen().await?;
        lock(&self.servers).spawn(Arc::clone(&self.gateway).serve(member.clone(), listener));
        let mut service_port = http_port;
        if let Some(proxy) = &self.proxy {
            let listener;
            (listener, service_port) = listen().await?;
            lock(&self.servers).spawn(Arc::clone(proxy).serve(member.clone(), listener));
        }
        Ok((
            format!("http://127.0.0.1:{http_port}"),
            service_port.to_string(),
        ))
    }

    /// One instance of the program. The user's variables go over `variables`.
    pub(crate) async fn command<'a>(
        &self,
        member: &Target,
        variables: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Command> {
        let (subject, port) = (&self.subject, listen().await?.1.to_string());
        let (service, service_port) = self.serve(member).await?;
        let mut values = vec![
            ("port", &*port),
            ("service", &service),
            ("service_port", &service_port),
        ];
        values.extend((self.placeholders.iter()).map(|(name, value)| (*name, value.as_str())));
        let mut words = (subject.command.iter()).map(|word| fill_in_word(word, &values));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(&subject.folder);
        let url = fill_in("{service}/service", &values);
        command.envs(variables);
        command.env("KAFKA_EXTERNAL_SERVICE_URL", url);
        command.envs((subject.env.iter()).map(|(name, value)| (name, fill_in(value, &values))));
        Ok(command)
    }

    /// Returns whether there is such a topic that the trial may change.
    pub(crate) async fn refuse_writes(&self, outlet: Outlet, refuses: bool) -> Result<bool> {
        let Some((_, topic)) = self.outlets.iter().find(|(it, _)| *it == outlet) else {
            return Ok(false);
        };
        self.access.refuse_writes(topic, refuses).await?;
        Ok(true)
    }

    /// Tells the proxy whether the service holds calls.
    pub(crate) fn note_hold(&self, holds: bool) {
        if let Some(proxy) = &self.proxy {
            proxy.holds_calls.store(holds, Relaxed);
        }
    }

    /// What the program has joined with.
    pub(crate) fn joined(&self) -> Option<Joined> {
        self.access.joined(&self.group)
    }

    async fn with_copies<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Copies) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let copies = Arc::clone(&self.copies);
        spawn_blocking(move || read(&mut lock(&copies))).await?
    }

    async fn retry_commits(&self) -> Result<BTreeMap<String, Commits>> {
        let (own, group, joined) = (
            self.topic.clone(),
            self.group.clone(),
            self.access.joined_groups(),
        );
        let is_alone = !self.subject.shares_broker;
        self.with_copies(move |copies| {
            let mut all = BTreeMap::new();
            let topics = copies.retry_topics_in_use().into_iter();
            // From a shared topic, another trial's instance may have taken the record.
            for topic in topics.filter(|name| is_alone || name.contains(&own)) {
                let mut slowest = Commits::new();
                for (partition, offset) in copies
                    .commits(&topic, &group, &joined)?
                    .into_values()
                    .flatten()
                {
                    let least = slowest.entry(partition).or_insert(offset);
                    *least = offset.min(*least);
                }
                all.insert(topic, slowest);
            }
            Ok(all)
        })
        .await
    }

    /// The id of each row that `--stored` prints.
    async fn stored_ids(&self, audit: &Audit) -> Result<Vec<u64>> {
        let (Sink::Tcp { stored, .. }, Some(proxy)) = (&self.subject.sink, &self.proxy) else {
            return Ok(Vec::new());
        };
        tokio::time::sleep(STORED_GAP).await;
        let stored = fill_in(stored, &[("topic", &self.topic), ("group", &self.group)]);
        let rows = match stored::print(&stored, &self.subject.folder).await {
            // A program that never got as far as making its table is a result, not an error.
            Err(_) if audit.calls == 0 && proxy.connections.load(Relaxed) == 0 => Vec::new(),
            printed => printed?,
        };
        let lines = rows.split(|&byte| byte == b'\n');
        let ids = lines.flat_map(|line| self.subject.sample.ids.find(line));
        let ids = Vec::from_iter(ids.filter(|&id| self.feed.catalog().has(id)));
        let is_blind = !ids.is_empty() && !proxy.has_seen_an_id.load(Relaxed);
        proxy.is_blind.store(is_blind, Relaxed);
        Ok(ids)
    }

    /// The auditor's audit, with the verdict of [`account`].
    pub(crate) async fn audit(&self, auditor: &Auditor) -> Result<Audit> {
        let retry_commits = self.retry_commits().await?;
        let mut audit = auditor.audit(&self.group).await?;
        let stored = self.stored_ids(&audit).await?;
        let (records, requests) = (self.feed.catalog().records(), self.requests());
        let settle = |copies: Vec<copies::Copied>| {
            account::settle(&Evidence {
                audit: &audit,
                records: &records,
                deliveries: match self.subject.sink {
                    Sink::Http => Deliveries::Calls,
                    Sink::Topic(_) => Deliveries::OutputTopic,
                    Sink::Tcp { .. } => Deliveries::Stored(&stored),
                },
                requests: &requests,
                copies: &copies,
                topic: &self.topic,
                retry_commits: &retry_commits,
                is_new_group: self.is_new_group,
                may_start_at_latest: self.subject.sample.is_the_users,
                has_id_in_key: self.subject.sample.has_id_in_key(),
            })
        };
        let mut settled = settle(self.with_copies(Copies::read).await?);
        if !settled.0.lost.is_empty()
            || !settled.0.unknown.is_empty()
            || !settled.1.skipped.is_empty()
            || !settled.1.backlog.is_empty()
        {
            let search = |copies: &mut Copies| copies.discover().and_then(|()| copies.read());
            settled = settle(self.with_copies(search).await?);
        }
        (audit.verdict, *lock(&self.account)) = settled;
        Ok(audit)
    }

    fn requests(&self) -> Requests {
        lock(&self.gateway.requests).clone()
    }

    pub(crate) async fn sightings(&self, audit: &Audit) -> Sightings {
        let (topic, group, joined) = (
            self.topic.clone(),
            self.group.clone(),
            self.access.joined_groups(),
        );
        let (mut other_groups, mut new_topics) = (BTreeSet::new(), BTreeSet::new());
        if audit.partitions.iter().all(|it| it.committed < Some(1)) {
            other_groups.extend(joined.clone());
            let commits = self.with_copies(move |copies| copies.commits(&topic, &group, &joined));
            other_groups.extend(commits.await.unwrap_or_default().into_keys());
            other_groups.remove(&self.group);
            if let Some(asked_for) = self.access.asked_topics() {
                new_topics =
                    (self.with_copies(|it| it.new_topics(asked_for)).await).unwrap_or_default();
            }
        }
        Sightings {
            account: lock(&self.account).clone(),
            requests: self.requests(),
            proxy_connections: (self.proxy.as_ref()).map_or(0, |it| it.connections.load(Relaxed)),
            joined: self.joined(),
            other_groups,
            new_topics,
        }
    }
}
