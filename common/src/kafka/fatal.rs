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

/// For an error from a store or a seek. A topic can be deleted, or its broker wiped, during a call.
/// There is then nothing left to commit or to read again, and the next poll waits for the topic.
pub fn unless_partition_is_gone(error: KafkaError) -> KafkaResult<()> {
    // Of a seek's error, rdkafka keeps only the text.
    let is_gone = error.rdkafka_error_code() == Some(RDKafkaErrorCode::UnknownPartition)
        || matches!(&error, KafkaError::Seek(text) if text == "Local: Unknown partition");
    if !is_gone {
        return Err(error);
    }
    warn!(
        event = "partition_gone",
        "record dropped: the broker no longer has its partition"
    );
    Ok(())
}
