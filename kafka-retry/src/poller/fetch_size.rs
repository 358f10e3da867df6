//! How much one fetch asks for.
//!
//! The client has one fetch in flight for each broker, and unpacks it whole. A small one is slow
//! across a network, and a large one of compressed records takes any amount of memory. So it starts
//! small, and grows while the workers wait for it, as far as the buffer can take it.

use std::time::Duration;

use tokio::time::Instant;

use crate::client::FetchSize;
use crate::engine::PartitionId;
use crate::policy::{Load, QUARTER};

/// The share of the buffer that a fetch may unpack to. With the reader's prefetch it is a quarter.
const MOST_SHARE: f64 = QUARTER * 0.75;
/// After the size had to shrink, it does not grow for so long.
const GROWTH_PAUSE: Duration = Duration::from_secs(10);
/// A size that has not been needed for so long shrinks: the next backlog may be more compressible.
const UNUSED_FOR: Duration = Duration::from_secs(60);

/// What one look at the reader found.
#[derive(Default)]
pub(super) struct Haul {
    /// The buffer's load before its first records went in, if any came.
    pub(super) buffered: Option<Load>,
    pub(super) taken: Load,
    /// The last of that, as far as it is of one partition.
    pub(super) run: Option<(PartitionId, Load)>,
    /// How many records found no room and stayed with the reader.
    pub(super) left: usize,
    /// Whether the reader had none left the last time, so that these have just arrived.
    pub(super) is_fresh: bool,
    /// Whether the broker has more, so that the fetch was a full one.
    pub(super) is_backlog: bool,
    pub(super) has_dropped: bool,
}

pub(super) struct Sizing {
    buffer: Load,
    pub(super) size: FetchSize,
    /// The shares of the buffer that the last two full fetches came to. One alone may be the small
    /// rest of an answer.
    arrivals: [f64; 2],
    /// Whether the workers had finished most of the one before when the last one came.
    is_awaited: bool,
    grows_from: Instant,
    /// When more was last taken at once than a fetch of the least size brings.
    used_at: Instant,
}

impl Sizing {
    pub(super) fn new(buffer: Load, now: Instant) -> Self {
        Self {
            buffer,
            size: FetchSize::least(buffer),
            arrivals: [0.0; 2],
            is_awaited: false,
            grows_from: now,
            used_at: now,
        }
    }

    /// The size in bytes that suits better than the present one, if there is one.
    pub(super) fn review(&mut self, haul: &Haul, now: Instant) -> Option<usize> {
        let least = FetchSize::least(self.buffer).bytes;
        if haul.taken.bytes > least || self.size.bytes <= least {
            self.used_at = now;
        } else if now - self.used_at >= UNUSED_FOR {
            return Some(least);
        }
        let with_rest = 1.0 + haul.left as f64 / haul.taken.records.max(1) as f64;
        let at_hand = haul.taken.share_of(self.buffer) * with_rest;
        // Padding unpacks to too much even at the usual least size.
        let is_huge = self.size.bytes <= least
            && haul.taken.bytes as f64 * with_rest > self.buffer.bytes as f64 * QUARTER;
        if haul.has_dropped || at_hand > 1.0 - QUARTER || is_huge {
            let least = if is_huge { least.div_ceil(4) } else { least };
            self.grows_from = now + GROWTH_PAUSE;
            let most = if is_huge { 0.25 } else { 0.5 };
            let smaller = (self.size.bytes as f64 * (MOST_SHARE / at_hand).min(most)) as usize;
            return (least < self.size.bytes).then_some(smaller.max(least));
        }
        let buffered = haul.buffered.filter(|_| haul.is_fresh)?;
        let [_, last] = self.arrivals;
        self.arrivals = [last, at_hand].map(|it| if haul.is_backlog { it } else { 0.0 });
        if last > 0.0 {
            self.is_awaited = buffered.share_of(self.buffer) < last / 2.0;
        }
        self.is_awaited &= haul.is_backlog;
        self.larger(now).filter(|_| self.is_awaited)
    }

    /// What would unpack to `MOST_SHARE`, if that is worth a new reader.
    ///
    /// It errs on the safe side: an arrival may be several partitions' records, or one batch that
    /// is larger than was asked for.
    pub(super) fn larger(&self, now: Instant) -> Option<usize> {
        let arrival = self.arrivals[0].max(self.arrivals[1]);
        let bytes = (self.size.partition_bytes as f64 * MOST_SHARE / arrival) as usize;
        let bytes = bytes.min(self.buffer.part(MOST_SHARE).bytes);
        let bytes = bytes.min(FetchSize::MOST_BYTES);
        (arrival > 0.0 && bytes >= self.size.bytes * 2 && now >= self.grows_from).then_some(bytes)
    }

    pub(super) fn resize(&mut self, bytes: usize, partitions: usize) {
        self.is_awaited &= bytes > self.size.bytes;
        (self.size, self.arrivals) = (FetchSize::shared_by(bytes, partitions), [0.0; 2]);
    }
}
