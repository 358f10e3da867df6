//! Topics that are missing, recreated, or more durable than the cluster's defaults.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use axum::http::StatusCode;
use axum::response::IntoResponse;
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::BaseRecord;

use super::service::Service;
use super::{get, offsets, produce, relay, rig_on, wait_for_dead_letters, wait_for_page};
use crate::rig::{Rig, WAIT, real_broker, test_broker, unique};
use crate::support::{PrivateKafka, Running, free_port, lab, text, wait_until};

fn admin(config: &ClientConfig) -> AdminClient<DefaultClientContext> {
    config.create().unwrap()
}

/// Each topic's replication factor.
fn topics(rig: &Rig) -> BTreeMap<String, usize> {
    let metadata = admin(&rig.config)
        .inner()
        .fetch_metadata(None, WAIT)
        .unwrap();
    let topics = metadata.topics().iter();
    (topics.filter_map(|it| {
        Some((
            it.name().to_owned(),
            it.partitions().first()?.replicas().len(),
        ))
    }))
    .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_missing_source_is_waited_for_and_the_nearest_topic_is_named() {
    let rig = rig_on(test_broker()).await;
    let misspelt = rig.topic.replace("rig", "rgi");
    // Alone, and after one that exists.
    let relays = [misspelt.clone(), format!("{},{misspelt}", rig.topic)].map(|sources| {
        let mut command = relay(&rig, &rig.mock_url);
        command
            .env("KAFKA_GROUP_ID", unique("group"))
            .env("KAFKA_TOPIC", sources);
        Running::start(&mut command)
    });
    // The text log tells of a wait only after 5 s, when a lesson would have created the topic.
    let mut patient = relay(&rig, &rig.mock_url);
    let patient =
        Running::start(patient.envs([("KAFKA_TOPIC", &*misspelt), ("LOG_FORMAT", "text")]));
    for relay in relays.iter().chain([&patient]) {
        let line = relay.wait_for(&[
            "WARN",
            &format!("waiting for topic {misspelt}, as it does not exist"),
        ]);
        let named = line.split_once("the nearest is ").unwrap().1;
        assert_eq!(named.split('"').next(), Some(&*rig.topic));
    }
    for relay in &relays {
        assert!(get(&rig, relay, "/ready").starts_with("503 starting"));
    }
    assert!(!topics(&rig).keys().any(|name| name.starts_with(&misspelt)));

    rig.create(&misspelt).await;
    for relay in &relays {
        wait_for_page(&rig, relay, "/ready", "200 ready");
    }
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real Kafka: make test-kafka"]
async fn real_kafka_it_is_not_ready_while_a_source_is_deleted() {
    let rig = rig_on(Some(real_broker())).await;
    let second = format!("{}-second", rig.topic);
    rig.create(&second).await;
    let sources = format!("{},{second}", rig.topic);
    let relay = Running::start(relay(&rig, &rig.mock_url).env("KAFKA_TOPIC", sources));
    wait_for_page(&rig, &relay, "/ready", "200 ready");
    let (admin, options) = (admin(&rig.config), AdminOptions::new());
    admin.delete_topics(&[&second], &options).await.unwrap();
    wait_for_page(
        &rig,
        &relay,
        "/ready",
        &format!("503 no such topic: {second}\n"),
    );
    rig.create(&second).await;
    wait_for_page(&rig, &relay, "/ready", "200 ready");
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real Kafka: make test-kafka"]
async fn real_kafka_a_record_keeps_its_idempotency_key_and_a_recreated_topic_has_new_ones() {
    let rig = rig_on(Some(real_broker())).await;
    let service = Service::start(|call| match call.header("kafka-attempt") {
        Some("1") if call.offset() % 2 == 0 => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        _ => ().into_response(),
    })
    .await;
    let start = |group: &str| {
        let variables = [("KAFKA_NUMBER_RETRY", "-1"), ("KAFKA_GROUP_ID", group)];
        Running::start(relay(&rig, &service.url).envs(variables))
    };
    let keys = || {
        let calls = service.calls();
        BTreeSet::from_iter(
            calls
                .iter()
                .map(|it| it.header("idempotency-key").unwrap().to_owned()),
        )
    };
    let wait_for_deliveries = |relay: &Running, count| {
        wait_until("all are delivered", WAIT, || {
            relay.lines_with(r#""event":"delivered""#).len() >= count
        });
    };
    // The old and the new records differ in nothing but their time.
    produce(&rig, 20);
    let first = start(&rig.topic);
    wait_for_deliveries(&first, 20);
    wait_for_deliveries(&start(&unique("group")), 20);
    let old = keys();
    let places = old
        .iter()
        .map(|key| key.split('.').next().unwrap().to_owned());
    let expected = (0..20).map(|offset| format!("{}-0-{offset}", rig.topic));
    assert_eq!(
        (old.len(), BTreeSet::from_iter(places)),
        (20, expected.collect())
    );

    let deleted = admin(&rig.config);
    deleted
        .delete_topics(&[&rig.topic], &AdminOptions::new())
        .await
        .unwrap()
        .remove(0)
        .unwrap();
    rig.create(&rig.topic).await;
    produce(&rig, 20);
    wait_for_deliveries(&first, 40);
    wait_for_deliveries(&start(&unique("group")), 20);
    assert_eq!(keys().difference(&old).count(), 20);
    rig.delete_topics().await;
}

/// They create a topic that a client asks for, by default with two replicas that must be in sync.
fn three_brokers() -> Vec<PrivateKafka> {
    let ports = [(); 3].map(|()| free_port());
    let voters = [0, 1, 2]
        .map(|id| format!("{id}@127.0.0.1:{}", ports[id] + 1))
        .join(",");
    let start = |id: usize| {
        PrivateKafka::start_on(
            ports[id],
            "",
            &format!(
                "node.id={id}
             controller.quorum.voters={voters}
             auto.create.topics.enable=true
             default.replication.factor=2
             min.insync.replicas=2
             offsets.topic.replication.factor=3\n"
            ),
        )
    };
    // Each waits for the quorum, so they must start together.
    thread::scope(|scope| {
        let starting = [0, 1, 2].map(|id| scope.spawn(move || start(id)));
        starting.map(|it| it.join().unwrap()).into()
    })
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and Maven: make test-kafka"]
async fn real_kafka_a_new_topic_is_as_durable_as_its_source_and_as_the_clusters_defaults() {
    const MIN_IN_SYNC: &str = "min.insync.replicas";
    let brokers = three_brokers();
    let rig = rig_on(Some(brokers[0].address())).await;
    let (admin, options) = (admin(&rig.config), AdminOptions::new());
    let service = Service::start(|_| StatusCode::UNPROCESSABLE_ENTITY.into_response()).await;
    let mut seen = Vec::new();
    for (source, replicas, min_in_sync) in [("strong", 3, "3"), ("wide", 3, "1"), ("weak", 1, "1")]
    {
        let topic = NewTopic::new(source, 1, TopicReplication::Fixed(replicas));
        let topic = topic.set(MIN_IN_SYNC, min_in_sync);
        admin
            .create_topics([&topic], &options)
            .await
            .unwrap()
            .remove(0)
            .unwrap();
        rig.send([BaseRecord::to(source).payload("value")]);
        let variables = [
            ("KAFKA_TOPIC", source),
            ("KAFKA_GROUP_ID", source),
            ("KAFKA_PARTITION", "1"),
        ];
        let relay = Running::start(relay(&rig, &service.url).envs(variables));
        relay.wait_for(&["dead_lettered"]);
        assert_eq!(relay.lines_with("durability_unknown"), [""; 0]);
        wait_for_dead_letters(&rig, source, 1);
        drop(relay);

        let (dead_letters, progress) = (format!("{source}-dlt"), format!("{source}-replayed"));
        let mut replay = lab([
            "dead-letters",
            "replay",
            &dead_letters,
            "--yes",
            "--progress-topic",
            &progress,
        ]);
        let output = replay
            .env("KAFKA_BOOTSTRAP_SERVER", &rig.broker)
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", text(&output));
        for name in [dead_letters, progress] {
            let described = admin
                .describe_configs([&ResourceSpecifier::Topic(&name)], &options)
                .await;
            let described = described.unwrap().remove(0).unwrap();
            let min_in_sync = described.get(MIN_IN_SYNC).unwrap().value.clone().unwrap();
            seen.push(format!("{name} {} {min_in_sync}", topics(&rig)[&name]));
        }
    }
    assert_eq!(
        seen,
        [
            "strong-dlt 3 3",
            "strong-replayed 3 3",
            "wide-dlt 3 2",
            "wide-replayed 3 2",
            "weak-dlt 2 2",
            "weak-replayed 2 2"
        ]
    );

    // Nor does the library have the broker make a weaker one in place of one that was deleted.
    let relay = Running::start(relay(&rig, &service.url).env("KAFKA_TOPIC", "strong"));
    wait_until("its two records are given up", WAIT, || {
        offsets(&relay, "dead_lettered") == [0, 1].into()
    });
    admin
        .delete_topics(&["strong-dlt"], &options)
        .await
        .unwrap()
        .remove(0)
        .unwrap();
    rig.send([BaseRecord::to("strong").payload("value")]);
    relay.wait_for(&["dead_letter_failed"]);
    relay.wait_for(&["dead_letter_topic_missing"]);
    assert_eq!(topics(&rig).get("strong-dlt"), None);
}
