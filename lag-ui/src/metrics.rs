//! `/metrics`. The `kafka_` ones have kafka_exporter's names and labels, so its dashboards work.
//!
//! Written straight from the snapshot: a registry would go on serving a group that is stale or gone.

use std::fmt::{Display, Write};

use crate::snapshot::Snapshot;

#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each sample is its labels and its value.
    fn gauge<L: Display, V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, V)>,
    ) {
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} gauge");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "{name}{{{labels}}} {value}");
        }
    }
}

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        value
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n")
    )
}

pub(crate) fn render(snapshot: &Snapshot) -> String {
    let mut out = Exposition::default();
    let topic = &label("topic", &snapshot.topic);
    let is_up = snapshot.sampled_at_ms.is_some() && snapshot.problem.is_none();
    out.gauge(
        "lag_ui_up",
        "Whether the latest sample of the topic succeeded.",
        [(topic, u8::from(is_up))],
    );
    // An old figure with a new timestamp would keep an alert quiet. A gap does not.
    if !is_up {
        return out.0;
    }

    let spans = || {
        snapshot
            .spans
            .iter()
            .map(|(id, span)| (format!("partition=\"{id}\",{topic}"), span))
    };
    out.gauge(
        "kafka_topic_partitions",
        "How many partitions the topic has.",
        [(topic, snapshot.spans.len())],
    );
    out.gauge(
        "kafka_topic_partition_current_offset",
        "The partition's end offset.",
        spans().map(|(labels, span)| (labels, span.end)),
    );
    out.gauge(
        "kafka_topic_partition_oldest_offset",
        "The partition's start offset.",
        spans().map(|(labels, span)| (labels, span.start)),
    );

    let live = snapshot.groups.iter().filter(|group| !group.stale);
    let named: Vec<_> = live
        .map(|group| (label("consumergroup", &group.group), group))
        .collect();
    let groups = || {
        named
            .iter()
            .map(|(name, group)| (format!("{name},{topic}"), *group))
    };
    let partitions: Vec<_> = named
        .iter()
        .flat_map(|(name, group)| {
            group.partitions.iter().map(move |partition| {
                (
                    format!(
                        "{name},partition=\"{}\",{topic}",
                        partition.offsets.partition
                    ),
                    partition.offsets,
                )
            })
        })
        .collect();
    out.gauge(
        "kafka_consumergroup_current_offset",
        "The committed offset, or -1 if there is none.",
        partitions
            .iter()
            .map(|(labels, offsets)| (labels, offsets.committed.unwrap_or(-1))),
    );
    out.gauge(
        "kafka_consumergroup_current_offset_sum",
        "The sum of the committed offsets.",
        groups().map(|(labels, group)| {
            (
                labels,
                group
                    .partitions
                    .iter()
                    .filter_map(|partition| partition.offsets.committed)
                    .sum::<i64>(),
            )
        }),
    );
    out.gauge(
        "kafka_consumergroup_lag",
        "Uncommitted records, from the log's start if there is no commit.",
        partitions
            .iter()
            .map(|(labels, offsets)| (labels, offsets.lag)),
    );
    out.gauge(
        "kafka_consumergroup_lag_sum",
        "The lag of all partitions.",
        groups().map(|(labels, group)| (labels, group.lag)),
    );
    out.gauge(
        "kafka_consumergroup_members",
        "How many members the group has.",
        named
            .iter()
            .filter_map(|(name, group)| Some((name, group.members.as_ref()?.len()))),
    );

    out.gauge(
        "lag_ui_group_lag_seconds",
        "The age of the oldest uncommitted record.",
        groups().filter_map(|(labels, group)| Some((labels, group.lag_seconds?))),
    );
    out.gauge(
        "lag_ui_group_status",
        "1 for the status that the group has.",
        groups().map(|(labels, group)| {
            (
                format!("{labels},{}", label("status", group.status.into())),
                1,
            )
        }),
    );
    out.gauge(
        "lag_ui_group_evictions",
        "Members that left without committing, since the page started.",
        groups().filter_map(|(labels, group)| Some((labels, group.evictions?))),
    );
    let verdicts = groups().filter_map(|(labels, group)| {
        Some((labels, group.verdict.filter(|counts| !counts.stale)?))
    });
    let words = verdicts.flat_map(|(labels, counts)| {
        [
            ("delivered", counts.delivered),
            ("lost", counts.lost),
            ("duplicated", counts.duplicated),
            ("reordered", counts.reordered),
            ("dead-lettered", counts.dead_lettered),
            ("pending", counts.pending),
            ("unknown", counts.unknown),
        ]
        .map(|(word, count)| (format!("{labels},{}", label("verdict", word)), count))
    });
    out.gauge(
        "lag_ui_group_records",
        "How many of the audited records have this verdict.",
        words,
    );
    out.0
}
