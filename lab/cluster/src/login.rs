//! The broker's address and the login. What cannot work is refused, with what to write instead.

use std::fs::File;
use std::num::NonZeroU16;

use rdkafka::ClientConfig;
use rdkafka::producer::BaseProducer;
use tracing::warn;

use crate::properties::{BAD_CONFIG, NO_TLS, set_default, variable_for};
use crate::{ClientLog, oauthbearer};
use settings::{BadSetting, Env, clean};

const MECHANISMS: &str = "PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER";
const CREDENTIALS: &str = "KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD";
const PROTOCOLS: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

/// The first of a property's variables that is set, and its value in upper case.
fn choice(env: &Env, variables: &[&'static str]) -> Option<(&'static str, String)> {
    let given = env.effective();
    (variables.iter()).find_map(|&name| Some((name, clean(given.get(name)?).to_uppercase())))
}

fn mechanism(env: &Env) -> Option<(&'static str, String)> {
    choice(env, &["KAFKA_SASL_MECHANISM", "KAFKA_SASL_MECHANISMS"])
}

fn protocol(env: &Env) -> String {
    choice(env, &["KAFKA_SECURITY_PROTOCOL"]).map_or("PLAINTEXT".to_owned(), |(_, name)| name)
}

pub(crate) fn check_servers(env: &Env, variable: &str, servers: &str) -> Result<(), BadSetting> {
    let refuse = |reason: &str| Err(env.refuse(variable, reason));
    if servers.contains('@') {
        return refuse(&format!(
            "expected HOST:PORT with no login in it: that goes in {CREDENTIALS}"
        ));
    }
    if servers.starts_with("Endpoint=") {
        return refuse(
            "expected NAMESPACE.servicebus.windows.net:9093: the connection string goes in KAFKA_SASL_PASSWORD",
        );
    }
    for server in servers.split(',').map(str::trim) {
        let (scheme, address) = match server.split_once("://") {
            Some((scheme, address)) => (scheme, address.trim_end_matches('/')),
            None => ("", server),
        };
        let scheme = scheme.to_uppercase();
        // Past an IPv6 address, which has colons of its own.
        let (_, rest) = address.rsplit_once(']').unwrap_or(("", address));
        let port = rest.split_once(':').map(|(_, port)| port);
        let is_usable = (scheme.is_empty() || PROTOCOLS.contains(&&*scheme))
            && (address.chars()).all(|it| it.is_alphanumeric() || "-._:[]%".contains(it))
            && port.is_none_or(|port| port.parse::<NonZeroU16>().is_ok());
        if !is_usable {
            return refuse("expected HOST:PORT, or several with commas between");
        }
        // librdkafka would skip this broker.
        if !scheme.is_empty() && scheme != protocol(env) {
            return refuse(&format!("this needs KAFKA_SECURITY_PROTOCOL={scheme}"));
        }
    }
    Ok(())
}

/// For the ways to log in that no build has. librdkafka's own refusals would blame TLS or a value.
pub(crate) fn check_supported(env: &Env) -> Result<(), BadSetting> {
    if let Some((variable, name)) = mechanism(env).filter(|_| protocol(env).starts_with("SASL")) {
        let refusal = match name.as_str() {
            "PLAIN" | "SCRAM-SHA-256" | "SCRAM-SHA-512" | "OAUTHBEARER" => None,
            "AWS_MSK_IAM" => Some(format!(
                "that is the Java client's name for it: write OAUTHBEARER, and set {}",
                oauthbearer::MSK_REGION
            )),
            "GSSAPI" => Some(format!("this program has no Kerberos: use {MECHANISMS}")),
            _ => Some(format!("expected {MECHANISMS}")),
        };
        refusal.map_or(Ok(()), |reason| Err(env.refuse(variable, reason)))?;
    }
    for (variable, reason) in [
        (
            "KAFKA_SASL_JAAS_CONFIG",
            format!("only the Java client reads it: unset it, and put its two values in {CREDENTIALS}"),
        ),
        (
            "KAFKA_SSL_TRUSTSTORE_LOCATION",
            "only the Java client reads it: unset it, and name a private CA's PEM file in KAFKA_SSL_CA_LOCATION"
                .to_owned(),
        ),
    ] {
        if env.is_given(variable) {
            return Err(env.refuse(variable, reason));
        }
    }
    Ok(())
}

/// Checks that the login is whole and that its files can be read, and finds the system's CAs.
pub(crate) fn complete(env: &Env, config: &mut ClientConfig) -> Result<(), BadSetting> {
    let protocol = protocol(env);
    if protocol.starts_with("SASL") {
        check_sasl(env, &protocol)?;
    } else if env.is_given("KAFKA_SASL_USERNAME") {
        warn!(
            event = "ignored_variable",
            "KAFKA_SASL_USERNAME is ignored: a login needs KAFKA_SECURITY_PROTOCOL=SASL_SSL or SASL_PLAINTEXT, and KAFKA_SASL_MECHANISM"
        );
    }
    let mut given = env.effective().into_keys();
    if let Some(variable) =
        given.find(|it| oauthbearer::is_own_variable(it) && !oauthbearer::uses_tokens(config))
    {
        warn!(
            event = "ignored_variable",
            "{variable} is ignored: it needs KAFKA_SECURITY_PROTOCOL=SASL_SSL or SASL_PLAINTEXT, and KAFKA_SASL_MECHANISM=OAUTHBEARER"
        );
    }
    if !protocol.ends_with("SSL") {
        return Ok(());
    }
    // An OpenSSL that is linked in looks only in the folder that it was built for. The first two
    // are OpenSSL's own variables, which `probe` would override.
    let names_cas = ["SSL_CERT_FILE", "SSL_CERT_DIR", "KAFKA_SSL_CA_PEM"];
    if !names_cas.iter().any(|variable| env.is_given(variable)) {
        set_default(config, "ssl.ca.location", "probe");
    }
    check_certificates(env, config)
}

fn check_sasl(env: &Env, protocol: &str) -> Result<(), BadSetting> {
    let Some((variable, name)) = mechanism(env) else {
        return Err(BadSetting(format!(
            "KAFKA_SASL_MECHANISM must be set under KAFKA_SECURITY_PROTOCOL={protocol}: expected {MECHANISMS}"
        )));
    };
    if name != "PLAIN" && !cfg!(feature = "tls") {
        return Err(env.refuse(variable, format!("it needs OpenSSL, and {NO_TLS}")));
    }
    let given = env.effective();
    let reason = match ["KAFKA_SASL_USERNAME", "KAFKA_SASL_PASSWORD"].map(|it| given.get(it)) {
        _ if name == "OAUTHBEARER" => return oauthbearer::set_up(env),
        [Some(_), Some(_)] => return Ok(()),
        [None, Some(password)] if password.starts_with("Endpoint=") => {
            "KAFKA_SASL_USERNAME is empty: write '$ConnectionString' in a shell, and $$ConnectionString in a Compose file"
                .to_owned()
        }
        _ => format!("it needs both {CREDENTIALS}"),
    };
    Err(env.refuse(variable, reason))
}

/// A client reads the files when it is created. This one has no broker to connect to.
fn check_certificates(env: &Env, config: &ClientConfig) -> Result<(), BadSetting> {
    let mut trial = ClientConfig::new();
    trial.set("security.protocol", "ssl");
    let mut properties = Vec::from_iter(config.config_map().into_keys());
    properties.retain(|property| property.starts_with("ssl."));
    for &property in &properties {
        let value = config.get(property).unwrap_or_default();
        let is_path =
            property.ends_with(".location") && value != "probe" && !property.contains("engine");
        // OpenSSL would say no more than "system lib".
        if is_path && let Err(error) = File::open(value) {
            let reason = format!("expected the path of a file, with no quotes: {error}");
            return Err(env.refuse(&variable_for(property), reason));
        }
        trial.set(property, value);
    }
    let created = trial.create_with_context::<_, BaseProducer<_>>(ClientLog::silent());
    let Err(reason) = created.map(drop).map_err(|error| error.to_string()) else {
        return Ok(());
    };
    if reason.contains("PKCS#12") {
        let advice =
            "expected a PKCS#12 file that KAFKA_SSL_KEYSTORE_PASSWORD opens, not a JKS one";
        return Err(env.refuse("KAFKA_SSL_KEYSTORE_LOCATION", format!("{advice}: {reason}")));
    }
    Err(match properties.iter().find(|it| reason.contains(**it)) {
        Some(property) => env.refuse(&variable_for(property), reason),
        None => BadSetting(format!("{BAD_CONFIG}: {reason}")),
    })
}

#[cfg(test)]
mod tests {
    use crate::{DEFAULTS, client_config};
    use settings::Env;

    /// Takes lines of client properties. No client gets the address, so nothing is connected to.
    fn pasted(properties: &str) -> Result<rdkafka::ClientConfig, String> {
        let lines = properties
            .lines()
            .filter_map(|it| it.trim().split_once('='));
        let variables = lines.map(|(name, value)| (super::variable_for(name), value));
        client_config(&Env::new(&[DEFAULTS], variables)).map_err(|error| error.to_string())
    }

    #[track_caller]
    fn assert_refused(properties: &str, words: &[&str]) {
        let error = pasted(properties).expect_err("it was accepted");
        assert!(words.iter().all(|it| error.contains(it)), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }

    #[test]
    fn an_address_with_more_than_hosts_and_ports_is_refused_and_its_secret_is_not_shown() {
        for (servers, advice) in [
            (
                "SASL_PLAINTEXT://app:hunter2@localhost:9092",
                "SASL_PASSWORD",
            ),
            ("localhost:1,app:hunter2@localhost:2", "SASL_PASSWORD"),
            ("app:hunter2://x?y@localhost", "SASL_PASSWORD"),
            ("app:hunter2 #1@localhost", "HOST:PORT"),
            ("Endpoint=sb://localhost/;SharedAccessKey=hunter2", ":9093"),
            ("localhost:9092?password=hunter2", "HOST:PORT"),
            ("SASL_SSL://localhost:9092", "SECURITY_PROTOCOL=SASL_SSL"),
            ("https://localhost:443", "HOST:PORT"),
            ("<namespace>.localhost:9093", "HOST:PORT"),
            ("{{ BROKER_ENDPOINT }}", "HOST:PORT"),
        ] {
            for property in ["bootstrap.servers", "metadata.broker.list"] {
                assert_refused(&format!("{property}={servers}"), &[advice]);
            }
        }
        for servers in ["plaintext://localhost:1/", "[::1]:9092, localhost,"] {
            assert!(pasted(&format!("bootstrap.servers={servers}")).is_ok());
        }
    }

    #[test]
    fn a_login_that_cannot_work_names_what_to_write() {
        let both = "KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD";
        for (properties, words) in [
            (
                "sasl.mechanism=PLAIN\nsasl.jaas.config=PlainLoginModule required password='hunter2';",
                &["KAFKA_SASL_JAAS_CONFIG", both][..],
            ),
            (
                "sasl.username=app\nsasl.password=hunter2",
                &["KAFKA_SASL_MECHANISM must be set"],
            ),
            ("sasl.mechanisms=plain\nsasl.username=app", &[both]),
            (
                "sasl_mechanism=PLAIN\nsasl_plain_username=app\nsasl_plain_password=hunter2",
                &[both],
            ),
            (
                "sasl_mechanism=<SCRAM-SHA-256 or SCRAM-SHA-512>",
                &["KAFKA_SASL_MECHANISM", "expected PLAIN"],
            ),
            (
                "sasl.mechanism=PLAIN\nsasl.username=\nsasl.password=Endpoint=sb://x/;Key=hunter2",
                &["$$ConnectionString"],
            ),
            (
                "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.method=oidc",
                &[
                    "KAFKA_SASL_MECHANISM",
                    if cfg!(feature = "tls") {
                        "one source of tokens"
                    } else {
                        "no TLS"
                    },
                ],
            ),
            (
                "sasl.mechanism=AWS_MSK_IAM\nsasl.jaas.config=IAMLoginModule required;",
                &["KAFKA_SASL_MECHANISM", "KAFKA_SASL_OAUTHBEARER_MSK_REGION"],
            ),
            #[cfg(all(feature = "tls", not(feature = "msk-iam")))]
            (
                "sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.msk.region=eu-west-1",
                &["KAFKA_SASL_OAUTHBEARER_MSK_REGION", "feature `msk-iam`"],
            ),
            ("sasl.mechanism=GSSAPI", &["no Kerberos"]),
            ("sasl.mechanism=SCRAM", &["expected PLAIN, SCRAM-SHA-256"]),
            (
                "ssl.truststore.location=ca.jks\nssl.truststore.password=hunter2",
                &["KAFKA_SSL_TRUSTSTORE_LOCATION", "KAFKA_SSL_CA_LOCATION"],
            ),
        ] {
            let properties = format!("security.protocol=SASL_PLAINTEXT\n{properties}");
            assert_refused(&properties, words);
        }
    }

    #[test]
    #[cfg(feature = "tls")]
    fn the_systems_cas_are_the_default_and_a_file_that_cannot_be_read_is_named() {
        let config = pasted("security.protocol=SSL").unwrap();
        assert_eq!(config.get("ssl.ca.location"), Some("probe"));
        let variables = [("KAFKA_SECURITY_PROTOCOL", "ssl"), ("SSL_CERT_FILE", "x")];
        let config = client_config(&Env::new(&[DEFAULTS], variables)).unwrap();
        assert_eq!(config.get("ssl.ca.location"), None);
        for file in ["ca", "certificate", "key", "keystore"] {
            let property = format!("ssl.{file}.location");
            assert_refused(
                &format!("security.protocol=SSL\nssl.keystore.password=hunter2\n{property}=absent"),
                &[
                    &format!("{}=", super::variable_for(&property)),
                    "No such file",
                ],
            );
        }
    }
}
