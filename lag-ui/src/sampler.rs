//! The one thread that talks to the broker: finds the topic's groups, and samples them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use audit::{
    Commits, DeadLetterList, Error, GroupDescription, GroupMember, GroupState, PartitionLag,
    Reader, lags,
};
use cluster::admin::CommitMetadata;
use common::Shutdown;
use common::time::Timer;
use mock_service::api::{RecordId, now_ms};
use tokio::sync::watch;

use crate::discovery::Discovery;
use crate::ledgers::Ledgers;
use crate::log::Log;
use crate::replays::Replays;
use crate::snapshot::{DeadLetterCounts, Group, Snapshot, Snapshots};
use crate::tracker::{Findings, Tracker};
use crate::writers_file::WritersFile;

pub(crate) const MAX_GROUPS: usize = 200;
const INTERVAL: Duration = Duration::from_secs(1);
/// Between two members, a group with no commit shows no sign of the topic.
const FORGET_MS: i64 = 120_000;

/// What the variables say of the topic's groups.
pub(crate) struct Subject {
    pub(crate) topic: String,
    pub(crate) named_groups: Vec<String>,
    /// Has each group's members, for a broker that does not tell.
    pub(crate) members_file: Option<PathBuf>,
}

pub(crate) struct Sampler {
    reader: Reader,
    subject: Subject,
    /// `None` without a mock service.
    ledgers: Option<Ledgers>,
    replays: Arc<Replays>,
    writers_file: Option<WritersFile>,
    /// The reader's version of the last snapshot's dead-letter records.
    listed_version: Option<(i64, i64, bool)>,
    discovery: Discovery,
    log: Log,
    trackers: BTreeMap<String, Tracker>,
    /// Groups that were found to read the topic, and have not been sampled yet.
    found: BTreeSet<String>,
    last: Arc<Snapshot>,
}

/// What the broker said of one group of the topic.
struct Answer {
    name: String,
    is_share_group: bool,
    partitions: Vec<PartitionLag>,
    metadata: CommitMetadata,
    description: Option<GroupDescription>,
}

impl Sampler {
    pub(crate) fn new(
        mut reader: Reader,
        subject: Subject,
        ledgers: Option<Ledgers>,
        replays: Arc<Replays>,
        writers_file: Option<WritersFile>,
    ) -> Self {
        if let Some(file) = &writers_file {
            reader.writers = file.saved.clone();
        }
        Self {
            last: Arc::new(Snapshot::of(&subject.topic)),
            reader,
            subject,
            ledgers,
            replays,
            writers_file,
            listed_version: None,
            discovery: Discovery::default(),
            log: Log::default(),
            trackers: BTreeMap::new(),
            found: BTreeSet::new(),
        }
    }

    pub(crate) fn start(mut self, shutdown: Shutdown) -> std::io::Result<Snapshots> {
        let (publish, snapshots) = watch::channel(Arc::clone(&self.last));
        let (mut grace, mut is_early, mut has_warned) = (Timer::for_waiting(), true, false);
        let sample_on = move || {
            while !shutdown.is_cancelled() && !publish.is_closed() {
                let start = Instant::now();
                let mut snapshot = self.sample().unwrap_or_else(|error| self.stale(&error));
                snapshot.note_gone(&self.last, now_ms());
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
        let mut last = Snapshot::clone(&self.last);
        if matches!(error, Error::NoTopic(_)) {
            (self.log, last) = (Log::default(), Snapshot::of(&self.subject.topic));
            self.trackers.clear();
        }
        self.trackers.values_mut().for_each(Tracker::go_stale);
        Snapshot {
            problem: Some(error.to_string()),
            groups: self.cards(&last.absent),
            ..last
        }
    }

    fn sample(&mut self) -> Result<Snapshot, Error> {
        let names = self.groups_to_sample()?;
        // Members before commits: one that commits and leaves in between is no eviction.
        let descriptions = self.describe(&names)?;
        let mut sample = self.reader.sample(&names, INTERVAL)?;
        if let Some(file) = &mut self.writers_file {
            file.save(&self.reader.writers);
        }
        let ids = Vec::from_iter(sample.spans.keys().copied());
        let ends = self.reader.high_watermarks(&ids)?;
        let now_ms = now_ms();
        if (self.log).observe(sample.spans, ends, self.reader.records(), now_ms) {
            self.trackers.values_mut().for_each(|it| it.wake(now_ms));
        }

        let mut snapshot = Snapshot {
            sampled_at_ms: Some(now_ms),
            unread: Vec::from_iter(sample.incomplete.as_ref().map(Error::to_string)),
            lists_groups: self.discovery.lists_groups(),
            spans: self.log.spans.clone(),
            records: self.log.records.clone(),
            records_per_second: self.log.records_per_second,
            too_many_groups: self.last.too_many_groups && self.trackers.len() >= MAX_GROUPS,
            ..Snapshot::of(&self.subject.topic)
        };
        let trouble = self.reader.share_group_trouble();
        (snapshot.unread)
            .extend(trouble.map(|cause| format!("share groups may be missing: {cause}")));
        let mut answers = Vec::new();
        for ((name, commits), description) in
            names.into_iter().zip(sample.commits).zip(descriptions)
        {
            self.found.remove(&name);
            match commits {
                Ok(commits)
                    if self.follows(&name, &commits, description.as_ref(), &mut snapshot) =>
                {
                    let mut partitions = lags(&self.log.spans, &commits);
                    sample.share_lags.apply(&name, &mut partitions);
                    answers.push(Answer {
                        is_share_group: sample.share_lags.is_share_group(&name),
                        metadata: sample.metadata.remove(&name).unwrap_or_default(),
                        name,
                        partitions,
                        description,
                    });
                }
                Ok(_) => {}
                Err(error) => {
                    snapshot
                        .unread
                        .push(format!("for the group {name}, {error}"));
                    self.trackers.entry(name).and_modify(Tracker::go_stale);
                }
            }
        }
        self.fetch_at_far_commits(&answers)?;
        self.observe(answers, sample.incomplete.is_none(), now_ms);
        snapshot.dead_letters = self.list_dead_letters();
        snapshot.groups = self.cards(&snapshot.absent);
        Ok(snapshot)
    }

    /// Also puts their counts on the cards, of which a quiet one was not made anew.
    fn list_dead_letters(&mut self) -> Result<Arc<DeadLetterList>, String> {
        let version = self.reader.dead_letters_version();
        let list = match &self.last.dead_letters {
            Ok(list) if version == self.listed_version => Ok(Arc::clone(list)),
            _ => self.reader.dead_letter_list().map(Arc::new),
        };
        self.listed_version = version;
        for group in self
            .trackers
            .values_mut()
            .filter_map(|it| it.group.as_mut())
        {
            let counts = list
                .as_ref()
                .ok()
                .map(|it| DeadLetterCounts::of(it, &group.group));
            if counts.is_some_and(|it| it.records + it.without_group > 0) {
                self.replays.refresh();
            }
            if group.dead_letters != counts {
                Arc::make_mut(group).dead_letters = counts;
            }
        }
        list
    }

    /// The groups that are followed and not quiet, and those that may be about to be.
    fn groups_to_sample(&mut self) -> Result<Vec<String>, Error> {
        let mut strangers = self.discovery.next(self.reader.list_group_states()?);
        strangers.retain(|name| !self.trackers.contains_key(name));
        let reads = self.reader.read_topic(&strangers)?;
        let readers = strangers.into_iter().zip(reads).filter(|(_, reads)| *reads);
        self.found.extend(readers.map(|(name, _)| name));

        let now_ms = now_ms();
        let callers = (self.ledgers.iter().flat_map(Ledgers::callers))
            .filter(|name| !self.discovery.lists_groups() || self.discovery.state(name).is_some());
        let new = (callers.chain(&self.subject.named_groups).chain(&self.found))
            .filter(|name| !self.trackers.contains_key(*name));
        let due = self.trackers.iter().filter(|(name, tracker)| {
            tracker.is_due(now_ms)
                || tracker.listed_state != self.discovery.state(name)
                || self.last.absent.contains(*name)
        });
        let names: BTreeSet<&String> = new.chain(due.map(|(name, _)| name)).collect();
        Ok(names.into_iter().cloned().collect())
    }

    fn describe(&mut self, names: &[String]) -> Result<Vec<Option<GroupDescription>>, Error> {
        let Some(path) = &self.subject.members_file else {
            return self.reader.describe(names);
        };
        let groups: Option<BTreeMap<String, Vec<GroupMember>>> =
            (std::fs::read(path).ok()).and_then(|json| serde_json::from_slice(&json).ok());
        let described = names.iter().map(|name| {
            let members = groups.as_ref()?.get(name).cloned().unwrap_or_default();
            let state = match members.is_empty() {
                true => GroupState::Empty,
                false => GroupState::Stable,
            };
            Some(GroupDescription { state, members })
        });
        Ok(described.collect())
    }

    /// Begins or ends to follow a group, and returns whether it has a card. One that the broker
    /// has nothing on gets none: its lag would be made up.
    fn follows(
        &mut self,
        name: &String,
        commits: &Commits,
        description: Option<&GroupDescription>,
        snapshot: &mut Snapshot,
    ) -> bool {
        let (now_ms, listed_state) = (now_ms(), self.discovery.state(name));
        let lists_groups = self.discovery.lists_groups();
        let is_absent = lists_groups && listed_state.is_none();
        let has_members = description.is_some_and(|group| !group.members.is_empty());
        let is_named = self.subject.named_groups.contains(name);
        let calls = || (self.ledgers.iter().flat_map(Ledgers::callers)).any(|it| it == name);
        // A group that has lost its commits may have been deleted since the broker listed it.
        let had_commits = self.trackers.get(name).is_some_and(Tracker::has_committed);
        let shows_itself = !commits.is_empty()
            || description.is_some_and(GroupDescription::holds_partitions)
            || (!is_absent
                && ((is_named && !had_commits) || ((has_members || !lists_groups) && calls())));

        if shows_itself {
            if self.trackers.len() >= MAX_GROUPS && !self.trackers.contains_key(name) {
                snapshot.too_many_groups = true;
                return false;
            }
            self.trackers.entry(name.clone()).or_default().seen_at_ms = now_ms;
        } else if (self.trackers.get(name))
            .is_some_and(|it| it.has_committed() || now_ms - it.seen_at_ms >= FORGET_MS)
        {
            self.trackers.remove(name);
        }
        if is_absent && !shows_itself && (is_named || self.trackers.contains_key(name)) {
            snapshot.absent.insert(name.clone());
            return false;
        }
        let tracker = self.trackers.get_mut(name);
        tracker.map(|it| it.listed_state = listed_state).is_some()
    }

    fn fetch_at_far_commits(&mut self, answers: &[Answer]) -> Result<(), Error> {
        let mut missing = BTreeSet::new();
        for answer in answers {
            let Some(Tracker { far_behind, .. }) = self.trackers.get_mut(&answer.name) else {
                continue;
            };
            let places = (answer.partitions.iter())
                .filter_map(|it| Some(RecordId::new(it.partition, it.oldest_uncommitted()?)));
            let mut known = std::mem::take(far_behind);
            for place in places.filter(|&place| self.reader.is_older_than_kept(place)) {
                let same = known
                    .remove(&place.partition)
                    .filter(|it| it.0 == place.offset);
                let at_commit = same.unwrap_or((place.offset, Arc::default()));
                missing.extend(at_commit.1.is_empty().then_some(place));
                far_behind.insert(place.partition, at_commit);
            }
        }
        for (place, records) in self.reader.fetch(missing)? {
            let records = Arc::new(records);
            let commits = (self.trackers.values_mut())
                .filter_map(|tracker| tracker.far_behind.get_mut(&place.partition));
            for (_, at_commit) in commits.filter(|(offset, _)| *offset == place.offset) {
                *at_commit = Arc::clone(&records);
            }
        }
        Ok(())
    }

    fn observe(&mut self, mut answers: Vec<Answer>, is_complete: bool, now_ms: i64) {
        if let Some(ledgers) = &mut self.ledgers {
            ledgers.look(
                &mut self.trackers,
                self.reader.dead_letters_version(),
                now_ms,
            );
        }
        // If there is more to copy than time for it, those that have waited longest go first.
        answers.sort_by_key(|it| self.trackers.get(&it.name).map(|it| it.calls.audited_at_ms));
        for Answer {
            name,
            is_share_group,
            partitions,
            metadata,
            description,
        } in answers
        {
            let Some(tracker) = self.trackers.get_mut(&name) else {
                continue;
            };
            let failing = self.ledgers.as_ref().and_then(|ledgers| {
                let (activity, calls) = (tracker.activity(), &mut tracker.calls);
                if ledgers.copy(&name, calls) && is_complete {
                    let version = self.reader.dead_letters_version();
                    calls.note_dead_letters(version, || self.reader.dead_letters(&name, false));
                    let records = (self.reader.records(), &self.log.records);
                    calls.judge(&partitions, records, &activity, now_ms);
                } else {
                    calls.keep_old_verdict();
                }
                ledgers.failing(&name, calls, now_ms)
            });
            tracker.observe(Findings {
                now_ms,
                name: &name,
                is_share_group,
                topic: &self.subject.topic,
                partitions: &partitions,
                metadata: &metadata,
                description,
                failing,
                log: &self.log,
                is_complete,
            });
        }
    }

    fn cards(&self, absent: &BTreeSet<String>) -> Vec<Arc<Group>> {
        let present = self
            .trackers
            .iter()
            .filter(|(name, _)| !absent.contains(*name));
        let mut groups: Vec<_> = present.filter_map(|(_, it)| it.group.clone()).collect();
        groups.sort_by_cached_key(|group| lessons::rank(&group.group));
        groups
    }
}
