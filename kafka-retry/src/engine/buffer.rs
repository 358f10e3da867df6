//! How the buffer is shared among partitions.

use std::ops::{AddAssign, SubAssign};

/// An amount of records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Load {
    pub(crate) records: usize,
    pub(crate) bytes: usize,
}

/// How far below its limit a partition must be to count as having room.
#[derive(Clone, Copy)]
pub(crate) enum Margin {
    None,
    /// Enough to show that the partition is moving.
    Slim,
    /// Enough to be worth the refetch that a pause costs.
    Half,
}

impl Load {
    pub(crate) fn is_exhausted(self) -> bool {
        self.records == 0 || self.bytes == 0
    }

    /// What one of `partitions` may add to `own`, if `self` is the limit and `total` is in use.
    ///
    /// Half of the limit goes to whoever comes first. The other half is reserved in equal shares,
    /// so that partitions that are stuck cannot crowd out one that moves.
    pub(super) fn room(self, own: Load, total: Load, partitions: usize, margin: Margin) -> Load {
        // A partition that holds nothing can always take a record, or it would never move.
        let least = usize::from(own.records == 0);
        let room = |limit: usize, own: usize, total: usize| {
            let padded = |used: usize| match margin {
                Margin::None => used,
                Margin::Slim => used + used / 32,
                Margin::Half => used * 2,
            };
            let common = (limit / 2).saturating_sub(padded(total));
            let reserved = (limit / 2 / partitions).saturating_sub(padded(own));
            common
                .max(reserved)
                .min(limit.saturating_sub(total))
                .max(least)
        };
        Load {
            records: room(self.records, own.records, total.records),
            bytes: room(self.bytes, own.bytes, total.bytes),
        }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        self.records -= other.records;
        self.bytes -= other.bytes;
    }
}
