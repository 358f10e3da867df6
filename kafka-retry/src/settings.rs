//! What the builder collects, and the client properties that follow from it.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use crate::Error;
use crate::engine::{Backoff, Load, Policy};

/// Stands in for any longer duration, so that adding one to an instant cannot overflow.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Which records are handled one after another, in the order of their offsets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ordering {
    /// Records of one partition with the same key. Records without a key are unordered.
    #[default]
    Key,
    /// All records of one partition.
    Partition,
    /// None: every record may start as soon as a worker is free.
    None,
}

/// What becomes of a record that is given up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum GiveUp {
    Stop,
    Discard,
    DeadLetter(String),
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) topics: Vec<String>,
    pub(crate) policy: Policy,
    pub(crate) commit_interval: Duration,
    pub(crate) drain_timeout: Duration,
}

impl Settings {
    pub(crate) fn new(topics: Vec<String>) -> Self {
        Self {
            topics,
            policy: Policy {
                ordering: Ordering::Key,
                concurrency: 64,
                max_attempts: None,
                attempt_timeout: Duration::from_secs(60),
                backoff: Backoff {
                    initial: Duration::from_millis(100),
                    max: Duration::from_secs(10),
                },
                breaker: true,
                give_up: GiveUp::Stop,
                buffer: Load {
                    records: 100_000,
                    bytes: 32 << 20,
                },
            },
            commit_interval: Duration::from_secs(1),
            drain_timeout: Duration::from_secs(5),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let policy = &self.policy;
        let zeroes = [
            ("concurrency", policy.concurrency == 0),
            ("max_attempts", policy.max_attempts == Some(0)),
            ("max_buffered_records", policy.buffer.records == 0),
            ("max_buffered_bytes", policy.buffer.bytes == 0),
            ("attempt_timeout", policy.attempt_timeout.is_zero()),
            ("commit_interval", self.commit_interval.is_zero()),
        ];
        if let Some((name, _)) = zeroes.iter().find(|(_, is_zero)| *is_zero) {
            return Err(Error::config(format!("{name} must be more than 0")));
        }
        let Backoff { initial, max } = policy.backoff;
        if initial > max {
            return Err(Error::config(format!(
                "the initial backoff ({initial:?}) is longer than the maximum ({max:?})"
            )));
        }
        if self.topics.is_empty() {
            return Err(Error::config("there is no topic to consume"));
        }
        for topic in &self.topics {
            if !is_pattern(topic) || topic.contains('\0') {
                validate_topic("topic", topic)?;
            }
        }
        if let GiveUp::DeadLetter(topic) = &policy.give_up {
            validate_topic("dead_letter_topic", topic)?;
            if self.topics.contains(topic) {
                return Err(own_dead_letters(topic));
            }
        }
        Ok(())
    }
}

pub(crate) fn own_dead_letters(topic: &str) -> Error {
    Error::config(format!(
        "dead_letter_topic {topic:?} is also consumed, so its records would go round for ever"
    ))
}

/// librdkafka takes a topic that starts with `^` as a regular expression.
pub(crate) fn is_pattern(topic: &str) -> bool {
    topic.starts_with('^')
}

fn validate_topic(setting: &str, name: &str) -> Result<(), Error> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=249).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::config(format!(
        "{setting} {name:?} is no topic name: use 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'"
    )))
}

/// Properties that the user may override.
const DEFAULTS: [(&str, &str); 7] = [
    // librdkafka's `latest` would drop whatever was written before the group's first start.
    ("auto.offset.reset", "earliest"),
    // The client's own prefetch comes on top of our buffer. The size also caps a fetch response.
    ("queued.max.messages.kbytes", "2048"),
    ("queued.min.messages", "20000"),
    // So small a queue runs dry if it is refilled only once a second.
    ("fetch.queue.backoff.ms", "2"),
    // A resumed partition waits for the fetch that is under way.
    ("fetch.wait.max.ms", "100"),
    // New topics and partitions are otherwise found after five minutes.
    ("topic.metadata.refresh.interval.ms", "5000"),
    ("metadata.max.age.ms", "900000"),
];

/// Properties that the promises rest on.
const FIXED: [(&str, &str); 3] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "false"),
];

pub(crate) fn consumer_config(user: &ClientConfig) -> ClientConfig {
    let mut config = user.clone();
    for (name, value) in DEFAULTS {
        if user.get(name).is_none() {
            config.set(name, value);
        }
    }
    // rdkafka takes the level from the `log` crate, and so would drop the warning of an offset
    // reset. What reaches the log is for the `tracing` subscriber to decide.
    config.set_log_level(RDKafkaLogLevel::Debug);
    for (name, value) in FIXED {
        config.set(name, value);
    }
    config
}

pub(crate) fn group_id(config: &ClientConfig) -> Result<String, Error> {
    match config.get("group.id") {
        None | Some("") => Err(Error::config("group.id is not set")),
        Some(group) => Ok(group.to_owned()),
    }
}

/// Asks librdkafka, which knows the default and checks every property on the way.
pub(crate) fn max_poll_interval(config: &ClientConfig) -> Result<Duration, Error> {
    let native = config.create_native_config().map_err(config_error)?;
    let get = |name: &str| native.get(name).map_err(config_error);
    if get("metadata.broker.list")
        .unwrap_or_default()
        .trim_matches(['\0', ' '])
        .is_empty()
    {
        return Err(Error::config("bootstrap.servers is not set"));
    }
    let millis = get("max.poll.interval.ms")?.trim_end_matches('\0').parse();
    millis
        .map(Duration::from_millis)
        .map_err(|error| Error::config(format!("max.poll.interval.ms: {error}")))
}

pub(crate) fn config_error(error: KafkaError) -> Error {
    Error::config(match error {
        // rdkafka's own text would repeat the value, which may be a secret.
        KafkaError::ClientConfig(_, reason, name, _) => format!("{name}: {reason}"),
        other => other.to_string(),
    })
}
