//! The names of topics.

use std::str::FromStr;

use settings::clean;

/// A name that Kafka allows for a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicName(pub String);

impl FromStr for TopicName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = clean(text);
        let is_legal = (1..=249).contains(&name.len())
            && !matches!(name, "." | "..")
            && name
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character));
        is_legal
            .then(|| Self(name.to_owned()))
            .ok_or("expected up to 249 letters, digits, dots, dashes and underscores")
    }
}

settings::deserialize_from_str!([] TopicName);

/// The default of `DEAD_LETTER_TOPIC`.
pub fn dead_letter_topic(topic: &str) -> String {
    format!("{topic}-dlt")
}
