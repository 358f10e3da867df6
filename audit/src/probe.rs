//! Fetches single timestamps, for a group whose commit is older than the records that are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mock_service::api::RecordId;
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{ClientConfig, Message, Offset};

use crate::broker::{self, Client};
use crate::records::timestamp_ms;

/// No new round starts after this long; what is left waits for the next sample.
const BUDGET: Duration = Duration::from_millis(250);
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Probe {
    client: Client,
    known: BTreeMap<RecordId, i64>,
    rounds: usize,
}

impl Probe {
    pub(crate) fn new(config: &ClientConfig) -> KafkaResult<Self> {
        let client = broker::connect(config.clone().set("max.partition.fetch.bytes", "4096"))?;
        Ok(Self {
            client,
            known: BTreeMap::new(),
            rounds: 0,
        })
    }

    /// The timestamps of as many of `wanted` as are known by now. Forgets all others.
    pub(crate) fn timestamps(
        &mut self,
        topic: &str,
        wanted: &BTreeSet<RecordId>,
    ) -> KafkaResult<&BTreeMap<RecordId, i64>> {
        self.known.retain(|record, _| wanted.contains(record));
        let start = Instant::now();
        while self.known.len() < wanted.len() && start.elapsed() < BUDGET {
            let mut missing: BTreeMap<i32, Vec<i64>> = BTreeMap::new();
            for id in wanted.iter().filter(|id| !self.known.contains_key(id)) {
                missing.entry(id.partition).or_default().push(id.offset);
            }
            // A client reads a partition at one place at a time, so the groups take turns.
            self.rounds += 1;
            let turn = missing
                .into_iter()
                .map(|(partition, offsets)| (partition, offsets[self.rounds % offsets.len()]));
            self.fetch(topic, turn.collect())?;
        }
        broker::drain_errors(&self.client);
        Ok(&self.known)
    }

    fn fetch(&mut self, topic: &str, mut offsets: BTreeMap<i32, i64>) -> KafkaResult<()> {
        let starts = offsets
            .iter()
            .map(|(&partition, &offset)| (partition, Offset::Offset(offset)));
        self.client.assign(&broker::list_of(topic, starts)?)?;
        let start = Instant::now();
        while !offsets.is_empty() && start.elapsed() < ROUND_TIMEOUT {
            if let Some(Ok(message)) = self.client.poll(Duration::from_millis(50))
                && let Some(offset) = offsets.remove(&message.partition())
            {
                let id = RecordId::new(message.partition(), offset);
                self.known.insert(id, timestamp_ms(&message));
            }
        }
        self.client.unassign()
    }
}
