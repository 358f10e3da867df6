//! What the commands ask of a broker, as a proxy before it sees that.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use super::{Record, Topics, assert_has};
use crate::rig::{real_broker, test_broker};
use crate::support::{lab, text};

const PRODUCE: i64 = 0;
const FETCH: i64 = 1;
/// The codecs' numbers in a batch's attributes.
const NONE: i64 = 0;
const GZIP: i64 = 1;
const LZ4: i64 = 3;

#[derive(Debug, Default)]
struct Seen {
    fetch_waits: BTreeSet<i64>,
    acks: BTreeSet<i64>,
    /// Of each write.
    codecs: Vec<i64>,
    is_idempotent: BTreeSet<bool>,
    most_writes_in_flight: usize,
}

/// A big-endian, signed number.
fn number(bytes: &[u8], at: usize, size: usize) -> i64 {
    let first = i64::from(bytes[at].cast_signed());
    (bytes[at + 1..at + size].iter()).fold(first, |all, &byte| all << 8 | i64::from(byte))
}

impl Seen {
    fn note(&mut self, request: &[u8]) {
        let (key, version) = (number(request, 0, 2), number(request, 2, 2));
        let after_client_id = &request[10 + number(request, 8, 2) as usize..];
        if key == FETCH {
            // After the header's tags and the replica's id, in the versions that have those.
            let at = usize::from(version >= 12) + if version < 15 { 4 } else { 0 };
            self.fetch_waits.insert(number(after_client_id, at, 4));
        } else if key == PRODUCE {
            // A null transactional id, with the header's tags if any, has two bytes in each version.
            self.acks.insert(number(after_client_id, 2, 2));
            // The one batch has the base offset 0 and the magic 2, and only tags follow it.
            let is_batch = |rest: &&[u8]| {
                let after = rest.len() as i64 - 12 - number(rest, 8, 4);
                number(rest, 0, 8) == 0 && rest[16] == 2 && (0..=3).contains(&after)
            };
            let mut rests = (0..).map(|at| &after_client_id[at..]);
            let batch = rests.find(is_batch).unwrap();
            self.codecs.push(number(batch, 21, 2) & 7);
            self.is_idempotent.insert(number(batch, 43, 8) >= 0);
        }
    }
}

/// Passes each request or response on, after `look`.
fn forward(mut from: TcpStream, mut to: TcpStream, mut look: impl FnMut(&mut [u8])) {
    let mut pass_one = || {
        let mut size = [0; 4];
        from.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        from.read_exact(&mut frame)?;
        look(&mut frame);
        to.write_all(&[&size[..], &frame].concat())
    };
    while pass_one().is_ok() {}
    _ = to.shutdown(Shutdown::Both);
}

/// Returns its address, which it also puts in place of the one that the broker advertises.
fn start_proxy(broker: String, seen: Arc<Mutex<Seen>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let [advertised, own] = [&broker, &address].map(|address| {
        let (host, port) = address.split_once(':').unwrap();
        [host.as_bytes(), &port.parse::<i32>().unwrap().to_be_bytes()].concat()
    });
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(&broker).unwrap();
            let (to_client, to_server) = (client.try_clone().unwrap(), server.try_clone().unwrap());
            // By their correlation ids.
            let in_flight = Arc::new(Mutex::new(BTreeSet::new()));
            let (seen, sent) = (Arc::clone(&seen), Arc::clone(&in_flight));
            let on_request = move |request: &mut [u8]| {
                let (mut seen, mut sent) = (seen.lock().unwrap(), sent.lock().unwrap());
                seen.note(request);
                sent.extend((number(request, 0, 2) == PRODUCE).then(|| number(request, 4, 4)));
                seen.most_writes_in_flight = seen.most_writes_in_flight.max(sent.len());
            };
            let (advertised, own) = (advertised.clone(), own.clone());
            let on_response = move |response: &mut [u8]| {
                // A distant broker, so that requests can overlap.
                thread::sleep(Duration::from_millis(20));
                in_flight.lock().unwrap().remove(&number(response, 0, 4));
                let at = response.windows(own.len()).position(|it| it == advertised);
                if let Some(at) = at {
                    response[at..at + own.len()].copy_from_slice(&own);
                }
            };
            thread::spawn(move || forward(client, to_server, on_request));
            thread::spawn(move || forward(server, to_client, on_response));
        }
    });
    address
}

#[track_caller]
fn watch(topics: &Topics, line: &str, variables: &[(&str, &str)], code: i32) -> Seen {
    let seen = Arc::default();
    let broker = topics.config.get("bootstrap.servers").unwrap();
    let proxy = start_proxy(broker.to_owned(), Arc::clone(&seen));
    let mut command = lab(["dead-letters"]);
    command.args(line.split(' ')).arg(&topics.dlt);
    command.args(["--progress-topic", &topics.progress]);
    command.args(["--bootstrap-server", &proxy]);
    let output = command.envs(variables.iter().copied()).output().unwrap();
    assert_eq!(output.status.code(), Some(code), "{}", text(&output));
    std::mem::take(&mut *seen.lock().unwrap())
}

fn of_size(topics: &Topics, name: impl ToString, bytes: usize) -> Record {
    Record {
        value: Some(vec![b'x'; bytes]),
        ..topics.failed(name, "error")
    }
}

#[test]
fn either_broker_a_fetch_gives_tiered_storage_seconds_or_what_the_user_says() {
    let topics = Topics::new(test_broker());
    topics.write([0, 1].map(|partition| topics.failed(partition, "error").on(partition)));
    assert_eq!(watch(&topics, "list", &[], 0).fetch_waits, [5000].into());
    let given = [("KAFKA_FETCH_WAIT_MAX_MS", "700")];
    assert_eq!(watch(&topics, "list", &given, 0).fetch_waits, [700].into());
}

#[test]
fn either_broker_a_replay_compresses_nothing_unasked_and_obeys_the_user() {
    let topics = Topics::new(test_broker());
    topics.write((0..200).map(|name| of_size(&topics, name, 1000)));
    let replay = "replay --yes --overtaken write --again --rate 100000";

    let seen = watch(&topics, replay, &[], 0);
    assert_eq!(BTreeSet::from_iter(seen.codecs), [NONE].into());
    assert_eq!(
        (seen.acks, seen.is_idempotent),
        ([-1].into(), [true].into())
    );

    let given = [
        ("KAFKA_COMPRESSION_TYPE", "lz4"),
        ("KAFKA_ENABLE_IDEMPOTENCE", "False"),
        ("KAFKA_ACKS", "1"),
        ("KAFKA_MAX_IN_FLIGHT", "5"),
    ];
    let seen = watch(&topics, replay, &given, 0);
    assert!(seen.codecs.contains(&LZ4) && !seen.codecs.contains(&GZIP));
    assert_eq!(
        (seen.acks, seen.is_idempotent),
        ([-1].into(), [false].into())
    );
    assert_eq!(seen.most_writes_in_flight, 1);
    let twice = (0..400).map(|count| (count % 200).to_string());
    assert_eq!(topics.replayed(), Vec::from_iter(twice));
}

#[test]
#[ignore = "needs a real Kafka"]
fn real_kafka_only_a_record_that_was_too_large_is_compressed_and_it_keeps_its_place() {
    for (rate, limit, size) in [(100, "2000", 5000), (100_000, "1000000", 2_000_000)] {
        let topics = Topics::new(Some(real_broker()));
        topics.recreate(&topics.topic, &[("max.message.bytes", limit)]);
        let sizes = [("a", 1), ("large", size), ("b", 1), ("c", 1)];
        topics.write(sizes.map(|(name, bytes)| of_size(&topics, name, bytes)));
        let replay = format!("replay --yes --overtaken write --again --rate {rate}");

        let seen = watch(&topics, &replay, &[], 0);
        assert_eq!(seen.codecs.iter().filter(|&&it| it != NONE).count(), 1);
        assert_eq!(topics.replayed(), ["a", "large", "b", "c"]);

        let seen = watch(&topics, &replay, &[("KAFKA_COMPRESSION_CODEC", "none")], 1);
        assert_eq!(BTreeSet::from_iter(seen.codecs), [NONE].into());
        assert_eq!(topics.replayed()[4..], ["a", "b", "c"]);
    }
}

#[test]
fn a_large_record_holds_up_no_other_where_compression_is_refused() {
    let topics = Topics::new(None);
    topics.write(["large", "small"].map(|name| topics.failed(name, "error")));
    let answers = [
        // To the mark that a replay has begun.
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNSUPPORTED_FOR_MESSAGE_FORMAT,
    ];
    let broker = topics.embedded.as_ref().unwrap();
    broker.request_errors(RDKafkaApiKey::Produce, &answers);
    assert_has(
        &topics.run("replay --yes --overtaken write", 1),
        &["first 0@0", "too large"],
    );
    assert_eq!(topics.replayed(), ["small"]);
}

/// A value is refused only where it is read.
#[test]
fn the_commands_read_the_settings_that_keep_a_connection_alive() {
    let topics = Topics::new(None);
    let broker = topics.config.get("bootstrap.servers").unwrap();
    for variable in ["KAFKA_SOCKET_KEEPALIVE_ENABLE", "KAFKA_METADATA_MAX_AGE_MS"] {
        let run = lab(["run", "no-retry-loses", "--bootstrap-server", broker]);
        for mut command in [topics.command("list"), run] {
            let output = command.env(variable, "no good").output().unwrap();
            assert_eq!(output.status.code(), Some(2));
            assert_has(&text(&output), &[variable]);
        }
    }
}
