//! Notices a topic that is missing, or was deleted and made again.
//!
//! The client does not: it would carry its old position over to the new log, and skip whatever had
//! been written before that offset.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use rdkafka::consumer::Consumer;
use rdkafka::error::RDKafkaErrorCode;
use tracing::warn;

use super::context::Client;
use super::{Flow, Poller, TopicPartition};
use crate::engine::Checkpoint;
use crate::native::{Requests, TopicId};
use crate::settings::is_pattern;
use crate::telemetry::Throttle;

const CHECK_INTERVAL: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a rebalance waits for the check.
const URGENT_TIMEOUT: Duration = Duration::from_secs(1);
/// What brokers before Kafka 2.8 answer.
const NO_ID: TopicId = (0, 0);

pub(super) struct TopicWatch<'a> {
    requests: Requests<'a>,
    awaits_answer: bool,
    next_check: Instant,
    /// Every id that a topic has had. A broker that lags may still answer with an old one.
    ids: HashMap<String, Vec<TopicId>>,
    missing: HashMap<String, Throttle>,
}

impl<'a> TopicWatch<'a> {
    pub(super) fn new(client: &'a Client, now: Instant) -> Self {
        Self {
            requests: Requests::new(client),
            awaits_answer: false,
            next_check: now,
            ids: HashMap::new(),
            missing: HashMap::new(),
        }
    }
}

impl Poller<'_> {
    pub(super) fn watch_topics(&mut self, now: Instant) {
        if self.topics.awaits_answer {
            self.collect_topics(Duration::ZERO);
        } else if now >= self.topics.next_check {
            self.ask_for_topics(&[]);
        }
    }

    /// Checks the topics that are subscribed or assigned, and those of `more`, and waits a little.
    pub(super) fn check_topics_now(&mut self, more: &[TopicPartition], deadline: Instant) {
        // An answer that is under way may be from before the change.
        self.topics.requests = Requests::new(self.client);
        self.ask_for_topics(more);
        if self.topics.awaits_answer {
            self.collect_topics(
                URGENT_TIMEOUT.min(deadline.saturating_duration_since(Instant::now())),
            );
        }
    }

    fn ask_for_topics(&mut self, more: &[TopicPartition]) {
        let subscribed = self
            .settings
            .topics
            .iter()
            .filter(|topic| !is_pattern(topic));
        let assigned = self.assigned.keys().chain(more).map(|(topic, _)| topic);
        let topics: BTreeSet<&str> = subscribed.chain(assigned).map(String::as_str).collect();
        self.topics.next_check = Instant::now() + CHECK_INTERVAL;
        self.topics.awaits_answer = !topics.is_empty();
        if self.topics.awaits_answer {
            self.topics
                .requests
                .describe_topics(topics.into_iter(), REQUEST_TIMEOUT);
        }
    }

    fn collect_topics(&mut self, wait: Duration) {
        let Some(answer) = self.topics.requests.topics_answer(wait) else {
            return;
        };
        self.topics.awaits_answer = false;
        let context = self.client.context();
        // The client itself takes most of a minute to notice a broker that has gone silent.
        let answer = answer.inspect_err(|&code| {
            context.log_error(code, &format!("no answer about the topics: {code}"))
        });
        for (topic, id) in answer.unwrap_or_default() {
            match id {
                Ok(NO_ID) => {}
                Ok(id) => {
                    self.topics.missing.remove(&topic);
                    let ids = self.topics.ids.entry(topic.clone()).or_default();
                    if !ids.contains(&id) {
                        ids.push(id);
                        if ids.len() > 1 {
                            self.start_over(&topic);
                        }
                    }
                }
                Err(RDKafkaErrorCode::UnknownTopicOrPartition) => {
                    let log = self
                        .topics
                        .missing
                        .entry(topic.clone())
                        .or_insert_with(|| Throttle::new(Duration::from_secs(30)));
                    if log.admit(Instant::now()).is_some() {
                        warn!(
                            event = "topic_missing",
                            topic, "the topic does not exist: waiting for it"
                        );
                    }
                }
                Err(code) => context.log_error(code, &format!("topic {topic}: {code}")),
            }
        }
    }

    fn start_over(&mut self, topic: &str) {
        warn!(
            event = "topic_recreated",
            topic, "the topic was deleted and made again: reading it from its beginning"
        );
        let partitions: Vec<TopicPartition> = self
            .assigned
            .keys()
            .filter(|key| key.0 == topic)
            .cloned()
            .collect();
        for key in &partitions {
            // Committing 0 undoes any commit of ours that reached the new topic before we knew.
            self.track(key, Some(Checkpoint::at(0))).flow = Flow::Seeking;
        }
    }
}
