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
use crate::records::{DeadLetterRecord, DeadLetters, Record, Records};
use crate::tail::{Keep, Tail};
use crate::{Error, admin};

static NO_RECORDS: Records = Records::new();

/// The offsets of one moment.
#[derive(Debug)]
pub struct Sample {
    pub spans: Spans,
    /// In the order of the groups asked for.
    pub commits: Vec<Result<Commits, Error>>,
    /// Why the topic or its dead-letter topic were not read to their ends.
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
    dead_letters: Option<Tail<DeadLetterRecord>>,
    dead_letters_complete: bool,
    probe: Option<Probe>,
    connected_ms: i64,
}

impl Reader {
    /// Keeps the latest `max_records` records, and as many dead-letter records.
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
            let brokers = broker::broker_ids(client, topic)?;
            let answers = connection.coordinators.ask(&brokers, groups, describe);
            let described = answers.into_iter().map(|answer| match answer {
                Err(Code::GroupIdNotFound) => Some(GroupDescription::default()),
                answer => answer.ok(),
            });
            Ok(described.collect())
        })
    }

    /// Reads the groups' commits, then the topic and its dead-letter topic, each within `timeout`.
    pub fn sample(&mut self, groups: &[String], timeout: Duration) -> Result<Sample, Error> {
        self.connected(|reader, connection| {
            let (client, topic) = (&connection.client, &reader.topic);
            let partitions = broker::partition_ids(client, topic)?;
            let wanted =
                broker::list_of(topic, partitions.iter().map(|&id| (id, Offset::Invalid)))?;
            let brokers = broker::broker_ids(client, topic)?;
            let commits = connection.coordinators.ask(&brokers, groups, |groups| {
                admin::commits(client, TIMEOUT, topic, &wanted, groups)
            });
            let spans = broker::spans(client, topic, &partitions)?;

            if connection.knows_groups
                && let Ok(id) = admin::topic_id(client, TIMEOUT, topic)
                && connection.topic_id.replace(id).is_some_and(|old| old != id)
            {
                (connection.records, connection.dead_letters) = (None, None);
            }
            connection.records.take_if(|tail| tail.is_ahead_of(&spans));
            if connection.records.is_none() {
                connection.probe = None;
            }
            let behind = reader.follow(&mut connection.records, topic, &spans, timeout)?;
            let dead_letters_behind = reader.read_dead_letters(connection, timeout)?;
            connection.dead_letters_complete = dead_letters_behind.is_none();

            let refused = |code: Code| Error::Broker(code.to_string());
            Ok(Sample {
                spans,
                commits: Vec::from_iter(commits.into_iter().map(|answer| answer.map_err(refused))),
                incomplete: behind.or(dead_letters_behind),
            })
        })
    }

    /// The records that the last sample read.
    pub fn records(&self) -> &Records {
        let tail = (self.connection.as_ref()).and_then(|connection| connection.records.as_ref());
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
                let probe = match &mut connection.probe {
                    Some(probe) => probe,
                    none => none.insert(Probe::new(&reader.config)?),
                };
                let known = probe.timestamps(&reader.topic, &older)?;
                found.extend(known.iter().map(|(&place, &at_ms)| (place, Some(at_ms))));
            }
            Ok(found)
        })
    }

    /// A group's dead-letter records at the last sample. `only_group` also gives it those that name none.
    pub fn dead_letters(&self, group: &str, only_group: bool) -> DeadLetters {
        let mut found = DeadLetters::default();
        let connection = self.connection.as_ref();
        if let Some(connection) = connection
            && let Some(tail) = &connection.dead_letters
        {
            found = tail.of_group(&self.topic, group, only_group, connection.connected_ms);
        }
        if !connection.is_some_and(|connection| connection.dead_letters_complete) {
            found.complete_since_ms = i64::MAX;
        }
        found
    }

    /// Says why, if it does not get to the topic's end.
    fn read_dead_letters(
        &self,
        connection: &mut Connection,
        timeout: Duration,
    ) -> Result<Option<Error>, Error> {
        let Some(topic) = &self.dead_letter_topic else {
            return Ok(None);
        };
        let tail = connection.dead_letters.take();
        let spans = match broker::partition_ids(&connection.client, topic) {
            Ok(partitions) => broker::spans(&connection.client, topic, &partitions)?,
            Err(Error::NoTopic(_)) => return Ok(None),
            // Lag can still be told without the right to read this topic, but loss cannot.
            Err(error) => {
                let (topic, cause) = (topic.clone(), error.to_string());
                return Ok(Some(Error::Behind { topic, cause }));
            }
        };
        connection.dead_letters = tail.filter(|tail| !tail.is_ahead_of(&spans));
        self.follow(&mut connection.dead_letters, topic, &spans, timeout)
    }

    fn follow<T: Keep>(
        &self,
        tail: &mut Option<Tail<T>>,
        topic: &str,
        spans: &Spans,
        timeout: Duration,
    ) -> Result<Option<Error>, Error> {
        let tail = match tail {
            Some(tail) => tail,
            None => tail.insert(Tail::new(&self.config, topic, self.max_records)?),
        };
        Ok(tail.catch_up(spans, timeout)?)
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
                    dead_letters: None,
                    dead_letters_complete: false,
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
