//! A group, as the broker describes it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A group's committed offset for each partition that has one.
pub type Commits = BTreeMap<i32, i64>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GroupState {
    Stable,
    Rebalancing,
    /// No members. A group that does not exist is empty too.
    #[default]
    Empty,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupMember {
    pub id: String,
    pub client_id: String,
    /// Its partitions of the topic that was asked about.
    pub partitions: Vec<i32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GroupDescription {
    pub state: GroupState,
    pub members: Vec<GroupMember>,
}

impl GroupDescription {
    pub fn holds_partitions(&self) -> bool {
        (self.members.iter()).any(|member| !member.partitions.is_empty())
    }
}
