//! Which Kafka client a program uses, as its requests show, and what follows from that.

use std::collections::BTreeMap;

use broker::Joined;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Clients {
    client: Vec<Client>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Client {
    pub(crate) name: String,
    #[serde(default)]
    libraries: Vec<String>,
    client_ids: Vec<String>,
    #[serde(default)]
    assignors: Vec<String>,
    subscription_version: Option<i16>,
    pub(crate) poll_interval: PollInterval,
    /// By a cause's `cure`.
    cures: BTreeMap<String, String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PollInterval {
    /// It joins with it, as its rebalance timeout.
    Sent,
    /// It has one, and the broker never learns it.
    Unsent,
    /// Its heartbeats go on however long a record takes.
    None,
}

impl Clients {
    pub(crate) fn known() -> anyhow::Result<Self> {
        Ok(toml::from_str(include_str!("clients.toml"))?)
    }

    /// The library's own name counts first, since a program may choose any client id.
    pub(crate) fn recognise(&self, joined: &Joined) -> Option<&Client> {
        let any_fits = |patterns: &[String], name: &str| {
            (patterns.iter()).any(|it| fits(&it.replace("{group}", &joined.group), name))
        };
        let by_library = |it: &&Client| any_fits(&it.libraries, &joined.library);
        let by_defaults = |it: &&Client| {
            let version = it.subscription_version.or(joined.subscription_version);
            any_fits(&it.assignors, &joined.assignor)
                || any_fits(&it.client_ids, &joined.client_id)
                    && version == joined.subscription_version
        };
        let all = || self.client.iter();
        all().find(by_library).or_else(|| all().find(by_defaults))
    }
}

impl Client {
    pub(crate) fn cure(&self, kind: &str) -> Option<String> {
        Some(format!("In {}, {}", self.name, self.cures.get(kind)?))
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == pattern,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_known_by_its_library_or_its_whole_default_id() {
        let clients = Clients::known().unwrap();
        for (library, client_id, version, name) in [
            ("confluent-kafka-go", "sarama", 3, Some("librdkafka")),
            ("", "consumer-billing-1", 3, Some("the Java client")),
            ("", "faststream-0.7.8", 0, Some("aiokafka")),
            ("", "faststream-0.7.8", 3, Some("librdkafka")),
            (
                "",
                "a@b (github.com/segmentio/kafka-go)",
                1,
                Some("kafka-go"),
            ),
            ("", "consumer-1", 0, None),
            ("", "checkgoods", 0, None),
        ] {
            let joined = Joined {
                group: "billing".to_owned(),
                library: library.to_owned(),
                client_id: client_id.to_owned(),
                subscription_version: Some(version),
                ..Joined::default()
            };
            let found = clients.recognise(&joined).map(|it| &*it.name);
            assert_eq!(found, name, "{client_id}");
        }
    }
}
