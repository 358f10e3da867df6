//! Measures kafka-retry against what is possible, and against its peers. See docs/benchmarks.md.

mod delay;
mod handler;
mod measure;
mod plan;
mod programs;
mod report;
mod rounds;
mod subjects;
mod topic;

use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};

use crate::plan::{Subject, Workload};
use crate::programs::{Program, workspace};
use crate::rounds::Bench;

/// Beside the usual broker's, so that both can run.
const OWN_BROKER_PORT: &str = "31090";

/// Measures kafka-retry and its peers on a real Kafka. Needs Linux, Java 17, Maven and Go.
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
    /// How often a subject runs a workload. No-op runs three times as often; no-op-10x, and peers that are far behind, once
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Records in the backlog. A subject that is through it early reads it again
    #[arg(long, default_value_t = 5_000_000, value_parser = value_parser!(u64).range(100_000..=1_000_000_000))]
    records: u64,
    /// How long each run is timed, after its warm-up
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Runs one trial, given as JSON, in this process
    #[arg(long, hide = true)]
    trial: Option<String>,
}

pub fn main() -> Result<ExitCode> {
    let options = Options::parse();
    if let Some(trial) = &options.trial {
        let measurement = measure::run(serde_json::from_str(trial)?)?;
        println!("{}", serde_json::to_string(&measurement)?);
        return Ok(ExitCode::SUCCESS);
    }
    ensure!(
        !cfg!(debug_assertions),
        "a debug build's figures mean nothing: add --release"
    );
    let plan: Vec<(Workload, Vec<Subject>)> =
        chosen(&options.workloads, Workload::value_variants())
            .into_iter()
            .map(|workload| (workload, chosen(&options.subjects, workload.subjects())))
            .filter(|(_, subjects)| !subjects.is_empty())
            .collect();
    ensure!(
        !plan.is_empty(),
        "none of these subjects runs any of these workloads: docs/benchmarks.md says which do"
    );
    let given = options
        .bootstrap_server
        .clone()
        .or(std::env::var("TEST_BOOTSTRAP_SERVER").ok());
    let Some(bootstrap_server) = given else {
        return run_again_beside_a_broker();
    };

    let subjects = plan.iter().flat_map(|(_, subjects)| subjects);
    let programs: std::collections::BTreeSet<Program> =
        subjects.map(|subject| Program::of(*subject)).collect();
    programs.into_iter().try_for_each(Program::build)?;
    let bench = Bench {
        options: &options,
        bootstrap_server,
    };
    let rows = report::rows(&bench.run(&plan)?);

    print!("{}", report::markdown(&rows));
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
