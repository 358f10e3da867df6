//! Reads progress, and tells what is gone from what is only out of reach.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tokio::sync::oneshot;

use super::{TIMEOUT, part_key, partition_count};
use crate::client::{ClientResult, Place, Unreadable};
use crate::kafka::config::{self, Login};
use crate::kafka::context::Context;
use crate::kafka::context::code_of;

/// A broker may lag behind the cluster, so what seems gone has to stay so for this long.
const GONE_AFTER: Duration = Duration::from_secs(2);
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(250);
/// How long a fetch may bring nothing, and how long the client is kept with nothing to read.
const IDLE: Duration = Duration::from_secs(10);

type Reader = BaseConsumer<Context>;

pub(super) struct Job {
    place: Place,
    key: String,
    answer: oneshot::Sender<Result<String, Unreadable>>,
    gone_since: Option<Instant>,
}

impl Job {
    pub(super) fn new(
        place: Place,
        key: String,
        answer: oneshot::Sender<Result<String, Unreadable>>,
    ) -> Self {
        Self {
            place,
            key,
            answer,
            gone_since: None,
        }
    }
}

pub(super) fn serve(member: &ClientConfig, login: &Login, jobs: &mpsc::Receiver<Job>) {
    let mut config = config::for_reader_behind(member);
    config.set("auto.offset.reset", "error");
    // The next read waits for the fetch that the last one left under way.
    config.set("fetch.wait.max.ms", "10");
    while let Ok(job) = jobs.recv() {
        let reader: Reader = match config.create_with_context(Context::new(login)) {
            Ok(reader) => reader,
            Err(error) => {
                let error = config::config_error(error).to_string();
                let _ = job.answer.send(Err(Unreadable::OutOfReach(error)));
                continue;
            }
        };
        let mut open = vec![job];
        loop {
            open.extend(jobs.try_iter());
            open = read_all(&reader, open);
            match jobs.recv_timeout(if open.is_empty() {
                IDLE
            } else {
                LOOK_AGAIN_AFTER
            }) {
                Ok(job) => open.push(job),
                Err(RecvTimeoutError::Timeout) if !open.is_empty() => {}
                Err(_) => break,
            }
        }
    }
}

/// Returns the jobs that need another look.
fn read_all(reader: &Reader, jobs: Vec<Job>) -> Vec<Job> {
    // This gives the client its OAUTHBEARER token, and clears old errors away.
    while reader.poll(Duration::ZERO).is_some() || reader.context().take_was_called() {}
    let (mut logs, mut open) = (BTreeMap::new(), Vec::new());
    for mut job in jobs.into_iter().filter(|job| !job.answer.is_closed()) {
        let log = logs.entry((job.place.topic.clone(), job.place.partition));
        let log = *log.or_insert_with(|| watermarks(reader, &job.place));
        let text = log.and_then(
            |(start, end)| match (start..end).contains(&job.place.offset) {
                true => read(reader, &job.place, &job.key),
                false => Err(Code::OffsetOutOfRange),
            },
        );
        // Should this fail, the next `assign` replaces the assignment all the same.
        let _ = reader.unassign();
        match text.map_err(|code| explain(&job.place, code)) {
            Err(Unreadable::Gone(_))
                if job.gone_since.get_or_insert_with(Instant::now).elapsed() < GONE_AFTER =>
            {
                open.push(job)
            }
            text => drop(job.answer.send(text)),
        }
    }
    open
}

/// A new leader gives no answer until it knows of all that was acknowledged (KIP-207).
fn watermarks(reader: &Reader, place: &Place) -> ClientResult<(i64, i64)> {
    if partition_count(reader.client(), &place.topic)? <= place.partition as usize {
        return Err(Code::UnknownPartition);
    }
    let watermarks = reader.fetch_watermarks(&place.topic, place.partition, TIMEOUT);
    // The topic is there, so whatever this broker says of it is no proof that it is gone.
    watermarks.map_err(|error| match code_of(error) {
        Code::UnknownTopicOrPartition | Code::UnknownPartition => Code::LeaderNotAvailable,
        code => code,
    })
}

fn read(reader: &Reader, place: &Place, key: &str) -> ClientResult<String> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&place.topic, place.partition, Offset::Offset(place.offset))
        .and_then(|()| reader.assign(&list))
        .map_err(code_of)?;
    let (mut parts, mut deadline) = (BTreeMap::new(), Instant::now() + IDLE);
    while Instant::now() < deadline {
        let record = match reader.poll(LOOK_AGAIN_AFTER) {
            Some(Ok(record)) => record,
            Some(Err(KafkaError::PartitionEOF(_))) => return Err(Code::OffsetOutOfRange),
            Some(Err(error)) => match code_of(error) {
                code @ (Code::TopicAuthorizationFailed
                | Code::AutoOffsetReset
                | Code::BadCompression) => return Err(code),
                _ => continue,
            },
            None => continue,
        };
        deadline = Instant::now() + IDLE;
        let part = part_of(&record, key);
        if parts.is_empty() && (part.is_none() || record.offset() != place.offset) {
            return Err(Code::OffsetOutOfRange);
        }
        if let Some((index, count, text)) = part {
            parts.entry(index).or_insert_with(|| text.to_owned());
            if parts.len() >= count {
                return Ok(parts.into_values().collect());
            }
        }
    }
    Err(Code::OperationTimedOut)
}

/// The index, the number of parts and the text, if the record is a part of that key's.
fn part_of<'a>(record: &'a impl Message, key: &str) -> Option<(usize, usize, &'a str)> {
    let own_key = str::from_utf8(record.key()?).ok()?;
    let index = own_key.rsplit(':').next()?.parse().ok()?;
    let (count, text) = str::from_utf8(record.payload()?).ok()?.split_once(' ')?;
    (own_key == part_key(key, index)).then_some((index, count.parse().ok()?, text))
}

fn explain(
    Place {
        topic,
        partition,
        offset,
    }: &Place,
    code: Code,
) -> Unreadable {
    Unreadable::Gone(match code {
        Code::UnknownTopicOrPartition | Code::InvalidTopic => {
            format!("the topic {topic} does not exist")
        }
        Code::UnknownPartition => format!("the topic {topic} has no partition {partition}"),
        Code::TopicAuthorizationFailed => {
            format!("the user needs the ACLs Read and Describe on the topic {topic}")
        }
        Code::BadCompression => format!("the topic {topic} is corrupt: {code}"),
        Code::OffsetOutOfRange | Code::AutoOffsetReset => format!(
            "the progress at offset {offset} of {topic}, partition {partition}, is no longer there: \
             was the topic recreated, or is its cleanup.policy not compact?"
        ),
        _ => return Unreadable::OutOfReach(format!("the topic {topic} cannot be read: {code}")),
    })
}
