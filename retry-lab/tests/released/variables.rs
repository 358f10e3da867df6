//! Each service's variables, and their defaults.

use crate::facts::{Facts, assert_kept, output_of, retry_lab, wait_for};
use crate::stack::{CONSUMERS, Stack};

const CONSUMER: &str = "KAFKA_PARTITION KAFKA_GROUP_ID KAFKA_NUMBER_RETRY KAFKA_RESET_STRATEGY \
    KAFKA_MAX_POLL_INTERVAL_MS KAFKA_COMMIT_INTERVAL_MS KAFKA_EXTERNAL_SERVICE_URL \
    SERVICE_TIMEOUT_MS KAFKA_SIMULATE_EXTERNAL KAFKA_EXTERNAL_PERCENTAGE_FAILURES \
    DURATION_SLEEP_SERVICE_FAIL KAFKA_SESSION_TIMEOUT_MS";
const OWN: [(&str, &str); 10] = [
    (
        "producer",
        "KAFKA_PARTITION RECORDS_PER_SECOND RECORD_COUNT KEY_COUNT KEY_PREFIX RECORD_BYTES",
    ),
    (
        "mock-service",
        "LISTEN_ADDR PERCENT_OF_ERROR LATENCY_MS FAILURE_LATENCY_MS FAILING_GROUPS \
        SEED LEDGER_DIR LEDGER_MAX_RECORDS DEFAULT_GROUP ALLOWED_HOSTS",
    ),
    (
        "lag-ui",
        "LISTEN_ADDR MOCK_SERVICE_URL KAFKA_GROUP_IDS DEAD_LETTER_TOPIC ALLOWED_HOSTS",
    ),
    ("no-retry-consumer", ""),
    (
        "limited-retries-consumer",
        "RETRY_BACKOFF_MS KAFKA_MAX_POLL_RECORDS",
    ),
    ("infinite-retries-consumer", "RETRY_BACKOFF_MS PAUSE_SCOPE"),
    (
        "max-poll-internal-raising-consumer",
        "RETRY_BACKOFF_MS KAFKA_MAX_POLL_RECORDS",
    ),
    (
        "rebalance-consumer",
        "REBALANCE_GUARD BATCH_SIZE BATCH_TIMEOUT_MS CONCURRENCY RETRY_BACKOFF_MS",
    ),
    (
        "offsets-consumer",
        "OFFSET_MODE CRASH_AFTER_RECORDS KAFKA_OFFSET_STORE_PATH \
        KAFKA_OFFSET_STORE_SYNC_INTERVAL_MS RETRY_BACKOFF_MS",
    ),
    (
        "resilient-consumer",
        "CONCURRENCY ORDERING RETRY_BACKOFF_MS RETRY_BACKOFF_MAX_MS \
        DEAD_LETTER_TOPIC METRICS_ADDR MAX_CALLS_PER_SECOND MAX_BUFFERED_BYTES \
        MAX_BUFFERED_RECORDS MAX_HEADER_BYTES PERMANENT_ON UNAVAILABLE_ON UNAUTHORIZED_ON \
        SERVICE_CA_FILE SERVICE_HEADER_AUTHORIZATION SERVICE_HEADER_AUTHORIZATION_FILE",
    ),
];

/// These have no value that is wrong, or none that is wrong without HTTPS.
const FREE_TEXT: [&str; 10] = [
    "ALLOWED_HOSTS",
    "DEFAULT_GROUP",
    "FAILING_GROUPS",
    "KAFKA_GROUP_ID",
    "KAFKA_GROUP_IDS",
    "KAFKA_OFFSET_STORE_PATH",
    "KEY_PREFIX",
    "LEDGER_DIR",
    "SERVICE_CA_FILE",
    "SERVICE_HEADER_AUTHORIZATION",
];

/// [`Stack::start`] sets these.
const PLACES: [&str; 4] = ["_SERVER", "_URL", "_ADDR", "KAFKA_TOPIC"];

fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    OWN.into_iter().flat_map(|(service, own)| {
        let kafka = (service != "mock-service").then_some("KAFKA_TOPIC");
        let consumer = CONSUMERS.contains(&service).then_some(CONSUMER);
        ([own, "LOG_FORMAT"].into_iter().chain(kafka).chain(consumer))
            .flat_map(str::split_whitespace)
            .map(move |variable| (service, variable))
    })
}

#[test]
fn every_variable_can_be_set() {
    let mut up = retry_lab("up");
    for (service, variable) in variables() {
        up.args(["--set", &format!("{service}.{variable}=1")]);
    }
    output_of(up.arg("--help"), 0);
    output_of(&mut retry_lab("up --set producer.KEY_CUONT=1 --help"), 2);
}

#[test]
fn every_variable_is_read_since_a_bad_value_exits_with_2() {
    let stack = Stack::embedded();
    for (name, variable) in variables().filter(|(_, variable)| !FREE_TEXT.contains(variable)) {
        let mut service = stack.start(name, &[(variable, "no good!")]);
        let exit = wait_for(&format!("{name} refuses a bad {variable}"), || {
            service.process.try_wait().unwrap()
        });
        assert_eq!(exit.code(), Some(2), "{name} with a bad {variable}");
    }
}

#[test]
fn the_defaults_are_the_same() {
    let stack = Stack::embedded();
    let mut facts = Facts::new();
    for (name, _) in OWN {
        let settings = stack.start(name, &[]).wait_for_event("settings");
        let texts = settings.as_object().unwrap().values();
        let words = texts.flat_map(|text| text.as_str().unwrap_or_default().split(' '));
        let defaults = (words.filter_map(|word| word.split_once('=')))
            .filter(|(variable, _)| !PLACES.iter().any(|place| variable.ends_with(place)));
        facts.extend(defaults.map(|(variable, value)| format!("{name} {variable}={value}")));
    }
    assert_kept("defaults.txt", &facts);
}
