//! Plays a timeline with real processes on a topic of its own, and audits what the group did.

mod journal;
mod observer;
mod plan;
mod stage;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use audit::Audit;
use common::Shutdown;
use common::kafka::Topic;
use common::time::Short;
use indicatif::ProgressBar;
pub(crate) use journal::Entry;
use mock_service::api::{Faults, LedgerSummary};
use nix::sys::signal::Signal;
use observer::{Observer, SAMPLE_INTERVAL};
pub(crate) use plan::{Plan, Program};
use stage::Stage;

use crate::broker::{Broker, Cluster};
use crate::output::Progress;
use crate::process::STOP_GRACE;
use crate::scenario::{Condition, Counts, Measure, Step, Target, Test};
use crate::services::{MOCK, PRODUCER, PRODUCER_SERVICE, variables};

/// What a run ended with.
#[derive(Default)]
pub(crate) struct RunResult {
    pub(crate) counts: Counts,
    pub(crate) audit: Audit,
    pub(crate) ledger: LedgerSummary,
    pub(crate) timeline: Vec<Entry>,
    /// The step at which the timeline was given up, and why.
    pub(crate) stalled: Option<(Step, String)>,
    /// Whether a member had to be killed, because it outlived SIGTERM.
    pub(crate) ignored_sigterm: bool,
    pub(crate) member_logs: BTreeMap<Target, PathBuf>,
    pub(crate) was_embedded: bool,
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
/// An error cancels `shutdown`, which ends the runs beside this one. They still clean up.
pub(crate) async fn run(
    plan: &Plan,
    cluster: Option<&Cluster>,
    logs: &Path,
    progress: &Progress,
    shutdown: &Shutdown,
) -> Result<Option<RunResult>> {
    if shutdown.is_cancelled() {
        return Ok(None);
    }
    let progress = &progress.start(&plan.name);
    let mut broker = Broker::new(cluster, true).inspect_err(|_| shutdown.cancel())?;
    let result = async {
        let partitions = Topic::read(&PRODUCER_SERVICE.env(&plan.producer))?.partitions;
        for topic in [&plan.topic, &plan.dead_letter_topic] {
            broker.create_topic(topic, partitions).await?;
        }
        // Dropping the run kills its processes.
        let played = shutdown.run_until_cancelled(play(plan, &broker, logs, progress));
        played.await.transpose()
    }
    .await;
    progress.set_message("cleaning up");
    broker.clean_up(&plan.group).await;
    result.inspect_err(|_| shutdown.cancel())
}

async fn play(
    plan: &Plan,
    broker: &Broker<'_>,
    logs: &Path,
    progress: &ProgressBar,
) -> Result<RunResult> {
    let started = Instant::now();
    let mut stage = Stage::new(plan, broker, logs)?;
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
    let (mock, mut running) = (Target(MOCK.to_owned()), lab.stage.running());
    running.retain(|target| *target != mock);
    lab.stop(&running).await?;
    lab.stage.signal(&mock, Signal::SIGCONT);
    if !lab.stage.is_running(&mock) {
        lab.stage.start_mock().await?;
    }
    let (counts, audit, ledger) = lab.observer.conclude(&lab.stage).await?;
    lab.stage.kill_all().await;
    Ok(RunResult {
        counts,
        audit,
        ledger,
        timeline,
        stalled,
        ignored_sigterm: lab.ignored_sigterm,
        member_logs: lab.stage.member_logs,
        was_embedded: broker.is_embedded(),
        seconds: (started.elapsed().as_secs_f64() * 10.0).round() / 10.0,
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
                let has_ended = |lab: &Lab<'_>| !lab.stage.is_running(&producer);
                return self.wait_until(self.plan.step_timeout, has_ended).await;
            }
            Step::KeyPrefix(prefix) => {
                let variable = variables([("KEY_PREFIX", &prefix.0)]);
                self.stage.producer.extend(variable);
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
        let have_ended = |lab: &Lab<'_>| !targets.iter().any(|it| lab.stage.is_running(it));
        if self.wait_until(STOP_GRACE, have_ended).await?.is_err() {
            self.ignored_sigterm = true;
            let step = format!("no exit within {} of SIGTERM: killed", Short(STOP_GRACE));
            self.stage.journal.step(&step);
            for target in targets {
                self.stage.kill(target).await;
            }
        }
        Ok(())
    }

    async fn wait_for(&mut self, condition: &Condition) -> Played {
        let (started, first_counts) = (Instant::now(), OnceCell::new());
        let passes = |lab: &Lab<'_>, test: &Test| {
            let (stage, observer) = (&lab.stage, &lab.observer);
            let counts = observer.counts_since(started);
            match *test {
                Test::Elapsed(time) => started.elapsed() >= time,
                Test::Done => {
                    !stage.is_running(&Target(PRODUCER.to_owned()))
                        && observer.all_committed_since(started)
                }
                Test::Count(measure, bound) => {
                    counts.is_some_and(|it| bound.admits(it.get(measure)))
                }
                Test::Rises(measure) => counts.is_some_and(|counts| {
                    counts[measure] > first_counts.get_or_init(|| counts.clone())[measure]
                }),
                Test::Logs(ref target, ref event) => stage.journal.has_logged(target, event),
                Test::Exits(ref target) => !stage.is_running(target),
                Test::Unobserved(time) => {
                    started.elapsed() >= time
                        && counts.is_some_and(|it| it.get(Measure::Members).is_none())
                }
            }
        };
        let holds = |lab: &Lab<'_>| condition.0.iter().any(|test| passes(lab, test));
        let limit = condition.time_limit();
        // With every member crashed, only time can still pass.
        let ends = |lab: &Lab<'_>| holds(lab) || (limit.is_none() && lab.stage.all_members_crashed);
        let timeout = limit.unwrap_or(self.plan.step_timeout);
        let mut reason = match self.wait_until(timeout, ends).await? {
            Ok(()) if holds(self) => return Ok(Ok(())),
            Ok(()) => return Ok(Err("every member has exited".to_owned())),
            Err(reason) => reason,
        };
        for test in &condition.0 {
            if let Test::Logs(target, event) = test
                && let Some(nearest) = self.stage.journal.nearest_event(target, event)
            {
                reason += &format!("; of what {target} logged, the nearest is {nearest}");
            }
        }
        Ok(Err(reason))
    }

    /// Keeps sampling meanwhile, so that no member comes and goes unseen.
    async fn wait_until(&mut self, timeout: Duration, holds: impl Fn(&Lab<'_>) -> bool) -> Played {
        let started = Instant::now();
        loop {
            // In this order: a sample taken after an exit has all that the process did.
            self.stage.reap().await?;
            // A slow broker must not stretch a pause: the next step may have to meet a call in flight.
            let time_left = timeout.saturating_sub(started.elapsed());
            _ = tokio::time::timeout(time_left, self.observer.sample(&self.stage)).await;
            let (summary, last) = (self.observer.summary(), self.stage.journal.last());
            self.progress.set_message(format!("{summary}  {last}"));
            let is_late = started.elapsed() >= timeout;
            if is_late {
                self.stage.reap().await?;
            }
            if holds(self) {
                return Ok(Ok(()));
            } else if is_late {
                return Ok(Err(format!("not within {} ({summary})", Short(timeout))));
            }
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }
}
