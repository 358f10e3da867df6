//! Finds the trial's records in the topics that the program writes to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use audit::{Commits, Reader};
use dead_letters::DeadLetterHeaders;
use mock_service::api::{RecordId, now_ms};
use rdkafka::consumer::Consumer;
use rdkafka::message::BorrowedMessage;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::feed::Catalog;
use super::kafka::{self, Client, TIMEOUT};
use crate::plan::TOPIC_PREFIX;
use crate::subject::Subject;

/// librdkafka wants one, but never joins it.
const GROUP: &str = "retry-lab-audit";
const RETRY_WORDS: [&str; 4] = ["retry", "retries", "delay", "backoff"];
const DEAD_LETTER_WORDS: [&str; 9] = [
    "dlt",
    "dlq",
    "dead",
    "error",
    "fail",
    "poison",
    "parking",
    "quarantine",
    "reject",
];
/// Asking for a group's commits is a request each.
const MOST_GROUPS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Output,
    DeadLetters,
    /// The trial's own topic too, since a program may write a failed record to its end.
    Retries,
    Unknown,
}

/// What a topic's name says. Of `orders-retry-dlt`, the last word counts.
fn role_by_name(name: &str) -> Role {
    let name = name.to_lowercase();
    let last = |words: &[&str]| words.iter().filter_map(|word| name.rfind(word)).max();
    match last(&DEAD_LETTER_WORDS).cmp(&last(&RETRY_WORDS)) {
        std::cmp::Ordering::Greater => Role::DeadLetters,
        std::cmp::Ordering::Less => Role::Retries,
        std::cmp::Ordering::Equal => Role::Unknown,
    }
}

/// One of the trial's records, in some topic.
#[derive(Debug, Clone)]
pub(super) struct Copied {
    pub(super) id: u64,
    pub(super) topic: String,
    pub(super) role: Role,
    pub(super) place: RecordId,
}

/// Every method blocks.
pub(super) struct Copies {
    client: Client,
    config: ClientConfig,
    subject: Arc<Subject>,
    catalog: Arc<Catalog>,
    topic: String,
    started_ms: i64,
    is_embedded: bool,
    topics_at_start: BTreeSet<String>,
    roles: BTreeMap<String, Role>,
    /// The topics that may have nothing to do with the program.
    guessed: BTreeSet<String>,
    next: BTreeMap<(String, i32), i64>,
    readers: BTreeMap<String, Reader>,
    found: Vec<Copied>,
}

impl Copies {
    /// `known` has the trial's own topic first. They are read from their present ends.
    pub(super) fn new(
        config: &ClientConfig,
        is_embedded: bool,
        known: &[(String, Role)],
        subject: &Arc<Subject>,
        catalog: &Arc<Catalog>,
    ) -> Result<Self> {
        let mut copies = Self {
            client: kafka::connect(config, GROUP)?,
            config: config.clone(),
            subject: Arc::clone(subject),
            catalog: Arc::clone(catalog),
            topic: known[0].0.clone(),
            started_ms: now_ms(),
            is_embedded,
            topics_at_start: BTreeSet::new(),
            roles: BTreeMap::new(),
            guessed: BTreeSet::new(),
            next: BTreeMap::new(),
            readers: BTreeMap::new(),
            found: Vec::new(),
        };
        copies.topics_at_start = copies.all_topics()?;
        for (topic, role) in known {
            copies.follow(topic, *role, Offset::End)?;
        }
        Ok(copies)
    }

    fn all_topics(&self) -> Result<BTreeSet<String>> {
        let metadata = self.client.fetch_metadata(None, TIMEOUT)?;
        let names = metadata.topics().iter().map(|it| it.name().to_owned());
        let is_another_runs =
            |name: &str| name.starts_with(TOPIC_PREFIX) && !name.contains(&self.topic);
        Ok((names.filter(|name| !name.starts_with('_') && !is_another_runs(name))).collect())
    }

    /// The topics that have appeared since the trial began.
    pub(super) fn new_topics(&self, asked_for: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let mut topics = self.all_topics()?;
        topics.extend(asked_for);
        Ok(&topics - &self.topics_at_start)
    }

    fn follow(&mut self, topic: &str, role: Role, from: Offset) -> Result<()> {
        let partitions = kafka::partitions_of(&self.client, topic)?;
        let ends = kafka::offsets_at(&self.client, partitions.clone(), Offset::End)?;
        for (partition, start) in kafka::offsets_at(&self.client, partitions, from)? {
            // A time after the last record has no offset.
            if let (Offset::Offset(start), _) | (_, Offset::Offset(start)) =
                (start, ends[&partition])
            {
                self.next.insert(partition, start);
            }
        }
        self.roles.insert(topic.to_owned(), role);
        self.assign()
    }

    fn assign(&self) -> Result<()> {
        let next = (self.next.iter()).map(|(it, &next)| (it.clone(), Offset::Offset(next)));
        let list = TopicPartitionList::from_topic_map(&next.collect())?;
        Ok(self.client.assign(&list)?)
    }

    /// Also follows the topics that the program may have chosen itself: new ones, and those named
    /// like ours or like a place for failures. The rest of a cluster is none of our business.
    pub(super) fn discover(&mut self) -> Result<()> {
        for name in self.all_topics()? {
            let role = role_by_name(&name.replace(&self.topic, ""));
            let is_new = !self.topics_at_start.contains(&name);
            let is_likely = role != Role::Unknown || name.contains(&self.topic);
            if !self.roles.contains_key(&name) && (is_new || is_likely) {
                let from = match is_new || self.is_embedded {
                    true => Offset::Beginning,
                    false => Offset::Offset(self.started_ms),
                };
                let followed = self.follow(&name, role, from);
                // Someone else's topic may be closed to us, or gone already.
                if name.contains(&self.topic) || self.is_embedded {
                    followed?;
                } else {
                    self.guessed.insert(name);
                }
            }
        }
        Ok(())
    }

    /// Reads every topic to its end, and returns all that was found so far, in each one's order.
    pub(super) fn read(&mut self) -> Result<Vec<Copied>> {
        let ends = match kafka::offsets_at(&self.client, self.next.keys().cloned(), Offset::End) {
            Ok(ends) => ends,
            Err(error) => {
                // A client may never find back to a broker that was away, and a topic may be gone.
                self.client = kafka::connect(&self.config, GROUP)?;
                if let Ok(all) = self.all_topics() {
                    let guessed = &self.guessed;
                    (self.next)
                        .retain(|(topic, _), _| all.contains(topic) || !guessed.contains(topic));
                }
                self.assign()?;
                return Err(error);
            }
        };
        let deadline = Instant::now() + 2 * TIMEOUT;
        while (ends.iter()).any(|(partition, end)| end.to_raw() > Some(self.next[partition])) {
            if Instant::now() > deadline {
                // Someone else's topic may be closed to us, or fill faster than it can be read.
                self.next.retain(|partition, next| {
                    !self.guessed.contains(&partition.0) || ends[partition].to_raw() <= Some(*next)
                });
                self.client = kafka::connect(&self.config, GROUP)?;
                self.assign()?;
                bail!("cannot read the program's topics to their ends");
            }
            if let Some(Ok(message)) = self.client.poll(Duration::from_millis(20)) {
                let (topic, offset) = (message.topic().to_owned(), message.offset());
                let place = RecordId::new(message.partition(), offset);
                let role = self.roles.get(&topic).copied().unwrap_or(Role::Unknown);
                let copies = self.ids_in(&message).into_iter().map(|id| Copied {
                    id,
                    topic: topic.clone(),
                    role,
                    place,
                });
                self.found.extend(copies);
                (self.next.entry((topic, place.partition))).and_modify(|next| *next = offset + 1);
                continue;
            }
            // A transaction's marker has an offset but is no record: only the position passes it.
            for (partition, position) in self.client.position()?.to_topic_map() {
                if let (Offset::Offset(at), Some(next)) = (position, self.next.get_mut(&partition))
                {
                    *next = at.max(*next);
                }
            }
        }
        Ok(self.found.clone())
    }

    /// By the id anywhere in it, or else by the headers that name its origin.
    fn ids_in(&self, message: &BorrowedMessage<'_>) -> BTreeSet<u64> {
        let headers = DeadLetterHeaders::of(message);
        let values = headers.all().iter().filter_map(|header| header.1);
        let find = |text| self.subject.sample.ids.find(text);
        let texts = [message.key(), message.payload()].into_iter().flatten();
        let mut ids = BTreeSet::from_iter(texts.flat_map(find).filter(|&id| self.catalog.has(id)));
        if ids.is_empty() {
            ids.extend(values.flat_map(find).filter(|&id| self.catalog.has(id)));
        }
        let origins = headers.origins().into_iter();
        let mut ours = origins.filter(|origin| origin.topic == self.topic.as_bytes());
        if let Some(place) = ours.find_map(|it| Some(RecordId::new(it.partition?, it.offset?)))
            && ids.is_empty()
        {
            let records = self.catalog.records().into_iter();
            ids.extend(records.filter_map(|(id, it)| (it.place == Some(place)).then_some(id)));
        }
        ids
    }

    /// The groups that have commits for `topic`, with those. `joined` are the ones known to exist.
    pub(super) fn commits(
        &mut self,
        topic: &str,
        group: &str,
        joined: &[String],
    ) -> Result<BTreeMap<String, Commits>> {
        let reader = (self.readers.entry(topic.to_owned()))
            .or_insert_with(|| Reader::new(&self.config, topic, None, 1));
        let mut groups = reader.list_groups()?.unwrap_or_else(|| joined.to_vec());
        groups.retain(|name| name.contains(group) || !name.starts_with(TOPIC_PREFIX));
        groups.sort_by_key(|name| !name.contains(group));
        groups.truncate(MOST_GROUPS);
        let commits = reader.sample(&groups, TIMEOUT)?.commits;
        let known =
            (groups.into_iter().zip(commits)).filter_map(|(name, it)| Some((name, it.ok()?)));
        Ok(known.filter(|(_, commits)| !commits.is_empty()).collect())
    }

    /// The retry topics that hold a record, other than the trial's own.
    pub(super) fn retry_topics_in_use(&self) -> BTreeSet<String> {
        let retried =
            (self.found.iter()).filter(|it| it.role == Role::Retries && it.topic != self.topic);
        retried.map(|it| it.topic.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_telling_word_of_a_name_counts() {
        for (name, role) in [
            (".DLT", Role::DeadLetters),
            ("-retry-1000", Role::Retries),
            ("billing-retry-dlq", Role::DeadLetters),
            ("failed-orders.retry.5m", Role::Retries),
            ("invoices", Role::Unknown),
        ] {
            assert_eq!(role_by_name(name), role, "{name}");
        }
    }
}
