//! Logs what a lesson's loop cannot see. librdkafka tells of an eviction only in the next `poll`,
//! which is the very call that the loop is not making, and it retries a join or a commit without a word.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cluster::coordinator_trouble;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use tracing::{info, warn};

use super::consumer_log::ConsumerLog;

const TICK: Duration = Duration::from_millis(100);
/// librdkafka checks the poll interval twice a second, so after this it has left the group.
const TICKS_TO_EVICTION: u32 = 7;

/// Runs `consume`. Meanwhile a thread logs an eviction when it happens, and why a silence lasts.
pub fn watch<C: ConsumerContext + AsRef<ConsumerLog>, T>(
    consumer: &BaseConsumer<C>,
    consume: impl FnOnce() -> T,
) -> T {
    let log: &ConsumerLog = C::as_ref(consumer.context());
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let (mut watch, mut overdue_ticks) = (SilenceWatch::default(), 0_u32);
            while ended.recv_timeout(TICK) == Err(Timeout) {
                // While a rebalance waits for the next poll, librdkafka leaves the group without
                // marking the assignment as lost.
                overdue_ticks = match log.owned().0 > 0 && log.is_poll_overdue() {
                    true => overdue_ticks.saturating_add(1),
                    false => 0,
                };
                log.eviction(consumer.assignment_lost() || overdue_ticks >= TICKS_TO_EVICTION);
                watch.tick(log);
            }
        });
        consume()
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Silence {
    NoPartitions,
    /// librdkafka's errors wait for the next poll, and a commit may be what holds that up.
    NoPoll,
}

impl Silence {
    /// How long it lasts before it is looked into.
    const GRACE: Duration = Duration::from_secs(12);

    fn of(log: &ConsumerLog) -> Option<Self> {
        match log.owned() {
            (0, since) => (since.elapsed() >= Self::GRACE).then_some(Self::NoPartitions),
            _ => (log.since_poll() >= Self::GRACE).then_some(Self::NoPoll),
        }
    }

    fn reminder_interval(self) -> Duration {
        Duration::from_secs(match self {
            Self::NoPartitions => 60,
            Self::NoPoll => 15,
        })
    }

    fn log(self, trouble: Option<String>) {
        match (self, trouble) {
            (Self::NoPartitions, Some(cause)) => {
                warn!(event = "no_partitions", "no partitions, as {cause}")
            }
            (Self::NoPartitions, None) => info!(
                event = "no_partitions",
                "no partitions: the group has more members than partitions, or waits for a member \
                 that is busy or was killed, until that one's poll interval or session ends"
            ),
            (Self::NoPoll, Some(cause)) => {
                warn!(event = "broker_error", "a commit has to wait, as {cause}")
            }
            (Self::NoPoll, None) => {}
        }
    }
}

#[derive(Default)]
struct SilenceWatch {
    silence: Option<Silence>,
    asked_at: Option<Instant>,
    /// A thread, so that neither the eviction's line nor a shutdown waits for the answer.
    question: Option<JoinHandle<Option<String>>>,
}

impl SilenceWatch {
    fn tick(&mut self, log: &ConsumerLog) {
        let (silence, settings) = (Silence::of(log), &log.settings);
        if self.silence != silence {
            (self.silence, self.asked_at, self.question) = (silence, None, None);
        }
        let Some(silence) = silence else { return };
        if let Some(answer) = self.question.take_if(|thread| thread.is_finished()) {
            let trouble = answer.join().unwrap_or_default();
            let join_refusal =
                (log.client.last_error()).filter(|it| it.starts_with("JoinGroup failed"));
            silence.log(trouble.or(join_refusal));
        }
        if (self.asked_at).is_none_or(|at| at.elapsed() >= silence.reminder_interval()) {
            let (config, topic) = (settings.config.clone(), settings.topic.name.clone());
            self.question = Some(thread::spawn(move || coordinator_trouble(&config, &topic)));
            self.asked_at = Some(Instant::now());
        }
    }
}
