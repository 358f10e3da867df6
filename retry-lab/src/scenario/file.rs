//! Reading a scenario's text, in any letter case, with errors that name the file and the line.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use common::settings::{line_without_secret, nearest};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, Error};

use super::{Scenario, variables};
use crate::broker::NO_SHARE_GROUPS;
use crate::pasted;
use crate::services::SHARE;

const MOST_KIB: u64 = 256;

pub(super) fn read(path: &Path) -> Result<Scenario> {
    let (source, mut bytes) = (path.display().to_string(), Vec::new());
    std::fs::File::open(path)
        .and_then(|file| file.take(MOST_KIB * 1024 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {source}"))?;
    ensure!(
        bytes.len() as u64 <= MOST_KIB * 1024,
        "{source} is too big: the limit for a scenario is {MOST_KIB} KiB"
    );
    let line = |end| bytes[..end].split(|&byte| byte == b'\n').count();
    let advice = "is not UTF-8 text: save it as UTF-8";
    let text = str::from_utf8(&bytes)
        .map_err(|error| anyhow!("{source}:{}: this {advice}", line(error.valid_up_to())))?;
    // UTF-16 without a byte order mark is valid UTF-8, full of NULs.
    ensure!(!text.contains('\0'), "{source} {advice}");
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    parse(&name, &source, text)
}

pub(crate) fn parse(name: &str, source: &str, text: &str) -> Result<Scenario> {
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut scenario = deserialize(&text).map_err(|mistake| {
        let (span, message) = (mistake.span(), with_nearest(mistake.get_ref()));
        if span.end == 0 {
            return anyhow!("{source}: {message}");
        }
        let (number, line) = pasted::line_at(&text, span.start);
        let hint = pasted::hint(&text, span).unwrap_or_else(|| hint_for(line.trim()).to_owned());
        let line = line_without_secret(line.trim());
        anyhow!("{source}:{number}: {message}{hint}\n  {line:.120}")
    })?;
    scenario.check().map_err(|why| anyhow!("{source}: {why}"))?;
    if scenario.services.consumer.name == SHARE {
        scenario
            .needs_real_kafka
            .get_or_insert(NO_SHARE_GROUPS.to_owned());
    }
    scenario.name = common::logging::printable(name);
    Ok(scenario)
}

fn deserialize(text: &str) -> Result<Scenario, Spanned<String>> {
    let placed =
        |error: Error| Spanned::new(error.span().unwrap_or_default(), error.message().to_owned());
    // The parser refuses more than 80 levels of nesting, which bounds the recursion below too.
    let mut table = DeTable::parse(text).map_err(placed)?;
    lower_keys(table.get_mut())?;
    if let Some(services) = table.get_mut().get_mut("services") {
        variables::normalise(services)?;
    }
    Scenario::deserialize(Deserializer::from(table)).map_err(placed)
}

/// Gives every key one spelling.
fn lower_keys(table: &mut DeTable<'_>) -> Result<(), Spanned<String>> {
    for (key, mut value) in std::mem::take(table) {
        lower_keys_in(&mut value)?;
        let lowered = key.get_ref().trim().to_lowercase().replace('-', "_");
        let lowered = Spanned::new(key.span(), lowered.into());
        if table.insert(lowered, value).is_some() {
            return Err(Spanned::new(key.span(), format!("{key} stands twice")));
        }
    }
    Ok(())
}

fn lower_keys_in(value: &mut Spanned<DeValue<'_>>) -> Result<(), Spanned<String>> {
    match value.get_mut() {
        DeValue::Table(table) => lower_keys(table),
        DeValue::Array(array) => array.iter_mut().try_for_each(lower_keys_in),
        _ => Ok(()),
    }
}

/// Turns serde's "unknown field `a`, expected one of `b`, `c`" into advice.
fn with_nearest(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    if let Some(key) = quoted.next().filter(|_| message.starts_with("unknown "))
        && let Some(nearest) = nearest(key, quoted)
    {
        format!("there is no key {key}; the nearest is {nearest}")
    } else if message.starts_with("wanted exactly 1 element") {
        "a step has exactly one key, as in { start = \"a\" }".to_owned()
    } else {
        message.to_owned()
    }
}

/// For the two things that are not TOML and that people write most.
fn hint_for(line: &str) -> &'static str {
    let after_name = line.trim_start_matches(|it: char| it.is_ascii_uppercase() || it == '_');
    let mut values = line.split(['=', ',', '}', '#']).skip(1).map(str::trim);
    let is_number_with_unit = |value: &str| {
        value.starts_with(|first: char| first.is_ascii_digit())
            && value.ends_with(|last: char| last == '%' || last.is_ascii_alphabetic())
    };
    if after_name != line && after_name.starts_with(':') {
        ". Write NAME = value, or paste the lines from Compose between quotes: services.SERVICE = '''…'''"
    } else if values.any(is_number_with_unit) {
        ". A number with a unit needs quotes, as in \"60s\" or \"75%\""
    } else {
        ""
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = r#"question = "q"
timeline = [{ produce = 5 }, { start = "a" }, { faults = { percent_of_error = 75 } }, { wait = "60s" }]
[services.no-retry-consumer]
KAFKA_COMMIT_INTERVAL_MS = 500
[expect]
dead_lettered = 1
"#;

    fn read(text: &str) -> Result<String, String> {
        parse("s", "s.toml", text)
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
            super::read(Path::new("/dev/zero"))
                .unwrap_err()
                .to_string()
                .contains("too big")
        );
    }
}
