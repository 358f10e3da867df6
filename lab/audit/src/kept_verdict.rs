//! A verdict that is kept up to date by judging only the partitions whose evidence has changed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use mock_service::api::{Dropped, Entries};

use crate::verdict::judge_part;
use crate::witness::Calling;
use crate::{DeadLetters, Evidence, LedgerCopy, PartitionLag, Record, Records, Verdict};

/// A copy of [`Records`] in which a partition gets a new [`Arc`] only when it has changed.
pub type SharedRecords = BTreeMap<i32, Arc<VecDeque<Record>>>;

/// For a group whose whole history is not known: see [`Evidence::whole_history`].
#[derive(Debug, Clone, Default)]
pub struct KeptVerdict {
    partitions: BTreeMap<i32, Judged>,
    dead_letters: Arc<DeadLetters>,
    /// The ledger's start, its downtimes, and whether the group's calls do without it.
    uptime: (i64, Vec<(i64, i64)>, bool),
    /// These two only tell lost from unknown.
    calling: Calling,
    dropped: Dropped,
}

/// One partition's verdict, and the evidence that it rests on.
#[derive(Debug, Clone)]
struct Judged {
    lag: PartitionLag,
    records: Option<Arc<VecDeque<Record>>>,
    entries: Option<Entries>,
    calling: Calling,
    verdict: Arc<Verdict>,
}

fn is_same<T>(old: &Option<Arc<T>>, new: Option<&Arc<T>>) -> bool {
    old.as_ref().map(Arc::as_ptr) == new.map(Arc::as_ptr)
}

impl KeptVerdict {
    pub fn partition(&self, partition: i32) -> Option<&Verdict> {
        Some(&self.partitions.get(&partition)?.verdict)
    }

    pub fn all(&self) -> impl Iterator<Item = &Verdict> {
        self.partitions.values().map(|judged| &*judged.verdict)
    }

    /// Returns how many times it had to judge a partition. `dead_letters` count as changed when
    /// they are another [`Arc`].
    pub fn update(
        &mut self,
        partitions: &[PartitionLag],
        (records, shared): (&Records, &SharedRecords),
        dead_letters: &Arc<DeadLetters>,
        ledger: &LedgerCopy,
    ) -> usize {
        let facts = &ledger.facts;
        let uptime = (
            facts.started_at_ms,
            facts.downtimes_ms.clone(),
            facts.simulated,
        );
        if uptime != self.uptime
            || !Arc::ptr_eq(dead_letters, &self.dead_letters)
            || partitions.len() < self.partitions.len()
        {
            self.partitions.clear();
            (self.uptime, self.dead_letters) = (uptime, Arc::clone(dead_letters));
        }
        let mut count = 0;
        let mut judge = |lag: PartitionLag, all: &Calling| {
            count += 1;
            let evidence = Evidence {
                partitions: &[lag],
                records,
                dead_letters,
                ledger,
                whole_history: false,
            };
            let (verdict, calling) = judge_part(&evidence, Some(all));
            Judged {
                lag,
                records: shared.get(&lag.partition).cloned(),
                entries: ledger.records.partition(lag.partition).cloned(),
                calling,
                verdict: Arc::new(verdict),
            }
        };
        for &lag in partitions {
            let id = lag.partition;
            if !self.partitions.get(&id).is_some_and(|judged| {
                judged.lag == lag
                    && is_same(&judged.records, shared.get(&id))
                    && is_same(&judged.entries, ledger.records.partition(id))
            }) {
                self.partitions.insert(id, judge(lag, &self.calling));
            }
        }

        let parts = self.partitions.values().map(|judged| &judged.calling);
        let calling = parts.fold(Calling::default(), Calling::merged);
        if calling != self.calling || facts.dropped != self.dropped {
            (self.calling, self.dropped) = (calling, facts.dropped.clone());
            for judged in self.partitions.values_mut() {
                if !(judged.verdict.lost.is_empty() && judged.verdict.unknown.is_empty()) {
                    *judged = judge(judged.lag, &self.calling);
                }
            }
        }
        count
    }
}
