//! Plays the trials of one check, in the order and the company that each can bear.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use broker::{Cluster, Progress};
use player::scenario::{Scenario, Timing};
use player::subject::Subject;
use player::{Stack, side_by_side};
use tokio_util::sync::CancellationToken;

use crate::clients::Clients;
use crate::examiner::Examiner;
use crate::explore::Exploration;
use crate::grade::Grade;
use crate::judge::{Concern, Judge, usual_causes};
use crate::poll_interval::Told;

pub const USUAL_POLL_INTERVAL: Duration = Duration::from_secs(10);

pub struct Series<'a> {
    /// At least one.
    pub trials: &'a [Scenario],
    /// It follows the trials.
    pub exploration: Option<Exploration>,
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

impl Series<'_> {
    /// The grades in the order of the trials, up to the first if that finds the program not wired
    /// up. `on_grade` gets each as its trial ends. After a shutdown, any may be missing.
    pub async fn run(
        &self,
        mut subject: Subject,
        shutdown: &CancellationToken,
        on_grade: impl Fn(&Grade) + Sync,
    ) -> Result<Vec<Grade>> {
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
        subject.shares_broker =
            cluster.is_some() && jobs > 1 && (trials.len() > 2 || self.exploration.is_some());
        let subject = Arc::new(subject);
        let causes = usual_causes()?;
        for trial in trials {
            for key in trial.causes.keys() {
                let nearest = settings::nearest(key, causes.keys().map(String::as_str));
                let (name, nearest) = (&trial.name, nearest.unwrap_or_default());
                ensure!(
                    causes.contains_key(key),
                    "{name}: there is no cause {key}; the nearest is {nearest}"
                );
            }
        }
        let judge = Judge {
            causes,
            subject: &subject,
            timing,
            clients: Clients::known()?,
            told: Told::new(&subject, self.is_poll_interval_given),
            fail_on: self.fail_on,
            strict: self.strict,
            is_wired: false,
        };
        let mut examiner = Examiner {
            judge,
            subject: &subject,
            stack: self.stack,
            cluster,
            jobs: jobs.into(),
            extra_time: Duration::ZERO,
            logs: self.logs,
            progress: self.progress,
            on_grade: &on_grade,
        };

        // One trial goes alone: a program that is not wired up would fail them all for the same reason.
        let (started, abort) = (Instant::now(), shutdown.child_token());
        let mut grades = Vec::from_iter(examiner.grade(trials[0].clone(), &abort).await?);
        if grades.iter().any(|grade| grade.wiring_advice().is_some()) {
            return Ok(grades);
        }
        examiner.judge.is_wired = true;
        // A program that is slow to start, as a JVM is, is slower still beside others of its kind.
        examiner.extra_time = started.elapsed().min(Duration::from_secs(60)) * jobs.into();
        // The longest stand last, and start first. A real broker restarts for all, so that goes alone.
        let (alone, mut together): (Vec<_>, Vec<_>) = (trials[1..].iter().rev())
            .partition(|trial| cluster.is_some() && trial.restarts_broker());
        if timing.poll_interval > USUAL_POLL_INTERVAL {
            together.sort_by_key(|trial| !trial.tests_poll_interval);
        }
        for (trials, jobs) in [(together, jobs), (alone, 1)] {
            let play = async |trial: &Scenario| examiner.grade(trial.clone(), &abort).await;
            for result in side_by_side(trials.into_iter(), jobs.into(), play) {
                grades.extend(result?);
            }
        }
        grades.sort_by_key(|grade| trials.iter().position(|it| it.name == grade.trial.name));
        if let Some(exploration) = self.exploration {
            grades.extend(examiner.explore(exploration, &abort)?);
        }
        Ok(grades)
    }
}
