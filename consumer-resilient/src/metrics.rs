//! `GET /metrics`: what the library reports to the `metrics` facade, for Prometheus.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;

/// Serves in the background, for as long as the process lives.
pub(crate) async fn serve(address: SocketAddr) -> anyhow::Result<()> {
    let listener = common::server::listen("METRICS_ADDR", address).await?;
    let recorder = PrometheusBuilder::new().install_recorder()?;
    let page = recorder.clone();
    let routes = Router::new()
        .route("/metrics", get(async move || page.render()))
        .route("/health", get("ok\n"));
    tokio::spawn(axum::serve(listener, routes).into_future());
    tokio::spawn(async move {
        loop {
            // Samples pile up otherwise, if nobody scrapes.
            recorder.run_upkeep();
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    });
    Ok(())
}
