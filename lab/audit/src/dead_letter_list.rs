//! A topic's dead-letter records by group, for people to look through.

use std::collections::BTreeMap;
use std::sync::Arc;

use cluster::RecordId;
use dead_letters::Digest;
use dead_letters::text::visible;

use crate::Record;
use crate::records::DeadLetterRecord;
use crate::tail::Tail;

/// Those that the dead-letter topic still has. Each part is in the order of its originals.
#[derive(Debug, Default)]
pub struct DeadLetterList {
    by_group: BTreeMap<Option<String>, Vec<Listed>>,
    /// Whether it has older ones than are kept.
    pub is_cut_short: bool,
}

#[derive(Debug)]
pub struct Listed {
    pub original: Option<RecordId>,
    original_ms: Option<i64>,
    pub digest: Arc<Digest>,
}

impl DeadLetterList {
    pub(crate) fn of(tail: &Tail<DeadLetterRecord>, topic: &str) -> Self {
        let mut list = Self::default();
        for (&partition, kept) in &tail.kept {
            let start = tail.log_start(partition);
            list.is_cut_short |=
                tail.cut_short[&partition] && kept.front().is_some_and(|it| it.offset > start);
            for record in kept.iter().filter(|it| it.offset >= start) {
                let origin = record
                    .origins
                    .iter()
                    .find(|it| *it.topic == *topic.as_bytes());
                if origin.is_some() || record.origins.is_empty() {
                    let group = origin.and_then(|it| it.group.as_deref()).map(visible);
                    let group = group.or_else(|| record.digest.group().map(str::to_owned));
                    list.by_group.entry(group).or_default().push(Listed {
                        original: origin.map(|it| it.record),
                        original_ms: origin.and_then(|it| it.timestamp_ms),
                        digest: Arc::clone(&record.digest),
                    });
                }
            }
        }
        (list.by_group.values_mut()).for_each(|part| part.sort_by_key(|it| it.original));
        list
    }

    /// With `None`, those that name no group, and so may be anyone's.
    pub fn of_group(&self, group: Option<&str>) -> &[Listed] {
        let part = self.by_group.get(&group.map(|it| visible(it.as_bytes())));
        part.map_or(&[], Vec::as_slice)
    }

    /// Those of the original at `id`. If that is known as `record`, none of an earlier topic's.
    pub fn of_record<'a>(
        &'a self,
        group: Option<&str>,
        id: RecordId,
        record: Option<&'a Record>,
    ) -> impl Iterator<Item = &'a Listed> + use<'a> {
        let part = self.of_group(group);
        let from_there = part[part.partition_point(|it| it.original < Some(id))..].iter();
        (from_there.take_while(move |it| it.original == Some(id))).filter(move |it| {
            record
                .zip(it.original_ms)
                .is_none_or(|(record, ms)| record.timestamp_ms == ms)
        })
    }
}
