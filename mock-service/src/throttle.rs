//! Each group's rate of calls. Pure: the time is passed in.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

/// When each group's calls of the last second were let through.
#[derive(Debug, Default)]
pub(crate) struct Throttle(HashMap<String, VecDeque<Instant>>);

impl Throttle {
    /// A call that is refused takes nothing from the group's allowance.
    pub(crate) fn admits(&mut self, group: &str, calls_per_second: u32, now: Instant) -> bool {
        self.0.retain(|_, times| {
            times.drain(..times.partition_point(|&time| now - time >= Duration::from_secs(1)));
            !times.is_empty()
        });
        let times = self.0.entry(group.to_owned()).or_default();
        let has_room = times.len() < calls_per_second as usize;
        times.extend(has_room.then_some(now));
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_gets_its_rate_in_any_second_however_often_it_is_refused() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let mut admits = |group, ms| throttle.admits(group, 2, start + Duration::from_millis(ms));
        let admitted: Vec<u64> = (0..25)
            .map(|n| n * 100)
            .filter(|&ms| admits("a", ms))
            .collect();
        assert_eq!(admitted, [0, 100, 1000, 1100, 2000, 2100]);
        assert!(admits("b", 2400));
    }
}
