//! What the service has been sent, beyond what the ledger knows.

use std::collections::{BTreeMap, BTreeSet};

use mock_service::api::RecordId;

/// A route, and a hash of the URL and the body that tells one record's requests apart.
pub(super) type Variant = (String, u64);

#[derive(Debug, Clone, Default)]
pub struct Requests {
    pub connections: u64,
    /// The routes of requests that delivered no record, with their counts.
    pub without_record: BTreeMap<String, u64>,
    /// Whether one of those had an id, and `--delivery` or `--stub` set it aside.
    pub has_set_aside: bool,
    pub last_idempotency_key: Option<String>,
    /// Why a request's body could not be searched.
    pub unreadable: Option<String>,
    /// How often each of a record's requests was accepted.
    pub accepted: BTreeMap<RecordId, BTreeMap<Variant, u64>>,
    /// The routes on which a record has failed alone. A batch may be retried in another way.
    pub(super) failed: BTreeMap<RecordId, BTreeSet<String>>,
}

impl Requests {
    /// The routes, if most records are in several requests: a look-up and a write, or one for each item.
    pub fn rival_routes(&self) -> BTreeSet<&str> {
        let several = Vec::from_iter(self.accepted.values().filter(|all| all.len() > 1));
        let is_usual = 2 * several.len() > self.accepted.len();
        let variants = several.into_iter().flat_map(BTreeMap::keys);
        variants
            .filter(|_| is_usual)
            .map(|(route, _)| route.as_str())
            .collect()
    }

    /// The routes of records that failed on one and were accepted only on another, as by an alert.
    pub fn detours(&self) -> BTreeSet<&str> {
        let mut routes = BTreeSet::new();
        for (record, failed) in &self.failed {
            let accepted = self
                .accepted
                .get(record)
                .into_iter()
                .flat_map(BTreeMap::keys);
            let accepted = BTreeSet::from_iter(accepted.map(|(route, _)| route.as_str()));
            if !accepted.is_empty() && failed.iter().any(|it| !accepted.contains(it.as_str())) {
                routes.extend(failed.iter().map(String::as_str).chain(accepted));
            }
        }
        routes
    }

    /// Whether records were accepted, and all by a method that changes nothing.
    pub fn only_reads(&self) -> bool {
        let mut variants = self.accepted.values().flat_map(BTreeMap::keys);
        let reads = |(route, _): &Variant| route.starts_with("GET ") || route.starts_with("HEAD ");
        !self.accepted.is_empty() && variants.all(reads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepted(variants: &[(&str, u64)]) -> Requests {
        let variants = variants
            .iter()
            .map(|&(route, hash)| ((route.to_owned(), hash), 1));
        Requests {
            accepted: [(RecordId::new(0, 0), variants.collect())].into(),
            ..Requests::default()
        }
    }

    #[test]
    fn a_success_that_may_hide_a_failure_is_noticed() {
        assert!(accepted(&[("POST /items", 1)]).rival_routes().is_empty());
        let items = accepted(&[("POST /items", 1), ("POST /items", 2)]);
        assert_eq!(items.rival_routes(), ["POST /items"].into());
        assert!(accepted(&[("GET /charges/*", 1)]).only_reads() && !items.only_reads());
        for (route, detours) in [("POST /charges", 0), ("POST /alerts", 2)] {
            let mut requests = accepted(&[(route, 1)]);
            requests.failed = [(RecordId::new(0, 0), ["POST /charges".to_owned()].into())].into();
            assert_eq!(requests.detours().len(), detours);
        }
    }
}
