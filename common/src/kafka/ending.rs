//! How a lesson's consumer ends: with an error that names the cause, and without a hang.

use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use tracing::warn;

use super::silence::SilenceWatch;
use super::{ConsumerLog, with_advice};

/// Closing blocks while the broker is away, and for good after a fatal error.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// `consume(&consumer)` and then `drop(consumer)`, which leaves the group, with a timeout.
///
/// Meanwhile a thread logs an eviction when it happens. librdkafka tells of one only in the next
/// `poll`, which is the very call that the loop is not making. It also says why there are no
/// partitions, and that the broker is away while the loop is held up.
pub fn run_then_close<C: ConsumerContext + AsRef<ConsumerLog> + 'static>(
    consumer: BaseConsumer<C>,
    consume: impl FnOnce(&BaseConsumer<C>) -> Result<()>,
) -> Result<()> {
    let result = thread::scope(|scope| {
        let (consumer, (_running, ended)) = (&consumer, mpsc::channel::<()>());
        let log: &ConsumerLog = C::as_ref(consumer.context());
        scope.spawn(move || {
            let mut watch = SilenceWatch::default();
            while ended.recv_timeout(Duration::from_millis(100)) == Err(Timeout) {
                log.eviction(consumer.assignment_lost());
                watch.tick(log);
            }
        });
        consume(consumer)
    });
    let (closing, closed) = mpsc::channel::<()>();
    thread::spawn(move || drop((consumer, closing)));
    if closed.recv_timeout(CLOSE_TIMEOUT) == Err(Timeout) {
        warn!(
            event = "close_timed_out",
            "the broker did not confirm that this consumer left: its session will time out"
        );
    }
    result
}

/// For an error from `poll`: `Err`, with the setting to change, if no later poll can get past it.
pub fn fail_if_fatal<C: ConsumerContext + AsRef<ConsumerLog>>(
    consumer: &BaseConsumer<C>,
    error: &KafkaError,
) -> Result<()> {
    let log: &ConsumerLog = C::as_ref(consumer.context());
    match error {
        KafkaError::MessageConsumptionFatal(code) => match consumer.client().fatal_error() {
            Some((_, reason)) => bail!(reason),
            None => bail!(*code),
        },
        KafkaError::MessageConsumption(RDKafkaErrorCode::AutoOffsetReset) => bail!(
            "a partition has no usable commit, and KAFKA_RESET_STRATEGY is neither earliest nor latest"
        ),
        KafkaError::MessageConsumption(RDKafkaErrorCode::InvalidSessionTimeout) => bail!(
            "the broker refuses this session timeout: KAFKA_SESSION_TIMEOUT_MS, which follows a short \
             KAFKA_MAX_POLL_INTERVAL_MS down, must be at least its group.min.session.timeout.ms (6000 by default)"
        ),
        // An ACL that has worked may be missing only while it is replaced.
        KafkaError::MessageConsumption(
            code @ (RDKafkaErrorCode::GroupAuthorizationFailed
            | RDKafkaErrorCode::TopicAuthorizationFailed),
        ) if !log.has_had_partitions() => bail!(with_advice(code)),
        KafkaError::MessageConsumption(RDKafkaErrorCode::InconsistentGroupProtocol) => bail!(
            "the group's members have another KAFKA_PARTITION_ASSIGNMENT_STRATEGY: take theirs, or another KAFKA_GROUP_ID, as you must if it is a share group"
        ),
        _ => Ok(()),
    }
}
