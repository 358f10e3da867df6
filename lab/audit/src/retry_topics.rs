//! Follows a topic's records through its retry topics, which have Spring's names and headers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cluster::Commits;
use mock_service::api::now_ms;
use rdkafka::ClientConfig;
use rdkafka::consumer::Consumer;

use crate::broker::{self, Client, TIMEOUT};
use crate::records::DeadLetterRecord;
use crate::tail::Tail;
use crate::{DeadLetters, Error, Writers};

#[derive(Default)]
pub(crate) struct RetryTopics {
    tiers: BTreeMap<String, Tier>,
    /// Grows with each change of a commit.
    commit_changes: i64,
}

struct Tier {
    tail: Tail<DeadLetterRecord>,
    /// By the group that reads the main topic.
    commits: BTreeMap<String, Commits>,
}

/// `-retry`, or `-retry-` and a delay or an index.
fn suffix<'a>(name: &'a str, topic: &str) -> Option<&'a str> {
    let suffix = name.strip_prefix(topic)?;
    let is_number = |text: &str| text.split('-').all(|it| it.parse::<u64>().is_ok());
    (suffix == "-retry" || suffix.strip_prefix("-retry-").is_some_and(is_number)).then_some(suffix)
}

impl RetryTopics {
    /// Must come before [`Self::read`], so that the next copy of whatever they have passed is read.
    /// A group is asked only once it is known to have records there, which wait until then.
    pub(crate) fn read_commits(
        &mut self,
        topic: &str,
        groups: &[String],
        mut ask: impl FnMut(&str, &[i32], &[String]) -> Result<Vec<Commits>, Error>,
    ) -> Result<(), Error> {
        for (name, tier) in &mut self.tiers {
            let (writers, ids) = (
                tier.tail.groups(),
                Vec::from_iter(tier.tail.kept.keys().copied()),
            );
            for group in groups.iter().filter(|it| writers.contains(it.as_bytes())) {
                // Spring reads each retry topic in a group of its own, named with the topic's suffix.
                let own = format!("{group}{}", suffix(name, topic).unwrap_or_default());
                let mut commits = Commits::new();
                for (partition, offset) in ask(name, &ids, &[group.clone(), own])?
                    .into_iter()
                    .flatten()
                {
                    let furthest = commits.entry(partition).or_default();
                    *furthest = offset.max(*furthest);
                }
                self.commit_changes += i64::from(tier.commits.get(group) != Some(&commits));
                tier.commits.insert(group.clone(), commits);
            }
        }
        Ok(())
    }

    /// Finds them and reads each. Says why, if it does not get to the end of one.
    pub(crate) fn read(
        &mut self,
        (client, config): (&Client, &ClientConfig),
        topic: &str,
        max_records: usize,
        timeout: Duration,
    ) -> Result<Option<Error>, Error> {
        let metadata = client.fetch_metadata(None, TIMEOUT)?;
        let names = metadata.topics().iter().map(|it| it.name());
        let names = BTreeSet::from_iter(names.filter(|name| suffix(name, topic).is_some()));
        self.tiers.retain(|name, _| names.contains(name.as_str()));
        let mut behind = None;
        for name in names {
            let (asked_ms, known) = (now_ms(), self.tiers.remove(name));
            let spans = broker::partition_ids(client, name);
            let spans = match spans.and_then(|ids| broker::spans(client, name, &ids)) {
                Ok(spans) => spans,
                // As with one that has just been created. The lag can still be told, but loss cannot.
                Err(error) => {
                    let (topic, cause) = (name.to_owned(), error.to_string());
                    behind = Some(Error::Behind { topic, cause });
                    continue;
                }
            };
            let mut tier = match known.filter(|tier| !tier.tail.is_ahead_of(&spans)) {
                Some(tier) => tier,
                None => Tier {
                    tail: Tail::new(config, name, max_records, 0)?,
                    commits: BTreeMap::new(),
                },
            };
            behind = tier.tail.catch_up((&spans, asked_ms), timeout)?.or(behind);
            self.tiers.insert(name.to_owned(), tier);
        }
        Ok(behind)
    }

    pub(crate) fn note_writers(&self, writers: &mut Writers) {
        for (name, tier) in &self.tiers {
            writers.note(name, Some(&tier.tail), now_ms());
        }
    }

    /// Changes whenever what [`Self::add_waiting`] finds may have.
    pub(crate) fn progress(&self) -> i64 {
        let read = self.tiers.values().map(|tier| tier.tail.progress());
        read.sum::<i64>() + self.commit_changes
    }

    /// Adds the group's records that have a copy which its commit has not passed.
    pub(crate) fn add_waiting(
        &self,
        found: &mut DeadLetters,
        topic: &str,
        group: &str,
        writers: &Writers,
    ) {
        for (name, tier) in &self.tiers {
            let commits = tier.commits.get(group);
            for (partition, copies) in &tier.tail.kept {
                let commit = commits.and_then(|commits| commits.get(partition));
                let unread = copies.iter().filter(|it| commit <= Some(&it.offset));
                let originals = unread.filter_map(|it| it.original(topic, group));
                found
                    .retrying
                    .extend(originals.map(|id| (id, name.clone())));
            }
            let complete_since_ms = writers.complete_since_ms(name, Some(&tier.tail), group);
            found.complete_since_ms = found.complete_since_ms.max(complete_since_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_springs_names_are_retry_topics() {
        let is_one = |name| super::suffix(name, "a").is_some();
        assert!(
            ["a-retry", "a-retry-0", "a-retry-1000", "a-retry-1000-1"]
                .into_iter()
                .all(is_one)
        );
        assert!(
            ![
                "a",
                "a-retry-",
                "a-retry-dlt",
                "ab-retry-1",
                "a-retry-retry-1"
            ]
            .into_iter()
            .any(is_one)
        );
    }
}
