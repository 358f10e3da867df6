//! The setting or the ACL behind one of librdkafka's errors. Only its text tells them apart.

use rdkafka::error::KafkaError;

/// What to do about an error.
pub(crate) struct Advice {
    sign: &'static str,
    pub(crate) text: &'static str,
    /// Whether the login itself was refused, which waiting does not cure.
    pub(crate) is_refusal: bool,
}

const fn refusal(sign: &'static str, text: &'static str) -> Advice {
    Advice {
        is_refusal: true,
        ..hint(sign, text)
    }
}

const fn hint(sign: &'static str, text: &'static str) -> Advice {
    Advice {
        sign,
        text,
        is_refusal: false,
    }
}

const DROPPED: &str = "the connection broke during the login; if that lasts, check KAFKA_SASL_MECHANISM, KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD";
const CLIENT_CERTIFICATE: &str = "check KAFKA_SSL_CERTIFICATE_LOCATION and KAFKA_SSL_KEY_LOCATION: the broker wants a certificate that it trusts";
const NO_TLS_THERE: &str =
    "if this port has no TLS, set KAFKA_SECURITY_PROTOCOL to PLAINTEXT or SASL_PLAINTEXT";

/// The first that fits counts.
static ADVICE: &[Advice] = &[
    hint("mechanism handshake failed: Local:", DROPPED),
    hint("SaslAuthenticateRequest failed", DROPPED),
    refusal(
        "Unsupported SASL mechanism",
        "set KAFKA_SASL_MECHANISM to one that the broker supports",
    ),
    refusal(
        "not valid in current SASL state",
        "this port takes no login: set KAFKA_SECURITY_PROTOCOL to PLAINTEXT or SSL, or use another port",
    ),
    refusal(
        "invalid_token",
        "the broker refuses the token: check its issuer, audience and scope, and the KAFKA_SASL_OAUTHBEARER_ variables",
    ),
    refusal(
        "]: Access denied",
        "MSK refuses the token: check KAFKA_SASL_OAUTHBEARER_MSK_REGION, and that the IAM policy allows kafka-cluster:Connect",
    ),
    refusal(
        "SASL authentication error",
        "check KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD, in which quotes, blanks and a CR count",
    ),
    refusal(
        "certificate verify failed",
        "name the broker's CA in KAFKA_SSL_CA_LOCATION, and in KAFKA_BOOTSTRAP_SERVER a host that its certificate lists",
    ),
    refusal("alert bad certificate", CLIENT_CERTIFICATE),
    refusal("alert certificate", CLIENT_CERTIFICATE),
    refusal("alert unknown ca", CLIENT_CERTIFICATE),
    // A port that a container has published does these too, until its broker is up.
    hint("SSL handshake", NO_TLS_THERE),
    hint(
        "in state APIVERSION_QUERY",
        "if this port has TLS, set KAFKA_SECURITY_PROTOCOL to SSL or SASL_SSL",
    ),
    hint(
        "in state UP",
        "if this port needs a login, set KAFKA_SECURITY_PROTOCOL to SASL_PLAINTEXT or SASL_SSL, with KAFKA_SASL_MECHANISM, KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD",
    ),
    hint(
        "Group authorization failed",
        "the user lacks an ACL on the group: Read to join it, Describe to watch it",
    ),
    hint(
        "Topic authorization failed",
        "the user lacks an ACL on the topic: Read to consume, Write to produce, Create to create it",
    ),
    hint(
        "reached maximum size",
        "the group is full: see the broker's group.max.size",
    ),
    hint(
        "waiting for controller",
        "check that the broker's advertised.listeners are in reach",
    ),
    hint(
        "Message size too large",
        "raise the topic's max.message.bytes",
    ),
    hint(
        "configured server segment size",
        "raise the topic's segment.bytes",
    ),
    hint(
        "failed to validate record",
        "a topic whose cleanup.policy is compact takes no record without a key",
    ),
    hint(
        "Invalid replication factor",
        "it needs as many brokers as its source has replicas, and as default.replication.factor says",
    ),
    hint(
        "Not enough in-sync replicas",
        "see the topic's min.insync.replicas",
    ),
    hint(
        "Invalid timestamp",
        "see this machine's clock, and the topic's message.timestamp.before.max.ms and .after.max.ms",
    ),
];

pub(crate) fn advice_for(error: &str) -> Option<&'static Advice> {
    ADVICE.iter().find(|advice| error.contains(advice.sign))
}

/// Whether [`with_advice`] would add to this error.
pub fn has_advice(error: &str) -> bool {
    advice_for(error).is_some()
}

/// An error in librdkafka's own words, such as "Broker: Unknown member".
pub fn describe(error: &KafkaError) -> String {
    let Some(code) = error.rdkafka_error_code() else {
        return error.to_string();
    };
    let text = code.to_string();
    text.split_once(" (")
        .and_then(|(_, words)| words.strip_suffix(')'))
        .unwrap_or(&text)
        .to_owned()
}

/// librdkafka's error, and after it what to do, if that is known.
pub fn with_advice(error: impl ToString) -> String {
    let error = error.to_string();
    match advice_for(&error) {
        Some(advice) => format!("{error}; {}", advice.text),
        None => error,
    }
}
