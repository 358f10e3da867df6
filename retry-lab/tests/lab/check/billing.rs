//! A consumer that knows nothing of `check`: it has its own variables, parses its own JSON, and
//! sends no `Idempotency-Key`. It is careful, but for the words in `HABITS`.

use std::io::Write;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::message::{Header, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, ClientContext, Message, Offset};
use serde_json::{Value, json};

/// The arguments that make this test binary the program.
pub(super) const ARGUMENTS: &str = "--exact check::billing::child_process --ignored --nocapture";

#[test]
#[ignore = "not a test: the program that the tests of check start"]
fn child_process() {
    if std::env::var_os("HABITS").is_some() {
        if has("two-members") {
            std::thread::spawn(|| Billing::new().run());
        }
        Billing::new().run();
    }
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn has(habit: &str) -> bool {
    variable("HABITS").split(',').any(|word| word == habit)
}

enum Outcome {
    Done,
    Rejected,
    Failed,
}

#[derive(Default)]
struct Revokes(AtomicU32);

impl ClientContext for Revokes {}

impl ConsumerContext for Revokes {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let is_revoke = matches!(rebalance, Rebalance::Revoke(_));
        self.0.fetch_add(is_revoke.into(), SeqCst);
    }
}

struct Billing {
    consumer: BaseConsumer<Revokes>,
    producer: FutureProducer,
    http: reqwest::Client,
    runtime: tokio::runtime::Runtime,
}

impl Billing {
    fn new() -> Self {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", variable("BROKERS"));
        let producer = config.create().unwrap();
        config
            .set("group.id", variable("GROUP"))
            .set("enable.auto.offset.store", has("stores-early").to_string())
            .set("auto.commit.interval.ms", "200")
            .set("fetch.wait.max.ms", "20");
        if has("new-protocol") {
            config.set("group.protocol", "consumer");
        } else if !has("own-timeouts") {
            config
                .set("session.timeout.ms", variable("SESSION"))
                .set("heartbeat.interval.ms", "300")
                .set("max.poll.interval.ms", variable("POLL"));
        }
        if !has("latest") {
            config.set("auto.offset.reset", "earliest");
        }
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        Self {
            consumer: config.create_with_context(Revokes::default()).unwrap(),
            producer,
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
            runtime: runtime.enable_all().build().unwrap(),
        }
    }

    fn run(self) {
        let on_signal = async { common::shutdown_on_signal().unwrap() };
        let shutdown = match has("dies-on-sigterm") {
            true => common::Shutdown::new(),
            false => self.runtime.block_on(on_signal),
        };
        let (topic, retries) = (variable("ORDERS_TOPIC"), variable("RETRY_TOPIC"));
        let mut topics = vec![&*topic];
        topics.extend(has("reads-retries").then_some(&*retries));
        self.consumer.subscribe(&topics).unwrap();
        if has("logs-in") {
            let token = self.http.post(variable("API") + "/oauth/token");
            let token = self
                .runtime
                .block_on(async { token.send().await?.json::<Value>().await });
            assert_eq!(token.unwrap()["access_token"], "t");
        }
        let (mut is_retrying, mut revokes_before) = (false, 0);
        while !shutdown.is_cancelled() {
            self.runtime.block_on(tokio::task::yield_now());
            let polled = std::iter::from_fn(|| self.consumer.poll(Duration::from_millis(50))?.ok());
            let polled = polled.take(if has("batches") { 20 } else { 1 });
            let batch = Vec::from_iter(polled.map(|record| record.detach()));
            let revokes = self.consumer.context().0.load(SeqCst);
            if !is_retrying {
                revokes_before = revokes;
            }
            // It takes the first record after a revoke for the one that it was retrying.
            let forgets = has("forgets-at-a-revoke") && revokes > revokes_before;
            if has("stores-retries-early") {
                for it in batch.iter().filter(|it| it.topic() == retries) {
                    _ = (self.consumer).store_offset(it.topic(), it.partition(), it.offset());
                }
            }
            if batch.is_empty() || forgets || self.finishes(&batch) {
                is_retrying &= batch.is_empty();
                for record in batch.iter().filter(|_| !has("stores-early")) {
                    _ = (self.consumer).store_offset(
                        record.topic(),
                        record.partition(),
                        record.offset(),
                    );
                }
                continue;
            }
            is_retrying = true;
            for record in batch.iter().rev() {
                let (offset, timeout) = (Offset::Offset(record.offset()), Duration::from_secs(5));
                _ = self
                    .consumer
                    .seek(record.topic(), record.partition(), offset, timeout);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        _ = self.consumer.commit_consumer_state(CommitMode::Sync);
    }

    fn finishes(&self, batch: &[OwnedMessage]) -> bool {
        let parse = |record: &OwnedMessage| serde_json::from_slice(record.payload()?).ok();
        let outcome = match batch.iter().map(parse).collect::<Option<Vec<Value>>>() {
            Some(orders) => self.deliver(&orders),
            None if has("trusts-values") => panic!("not an order"),
            None => Outcome::Rejected,
        };
        let write = |name| {
            batch
                .iter()
                .all(|it| self.write(&variable(name), it.payload()))
        };
        match outcome {
            Outcome::Done => true,
            Outcome::Rejected if has("never-splits") => false,
            Outcome::Rejected if batch.len() > 1 => batch.chunks(1).all(|one| self.finishes(one)),
            Outcome::Rejected if has("names-only-the-origin") => self.write_origin(&batch[0]),
            Outcome::Rejected => write("DEAD_LETTERS") || has("ignores-write-errors"),
            Outcome::Failed if batch[0].topic() == variable("RETRY_TOPIC") => has("drops"),
            Outcome::Failed if has("writes-retries") => write("RETRY_TOPIC"),
            Outcome::Failed if has("sleeps-and-retries") => {
                std::thread::sleep(Duration::from_secs(2));
                self.finishes(batch)
            }
            Outcome::Failed => has("drops"),
        }
    }

    fn write(&self, topic: &str, value: Option<&[u8]>) -> bool {
        let mut record = FutureRecord::<(), _>::to(topic);
        record.payload = value;
        (self
            .runtime
            .block_on(self.producer.send(record, Duration::ZERO)))
        .is_ok()
    }

    /// A dead-letter record with no key or value, whose headers begin with `PREFIX`.
    fn write_origin(&self, record: &OwnedMessage) -> bool {
        let (prefix, topic) = (variable("PREFIX"), variable("DEAD_LETTERS"));
        let (partition, offset) = (record.partition(), record.offset());
        let [partition, offset]: [Vec<u8>; 2] = match prefix == "x-original-" {
            true => [partition.to_be_bytes().into(), offset.to_be_bytes().into()],
            false => [partition.to_string().into(), offset.to_string().into()],
        };
        let mut headers = OwnedHeaders::new();
        for (name, value) in [
            ("topic", record.topic().into()),
            ("partition", partition),
            ("offset", offset),
        ] {
            let (key, value) = (&format!("{prefix}{name}"), Some(&value));
            headers = headers.insert(Header { key, value });
        }
        let record = FutureRecord::<(), ()>::to(&topic).headers(headers);
        (self
            .runtime
            .block_on(self.producer.send(record, Duration::ZERO)))
        .is_ok()
    }

    fn deliver(&self, orders: &[Value]) -> Outcome {
        let id = orders[0]["id"].to_string().replace('"', "");
        let done_if = |is_done| {
            if is_done {
                Outcome::Done
            } else {
                Outcome::Failed
            }
        };
        let (api, invoices) = (variable("API"), variable("INVOICES"));
        if !invoices.is_empty() {
            let invoice = json!({ "order": id }).to_string();
            return done_if(self.write(&invoices, Some(invoice.as_bytes())));
        } else if has("inserts") {
            // Reversed, the id does not show on the wire, as under TLS.
            let value = match has("hides-ids") {
                true => format!("reverse('{}')", String::from_iter(id.chars().rev())),
                false => format!("'{id}'"),
            };
            let insert = format!("insert into orders values ({value})");
            let psql = Command::new("psql")
                .args([&variable("DATABASE"), "-qc", &insert])
                .status();
            return done_if(psql.unwrap().success());
        }
        let send = |request: reqwest::RequestBuilder| {
            let answer = self.runtime.block_on(async { request.send().await });
            match answer.map(|it| it.status().as_u16()) {
                Ok(200..300) => Outcome::Done,
                Ok(422) => Outcome::Rejected,
                _ => Outcome::Failed,
            }
        };
        let look_up = || send(self.http.get(format!("{api}/orders/{id}")));
        if has("looks-up") && matches!(look_up(), Outcome::Done) {
            return Outcome::Done;
        }
        send(if has("batches") {
            let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            gzip.write_all(json!(orders).to_string().as_bytes())
                .unwrap();
            let bulk = self
                .http
                .post(api + "/bulk")
                .header("content-encoding", "gzip");
            bulk.body(gzip.finish().unwrap())
        } else if has("sends-no-id") {
            self.http.post(api + "/charges").json(&orders[0]["cents"])
        } else {
            self.http
                .put(format!("{api}/v1/charges/{}", id.replace('-', "%2D")))
        })
    }
}
