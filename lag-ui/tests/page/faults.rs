//! What the page says of the service's faults.

use mock_service::api::now_ms;
use serde_json::json;

use crate::rig::Rig;
use crate::server::Page;

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_shows_at_once_and_its_marks_outlast_the_mock_service() {
    let mut rig = Rig::start(None, 1, &[]).await;
    let page = Page::start(&rig, true).await;
    rig.produce(1, 2, "value", now_ms());
    for group in ["hit", "spared"] {
        rig.call(group, 0, 0).await;
        rig.commit(group, 1, 1);
    }
    page.groups_when(|groups| groups[1]["verdict"]["delivered"] == 1)
        .await;
    for percent in 1..=20 {
        page.change(json!({"percent_of_error": percent}))
            .send()
            .await
            .unwrap();
    }
    page.change(json!({"outage_ms": "1h"}))
        .send()
        .await
        .unwrap();
    let spare = page
        .change(json!({"outage_ms": 0}))
        .query(&[("group", "spared")]);
    spare.send().await.unwrap();
    assert_eq!(rig.call("hit", 0, 1).await, 503);

    let fails =
        |group: &serde_json::Value| group["reason"].as_str().unwrap().contains("calls fail");
    assert!(!fails(
        &page.groups_when(|groups| fails(&groups[0])).await[1]
    ));
    let spared = page.get("/?group=spared", &[]).await;
    assert!(
        spared.contains("For this group only: no outage") && !spared.contains("For all groups")
    );
    let marks = |html: &str| html.matches("class=\"mark fault\" x=").count();
    let hit = page.get("/?group=hit", &[]).await;
    assert!(
        marks(&hit) == 2 && hit.contains("For all groups: outage"),
        "{hit}"
    );

    rig.stop_mock().await;
    rig.start_mock(&[]).await;
    let hit = page
        .get_when("/?group=hit", |html| html.contains("faults reset"))
        .await;
    assert_eq!(marks(&hit), 3);
    assert!(hit.contains("The mock service has restarted"));
    assert!(
        hit.contains("These have ended: 20% of calls fail, outage for"),
        "{hit}"
    );
    page.change(json!({"latency_ms": 1})).send().await.unwrap();
    assert!(!page.get("/", &[]).await.contains("has restarted"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mock_service_that_hangs_is_told_from_one_that_answers() {
    let rig = Rig::start(None, 1, &[]).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let page = Page::start_with(&rig, &[("MOCK_SERVICE_URL", &url)]).await;
    let html = page
        .get_when("/", |html| html.contains("The mock service is away"))
        .await;
    assert!(html.contains("does not answer within 3s"), "{html}");
}
