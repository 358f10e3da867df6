//! Calls that wait until they are released, which makes a race repeatable.

use tokio::sync::oneshot;

use crate::api::{HeldCall, Hold};
use crate::limits::{MAX_HOLDS, OverLimit, check_list};

#[derive(Debug, Default)]
pub(crate) struct Holds {
    /// Each with its group; `None` is all groups.
    rules: Vec<(Option<String>, Hold)>,
    /// Dropping a sender releases its call. A closed one is a caller that has hung up.
    waiting: Vec<(HeldCall, oneshot::Sender<()>)>,
}

impl Holds {
    pub(crate) fn add(&mut self, group: Option<String>, hold: Hold) -> Result<(), OverLimit> {
        check_list(&hold.records)?;
        check_list(&hold.partitions)?;
        self.rules.retain(|(_, hold)| hold.calls != Some(0));
        if self.rules.len() >= MAX_HOLDS {
            return Err(OverLimit::Holds);
        }
        self.rules.push((group, hold));
        Ok(())
    }

    /// If a rule matches the call, what it must wait for.
    pub(crate) fn catch(&mut self, call: HeldCall) -> Option<oneshot::Receiver<()>> {
        let (_, hold) = self.rules.iter_mut().find(|(group, hold)| {
            let any_record = hold.partitions.is_empty() && hold.records.is_empty();
            let named = call.record.is_some_and(|id| {
                hold.partitions.contains(&id.partition) || hold.records.contains(&id)
            });
            hold.calls != Some(0)
                && group.as_ref().is_none_or(|name| *name == call.group)
                && (any_record || named)
        })?;
        hold.calls = hold.calls.map(|left| left - 1);
        let (release, released) = oneshot::channel();
        self.waiting.retain(|(_, release)| !release.is_closed());
        self.waiting.push((call, release));
        Some(released)
    }

    pub(crate) fn release(&mut self, group: Option<&str>) {
        self.rules
            .retain(|(name, _)| group.is_some() && name.as_deref() != group);
        self.waiting
            .retain(|(call, _)| group.is_some_and(|name| name != call.group));
    }

    pub(crate) fn held(&self) -> Vec<HeldCall> {
        let still_waiting = self
            .waiting
            .iter()
            .filter(|(_, release)| !release.is_closed());
        still_waiting.map(|(call, _)| call.clone()).collect()
    }
}
