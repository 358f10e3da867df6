//! Each group's members, under either protocol. The mock itself describes no group.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::Instant;

use audit::{GroupMember, Membership};

use super::mock::CONSUMER_SESSION;
use super::rebalance::ClassicGroup;
use super::requests::assigned;
use super::responses::Standing;
use crate::clock::elapsed_ms;
use crate::joined::Joined;

#[derive(Default)]
pub(super) struct Group {
    pub(super) classic: ClassicGroup,
    pub(super) joined: Option<Joined>,
    /// Under `group.protocol=consumer`, which the mock runs: each with its last heartbeat.
    watched: BTreeMap<String, (GroupMember, Instant)>,
    /// All of them, as of the last change.
    members: Vec<GroupMember>,
    membership: Membership,
}

impl Group {
    pub(super) fn is_classic(&self) -> bool {
        (self.joined.as_ref()).is_none_or(|it| it.session.is_some())
    }

    pub(super) fn watch(&mut self, id: &str, client_id: &str, standing: Standing, now: Instant) {
        let earlier = self.watched.remove(id).map(|(it, _)| it.partitions);
        if standing.is_member {
            let partitions = standing.partitions.or(earlier).unwrap_or_default();
            let member = describe(id, client_id, partitions);
            self.watched.insert(id.to_owned(), (member, now));
        }
    }

    /// Returns whether they have changed.
    fn note_members(&mut self) -> bool {
        let classic = self.classic.members.iter().map(|(id, it)| {
            let partitions = assigned(&it.assignment).unwrap_or_default();
            describe(id, &it.join.client_id, partitions)
        });
        let members = Vec::from_iter(classic.chain(self.watched.values().map(|it| it.0.clone())));
        self.membership.observe(&members, elapsed_ms());
        std::mem::replace(&mut self.members, members) != self.members
    }
}

fn describe(id: &str, client_id: &str, partitions: Vec<i32>) -> GroupMember {
    GroupMember {
        id: id.to_owned(),
        client_id: client_id.to_owned(),
        partitions: Vec::from_iter(BTreeSet::from_iter(partitions)),
    }
}

#[derive(Default)]
pub(super) struct Groups {
    by_name: BTreeMap<String, Group>,
    /// Where the members are written after each change: the page's `MEMBERS_FILE`.
    file: Option<PathBuf>,
}

impl Groups {
    pub(super) fn change<T>(&mut self, name: &str, change: impl FnOnce(&mut Group) -> T) -> T {
        let group = self.by_name.entry(name.to_owned()).or_default();
        let result = change(group);
        // Without the file the page says that members are unknown, which is better than old ones.
        if group.note_members() && self.write().is_err() {
            _ = self.file.as_ref().map(std::fs::remove_file);
        }
        result
    }

    pub(super) fn expire(&mut self, now: Instant) {
        for name in self.names() {
            self.change(&name, |group| {
                group.classic.expire(now);
                (group.watched).retain(|_, (_, seen_at)| now < *seen_at + CONSUMER_SESSION);
            });
        }
    }

    pub(super) fn renew_sessions(&mut self, now: Instant) {
        for group in self.by_name.values_mut() {
            group.classic.renew_sessions(now);
        }
    }

    pub(super) fn names(&self) -> Vec<String> {
        let joined = self.by_name.iter().filter(|(_, it)| it.joined.is_some());
        joined.map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn joined(&self, name: &str) -> Option<Joined> {
        self.by_name.get(name)?.joined.clone()
    }

    pub(super) fn membership(&self, name: &str) -> (Membership, bool) {
        let seen = |it: &Group| (it.membership.clone(), it.classic.is_rebalancing());
        self.by_name.get(name).map(seen).unwrap_or_default()
    }

    pub(super) fn write_to(&mut self, file: PathBuf) -> io::Result<()> {
        self.file = Some(file);
        self.write()
    }

    fn write(&self) -> io::Result<()> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let members =
            BTreeMap::from_iter(self.by_name.iter().map(|(name, it)| (name, &it.members)));
        let whole = file.with_extension("new");
        std::fs::write(&whole, serde_json::to_vec(&members)?)?;
        std::fs::rename(whole, file)
    }
}
