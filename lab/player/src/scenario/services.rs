//! The `[services.NAME]` tables of a scenario file.

use serde::Deserialize;
use settings::{Scalar, clean, line_without_secret};
use toml::Spanned;
use toml::de::{DeValue, ValueDeserializer};

use crate::stack::{FindService, MOCK, PRODUCER, Runnable, Variables};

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

pub fn check_not_managed(variable: &str) -> Result<(), String> {
    match MANAGED.contains(&variable) {
        true => Err(format!(
            "{variable} cannot be set: each run sets it for itself"
        )),
        false => Ok(()),
    }
}

pub(super) const NO_CONSUMER: &str = "no consumer: add one, such as [services.no-retry-consumer]";

/// The one consumer that all members run, and each service's variables.
#[derive(Debug, Clone)]
pub struct Services {
    pub consumer: &'static dyn Runnable,
    pub consumer_variables: Variables,
    pub producer: Variables,
    pub mock: Variables,
}

impl Services {
    pub(super) fn read(
        services: &Spanned<DeValue<'_>>,
        find: FindService,
    ) -> Result<Self, Spanned<String>> {
        let DeValue::Table(tables) = services.get_ref() else {
            let why = "expected a table for each service, such as [services.no-retry-consumer]";
            return Err(Spanned::new(services.span(), why.into()));
        };
        let (mut consumer, mut producer, mut mock) = (None, Variables::new(), Variables::new());
        for (name, table) in tables {
            let wrong = |why| Spanned::new(name.span(), why);
            let service = find(name.get_ref()).map_err(wrong)?;
            let variables = variables_of(service, table)?;
            match service.name() {
                PRODUCER => producer = variables,
                MOCK => mock = variables,
                _ if service.is_consumer() && consumer.is_none() => {
                    consumer = Some((service, variables))
                }
                name => Err(wrong(format!(
                    "{name} has no place here: a scenario runs the producer, mock-service and one consumer"
                )))?,
            }
        }
        let (consumer, consumer_variables) =
            consumer.ok_or_else(|| Spanned::new(services.span(), NO_CONSUMER.to_owned()))?;
        Ok(Self {
            consumer,
            consumer_variables,
            producer,
            mock,
        })
    }
}

/// From a table, or from `NAME: value` or `NAME=value` lines that are pasted from Compose.
fn variables_of(
    service: &dyn Runnable,
    table: &Spanned<DeValue<'_>>,
) -> Result<Variables, Spanned<String>> {
    let mut variables = Variables::new();
    let mut add = |name: &str, value: String| {
        let name = name.trim().to_uppercase();
        service.check_takes(&name)?;
        check_not_managed(&name)?;
        match variables.insert(name.clone(), value) {
            Some(_) => Err(format!("{name} stands twice")),
            None => Ok(()),
        }
    };
    let wrong = |why| Spanned::new(table.span(), why);
    match table.get_ref() {
        DeValue::Table(pairs) => {
            for (name, value) in pairs {
                let value = Scalar::deserialize(ValueDeserializer::from(value.clone()));
                let value = value.map_err(|error| error.message().to_owned());
                (value.and_then(|Scalar(value)| add(name.get_ref(), value)))
                    .map_err(|why| Spanned::new(name.span(), why))?;
            }
        }
        DeValue::String(text) => {
            let lines = text.lines().map(str::trim);
            for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
                let pair = line.trim_start_matches("- ").split_once([':', '=']);
                let (name, value) = pair.ok_or_else(|| {
                    wrong(format!(
                        "{:?} is not NAME: value",
                        line_without_secret(line)
                    ))
                })?;
                add(name, clean(value).to_owned()).map_err(wrong)?;
            }
        }
        _ => return Err(wrong("expected a table of variables".into())),
    }
    Ok(variables)
}
