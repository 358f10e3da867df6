//! What the user has asked of a replay.

use std::num::{NonZeroU32, NonZeroU64};

use cluster::TopicName;

use crate::source::Source;

#[derive(clap::Args)]
pub struct Options {
    /// Do it
    #[arg(long)]
    pub yes: bool,
    /// Write to this topic, and not to each record's original one
    #[arg(long, value_name = "TOPIC")]
    pub to: Option<TopicName>,
    /// Include the records that were replayed before
    #[arg(long)]
    pub again: bool,
    /// What to do with a record that would land behind newer data for its key
    #[arg(long, value_name = "WHAT", ignore_case = true)]
    pub(crate) overtaken: Option<IfOvertaken>,
    /// Write at most so many records a second
    #[arg(long, value_name = "RECORDS", default_value = "100")]
    pub rate: NonZeroU32,
    /// Stop after so many records
    #[arg(long, value_name = "RECORDS")]
    pub limit: Option<NonZeroU64>,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum IfOvertaken {
    /// Right where each record is an event of its own, such as a payment
    Write,
    /// Right where a key's latest record is its state, such as an address
    Skip,
}
