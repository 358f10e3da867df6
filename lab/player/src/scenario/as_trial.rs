//! Fits a file to the user's program. A scenario was written for a lesson, and waits for things that
//! only that lesson does.

use std::time::Duration;

use anyhow::{Result, ensure};
use mock_service::api::Faults;
use settings::Flag;

use super::condition::{Condition, Test, Time};
use super::format::Scenario;
use super::step::Step;
use super::target::Target;
use super::timing::Timing;
use crate::stack::PRODUCER;

/// Stands in for a line of the lesson's log, or for its crash.
const MOMENT: Duration = Duration::from_secs(3);

fn wait(condition: &str) -> Result<Step> {
    condition
        .parse()
        .map(Step::Wait)
        .map_err(anyhow::Error::msg)
}

impl Scenario {
    /// A trial as it is, if all of it can be honoured. Of a scenario, the faults and the signals.
    pub fn into_trial(mut self, timing: Timing) -> Result<Self> {
        if self.services.is_none() {
            let reads_log = |step: &Step| matches!(step, Step::Wait(it) | Step::Require(it) if it.0.iter().any(|it| matches!(it, Test::Logs(..))));
            let name = &self.name;
            ensure!(
                self.expect.is_empty() && self.expect_logs.is_empty(),
                "{name}: a trial is judged by its findings, and takes no expect or expect_logs"
            );
            ensure!(
                !self.timeline.iter().any(reads_log),
                "{name}: a trial cannot wait for a line of your program's log: wait for a count, as in \"calls rises\""
            );
            return Ok(self);
        }
        // Long enough for a program that retries between two polls to be evicted.
        let idle = timing.poll_interval.mul_f64(1.5);
        let (mut steps, mut members) = (Vec::new(), Vec::<Target>::new());
        for step in std::mem::take(&mut self.timeline) {
            match step {
                Step::Wait(Condition(tests)) => {
                    let mut ends = Vec::new();
                    let tests = tests.into_iter().map(|test| match test {
                        Test::Exits(target) if target.is_member() => {
                            members.retain(|it| *it != target);
                            ends.push(Step::Kill(target));
                            Test::Elapsed(MOMENT)
                        }
                        Test::Logs(..) => Test::Elapsed(MOMENT),
                        other => other,
                    });
                    let mut condition = Condition(tests.collect());
                    if condition.time_limit().is_none() {
                        condition.0.push(Test::Idle(idle));
                    }
                    steps.push(Step::Wait(condition));
                    steps.extend(ends);
                }
                Step::Start(ref target) if target.is_member() => {
                    members.push(target.clone());
                    let count = members.len();
                    steps.extend([
                        step,
                        wait(&format!("members >= {count} or 30s unobserved"))?,
                    ]);
                }
                Step::Stop(ref target) | Step::Kill(ref target) => {
                    members.retain(|it| it != target);
                    steps.push(step);
                }
                _ => steps.push(step),
            }
        }
        // A scenario may end amid its fault. A verdict needs to see what the program makes of the rest.
        let healthy = Faults {
            percent_of_error: Some(0.0),
            percent_throttled: Some(0.0),
            percent_unanswered: Some(0.0),
            outage_ms: Some(0),
            failing: Some(Vec::new()),
            failing_keys: Some(Vec::new()),
            ..Faults::default()
        };
        steps.extend([Step::Faults(healthy), Step::Release(Flag(true))]);
        steps.extend(
            members
                .is_empty()
                .then(|| Step::Start(Target("a".to_owned()))),
        );
        steps.extend([Step::Stop(Target(PRODUCER.to_owned())), wait("done")?]);
        self.timeline = steps;
        self.step_timeout = Some(Time(Duration::from_secs(60) + idle));
        self.needs_real_kafka = None;
        Ok(self)
    }
}
