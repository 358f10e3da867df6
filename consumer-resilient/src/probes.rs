//! `METRICS_ADDR`: `/metrics` for Prometheus, and `/health` and `/ready` for an orchestrator.

use std::future::pending;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use common::Shutdown;
use common::settings::Address;
use kafka_retry::Handle;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use tokio::sync::watch;

/// Few, so that its clients cannot use up the open files that the calls need.
const MAX_CONNECTIONS: u32 = 32;

pub(crate) const CALL_TIMES: &str = "relay_call_duration_seconds";
const CALL_TIME_BUCKETS: [f64; 13] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0,
];

/// How far the start has come.
pub(crate) enum Stage {
    WaitingForTopics,
    WaitingForService,
    Running(Handle),
}

/// Serves in the background, for as long as the process lives. Returns where to report the stage.
pub(crate) async fn serve(
    address: Option<Address>,
    shutdown: &Shutdown,
) -> anyhow::Result<watch::Sender<Stage>> {
    let (reporter, stage) = watch::channel(Stage::WaitingForTopics);
    let Some(Address(address)) = address else {
        return Ok(reporter);
    };
    let listener = serve::listen("METRICS_ADDR", address).await?;
    let recorder = (PrometheusBuilder::new())
        .set_buckets_for_metric(Matcher::Full(CALL_TIMES.to_owned()), &CALL_TIME_BUCKETS)?
        .install_recorder()?;
    let (page, shutdown) = (recorder.clone(), shutdown.clone());
    let ready = async move || match why_not_ready(&stage.borrow(), &shutdown) {
        None => (StatusCode::OK, "ready\n".to_owned()),
        Some(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
    };
    let routes = Router::new()
        .route("/metrics", get(async move || page.render()))
        .route("/health", get("ok\n"))
        .route("/ready", get(ready));
    tokio::spawn(serve::serve(listener, routes, MAX_CONNECTIONS, pending()));
    tokio::spawn(async move {
        loop {
            // Samples pile up otherwise, if nobody scrapes.
            recorder.run_upkeep();
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    });
    Ok(reporter)
}

/// A service that fails later is no reason: another member would meet the same one.
fn why_not_ready(stage: &Stage, shutdown: &Shutdown) -> Option<String> {
    let reason = match stage {
        _ if shutdown.is_cancelled() => "stopping",
        Stage::WaitingForTopics => "starting: waiting for the broker and the topics",
        Stage::WaitingForService => "starting: waiting for the service",
        Stage::Running(consumer) => match consumer.state() {
            state if !state.is_broker_in_reach => "no broker in reach",
            state if !state.missing_topics.is_empty() => {
                return Some(format!(
                    "no such topic: {}",
                    state.missing_topics.join(", ")
                ));
            }
            state if !state.is_member => "not a member of the group",
            _ => return None,
        },
    };
    Some(reason.to_owned())
}
