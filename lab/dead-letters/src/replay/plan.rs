//! The sum of what a replay would do, for the user to approve.

use std::collections::BTreeMap;

use anyhow::Result;
use cluster::RecordId;

use super::candidate::Candidate;
use super::options::{IfOvertaken, Options};
use super::originals;
use super::overtaking::{self, Failed, Standing};
use super::route::Router;
use super::selection::{Selected, Selection};
use crate::connection::Cluster;
use crate::progress::Progress;
use crate::record::DeadLetter;
use crate::scan::{CONTINUE, Snapshot};
use crate::text::{duration, records};

/// Headers can name any number of groups and of missing topics.
const MAX_NAMES: usize = 20;
const OVERTAKEN: &str = "a later record with its key would be delivered before it";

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
pub struct Plan<'a> {
    /// What it writes, by partition and offset.
    pub(crate) chosen: Vec<Candidate<'a>>,
    shares: BTreeMap<&'a str, Share>,
    replayed_before: u64,
    duplicates: u64,
    unroutable: LeftBehind,
    without_content: LeftBehind,
    overtaken: LeftBehind,
    perhaps_overtaken: LeftBehind,
}

impl<'a> Plan<'a> {
    pub fn make(
        options: &'a Options,
        cluster: &'a Cluster,
        snapshot: &Snapshot<'_>,
        progress: Option<&Progress>,
    ) -> Result<Self> {
        let (mut plan, router) = (Self::default(), Router::new(cluster, options)?);
        let mut selection = Selection::new(options, router);
        let (mut candidates, mut failed) = (Vec::new(), Failed::default());
        let limit = options.limit.map_or(usize::MAX, |it| it.get() as usize);
        let skips = options.overtaken == Some(IfOvertaken::Skip);
        snapshot.read_messages(
            |_| 0..i64::MAX,
            |message| {
                let record = DeadLetter::of(message);
                failed.note(&record);
                if candidates.len() == limit && !skips {
                    return CONTINUE;
                }
                let is_marked = progress.is_some_and(|progress| progress.contains(record.id));
                match selection.select(&record, is_marked) {
                    Selected::FilteredOut => {}
                    Selected::ReplayedBefore => plan.replayed_before += 1,
                    Selected::Duplicate => plan.duplicates += 1,
                    Selected::Unroutable(reason) => plan.unroutable.add(reason, record.id),
                    Selected::Write(destination) => {
                        plan.replayed_before += u64::from(is_marked);
                        candidates.push(Candidate::new(&record, destination, cluster));
                    }
                }
                CONTINUE
            },
        )?;
        originals::fetch(cluster, &mut candidates, |why, id| {
            plan.without_content.add(why, id)
        });
        // The reading may be long, and would change nothing.
        let standings = match options.yes && options.overtaken == Some(IfOvertaken::Write) {
            true => vec![(Standing::Newest, None); candidates.len()],
            false => overtaking::judge(cluster, &candidates, &failed),
        };
        for (mut candidate, (standing, first_ms)) in candidates.into_iter().zip(standings) {
            if plan.chosen.len() == limit {
                break;
            }
            if let Some(place) = &mut candidate.failed_at {
                place.first.timestamp_ms = place.first.timestamp_ms.or(first_ms);
            }
            let (id, is_written) = (candidate.id, standing == Standing::Newest || !skips);
            match standing {
                Standing::Newest => {}
                Standing::Overtaken => plan.overtaken.add(OVERTAKEN.to_owned(), id),
                Standing::Unknown(why) => plan.perhaps_overtaken.add(why, id),
            }
            if is_written {
                plan.add(candidate);
            }
        }
        Ok(plan)
    }

    fn add(&mut self, candidate: Candidate<'a>) {
        let share = self.shares.entry(candidate.destination.topic).or_default();
        share.records += 1;
        share.by_key += u64::from(candidate.destination.partition.is_none());
        if let Some(group) = candidate.group.as_deref()
            && (share.failed_in.len() < MAX_NAMES || share.failed_in.contains_key(group))
        {
            *share.failed_in.entry(group.to_owned()).or_default() += 1;
        }
        self.chosen.push(candidate);
    }

    pub fn records(&self) -> u64 {
        self.chosen.len() as u64
    }

    /// Whether it might overwrite newer data, and the user has not said what to do about that.
    pub fn needs_a_choice(&self, options: &Options) -> bool {
        options.overtaken.is_none()
            && self.overtaken.records() + self.perhaps_overtaken.records() > 0
    }

    pub(crate) fn destinations(&self) -> impl Iterator<Item = &str> {
        self.shares.keys().copied()
    }

    pub fn leaves_some_behind(&self) -> bool {
        self.unroutable.records() + self.without_content.records() > 0
    }

    /// `audience` names the groups that read a topic, besides the one given.
    pub fn describe(
        &self,
        options: &Options,
        audience: impl Fn(&str, Option<&str>) -> String,
    ) -> String {
        let (topic, rate) = (&options.source.topic.0, u64::from(options.rate.get()));
        let mut lines = vec![match self.records() {
            0 => format!("Nothing of {topic} to replay."),
            count => format!(
                "{} {} of {topic}, which takes about {} at --rate {rate}:",
                if options.yes && !self.needs_a_choice(options) {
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
        if options.to.is_some() && self.records() > 0 {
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
        let fate = match options.overtaken {
            Some(IfOvertaken::Skip) => "left out",
            _ => "included",
        };
        for (set, before, after) in [
            (&self.overtaken, &*format!("Overtaken, and {fate}:"), "."),
            (
                &self.perhaps_overtaken,
                &format!("Perhaps overtaken, and {fate}:"),
                ".",
            ),
            (&self.unroutable, "Cannot replay", " without --to TOPIC:"),
            (&self.without_content, "Cannot replay", ":"),
        ] {
            if set.records() > 0 {
                lines.push(format!("{before} {}{after}", records(set.records())));
                lines.extend(set.lines());
            }
        }
        lines.join("\n")
    }
}
