//! What the builder collects, and what makes it invalid.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::Error;
use crate::policy::{Backoff, LONGEST_WAIT, Policy};

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) topics: Vec<String>,
    pub(crate) policy: Policy,
    pub(crate) dead_letter_topics: Option<DeadLetterTopics>,
    pub(crate) progress_topic: Option<String>,
    pub(crate) commit_interval: Duration,
    pub(crate) drain_timeout: Duration,
}

/// What the user's client properties say of the group.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) id: String,
    pub(crate) max_poll_interval: Duration,
    pub(crate) session_timeout: Duration,
    pub(crate) reset_policy: String,
    pub(crate) resets_to_latest: bool,
    /// Whether the user's properties set the size of a fetch.
    pub(crate) has_own_fetch_size: bool,
}

#[derive(Clone)]
pub(crate) enum DeadLetterTopics {
    One(String),
    /// Names the dead-letter topic of a source topic.
    ForEach(Arc<dyn Fn(&str) -> String + Send + Sync>),
}

impl fmt::Debug for DeadLetterTopics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(topic) => topic.fmt(f),
            Self::ForEach(_) => f.write_str("one for each topic"),
        }
    }
}

impl Settings {
    pub(crate) fn new(topics: Vec<String>) -> Self {
        Self {
            topics,
            policy: Policy::default(),
            dead_letter_topics: None,
            progress_topic: None,
            commit_interval: Duration::from_secs(1),
            drain_timeout: Duration::from_secs(5),
        }
    }

    pub(crate) fn dead_letter_topic(&self, source: &str) -> Option<String> {
        Some(match self.dead_letter_topics.as_ref()? {
            DeadLetterTopics::One(topic) => topic.clone(),
            DeadLetterTopics::ForEach(name) => name(source),
        })
    }

    /// The subscribed topics that are no patterns. librdkafka takes `^` as the start of one.
    pub(crate) fn named_topics(&self) -> impl Iterator<Item = &str> + Clone {
        let topics = self.topics.iter().map(String::as_str);
        topics.filter(|topic| !topic.starts_with('^') || topic.contains('\0'))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let policy = &self.policy;
        let slowest = LONGEST_WAIT.as_secs_f64().recip();
        let is_no_rate = |rate: f64| rate.is_nan() || rate < slowest;
        let zeroes = [
            ("concurrency", policy.concurrency == 0),
            ("max_attempts", policy.max_attempts == Some(0)),
            (
                "max_calls_per_second",
                policy.max_calls_per_second.is_some_and(is_no_rate),
            ),
            ("max_buffered_records", policy.buffer.records == 0),
            ("max_buffered_bytes", policy.buffer.bytes == 0),
            ("attempt_timeout", policy.attempt_timeout.is_zero()),
            ("commit_interval", self.commit_interval.is_zero()),
            (
                "breaker_thresholds",
                policy.failures_to_open == 0 || policy.keys_to_open == 0,
            ),
            ("a batch's max_size", policy.max_batch_size == 0),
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
        for topic in self.named_topics() {
            validate_topic("topic", topic)?;
        }
        if let Some(DeadLetterTopics::One(topic)) = &self.dead_letter_topics {
            validate_topic("dead_letter_topic", topic)?;
        }
        if let Some(topic) = &self.progress_topic {
            validate_topic("progress_topic", topic)?;
        }
        self.validate_dead_letter_topics(self.named_topics())
    }

    /// What a pattern matches is known only once it is assigned.
    pub(crate) fn validate_dead_letter_topics<'a>(
        &self,
        sources: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<(), Error> {
        let written = sources
            .clone()
            .filter_map(|source| self.dead_letter_topic(source));
        let mut others = sources.clone().map(str::to_owned).chain(written);
        if let Some(topic) = others.find(|topic| self.progress_topic.as_ref() == Some(topic)) {
            return Err(Error::config(format!(
                "progress_topic {topic:?} is also consumed, or a dead-letter topic"
            )));
        }
        for topic in (sources.clone()).filter_map(|source| self.dead_letter_topic(source)) {
            validate_topic("dead_letter_topic", &topic)?;
            if sources.clone().any(|source| source == topic) {
                return Err(Error::config(format!(
                    "dead_letter_topic {topic:?} is also consumed, so its records would go round for ever"
                )));
            }
        }
        Ok(())
    }
}

pub(crate) fn validate_topic(setting: &str, name: &str) -> Result<(), Error> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=249).contains(&name.len()) && name.bytes().all(legal) && name != "." && name != ".." {
        return Ok(());
    }
    Err(Error::config(format!(
        "{setting} {name:?} is no topic name: use 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'"
    )))
}
