//! Tells the errors that no poll gets past from those that pass, and names the setting behind them.

use anyhow::{Result, bail};
use cluster::with_advice;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use tracing::warn;

use super::consumer_log::ConsumerLog;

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

/// For an error from storing an offset. A topic can be deleted, or its broker wiped, during a call.
/// There is then nothing left to commit, and the next poll waits for the topic to come back.
pub fn unless_partition_is_gone(error: KafkaError) -> KafkaResult<()> {
    if error.rdkafka_error_code() != Some(RDKafkaErrorCode::UnknownPartition) {
        return Err(error);
    }
    warn!(
        event = "partition_gone",
        "offset not stored: the broker no longer has its partition"
    );
    Ok(())
}
