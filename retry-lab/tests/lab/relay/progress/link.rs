//! A real broker behind a link that is slow, or breaks.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::support::{PrivateKafka, free_port};

const OFFSET_FETCH: i16 = 9;

pub(super) struct Link {
    /// Its own address goes round the link.
    pub(super) kafka: PrivateKafka,
    pub(super) address: String,
    pub(super) state: Arc<State>,
    _runtime: Runtime,
}

pub(super) struct State {
    round_trip: Duration,
    /// How long it breaks when a client first asks for a commit.
    outage: Option<Duration>,
    pub(super) has_broken: AtomicBool,
    pub(super) bytes_from_broker: AtomicUsize,
    is_down: watch::Sender<bool>,
}

impl Link {
    pub(super) fn start(round_trip: Duration, outage: Option<Duration>) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let behind = format!("127.0.0.1:{}", free_port());
        let kafka = PrivateKafka::start_with("", |port| {
            format!(
                "listeners=PLAINTEXT://127.0.0.1:{port},FAR://{behind},CONTROLLER://127.0.0.1:{}
                 advertised.listeners=PLAINTEXT://127.0.0.1:{port},FAR://{address}
                 listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,FAR:PLAINTEXT\n",
                port + 1
            )
        });
        let state = Arc::new(State {
            round_trip,
            outage,
            has_broken: false.into(),
            bytes_from_broker: 0.into(),
            is_down: watch::Sender::new(false),
        });
        let shared = Arc::clone(&state);
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, behind.clone(), Arc::clone(&shared)));
            }
        });
        Self {
            kafka,
            address,
            state,
            _runtime: runtime,
        }
    }
}

async fn carry(mut client: TcpStream, broker: String, state: Arc<State>) -> std::io::Result<()> {
    let mut broker = TcpStream::connect(broker).await?;
    client.set_nodelay(true)?;
    broker.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_broker, mut to_broker)) =
        (client.split(), broker.split());
    let (answers, mut under_way) = mpsc::unbounded_channel();
    let ask = async {
        loop {
            let frame = read_frame(&mut from_client).await?;
            if let Some(outage) = state.outage
                && frame[4..].starts_with(&OFFSET_FETCH.to_be_bytes())
                && !state.has_broken.swap(true, SeqCst)
            {
                let is_down = state.is_down.clone();
                is_down.send_replace(true);
                tokio::spawn(async move {
                    sleep(outage).await;
                    is_down.send_replace(false)
                });
                return Ok(());
            }
            to_broker.write_all(&frame).await?;
        }
    };
    let receive = async {
        loop {
            let frame = read_frame(&mut from_broker).await?;
            state.bytes_from_broker.fetch_add(frame.len(), SeqCst);
            _ = answers.send((Instant::now() + state.round_trip, frame));
        }
    };
    let answer = async {
        while let Some((due, frame)) = under_way.recv().await {
            sleep_until(due).await;
            to_client.write_all(&frame).await?;
        }
        Ok(())
    };
    let mut is_down = state.is_down.subscribe();
    tokio::select! {
        biased;
        _ = is_down.wait_for(|is_down| *is_down) => Ok(()),
        ended = ask => ended,
        ended = receive => ended,
        ended = answer => ended,
    }
}

/// With its length before it.
async fn read_frame(stream: &mut (impl AsyncReadExt + Unpin)) -> std::io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    let mut frame = vec![0; 4 + length as usize];
    frame[..4].copy_from_slice(&length.to_be_bytes());
    stream.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}
