//! Charges an order through the payment API.

use std::time::Duration;

use anyhow::Context;
use rdkafka::ClientConfig;
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
pub struct Order {
    pub id: String,
    cents: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum ChargeError {
    /// Calling again would get the same answer.
    #[error("rejected: {0}")]
    Rejected(String),
    #[error("{reason}")]
    Unavailable { reason: String, wait: Duration },
}

pub fn setting(name: &str) -> anyhow::Result<String> {
    std::env::var(name).with_context(|| format!("set {name}"))
}

pub fn consumer_config() -> anyhow::Result<ClientConfig> {
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", setting("BROKERS")?)
        .set("group.id", setting("GROUP")?);
    if let Ok(interval) = setting("MAX_POLL_INTERVAL_MS") {
        config.set("max.poll.interval.ms", interval);
    }
    Ok(config)
}

pub struct Payments {
    http: reqwest::Client,
    url: String,
}

impl Payments {
    pub fn from_env() -> anyhow::Result<Self> {
        let http = reqwest::Client::builder().timeout(Duration::from_secs(10));
        Ok(Self {
            http: http.build()?,
            url: setting("API")? + "/charges",
        })
    }

    pub async fn charge(&self, order: &Order) -> Result<(), ChargeError> {
        let unavailable = |reason: String, seconds: Option<u64>| ChargeError::Unavailable {
            reason,
            wait: Duration::from_secs(seconds.unwrap_or(1).min(60)),
        };
        let body = json!({ "order": order.id, "cents": order.cents });
        let sent = self.http.post(&self.url).json(&body).send().await;
        let response = sent.map_err(|error| unavailable(error.to_string(), None))?;
        let retry_after = response.headers().get("retry-after");
        let seconds = retry_after.and_then(|value| value.to_str().ok()?.parse().ok());
        match response.status().as_u16() {
            200..300 => Ok(()),
            status @ (400 | 422) => Err(ChargeError::Rejected(format!("status {status}"))),
            status => Err(unavailable(format!("status {status}"), seconds)),
        }
    }
}
