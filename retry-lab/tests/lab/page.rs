//! The page beside real lessons, as processes.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use mock_service::api::now_ms;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::rig::{Rig, WAIT, real_broker, unique};
use crate::support::{PrivateKafka, Running, lab, lab_on_broker};

const LOOPING: &str = "max-poll-internal-raising-consumer";
const QUICK_LOOP: [&str; 3] = [
    "max-poll-internal-raising-consumer.KAFKA_MAX_POLL_INTERVAL_MS=4s",
    "max-poll-internal-raising-consumer.DURATION_SLEEP_SERVICE_FAIL=250",
    "KAFKA_COMMIT_INTERVAL_MS=500",
];

struct Page {
    url: String,
    http: reqwest::Client,
    process: Running,
}

impl Page {
    fn up(mut up: std::process::Command, services: &[&str], settings: &[&str]) -> Self {
        let topic = format!("KAFKA_TOPIC={}", unique("page"));
        for setting in [&["LISTEN_ADDR=127.0.0.1:0", &topic], settings].concat() {
            up.args(["--set", setting]);
        }
        Self::of(
            Running::start(up.arg("lag-ui").args(services)),
            "lag-ui on http://127.0.0.1:",
        )
    }

    fn of(process: Running, marker: &str) -> Self {
        Self {
            url: process.url_after(marker),
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
            process,
        }
    }

    /// Stops the stack, and runs the command that its page has after `heading`.
    async fn follow(mut self, heading: &str) -> Self {
        let html = self.get("/").await;
        let (_, rest) = html.split_once(heading).unwrap();
        let (_, rest) = rest.split_once("class=\"command\">").unwrap();
        self.process.signal(Signal::SIGINT);
        assert_eq!(self.process.exit_code_within(WAIT), Some(0));
        let mut shell = std::process::Command::new("/bin/sh");
        shell.env_clear().args([
            "-c",
            &format!("exec env {}", rest.split_once('<').unwrap().0),
        ]);
        Self::of(Running::start(&mut shell), "lag-ui on http://127.0.0.1:")
    }

    /// Empty until it listens.
    async fn get(&self, path: &str) -> String {
        match self.http.get(format!("{}{path}", self.url)).send().await {
            Ok(answer) => answer.text().await.unwrap(),
            Err(_) => String::new(),
        }
    }

    async fn groups_within(&self, timeout: Duration, holds: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + timeout;
        loop {
            let groups = serde_json::from_str(&self.get("/api/groups").await).unwrap_or_default();
            if holds(&groups) {
                return groups;
            }
            assert!(Instant::now() < deadline, "{groups}");
            tokio::time::sleep(timeout / 300).await;
        }
    }

    async fn groups_when(&self, holds: impl Fn(&Value) -> bool) -> Value {
        self.groups_within(WAIT, holds).await
    }
}

#[tokio::test]
async fn the_demo_shows_members_and_the_eviction_loop_and_its_ledger_outlives_the_mock() {
    let settings = [&QUICK_LOOP[..], &["PERCENT_OF_ERROR=0"]].concat();
    let page = Page::up(lab(["up"]), &["no-retry-consumer", LOOPING], &settings);
    let groups = page
        .groups_when(|groups| groups[1]["eviction_loop"] == true)
        .await;
    let healthy = &groups[0];
    assert_eq!(
        healthy["members"][0]["partitions"]
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert_eq!(healthy["evictions"], 0);

    let parent = page.process.id().to_string();
    let mut search = std::process::Command::new("pgrep");
    let mock = search
        .args(["-P", &parent, "-f", "service mock-service"])
        .output()
        .unwrap()
        .stdout;
    let mock = String::from_utf8(mock).unwrap().trim().parse().unwrap();
    kill(Pid::from_raw(mock), Signal::SIGKILL).unwrap();
    page.process.wait_for(&["mock-service", "starts again"]);
    let calls = healthy["verdict"]["calls"].as_u64().unwrap();
    let groups = page
        .groups_when(|groups| groups[0]["verdict"]["calls"].as_u64() > Some(calls + 3))
        .await;
    let first = page
        .get("/parts/record?group=no-retriable-consumer-group&partition=0&offset=0")
        .await;
    assert!(
        groups[0]["verdict"]["unknown"] == 0 && first.contains("200 accepted"),
        "{groups}{first}"
    );
}

#[tokio::test]
async fn either_broker_the_evicted_lessons_card_has_its_sum_and_commands_that_fix_it_and_start_over()
 {
    let page = Page::up(lab_on_broker(["up"]), &[LOOPING], &QUICK_LOOP);
    page.groups_when(|groups| {
        groups[0]["reason"]
            .as_str()
            .is_some_and(|it| it.contains("evicted"))
            && groups[0]["verdict"]["calls"].as_u64() > Some(10)
    })
    .await;
    let outage = page.http.patch(format!("{}/api/faults", page.url));
    outage
        .json(&serde_json::json!({"outage_ms": "1h"}))
        .send()
        .await
        .unwrap();
    let html = page.get("/").await;
    assert!(
        html.contains("21 × 250 ms = 5.25 s</b>, against <b>4 s"),
        "{html}"
    );
    assert!(
        !html.contains("For all groups"),
        "no fault reaches a simulated call"
    );

    let page = page.follow("Try this: fewer retries").await;
    let fixed = &page
        .groups_when(|groups| groups[0]["verdict"]["lost"].as_u64() > Some(2))
        .await[0];
    assert!(
        fixed["verdict"]["unknown"] == 0 && fixed["evictions"] == 0,
        "{fixed}"
    );

    let before_ms = now_ms();
    let page = page.follow("Start over").await;
    let fresh = &page
        .groups_when(|groups| groups[0]["verdict"]["records"].as_u64() > Some(0))
        .await[0];
    let written_since = (now_ms() - before_ms) / 1000 + 1;
    assert!(
        fresh["verdict"]["records"].as_i64() <= Some(written_since),
        "{fresh}"
    );
}

// The mock service must answer while this thread waits for a line.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_a_lesson_outlives_its_topic_and_the_page_says_that_its_card_went() {
    let rig = Rig::start(Some(real_broker()), 1, &[]).await;
    rig.produce(1, 1, "value", now_ms());
    let url = format!("{}/service", rig.mock_url);
    let mut page = lab_on_broker(["service", "lag-ui"]);
    page.envs([("KAFKA_TOPIC", &*rig.topic), ("LISTEN_ADDR", "127.0.0.1:0")]);
    let page = Page::of(Running::start(&mut page), "address=127.0.0.1:");
    let mock = mock_service::api::MockClient::new(&url).unwrap();
    mock.hold(None, &Default::default()).await.unwrap();
    let fail_once = rig.http.patch(format!("{}/faults", rig.mock_url));
    let fail_once = fail_once.json(&serde_json::json!({"fail_first_attempts": 1}));
    fail_once.send().await.unwrap();
    let lessons = [
        LOOPING,
        "no-retry-consumer",
        "limited-retries-consumer",
        "infinite-retries-consumer",
        "offsets-consumer",
    ]
    .map(|name| {
        Running::start(lab_on_broker(["service", name]).envs([
            ("KAFKA_TOPIC", &*rig.topic),
            ("KAFKA_GROUP_ID", &format!("{}-{name}", rig.topic)),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
            ("KAFKA_SIMULATE_EXTERNAL", "false"),
            ("OFFSET_MODE", "store-after"),
            ("DURATION_SLEEP_SERVICE_FAIL", "0"),
            ("SERVICE_TIMEOUT_MS", "60s"),
            ("KAFKA_TOPIC_METADATA_REFRESH_INTERVAL_MS", "200"),
            ("KAFKA_TOPIC_METADATA_PROPAGATION_MAX_MS", "0"),
            ("KAFKA_MAX_POLL_INTERVAL_MS", "8s"),
        ]))
    });
    let deadline = Instant::now() + WAIT;
    while mock.faults().await.unwrap().held.len() < lessons.len() {
        assert!(Instant::now() < deadline);
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    page.groups_when(|groups| groups[0]["lag"] == 1).await;

    rig.delete_topics().await;
    for lesson in &lessons {
        lesson.wait_for(&["evicted: no poll"]);
    }
    page.groups_when(|groups| groups[0].is_null()).await;
    assert!(page.get("/").await.contains("No longer on this topic"));
    mock.release(None).await.unwrap();
    // librdkafka refuses their `store_offset`, and takes the others' `store_offsets`.
    for lesson in &lessons[..3] {
        lesson.wait_for(&["the broker no longer has its partition"]);
    }
    for lesson in &lessons {
        lesson.wait_for(&["trying again", "Unknown partition"]);
    }
    rig.create(&rig.topic).await;
    rig.produce(1, 2, "value", now_ms());
    for lesson in &lessons {
        lesson.wait_for(&["offset=1"]);
    }
    page.groups_when(|groups| groups[lessons.len() - 1].is_object())
        .await;
    assert!(!page.get("/").await.contains("No longer on this topic"));
    rig.delete_topics().await;
}

#[tokio::test]
async fn either_broker_the_offsets_lesson_shows_its_crash_and_the_record_that_it_cost() {
    let group = format!("KAFKA_GROUP_ID={}", unique("page"));
    let settings = [
        &*group,
        "CRASH_AFTER_RECORDS=8",
        "KAFKA_COMMIT_INTERVAL_MS=1000",
    ];
    let page = Page::up(lab_on_broker(["up"]), &["offsets-consumer"], &settings);
    let groups = page
        .groups_when(|groups| {
            groups[0]["crashes"].as_u64() > Some(0)
                && groups[0]["verdict"]["lost"].as_u64() > Some(0)
        })
        .await;
    assert!(
        groups[0]["verdict"]["unknown"] == 0 && groups[0]["evictions"] == 0,
        "{groups}"
    );
    assert!(
        page.get("/")
            .await
            .contains("A member hung up on its call and left, as in a crash")
    );
}

#[tokio::test]
#[ignore = "needs a real broker: make test-kafka"]
async fn real_kafka_the_rebalance_lesson_shows_its_crash_and_its_repeats() {
    let name = unique("page");
    let own = ["KAFKA_TOPIC", "KAFKA_GROUP_ID"].map(|variable| format!("{variable}={name}"));
    let up = lab(["up", "--bootstrap-server", &real_broker()]);
    let page = Page::up(
        up,
        &["rebalance-consumer"],
        &[&own[0], &own[1], "RECORDS_PER_SECOND=5"],
    );
    page.process.wait_for(&["batch started", "in_flight=4"]);
    let mock = page.process.url_after("mock-service on http://127.0.0.1:");
    let _second = Running::start(lab_on_broker(["service", "rebalance-consumer"]).envs([
        ("KAFKA_TOPIC", &*name),
        ("KAFKA_GROUP_ID", &name),
        ("KAFKA_SIMULATE_EXTERNAL", "false"),
        ("KAFKA_EXTERNAL_SERVICE_URL", &format!("{mock}/service")),
    ]));
    let groups = page
        .groups_when(|groups| {
            groups[0]["crashes"] == 1 && groups[0]["verdict"]["duplicated"].as_u64() > Some(0)
        })
        .await;
    assert!(
        groups[0]["verdict"]["unknown"] == 0 && groups[0]["evictions"] == 0,
        "{groups}"
    );
}

#[tokio::test]
#[ignore = "starts a broker of its own, and takes two minutes: make test-long"]
async fn long_a_restart_of_the_broker_evicts_no_healthy_member_and_ends_no_loop() {
    let kafka = PrivateKafka::start();
    let up = lab(["up", "--bootstrap-server", &kafka.address()]);
    let settings = [
        &QUICK_LOOP[..],
        &["no-retry-consumer.KAFKA_SESSION_TIMEOUT_MS=6000"],
    ]
    .concat();
    let page = Page::up(
        up,
        &["no-retry-consumer", "resilient-consumer", LOOPING],
        &settings,
    );
    page.groups_when(|groups| groups[1]["eviction_loop"] == true)
        .await;
    kafka.run("stop");
    let away = page.groups_when(|groups| groups[1]["stale"] == true).await;
    // For longer than a session, and than any pause between two samples.
    page.groups_when(|_| Some(now_ms() - 16_000) > away[1]["sampled_at_ms"].as_i64())
        .await;
    kafka.run("start");
    let before = away[1]["evictions"].as_u64().unwrap();
    page.groups_within(2 * WAIT, |groups| {
        let healthy = [0, 2].map(|index| &groups[index]);
        assert!(
            healthy.iter().all(|it| it["evictions"].as_u64() <= Some(0)),
            "{groups}"
        );
        assert_ne!(groups[1]["eviction_loop"], false, "{groups}");
        groups[1]["evictions"].as_u64() > Some(before + 2)
            && healthy
                .iter()
                .all(|it| it["status"] == "caught-up" && it["stale"] == false)
    })
    .await;
}

/// A ledger in which each group has delivered each record. Making two million calls takes longer.
fn write_ledger(folder: &std::path::Path, topic: &str, groups: &[String], at_ms: i64) {
    let mut file = BufWriter::new(File::create(folder.join("ledger.jsonl")).unwrap());
    writeln!(file, r#"{{"started":{{"at_ms":1,"downtimes_ms":[]}}}}"#).unwrap();
    let mut versions = 1..;
    for (group, offset) in groups
        .iter()
        .flat_map(|it| (0..400).map(move |offset| (it, offset)))
    {
        let entries = (0..100).zip(&mut versions).map(|(partition, version)| {
            format!(
                r#"{{"record":{{"partition":{partition},"offset":{offset}}},"version":{version},"changed_at_ms":{at_ms},"attempts":1,"accepted":1,"in_flight":0,"calls":[{{"attempt":1,"at_ms":{at_ms},"version":{version},"outcome":"accepted"}}]}}"#
            )
        });
        let entries = Vec::from_iter(entries).join(",");
        let totals =
            format!(r#"{{"group":"{group}","topic":"{topic}","calls":40000,"accepted":40000}}"#);
        writeln!(file, r#"{{"entries":[{totals},[{entries}]]}}"#).unwrap();
    }
}

/// A process's CPU time in Linux's ticks of 10 ms, and the most memory that it has had, in MB.
fn usage(process: &Running) -> (u64, u64) {
    let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap();
    let (stat, status) = (read("stat"), read("status"));
    let ticks = stat
        .split(' ')
        .skip(13)
        .take(2)
        .map(|it| it.parse::<u64>().unwrap());
    let kilobytes = status
        .split_once("VmHWM:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    (
        ticks.sum(),
        kilobytes.unwrap().parse::<u64>().unwrap() * 1024 / 1_000_000,
    )
}

/// Prints the figures that `docs/benchmarks.md` quotes.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes ten minutes, and needs Linux: make test-long"]
async fn long_fifty_groups_of_a_hundred_partitions_fit_in_200_mb() {
    let rig = Rig::start(Some(real_broker()), 100, &[]).await;
    let groups = Vec::from_iter((0..50).map(|index| format!("{}-{index:02}", rig.topic)));
    rig.produce(
        100,
        400,
        "a value of about the size that the producer of the demo writes",
        now_ms(),
    );
    for (group, lag) in groups.iter().zip(0..) {
        rig.commit(group, 100, 400 - lag);
    }
    let folder = tempfile::tempdir().unwrap();
    write_ledger(folder.path(), &rig.topic, &groups, now_ms());
    let start = |name, variables: &[(&str, &str)]| {
        let mut service = lab(["service", name]);
        service
            .env("LISTEN_ADDR", "127.0.0.1:0")
            .envs(variables.iter().copied());
        Page::of(Running::start(&mut service), "address=127.0.0.1:")
    };
    let mock = start(
        "mock-service",
        &[("LEDGER_DIR", folder.path().to_str().unwrap())],
    );
    while mock.get("/health").await.is_empty() {}
    let places = [
        ("KAFKA_BOOTSTRAP_SERVER", &*rig.broker),
        ("KAFKA_TOPIC", &rig.topic),
        ("MOCK_SERVICE_URL", &mock.url),
    ];
    let page = start("lag-ui", &places);
    let is_whole =
        |group: &Value, lag| group["verdict"]["delivered"] == 40_000 && group["lag"] == lag;
    let all_whole = |groups: &Value| (0..50).all(|index| is_whole(&groups[index], 100 * index));
    page.groups_within(30 * WAIT, all_whole).await;
    println!("every verdict is in");

    tokio::time::sleep(Duration::from_secs(40)).await;
    let (before, start) = (
        [&page, &mock].map(|it| usage(&it.process).0),
        Instant::now(),
    );
    tokio::time::sleep(Duration::from_secs(60)).await;
    let after = [&page, &mock].map(|it| usage(&it.process));
    for ((name, before), (ticks, megabytes)) in
        ["lag-ui", "mock-service"].iter().zip(before).zip(after)
    {
        let percent = (ticks - before) as f64 / start.elapsed().as_secs_f64();
        println!("{name}: {percent:.1}% of a core when idle, at most {megabytes} MB");
    }
    let (one, list) = (
        format!("/?group={}", groups[7]),
        format!("/records?group={}", groups[7]),
    );
    for path in ["/", &one, &list, "/api/groups", "/metrics"] {
        let mut times = Vec::new();
        for _ in 0..21 {
            let start = Instant::now();
            page.get(path).await;
            times.push(start.elapsed());
        }
        times.sort();
        println!(
            "{path}: median {:.0?}, slowest {:.0?}",
            times[10], times[20]
        );
    }
    rig.delete_topics().await;
    assert!(after.iter().all(|&(_, megabytes)| megabytes < 200));
}
