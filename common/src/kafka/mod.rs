//! Reading a lesson's Kafka settings, and logging what happens to its clients.

mod budget;
mod consumer_log;
mod consumer_settings;
mod fatal;
pub mod hardening;
mod watch;

use std::time::Duration;

pub use budget::{PollBudget, announce_poll_budget};
pub use cluster::{
    BAD_CONFIG, BrokerProbe, ClientLog, DEFAULTS, IfMissing, Topic, TopicName, client_config,
    dead_letter_topic, describe, headers_of, lock, offset_list, partitions_of, set_default,
    uses_tokens, with_advice,
};
pub use consumer_log::ConsumerLog;
pub use consumer_settings::{
    CONSUMER_DEFAULTS, ConsumerSettings, uses_consumer_protocol, wait_for,
};
pub use fatal::{fail_if_fatal, unless_partition_is_gone};
pub use watch::watch;

/// Short, so that a loop sees a shutdown or a due commit soon.
pub const POLL_TIMEOUT: Duration = Duration::from_millis(100);
