//! `/metrics`. The `kafka_` ones have kafka_exporter's names and labels, so its dashboards work.
//!
//! Written straight from the snapshot: a registry would go on serving a group that is stale or gone.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use crate::snapshot::{Group, Snapshot};

/// Each gauge's name and help text. The first is served alone while the topic cannot be read.
const GAUGES: &str = "\
lag_ui_up Whether the latest sample of the topic succeeded.
kafka_topic_partitions How many partitions the topic has.
kafka_topic_partition_current_offset The partition's end offset.
kafka_topic_partition_oldest_offset The partition's start offset.
kafka_consumergroup_current_offset The committed offset, or -1 if there is none.
kafka_consumergroup_current_offset_sum The sum of the committed offsets.
kafka_consumergroup_lag Uncommitted records, from the log's start if there is no commit.
kafka_consumergroup_lag_sum The lag of all partitions.
kafka_consumergroup_members How many members the group has.
lag_ui_group_lag_seconds The age of the oldest uncommitted record.
lag_ui_group_status 1 for the status that the group has.
lag_ui_group_evictions Members that left without committing, since the page started.
lag_ui_group_crashes Members that left in the middle of a call, since the page started.
lag_ui_group_rewinds Times that a commit moved backwards, since the page started.
lag_ui_group_deleted_unread Records deleted before the commit had passed them, since the page started.
lag_ui_group_dead_letters The group's records in the dead-letter topic.
lag_ui_group_records How many of the audited records have this verdict.";

/// Each gauge's lines, since the format wants them together.
#[derive(Default)]
struct Samples(BTreeMap<&'static str, String>);

impl Samples {
    fn add(&mut self, name: &'static str, labels: &str, value: impl Display) {
        let lines = self.0.entry(name).or_default();
        _ = writeln!(lines, "{name}{{{labels}}} {value}");
    }

    fn add_group(&mut self, group: &Group, topic: &str) {
        let name = label("consumergroup", &group.group);
        let mut sum = 0;
        for offsets in group.partitions.iter().map(|partition| partition.offsets) {
            let labels = format!("{name},partition=\"{}\",{topic}", offsets.partition);
            let committed = offsets.committed.unwrap_or(-1);
            self.add("kafka_consumergroup_current_offset", &labels, committed);
            self.add("kafka_consumergroup_lag", &labels, offsets.lag);
            sum += committed.max(0);
        }
        let labels = format!("{name},{topic}");
        let with = |name, value| format!("{labels},{}", label(name, value));
        self.add("kafka_consumergroup_current_offset_sum", &labels, sum);
        self.add("kafka_consumergroup_lag_sum", &labels, group.lag);
        self.add(
            "lag_ui_group_status",
            &with("status", group.status.into()),
            1,
        );
        if let Some(seconds) = group.lag_seconds {
            self.add("lag_ui_group_lag_seconds", &labels, seconds);
        }
        if let (Some(members), Some(evictions)) = (&group.members, group.evictions) {
            self.add("kafka_consumergroup_members", &name, members.len());
            self.add("lag_ui_group_evictions", &labels, evictions);
        }
        if let Some(crashes) = group.crashes {
            self.add("lag_ui_group_crashes", &labels, crashes);
        }
        self.add("lag_ui_group_rewinds", &labels, group.rewinds);
        self.add("lag_ui_group_deleted_unread", &labels, group.deleted_unread);
        if let Some(counts) = group.dead_letters {
            self.add("lag_ui_group_dead_letters", &labels, counts.records);
        }
        if let Some(counts) = group.verdict.filter(|counts| !counts.stale) {
            for (word, count) in [
                ("delivered", counts.delivered),
                ("lost", counts.lost),
                ("duplicated", counts.duplicated),
                ("reordered", counts.reordered),
                ("dead-lettered", counts.dead_lettered),
                ("pending", counts.pending),
                ("unknown", counts.unknown),
            ] {
                self.add("lag_ui_group_records", &with("verdict", word), count);
            }
        }
    }
}

fn label(name: &str, value: &str) -> String {
    let escaped = value.replace('\\', "\\\\").replace('"', "\\\"");
    format!("{name}=\"{}\"", escaped.replace('\n', "\\n"))
}

pub(crate) fn render(snapshot: &Snapshot) -> String {
    let mut samples = Samples::default();
    let topic = &label("topic", &snapshot.topic);
    let is_up = snapshot.sampled_at_ms.is_some() && snapshot.problem.is_none();
    samples.add("lag_ui_up", topic, u8::from(is_up));
    samples.add("kafka_topic_partitions", topic, snapshot.spans.len());
    for (id, span) in &snapshot.spans {
        let labels = format!("partition=\"{id}\",{topic}");
        samples.add("kafka_topic_partition_current_offset", &labels, span.end);
        samples.add("kafka_topic_partition_oldest_offset", &labels, span.start);
    }
    for group in snapshot.groups.iter().filter(|group| !group.stale) {
        samples.add_group(group, topic);
    }

    // An old figure with a new timestamp would keep an alert quiet. A gap does not.
    let served = GAUGES.lines().take(if is_up { usize::MAX } else { 1 });
    let mut text = String::new();
    for (name, help) in served.filter_map(|gauge| gauge.split_once(' ')) {
        let lines = samples.0.remove(name).unwrap_or_default();
        _ = write!(text, "# HELP {name} {help}\n# TYPE {name} gauge\n{lines}");
    }
    text
}
