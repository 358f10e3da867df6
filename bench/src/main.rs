//! Measures kafka-retry against what is possible, and against its peers. See docs/benchmarks.md.

mod handler;
mod plan;
mod report;
mod subjects;
mod topic;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Parser, ValueEnum, value_parser};

use crate::plan::{BACKOFF_MS, CONCURRENCY, KEYS, Measurement, Subject, Trial, Workload, name};
use crate::report::Results;
use crate::topic::Topic;

const STEADY_RECORDS_PER_SECOND: u32 = 5000;
/// A Rust subject that takes this long has stalled.
const STALLED_SECONDS: f64 = 600.0;
/// Beside the usual broker's, so that both can run.
const OWN_BROKER_PORT: &str = "31090";

/// Measures kafka-retry and its peers on a real Kafka. Needs Linux, Java 17 and Maven.
#[derive(Parser)]
struct Options {
    /// The broker. Without this or TEST_BOOTSTRAP_SERVER, one is started with scripts/kafka
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
    /// Only these workloads
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// Only these subjects
    #[arg(long, value_delimiter = ',')]
    subjects: Vec<Subject>,
    /// How often each subject runs each workload
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Records for no-op. Slow and flaky take a fifth of this
    #[arg(long, default_value_t = 5_000_000, value_parser = value_parser!(u64).range(5..=1_000_000_000))]
    records: u64,
    /// How long a peer, or bad-keys, is measured at most. The warm-up takes as long; for bad-keys, four times as long
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Runs one trial, given as JSON, in this process
    #[arg(long, hide = true)]
    trial: Option<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(trial) = &options.trial {
        println!(
            "{}",
            serde_json::to_string(&subjects::run(serde_json::from_str(trial)?)?)?
        );
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        !cfg!(debug_assertions),
        "a debug build's figures mean nothing: add --release"
    );
    let given = options
        .bootstrap_server
        .clone()
        .or(std::env::var("TEST_BOOTSTRAP_SERVER").ok());
    let Some(bootstrap_server) = given else {
        return run_again_beside_a_broker();
    };

    let workloads = chosen(&options.workloads, Workload::value_variants());
    let subjects = |workload: Workload| chosen(&options.subjects, workload.subjects());
    if workloads
        .iter()
        .flat_map(|workload| subjects(*workload))
        .any(Subject::is_peer)
    {
        build_peers()?;
    }
    let bench = Bench {
        options: &options,
        bootstrap_server,
    };
    let mut results = Results::new();
    for workload in workloads
        .into_iter()
        .filter(|workload| !subjects(*workload).is_empty())
    {
        bench.run_workload(workload, &subjects(workload), &mut results)?;
    }

    let rows = report::rows(&results);
    report::print(&rows);
    let target = workspace().join("target");
    std::fs::create_dir_all(&target)?;
    std::fs::write(
        target.join("bench.json"),
        serde_json::to_string_pretty(&rows)?,
    )?;
    eprintln!("wrote target/bench.json");
    Ok(ExitCode::SUCCESS)
}

fn chosen<T: Copy + PartialEq>(wanted: &[T], all: &[T]) -> Vec<T> {
    all.iter()
        .copied()
        .filter(|item| wanted.is_empty() || wanted.contains(item))
        .collect()
}

fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn run_again_beside_a_broker() -> Result<ExitCode> {
    let mut script = Command::new(workspace().join("scripts/kafka"));
    script
        .arg("run")
        .arg(std::env::current_exe()?)
        .args(std::env::args_os().skip(1));
    if std::env::var_os("BROKER_PORT").is_none() {
        script.env("BROKER_PORT", OWN_BROKER_PORT);
    }
    let status = script.status().context("could not run scripts/kafka")?;
    Ok(if status.success() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn build_peers() -> Result<()> {
    eprintln!("building the peers");
    let mut maven = Command::new("mvn");
    maven
        .args(["--batch-mode", "--quiet", "compile"])
        .current_dir(workspace().join("bench/peers"));
    let status = maven
        .stdout(std::io::stderr())
        .status()
        .context("the peers need Maven (mvn); or pass --subjects limit,kafka-retry")?;
    ensure!(status.success(), "Maven could not build the peers");
    Ok(())
}

struct Bench<'a> {
    options: &'a Options,
    bootstrap_server: String,
}

impl Bench<'_> {
    fn records(&self, workload: Workload) -> u64 {
        match workload {
            Workload::NoOp => self.options.records,
            Workload::Slow | Workload::Flaky => self.options.records / 5,
            Workload::BadKeys => i64::MAX as u64,
            Workload::NoOp10x => self.options.records * 10,
        }
    }

    /// The subjects take turns, so that a slow minute of the machine does not fall on one of them.
    fn run_workload(
        &self,
        workload: Workload,
        subjects: &[Subject],
        results: &mut Results,
    ) -> Result<()> {
        let backlog = (workload != Workload::BadKeys)
            .then(|| self.backlog(workload))
            .transpose()?;
        for round in 1..=self.options.rounds {
            for &subject in subjects {
                let label = format!("{}, round {round}, {}", name(&workload), name(&subject));
                let measurement = match &backlog {
                    Some(topic) => self.run_trial(workload, subject, topic),
                    None => self.run_steady_trial(workload, subject),
                };
                let measurement = measurement.context(label.clone())?;
                eprintln!(
                    "{label}: {:.0} records/s",
                    measurement.records as f64 / measurement.seconds
                );
                results
                    .entry((workload, subject))
                    .or_default()
                    .push(measurement);
            }
        }
        Ok(())
    }

    fn backlog(&self, workload: Workload) -> Result<Topic> {
        eprintln!(
            "{}: writing {} records",
            name(&workload),
            self.records(workload)
        );
        let topic = Topic::create(&self.bootstrap_server, 5)?;
        topic.fill(self.records(workload))?;
        Ok(topic)
    }

    fn run_steady_trial(&self, workload: Workload, subject: Subject) -> Result<Measurement> {
        let (topic, stop) = (
            Topic::create(&self.bootstrap_server, 1)?,
            AtomicBool::new(false),
        );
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
        let steady = workload == Workload::BadKeys;
        let is_timed = steady || subject.is_peer();
        let trial = Trial {
            subject,
            bootstrap_server: self.bootstrap_server.clone(),
            topic: topic.name.clone(),
            group: topic::unique_name(),
            records: self.records(workload),
            limit_seconds: if is_timed {
                self.options.seconds.into()
            } else {
                STALLED_SECONDS
            },
            // A cold JVM falls behind a steady producer, and that backlog must not count as latency.
            warm_up_seconds: f64::from(self.options.seconds) * if steady { 4.0 } else { 1.0 },
            call_ms: workload.call_ms(),
            failure_percent: if workload == Workload::Flaky { 10 } else { 0 },
            steady,
            keys: KEYS,
            concurrency: CONCURRENCY,
            backoff_ms: BACKOFF_MS,
        };
        let output = command_for(subject)?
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
        let Measurement {
            records, faults, ..
        } = measurement;
        ensure!(
            faults == 0,
            "{faults} records were skipped, repeated or out of order"
        );
        ensure!(
            is_timed || records == trial.records,
            "only {records} records were handled"
        );
        ensure!(
            records > 0,
            "no record was handled after the warm-up: raise --records, or --seconds"
        );
        Ok(measurement)
    }
}

fn command_for(subject: Subject) -> Result<Command> {
    if !subject.is_peer() {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("--trial");
        return Ok(command);
    }
    let mut java = Command::new("java");
    // Left to itself, a JVM grows towards a quarter of the machine's memory, needed or not.
    java.args([
        "-Xmx512m",
        "-XX:+UseParallelGC",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
    ]);
    // A folder named after the peer holds jars that go before the common ones.
    let class_path = format!("classes:{}/*:dependency/*", name(&subject));
    java.args(["-cp", &class_path, "bench.Main"])
        .current_dir(workspace().join("bench/peers/target"));
    Ok(java)
}
