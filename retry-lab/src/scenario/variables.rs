//! The `[services.NAME]` tables of a scenario file.

use std::fmt;

use common::settings::Scalar;
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Visitor};

use crate::services::{self, MOCK, PRODUCER, Service, Variables};

/// Each run has a topic and a service of its own, and reads the logs.
const MANAGED: [&str; 9] = [
    "KAFKA_BOOTSTRAP_SERVER",
    "KAFKA_TOPIC",
    "KAFKA_EXTERNAL_SERVICE_URL",
    "DEAD_LETTER_TOPIC",
    "LISTEN_ADDR",
    "LEDGER_DIR",
    "LOG_FORMAT",
    "RUST_LOG",
    "DEFAULT_GROUP",
];

pub(crate) fn check_not_managed(variable: &str) -> Result<(), String> {
    if MANAGED.contains(&variable) {
        Err(format!(
            "{variable} cannot be set: each run sets it for itself"
        ))
    } else {
        Ok(())
    }
}

/// The one consumer that all members run, and each service's variables.
#[derive(Debug, Clone)]
pub(crate) struct Services {
    pub(crate) consumer: &'static Service,
    pub(crate) consumer_variables: Variables,
    pub(crate) producer: Variables,
    pub(crate) mock: Variables,
}

impl<'de> Deserialize<'de> for Services {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(ServicesVisitor)
    }
}

struct ServicesVisitor;

impl<'de> Visitor<'de> for ServicesVisitor {
    type Value = Services;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table for each service, such as [services.no-retry-consumer]")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Services, A::Error> {
        let (mut consumer, mut producer, mut mock) = (None, Variables::new(), Variables::new());
        while let Some(service) = map.next_key_seed(Key(services::find))? {
            let variables = map.next_value_seed(VariablesOf(service))?;
            match service.name {
                PRODUCER => producer = variables,
                MOCK => mock = variables,
                _ if service.is_consumer() && consumer.is_none() => {
                    consumer = Some((service, variables))
                }
                name => {
                    return Err(de::Error::custom(format!(
                        "{name} has no place here: a scenario runs the producer, mock-service and one consumer"
                    )));
                }
            }
        }
        let (consumer, consumer_variables) = consumer.ok_or_else(|| {
            de::Error::custom("no consumer: add one, such as [services.no-retry-consumer]")
        })?;
        Ok(Services {
            consumer,
            consumer_variables,
            producer,
            mock,
        })
    }
}

/// Checks a key as it is read, so that an error points at its line.
struct Key<F>(F);

impl<'de, T, F: FnOnce(&str) -> Result<T, String>> DeserializeSeed<'de> for Key<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        self.0(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// A table of variables, or a text of `NAME: value` or `NAME=value` lines pasted from Compose.
#[derive(Clone, Copy)]
struct VariablesOf(&'static Service);

impl VariablesOf {
    fn name(self, key: &str) -> Result<String, String> {
        let variable = key.trim().to_uppercase();
        self.0.check_takes(&variable)?;
        check_not_managed(&variable)?;
        Ok(variable)
    }
}

impl<'de> DeserializeSeed<'de> for VariablesOf {
    type Value = Variables;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Variables, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for VariablesOf {
    type Value = Variables;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of variables")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Variables, A::Error> {
        let mut variables = Variables::new();
        while let Some(name) = map.next_key_seed(Key(|key: &str| self.name(key)))? {
            variables.insert(name, map.next_value::<Scalar>()?.0);
        }
        Ok(variables)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Variables, E> {
        let mut variables = Variables::new();
        for line in text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
        {
            let (name, value) = line
                .trim_start_matches("- ")
                .split_once([':', '='])
                .ok_or_else(|| E::custom(format!("{line:?} is not NAME: value")))?;
            let name = self.name(name).map_err(E::custom)?;
            if variables
                .insert(name.clone(), common::settings::clean(value).to_owned())
                .is_some()
            {
                return Err(E::custom(format!("{name} stands twice")));
            }
        }
        Ok(variables)
    }
}
