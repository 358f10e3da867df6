//! Keeps the log on one record from round to round.
//!
//! Every partition is stuck at its commit, and which one a new consumer hears from first is
//! chance. So it is made to begin with the partition that the last one was on. Where it starts in
//! that partition is Kafka's own doing.

use std::time::{Duration, Instant};

use anyhow::Result;
use common::kafka::{Member, offset_list, partitions_of};
use rdkafka::Message;
use rdkafka::consumer::Consumer;
use rdkafka::message::OwnedMessage;
use tracing::warn;

/// Another member may have finished that partition meanwhile.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Rounds {
    round: u64,
    is_new: bool,
    /// The first record of the latest poll that had any.
    in_hand: Option<OwnedMessage>,
}

impl Rounds {
    pub(crate) fn begin(&mut self) {
        self.round += 1;
        self.is_new = true;
    }

    /// [`Member::poll_records`].
    pub(crate) fn poll_records(
        &mut self,
        consumer: &Member,
        most: usize,
    ) -> Result<Vec<OwnedMessage>> {
        let last = self.in_hand.as_ref().filter(|_| self.is_new);
        let records = match last {
            Some(last) => poll_partition_of(last, consumer, most)?,
            None => consumer.poll_records(most)?,
        };
        if let Some(first) = records.first() {
            let (partition, offset, round) = (first.partition(), first.offset(), self.round);
            match last.map(|last| (last.partition(), last.offset()) == (partition, offset)) {
                Some(true) => warn!(
                    event = "same_record",
                    partition, offset, round, "new consumer, same record"
                ),
                Some(false) => warn!(
                    event = "new_consumer",
                    partition, offset, round, "new consumer, back at the group's commit"
                ),
                None => {}
            }
            (self.in_hand, self.is_new) = (Some(first.clone()), false);
        }
        Ok(records)
    }
}

fn poll_partition_of(
    last: &OwnedMessage,
    consumer: &Member,
    most: usize,
) -> Result<Vec<OwnedMessage>> {
    // The poll that brings the assignment returns no record, so none has come before this pause.
    let (its, others): (Vec<i32>, Vec<i32>) = partitions_of(&consumer.assignment()?)
        .into_iter()
        .partition(|&partition| partition == last.partition());
    if its.is_empty() {
        return consumer.poll_records(most);
    }
    let others = offset_list(
        last.topic(),
        others.into_iter().map(|partition| (partition, 0)),
    )?;
    consumer.pause(&others)?;
    let records = poll_for_a_while(consumer, most)?;
    consumer.resume(&others)?;
    if records.is_empty() {
        poll_for_a_while(consumer, most)
    } else {
        Ok(records)
    }
}

fn poll_for_a_while(consumer: &Member, most: usize) -> Result<Vec<OwnedMessage>> {
    let (deadline, mut records) = (Instant::now() + PATIENCE, Vec::new());
    while records.is_empty() && Instant::now() < deadline {
        records = consumer.poll_records(most)?;
    }
    Ok(records)
}
