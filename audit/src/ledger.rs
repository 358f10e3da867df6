//! A copy of one group's part of the ledger, kept up to date by asking only for changes.

use std::collections::BTreeMap;

use mock_service::api::{LedgerPage, LedgerQuery, MockClient, MockError, RecordCalls, RecordId};

#[derive(Debug, Clone, Default)]
pub struct LedgerCopy {
    /// The latest page, without its records.
    pub facts: LedgerPage,
    pub records: BTreeMap<RecordId, RecordCalls>,
    version: u64,
}

impl LedgerCopy {
    pub async fn refresh(
        &mut self,
        mock: &MockClient,
        group: &str,
        topic: &str,
    ) -> Result<(), MockError> {
        loop {
            let query = LedgerQuery {
                group: group.to_owned(),
                topic: topic.to_owned(),
                after: self.version,
            };
            if !self.apply(mock.ledger_page(&query).await?) {
                return Ok(());
            }
        }
    }

    /// Returns whether there is more to ask for.
    fn apply(&mut self, mut page: LedgerPage) -> bool {
        if page.run != self.facts.run && self.version > 0 {
            *self = Self::default();
            return true;
        }
        for entry in std::mem::take(&mut page.records) {
            self.version = entry.version;
            self.records.insert(entry.record, entry);
        }
        if page.dropped.version > self.facts.dropped.version {
            self.records
                .retain(|_, entry| entry.version > page.dropped.version);
        }
        self.facts = page;
        self.facts.more
    }
}
