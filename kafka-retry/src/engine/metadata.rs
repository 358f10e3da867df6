//! How a checkpoint is written into a commit's metadata. Later releases must read these formats.
//!
//! ```text
//! kr1:<offset>:<leader epoch>:<timestamp>:<runs>
//! kr2:<offset>:<leader epoch>:<timestamp>:<runs>:<hash bits>:<marks>
//! kr3:<offset>:<topic>:<partition>:<offset there>:<slot>:<hash>
//! ```
//!
//! The text counts only if `offset` is the committed one, so resetting a group's offsets voids it.
//! The epoch and the timestamp are the highest among the records that it covers. A record with a
//! higher one was written after the log was truncated, and voids the rest.
//!
//! From `offset` on, runs of unfinished and finished offsets take turns, and end with a finished
//! one. Each length is an Elias gamma code, the first plus one. The bits are padded with zeros, and
//! written in URL-safe Base64 without `=`. In `kr1:100:3:1750000000000:RHA` they are
//! `010 00100 011 1`: 101 to 104 and 108 are finished. 4,096 bytes hold any pattern over 16,000
//! offsets, or 300 to 400 marks.
//!
//! A mark says that one key's records are unfinished from some offset on, whatever the runs say.
//! Marks are written like runs, each as three fields:
//!
//! 1. The gamma code of its distance from the mark before, or from `offset`, plus one.
//! 2. The gamma code of what lies there: 1 for the key's first unfinished record, 2 for a record
//!    of the key when only later ones are meant, and 3 for nothing known.
//! 3. The leading `hash bits` bits, up to 48, of the key's 64-bit XXH3. We write all 48, so that a
//!    mark still names its key after compaction. `6fd061e` wrote fewer: the record at the mark then
//!    tells the key, and without that record other keys may be repeated, but never lost.
//!
//! `kr2:100:3:1750000000000:iQ:48:3ivX5SJLwA` says that 100 to 108 are finished, but for the key
//! `abc` from 100 on.
//!
//! `kr3` points to a `kr1` or `kr2` text in the progress topic, which may speak of an earlier
//! offset than the commit. `hash` is that text's 64-bit XXH3, and the keys of its records begin
//! `<group>:<topic>:<partition>:<slot>`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::checkpoint::{Anchor, Checkpoint, Horizon, KeyMark, MAX_HASH_BITS};

/// A checkpoint as the broker stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit {
    pub(crate) offset: i64,
    pub(crate) metadata: String,
}

impl Checkpoint {
    /// `None` if it does not fit.
    pub(super) fn commit(&self, max_bytes: usize) -> Option<Commit> {
        // No range or mark takes less than a bit.
        let may_fit = self.finished.len() + self.marks.len() <= max_bytes * 8;
        let metadata = may_fit
            .then(|| self.text())
            .filter(|it| it.len() <= max_bytes)?;
        Some(Commit {
            offset: self.offset,
            metadata,
        })
    }

    /// Leaves off the end as far as it must, and says how many finished offsets that costs.
    pub(super) fn cut_to(&self, max_bytes: usize) -> (Commit, u64) {
        let range_ends = self.finished.iter().map(|range| range.end);
        let mut ends: Vec<i64> = range_ends
            .chain(self.marks.iter().map(|mark| mark.offset))
            .collect();
        ends.sort_unstable();
        ends.truncate(max_bytes * 8);
        let fitting = ends.partition_point(|end| self.before(*end).commit(max_bytes).is_some());
        let kept = self.before(ends[..fitting].last().copied().unwrap_or(self.offset));
        let commit = Commit {
            offset: self.offset,
            metadata: kept.text(),
        };
        (commit, self.finished_offsets() - kept.finished_offsets())
    }

    /// Without marks it is `kr1`.
    pub(crate) fn text(&self) -> String {
        let hash_bits = self.hash_bits;
        if self.finished.is_empty() {
            return String::new();
        }
        let mut runs = BitWriter::default();
        let mut previous_end = self.offset - 1;
        for range in &self.finished {
            runs.put_gamma(range.start.abs_diff(previous_end));
            runs.put_gamma(range.end.abs_diff(range.start));
            previous_end = range.end;
        }
        let (epoch, timestamp) = (self.horizon.leader_epoch, self.horizon.timestamp);
        let fields = format!("{}:{epoch}:{timestamp}:{}", self.offset, runs.base64());
        if self.marks.is_empty() {
            return format!("kr1:{fields}");
        }

        let mut marks = BitWriter::default();
        let mut previous = self.offset;
        for mark in &self.marks {
            marks.put_gamma(mark.offset.abs_diff(previous) + 1);
            marks.put_gamma(mark.anchor as u64);
            marks.put(mark.hash.unbounded_shr(64 - hash_bits), hash_bits);
            previous = mark.offset;
        }
        format!("kr2:{fields}:{hash_bits}:{}", marks.base64())
    }

    /// Reads it for whichever offset it was written.
    pub(crate) fn of_text(text: &str) -> Option<Self> {
        Self::decode(text.split(':').nth(1)?.parse().ok()?, text.as_bytes())
    }

    /// Reads metadata that was committed with `offset`. `None` unless it is in one of our formats,
    /// whole, and was written for that very offset.
    pub(crate) fn decode(offset: i64, metadata: &[u8]) -> Option<Self> {
        let fields: Vec<&str> = str::from_utf8(metadata).ok()?.split(':').collect();
        let (&[version, written_for, leader_epoch, timestamp, runs], more) =
            fields.split_first_chunk()?;
        let (hash_bits, marks) = match (version, more) {
            ("kr1", []) => (MAX_HASH_BITS, ""),
            ("kr2", &[hash_bits, marks]) => (hash_bits.parse().ok()?, marks),
            _ => return None,
        };
        if offset < 0 || written_for.parse() != Ok(offset) || hash_bits > MAX_HASH_BITS {
            return None;
        }
        let mut checkpoint = Self {
            hash_bits,
            horizon: Horizon {
                leader_epoch: leader_epoch.parse().ok()?,
                timestamp: timestamp.parse().ok()?,
            },
            ..Self::at(offset)
        };

        let (mut bits, mut end) = (BitReader::new(runs)?, offset - 1);
        while !bits.only_padding_is_left() {
            let start = end.checked_add_unsigned(bits.take_gamma()?)?;
            end = start.checked_add_unsigned(bits.take_gamma()?)?;
            checkpoint.finished.push(start..end);
        }
        let (mut bits, mut offset) = (BitReader::new(marks)?, offset);
        while !bits.only_padding_is_left() {
            offset = offset.checked_add_unsigned(bits.take_gamma()? - 1)?;
            let code = bits.take_gamma()?;
            let anchors = [Anchor::Unfinished, Anchor::Passed, Anchor::Missing];
            checkpoint.marks.push(KeyMark {
                offset,
                anchor: anchors.into_iter().find(|anchor| *anchor as u64 == code)?,
                hash: bits.take(0, hash_bits)?.unbounded_shl(64 - hash_bits),
            });
        }
        Some(checkpoint)
    }
}

#[derive(Default)]
struct BitWriter {
    bytes: Vec<u8>,
    len: usize,
}

impl BitWriter {
    /// An Elias gamma code: the number in binary, after one zero for each digit but the first.
    /// Runs so written are close to a bitmap where they are short, and far smaller elsewhere.
    fn put_gamma(&mut self, number: u64) {
        self.put(0, number.ilog2());
        self.put(number, number.ilog2() + 1);
    }

    fn put(&mut self, number: u64, digits: u32) {
        self.len += digits as usize;
        self.bytes.resize(self.len.div_ceil(8), 0);
        for digit in (0..digits as usize).filter(|digit| number >> digit & 1 == 1) {
            let position = self.len - 1 - digit;
            self.bytes[position / 8] |= 0x80 >> (position % 8);
        }
    }

    fn base64(&self) -> String {
        URL_SAFE_NO_PAD.encode(&self.bytes)
    }
}

struct BitReader {
    bytes: Vec<u8>,
    position: usize,
}

impl BitReader {
    fn new(base64: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(base64).ok()?;
        Some(Self { bytes, position: 0 })
    }

    /// Appends so many digits to `number`.
    fn take(&mut self, number: u64, digits: u32) -> Option<u64> {
        (0..digits).try_fold(number, |number, _| {
            let bit = self.bytes.get(self.position / 8)? & (0x80 >> (self.position % 8));
            self.position += 1;
            Some(number.checked_mul(2)? | u64::from(bit != 0))
        })
    }

    fn take_gamma(&mut self) -> Option<u64> {
        let mut zeros = 0;
        while self.take(0, 1)? == 0 {
            zeros += 1;
        }
        self.take(1, zeros)
    }

    fn only_padding_is_left(&self) -> bool {
        match self.bytes[self.position / 8..] {
            [] => true,
            [last] => !self.position.is_multiple_of(8) && last << (self.position % 8) == 0,
            _ => false,
        }
    }
}
