//! The faults in force, for all groups and for single ones. Pure: the time is passed in.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::api::{FaultChange, FaultState, Faults, HeldCall, RecordId};
use crate::limits::{MAX_GROUPS, MAX_LISTED_RECORDS, OverLimit, check_list};

/// How many of the latest changes the service tells.
const CHANGES_KEPT: usize = 100;

/// The faults of all groups, or what differs for one.
#[derive(Debug, Default)]
struct Scope {
    faults: Faults,
    outage_ends: Option<Instant>,
}

impl Scope {
    fn apply(&mut self, change: &Faults, now: Instant) {
        self.faults = change.or(&self.faults);
        if let Some(millis) = change.outage_ms {
            self.outage_ends = Some(now + Duration::from_millis(millis));
        }
    }

    fn at(&self, now: Instant) -> Faults {
        let left = self
            .outage_ends
            .map(|end| end.saturating_duration_since(now).as_millis() as u64);
        Faults {
            outage_ms: self.faults.outage_ms.and(left),
            ..self.faults.clone()
        }
    }

    fn poison_if_asked(&mut self, record: RecordId) {
        if let Some(left @ 1..) = &mut self.faults.poison_next {
            *left -= 1;
            let poison = self.faults.poison.get_or_insert_default();
            poison.push(record);
            poison.drain(..poison.len().saturating_sub(MAX_LISTED_RECORDS));
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct FaultBoard {
    initial: Faults,
    /// What differs for single groups at the start, and again after a reset.
    initial_groups: BTreeMap<String, Faults>,
    all: Scope,
    groups: BTreeMap<String, Scope>,
    changes: VecDeque<FaultChange>,
}

impl FaultBoard {
    pub(crate) fn new(initial: Faults, initial_groups: BTreeMap<String, Faults>) -> Self {
        let mut board = Self {
            initial,
            initial_groups,
            ..Self::default()
        };
        board.reset(None);
        board
    }

    fn reset(&mut self, group: Option<&str>) {
        let is_reset = |name: &String| group.is_none_or(|group| group == name);
        self.groups.retain(|name, _| !is_reset(name));
        for (name, faults) in self
            .initial_groups
            .iter()
            .filter(|(name, _)| is_reset(name))
        {
            self.groups.entry(name.clone()).or_default().faults = faults.clone();
        }
        if group.is_none() {
            (self.all.faults, self.all.outage_ends) = (self.initial.clone(), None);
        }
    }

    /// A change for all groups also replaces what single groups had for the same faults.
    pub(crate) fn change(&mut self, change: FaultChange, now: Instant) -> Result<(), OverLimit> {
        if let Some(faults) = &change.faults {
            check_list(faults.poison.iter().flatten())?;
            check_list(faults.failing.iter().flatten())?;
            check_list(faults.failing_keys.iter().flatten())?;
        }
        match (&change.group, &change.faults) {
            (Some(group), Some(faults)) => {
                if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(group) {
                    return Err(OverLimit::GroupFaults);
                }
                self.groups
                    .entry(group.clone())
                    .or_default()
                    .apply(faults, now);
            }
            (None, Some(faults)) => {
                self.all.apply(faults, now);
                self.groups.retain(|_, scope| {
                    scope.faults = scope.faults.without(faults);
                    scope.faults != Faults::default()
                });
            }
            (group, None) => self.reset(group.as_deref()),
        }
        if self.changes.len() == CHANGES_KEPT {
            self.changes.pop_front();
        }
        self.changes.push_back(change);
        Ok(())
    }

    /// Serves `poison_next` at a group's first call for a record. For all groups, the record must
    /// be new to all: a group that lags would otherwise pick one that the others are past.
    pub(crate) fn first_call(
        &mut self,
        group: &str,
        record: RecordId,
        new_to_all: impl FnOnce() -> bool,
    ) {
        if let Some(scope) = self.groups.get_mut(group) {
            scope.poison_if_asked(record);
        }
        if self.all.faults.poison_next > Some(0) && new_to_all() {
            self.all.poison_if_asked(record);
        }
    }

    pub(crate) fn of(&self, group: &str, now: Instant) -> Faults {
        match self.groups.get(group) {
            Some(own) => own.at(now).over(&self.all.at(now)),
            None => self.all.at(now),
        }
    }

    pub(crate) fn state(
        &self,
        held: Vec<HeldCall>,
        started_at_ms: i64,
        now: Instant,
    ) -> FaultState {
        let groups = self.groups.iter();
        FaultState {
            all: self.all.at(now),
            groups: groups
                .map(|(name, own)| (name.clone(), own.at(now)))
                .collect(),
            held,
            changes: self.changes.iter().cloned().collect(),
            started_at_ms,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(board: &mut FaultBoard, group: Option<&str>, json: &str, now: Instant) {
        let change = FaultChange {
            at_ms: 0,
            group: group.map(str::to_owned),
            faults: serde_json::from_str(json).unwrap(),
        };
        board.change(change, now).unwrap();
    }

    #[test]
    fn a_groups_faults_last_until_the_same_fault_is_set_for_all() {
        let now = Instant::now();
        let mut board = FaultBoard::new(
            Faults {
                latency_ms: Some(20),
                ..Faults::default()
            },
            BTreeMap::new(),
        );
        let latencies =
            |board: &FaultBoard| ["a", "b"].map(|group| board.of(group, now).latency_ms.unwrap());
        change(&mut board, Some("a"), r#"{"latency_ms": 5}"#, now);
        change(&mut board, None, r#"{"percent_of_error": 5}"#, now);
        assert_eq!(latencies(&board), [5, 20]);
        change(&mut board, None, r#"{"latency_ms": 9}"#, now);
        assert_eq!(latencies(&board), [9, 9]);
        change(&mut board, None, "null", now);
        assert_eq!(latencies(&board), [20, 20]);
    }

    #[test]
    fn an_outage_counts_down_through_other_changes() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut board = FaultBoard::new(Faults::default(), BTreeMap::new());
        change(&mut board, None, r#"{"outage_ms": 5000}"#, start);
        change(&mut board, None, r#"{"latency_ms": 1}"#, after(1));
        assert_eq!(board.of("a", after(2)).outage_ms, Some(3000));
        assert_eq!(board.of("a", after(6)).outage_ms, Some(0));
    }

    #[test]
    fn the_next_record_is_one_that_no_group_has_called_for() {
        let now = Instant::now();
        let mut board = FaultBoard::new(Faults::default(), BTreeMap::new());
        change(&mut board, None, r#"{"poison_next": 1}"#, now);
        board.first_call("slow", RecordId::new(0, 1), || false);
        board.first_call("fast", RecordId::new(0, 8), || true);
        board.first_call("fast", RecordId::new(0, 9), || true);
        assert_eq!(
            board.of("slow", now).poison,
            Some(vec![RecordId::new(0, 8)])
        );
    }
}
