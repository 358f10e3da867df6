//! All three servers close what a client leaves hanging, and go on answering meanwhile.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use rdkafka::mocking::MockCluster;

use crate::rig::WAIT;
use crate::support::{RETRY_LAB, Running};

const MIB: usize = 1024 * 1024;

struct Server {
    process: Running,
    address: String,
}

impl Server {
    /// With 100 open files at most.
    fn start(name: &str, broker: &str) -> Self {
        Self::with_files_in_use(0, name, broker)
    }

    fn with_files_in_use(files: usize, name: &str, broker: &str) -> Self {
        let mut command = Command::new("/bin/bash");
        // It would inherit the sockets of every test's embedded broker.
        let script = r#"
            for fd in {3..99}; do eval "exec $fd>&-"; done
            for ((fd = 100 - $2; fd < 100; fd++)); do eval "exec $fd</dev/null"; done
            ulimit -n 100 && exec "$0" service "$1""#;
        command
            .args(["-c", script, RETRY_LAB, name, &files.to_string()])
            .env_clear();
        let process = Running::start(command.envs([
            ("LISTEN_ADDR", "127.0.0.1:0"),
            ("METRICS_ADDR", "127.0.0.1:0"),
            ("KAFKA_BOOTSTRAP_SERVER", broker),
            ("PERCENT_OF_ERROR", "0"),
            ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ]));
        let address = process.url_after("address=127.0.0.1:")["http://".len()..].to_owned();
        Self { process, address }
    }

    fn send(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(WAIT)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    fn post(&self, path: &str, length: usize, more: &str) -> TcpStream {
        self.send(&format!(
            "POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
             Content-Length: {length}\r\n{more}\r\n"
        ))
    }
}

fn status(mut stream: TcpStream) -> String {
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into_owned()
}

#[track_caller]
fn assert_closed_unanswered(mut stream: TcpStream) {
    let read = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(
        matches!(read, Ok(0) | Err(ErrorKind::ConnectionReset)),
        "{read:?}"
    );
}

#[test]
fn silent_and_half_sent_requests_are_closed_and_health_answers_at_the_file_limit() {
    let cluster = MockCluster::new(1).unwrap();
    let servers = ["mock-service", "lag-ui", "resilient-consumer"]
        .map(|name| Server::start(name, &cluster.bootstrap_servers()));
    let mut hanging = Vec::new();
    for (server, limit) in servers.iter().zip([50, 50, 32]) {
        let starts = ["", "GET /health HTTP/1.1\r\nHo"].into_iter().cycle();
        hanging.extend(starts.take(100).map(|start| server.send(start)));
        assert_eq!(status(server.send("GET /health HTTP/1.0\r\n\r\n")), "200");
        let at_the_limit = format!("{limit} connections are open");
        server.process.wait_for(&["WARN", &at_the_limit]);
    }
    hanging.push(servers[0].post("/service", 10, ""));
    hanging.into_iter().for_each(assert_closed_unanswered);
    for server in &servers {
        server.process.wait_for(&["WARN", "sent no whole request"]);
    }
}

#[test]
fn a_server_whose_files_run_out_before_its_limit_makes_room_too() {
    let server = Server::with_files_in_use(70, "mock-service", "");
    let _silent = [(); 100].map(|()| server.send(""));
    assert_eq!(status(server.send("GET /health HTTP/1.0\r\n\r\n")), "200");
    server.process.wait_for(&["WARN", "Too many open files"]);
    // The answer did not have to wait for their deadline.
    assert_eq!(server.process.lines_with("sent no whole request"), [""; 0]);
}

#[test]
fn only_a_few_large_bodies_are_read_at_once_and_one_over_the_limit_is_not_asked_for() {
    let server = Server::start("mock-service", "");
    let expect = "Expect: 100-continue\r\n";
    assert_eq!(status(server.post("/service", 16 * MIB + 1, expect)), "413");
    assert_eq!(status(server.post("/holds", MIB, expect)), "413");
    assert_eq!(status(server.post("/service", 16 * MIB, expect)), "100");
    // A client that reads only once it has sent everything gets the answer too.
    let (mut eager, body) = (server.post("/service", 17 * MIB, ""), vec![0; 17 * MIB]);
    eager.write_all(&body).unwrap();
    assert_eq!(status(eager), "413");

    // More than the sockets' buffers hold, so a write ends only if the server reads.
    let stall = |timeout| {
        let mut stream = server.post("/service", 16 * MIB, "");
        stream.set_write_timeout(Some(timeout)).unwrap();
        stream.write_all(&body[..16 * MIB - 1]).map(|()| stream)
    };
    let stalled = [(); 4].map(|()| stall(WAIT).unwrap());
    assert!(stall(Duration::from_millis(300)).is_err());
    assert_eq!(status(server.post("/service", 0, "")), "200");
    drop(stalled);
    let mut last = stall(WAIT).unwrap();
    last.write_all(&[0]).unwrap();
    assert_eq!(status(last), "200");
}

#[test]
fn a_connection_that_stays_open_after_a_refused_body_can_be_closed_to_make_room() {
    let server = Server::start("mock-service", "");
    let _open = [(); 100].map(|()| {
        let (mut stream, mut answer) = (server.post("/holds", 70_000, ""), String::new());
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.contains("connection: close"), "{answer}");
        stream
    });
    assert_eq!(status(server.send("GET /health HTTP/1.0\r\n\r\n")), "200");
    assert_eq!(server.process.lines_with("sent no whole request"), [""; 0]);
}
