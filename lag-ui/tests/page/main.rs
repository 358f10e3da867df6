//! The page's routes, against a broker and a running mock service.
#![allow(clippy::unwrap_used)]

mod broker;
mod dead_letters;
mod faults;
mod records;
#[path = "../../../lab/audit/tests/broker/rig.rs"]
mod rig;
mod server;

use std::time::Duration;

use common::Shutdown;
use mock_service::api::now_ms;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use serde_json::{Value, json};

use crate::rig::{Rig, real_broker, test_broker};
use crate::server::Page;

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_a_loss_shows_everywhere_names_stay_text_and_a_stopped_mock_accuses_nobody() {
    let mut rig = Rig::start(test_broker(), 1, &[]).await;
    let page = Page::start(&rig, true).await;
    let group = &format!(r#"<b>"a\b"&{}"#, rig.topic);
    rig.produce(rig.partitions, 6, "<script>value</script>", now_ms());
    let poison = json!({"poison": [{"partition": 0, "offset": 1}]});
    assert_eq!(
        page.change(poison.clone())
            .header("origin", "http://other.test")
            .send()
            .await
            .unwrap()
            .status(),
        403
    );
    assert_eq!(rig.call("other", 9, 1).await, 200);
    assert_eq!(
        page.change(poison)
            .query(&[("group", group)])
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    for (offset, status) in [(0, 200), (1, 422), (2, 200)] {
        assert_eq!(rig.call(group, 0, offset).await, status);
    }
    rig.commit(group, rig.partitions, 3);

    let ours = &page
        .groups_when(|groups| groups[0]["verdict"]["lost"] == 1)
        .await[0];
    assert_eq!(
        (&ours["group"], &ours["lag"], &ours["verdict"]["delivered"]),
        (&json!(group), &json!(3), &json!(2))
    );
    assert!(ours["lag_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(ours["members"].is_null(), rig.embedded.is_some());
    let html = page.get("/", &[]).await;
    assert!(
        html.contains("Offset 1: lost, 1 call")
            && html.contains("&lt;b&gt;&quot;a")
            && !html.contains(group)
    );
    let record = page
        .get(
            "/parts/record",
            &[("group", group), ("partition", "0"), ("offset", "1")],
        )
        .await;
    assert!(
        record.contains("422 poison")
            && record.contains("&lt;script&gt;value")
            && !record.contains("<script>")
    );
    let line = format!(
        r#"kafka_consumergroup_lag_sum{{consumergroup="<b>\"a\\b\"&{0}",topic="{0}"}} 3"#,
        rig.topic
    );
    assert!(
        page.get("/metrics", &[])
            .await
            .lines()
            .any(|found| found == line)
    );

    rig.call(group, 0, 5).await;
    rig.stop_mock().await;
    page.groups_when(|groups| groups[0]["verdict"]["stale"] == true)
        .await;
    rig.commit(group, rig.partitions, 6);
    assert_eq!(
        page.groups_when(|groups| groups[0]["lag"] == 0).await[0]["verdict"]["lost"],
        1
    );
    assert!(
        page.get("/", &[])
            .await
            .contains("The mock service is away")
    );
    assert_eq!(page.change(json!({})).send().await.unwrap().status(), 502);
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_mock_it_is_a_lag_page_that_outlasts_the_broker() {
    // Always the embedded broker: it can be taken down.
    let rig = Rig::start(None, 2, &[]).await;
    let page = Page::start(&rig, false).await;
    rig.produce(rig.partitions, 100, "value", now_ms() - 60_000);
    let group = &page
        .groups_when(|groups| {
            groups[0]["lag"] == 200 && groups[0]["lag_seconds"].as_f64() >= Some(60.0)
        })
        .await[0];
    assert_eq!(
        (&group["status"], &group["verdict"]),
        (&json!("never-committed"), &Value::Null)
    );
    let html = page.get("/", &[]).await;
    assert!(html.contains("members and evictions unknown") && !html.contains("Break the service"));
    assert_eq!(page.change(json!({})).send().await.unwrap().status(), 404);

    rig.embedded.as_ref().unwrap().broker_down(1).unwrap();
    assert_eq!(
        page.groups_when(|groups| groups[0]["stale"] == true).await[0]["lag"],
        200
    );
    assert!(page.get("/", &[]).await.contains("The broker is away"));
    assert!(
        !page
            .get("/metrics", &[])
            .await
            .contains("kafka_consumergroup_lag")
    );
    rig.embedded.as_ref().unwrap().broker_up(1).unwrap();
    rig.commit(&rig.topic, rig.partitions, 100);
    page.groups_when(|groups| groups[0]["stale"] == false && groups[0]["status"] == "caught-up")
        .await;
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_address_gets_a_page_with_the_manuals_contents() {
    let rig = Rig::start(None, 1, &[]).await;
    let page = Page::start(&rig, false).await;
    for path in ["/docs/gone.md", "/source/gone.rs", "/gone", "/api/gone"] {
        let answer = rig
            .http
            .get(format!("{}{path}", page.url))
            .send()
            .await
            .unwrap();
        assert_eq!(answer.status(), 404);
        let has_contents = answer
            .text()
            .await
            .unwrap()
            .contains("<li><a href=\"/docs/lessons.md\">");
        assert_eq!(has_contents, !path.starts_with("/api/"), "{path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_or_topic_that_may_not_be_read_is_named() {
    // Always the embedded broker: it refuses on request.
    let rig = Rig::start(None, 1, &[]).await;
    let page = Page::start(&rig, false).await;
    let broker = rig.embedded.as_ref().unwrap();
    let refuse = |request, error| broker.request_errors(request, &[error; 1000]);
    refuse(
        RDKafkaApiKey::OffsetFetch,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_GROUP_AUTHORIZATION_FAILED,
    );
    refuse(
        RDKafkaApiKey::Fetch,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
    );
    rig.produce(rig.partitions, 1, "value", now_ms());
    page.get_when("/", |html| {
        html.contains("Group authorization failed") && html.contains("Topic authorization failed")
    })
    .await;
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_groups_are_found_and_their_eviction_loops_recognised_under_both_protocols() {
    let rig = Rig::start(Some(real_broker()), 2, &[]).await;
    let page = Page::start(&rig, false).await;
    rig.produce(rig.partitions, 3, "value", now_ms() - 60_000);
    let done = Shutdown::new();
    let loops = ["classic", "consumer"].map(|protocol| {
        let mut config = rig.config.clone();
        config
            .set("group.id", format!("{}-{protocol}", rig.topic))
            .set("group.protocol", protocol)
            .set("max.poll.interval.ms", "6000");
        config
            .set("enable.auto.commit", "false")
            .set("auto.offset.reset", "earliest");
        if protocol == "classic" {
            config
                .set("session.timeout.ms", "6000")
                .set("heartbeat.interval.ms", "1000");
        }
        let (topic, done) = (rig.topic.clone(), done.clone());
        std::thread::spawn(move || {
            while !done.is_cancelled() {
                let consumer: BaseConsumer = config.create().unwrap();
                consumer.subscribe(&[&topic]).unwrap();
                while !done.is_cancelled()
                    && !matches!(consumer.poll(Duration::from_millis(100)), Some(Ok(_)))
                {
                }
                if !done.is_cancelled() {
                    std::thread::sleep(Duration::from_secs(9));
                }
            }
        })
    });
    let groups = page
        .groups_when(|groups| {
            groups[0]["eviction_loop"] == true && groups[1]["eviction_loop"] == true
        })
        .await;
    assert_eq!(
        (
            groups.as_array().unwrap().len(),
            &groups[0]["status"],
            &groups[1]["lag"]
        ),
        (2, &json!("never-committed"), &json!(6))
    );
    assert!(
        page.get("/", &[])
            .await
            .contains("/docs/on-call.md#an-eviction-loop")
    );
    done.cancel();
    loops.into_iter().for_each(|thread| thread.join().unwrap());
    rig.delete_topics().await;
}
