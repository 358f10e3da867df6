//! Where each partition's log ends. A fetch tells, but a paused partition is not fetched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::BaseConsumer;

use super::context::{Context, list_of};
use super::native::{Requests, cached_watermarks};
use crate::client::TopicPartition;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct LogEnds {
    requests: Requests<Context>,
    consumer: Arc<BaseConsumer<Context>>,
    /// While a question is under way, what the last fetch had said when it was asked.
    asked: Option<BTreeMap<TopicPartition, Option<i64>>>,
    answers: BTreeMap<TopicPartition, Answer>,
}

/// A log can get shorter, so the later word counts, and not the larger.
struct Answer {
    end: i64,
    /// Once a fetch says anything else, that is later than this answer.
    fetched_before: Option<i64>,
}

impl LogEnds {
    pub(super) fn new(consumer: &Arc<BaseConsumer<Context>>) -> Self {
        Self {
            requests: Requests::new(consumer),
            consumer: Arc::clone(consumer),
            asked: None,
            answers: BTreeMap::new(),
        }
    }

    pub(super) fn get(&mut self, partition: &TopicPartition) -> Option<i64> {
        self.collect();
        let (fetched, answer) = (self.fetched(partition), self.answers.get(partition));
        let answer = answer.filter(|it| fetched.is_none() || fetched == it.fetched_before);
        answer.map(|it| it.end).or(fetched)
    }

    pub(super) fn ask(&mut self, partitions: &[TopicPartition]) {
        self.collect();
        let asked = partitions.iter().map(|it| (it.clone(), self.fetched(it)));
        let asked = BTreeMap::from_iter(asked);
        self.answers.retain(|it, _| asked.contains_key(it));
        let mut list = list_of(asked.keys());
        if self.asked.is_none() && !asked.is_empty() && list.set_all_offsets(Offset::End).is_ok() {
            self.requests.list_offsets(list, TIMEOUT);
            self.asked = Some(asked);
        }
    }

    fn fetched(&self, partition: &TopicPartition) -> Option<i64> {
        cached_watermarks(&self.consumer, partition).1
    }

    fn collect(&mut self) -> Option<()> {
        self.asked.as_ref()?;
        let (ends, asked) = (self.requests.offsets_answer()?, self.asked.take()?);
        for (partition, end) in ends {
            let fetched_before = asked.get(&partition).copied().flatten();
            self.answers.insert(
                partition,
                Answer {
                    end,
                    fetched_before,
                },
            );
        }
        Some(())
    }
}
