//! Binding a server's port, and serving it so that no slow client holds it up.

mod bodies;
mod connections;

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::{Context, bail};
use tokio::net::TcpListener;
use tracing::info;

pub use self::bodies::refuse_declared_over;
pub use self::connections::serve;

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
