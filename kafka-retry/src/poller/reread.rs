//! Evicts what is stuck when room is short, and drives the second reader that brings it back.

use std::time::Duration;

use rdkafka::error::RDKafkaErrorCode;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::{Assigned, Poller};
use crate::block::Block;
use crate::client::{Client, Fetch, FetchSize, Position, Reader, Role, TopicPartition};
use crate::policy::Load;
use crate::telemetry::{LogLimit, key_text};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// A scan waits so long for its first records, and then runs at least so long, before it goes
/// elsewhere in the log.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const SHORTEST_SCAN: Duration = Duration::from_secs(1);
/// The client favours its first partitions, so it is given few at a time.
const MAX_SCANS: usize = 16;

pub(super) struct Rereading<R> {
    /// Opened when it is first needed.
    reader: Option<R>,
    size: FetchSize,
    /// When a key last needed a scan.
    keys_needed_at: Option<Instant>,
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
    /// Whether the reader has yet to go there.
    is_seeking: bool,
    opened_at: Option<Instant>,
    runs_until: Option<Instant>,
    /// Scans for evicted records take turns with those for keys, and each goes on where the last
    /// one ended. One for keys starts with those furthest behind, which so catch up with the rest.
    is_for_records: bool,
    next_record: i64,
}

impl Scan {
    pub(super) fn is_open(&self) -> bool {
        self.position.is_some()
    }
}

impl<R> Rereading<R> {
    pub(super) fn new(size: FetchSize, now: Instant) -> Self {
        Self {
            reader: None,
            size,
            keys_needed_at: None,
            partitions: 0,
            lacks_room: false,
            next_check: now,
            log: LogLimit::new(Duration::from_secs(10)),
        }
    }

    pub(super) fn lacks_room(&self) -> bool {
        self.lacks_room
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) async fn reread(&mut self, now: Instant) {
        if let Some(reader) = self.rereading.reader.take() {
            let mut ended = Vec::new();
            let take = |fetch| ended.extend(self.take_reread(&reader, fetch));
            reader.fetch(Duration::ZERO, Load::UNLIMITED, take).await;
            self.rereading.reader = Some(reader);
            ended.iter().for_each(|key| self.stop_reader(key));
        }
        let is_check_due = now >= self.rereading.next_check;
        if is_check_due {
            self.rereading.next_check = now + CHECK_INTERVAL;
            self.make_room(now);
            self.resize_reader(now);
        }
        self.plan_scans(now);
    }

    /// A key has to catch up with the frontier, so it needs as large a fetch. For single records
    /// that would be wasted.
    fn resize_reader(&mut self, now: Instant) {
        let least = FetchSize::least(self.run.settings.policy.buffer);
        let is_for_keys =
            (self.rereading.keys_needed_at).is_some_and(|at| now - at < LONGEST_SILENCE);
        let size = match is_for_keys || self.sizing.size.bytes < least.bytes {
            true => self.sizing.size,
            false => least,
        };
        if std::mem::replace(&mut self.rereading.size, size) != size {
            self.rereading.reader = None;
            let keys = Vec::from_iter(self.assigned.keys().cloned());
            keys.iter().for_each(|key| self.close_scan(key));
        }
    }

    fn make_room(&mut self, now: Instant) {
        let mut engine = self.shared.engine();
        let is_room_wanted = self.rereading.lacks_room
            || (self.kept_waiting()).any(|it| engine.has_nothing_to_start(it.id));
        let stuck = match is_room_wanted {
            true => engine.make_room(now),
            false => Vec::new(),
        };
        let keys = engine.keys_left_in_log();
        let has_left_any = keys > 0 || engine.has_evicted();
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
        if has_left_any && let Some(reader) = &self.frontier {
            (self.assigned.keys()).for_each(|key| _ = self.expire(key, reader));
        }
    }

    fn expire(&self, key: &TopicPartition, reader: &C::Reader) -> Option<()> {
        let (id, log_start) = (self.assigned.get(key)?.id, reader.log_start(key)?);
        let expired = self.shared.engine().expire(id, log_start)?;
        self.report_expired(key, expired);
        Some(())
    }

    /// Returns the partition if the reader is to stop reading it.
    fn take_reread(&mut self, reader: &C::Reader, fetch: Fetch) -> Option<TopicPartition> {
        let (key, first, records) = match fetch {
            Fetch::Error(error) => {
                self.on_error(error);
                return None;
            }
            Fetch::Records(key, records) => (key, records.entries.first()?.offset, Some(records)),
            Fetch::EndOfLog(key, end) => (key, end, None),
        };
        let scan = &self.assigned.get(&key)?.scan;
        let from = (scan.position).filter(|_| !scan.is_seeking && !self.has_failed)?;
        if first > from {
            self.expire(&key, reader);
        }

        let (assigned, mut engine) = (self.assigned.get_mut(&key)?, self.shared.engine());
        let (id, scan, now) = (assigned.id, &mut assigned.scan, Instant::now());
        scan.runs_until = scan.runs_until.min(Some(now + SHORTEST_SCAN));
        scan.position = match records {
            // The log has jumped back, which the frontier is about to see too.
            _ if first < from => None,
            Some(records) => {
                let block = Block::new(&assigned.source, now, records);
                let end = engine.reread(
                    id,
                    from,
                    &block,
                    self.rereading.partitions.clamp(1, MAX_SCANS),
                );
                end.and_then(|end| {
                    let next = engine.needs(id, end).first()?;
                    scan.is_seeking = engine.is_worth_a_seek(next - end, &block.records.entries);
                    Some(if scan.is_seeking { next } else { end })
                })
            }
            None => {
                engine.note_scanned(id, from..first, now);
                None
            }
        };
        if scan.is_for_records {
            scan.next_record = scan.position.unwrap_or(first);
        }
        drop(engine);
        self.shared.runner.wake();
        (scan.is_seeking || !scan.is_open()).then_some(key)
    }

    fn plan_scans(&mut self, now: Instant) {
        let mut engine = self.shared.engine();
        let (mut outdated, mut waiting, mut seeking, mut open) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for (
            key,
            Assigned {
                id, scan, source, ..
            },
        ) in &self.assigned
        {
            if engine.adopt_inherited(*id, source, now) {
                self.shared.runner.wake();
            }
            let needs = engine.needs(*id, 0);
            if needs.keys.is_some() {
                self.rereading.keys_needed_at = Some(now);
            }
            let Some(position) = scan.position else {
                let record = needs
                    .record
                    .map(|first| engine.needs(*id, scan.next_record).record.unwrap_or(first));
                let record = record.filter(|_| !scan.is_for_records || needs.keys.is_none());
                let from = record.or(needs.keys);
                waiting
                    .extend(from.map(|from| (scan.opened_at, key.clone(), from, record.is_some())));
                continue;
            };
            let is_young = scan.runs_until > Some(now);
            if needs.first().is_some_and(|first| {
                is_young || (first == position && needs.keys.xor(needs.record).is_some())
            }) {
                open += 1;
                seeking.extend(scan.is_seeking.then(|| (key.clone(), position)));
            } else {
                outdated.push(key.clone());
            }
        }
        let partitions = open + outdated.len() + waiting.len();
        let wanted = waiting.len();
        waiting.retain(|(_, key, ..)| {
            engine.has_room_to_reread(self.assigned[key].id, partitions.min(MAX_SCANS))
        });
        drop(engine);
        self.rereading.partitions = partitions;
        self.rereading.lacks_room = waiting.len() < wanted;

        outdated.iter().for_each(|key| self.close_scan(key));
        waiting.sort_unstable();
        for (_, key, from, is_for_records) in
            waiting.into_iter().take(MAX_SCANS.saturating_sub(open))
        {
            if let Some(Assigned { scan, .. }) = self.assigned.get_mut(&key) {
                (scan.opened_at, scan.is_for_records) = (Some(now), is_for_records);
                scan.runs_until = Some(now + LONGEST_SILENCE);
            }
            seeking.push((key, from));
        }
        for (key, from) in seeking {
            if let Err(reason) = self.start_reader(&key, from) {
                return self.fail(RDKafkaErrorCode::Fail, reason);
            }
        }
    }

    fn start_reader(&mut self, key: &TopicPartition, from: i64) -> Result<(), String> {
        let failed =
            |reason: String| format!("could not read records from the log again: {reason}");
        let reader = match &mut self.rereading.reader {
            Some(reader) => reader,
            none => {
                let role = Role::Behind(self.rereading.size);
                none.insert(self.client.open_reader(role).map_err(failed)?)
            }
        };
        let position = Position {
            partition: key.clone(),
            offset: Some(from),
            leader_epoch: None,
        };
        (reader.start(&[position])).map_err(|code| failed(code.to_string()))?;
        debug!(
            event = "rereading",
            topic = key.0,
            partition = key.1,
            from,
            "reading records that were left in the log"
        );
        if let Some(assigned) = self.assigned.get_mut(key) {
            (assigned.scan.position, assigned.scan.is_seeking) = (Some(from), false);
        }
        Ok(())
    }

    pub(super) fn close_scan(&mut self, key: &TopicPartition) {
        let scan = self.assigned.get_mut(key).map(|it| &mut it.scan);
        if scan.is_some_and(|scan| {
            scan.position.take().is_some() & !std::mem::take(&mut scan.is_seeking)
        }) {
            self.stop_reader(key);
        }
    }

    /// If this failed, a later scan could take what this one prefetched for its own, and skip records.
    fn stop_reader(&mut self, key: &TopicPartition) {
        if let Some(Err(code)) = self
            .rereading
            .reader
            .as_ref()
            .map(|reader| reader.stop(std::slice::from_ref(key)))
        {
            self.fail(
                code,
                "could not stop reading records from the log again".into(),
            );
        }
    }
}
