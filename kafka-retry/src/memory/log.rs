//! One partition of the Kafka in memory.

use crate::block::{Records, RecordsBuilder};
use crate::engine::Commit;
use crate::record::Record;

#[derive(Default)]
pub(crate) struct Log {
    /// Ascending by offset.
    pub(crate) records: Vec<Record>,
    pub(crate) start: i64,
    /// Beyond the last record if a gap follows it.
    pub(crate) end: i64,
    pub(crate) commit: Option<Commit>,
    pub(crate) refuses_commits: bool,
}

impl Log {
    pub(crate) fn from(&self, offset: i64) -> &[Record] {
        &self.records[self.records.partition_point(|it| it.offset() < offset)..]
    }

    /// Fetches about so many bytes, and moves `position` past them and any gap at the end.
    pub(super) fn fetch(&self, position: &mut i64, bytes: usize) -> Vec<Records> {
        if !(self.start..=self.end).contains(position) {
            *position = self.start;
        }
        let (mut blocks, mut builder, mut size) = (Vec::new(), RecordsBuilder::default(), 0);
        let mut records = self.from(*position).iter().peekable();
        while let Some(record) = records.next_if(|_| size < bytes) {
            builder.push(record.fetched(), record.raw_headers());
            // A record takes room on the wire even if it is empty.
            size += record.entry().size as usize + 1;
            *position = record.offset() + 1;
            let next = records.peek().filter(|_| size < bytes);
            if next.is_none_or(|next| !builder.has_room_for(next.entry().size as usize)) {
                blocks.push(builder.seal());
            }
        }
        if records.peek().is_none() {
            *position = self.end;
        }
        blocks
    }
}
