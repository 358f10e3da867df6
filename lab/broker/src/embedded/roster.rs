//! Each group's members and their partitions, from the embedded broker's debug log, for the page.
//!
//! That log names a member without its group. But a member that is given partitions asks for their
//! commits, on the connection that it joined on, and those lines name the group and the partitions.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use audit::GroupMember;

#[derive(Debug, Default)]
pub(super) struct Roster {
    /// Where it is written after each change: the page's `MEMBERS_FILE`.
    file: Option<PathBuf>,
    /// The client's address, of the request that is being answered.
    peer: String,
    members: BTreeMap<String, Seat>,
    /// The broker's ids are addresses in memory, and a new member may get that of the last.
    joins: u64,
}

#[derive(Debug)]
struct Seat {
    peer: String,
    /// `None` until it has had a partition.
    group: Option<String>,
    member: GroupMember,
}

/// The partition and the group of a line that answers an OffsetFetch.
fn fetched_commit(message: &str) -> Option<(i32, &str)> {
    let (_, rest) = message.strip_prefix("Topic ")?.split_once(" [")?;
    let (partition, what) = rest.split_once("] ")?;
    let group = match what.strip_prefix("has no committed offset for group ") {
        Some(rest) => rest.rsplit_once(": ")?.0,
        None => {
            (what
                .strip_prefix("returning committed offset ")?
                .split_once(" for group ")?)
            .1
        }
    };
    Some((partition.parse().ok()?, group))
}

impl Roster {
    pub(super) fn write_to(&mut self, file: PathBuf) -> io::Result<()> {
        self.file = Some(file);
        self.write()
    }

    pub(super) fn joined(&mut self, id: &str) {
        if !self.members.contains_key(id) {
            self.joins += 1;
            let member = GroupMember {
                id: format!("member-{}", self.joins),
                client_id: String::new(),
                partitions: Vec::new(),
            };
            let (peer, group) = (self.peer.clone(), None);
            self.members.insert(
                id.to_owned(),
                Seat {
                    peer,
                    group,
                    member,
                },
            );
        }
    }

    pub(super) fn left(&mut self, id: &str) {
        self.members.remove(id);
        self.publish();
    }

    pub(super) fn read(&mut self, message: &str) {
        if let Some((_, request)) = message.split_once(": Received ")
            && let Some((_, peer)) = request.split_once(" from ")
        {
            peer.clone_into(&mut self.peer);
        } else if let Some((partition, group)) = fetched_commit(message) {
            self.assign(partition, group);
        }
    }

    fn assign(&mut self, partition: i32, group: &str) {
        // The page asks too, but it is no member.
        let mut seats = self.members.values();
        if !seats.any(|it| it.peer == self.peer && !it.member.partitions.contains(&partition)) {
            return;
        }
        for seat in self.members.values_mut() {
            if seat.peer == self.peer {
                seat.group = Some(group.to_owned());
                seat.member.partitions.push(partition);
            } else if seat.group.as_deref() == Some(group) {
                seat.member.partitions.retain(|&held| held != partition);
            }
        }
        self.publish();
    }

    fn groups(&self) -> BTreeMap<&str, Vec<&GroupMember>> {
        let mut groups: BTreeMap<&str, Vec<&GroupMember>> = BTreeMap::new();
        for Seat { group, member, .. } in self.members.values() {
            if let Some(group) = group {
                groups.entry(group).or_default().push(member);
            }
        }
        groups
    }

    /// Without the file the page says that members are unknown, which is better than old ones.
    fn publish(&self) {
        if self.write().is_err() {
            _ = self.file.as_ref().map(std::fs::remove_file);
        }
    }

    fn write(&self) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let whole = file.with_extension("new");
        std::fs::write(&whole, serde_json::to_vec(&self.groups())?)?;
        std::fs::rename(whole, file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_belongs_to_the_member_that_last_asked_for_its_commit() {
        let mut roster = Roster::default();
        for (port, member, partitions) in [(1, "a", 0..2), (2, "b", 1..2), (3, "", 0..2)] {
            roster.read(&format!(
                "Broker 1: Received JoinGroupRequestV5 from 127.0.0.1:{port}"
            ));
            if !member.is_empty() {
                roster.joined(member);
            }
            for id in partitions {
                roster.read(&format!(
                    "Topic t [{id}] has no committed offset for group g: 1: Success"
                ));
                roster.read(&format!(
                    "Topic t [{id}] returning committed offset 5 for group g: 1"
                ));
            }
        }
        let held = |roster: &Roster| {
            Vec::from_iter(
                roster.groups()["g: 1"]
                    .iter()
                    .map(|it| it.partitions.clone()),
            )
        };
        assert_eq!(held(&roster), [[0], [1]]);
        roster.left("a");
        assert_eq!(held(&roster), [[1]]);
    }
}
