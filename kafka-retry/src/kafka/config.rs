//! The client properties that follow from the user's, and the login.

use std::error::Error as StdError;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use crate::Error;
use crate::client::FetchSize;
use crate::policy::Load;
use crate::settings::Group;

/// Properties that the user may override.
///
/// `fetch.wait.max.ms` stays at Kafka's 500, although a resumed partition waits for the fetch that
/// is under way. Before Kafka 3.8 a broker cancels a read from tiered storage after that wait
/// (KIP-1018), so with less an old backlog may never come.
const DEFAULTS: [(&str, &str); 6] = [
    // librdkafka's `latest` would drop whatever was written before the group's first start.
    ("auto.offset.reset", "earliest"),
    // A reader's own prefetch comes on top of our buffer, and has to fit into a quarter of it.
    ("queued.max.messages.kbytes", "2048"),
    ("queued.min.messages", "5000"),
    // So small a queue runs dry if it is refilled only once a second.
    ("fetch.queue.backoff.ms", "1"),
    // New topics and partitions are otherwise found after five minutes.
    ("topic.metadata.refresh.interval.ms", "5000"),
    ("metadata.max.age.ms", "900000"),
];

/// Properties that the promises rest on.
const FIXED: [(&str, &str); 3] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "false"),
];

/// An OpenSSL that is linked in looks for CAs only in the folder that it was built for.
pub(super) fn with_system_cas(user: &ClientConfig) -> ClientConfig {
    let mut config = user.clone();
    let protocol = user.get("security.protocol").unwrap_or_default();
    // OpenSSL reads these two by itself, and `probe` would override them.
    let names_cas = (["SSL_CERT_FILE", "SSL_CERT_DIR"].map(std::env::var_os) != [None, None])
        || ["ssl.ca.location", "ssl.ca.pem"].map(|name| user.get(name)) != [None, None];
    if protocol.to_lowercase().contains("ssl") && !names_cas {
        config.set("ssl.ca.location", "probe");
    }
    config
}

pub(super) fn for_member(user: &ClientConfig, buffer: Load) -> ClientConfig {
    let mut config = with_system_cas(user);
    for (name, value) in DEFAULTS {
        if user.get(name).is_none() {
            config.set(name, value);
        }
    }
    if !has_own_fetch_size(user) {
        set_fetch_bytes(&mut config, FetchSize::least(buffer).bytes);
    }
    // rdkafka takes the level from the `log` crate, and so would drop the warning of an offset
    // reset. What reaches the log is for the `tracing` subscriber to decide.
    config.set_log_level(RDKafkaLogLevel::Debug);
    for (name, value) in FIXED {
        config.set(name, value);
    }
    config
}

fn has_own_fetch_size(user: &ClientConfig) -> bool {
    let sizes = ["fetch.max.bytes", "queued.max.messages.kbytes"];
    sizes.iter().any(|name| user.get(name).is_some())
}

fn set_fetch_bytes(config: &mut ClientConfig, bytes: usize) {
    let bytes = bytes.max(16 << 10).to_string();
    config.set("fetch.max.bytes", &bytes);
    // To a consumer this is only the least `fetch.max.bytes`. Larger records still come.
    config.set("message.max.bytes", bytes);
}

/// It keeps `group.id`, without which librdkafka assigns nothing, but never joins or commits.
pub(super) fn for_reader(member: &ClientConfig) -> ClientConfig {
    let mut config = member.clone();
    config.remove("group.instance.id");
    config.set("enable.partition.eof", "true");
    config
}

pub(super) fn set_fetch_size(config: &mut ClientConfig, size: FetchSize) {
    set_fetch_bytes(config, size.bytes);
    let names = ["max.partition.fetch.bytes", "fetch.message.max.bytes"];
    if names.iter().all(|name| config.get(name).is_none()) {
        config.set(names[0], size.partition_bytes.max(16 << 10).to_string());
    }
}

pub(super) fn for_reader_behind(member: &ClientConfig) -> ClientConfig {
    let mut config = for_reader(member);
    config.set("auto.offset.reset", "earliest");
    // Each seek throws the prefetched records away.
    config.set("queued.max.messages.kbytes", "512");
    config
}

/// Asks librdkafka, which knows the defaults and checks every property on the way.
pub(crate) fn read_group(config: &ClientConfig) -> Result<Group, Error> {
    let id = config.get("group.id").filter(|id| !id.is_empty());
    let id = id.ok_or_else(|| Error::config("group.id is not set"))?;
    let native = config.create_native_config().map_err(config_error)?;
    let servers = native.get("metadata.broker.list").unwrap_or_default();
    if servers.trim_matches(['\0', ' ']).is_empty() {
        return Err(Error::config("bootstrap.servers is not set"));
    }
    // librdkafka would take it for a part of the host's name, and put it in every error.
    if servers.contains(['@', ';', '?']) {
        return Err(Error::config(
            "bootstrap.servers takes only hosts and ports: a login goes in sasl.username and sasl.password",
        ));
    }
    let duration = |name: &str| {
        let millis = native.get(name).map_err(config_error)?;
        let millis = millis
            .trim_end_matches('\0')
            .parse()
            .map(Duration::from_millis);
        millis.map_err(|error| Error::config(format!("{name}: {error}")))
    };
    let reset = config.get("auto.offset.reset").unwrap_or("earliest").trim();
    Ok(Group {
        id: id.to_owned(),
        reset_policy: reset.to_owned(),
        resets_to_latest: ["latest", "largest", "end"]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(reset)),
        has_own_fetch_size: has_own_fetch_size(config),
        max_poll_interval: duration("max.poll.interval.ms")?,
        session_timeout: duration("session.timeout.ms")?,
    })
}

/// What to write instead, by a part of librdkafka's refusal. The first that fits counts.
const ADVICE: [(&str, &str); 6] = [
    ("JAAS", "set sasl.username and sasl.password instead"),
    (
        "mechanism GSSAPI",
        "that is the default, so set sasl.mechanism, or for Kerberos turn on rdkafka's feature `gssapi`",
    ),
    (
        "AWS_MSK_IAM",
        "set sasl.mechanism to OAUTHBEARER, and sign tokens in Builder::oauth_token",
    ),
    (
        "libcurl",
        "give tokens with Builder::oauth_token, or turn on rdkafka's feature `curl`",
    ),
    (
        "No provider for SASL",
        "turn on kafka-retry's feature `tls`",
    ),
    (
        "OpenSSL not available",
        "turn on kafka-retry's feature `tls`",
    ),
];

pub(crate) fn config_error(error: KafkaError) -> Error {
    let reason = match error {
        // rdkafka's own text would repeat the value, which may be a secret.
        KafkaError::ClientConfig(_, reason, name, _) => format!("{name}: {reason}"),
        other => other.to_string(),
    };
    match ADVICE.iter().find(|(sign, _)| reason.contains(sign)) {
        Some((_, advice)) => Error::config(format!("{}; {advice}", reason.trim_end())),
        None => Error::config(reason),
    }
}

type TokenSource = dyn Fn() -> Result<OAuthToken, Box<dyn StdError + Send + Sync>> + Send + Sync;

/// Where OAUTHBEARER tokens come from.
#[derive(Clone, Default)]
pub(crate) struct Login(pub(crate) Option<Arc<TokenSource>>);

impl Login {
    pub(super) fn token(&self) -> Result<OAuthToken, Box<dyn StdError>> {
        let source = self.0.as_deref().ok_or(
            "OAUTHBEARER needs a token: give one with Builder::oauth_token, \
             or set sasl.oauthbearer.method=oidc, which needs rdkafka's feature `curl`",
        )?;
        // A panic inside the client's poll would make closing it hang.
        let token = catch_unwind(AssertUnwindSafe(source));
        let token = token.map_err(|_| "the oauth_token callback panicked")?;
        token.map_err(|error| error as Box<dyn StdError>)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_readers_give_tiered_storage_kafkas_usual_time() {
        let member = for_member(&ClientConfig::new(), Load::default());
        for config in [for_reader_behind(&member), for_reader(&member)] {
            let wait = config
                .create_native_config()
                .unwrap()
                .get("fetch.wait.max.ms");
            assert_eq!(wait.unwrap().trim_end_matches('\0'), "500");
        }
    }
}
