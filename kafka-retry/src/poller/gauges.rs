//! Publishes the engine's state, and warns when healthy work waits for room.

use std::time::Duration;

use metrics::Gauge;
use tokio::time::Instant;
use tracing::warn;

use super::Poller;
use crate::client::Client;
use crate::telemetry::key_text;

const INTERVAL: Duration = Duration::from_millis(500);
/// Longer than it takes to evict what is stuck, which is the usual cure.
const WARN_AFTER: Duration = Duration::from_secs(5);
const WARN_EVERY: Duration = Duration::from_secs(30);

pub(super) struct Gauges {
    next: Instant,
    /// While workers are idle for want of room.
    next_warning: Option<Instant>,
    held_by: Option<Gauge>,
}

impl Gauges {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next: now,
            next_warning: None,
            held_by: None,
        }
    }

    pub(super) fn are_due(&self, now: Instant) -> bool {
        now >= self.next
    }

    fn blame(&mut self, holder: Option<Gauge>) {
        std::mem::replace(&mut self.held_by, holder).inspect(|gauge| gauge.set(0));
        self.held_by.as_ref().inspect(|gauge| gauge.set(1));
    }
}

impl<C: Client> Poller<'_, C> {
    pub(super) fn publish_gauges(&mut self, now: Instant) {
        self.gauges.next = now + INTERVAL;
        // The reader fetches nothing meanwhile, and so would not learn that a partition is behind.
        if self.round.is_held {
            self.ask_for_log_ends();
        }
        let mut engine = self.shared.engine();
        engine.set_wall_clock(now, self.client.unix_time());
        let (load, in_flight, keys) =
            (engine.load(), engine.in_flight(), engine.keys_left_in_log());
        let (oldest, rate) = (engine.oldest_unfinished(), engine.throttled_rate());
        let waits_for_room = self.kept_waiting().any(|it| engine.could_use_more(it.id))
            || self.rereading.lacks_room();
        let is_held_up = waits_for_room && !engine.is_saturated() && !self.assigned.is_empty();
        let held = engine.held_records();
        let unread = self
            .assigned
            .iter()
            .filter_map(|(key, it)| Some(engine.unread(it.id, self.log_end(key)?)));
        let backlog = engine.untried() + unread.sum::<u64>();
        drop(engine);

        let overflows = || self.assigned.values().map(|it| &it.overflow);
        let unsaved: u64 = overflows().map(|it| it.unsaved).sum();
        let mut membership = self.shared.membership();
        (membership.backlog, membership.unsaved_records) = (backlog, unsaved);
        membership.needs_progress_topic = overflows().any(|it| it.lacks_topic());
        drop(membership);

        let metrics = &self.run.metrics;
        metrics.backlog.set(backlog as f64);
        metrics.unsaved_records.set(unsaved as f64);
        metrics.in_flight.set(in_flight as f64);
        metrics.buffered_records.set(load.records as f64);
        metrics.buffered_bytes.set(load.bytes as f64);
        metrics.keys_left_in_log.set(keys as f64);
        metrics.held_records.set(held as f64);
        metrics.throttled_rate.set(rate.unwrap_or(0.0));
        (metrics.oldest_unfinished).set(oldest.map_or(Duration::ZERO, |it| now - it.fetched_at()));

        if !is_held_up {
            self.gauges.next_warning = None;
            self.gauges.blame(None);
        } else if now >= *self.gauges.next_warning.get_or_insert(now + WARN_AFTER) {
            self.gauges.next_warning = Some(now + WARN_EVERY);
            self.warn_of_full_buffer();
        }
    }

    fn warn_of_full_buffer(&mut self) {
        let Some(record) = self.shared.engine().biggest_holder() else {
            return;
        };
        warn!(
            event = "buffer_full",
            topic = record.topic(),
            partition = record.partition(),
            offset = record.offset(),
            key = key_text(&record),
            paused = self.assigned.values().filter(|it| it.is_paused()).count(),
            "workers are idle while records wait for room in the buffer, and this key holds the most of it"
        );
        let gauge = self.run.metrics.buffer_held_by(&record);
        self.gauges.blame(Some(gauge));
    }
}
