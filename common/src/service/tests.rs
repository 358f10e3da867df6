use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

/// Makes one call to a server that gives `answer`, and returns the result and the request.
async fn call_answered_with(
    answer: &'static str,
    timeout: &str,
) -> (Result<(), CallError>, Vec<u8>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/service", listener.local_addr().unwrap());
    let variables = [
        ("KAFKA_GROUP_ID", "grüppe"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &url),
        ("SERVICE_TIMEOUT_MS", timeout),
    ];
    let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\xff\x00") && socket.read_buf(&mut request).await.unwrap() > 0 {}
        socket.write_all(answer.as_bytes()).await.unwrap();
        (socket, request)
    };
    let (result, (_socket, request)) = tokio::join!(
        service.send("a-b", 2, 7, Some(b"user-1"), Some(b"\xff\x00")),
        server
    );
    (result, request)
}

#[tokio::test]
async fn a_call_carries_the_records_place_the_group_and_the_bytes() {
    let (result, request) = call_answered_with("HTTP/1.1 204 No Content\r\n\r\n", "30s").await;
    result.unwrap();
    assert!(request.ends_with(b"\r\n\r\n\xff\x00"));
    let request = String::from_utf8_lossy(&request);
    for part in [
        "POST /service ",
        "x-record-key: user-1\r\n",
        "idempotency-key: a-b-2-7\r\n",
        "x-consumer-group: grüppe\r\n",
    ] {
        assert!(request.contains(part), "{part} is not in {request}");
    }
}

#[tokio::test]
async fn silence_and_redirects_are_failures() {
    let (silence, _) = call_answered_with("", "500").await;
    assert!(
        silence
            .unwrap_err()
            .to_string()
            .contains("SERVICE_TIMEOUT_MS")
    );
    let (redirect, _) = call_answered_with(
        "HTTP/1.1 302 Found\r\nLocation: /\r\nContent-Length: 0\r\n\r\n",
        "30s",
    )
    .await;
    assert_eq!(redirect.unwrap_err().to_string(), "HTTP 302");
}

#[tokio::test]
async fn the_status_decides_when_the_body_never_ends() {
    let endless = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n";
    let call = call_answered_with(endless, "24h");
    let (result, _) = tokio::time::timeout(Duration::from_secs(60), call)
        .await
        .unwrap();
    result.unwrap();
}

#[cfg(feature = "tls")]
#[tokio::test]
async fn a_connection_that_never_comes_about_is_no_slow_call() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}/", silent.local_addr().unwrap());
    let variables = [
        ("KAFKA_GROUP_ID", "g"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &url),
    ];
    let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
    let result = service.send("t", 0, 0, None, None).await;
    assert!(
        matches!(result, Err(CallError::Unreachable(_))),
        "{result:?}"
    );
}

#[tokio::test]
async fn a_stalled_call_stays_open_and_owes_its_body() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/service", listener.local_addr().unwrap());
    let variables = [
        ("KAFKA_GROUP_ID", "g"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &url),
    ];
    let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
    let (value, time) = (Some(b"value".to_vec()), rdkafka::Timestamp::NotAvailable);
    let record = rdkafka::message::OwnedMessage::new(value, None, "t".into(), time, 0, 0, None);
    service.start_stalled_call(&record);
    let (mut socket, _) = listener.accept().await.unwrap();
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap());
    }
    let head = String::from_utf8(head).unwrap();
    assert!(head.contains("content-length: 1\r\n"), "{head}");
    let more = tokio::time::timeout(Duration::from_millis(200), socket.read_u8()).await;
    assert!(more.is_err(), "{more:?}");
}

#[tokio::test]
async fn a_simulated_call_only_asks_a_real_service_once_whether_it_keeps_a_ledger() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/orders?key=1", listener.local_addr().unwrap());
    let variables = [
        ("KAFKA_GROUP_ID", "g"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &url),
        ("KAFKA_SIMULATE_EXTERNAL", "true"),
    ];
    let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
    let requests = std::cell::RefCell::new(Vec::new());
    let accept_anything = async {
        loop {
            let (mut socket, _) = listener.accept().await.unwrap();
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                head.push(socket.read_u8().await.unwrap().into());
            }
            requests
                .borrow_mut()
                .extend(head.lines().next().map(String::from));
            let answer = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}";
            socket.write_all(answer).await.unwrap();
        }
    };
    let calls = async {
        for offset in 0..3 {
            service.send("t", 0, offset, None, None).await.unwrap();
        }
    };
    tokio::select! {
        _ = accept_anything => {}
        () = calls => {}
    }
    assert_eq!(requests.take(), ["GET /ledger HTTP/1.1"]);
}
