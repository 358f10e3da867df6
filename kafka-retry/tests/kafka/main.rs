//! The consumer against a broker: the one in `TEST_BOOTSTRAP_SERVER`, or else librdkafka's mock.
#![allow(clippy::unwrap_used)]

mod batches;
mod control;
mod dead_letters;
mod ending;
mod fetching;
mod memory;
mod observability;
mod outages;
mod rebalances;
mod retries;
#[cfg(feature = "tls")]
mod secure;
mod stuck_keys;
mod support;
mod three_brokers;
mod throttling;
mod topic_changes;
mod upgrades;
