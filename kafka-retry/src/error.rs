use rdkafka::error::RDKafkaErrorCode;

/// Why a consumer could not start, or had to stop. No record is lost in either case.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is missing or makes no sense. The text names it.
    #[error("invalid configuration: {reason}")]
    #[non_exhaustive]
    Config {
        /// What is wrong.
        reason: String,
    },

    /// The client or the broker reported an error that waiting does not cure.
    #[error("fatal Kafka error: {code}: {reason}")]
    #[non_exhaustive]
    Kafka {
        /// The kind of error.
        code: RDKafkaErrorCode,
        /// The client's explanation.
        reason: String,
    },

    /// A record was given up, and neither a dead-letter topic nor discarding is configured.
    #[error(
        "gave up on {topic}-{partition} at offset {offset}: {reason}; it stays uncommitted, since \
         neither dead_letter_topic nor discard_failed is set"
    )]
    #[non_exhaustive]
    GaveUp {
        /// The record's topic.
        topic: String,
        /// The record's partition.
        partition: i32,
        /// The record's offset.
        offset: i64,
        /// The last attempt's failure.
        reason: String,
    },

    /// The thread that polls Kafka could not be started, or died.
    #[error("the polling thread failed: {reason}")]
    #[non_exhaustive]
    Thread {
        /// What happened.
        reason: String,
    },
}

impl Error {
    pub(crate) fn config(reason: impl Into<String>) -> Self {
        Self::Config {
            reason: reason.into(),
        }
    }

    pub(crate) fn thread(reason: impl Into<String>) -> Self {
        Self::Thread {
            reason: reason.into(),
        }
    }
}
