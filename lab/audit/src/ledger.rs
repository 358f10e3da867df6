//! A copy of one group's part of the ledger, kept up to date by asking only for changes.

use mock_service::api::{CallTable, LedgerPage, LedgerQuery, MockClient, MockError};

#[derive(Debug, Clone, Default)]
pub struct LedgerCopy {
    /// The latest page, without its records.
    pub facts: LedgerPage,
    pub records: CallTable,
    version: u64,
}

impl LedgerCopy {
    pub async fn refresh(
        &mut self,
        mock: &MockClient,
        group: &str,
        topic: &str,
    ) -> Result<(), MockError> {
        while self.read_page(mock, group, topic).await? {}
        Ok(())
    }

    /// One step of [`Self::refresh`]. Returns whether there is more to ask for.
    pub async fn read_page(
        &mut self,
        mock: &MockClient,
        group: &str,
        topic: &str,
    ) -> Result<bool, MockError> {
        let query = LedgerQuery {
            group: group.to_owned(),
            topic: topic.to_owned(),
            after: self.version,
        };
        Ok(self.apply(mock.ledger_page(&query).await?))
    }

    fn apply(&mut self, mut page: LedgerPage) -> bool {
        if page.run != self.facts.run && self.version > 0 {
            *self = Self::default();
            return true;
        }
        for entry in std::mem::take(&mut page.records) {
            self.version = entry.version;
            self.records.insert(entry);
        }
        if page.dropped.version > self.facts.dropped.version {
            self.records.remove_until(page.dropped.version);
        }
        self.facts = page;
        self.facts.more
    }
}
