//! Samples the broker and the mock service while a timeline plays. It asks no consumer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use audit::{Audit, Auditor, Explanations, Membership};
use mock_service::api::{LedgerSummary, MockClient};

use super::Plan;
use super::stage::Stage;
use crate::broker::Broker;
use crate::clock::elapsed_ms;
use crate::scenario::{Counts, Measure};

pub(super) const SAMPLE_INTERVAL: Duration = Duration::from_millis(150);

pub(super) struct Observer<'a> {
    pub(super) mock: MockClient,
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
}

impl<'a> Observer<'a> {
    pub(super) fn new(plan: &'a Plan, broker: &'a Broker<'a>, mock_url: &str) -> Result<Self> {
        let target = audit::Target {
            topic: &plan.topic,
            dead_letter_topic: Some(&plan.dead_letter_topic),
            mock_url,
            whole_history: plan.is_auditable,
        };
        Ok(Self {
            mock: MockClient::new(mock_url)?,
            plan,
            broker,
            auditor: Auditor::new(broker.config(), target)?,
            all_committed_at: None,
            membership: None,
            commits: BTreeMap::new(),
            counts: Counts::default(),
            sampled_at: None,
            last_error: None,
        })
    }

    /// A timeline may stop the mock service, and a test the broker: an error keeps the old counts.
    pub(super) async fn sample(&mut self, stage: &Stage<'_>) {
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

    pub(super) fn all_committed_since(&self, time: Instant) -> bool {
        self.all_committed_at.is_some_and(|at| at >= time)
    }

    async fn try_sample(&mut self, stage: &Stage<'_>) -> Result<Audit> {
        let started = Instant::now();
        match self.broker {
            Broker::Embedded(embedded) => self.membership = Some(embedded.membership()),
            Broker::Cluster(..) => {
                if let Ok(Some(group)) = self.auditor.describe(&self.plan.group).await {
                    let membership = self.membership.get_or_insert_default();
                    membership.observe(&group.members, elapsed_ms());
                }
            }
        }
        let audit = self.auditor.audit(&self.plan.group).await?;
        let (ledger, faults) = tokio::try_join!(self.mock.ledger(), self.mock.faults())?;
        let mut rewinds = self.counts[Measure::Rewinds];
        for lag in &audit.partitions {
            if let Some(commit) = lag.committed {
                rewinds += u64::from(self.commits.insert(lag.partition, commit) > Some(commit));
            }
        }
        let verdict = &audit.verdict;
        self.counts.0.extend([
            (Measure::Records, verdict.records as u64),
            (Measure::Delivered, verdict.delivered.len() as u64),
            (Measure::Lost, verdict.lost.len() as u64),
            (Measure::Duplicated, verdict.duplicated.len() as u64),
            (Measure::Reordered, verdict.reordered.len() as u64),
            (Measure::DeadLettered, verdict.dead_lettered.len() as u64),
            (Measure::Pending, verdict.pending.len() as u64),
            (Measure::Unknown, verdict.unknown.len() as u64),
            // With the calls that name no record, which the audit leaves out.
            (Measure::Calls, ledger.calls(None)),
            (Measure::Lag, audit.lag().unsigned_abs()),
            (Measure::Crashes, stage.crashes),
            (Measure::Rewinds, rewinds),
            (Measure::Held, faults.held.len() as u64),
        ]);
        if let Some(members) = &self.membership {
            let evictions = members.evictions(Explanations::Interruptions(stage.interruptions()));
            self.counts.0.extend([
                (Measure::Evictions, evictions.len() as u64),
                (Measure::Members, members.count() as u64),
            ]);
        }
        self.sampled_at = Some(started);
        Ok(audit)
    }

    /// The counts, if they are no older than `time`.
    pub(super) fn counts_since(&self, time: Instant) -> Option<&Counts> {
        (self.sampled_at? >= time).then_some(&self.counts)
    }

    pub(super) fn summary(&self) -> String {
        use Measure::{Calls, Delivered, Lag, Lost, Records};
        let [delivered, records, lost, lag, calls] =
            [Delivered, Records, Lost, Lag, Calls].map(|measure| self.counts[measure]);
        let trouble = String::from_iter(self.last_error.iter().map(|error| format!("; {error}")));
        format!("{delivered}/{records} delivered, {lost} lost, lag {lag}, {calls} calls{trouble}")
    }

    /// The last sample, which must succeed.
    pub(super) async fn conclude(
        &mut self,
        stage: &Stage<'_>,
    ) -> Result<(Counts, Audit, LedgerSummary)> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            // The service needs a moment to see that a dead member's call has gone.
            let ledger = self.mock.ledger().await?;
            let is_settled = ledger.groups.iter().all(|group| group.in_flight == 0);
            match self.try_sample(stage).await {
                Ok(audit) if is_settled || Instant::now() > deadline => {
                    return Ok((self.counts.clone(), audit, ledger));
                }
                Err(error) if Instant::now() > deadline => {
                    return Err(error).context("cannot audit the run");
                }
                _ => tokio::time::sleep(SAMPLE_INTERVAL).await,
            }
        }
    }
}
