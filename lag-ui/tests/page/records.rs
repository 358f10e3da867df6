//! Finding records, and what the page says of each.

use mock_service::api::now_ms;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use crate::rig::{Rig, WAIT, test_broker};
use crate::server::{Page, all_between};

/// The places of a list's rows, as `PARTITION@OFFSET`.
pub(crate) fn rows(html: &str) -> Vec<String> {
    let keys = all_between(html, "data-key=\"", "\"").into_iter();
    keys.filter(|key| key.contains('@')).collect()
}

fn places(partition: i32, offsets: impl Iterator<Item = i64>) -> Vec<String> {
    offsets
        .map(|offset| format!("{partition}@{offset}"))
        .collect()
}

/// The address of the first link that follows `marker`.
pub(crate) fn link(html: &str, marker: &str) -> String {
    all_between(html.split_once(marker).unwrap().1, "href=\"", "\"")[0].replace("&amp;", "&")
}

#[tokio::test(flavor = "multi_thread")]
async fn each_count_lists_its_records_and_any_record_can_be_found() {
    let rig = Rig::start(test_broker(), 2, &[]).await;
    let (page, group) = (Page::start(&rig, true).await, "a group & more");
    rig.produce(2, 300, "text", now_ms());
    let producer: BaseProducer = rig.config.create().unwrap();
    let record = BaseRecord::<[u8], str>::to(&rig.topic).partition(1);
    producer
        .send(record.key(&[0, 255]).payload("last"))
        .unwrap();
    producer.flush(WAIT).unwrap();
    let faults = json!({"failing": [{"partition": 0, "offset": 6, "count": 74}]});
    page.change(faults).send().await.unwrap();
    for offset in 0..90 {
        rig.call(group, 0, offset).await;
    }
    rig.commit(group, 1, 90);
    page.groups_when(|groups| groups[0]["verdict"]["lost"] == 74)
        .await;

    let card = page
        .get_when("/", |html| {
            html.contains("For all groups: 74 failing records")
        })
        .await;
    let first = page.get(&link(&card, "class=\"lost some\""), &[]).await;
    assert_eq!(rows(&first), places(0, 6..56));
    let second = page.get(&link(&first, "rel=\"next\""), &[]).await;
    assert_eq!(rows(&second), places(0, 56..80));
    assert!(second.contains("51 to 74 of 74 records") && !second.contains("rel=\"next\""));

    let find = async |query: &[(&str, &str)]| {
        page.get("/records", &[&[("group", group)], query].concat())
            .await
    };
    let latest = find(&[("partition", "0"), ("offset", ""), ("key", "")]).await;
    assert_eq!(rows(&latest), places(0, 250..300));
    let earlier = page.get(&link(&latest, "rel=\"prev\""), &[]).await;
    assert_eq!(rows(&earlier), places(0, 200..250));
    assert_eq!(
        rows(&find(&[("partition", "1"), ("offset", " 17")]).await)[0],
        "1@17"
    );
    // The row that has the focus stays, although later ones have come or it no longer matches.
    let held = find(&[("partition", "0"), ("held", "0@240")]).await;
    assert_eq!(rows(&held), places(0, 240..290));
    assert_eq!(
        rows(&find(&[("verdict", "lost"), ("held", "0@2")]).await)[..2],
        ["0@2", "0@6"]
    );
    assert_eq!(rows(&find(&[("offset", "17")]).await), ["0@17", "1@17"]);
    let binary = find(&[("key", "0x00FF")]).await;
    assert!(rows(&binary) == ["1@300"] && binary.contains("<code>0x00ff</code>"));
    assert!(find(&[("key", "text")]).await.contains("of 600 records"));
    for (query, message) in [
        (
            &[("partition", "0"), ("offset", "1,000")][..],
            "the partition ends at 300",
        ),
        (&[("offset", "x")], "expected a whole number"),
        (&[("verdict", "gone")], "expected one of delivered"),
    ] {
        assert!(find(query).await.contains(message), "{message}");
    }

    // Far from the end and from the commit, it keeps its key, and its details follow the ledger.
    let old = format!(
        "/parts/record?group={}&partition=0&offset=7",
        group.replace('&', "%26")
    );
    assert!(page.get(&old, &[]).await.contains("<code>text</code>"));
    page.change(json!({"failing": []})).send().await.unwrap();
    rig.call(group, 0, 7).await;
    page.get_when(&old, |html| html.contains("200 accepted"))
        .await;
    page.get_when(
        &format!("/records?group={}&offset=7", group.replace('&', "%26")),
        |html| html.contains("Offset 7: delivered, reordered"),
    )
    .await;
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn either_broker_the_bar_stands_at_a_commit_however_far_behind_and_a_rewind_is_marked() {
    let rig = Rig::start(test_broker(), 1, &[]).await;
    rig.produce(1, 5000, "value", now_ms());
    let page = Page::start(&rig, false).await;
    for commit in [4900, 20] {
        rig.commit(&rig.topic, 1, commit);
        page.get_when("/", |html| {
            let after_bar = html.split_once("data-key=\"commit\"").unwrap_or_default().1;
            all_between(after_bar, "data-key=\"", "\"").first() == Some(&commit.to_string())
        })
        .await;
    }
    let stuck = [("group", &*rig.topic), ("partition", "0"), ("offset", "20")];
    assert!(
        page.get("/parts/record", &stuck)
            .await
            .contains("<code>value</code>")
    );
    let older = page
        .get("/records", &[("group", &rig.topic), ("offset", "500")])
        .await;
    assert!(older.contains("the broker still has it") && !older.contains("No record matches"));
    let html = page.get("/", &[]).await;
    assert!(html.contains("moved back from 4,900 to 20") && html.contains("1 rewind"));
    rig.delete_topics().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_card_keeps_its_strips_while_lags_change_and_always_has_the_one_in_use() {
    let rig = Rig::start(None, 12, &[]).await;
    let page = Page::start(&rig, false).await;
    rig.produce(12, 5, "value", now_ms());
    rig.commit(&rig.topic, 4, 5);
    page.groups_when(|groups| groups[0]["lag"] == 40).await;
    let words = "tool says 0: it leaves out 8 partitions with no commit";
    assert!(page.get("/", &[]).await.contains(words));
    let strips = |html: String| all_between(&html, "data-partition=\"", "\"").join(" ");
    assert_eq!(strips(page.get("/", &[]).await), "0 1 2 3 4 5 6 7");
    let held = [("held_group", &*rig.topic), ("held_partition", "10")];
    assert_eq!(
        strips(page.get("/parts/live", &held).await),
        "0 1 2 3 4 5 6 10"
    );
}
