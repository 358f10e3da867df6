//! A `StreamConsumer` with its defaults, which calls again until the charge is accepted.

use std::time::Duration;

use billing::{Order, Payments, consumer_config, setting};
use rdkafka::Message;
use rdkafka::consumer::{Consumer, StreamConsumer};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let payments = Payments::from_env()?;
    let consumer: StreamConsumer = consumer_config()?.create()?;
    consumer.subscribe(&[&setting("ORDERS_TOPIC")?])?;
    loop {
        let record = match consumer.recv().await {
            Ok(record) => record,
            Err(error) => {
                eprintln!("Kafka: {error}");
                continue;
            }
        };
        let place = format!("{}@{}", record.partition(), record.offset());
        let Ok(order) = serde_json::from_slice::<Order>(record.payload().unwrap_or_default())
        else {
            eprintln!("{place} skipped: not an order");
            continue;
        };
        eprintln!("{place} charging {}", order.id);
        while let Err(error) = payments.charge(&order).await {
            eprintln!("{place} failed: {error}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        eprintln!("{place} charged");
    }
}
