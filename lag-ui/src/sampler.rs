//! The one thread that talks to the broker: finds the topic's groups, and samples them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use audit::{Error, PartitionLag, Reader, lags};
use common::Shutdown;
use common::time::Timer;
use mock_service::api::{MockError, RecordId, now_ms};
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::group::{Findings, Tracker};
use crate::lessons;
use crate::mock::Mock;
use crate::snapshot::{Group, Snapshot, Snapshots};
use crate::strip::{FEW_CELLS, MANY_CELLS};

pub(crate) const MAX_GROUPS: usize = 200;
const INTERVAL: Duration = Duration::from_secs(1);
/// How many of the cluster's other groups are asked, in turn, whether they read the topic.
const STRANGERS_PER_SAMPLE: usize = 50;
/// Between two members, a group with no commit shows no sign of the topic, and may be unlisted.
const FORGET_MS: i64 = 120_000;
/// With more strips than this in all, each keeps only the cells for the page of all groups.
const MANY_STRIPS: usize = 500;
const RATE_MS: i64 = 20_000;

/// Lets the sampler's thread wait for the mock service.
struct Runtime {
    handle: Handle,
    shutdown: Shutdown,
}

impl Runtime {
    /// Gives up at the shutdown: a request that outlived the runtime would panic.
    fn ask<T>(&self, request: impl Future<Output = Result<T, MockError>>) -> Option<T> {
        self.handle.block_on(async {
            tokio::select! {
                biased;
                () = self.shutdown.cancelled() => None,
                answer = request => answer.ok(),
            }
        })
    }
}

pub(crate) struct Sampler {
    reader: Reader,
    named_groups: Vec<String>,
    mock: Option<Mock>,
    runtime: Runtime,
    trackers: BTreeMap<String, Tracker>,
    strangers: Vec<String>,
    /// The sum of the log's ends, for the rate.
    ends: VecDeque<(i64, i64)>,
    last: Arc<Snapshot>,
}

impl Sampler {
    pub(crate) fn new(
        reader: Reader,
        topic: String,
        named_groups: Vec<String>,
        mock: Option<Mock>,
        shutdown: Shutdown,
    ) -> Self {
        Self {
            reader,
            named_groups,
            mock,
            runtime: Runtime {
                handle: Handle::current(),
                shutdown,
            },
            trackers: BTreeMap::new(),
            strangers: Vec::new(),
            ends: VecDeque::new(),
            last: Arc::new(Snapshot {
                topic,
                ..Snapshot::default()
            }),
        }
    }

    pub(crate) fn start(mut self) -> std::io::Result<Snapshots> {
        let (publish, snapshots) = watch::channel(Arc::clone(&self.last));
        let (mut grace, mut is_early, mut has_warned) = (Timer::for_waiting(), true, false);
        let sample_on = move || {
            while !self.runtime.shutdown.is_cancelled() && !publish.is_closed() {
                let start = Instant::now();
                let snapshot = self.sample().unwrap_or_else(|error| self.stale(&error));
                // In a stack that is starting, the producer has yet to create the topic.
                is_early &= snapshot.problem.is_some() && !grace.is_due();
                match &snapshot.problem {
                    Some(problem) if !has_warned && !is_early => {
                        tracing::warn!(event = "sampling_failed", "{problem}; trying on")
                    }
                    None if has_warned => {
                        tracing::info!(event = "sampling_resumed", "reading the topic")
                    }
                    _ => {}
                }
                has_warned = snapshot.problem.is_some() && !is_early;
                self.last = Arc::new(snapshot);
                publish.send_replace(Arc::clone(&self.last));
                std::thread::sleep(INTERVAL.saturating_sub(start.elapsed()).max(INTERVAL / 4));
            }
        };
        let thread = std::thread::Builder::new().name("sampler".to_owned());
        thread.spawn(sample_on)?;
        Ok(snapshots)
    }

    fn stale(&mut self, error: &Error) -> Snapshot {
        let mut snapshot = Snapshot::clone(&self.last);
        if matches!(error, Error::NoTopic(_)) {
            self.trackers.clear();
            snapshot = Snapshot {
                topic: snapshot.topic,
                ..Snapshot::default()
            };
        }
        snapshot
            .groups
            .iter_mut()
            .for_each(|group| group.stale = true);
        Snapshot {
            problem: Some(error.to_string()),
            ..snapshot
        }
    }

    fn sample(&mut self) -> Result<Snapshot, Error> {
        let topic = self.last.topic.clone();
        let listed = self.reader.list_groups()?;
        let lists_groups = listed.is_some();
        let (mut mock_answers, expected) = self.expected_groups(listed.as_deref());
        let names = self.groups_to_ask(&expected, listed.unwrap_or_default());
        // Members before commits: one that commits and leaves in between is no eviction.
        let descriptions = self.reader.describe(&names)?;
        let sample = self.reader.sample(&names, INTERVAL)?;
        let now_ms = now_ms();

        let (mut groups, mut found, mut too_many_groups) = (Vec::new(), Vec::new(), false);
        let mut unread = Vec::from_iter(sample.incomplete.as_ref().map(Error::to_string));
        for ((name, commits), description) in names.iter().zip(sample.commits).zip(descriptions) {
            let commits = match commits {
                Ok(commits) => commits,
                Err(error) => {
                    let shown = self.last.group(name);
                    if shown.is_some() || expected.contains(name) {
                        unread.push(format!("for the group {name}, {error}"));
                    }
                    groups.extend(shown.map(|group| Group {
                        stale: true,
                        ..group.clone()
                    }));
                    continue;
                }
            };
            let holds_partitions = description
                .iter()
                .flat_map(|group| &group.members)
                .any(|member| !member.partitions.is_empty());
            if holds_partitions || !commits.is_empty() || expected.contains(name) {
                if self.trackers.len() < MAX_GROUPS || self.trackers.contains_key(name) {
                    self.trackers.entry(name.clone()).or_default().seen_at_ms = now_ms;
                } else {
                    too_many_groups = true;
                }
            }
            found.push((name, lags(&sample.spans, &commits), description));
        }
        self.trackers.retain(|name, tracker| {
            now_ms - tracker.seen_at_ms < FORGET_MS
                || groups.iter().any(|stale| stale.group == *name)
        });
        found.retain(|(name, ..)| self.trackers.contains_key(*name));

        let oldest = |partition: &PartitionLag| {
            Some(RecordId::new(
                partition.partition,
                partition.oldest_uncommitted()?,
            ))
        };
        let written_ms = self.reader.written_ms(
            found
                .iter()
                .flat_map(|(_, partitions, _)| partitions)
                .filter_map(oldest),
        )?;
        let cells = if found.len() * sample.spans.len() > MANY_STRIPS {
            FEW_CELLS
        } else {
            MANY_CELLS
        };
        let records = self.reader.records();
        for (name, partitions, description) in found {
            let Some(tracker) = self.trackers.get_mut(name) else {
                continue;
            };
            mock_answers = mock_answers
                && self.mock.as_ref().is_some_and(|mock| {
                    self.runtime
                        .ask(tracker.ledger.refresh(&mock.client, name, &topic))
                        .is_some()
                });
            if mock_answers && sample.incomplete.is_none() {
                tracker.audit(
                    &partitions,
                    records,
                    &self.reader.dead_letters(name, false),
                    now_ms,
                );
            } else {
                tracker.keep_old_verdict();
            }
            let findings = Findings {
                now_ms,
                name,
                topic: &topic,
                partitions: &partitions,
                description,
                records,
                written_ms: &written_ms,
                cells,
            };
            groups.push(tracker.observe(findings));
        }
        groups.sort_by_cached_key(|group| (lessons::rank(&group.group), group.group.clone()));

        Ok(Snapshot {
            topic,
            sampled_at_ms: Some(now_ms),
            problem: None,
            unread,
            lists_groups,
            records_per_second: self.rate(now_ms, sample.spans.values().map(|span| span.end).sum()),
            spans: sample.spans,
            too_many_groups: too_many_groups
                || (self.last.too_many_groups && groups.len() >= MAX_GROUPS),
            groups,
        })
    }

    /// Whether the mock service answers, and the groups that are shown even with no commit and no
    /// member: those named in the settings, and those that have called it.
    fn expected_groups(&self, listed: Option<&[String]>) -> (bool, BTreeSet<String>) {
        let mock = self
            .mock
            .as_ref()
            .filter(|mock| mock.state().error.is_none());
        let summary = mock.and_then(|mock| self.runtime.ask(mock.client.ledger()));
        let lines = summary
            .iter()
            .flat_map(|summary| &summary.groups)
            .filter(|line| line.topic == self.last.topic);
        let callers = lines
            .map(|line| &line.group)
            .filter(|name| !name.is_empty() && listed.is_none_or(|listed| listed.contains(name)));
        (
            summary.is_some(),
            callers.chain(&self.named_groups).cloned().collect(),
        )
    }

    fn groups_to_ask(&mut self, expected: &BTreeSet<String>, listed: Vec<String>) -> Vec<String> {
        let mut names: BTreeSet<String> = expected
            .iter()
            .chain(self.trackers.keys())
            .cloned()
            .collect();
        if self.strangers.is_empty() {
            self.strangers = listed
                .into_iter()
                .filter(|name| !names.contains(name))
                .collect();
        }
        names.extend(
            self.strangers
                .drain(self.strangers.len().saturating_sub(STRANGERS_PER_SAMPLE)..),
        );
        names.into_iter().collect()
    }

    fn rate(&mut self, now_ms: i64, end: i64) -> Option<f64> {
        self.ends.retain(|&(at_ms, earlier)| {
            earlier <= end && (1..=RATE_MS).contains(&(now_ms - at_ms))
        });
        let rate = self
            .ends
            .front()
            .map(|&(at_ms, earlier)| (end - earlier) as f64 * 1000.0 / (now_ms - at_ms) as f64);
        self.ends.push_back((now_ms, end));
        rate
    }
}
