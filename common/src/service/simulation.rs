//! `KAFKA_SIMULATE_EXTERNAL`: a call that never leaves the process.

use std::time::Duration;

use super::error::CallError;

#[derive(Clone, Copy)]
pub(super) struct Simulation {
    pub(super) call_time: Duration,
    pub(super) failure_percent: f64,
}

impl Simulation {
    pub(super) async fn call(self) -> Result<(), CallError> {
        tokio::time::sleep(self.call_time).await;
        match rand::random_bool(self.failure_percent / 100.0) {
            true => Err(CallError::Simulated),
            false => Ok(()),
        }
    }
}
