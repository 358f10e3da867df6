//! The stack's services, under their Compose names. This binary can be each of them.

use std::collections::BTreeMap;
use std::process::ExitCode;

use common::kafka;
use common::settings::{BadSetting, Defaults, Env, clean, nearest};

/// A service's variables by name.
pub(crate) type Variables = BTreeMap<String, String>;

type DefaultGroup = fn(&Env) -> Result<&'static str, BadSetting>;

#[derive(Debug)]
pub(crate) struct Service {
    pub(crate) name: &'static str,
    /// Its folder, which is taken as a name too.
    pub(crate) package: &'static str,
    pub(crate) main: fn() -> ExitCode,
    pub(crate) defaults: Defaults,
    /// For a service under a Compose profile: each of its modes has a group of its own.
    pub(crate) profile: Option<DefaultGroup>,
}

macro_rules! service {
    ($name:literal, $package:literal, $library:ident, $profile:expr) => {
        Service {
            name: $name,
            package: $package,
            main: $library::main,
            defaults: $library::DEFAULTS,
            profile: $profile,
        }
    };
}

pub(crate) const PRODUCER: &str = "producer";
pub(crate) const MOCK: &str = "mock-service";
pub(crate) const LAG_UI: &str = "lag-ui";

pub(crate) const PRODUCER_SERVICE: Service = service!("producer", "producer", producer, None);
pub(crate) const MOCK_SERVICE: Service =
    service!("mock-service", "mock-service", mock_service, None);

/// In the order of the lessons.
pub(crate) static SERVICES: &[Service] = &[
    PRODUCER_SERVICE,
    MOCK_SERVICE,
    service!(
        "no-retry-consumer",
        "consumer-no-retry",
        consumer_no_retry,
        None
    ),
    service!(
        "limited-retries-consumer",
        "consumer-limited",
        consumer_limited,
        None
    ),
    service!(
        "infinite-retries-consumer",
        "consumer-infinite",
        consumer_infinite,
        None
    ),
    service!(
        "max-poll-internal-raising-consumer",
        "consumer-poll-violation",
        consumer_poll_violation,
        None
    ),
    service!(
        "rebalance-consumer",
        "consumer-rebalance",
        consumer_rebalance,
        Some(consumer_rebalance::default_group)
    ),
    service!(
        "offsets-consumer",
        "consumer-offsets",
        consumer_offsets,
        Some(consumer_offsets::default_group)
    ),
    service!(
        "resilient-consumer",
        "consumer-resilient",
        consumer_resilient,
        None
    ),
    service!("lag-ui", "lag-ui", lag_ui, None),
];

pub(crate) fn find(name: &str) -> Result<&'static Service, String> {
    let wanted = clean(name).to_lowercase().replace('_', "-");
    SERVICES
        .iter()
        .find(|service| [service.name, service.package].contains(&wanted.as_str()))
        .ok_or_else(|| {
            let nearest =
                nearest(&wanted, SERVICES.iter().map(|service| service.name)).unwrap_or_default();
            format!("there is no service {name:?}; the nearest is {nearest}")
        })
}

impl Service {
    pub(crate) fn variables(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.defaults
            .iter()
            .copied()
            .flatten()
            .map(|(name, _)| *name)
            .chain(["RUST_LOG", "LOG_FORMAT"])
    }

    pub(crate) fn declares(&self, variable: &str) -> bool {
        self.variables().any(|name| name == variable)
    }

    pub(crate) fn is_consumer(&self) -> bool {
        self.declares("KAFKA_GROUP_ID")
    }

    /// Its own variables, and for a Kafka client the librdkafka properties.
    pub(crate) fn takes(&self, variable: &str) -> bool {
        self.declares(variable)
            || (self.declares("KAFKA_BOOTSTRAP_SERVER") && kafka::is_property_variable(variable))
    }

    /// An error that names the nearest variable, if this service does not take `variable`.
    pub(crate) fn check_takes(&self, variable: &str) -> Result<(), String> {
        if self.takes(variable) {
            return Ok(());
        }
        let property = Some(kafka::nearest_variable(variable)).filter(|name| self.takes(name));
        let nearest = nearest(variable, self.variables().chain(property)).unwrap_or_default();
        Err(format!(
            "{} has no variable {variable}; the nearest is {nearest}",
            self.name
        ))
    }

    pub(crate) fn env(&self, variables: &Variables) -> Env {
        Env::new(self.defaults, variables.clone())
    }

    /// The group that this consumer joins with these variables.
    pub(crate) fn group(&self, variables: &Variables) -> Result<String, BadSetting> {
        let env = self.env(variables);
        match (env.effective().get("KAFKA_GROUP_ID"), self.profile) {
            (None, Some(default_group)) => default_group(&env).map(String::from),
            (group, _) => Ok(clean(group.unwrap_or(&"")).to_owned()),
        }
    }

    /// Its section of docs/lessons.md.
    pub(crate) fn lesson(&self) -> &'static str {
        self.package.trim_start_matches("consumer-")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// They name another host or folder in a container.
    const PLACES: [&str; 6] = [
        "KAFKA_BOOTSTRAP_SERVER",
        "KAFKA_EXTERNAL_SERVICE_URL",
        "MOCK_SERVICE_URL",
        "LISTEN_ADDR",
        "LEDGER_DIR",
        "KAFKA_OFFSET_STORE_PATH",
    ];

    fn compose_variables(service: &str) -> Vec<(&'static str, &'static str)> {
        let lines = include_str!("../../docker-compose.yml").lines();
        let block = lines
            .skip_while(|line| *line != format!("  {service}:"))
            .skip(1)
            .take_while(|line| line.starts_with("    "));
        let map = block
            .skip_while(|line| *line != "    environment:")
            .skip(1)
            .take_while(|line| line.starts_with("      "));
        map.filter(|line| !line.trim().starts_with('#'))
            .map(|line| line.trim().split_once(':').unwrap())
            .map(|(name, value)| (name, clean(value)))
            .map(|(name, value)| {
                (
                    name,
                    value
                        .split_once(":-")
                        .map_or(value, |(_, default)| default.trim_end_matches('}')),
                )
            })
            .collect()
    }

    #[test]
    fn every_binarys_defaults_equal_its_compose_values() {
        for service in SERVICES {
            let in_compose = compose_variables(service.name);
            assert!(
                in_compose.len() >= 3,
                "{} has no environment map",
                service.name
            );
            let defaults = service.env(&Variables::new());
            for (name, value) in in_compose {
                service.check_takes(name).unwrap();
                let default = defaults.effective().get(name).copied().unwrap_or_default();
                assert!(
                    PLACES.contains(&name) || value == default,
                    "{}: {name} is {value:?}, but defaults to {default:?}",
                    service.name
                );
            }
        }
    }
}
