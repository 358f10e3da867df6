//! The files of `--html` and the tour, opened from the disk.

use fantoccini::key::Key;
use serde_json::json;
use tempfile::TempDir;

use super::Page;
use crate::support::{RETRY_LAB, lab, scenario_file, text};

/// The one view that is shown.
const VIEW: &str = "section:not([hidden])";

/// Runs the command with `--html`, and opens the file.
async fn open(folder: TempDir, arguments: &[&str], code: i32) -> Page<TempDir> {
    let file = folder.path().join("new/page.html");
    let mut command = lab([arguments[0], "--html", file.to_str().unwrap()]);
    command.arg("--logs").arg(folder.path());
    let output = command.args(&arguments[1..]).output().unwrap();
    assert_eq!(output.status.code(), Some(code), "{}", text(&output));
    let page = Page::beside(folder).await;
    let url = format!("file://{}", file.display());
    page.browser.goto(&url).await.unwrap();
    page
}

impl<Stack> Page<Stack> {
    async fn shown(&self, selector: &str) -> String {
        self.text(&format!("{VIEW} {selector}")).await
    }

    async fn count(&self, selector: &str) -> u64 {
        let script = format!("return document.querySelectorAll('{VIEW} {selector}').length");
        self.run(&script).await.as_u64().unwrap()
    }

    async fn until_said(&self, sentence: &str) {
        (self.until_shown(&format!("{VIEW} .sentence"), sentence)).await;
    }

    async fn assert_fits(&self) {
        let script = "const it = document.documentElement; return it.scrollWidth - it.clientWidth";
        assert_eq!(self.run(script).await, 0, "{}", self.shown("h1").await);
    }
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_a_run_stops_where_the_commit_passes_a_lost_record_and_a_link_leads_back_there() {
    const MARKUP: &str = "</script><img/src=x><!--";
    let folder = tempfile::tempdir().unwrap();
    let scenario = format!(
        r#"
question = "{MARKUP}?"
timeline = [
  {{ key_prefix = "{MARKUP}" }}, {{ produce = 3 }}, {{ start = "a" }}, {{ wait = "done" }}, {{ stop = "a" }},
  {{ outage = "1m" }}, {{ produce = 1 }}, {{ start = "b" }}, {{ wait = "done" }}, {{ outage = "0s" }},
]
services.producer.KAFKA_PARTITION = 1
services.mock-service.PERCENT_OF_ERROR = 0
services.no-retry-consumer.KAFKA_COMMIT_INTERVAL_MS = 200
expect = {{ delivered = 3, lost = 1 }}"#
    );
    let file = scenario_file(&folder, "one loss", &scenario);
    let page = open(folder, &["run", &file], 0).await;
    assert_eq!(page.shown("h1").await, format!("{MARKUP}?"));
    assert_eq!(page.count(".cells .cell").await, 0);

    let loss = "The commit passes offset 3 of partition 0, which the service never accepted.";
    page.click(".play").await;
    page.until_said(loss).await;
    assert_eq!(page.shown(".play").await, "Play");
    let link = page.browser.current_url().await.unwrap();
    assert_eq!(link.fragment(), Some("one-loss/lost"));
    page.browser.refresh().await.unwrap();
    page.until_said(loss).await;
    assert_eq!(page.count(".cells .delivered").await, 3);
    assert_eq!(page.shown(".cell.lost:has(+ .commit)").await, "3");
    assert_eq!(page.shown(".service").await, "is down: every call fails");
    assert_eq!(
        page.shown("dd.group").await,
        "has member b with partition 0"
    );
    page.press(&[Key::Left]).await;
    assert_eq!(page.count(".cells .lost").await, 0);

    page.press(&[Key::Home]).await;
    let mut story = String::new();
    while !story.contains("The run ends") {
        page.press(&[Key::Right]).await;
        story += &page.shown(".sentence").await;
        assert!(story.len() < 20_000, "{story}");
    }
    for part in [
        "start member \"a\" of the consumer group",
        &format!("Member a, call 1 for offset 2 of partition 0 (key {MARKUP}"),
        "Member b, call 1 for offset 3 of partition 0",
        "it fails with 503",
        "end the outage",
        "3 of 4 records delivered, 1 lost. The lag is 0.",
    ] {
        assert!(story.contains(part), "{part}: {story}");
    }
    assert_eq!(page.run("return document.images.length").await, 0);

    // A click in the middle of the slider goes back from the end.
    let end = page.shown(".clock").await;
    page.click(".scrub").await;
    assert_ne!(page.shown(".clock").await, end);
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_a_finding_of_check_leads_to_its_evidence() {
    let options = "check --trial sigkill --poll-interval 4s --".split(' ');
    let arguments = Vec::from_iter(options.chain([RETRY_LAB, "service", "offsets-consumer"]));
    let page = open(tempfile::tempdir().unwrap(), &arguments, 1).await;
    assert_eq!(page.shown("h1").await, "0 of 1 trials passed, 1 failed");
    let finding = page.shown("td a.bad").await;
    let place = finding.strip_prefix("lost, partition@offset ").unwrap();
    let (partition, offset) = place.split_once('@').unwrap();
    page.click("td a.bad").await;
    let passes = format!("The commit passes offset {offset} of partition {partition},");
    page.until_said(&passes).await;
    assert!(page.shown(".cell.focus").await.starts_with(offset));
    assert!(
        page.count(".lane .accepted").await > 0,
        "no instance has the calls"
    );
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_a_cell_of_compare_leads_to_its_run() {
    let arguments = [
        "compare",
        "poison",
        "no-retry",
        "share-release",
        "kafka-retry",
    ];
    let page = open(tempfile::tempdir().unwrap(), &arguments, 0).await;
    assert_eq!(page.shown("tr:nth-child(2) td").await, "not run");
    page.click("tr:nth-child(3) td a").await;
    page.until_said("Play the run").await;
    page.press(&[Key::End]).await;
    assert_eq!(page.count(".cells .dead-lettered").await, 1);
    assert_eq!(page.count(".cells .lost").await, 0);
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_the_tour_goes_by_keyboard_and_fits_a_phone_and_a_projector() {
    let page = Page::beside(()).await;
    let url = format!("file://{}/../tour/index.html", env!("CARGO_MANIFEST_DIR"));
    for (width, height) in [(360, 800), (1920, 1080)] {
        page.browser.set_window_size(width, height).await.unwrap();
        page.browser.goto(&url).await.unwrap();
        assert_eq!(page.shown("h1").await, "1. A commit is one number");
        page.click("#Python").await;
        while page.count("[rel=next]").await > 0 {
            let next = page.shown("[rel=next]").await;
            page.find("#Python").await.send_keys("n").await.unwrap();
            page.until(&next, async || page.shown("h1").await == next)
                .await;
            if page.count(".replay").await > 0 {
                page.press(&[Key::End]).await;
                page.until_said("The run ends").await;
            }
            page.assert_fits().await;
        }
    }
    for (link, sentence) in [
        ("poll-violation/evicted", "Member a is evicted"),
        (
            "poll-violation/read-again",
            "After the eviction the group is at",
        ),
        ("offsets-auto/lost", "while its call is still running"),
        ("offsets-auto-java/duplicated", "is delivered again"),
    ] {
        page.browser.goto(&format!("{url}#{link}")).await.unwrap();
        page.until_said(sentence).await;
    }
    page.browser.goto(&format!("{url}#pause")).await.unwrap();
    let visible = "return [...document.querySelectorAll('figcaption')]
        .filter(it => it.checkVisibility()).map(it => it.textContent)";
    assert_eq!(
        page.run(visible).await,
        json!(["examples/python/lessons/infinite.py"])
    );
}
