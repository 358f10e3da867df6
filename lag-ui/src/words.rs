//! Numbers, times and statuses in plain words.

use crate::snapshot::Group;
use crate::status::Status;

/// `1,234,567`.
pub(crate) fn number(value: impl ToString) -> String {
    let mut text = value.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// `1 record`, `2 records`.
pub(crate) fn counted(count: impl ToString, noun: &str) -> String {
    let count = number(count);
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub(crate) fn duration(millis: i64) -> String {
    match (millis.max(0) + 500) / 1000 {
        seconds @ ..100 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..172_800 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// One sentence on why a group has its status. `stuck` has each stuck partition and its wait.
pub(crate) fn reason(group: &Group, stuck: &[(i32, i64)], eviction_loop_ms: Option<i64>) -> String {
    if let Some(stay_ms) = eviction_loop_ms {
        return format!(
            "Each member is thrown out after about {} without a commit, and the next one starts on the same record.",
            duration(stay_ms)
        );
    }
    let lost = group.verdict.map_or(0, |counts| counts.lost);
    match group.status {
        Status::CaughtUp if lost > 0 => format!(
            "The lag looks healthy, but the commit has passed {} that the service never accepted.",
            counted(lost, "record")
        ),
        Status::CaughtUp => "It commits records about as fast as they are written.".to_owned(),
        Status::CatchingUp => {
            "It is behind, but commits records faster than they are written.".to_owned()
        }
        Status::FallingBehind => {
            "It is behind, and is not gaining on the records being written.".to_owned()
        }
        Status::Stuck => {
            let (first, wait_ms) = stuck
                .iter()
                .copied()
                .min_by_key(|&(_, wait_ms)| wait_ms)
                .unwrap_or_default();
            match stuck.len() {
                1 => format!(
                    "Partition {first} has records waiting, and its commit has not moved for {}.",
                    duration(wait_ms)
                ),
                count => format!(
                    "{count} partitions have records waiting, and their commits have not moved for {}.",
                    duration(wait_ms)
                ),
            }
        }
        Status::Stopped => "The group has no members, so nothing reads its partitions.".to_owned(),
        Status::NeverCommitted if group.evictions > Some(0) => {
            "A member has left without one commit, so the next starts on the same records."
                .to_owned()
        }
        Status::NeverCommitted => {
            "It has not committed one offset, so its lag counts from the start of the log."
                .to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_times_read_easily() {
        assert_eq!(
            [0, 999, 1000, 123_456, 1_234_567].map(number),
            ["0", "999", "1,000", "123,456", "1,234,567"]
        );
        assert_eq!(
            [-5, 59_600, 125_000, 7_260_000, 300_000_000].map(duration),
            ["0 s", "60 s", "2m 05s", "2h 01m", "3 days"]
        );
    }
}
