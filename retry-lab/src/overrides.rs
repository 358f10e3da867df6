//! `--set [SERVICE.]VARIABLE=VALUE`

use std::str::FromStr;

use anyhow::{Result, bail};
use common::settings::nearest;
use player::scenario::Services;
use player::{Runnable, Variables};

use crate::services::{self, MOCK_SERVICE, PRODUCER_SERVICE, SERVICES, Service};

#[derive(Debug, Clone)]
pub(crate) struct Override {
    service: Option<&'static Service>,
    pub(crate) variable: String,
    value: String,
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text
            .split_once('=')
            .ok_or("expected SERVICE.VARIABLE=VALUE or VARIABLE=VALUE")?;
        let as_property = format!("KAFKA_{}", name.trim().to_uppercase().replace('.', "_"));
        if name.contains('.') && cluster::nearest_variable(&as_property) == as_property {
            return Err(format!("the variable for that property is {as_property}"));
        }
        let (service, variable) = match name.split_once('.') {
            Some((service, variable)) => (Some(services::find(service)?), variable),
            None => (None, name),
        };
        let variable = variable.trim().to_uppercase();
        if variable.starts_with("KAFKA_BOOTSTRAP_SERVER") {
            return Err(
                "all services share one broker: name it with --bootstrap-server".to_owned(),
            );
        }
        match service {
            Some(service) => service.check_takes(&variable)?,
            None if SERVICES.iter().any(|service| service.takes(&variable)) => {}
            None => {
                let known = SERVICES.iter().flat_map(Service::variables);
                let property = cluster::nearest_variable(&variable);
                let nearest = nearest(&variable, known.chain([property])).unwrap_or_default();
                return Err(format!(
                    "no service has a variable {variable}; the nearest is {nearest}"
                ));
            }
        }
        Ok(Self {
            service,
            variable,
            value: value.to_owned(),
        })
    }
}

impl Override {
    /// With no service named: each that has the variable, and for a librdkafka property each consumer.
    fn applies_to(&self, service: &dyn Runnable) -> bool {
        match self.service {
            Some(named) => named.name == service.name(),
            None => {
                service.declares(&self.variable)
                    || (service.is_consumer() && service.check_takes(&self.variable).is_ok())
            }
        }
    }
}

/// The last one for a variable wins.
pub(crate) fn apply(overrides: &[Override], service: &dyn Runnable, variables: &mut Variables) {
    let applying = overrides.iter().filter(|set| set.applies_to(service));
    variables.extend(applying.map(|set| (set.variable.clone(), set.value.clone())));
}

pub(crate) fn apply_to_scenario(overrides: &[Override], services: &mut Services) {
    apply(
        overrides,
        services.consumer,
        &mut services.consumer_variables,
    );
    apply(overrides, &PRODUCER_SERVICE, &mut services.producer);
    apply(overrides, &MOCK_SERVICE, &mut services.mock);
}

/// An override that changes nothing is a mistake, and would pass for an experiment.
pub(crate) fn check_all_apply(overrides: &[Override], running: &[&dyn Runnable]) -> Result<()> {
    let is_idle = |set: &&Override| !running.iter().any(|&service| set.applies_to(service));
    let Some(Override {
        service, variable, ..
    }) = overrides.iter().find(is_idle)
    else {
        return Ok(());
    };
    match service.map(|service| service.name) {
        Some(service) => bail!("--set {service}.{variable}: that service does not run here"),
        None => bail!("--set {variable}: none of the services that run here has that variable"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_variable_reaches_the_services_that_have_it() {
        let overrides = [
            "kafka_group_protocol=consumer",
            "KEY_COUNT=1",
            "producer.KEY_COUNT=a=b",
        ]
        .map(|text| text.parse().unwrap());
        let applied = ["producer", "consumer-limited", "mock-service"].map(|name| {
            let mut variables = Variables::new();
            apply(&overrides, services::find(name).unwrap(), &mut variables);
            format!("{variables:?}")
        });
        assert_eq!(
            applied,
            [
                r#"{"KEY_COUNT": "a=b"}"#,
                r#"{"KAFKA_GROUP_PROTOCOL": "consumer"}"#,
                "{}"
            ]
        );
    }

    #[test]
    fn a_misspelling_gets_the_nearest_name() {
        let error = |text: &str| text.parse::<Override>().unwrap_err();
        assert!(error("mock.LATENCY_MS=1").ends_with("the nearest is mock-service"));
        assert!(error("mock-service.LATENCY=1").ends_with("the nearest is LATENCY_MS"));
        assert!(
            error("KAFKA_SESION_TIMEOUT_MS=1").ends_with("the nearest is KAFKA_SESSION_TIMEOUT_MS")
        );
    }
}
