//! The user's cluster: its topics, and clients that join no group and create nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use cluster::ClientLog;
use cluster::is_about_connecting;
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Code};
use settings::Short;
use settings::{Env, Millis, clean, nearest};

/// A cluster that has never answered is most likely the wrong address, so it is given less time.
const FIRST_ANSWER: Duration = Duration::from_secs(10);
const FETCH_WAIT: Duration = Duration::from_secs(5);
pub(crate) const POLL: Duration = Duration::from_millis(100);
/// The shell may hold a consumer's variables, and most of those would do harm here.
const OBEYED: [&str; 5] = [
    "KAFKA_BOOTSTRAP_SERVER",
    "KAFKA_COMPRESSION_CODEC",
    "KAFKA_COMPRESSION_TYPE",
    "KAFKA_ENABLE_IDEMPOTENCE",
    "KAFKA_FETCH_WAIT_MAX_MS",
];

#[derive(clap::Args)]
#[group(id = "cluster")]
pub struct Address {
    /// The cluster [default: KAFKA_BOOTSTRAP_SERVER, or 127.0.0.1:29092]. Logins are read from KAFKA_SASL_USERNAME and the like
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// Give up when Kafka has not answered for this long
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: Millis<1000>,
}

pub(crate) type Client = BaseConsumer<ClientLog>;

pub struct Cluster {
    pub config: ClientConfig,
    /// Takes what the user should know, and is no part of a result.
    pub(crate) note: fn(&str),
    pub(crate) timeout: Duration,
    /// The embedded broker has neither topic ids to ask for nor CreateTopics.
    pub(crate) is_embedded: bool,
    /// Each topic's count of partitions, at the start.
    topics: BTreeMap<String, i32>,
    /// Its end offsets include open transactions.
    pub(crate) uncommitted: Client,
}

impl Cluster {
    pub fn connect(args: &Address, note: fn(&str)) -> Result<Self> {
        let process = Env::from_process(&[]);
        let mut variables = process.effective();
        variables.retain(|name, _| is_about_connecting(name) || OBEYED.contains(name));
        let given = args.bootstrap_server.as_deref();
        let given = given.filter(|servers| !clean(servers).is_empty());
        variables.extend(given.map(|servers| ("KAFKA_BOOTSTRAP_SERVER", servers)));
        let config = cluster::client_config(&Env::new(&[cluster::DEFAULTS], variables))?;
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        // It may have come from a variable that the user has forgotten.
        note(&format!("Using the Kafka cluster at {servers}"));
        Self::with(config, args.timeout.0, note)
    }

    pub fn with(config: ClientConfig, timeout: Duration, note: fn(&str)) -> Result<Self> {
        let servers = config.get("bootstrap.servers").unwrap_or_default();
        let client = new_client(&config, "read_uncommitted")?;
        // All at once, since the records may name any number of topics.
        let metadata = ask(&client, timeout.min(FIRST_ANSWER), |timeout| {
            client.fetch_metadata(None, timeout)
        })
        .map_err(|error| match client.context().refusal() {
            Some(refusal) => anyhow!("cannot log in at {servers}: {refusal}"),
            None => error.context(format!(
                "no broker answers at {servers} (--bootstrap-server)"
            )),
        })?;
        let topics = metadata.topics().iter();
        let topics = topics.map(|it| (it.name().to_owned(), it.partitions().len() as i32));
        let cluster_id = client.client().fetch_cluster_id(Duration::ZERO);
        Ok(Self {
            topics: topics.filter(|&(_, partitions)| partitions > 0).collect(),
            is_embedded: cluster_id.is_some_and(|id| id.starts_with("mockCluster")),
            uncommitted: client,
            timeout,
            config,
            note,
        })
    }

    /// The topic's name as text, and its count of partitions.
    pub(crate) fn find(&self, topic: &[u8]) -> Option<(&str, i32)> {
        let (name, &partitions) = self.topics.get_key_value(str::from_utf8(topic).ok()?)?;
        Some((name, partitions))
    }

    pub(crate) fn partitions(&self, topic: &str) -> Result<i32> {
        let Some(&partitions) = self.topics.get(topic) else {
            let nearest = nearest(topic, self.topics.keys().map(String::as_str));
            let hint = nearest.map(|name| format!("; the nearest is {name}"));
            let hint = hint.unwrap_or_default();
            bail!("the topic {topic} does not exist, or this login may not see it{hint}");
        };
        Ok(partitions)
    }

    /// Whether the topic exists by now. `None` if the broker refuses to say.
    pub(crate) fn has(&self, topic: &str) -> Result<Option<bool>> {
        let client = &self.uncommitted;
        let metadata = ask(client, self.timeout, |timeout| {
            client.fetch_metadata(Some(topic), timeout)
        })?;
        let error = metadata.topics().first().and_then(|topic| topic.error());
        Ok(match error.map(Code::from) {
            Some(Code::TopicAuthorizationFailed) => None,
            error => Some(error != Some(Code::UnknownTopicOrPartition)),
        })
    }

    /// A client that sees neither aborted records nor those of open transactions.
    pub(crate) fn client(&self, fetch_wait: Duration) -> Result<Client> {
        let mut config = self.config.clone();
        config.set("fetch.wait.max.ms", fetch_wait.as_millis().to_string());
        new_client(&config, "read_committed")
    }

    /// Before Kafka 3.8, a broker cancels a read from tiered storage after this wait (KIP-1018).
    pub(crate) fn fetch_wait(&self) -> Duration {
        let given = self.config.get("fetch.wait.max.ms");
        let given = given.and_then(|millis| millis.parse().ok());
        given.map_or(FETCH_WAIT.min(self.timeout / 2), Duration::from_millis)
    }
}

fn new_client(config: &ClientConfig, isolation_level: &str) -> Result<Client> {
    let client: Client = config
        .clone()
        // librdkafka wants one in order to assign. Nothing joins it or commits to it.
        .set("group.id", "retry-lab-dead-letters")
        .set("enable.auto.commit", "false")
        .set("allow.auto.create.topics", "false")
        .set("isolation.level", isolation_level)
        .set("enable.partition.eof", "true")
        // For when retention overtakes the reading.
        .set("auto.offset.reset", "earliest")
        .set("fetch.queue.backoff.ms", "5")
        // A count, since the limit in bytes leaves out headers, and so stack traces.
        .set("queued.min.messages", "2000")
        .set("receive.message.max.bytes", i32::MAX.to_string())
        // A new client waits half of this between its connections, and each partition has one.
        .set("reconnect.backoff.ms", "20")
        .set("reconnect.backoff.max.ms", "1000")
        .create_with_context(ClientLog::silent())
        .context(cluster::BAD_CONFIG)?;
    cluster::log_in(client.client());
    Ok(client)
}

/// Repeats a request until `timeout`, since a leader may be changing.
pub(crate) fn ask<T>(
    client: &Client,
    timeout: Duration,
    request: impl Fn(Duration) -> KafkaResult<T>,
) -> Result<T> {
    // A client renews its token only when it is polled.
    client.poll(Duration::from_millis(1));
    let started = Instant::now();
    loop {
        let error = match request(timeout.saturating_sub(started.elapsed()).max(POLL)) {
            Ok(answer) => return Ok(answer),
            Err(error) => error,
        };
        if error.rdkafka_error_code() == Some(Code::TopicAuthorizationFailed) {
            bail!(cluster::describe(&error));
        }
        // Serves the errors that say why. A timeout says less than a refused connection or login.
        while client.poll(Duration::from_millis(1)).is_some() {}
        if started.elapsed() >= timeout {
            return Err(anyhow!(
                last_error(client).unwrap_or(cluster::describe(&error))
            ));
        }
        std::thread::sleep(POLL);
    }
}

pub(crate) fn last_error(client: &Client) -> Option<String> {
    client.context().last_error()
}

pub(crate) fn no_answer(timeout: Duration, last_error: Option<String>) -> String {
    let cause = last_error.map(|it| format!(": {it}")).unwrap_or_default();
    format!("no answer for {} (--timeout){cause}", Short(timeout))
}
