//! Plays one trial against the program, and grades it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use broker::{Cluster, Progress};
use player::scenario::Scenario;
use player::subject::Subject;
use player::{Plan, Recording, Stack};
use tokio_util::sync::CancellationToken;

use crate::grade::Grade;
use crate::judge::Judge;
use crate::surroundings::obstacle;
use crate::suspicion::Suspicion;

pub(crate) struct Examiner<'a> {
    pub(crate) judge: Judge<'a>,
    pub(crate) subject: &'a Arc<Subject>,
    pub(crate) stack: &'static Stack,
    pub(crate) cluster: Option<&'a Cluster>,
    /// How many trials may run at once.
    pub(crate) jobs: usize,
    /// Added to each step's timeout.
    pub(crate) extra_time: Duration,
    pub(crate) logs: &'a Path,
    pub(crate) progress: &'a dyn Progress,
    pub(crate) on_grade: &'a (dyn Fn(&Grade) + Sync),
}

impl Examiner<'_> {
    /// `None` if `abort` came first. An error cancels it.
    pub(crate) async fn grade(
        &self,
        trial: Scenario,
        abort: &CancellationToken,
    ) -> Result<Option<Grade>> {
        let (run, findings) = if let Some(cause) = obstacle(&trial, self.subject, self.cluster) {
            let finding = self.judge.describe(&trial, Suspicion::new(cause), None);
            (Recording::default(), vec![finding])
        } else {
            let mut plan = Plan::for_subject(&trial, self.stack, self.subject, self.judge.timing);
            plan.step_timeout += self.extra_time;
            let logs = self.logs.join(&trial.name);
            let played = player::play(&plan, self.cluster, &logs, self.progress, abort).await?;
            let Some(run) = played else {
                return Ok(None);
            };
            let findings = self.judge.find(&trial, &run);
            (run, findings)
        };
        let grade = Grade {
            trial,
            run,
            findings,
        };
        (self.on_grade)(&grade);
        Ok(Some(grade))
    }
}
