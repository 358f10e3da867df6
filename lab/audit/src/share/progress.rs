//! How far a share group has got. Pure.
//!
//! The start offset that Kafka 4.2 stores and reports is the one from before the last
//! acknowledgement, so it never reaches the end. The lag is exact, and makes up for that.

use std::collections::BTreeMap;

use cluster::Commits;

/// Where a share group stands in each partition that it has begun.
#[derive(Debug, Default)]
pub(crate) struct ShareOffsets {
    /// All before it was accepted, rejected or dropped at the delivery limit.
    pub(crate) starts: Commits,
    /// The records from there on that are none of these.
    pub(crate) lags: BTreeMap<i32, i64>,
}

/// For each partition: the start offset that was last reported, and the true one as far as known.
#[derive(Debug, Default)]
pub(super) struct Progress(BTreeMap<i32, (i64, i64)>);

impl Progress {
    /// Returns the start offsets. `ends` were asked for before `reported`.
    pub(super) fn advance(
        &mut self,
        reported: &ShareOffsets,
        ends: &BTreeMap<i32, i64>,
    ) -> Commits {
        let earlier = std::mem::take(&mut self.0);
        for (partition, &start) in &reported.starts {
            let end = ends.get(partition).copied().unwrap_or(start);
            let known = match earlier.get(partition) {
                _ if reported.lags.get(partition) == Some(&0) => end,
                // Else it was reset, or the topic was recreated.
                Some(&(last_start, known)) if last_start <= start && known <= end => known,
                _ => start,
            };
            self.0.insert(*partition, (start, known.max(start)));
        }
        Commits::from_iter(self.0.iter().map(|(&partition, it)| (partition, it.1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lag_of_zero_moves_the_start_to_the_end_until_a_reset() {
        let mut progress = Progress::default();
        let samples = [(0, 5, 5), (3, 0, 5), (3, 2, 7), (6, 1, 7), (0, 7, 7)];
        let starts = samples.map(|(start, lag, end)| {
            let (starts, lags) = ([(0, start)].into(), [(0, lag)].into());
            progress.advance(&ShareOffsets { starts, lags }, &[(0, end)].into())[&0]
        });
        assert_eq!(starts, [0, 5, 5, 6, 0]);
    }
}
