//! Notices a topic that is missing, or was recreated.
//!
//! The client does not: it would carry its old position over to the new log, and skip whatever had
//! been written before that offset.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{error, warn};

use super::Poller;
use crate::client::{Client, TopicId, TopicPartition};
use crate::engine::Checkpoint;
use crate::telemetry::{ErrorLog, LogLimit};

const CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// How long a rebalance waits for the check.
const URGENT_TIMEOUT: Duration = Duration::from_secs(1);
/// Asked about while a pattern matches nothing, since any answer shows that a broker is in reach.
const ANY_TOPIC: &str = "__consumer_offsets";
/// What brokers before Kafka 2.8 answer.
const NO_ID: TopicId = (0, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Source,
    DeadLetters,
    Progress,
}

pub(super) struct TopicWatch {
    /// While an answer is awaited: the topics asked about.
    asked: Option<BTreeMap<String, Purpose>>,
    pub(super) next_check: Instant,
    /// Every id that a topic has had. A broker that lags may still answer with an old one.
    ids: HashMap<String, Vec<TopicId>>,
    missing: HashMap<String, LogLimit>,
    log: ErrorLog,
}

impl TopicWatch {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            asked: None,
            next_check: now,
            ids: HashMap::new(),
            missing: HashMap::new(),
            log: ErrorLog::default(),
        }
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) async fn watch_topics(&mut self, now: Instant) {
        if self.topics.asked.is_some() {
            self.collect_topics(Duration::ZERO).await;
        } else if now >= self.topics.next_check {
            self.ask_for_topics(&[]);
            self.ask_for_log_ends();
        }
    }

    pub(super) fn ask_for_log_ends(&self) {
        (self.client).ask_for_log_ends(&Vec::from_iter(self.assigned.keys().cloned()));
    }

    /// Checks the topics that are subscribed or assigned, and those of `more`, and waits a little.
    pub(super) async fn check_topics_now(&mut self, more: &[TopicPartition], deadline: Instant) {
        // An answer that is under way may be from before the change.
        self.ask_for_topics(more);
        let wait = URGENT_TIMEOUT.min(deadline - Instant::now());
        self.collect_topics(wait).await;
    }

    fn ask_for_topics(&mut self, more: &[TopicPartition]) {
        let settings = &self.run.settings;
        let assigned = self.assigned.keys().chain(more).map(|key| key.0.as_str());
        let mut topics = BTreeMap::new();
        for topic in settings.named_topics().chain(assigned) {
            if topics.insert(topic.to_owned(), Purpose::Source).is_none() {
                topics.extend(
                    (settings.dead_letter_topic(topic)).map(|it| (it, Purpose::DeadLetters)),
                );
            }
        }
        // Only while it is in use, since the user may lack its ACLs otherwise.
        let progress = self.assigned.values().filter_map(|it| it.overflow.topic());
        topics.extend(progress.map(|it| (it.to_owned(), Purpose::Progress)));
        let mut names = Vec::from_iter(topics.keys().map(String::as_str));
        if names.is_empty() {
            names.push(ANY_TOPIC);
        }
        self.client.describe_topics(&names);
        self.topics.next_check = Instant::now() + CHECK_INTERVAL;
        self.topics.asked = Some(topics);
    }

    async fn collect_topics(&mut self, wait: Duration) {
        let Some(answer) = self.client.topics_answer(wait).await else {
            return;
        };
        let asked = self.topics.asked.take().unwrap_or_default();
        self.shared.membership().is_broker_in_reach = answer.is_ok();
        // The client itself takes most of a minute to notice a broker that has gone silent.
        let answer = answer.inspect_err(|&code| {
            (self.topics.log).client_error(code, &format!("no answer about the topics: {code}"))
        });
        if let Ok(topics) = &answer {
            let missing = topics.iter().filter(|(topic, id)| {
                *id == Err(RDKafkaErrorCode::UnknownTopicOrPartition)
                    && asked.get(topic) == Some(&Purpose::Source)
            });
            self.shared.membership().missing_topics = missing.map(|it| it.0.clone()).collect();
        }
        for (topic, id) in answer.unwrap_or_default() {
            let Some(&purpose) = asked.get(&topic) else {
                continue;
            };
            match id {
                Ok(id) => {
                    self.topics.missing.remove(&topic);
                    let ids = self.topics.ids.entry(topic.clone()).or_default();
                    if id != NO_ID && !ids.contains(&id) {
                        ids.push(id);
                        match (purpose, ids.len()) {
                            (Purpose::Source, 2..) => self.start_over(&topic),
                            (Purpose::Progress, 2..) => self.lose_progress(&topic),
                            _ => {}
                        }
                    }
                }
                Err(RDKafkaErrorCode::UnknownTopicOrPartition) => match purpose {
                    Purpose::Progress => self.lose_progress(&topic),
                    _ => self.report_missing(&topic, purpose == Purpose::DeadLetters),
                },
                Err(code) => {
                    (self.topics.log).client_error(code, &format!("topic {topic}: {code}"))
                }
            }
        }
    }

    fn report_missing(&mut self, topic: &str, is_dead_letter_topic: bool) {
        let log = self.topics.missing.entry(topic.to_owned());
        let log = log.or_insert_with(|| LogLimit::new(Duration::from_secs(30)));
        match log.admit(Instant::now()) {
            None => {}
            Some(_) if is_dead_letter_topic => error!(
                event = "dead_letter_topic_missing",
                topic,
                "the dead-letter topic does not exist: create it, or a record that is given up will block its key"
            ),
            Some(_) => warn!(
                event = "topic_missing",
                topic, "the topic does not exist: waiting for it"
            ),
        }
    }

    fn lose_progress(&mut self, topic: &str) {
        (self.assigned.values_mut()).for_each(|it| it.overflow.lose_topic(topic));
        self.commits.pace.hurry(Instant::now());
    }

    fn start_over(&mut self, topic: &str) {
        warn!(
            event = "topic_recreated",
            topic, "the topic was recreated: reading it from its beginning"
        );
        self.remembered.retain(|key, _| key.0 != topic);
        let partitions: Vec<TopicPartition> = self
            .assigned
            .keys()
            .filter(|key| key.0 == topic)
            .cloned()
            .collect();
        for key in &partitions {
            // Committing 0 undoes any commit of ours that reached the new topic before we knew.
            self.track(key, Some(Checkpoint::at(0)));
        }
    }
}
