//! The page starts without its broker, but not with a login that the broker refuses.

use std::time::Duration;

use cluster::{BrokerProbe, has_advice};
use common::time::Timer;
use rdkafka::ClientConfig;
use tracing::warn;

/// Ends only if the broker refuses the first login.
pub(crate) async fn until_refused(config: &ClientConfig, topic: &str) -> anyhow::Error {
    let log_in = async {
        let probe = BrokerProbe::new(config)?;
        let mut reminder = Timer::for_waiting();
        while let Err(error) = probe.metadata(Some(topic)).await? {
            // The sampler tells of a broker that is merely away.
            if has_advice(&error) && reminder.is_due() {
                warn!(event = "waiting", error, "waiting for the broker");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    };
    match log_in.await {
        Ok(()) => std::future::pending().await,
        Err(error) => error,
    }
}
