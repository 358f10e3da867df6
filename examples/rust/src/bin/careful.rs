//! Stores an offset only when its record is finished, and polls between two attempts.

use std::time::Duration;

use billing::{ChargeError, Payments, consumer_config, setting};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::BorrowedMessage;
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let billing = Billing {
        payments: Payments::from_env()?,
        producer: ClientConfig::new()
            .set("bootstrap.servers", setting("BROKERS")?)
            // The default is as long as max.poll.interval.ms.
            .set("delivery.timeout.ms", "5000")
            .create()?,
        dead_letters: setting("REJECTED_TOPIC")?,
    };
    let consumer: StreamConsumer = consumer_config()?
        .set("auto.offset.reset", "earliest")
        // By default recv() stores the offset, and a commit can pass the record in hand.
        .set("enable.auto.offset.store", "false")
        .create()?;
    consumer.subscribe(&[&setting("ORDERS_TOPIC")?])?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut wait = Duration::ZERO;
    loop {
        let next = async {
            tokio::time::sleep(std::mem::take(&mut wait)).await;
            consumer.recv().await
        };
        let record = tokio::select! {
            biased;
            // Dropping the consumer commits what is stored, and leaves the group.
            _ = terminate.recv() => return Ok(()),
            received = next => match received {
                Ok(record) => record,
                Err(error) => {
                    eprintln!("Kafka: {error}");
                    continue;
                }
            },
        };
        match billing.settle(&record).await {
            Ok(()) => consumer.store_offset_from_message(&record)?,
            Err(retry_after) => {
                let offset = Offset::Offset(record.offset());
                consumer.seek(
                    record.topic(),
                    record.partition(),
                    offset,
                    Duration::from_secs(10),
                )?;
                wait = retry_after;
            }
        }
    }
}

struct Billing {
    payments: Payments,
    producer: FutureProducer,
    dead_letters: String,
}

impl Billing {
    /// One attempt to charge or dead-letter it. The error is the time to wait before the next.
    async fn settle(&self, record: &BorrowedMessage<'_>) -> Result<(), Duration> {
        let place = format!("{}@{}", record.partition(), record.offset());
        let charged = match serde_json::from_slice(record.payload().unwrap_or_default()) {
            Ok(order) => self.payments.charge(&order).await,
            Err(error) => Err(ChargeError::Rejected(error.to_string())),
        };
        let Err(error) = charged else {
            eprintln!("{place} charged");
            return Ok(());
        };
        eprintln!("{place} failed: {error}");
        if let ChargeError::Unavailable { wait, .. } = error {
            return Err(wait);
        }
        let mut copy = FutureRecord::to(&self.dead_letters);
        (copy.key, copy.payload) = (record.key(), record.payload());
        let written = self.producer.send(copy, Duration::ZERO).await;
        written.map(drop).map_err(|(error, _)| {
            eprintln!("{place} not dead-lettered: {error}");
            Duration::from_secs(1)
        })
    }
}
