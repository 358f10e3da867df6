//! The sum of what a replay would do, for the user to approve.

use std::collections::BTreeMap;

use anyhow::Result;
use cluster::RecordId;

use super::options::Options;
use super::route::{Destination, Router};
use super::selection::{Selected, Selection};
use crate::progress::Progress;
use crate::record::DeadLetter;
use crate::scan::{CONTINUE, STOP, Snapshot};
use crate::text::{duration, records};

/// Headers can name any number of groups and of missing topics.
const MAX_NAMES: usize = 20;

/// Records that are not replayed: for each reason, how many and the first.
#[derive(Default)]
pub struct LeftBehind(BTreeMap<String, (u64, RecordId)>);

impl LeftBehind {
    pub(crate) fn add(&mut self, mut reason: String, id: RecordId) {
        if self.0.len() >= MAX_NAMES && !self.0.contains_key(&reason) {
            reason = "for other reasons".to_owned();
        }
        self.0.entry(reason).or_insert((0, id)).0 += 1;
    }

    pub fn records(&self) -> u64 {
        self.0.values().map(|(count, _)| count).sum()
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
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
pub struct Plan {
    pub records: u64,
    shares: BTreeMap<String, Share>,
    replayed_before: u64,
    duplicates: u64,
    unroutable: LeftBehind,
}

impl Plan {
    pub fn make(
        options: &Options,
        snapshot: &Snapshot<'_>,
        router: &Router<'_>,
        progress: Option<&Progress>,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let mut selection = Selection::new(options, router);
        snapshot.read_unfiltered(&options.source.filter, |record| {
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
            if options
                .limit
                .is_some_and(|limit| plan.records == limit.get())
            {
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

    pub(crate) fn destinations(&self) -> impl Iterator<Item = &str> {
        self.shares.keys().map(String::as_str)
    }

    pub fn leaves_some_behind(&self) -> bool {
        self.unroutable.records() > 0
    }

    /// `audience` names the groups that read a topic, besides the one given.
    pub fn describe(
        &self,
        options: &Options,
        audience: impl Fn(&str, Option<&str>) -> String,
    ) -> String {
        let (topic, rate) = (&options.source.topic.0, u64::from(options.rate.get()));
        let mut lines = vec![match self.records {
            0 => format!("Nothing of {topic} to replay."),
            count => format!(
                "{} {} of {topic}, which takes about {} at --rate {rate}:",
                if options.yes {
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
            lines.push(format!("    {}", audience(topic, own)));
        }
        if options.to.is_some() && self.records > 0 {
            lines.push("They will count as replayed, also for a replay without --to.".to_owned());
        }
        if self.duplicates > 0 {
            let count = records(self.duplicates);
            lines.push(format!("Left out, as duplicates of earlier ones: {count}."));
        }
        if self.replayed_before > 0 {
            let count = records(self.replayed_before);
            lines.push(if options.again {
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
