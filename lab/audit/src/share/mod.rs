//! What the broker says of share groups. librdkafka has none of these requests, and leaves such
//! groups out of its list.

mod connection;
mod login;
mod progress;
#[cfg(feature = "tls")]
mod tls;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cluster::{GroupDescription, GroupMember, GroupState};
use connection::{Api, Connection, check};
use progress::{Progress, ShareOffsets};
use rdkafka::ClientConfig;

use crate::broker::Address;
use crate::wire::{Fields, compact, compact_length};

const LIST_GROUPS: Api = Api::flexible(16, 5);
const DESCRIBE_GROUP: Api = Api::flexible(77, 1);
/// Version 1, of Kafka 4.2, adds the lag.
const DESCRIBE_OFFSETS: Api = Api::flexible(90, 1);
const NO_TAGS: [u8; 1] = [0];
/// A broker that does not answer must not hold up every sample of the consumer groups.
const PAUSE_AFTER_TROUBLE: Duration = Duration::from_secs(10);

pub(crate) struct ShareGroups {
    config: ClientConfig,
    /// `None` for a broker that has no share groups.
    connections: HashMap<Address, Option<Connection>>,
    /// Each with its coordinator, which is the broker that lists it.
    listed: BTreeMap<String, (Address, GroupState)>,
    progress: HashMap<String, Progress>,
    /// Why the last list was not whole, and when.
    trouble: Option<(String, Instant)>,
}

impl ShareGroups {
    pub(crate) fn new(config: &ClientConfig) -> Self {
        Self {
            config: config.clone(),
            connections: HashMap::new(),
            listed: BTreeMap::new(),
            progress: HashMap::new(),
            trouble: None,
        }
    }

    pub(crate) fn has(&self, group: &str) -> bool {
        self.listed.contains_key(group)
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = (String, GroupState)> {
        (self.listed.iter()).map(|(name, (_, state))| (name.clone(), *state))
    }

    pub(crate) fn trouble(&self) -> Option<&str> {
        self.trouble.as_ref().map(|(cause, _)| cause.as_str())
    }

    /// Lists them anew. The groups of a broker that does not answer stay as they were.
    pub(crate) fn refresh(&mut self, brokers: &[Address]) {
        self.trouble
            .take_if(|(_, at)| at.elapsed() >= PAUSE_AFTER_TROUBLE);
        if self.trouble.is_some() {
            return;
        }
        let (any_state, only_share) = (compact_length(0), [compact_length(1), compact("share")]);
        let request = [any_state, only_share.concat(), NO_TAGS.into()].concat();
        self.connections
            .retain(|address, _| brokers.contains(address));
        for broker in brokers {
            let listed = self.ask(broker, LIST_GROUPS, &request, |it| {
                let (_throttle, error) = (it.int()?, it.short()?);
                let groups = it.structs(|it| {
                    let (name, _protocol, state) = (it.string()?, it.string()?, it.string()?);
                    it.skip_strings(1).map(|()| (name, state_of(&state)))
                })?;
                Some(check(error, "").map(|()| groups))
            });
            match listed {
                Ok(groups) => {
                    self.listed
                        .retain(|_, (coordinator, _)| coordinator != broker);
                    for (name, state) in groups.unwrap_or_default() {
                        self.listed.insert(name, (broker.clone(), state));
                    }
                }
                Err(error) => self.trouble = Some((format!("{error:#}"), Instant::now())),
            }
        }
        (self.progress).retain(|group, _| self.listed.contains_key(group));
    }

    pub(crate) fn describe(&mut self, group: &str, topic: &str) -> Result<GroupDescription> {
        let without_operations = vec![0];
        let request = [
            compact_length(1),
            compact(group),
            without_operations,
            NO_TAGS.into(),
        ];
        self.ask_coordinator(group, DESCRIBE_GROUP, &request.concat(), |it| {
            let (_throttle, _groups) = (it.int()?, it.length()?);
            let (outcome, _name, state) = (error_of(it)?, it.string()?, state_of(&it.string()?));
            let (_epochs, _assignor) = (it.take::<8>()?, it.string()?);
            let members = it.structs(|it| member(it, topic))?;
            Some(outcome.map(|()| GroupDescription { state, members }))
        })
    }

    /// `ends` are the topic's, from before this call. Without them, the start offsets may be old.
    pub(crate) fn offsets(
        &mut self,
        group: &str,
        topic: &str,
        ends: Option<&BTreeMap<i32, i64>>,
    ) -> Result<ShareOffsets> {
        let mut offsets = self.reported_offsets(group, topic)?;
        if let Some(ends) = ends {
            let progress = self.progress.entry(group.to_owned()).or_default();
            offsets.starts = progress.advance(&offsets, ends);
        }
        Ok(offsets)
    }

    fn reported_offsets(&mut self, group: &str, topic: &str) -> Result<ShareOffsets> {
        let (all_topics, tags) = (vec![0], NO_TAGS.repeat(2));
        let request = [compact_length(1), compact(group), all_topics, tags].concat();
        self.ask_coordinator(group, DESCRIBE_OFFSETS, &request, |it| {
            let (_throttle, _groups, _name) = (it.int()?, it.length()?, it.string()?);
            let (mut offsets, mut outcome) = (ShareOffsets::default(), Ok(()));
            it.structs(|it| {
                let (is_wanted, _id) = (it.string()? == topic, it.take::<16>()?);
                it.structs(|it| {
                    let (partition, start, _epoch) = (it.int()?, it.long()?, it.int()?);
                    match (it.long()?, error_of(it)?) {
                        (_, Err(error)) if is_wanted => outcome = Err(error),
                        // Each is -1 until the group has begun.
                        (lag, _) if is_wanted && start >= 0 => {
                            offsets.starts.insert(partition, start);
                            offsets.lags.extend((lag >= 0).then_some((partition, lag)));
                        }
                        _ => {}
                    }
                    Some(())
                })
            })?;
            Some(error_of(it)?.and(outcome).map(|()| offsets))
        })
    }

    fn ask_coordinator<T>(
        &mut self,
        group: &str,
        api: Api,
        request: &[u8],
        read: impl Fn(&mut Fields<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        let (coordinator, _) = self.listed.get(group).context("it is no share group")?;
        let answer = self.ask(&coordinator.clone(), api, request, read)?;
        answer.context("its coordinator has no share groups")
    }

    /// `None` from a broker that has no share groups.
    fn ask<T>(
        &mut self,
        broker: &Address,
        api: Api,
        request: &[u8],
        read: impl Fn(&mut Fields<'_>) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let place = || format!("{}:{}", broker.0, broker.1);
        // The broker may have closed a kept one, for idling or when its login ran out.
        let kept = self.connections.remove(broker);
        let mut connection = match kept.filter(|it| it.as_ref().is_none_or(Connection::is_fresh)) {
            Some(connection) => connection,
            None => login::open(broker, &self.config, DESCRIBE_OFFSETS).with_context(place)?,
        };
        let answer = connection.as_mut().map(|it| it.ask(api, request, read));
        let answer = answer.transpose().with_context(place)?;
        self.connections.insert(broker.clone(), connection);
        answer.transpose()
    }
}

fn error_of(it: &mut Fields<'_>) -> Option<Result<()>> {
    Some(check(it.short()?, &it.string()?))
}

fn state_of(state: &str) -> GroupState {
    match state {
        "Stable" => GroupState::Stable,
        _ => GroupState::Empty,
    }
}

fn member(it: &mut Fields<'_>, topic: &str) -> Option<GroupMember> {
    let (id, _rack, _epoch) = (it.string()?, it.string()?, it.int()?);
    let (client_id, _host, _topics) = (it.string()?, it.string()?, it.array(Fields::string)?);
    let assignment = it.structs(|it| {
        let (_id, name, partitions) = (it.take::<16>()?, it.string()?, it.array(Fields::int)?);
        Some(if name == topic {
            partitions
        } else {
            Vec::new()
        })
    })?;
    it.skip_tags()?;
    Some(GroupMember {
        id,
        client_id,
        partitions: assignment.concat(),
    })
}
