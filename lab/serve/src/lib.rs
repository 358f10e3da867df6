//! Binding a server's port, and serving it so that no slow client holds it up.

mod bodies;
mod connections;
mod origin;
mod refusal;
mod waits;

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Context, bail};
use axum::Router;
use axum::routing::get;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tracing::info;

pub use self::connections::serve;
pub use self::origin::{guard, is_cross_site, objection};
pub use self::refusal::{ErrorBody, Refusal, limit_bodies};

/// A little more than the most calls that `resilient-consumer` makes at once.
const MAX_CONNECTIONS: u64 = 10_240;
/// For the ledger's files and the Kafka clients' sockets.
const SPARE_FILES: u64 = 128;

/// Listens on `address`, which came from `variable`, and logs the address that it really got.
pub async fn listen(variable: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = match TcpListener::bind(address).await {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            bail!("{address} is taken: stop what listens there, or set {variable} to another port")
        }
        bound => bound.with_context(|| format!("cannot listen on {variable}={address}"))?,
    };
    let address = listener.local_addr()?;
    info!(event = "listening", %address, "listening");
    Ok(listener)
}

/// Serves `routes` and `GET /health` on as many connections as can be had, until `shutdown` completes.
pub async fn serve_with_health(
    listener: TcpListener,
    routes: Router,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let routes = routes.route("/health", get("ok\n"));
    serve(listener, routes, connection_limit()?, shutdown).await;
    Ok(())
}

/// As many as the limit on open files allows, once that is raised as far as needed.
fn connection_limit() -> anyhow::Result<u32> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = (MAX_CONNECTIONS + SPARE_FILES).min(hard);
    let is_allowed = soft >= wanted || setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).is_ok();
    let files = if is_allowed { wanted } else { soft };
    Ok(files.saturating_sub(SPARE_FILES).max(files / 2) as u32)
}
