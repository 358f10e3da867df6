//! The stack's services, under their Compose names. This binary can be each of them.

use std::process::ExitCode;

use broker::NO_SHARE_GROUPS;
use common::settings::{BadSetting, Defaults, Env, clean, nearest};
use consumer_resilient::is_header_variable;
use player::{MOCK, PRODUCER, Runnable, Stack, Variables, variables};
use rdkafka::ClientConfig;

type DefaultGroup = fn(&Env) -> Result<&'static str, BadSetting>;

#[derive(Debug)]
pub(crate) struct Service {
    pub(crate) name: &'static str,
    /// Its crate, which is taken as a name too.
    library: &'static str,
    pub(crate) main: fn() -> ExitCode,
    pub(crate) defaults: Defaults,
    /// For a service under a Compose profile: each of its modes has a group of its own.
    pub(crate) profile: Option<DefaultGroup>,
}

macro_rules! service {
    ($library:ident, $name:expr $(, $profile:ident)?) => {
        Service {
            name: $name,
            library: stringify!($library),
            main: $library::main,
            defaults: $library::DEFAULTS,
            profile: [$(Some($library::$profile as DefaultGroup),)? None][0],
        }
    };
}

macro_rules! services {
    ($($library:ident: $name:literal, $title:literal, $groups:literal $(, $profile:ident)?;)+) => {
        &[PRODUCER_SERVICE, MOCK_SERVICE, $(service!($library, $name $(, $profile)?),)+ service!(lag_ui, LAG_UI)]
    };
}

pub(crate) const LAG_UI: &str = "lag-ui";
const SHARE: &str = "share-consumer";
const RELAY: &str = "resilient-consumer";

pub(crate) const PRODUCER_SERVICE: Service = service!(producer, PRODUCER);
pub(crate) const MOCK_SERVICE: Service = service!(mock_service, MOCK);
pub(crate) static SERVICES: &[Service] = lessons::with_lessons!(services);

pub(crate) static STACK: Stack = Stack {
    producer: &PRODUCER_SERVICE,
    mock: &MOCK_SERVICE,
    declares: |variable| SERVICES.iter().any(|service| service.declares(variable)),
    progress_topic: consumer_resilient::default_progress_topic,
};

pub(crate) fn find(name: &str) -> Result<&'static Service, String> {
    let wanted = clean(name).to_lowercase().replace('_', "-");
    let is_wanted = |it: &&Service| wanted == it.name || wanted == it.library.replace('_', "-");
    SERVICES.iter().find(is_wanted).ok_or_else(|| {
        let nearest = nearest(&wanted, SERVICES.iter().map(|it| it.name)).unwrap_or_default();
        format!("there is no service {name:?}; the nearest is {nearest}")
    })
}

impl Service {
    pub(crate) fn variables(&self) -> impl Iterator<Item = &'static str> + use<> {
        let declared = self.defaults.iter().copied().flatten();
        (declared.map(|(name, _)| *name)).chain(["RUST_LOG", "LOG_FORMAT"])
    }

    /// Its own variables, for a Kafka client the librdkafka properties, and for the relay any header.
    pub(crate) fn takes(&self, variable: &str) -> bool {
        self.declares(variable)
            || (self.declares("KAFKA_BOOTSTRAP_SERVER") && cluster::is_property_variable(variable))
            || (self.declares("SERVICE_HEADER_AUTHORIZATION") && is_header_variable(variable))
    }

    /// The group that this consumer joins with these variables.
    pub(crate) fn group(&self, variables: &Variables) -> Result<String, BadSetting> {
        let env = self.env(variables);
        match (env.effective().get("KAFKA_GROUP_ID"), self.profile) {
            (None, Some(default_group)) => default_group(&env).map(String::from),
            (group, _) => Ok(clean(group.unwrap_or(&"")).to_owned()),
        }
    }
}

impl Runnable for Service {
    fn name(&self) -> &'static str {
        self.name
    }

    fn declares(&self, variable: &str) -> bool {
        self.variables().any(|name| name == variable)
    }

    fn check_takes(&self, variable: &str) -> Result<(), String> {
        if self.takes(variable) {
            return Ok(());
        }
        let property = Some(cluster::nearest_variable(variable)).filter(|name| self.takes(name));
        let nearest = nearest(variable, self.variables().chain(property)).unwrap_or_default();
        Err(format!(
            "{} has no variable {variable}; the nearest is {nearest}",
            self.name
        ))
    }

    fn demo_variables(&self) -> Variables {
        match self.name {
            // Its own defaults are production's.
            RELAY => variables([
                ("KAFKA_COMMIT_INTERVAL_MS", "10000"),
                ("RETRY_BACKOFF_MAX_MS", "2000"),
            ]),
            _ => Variables::new(),
        }
    }

    fn env(&self, variables: &Variables) -> Env {
        Env::new(self.defaults, variables.clone())
    }

    fn retry_topics(&self, variables: &Variables) -> Result<Vec<String>, BadSetting> {
        if !self.declares("RETRY_DELAYS_MS") {
            return Ok(Vec::new());
        }
        let tiers = consumer_retry_topics::Tiers::read(&self.env(variables))?;
        Ok(tiers.retry_topics().map(String::from).collect())
    }

    fn lesson(&self) -> String {
        self.library.replace("consumer_", "").replace('_', "-")
    }

    fn needs_real_kafka(&self) -> Option<&'static str> {
        (self.name == SHARE).then_some(NO_SHARE_GROUPS)
    }

    fn remove_group_settings(&self, config: &ClientConfig, group: &str) -> Result<(), String> {
        if self.name != SHARE {
            return Ok(());
        }
        let defaults = consumer_share::GROUP_SETTINGS.map(|setting| (setting, None));
        consumer_share::set_group_config(config, group, &defaults).map_err(|(_, why)| why)
    }
}

#[cfg(test)]
mod tests {
    use lessons::LESSONS;

    use super::*;

    /// What a stack sets so that the lessons under a profile make real calls.
    fn for_real_calls(service: &Service) -> Variables {
        let lesson = |service: &Service| crate::real_calls::of(service, &Variables::new());
        let mut reliable = Vec::new();
        for listed in LESSONS {
            if let Some(lesson) = lesson(find(listed.service).unwrap()) {
                reliable.extend(listed.groups().map(|it| format!("{it}{}", lesson.latency)));
            }
        }
        let own = lesson(service).into_iter().flat_map(|it| it.variables);
        match service.name {
            MOCK => variables([("RELIABLE_GROUPS", &reliable.join(","))]),
            _ => own
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
        }
    }

    /// They name another host, port, folder or file in a container.
    const PLACES: [&str; 9] = [
        "COMPOSE_PORTS",
        "WRITERS_FILE",
        "COMPOSE_FILES",
        "KAFKA_BOOTSTRAP_SERVER",
        "KAFKA_EXTERNAL_SERVICE_URL",
        "MOCK_SERVICE_URL",
        "LISTEN_ADDR",
        "LEDGER_DIR",
        "KAFKA_OFFSET_STORE_PATH",
    ];

    fn compose_variables(file: &'static str, service: &str) -> Vec<(&'static str, &'static str)> {
        let block = file
            .lines()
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
    fn every_lesson_is_listed_with_its_groups_and_has_a_scenario() {
        let scenarios = crate::catalog::scenarios().unwrap();
        for lesson in LESSONS {
            let name = lesson.service;
            let group = find(name).unwrap().group(&Variables::new()).unwrap();
            assert!(lesson.groups().any(|it| it == group), "{group}");
            assert!(
                scenarios
                    .iter()
                    .any(|it| it.services().unwrap().consumer.name() == name),
                "{name}"
            );
        }
        for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).unwrap() {
            let folder = entry.unwrap().file_name().into_string().unwrap();
            assert!(
                !folder.starts_with("consumer-") || find(&folder).is_ok(),
                "{folder} is not in lab/lessons"
            );
        }
    }

    #[test]
    fn compose_makes_the_change_that_each_lessons_card_suggests() {
        let file = include_str!("../../docker-compose.try.yml");
        for experiment in LESSONS.iter().map(|it| it.experiment().unwrap()) {
            assert_eq!(
                compose_variables(file, experiment.service),
                experiment.variables
            );
            let service = find(experiment.service).unwrap();
            assert!(experiment.variables.iter().all(|it| service.declares(it.0)));
        }
    }

    #[test]
    fn compose_gives_every_service_the_values_that_up_does() {
        for service in SERVICES {
            let in_compose =
                compose_variables(include_str!("../../docker-compose.yml"), service.name);
            assert!(
                in_compose.len() >= 3,
                "{} has no environment map",
                service.name
            );
            let mut in_a_stack = for_real_calls(service);
            in_a_stack.extend(service.demo_variables());
            let is_in_compose = |name: &String| in_compose.iter().any(|it| it.0 == name.as_str());
            assert!(in_a_stack.keys().all(is_in_compose), "{in_a_stack:?}");
            let defaults = service.env(&in_a_stack);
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
