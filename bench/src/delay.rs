//! A proxy on loopback that makes a broker seem far away.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// A larger answer holds records, and no broker's address.
const LARGEST_METADATA: usize = 64 << 10;

/// It serves until the process ends.
pub(crate) struct DelayProxy {
    pub(crate) address: String,
    relayed_bytes: Arc<AtomicU64>,
}

#[derive(Clone)]
struct Link {
    one_way: Duration,
    /// The broker's host and port as its answers name them, and the proxy's in their place.
    broker: Vec<u8>,
    proxy: Vec<u8>,
    relayed_bytes: Arc<AtomicU64>,
}

impl DelayProxy {
    pub(crate) fn start(broker: &str, round_trip: Duration) -> Result<Self> {
        let port = (broker.strip_prefix("127.0.0.1:")).and_then(|port| port.parse::<u16>().ok());
        let port = port.context("the far workloads need one broker, at 127.0.0.1:PORT")?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?;
        let as_named = |port: u16| [b"127.0.0.1", &i32::from(port).to_be_bytes()[..]].concat();
        let link = Link {
            one_way: round_trip / 2,
            broker: as_named(port),
            proxy: as_named(address.port()),
            relayed_bytes: Arc::default(),
        };
        let relayed_bytes = Arc::clone(&link.relayed_bytes);
        spawn(move || {
            for client in listener.incoming().flatten() {
                if let Err(error) = link.connect(client, port) {
                    eprintln!("the delay proxy cannot reach the broker: {error}");
                }
            }
        });
        Ok(Self {
            address: address.to_string(),
            relayed_bytes,
        })
    }

    pub(crate) fn relayed_bytes(&self) -> u64 {
        self.relayed_bytes.load(Relaxed)
    }
}

impl Link {
    fn connect(&self, client: TcpStream, port: u16) -> std::io::Result<()> {
        let broker = TcpStream::connect(("127.0.0.1", port))?;
        self.relay(client.try_clone()?, broker.try_clone()?)?;
        self.relay(broker, client)
    }

    fn relay(&self, mut from: TcpStream, mut to: TcpStream) -> std::io::Result<()> {
        to.set_nodelay(true)?;
        let (link, (sender, under_way)) = (self.clone(), channel::<(Instant, Vec<u8>)>());
        spawn(move || {
            while let Ok(mut message) = read_message(&mut from) {
                link.relayed_bytes.fetch_add(message.len() as u64, Relaxed);
                link.rename_broker(&mut message);
                let _ = sender.send((Instant::now() + link.one_way, message));
            }
        });
        spawn(move || {
            let _ = under_way.iter().try_for_each(|(due, message)| {
                sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&message)
            });
            let _ = to.shutdown(Shutdown::Both);
        });
        Ok(())
    }

    fn rename_broker(&self, message: &mut [u8]) {
        while message.len() <= LARGEST_METADATA
            && let Some(at) = (message.windows(self.broker.len())).position(|it| it == self.broker)
        {
            message[at..][..self.proxy.len()].copy_from_slice(&self.proxy);
        }
    }
}

/// With the four bytes of its length.
fn read_message(from: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut message = Vec::with_capacity(4 + u32::from_be_bytes(length) as usize);
    message.extend(length);
    (from.take(u32::from_be_bytes(length).into())).read_to_end(&mut message)?;
    Ok(message)
}

#[test]
fn an_answer_takes_the_round_trip_and_names_the_proxy_as_the_broker() -> Result<()> {
    let naming = |port: u16| [b"\0\0\0\x0d127.0.0.1\0\0", &port.to_be_bytes()[..]].concat();
    let broker = TcpListener::bind("127.0.0.1:0")?;
    let (address, round_trip) = (broker.local_addr()?, Duration::from_millis(50));
    let proxy = DelayProxy::start(&address.to_string(), round_trip)?;

    let (mut client, began) = (TcpStream::connect(&proxy.address)?, Instant::now());
    client.write_all(b"\0\0\0\x01?")?;
    let mut served = broker.accept()?.0;
    assert_eq!(read_message(&mut served)?, b"\0\0\0\x01?");
    served.write_all(&naming(address.port()))?;
    assert_eq!(
        read_message(&mut client)?,
        naming(client.peer_addr()?.port())
    );
    assert!(began.elapsed() >= round_trip);
    Ok(())
}
