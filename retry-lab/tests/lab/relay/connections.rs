//! Connections that die when they are used again, and connections that have grown old.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::response::IntoResponse;
use common::kafka::lock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::service::Service;
use super::{get, offsets, produce, relay, rig_on, wait_until_all_are_delivered};
use crate::rig::WAIT;
use crate::support::{Running, wait_until};

/// Hands each connection to `serve`, with its number. Returns the URL.
async fn listen<F: Future<Output: Send> + Send + 'static>(
    serve: impl Fn(TcpStream, usize) -> F + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for number in 0.. {
            let (socket, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(socket, number));
        }
    });
    url
}

/// `None` if the relay has closed the connection.
async fn read_call(socket: &mut TcpStream) -> Option<String> {
    let mut request = Vec::new();
    while !request.ends_with(b"\r\n\r\nvalue") {
        socket
            .read_buf(&mut request)
            .await
            .ok()
            .filter(|&bytes| bytes > 0)?;
    }
    String::from_utf8(request).ok()
}

const ACCEPTED: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

#[tokio::test(flavor = "multi_thread")]
async fn a_reused_connection_that_dies_before_any_answer_is_nobodys_failure() {
    let rig = rig_on(None).await;
    let url = listen(async |mut socket, number| {
        read_call(&mut socket).await?;
        socket.write_all(ACCEPTED).await.ok()?;
        // To close with a request unread is a reset.
        match number % 2 {
            0 => socket.peek(&mut [0]).await.ok().map(drop),
            _ => read_call(&mut socket).await.map(drop),
        }
    })
    .await;
    produce(&rig, 2000);
    let relay = Running::start(&mut relay(&rig, &url));
    wait_until_all_are_delivered(&relay, 2000);
    assert_eq!(offsets(&relay, "attempt_failed"), [].into());
    assert!(!get(&rig, &relay, "/metrics").contains("relay_failed_calls_total"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_record_that_kills_a_new_connection_too_has_failed() {
    let rig = rig_on(None).await;
    let service = Service::start(|call| match call.offset() {
        1 => std::panic::resume_unwind(Box::new("drops the connection")),
        _ => ().into_response(),
    })
    .await;
    produce(&rig, 3);
    let variables = [("CONCURRENCY", "1"), ("UNAVAILABLE_ON", "none")];
    let relay = Running::start(relay(&rig, &service.url).envs(variables));
    wait_until("each record has its fate", WAIT, || {
        offsets(&relay, "dead_lettered") == [1].into()
            && offsets(&relay, "delivered") == [0, 2].into()
    });
    let calls = service.calls();
    assert_eq!(
        Vec::from_iter(calls.iter().map(|it| it.offset())),
        [0, 1, 1, 2]
    );
    assert_ne!(calls[1].port(), calls[2].port());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_joins_a_tcp_balancer_gets_its_share() {
    const AT_ONCE: usize = 32;
    let rig = rig_on(None).await;
    // The connection of each call, and when it came.
    let calls = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&calls);
    let url = listen(move |mut socket, number| {
        let calls = Arc::clone(&noted);
        async move {
            while read_call(&mut socket).await.is_some() {
                lock(&calls).push((number, Instant::now()));
                tokio::time::sleep(Duration::from_millis(500)).await;
                _ = socket.write_all(ACCEPTED).await;
            }
        }
    })
    .await;
    produce(&rig, 10_000);
    let relay = Running::start(relay(&rig, &url).env("CONCURRENCY", AT_ONCE.to_string()));
    wait_until("the relay is at full load", WAIT, || {
        lock(&calls).len() > 4 * AT_ONCE
    });

    // From here on, the balancer gives every other connection to the second replica.
    let newest = lock(&calls).iter().map(|it| it.0).max().unwrap();
    wait_until(
        "only new connections are in use, half of them to the second",
        WAIT,
        || {
            let calls = lock(&calls);
            let latest = || calls.iter().rev().take(4 * AT_ONCE).map(|it| it.0);
            let seconds_share = latest().filter(|number| number % 2 == 1).count();
            latest().all(|number| number > newest) && seconds_share * 10 >= 4 * latest().count()
        },
    );
    let last_calls = BTreeMap::from_iter(lock(&calls).iter().copied());
    let ends = || last_calls.range(..=newest).map(|(_, &at)| at);
    let spread = ends().max().unwrap() - ends().min().unwrap();
    assert!(
        spread > Duration::from_secs(10),
        "all ended within {spread:?}"
    );
    assert_eq!(offsets(&relay, "attempt_failed"), [].into());
}
