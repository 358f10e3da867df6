//! A partition's progress, and how it is written into a commit's metadata.
//!
//! The text is `kr1:<offset>:<leader epoch>:<timestamp>:<runs>`. From the committed offset on,
//! runs of unfinished and finished offsets take turns. Each length is an Elias gamma code, which is
//! close to a bitmap where the two alternate quickly and far smaller where they do not. The first
//! run may be empty, so it is written plus one. The bits are padded with zeros, in URL-safe Base64.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::record::Entry;

const VERSION: &str = "kr1";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Checkpoint {
    /// Everything before this offset is finished.
    pub(crate) offset: i64,
    /// What is finished beyond it: ascending, none empty, none touching the next.
    pub(crate) finished: Vec<Range<i64>>,
    pub(crate) horizon: Horizon,
}

/// The highest leader epoch and timestamp among the records that a checkpoint speaks of. A record
/// beyond it was written later, to a log that was truncated or made anew, and is not one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Horizon {
    pub(crate) leader_epoch: i32,
    pub(crate) timestamp: i64,
}

impl Horizon {
    pub(crate) const NONE: Self = Self {
        leader_epoch: -1,
        timestamp: -1,
    };

    pub(super) fn including(self, entry: &Entry) -> Self {
        Self {
            leader_epoch: self.leader_epoch.max(entry.leader_epoch),
            timestamp: self
                .timestamp
                .max(entry.timestamp.to_millis().unwrap_or(-1)),
        }
    }
}

/// A checkpoint as the broker stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit {
    pub(crate) offset: i64,
    pub(crate) metadata: String,
    /// Whether finished records were left out, which the next owner would repeat.
    pub(crate) truncated: bool,
}

impl Checkpoint {
    pub(crate) fn at(offset: i64) -> Self {
        Self {
            offset,
            finished: Vec::new(),
            horizon: Horizon::NONE,
        }
    }

    /// Writes as many of the finished ranges as fit into `max_bytes` of metadata.
    pub(crate) fn encode(&self, max_bytes: usize) -> Commit {
        let Horizon {
            leader_epoch,
            timestamp,
        } = self.horizon;
        let mut metadata = format!("{VERSION}:{}:{leader_epoch}:{timestamp}:", self.offset);
        let max_bits = max_bytes.saturating_sub(metadata.len()) * 3 / 4 * 8;
        let mut bits = BitWriter::default();
        let mut written = 0;
        let mut previous_end = self.offset - 1;
        for range in &self.finished {
            let runs = [
                range.start.abs_diff(previous_end),
                range.end.abs_diff(range.start),
            ];
            if bits.len + runs.into_iter().map(gamma_len).sum::<usize>() > max_bits {
                break;
            }
            runs.into_iter().for_each(|run| bits.put_gamma(run));
            previous_end = range.end;
            written += 1;
        }
        match written {
            0 => metadata.clear(),
            _ => URL_SAFE_NO_PAD.encode_string(&bits.bytes, &mut metadata),
        }
        Commit {
            offset: self.offset,
            metadata,
            truncated: written < self.finished.len(),
        }
    }

    /// Reads metadata that was committed with `offset`. `None` unless it is in this format, whole,
    /// and was written for that very offset.
    pub(crate) fn decode(offset: i64, metadata: &[u8]) -> Option<Self> {
        let fields: Vec<&str> = str::from_utf8(metadata).ok()?.split(':').collect();
        let [VERSION, written_for, leader_epoch, timestamp, runs] = fields[..] else {
            return None;
        };
        if offset < 0 || written_for.parse() != Ok(offset) {
            return None;
        }
        let horizon = Horizon {
            leader_epoch: leader_epoch.parse().ok()?,
            timestamp: timestamp.parse().ok()?,
        };
        let bytes = URL_SAFE_NO_PAD.decode(runs).ok()?;
        let mut bits = BitReader {
            bytes: &bytes,
            position: 0,
        };
        let mut finished = Vec::new();
        let mut end = offset - 1;
        while !bits.only_padding_is_left() {
            let start = end.checked_add_unsigned(bits.take_gamma()?)?;
            end = start.checked_add_unsigned(bits.take_gamma()?)?;
            finished.push(start..end);
        }
        Some(Self {
            offset,
            finished,
            horizon,
        })
    }
}

/// A gamma code is the number in binary, after one zero for each digit but the first.
fn gamma_len(number: u64) -> usize {
    2 * number.ilog2() as usize + 1
}

#[derive(Default)]
struct BitWriter {
    bytes: Vec<u8>,
    len: usize,
}

impl BitWriter {
    fn put_gamma(&mut self, number: u64) {
        self.len += gamma_len(number);
        self.bytes.resize(self.len.div_ceil(8), 0);
        for digit in (0..=number.ilog2() as usize).filter(|digit| number >> digit & 1 == 1) {
            let position = self.len - 1 - digit;
            self.bytes[position / 8] |= 0x80 >> (position % 8);
        }
    }
}

struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl BitReader<'_> {
    fn take_bit(&mut self) -> Option<bool> {
        let bit = self.bytes.get(self.position / 8)? & (0x80 >> (self.position % 8));
        self.position += 1;
        Some(bit != 0)
    }

    fn take_gamma(&mut self) -> Option<u64> {
        let mut zeros = 0;
        while !self.take_bit()? {
            zeros += 1;
        }
        (0..zeros).try_fold(1u64, |number, _| {
            Some(number.checked_mul(2)? | u64::from(self.take_bit()?))
        })
    }

    fn only_padding_is_left(&self) -> bool {
        match self.bytes[self.position / 8..] {
            [] => true,
            [last] => !self.position.is_multiple_of(8) && last << (self.position % 8) == 0,
            _ => false,
        }
    }
}
