//! A record's place, key and headers as HTTP headers.
//!
//! Whoever can write to the topic chooses these bytes. So they are encoded, bounded, and kept
//! under a prefix that no other header has.

use std::collections::BTreeMap;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use kafka_retry::{Header, Record};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

/// Many servers refuse a request with over 100 headers, and proxies add their own.
pub(crate) const MAX_FIELDS: usize = 50;

/// These mean the same in HTTP, where libraries look for them by name.
const OWN_NAMES: [&str; 3] = ["content-type", "traceparent", "tracestate"];
/// What the W3C asks everyone to pass on of a `tracestate`.
const MAX_OWN_VALUE_BYTES: usize = 512;

/// An underscore too: Envoy Gateway refuses a request that has one in a header's name.
const IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
/// Servers trim blanks and join repeated headers with commas, and some decoders read `+` as a blank.
const IN_VALUES: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b',').add(b'+').add(b'"');

/// What the HTTP binding of CloudEvents encodes. Some SDKs decode nothing, so no more than that.
const IN_ATTRIBUTES: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b'"');

/// Adds to `headers`, and replaces none of them. Says whether all of the record had room.
pub(crate) fn add(headers: &mut HeaderMap, record: &Record, max_bytes: usize) -> bool {
    if let Ok(topic) = record.topic().parse() {
        headers.insert("kafka-topic", topic);
    }
    headers.insert("kafka-partition", record.partition().into());
    headers.insert("kafka-offset", record.offset().into());
    headers.insert("kafka-attempt", record.attempt().into());
    if let Some(millis) = record.timestamp().to_millis() {
        headers.insert("kafka-timestamp", millis.into());
    }
    if record.value().is_none() {
        headers.insert("kafka-tombstone", HeaderValue::from_static("true"));
    }

    let mut room = Room {
        headers,
        bytes: max_bytes,
        fields: MAX_FIELDS,
    };
    let under_own_names = OWN_NAMES.map(|name| room.add_under_own_name(name, record));
    let attributes = room.add_event_attributes(record);
    let omitted_key = (record.key()).filter(|key| room.add_encoded("kafka-key", key).is_none());
    let omitted_headers = (record.headers().enumerate())
        .filter(|(index, _)| {
            !under_own_names.contains(&Some(*index)) && !attributes.contains(index)
        })
        .filter(|(_, header)| room.add_under_prefix(*header).is_none())
        .count();
    if let Some(key) = omitted_key {
        headers.insert("kafka-omitted-key-bytes", key.len().into());
    }
    if omitted_headers > 0 {
        headers.insert("kafka-omitted-headers", omitted_headers.into());
    }
    omitted_key.is_none() && omitted_headers == 0
}

/// What is left of the request for the record's own bytes. Each method adds all or nothing.
struct Room<'a> {
    headers: &'a mut HeaderMap,
    bytes: usize,
    fields: usize,
}

impl Room<'_> {
    /// Takes the last header of that name, as Kafka's clients do, and returns its index.
    fn add_under_own_name(&mut self, name: &str, record: &Record) -> Option<usize> {
        let (index, header) = (record.headers().enumerate())
            .filter(|(_, header)| header.name.eq_ignore_ascii_case(name.as_bytes()))
            .last()?;
        let value = header.value?.trim_ascii();
        let is_plain = (1..=MAX_OWN_VALUE_BYTES).contains(&value.len())
            && value.iter().all(|byte| (b' '..=b'~').contains(byte));
        if !is_plain || self.headers.contains_key(name) {
            return None;
        }
        self.add(name, value).map(|()| index)
    }

    /// A CloudEvent's `ce_NAME` as `ce-NAME`: of each the last. Returns their indexes.
    fn add_event_attributes(&mut self, record: &Record) -> Vec<usize> {
        let attributes = record.headers().enumerate().filter_map(|(index, header)| {
            let name = str::from_utf8(header.name.strip_prefix(b"ce_")?).ok()?;
            let is_legal = !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric());
            is_legal.then(|| {
                (
                    format!("ce-{}", name.to_ascii_lowercase()),
                    (index, header.value),
                )
            })
        });
        let mut attributes = Vec::from_iter(BTreeMap::from_iter(attributes));
        // Without these four it would be no event, so they get their room first.
        attributes.sort_by_key(|(name, _)| {
            !["ce-id", "ce-source", "ce-specversion", "ce-type"].contains(&&**name)
        });
        let added = attributes.into_iter().filter_map(|(name, (index, value))| {
            self.has(value?.len())
                .filter(|()| !self.headers.contains_key(&name))?;
            let value = percent_encode(value?, IN_ATTRIBUTES).to_string();
            self.add(&name, value.as_bytes()).map(|()| index)
        });
        added.collect()
    }

    fn add_under_prefix(&mut self, header: Header<'_>) -> Option<()> {
        self.has(header.name.len())?;
        let name = percent_encode(header.name, IN_NAMES)
            .to_string()
            .to_ascii_lowercase();
        match header.value {
            Some(value) => self.add_encoded(&format!("kafka-header-{name}"), value),
            None => self.add("kafka-null-header", name.as_bytes()),
        }
    }

    fn add_encoded(&mut self, name: &str, value: &[u8]) -> Option<()> {
        // Spares a megabyte its encoding.
        self.has(value.len())?;
        self.add(
            name,
            percent_encode(value, IN_VALUES).to_string().as_bytes(),
        )
    }

    fn add(&mut self, name: &str, value: &[u8]) -> Option<()> {
        let line = name.len() + ": ".len() + value.len() + "\r\n".len();
        self.has(line)?;
        let (name, value) = (
            HeaderName::try_from(name).ok()?,
            HeaderValue::from_bytes(value).ok()?,
        );
        self.headers.append(name, value);
        (self.bytes, self.fields) = (self.bytes - line, self.fields - 1);
        Some(())
    }

    fn has(&self, bytes: usize) -> Option<()> {
        (self.fields > 0 && bytes <= self.bytes).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode;
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PLACE: [&str; 4] = [
        "kafka-topic",
        "kafka-partition",
        "kafka-offset",
        "kafka-attempt",
    ];

    fn record(key: Option<&[u8]>, headers: &[(&str, Option<&[u8]>)]) -> Record {
        let record = Record::new("t", 0, 0, key, Some(b""));
        (headers.iter()).fold(record, |record, (name, value)| {
            record.with_header(name, *value)
        })
    }

    /// The lines beyond the record's place, sorted by name.
    fn lines(mut headers: HeaderMap, record: &Record) -> Vec<String> {
        add(&mut headers, record, 4096);
        let mut own: Vec<_> = (headers.iter())
            .filter(|(name, _)| !PLACE.contains(&name.as_str()))
            .collect();
        own.sort_by_key(|(name, _)| name.as_str());
        (own.iter()
            .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())))
        .collect()
    }

    #[test]
    fn a_null_an_empty_and_a_huge_key_can_be_told_apart() {
        let sent = |key| lines(HeaderMap::new(), &record(key, &[]));
        assert_eq!(sent(None), [""; 0]);
        assert_eq!(sent(Some(b"")), ["kafka-key: "]);
        assert_eq!(
            sent(Some("é 1+1%".as_bytes())),
            ["kafka-key: %C3%A9%201%2B1%25"]
        );
        assert_eq!(sent(Some(&[0; 2000])), ["kafka-omitted-key-bytes: 2000"]);
    }

    #[test]
    fn repeated_null_and_binary_headers_all_arrive() {
        let headers: [(_, Option<&[u8]>); _] = [
            ("Hop", Some(b"a,b")),
            ("hop", Some(b"")),
            ("hop", None),
            ("a b\r\n:", Some(b"\xff\r\nHost: x")),
            ("content-type", Some(b"text/plain")),
            ("Content-Type", Some(b"text/csv; charset=utf-8")),
            ("traceparent", Some(b"00\r\nHost: x")),
        ];
        assert_eq!(
            lines(HeaderMap::new(), &record(None, &headers)),
            [
                "content-type: text/csv; charset=utf-8",
                "kafka-header-a%20b%0d%0a%3a: %FF%0D%0AHost:%20x",
                "kafka-header-content-type: text/plain",
                "kafka-header-hop: a%2Cb",
                "kafka-header-hop: ",
                "kafka-header-traceparent: 00%0D%0AHost:%20x",
                "kafka-null-header: hop",
            ]
        );
    }

    #[test]
    fn a_cloud_events_attributes_keep_their_meaning() {
        let headers: [(_, Option<&[u8]>); _] = [
            ("ce_id", Some(b"old")),
            ("ce_id", Some(b"a,b+c")),
            ("ce_subject", Some("é \"1%\"\r\n".as_bytes())),
            ("ce_no-name", Some(b"1")),
        ];
        assert_eq!(
            lines(HeaderMap::new(), &record(None, &headers)),
            [
                "ce-id: a,b+c",
                "ce-subject: %C3%A9%20%221%25%22%0D%0A",
                "kafka-header-ce%5fid: old",
                "kafka-header-ce%5fno-name: 1",
            ]
        );
    }

    #[test]
    fn a_configured_header_wins_over_the_records() {
        let mut configured = HeaderMap::new();
        configured.insert("content-type", HeaderValue::from_static("a/b"));
        assert_eq!(
            lines(configured, &record(None, &[("content-type", Some(b"c/d"))])),
            ["content-type: a/b", "kafka-header-content-type: c/d"]
        );
    }

    #[test]
    fn what_has_no_room_is_counted_and_crowds_out_nothing_else() {
        let headers: [(_, Option<&[u8]>); _] = [
            ("tracestate", Some(&[b'a'; 5000])),
            (&*"n".repeat(70_000), None),
            ("small", Some(b"1")),
        ];
        assert_eq!(
            lines(HeaderMap::new(), &record(Some(b"k"), &headers)),
            [
                "kafka-header-small: 1",
                "kafka-key: k",
                "kafka-omitted-headers: 2"
            ]
        );
        let many = lines(
            HeaderMap::new(),
            &record(None, &[("a", Some(&b"1"[..])); 200]),
        );
        assert_eq!((many.len(), &*many[50]), (51, "kafka-omitted-headers: 150"));
    }

    proptest! {
        #[test]
        fn no_name_has_an_underscore_and_each_can_be_decoded(name in "__TypeId__|[a-zA-Z_%5f.-]{0,9}|.{0,9}") {
            let sent = lines(HeaderMap::new(), &record(None, &[(&name, Some(b""))]));
            let encoded = sent[0].strip_prefix("kafka-header-").unwrap().strip_suffix(": ").unwrap();
            assert!(!encoded.contains('_'), "{encoded}");
            assert_eq!(percent_decode(encoded.as_bytes()).decode_utf8().unwrap(), name.to_ascii_lowercase());
        }

        #[test]
        fn any_record_stays_within_its_names_and_its_room(
            key in vec(any::<u8>(), 0..200),
            given in vec(("Host|Kafka-Key|kafka-tombstone|Connection|.{0,9}", vec(any::<u8>(), 0..300)), 0..70),
        ) {
            let given: Vec<_> = given.iter().map(|(name, value)| (&**name, Some(&**value))).collect();
            let mut headers = HeaderMap::new();
            let is_whole = add(&mut headers, &record(Some(&key), &given), 4096);
            let sent_key = headers.remove("kafka-key").unwrap();
            assert_eq!(percent_decode(sent_key.as_bytes()).collect::<Vec<u8>>(), key);
            let omitted = headers.remove("kafka-omitted-headers");
            let omitted: usize = omitted.map_or(0, |count| count.to_str().unwrap().parse().unwrap());
            PLACE.iter().for_each(|name| _ = headers.remove(*name).unwrap());
            assert!(headers.keys().all(|name| name.as_str().starts_with("kafka-header-")));
            assert_eq!((headers.len() + omitted, is_whole), (given.len(), omitted == 0));
            let bytes = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4);
            assert!(bytes.sum::<usize>() + sent_key.len() <= 4096);
        }
    }
}
