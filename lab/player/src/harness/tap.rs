//! Passes all traffic on to the embedded broker. That one describes no group and has no topic
//! settings, so this is where members are seen to join, and where a topic refuses writes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};

use broker::Controls;
use cluster::lock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::wire::{self, Request, Timeouts};

/// Kafka's own `socket.request.max.bytes`.
const MOST_REQUEST_BYTES: u32 = 100 << 20;

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub(super) timeouts: Timeouts,
    pub(super) is_rebalancing: bool,
}

pub(super) struct Tap {
    pub(super) broker: String,
    pub(super) controls: Controls,
    pub(super) groups: Mutex<BTreeMap<String, Group>>,
    /// Also those that do not exist. A consumer of only such topics never joins its group.
    pub(super) asked_topics: Mutex<BTreeSet<String>>,
    pub(super) refusing: Mutex<BTreeSet<String>>,
}

impl Tap {
    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        loop {
            if let Ok((client, _)) = listener.accept().await {
                connections.spawn(Arc::clone(&self).relay(client));
            }
            while connections.try_join_next().is_some() {}
        }
    }

    async fn relay(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut broker = TcpStream::connect(&self.broker).await?;
        client.set_nodelay(true)?;
        broker.set_nodelay(true)?;
        let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) =
            (client.split(), broker.split());
        let requests = async {
            loop {
                let size = from_client.read_u32().await?;
                if size > MOST_REQUEST_BYTES {
                    return Ok(());
                }
                let mut frame = vec![0; 4 + size as usize];
                frame[..4].copy_from_slice(&size.to_be_bytes());
                from_client.read_exact(&mut frame[4..]).await?;
                self.note(wire::request(&frame[4..]));
                to_broker.write_all(&frame).await?;
            }
        };
        tokio::select! {
            ended = requests => ended,
            ended = tokio::io::copy(&mut from_broker, &mut to_client) => ended.map(drop),
        }
    }

    fn note(&self, request: Option<Request>) {
        match request {
            Some(Request::Join { group, timeouts }) => {
                let joined = Group {
                    timeouts,
                    // Only the classic protocol has a SyncGroup to end it.
                    is_rebalancing: timeouts.session.is_some(),
                };
                lock(&self.groups).insert(group, joined);
            }
            Some(Request::Sync { group }) => {
                (lock(&self.groups).entry(group)).and_modify(|it| it.is_rebalancing = false);
            }
            Some(Request::Produce(partitions)) => {
                for (topic, partition) in partitions {
                    if lock(&self.refusing).contains(&topic) {
                        self.controls.refuse_next_write(&topic, partition);
                    }
                }
            }
            Some(Request::Metadata(mut topics)) => {
                // A request by id has no name, and Kafka's own topics are nobody's input.
                topics.retain(|name| !name.is_empty() && !name.starts_with("__"));
                lock(&self.asked_topics).extend(topics);
            }
            None => {}
        }
    }
}
