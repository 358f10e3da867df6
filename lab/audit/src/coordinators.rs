//! Finds each group's coordinator by asking the brokers in turn.
//!
//! librdkafka would find it by itself, but on that path it frees a request twice and aborts the
//! process when the request times out or cannot be sent (librdkafka#4605, still in 2.16). A
//! request to a named broker takes another path.

use std::collections::HashMap;

use rdkafka::error::RDKafkaErrorCode as Code;

use cluster::admin::Answer;

const MAX_REMEMBERED: usize = 10_000;

#[derive(Debug, Default)]
pub(crate) struct Coordinators {
    last_known: HashMap<String, i32>,
    /// Where the search for a new group begins. It moves, so that a silent broker hides none.
    turn: usize,
}

impl Coordinators {
    /// `ask` gets pairs of a broker and a group, and answers for each.
    pub(crate) fn ask<T>(
        &mut self,
        brokers: &[i32],
        groups: &[String],
        ask: impl Fn(&[(i32, &str)]) -> Vec<Answer<T>>,
    ) -> Vec<Answer<T>> {
        if self.last_known.len() > MAX_REMEMBERED {
            self.last_known.clear();
        }
        self.turn += 1;
        let mut answers: Vec<Answer<T>> =
            groups.iter().map(|_| Err(Code::NotCoordinator)).collect();
        for round in 0..brokers.len() {
            let (mut open, mut questions) = (Vec::new(), Vec::new());
            for (index, group) in groups.iter().enumerate() {
                if matches!(answers[index], Err(Code::NotCoordinator)) {
                    let known = self.last_known.get(group);
                    let first = brokers.iter().position(|broker| known == Some(broker));
                    let broker = brokers[(first.unwrap_or(self.turn) + round) % brokers.len()];
                    open.push((index, broker));
                    questions.push((broker, group.as_str()));
                }
            }
            for (answer, (index, broker)) in ask(&questions).into_iter().zip(open) {
                if answer.is_ok() {
                    self.last_known.insert(groups[index].clone(), broker);
                }
                answers[index] = answer;
            }
        }
        answers
    }
}
