//! The topics that a failing record goes through, under the names that Spring gives them.

use std::time::Duration;

use anyhow::Result;
use common::Shutdown;
use common::kafka::{self, ConsumerSettings, IfMissing, Topic, TopicName, dead_letter_topic};
use common::settings::{BadSetting, Delays, Env};
use serde::Deserialize;

pub struct Tiers {
    retry_topics: Vec<(String, Duration)>,
    dead_letter_topic: String,
}

#[derive(Deserialize)]
struct Variables {
    kafka_topic: TopicName,
    retry_delays_ms: Delays,
    dead_letter_topic: Option<TopicName>,
}

impl Tiers {
    pub fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        let topic = variables.kafka_topic.0;
        let named = |delay: Duration| (format!("{topic}-retry-{}", delay.as_millis()), delay);
        let tiers = Self {
            retry_topics: variables.retry_delays_ms.0.into_iter().map(named).collect(),
            dead_letter_topic: (variables.dead_letter_topic)
                .map_or_else(|| dead_letter_topic(&topic), |name| name.0),
        };
        if (tiers.retry_topics()).any(|name| name.parse::<TopicName>().is_err()) {
            return Err(env.refuse("KAFKA_TOPIC", "it leaves no room for -retry- and a delay"));
        }
        if tiers.dead_letter_topic == topic || tiers.is_retry_topic(&tiers.dead_letter_topic) {
            let why = "this consumer reads that topic, so a record would go round for ever";
            return Err(env.refuse("DEAD_LETTER_TOPIC", why));
        }
        Ok(tiers)
    }

    pub fn retry_topics(&self) -> impl Iterator<Item = &str> {
        self.retry_topics.iter().map(|(name, _)| name.as_str())
    }

    pub(crate) fn is_retry_topic(&self, topic: &str) -> bool {
        self.retry_topics().any(|name| name == topic)
    }

    /// Where a record goes that has failed in `topic`, and its delay there: none if it is given up.
    pub(crate) fn after(&self, topic: &str) -> (&str, Option<Duration>) {
        let current = self.retry_topics().position(|name| name == topic);
        match self.retry_topics.get(current.map_or(0, |index| index + 1)) {
            Some((name, delay)) => (name, Some(*delay)),
            None => (&self.dead_letter_topic, None),
        }
    }

    /// Creates those that are missing, with room for any record of the main topic.
    pub(crate) async fn create(
        &self,
        settings: &ConsumerSettings,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let sources = [settings.topic.name.as_str()];
        for name in self.retry_topics().chain([self.dead_letter_topic.as_str()]) {
            let topic = Topic {
                name: name.to_owned(),
                ..settings.topic
            };
            kafka::wait_for(
                &topic,
                &settings.config,
                IfMissing::CreateFor(&sources),
                shutdown,
            )
            .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variable: &str, value: &str) -> Result<Tiers, String> {
        let variables = [("KAFKA_TOPIC", "t"), (variable, value)];
        Tiers::read(&Env::new(crate::DEFAULTS, variables)).map_err(|error| error.to_string())
    }

    #[test]
    fn a_record_goes_through_each_delay_and_then_to_the_dead_letters() {
        let tiers = read("RETRY_DELAYS_MS", "500, 1 min").unwrap();
        let next = ["t", "t-retry-500", "t-retry-60000"].map(|topic| tiers.after(topic).0);
        assert_eq!(next, ["t-retry-500", "t-retry-60000", "t-dlt"]);
    }

    #[test]
    fn what_cannot_work_is_refused_by_its_variable() {
        for (variable, value) in [
            ("RETRY_DELAYS_MS", "1000,1s"),
            ("RETRY_DELAYS_MS", "1,000"),
            ("RETRY_DELAYS_MS", "soon"),
            ("DEAD_LETTER_TOPIC", "t"),
            ("DEAD_LETTER_TOPIC", "t-retry-2000"),
            ("KAFKA_TOPIC", &"t".repeat(245)),
        ] {
            let error = read(variable, value).err().unwrap();
            assert!(error.starts_with(variable), "{error}");
        }
    }
}
