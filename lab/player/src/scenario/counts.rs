//! The numbers that a run is measured in.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Serialize, Serializer};
use settings::{clean, nearest};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Measure {
    Records,
    Delivered,
    Lost,
    Duplicated,
    Reordered,
    DeadLettered,
    Pending,
    Unknown,
    Calls,
    Lag,
    Evictions,
    Crashes,
    /// How often a partition's commit was seen to move backwards.
    Rewinds,
    // These are for a step to wait for, and no report shows them.
    Held,
    Members,
    /// Calls that were not accepted.
    Failed,
}

impl Measure {
    pub const HARMS: [Self; 7] = [
        Self::Lost,
        Self::Duplicated,
        Self::Reordered,
        Self::DeadLettered,
        Self::Evictions,
        Self::Crashes,
        Self::Rewinds,
    ];

    fn reported() -> impl Iterator<Item = Self> {
        (Self::value_variants().iter().copied()).take_while(|&measure| measure != Self::Held)
    }

    /// Those of a table, in which `pending` says enough of the lag.
    pub fn columns(without: &[Self]) -> Vec<Self> {
        Vec::from_iter(Self::reported().filter(|it| *it != Self::Lag && !without.contains(it)))
    }
}

impl FromStr for Measure {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = clean(text).to_lowercase().replace('-', "_");
        ValueEnum::from_str(&wanted, false).map_err(|_| {
            let names = Vec::from_iter(Self::value_variants().iter().map(Self::to_string));
            let nearest = nearest(&wanted, names.iter().map(String::as_str)).unwrap_or_default();
            format!("there is no count {text:?}; the nearest is {nearest}")
        })
    }
}

settings::deserialize_from_str!([] Measure);

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// What the broker did not let us observe is left out, and indexes as 0.
#[derive(Debug, Clone, Default)]
pub struct Counts(pub BTreeMap<Measure, u64>);

impl Counts {
    pub fn get(&self, measure: Measure) -> Option<u64> {
        self.0.get(&measure).copied()
    }

    pub fn show(&self, measure: Measure) -> String {
        (self.get(measure)).map_or("not observed".to_owned(), |count| count.to_string())
    }
}

impl std::ops::Index<Measure> for Counts {
    type Output = u64;

    fn index(&self, measure: Measure) -> &u64 {
        self.0.get(&measure).unwrap_or(&0)
    }
}

impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_map(Measure::reported().map(|it| (it.to_string(), self.get(it))))
    }
}
