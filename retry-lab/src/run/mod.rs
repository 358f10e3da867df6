//! `retry-lab list` and `retry-lab run`.

mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use common::Shutdown;
use futures_util::{StreamExt, stream};
use report::Report;

use crate::broker::{self, Cluster};
use crate::lab::{self, Plan};
use crate::output::{self, INTERRUPTED, Progress, note, say};
use crate::overrides::{self, Override};
use crate::scenario::{self, Scenario, check_not_managed};
use crate::services::{MOCK_SERVICE, PRODUCER_SERVICE};

const EXAMPLES: &str = "\
Examples:
  retry-lab run poll-violation
  retry-lab run poll-violation --speed 60 --set KAFKA_MAX_POLL_INTERVAL_MS=5m --set DURATION_SLEEP_SERVICE_FAIL=20s
  retry-lab run --all --jobs 4 --json
  retry-lab run my-scenario.toml --bootstrap-server 127.0.0.1:29092

Exit codes: 0 as expected, 1 not, 2 bad use.";

#[derive(clap::Args)]
pub(crate) struct ListArgs {
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Built-in scenarios, or files
    #[arg(
        value_name = "NAME|FILE",
        required_unless_present = "all",
        conflicts_with = "all"
    )]
    scenarios: Vec<PathBuf>,
    /// Every built-in scenario
    #[arg(long)]
    all: bool,
    /// Set a variable: of one service, or of each that has it
    #[arg(long = "set", value_name = "[SERVICE.]VARIABLE=VALUE")]
    overrides: Vec<Override>,
    /// Divide every duration by N
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_speed)]
    speed: f64,
    /// Run so many at once
    #[arg(long, short, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u8).range(1..=32))]
    jobs: u8,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
    /// Keep the logs, in a new folder inside this one. Without it they are kept only after a surprise
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    #[command(flatten)]
    broker: broker::Args,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    let speed = common::settings::clean(text)
        .trim_end_matches(['x', 'X', '×'])
        .parse()
        .ok();
    speed
        .filter(|speed| (0.01..=10_000.0).contains(speed))
        .ok_or("expected a number from 0.01 to 10000")
}

pub(crate) fn list(args: &ListArgs) -> Result<ExitCode> {
    let scenarios = scenario::built_in()?;
    if args.json {
        for Scenario {
            name,
            question,
            services,
            needs_real_kafka,
            ..
        } in &scenarios
        {
            let lesson = services.consumer.lesson();
            say(&serde_json::json!({ "scenario": name, "lesson": lesson, "question": question, "needs_real_kafka": needs_real_kafka }).to_string());
        }
    } else {
        let rows = scenarios.into_iter().map(|scenario| {
            let mark = if scenario.needs_real_kafka.is_some() {
                " (needs real Kafka)"
            } else {
                ""
            };
            vec![scenario.name, scenario.question + mark]
        });
        say(&output::table(&["scenario", "question"], rows.collect(), 2));
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn run(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let scenarios = if args.all {
        scenario::built_in()?
    } else {
        args.scenarios
            .iter()
            .map(|name| scenario::load(name))
            .collect::<Result<_>>()?
    };
    let consumers = scenarios.iter().map(|scenario| scenario.services.consumer);
    overrides::check_all_apply(
        &args.overrides,
        &consumers
            .chain([&PRODUCER_SERVICE, &MOCK_SERVICE])
            .collect::<Vec<_>>(),
    )?;
    args.overrides
        .iter()
        .try_for_each(|set| match set.variable.as_str() {
            // A file may hold one, since it comes with lines pasted from Compose.
            "KAFKA_GROUP_ID" => Err("each run has a new group of its own".to_owned()),
            variable => check_not_managed(variable),
        })
        .map_err(|reason| anyhow!("--set: {reason}"))?;
    let Some(cluster) = shutdown
        .run_until_cancelled(args.broker.connect())
        .await
        .transpose()?
    else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster.as_ref();
    let plans = scenarios.iter().map(|scenario| {
        Plan::of_scenario(scenario, &args.overrides, args.speed, cluster)
            .with_context(|| scenario.name.clone())
    });
    let plans = plans.collect::<Result<Vec<_>>>()?;

    let mut logs = output::log_folder(args.logs.as_deref())?;
    let progress = Progress::default();
    // An error ends the other runs too, but they still clean up after themselves.
    let abort = shutdown.child_token();
    let runs = scenarios
        .iter()
        .zip(&plans)
        .enumerate()
        .map(|(index, (scenario, plan))| {
            let is_repeat = scenarios[..index]
                .iter()
                .any(|earlier| earlier.name == scenario.name);
            let folder = logs.path().join(if is_repeat {
                format!("{}-{}", scenario.name, index + 1)
            } else {
                scenario.name.clone()
            });
            let (progress, abort) = (&progress, &abort);
            async move {
                (
                    index,
                    run_one(scenario, plan, cluster, &folder, progress, abort).await,
                )
            }
        });
    let mut runs = stream::iter(runs).buffer_unordered(args.jobs.into());
    let (mut reports, mut first_error) = (Vec::new(), None);
    while let Some((index, result)) = runs.next().await {
        match result {
            Ok(Some(report)) => {
                if !progress.say(&if args.json {
                    report.json()
                } else {
                    report.text()
                }) {
                    abort.cancel();
                }
                reports.push((index, report));
            }
            Ok(None) => {}
            Err(error) => {
                abort.cancel();
                first_error.get_or_insert(error);
            }
        }
    }
    drop(runs);
    reports.sort_by_key(|(index, _)| *index);
    let reports: Vec<Report<'_>> = reports.into_iter().map(|(_, report)| report).collect();
    let surprised = reports
        .iter()
        .any(|report| report.as_expected() == Some(false));
    if surprised || args.logs.is_some() {
        logs.disable_cleanup(true);
        note(&format!("The logs are in {}", logs.path().display()));
    }
    match first_error {
        Some(error) => return Err(error),
        None if abort.is_cancelled() => return Ok(INTERRUPTED.into()),
        None if reports.iter().all(|report| report.as_expected().is_none()) => {
            bail!("nothing ran: name a real Kafka with --bootstrap-server")
        }
        None if reports.len() > 1 && !args.json => _ = say(&report::summary(&reports)),
        None => {}
    }
    Ok(ExitCode::from(u8::from(surprised)))
}

async fn run_one<'a>(
    scenario: &'a Scenario,
    plan: &'a Plan,
    cluster: Option<&Cluster>,
    logs: &Path,
    progress: &Progress,
    shutdown: &Shutdown,
) -> Result<Option<Report<'a>>> {
    if shutdown.is_cancelled() {
        return Ok(None);
    }
    if cluster.is_none() && scenario.needs_real_kafka.is_some() {
        return Ok(Some(Report::skipped(scenario, plan)));
    }
    let outcome = lab::run(
        plan,
        cluster,
        logs,
        &progress.start(&scenario.name),
        shutdown,
    )
    .await;
    Ok(outcome
        .with_context(|| scenario.name.clone())?
        .map(|outcome| Report::judge(scenario, plan, outcome)))
}
