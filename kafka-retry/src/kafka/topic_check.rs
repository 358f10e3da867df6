//! One question about the topics, to as many brokers as it takes.
//!
//! librdkafka asks the "controller". Under KRaft that is a broker picked at random, and a dead one
//! is still picked until its session ends. Any other can answer as well.

use std::time::{Duration, Instant};

use super::context::Context;
use super::native::Requests;
use crate::client::{ClientResult, TopicAnswer};

const TIMEOUT: Duration = Duration::from_secs(5);
/// After so long without an answer, one more broker is asked.
const NEXT_BROKER_AFTER: Duration = Duration::from_millis(300);

pub(super) struct TopicCheck {
    requests: Requests<Context>,
    topics: Vec<String>,
    deadline: Instant,
    /// The brokers that were not asked by their id yet, in a random order.
    others: Vec<i32>,
    next_at: Instant,
    unanswered: usize,
}

impl TopicCheck {
    pub(super) fn start(requests: Requests<Context>, topics: &[&str]) -> Self {
        let (now, mut others) = (Instant::now(), requests.brokers());
        fastrand::shuffle(&mut others);
        let topics: Vec<String> = topics.iter().map(|&topic| topic.to_owned()).collect();
        requests.describe_topics(&topics, None, TIMEOUT);
        Self {
            requests,
            topics,
            deadline: now + TIMEOUT,
            others,
            next_at: now + NEXT_BROKER_AFTER,
            unanswered: 1,
        }
    }

    /// The first answer, or the last error once every broker that was asked has failed.
    pub(super) fn answer(&mut self, wait: Duration) -> Option<ClientResult<Vec<TopicAnswer>>> {
        let until = Instant::now() + wait;
        loop {
            let wait = until.min(self.next_at) - Instant::now();
            match self.requests.topics_answer(wait) {
                Some(Ok(answer)) => return Some(Ok(answer)),
                Some(Err(code)) => {
                    self.unanswered -= 1;
                    self.ask_another();
                    if self.unanswered == 0 {
                        return Some(Err(code));
                    }
                }
                None if Instant::now() >= self.next_at => self.ask_another(),
                None if Instant::now() >= until => return None,
                None => {}
            }
        }
    }

    fn ask_another(&mut self) {
        let now = Instant::now();
        self.next_at = now + NEXT_BROKER_AFTER;
        if self.next_at < self.deadline
            && let Some(broker) = self.others.pop()
        {
            (self.requests).describe_topics(&self.topics, Some(broker), self.deadline - now);
            self.unanswered += 1;
        }
    }
}
