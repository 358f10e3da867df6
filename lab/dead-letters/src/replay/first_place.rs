//! Where and when a replayed record was first written. It carries that in headers, as decimal text.

use cluster::Header;

const TOPIC: &str = "replay-first-topic";
const PARTITION: &str = "replay-first-partition";
const OFFSET: &str = "replay-first-offset";
const TIMESTAMP: &str = "replay-first-timestamp";

/// In the partition that the record is in.
#[derive(Clone, Copy)]
pub(crate) struct FirstPlace {
    pub(crate) offset: i64,
    pub(crate) timestamp_ms: Option<i64>,
}

impl FirstPlace {
    /// For the record that is at `self`. Headers that name another partition or a later offset are
    /// not about it: a service has copied them to what it writes.
    pub(crate) fn or_as_told(self, topic: &str, partition: i32, headers: &[Header<'_>]) -> Self {
        let text = |name: &str| {
            let (_, value) = headers.iter().rfind(|it| it.0 == name.as_bytes())?;
            str::from_utf8((*value)?).ok()
        };
        let number = |name| text(name)?.parse::<i64>().ok();
        let is_here = text(TOPIC) == Some(topic) && number(PARTITION) == Some(partition.into());
        match number(OFFSET) {
            Some(offset) if is_here && (0..self.offset).contains(&offset) => Self {
                offset,
                timestamp_ms: number(TIMESTAMP),
            },
            _ => self,
        }
    }

    pub(crate) fn headers(self, topic: &str, partition: i32) -> Vec<(&'static str, String)> {
        let mut headers = vec![
            (TOPIC, topic.to_owned()),
            (PARTITION, partition.to_string()),
            (OFFSET, self.offset.to_string()),
        ];
        headers.extend(self.timestamp_ms.map(|it| (TIMESTAMP, it.to_string())));
        headers
    }

    pub(crate) fn has_header(name: &[u8]) -> bool {
        [TOPIC, PARTITION, OFFSET, TIMESTAMP]
            .iter()
            .any(|it| it.as_bytes() == name)
    }
}
