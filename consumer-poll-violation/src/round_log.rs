//! Tells the log where each new consumer begins. It decides nothing.

use std::collections::BTreeMap;

use rdkafka::Message;
use tracing::warn;

#[derive(Default)]
pub(crate) struct RoundLog {
    consumers_closed: u64,
    is_new_consumer: bool,
    /// The offset that each partition was last on.
    tried: BTreeMap<i32, i64>,
}

impl RoundLog {
    pub(crate) fn consumer_closed(&mut self) {
        self.consumers_closed += 1;
        self.is_new_consumer = true;
    }

    pub(crate) fn polled(&mut self, records: &[impl Message]) {
        let Some(first) = records.first() else { return };
        let (partition, offset) = (first.partition(), first.offset());
        let is_same = self.tried.insert(partition, offset) == Some(offset);
        if !std::mem::take(&mut self.is_new_consumer) {
            return;
        }
        let round = self.consumers_closed + 1;
        if is_same {
            warn!(
                event = "same_record",
                partition, offset, round, "new consumer, same record"
            );
        } else {
            warn!(
                event = "new_consumer",
                partition, offset, round, "new consumer, back at the group's commit"
            );
        }
    }
}
