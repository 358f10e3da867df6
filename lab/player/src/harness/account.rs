//! Completes the audit's verdict with what only a check knows: the other sinks, the program's own
//! topics, and the records that it may skip. Pure.

use std::collections::{BTreeMap, BTreeSet};

use audit::{Audit, Commits, Verdict};
use mock_service::api::RecordId;

use super::copies::{Copied, Role};
use super::feed::Written;
use super::requests::Requests;
use crate::scenario::Odd;

pub(super) enum Deliveries<'a> {
    /// As the ledger says.
    Calls,
    OutputTopic,
    /// The id of each stored row.
    Stored(&'a [u64]),
}

/// Each commit was read before the deliveries and the copies, so what it has passed is in those.
pub(super) struct Evidence<'a> {
    pub(super) audit: &'a Audit,
    pub(super) records: &'a BTreeMap<u64, Written>,
    pub(super) deliveries: Deliveries<'a>,
    pub(super) requests: &'a Requests,
    pub(super) copies: &'a [Copied],
    pub(super) topic: &'a str,
    /// Of the retry topics that no other trial reads: the slowest group's.
    pub(super) retry_commits: &'a BTreeMap<String, Commits>,
    pub(super) is_new_group: bool,
    /// Only a program that was told `earliest` has lost the backlog that it skips.
    pub(super) may_start_at_latest: bool,
    pub(super) has_id_in_key: bool,
}

/// Why records are where the verdict has them. A text is a topic's name.
#[derive(Debug, Clone, Default)]
pub struct Account {
    /// Pending in a retry topic.
    pub waiting: BTreeMap<RecordId, String>,
    /// Lost from a retry topic.
    pub retried: BTreeMap<RecordId, String>,
    /// Unknown, for being in a topic whose purpose is not known.
    pub elsewhere: BTreeMap<RecordId, String>,
    /// What a new group passed over at its start.
    pub backlog: BTreeSet<RecordId>,
    pub odd: BTreeMap<RecordId, Odd>,
    /// Odd records that the commit has passed with no trace, which is no loss.
    pub skipped: BTreeSet<RecordId>,
}

pub(super) fn settle(evidence: &Evidence<'_>) -> (Verdict, Account) {
    let (mut verdict, mut account) = (deliveries(evidence), Account::default());
    let mut copies = BTreeMap::<u64, Vec<&Copied>>::new();
    for copy in evidence.copies {
        copies.entry(copy.id).or_default().push(copy);
    }
    let partitions = &evidence.audit.partitions;
    let own_commits = Commits::from_iter(
        (partitions.iter()).filter_map(|it| Some((it.partition, it.committed?))),
    );
    let is_passed = |topic: &str, place: RecordId| {
        let commits = (topic == evidence.topic).then_some(&own_commits);
        let commit = (commits.or(evidence.retry_commits.get(topic)))
            .and_then(|commits| commits.get(&place.partition));
        commit > Some(&place.offset)
    };
    for (id, record) in evidence.records {
        let Some(place) = record.place else { continue };
        verdict.records += 1;
        account.odd.extend(record.odd.map(|odd| (place, odd)));
        let copies = copies.remove(id).unwrap_or_default();
        let is_original = |it: &Copied| it.topic == evidence.topic && it.place == place;
        let copies_in =
            |role| (copies.iter()).filter(move |it| it.role == role && !is_original(it));
        if copies_in(Role::DeadLetters).next().is_some() {
            verdict.dead_lettered.insert(place);
            continue;
        } else if verdict.delivered.contains(&place) {
            continue;
        }
        let is_gone = (partitions.iter())
            .any(|it| it.partition == place.partition && it.start > place.offset);
        let audited = &evidence.audit.verdict;
        // Without its key, a record's id may never have been sent.
        let may_skip =
            (record.odd).is_some_and(|odd| odd != Odd::NullKey || evidence.has_id_in_key);
        if let Some(copy) = copies_in(Role::Retries).find(|it| !is_passed(&it.topic, it.place)) {
            verdict.pending.insert(place);
            account.waiting.insert(place, copy.topic.clone());
        } else if !is_passed(evidence.topic, place) || audited.pending.contains(&place) {
            verdict.pending.insert(place);
        } else if let Some(copy) = copies_in(Role::Unknown).next() {
            verdict.unknown.insert(place);
            account.elsewhere.insert(place, copy.topic.clone());
        } else if may_skip {
            account.skipped.insert(place);
        } else if is_gone
            || audited.unknown.contains(&place)
            || evidence.requests.unreadable.is_some()
        {
            verdict.unknown.insert(place);
        } else {
            verdict.lost.insert(place);
            let last = copies_in(Role::Retries).next_back();
            account
                .retried
                .extend(last.map(|it| (place, it.topic.clone())));
        }
    }
    let is_lost = |place: &RecordId| verdict.lost.contains(place);
    let from_start = |partition| (0..).map(move |offset| RecordId::new(partition, offset));
    let starts =
        (partitions.iter()).map(|it| Vec::from_iter(from_start(it.partition).take_while(is_lost)));
    let starts = Vec::from_iter(starts);
    if evidence.is_new_group && starts.iter().all(|lost| !lost.is_empty()) {
        account.backlog = starts.into_iter().flatten().collect();
        if evidence.may_start_at_latest {
            verdict.lost = &verdict.lost - &account.backlog;
        }
    }
    (verdict, account)
}

/// A verdict with only what was delivered, twice, or out of order.
fn deliveries(evidence: &Evidence<'_>) -> Verdict {
    let (mut verdict, audited) = (Verdict::default(), &evidence.audit.verdict);
    // Each with its partition of the output topic, within which there is an order.
    let arrivals: Vec<(u64, Option<i32>)> = match evidence.deliveries {
        Deliveries::Stored(ids) => ids.iter().map(|&id| (id, None)).collect(),
        Deliveries::OutputTopic => {
            let output = evidence.copies.iter().filter(|it| it.role == Role::Output);
            output.map(|it| (it.id, Some(it.place.partition))).collect()
        }
        Deliveries::Calls => {
            let places = BTreeSet::from_iter(evidence.records.values().filter_map(|it| it.place));
            verdict.delivered = &audited.delivered & &places;
            verdict.duplicated = &audited.duplicated & &places;
            verdict.reordered = &audited.reordered & &places;
            if !evidence.requests.rival_routes().is_empty() {
                let accepted = &evidence.requests.accepted;
                let everywhere = |routes: &BTreeMap<_, u64>| routes.values().all(|&it| it > 1);
                (verdict.duplicated).retain(|place| accepted.get(place).is_some_and(everywhere));
            }
            return verdict;
        }
    };
    let mut latest = BTreeMap::new();
    for (id, output) in arrivals {
        let Some(Written {
            place: Some(place),
            key,
            ..
        }) = evidence.records.get(&id)
        else {
            continue;
        };
        if !verdict.delivered.insert(*place) {
            verdict.duplicated.insert(*place);
        } else if output.is_some() && key.is_some() {
            let latest = latest
                .entry((output, place.partition, key))
                .or_insert(place);
            verdict.reordered.extend((place < *latest).then_some(place));
            *latest = place.max(*latest);
        }
    }
    verdict
}

#[cfg(test)]
mod tests {
    use audit::{Fate, Span, lags};

    use super::*;

    const PLACE: RecordId = RecordId {
        partition: 0,
        offset: 0,
    };

    /// The fate of one record that the commit has passed, and that no call delivered.
    fn fate(copies: &[(&str, Role, i64)], retry_commit: Option<i64>) -> Fate {
        let audit = Audit {
            partitions: lags(&[(0, Span { start: 0, end: 2 })].into(), &[(0, 1)].into()),
            ..Audit::default()
        };
        let written = Written {
            place: Some(PLACE),
            key: None,
            odd: None,
        };
        let copies = [&[("t", Role::Retries, 0)], copies].concat();
        let copies = copies.iter().map(|&(topic, role, offset)| Copied {
            id: 7,
            topic: topic.to_owned(),
            role,
            place: RecordId::new(0, offset),
        });
        let commits = retry_commit.map(|commit| ("retry".to_owned(), [(0, commit)].into()));
        let (verdict, _) = settle(&Evidence {
            audit: &audit,
            records: &[(7, written)].into(),
            deliveries: Deliveries::OutputTopic,
            requests: &Requests::default(),
            copies: &Vec::from_iter(copies),
            topic: "t",
            retry_commits: &commits.into_iter().collect(),
            is_new_group: false,
            may_start_at_latest: true,
            has_id_in_key: false,
        });
        verdict.fate(PLACE)
    }

    #[test]
    fn a_record_is_lost_only_when_every_copy_has_been_passed() {
        let retry = |offset| ("retry", Role::Retries, offset);
        assert_eq!(fate(&[], None), Fate::Lost);
        assert_eq!(fate(&[retry(3)], None), Fate::Pending);
        assert_eq!(fate(&[retry(3)], Some(3)), Fate::Pending);
        assert_eq!(fate(&[retry(3)], Some(4)), Fate::Lost);
        assert_eq!(fate(&[retry(3), retry(4)], Some(4)), Fate::Pending);
        assert_eq!(fate(&[("t", Role::Retries, 1)], None), Fate::Pending);
    }

    #[test]
    fn a_topics_role_decides_what_a_copy_in_it_means() {
        let output = |offset| ("out", Role::Output, offset);
        assert_eq!(fate(&[output(0)], None), Fate::Delivered);
        assert_eq!(fate(&[output(0), output(1)], None), Fate::Duplicated);
        assert_eq!(
            fate(&[("d", Role::DeadLetters, 0)], None),
            Fate::DeadLettered
        );
        assert_eq!(fate(&[("x", Role::Unknown, 0)], None), Fate::Unknown);
    }
}
