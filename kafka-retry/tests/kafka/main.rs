//! The consumer against a broker: the one in `TEST_BOOTSTRAP_SERVER`, or else librdkafka's mock.
#![allow(clippy::unwrap_used)]

mod dead_letters;
mod ending;
mod hand_over;
mod memory;
mod observability;
mod retries;
#[cfg(feature = "tls")]
mod secure;
mod support;
mod topic_changes;
