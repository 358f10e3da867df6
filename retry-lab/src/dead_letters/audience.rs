//! The groups that read a topic, and so get whatever is replayed to it.

use std::collections::BTreeSet;
use std::time::Duration;

use audit::{GroupDescription, Reader};
use dead_letters::Cluster;
use dead_letters::text::visible;

pub(super) enum Audience {
    Known {
        groups: BTreeSet<String>,
        /// Groups of which the broker did not tell.
        unanswered: usize,
    },
    Unknown(String),
}

impl Audience {
    pub(super) fn of(cluster: &Cluster, topic: &str) -> Self {
        let mut reader = Reader::new(&cluster.config, topic, None, 0);
        Self::ask(&mut reader).unwrap_or_else(|error| Self::Unknown(error.to_string()))
    }

    /// A group reads the topic if it has a commit there, or a member with one of its partitions.
    fn ask(reader: &mut Reader) -> Result<Self, audit::Error> {
        let Some(all) = reader.list_groups()? else {
            return Ok(Self::Unknown("the broker does not list them".to_owned()));
        };
        let commits = reader.sample(&all, Duration::ZERO)?.commits;
        let descriptions = reader.describe(&all)?;
        let is_assigned = |group: &GroupDescription| {
            (group.members.iter()).any(|member| !member.partitions.is_empty())
        };
        let (mut groups, mut unanswered) = (BTreeSet::new(), 0);
        for ((group, commits), description) in all.iter().zip(commits).zip(descriptions) {
            let has_commit = commits.ok().map(|commits| !commits.is_empty());
            match (has_commit, description.as_ref().map(is_assigned)) {
                (Some(true), _) | (_, Some(true)) => _ = groups.insert(visible(group.as_bytes())),
                (None, _) | (_, None) => unanswered += 1,
                (Some(false), Some(false)) => {}
            }
        }
        Ok(Self::Known { groups, unanswered })
    }

    pub(super) fn besides(self, own: Option<&str>) -> String {
        let others = match self {
            Self::Unknown(why) => format!("unknown, as {why}"),
            Self::Known { groups, unanswered } => {
                let others = groups.into_iter().filter(|it| Some(it.as_str()) != own);
                let unknown = format!("perhaps {unanswered} that could not be asked");
                let others = others.chain((unanswered > 0).then_some(unknown));
                (others.reduce(|list, group| format!("{list}, {group}")))
                    .unwrap_or("none that this login may see".into())
            }
        };
        format!("Other groups that would see them again: {others}")
    }
}
