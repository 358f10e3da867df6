//! The variables that every consumer reads.

use std::time::Duration;

use cluster::{IfMissing, Topic, client_config, set_default, variable_for};
use rdkafka::ClientConfig;
use serde::Deserialize;
use tracing::{info, warn};

use crate::service::Service;
use crate::settings::{BadSetting, Choice, Count, Env, Millis, Name, Retries};
use crate::{Shutdown, logging};

/// For every consumer, besides [`cluster::DEFAULTS`].
pub const CONSUMER_DEFAULTS: &[(&str, &str)] = &[
    ("KAFKA_PARTITION", "4"),
    ("KAFKA_GROUP_ID", ""),
    ("KAFKA_RESET_STRATEGY", "earliest"),
    ("KAFKA_MAX_POLL_INTERVAL_MS", "300000"),
    ("KAFKA_COMMIT_INTERVAL_MS", "10000"),
];

/// The properties that decide who stores and who commits.
const OFFSET_HANDLING: [&str; 5] = [
    "enable.auto.commit",
    "enable.auto.offset.store",
    "auto.commit.enable",
    "auto.commit.interval.ms",
    "offset.store.method",
];

/// librdkafka refuses these under `group.protocol=consumer`.
const CLASSIC_ONLY: [&str; 3] = [
    "session.timeout.ms",
    "heartbeat.interval.ms",
    "partition.assignment.strategy",
];
const LIBRDKAFKAS_SESSION_TIMEOUT: Duration = Duration::from_secs(45);

#[derive(Deserialize)]
struct Variables {
    kafka_group_id: Name,
    kafka_reset_strategy: Choice<ResetStrategy>,
    kafka_max_poll_interval_ms: Millis<1>,
    kafka_commit_interval_ms: Millis,
    kafka_number_retry: Option<Retries>,
    kafka_max_poll_records: Option<Count<1, 100_000>>,
    retry_backoff_ms: Option<Millis>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum ResetStrategy {
    #[serde(alias = "smallest", alias = "beginning")]
    Earliest,
    #[serde(alias = "largest", alias = "end")]
    Latest,
    #[serde(alias = "none")]
    Error,
}

/// What every consumer is configured with.
#[derive(Clone)]
pub struct ConsumerSettings {
    pub config: ClientConfig,
    pub topic: Topic,
    pub max_poll_interval: Duration,
    /// As the variables have it. It is not in `config` yet.
    pub session_timeout: Duration,
    pub commit_interval: Duration,
    pub max_poll_records: usize,
    pub retries: Retries,
    pub retry_backoff: Duration,
}

impl ConsumerSettings {
    /// For a consumer that stores and commits by itself: refuses a variable that says otherwise.
    pub fn read(env: &Env) -> Result<Self, BadSetting> {
        let settings = Self::read_with_any_offset_handling(env)?;
        for property in OFFSET_HANDLING {
            if !matches!(
                settings.config.get(property),
                None | Some("false" | "broker")
            ) {
                return Err(env.refuse(
                    &variable_for(property),
                    "this consumer stores and commits its offsets itself, every KAFKA_COMMIT_INTERVAL_MS; \
                     try this property on consumer-offsets",
                ));
            }
        }
        Ok(settings)
    }

    /// For the consumer whose lesson the offset properties are.
    pub fn read_with_any_offset_handling(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        let max_poll_interval = variables.kafka_max_poll_interval_ms.0;
        let max_poll_ms = max_poll_interval.as_millis();
        let mut config = client_config(env)?;
        config.set("group.id", variables.kafka_group_id.0);
        config.set("max.poll.interval.ms", max_poll_ms.to_string());
        let reset = match variables.kafka_reset_strategy.0 {
            ResetStrategy::Earliest => "earliest",
            ResetStrategy::Latest => "latest",
            ResetStrategy::Error => "error",
        };
        set_default(&mut config, "auto.offset.reset", reset);
        Ok(Self {
            session_timeout: take_session_timeout(env, &mut config, max_poll_interval)?,
            config,
            topic: Topic::read(env)?,
            max_poll_interval,
            commit_interval: variables.kafka_commit_interval_ms.0,
            max_poll_records: variables
                .kafka_max_poll_records
                .map_or(1, |count| count.0 as usize),
            retries: variables.kafka_number_retry.unwrap_or(Retries::Endless),
            retry_backoff: variables
                .retry_backoff_ms
                .map_or(Duration::ZERO, |backoff| backoff.0),
        })
    }

    /// Sets each property that no variable has set, and that the group's protocol leaves to the client.
    pub fn set_defaults(&mut self, properties: impl IntoIterator<Item = (&'static str, u128)>) {
        for (property, value) in properties {
            if !(uses_consumer_protocol(&self.config) && CLASSIC_ONLY.contains(&property)) {
                set_default(&mut self.config, property, value);
            }
        }
    }

    pub fn log_group_settings(&self) {
        let shown: String = [
            "group.id",
            "group.protocol",
            "session.timeout.ms",
            "heartbeat.interval.ms",
        ]
        .iter()
        .filter_map(|name| Some(format!(" {name}={}", self.config.get(name)?)))
        .collect();
        info!(event = "group_settings", "group settings:{shown}");
    }

    /// Returns when the broker, the topic and the service are there, or at the shutdown.
    pub fn block_until_stack_is_up(
        &self,
        service: &Service,
        shutdown: &Shutdown,
    ) -> anyhow::Result<()> {
        self.log_group_settings();
        // The producer gets a head start, so that its KAFKA_PARTITION is the one that counts.
        let if_missing = IfMissing::CreateAfter(Duration::from_secs(3));
        tokio::runtime::Handle::current().block_on(async {
            wait_for(&self.topic, &self.config, if_missing, shutdown).await?;
            service.wait_until_up().await;
            Ok(())
        })
    }
}

/// Returns when the broker and the topic are there, or at the shutdown.
pub async fn wait_for(
    topic: &Topic,
    config: &ClientConfig,
    if_missing: IfMissing<'_>,
    shutdown: &Shutdown,
) -> anyhow::Result<()> {
    let waiting = topic.wait(config, if_missing, logging::unsaid_wait());
    (shutdown.run_until_cancelled(waiting).await).unwrap_or(Ok(()))
}

/// Whether the group runs under `group.protocol=consumer`.
pub fn uses_consumer_protocol(config: &ClientConfig) -> bool {
    config
        .get("group.protocol")
        .is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
}

/// Takes the session timeout out of `config`, since each consumer fits it to its poll interval.
fn take_session_timeout(
    env: &Env,
    config: &mut ClientConfig,
    max_poll_interval: Duration,
) -> Result<Duration, BadSetting> {
    if uses_consumer_protocol(config) {
        for property in CLASSIC_ONLY {
            let variable = variable_for(property);
            if env.is_given(&variable) {
                warn!(
                    event = "ignored_variable",
                    "{variable} is ignored: under group.protocol=consumer the broker decides it"
                );
            }
            config.remove(property);
        }
    }
    let chosen = (config.get("session.timeout.ms")).and_then(|ms| ms.parse().ok());
    let chosen = chosen.map(Duration::from_millis);
    if chosen > Some(max_poll_interval) && env.is_given("KAFKA_SESSION_TIMEOUT_MS") {
        let most = max_poll_interval.as_millis();
        return Err(env.refuse(
            "KAFKA_SESSION_TIMEOUT_MS",
            format!(
                "expected at most KAFKA_MAX_POLL_INTERVAL_MS ({most}); unset, it follows that down"
            ),
        ));
    }
    config.remove("session.timeout.ms");
    Ok(chosen.unwrap_or(LIBRDKAFKAS_SESSION_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<ConsumerSettings, String> {
        let env = Env::new(
            &[
                cluster::DEFAULTS,
                CONSUMER_DEFAULTS,
                &[("KAFKA_GROUP_ID", "g")],
            ],
            variables.iter().copied(),
        );
        ConsumerSettings::read(&env).map_err(|error| error.to_string())
    }

    #[test]
    fn a_default_gives_way_to_a_variable_and_to_the_groups_protocol() {
        let heartbeat = |variables: &[(&str, &str)]| {
            let mut settings = read(variables).unwrap();
            settings.set_defaults([("heartbeat.interval.ms", 2000)]);
            (settings.config.get("heartbeat.interval.ms")).map(String::from)
        };
        let given = ("KAFKA_HEARTBEAT_INTERVAL_MS", "1s");
        assert_eq!(heartbeat(&[]), Some("2000".into()));
        assert_eq!(heartbeat(&[given]), Some("1000".into()));
        assert_eq!(
            heartbeat(&[given, ("KAFKA_GROUP_PROTOCOL", "Consumer")]),
            None
        );
    }

    #[test]
    fn a_chosen_session_beyond_the_poll_interval_is_refused() {
        let error = read(&[
            ("KAFKA_MAX_POLL_INTERVAL_MS", "6s"),
            ("KAFKA_SESSION_TIMEOUT_MS", "7s"),
        ])
        .err()
        .unwrap();
        assert!(
            error.starts_with("KAFKA_SESSION_TIMEOUT_MS=\"7s\": expected at most"),
            "{error}"
        );
    }

    #[test]
    fn a_property_that_would_undo_the_offset_handling_is_refused() {
        for variable in ["KAFKA_ENABLE_AUTO_COMMIT", "KAFKA_ENABLE_AUTO_OFFSET_STORE"] {
            assert!(
                read(&[(variable, "TRUE")])
                    .err()
                    .unwrap()
                    .contains("consumer-offsets")
            );
            assert!(read(&[(variable, "No")]).is_ok());
        }
    }
}
