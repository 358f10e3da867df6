//! What keeps a lesson well-behaved and is no part of its idea. None of it applies unless the
//! lesson asks for it by name, and a `KAFKA_` variable wins over each property.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use tracing::warn;

use super::consumer_settings::ConsumerSettings;

/// librdkafka refuses a session that is longer than the poll interval.
pub fn fit_session_to_poll_interval(settings: &mut ConsumerSettings) {
    let session_ms = (settings.session_timeout.min(settings.max_poll_interval)).as_millis();
    settings.set_defaults([
        ("session.timeout.ms", session_ms),
        ("heartbeat.interval.ms", (session_ms / 3).clamp(1, 3000)),
    ]);
}

pub fn fetch_little_and_often(settings: &mut ConsumerSettings) {
    let queued = settings.max_poll_records.max(1000) as u128;
    settings.set_defaults([
        // Or a loop that is held up would prefetch 64 MB.
        ("queued.min.messages", queued),
        ("max.partition.fetch.bytes", 65_536),
        ("fetch.queue.backoff.ms", 50),
        // So that a new record, and a broker that is back, soon show in the log.
        ("fetch.wait.max.ms", 100),
        ("reconnect.backoff.max.ms", 2000),
    ]);
}

/// Dropping a consumer revokes its partitions and leaves the group. That blocks while the broker
/// is away, and for good after a fatal error.
pub fn close_within<C: ConsumerContext + 'static>(timeout: Duration, consumer: BaseConsumer<C>) {
    let (closing, closed) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        drop(consumer);
        drop(closing);
    });
    if closed.recv_timeout(timeout) == Err(Timeout) {
        warn!(
            event = "close_timed_out",
            "the broker did not confirm that this consumer left: its session will time out"
        );
    }
}
