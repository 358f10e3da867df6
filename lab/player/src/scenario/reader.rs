//! Reading a scenario's text, in any letter case, with errors that name the file and the line.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde::Deserialize;
use settings::{line_without_secret, nearest, pasted, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer, Error};

use super::format::Scenario;
use super::services::Services;
use super::timing::Timing;
use crate::stack::FindService;

const MOST_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy)]
pub struct Reader {
    pub find_service: FindService,
    /// That of the user's program. Without it, `${…}` is text like any other.
    pub timing: Option<Timing>,
}

impl Reader {
    pub fn read(self, path: &Path) -> Result<Scenario> {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let text = text::read(path, MOST_BYTES);
        let text = text.map_err(|why| anyhow!("cannot read {}: {why}", path.display()))?;
        self.parse(&name, &path.display().to_string(), &text)
    }

    /// `source` is what an error calls the text.
    pub fn parse(self, name: &str, source: &str, text: &str) -> Result<Scenario> {
        let mut scenario = self.deserialize(text).map_err(|mistake| {
            let (span, message) = (mistake.span(), with_nearest(mistake.get_ref()));
            if span.end == 0 {
                return anyhow!("{source}: {message}");
            }
            let (number, line) = pasted::line_at(text, span.start);
            let hint = pasted::hint(text, span).unwrap_or_else(|| hint_for(line.trim()).to_owned());
            let line = line_without_secret(line.trim());
            anyhow!("{source}:{number}: {message}{hint}\n  {line:.120}")
        })?;
        scenario.check().map_err(|why| anyhow!("{source}: {why}"))?;
        scenario.name = settings::printable(name);
        Ok(scenario)
    }

    fn deserialize(self, text: &str) -> Result<Scenario, Spanned<String>> {
        let placed = |error: Error| {
            Spanned::new(error.span().unwrap_or_default(), error.message().to_owned())
        };
        // The parser refuses more than 80 levels of nesting, which bounds the recursion below too.
        let mut table = DeTable::parse(text).map_err(placed)?;
        lower_keys(table.get_mut())?;
        for key in ["timeline", "step_timeout"] {
            if let (Some(timing), Some(value)) = (self.timing, table.get_mut().get_mut(key)) {
                fill_in_lengths(value, timing)?;
            }
        }
        let services = table.get_ref().get("services");
        let services = (services.map(|it| Services::read(it, self.find_service))).transpose()?;
        let mut scenario = Scenario::deserialize(Deserializer::from(table)).map_err(placed)?;
        if let Some(reason) = (services.as_ref()).and_then(|it| it.consumer.needs_real_kafka()) {
            scenario.needs_real_kafka.get_or_insert(reason.to_owned());
        }
        scenario.services = services;
        // A finding's name has dashes.
        let causes = std::mem::take(&mut scenario.causes).into_iter();
        scenario.causes = causes
            .map(|(key, it)| (key.replace('_', "-"), it))
            .collect();
        Ok(scenario)
    }
}

fn fill_in_lengths(
    value: &mut Spanned<DeValue<'_>>,
    timing: Timing,
) -> Result<(), Spanned<String>> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => {
            (table.iter_mut()).try_for_each(|(_, it)| fill_in_lengths(it, timing))
        }
        DeValue::Array(array) => (array.iter_mut()).try_for_each(|it| fill_in_lengths(it, timing)),
        DeValue::String(text) => (timing.fill_in(text))
            .map(|filled| *text = filled.into())
            .map_err(|error| Spanned::new(span, error.to_string())),
        _ => Ok(()),
    }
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
