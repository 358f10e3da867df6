//! Dead-letter records, on a cluster with no mock service and with one.

use std::time::Duration;

use mock_service::api::now_ms;
use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::BaseRecord;
use rdkafka::types::RDKafkaRespErr;
use serde_json::json;

use crate::records::{link, rows};
use crate::rig::{Rig, real_broker, test_broker};
use crate::server::{Page, all_between};

/// Of the record at this offset of partition 0 of `topic`.
fn dead_letter<'a>(
    rig: &'a Rig,
    (topic, offset): (&str, i64),
    group: &str,
    error: &str,
) -> BaseRecord<'a, str, str> {
    let headers = [
        ("kafka_dlt-original-topic", topic.as_bytes()),
        ("kafka_dlt-original-partition", &[0; 4]),
        ("kafka_dlt-original-offset", &offset.to_be_bytes()),
        ("kafka_dlt-original-consumer-group", group.as_bytes()),
        ("kafka_dlt-exception-message", error.as_bytes()),
    ];
    let headers = headers.into_iter().filter(|(_, value)| !value.is_empty());
    let headers = headers.map(|(key, value)| Header {
        key,
        value: Some(value),
    });
    let headers = headers.fold(OwnedHeaders::new(), OwnedHeaders::insert);
    (BaseRecord::to(&rig.dead_letter_topic)
        .partition(0)
        .key("key"))
    .headers(headers)
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_they_are_counted_grouped_and_shown_however_old_their_originals_are() {
    let rig = Rig::start(test_broker(), 1, &[]).await;
    let (page, name) = (Page::start(&rig, false).await, &*rig.topic);
    rig.produce(1, 5000, "value", now_ms());
    rig.commit(name, 1, 5000);
    page.get_when("/", |html| html.contains("are unknown: there is no topic"))
        .await;

    rig.create(&rig.dead_letter_topic).await;
    rig.send((0..60).map(|at| dead_letter(&rig, (name, at), name, &format!("no order {at}"))));
    rig.send([
        dead_letter(&rig, (name, 4999), name, "<b>HTTP 422"),
        dead_letter(&rig, (name, 70), "", "nobody's"),
        dead_letter(&rig, (name, 71), "another-group", "foreign"),
        dead_letter(&rig, ("another-topic", 72), name, "foreign"),
    ]);
    let counts = json!({"records": 61, "without_group": 1, "is_exact": true});
    page.groups_when(|groups| groups[0]["dead_letters"] == counts)
        .await;
    let card = page.get("/", &[]).await;
    assert!(card.contains("61 dead-letter records, and 1 of an unknown group"));
    assert!(card.contains("Offset 4999: dead-lettered"));

    let list = page
        .get(&link(&card, "data-key=\"dead-letters\""), &[])
        .await;
    let errors = all_between(&list, "class=\"error\">", "<");
    assert_eq!(errors, ["no order *", "&lt;b&gt;HTTP 422", "nobody's "]);
    assert!(list.contains("1 to 50 of 62 records") && !list.contains("foreign"));
    let alike = page.get(&link(&list, "data-key=\"errors\""), &[]).await;
    let rest = page.get(&link(&alike, "rel=\"next\""), &[]).await;
    assert_eq!(
        rows(&rest),
        Vec::from_iter((50..60).map(|at| format!("0@{at}")))
    );
    let one = page.get(&link(&rest, "data-key=\"0@55\""), &[]).await;
    let command = format!(
        "replay {} --record 0@55 --bootstrap-server '{}'",
        rig.dead_letter_topic, rig.broker
    );
    assert!(
        one.contains(&command) && one.contains("<dd>no order 55</dd>"),
        "{one}"
    );

    let record = format!("/parts/record?group={name}&partition=0&offset=4999");
    page.get_when(&record, |html| {
        html.contains("-dlt 0@60") && html.contains("<dd>no</dd>")
    })
    .await;
    let lost = page
        .get("/records", &[("group", name), ("verdict", "lost")])
        .await;
    assert!(lost.contains("is unknown") && !lost.contains("No record matches"));
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_may_not_be_read_is_not_shown_as_empty_and_the_lag_needs_none() {
    let rig = Rig::start(None, 1, &[]).await;
    rig.create(&rig.dead_letter_topic).await;
    let denied = RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED;
    (rig.embedded
        .as_ref()
        .unwrap()
        .topic_error(&rig.dead_letter_topic, denied))
    .unwrap();
    let page = Page::start(&rig, false).await;
    let list = format!("/records?group={}&verdict=dead-lettered", rig.topic);
    for path in ["/", &list] {
        let html = page
            .get_when(path, |html| html.contains("authorization failed"))
            .await;
        assert!(html.contains("are unknown") && !html.contains("Not all could be read"));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_retention_in_the_dead_letter_topic_hides_only_what_cannot_be_known() {
    let rig = Rig::start(Some(real_broker()), 1, &[]).await;
    let faults = json!({"failing": [{"partition": 0, "offset": 0, "count": 3}]});
    let change = rig.http.patch(format!("{}/faults", rig.mock_url));
    change.json(&faults).send().await.unwrap();
    // Each group gives up all three records, and dead-letters these.
    let groups = [("drops", &[][..]), ("early", &[0]), ("late", &[2])];
    rig.create(&rig.dead_letter_topic).await;
    // The audit allows two seconds between clocks, so the last record must be that much younger.
    for offset in 0..3 {
        tokio::time::sleep(Duration::from_millis(2100 * u64::from(offset == 2))).await;
        rig.produce(1, 1, "value", now_ms());
        for (name, dead_letters) in groups {
            let group = format!("{}-{name}", rig.topic);
            rig.call(&group, 0, offset).await;
            if dead_letters.contains(&offset) {
                rig.send([dead_letter(&rig, (&rig.topic, offset), &group, "error")]);
            }
            rig.commit(&group, 1, offset + 1);
        }
        if offset == 1 {
            rig.send([dead_letter(&rig, (&rig.topic, 1), "another-group", "error")]);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("writers.json");
    // What a page that starts now counts as lost, unknown and dead-lettered, for each group.
    let counts = async |file: &str| {
        let variables = [("MOCK_SERVICE_URL", &*rig.mock_url), ("WRITERS_FILE", file)];
        let page = Page::start_with(&rig, &variables).await;
        let groups = page
            .groups_when(|it| (0..3).all(|at| it[at]["verdict"]["calls"] == 3))
            .await;
        [0, 1, 2].map(|at| {
            ["lost", "unknown", "dead_lettered"].map(|it| groups[at]["verdict"][it].clone())
        })
    };
    let file = file.to_str().unwrap();
    assert_eq!(counts(file).await, [[3, 0, 0], [2, 0, 1], [2, 0, 1]]);

    let (admin, options): (AdminClient<_>, _) = (rig.config.create().unwrap(), AdminOptions::new());
    let before = common::kafka::offset_list(&rig.dead_letter_topic, [(0, 1)]).unwrap();
    admin.delete_records(&before, &options).await.unwrap();
    assert_eq!(counts(file).await, [[3, 0, 0], [1, 2, 0], [2, 0, 1]]);
    // A page that never read the deleted record cannot tell whose it was.
    assert_eq!(counts("").await, [[1, 2, 0], [1, 2, 0], [0, 2, 1]]);

    // Its successor is as long as it was, so only a record tells the two apart.
    let names = [&*rig.dead_letter_topic];
    let deleted = admin.delete_topics(&names, &options).await;
    deleted.unwrap().remove(0).unwrap();
    rig.create(&rig.dead_letter_topic).await;
    rig.send((0..3).map(|at| dead_letter(&rig, (&rig.topic, at), "another-group", "error")));
    assert_eq!(counts(file).await, [[3, 0, 0], [0, 3, 0], [0, 3, 0]]);
    rig.delete_topics().await;
}
