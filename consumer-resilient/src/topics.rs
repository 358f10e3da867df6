//! The topics to read, and the dead-letter topic of each.

use std::collections::BTreeMap;
use std::str::FromStr;

use common::Shutdown;
use common::kafka::{self, ConsumerSettings, IfMissing, Topic, TopicName};
use common::settings::{BadSetting, Env, clean};
use serde::Deserialize;

use crate::DEFAULTS;

#[derive(Debug)]
pub(crate) struct Topics {
    /// At least one, and none twice.
    pub(crate) sources: Vec<String>,
    shared_dead_letter_topic: Option<String>,
}

#[derive(Deserialize)]
struct Variables {
    kafka_topic: TopicNames,
    dead_letter_topic: Option<TopicName>,
}

struct TopicNames(Vec<String>);

impl FromStr for TopicNames {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut names = Vec::new();
        for word in clean(text).trim_end_matches(',').split(',') {
            let TopicName(name) = (word.parse()).map_err(|expected| {
                format!("{expected}, or several such names with commas between")
            })?;
            if !names.contains(&name) {
                names.push(name);
            }
        }
        Ok(Self(names))
    }
}

common::deserialize_from_str!([] TopicNames);

impl Topics {
    /// Also reads the consumer's settings, which know only of the first topic.
    pub(crate) fn read(env: &Env) -> Result<(Self, ConsumerSettings), BadSetting> {
        let variables: Variables = env.read()?;
        let topics = Self {
            sources: variables.kafka_topic.0,
            shared_dead_letter_topic: variables.dead_letter_topic.map(|name| name.0),
        };
        for source in &topics.sources {
            let name = topics.dead_letter_topic(source);
            let env = env.or("DEAD_LETTER_TOPIC", &name);
            env.read::<Variables>()?;
            if topics.sources.contains(&name) {
                let expected = "expected another topic than KAFKA_TOPIC";
                return Err(env.refuse("DEAD_LETTER_TOPIC", expected));
            }
        }
        let given = (env.effective().into_iter()).filter(|(name, _)| env.is_given(name));
        let with_first = given.chain([("KAFKA_TOPIC", &*topics.sources[0])]);
        let kafka = ConsumerSettings::read(&Env::new(DEFAULTS, with_first))?;
        Ok((topics, kafka))
    }

    pub(crate) fn dead_letter_topic(&self, source: &str) -> String {
        (self.shared_dead_letter_topic.clone()).unwrap_or_else(|| kafka::dead_letter_topic(source))
    }

    /// Returns when the broker and all of the topics are there, or at the shutdown. It creates no
    /// source: a misspelt name would give a relay that looks well and never gets a record.
    pub(crate) async fn ensure(
        &self,
        kafka: &ConsumerSettings,
        shutdown: &Shutdown,
    ) -> anyhow::Result<()> {
        let named = |name| Topic {
            name,
            ..kafka.topic.clone()
        };
        kafka.log_group_settings();
        for source in &self.sources {
            kafka::wait_for(
                &named(source.clone()),
                &kafka.config,
                IfMissing::Wait,
                shutdown,
            )
            .await?;
        }
        let mut sources_of = BTreeMap::<String, Vec<&str>>::new();
        for source in &self.sources {
            let name = self.dead_letter_topic(source);
            sources_of.entry(name).or_default().push(source);
        }
        for (name, sources) in sources_of {
            kafka::wait_for(
                &named(name),
                &kafka.config,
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
    use crate::settings::env_with;

    fn read(topics: &str, dead_letter_topic: &str) -> Result<Topics, String> {
        let variables = [
            ("KAFKA_TOPIC", topics),
            ("DEAD_LETTER_TOPIC", dead_letter_topic),
        ];
        let read = Topics::read(&env_with(&variables));
        read.map(|(topics, _)| topics).map_err(|error| error.0)
    }

    #[test]
    fn each_topic_has_its_own_dead_letter_topic_unless_one_is_named() {
        let topics = read("\"b, A,b,\"\r", "").unwrap();
        assert_eq!(topics.sources, ["b", "A"]);
        assert_eq!(topics.dead_letter_topic("A"), "A-dlt");
        assert_eq!(read("a,b", "dead").unwrap().dead_letter_topic("b"), "dead");
    }

    #[test]
    fn a_bad_list_and_a_dead_letter_topic_that_is_read_too_are_refused() {
        for (topics, dead_letter_topic, expected) in [
            ("a b", "", "KAFKA_TOPIC=\"a b\": expected up to 249"),
            (",", "", "KAFKA_TOPIC=\",\": expected"),
            ("^a.*", "", "KAFKA_TOPIC=\"^a.*\": expected"),
            ("a,b", "b", "DEAD_LETTER_TOPIC=\"b\": expected another"),
            (
                "a,a-dlt",
                "",
                "DEAD_LETTER_TOPIC=\"a-dlt\": expected another",
            ),
            (&"a".repeat(249), "", "DEAD_LETTER_TOPIC=\"aaa"),
        ] {
            let error = read(topics, dead_letter_topic).unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
