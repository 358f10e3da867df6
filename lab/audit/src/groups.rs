//! Asks about groups of either type: librdkafka about consumer groups, and [`ShareGroups`] about the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cluster::admin::CommitMetadata;
use cluster::{Commits, GroupDescription, GroupState, admin};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{ClientConfig, Offset};

use crate::Error;
use crate::broker::{self, Client, PartitionLag, TIMEOUT};
use crate::coordinators::Coordinators;
use crate::share::ShareGroups;

/// How old the knowledge may be of which groups are share groups.
const RELIST: Duration = Duration::from_millis(500);

pub(crate) struct Groups {
    /// The embedded broker neither lists nor describes groups, and has no topic ids to ask for.
    pub(crate) are_known: bool,
    pub(crate) share: ShareGroups,
    coordinators: Coordinators,
    listed_at: Option<Instant>,
}

/// The lag that the broker gives for each share group's partitions.
#[derive(Debug, Default)]
pub struct ShareLags(BTreeMap<String, BTreeMap<i32, i64>>);

impl ShareLags {
    pub fn is_share_group(&self, group: &str) -> bool {
        self.0.contains_key(group)
    }

    /// Puts it in place of a lag that was counted from the start offset.
    pub fn apply(&self, group: &str, partitions: &mut [PartitionLag]) {
        for it in partitions {
            let given = self.0.get(group).and_then(|lags| lags.get(&it.partition));
            it.lag = given.map_or(it.lag, |&lag| lag.min(it.lag));
        }
    }
}

/// What the broker has said of some groups' commits.
#[derive(Default)]
pub(crate) struct GroupCommits {
    /// In the order of the groups asked for.
    pub(crate) commits: Vec<Result<Commits, Error>>,
    pub(crate) share_lags: ShareLags,
    pub(crate) metadata: BTreeMap<String, CommitMetadata>,
}

impl Groups {
    pub(crate) fn new(client: &Client, config: &ClientConfig) -> Result<Self, Error> {
        Ok(Self {
            are_known: list_consumer_groups(client)?.is_some(),
            share: ShareGroups::new(config),
            coordinators: Coordinators::default(),
            listed_at: None,
        })
    }

    pub(crate) fn list(
        &mut self,
        client: &Client,
        topic: &str,
    ) -> Result<Option<Vec<(String, GroupState)>>, Error> {
        let Some(mut groups) = list_consumer_groups(client)? else {
            return Ok(None);
        };
        self.find_share_groups(client, topic)?;
        groups.retain(|(name, _)| !self.share.has(name));
        groups.extend(self.share.states());
        Ok(Some(groups))
    }

    /// `None` for a group that the broker does not describe.
    pub(crate) fn describe(
        &mut self,
        client: &Client,
        topic: &str,
        groups: &[String],
    ) -> Result<Vec<Option<GroupDescription>>, Error> {
        if !self.are_known || groups.is_empty() {
            return Ok(vec![None; groups.len()]);
        }
        let describe = |groups: &[(i32, &str)]| admin::describe(client, TIMEOUT, topic, groups);
        let answers = self.ask_consumer_groups(client, topic, groups, describe)?;
        let described = groups
            .iter()
            .map(|group| match answers.get(group).cloned() {
                None => self.share.describe(group, topic).ok(),
                Some(Err(Code::GroupIdNotFound)) => Some(GroupDescription::default()),
                Some(answer) => answer.ok(),
            });
        Ok(described.collect())
    }

    /// Each group's commits, or start offsets. Without `partitions`, it asks for all that a group has.
    pub(crate) fn commits(
        &mut self,
        client: &Client,
        (topic, partitions): (&str, Option<&[i32]>),
        groups: &[String],
    ) -> Result<GroupCommits, Error> {
        let mut found = GroupCommits::default();
        if groups.is_empty() {
            return Ok(found);
        }
        let list_of =
            |ids: &[i32]| broker::list_of(topic, ids.iter().map(|&id| (id, Offset::Invalid)));
        let wanted = partitions.map(list_of).transpose()?;
        let answers = self.ask_consumer_groups(client, topic, groups, |groups| {
            admin::commits(client, TIMEOUT, topic, wanted.as_ref(), groups)
        })?;
        let ends = partitions.filter(|_| groups.iter().any(|group| self.share.has(group)));
        let ends =
            (ends.map(|ids| broker::offsets_at(client, topic, ids, Offset::End))).transpose()?;
        let commits = groups.iter().map(|group| match answers.get(group) {
            Some(answer) => {
                let answer = answer.clone();
                let (commits, metadata) = answer.map_err(|code| Error::Broker(code.to_string()))?;
                found.metadata.insert(group.clone(), metadata);
                Ok(commits)
            }
            None => {
                let offsets = self.share.offsets(group, topic, ends.as_ref());
                let offsets = offsets.map_err(|error| Error::Broker(format!("{error:#}")))?;
                found.share_lags.0.insert(group.clone(), offsets.lags);
                Ok(offsets.starts)
            }
        });
        found.commits = commits.collect();
        Ok(found)
    }

    /// Has no answer for a share group.
    fn ask_consumer_groups<T>(
        &mut self,
        client: &Client,
        topic: &str,
        groups: &[String],
        ask: impl Fn(&[(i32, &str)]) -> Vec<admin::Answer<T>>,
    ) -> Result<BTreeMap<String, admin::Answer<T>>, Error> {
        self.find_share_groups(client, topic)?;
        let groups = Vec::from_iter(groups.iter().filter(|it| !self.share.has(it)).cloned());
        let brokers = broker::broker_ids(client, topic)?;
        let answers = self.coordinators.ask(&brokers, &groups, ask);
        Ok(groups.into_iter().zip(answers).collect())
    }

    fn find_share_groups(&mut self, client: &Client, topic: &str) -> Result<(), Error> {
        if self.are_known && self.listed_at.is_none_or(|at| at.elapsed() >= RELIST) {
            self.share
                .refresh(&broker::broker_addresses(client, topic)?);
            self.listed_at = Some(Instant::now());
        }
        Ok(())
    }
}

fn list_consumer_groups(client: &Client) -> Result<Option<Vec<(String, GroupState)>>, Error> {
    match admin::list_groups(client, TIMEOUT) {
        Ok(groups) => Ok(Some(groups)),
        Err(
            Code::UnsupportedFeature | Code::UnsupportedVersion | Code::ClusterAuthorizationFailed,
        ) => Ok(None),
        Err(code) => Err(Error::Broker(code.to_string())),
    }
}
