//! Setting up a lesson's Kafka clients, and logging what happens to them.

mod budget;
mod consumer_log;
mod ending;
mod silence;
mod topic;

use std::time::Duration;

pub use budget::log_poll_budget;
use cluster::variable_for;
pub use cluster::{
    BAD_CONFIG, BrokerProbe, ClientLog, DEFAULTS, TopicName, client_config, dead_letter_topic,
    describe, headers_of, lock, offset_list, set_default, with_advice,
};
pub use consumer_log::ConsumerLog;
pub use ending::{fail_if_fatal, run_then_close};
use rdkafka::{ClientConfig, TopicPartitionList};
use serde::Deserialize;
pub use topic::Topic;
use tracing::{info, warn};

use crate::Shutdown;
use crate::service::Service;
use crate::settings::{BadSetting, Choice, Count, Env, Millis, Name, Retries};

/// For every consumer, besides [`DEFAULTS`].
pub const CONSUMER_DEFAULTS: &[(&str, &str)] = &[
    ("KAFKA_PARTITION", "4"),
    ("KAFKA_GROUP_ID", ""),
    ("KAFKA_RESET_STRATEGY", "earliest"),
    ("KAFKA_MAX_POLL_INTERVAL_MS", "300000"),
    ("KAFKA_COMMIT_INTERVAL_MS", "10000"),
];

/// Short, so that a loop sees a shutdown or a due commit soon.
pub const POLL_TIMEOUT: Duration = Duration::from_millis(100);

/// The properties that decide who stores and who commits.
const OFFSET_HANDLING: [&str; 5] = [
    "enable.auto.commit",
    "enable.auto.offset.store",
    "auto.commit.enable",
    "auto.commit.interval.ms",
    "offset.store.method",
];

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
        fit_session(env, &mut config, max_poll_ms)?;
        Ok(Self {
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

    /// Returns when the broker, the topic and the service are there, or at the shutdown.
    pub async fn wait_for_stack(
        &self,
        service: &Service,
        shutdown: &Shutdown,
    ) -> anyhow::Result<()> {
        self.wait_for_topic(shutdown).await?;
        service.wait_until_up().await;
        Ok(())
    }

    /// Returns when the broker and the topic are there, or at the shutdown.
    pub async fn wait_for_topic(&self, shutdown: &Shutdown) -> anyhow::Result<()> {
        self.log_group_settings();
        // The producer gets a head start, so that its KAFKA_PARTITION is the one that counts.
        self.topic
            .ensure(&self.config, Duration::from_secs(3), shutdown)
            .await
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

    /// [`Self::wait_for_stack`] for a plain poll loop.
    pub fn block_until_stack_is_up(
        &self,
        service: &Service,
        shutdown: &Shutdown,
    ) -> anyhow::Result<()> {
        tokio::runtime::Handle::current().block_on(self.wait_for_stack(service, shutdown))
    }

    /// `config` for a lesson, with small, quick fetches: a stuck one would otherwise prefetch 64 MB.
    pub fn client_config(&self) -> ClientConfig {
        let mut config = self.config.clone();
        for (property, value) in [
            ("queued.min.messages", self.max_poll_records.max(1000)),
            ("max.partition.fetch.bytes", 65_536),
            ("fetch.queue.backoff.ms", 50),
            ("fetch.wait.max.ms", 100),
            ("reconnect.backoff.max.ms", 2000),
        ] {
            set_default(&mut config, property, value);
        }
        config
    }
}

/// The partition numbers in a list of one topic.
pub fn partitions_of(list: &TopicPartitionList) -> Vec<i32> {
    list.elements().iter().map(|one| one.partition()).collect()
}

/// Whether the group runs under `group.protocol=consumer`.
pub fn uses_consumer_protocol(config: &ClientConfig) -> bool {
    config
        .get("group.protocol")
        .is_some_and(|protocol| protocol.eq_ignore_ascii_case("consumer"))
}

/// librdkafka refuses a session that is longer than the poll interval, so an unset one follows it down.
fn fit_session(env: &Env, config: &mut ClientConfig, max_poll_ms: u128) -> Result<(), BadSetting> {
    if uses_consumer_protocol(config) {
        for property in [
            "session.timeout.ms",
            "heartbeat.interval.ms",
            "partition.assignment.strategy",
        ] {
            let variable = variable_for(property);
            if env.is_given(&variable) {
                warn!(
                    event = "ignored_variable",
                    "{variable} is ignored: under group.protocol=consumer the broker decides it"
                );
            }
            config.remove(property);
        }
        return Ok(());
    }
    let chosen = config
        .get("session.timeout.ms")
        .and_then(|value| value.parse().ok())
        .unwrap_or(45_000);
    if chosen > max_poll_ms && env.is_given("KAFKA_SESSION_TIMEOUT_MS") {
        return Err(env.refuse(
            "KAFKA_SESSION_TIMEOUT_MS",
            format!("expected at most KAFKA_MAX_POLL_INTERVAL_MS ({max_poll_ms}); unset, it follows that down"),
        ));
    }
    let session_ms = chosen.min(max_poll_ms);
    config.set("session.timeout.ms", session_ms.to_string());
    let heartbeat_ms = (session_ms / 3).clamp(1, 3000);
    set_default(config, "heartbeat.interval.ms", heartbeat_ms);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<ClientConfig, String> {
        let env = Env::new(
            &[DEFAULTS, CONSUMER_DEFAULTS, &[("KAFKA_GROUP_ID", "g")]],
            variables.iter().copied(),
        );
        ConsumerSettings::read(&env)
            .map(|settings| settings.config)
            .map_err(|error| error.to_string())
    }

    fn session(variables: &[(&str, &str)]) -> [Option<String>; 2] {
        let config = read(variables).unwrap();
        ["session.timeout.ms", "heartbeat.interval.ms"]
            .map(|property| config.get(property).map(String::from))
    }

    #[test]
    fn session_and_heartbeat_follow_a_short_poll_interval_down() {
        assert_eq!(session(&[]), [Some("45000".into()), Some("3000".into())]);
        assert_eq!(
            session(&[("KAFKA_MAX_POLL_INTERVAL_MS", "6s")]),
            [Some("6000".into()), Some("2000".into())]
        );
        assert_eq!(
            session(&[
                ("KAFKA_GROUP_PROTOCOL", "Consumer"),
                ("KAFKA_SESSION_TIMEOUT_MS", "6000")
            ]),
            [None, None]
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
