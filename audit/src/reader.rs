//! Reads everything that the broker knows about a topic and its groups, in the order that makes a
//! verdict safe: commits first, so that whatever they have passed is in what is read afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mock_service::api::{RecordId, now_ms};
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::{ClientConfig, Offset};

use crate::broker::{self, Client, Commits, GroupDescription, Spans, TIMEOUT};
use crate::coordinators::Coordinators;
use crate::probe::Probe;
use crate::records::{self, DeadLetters, Letter, Record, Records};
use crate::tail::Tail;
use crate::{Error, admin};

static NO_RECORDS: Records = Records::new();

/// The offsets of one moment.
#[derive(Debug)]
pub struct Sample {
    pub spans: Spans,
    /// In the order of the groups asked for.
    pub commits: Vec<Result<Commits, Error>>,
    /// Why the topic or its dead letters were not read to their ends.
    pub incomplete: Option<Error>,
}

/// Every method blocks. A kept reader fetches only what is new.
pub struct Reader {
    config: ClientConfig,
    topic: String,
    dead_letter_topic: Option<String>,
    max_records: usize,
    connection: Option<Connection>,
}

struct Connection {
    client: Client,
    coordinators: Coordinators,
    /// The embedded broker neither lists nor describes groups, and has no topic ids to ask for.
    knows_groups: bool,
    topic_id: Option<(i64, i64)>,
    records: Option<Tail<Record>>,
    letters: Option<Tail<Letter>>,
    letters_complete: bool,
    probe: Option<Probe>,
    connected_ms: i64,
}

impl Reader {
    /// Keeps the latest `max_records` records, and as many dead letters.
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
            connection: None,
        }
    }

    /// Every consumer group of the cluster, or `None` if the broker does not tell.
    pub fn list_groups(&mut self) -> Result<Option<Vec<String>>, Error> {
        self.connected(|_, connection| list_groups(&connection.client))
    }

    /// `None` for a group that the broker does not describe.
    pub fn describe(&mut self, groups: &[String]) -> Result<Vec<Option<GroupDescription>>, Error> {
        self.connected(|reader, connection| {
            if !connection.knows_groups {
                return Ok(vec![None; groups.len()]);
            }
            let (client, topic) = (&connection.client, &reader.topic);
            let describe = |groups: &[(i32, &str)]| admin::describe(client, TIMEOUT, topic, groups);
            let answers = connection
                .coordinators
                .ask(&broker::broker_ids(client, topic)?, groups, describe)
                .into_iter();
            let absent = GroupDescription {
                state: broker::GroupState::Empty,
                members: Vec::new(),
            };
            Ok(answers
                .map(|answer| {
                    if answer == Err(Code::GroupIdNotFound) {
                        Some(absent.clone())
                    } else {
                        answer.ok()
                    }
                })
                .collect())
        })
    }

    /// Reads the groups' commits, then the topic and its dead letters, each for at most `patience`.
    pub fn sample(&mut self, groups: &[String], patience: Duration) -> Result<Sample, Error> {
        self.connected(|reader, connection| {
            let Self {
                config,
                topic,
                max_records,
                ..
            } = reader;
            let client = &connection.client;
            let partitions = broker::partition_ids(client, topic)?;
            let wanted = broker::list_of(
                topic,
                partitions
                    .iter()
                    .map(|&partition| (partition, Offset::Invalid)),
            )?;
            let commits =
                |groups: &[(i32, &str)]| admin::commits(client, TIMEOUT, topic, &wanted, groups);
            let commits =
                connection
                    .coordinators
                    .ask(&broker::broker_ids(client, topic)?, groups, commits);
            let spans = broker::spans(client, topic, &partitions)?;

            let topic_id = connection
                .knows_groups
                .then(|| admin::topic_id(client, TIMEOUT, topic).ok())
                .flatten();
            let recreated = topic_id
                .is_some_and(|id| connection.topic_id.replace(id).is_some_and(|old| old != id));
            let kept = connection
                .records
                .take()
                .filter(|tail| !recreated && !tail.is_ahead_of(&spans));
            if kept.is_none() {
                connection.probe = None;
            }
            let tail = kept.map_or_else(
                || Tail::new(config, topic, *max_records, records::keep_record),
                Ok,
            )?;
            let records_behind = connection.records.insert(tail).catch_up(&spans, patience)?;
            let letters_behind = reader.read_letters(connection, recreated, patience)?;
            connection.letters_complete = letters_behind.is_none();

            let commits = commits
                .into_iter()
                .map(|answer| answer.map_err(|code| Error::Broker(code.to_string())));
            Ok(Sample {
                spans,
                commits: commits.collect(),
                incomplete: records_behind.or(letters_behind),
            })
        })
    }

    /// The records that the last sample read.
    pub fn records(&self) -> &Records {
        let tail = self
            .connection
            .as_ref()
            .and_then(|connection| connection.records.as_ref());
        tail.map_or(&NO_RECORDS, |tail| &tail.kept)
    }

    /// When the first record at or after each place was written: `None` if there is no such
    /// record, as behind a transaction's marker. A place that is not known yet is left out.
    pub fn written_ms(
        &mut self,
        places: impl IntoIterator<Item = RecordId>,
    ) -> Result<BTreeMap<RecordId, Option<i64>>, Error> {
        self.connected(|reader, connection| {
            let (mut found, mut older) = (BTreeMap::new(), BTreeSet::new());
            let Some(tail) = &connection.records else {
                return Ok(found);
            };
            for place in places {
                let Some(kept) = tail.kept.get(&place.partition) else {
                    continue;
                };
                let index = kept.partition_point(|record| record.offset < place.offset);
                match kept.get(index) {
                    Some(first)
                        if index == 0
                            && first.offset > place.offset
                            && tail.cut_short[&place.partition] =>
                    {
                        older.insert(place);
                    }
                    None if !tail.complete => {}
                    record => {
                        found.insert(place, record.map(|record| record.timestamp_ms));
                    }
                }
            }
            if !older.is_empty() {
                let probe = connection
                    .probe
                    .take()
                    .map_or_else(|| Probe::new(&reader.config), Ok)?;
                let known = connection
                    .probe
                    .insert(probe)
                    .timestamps(&reader.topic, &older)?;
                found.extend(known.iter().map(|(&place, &at_ms)| (place, Some(at_ms))));
            }
            Ok(found)
        })
    }

    /// A group's dead letters at the last sample. `only_group` also gives it those that name none.
    pub fn dead_letters(&self, group: &str, only_group: bool) -> DeadLetters {
        let Some(connection) = &self.connection else {
            return DeadLetters {
                complete_since_ms: i64::MAX,
                ..DeadLetters::default()
            };
        };
        let tail = connection.letters.as_ref();
        let mut letters = tail
            .map(|tail| tail.of_group(&self.topic, group, only_group, connection.connected_ms))
            .unwrap_or_default();
        if !connection.letters_complete {
            letters.complete_since_ms = i64::MAX;
        }
        letters
    }

    /// Says why, if it does not get to their end.
    fn read_letters(
        &self,
        connection: &mut Connection,
        recreated: bool,
        patience: Duration,
    ) -> Result<Option<Error>, Error> {
        let Some(topic) = &self.dead_letter_topic else {
            return Ok(None);
        };
        let kept = connection.letters.take();
        let partitions = match broker::partition_ids(&connection.client, topic) {
            Ok(partitions) => partitions,
            Err(Error::NoTopic(_)) => return Ok(None),
            // Lag can still be told without the right to read this topic, but loss cannot.
            Err(error) => {
                return Ok(Some(Error::Behind {
                    topic: topic.clone(),
                    cause: error.to_string(),
                }));
            }
        };
        let spans = broker::spans(&connection.client, topic, &partitions)?;
        let kept = kept.filter(|tail| !recreated && !tail.is_ahead_of(&spans));
        let tail = kept.map_or_else(
            || Tail::new(&self.config, topic, self.max_records, records::keep_letter),
            Ok,
        )?;
        Ok(connection.letters.insert(tail).catch_up(&spans, patience)?)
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
                let knows_groups = list_groups(&client)
                    .map_err(|error| with_cause(error, &client))?
                    .is_some();
                Connection {
                    client,
                    coordinators: Coordinators::default(),
                    knows_groups,
                    topic_id: None,
                    records: None,
                    letters: None,
                    letters_complete: false,
                    probe: None,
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

fn list_groups(client: &Client) -> Result<Option<Vec<String>>, Error> {
    match admin::list_groups(client, TIMEOUT) {
        Ok(groups) => Ok(Some(groups)),
        Err(
            Code::UnsupportedFeature | Code::UnsupportedVersion | Code::ClusterAuthorizationFailed,
        ) => Ok(None),
        Err(code) => Err(Error::Broker(code.to_string())),
    }
}

/// A time-out says little. The refused connection or login behind it says more.
fn with_cause(error: Error, client: &Client) -> Error {
    match (error, broker::drain_errors(client)) {
        (Error::Broker(_), Some(cause)) => Error::Broker(cause),
        (error, _) => error,
    }
}
