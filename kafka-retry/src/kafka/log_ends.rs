//! Where each partition's log ends. A fetch tells, but a partition without room is not fetched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::Offset;
use rdkafka::consumer::BaseConsumer;

use super::context::{Context, list_of};
use super::native::Requests;
use crate::client::TopicPartition;

const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct LogEnds {
    requests: Requests<Context>,
    is_asking: bool,
    answers: BTreeMap<TopicPartition, i64>,
}

impl LogEnds {
    pub(super) fn new(consumer: &Arc<BaseConsumer<Context>>) -> Self {
        Self {
            requests: Requests::new(consumer),
            is_asking: false,
            answers: BTreeMap::new(),
        }
    }

    pub(super) fn get(&mut self, partition: &TopicPartition) -> Option<i64> {
        self.collect();
        self.answers.get(partition).copied()
    }

    /// The partitions are sorted.
    pub(super) fn ask(&mut self, partitions: &[TopicPartition]) {
        self.collect();
        (self.answers).retain(|it, _| partitions.binary_search(it).is_ok());
        let mut list = list_of(partitions);
        if !self.is_asking && !partitions.is_empty() && list.set_all_offsets(Offset::End).is_ok() {
            self.requests.list_offsets(list, TIMEOUT);
            self.is_asking = true;
        }
    }

    fn collect(&mut self) {
        if self.is_asking
            && let Some(ends) = self.requests.offsets_answer()
        {
            self.answers.extend(ends);
            self.is_asking = false;
        }
    }
}
