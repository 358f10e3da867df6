//! Plays a timeline with real processes on a topic of its own, and audits what the group did.

mod journal;
mod membership;
mod observer;
mod plan;
mod stage;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use audit::Audit;
use common::Shutdown;
use common::kafka::Topic;
use common::time::Short;
use indicatif::ProgressBar;
pub(crate) use journal::Entry;
pub(crate) use membership::Membership;
use mock_service::api::{Faults, LedgerSummary};
use nix::sys::signal::Signal;
use observer::Observer;
pub(crate) use plan::{Plan, Program};
use stage::Stage;

use crate::broker::{Broker, Cluster};
use crate::process::STOP_GRACE;
use crate::scenario::{Condition, Counts, Step, Target, Test};
use crate::services::{MOCK, PRODUCER, PRODUCER_SERVICE};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(150);

/// What a run ended with.
pub(crate) struct Outcome {
    pub(crate) counts: Counts,
    pub(crate) audit: Audit,
    pub(crate) ledger: LedgerSummary,
    pub(crate) timeline: Vec<Entry>,
    /// The step at which the timeline was given up, and why.
    pub(crate) stalled: Option<(Step, String)>,
    /// Whether a member had to be killed, because it outlived SIGTERM.
    pub(crate) ignored_sigterm: bool,
    pub(crate) member_logs: Vec<PathBuf>,
    pub(crate) seconds: f64,
}

/// The outer error is one of set-up; the inner one says why a step could not be finished.
type Played = Result<Result<(), String>>;

struct Lab<'a> {
    plan: &'a Plan,
    stage: Stage<'a>,
    observer: Observer<'a>,
    progress: &'a ProgressBar,
    ignored_sigterm: bool,
}

/// Runs `plan`, with each process's log in `logs`. `None` if the shutdown came first.
pub(crate) async fn run(
    plan: &Plan,
    cluster: Option<&Cluster>,
    logs: &Path,
    progress: &ProgressBar,
    shutdown: &Shutdown,
) -> Result<Option<Outcome>> {
    if shutdown.is_cancelled() {
        return Ok(None);
    }
    let mut broker = Broker::new(cluster, true)?;
    let result = async {
        let partitions = Topic::read(&PRODUCER_SERVICE.env(&plan.producer))?.partitions;
        broker.create_topic(&plan.topic, partitions).await?;
        broker
            .create_topic(&plan.dead_letter_topic, partitions)
            .await?;
        // Dropping the run kills its processes.
        shutdown
            .run_until_cancelled(play(plan, &broker, logs, progress))
            .await
            .transpose()
    }
    .await;
    progress.set_message("cleaning up");
    broker.clean_up(&plan.group).await;
    result
}

async fn play(
    plan: &Plan,
    broker: &Broker<'_>,
    logs: &Path,
    progress: &ProgressBar,
) -> Result<Outcome> {
    let started = Instant::now();
    let mut stage = Stage::new(plan, broker.address(), logs)?;
    let mock_url = stage.start_mock().await?;
    let observer = Observer::new(plan, broker, &mock_url)?;
    let mut lab = Lab {
        plan,
        stage,
        observer,
        progress,
        ignored_sigterm: false,
    };

    let mut stalled = None;
    for step in &plan.timeline {
        if let Err(reason) = lab.play(step).await? {
            lab.stage.journal.step(&format!("gave up: {reason}"));
            stalled = Some((step.clone(), reason));
            break;
        }
    }
    let timeline = lab.stage.journal.entries();
    // A last commit that skips something shows only after the stop.
    let running = lab
        .stage
        .running()
        .into_iter()
        .filter(|target| target.0 != MOCK)
        .collect::<Vec<_>>();
    lab.stop(&running).await?;
    let mock = Target(MOCK.to_owned());
    lab.stage.signal(&mock, Signal::SIGCONT);
    if !lab.stage.is_running(&mock) {
        lab.stage.start_mock().await?;
    }
    let (counts, audit, ledger) = lab.observer.conclude(&lab.stage).await?;
    let (ignored_sigterm, member_logs) = (lab.ignored_sigterm, lab.stage.member_logs());
    lab.stage.kill_all().await;
    let seconds = (started.elapsed().as_secs_f64() * 10.0).round() / 10.0;
    Ok(Outcome {
        counts,
        audit,
        ledger,
        timeline,
        stalled,
        ignored_sigterm,
        member_logs,
        seconds,
    })
}

impl Lab<'_> {
    async fn play(&mut self, step: &Step) -> Played {
        if !matches!(step, Step::Wait(_)) {
            self.stage.journal.step(&step.to_string());
        }
        let mock = &self.observer.mock;
        let failed = || format!("cannot {step}");
        match step {
            Step::Wait(condition) => return self.wait_for(condition).await,
            Step::Produce(count) => {
                let producer = self.stage.start_burst(count.0)?;
                return self
                    .wait_until(self.plan.patience, |lab| !lab.stage.is_running(&producer))
                    .await;
            }
            Step::Start(target) if self.stage.is_running(target) => {
                return Ok(Err(format!("{target} runs already")));
            }
            Step::Start(target) => self.stage.start(target).await?,
            Step::Stop(target) => self.stop(std::slice::from_ref(target)).await?,
            Step::Restart(target) => {
                self.stop(std::slice::from_ref(target)).await?;
                self.stage.start(target).await?;
            }
            Step::Kill(target) => self.stage.kill(target).await,
            Step::Freeze(target) => self.stage.signal(target, Signal::SIGSTOP),
            Step::Thaw(target) => self.stage.signal(target, Signal::SIGCONT),
            Step::Outage(length) => {
                let outage = Faults {
                    outage_ms: Some(length.0.as_millis() as u64),
                    ..Faults::default()
                };
                mock.set_faults(None, &outage).await.with_context(failed)?;
            }
            Step::Faults(faults) => _ = mock.set_faults(None, faults).await.with_context(failed)?,
            Step::Hold(hold) => _ = mock.hold(None, hold).await.with_context(failed)?,
            Step::Release(_) => _ = mock.release(None).await.with_context(failed)?,
        }
        Ok(Ok(()))
    }

    /// SIGTERM, and SIGKILL for those that outlive the grace.
    async fn stop(&mut self, targets: &[Target]) -> Result<()> {
        // One that has exited already has crashed, and must not pass for stopped.
        self.stage.reap().await?;
        for target in targets {
            self.stage.signal(target, Signal::SIGCONT);
            self.stage.signal(target, Signal::SIGTERM);
        }
        if self
            .wait_until(STOP_GRACE, |lab| {
                !targets.iter().any(|target| lab.stage.is_running(target))
            })
            .await?
            .is_err()
        {
            self.ignored_sigterm = true;
            self.stage.journal.step(&format!(
                "no exit within {} of SIGTERM: killed",
                Short(STOP_GRACE)
            ));
            for target in targets {
                self.stage.kill(target).await;
            }
        }
        Ok(())
    }

    async fn wait_for(&mut self, condition: &Condition) -> Played {
        let started = Instant::now();
        let patience = condition.time_limit().unwrap_or(self.plan.patience);
        let holds = |lab: &Lab<'_>| condition.0.iter().any(|test| lab.passes(test, started));
        // With every member crashed, only time can still pass.
        let is_hopeless =
            |lab: &Lab<'_>| condition.time_limit().is_none() && lab.stage.all_members_crashed();
        let waited = self
            .wait_until(patience, |lab| holds(lab) || is_hopeless(lab))
            .await?;
        let hints = condition.0.iter().filter_map(|test| match test {
            Test::Logs(target, event) => Some(format!(
                "; of what {target} logged, the nearest is {}",
                self.stage.journal.nearest_event(target, event)?
            )),
            _ => None,
        });
        Ok(waited
            .map_err(|reason| reason + &hints.collect::<String>())
            .and_then(|()| {
                if is_hopeless(self) && !holds(self) {
                    Err("every member has exited".to_owned())
                } else {
                    Ok(())
                }
            }))
    }

    fn passes(&self, test: &Test, waiting_since: Instant) -> bool {
        let counts = self.observer.counts_since(waiting_since);
        match test {
            Test::Elapsed(time) => waiting_since.elapsed() >= *time,
            Test::Done => {
                !self.stage.is_running(&Target(PRODUCER.to_owned()))
                    && self.observer.all_committed_since(waiting_since)
            }
            Test::Count(measure, bound) => {
                counts.is_some_and(|counts| bound.admits(measure.of(counts)))
            }
            Test::Logs(target, event) => self.stage.journal.has_logged(target, event),
            Test::Exits(target) => !self.stage.is_running(target),
            Test::Blind(time) => {
                waiting_since.elapsed() >= *time
                    && counts.is_some_and(|counts| counts.members.is_none())
            }
        }
    }

    /// Keeps sampling meanwhile, so that no member comes and goes unseen.
    async fn wait_until(&mut self, patience: Duration, holds: impl Fn(&Self) -> bool) -> Played {
        let started = Instant::now();
        loop {
            // In this order: a sample taken after an exit has all that the process did.
            self.stage.reap().await?;
            // A slow broker must not stretch a pause: the next step may have to meet a call in flight.
            let time_left = patience.saturating_sub(started.elapsed());
            _ = tokio::time::timeout(time_left, self.observer.sample(&self.stage)).await;
            self.progress.set_message(format!(
                "{}  {}",
                self.observer.summary(),
                self.stage.journal.last()
            ));
            let is_late = started.elapsed() >= patience;
            if is_late {
                self.stage.reap().await?;
            }
            if holds(self) {
                return Ok(Ok(()));
            }
            if is_late {
                return Ok(Err(format!(
                    "not within {} ({})",
                    Short(patience),
                    self.observer.summary()
                )));
            }
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }
}
