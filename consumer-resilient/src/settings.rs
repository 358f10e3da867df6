//! The variables, and those of them that go to the library's builder.

use common::kafka::{self, ConsumerSettings};
use common::service;
use common::settings::{Address, BadSetting, Choice, Count, Defaults, Env, Flag, Millis, Rate};
use kafka_retry::Ordering;
use serde::Deserialize;

/// Production's. A demo's values stand in `docker-compose.yml`.
pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    kafka::CONSUMER_DEFAULTS,
    service::DEFAULTS,
    &[
        ("KAFKA_GROUP_ID", "resilient-consumer-group"),
        ("KAFKA_NUMBER_RETRY", "-1"),
        ("KAFKA_COMMIT_INTERVAL_MS", "1000"),
        ("CONCURRENCY", "64"),
        ("ORDERING", "key"),
        ("RETRY_BACKOFF_MS", "100"),
        ("RETRY_BACKOFF_MAX_MS", "10000"),
        ("CIRCUIT_BREAKER", "true"),
        ("MAX_CALLS_PER_SECOND", ""),
        ("MAX_BUFFERED_RECORDS", "100000"),
        ("MAX_BUFFERED_BYTES", "33554432"),
        ("MAX_HEADER_BYTES", "4096"),
        ("MAX_BATCH_RECORDS", ""),
        ("MAX_BATCH_WAIT_MS", "50"),
        ("DEAD_LETTER_BODY_BYTES", "0"),
        // These say that the record is wrong, not that the service is unwell.
        ("PERMANENT_ON", "400,413,415,422"),
        ("UNAVAILABLE_ON", "connection,502,503,504"),
        ("UNAUTHORIZED_ON", "401"),
        ("SERVICE_HEADER_AUTHORIZATION", ""),
        ("SERVICE_HEADER_AUTHORIZATION_FILE", ""),
        ("SERVICE_CERT_FILE", ""),
        ("SERVICE_KEY_FILE", ""),
        ("SERVICE_OAUTH_TOKEN_ENDPOINT_URL", ""),
        ("SERVICE_OAUTH_CLIENT_ID", ""),
        ("SERVICE_OAUTH_CLIENT_SECRET", ""),
        ("SERVICE_OAUTH_CLIENT_SECRET_FILE", ""),
        ("SERVICE_OAUTH_CLIENT_AUTH", ""),
        ("SERVICE_OAUTH_SCOPE", ""),
        ("SERVICE_OAUTH_AUDIENCE", ""),
        ("SERVICE_OAUTH_CA_FILE", ""),
        ("DEAD_LETTER_TOPIC", ""),
        ("PROGRESS_TOPIC", ""),
        ("METRICS_ADDR", ""),
        // Unset, so that the first log line tells of no simulation.
        ("KAFKA_SIMULATE_EXTERNAL", ""),
        ("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", ""),
        ("DURATION_SLEEP_SERVICE_FAIL", ""),
    ],
];

#[derive(Deserialize)]
pub(crate) struct Settings {
    pub(crate) concurrency: Count<1, 10_000>,
    ordering: Choice<OrderBy>,
    pub(crate) retry_backoff_max_ms: Millis,
    pub(crate) circuit_breaker: Flag,
    pub(crate) max_calls_per_second: Option<Rate>,
    pub(crate) max_buffered_records: Count<1>,
    pub(crate) max_buffered_bytes: Count<1>,
    pub(crate) max_batch_records: Option<Count<1, 10_000>>,
    pub(crate) max_batch_wait_ms: Millis,
    pub(crate) metrics_addr: Option<Address>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum OrderBy {
    Key,
    Partition,
    None,
}

impl Settings {
    pub(crate) fn read(env: &Env, kafka: &ConsumerSettings) -> Result<Self, BadSetting> {
        let settings: Self = env.read()?;
        if settings.retry_backoff_max_ms.0 < kafka.retry_backoff {
            return Err(env.refuse("RETRY_BACKOFF_MAX_MS", "expected at least RETRY_BACKOFF_MS"));
        }
        Ok(settings)
    }

    pub(crate) fn ordering(&self) -> Ordering {
        match self.ordering.0 {
            OrderBy::Key => Ordering::Key,
            OrderBy::Partition => Ordering::Partition,
            OrderBy::None => Ordering::None,
        }
    }
}

/// The client's properties, where no `KAFKA_` variable says otherwise.
pub(crate) fn set_properties(settings: &mut ConsumerSettings) {
    // librdkafka refuses a session that is longer than the poll interval.
    let session_ms = (settings.session_timeout.min(settings.max_poll_interval)).as_millis();
    settings.set_defaults([
        ("session.timeout.ms", session_ms),
        ("heartbeat.interval.ms", (session_ms / 3).clamp(1, 3000)),
    ]);
}

#[cfg(test)]
pub(crate) fn env_with(variables: &[(&str, &str)]) -> Env {
    Env::new(DEFAULTS, variables.iter().copied())
}

#[cfg(test)]
mod tests {
    use kafka_retry::Consumer;

    use super::*;

    #[test]
    fn the_commit_interval_the_backoff_and_the_breaker_default_to_the_librarys() {
        let env = env_with(&[]);
        let kafka = ConsumerSettings::read(&env).unwrap();
        let settings = Settings::read(&env, &kafka).unwrap();
        let librarys = Consumer::builder(kafka.config, ["orders"]);
        let relays = (librarys.clone())
            .commit_interval(kafka.commit_interval)
            .circuit_breaker(settings.circuit_breaker.0)
            .backoff(kafka.retry_backoff, settings.retry_backoff_max_ms.0);
        assert_eq!(format!("{relays:?}"), format!("{librarys:?}"));
    }
}
