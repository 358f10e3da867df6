//! Where each record would go, and the sum of that for the user to approve.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mock_service::api::RecordId;

use super::Args;
use super::audience::Audience;
use super::selection::{Selected, Selection};
use crate::dead_letters::cluster::Cluster;
use crate::dead_letters::progress::Progress;
use crate::dead_letters::record::DeadLetter;
use crate::dead_letters::scan::{CONTINUE, STOP, Snapshot};
use crate::dead_letters::text::{duration, records, shortened, visible};

/// Headers can name any number of groups and of missing topics.
const MAX_NAMES: usize = 20;

pub(super) struct Destination<'a> {
    pub(super) topic: &'a str,
    /// `None` leaves it to the key.
    pub(super) partition: Option<i32>,
}

pub(super) struct Router<'a> {
    cluster: &'a Cluster,
    args: &'a Args,
}

impl<'a> Router<'a> {
    pub(super) fn new(cluster: &'a Cluster, args: &'a Args) -> Result<Self> {
        if let Some(to) = &args.to {
            ensure!(
                ![&args.source.topic, &args.source.progress_topic].contains(&to),
                "--to must be neither the dead-letter topic nor the progress topic"
            );
            cluster.partitions(&to.0)?;
        }
        Ok(Self { cluster, args })
    }

    /// Or why the record has nowhere to go.
    pub(super) fn route(&self, record: &DeadLetter<'_>) -> Result<Destination<'a>, String> {
        let to = self.args.to.as_ref().map(|to| to.0.as_bytes());
        let wanted = to.or(record.origin.map(|origin| origin.topic));
        let wanted = wanted.ok_or("no header names an original topic")?;
        let Some((topic, partitions)) = self.cluster.find(wanted) else {
            let topic = shortened(&visible(wanted), 300);
            return Err(format!("the topic {topic} does not exist for this login"));
        };
        if topic == self.args.source.progress_topic.0 {
            return Err(format!("{topic} is the progress topic"));
        }
        let origin = record.origin.filter(|origin| origin.topic == wanted);
        let partition = match origin.and_then(|origin| origin.partition) {
            Some(gone) if gone >= partitions && to.is_none() => {
                return Err(format!("{topic} has no partition {gone}"));
            }
            partition => partition.filter(|&partition| partition < partitions),
        };
        Ok(Destination { topic, partition })
    }
}

/// Records that are not replayed: for each reason, how many and the first.
#[derive(Default)]
pub(super) struct LeftBehind(BTreeMap<String, (u64, RecordId)>);

impl LeftBehind {
    pub(super) fn add(&mut self, mut reason: String, id: RecordId) {
        if self.0.len() >= MAX_NAMES && !self.0.contains_key(&reason) {
            reason = "for other reasons".to_owned();
        }
        self.0.entry(reason).or_insert((0, id)).0 += 1;
    }

    pub(super) fn records(&self) -> u64 {
        self.0.values().map(|(count, _)| count).sum()
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        (self.0.iter())
            .map(|(reason, (count, first))| format!("  {count}, first {first}: {reason}"))
    }
}

/// The records for one topic.
#[derive(Default)]
struct Share {
    records: u64,
    by_key: u64,
    failed_in: BTreeMap<String, u64>,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) records: u64,
    shares: BTreeMap<String, Share>,
    replayed_before: u64,
    duplicates: u64,
    unroutable: LeftBehind,
}

impl Plan {
    pub(super) fn make(
        args: &Args,
        snapshot: &Snapshot<'_>,
        router: &Router<'_>,
        progress: Option<&Progress>,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let mut selection = Selection::new(args, router);
        snapshot.read_unfiltered(&args.source.filter, |record| {
            let is_marked = progress.is_some_and(|progress| progress.contains(record.id));
            match selection.select(record, is_marked) {
                Selected::FilteredOut => {}
                Selected::ReplayedBefore => plan.replayed_before += 1,
                Selected::Duplicate => plan.duplicates += 1,
                Selected::Unroutable(reason) => plan.unroutable.add(reason, record.id),
                Selected::Write(destination) => {
                    plan.replayed_before += u64::from(is_marked);
                    plan.add(record, &destination);
                }
            }
            if args.limit.is_some_and(|limit| plan.records == limit.get()) {
                return STOP;
            }
            CONTINUE
        })?;
        Ok(plan)
    }

    fn add(&mut self, record: &DeadLetter<'_>, destination: &Destination<'_>) {
        self.records += 1;
        let share = self.shares.entry(destination.topic.into()).or_default();
        share.records += 1;
        share.by_key += u64::from(destination.partition.is_none());
        if let Some(group) = record.group()
            && (share.failed_in.len() < MAX_NAMES || share.failed_in.contains_key(&group))
        {
            *share.failed_in.entry(group).or_default() += 1;
        }
    }

    pub(super) fn destinations(&self) -> impl Iterator<Item = &str> {
        self.shares.keys().map(String::as_str)
    }

    pub(super) fn leaves_some_behind(&self) -> bool {
        self.unroutable.records() > 0
    }

    pub(super) fn describe(&self, args: &Args, cluster: &Cluster) -> String {
        let (topic, rate) = (&args.source.topic.0, u64::from(args.rate.get()));
        let mut lines = vec![match self.records {
            0 => format!("Nothing of {topic} to replay."),
            count => format!(
                "{} {} of {topic}, which takes about {} at --rate {rate}:",
                if args.yes {
                    "Replaying"
                } else {
                    "Would replay"
                },
                records(count),
                duration(count.div_ceil(rate)),
            ),
        }];
        for (topic, share) in &self.shares {
            let how = match share.by_key {
                0 => "each to its original partition".to_owned(),
                all if all == share.records => "partitioned by key".to_owned(),
                some => format!("{some} partitioned by key, the rest to their original partitions"),
            };
            lines.push(format!("  {} to {topic}, {how}", share.records));
            let failed_in = share.failed_in.iter();
            let counts = Vec::from_iter(failed_in.clone().map(|(it, n)| format!("{it} ({n})")));
            if !counts.is_empty() {
                lines.push(format!("    They failed in: {}", counts.join(", ")));
            }
            // A group in which only some have failed has handled the rest.
            let mut all_failed_in = failed_in.filter(|(_, count)| **count == share.records);
            let own = all_failed_in.next().map(|(group, _)| group.as_str());
            lines.push(format!("    {}", Audience::of(cluster, topic).besides(own)));
        }
        if args.to.is_some() && self.records > 0 {
            lines.push("They will count as replayed, also for a replay without --to.".to_owned());
        }
        if self.duplicates > 0 {
            let count = records(self.duplicates);
            lines.push(format!("Left out, as duplicates of earlier ones: {count}."));
        }
        if self.replayed_before > 0 {
            let count = records(self.replayed_before);
            lines.push(if args.again {
                format!("Replayed before, and included: {count}.")
            } else {
                format!("Replayed before, and left out: {count}. --again includes them.")
            });
        }
        if self.leaves_some_behind() {
            let count = records(self.unroutable.records());
            lines.push(format!("Cannot replay {count} without --to TOPIC:"));
            lines.extend(self.unroutable.lines());
        }
        lines.join("\n")
    }
}
