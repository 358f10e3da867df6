//! Which records a command is about.

use cluster::TopicName;

use crate::connection::Address;
use crate::filter::Filter;
use crate::progress::DEFAULT_PROGRESS_TOPIC;

#[derive(clap::Args)]
pub struct Source {
    /// The dead-letter topic
    pub topic: TopicName,
    /// The compacted topic that remembers what was replayed
    #[arg(long, value_name = "TOPIC", default_value = DEFAULT_PROGRESS_TOPIC)]
    pub progress_topic: TopicName,
    #[command(flatten)]
    pub cluster: Address,
    #[command(flatten)]
    pub filter: Filter,
}
