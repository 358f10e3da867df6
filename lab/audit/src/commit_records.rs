//! Fetches the few records at a group's commit, when that is older than the records that are kept.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mock_service::api::{RecordId, now_ms};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{ClientConfig, Message, Offset};

use crate::broker::{self, Client};
use crate::record::{Record, Records};
use crate::tail::{Arrival, Keep};

/// No new round starts after this long; what is left waits for the next sample.
const BUDGET: Duration = Duration::from_millis(250);
const ROUND_TIMEOUT: Duration = Duration::from_secs(1);
const RECORDS_PER_PLACE: usize = 16;

pub(crate) struct CommitRecords {
    client: Client,
    rounds: usize,
}

impl CommitRecords {
    pub(crate) fn new(config: &ClientConfig) -> KafkaResult<Self> {
        let client = broker::connect_with(config, &[("max.partition.fetch.bytes", "4096")])?;
        Ok(Self { client, rounds: 0 })
    }

    pub(crate) fn fetch(
        &mut self,
        topic: &str,
        mut places: BTreeSet<RecordId>,
        earlier_topic_ms: i64,
    ) -> KafkaResult<BTreeMap<RecordId, VecDeque<Record>>> {
        let (start, mut found) = (Instant::now(), BTreeMap::new());
        while !places.is_empty() && start.elapsed() < BUDGET {
            let mut missing: BTreeMap<i32, Vec<i64>> = BTreeMap::new();
            for id in &places {
                missing.entry(id.partition).or_default().push(id.offset);
            }
            // A client reads a partition at one place at a time, so the groups take turns.
            self.rounds += 1;
            let turn: BTreeMap<i32, i64> = (missing.into_iter())
                .map(|(partition, offsets)| (partition, offsets[self.rounds % offsets.len()]))
                .collect();
            for (partition, records) in self.round(topic, &turn, earlier_topic_ms)? {
                let place = RecordId::new(partition, turn[&partition]);
                places.remove(&place);
                found.insert(place, records);
            }
        }
        broker::drain_errors(&self.client);
        Ok(found)
    }

    fn round(
        &mut self,
        topic: &str,
        offsets: &BTreeMap<i32, i64>,
        earlier_topic_ms: i64,
    ) -> KafkaResult<Records> {
        let starts = (offsets.iter()).map(|(&id, &offset)| (id, Offset::Offset(offset)));
        self.client.assign(&broker::list_of(topic, starts)?)?;
        let (start, mut found) = (Instant::now(), Records::new());
        let mut wanted = offsets.len() * RECORDS_PER_PLACE;
        while wanted > 0 && start.elapsed() < ROUND_TIMEOUT {
            if let Some(Ok(message)) = self.client.poll(Duration::from_millis(50))
                && offsets.contains_key(&message.partition())
                && let records = found.entry(message.partition()).or_default()
                && records.len() < RECORDS_PER_PLACE
            {
                let arrival = Arrival {
                    absent_ms: None,
                    earlier_topic_ms,
                    read_ms: now_ms(),
                };
                Record::keep(records, &message, arrival);
                wanted -= 1;
            }
        }
        self.client.unassign()?;
        Ok(found)
    }
}
