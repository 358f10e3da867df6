//! `KAFKA_A_B` as the librdkafka property `a.b`.

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use settings::{Flag, Millis, clean, nearest};

/// The context of an error from creating a client.
pub const BAD_CONFIG: &str = "librdkafka refuses these KAFKA_ settings";
pub(crate) const NO_TLS: &str = "this build has no TLS: build with the cargo feature `tls`";

/// The `KAFKA_` variables that are the stack's own.
pub(crate) const OWN: [&str; 15] = [
    "KAFKA_BOOTSTRAP_SERVER",
    "KAFKA_BOOTSTRAP_SERVERS",
    "KAFKA_COMMIT_INTERVAL_MS",
    "KAFKA_EXTERNAL_PERCENTAGE_FAILURES",
    "KAFKA_EXTERNAL_SERVICE_URL",
    "KAFKA_GROUP_ID",
    "KAFKA_GROUP_IDS",
    "KAFKA_MAX_POLL_INTERVAL_MS",
    "KAFKA_MAX_POLL_RECORDS",
    "KAFKA_NUMBER_RETRY",
    "KAFKA_OFFSET_STORE_PATH",
    "KAFKA_PARTITION",
    "KAFKA_RESET_STRATEGY",
    "KAFKA_SIMULATE_EXTERNAL",
    "KAFKA_TOPIC",
];

/// Suggested for a misspelt name. Every other property is taken too.
const OFTEN_USED: [&str; 22] = [
    "KAFKA_ACKS",
    "KAFKA_AUTO_OFFSET_RESET",
    "KAFKA_CLIENT_ID",
    "KAFKA_COMPRESSION_TYPE",
    "KAFKA_DEBUG",
    "KAFKA_ENABLE_AUTO_COMMIT",
    "KAFKA_ENABLE_AUTO_OFFSET_STORE",
    "KAFKA_FETCH_MAX_BYTES",
    "KAFKA_FETCH_WAIT_MAX_MS",
    "KAFKA_GROUP_INSTANCE_ID",
    "KAFKA_GROUP_PROTOCOL",
    "KAFKA_HEARTBEAT_INTERVAL_MS",
    "KAFKA_ISOLATION_LEVEL",
    "KAFKA_LINGER_MS",
    "KAFKA_OFFSET_STORE_SYNC_INTERVAL_MS",
    "KAFKA_PARTITION_ASSIGNMENT_STRATEGY",
    "KAFKA_SASL_MECHANISM",
    "KAFKA_SASL_PASSWORD",
    "KAFKA_SASL_USERNAME",
    "KAFKA_SECURITY_PROTOCOL",
    "KAFKA_SESSION_TIMEOUT_MS",
    "KAFKA_SSL_CA_LOCATION",
];

/// What other clients and the hosted services' examples call our variables.
const OTHER_NAMES: [(&str, &str); 13] = [
    ("KAFKA_API_KEY", "KAFKA_SASL_USERNAME"),
    ("KAFKA_API_SECRET", "KAFKA_SASL_PASSWORD"),
    ("KAFKA_BROKERS", "KAFKA_BOOTSTRAP_SERVER"),
    ("KAFKA_PASSWORD", "KAFKA_SASL_PASSWORD"),
    ("KAFKA_SASL_ENABLED", "KAFKA_SECURITY_PROTOCOL"),
    ("KAFKA_SASL_PLAIN_PASSWORD", "KAFKA_SASL_PASSWORD"),
    ("KAFKA_SASL_PLAIN_USERNAME", "KAFKA_SASL_USERNAME"),
    ("KAFKA_SERVICE_URI", "KAFKA_BOOTSTRAP_SERVER"),
    ("KAFKA_SSL_CAFILE", "KAFKA_SSL_CA_LOCATION"),
    ("KAFKA_SSL_CERTFILE", "KAFKA_SSL_CERTIFICATE_LOCATION"),
    ("KAFKA_SSL_KEYFILE", "KAFKA_SSL_KEY_LOCATION"),
    ("KAFKA_TLS_ENABLED", "KAFKA_SECURITY_PROTOCOL"),
    ("KAFKA_USERNAME", "KAFKA_SASL_USERNAME"),
];

/// Sets a property unless the user has.
pub fn set_default(config: &mut ClientConfig, property: &str, value: impl ToString) {
    if config.get(property).is_none() {
        config.set(property, value.to_string());
    }
}

/// A login, or what keeps an idle connection alive, which Azure Event Hubs needs.
pub fn is_about_connecting(variable: &str) -> bool {
    let starts = |word| variable.starts_with(&format!("KAFKA_{word}_"));
    [
        "SECURITY",
        "SASL",
        "SSL",
        "ENABLE_SSL",
        "SOCKET_KEEPALIVE",
        "METADATA_MAX_AGE",
    ]
    .into_iter()
    .any(starts)
}

/// Whether a variable is passed on to librdkafka.
pub fn is_property_variable(variable: &str) -> bool {
    !OWN.contains(&variable) && property_for(variable).is_some()
}

/// The `KAFKA_` variable that this one is most like.
pub fn nearest_variable(variable: &str) -> &'static str {
    let ours = OTHER_NAMES.iter().find(|(other, _)| *other == variable);
    (ours.map(|(_, ours)| *ours))
        .or_else(|| nearest(variable, OWN.into_iter().chain(OFTEN_USED)))
        .unwrap_or_default()
}

/// Most of what a Java snippet leaves over is no misspelling, and the nearest name would mislead.
pub(crate) fn why_unknown(variable: &str) -> String {
    let nearest = nearest_variable(variable);
    let is_other_name = OTHER_NAMES.iter().any(|(other, _)| *other == variable);
    if is_other_name || strsim::normalized_damerau_levenshtein(variable, nearest) >= 0.8 {
        format!("no such setting; the nearest is {nearest}")
    } else {
        "neither this service nor librdkafka has such a setting".to_owned()
    }
}

/// The variable that sets a property.
pub fn variable_for(property: &str) -> String {
    format!("KAFKA_{}", property.to_uppercase().replace('.', "_"))
}

pub(crate) fn property_for(variable: &str) -> Option<String> {
    let name = variable.strip_prefix("KAFKA_")?.to_lowercase();
    let property = name.replace('_', ".").replace("log.level", "log_level");
    match try_set(&property, "0") {
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => None,
        _ => Some(property),
    }
}

fn try_set(property: &str, value: &str) -> Result<(), KafkaError> {
    ClientConfig::new()
        .set(property, value)
        .create_native_config()
        .map(drop)
}

/// Cleans numbers, booleans and choices, and leaves any other value as it is.
pub(crate) fn accepted_value(
    property: &str,
    given: &str,
    is_secret: bool,
) -> Result<String, String> {
    if given.contains(char::REPLACEMENT_CHARACTER) {
        return Err("expected UTF-8 text".to_owned());
    }
    // Topic properties can be read only once one of them is set.
    let default = ClientConfig::new()
        .set("partitioner", "random")
        .create_native_config()
        .and_then(|config| config.get(property))
        .unwrap_or_default();
    let word = clean(given).to_lowercase();
    // librdkafka reads the leading digits of a number and drops the rest: 6s would be 6 ms.
    let value = match default.trim_end_matches('\0') {
        "true" | "false" => word.parse::<Flag>()?.0.to_string(),
        number if number.parse::<i64>().is_ok() => match word.replace('_', "").parse::<i64>() {
            Ok(number) => number.to_string(),
            Err(_) if property.ends_with(".ms") => {
                word.parse::<Millis>()?.0.as_millis().to_string()
            }
            Err(_) if property.ends_with("acks") && word == "all" => word,
            Err(_) => return Err("expected a whole number".to_owned()),
        },
        _ if property == "partition.assignment.strategy" => word,
        _ if property.starts_with("sasl.mechanism") => word.to_uppercase(),
        _ if !is_secret && try_set(property, given).is_err() => word,
        _ => given.to_owned(),
    };
    match try_set(property, &value) {
        Ok(()) => Ok(value),
        Err(KafkaError::ClientConfig(_, reason, ..)) if reason.contains("libcurl") => {
            Err("it needs a librdkafka with libcurl: docs/cluster.md has the OAUTHBEARER settings that work".to_owned())
        }
        Err(KafkaError::ClientConfig(_, reason, ..)) if reason.contains("OpenSSL") => {
            Err(NO_TLS.to_owned())
        }
        Err(KafkaError::ClientConfig(_, reason, ..)) if !is_secret => {
            Err(format!("{}{}", reason.trim(), choices(property)))
        }
        Err(_) => Err("librdkafka refuses this value".to_owned()),
    }
}

/// librdkafka's own message does not list them.
fn choices(property: &str) -> &'static str {
    match property {
        "group.protocol" => "; expected classic or consumer",
        "security.protocol" => "; expected plaintext, ssl, sasl_plaintext or sasl_ssl",
        "compression.type" | "compression.codec" => "; expected none, gzip, snappy, lz4 or zstd",
        "isolation.level" => "; expected read_committed or read_uncommitted",
        "auto.offset.reset" => "; expected earliest, latest or error",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_misspelling_or_another_clients_name_gets_a_suggestion() {
        assert!(why_unknown("KAFKA_NUMBER_RETRIES").ends_with("KAFKA_NUMBER_RETRY"));
        assert!(why_unknown("KAFKA_SASL_PLAIN_USERNAME").ends_with("KAFKA_SASL_USERNAME"));
        for java in [
            "SSL_TRUSTSTORE_PASSWORD",
            "SSL_PROTOCOL",
            "SCHEMA_REGISTRY_URL",
        ] {
            assert!(why_unknown(&format!("KAFKA_{java}")).starts_with("neither"));
        }
    }

    #[test]
    fn every_suggestion_exists() {
        assert_eq!(
            OFTEN_USED
                .iter()
                .find(|variable| !is_property_variable(variable)),
            None
        );
        assert_eq!(nearest_variable("KAFKA_API_SECRET"), "KAFKA_SASL_PASSWORD");
        assert_eq!(
            nearest_variable("KAFKA_NUMBER_RETRIES"),
            "KAFKA_NUMBER_RETRY"
        );
    }
}
