//! The scenarios of `scenarios/`, built into the binary.

use std::path::Path;

use anyhow::{Result, bail};
use common::settings::nearest;

use super::{Scenario, file};
use crate::services::SERVICES;

const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/scenarios.rs"));

/// In the order of the lessons.
pub(crate) fn built_in() -> Result<Vec<Scenario>> {
    let parsed = (FILES.iter()).map(|(name, text)| file::parse(name, name, text));
    let mut scenarios = parsed.collect::<Result<Vec<_>>>()?;
    let lesson =
        |of: &Scenario| (SERVICES.iter()).position(|it| it.name == of.services.consumer.name);
    scenarios.sort_by_key(lesson);
    Ok(scenarios)
}

/// The built-in scenario of that name, or else the file at that path.
pub(crate) fn load(name: &Path) -> Result<Scenario> {
    let wanted = name.to_string_lossy().trim().to_lowercase();
    match FILES.iter().find(|(built_in, _)| *built_in == wanted) {
        Some((name, text)) => file::parse(name, name, text),
        None if name.exists() || wanted.contains(['/', '.']) => file::read(name),
        None => {
            let nearest = nearest(&wanted, FILES.iter().map(|(name, _)| *name)).unwrap_or_default();
            bail!(
                "there is no scenario or file {wanted:?}; the nearest is {nearest} (see `retry-lab list`)"
            )
        }
    }
}
