//! `resilient-consumer` as a relay, in front of a service that notes what it is sent.

mod batches;
mod certificate;
mod cloud_events;
mod connections;
mod faults;
#[cfg(feature = "tls")]
mod oauth;
mod on_call;
mod operation;
pub(crate) mod progress;
mod requests;
mod secure;
mod service;
mod topics;

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::block_in_place;

use self::service::{Call, Service};
use crate::rig::{Rig, WAIT, real_broker, test_broker};
use crate::support::{RETRY_LAB, Running, json_lines, lab, text, wait_until};

/// With no retry, so that a failure that counts against a record dead-letters it.
fn relay(rig: &Rig, url: &str) -> Command {
    let mut command = lab(["service", "resilient-consumer"]);
    command.envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*rig.broker),
        ("KAFKA_TOPIC", &rig.topic),
        ("KAFKA_GROUP_ID", &rig.topic),
        ("KAFKA_EXTERNAL_SERVICE_URL", url),
        ("KAFKA_NUMBER_RETRY", "0"),
        ("SERVICE_TIMEOUT_MS", "10min"),
        ("METRICS_ADDR", "127.0.0.1:0"),
        ("LOG_FORMAT", "json"),
    ]);
    command
}

async fn rig_on(broker: Option<String>) -> Rig {
    let rig = Rig::start(broker, 1, &[]).await;
    rig.create(&rig.dead_letter_topic).await;
    rig
}

/// Records with no key, so that none waits for another.
fn produce(rig: &Rig, count: usize) {
    rig.send((0..count).map(|_| BaseRecord::to(&rig.topic).payload("value")));
}

/// The status and the body of a page on `METRICS_ADDR`.
fn get(rig: &Rig, relay: &Running, path: &str) -> String {
    let request = (rig.http).get(relay.url_after(r#""address":"127.0.0.1:"#) + path);
    let answer = async {
        let response = request.send().await.unwrap();
        format!(
            "{} {}",
            response.status().as_u16(),
            response.text().await.unwrap()
        )
    };
    block_in_place(|| Handle::current().block_on(answer))
}

fn wait_for_page(rig: &Rig, relay: &Running, path: &str, text: &str) {
    wait_until(text, WAIT, || get(rig, relay, path).contains(text));
}

/// The offsets in the lines with that event.
fn offsets(relay: &Running, event: &str) -> BTreeSet<i64> {
    let lines = relay.lines_with(&format!(r#""event":"{event}""#));
    let offset =
        |line: &String| serde_json::from_str::<serde_json::Value>(line).unwrap()["offset"].as_i64();
    lines.iter().filter_map(offset).collect()
}

fn wait_until_all_are_delivered(relay: &Running, count: i64) {
    wait_until("all records are delivered", WAIT, || {
        assert_eq!(offsets(relay, "dead_lettered"), [].into());
        offsets(relay, "delivered") == (0..count).collect()
    });
}

fn errors_of_dead_letters(rig: &Rig) -> Vec<serde_json::Value> {
    let mut list = lab(["dead-letters", "list", &rig.dead_letter_topic, "--json"]);
    let records = json_lines(list.env("KAFKA_BOOTSTRAP_SERVER", &rig.broker), 0);
    records.iter().map(|it| it["error"].clone()).collect()
}

fn wait_for_dead_letters(rig: &Rig, source: &str, count: i64) {
    let (producer, topic): (BaseProducer, _) =
        (rig.config.create().unwrap(), format!("{source}-dlt"));
    wait_until(&format!("{topic} has {count} records"), WAIT, || {
        producer.client().fetch_watermarks(&topic, 0, WAIT) == Ok((0, count))
    });
}
