//! Plays seeded timelines of several faults each, and shrinks the first that fails to a trial file.

mod shrink;
mod timeline;

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cluster::lock;
use player::scenario::{Need, Reader, Scenario};
use player::subject::Sink;
use player::{Recording, side_by_side};
use tokio_util::sync::CancellationToken;

use self::shrink::shrink;
use self::timeline::{Fault, Means, as_trial, generate};
use crate::examiner::Examiner;
use crate::grade::Grade;
use crate::surroundings::lacks;

/// What the report calls the whole of it.
pub const EXPLORE: &str = "explore";

#[derive(Clone, Copy)]
pub struct Exploration {
    /// No timeline begins after this.
    pub time: Duration,
    /// That of the first timeline. The others count up from it.
    pub seed: u64,
}

impl Examiner<'_> {
    fn file_of(&self, name: &str) -> PathBuf {
        self.logs.join(format!("{name}.toml"))
    }

    /// It is kept beside its logs.
    fn trial(&self, name: &str, faults: &[Fault]) -> Result<Scenario> {
        let reader = Reader {
            find_service: |name| Err(name.to_owned()),
            timing: Some(self.judge.timing),
        };
        let file = self.file_of(name);
        let written = std::fs::write(&file, as_trial(faults));
        written.with_context(|| format!("cannot write {}", file.display()))?;
        reader.read(&file)
    }

    /// The shrunk timeline's grade, or else the sum of all. `None` if `abort` came before any ended.
    pub(crate) fn explore(
        &self,
        exploration: Exploration,
        abort: &CancellationToken,
    ) -> Result<Option<Grade>> {
        let means = Means {
            has_calls: lacks(self.subject, Need::Calls).is_none(),
            has_statuses: lacks(self.subject, Need::HttpStatus).is_none(),
            has_output_topic: matches!(self.subject.sink, Sink::Topic(_)),
            // A real one serves all the timelines that run.
            can_restart_broker: self.cluster.is_none(),
        };
        let (started, enough) = (Instant::now(), abort.child_token());
        let play = async |seed: u64| {
            let faults = generate(seed, means);
            let trial = self.trial(&format!("{EXPLORE}-{seed}"), &faults)?;
            let grade = self.grade(trial, &enough).await?;
            if grade.as_ref().is_some_and(|it| !it.passed()) {
                enough.cancel();
            }
            anyhow::Ok(grade.map(|grade| (grade, faults)))
        };
        let seeds = (exploration.seed..)
            .take_while(|_| started.elapsed() < exploration.time && !enough.is_cancelled());
        let mut grades = Vec::new();
        for result in side_by_side(seeds, self.jobs, play) {
            grades.extend(result?);
        }
        let count = grades.len();
        let mut grade = match grades.iter().position(|(grade, _)| !grade.passed()) {
            Some(index) => {
                let (grade, faults) = grades.swap_remove(index);
                self.narrow_down(grade, faults, abort)?
            }
            None => {
                let Some(mut sum) = sum(grades.into_iter().map(|(grade, _)| grade)) else {
                    return Ok(None);
                };
                let seed = exploration.seed;
                sum.trial.question =
                    format!("What if faults meet, in {count} timelines from the seed {seed}?");
                sum
            }
        };
        grade.trial.name = EXPLORE.to_owned();
        grade.run.seconds = started.elapsed().as_secs_f64().round();
        (self.on_grade)(&grade);
        Ok(Some(grade))
    }

    /// The grade of the fewest faults that show the same finding. After `abort`, the fewest so far.
    fn narrow_down(
        &self,
        grade: Grade,
        faults: Vec<Fault>,
        abort: &CancellationToken,
    ) -> Result<Grade> {
        let name = grade.trial.name.clone();
        let failing = grade.findings.iter().find(|it| it.fails);
        let finding = failing.map(|it| it.finding).unwrap_or_default();
        let count = faults.len();
        self.progress.note(&format!(
            "{name} shows {finding} with {count} faults. Looking for fewer."
        ));
        let (fewest, tries) = (Mutex::new((grade, faults.clone())), AtomicU32::new(1));
        let shows = async |faults: Vec<Fault>| {
            let trial = self.trial(&format!("{name}-{}", tries.fetch_add(1, Relaxed)), &faults)?;
            let has_it = |it: &Grade| {
                it.findings
                    .iter()
                    .any(|it| it.fails && it.finding == finding)
            };
            let Some(grade) = self.grade(trial, abort).await?.filter(has_it) else {
                return Ok(false);
            };
            let mut fewest = lock(&fewest);
            if faults.len() < fewest.1.len() {
                *fewest = (grade, faults);
            }
            Ok(true)
        };
        shrink(faults, self.jobs, shows)?;

        let (mut grade, _) = fewest.into_inner().unwrap_or_else(|it| it.into_inner());
        let file = self.file_of(&grade.trial.name);
        for found in grade.findings.iter_mut().filter(|it| it.fails) {
            found.cause += &format!(" To play it again: --trial {}", file.display());
        }
        Ok(grade)
    }
}

/// The counts added up, and each kind of finding as the first timeline had it.
fn sum(grades: impl Iterator<Item = Grade>) -> Option<Grade> {
    let mut sum = None;
    for grade in grades {
        let name = grade.trial.name.clone();
        let sum = sum.get_or_insert(Grade {
            trial: grade.trial,
            run: Recording::default(),
            findings: Vec::new(),
        });
        for (measure, count) in grade.run.counts.0 {
            *sum.run.counts.0.entry(measure).or_default() += count;
        }
        for mut found in grade.findings {
            if sum.findings.iter().all(|it| it.finding != found.finding) {
                found.cause += &format!(" It was first seen in {name}.");
                sum.findings.push(found);
            }
        }
    }
    sum
}
