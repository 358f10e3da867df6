//! The numbers that a run is measured in.

use std::fmt;
use std::str::FromStr;

use common::settings::{clean, nearest};
use serde::Serialize;

/// `None` is what the broker did not let us observe.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub(crate) struct Counts {
    pub(crate) records: u64,
    pub(crate) delivered: u64,
    pub(crate) lost: u64,
    pub(crate) duplicated: u64,
    pub(crate) reordered: u64,
    pub(crate) dead_lettered: u64,
    pub(crate) pending: u64,
    pub(crate) unknown: u64,
    pub(crate) calls: u64,
    pub(crate) lag: u64,
    pub(crate) evictions: Option<u64>,
    pub(crate) crashes: u64,
    /// How often a partition's commit was seen to move backwards.
    pub(crate) rewinds: u64,
    #[serde(skip)]
    pub(crate) held: u64,
    #[serde(skip)]
    pub(crate) members: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Measure {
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
    Rewinds,
    Held,
    Members,
}

const NAMES: [(Measure, &str); 15] = [
    (Measure::Records, "records"),
    (Measure::Delivered, "delivered"),
    (Measure::Lost, "lost"),
    (Measure::Duplicated, "duplicated"),
    (Measure::Reordered, "reordered"),
    (Measure::DeadLettered, "dead_lettered"),
    (Measure::Pending, "pending"),
    (Measure::Unknown, "unknown"),
    (Measure::Calls, "calls"),
    (Measure::Lag, "lag"),
    (Measure::Evictions, "evictions"),
    (Measure::Crashes, "crashes"),
    (Measure::Rewinds, "rewinds"),
    (Measure::Held, "held"),
    (Measure::Members, "members"),
];

impl Measure {
    pub(crate) const HARMS: [Self; 7] = [
        Self::Lost,
        Self::Duplicated,
        Self::Reordered,
        Self::DeadLettered,
        Self::Evictions,
        Self::Crashes,
        Self::Rewinds,
    ];

    pub(crate) fn name(self) -> &'static str {
        NAMES
            .iter()
            .find(|(measure, _)| *measure == self)
            .map_or("", |(_, name)| name)
    }

    pub(crate) fn of(self, counts: &Counts) -> Option<u64> {
        Some(match self {
            Self::Records => counts.records,
            Self::Delivered => counts.delivered,
            Self::Lost => counts.lost,
            Self::Duplicated => counts.duplicated,
            Self::Reordered => counts.reordered,
            Self::DeadLettered => counts.dead_lettered,
            Self::Pending => counts.pending,
            Self::Unknown => counts.unknown,
            Self::Calls => counts.calls,
            Self::Lag => counts.lag,
            Self::Evictions => counts.evictions?,
            Self::Crashes => counts.crashes,
            Self::Rewinds => counts.rewinds,
            Self::Held => counts.held,
            Self::Members => counts.members?,
        })
    }

    pub(crate) fn show(self, counts: &Counts) -> String {
        self.of(counts)
            .map_or_else(|| "not observed".to_owned(), |count| count.to_string())
    }
}

impl FromStr for Measure {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = clean(text).to_lowercase().replace('-', "_");
        NAMES
            .iter()
            .find(|(_, name)| *name == wanted)
            .map(|(measure, _)| *measure)
            .ok_or_else(|| {
                format!(
                    "there is no count {text:?}; the nearest is {}",
                    nearest(&wanted, NAMES.map(|(_, name)| name)).unwrap_or_default()
                )
            })
    }
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
