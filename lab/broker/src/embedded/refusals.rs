//! What the embedded broker's log shows of a client that cannot talk to it.
//!
//! Two of its answers are malformed in ways that only librdkafka overlooks: the one to ApiVersions
//! from version 3 has a wrong array length, and the one to Metadata from version 9 a byte too many.
//! Offering older versions is no cure. A client asks for the first before it knows what is offered,
//! and without the topic ids of the second, `group.protocol=consumer` cannot work.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// A client that has understood the answer to ApiVersions asks something else at once.
const SILENCE: Duration = Duration::from_secs(3);
/// An older librdkafka hangs up after Metadata too, but once for each client. Sarama tries four times.
const HANG_UPS: u32 = 4;

enum Suspect {
    /// It has asked for nothing but the versions, at first in this one.
    Versions(i16, Instant),
    /// Its last request was for metadata, in a version that our own clients do not use.
    Metadata,
}

#[derive(Default)]
pub(super) struct Refusals {
    /// By the connection's address.
    suspects: BTreeMap<String, Suspect>,
    hang_ups: u32,
    unsupported: Option<String>,
    has_member: bool,
}

impl Refusals {
    pub(super) fn read(&mut self, message: &str, now: Instant) {
        let event = message.strip_prefix("Broker 1: ");
        let Some((what, peer)) = event.and_then(|event| event.split_once(" from ")) else {
            return;
        };
        if let Some(request) = what.strip_prefix("unsupported ") {
            self.unsupported = Some(request.to_owned());
        } else if let Some((peer, _)) = peer.split_once(" closed: ")
            && let Some(Suspect::Metadata) = self.suspects.get(peer)
        {
            self.suspects.remove(peer);
            self.hang_ups += 1;
        } else if let Some(request) = what.strip_prefix("Received ")
            && let Some((api, version)) = request.split_once("RequestV")
            && let Ok(version) = version.parse()
        {
            self.has_member |= ["JoinGroup", "ConsumerGroupHeartbeat"].contains(&api);
            let suspect = match (api, version, self.suspects.remove(peer)) {
                // librdkafka falls back from 3, and may then leave the connection idle.
                ("ApiVersion", _, Some(earlier @ Suspect::Versions(4.., _))) => earlier,
                ("ApiVersion", 3.., _) => Suspect::Versions(version, now),
                ("Metadata", 9..=12, _) => Suspect::Metadata,
                _ => return,
            };
            self.suspects.insert(peer.to_owned(), suspect);
        }
    }

    pub(super) fn explain(&self, now: Instant) -> Option<String> {
        let gave_up = |it: &Suspect| matches!(it, Suspect::Versions(_, at) if now >= *at + SILENCE);
        let why = if self.has_member {
            return None;
        } else if let Some(request) = &self.unsupported {
            format!("that does not serve its {request}")
        } else if self.suspects.values().any(gave_up) {
            "it asked for the API versions, and for nothing after the answer".to_owned()
        } else if self.hang_ups >= HANG_UPS {
            "it hung up after each answer about the topics".to_owned()
        } else {
            return None;
        };
        Some(format!(
            "The program's Kafka client cannot talk to the embedded broker: {why}. \
             Use a real one: --broker kafka"
        ))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;

    use super::*;
    use crate::Embedded;

    const VERSIONS: i16 = 18;
    const METADATA: i16 = 3;
    const CREATE_TOPICS: i16 = 19;

    /// Sends the requests on each of so many connections to the real mock, as a client would.
    fn explanation(connections: u32, requests: &[(i16, i16)]) -> String {
        let broker = Embedded::start(true).unwrap();
        for _ in 0..connections {
            let address = broker.config.get("bootstrap.servers").unwrap();
            let mut stream = TcpStream::connect(address).unwrap();
            for (api, version) in requests {
                // Zeros make a correlation id, an empty client id and a body that asks for nothing.
                let header = [[0, 0], [0, 20], api.to_be_bytes(), version.to_be_bytes()];
                stream
                    .write_all(&[header.as_flattened(), &[0; 16]].concat())
                    .unwrap();
                _ = stream.read(&mut [0; 4096]);
            }
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            match broker.incompatibility() {
                Some(explanation) => return explanation,
                None => assert!(Instant::now() < deadline, "{requests:?}"),
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    #[test]
    fn the_openings_of_franz_go_java_and_sarama_are_recognised() {
        for (connections, requests, expected) in [
            (1, &[(VERSIONS, 5)][..], "API versions"),
            (1, &[(VERSIONS, 5), (VERSIONS, 0)], "API versions"),
            (
                4,
                &[(VERSIONS, 3), (VERSIONS, 0), (METADATA, 11)],
                "hung up",
            ),
            (1, &[(CREATE_TOPICS, 2)], "CreateTopicsRequestV2"),
        ] {
            let explanation = explanation(connections, requests);
            assert!(explanation.contains(expected), "{explanation}");
            assert!(explanation.ends_with("--broker kafka"));
        }
    }

    #[test]
    fn neither_an_idle_librdkafka_nor_a_client_that_joins_is_blamed() {
        let now = Instant::now();
        for (requests, is_blamed) in [
            ("ApiVersionRequestV3", true),
            ("ApiVersionRequestV3 ApiVersionRequestV0", false),
            (
                "ApiVersionRequestV4 ApiVersionRequestV0 MetadataRequestV13",
                false,
            ),
            ("JoinGroupRequestV5 ApiVersionRequestV4", false),
        ] {
            let mut refusals = Refusals::default();
            for request in requests.split(' ') {
                refusals.read(
                    &format!("Broker 1: Received {request} from 127.0.0.1:1"),
                    now,
                );
            }
            assert_eq!(refusals.explain(now), None);
            assert_eq!(
                refusals.explain(now + SILENCE).is_some(),
                is_blamed,
                "{requests}"
            );
        }
    }
}
