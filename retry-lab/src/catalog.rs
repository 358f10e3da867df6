//! The files that are built into the binary: scenarios, trials, and the parts of the comparison.

use std::path::Path;

use anyhow::{Result, bail};
use common::settings::nearest;
use player::scenario::{Reader, Scenario, Timing};

use crate::services::{self, SERVICES};

/// Each file's name and text, sorted by name.
pub(crate) type Files = &'static [(&'static str, &'static str)];

const SCENARIOS: Files = include!(concat!(env!("OUT_DIR"), "/scenarios.rs"));
pub(crate) const TRIALS: Files = include!(concat!(env!("OUT_DIR"), "/trials.rs"));
pub(crate) const WAYS: Files = include!(concat!(env!("OUT_DIR"), "/ways.rs"));
pub(crate) const FAULTS: Files = include!(concat!(env!("OUT_DIR"), "/faults.rs"));

pub(crate) const READER: Reader = Reader {
    find_service: |name| Ok(services::find(name)?),
    timing: None,
};

/// Each without the number that orders its file.
pub(crate) fn named(files: Files) -> impl Iterator<Item = (&'static str, &'static str)> + Clone {
    (files.iter()).map(|&(file, text)| (file.split_once('-').map_or(file, |it| it.1), text))
}

/// In the order of the lessons.
pub(crate) fn scenarios() -> Result<Vec<Scenario>> {
    let parsed = (SCENARIOS.iter()).map(|(name, text)| READER.parse(name, name, text));
    let mut scenarios = parsed.collect::<Result<Vec<_>>>()?;
    scenarios.sort_by_key(|scenario| {
        let consumer = scenario.services.as_ref()?.consumer.name();
        SERVICES.iter().position(|it| it.name == consumer)
    });
    Ok(scenarios)
}

/// The built-in scenario of that name, or else the file at that path.
pub(crate) fn scenario(name: &Path) -> Result<Scenario> {
    let wanted = name.to_string_lossy().trim().to_lowercase();
    match SCENARIOS.iter().find(|(built_in, _)| *built_in == wanted) {
        Some((name, text)) => READER.parse(name, name, text),
        None if name.exists() || wanted.contains(['/', '.']) => READER.read(name),
        None => {
            let nearest =
                nearest(&wanted, SCENARIOS.iter().map(|(name, _)| *name)).unwrap_or_default();
            bail!(
                "there is no scenario or file {wanted:?}; the nearest is {nearest} (see `retry-lab list`)"
            )
        }
    }
}

/// Those of `names`, or the usual ones if there is none, or `all`.
pub(crate) fn trials(names: &[String], all: bool, timing: Timing) -> Result<Vec<Scenario>> {
    let timing = Some(timing);
    let parsed =
        named(TRIALS).map(|(name, text)| Reader { timing, ..READER }.parse(name, name, text));
    let mut trials = parsed.collect::<Result<Vec<_>>>()?;
    trials.retain(|trial| {
        let is_named = names.iter().any(|it| it.eq_ignore_ascii_case(&trial.name));
        all || is_named || (names.is_empty() && !trial.on_request)
    });
    Ok(trials)
}

/// Each trial's name and question, from its first line: every start of the binary builds the help,
/// and should not parse the trials for it.
pub(crate) fn trial_questions() -> impl Iterator<Item = (&'static str, &'static str)> {
    named(TRIALS).map(|(name, text)| (name, text.split('"').nth(1).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    mod plans;
    mod reading;
    mod trials;
}
