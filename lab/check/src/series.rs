//! Plays the trials of one check, in the order and the company that each can bear.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use broker::{Cluster, Progress};
use futures_util::{StreamExt, stream};
use player::scenario::{Scenario, Timing};
use player::subject::Subject;
use player::{Plan, Recording, Stack};
use tokio_util::sync::CancellationToken;

use crate::grade::Grade;
use crate::judge::{Concern, Judge, usual_causes};
use crate::surroundings::obstacle;
use crate::suspicion::Suspicion;

pub const USUAL_POLL_INTERVAL: Duration = Duration::from_secs(10);

pub struct Series<'a> {
    /// At least one.
    pub trials: &'a [Scenario],
    pub stack: &'static Stack,
    pub cluster: Option<&'a Cluster>,
    pub timing: Timing,
    /// Whether the user has said that the program runs with the poll interval of `timing`.
    pub is_poll_interval_given: bool,
    pub fail_on: &'a [Concern],
    pub strict: bool,
    /// How many trials may run at once.
    pub jobs: u8,
    /// Each trial's logs go into a folder in this one.
    pub logs: &'a Path,
    pub progress: &'a dyn Progress,
}

impl<'a> Series<'a> {
    /// The grades in the order of the trials, up to the first if that finds the program not wired
    /// up. `on_grade` gets each as its trial ends. After a shutdown, any may be missing.
    pub async fn run(
        &self,
        mut subject: Subject,
        shutdown: &CancellationToken,
        on_grade: impl Fn(&Grade<'_>),
    ) -> Result<Vec<Grade<'a>>> {
        let Self {
            trials,
            cluster,
            timing,
            ..
        } = *self;
        // Each trial has an embedded broker of its own, but they share a real one.
        let jobs = if cluster.is_some() && subject.has_fixed_names() {
            1
        } else {
            self.jobs
        };
        subject.shares_broker = cluster.is_some() && jobs > 1 && trials.len() > 2;
        let subject = Arc::new(subject);
        let judge = Judge {
            causes: usual_causes()?,
            subject: &subject,
            timing,
            trusts_poll_interval: self.is_poll_interval_given
                || subject.uses("poll_interval_ms")
                || !subject.sample.is_the_users,
            fail_on: self.fail_on,
            strict: self.strict,
        };

        let abort = shutdown.child_token();
        let grade = async |index: usize, extra_time: Duration| -> Result<Option<Grade<'a>>> {
            let trial = &trials[index];
            let (run, findings) = if let Some(cause) = obstacle(trial, &subject, cluster) {
                let finding = judge.describe(trial, Suspicion::new(cause));
                (Recording::default(), vec![finding])
            } else {
                let mut plan = Plan::for_subject(trial, self.stack, &subject, timing);
                plan.step_timeout += extra_time;
                let logs = self.logs.join(&trial.name);
                let Some(run) = player::play(&plan, cluster, &logs, self.progress, &abort).await?
                else {
                    return Ok(None);
                };
                let findings = judge.find(trial, &run);
                (run, findings)
            };
            let grade = Grade {
                trial,
                run,
                findings,
            };
            on_grade(&grade);
            Ok(Some(grade))
        };

        // One trial goes alone: a program that is not wired up would fail them all for the same reason.
        let started = Instant::now();
        let mut grades = Vec::from_iter(grade(0, Duration::ZERO).await?);
        // A program that is slow to start, as a JVM is, is slower still beside others of its kind.
        let extra_time = started.elapsed().min(Duration::from_secs(60)) * jobs.into();
        if grades.iter().all(|grade| grade.wiring_advice().is_none()) {
            // The longest stand last, and start first. A real broker restarts for all, so that goes alone.
            let (alone, mut together): (Vec<_>, Vec<_>) = (1..trials.len())
                .rev()
                .partition(|&index| cluster.is_some() && trials[index].restarts_broker());
            if timing.poll_interval > USUAL_POLL_INTERVAL {
                together.sort_by_key(|&index| !trials[index].tests_poll_interval);
            }
            for (indexes, jobs) in [(together, jobs), (alone, 1)] {
                let runs = stream::iter(indexes).map(|index| grade(index, extra_time));
                let results: Vec<_> = runs.buffer_unordered(jobs.into()).collect().await;
                for result in results {
                    grades.extend(result?);
                }
            }
        }
        grades.sort_by_key(|grade| trials.iter().position(|it| it.name == grade.trial.name));
        Ok(grades)
    }
}
