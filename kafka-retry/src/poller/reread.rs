//! Leaves stuck keys' records in the log when room is short, and reads them again afterwards.

use std::mem::ManuallyDrop;
use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::Poller;
use crate::block::Block;
use crate::client::{Client, Fetch, Fetcher, Rereader, TopicPartition};
use crate::telemetry::{LogLimit, key_text};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A scan runs at least so long before it goes back for a key that has recovered since.
const SHORTEST_SCAN: Duration = Duration::from_secs(1);
/// The client favours its first partitions, so it is given few at a time.
const MAX_SCANS: usize = 16;

pub(super) struct Rereading<R> {
    /// Opened when it is first needed. Dropping it in a panic could hang.
    reader: Option<ManuallyDrop<R>>,
    /// How many partitions have keys that wait for a scan.
    partitions: usize,
    lacks_room: bool,
    next_check: Instant,
    log: LogLimit,
}

#[derive(Default)]
pub(super) struct Scan {
    /// While it is open: the offset up to which it has come.
    position: Option<i64>,
    opened_at: Option<Instant>,
}

impl Scan {
    pub(super) fn is_open(&self) -> bool {
        self.position.is_some()
    }
}

impl<R> Rereading<R> {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            reader: None,
            partitions: 0,
            lacks_room: false,
            next_check: now,
            log: LogLimit::new(Duration::from_secs(10)),
        }
    }

    pub(super) fn lacks_room(&self) -> bool {
        self.lacks_room
    }

    pub(super) fn into_reader(self) -> Option<R> {
        self.reader.map(ManuallyDrop::into_inner)
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) async fn serve_stuck_keys(&mut self, now: Instant) {
        if let Some(reader) = self.rereading.reader.take() {
            let mut ended = Vec::new();
            let take = |fetch| ended.extend(self.take_reread(&*reader, fetch));
            reader.fetch(Duration::ZERO, take).await;
            self.rereading.reader = Some(reader);
            ended.iter().for_each(|key| self.stop_reader(key));
        }
        let is_check_due = now >= self.rereading.next_check;
        if is_check_due {
            self.rereading.next_check = now + CHECK_INTERVAL;
            self.leave_stuck_keys_in_log(now);
        }
        if is_check_due || self.rereading.partitions > 0 {
            self.plan_scans(now);
        }
    }

    fn leave_stuck_keys_in_log(&mut self, now: Instant) {
        let mut engine = self.shared.engine();
        let is_idle = |key: &TopicPartition| engine.has_nothing_to_start(self.assigned[key].id);
        let is_room_wanted = self.rereading.lacks_room || self.paused.iter().any(is_idle);
        let stuck = match is_room_wanted {
            true => engine.leave_stuck_keys_in_log(now),
            false if engine.is_breaker_open() && !self.paused.is_empty() => {
                engine.leave_inherited_keys_in_log()
            }
            false => Vec::new(),
        };
        let keys = engine.keys_left_in_log();
        drop(engine);
        if let Some(record) = stuck.first()
            && self.rereading.log.admit(now).is_some()
        {
            warn!(
                event = "key_stuck",
                topic = record.topic(),
                partition = record.partition(),
                offset = record.offset(),
                key = key_text(record),
                keys,
                "a key is stuck: its later records stay in the log until it moves again"
            );
        }
        if keys > 0 {
            (self.assigned.keys()).for_each(|key| _ = self.expire(key, self.client));
        }
    }

    fn expire(&self, key: &TopicPartition, fetcher: &impl Fetcher) -> Option<()> {
        let (id, log_start) = (self.assigned.get(key)?.id, fetcher.log_start(key)?);
        let expired = self.shared.engine().expire(id, log_start)?;
        self.report_expired(key, expired);
        Some(())
    }

    /// Returns the partition if its scan has ended.
    fn take_reread(&mut self, reader: &C::Rereader, fetch: Fetch) -> Option<TopicPartition> {
        let (key, first, records) = match fetch {
            Fetch::Error {
                code,
                reason,
                is_about_records,
            } => {
                self.on_error(code, reason, is_about_records);
                return None;
            }
            Fetch::Announcement(_) => return None,
            Fetch::Records(key, records) => (key, records.entries.first()?.offset, Some(records)),
            Fetch::EndOfLog(key, end) => (key, end, None),
        };
        let from = self.assigned.get(&key)?.scan.position;
        let from = from.filter(|_| !self.has_failed)?;
        if first > from {
            self.expire(&key, reader);
        }

        let (assigned, mut engine) = (self.assigned.get_mut(&key)?, self.shared.engine());
        assigned.scan.position = match records {
            // The log has jumped back, which the member is about to see too.
            _ if first < from => None,
            Some(records) => {
                let block = Block::new(&assigned.source, Instant::now(), records);
                engine.reread(assigned.id, from, &block, self.rereading.partitions.max(1))
            }
            None => {
                engine.note_scanned(assigned.id, from..first);
                Some(first)
            }
        };
        drop(engine);
        self.shared.runner.wake();
        (!assigned.scan.is_open()).then_some(key)
    }

    fn plan_scans(&mut self, now: Instant) {
        let engine = self.shared.engine();
        let (mut outdated, mut waiting, mut open) = (Vec::new(), Vec::new(), 0);
        for (key, assigned) in &self.assigned {
            let is_young = (assigned.scan.opened_at).is_some_and(|at| now - at < SHORTEST_SCAN);
            match (engine.reread_from(assigned.id), assigned.scan.position) {
                (None, None) => {}
                (Some(from), None) => waiting.push((assigned.scan.opened_at, key.clone(), from)),
                (Some(from), Some(position)) if from == position || is_young => open += 1,
                (_, Some(_)) => outdated.push(key.clone()),
            }
        }
        let partitions = open + outdated.len() + waiting.len();
        let wanted = waiting.len();
        waiting.retain(|(_, key, _)| engine.has_room_to_reread(self.assigned[key].id, partitions));
        drop(engine);
        self.rereading.partitions = partitions;
        self.rereading.lacks_room = waiting.len() < wanted;

        outdated.iter().for_each(|key| self.close_scan(key));
        waiting.sort_unstable();
        for (_, key, from) in waiting.into_iter().take(MAX_SCANS.saturating_sub(open)) {
            if let Err(reason) = self.open_scan(&key, from, now) {
                return self.fail(RDKafkaErrorCode::Fail, reason);
            }
        }
    }

    fn open_scan(&mut self, key: &TopicPartition, from: i64, now: Instant) -> Result<(), String> {
        let failed =
            |reason: String| format!("could not read a stuck key's records again: {reason}");
        let reader = match &mut self.rereading.reader {
            Some(reader) => reader,
            none => none.insert(ManuallyDrop::new(
                self.client.open_rereader().map_err(failed)?,
            )),
        };
        (reader.start(key, from)).map_err(|code| failed(code.to_string()))?;
        debug!(
            event = "rereading",
            topic = key.0,
            partition = key.1,
            from,
            "reading the records of keys that have recovered"
        );
        if let Some(assigned) = self.assigned.get_mut(key) {
            (assigned.scan.position, assigned.scan.opened_at) = (Some(from), Some(now));
        }
        Ok(())
    }

    pub(super) fn close_scan(&mut self, key: &TopicPartition) {
        let scan = self.assigned.get_mut(key).map(|it| &mut it.scan);
        if scan.and_then(|scan| scan.position.take()).is_some() {
            self.stop_reader(key);
        }
    }

    /// If this failed, a later scan could take what this one prefetched for its own, and skip records.
    fn stop_reader(&mut self, key: &TopicPartition) {
        if let Some(Err(code)) = self
            .rereading
            .reader
            .as_ref()
            .map(|reader| reader.stop(key))
        {
            self.fail(code, "could not stop reading a stuck key's records".into());
        }
    }
}
