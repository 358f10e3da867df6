//! Which groups have written to a dead-letter topic or a retry topic. Once retention has deleted a
//! record, only who has read it knows whose it was. So this outlives a connection, and can be saved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::records::DeadLetterRecord;
use crate::tail::Tail;

/// Stands for a record that names no group, and so may be anyone's.
const ANYONE: &str = "";
/// A writer may make up a group for each start. Beyond these, its records are anyone's.
const MOST_GROUPS: usize = 1000;
const LONGEST_GROUP: usize = 255;

/// By topic.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Writers(BTreeMap<String, Topic>);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Topic {
    partitions: BTreeMap<i32, Partition>,
    /// By group: until when its records may have gone with an earlier topic of this name.
    deleted_at_ms: BTreeMap<String, i64>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Partition {
    /// The next offset to read.
    next: i64,
    /// The offset and the time of the last record that was read.
    last: Option<(i64, i64)>,
    /// Records that were written before this time have gone unread.
    unread_until_ms: i64,
    /// By group.
    first_offsets: BTreeMap<String, i64>,
}

impl Writers {
    /// Takes what `tail` has read of the topic `name`, which is `None` if there is no such topic.
    pub(crate) fn note(&mut self, name: &str, tail: Option<&Tail<DeadLetterRecord>>, now_ms: i64) {
        if tail.is_some_and(|tail| !tail.complete) {
            return;
        }
        let topic = self.0.entry(name.to_owned()).or_default();
        let next_of = |id: i32| tail.and_then(|tail| tail.next(id));
        let is_another_log = |(&id, known): (&i32, &Partition)| {
            let has_another_last = known.last.is_some_and(|(offset, written_ms)| {
                let kept = tail.and_then(|tail| tail.kept.get(&id));
                kept.and_then(|kept| kept.get(kept.partition_point(|it| it.offset < offset)))
                    .is_some_and(|it| it.offset == offset && it.written_ms != written_ms)
            });
            has_another_last || next_of(id) < Some(known.next)
        };
        if topic.partitions.iter().any(is_another_log) {
            for known in std::mem::take(&mut topic.partitions).into_values() {
                let groups = known.first_offsets.into_keys().map(|it| (it, now_ms));
                for (group, at_ms) in groups.chain([(ANYONE.to_owned(), known.unread_until_ms)]) {
                    let latest = topic.deleted_at_ms.entry(group).or_default();
                    *latest = at_ms.max(*latest);
                }
            }
        }
        let Some(tail) = tail else { return };
        for (&id, kept) in &tail.kept {
            let known = topic.partitions.entry(id).or_default();
            if tail.kept_from(id) > known.next {
                known.unread_until_ms = kept.front().map_or(now_ms, |it| it.written_ms);
            }
            for record in kept.range(kept.partition_point(|it| it.offset < known.next)..) {
                let named = (record.origins.iter()).map(|it| it.group.as_deref());
                for group in named.chain(record.origins.is_empty().then_some(None)) {
                    let has_room = known.first_offsets.len() < MOST_GROUPS;
                    let group = (group.filter(|it| it.len() <= LONGEST_GROUP))
                        .map(String::from_utf8_lossy)
                        .filter(|it| has_room || known.first_offsets.contains_key(&**it))
                        .unwrap_or(ANYONE.into());
                    (known.first_offsets.entry(group.into_owned())).or_insert(record.offset);
                }
            }
            known.next = next_of(id).unwrap_or_default();
            known.last = (kept.back().map(|it| (it.offset, it.written_ms))).or(known.last);
        }
    }

    /// Of the records that `group` wrote to the topic before this time, `tail` may lack some.
    pub(crate) fn complete_since_ms(
        &self,
        name: &str,
        tail: Option<&Tail<DeadLetterRecord>>,
        group: &str,
    ) -> i64 {
        let Some(topic) = self.0.get(name) else {
            return i64::MAX;
        };
        let of_group =
            |by_group: &BTreeMap<String, i64>| [group, ANYONE].map(|it| by_group.get(it).copied());
        let horizons = topic.partitions.iter().map(|(&id, known)| {
            let Some(tail) = tail.filter(|tail| tail.kept.contains_key(&id)) else {
                return i64::MAX;
            };
            let first = of_group(&known.first_offsets).into_iter().flatten().min();
            match first.is_some_and(|first| first < tail.kept_from(id)) {
                // Each is written after its original, so one that is gone was about an older record.
                true => tail.kept[&id]
                    .front()
                    .map_or(tail.started_at_ms, |it| it.written_ms),
                false => known.unread_until_ms,
            }
        });
        let deleted = of_group(&topic.deleted_at_ms).into_iter().flatten();
        horizons.chain(deleted).max().unwrap_or(0)
    }
}
