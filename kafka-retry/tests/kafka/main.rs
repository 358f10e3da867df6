//! The consumer against a broker: the one in `TEST_BOOTSTRAP_SERVER`, or else librdkafka's mock.
#![allow(clippy::unwrap_used)]

mod dead_letters;
mod ending;
mod hand_over;
mod observability;
mod retries;
mod support;
mod topic_changes;
