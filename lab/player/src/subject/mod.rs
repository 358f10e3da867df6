//! The user's program, and how it is connected to a trial.

mod answers;
pub(crate) mod ids;
mod sample;

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

pub use answers::{Answers, Pattern};
pub use sample::{Record, Sample};

pub const PLACEHOLDERS: [&str; 11] = [
    "broker",
    "topic",
    "group",
    "dead_letters",
    "output_topic",
    "service",
    "service_host",
    "service_port",
    "port",
    "poll_interval_ms",
    "session_timeout_ms",
];

/// Where a record must arrive to count as delivered.
pub enum Sink {
    Http,
    Topic(String),
    /// Any TCP service at `address`. The shell command `stored` prints what it has stored.
    Tcp {
        address: String,
        stored: String,
    },
}

pub struct Subject {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Where the program and `stored` run.
    pub folder: PathBuf,
    pub env: Vec<(String, String)>,
    pub sample: Sample,
    pub sink: Sink,
    pub answers: Answers,
    /// The names that the program does not let us choose.
    pub topic: Option<String>,
    pub group: Option<String>,
    pub dead_letter_topic: Option<String>,
    pub retry_topics: Vec<String>,
    /// Added to every timeout.
    pub extra_time: Duration,
    /// Whether other trials use the same broker meanwhile.
    pub shares_broker: bool,
}

impl Subject {
    /// Whether the program is given that placeholder.
    pub fn uses(&self, placeholder: &str) -> bool {
        let values = self.env.iter().map(|(_, value)| value.as_str());
        let mut texts = values.chain(self.command.iter().filter_map(|word| word.to_str()));
        texts.any(|text| fill_in(text, &[(placeholder, "")]) != fill_in(text, &[]))
    }

    /// Whether two trials on one broker would get in each other's way.
    pub fn has_fixed_names(&self) -> bool {
        let output = match &self.sink {
            Sink::Topic(name) => Some(name),
            _ => None,
        };
        let topics = self.retry_topics.iter().chain(&self.dead_letter_topic);
        let is_fixed = |name: &String| !name.contains("{topic}");
        self.topic.is_some() || self.group.is_some() || topics.chain(output).any(is_fixed)
    }
}

/// Replaces each `{name}` of `values`. `{{name}}` gives `{name}`, and other braces stay: those of
/// JSON, and the shell's `${name}`.
pub fn fill_in(text: &str, values: &[(&str, &str)]) -> String {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('{') {
        filled += before;
        let (name, tail) = after.split_once('}').unwrap_or_default();
        let value = values.iter().find(|(known, _)| *known == name);
        let is_escaped = |name| PLACEHOLDERS.contains(&name) && tail.starts_with('}');
        rest = if name.strip_prefix('{').is_some_and(is_escaped) {
            filled += name;
            tail
        } else if let Some((_, value)) = value.filter(|_| !before.ends_with('$')) {
            filled += value;
            tail
        } else {
            filled.push('{');
            after
        };
    }
    filled + rest
}

pub(crate) fn fill_in_word(word: &OsStr, values: &[(&str, &str)]) -> OsString {
    (word.to_str()).map_or_else(|| word.to_owned(), |text| fill_in(text, values).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_placeholders_are_filled_in() {
        let values = [("topic", "t"), ("group", "{topic}")];
        for (text, filled) in [
            ("{topic}-dlt,{topic}", "t-dlt,t"),
            ("{group}", "{topic}"),
            (r#"{"a":{"t":"{topic}"}}"#, r#"{"a":{"t":"t"}}"#),
            ("${topic} {other} {", "${topic} {other} {"),
            ("f'{{topic}}' {{x}}", "f'{topic}' {{x}}"),
        ] {
            assert_eq!(fill_in(text, &values), filled);
        }
    }
}
