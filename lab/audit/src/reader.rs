//! Reads everything that the broker knows about a topic and its groups, in the order that makes a
//! verdict safe: commits first, so that whatever they have passed is in what is read afterwards.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use cluster::admin::CommitMetadata;
use cluster::{Commits, GroupDescription, GroupState, admin};
use mock_service::api::{RecordId, now_ms};
use rdkafka::{ClientConfig, Offset};

use crate::broker::{self, Client, Spans, TIMEOUT};
use crate::commit_records::CommitRecords;
use crate::dead_letter_list::DeadLetterList;
use crate::groups::{Groups, ShareLags};
use crate::record::{Record, Records};
use crate::records::{DeadLetterRecord, DeadLetters};
use crate::retry_topics::RetryTopics;
use crate::tail::{Keep, Tail};
use crate::{Error, Writers};

static NO_RECORDS: Records = Records::new();
/// So many are kept even if fewer of the topic's own records are.
const LEAST_DEAD_LETTERS: usize = 100_000;

/// The offsets of one moment.
#[derive(Debug)]
pub struct Sample {
    pub spans: Spans,
    /// In the order of the groups asked for.
    pub commits: Vec<Result<Commits, Error>>,
    pub share_lags: ShareLags,
    /// By group.
    pub metadata: BTreeMap<String, CommitMetadata>,
    /// Why the topic, its retry topics or its dead-letter topic were not read to their ends.
    pub incomplete: Option<Error>,
}

/// Every method blocks. A kept reader fetches only what is new.
pub struct Reader {
    config: ClientConfig,
    topic: String,
    dead_letter_topic: Option<String>,
    max_records: usize,
    is_for_verdicts: bool,
    connection: Option<Connection>,
    lineage: Lineage,
    /// To be saved, and given to the next reader before its first sample.
    pub writers: Writers,
}

/// Tells the topic from an earlier one of its name. It outlives a connection.
#[derive(Clone, Copy, Default)]
struct Lineage {
    id: Option<u128>,
    seen_ms: i64,
    /// When the name was last seen to be another topic's, or nobody's.
    earlier_ms: i64,
}

struct Connection {
    client: Client,
    /// Sees past an open transaction.
    uncommitted: Option<Client>,
    groups: Groups,
    records: Option<Tail<Record>>,
    dead_letters: Option<Tail<DeadLetterRecord>>,
    retry_topics: RetryTopics,
    dead_letters_complete: bool,
    /// Why the dead-letter topic itself was not read to its end.
    dead_letter_trouble: Option<String>,
    commit_records: Option<CommitRecords>,
    connected_ms: i64,
}

impl Reader {
    /// Keeps the latest `max_records` records, and at least as many dead-letter records. With a
    /// dead-letter topic, it follows the records through their retry topics too.
    pub fn new(
        config: &ClientConfig,
        topic: &str,
        dead_letter_topic: Option<&str>,
        max_records: usize,
    ) -> Self {
        Self {
            config: config.clone(),
            topic: topic.to_owned(),
            dead_letter_topic: dead_letter_topic.map(str::to_owned),
            max_records,
            is_for_verdicts: true,
            connection: None,
            lineage: Lineage::default(),
            writers: Writers::default(),
        }
    }

    /// It then reads no retry topics, and a sample is complete without the dead-letter topic.
    pub fn without_verdicts(mut self) -> Self {
        self.is_for_verdicts = false;
        self
    }

    /// Every consumer group and share group of the cluster, or `None` if the broker does not tell.
    pub fn list_groups(&mut self) -> Result<Option<Vec<String>>, Error> {
        let listed = self.list_group_states()?;
        Ok(listed.map(|listed| listed.into_iter().map(|(name, _)| name).collect()))
    }

    /// The same, each with its state.
    pub fn list_group_states(&mut self) -> Result<Option<Vec<(String, GroupState)>>, Error> {
        self.connected(|reader, it| it.groups.list(&it.client, &reader.topic))
    }

    /// Why share groups may be missing from that list.
    pub fn share_group_trouble(&self) -> Option<&str> {
        self.connection.as_ref()?.groups.share.trouble()
    }

    /// Whether each group has a commit for the topic, or a member that holds a part of it. For a
    /// group that has neither, this costs much less than a sample.
    pub fn read_topic(&mut self, groups: &[String]) -> Result<Vec<bool>, Error> {
        let descriptions = self.describe(groups)?;
        let answers = self
            .connected(|reader, it| it.groups.commits(&it.client, (&reader.topic, None), groups))?;
        let reads = descriptions
            .iter()
            .zip(answers.commits)
            .map(|(group, commits)| {
                group
                    .as_ref()
                    .is_some_and(GroupDescription::holds_partitions)
                    || commits.is_ok_and(|commits| !commits.is_empty())
            });
        Ok(reads.collect())
    }

    /// `None` for a group that the broker does not describe.
    pub fn describe(&mut self, groups: &[String]) -> Result<Vec<Option<GroupDescription>>, Error> {
        self.connected(|reader, it| it.groups.describe(&it.client, &reader.topic, groups))
    }

    /// Reads the groups' commits, then the topic and its dead-letter topic, each within `timeout`.
    pub fn sample(&mut self, groups: &[String], timeout: Duration) -> Result<Sample, Error> {
        let (mut lineage, asked_ms) = (self.lineage, now_ms());
        let sample = self.connected(|reader, connection| {
            let topic = &reader.topic;
            let partitions = broker::partition_ids(&connection.client, topic)?;
            let (client, asked) = (&connection.client, &mut connection.groups);
            let answers = asked.commits(client, (topic, Some(&partitions)), groups)?;
            connection
                .retry_topics
                .read_commits(topic, groups, |topic, ids, groups| {
                    let answers = asked.commits(client, (topic, Some(ids)), groups)?;
                    Ok(answers.commits.into_iter().flatten().collect())
                })?;
            let spans = broker::spans(&connection.client, topic, &partitions)?;

            let has_new_id = connection.groups.are_known
                && admin::topic_id(&connection.client, TIMEOUT, topic)
                    .is_ok_and(|id| lineage.id.replace(id).is_some_and(|old| old != id));
            let has_shrunk = (connection.records.as_ref()).is_some_and(|it| it.is_ahead_of(&spans));
            if has_new_id {
                (connection.dead_letters, connection.retry_topics) = Default::default();
                lineage.earlier_ms = lineage.earlier_ms.max(lineage.seen_ms);
            }
            if has_new_id || has_shrunk {
                (connection.records, connection.commit_records) = (None, None);
            }
            lineage.seen_ms = asked_ms;
            let records = reader.tail(
                &mut connection.records,
                topic,
                reader.max_records,
                lineage.earlier_ms,
            )?;
            let behind = records.catch_up((&spans, asked_ms), timeout)?;
            let dead_letters_behind = reader.read_dead_letters(connection, timeout)?;
            connection.dead_letters_complete = dead_letters_behind.is_none();

            Ok(Sample {
                spans,
                commits: answers.commits,
                share_lags: answers.share_lags,
                metadata: answers.metadata,
                incomplete: behind.or(dead_letters_behind.filter(|_| reader.is_for_verdicts)),
            })
        });
        if matches!(sample, Err(Error::NoTopic(_))) {
            lineage.earlier_ms = asked_ms;
        }
        self.lineage = lineage;
        if let (Some(connection), Some(name)) = (&self.connection, &self.dead_letter_topic) {
            if connection.dead_letter_trouble.is_none() {
                (self.writers).note(name, connection.dead_letters.as_ref(), now_ms());
            }
            connection.retry_topics.note_writers(&mut self.writers);
        }
        sample
    }

    /// Each partition's end, with the records that wait behind an open transaction.
    pub fn high_watermarks(&mut self, partitions: &[i32]) -> Result<BTreeMap<i32, i64>, Error> {
        self.connected(|reader, connection| {
            let isolation = [("isolation.level", "read_uncommitted")];
            let client = match &mut connection.uncommitted {
                Some(client) => client,
                none => none.insert(broker::connect_with(&reader.config, &isolation)?),
            };
            let ends = broker::offsets_at(client, &reader.topic, partitions, Offset::End);
            broker::drain_errors(client);
            ends
        })
    }

    /// The records that the last sample read.
    pub fn records(&self) -> &Records {
        let tail = (self.connection.as_ref()).and_then(|connection| connection.records.as_ref());
        tail.map_or(&NO_RECORDS, |tail| &tail.kept)
    }

    /// Whether the log has records from `place` on that are older than those of [`Self::records`].
    pub fn is_older_than_kept(&self, place: RecordId) -> bool {
        let tail = (self.connection.as_ref()).and_then(|connection| connection.records.as_ref());
        tail.is_some_and(|tail| {
            let first = tail.kept.get(&place.partition).and_then(VecDeque::front);
            first.is_some_and(|first| first.offset > place.offset)
                && tail.cut_short[&place.partition]
        })
    }

    /// A few records from each place on, for as many places as can be fetched in a moment.
    pub fn fetch(
        &mut self,
        places: BTreeSet<RecordId>,
    ) -> Result<BTreeMap<RecordId, VecDeque<Record>>, Error> {
        if places.is_empty() {
            return Ok(BTreeMap::new());
        }
        self.connected(|reader, connection| {
            let commit_records = match &mut connection.commit_records {
                Some(commit_records) => commit_records,
                none => none.insert(CommitRecords::new(&reader.config)?),
            };
            Ok(commit_records.fetch(&reader.topic, places, reader.lineage.earlier_ms)?)
        })
    }

    /// While this stays the same, so do [`Self::dead_letters`].
    pub fn dead_letters_version(&self) -> Option<(i64, i64, bool)> {
        let connection = self.connection.as_ref()?;
        let progress = connection.dead_letters.as_ref().map_or(-1, Tail::progress);
        Some((
            connection.connected_ms,
            progress + connection.retry_topics.progress(),
            connection.dead_letters_complete,
        ))
    }

    /// A group's dead-letter records at the last sample. `only_group` also gives it those that name none.
    pub fn dead_letters(&self, group: &str, only_group: bool) -> DeadLetters {
        let mut found = DeadLetters::default();
        let connection = self.connection.as_ref();
        if let (Some(connection), Some(name)) = (connection, &self.dead_letter_topic) {
            let tail = connection.dead_letters.as_ref();
            if let Some(tail) = tail {
                found = tail.of_group(&self.topic, group, only_group);
            }
            found.complete_since_ms = self.writers.complete_since_ms(name, tail, group);
            (connection.retry_topics).add_waiting(&mut found, &self.topic, group, &self.writers);
        }
        if !connection.is_some_and(|connection| connection.dead_letters_complete) {
            found.complete_since_ms = i64::MAX;
        }
        found
    }

    /// The topic's dead-letter records at the last sample, or why they are unknown.
    pub fn dead_letter_list(&self) -> Result<DeadLetterList, String> {
        let connection = self.connection.as_ref().ok_or("the broker is away")?;
        match (&connection.dead_letter_trouble, &connection.dead_letters) {
            (Some(trouble), _) => Err(trouble.clone()),
            (None, Some(tail)) => Ok(DeadLetterList::of(tail, &self.topic)),
            (None, None) => {
                let name = self.dead_letter_topic.as_deref().unwrap_or_default();
                Err(format!("there is no topic {name}"))
            }
        }
    }

    /// Reads the retry topics too. Says why, if it does not get to a topic's end.
    fn read_dead_letters(
        &self,
        connection: &mut Connection,
        timeout: Duration,
    ) -> Result<Option<Error>, Error> {
        let Some(topic) = &self.dead_letter_topic else {
            return Ok(None);
        };
        let (clients, retry_topics) = (
            (&connection.client, &self.config),
            &mut connection.retry_topics,
        );
        let retries_behind = match self.is_for_verdicts {
            true => retry_topics.read(clients, &self.topic, self.max_records, timeout)?,
            false => None,
        };
        let (client, tail, asked_ms) =
            (&connection.client, connection.dead_letters.take(), now_ms());
        let spans =
            broker::partition_ids(client, topic).and_then(|ids| broker::spans(client, topic, &ids));
        let behind = match spans {
            Ok(spans) => {
                connection.dead_letters = tail.filter(|tail| !tail.is_ahead_of(&spans));
                let most = self.max_records.max(LEAST_DEAD_LETTERS);
                let tail = self.tail(&mut connection.dead_letters, topic, most, 0)?;
                tail.catch_up((&spans, asked_ms), timeout)?
            }
            Err(Error::NoTopic(_)) => None,
            // Lag can still be told without the right to read this topic, but loss cannot.
            Err(error) => {
                let (topic, cause) = (topic.clone(), error.to_string());
                Some(Error::Behind { topic, cause })
            }
        };
        connection.dead_letter_trouble = behind.as_ref().map(Error::to_string);
        Ok(behind.or(retries_behind))
    }

    fn tail<'a, T: Keep>(
        &self,
        tail: &'a mut Option<Tail<T>>,
        topic: &str,
        max_records: usize,
        earlier_ms: i64,
    ) -> Result<&'a mut Tail<T>, Error> {
        Ok(match tail {
            Some(tail) => tail,
            None => tail.insert(Tail::new(&self.config, topic, max_records, earlier_ms)?),
        })
    }

    /// After any failure everything is read afresh: the broker that comes back may be another one.
    fn connected<T>(
        &mut self,
        read: impl FnOnce(&Self, &mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let client = broker::connect(&self.config)?;
                let groups = Groups::new(&client, &self.config)
                    .map_err(|error| with_cause(error, &client))?;
                Connection {
                    client,
                    uncommitted: None,
                    groups,
                    records: None,
                    dead_letters: None,
                    retry_topics: RetryTopics::default(),
                    dead_letters_complete: false,
                    dead_letter_trouble: None,
                    commit_records: None,
                    connected_ms: now_ms(),
                }
            }
        };
        let answer =
            read(self, &mut connection).map_err(|error| with_cause(error, &connection.client))?;
        broker::drain_errors(&connection.client);
        self.connection = Some(connection);
        Ok(answer)
    }
}

/// A time-out says little. The refused connection or login behind it says more.
fn with_cause(error: Error, client: &Client) -> Error {
    match (error, broker::drain_errors(client)) {
        (Error::Broker(_), Some(cause)) => Error::Broker(cause),
        (error, _) => error,
    }
}
