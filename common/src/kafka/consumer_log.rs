//! A lesson's log lines. They tell what happened, and change nothing.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cluster::{ClientLog, describe, lock, partitions_of};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tracing::{error, info, warn};

use super::consumer_settings::ConsumerSettings;
use crate::service::CallError;
use crate::time::Short;

/// Past this attempt, a record's failures are logged once an interval, so that an outage is no flood.
const ATTEMPTS_LOGGED_ONE_BY_ONE: u64 = 25;
const REMINDER_INTERVAL: Duration = Duration::from_secs(5);

pub struct ConsumerLog {
    pub(super) client: ClientLog,
    pub(super) settings: ConsumerSettings,
    last_poll: Mutex<Instant>,
    /// How many partitions it has, and since when.
    owned: Mutex<(usize, Instant)>,
    has_had_partitions: AtomicBool,
    evicted_at: Mutex<Option<Instant>>,
    /// By partition and offset, so that one stuck record does not hide another.
    reminded_at: Mutex<BTreeMap<(i32, i64), Instant>>,
}

impl ConsumerLog {
    pub fn new(settings: &ConsumerSettings) -> Self {
        Self {
            client: ClientLog::default(),
            settings: settings.clone(),
            last_poll: Mutex::new(Instant::now()),
            owned: Mutex::new((0, Instant::now())),
            has_had_partitions: AtomicBool::new(false),
            evicted_at: Mutex::default(),
            reminded_at: Mutex::default(),
        }
    }

    /// Restarts the clock that `since_poll` and the `evicted` line go by.
    pub fn polled(&self) {
        *lock(&self.last_poll) = Instant::now();
    }

    pub fn since_poll(&self) -> Duration {
        lock(&self.last_poll).elapsed()
    }

    pub(super) fn is_poll_overdue(&self) -> bool {
        self.since_poll() >= self.settings.max_poll_interval
    }

    pub(super) fn owned(&self) -> (usize, Instant) {
        *lock(&self.owned)
    }

    pub(super) fn has_had_partitions(&self) -> bool {
        self.has_had_partitions.load(Relaxed)
    }

    fn count_owned(&self, rebalance: &Rebalance<'_>) {
        let mut owned = lock(&self.owned);
        let count = match rebalance {
            Rebalance::Assign(list) => owned.0 + list.count(),
            Rebalance::Revoke(list) => owned.0.saturating_sub(list.count()),
            Rebalance::Error(_) => 0,
        };
        if count != owned.0 {
            *owned = (count, Instant::now());
            self.has_had_partitions.store(true, Relaxed);
        }
    }

    pub fn delivered(&self, record: &impl Message, attempt: u64) {
        let (partition, offset, attempt) = self.fields(record, attempt);
        info!(event = "delivered", partition, offset, %attempt, "delivered");
    }

    /// `next` says how the consumer goes on, such as "retrying".
    pub fn failed(
        &self,
        record: &impl Message,
        attempt: u64,
        error: &CallError,
        next: &str,
        since_poll: Option<Duration>,
    ) {
        if attempt <= ATTEMPTS_LOGGED_ONE_BY_ONE || self.is_reminder_due(record) {
            let (partition, offset, attempt) = self.fields(record, attempt);
            let since_poll = since_poll.map(Short).map(tracing::field::display);
            warn!(event = "call_failed", partition, offset, %attempt, since_poll, error = error.to_string(), "call failed, {next}");
        }
    }

    fn is_reminder_due(&self, record: &impl Message) -> bool {
        let (mut reminded_at, now) = (lock(&self.reminded_at), Instant::now());
        reminded_at.retain(|_, at| now - *at < REMINDER_INTERVAL);
        let place = (record.partition(), record.offset());
        let is_due = !reminded_at.contains_key(&place);
        reminded_at.entry(place).or_insert(now);
        is_due
    }

    /// An evicted member cannot commit its skip, so that record is not lost: it comes again.
    pub fn skipped(
        &self,
        record: &impl Message,
        attempt: u64,
        error: &CallError,
        assignment_lost: bool,
    ) {
        let (event, message) = match self.eviction(assignment_lost) {
            None => ("lost", "skipped: LOST once committed"),
            Some(_) => ("gave_up", "gave up, after the eviction"),
        };
        let (partition, offset, attempt) = self.fields(record, attempt);
        warn!(event, partition, offset, %attempt, error = error.to_string(), "{message}");
    }

    fn fields(&self, record: &impl Message, attempt: u64) -> (i32, i64, String) {
        let attempt = match self.settings.retries.calls() {
            Some(calls) => format!("{attempt}/{calls}"),
            None => attempt.to_string(),
        };
        (record.partition(), record.offset(), attempt)
    }

    pub fn commit<C: ConsumerContext>(&self, consumer: &BaseConsumer<C>, result: KafkaResult<()>) {
        self.eviction(consumer.assignment_lost());
        self.commit_result(result, "committed");
    }

    pub fn commit_result(&self, result: KafkaResult<()>, success: &str) {
        let error = match result {
            Ok(()) => return info!(event = "committed", "{success}"),
            // Having nothing new to commit is no refusal.
            Err(KafkaError::ConsumerCommit(RDKafkaErrorCode::NoOffset)) => return,
            Err(error) => describe(&error),
        };
        let event = "commit_refused";
        match self.eviction(false).map(|at| Short(at.elapsed())) {
            Some(ago) => error!(
                event,
                error, "commit refused: the group evicted this consumer {ago} ago"
            ),
            None => warn!(
                event,
                error, "commit refused: unless a later one succeeds, these records come again"
            ),
        }
    }

    pub fn rebalance<C: ConsumerContext>(
        &self,
        consumer: &BaseConsumer<C>,
        rebalance: &Rebalance<'_>,
    ) {
        self.eviction(consumer.assignment_lost());
        self.count_owned(rebalance);
        if let Rebalance::Assign(_) = rebalance {
            *lock(&self.evicted_at) = None;
            self.client.take_last_error();
        }
        // Those of retry topics would repeat the same numbers.
        let list = &mut TopicPartitionList::new();
        if let Rebalance::Assign(all) | Rebalance::Revoke(all) = rebalance {
            for element in all.elements_for_topic(&self.settings.topic.name) {
                list.add_partition(element.topic(), element.partition());
            }
        }
        match rebalance {
            // The incremental protocols also announce that nothing has changed.
            Rebalance::Assign(_) | Rebalance::Revoke(_) if list.count() == 0 => {}
            Rebalance::Assign(_) => self.assigned(consumer, list),
            Rebalance::Revoke(_) if consumer.assignment_lost() => {
                warn!(event = "assignment_lost", partitions = ?partitions_of(list), "partitions lost, too late to commit");
            }
            Rebalance::Revoke(_) => {
                info!(event = "revoked", partitions = ?partitions_of(list), "partitions revoked");
            }
            Rebalance::Error(error) => self.client.passing_error(&error.to_string()),
        }
    }

    fn assigned<C: ConsumerContext>(&self, consumer: &BaseConsumer<C>, list: &TopicPartitionList) {
        let committed = consumer.committed_offsets(list.clone(), Duration::from_secs(2));
        if let Err(error) = &committed {
            let reason = format!("cannot tell where the partitions start: {error}");
            self.client.passing_error(&reason);
        }
        let starts: BTreeMap<i32, Offset> = (committed.iter().flat_map(|list| list.elements()))
            .filter(|element| element.error().is_ok())
            .map(|element| (element.partition(), element.offset()))
            .collect();
        let config = &self.settings.config;
        let reset = config.get("auto.offset.reset").unwrap_or_default();
        let starts_at = starts.values().map(|start| match start {
            Offset::Offset(offset) => offset.to_string(),
            _ => reset.to_owned(),
        });
        let starts_at = format!("[{}]", starts_at.collect::<Vec<_>>().join(", "));
        let mut partitions = partitions_of(list);
        partitions.sort_unstable();
        info!(event = "assigned", ?partitions, %starts_at, "partitions assigned");
    }

    /// Tells an eviction once, and returns its time.
    pub(super) fn eviction(&self, has_left_group: bool) -> Option<Instant> {
        let mut evicted_at = lock(&self.evicted_at);
        if evicted_at.is_none() && has_left_group && self.is_poll_overdue() {
            *evicted_at = Some(Instant::now());
            let limit = Short(self.settings.max_poll_interval);
            warn!(
                event = "evicted",
                "evicted: no poll for {limit}, and this loop has not noticed yet"
            );
        }
        *evicted_at
    }
}

impl ClientContext for ConsumerLog {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.client.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.eviction(error.rdkafka_error_code() == Some(RDKafkaErrorCode::PollExceeded));
        self.client.error(error, reason);
    }
}

#[cfg(test)]
mod tests {
    use rdkafka::Timestamp;
    use rdkafka::message::OwnedMessage;

    use super::*;
    use crate::kafka::{CONSUMER_DEFAULTS, DEFAULTS};
    use crate::settings::Env;

    #[test]
    fn each_stuck_record_has_its_own_reminder() {
        let env = Env::new(&[DEFAULTS, CONSUMER_DEFAULTS], [("KAFKA_GROUP_ID", "g")]);
        let log = ConsumerLog::new(&ConsumerSettings::read(&env).unwrap());
        let is_due = |(partition, offset)| {
            let time = Timestamp::NotAvailable;
            let record = OwnedMessage::new(None, None, "t".into(), time, partition, offset, None);
            log.is_reminder_due(&record)
        };
        assert_eq!(
            [(0, 7), (1, 7), (0, 8), (0, 7), (1, 7)].map(is_due),
            [true, true, true, false, false]
        );
    }
}
