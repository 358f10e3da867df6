//! Writes the topics, and has the subjects take turns on them.

use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};

use crate::Options;
use crate::delay::DelayProxy;
use crate::plan::{
    BACKOFF_MS, CONCURRENCY, Content, Measurement, Overload, Subject, Trial, Workload, name,
};
use crate::programs::{self, Program};
use crate::report::Results;
use crate::topic::{self, Topic};

const STEADY_RECORDS_PER_SECOND: u32 = 5000;
/// The bare loop needs about so many for the far workloads' 100,000 records.
const FAR_ROUND_TRIPS: u32 = 35;
/// Of five cycles each.
const CPU_STEPS: u32 = 20_000;

/// With all 1,000 calls at once, each would wait for twice the timeout.
const OVERLOAD: Overload = Overload {
    workers: 50,
    queue: 1000,
    timeout_ms: 100,
};

pub(crate) struct Bench<'a> {
    pub(crate) options: &'a Options,
    pub(crate) bootstrap_server: String,
}

impl Bench<'_> {
    pub(crate) fn run(&self, plan: &[(Workload, Vec<Subject>)]) -> Result<Results> {
        let mut results = Results::new();
        for alike in plan.chunk_by(|one, next| self.content(one.0) == self.content(next.0)) {
            let backlog = self.backlog(alike[0].0)?;
            for (workload, subjects) in alike {
                self.run_workload(*workload, subjects, backlog.as_ref(), &mut results)?;
            }
        }
        Ok(results)
    }

    fn content(&self, workload: Workload) -> Content {
        workload.content(self.options.records)
    }

    fn backlog(&self, workload: Workload) -> Result<Option<Topic>> {
        if workload == Workload::BadKeys {
            return Ok(None);
        }
        let content = self.content(workload);
        eprintln!("{}: writing {} records", name(&workload), content.records);
        let topic = Topic::create(&self.bootstrap_server, content, 5)?;
        topic.fill()?;
        Ok(Some(topic))
    }

    /// The subjects take turns, so that a slow minute of the machine does not fall on one of them.
    fn run_workload(
        &self,
        workload: Workload,
        subjects: &[Subject],
        backlog: Option<&Topic>,
        results: &mut Results,
    ) -> Result<()> {
        let rounds = |subject: &Subject| workload.rounds(*subject, self.options.rounds);
        for round in 1..=subjects.iter().map(rounds).max().unwrap_or(0) {
            for &subject in subjects.iter().filter(|it| round <= rounds(it)) {
                let label = format!("{}, round {round}, {}", name(&workload), name(&subject));
                let measurement = match backlog {
                    Some(topic) => self.run_trial(workload, subject, topic),
                    None => self.run_steady_trial(workload, subject),
                };
                let measurement = measurement.context(label.clone())?;
                eprintln!("{label}: {:.0} records/s", measurement.rate());
                results
                    .entry((workload, subject))
                    .or_default()
                    .push(measurement);
            }
        }
        Ok(())
    }

    fn run_steady_trial(&self, workload: Workload, subject: Subject) -> Result<Measurement> {
        let topic = Topic::create(&self.bootstrap_server, self.content(workload), 1)?;
        let stop = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let feeder = scope.spawn(|| topic.feed(STEADY_RECORDS_PER_SECOND, &stop));
            let measurement = self.run_trial(workload, subject, &topic);
            stop.store(true, Relaxed);
            feeder
                .join()
                .map_err(|_| anyhow!("the producer panicked"))?
                .and(measurement)
        })
    }

    fn run_trial(
        &self,
        workload: Workload,
        subject: Subject,
        topic: &Topic,
    ) -> Result<Measurement> {
        let cpu_steps = match workload {
            Workload::Cpu => CPU_STEPS,
            _ => 0,
        };
        let proxy = (workload.round_trip()).map(|it| DelayProxy::start(&self.bootstrap_server, it));
        let proxy = proxy.transpose()?;
        let server = proxy
            .as_ref()
            .map_or(&self.bootstrap_server, |it| &it.address);
        let round_trip = workload.round_trip().unwrap_or_default();
        let whole_backlog_seconds = (round_trip * FAR_ROUND_TRIPS).as_secs_f64();
        let trial = Trial {
            subject,
            bootstrap_server: server.clone(),
            topic: topic.name.clone(),
            group: topic::unique_name(),
            records: topic.content.records,
            seconds: f64::max(self.options.seconds.into(), whole_backlog_seconds),
            warm_up_seconds: warm_up_seconds(workload, subject),
            whole_topic: workload == Workload::NoOp10x,
            call_ms: workload.call_ms(),
            cpu_steps,
            failure_percent: if workload == Workload::Flaky { 10 } else { 0 },
            steady: workload == Workload::BadKeys,
            has_bad_records: matches!(workload, Workload::BadKeys | Workload::Failing),
            overload: (workload == Workload::Overloaded).then_some(OVERLOAD),
            keys: topic.content.keys,
            concurrency: CONCURRENCY,
            backoff_ms: BACKOFF_MS,
        };
        let output = programs::command(subject)?
            .arg(serde_json::to_string(&trial)?)
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(
            output.status.success(),
            "the subject ended with {}",
            output.status
        );
        let measurement: Measurement =
            serde_json::from_slice(&output.stdout).context("the subject printed no measurement")?;
        ensure!(
            measurement.faults == 0,
            "{} records were skipped, repeated or out of order",
            measurement.faults
        );
        ensure!(
            measurement.records > 0 || workload == Workload::Overloaded,
            "no record was handled after the warm-up"
        );
        let bytes = measurement.records * topic.content.value_bytes as u64;
        ensure!(
            proxy.is_none_or(|proxy| proxy.relayed_bytes() >= bytes),
            "the records went round the delay proxy: the broker must advertise {}",
            self.bootstrap_server
        );
        Ok(measurement)
    }
}

fn warm_up_seconds(workload: Workload, subject: Subject) -> f64 {
    match (Program::of(subject), workload) {
        (_, Workload::NoOp10x) => 0.0,
        // The time that the library takes to find its fetch size counts.
        _ if workload.round_trip().is_some() => 0.0,
        (_, Workload::Overloaded | Workload::Failing) => 10.0,
        // A cold JVM falls behind a steady producer, and that backlog must not count as latency.
        (Program::Java, Workload::BadKeys) => 20.0,
        // Spring's three threads sleep through these, compiled or not.
        (Program::Java, _) if subject == Subject::SpringKafka && workload.call_ms() > 0 => 1.0,
        (Program::Java, _) => 5.0,
        _ => 1.0,
    }
}
