//! What becomes of a record that is given up.

use kafka_retry::{Consumer, Error, Failure, Record};
use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::BaseRecord;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::support::{
    Cluster, Ledger, Member, Protocol, all, field, for_each, ms, number, wait_until,
};

fn reject_all(cluster: &Cluster, calls: &Ledger) -> Member {
    let calls = calls.clone();
    Member::start(
        cluster
            .builder()
            // No call succeeds, so all but a few records would be held otherwise.
            .circuit_breaker(false)
            .dead_letter_topic(&cluster.dead_letter_topic),
        async move |record: Record| {
            calls.note(&record);
            Err(Failure::permanent("no such customer"))
        },
    )
}

fn headers(message: &OwnedMessage) -> Vec<(&str, Option<&[u8]>)> {
    let headers = message
        .headers()
        .into_iter()
        .flat_map(|headers| headers.iter());
    headers.map(|header| (header.key, header.value)).collect()
}

/// Pins the stored format: other programs read these bytes.
#[test]
fn a_dead_letter_is_the_record_with_springs_headers_in_place_of_old_ones() {
    let cluster = Cluster::any(2).with_dead_letter_topic();
    let own: [(&str, Option<&[u8]>); 5] = [
        ("trace", Some(b"\xff\x00")),
        ("kafka_dlt-original-offset", Some(b"from an earlier round")),
        ("trace", Some(b"")),
        ("null", None),
        ("kafka_dlt-exception-stacktrace", Some(b"from Spring")),
    ];
    let own = own
        .into_iter()
        .fold(OwnedHeaders::new(), |headers, (key, value)| {
            headers.insert(Header { key, value })
        });
    cluster.produce_with(&[], |producer| {
        let record = || {
            BaseRecord::<[u8], [u8]>::to(&cluster.topic)
                .partition(1)
                .key(b"\xfe\x00k")
                .timestamp(0x0199_0000_0001)
        };
        producer.send(record()).unwrap();
        producer.send(record().payload(b"").headers(own)).unwrap();
    });
    let calls = Ledger::default();
    let _member = reject_all(&cluster, &calls);
    cluster.wait_for_no_lag();

    let seen = &calls.records()[1];
    assert_eq!(
        (
            seen.header("trace"),
            seen.header("null"),
            seen.headers().count()
        ),
        (Some(&b""[..]), None, 5)
    );
    let dead_letters = cluster.read(&cluster.dead_letter_topic);
    assert_eq!((dead_letters.len(), calls.len()), (2, 2));
    assert_eq!(
        (dead_letters[0].payload(), dead_letters[1].payload()),
        (None, Some(&b""[..]))
    );
    assert_eq!(dead_letters[1].key(), Some(&b"\xfe\x00k"[..]));
    let expected: [(&str, Option<&[u8]>); 12] = [
        ("trace", Some(b"\xff\x00")),
        ("trace", Some(b"")),
        ("null", None),
        ("kafka_dlt-original-topic", Some(cluster.topic.as_bytes())),
        ("kafka_dlt-original-partition", Some(b"\0\0\0\x01")),
        ("kafka_dlt-original-offset", Some(b"\0\0\0\0\0\0\0\x01")),
        (
            "kafka_dlt-original-consumer-group",
            Some(cluster.group.as_bytes()),
        ),
        (
            "kafka_dlt-original-timestamp",
            Some(b"\0\0\x01\x99\0\0\0\x01"),
        ),
        ("kafka_dlt-original-timestamp-type", Some(b"CreateTime")),
        (
            "kafka_dlt-exception-fqcn",
            Some(b"kafka_retry.PermanentFailure"),
        ),
        ("kafka_dlt-exception-message", Some(b"no such customer")),
        ("kafka_deliveryAttempt", Some(b"\0\0\0\x01")),
    ];
    assert_eq!(headers(&dead_letters[1]), expected);
}

#[test]
#[allow(unsafe_code)]
fn a_header_name_that_is_not_utf8_reaches_the_handler_and_the_dead_letter() {
    let cluster = Cluster::any(1).with_dead_letter_topic();
    let name = vec![0xff, 0xfe];
    // SAFETY: rdkafka hands the name's pointer and length to C, and never reads it as text.
    let key = unsafe { str::from_utf8_unchecked(&name) };
    let own = OwnedHeaders::new().insert(Header {
        key,
        value: Some("v"),
    });
    cluster.produce_with(&[], |producer| {
        producer
            .send(BaseRecord::<(), ()>::to(&cluster.topic).headers(own))
            .unwrap()
    });
    let mut member = reject_all(&cluster, &Ledger::default());
    cluster.wait_for_no_lag();
    member.stop();

    let dead_letters = Ledger::default();
    let config = cluster.config(Protocol::Consumer);
    let _reader = Member::noting(
        Consumer::builder(config, [&cluster.dead_letter_topic]),
        &dead_letters,
    );
    dead_letters.wait_for(1);
    assert_eq!(
        dead_letters.records()[0].headers().next().unwrap().name,
        name
    );
}

#[test]
fn a_record_is_dead_lettered_after_its_last_attempt_with_a_bounded_message() {
    let cluster = Cluster::any(1).with_dead_letter_topic();
    cluster.produce(0..1, 1);
    let calls = Ledger::default();
    let (ledger, builder) = (calls.clone(), cluster.builder().max_attempts(3));
    let member = Member::start(
        builder.dead_letter_topic(&cluster.dead_letter_topic),
        async move |record| {
            ledger.note(&record);
            Err("€".repeat(100_000).into())
        },
    );
    cluster.wait_for_no_lag();
    assert_eq!(
        calls
            .records()
            .iter()
            .map(Record::attempt)
            .collect::<Vec<_>>(),
        [1, 2, 3]
    );
    let dead_letter = cluster.read(&cluster.dead_letter_topic).remove(0);
    assert_eq!(
        headers(&dead_letter)[6].1.unwrap(),
        b"kafka_retry.AttemptsExhausted"
    );
    assert_eq!(
        headers(&dead_letter)[7].1.unwrap(),
        "€".repeat(341).as_bytes()
    );
    assert!(member.wait_for_event("dead_lettered").contains("attempt=3"));
}

#[test]
fn a_failed_write_holds_the_commit_and_only_the_write_is_retried() {
    let cluster = Cluster::mock(1).with_dead_letter_topic();
    cluster.produce(0..1, 1);
    let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED; 100];
    cluster
        .faults()
        .request_errors(RDKafkaApiKey::Produce, &errors);
    let calls = Ledger::default();
    let member = reject_all(&cluster, &calls);
    assert!(
        member
            .wait_for_event("dead_letter_failed")
            .contains("authorization")
    );
    wait_until("the write has failed again", || {
        member.metric("dead_letter_failures_total") >= 2.0
    });
    assert_eq!(cluster.committed_offset(0), Some(0));

    cluster
        .faults()
        .clear_request_errors(RDKafkaApiKey::Produce);
    cluster.wait_for_no_lag();
    assert_eq!(
        (cluster.read(&cluster.dead_letter_topic).len(), calls.len()),
        (1, 1)
    );
}

#[test]
fn by_default_a_record_that_is_given_up_ends_the_run_and_stays_uncommitted() {
    let cluster = Cluster::any(1);
    cluster.produce(0..10, 1);
    let ledger = Ledger::default();
    let is_bad = |record: &Record| number(record) == 4;
    let error = Member::failing(cluster.builder().max_attempts(2), &ledger, is_bad)
        .result()
        .unwrap_err();
    assert!(
        matches!(&error, Error::GaveUp { offset: 4, reason, .. } if reason == "unavailable"),
        "{error}"
    );
    assert_eq!(cluster.committed_offset(0), Some(4));

    let member = Member::failing(
        cluster.builder().max_attempts(2).discard_failed(),
        &ledger,
        is_bad,
    );
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all((0..4).chain(5..10)));
    assert!(member.wait_for_event("discarded").contains("offset=4"));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_records_at_the_size_limit_fit_and_a_larger_one_says_why_not() {
    const LIMIT: usize = 2_000_000;
    /// A batch's header, and a record's own fields at this size.
    const OVERHEAD: usize = 61 + 13;
    let cluster = Cluster::real(1);
    let limit = LIMIT.to_string();
    cluster.delete_topic(&cluster.topic);
    cluster.create_topic(
        &cluster.topic,
        1,
        &[("max.message.bytes", &(2 * LIMIT).to_string())],
    );
    cluster.create_topic(
        &cluster.dead_letter_topic,
        1,
        &[("max.message.bytes", &limit)],
    );
    let noise = |len: usize| {
        std::iter::repeat_with(|| fastrand::u8(..))
            .take(len)
            .collect::<Vec<u8>>()
    };
    let values = [
        noise(LIMIT - OVERHEAD),
        noise(LIMIT - OVERHEAD - 300),
        vec![b'x'; LIMIT - OVERHEAD],
        noise(LIMIT - OVERHEAD + 1),
    ];
    cluster.produce_with(
        &[
            ("message.max.bytes", "9000000"),
            ("batch.num.messages", "1"),
        ],
        |producer| {
            for value in &values {
                producer
                    .send(BaseRecord::<(), [u8]>::to(&cluster.topic).payload(value))
                    .unwrap();
            }
        },
    );
    let member = reject_all(&cluster, &Ledger::default());
    assert!(
        member
            .wait_for_event("dead_letter_failed")
            .contains("raise that topic's max.message.bytes")
    );
    wait_until("three records are committed", || {
        cluster.committed_offset(0) == Some(3)
    });

    let dead_letters = cluster.read(&cluster.dead_letter_topic);
    let added_headers = |value: &Vec<u8>| {
        dead_letters
            .iter()
            .find(|dead_letter| dead_letter.payload() == Some(value))
            .map(|dead_letter| headers(dead_letter).len())
    };
    assert_eq!(
        values.iter().map(added_headers).collect::<Vec<_>>(),
        [Some(0), Some(4), Some(9), None]
    );
    assert_eq!(member.events("dead_letter_trimmed").len(), 2);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_the_setting_that_makes_a_topic_refuse_a_dead_letter_record_is_named() {
    let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(1_500_000));
    let roomy = ("max.message.bytes", "5000000");
    let settings = [("cleanup.policy", "compact"), ("segment.bytes", "1048576")];
    for_each(settings, |setting| {
        let cluster = Cluster::real(1);
        cluster.delete_topic(&cluster.topic);
        cluster.create_topic(&cluster.topic, 1, &[roomy]);
        cluster.create_topic(&cluster.dead_letter_topic, 1, &[roomy, setting]);
        cluster.produce_with(&[("message.max.bytes", roomy.1)], |producer| {
            let record = BaseRecord::<(), [u8]>::to(&cluster.topic).payload(&noise);
            producer.send(record).unwrap();
        });
        let line = reject_all(&cluster, &Ledger::default()).wait_for_event("dead_letter_failed");
        assert!(line.contains(setting.0), "{line}");
    });
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_pattern_that_matches_the_dead_letter_topic_ends_the_run() {
    let cluster = Cluster::real(1).with_dead_letter_topic();
    let config = cluster.config(Protocol::Eager);
    let builder = Consumer::builder(config, [format!("^{}.*", cluster.topic)]);
    let mut member = Member::noting(
        builder.dead_letter_topic(&cluster.dead_letter_topic),
        &Ledger::default(),
    );
    assert!(
        member
            .result()
            .unwrap_err()
            .to_string()
            .contains("also consumed")
    );
}

#[test]
fn each_source_topic_has_a_dead_letter_topic_of_its_own_and_attempts_are_counted() {
    let cluster = Cluster::any(1).with_dead_letter_topic();
    let other = format!("{}-refunds", cluster.topic);
    let other_dead_letters = format!("{other}-dlt");
    cluster.create_topic(&other, 1, &[]);
    cluster.create_topic(&other_dead_letters, 1, &[]);
    cluster.produce(0..1, 1);
    let record = BaseRecord::<(), str>::to(&other).payload("1");
    cluster.produce_with(&[], |producer| producer.send(record).unwrap());
    let builder = Consumer::builder(cluster.config(Protocol::Consumer), [&cluster.topic, &other])
        .backoff(ms(5), ms(5))
        .max_attempts(3)
        .dead_letter_topic_for(|source| format!("{source}-dlt"));
    let member = Member::start(builder, async |record| match number(&record) {
        0 => Err(Failure::retry("500")),
        _ => Err(Failure::permanent("malformed")),
    });
    wait_until("both are given up", || {
        member.events("dead_lettered").len() == 2
    });

    let expected = [
        (&cluster.dead_letter_topic, b"0", 3_i32),
        (&other_dead_letters, b"1", 1),
    ];
    for (topic, value, attempts) in expected {
        let [dead_letter] = &cluster.read(topic)[..] else {
            panic!("{topic} should have one record");
        };
        assert_eq!(dead_letter.payload(), Some(&value[..]));
        assert!(
            headers(dead_letter)
                .contains(&("kafka_deliveryAttempt", Some(&attempts.to_be_bytes())))
        );
    }
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_missing_dead_letter_topic_is_reported_before_any_record_fails() {
    let cluster = Cluster::real(1);
    let member = reject_all(&cluster, &Ledger::default());
    let report = member.wait_for_event("dead_letter_topic_missing");
    assert!(report.contains(&cluster.dead_letter_topic), "{report}");

    cluster.create_topic(&cluster.dead_letter_topic, 1, &[]);
    cluster.produce(0..1, 1);
    cluster.wait_for_no_lag();
    assert_eq!(cluster.dead_letter_numbers(), [0]);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_drain_that_waits_for_dead_letter_writes_does_not_blame_calls() {
    let cluster = Cluster::real(1);
    cluster.produce(0..3, 3);
    // Their topic is missing, so the writes wait.
    let builder = cluster
        .builder()
        .dead_letter_topic(&cluster.dead_letter_topic)
        .drain_timeout(ms(300));
    let mut member = Member::start(builder, async |_| Err(Failure::permanent("malformed")));
    wait_until("all three calls have ended", || {
        member.metric("attempts_total:permanent") == 3.0
    });
    member.stop();
    let warning = member.wait_for_event("drain_timed_out");
    assert!(
        warning.contains("dead-letter writes") && !warning.contains("calls"),
        "{warning}"
    );
    assert_eq!(field(&warning, "unfinished"), "3");
    assert_eq!(cluster.committed_offset(0), Some(0));
}
