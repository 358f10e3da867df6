//! Writes keyed, readable records at a steady rate: one a second unless told otherwise.

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use common::Shutdown;
use common::kafka::{self, ClientLog, IfMissing, Topic, set_default};
use common::settings::{Count, Defaults, Env, Name, Rate};
use rdkafka::Message;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{BaseRecord, DeliveryResult, Producer, ProducerContext, ThreadedProducer};
use serde::Deserialize;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    &[
        ("KAFKA_PARTITION", "4"),
        ("RECORDS_PER_SECOND", "1"),
        ("RECORD_COUNT", ""),
        ("KEY_COUNT", "100"),
        ("KEY_PREFIX", "user-"),
        ("RECORD_BYTES", ""),
    ],
];

#[derive(Deserialize)]
struct Settings {
    records_per_second: Rate,
    record_count: Option<Count>,
    key_count: Count<1>,
    key_prefix: Name,
    record_bytes: Option<Count<0, 900_000>>,
}

pub fn main() -> ExitCode {
    common::run("producer", DEFAULTS, run)
}

async fn run(env: Env, shutdown: Shutdown) -> Result<()> {
    let settings: Settings = env.read()?;
    let topic = Topic::read(&env)?;
    let mut config = kafka::client_config(&env)?;
    set_default(&mut config, "acks", "all");
    set_default(&mut config, "enable.idempotence", true);
    // A record waits for the broker however long that takes.
    set_default(&mut config, "message.timeout.ms", 0);
    set_default(&mut config, "reconnect.backoff.max.ms", 2000);
    // Puts a key on the same partition as the Java client does.
    set_default(&mut config, "partitioner", "murmur2_random");

    let mut next = 0;
    loop {
        kafka::wait_for(
            &topic,
            &config,
            IfMissing::CreateAfter(Duration::ZERO),
            &shutdown,
        )
        .await?;
        let receipts = Receipts {
            log_every: (settings.records_per_second.0 as u64).max(1),
            ..Receipts::default()
        };
        let producer = config
            .create_with_context(receipts)
            .context(kafka::BAD_CONFIG)?;
        shutdown
            .run_until_cancelled(write(&producer, &topic.name, &settings, &mut next))
            .await;
        _ = tokio::task::block_in_place(|| producer.flush(Duration::from_secs(3)));
        let failed = producer.context().failed.load(Relaxed);
        if failed == 0 || shutdown.is_cancelled() {
            let written = producer.context().written.load(Relaxed);
            info!(
                event = "produced_all",
                written,
                unconfirmed = producer.in_flight_count(),
                "done writing"
            );
            return Ok(());
        }
        ensure!(
            settings.record_count.is_none(),
            "{failed} records were not written, so RECORD_COUNT cannot be met"
        );
        // The topic may be gone, or the broker new: start over, as after a restart.
        shutdown
            .run_until_cancelled(sleep(Duration::from_secs(5)))
            .await;
    }
}

/// Writes until the count is reached and acknowledged, or a record fails.
async fn write(
    producer: &ThreadedProducer<Receipts>,
    topic: &str,
    settings: &Settings,
    next: &mut u64,
) {
    let receipts = producer.context();
    let gap = Duration::from_secs_f64(1.0 / settings.records_per_second.0);
    let size = settings.record_bytes.map_or(0, |bytes| bytes.0 as usize);
    let mut due = Instant::now();
    while settings.record_count.is_none_or(|count| *next < count.0)
        && receipts.failed.load(Relaxed) == 0
    {
        let key = format!("{}{}", settings.key_prefix.0, *next % settings.key_count.0);
        let mut value = format!("record {next}");
        value += &" ".repeat(size.saturating_sub(value.len()));
        match producer.send(BaseRecord::to(topic).key(&key).payload(&value)) {
            Ok(()) => *next += 1,
            Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), _)) => {
                sleep(Duration::from_millis(50)).await
            }
            Err((error, _)) => receipts.fail(&error),
        }
        // After a stall, go on at the set rate rather than catch up in one burst.
        due = (due + gap).max(Instant::now() - Duration::from_secs(1));
        if settings.record_count.is_none_or(|count| *next < count.0) {
            sleep_until(due).await;
        }
    }
    while producer.in_flight_count() > 0 && receipts.failed.load(Relaxed) == 0 {
        sleep(Duration::from_millis(20)).await;
    }
}

/// Counts and logs the broker's answers.
#[derive(Default)]
struct Receipts {
    log: ClientLog,
    /// One record in so many is logged: about one line a second at any rate.
    log_every: u64,
    written: AtomicU64,
    failed: AtomicU64,
}

impl Receipts {
    fn fail(&self, error: &KafkaError) {
        if self.failed.fetch_add(1, Relaxed) == 0 {
            warn!(
                event = "produce_failed",
                error = kafka::with_advice(error),
                "a record was not written"
            );
        }
    }
}

common::impl_client_context!(Receipts, ClientLog);

impl ProducerContext for Receipts {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let record = match result {
            Ok(record) => record,
            Err((error, _)) => return self.fail(error),
        };
        let written_before = self.written.fetch_add(1, Relaxed);
        if written_before.is_multiple_of(self.log_every) {
            let [key, value] = [record.key(), record.payload()]
                .map(|bytes| String::from_utf8_lossy(bytes.unwrap_or_default()));
            let (partition, offset) = (record.partition(), record.offset());
            info!(event = "produced", partition, offset, %key, "wrote {}", value.trim_end());
        }
    }
}
