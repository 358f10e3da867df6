//! How much of a lag really waits, by the metadata that `kafka-retry` commits with an offset.
//! Its `engine/metadata.rs` has the formats. This is the consumer's word, and no verdict rests on it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Serialize;

use crate::{PartitionLag, Record};

/// The records of a lag that are not finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Waiting {
    pub at_least: i64,
    /// Otherwise stuck keys have records that were not counted, or the list is in a progress topic.
    pub is_exact: bool,
}

impl Waiting {
    /// `records` are the partition's latest. `None` unless the metadata is ours, and of this commit.
    pub fn of(lag: &PartitionLag, metadata: &[u8], records: &VecDeque<Record>) -> Option<Self> {
        let (commit, fields) = (
            lag.committed?,
            Vec::from_iter(str::from_utf8(metadata).ok()?.split(':')),
        );
        if fields.get(1)?.parse() != Ok(commit) {
            return None;
        }
        let (runs, hash_bits, marks) = match fields[..] {
            ["kr1", _, _, _, runs] => (runs, 0, ""),
            ["kr2", _, _, _, runs, hash_bits, marks] => (runs, hash_bits.parse().ok()?, marks),
            ["kr3", ..] => {
                return Some(Self {
                    at_least: lag.lag.min(1),
                    is_exact: false,
                });
            }
            _ => return None,
        };
        let finished = finished_ranges(commit, runs)?;
        let stuck = stuck_keys(commit, marks, hash_bits)?;
        let in_log = |it: &Range<i64>| (it.end.min(lag.end) - it.start.max(lag.start)).max(0);
        let unlisted = lag.lag - finished.iter().map(in_log).sum::<i64>();

        let is_listed = |offset| {
            let range = finished.get(finished.partition_point(|it| it.end <= offset));
            offset >= lag.start && range.is_some_and(|range| range.contains(&offset))
        };
        let is_held = |record: &&Record| {
            let prefix = record.key_hash.map(|it| it.unbounded_shr(64 - hash_bits));
            let from = prefix.and_then(|prefix| stuck.get(&prefix));
            from.is_some_and(|&from| record.offset >= from) && is_listed(record.offset)
        };
        let held = if stuck.is_empty() {
            0
        } else {
            records.iter().filter(is_held).count()
        };
        let first_kept = records.front().map_or(lag.end, |record| record.offset);
        let older = stuck
            .values()
            .filter(|from| (lag.start..first_kept).contains(from));
        Some(Self {
            at_least: unlisted.max(0) + (held + older.count()) as i64,
            is_exact: stuck
                .values()
                .all(|&from| from.max(lag.start) >= first_kept),
        })
    }
}

fn finished_ranges(commit: i64, runs: &str) -> Option<Vec<Range<i64>>> {
    let (mut bits, mut end, mut ranges) = (Bits::new(runs)?, commit - 1, Vec::new());
    while bits.has_more() {
        let start = end.checked_add_unsigned(bits.gamma()?)?;
        end = start.checked_add_unsigned(bits.gamma()?)?;
        ranges.push(start..end);
    }
    Some(ranges)
}

/// By the leading bits of a key's hash: the offset from which its records are unfinished.
fn stuck_keys(commit: i64, marks: &str, hash_bits: u32) -> Option<HashMap<u64, i64>> {
    const AFTER_THIS_RECORD: u64 = 2;
    let (mut bits, mut offset, mut keys) = (Bits::new(marks)?, commit, HashMap::new());
    while bits.has_more() {
        offset = offset.checked_add_unsigned(bits.gamma()? - 1)?;
        let from = offset.checked_add((bits.gamma()? == AFTER_THIS_RECORD).into())?;
        keys.entry(bits.append_to(0, hash_bits)?).or_insert(from);
    }
    (hash_bits <= 64).then_some(keys)
}

struct Bits(VecDeque<bool>);

impl Bits {
    fn new(base64: &str) -> Option<Self> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(base64).ok()?.into_iter();
        let bits = bytes.flat_map(|byte| (0..8).map(move |bit| byte & (0x80 >> bit) != 0));
        Some(Self(bits.collect()))
    }

    /// The padding is all zeros.
    fn has_more(&self) -> bool {
        self.0.contains(&true)
    }

    fn append_to(&mut self, number: u64, digits: u32) -> Option<u64> {
        (0..digits).try_fold(number, |number, _| {
            Some(number.checked_mul(2)? | u64::from(self.0.pop_front()?))
        })
    }

    /// An Elias gamma code.
    fn gamma(&mut self) -> Option<u64> {
        let zeros = self.0.iter().position(|&bit| bit)?;
        self.0.drain(..=zeros);
        self.append_to(1, zeros.try_into().ok()?)
    }
}

#[cfg(test)]
mod tests {
    use xxhash_rust::xxh3::xxh3_64;

    use super::*;
    use crate::{Span, lags};

    /// The log has 100 to 111. The key `abc` is at every fourth offset.
    fn waiting(metadata: &str, kept_from: i64) -> Option<(i64, bool)> {
        let lag = lags(
            &[(0, Span { start: 0, end: 112 })].into(),
            &[(0, 100)].into(),
        )[0];
        let records = (kept_from..112).map(|offset| Record {
            key_hash: Some(xxh3_64(if offset % 4 == 0 { b"abc" } else { b"xyz" })),
            ..Record::at(offset, 0)
        });
        Waiting::of(&lag, metadata.as_bytes(), &records.collect())
            .map(|it| (it.at_least, it.is_exact))
    }

    #[test]
    fn the_manuals_examples_are_counted_and_anything_else_is_not() {
        assert_eq!(
            waiting("kr1:100:3:1750000000000:RHA", 111),
            Some((4 + 3, true))
        );
        let marked = "kr2:100:3:1750000000000:iQ:48:3ivX5SJLwA";
        assert_eq!(waiting(marked, 90), Some((3 + 3, true)));
        assert_eq!(waiting(marked, 106), Some((2 + 3, false)));
        assert_eq!(
            waiting("kr3:100:progress:0:57:1:9f2c41d07be3a586", 90),
            Some((1, false))
        );
        for other in [
            "",
            "kr1:99:3:1:RHA",
            "kr1:100:3:1:!",
            "kr2:100:3:1:iQ:99:",
            "kr9:100",
        ] {
            assert_eq!(waiting(other, 90), None, "{other}");
        }
    }
}
