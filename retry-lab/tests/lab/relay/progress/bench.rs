//! One partition, a service that fails the records of some keys, and the relay at its defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use common::kafka::lock;
use nix::sys::signal::Signal;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::rig::{WAIT, unique};
use crate::support::{Running, lab, wait_until};

const FAILING: &str = "failing-";
/// For up to 300,000 calls, by a relay that is not optimised.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(900);

/// One in `one_in` fails, each with its own key, at places that follow no pattern.
pub(crate) fn scattered(count: u64, one_in: u64) -> impl Iterator<Item = String> {
    (0..count).map(move |index| match index % one_in {
        place if index == 0 || (index >= one_in && place == scramble(index / one_in) % one_in) => {
            failing(index)
        }
        _ => healthy(index),
    })
}

fn scramble(number: u64) -> u64 {
    std::hash::BuildHasher::hash_one(
        &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(),
        number,
    )
}

pub(super) fn failing(key: u64) -> String {
    format!("{FAILING}{key}")
}

pub(super) fn healthy(index: u64) -> String {
    format!("healthy-{}", index % 1000)
}

pub(super) fn is_failing(key: &str) -> bool {
    key.starts_with(FAILING)
}

#[derive(Default)]
pub(super) struct Service {
    pub(super) latency: Duration,
    pub(super) is_cured: bool,
    pub(super) called: BTreeSet<usize>,
    /// The offsets, in the order of their calls.
    pub(super) accepted: Vec<usize>,
}

pub(crate) struct Bench {
    /// The group's name too.
    pub(crate) topic: String,
    pub(crate) progress_topic: String,
    pub(super) config: ClientConfig,
    /// Each offset's key, unless compaction has removed the record.
    pub(super) keys: Vec<Option<String>>,
    service: Arc<Mutex<Service>>,
    url: String,
    runtime: Runtime,
}

impl Bench {
    pub(crate) fn new(broker: &str, settings: &[(&str, &str)]) -> Self {
        let (runtime, topic) = (Runtime::new().unwrap(), unique("progress"));
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let bench = Self {
            progress_topic: format!("{topic}-relay-progress"),
            topic,
            config: ClientConfig::new().set("bootstrap.servers", broker).clone(),
            keys: Vec::new(),
            service: Arc::default(),
            url: format!("http://{}/", listener.local_addr().unwrap()),
            runtime,
        };
        let service = Arc::clone(&bench.service);
        let answer = async move |headers: HeaderMap, _: Bytes| {
            let header = |name| headers[name].to_str().unwrap();
            let offset = header("kafka-offset").parse().unwrap();
            let latency = {
                let mut service = lock(&service);
                service.called.insert(offset);
                if is_failing(header("kafka-key")) && !service.is_cured {
                    return StatusCode::INTERNAL_SERVER_ERROR;
                }
                service.accepted.push(offset);
                service.latency
            };
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            StatusCode::OK
        };
        (bench.runtime).spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        for name in [bench.topic.clone(), format!("{}-dlt", bench.topic)] {
            let mut new = NewTopic::new(&name, 1, TopicReplication::Fixed(1));
            new.config = settings.to_vec();
            let admin = bench.admin();
            let created = admin.create_topics([&new], &AdminOptions::new());
            bench.runtime.block_on(created).unwrap().remove(0).unwrap();
        }
        bench
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config.create().unwrap()
    }

    pub(super) fn service(&self) -> MutexGuard<'_, Service> {
        lock(&self.service)
    }

    pub(super) fn has_progress_topic(&self) -> bool {
        let metadata = self.admin().inner().fetch_metadata(None, WAIT).unwrap();
        (metadata.topics().iter()).any(|it| it.name() == self.progress_topic)
    }

    pub(super) fn delete(&self, topic: &str) {
        let admin = self.admin();
        let deleted = admin.delete_topics(&[topic], &AdminOptions::new());
        self.runtime.block_on(deleted).unwrap().remove(0).unwrap();
    }

    /// Records of 100 bytes.
    pub(crate) fn produce(&mut self, keys: impl IntoIterator<Item = String>) {
        self.produce_with(keys, |_| 100, None);
    }

    pub(super) fn produce_with(
        &mut self,
        keys: impl IntoIterator<Item = String>,
        size: impl Fn(&str) -> usize,
        timestamp: Option<i64>,
    ) {
        let mut config = self.config.clone();
        let producer: BaseProducer = config.set("enable.idempotence", "true").create().unwrap();
        for key in keys {
            let value = vec![b'x'; size(&key)];
            let mut record = BaseRecord::to(&self.topic).key(&key).payload(&value);
            record.timestamp = timestamp;
            producer.send(record).map_err(|(error, _)| error).unwrap();
            self.keys.push(Some(key));
            if self.keys.len().is_multiple_of(10_000) {
                producer.flush(WAIT).unwrap();
            }
        }
        producer.flush(WAIT).unwrap();
        let (_, end) = (producer.client().fetch_watermarks(&self.topic, 0, WAIT)).unwrap();
        assert_eq!(end as usize, self.keys.len());
    }

    /// With no setting but where things are and what is logged.
    pub(crate) fn relay(&self) -> Command {
        let mut command = lab(["service", "resilient-consumer"]);
        command.envs([
            (
                "KAFKA_BOOTSTRAP_SERVER",
                self.config.get("bootstrap.servers").unwrap(),
            ),
            ("KAFKA_TOPIC", &self.topic),
            ("KAFKA_GROUP_ID", &self.topic),
            ("KAFKA_EXTERNAL_SERVICE_URL", &self.url),
            ("METRICS_ADDR", "127.0.0.1:0"),
            ("LOG_FORMAT", "json"),
            ("RUST_LOG", "info,consumer_resilient=warn"),
        ]);
        command
    }

    pub(super) fn start(&self) -> Running {
        Running::start(&mut self.relay())
    }

    pub(crate) fn metric(&self, relay: &Running, name: &str) -> Option<usize> {
        let url = relay.url_after(r#""address":"127.0.0.1:"#) + "/metrics";
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let page = (self.runtime).block_on(async { http.get(url).send().await?.text().await });
        let page = page.unwrap();
        let line = page.lines().find(|line| line.starts_with(name))?;
        line.rsplit_once(' ')?.1.parse().ok()
    }

    /// The offsets that the service would accept by now.
    fn acceptable(&self) -> BTreeSet<usize> {
        let is_cured = self.service().is_cured;
        let is_acceptable = |key: &String| is_cured || !is_failing(key);
        (0..self.keys.len())
            .filter(|&it| self.keys[it].as_ref().is_some_and(is_acceptable))
            .collect()
    }

    pub(crate) fn wait_until_delivered(&self) {
        let (started, mut missing, mut seen) = (Instant::now(), self.acceptable(), 0);
        let mut moved = started;
        wait_until("all that can be delivered is", LONG_WAIT, || {
            let accepted = self.service().accepted[seen..].to_vec();
            seen += accepted.len();
            for offset in accepted {
                missing.remove(&offset);
                moved = Instant::now();
            }
            let (count, first) = (missing.len(), missing.first());
            assert!(
                moved.elapsed() < WAIT,
                "stalled with {count} undelivered, from {first:?}"
            );
            missing.is_empty()
        });
        println!("{seen} accepted after {:.1?}", started.elapsed());
    }

    /// Checks that just the right records were accepted, in each key's order, and returns how many
    /// calls were repeats. The service then forgets those.
    pub(crate) fn take_repeats(&self) -> usize {
        let (acceptable, mut service) = (self.acceptable(), self.service());
        let (calls, mut seen, mut last_of) =
            (service.accepted.len(), BTreeSet::new(), BTreeMap::new());
        service.accepted.retain(|&offset| seen.insert(offset));
        let wrong = Vec::from_iter(seen.symmetric_difference(&acceptable).take(10));
        assert!(wrong.is_empty(), "missing or unexpected: {wrong:?}");
        for &offset in &service.accepted {
            let last = last_of.insert(&self.keys[offset], offset);
            assert!(
                last < Some(offset),
                "{offset} came after {last:?}, of the same key"
            );
        }
        println!(
            "{} repeats among {} records",
            calls - seen.len(),
            seen.len()
        );
        calls - seen.len()
    }

    /// Runs a relay until a new record for each healthy key is through, which all repeats precede.
    pub(crate) fn restart(&mut self, relay: &mut Command) -> Running {
        self.produce((0..1000).map(healthy));
        let relay = Running::start(relay);
        self.wait_until_delivered();
        relay
    }

    /// The failing records get through at last, and nothing has come twice.
    pub(crate) fn finish(self, relay: Running) {
        self.service().is_cured = true;
        self.wait_until_delivered();
        stop(relay);
        assert_eq!(self.take_repeats(), 0);
        self.delete(&self.topic);
    }
}

pub(crate) fn stop(mut relay: Running) {
    let asked = Instant::now();
    relay.signal(Signal::SIGTERM);
    assert_eq!(relay.exit_code_within(WAIT), Some(0));
    assert_eq!(relay.lines_with("shutdown_deadline"), [""; 0]);
    let warnings = relay.lines_with(r#""WARN""#);
    let event = |line: &String| {
        Some(
            line.split_once(r#""event":""#)?
                .1
                .split_once('"')?
                .0
                .to_owned(),
        )
    };
    let events = BTreeSet::from_iter(warnings.iter().filter_map(event));
    println!(
        "stopped in {:.1?}, having warned of {events:?}",
        asked.elapsed()
    );
}

/// The most that it has had resident.
pub(super) fn peak_megabytes(relay: &Running) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", relay.id())).unwrap();
    let peak = status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    let megabytes = peak.unwrap().parse::<usize>().unwrap() * 1024 / 1_000_000;
    println!("{megabytes} MB at the peak");
    megabytes
}
