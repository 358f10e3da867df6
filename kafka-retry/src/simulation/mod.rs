//! Drives the poller, the runner and the engine that ship over the Kafka in memory, on a virtual
//! clock. Only the client is replaced.

mod blame;
mod commits;
mod events;
mod features;
mod fetching;
mod histories;
mod oracle;
mod progress;
mod services;
mod stuck_keys;
mod traffic;
mod world;

use std::time::Duration;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}
