//! The `[services.NAME]` tables of a scenario file.

use std::collections::BTreeMap;

use common::settings::{Scalar, clean, line_without_secret};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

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
    match MANAGED.contains(&variable) {
        true => Err(format!(
            "{variable} cannot be set: each run sets it for itself"
        )),
        false => Ok(()),
    }
}

/// The one consumer that all members run, and each service's variables.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Tables")]
pub(crate) struct Services {
    pub(crate) consumer: &'static Service,
    pub(crate) consumer_variables: Variables,
    pub(crate) producer: Variables,
    pub(crate) mock: Variables,
}

type Tables = BTreeMap<String, BTreeMap<String, Scalar>>;

impl TryFrom<Tables> for Services {
    type Error = String;

    fn try_from(tables: Tables) -> Result<Self, String> {
        let (mut consumer, mut producer, mut mock) = (None, Variables::new(), Variables::new());
        for (name, table) in tables {
            let service = services::find(&name)?;
            let variables = table.into_iter().map(|(name, it)| (name, it.0)).collect();
            match service.name {
                PRODUCER => producer = variables,
                MOCK => mock = variables,
                _ if service.is_consumer() && consumer.is_none() => {
                    consumer = Some((service, variables))
                }
                name => Err(format!(
                    "{name} has no place here: a scenario runs the producer, mock-service and one consumer"
                ))?,
            }
        }
        let (consumer, consumer_variables) =
            consumer.ok_or("no consumer: add one, such as [services.no-retry-consumer]")?;
        Ok(Self {
            consumer,
            consumer_variables,
            producer,
            mock,
        })
    }
}

/// Checks each name while its line is still known, and turns `NAME: value` or `NAME=value` lines
/// pasted from Compose into a table.
pub(super) fn normalise(services: &mut Spanned<DeValue<'_>>) -> Result<(), Spanned<String>> {
    let DeValue::Table(tables) = services.get_mut() else {
        let why = "expected a table for each service, such as [services.no-retry-consumer]";
        return Err(Spanned::new(services.span(), why.into()));
    };
    for (name, table) in tables.iter_mut() {
        let service =
            services::find(name.get_ref()).map_err(|why| Spanned::new(name.span(), why))?;
        let (span, mut pairs) = (table.span(), Vec::new());
        match table.get_mut() {
            DeValue::Table(table) => pairs.extend(std::mem::take(table)),
            DeValue::String(text) => {
                let lines = text.lines().map(str::trim);
                for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
                    let wrong = || {
                        let line = line_without_secret(line);
                        Spanned::new(span.clone(), format!("{line:?} is not NAME: value"))
                    };
                    let pair = line.trim_start_matches("- ").split_once([':', '=']);
                    let (name, value) = pair.ok_or_else(wrong)?;
                    let name = Spanned::new(span.clone(), name.to_owned().into());
                    let value = DeValue::String(clean(value).to_owned().into());
                    pairs.push((name, Spanned::new(span.clone(), value)));
                }
            }
            _ => return Err(Spanned::new(span, "expected a table of variables".into())),
        }
        let mut checked = DeTable::new();
        for (key, value) in pairs {
            let name = key.get_ref().trim().to_uppercase();
            let wrong = |why| Spanned::new(key.span(), why);
            service.check_takes(&name).map_err(wrong)?;
            check_not_managed(&name).map_err(wrong)?;
            if checked
                .insert(Spanned::new(key.span(), name.clone().into()), value)
                .is_some()
            {
                return Err(wrong(format!("{name} stands twice")));
            }
        }
        *table.get_mut() = DeValue::Table(checked);
    }
    Ok(())
}
