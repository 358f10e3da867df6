//! The reader, with the services that the binary has.

use crate::catalog::READER;

const CLEAN: &str = r#"question = "q"
timeline = [{ produce = 5 }, { start = "a" }, { faults = { percent_of_error = 75 } }, { wait = "60s" }]
[services.no-retry-consumer]
KAFKA_COMMIT_INTERVAL_MS = 500
[expect]
dead_lettered = 1
"#;

fn read(text: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s.toml");
    std::fs::write(&path, text).unwrap();
    READER
        .read(&path)
        .map(|scenario| format!("{scenario:?}"))
        .map_err(|error| error.to_string())
}

#[test]
fn other_spellings_give_the_clean_result() {
    for (clean, other) in [
        ("\n", "\r\n"),
        ("\n", "  \n\n"),
        ("question", "\u{feff}Question"),
        ("produce = 5", "PRODUCE = \" 5\""),
        ("\"a\"", "'A '"),
        ("= 75", "= \"75%\""),
        ("60s", "1 min"),
        ("services.no-retry-consumer", "Services.No_Retry_Consumer"),
        (
            "KAFKA_COMMIT_INTERVAL_MS = 500",
            "kafka_commit_interval_ms = \"500\"",
        ),
        (
            "[services.no-retry-consumer]\nKAFKA_COMMIT_INTERVAL_MS = 500",
            "services.no-retry-consumer = '''\nKAFKA_COMMIT_INTERVAL_MS: \"500\" # a: b\n'''",
        ),
        ("dead_lettered = 1", "Dead-Lettered = \"1\""),
    ] {
        assert_eq!(
            read(&CLEAN.replace(clean, other)),
            Ok(read(CLEAN).unwrap()),
            "{other:?}"
        );
    }
}

#[test]
fn a_variable_of_the_shell_is_no_length() {
    let text = CLEAN.replace("= 500", "= '${INTERVAL:-500}'");
    assert!(read(&text).unwrap().contains("${INTERVAL:-500}"));
}

#[test]
fn the_step_timeout_is_read_under_both_its_names() {
    let with = |key| read(&format!("{key} = '5m'\n{CLEAN}")).unwrap();
    assert_eq!(with("patience"), with("step_timeout"));
    assert!(with("patience").contains("step_timeout: Some(Time(300s))"));
}

#[test]
fn a_mistake_is_named_with_its_file_and_line() {
    for (clean, wrong, message) in [
        (
            "question",
            "qestion",
            "s.toml:1: there is no key qestion; the nearest is question",
        ),
        (
            "start",
            "strat",
            "s.toml:2: there is no key strat; the nearest is start",
        ),
        (
            "percent_of_error",
            "percent_error",
            "s.toml:2: there is no key percent_error; the nearest is percent_of_error",
        ),
        (
            "no-retry-consumer",
            "no-retry",
            "s.toml:3: there is no service \"no_retry\"; the nearest is no-retry-consumer",
        ),
        (
            "INTERVAL_MS",
            "INTERVAL",
            "s.toml:4: no-retry-consumer has no variable KAFKA_COMMIT_INTERVAL; the nearest is KAFKA_COMMIT_INTERVAL_MS",
        ),
        (
            "dead_lettered",
            "deadletters",
            "s.toml:6: there is no count \"deadletters\"; the nearest is dead_lettered",
        ),
        ("dead_lettered = 1", "lost = 1\nLost = 2", "stands twice"),
        ("question", "```toml\nquestion", "Markdown code fence"),
        ("lettered = 1", "lettered = 1\n```", "Markdown code fence"),
        ("KAFKA", "\u{a0}\u{a0}KAFKA", "U+00A0, a no-break space"),
        ("produce = 5", "produce =\u{a0}5", "no-break space"),
        ("[expect]", "\u{a0}\n[expect]", "no-break space"),
        ("[expect]", "\u{2003}[expect]", "typographic space"),
        ("[expect]", "\u{200b}[expect]", "invisible character"),
        ("\"q\"", "“q”", "curly quotes"),
        (
            "question",
            "new_group = true\nquestion",
            "new_group is only for the trials",
        ),
        (
            "wait = \"60s\"",
            "require = \"done\"",
            "is only for the trials",
        ),
        ("[services.", "[servces.", "the nearest is services"),
        (
            "no-retry-consumer]\nKAFKA_COMMIT_INTERVAL_MS = 500",
            "producer]",
            "no consumer",
        ),
        ("dead_lettered", "unknown", "unknown must be 0"),
        ("= 500", "= 5s", "needs quotes"),
        (
            "[services.no-retry-consumer]\nKAFKA_COMMIT_INTERVAL_MS",
            "services",
            "s.toml:3: expected a table for each service",
        ),
        (
            "[services.no-retry-consumer]\nKAFKA_COMMIT_INTERVAL_MS",
            "services.producer",
            "s.toml:3: expected a table of variables",
        ),
        (
            "wait = \"60s\"",
            "outage = 2",
            "s.toml:2: unclear: write \"2s\" or \"2ms\"",
        ),
        (" = 500", ": 500", "paste the lines from Compose"),
        (
            "COMMIT_INTERVAL_MS",
            "TOPIC",
            "s.toml:4: KAFKA_TOPIC cannot be set",
        ),
        ("\"a\"", "\"../a\"", "s.toml:2: expected producer"),
        ("\"a\"", "\"producr\"", "the nearest service is producer"),
        (
            "wait = \"60s\"",
            "stop = \"b\"",
            "step 4 (stop b (SIGTERM)): no earlier step starts b",
        ),
        (
            "produce = 5",
            "produce = 5, start = \"b\"",
            "exactly one key",
        ),
    ] {
        let error = read(&CLEAN.replace(clean, wrong)).unwrap_err();
        assert!(error.contains(message), "{wrong}: {error}");
    }
}

#[test]
fn past_the_limits_comes_a_refusal() {
    assert!(
        read(&format!("question = {}", "[".repeat(100_000)))
            .unwrap_err()
            .contains("recurs")
    );
    assert!(
        read(&format!("{}b = 1", "a.".repeat(100_000)))
            .unwrap_err()
            .contains("recurs")
    );
    assert!(
        read(&CLEAN.replace("{ produce = 5 },", &"{ produce = 5 },".repeat(1000)))
            .unwrap_err()
            .contains("the limit is 1000")
    );
    let members: String = (0..32)
        .map(|number| format!("{{ start = \"m{number}\" }},"))
        .collect();
    assert!(
        read(&CLEAN.replace("{ produce = 5 },", &members))
            .unwrap_err()
            .contains("the limit is 32")
    );
    assert!(
        READER
            .read("/dev/zero".as_ref())
            .unwrap_err()
            .to_string()
            .contains("too big")
    );
}
