//! What a commit's metadata cannot hold goes to the progress topic, and the commit points to it.
//!
//! A commit never waits for that write: it points to the last snapshot that was written, which
//! stays true. While writes fail, it holds what fits instead, once that says more. Two keys take
//! turns, so that compaction spares the one that the broker points to.

use std::time::Duration;

use tokio::sync::oneshot::{Receiver, error::TryRecvError};
use tokio::time::Instant;
use tracing::warn;
use xxhash_rust::xxh3::xxh3_64;

use super::{Poller, names};
use crate::client::{Client, Place, TopicPartition};
use crate::engine::{Commit, Progress};
use crate::telemetry::LogLimit;

const WARN_EVERY: Duration = Duration::from_secs(60);

/// A checkpoint in the progress topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    pub(crate) place: Place,
    /// Which of the two keys it has.
    slot: bool,
    hash: u64,
}

impl Snapshot {
    fn commit(&self, offset: i64) -> Commit {
        let Place {
            topic,
            partition,
            offset: place,
        } = &self.place;
        let (slot, hash) = (u8::from(self.slot), self.hash);
        let metadata = format!("kr3:{offset}:{topic}:{partition}:{place}:{slot}:{hash:016x}");
        Commit { offset, metadata }
    }

    /// `None` unless the metadata is a pointer, and was written for the commit's offset.
    pub(crate) fn of(commit: &Commit) -> Option<Self> {
        let fields: Vec<&str> = commit.metadata.split(':').collect();
        let ["kr3", _, topic, partition, offset, slot, hash] = fields[..] else {
            return None;
        };
        let snapshot = Self {
            place: Place {
                topic: topic.to_owned(),
                partition: partition.parse::<u32>().ok()?.try_into().ok()?,
                offset: offset.parse::<u64>().ok()?.try_into().ok()?,
            },
            slot: slot == "1",
            hash: u64::from_str_radix(hash, 16).ok()?,
        };
        let is_valid = crate::settings::validate_topic("", topic).is_ok();
        (is_valid && snapshot.commit(commit.offset) == *commit).then_some(snapshot)
    }

    pub(super) fn key(&self, group: &str, partition: &TopicPartition) -> String {
        key(group, partition, self.slot)
    }

    pub(crate) fn has_text(&self, text: &str) -> bool {
        self.hash == xxh3_64(text.as_bytes())
    }
}

fn key(group: &str, (topic, partition): &TopicPartition, slot: bool) -> String {
    format!("{group}:{topic}:{partition}:{}", u8::from(slot))
}

struct Write {
    answer: Receiver<Result<Place, String>>,
    slot: bool,
    hash: u64,
    finished: u64,
}

/// One partition's progress beyond what its commit holds.
pub(super) struct Overflow {
    /// The last one that was written, and the last one that the broker is known to point to.
    latest: Option<Snapshot>,
    committed: Option<Snapshot>,
    /// How many offsets of the log the last one that was written has as finished.
    saved: u64,
    write: Option<Write>,
    next_write: Option<Instant>,
    is_hurried: bool,
    /// Whether there is progress that no snapshot has.
    is_ahead: bool,
    /// Why the last write failed.
    error: Option<String>,
    /// How many finished offsets the next owner would not know of.
    pub(super) unsaved: u64,
    log: LogLimit,
}

impl Overflow {
    pub(super) fn new(committed: Option<Snapshot>, saved: u64) -> Self {
        Self {
            latest: committed.clone(),
            committed,
            saved,
            write: None,
            next_write: None,
            is_hurried: false,
            is_ahead: false,
            error: None,
            unsaved: 0,
            log: LogLimit::new(WARN_EVERY),
        }
    }

    pub(super) fn lacks_topic(&self) -> bool {
        self.is_ahead && self.error.is_some()
    }

    /// Whether it is worth waiting before the last commit.
    pub(super) fn is_being_saved(&self) -> bool {
        self.is_ahead && (self.write.is_some() || self.error.is_none())
    }

    /// The last commit is near: write at once, and say so again if that fails.
    pub(super) fn hurry(&mut self) {
        (self.next_write, self.is_hurried) = (None, true);
        self.log = LogLimit::new(WARN_EVERY);
    }

    /// The topic that the commit relies on.
    pub(super) fn topic(&self) -> Option<&str> {
        Some(&self.latest.as_ref()?.place.topic)
    }

    /// That topic has gone, or is a new one, so the snapshot has to be written again.
    pub(super) fn lose_topic(&mut self, topic: &str) {
        self.latest.take_if(|it| it.place.topic == topic);
    }

    pub(super) fn note_committed(&mut self, commit: &Commit) {
        self.committed = Snapshot::of(commit).or(self.committed.take());
    }

    /// Takes the answer to a write, and says whether there was one.
    pub(super) fn collect(&mut self) -> bool {
        let Some(write) = &mut self.write else {
            return false;
        };
        let place = match write.answer.try_recv() {
            Err(TryRecvError::Empty) => return false,
            answer => answer.unwrap_or_else(|_| Err("its writer has ended".into())),
        };
        let (slot, hash) = (write.slot, write.hash);
        self.error = place.as_ref().err().cloned();
        self.saved = place.as_ref().map_or(self.saved, |_| write.finished);
        self.next_write
            .take_if(|_| self.is_hurried && place.is_ok());
        self.latest = place
            .ok()
            .map(|place| Snapshot { place, slot, hash })
            .or(self.latest.take());
        self.write = None;
        true
    }
}

impl<C: Client> Poller<'_, C> {
    /// The commit that says most of this progress just now.
    pub(super) fn commit_for(
        &mut self,
        partition: &TopicPartition,
        progress: &Progress,
        now: Instant,
    ) -> Option<Commit> {
        let (max_bytes, settings) = (self.commits.max_metadata_bytes, &self.run.settings);
        let overflow = &mut self.assigned.get_mut(partition)?.overflow;
        (overflow.is_ahead, overflow.unsaved) = (false, 0);
        let checkpoint = match progress.commit(max_bytes) {
            Ok(commit) => {
                (overflow.latest, overflow.write) = (None, None);
                return Some(commit);
            }
            Err(checkpoint) => checkpoint,
        };

        let text = checkpoint.text();
        let pointer = overflow
            .latest
            .as_ref()
            .map(|it| it.commit(checkpoint.offset));
        if pointer
            .as_ref()
            .is_some_and(|it| it.metadata.len() > max_bytes)
        {
            overflow.error = Some(
                "the broker's offset.metadata.max.bytes is too small even for a pointer".into(),
            );
            (overflow.latest, overflow.next_write) = (None, Some(now + WARN_EVERY));
        }
        let pointer = pointer.filter(|_| overflow.latest.is_some());
        overflow.is_ahead = overflow
            .latest
            .as_ref()
            .is_none_or(|it| !it.has_text(&text));
        let is_key_free = overflow.latest.is_none() || overflow.latest == overflow.committed;
        match &settings.progress_topic {
            None => {
                overflow.error =
                    Some("create a compacted topic, and name it in Builder::progress_topic".into())
            }
            Some(topic)
                if overflow.is_ahead
                    && is_key_free
                    && overflow.write.is_none()
                    && overflow.next_write <= Some(now) =>
            {
                let slot = overflow.committed.as_ref().is_some_and(|it| !it.slot);
                overflow.next_write = Some(now + settings.commit_interval / 2);
                overflow.write = Some(Write {
                    slot,
                    hash: xxh3_64(text.as_bytes()),
                    finished: checkpoint.all_finished(),
                    answer: (self.client).write_progress(
                        topic,
                        key(&self.run.group.id, partition, slot),
                        text,
                    ),
                });
            }
            Some(_) => {}
        }
        if pointer.is_some() && !overflow.lacks_topic() {
            return pointer;
        }

        let beyond_snapshot = checkpoint.all_finished().saturating_sub(overflow.saved);
        let forms = (pointer.map(|it| (it, beyond_snapshot)).into_iter())
            .chain([progress.smallest_commit(max_bytes)]);
        let (commit, left_out) = forms.min_by_key(|(_, left_out)| *left_out)?;
        if let Some(error) = overflow.error.as_ref().filter(|_| left_out > 0) {
            overflow.unsaved = left_out;
            if overflow.log.admit(now).is_some() {
                warn!(
                    event = "metadata_truncated",
                    partitions = names([partition]),
                    records = left_out,
                    "more is finished beyond the commit than its metadata can hold, so a restart or a rebalance would repeat up to {left_out} records: {error}"
                );
            }
        }
        Some(commit)
    }
}
