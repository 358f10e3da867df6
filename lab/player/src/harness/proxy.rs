//! Stands in front of a database or any other TCP service, and brings the trial's faults to it.
//!
//! It knows no protocol. A write that carries an id is a call: it waits for as long as the mock
//! service takes, and where that fails the connection is cut before the write gets through.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use mock_service::api::MockClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::gateway::Gateway;
use crate::scenario::Target;

/// Where no id shows, this share of the writes are calls. With all, hardly a login would get through
/// a flaky service, and a fixed rhythm could always meet the same harmless one.
const SHARE_OF_CALLS: f64 = 0.25;

pub(super) struct Proxy {
    pub(super) gateway: Arc<Gateway>,
    pub(super) mock: MockClient,
    pub(super) address: String,
    pub(super) connections: AtomicU64,
    pub(super) has_seen_an_id: AtomicBool,
    /// Records were stored and no id came by: the connection is encrypted, or the id is binary.
    pub(super) is_blind: AtomicBool,
    pub(super) holds_calls: AtomicBool,
}

impl Proxy {
    pub(super) async fn serve(self: Arc<Self>, member: Target, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            if let Ok((client, _)) = listener.accept().await {
                self.connections.fetch_add(1, Relaxed);
                connections.spawn(Arc::clone(&self).relay(member.clone(), client));
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn relay(self: Arc<Self>, member: Target, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(&self.address).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, mut to_client), (mut from_server, to_server)) =
            (client.split(), server.split());
        let answers = async {
            tokio::io::copy(&mut from_server, &mut to_client).await?;
            to_client.shutdown().await
        };
        tokio::try_join!(self.pass_writes(&member, from_client, to_server), answers).map(drop)
    }

    async fn pass_writes(
        &self,
        member: &Target,
        mut client: ReadHalf<'_>,
        mut server: WriteHalf<'_>,
    ) -> io::Result<()> {
        let (gateway, mut buffer) = (&self.gateway, vec![0; 1 << 20]);
        loop {
            let length = client.read(&mut buffer).await?;
            if length == 0 {
                break;
            }
            let ids = Vec::from_iter(gateway.subject.sample.ids.find(&buffer[..length]));
            let records = BTreeSet::from_iter(gateway.catalog.places(&ids).await);
            self.has_seen_an_id.fetch_or(!records.is_empty(), Relaxed);
            if !records.is_empty() || self.stands_for_a_call().await {
                let ruling = tokio::select! {
                    ruling = gateway.referee.call(member, &records) => ruling,
                    () = self.gives_up_a_held_call(&mut client) => None,
                };
                if !ruling.is_some_and(|ruling| ruling.status().is_success()) {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            }
            server.write_all(&buffer[..length]).await?;
        }
        server.shutdown().await
    }

    /// Whether a write without an id is a call all the same. In an outage nothing gets through.
    async fn stands_for_a_call(&self) -> bool {
        let is_down = (self.mock.faults().await).is_ok_and(|it| it.all.outage_ms > Some(0));
        let is_blind = self.is_blind.load(Relaxed);
        is_down || is_blind && (self.holds_calls.load(Relaxed) || rand::random_bool(SHARE_OF_CALLS))
    }

    /// A write that is merely slow still arrives after its sender has closed, as on any network.
    async fn gives_up_a_held_call(&self, client: &mut ReadHalf<'_>) {
        let has_closed = !matches!(client.peek(&mut [0]).await, Ok(1..));
        if !has_closed || !self.holds_calls.load(Relaxed) {
            std::future::pending().await
        }
    }
}
