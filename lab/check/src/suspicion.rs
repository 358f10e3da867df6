//! A finding before it is put into words.

use std::collections::BTreeSet;

use mock_service::api::RecordId;

pub(crate) const NOT_WIRED: &str = "not-wired";
pub(crate) const NOT_EXERCISED: &str = "not-exercised";

pub(crate) struct Suspicion {
    /// Its key in `causes.toml`.
    pub(crate) cause: &'static str,
    pub(crate) records: Option<BTreeSet<RecordId>>,
    pub(crate) evidence: String,
}

impl Suspicion {
    pub(crate) fn new(cause: &'static str) -> Self {
        let (records, evidence) = (None, String::new());
        Self {
            cause,
            records,
            evidence,
        }
    }

    /// It is no finding if there are none.
    pub(crate) fn of(self, records: BTreeSet<RecordId>) -> Self {
        let records = Some(records);
        Self { records, ..self }
    }

    pub(crate) fn with(self, evidence: impl Into<String>) -> Self {
        let evidence = evidence.into();
        Self { evidence, ..self }
    }
}
