//! What `docs/cluster.md` says: on a cluster with logins and ACLs, it works or names the cause.

mod broker;
mod obstacles;
mod progress;
mod secrets;

use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use rdkafka::mocking::MockCluster;
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use self::broker::Operation::{
    AlterConfigs, Create, Delete, Describe, DescribeConfigs, Read, Write,
};
use self::broker::Resource::{Group, Topic};
use self::broker::{Broker, CONNECTION_STRING, PASSWORD};
use crate::rig::WAIT;
use crate::support::{RETRY_LAB, Running, lab, text, wait_until};

const LESSON: &[&str] = &["service", "no-retry-consumer"];
const LETTERS: &[&str] = &["dead-letters", "list", "any"];
const PAGE: &[&str] = &["service", "lag-ui"];
const PRODUCER: &[&str] = &["service", "producer"];
const RELAY: &[&str] = &["service", "resilient-consumer"];
const RUN: &[&str] = &["run", "resilient-poison"];

/// It ends by itself, without success, says all of `words`, and shows no password.
#[track_caller]
fn assert_ends_with(command: &Command, words: &[&str]) {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"exec "$0" "$@" 2>&1"#]).env_clear();
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs((command.get_envs()).filter_map(|(name, value)| Some((name, value?))));
    let mut running = Running::start(&mut shell);
    assert_ne!(running.exit_code_within(WAIT), Some(0));
    let log = running.lines_with("").join("\n");
    assert!(words.iter().all(|word| log.contains(word)), "{words:?}");
    assert!(!log.contains("hunter2"));
}

#[track_caller]
fn assert_succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", text(&output));
    text(&output)
}

/// One broker serves all the cases, since starting it is most of their work.
#[test]
#[ignore = "needs Java, Maven and openssl: make test-kafka"]
fn real_kafka_with_logins_and_acls_everything_works_or_names_the_cause() {
    let broker = &Broker::start();
    let side_by_side = |cases: &[fn(&Broker)]| {
        thread::scope(|scope| {
            cases
                .iter()
                .for_each(|case| _ = scope.spawn(|| case(broker)))
        });
    };
    side_by_side(&[
        a_missing_coordinator_is_named_and_then_waited_out,
        a_refused_login_ends_the_start,
        a_port_with_another_protocol_is_named,
        a_create_topics_that_times_out_is_asked_again,
        the_hosted_services_logins_work,
    ]);
    side_by_side(&[
        a_record_goes_all_the_way_round_with_only_the_listed_acls,
        a_run_and_a_check_need_only_their_acls,
        a_missing_acl_is_named,
        the_page_sees_a_share_group_through_each_login,
        a_new_dead_letter_topic_takes_and_keeps_what_its_source_does,
    ]);
    side_by_side(&[
        obstacles::an_advertised_address_out_of_reach_is_named,
        obstacles::a_group_that_refuses_a_member_is_named,
        obstacles::a_share_groups_deleted_topic_is_named,
        obstacles::a_retry_topic_takes_a_compressed_record_or_its_setting_is_named,
    ]);
}

fn a_missing_coordinator_is_named_and_then_waited_out(broker: &Broker) {
    broker.create_topic("silent", &[]);
    broker.produce("silent", b"value");
    let consumers = [LESSON, RELAY].map(|service| {
        let mut command = broker.command("", service, "silent");
        command.env("KAFKA_BOOTSTRAP_SERVER", broker.plaintext());
        command.env("KAFKA_GROUP_ID", service[1]);
        Running::start(command.env_remove("KAFKA_SECURITY_PROTOCOL"))
    });
    let cause = ["no coordinator", "offsets.topic.replication.factor"];
    broker.allow("guest", &[Create, Delete], Topic, "retry-lab-");
    broker.allow("guest", &[Describe], Group, "retry-lab-");
    assert_ends_with(&broker.command("guest", RUN, ""), &cause);
    consumers.iter().for_each(|it| _ = it.wait_for(&cause));
    broker.create_topic("__consumer_offsets", &[("cleanup.policy", "compact")]);
    consumers
        .iter()
        .for_each(|it| _ = it.wait_for(&["delivered"]));
    consumers[1].wait_for(&["auto.offset.reset=earliest applies", "silent-0"]);
}

fn a_refused_login_ends_the_start(broker: &Broker) {
    for arguments in [PRODUCER, LESSON, RELAY, PAGE, RUN, LETTERS] {
        let mut command = broker.command("guest", arguments, "any");
        command.env("KAFKA_SASL_PASSWORD", "wrong-hunter2");
        assert_ends_with(
            &command,
            &[
                "cannot log in",
                "check KAFKA_SASL_USERNAME and KAFKA_SASL_PASSWORD",
            ],
        );
    }
}

fn a_port_with_another_protocol_is_named(broker: &Broker) {
    let mut command = broker.command("guest", PAGE, "any");
    command.env("KAFKA_BOOTSTRAP_SERVER", broker.plaintext());
    assert_ends_with(&command, &["takes no login: set KAFKA_SECURITY_PROTOCOL"]);
    command.env_remove("KAFKA_SECURITY_PROTOCOL");
    let waiting =
        [(&broker.sasl, "to SASL_PLAINTEXT"), (&broker.ssl, "to SSL")].map(|(port, fix)| {
            let running = Running::start(command.env("KAFKA_BOOTSTRAP_SERVER", port));
            (running, format!("set KAFKA_SECURITY_PROTOCOL {fix}"))
        });
    for (running, advice) in &waiting {
        running.wait_for(&["waiting for the broker", advice]);
    }
}

fn a_create_topics_that_times_out_is_asked_again(broker: &Broker) {
    let mut command = lab(PRODUCER.iter().copied());
    let producer = Running::start(command.envs([
        ("KAFKA_BOOTSTRAP_SERVER", &*broker.forgetful),
        ("KAFKA_TOPIC", "asked-twice"),
        ("LOG_FORMAT", "json"),
    ]));
    let ready = producer.wait_for(&["topic_ready"]);
    assert!(ready.contains("has 4 partitions") && broker.has_forgotten.load(SeqCst));
}

/// Each is the properties that a service gives to librdkafka's users, with this broker's address.
fn the_hosted_services_logins_work(broker: &Broker) {
    if cfg!(not(feature = "tls")) {
        return eprintln!("the logins over TLS are not tested: they need FEATURES=tls");
    }
    let producer = |servers: &str, properties: &str| {
        let mut command = lab(PRODUCER.iter().copied());
        command.envs([("KAFKA_BOOTSTRAP_SERVER", servers), ("RECORD_COUNT", "1")]);
        let folder = format!("{}/", broker.folder.path().display());
        for (name, value) in properties.split(' ').filter_map(|it| it.split_once('=')) {
            let variable = format!("KAFKA_{}", name.to_uppercase().replace('.', "_"));
            command.env(variable, value.replace("./", &folder));
        }
        command
    };
    broker.allow("producer", &[Create, Write], Topic, "sample-retry");
    let sasl = "security.protocol=SASL_SSL";
    let confluent = format!(
        "{sasl} sasl.mechanisms=PLAIN sasl.username=producer sasl.password={PASSWORD} \
         session.timeout.ms=45000 request.timeout.ms=30000 client.dns.lookup=use_all_dns_ips acks=all \
         schema.registry.url=https://localhost basic.auth.user.info=registry:{PASSWORD}"
    );
    let event_hubs = format!(
        "{sasl} sasl.mechanism=PLAIN sasl.username=$ConnectionString sasl.password={CONNECTION_STRING} \
         socket.keepalive.enable=true metadata.max.age.ms=180000 request.timeout.ms=60000 enable.idempotence=false"
    );
    let msk_and_redpanda =
        format!("{sasl} sasl.mechanism=SCRAM-SHA-512 sasl.username=scram sasl.password={PASSWORD}");
    let ssl = "security.protocol=SSL ssl.ca.location=./cert.pem";
    let aiven = format!("{ssl} ssl.key.location=./key.pem ssl.certificate.location=./cert.pem");
    for properties in [&confluent, &event_hubs, &msk_and_redpanda] {
        let mut command = producer(&format!("SASL_SSL://{}", broker.sasl_ssl), properties);
        // In place of a public CA.
        assert_succeeds(command.env("SSL_CERT_FILE", broker.folder.path().join("cert.pem")));
    }
    assert_succeeds(&mut producer(&broker.ssl, &aiven));

    let other_mechanism = msk_and_redpanda.replace("512", "256") + " ssl.ca.location=./cert.pem";
    for (servers, properties, advice) in [
        (&broker.sasl_ssl, &*confluent, "CA in KAFKA_SSL_CA_LOCATION"),
        (
            &broker.sasl_ssl,
            &other_mechanism,
            "set KAFKA_SASL_MECHANISM",
        ),
        (&broker.ssl, ssl, "check KAFKA_SSL_CERTIFICATE_LOCATION"),
    ] {
        assert_ends_with(&producer(servers, properties), &[advice]);
    }
}

/// A consumer that dead-letters every record, unless its calls are made real and succeed.
fn failing_relay(broker: &Broker, topic: &str) -> Command {
    broker.allow("relay", &[Read], Topic, topic);
    broker.allow("relay", &[Read], Group, topic);
    broker.allow("relay", &[Create, Write], Topic, &format!("{topic}-dlt"));
    let mut command = broker.command("relay", RELAY, topic);
    command.envs([
        ("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", "100"),
        ("KAFKA_NUMBER_RETRY", "0"),
        ("KAFKA_COMMIT_INTERVAL_MS", "100"),
        ("UNAVAILABLE_ON", "none"),
        ("LOG_FORMAT", "json"),
    ]);
    command
}

fn a_record_goes_all_the_way_round_with_only_the_listed_acls(broker: &Broker) {
    let mut mock = broker.command("", &["service", "mock-service"], "");
    let mock = Running::start(mock.env("PERCENT_OF_ERROR", "100"));
    let mock_url = mock.url_after("address=127.0.0.1:");
    broker.get(&format!("{mock_url}/health"));

    broker.allow("producer", &[Create, Write], Topic, "orders");
    assert_succeeds((broker.command("producer", PRODUCER, "orders")).env("RECORD_COUNT", "1"));

    broker.allow("lesson", &[Read], Topic, "orders");
    broker.allow("lesson", &[Read], Group, "lesson");
    let mut lesson = broker.command("lesson", LESSON, "orders");
    lesson.env("KAFKA_COMMIT_INTERVAL_MS", "100");
    Running::start(lesson.env("KAFKA_GROUP_ID", "lesson")).wait_for(&["INFO", "committed"]);

    let relay = Running::start(failing_relay(broker, "orders").envs([
        ("KAFKA_SIMULATE_EXTERNAL", "false"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &format!("{mock_url}/service")),
    ]));
    // Without DescribeConfigs it goes on, and says what it could not do.
    relay.wait_for(&["topic_defaults", "the ACL DescribeConfigs on orders"]);
    relay.wait_for(&["dead_lettered"]);

    broker.allow("page", &[Read], Topic, "orders");
    broker.allow("page", &[Read], Topic, "orders-dlt");
    broker.allow("page", &[Describe], Group, "orders");
    let mut page = broker.command("page", PAGE, "orders");
    let page = Running::start(page.env("MOCK_SERVICE_URL", &mock_url));
    let url = page.url_after("address=127.0.0.1:") + "/api/groups";
    wait_until("the page shows the member and its record", WAIT, || {
        let groups: Vec<serde_json::Value> = serde_json::from_str(&broker.get(&url)).unwrap();
        (groups.iter())
            .any(|it| it["verdict"]["dead_lettered"] == 1 && it["members"][0].is_object())
    });

    let letters = |arguments: &[&str]| {
        let arguments = [&["dead-letters"], arguments].concat();
        assert_succeeds(&mut broker.command("letters", &arguments, ""))
    };
    broker.allow("letters", &[Read], Topic, "orders-dlt");
    assert!(letters(&["list", "orders-dlt"]).contains("has 1 record"));
    assert!(letters(&["show", "orders-dlt"]).contains("record 0"));
    broker.allow("letters", &[Write], Topic, "orders");
    broker.allow(
        "letters",
        &[Create, Read, Write],
        Topic,
        "retry-lab-replayed",
    );
    letters(&["replay", "orders-dlt", "--yes", "--overtaken", "write"]);
    relay.wait_for(&["dead_lettered", r#""offset":1"#]);
}

fn a_run_and_a_check_need_only_their_acls(broker: &Broker) {
    broker.allow("lab", &[Create, Read, Write, Delete], Topic, "retry-lab-");
    broker.allow("lab", &[Read, Delete], Group, "retry-lab-");
    // Its group begins with commits that the check has made.
    let check = [
        "check", "--trial", "poison", "--", RETRY_LAB, RELAY[0], RELAY[1],
    ];
    broker.allow("lab", &[AlterConfigs], Group, "retry-lab-share-");
    let lessons = [
        "run",
        "retry-topics-outage",
        "share-poison-passes",
        "--speed",
        "4",
    ];
    for arguments in [RUN, &check, &lessons] {
        let mut command = broker.command("lab", arguments, "");
        let output = assert_succeeds(command.env_remove("KAFKA_SIMULATE_EXTERNAL"));
        assert!(!output.contains("could not remove"), "{output}");
    }
}

fn the_page_sees_a_share_group_through_each_login(broker: &Broker) {
    broker.create_topic("queue", &[]);
    broker.produce("queue", b"value");
    broker.allow("lesson", &[Read], Topic, "queue");
    broker.allow("lesson", &[Read], Group, "queue");
    let mut command = broker.command("lesson", &["service", "share-consumer"], "queue");
    let mut unconfigured = broker.command("lesson", &["service", "share-consumer"], "queue");
    broker.allow("lesson", &[Read], Group, "unconfigured");
    Running::start(unconfigured.env("KAFKA_GROUP_ID", "unconfigured"))
        .wait_for(&["the ACL AlterConfigs"]);
    broker.allow("lesson", &[AlterConfigs], Group, "queue");
    let lesson = Running::start(&mut command);
    lesson.wait_for(&["delivered"]);

    broker.allow("page", &[Read], Topic, "queue");
    broker.allow("page", &[Describe], Group, "queue");
    let mut logins = vec![(&broker.sasl, "")];
    if cfg!(feature = "tls") {
        logins.extend([
            (
                &broker.sasl_ssl,
                "SECURITY_PROTOCOL=SASL_SSL SASL_MECHANISM=SCRAM-SHA-512 SASL_USERNAME=scram",
            ),
            (
                &broker.ssl,
                "SECURITY_PROTOCOL=SSL SSL_CERTIFICATE_LOCATION=cert.pem SSL_KEY_LOCATION=key.pem",
            ),
            (
                &broker.ssl,
                "SECURITY_PROTOCOL=SSL SSL_KEYSTORE_LOCATION=both.p12 SSL_KEYSTORE_PASSWORD=secret",
            ),
        ]);
    }
    for (address, login) in logins {
        let mut page = broker.command("page", PAGE, "queue");
        let variables = login.split(' ').filter_map(|it| it.split_once('='));
        page.envs(variables.map(|(name, value)| (format!("KAFKA_{name}"), value)));
        page.envs((!login.is_empty()).then_some(("KAFKA_SSL_CA_LOCATION", "cert.pem")));
        let page = Running::start(
            page.env("KAFKA_BOOTSTRAP_SERVER", address)
                .current_dir(&broker.folder),
        );
        let url = page.url_after("address=127.0.0.1:") + "/api/groups";
        wait_until(&format!("the share group with {login:?}"), WAIT, || {
            let groups: Vec<serde_json::Value> = serde_json::from_str(&broker.get(&url)).unwrap();
            groups.iter().any(|it| {
                it["share_group"] == true
                    && it["lag"] == 0
                    && it["members"][0]["partitions"][0] == 0
            })
        });
    }
}

fn a_missing_acl_is_named(broker: &Broker) {
    broker.create_topic("guarded", &[]);
    let lesson = broker.command("guest", LESSON, "guarded");
    assert_ends_with(&lesson, &["lacks an ACL on the topic"]);
    broker.allow("guest", &[Read], Topic, "guarded");
    assert_ends_with(&lesson, &["lacks an ACL on the group"]);
    assert_ends_with(&broker.command("lesson", RUN, ""), &["lacks an ACL"]);
}

fn a_new_dead_letter_topic_takes_and_keeps_what_its_source_does(broker: &Broker) {
    const MONTH: &str = "2592000000";
    let large = [("max.message.bytes", "5000000"), ("retention.ms", MONTH)];
    broker.create_topic("large", &large);
    broker.create_topic("compacted", &[("cleanup.policy", "compact")]);
    let noise = Vec::from_iter(std::iter::repeat_with(rand::random::<u8>).take(3_000_000));
    for (topic, value, retention) in [("large", &*noise, MONTH), ("compacted", b"value", "-1")] {
        broker.allow("relay", &[DescribeConfigs], Topic, topic);
        broker.produce(topic, value);
        Running::start(&mut failing_relay(broker, topic)).wait_for(&["dead_lettered"]);
        let setting = |name| broker.setting(&format!("{topic}-dlt"), name);
        assert_eq!(setting("retention.ms"), retention);
        assert_eq!(setting("cleanup.policy"), "delete");
    }
}

#[test]
fn a_consumer_says_why_it_has_no_partitions_and_that_the_broker_is_away() {
    let [cluster, dying] = [(); 2].map(|()| MockCluster::new(1).unwrap());
    let start = |cluster: &MockCluster<_>, name: &str, variables: &[(&str, &str)]| {
        let mut command = lab(["service", name]);
        command.env("KAFKA_BOOTSTRAP_SERVER", cluster.bootstrap_servers());
        command.env("KAFKA_SIMULATE_EXTERNAL", "true");
        Running::start(command.envs(variables.iter().copied()))
    };
    for topic in ["sample-retry", "sample-retry-dlt"] {
        cluster.create_topic(topic, 1, 1).unwrap();
    }
    let pairs = [LESSON[1], RELAY[1]].map(|name| {
        [(); 2].map(|()| start(&cluster, name, &[("KAFKA_GROUP_PROTOCOL", "consumer")]))
    });

    // They have fetched all of the records, so each has more to commit when the broker has gone.
    dying.create_topic("sample-retry", 1, 1).unwrap();
    let backlog = [("RECORD_COUNT", "200"), ("RECORDS_PER_SECOND", "10000")];
    start(&dying, "producer", &backlog).exit_code_within(WAIT);
    let slow = ("DURATION_SLEEP_SERVICE_FAIL", "200");
    let often = ("KAFKA_COMMIT_INTERVAL_MS", "100");
    let interval = ("KAFKA_MAX_POLL_INTERVAL_MS", "6s");
    let infinite = start(
        &dying,
        "infinite-retries-consumer",
        &[slow, often, interval],
    );
    let blocking = start(&dying, LESSON[1], &[slow, often]);
    infinite.wait_for(&["delivered"]);
    blocking.wait_for(&["delivered"]);
    dying.broker_down(1).unwrap();
    infinite.wait_for(&["partitions lost"]);
    infinite.wait_for(&["the broker is away"]);
    blocking.wait_for(&["a commit has to wait, as the broker is away"]);
    assert_eq!(infinite.lines_with("evicted"), [""; 0]);

    for pair in &pairs {
        wait_until("one of the two says why it is idle", WAIT, || {
            let says_why = |it: &Running| !it.lines_with("more members than partitions").is_empty();
            pair.iter().any(says_why)
        });
    }
}

#[test]
fn a_running_lesson_names_an_acl_that_goes_missing_and_outlasts_that() {
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("sample-retry", 1, 1).unwrap();
    let start = |arguments: &[&str]| {
        Running::start(lab(arguments.iter().copied()).envs([
            ("KAFKA_BOOTSTRAP_SERVER", &*cluster.bootstrap_servers()),
            ("KAFKA_SIMULATE_EXTERNAL", "true"),
        ]))
    };
    let (lesson, _producer) = (start(LESSON), start(PRODUCER));
    lesson.wait_for(&["delivered"]);
    let denied = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
    cluster.request_errors(RDKafkaApiKey::Fetch, &[denied; 1000]);
    lesson.wait_for(&["WARN", "lacks an ACL on the topic"]);
    cluster.clear_request_errors(RDKafkaApiKey::Fetch);
    let next = format!("offset={} ", lesson.lines_with("delivered").len());
    lesson.wait_for(&["delivered", &next]);
}
