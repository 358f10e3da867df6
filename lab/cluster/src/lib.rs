//! Reaching a Kafka cluster: the login from `KAFKA_` variables, advice on what goes wrong,
//! asking about topics and groups, and creating topics.

pub mod admin;
mod advice;
mod client_log;
mod config;
mod creation;
mod durability;
mod group;
mod headers;
mod login;
mod oauthbearer;
#[cfg(feature = "tls")]
mod openssl;
mod probe;
mod properties;
mod record_id;
mod topic;
mod topic_name;

pub use advice::{describe, has_advice, with_advice};
pub use client_log::{ClientLog, lock};
pub use config::{DEFAULTS, client_config};
pub use creation::TopicCreator;
pub use group::{Commits, GroupDescription, GroupMember, GroupState};
pub use headers::{Header, headers_of};
pub use oauthbearer::{log_in, oauth_token, uses_tokens};
pub use probe::{BrokerProbe, coordinator_trouble};
pub use properties::{
    BAD_CONFIG, is_about_connecting, is_property_variable, nearest_variable, set_default,
    variable_for,
};
pub use record_id::{RecordId, now_ms, offset_list, partitions_of};
pub use topic::{IfMissing, Topic};
pub use topic_name::{TopicName, dead_letter_topic};
