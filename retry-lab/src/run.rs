//! `retry-lab list` and `retry-lab run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use common::Shutdown;
use player::scenario::check_not_managed;
use player::{Plan, Runnable, side_by_side};
use report::scenario::{Report, summary};
use report::style::table;

use crate::broker_args::BrokerArgs;
use crate::catalog;
use crate::output::{self, HtmlFile, INTERRUPTED, Terminal, note, say};
use crate::overrides::{self, Override};
use crate::services::STACK;

const EXAMPLES: &str = "\
Examples:
  retry-lab run poll-violation
  retry-lab run poll-violation --speed 60 --set KAFKA_MAX_POLL_INTERVAL_MS=5m --set DURATION_SLEEP_SERVICE_FAIL=20s
  retry-lab run no-retry-loses --html run.html
  retry-lab run no-retry-loses -- python examples/python/lessons/no_retry.py
  retry-lab run --all --jobs 4 --json
  retry-lab run share-outage-drops --broker kafka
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
    /// Your program, after `--`. It runs in place of the lesson, with the lesson's variables
    #[arg(value_name = "COMMAND", last = true)]
    command: Vec<OsString>,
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
    /// Also write a page on which each run can be stepped through
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Keep the logs, in a new folder inside this one. Without it they are kept only after a surprise
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    #[command(flatten)]
    broker: BrokerArgs,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    let number = common::settings::clean(text).trim_end_matches(['x', 'X', '×']);
    let speed = (number.parse().ok()).filter(|speed| (0.01..=10_000.0).contains(speed));
    speed.ok_or("expected a number from 0.01 to 10000")
}

pub(crate) fn list(args: &ListArgs) -> Result<ExitCode> {
    let mut scenarios = catalog::scenarios()?;
    for scenario in &mut scenarios {
        if args.json {
            let json = serde_json::json!({
                "scenario": scenario.name,
                "lesson": scenario.services()?.consumer.lesson(),
                "question": scenario.question,
                "needs_real_kafka": scenario.needs_real_kafka,
            });
            say(&json.to_string());
        } else if scenario.needs_real_kafka.is_some() {
            scenario.question += " (needs real Kafka)";
        }
    }
    if !args.json {
        let rows = (scenarios.iter()).map(|it| (vec![&*it.name, &it.question], None));
        say(&table(&["scenario", "question"], &[], rows));
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn run(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let mut scenarios = match args.all {
        true => catalog::scenarios()?,
        false => Result::from_iter(args.scenarios.iter().map(|name| catalog::scenario(name)))?,
    };
    let mut running: Vec<&dyn Runnable> = vec![STACK.producer, STACK.mock];
    for scenario in &mut scenarios {
        scenario.replace_lesson(args.command.clone());
        running.push(scenario.services()?.consumer);
    }
    overrides::check_all_apply(&args.overrides, &running)?;
    for set in &args.overrides {
        // A file may hold one, since it comes with lines pasted from Compose.
        if set.variable == "KAFKA_GROUP_ID" {
            bail!("--set: each run has a new group of its own");
        }
        check_not_managed(&set.variable).map_err(|reason| anyhow!("--set: {reason}"))?;
    }
    for services in scenarios.iter_mut().flat_map(|it| &mut it.services) {
        overrides::apply_to_scenario(&args.overrides, services);
    }
    let html = HtmlFile::create(args.html.as_deref())?;
    let Some(cluster) = shutdown
        .run_until_cancelled(args.broker.connect_for_the_stack())
        .await
    else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster?;
    let cluster = cluster.as_ref();
    let mut plans = Vec::new();
    for scenario in &scenarios {
        let plan = Plan::for_service(scenario, &STACK, args.speed, cluster);
        plans.push(plan.with_context(|| scenario.name.clone())?);
    }

    let mut logs = output::log_folder(args.logs.as_deref())?;
    let (terminal, abort) = (Terminal::default(), shutdown.child_token());
    let run_one = async |index: usize| -> Result<Option<Report<'_>>> {
        let (scenario, plan) = (&scenarios[index], &plans[index]);
        let mut folder = scenario.name.clone();
        if scenarios[..index].iter().any(|it| it.name == folder) {
            folder += &format!("-{}", index + 1);
        }
        let mut run = None;
        if cluster.is_some() || scenario.needs_real_kafka.is_none() {
            let ended =
                player::play(plan, cluster, &logs.path().join(folder), &terminal, &abort).await;
            run = ended.with_context(|| scenario.name.clone())?;
        }
        if run.is_none() && abort.is_cancelled() {
            return Ok(None);
        }
        let report = Report::new(scenario, plan, run);
        let text = if args.json {
            report.json()
        } else {
            report.text()
        };
        if !terminal.say(&text) {
            abort.cancel();
        }
        Ok(Some(report))
    };
    let results = side_by_side(0..plans.len(), args.jobs.into(), run_one);
    let reports = Vec::from_iter(results.iter().flatten().flatten());
    let surprised = reports.iter().any(|it| it.as_expected() == Some(false));
    let none_ran = reports.iter().all(|it| it.as_expected().is_none());
    let summary = (reports.len() > 1 && !args.json).then(|| summary(&reports));
    if surprised || args.logs.is_some() {
        logs.disable_cleanup(true);
        note(&format!("The logs are in {}", logs.path().display()));
    }
    html.write(|| report::html::scenarios(&reports))?;
    match results.into_iter().find_map(Result::err) {
        Some(error) => return Err(error),
        None if abort.is_cancelled() => return Ok(INTERRUPTED.into()),
        None if none_ran => bail!(
            "nothing ran: start a real Kafka with --broker kafka, or name one with --bootstrap-server"
        ),
        None => _ = summary.as_deref().map(say),
    }
    Ok(ExitCode::from(u8::from(surprised)))
}
