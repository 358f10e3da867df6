//! What librdkafka reports from inside a poll.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, TopicPartitionList};
use tracing::{debug, warn};

use super::TopicPartition;
use crate::shared::lock;
use crate::telemetry::Throttle;

/// With the broker down, the client reports about twenty errors a second.
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);

pub(super) type Client = BaseConsumer<Context>;

/// A change of assignment. The group waits until it is acknowledged.
pub(super) struct Rebalance {
    pub(super) is_assign: bool,
    pub(super) partitions: Vec<TopicPartition>,
}

#[derive(Default)]
pub(super) struct Context {
    rebalances: Mutex<VecDeque<Rebalance>>,
    last_error: Mutex<String>,
    throttles: Mutex<HashMap<String, Throttle>>,
    was_called: AtomicBool,
    closing: AtomicBool,
}

impl Context {
    pub(super) fn next_rebalance(&self) -> Option<Rebalance> {
        lock(&self.rebalances).pop_front()
    }

    /// The explanation of the error that the poll has just returned.
    pub(super) fn last_error(&self) -> String {
        lock(&self.last_error).clone()
    }

    /// Tells a poll that served an event from one that found none: both return nothing.
    pub(super) fn take_was_called(&self) -> bool {
        self.was_called.swap(false, Relaxed)
    }

    pub(super) fn log_error(&self, code: RDKafkaErrorCode, reason: &str) {
        match self.admit(code.to_string()) {
            Some(unlogged) => warn!(event = "client_error", unlogged, "Kafka: {reason}"),
            None => debug!(event = "client_error", "Kafka: {reason}"),
        }
    }

    /// From now on nothing is left to hand over, and every rebalance is acknowledged at once.
    pub(super) fn begin_closing(&self, client: &Client) {
        self.closing.store(true, Relaxed);
        while let Some(rebalance) = self.next_rebalance() {
            let _ = rebalance.acknowledge(client);
        }
    }

    fn admit(&self, kind: String) -> Option<u64> {
        let mut throttles = lock(&self.throttles);
        let throttle = throttles
            .entry(kind)
            .or_insert_with(|| Throttle::new(REPEAT_INTERVAL));
        throttle
            .admit(Instant::now())
            .filter(|_| !self.closing.load(Relaxed))
    }
}

impl Rebalance {
    pub(super) fn acknowledge(&self, client: &Client) -> KafkaResult<()> {
        let list = list_of(&self.partitions);
        match (client.rebalance_protocol(), self.is_assign) {
            (RebalanceProtocol::Cooperative, true) => client.incremental_assign(&list),
            (RebalanceProtocol::Cooperative, false) => client.incremental_unassign(&list),
            (_, true) => client.assign(&list),
            (_, false) => client.unassign(),
        }
    }
}

/// A list that has been through the client holds on to its partitions, and makes closing hang for
/// as long as it lives. So lists are made for one call, and never kept.
pub(super) fn list_of<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (topic, partition) in partitions {
        list.add_partition(topic, *partition);
    }
    list
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.was_called.store(true, Relaxed);
        // A failed connection is reported as an error too.
        let matters = level as i32 <= RDKafkaLogLevel::Warning as i32 && facility != "FAIL";
        match matters.then(|| self.admit(facility.to_owned())).flatten() {
            Some(unlogged) => warn!(event = "client_log", facility, unlogged, "{message}"),
            None => debug!(event = "client_log", facility, "{message}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        reason.clone_into(&mut lock(&self.last_error));
        self.log_error(
            error
                .rdkafka_error_code()
                .unwrap_or(RDKafkaErrorCode::Unknown),
            reason,
        );
    }

    fn stats_raw(&self, json: &[u8]) {
        self.was_called.store(true, Relaxed);
        debug!(
            event = "client_stats",
            json = %String::from_utf8_lossy(json),
            "the client's statistics"
        );
    }
}

impl ConsumerContext for Context {
    /// Only takes note, so that the hand-over runs outside the callback and can keep polling.
    fn rebalance(&self, client: &Client, code: RDKafkaRespErr, list: &mut TopicPartitionList) {
        let rebalance = Rebalance {
            is_assign: code == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS,
            partitions: list
                .elements()
                .iter()
                .map(|element| (element.topic().to_owned(), element.partition()))
                .collect(),
        };
        lock(&self.rebalances).push_back(rebalance);
        if self.closing.load(Relaxed) {
            self.begin_closing(client);
        }
    }
}
