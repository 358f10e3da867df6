//! The page in headless Chromium, against the running stack.

mod replay;

use std::process::Command;
use std::time::{Duration, Instant};

use fantoccini::actions::{
    InputSource, KeyAction, KeyActions, MOUSE_BUTTON_LEFT, MouseActions, PointerAction,
};
use fantoccini::elements::Element;
use fantoccini::key::Key;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Running, free_port, lab};

const NO_RETRY: &str = "[data-group=no-retriable-consumer-group]";
const INFINITE: &str = "[data-group=infinite-retriable-consumer-group]";
const SIMULATED: &str = "max-poll-internal-raising-consumer-group";

struct Page<Stack = Running> {
    browser: Client,
    _driver: Running,
    stack: Stack,
    _profile: tempfile::TempDir,
}

impl Page {
    async fn open(records_per_second: u32) -> Self {
        let mut up = lab([
            "up",
            "lag-ui",
            "no-retry-consumer",
            "infinite-retries-consumer",
            "max-poll-internal-raising-consumer",
        ]);
        let rate = format!("RECORDS_PER_SECOND={records_per_second}");
        for setting in [
            "LISTEN_ADDR=127.0.0.1:0",
            "PERCENT_OF_ERROR=0",
            "KAFKA_COMMIT_INTERVAL_MS=1000",
            &rate,
        ] {
            up.args(["--set", setting]);
        }
        let stack = Running::start(&mut up);
        let url = stack.url_after("lag-ui on http://127.0.0.1:");
        let page = Self::beside(stack).await;
        page.until("the page loads", async || {
            page.browser.goto(&url).await.is_ok() && page.text("#controls").await.contains("20")
        })
        .await;
        page
    }
}

impl<Stack> Page<Stack> {
    /// An empty browser, which keeps `stack` alive.
    async fn beside(stack: Stack) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let driver = Running::start(
            Command::new("chromedriver")
                // With 0 it takes a port that is free for IPv6, and fails if IPv4's is not.
                .arg(format!("--port={}", free_port()))
                .env("TMPDIR", profile.path()),
        );

        // Chromium's sandbox does not start as root, which is what CI containers run as.
        let arguments = [
            "--headless=new",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--window-size=1500,1100",
        ];
        let options = [("goog:chromeOptions".to_owned(), json!({"args": arguments}))]
            .into_iter()
            .collect();
        let browser = ClientBuilder::new(HttpConnector::new())
            .capabilities(options)
            .connect(&driver.url_after("successfully on port "))
            .await
            .unwrap();
        Self {
            browser,
            _driver: driver,
            stack,
            _profile: profile,
        }
    }

    async fn run(&self, script: &str) -> Value {
        self.browser.execute(script, vec![]).await.unwrap()
    }

    /// Empty if there is no such element.
    async fn text(&self, selector: &str) -> String {
        let script = format!("return document.querySelector({selector:?})?.textContent ?? ''");
        self.run(&script).await.as_str().unwrap().to_owned()
    }

    async fn figure(&self, card: &str, name: &str) -> Option<u64> {
        self.text(&format!("{card} [data-figure={name}]"))
            .await
            .replace(',', "")
            .parse()
            .ok()
    }

    async fn find(&self, selector: &str) -> Element {
        self.browser.find(Locator::Css(selector)).await.unwrap()
    }

    async fn click(&self, selector: &str) {
        self.find(selector).await.click().await.unwrap();
    }

    async fn press(&self, together: &[Key]) {
        let values = together.iter().map(|&key| char::from(key));
        let downs = values.clone().map(|value| KeyAction::Down { value });
        let ups = values.rev().map(|value| KeyAction::Up { value });
        let stroke = downs
            .chain(ups)
            .fold(KeyActions::new("keys".into()), KeyActions::then);
        self.browser.perform_actions(stroke).await.unwrap();
    }

    async fn until(&self, what: &str, condition: impl AsyncFn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(90);
        while !condition().await {
            assert!(
                Instant::now() < deadline,
                "waited in vain until {what}:\n{}",
                self.run("return document.body.innerText").await
            );
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn until_shown(&self, selector: &str, text: &str) {
        self.until(&format!("{selector} shows {text:?}"), async || {
            self.text(selector).await.contains(text)
        })
        .await;
    }

    async fn until_updated_twice(&self) {
        for _ in 0..2 {
            let before = self.text(".subject").await;
            self.until("the page updates", async || {
                self.text(".subject").await != before
            })
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_outage_makes_no_retry_lose_records_while_infinite_catches_up() {
    let page = Page::open(10).await;
    for card in [NO_RETRY, INFINITE] {
        page.until("it delivers", async || {
            page.figure(card, "delivered").await > Some(20)
        })
        .await;
        assert_eq!(page.figure(card, "lost").await, Some(0));
    }

    page.find("#seconds").await.send_keys("00").await.unwrap();
    page.click("#start-outage").await;
    page.until_shown("#outage", "left").await;
    page.until("no-retry loses records", async || {
        page.figure(NO_RETRY, "lost").await > Some(30)
    })
    .await;
    page.until_shown(
        &format!("{INFINITE}[data-status=falling-behind] .status"),
        "falling behind",
    )
    .await;
    assert!(page.figure(INFINITE, "lag").await > Some(100));
    // By script, since the cells move on while a pointer travels.
    page.until("a hole is selected", async || {
        page.run(&format!(
            "[...document.querySelectorAll('{NO_RETRY} .cell.lost')].pop()?.click()"
        ))
        .await;
        page.text("#record")
            .await
            .contains("503 service unavailable")
    })
    .await;
    assert_eq!(page.text("#record .fate strong").await, "lost");
    page.click("#close").await;

    let must_deliver = page.figure(INFINITE, "delivered").await.unwrap()
        + page.figure(INFINITE, "lag").await.unwrap();
    page.click("#end-outage").await;
    page.until_shown(&format!("{INFINITE} .status"), "caught up")
        .await;
    page.until("the backlog is delivered", async || {
        page.figure(INFINITE, "delivered").await >= Some(must_deliver)
    })
    .await;
    assert_eq!(page.figure(INFINITE, "lost").await, Some(0));
    assert!(!page.text(INFINITE).await.contains("unknown"));
    assert!(page.figure(NO_RETRY, "lost").await > Some(100));
    assert_eq!(
        page.run(&format!(
            "return document.querySelectorAll('{INFINITE} .mark.fault').length"
        ))
        .await,
        2
    );

    page.click(&format!("{NO_RETRY} a.lost")).await;
    page.until_shown(".pager", "1 to 50 of").await;
    page.click(".list td .cell").await;
    page.until_shown("#record", "503 service unavailable").await;
    page.browser.clone().close().await.unwrap();
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_controls_work_by_keyboard_and_updates_disturb_nothing() {
    let page = Page::open(2).await;
    let focused = "return document.activeElement.id || document.activeElement.ariaLabel";

    // A slider stays where it is held, and is sent when it is let go.
    let mouse = |action| MouseActions::new("mouse".into()).then(action);
    let to_slider = PointerAction::MoveToElement {
        element: page.find("#percent").await,
        duration: None,
        x: 0.0,
        y: 0.0,
    };
    page.browser
        .perform_actions(mouse(to_slider).then(PointerAction::Down {
            button: MOUSE_BUTTON_LEFT,
        }))
        .await
        .unwrap();
    let held = page.run("return percent.value").await;
    assert_ne!(held, "0");
    page.until_updated_twice().await;
    assert_eq!(page.run("return percent.value").await, held);
    page.browser
        .perform_actions(mouse(PointerAction::Up {
            button: MOUSE_BUTTON_LEFT,
        }))
        .await
        .unwrap();
    page.until("the service has it", async || {
        page.run("return percent.defaultValue").await == held
    })
    .await;
    page.click("#reset").await;
    page.until("the slider returns", async || {
        page.run("return percent.value").await == "0"
    })
    .await;

    // One group only, by keyboard.
    page.until_shown("#target", "no-retriable").await;
    page.find("#target")
        .await
        .select_by_value("no-retriable-consumer-group")
        .await
        .unwrap();
    page.find("#percent")
        .await
        .send_keys(&Key::End)
        .await
        .unwrap();
    page.until_shown(NO_RETRY, "For this group only: 100% of calls fail")
        .await;
    page.until_updated_twice().await;
    assert_eq!(page.run(focused).await, "percent");
    assert!(!page.text(INFINITE).await.contains("For this group only"));
    page.find("#target")
        .await
        .select_by_value(SIMULATED)
        .await
        .unwrap();
    page.until_shown("#controls", "the controls do not change them")
        .await;

    // A poison record blocks the infinite consumer, so its strips stand still.
    page.find("#target")
        .await
        .select_by_value("")
        .await
        .unwrap();
    page.until("it delivers", async || {
        page.figure(INFINITE, "delivered").await > Some(8)
    })
    .await;
    page.click("#poison").await;
    let retried = format!("{INFINITE} .cell.pending.tried");
    page.until("a record is retried", async || {
        page.text(&retried).await.parse().unwrap_or(0) > 5
    })
    .await;
    page.find(&retried)
        .await
        .send_keys(&Key::Enter)
        .await
        .unwrap();
    page.until_shown("#record", "422 poison").await;
    let cell = page.run("return document.activeElement.dataset.key").await;
    page.until_updated_twice().await;
    assert_eq!(
        page.run("return document.activeElement.dataset.key").await,
        cell
    );
    page.until("the strip has a later record", async || {
        page.run("return !!document.activeElement.nextSibling")
            .await
            == true
    })
    .await;
    page.press(&[Key::Right]).await;
    page.until_shown("#record", "no call for it").await;
    page.press(&[Key::Escape]).await;
    assert!(!page.find("#detail").await.is_displayed().await.unwrap());

    page.browser.set_window_size(500, 900).await.unwrap();
    assert_eq!(
        page.run("return innerWidth <= 500 && document.documentElement.scrollWidth <= innerWidth")
            .await,
        true
    );
    let foreign = "return performance.getEntriesByType('resource').filter(entry => !entry.name.startsWith(location.origin)).length";
    assert_eq!(page.run(foreign).await, 0);

    page.stack.signal(Signal::SIGTERM);
    page.until("the page says that it is stale", async || {
        page.find("#offline").await.is_displayed().await.unwrap()
    })
    .await;
    page.browser.clone().close().await.unwrap();
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_controls_keep_their_group_say_what_they_did_and_stay_readable() {
    let page = Page::open(2).await;
    let infinite = "infinite-retriable-consumer-group";
    let target = async || {
        page.run("return document.getElementById('target').value")
            .await
    };
    page.until("it delivers", async || {
        page.figure(INFINITE, "delivered").await > Some(0)
    })
    .await;

    // The smallest text on a small projector, and a lag of trillions in its card.
    page.browser.set_window_size(1280, 900).await.unwrap();
    let smallest = "return Math.min(...[...document.querySelectorAll('#live :not(.cell, .cell *, title, option)')]
        .filter(it => it.textContent.trim()).map(it => parseFloat(getComputedStyle(it).fontSize)))";
    assert!(page.run(smallest).await.as_f64() >= Some(13.0));
    let spills = "const [lag, time] = document.querySelectorAll('.lag dd');
        [lag.textContent, time.textContent] = ['999,999', '59m 59s'];
        return time.getBoundingClientRect().right > time.closest('.card').getBoundingClientRect().right
            || lag.scrollWidth > lag.clientWidth";
    assert_eq!(page.run(spills).await, false);

    page.click("#poison").await;
    page.until_shown(INFINITE, "For all groups: 1 poison record")
        .await;
    page.click(&format!("{INFINITE} .alone")).await;
    page.until_shown(".more", "All groups").await;
    assert_eq!(target().await, infinite);
    page.click(".brand").await;
    page.until_shown(NO_RETRY, "No retry").await;
    page.find("#target")
        .await
        .select_by_value(infinite)
        .await
        .unwrap();
    page.browser.refresh().await.unwrap();
    assert_eq!(target().await, infinite);

    page.click("#reset").await;
    page.until_shown("#notice", "Still in force for all groups: 1 poison record")
        .await;
    let steps = String::from_iter([char::from(Key::Right); 9]);
    page.find("#latency").await.send_keys(&steps).await.unwrap();
    page.until_shown(INFINITE, "For this group only: latency 110 ms")
        .await;
    page.click("#cure").await;
    page.until("the poison is gone", async || {
        !page.text(INFINITE).await.contains("For all groups")
    })
    .await;
    assert!(page.text(INFINITE).await.contains("latency 110 ms"));
    let marks = format!("return document.querySelectorAll('{INFINITE} .mark.fault').length");
    assert_eq!(page.run(&marks).await, 4, "poison, reset, latency and cure");

    page.run("change({ latency_ms: -1 })").await;
    page.until_shown("#notice", "Nothing was changed").await;
    page.until("the refusal clears", async || {
        page.text("#notice").await.is_empty()
    })
    .await;
    page.browser.clone().close().await.unwrap();
}

#[tokio::test]
#[ignore = "needs chromedriver: make test-browser"]
async fn browser_the_way_to_a_fix_and_to_a_records_details_is_short_and_stays_put() {
    let page = Page::open(40).await;
    let is = async |condition: &str| page.run(&format!("return {condition}")).await == true;
    page.until("a partition fills a page", async || {
        page.figure(NO_RETRY, "delivered").await > Some(300)
    })
    .await;

    page.click(&format!("{NO_RETRY} .try summary")).await;
    page.until_updated_twice().await;
    page.click(&format!("{NO_RETRY} .try button")).await;
    page.until_shown("#notice", "The command is").await;
    assert!(is("`${getSelection()}`.trim().endsWith('mock-service.PERCENT_OF_ERROR=10')").await);

    page.run("change({ outage_ms: '1h' }, 'infinite-retriable-consumer-group')")
        .await;
    page.until_shown(
        "#controls",
        "Outage for infinite-retriable-consumer-group alone",
    )
    .await;
    page.click("#end-outage").await;
    page.until("it has ended", async || {
        !page.text("#controls").await.contains("alone")
    })
    .await;

    // The evicted group's strips stand still.
    let cell = format!("[data-group={SIMULATED}] .cell");
    page.find(&cell).await.send_keys(&Key::Enter).await.unwrap();
    page.until_shown("#record", "offset 0").await;
    page.press(&[Key::Tab]).await;
    assert!(is("document.activeElement.id == 'close'").await);
    page.press(&[Key::Shift, Key::Tab]).await;
    assert!(is("document.activeElement.matches('.cell[aria-current]')").await);
    let is_left_to_the_browser = "document.activeElement.dispatchEvent(
        new KeyboardEvent('keydown', { key: 'ArrowRight', altKey: true, bubbles: true, cancelable: true }))";
    assert!(is(is_left_to_the_browser).await);
    for _ in [
        "the button that closes",
        "the record's address",
        "the next strip",
    ] {
        page.press(&[Key::Tab]).await;
    }
    assert!(is("document.activeElement.textContent == 'P1'").await);
    page.press(&[Key::Escape]).await;

    page.click(&format!("{NO_RETRY} .strip a")).await;
    page.until_shown(".list", "Earlier").await;
    let row = page
        .run(
            "document.querySelector('td .cell').focus(); return document.activeElement.dataset.key",
        )
        .await;
    page.until_updated_twice().await;
    assert_eq!(
        page.run("return document.activeElement.dataset.key").await,
        row
    );
    // No window is as narrow as a phone.
    page.browser.set_window_size(500, 900).await.unwrap();
    page.run("document.body.style.width = '340px'").await;
    assert!(
        is(
            "[...document.querySelectorAll('td.key')].every(it => it.scrollWidth <= it.clientWidth)"
        )
        .await
    );
    page.browser.clone().close().await.unwrap();
}
