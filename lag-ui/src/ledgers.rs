//! The sampler's way to the mock service's ledger. One request tells which groups have changed.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use common::Shutdown;
use mock_service::api::{FaultState, GroupCalls, MockError};
use tokio::runtime::Handle;

use crate::calls::{Calls, Failing, LedgerLine};
use crate::mock::Mock;
use crate::tracker::Tracker;

/// A sample copies for no longer than this, so that a large ledger does not hold up the lag.
const BUDGET: Duration = Duration::from_secs(3);

pub(crate) struct Ledgers {
    mock: Mock,
    topic: String,
    runtime: Handle,
    shutdown: Shutdown,
    /// The ledger's run, and the totals of the topic's groups. `None` while the service is away.
    summary: Option<(u32, BTreeMap<String, GroupCalls>)>,
    faults: FaultState,
    dead_letters_version: Option<(i64, i64, bool)>,
    deadline: Instant,
}

impl Ledgers {
    /// Needs a running runtime. The other methods block, and are for a thread outside it.
    pub(crate) fn new(mock: Mock, topic: &str, shutdown: Shutdown) -> Self {
        Self {
            mock,
            topic: topic.to_owned(),
            runtime: Handle::current(),
            shutdown,
            summary: None,
            faults: FaultState::default(),
            dead_letters_version: None,
            deadline: Instant::now(),
        }
    }

    /// The groups that have called for the topic.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &String> {
        self.summary.iter().flat_map(|(_, groups)| groups.keys())
    }

    /// Reads the summary, which must follow the commits, and wakes each group that it has news for.
    pub(crate) fn look(
        &mut self,
        trackers: &mut BTreeMap<String, Tracker>,
        dead_letters_version: Option<(i64, i64, bool)>,
        now_ms: i64,
    ) {
        let state = self.mock.state();
        let summary = (state.error.is_none()).then(|| self.ask(self.mock.client.ledger()));
        let summary = summary.flatten().map(|summary| {
            let lines = (summary.groups.into_iter())
                .filter(|line| line.topic == self.topic && !line.group.is_empty());
            (
                summary.run,
                lines.map(|line| (line.group.clone(), line)).collect(),
            )
        });
        let is_news_for_all = summary.is_some() != self.summary.is_some()
            || dead_letters_version != self.dead_letters_version;
        (self.summary, self.faults) = (summary, state.faults);
        (self.dead_letters_version, self.deadline) =
            (dead_letters_version, Instant::now() + BUDGET);
        for (name, tracker) in trackers {
            let has_calls = |line| tracker.calls.copied != Some(line);
            if is_news_for_all || self.line(name).is_some_and(has_calls) {
                tracker.wake(now_ms);
            }
        }
    }

    /// Returns whether the group's copy now has all that the summary spoke of.
    pub(crate) fn copy(&self, group: &str, calls: &mut Calls) -> bool {
        let Some(line) = self.line(group) else {
            return false;
        };
        while calls.copied.as_ref() != Some(&line) {
            let page = calls
                .ledger
                .read_page(&self.mock.client, group, &self.topic);
            match (Instant::now() < self.deadline)
                .then(|| self.ask(page))
                .flatten()
            {
                None => return false,
                Some(has_more) => calls.copied = (!has_more).then(|| line.clone()),
            }
        }
        true
    }

    pub(crate) fn failing(&self, group: &str, calls: &mut Calls, now_ms: i64) -> Option<Failing> {
        let (line, faults) = (self.line(group), self.faults.of(Some(group)));
        calls.failing(line.as_ref().map(|(_, totals)| (totals, &faults)), now_ms)
    }

    fn line(&self, group: &str) -> Option<LedgerLine> {
        let (run, groups) = self.summary.as_ref()?;
        Some((*run, groups.get(group).cloned().unwrap_or_default()))
    }

    /// Gives up at the shutdown: a request that outlived the runtime would panic.
    fn ask<T>(&self, request: impl Future<Output = Result<T, MockError>>) -> Option<T> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.shutdown.cancelled() => None,
                answer = request => answer.ok(),
                () = self.mock.until_away() => None,
            }
        })
    }
}
