//! A client's configuration, from the `KAFKA_` variables.

use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use serde::Deserialize;
use settings::{BadSetting, Env, Name, is_secret, without_secret};
use tracing::{info, warn};

use crate::properties::{OWN, accepted_value, property_for, variable_for, why_unknown};
use crate::{login, oauthbearer};

/// For every service that talks to the broker.
pub const DEFAULTS: &[(&str, &str)] = &[
    ("KAFKA_BOOTSTRAP_SERVER", "127.0.0.1:29092"),
    ("KAFKA_TOPIC", "sample-retry"),
];

#[derive(Deserialize)]
struct Variables {
    kafka_bootstrap_server: Name,
}

/// The broker's address, and every other `KAFKA_` variable that names a librdkafka property.
pub fn client_config(env: &Env) -> Result<ClientConfig, BadSetting> {
    let servers = env.read::<Variables>()?.kafka_bootstrap_server.0;
    login::check_servers(env, "KAFKA_BOOTSTRAP_SERVER", &servers)?;
    if let Some(servers) = env.effective().get("KAFKA_METADATA_BROKER_LIST") {
        login::check_servers(env, "KAFKA_METADATA_BROKER_LIST", servers)?;
    }
    login::check_supported(env)?;
    let mut config = ClientConfig::new();
    config
        .set("bootstrap.servers", servers)
        .set_log_level(RDKafkaLogLevel::Info);
    let mut shown = Vec::new();
    for (variable, value) in env.effective() {
        if !variable.starts_with("KAFKA_") {
            // A client.properties file was given as a file of variables.
            if variable.contains('.') && property_for(&variable_for(variable)).is_some() {
                warn!(
                    event = "ignored_variable",
                    "{variable} is ignored: write {}",
                    variable_for(variable)
                );
            }
            continue;
        }
        if oauthbearer::is_own_variable(variable) {
            continue;
        }
        if OWN.contains(&variable) {
            if !env.declares(variable) {
                warn!(
                    event = "ignored_variable",
                    "{variable} is ignored: this service has no use for it"
                );
            }
            continue;
        }
        let Some(property) = property_for(variable) else {
            let why = why_unknown(variable);
            warn!(event = "unknown_variable", "{variable} is ignored: {why}");
            continue;
        };
        match accepted_value(&property, value, is_secret(variable)) {
            Ok(value) => {
                shown.push(format!("{property}={}", without_secret(variable, &value)));
                config.set(property, value);
            }
            // The broker's own scripts take KAFKA_DEBUG=true, and other tools KAFKA_LOG_LEVEL=INFO.
            Err(reason) if matches!(property.as_str(), "debug" | "log_level") => {
                warn!(
                    event = "ignored_variable",
                    "{variable} is ignored, as it seems meant for another program: {reason}"
                );
            }
            Err(reason) => return Err(env.refuse(variable, reason)),
        }
    }
    login::complete(env, &mut config)?;
    // The crate overrides the property with a level of its own.
    if config.get("debug").is_some() || config.get("log_level") == Some("7") {
        config.set_log_level(RDKafkaLogLevel::Debug);
    }
    if !shown.is_empty() {
        info!(
            event = "properties",
            "passed on to librdkafka: {}",
            shown.join(" ")
        );
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed_on(variable: &str, value: &str, property: &str) -> Result<Option<String>, String> {
        let config = client_config(&Env::new(&[DEFAULTS], [(variable, value)]));
        config
            .map(|config| config.get(property).map(String::from))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn numbers_booleans_and_choices_are_cleaned_and_the_rest_keeps_every_byte() {
        for (variable, given, property, expected) in [
            (
                "KAFKA_SESSION_TIMEOUT_MS",
                "6s",
                "session.timeout.ms",
                "6000",
            ),
            (
                "KAFKA_FETCH_MIN_BYTES",
                "\"010\"\r",
                "fetch.min.bytes",
                "10",
            ),
            ("KAFKA_CHECK_CRCS", "Yes", "check.crcs", "true"),
            ("KAFKA_ACKS", "ALL", "acks", "all"),
            (
                "KAFKA_GROUP_PROTOCOL",
                "'Consumer'\r",
                "group.protocol",
                "consumer",
            ),
            ("KAFKA_LOG_LEVEL", "7", "log_level", "7"),
            ("KAFKA_CLIENT_ID", "\"My Id\" ", "client.id", "\"My Id\" "),
            (
                "KAFKA_SASL_PASSWORD",
                "'p #W' \r",
                "sasl.password",
                "'p #W' \r",
            ),
        ] {
            assert_eq!(
                passed_on(variable, given, property),
                Ok(Some(expected.to_owned())),
                "{variable}"
            );
        }
    }

    #[test]
    fn what_is_meant_for_another_program_is_ignored() {
        assert_eq!(
            passed_on("KAFKA_PORT", "tcp://kafka:9092", "port"),
            Ok(None)
        );
        assert_eq!(passed_on("KAFKA_DEBUG", "true", "debug"), Ok(None));
    }

    #[test]
    fn a_bad_value_is_refused_with_its_variable() {
        let error = passed_on("KAFKA_FETCH_MAX_BYTES", "10MB", "").unwrap_err();
        assert_eq!(
            error,
            "KAFKA_FETCH_MAX_BYTES=\"10MB\": expected a whole number"
        );
        assert!(
            passed_on("KAFKA_GROUP_PROTOCOL", "new", "")
                .unwrap_err()
                .ends_with("classic or consumer")
        );
        assert!(
            passed_on("KAFKA_BOOTSTRAP_SERVER", "kafka:90x2", "")
                .unwrap_err()
                .contains("HOST:PORT")
        );
    }
}
