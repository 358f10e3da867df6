//! Several records in one call.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use rdkafka::producer::BaseRecord;
use serde_json::{Value, json};

use super::service::{Call, Service};
use super::{errors_of_dead_letters, offsets, produce, relay, rig_on};
use crate::rig::{Rig, WAIT, test_broker};
use crate::support::{Running, wait_until};

fn offsets_in(call: &Call) -> Vec<i64> {
    let body: Value = serde_json::from_slice(&call.body).unwrap();
    let records = body["records"].as_array().unwrap().iter();
    records.map(|it| it["offset"].as_i64().unwrap()).collect()
}

/// Runs a relay until all of 40 records are delivered, but the one at offset 7, which is dead-lettered.
fn relay_all_but_7(rig: &Rig, service: &Service) {
    let relay = Running::start(relay(rig, &service.url).envs([
        ("MAX_BATCH_RECORDS", "10"),
        ("MAX_BATCH_WAIT_MS", "1s"),
        ("KAFKA_NUMBER_RETRY", "-1"),
        ("DEAD_LETTER_BODY_BYTES", "100"),
    ]));
    wait_until("all are finished", WAIT, || {
        offsets(&relay, "delivered") == (0..40).filter(|&it| it != 7).collect()
            && offsets(&relay, "dead_lettered") == [7].into()
    });
    let calls = service.calls();
    assert_eq!(calls.iter().map(|it| offsets_in(it).len()).max(), Some(10));
    assert_eq!(calls[0].header("content-type"), Some("application/json"));
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_each_record_has_its_own_result_and_a_key_keeps_its_order() {
    let (rig, has_failed) = (
        rig_on(test_broker()).await,
        Arc::new(AtomicBool::new(false)),
    );
    let service = Service::start(move |call| {
        let results = offsets_in(call).into_iter().map(|offset| match offset {
            7 => json!({"status": 422, "error": "no address"}),
            20 if !has_failed.swap(true, SeqCst) => json!({"status": 500}),
            _ => json!({"status": 200}),
        });
        (
            StatusCode::MULTI_STATUS,
            Json(json!({"results": Value::from_iter(results)})),
        )
            .into_response()
    })
    .await;
    produce(&rig, 20);
    rig.send((20..40).map(|_| BaseRecord::to(&rig.topic).key("one").payload("1")));
    relay_all_but_7(&rig, &service);
    assert_eq!(errors_of_dead_letters(&rig), ["HTTP 422: no address"]);
    let sent = Vec::from_iter(
        service
            .calls()
            .iter()
            .flat_map(offsets_in)
            .filter(|&it| it >= 20),
    );
    assert!(
        sent.len() > 20 && sent.ends_with(&Vec::from_iter(20..40)),
        "{sent:?}"
    );
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_is_refused_whole_costs_only_its_bad_record() {
    let rig = rig_on(None).await;
    let service = Service::start(|call| match offsets_in(call).contains(&7) {
        true => StatusCode::UNPROCESSABLE_ENTITY.into_response(),
        false => ().into_response(),
    })
    .await;
    produce(&rig, 40);
    relay_all_but_7(&rig, &service);
}
