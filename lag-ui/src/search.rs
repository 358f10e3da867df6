//! Finds one page of a group's records: by verdict, partition, offset or key.

use std::collections::BTreeSet;

use audit::{DeadLetterList, Listed, Record, Verdict};
use common::settings::Count;
use mock_service::api::RecordId;
use serde::Deserialize;

use crate::snapshot::{Group, Snapshot};
use crate::strip::{Cell, Strip};

pub(crate) const PAGE_RECORDS: usize = 50;

type SetOf = fn(&Verdict) -> &BTreeSet<RecordId>;

pub(crate) const VERDICTS: [(&str, SetOf); 7] = [
    ("delivered", |it| &it.delivered),
    ("lost", |it| &it.lost),
    ("duplicated", |it| &it.duplicated),
    ("dead-lettered", |it| &it.dead_lettered),
    ("reordered", |it| &it.reordered),
    ("pending", |it| &it.pending),
    ("unknown", |it| &it.unknown),
];

/// The query of `/records`, as a form sends it: a field that is empty asks for nothing.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Search {
    pub(crate) group: String,
    pub(crate) verdict: String,
    pub(crate) partition: String,
    pub(crate) offset: String,
    pub(crate) key: String,
    /// Where the page begins, as `PARTITION-OFFSET`.
    pub(crate) from: String,
    /// These two are places in the dead-letter topic: of a record whose kind of error to list,
    pub(crate) like: String,
    /// and of the one to show in full.
    pub(crate) record: String,
    /// The row that has the viewer's focus, as `PARTITION@OFFSET`. It must stay on the page.
    held: String,
}

pub(crate) struct Found<'a> {
    pub(crate) cells: Vec<Cell<'a>>,
    /// How many records match before this page, and in all.
    pub(crate) before: usize,
    pub(crate) total: usize,
    /// Where the neighbouring pages begin.
    pub(crate) earlier: Option<RecordId>,
    pub(crate) later: Option<RecordId>,
    /// The one record that was asked for, whether it was found or not.
    pub(crate) wanted: Option<RecordId>,
    /// The offsets that the search asks about and the broker has, but that are older than the page keeps.
    pub(crate) not_searched: i64,
}

/// The nearest start to `first` of a page that has the row at `held`.
pub(crate) fn start_holding(first: usize, held: Option<usize>) -> usize {
    held.map_or(first, |held| {
        first.clamp((held + 1).saturating_sub(PAGE_RECORDS), held)
    })
}

/// As the page itself writes numbers, too.
fn whole_number<const MAX: u64>(name: &str, text: &str) -> Result<Option<u64>, String> {
    let number = (!text.trim().is_empty()).then(|| text.replace(',', "").parse::<Count<0, MAX>>());
    let number = (number.transpose()).map_err(|why| format!("The {name} is {text:?}: {why}."))?;
    Ok(number.map(|number| number.0))
}

fn partition(text: &str) -> Result<Option<i32>, String> {
    Ok(whole_number::<{ i32::MAX as u64 }>("partition", text)?.map(|it| it as i32))
}

fn offset(text: &str) -> Result<Option<i64>, String> {
    Ok(whole_number::<{ i64::MAX as u64 }>("offset", text)?.map(|it| it as i64))
}

/// The bytes of `0x00ff`.
fn from_hex(text: &str) -> Option<Vec<u8>> {
    let pairs = text.trim().strip_prefix("0x")?.as_bytes().chunks(2);
    (pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok())).collect()
}

impl Search {
    /// An error is a sentence on what is wrong with the query.
    pub(crate) fn run<'a>(
        &self,
        snapshot: &'a Snapshot,
        group: &'a Group,
    ) -> Result<Found<'a>, String> {
        let (only_partition, at_offset) = (partition(&self.partition)?, offset(&self.offset)?);
        let set_of = self.set_of()?;
        if set_of.is_some() && group.verdict.is_none() {
            let verdict = &self.verdict;
            return Err(format!(
                "Which records are {verdict} is unknown: only a mock service's ledger can tell."
            ));
        }
        let (from_partition, from_offset) = self.from.split_once('-').unwrap_or_default();
        let place = |(partition, offset)| RecordId::new(partition, offset);
        let from = partition(from_partition)?
            .zip(offset(from_offset)?)
            .map(place);
        let wanted = only_partition.zip(at_offset).map(place);

        let (mut strips, keys, held) = (Vec::new(), self.keys(), self.held());
        let mut not_searched = 0;
        for of in &group.partitions {
            if only_partition.is_none_or(|id| id == of.offsets.partition) {
                // A verdict's list has the records of its count, and no others.
                strips.extend(Strip::far_behind(snapshot, group, of).filter(|_| set_of.is_none()));
                let latest = Strip::latest(snapshot, group, of);
                let older = of.offsets.start
                    ..latest
                        .records
                        .front()
                        .map_or(of.offsets.start, |it| it.offset);
                not_searched += match at_offset {
                    Some(offset) => i64::from(
                        older.contains(&offset)
                            && Strip::find(
                                snapshot,
                                group,
                                RecordId::new(of.offsets.partition, offset),
                            )
                            .is_none(),
                    ),
                    None => (older.end - older.start).max(0),
                };
                strips.push(latest);
            }
        }
        let mut matches: Vec<(RecordId, &Strip<'a>, &'a Record)> = Vec::new();
        for strip in &strips {
            let set = set_of.map(|set_of| strip.verdict.as_deref().map(set_of));
            for record in strip.records {
                let id = RecordId::new(strip.offsets.partition, record.offset);
                if (held == Some(id)
                    || set.is_none_or(|set| set.is_some_and(|set| set.contains(&id))))
                    && (self.key.is_empty() || keys.iter().any(|key| record.has_key(key)))
                    && (wanted.is_some() || at_offset.is_none_or(|offset| offset == id.offset))
                    && matches.last().is_none_or(|&(last, ..)| last < id)
                {
                    matches.push((id, strip, record));
                }
            }
        }

        let last_page = matches.len().saturating_sub(PAGE_RECORDS);
        let before = match from.or(wanted) {
            Some(first) => Some(matches.partition_point(|&(id, ..)| id < first))
                .filter(|&index| index < matches.len())
                .unwrap_or(last_page),
            // A partition is read back from its end.
            None if only_partition.is_some() => last_page,
            None => 0,
        };
        let before = start_holding(before, matches.iter().position(|it| Some(it.0) == held));
        let page = matches[before..].iter().take(PAGE_RECORDS);
        Ok(Found {
            cells: page.map(|(_, strip, record)| strip.cell(record)).collect(),
            before,
            total: matches.len(),
            earlier: (before > 0).then(|| matches[before.saturating_sub(PAGE_RECORDS)].0),
            later: matches.get(before + PAGE_RECORDS).map(|&(id, ..)| id),
            wanted,
            not_searched,
        })
    }

    /// Those of the group and those that name none, by their places in the dead-letter topic. The
    /// partition and the offset that are asked for are the original's.
    pub(crate) fn dead_letters<'a>(
        &self,
        list: &'a DeadLetterList,
    ) -> Result<Vec<&'a Listed>, String> {
        let (only_partition, at_offset) = (partition(&self.partition)?, offset(&self.offset)?);
        let (all, keys) = (
            list.of_group(Some(&self.group))
                .iter()
                .chain(list.of_group(None)),
            self.keys(),
        );
        let like = dead_letters::parse_record(&self.like).ok();
        let like = like
            .map(|id| all.clone().find(|it| it.digest.id == id).ok_or(id))
            .transpose();
        let like =
            like.map_err(|id| format!("The dead-letter topic no longer has {id} for this group."))?;
        let mut found = Vec::from_iter(all.filter(|it| {
            (only_partition.is_none() || only_partition == it.original.map(|id| id.partition))
                && (at_offset.is_none() || at_offset == it.original.map(|id| id.offset))
                && (self.key.is_empty() || keys.iter().any(|key| it.digest.has_key(key)))
                && like.is_none_or(|like| like.digest.is_like(&it.digest))
        }));
        found.sort_by_key(|it| it.digest.id);
        Ok(found)
    }

    pub(crate) fn held(&self) -> Option<RecordId> {
        dead_letters::parse_record(&self.held).ok()
    }

    /// What the key that was typed may mean.
    fn keys(&self) -> Vec<Vec<u8>> {
        let texts = [&*self.key, self.key.trim()].map(Vec::from);
        texts.into_iter().chain(from_hex(&self.key)).collect()
    }

    fn set_of(&self) -> Result<Option<SetOf>, String> {
        match VERDICTS.iter().find(|(word, _)| *word == self.verdict) {
            None if !self.verdict.is_empty() => Err(format!(
                "The verdict is {:?}: expected one of {}.",
                self.verdict,
                VERDICTS.map(|(word, _)| word).join(", ")
            )),
            found => Ok(found.map(|&(_, set_of)| set_of)),
        }
    }
}
