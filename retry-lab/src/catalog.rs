//! The files that are built into the binary: scenarios, trials, and the parts of the comparison.

use std::path::Path;

use anyhow::{Result, bail, ensure};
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

fn built_in(name: &str) -> Option<&'static (&'static str, &'static str)> {
    SCENARIOS.iter().find(|(built_in, _)| *built_in == name)
}

fn plain(name: &Path) -> String {
    name.to_string_lossy().trim().to_lowercase()
}

fn looks_like_a_file(name: &Path) -> bool {
    name.exists() || plain(name).contains(['/', '.'])
}

/// The built-in scenario of that name, or else the file at that path.
pub(crate) fn scenario(name: &Path) -> Result<Scenario> {
    let wanted = plain(name);
    match built_in(&wanted) {
        Some((name, text)) => READER.parse(name, name, text),
        None if looks_like_a_file(name) => READER.read(name),
        None => {
            let nearest =
                nearest(&wanted, SCENARIOS.iter().map(|(name, _)| *name)).unwrap_or_default();
            bail!(
                "there is no scenario or file {wanted:?}; the nearest is {nearest} (see `retry-lab list`)"
            )
        }
    }
}

fn built_in_trials() -> impl Iterator<Item = (&'static str, &'static str)> + Clone {
    named(TRIALS).chain(SCENARIOS.iter().copied())
}

/// Whether it is the name of a built-in trial or scenario, and so no path.
pub(crate) fn is_built_in(name: &str) -> bool {
    built_in_trials().any(|(it, _)| it == plain(name.as_ref()))
}

/// For `--trial`.
pub(crate) fn trial_name(name: &str) -> Result<String, String> {
    if is_built_in(name) || looks_like_a_file(name.as_ref()) {
        return Ok(name.to_owned());
    }
    let nearest = nearest(name, built_in_trials().map(|(name, _)| name)).unwrap_or_default();
    Err(format!(
        "there is no such trial, scenario or file; the nearest is {nearest}"
    ))
}

/// Those of `names`, or the usual ones if there is none, and with `all` every built-in trial.
/// Scenarios and files come last.
pub(crate) fn trials(names: &[String], all: bool, timing: Timing) -> Result<Vec<Scenario>> {
    let reader = Reader {
        timing: Some(timing),
        ..READER
    };
    let mut trials = Vec::new();
    for (place, (name, text)) in built_in_trials().enumerate() {
        let trial = reader.parse(name, name, text)?;
        let is_usual = place < TRIALS.len() && (all || names.is_empty() && !trial.on_request);
        if is_usual || names.iter().any(|it| plain(it.as_ref()) == name) {
            trials.push(trial.into_trial(timing)?);
        }
    }
    for file in names.iter().filter(|it| !is_built_in(it)) {
        let trial = reader.read(file.as_ref())?.into_trial(timing)?;
        let name = &trial.name;
        ensure!(
            name != ::check::EXPLORE && trials.iter().all(|it| it.name != *name),
            "two trials would be called {name}: rename {file}"
        );
        trials.push(trial);
    }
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
