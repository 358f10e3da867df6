//! Samples the broker and the mock service while a timeline plays. It asks no consumer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use audit::{Audit, Auditor, Explanations, GroupState, Membership};
use broker::{Broker, elapsed_ms};
use mock_service::api::{LedgerQuery, MockClient, RecordCalls, RecordId};

use crate::plan::Plan;
use crate::scenario::{Counts, Measure};
use crate::stage::Stage;
use crate::subject::Sink;

pub(crate) const SAMPLE_INTERVAL: Duration = Duration::from_millis(150);

pub(crate) struct Observer<'a> {
    pub(crate) mock: MockClient,
    plan: &'a Plan,
    broker: &'a Broker<'a>,
    auditor: Auditor,
    /// When the last sample began, if it found every record committed.
    all_committed_at: Option<Instant>,
    /// `None` until the broker has told who is in the group.
    membership: Option<Membership>,
    commits: BTreeMap<i32, i64>,
    counts: Counts,
    sampled_at: Option<Instant>,
    last_error: Option<String>,
    pub(crate) is_rebalancing: bool,
    pub(crate) rebalanced_at: Option<Instant>,
    /// When the number of finished records last rose.
    pub(crate) progressed_at: Instant,
    most_finished: usize,
    /// When the number of lost records last changed, while there are any.
    pub(crate) lost_since: Option<Instant>,
    /// The user's program may be several members: a thread each, or one for each retry topic.
    members_per_instance: usize,
    /// The output topic's refusal counts as a failed call.
    pub(crate) has_refused_output: bool,
    /// On the clock of [`elapsed_ms`], as the next.
    pub(crate) first_call_ms: Option<i64>,
    pub(crate) evictions_ms: Vec<i64>,
}

impl<'a> Observer<'a> {
    pub(crate) fn new(plan: &'a Plan, broker: &'a Broker<'a>, mock_url: &str) -> Result<Self> {
        let target = audit::Target {
            topic: &plan.topic,
            // For the user's program, the harness reads it.
            dead_letter_topic: (plan.program.subject().is_none())
                .then_some(&plan.dead_letter_topic),
            mock_url,
            whole_history: plan.is_auditable,
        };
        Ok(Self {
            mock: MockClient::on_loopback(mock_url)?,
            plan,
            broker,
            auditor: Auditor::new(broker.config(), target)?,
            all_committed_at: None,
            membership: None,
            commits: BTreeMap::new(),
            counts: Counts::default(),
            sampled_at: None,
            last_error: None,
            is_rebalancing: false,
            rebalanced_at: None,
            progressed_at: Instant::now(),
            most_finished: 0,
            lost_since: None,
            members_per_instance: 1,
            has_refused_output: false,
            first_call_ms: None,
            evictions_ms: Vec::new(),
        })
    }

    /// A timeline may stop the mock service, and a test the broker: an error keeps the old counts.
    pub(crate) async fn sample(&mut self, stage: &Stage<'_>) {
        let started = Instant::now();
        let sampled = self.try_sample(stage).await;
        let all_committed = match &sampled {
            Ok(audit) => audit.lag() == 0 && audit.verdict.pending.is_empty(),
            Err(error) if matches!(error.downcast_ref(), Some(audit::Error::Mock(_))) => {
                // There can be no audit while the mock service is away, but the lag is known.
                let lags = self.auditor.lags(&self.plan.group).await;
                lags.is_ok_and(|lags| lags.iter().all(|partition| partition.lag == 0))
            }
            Err(_) => false,
        };
        self.all_committed_at = all_committed.then_some(started);
        self.last_error = sampled.err().map(|error| error.to_string());
    }

    pub(crate) fn all_committed_since(&self, time: Instant) -> bool {
        self.all_committed_at.is_some_and(|at| at >= time)
    }

    async fn try_sample(&mut self, stage: &Stage<'_>) -> Result<Audit> {
        let started = Instant::now();
        match self.broker {
            Broker::Embedded(embedded) => {
                let (membership, is_rebalancing) = embedded.membership(&self.plan.group);
                (self.membership, self.is_rebalancing) = (Some(membership), is_rebalancing);
            }
            Broker::Cluster(..) => {
                if let Ok(Some(group)) = self.auditor.describe(&self.plan.group).await {
                    let membership = self.membership.get_or_insert_default();
                    membership.observe(&group.members, elapsed_ms());
                    self.is_rebalancing = group.state == GroupState::Rebalancing;
                }
            }
        }
        if let Some(membership) = &self.membership {
            (stage.recorder).group(membership.members(), self.is_rebalancing);
        }
        self.rebalanced_at = self
            .rebalanced_at
            .max(self.is_rebalancing.then_some(started));
        let audit = match &stage.harness {
            Some(harness) => harness.audit(&self.auditor).await?,
            None => self.auditor.audit(&self.plan.group).await?,
        };
        let (ledger, faults) = tokio::try_join!(self.mock.ledger(), self.mock.faults())?;
        stage.recorder.audit(&audit);
        stage.recorder.faults(&faults.all);
        let mut rewinds = self.counts[Measure::Rewinds];
        for lag in &audit.partitions {
            if let Some(commit) = lag.committed {
                rewinds += u64::from(self.commits.insert(lag.partition, commit) > Some(commit));
            }
        }
        let (verdict, sink) = (
            &audit.verdict,
            self.plan.program.subject().map(|it| &it.sink),
        );
        let finished = verdict.records - verdict.pending.len();
        if finished > self.most_finished {
            (self.most_finished, self.progressed_at) = (finished, Instant::now());
        }
        if verdict.lost.len() as u64 != self.counts[Measure::Lost] {
            self.lost_since = (!verdict.lost.is_empty()).then(Instant::now);
        }
        let calls = match sink {
            // With the calls that name no record, which the audit leaves out.
            None | Some(Sink::Http) => ledger.calls(None),
            // A write that the service does not see shows when it has arrived.
            Some(_) => ledger.calls(None).max(verdict.delivered.len() as u64),
        };
        if calls > 0 {
            self.first_call_ms.get_or_insert(elapsed_ms());
        }
        let failed = ledger.sum(None, |it| {
            it.calls.saturating_sub(it.accepted + it.in_flight)
        });
        self.counts.0.extend([
            (Measure::Records, verdict.records as u64),
            (Measure::Delivered, verdict.delivered.len() as u64),
            (Measure::Lost, verdict.lost.len() as u64),
            (Measure::Duplicated, verdict.duplicated.len() as u64),
            (Measure::Reordered, verdict.reordered.len() as u64),
            (Measure::DeadLettered, verdict.dead_lettered.len() as u64),
            (Measure::Pending, verdict.pending.len() as u64),
            (Measure::Unknown, verdict.unknown.len() as u64),
            (Measure::Calls, calls),
            (Measure::Failed, failed + u64::from(self.has_refused_output)),
            (Measure::Lag, audit.lag().unsigned_abs()),
            (Measure::Crashes, stage.crashes),
            (Measure::Rewinds, rewinds),
            (Measure::Held, faults.held.len() as u64),
        ]);
        if let Some(Sink::Tcp { .. }) = sink {
            // A table has no order.
            self.counts.0.remove(&Measure::Reordered);
        }
        self.count_members(stage);
        self.sampled_at = Some(started);
        Ok(audit)
    }

    fn count_members(&mut self, stage: &Stage<'_>) {
        let Some(members) = &self.membership else {
            return;
        };
        let mut interruptions = stage.interruptions();
        if stage.harness.is_some() && stage.starts == 1 {
            self.members_per_instance = self.members_per_instance.max(members.count());
        }
        for interruption in &mut interruptions {
            interruption.departures *= self.members_per_instance;
        }
        let mut evictions = members.evictions(Explanations::Interruptions(interruptions));
        if stage.harness.is_some() {
            // While it starts, a program may join only to see whether it can.
            evictions.retain(|it| self.first_call_ms.is_some_and(|first| it.at_ms >= first));
        }
        self.evictions_ms = evictions.iter().map(|it| it.at_ms).collect();
        let instances = members.count().div_ceil(self.members_per_instance);
        self.counts.0.extend([
            (Measure::Evictions, evictions.len() as u64),
            (Measure::Members, instances as u64),
        ]);
    }

    /// The calls for each record.
    pub(crate) async fn calls(&self) -> Result<BTreeMap<RecordId, RecordCalls>> {
        let (group, topic) = (self.plan.group.clone(), self.plan.topic.clone());
        let (mut query, mut calls) = (
            LedgerQuery {
                group,
                topic,
                after: 0,
            },
            BTreeMap::new(),
        );
        loop {
            let page = self.mock.ledger_page(&query).await?;
            query.after = page.records.last().map_or(0, |last| last.version);
            calls.extend(page.records.into_iter().map(|it| (it.record, it)));
            if !page.more {
                return Ok(calls);
            }
        }
    }

    /// The counts, if they are no older than `time`.
    pub(crate) fn counts_since(&self, time: Instant) -> Option<&Counts> {
        (self.sampled_at? >= time).then_some(&self.counts)
    }

    pub(crate) fn summary(&self) -> String {
        use Measure::{Calls, Delivered, Lag, Lost, Records};
        let [delivered, records, lost, lag, calls] =
            [Delivered, Records, Lost, Lag, Calls].map(|measure| self.counts[measure]);
        let trouble = String::from_iter(self.last_error.iter().map(|error| format!("; {error}")));
        format!("{delivered}/{records} delivered, {lost} lost, lag {lag}, {calls} calls{trouble}")
    }

    /// The last sample, which must succeed.
    pub(crate) async fn conclude(&mut self, stage: &Stage<'_>) -> Result<(Counts, Audit)> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            // The service needs a moment to see that a dead member's call has gone.
            let ledger = self.mock.ledger().await?;
            let is_settled = ledger.groups.iter().all(|group| group.in_flight == 0);
            match self.try_sample(stage).await {
                Ok(audit) if is_settled || Instant::now() > deadline => {
                    return Ok((self.counts.clone(), audit));
                }
                Err(error) if Instant::now() > deadline => {
                    return Err(error).context("cannot audit the run");
                }
                _ => tokio::time::sleep(SAMPLE_INTERVAL).await,
            }
        }
    }
}
