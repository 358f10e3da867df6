//! `retry-lab check`: the user's own consumer, through the trials.

mod card;
mod findings;
mod trial;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use card::Grade;
use common::Shutdown;
use common::settings::Millis;
use common::time::Short;
use findings::Concern;
use futures_util::{StreamExt, stream};
use trial::{Timing, Trial};

use crate::broker;
use crate::lab::{self, Program};
use crate::output::{self, INTERRUPTED, Progress, note, say};

const EXAMPLES: &str = "\
Your program reads its settings from these variables:
  KAFKA_BOOTSTRAP_SERVERS  KAFKA_TOPIC  KAFKA_GROUP_ID  KAFKA_MAX_POLL_INTERVAL_MS  KAFKA_SESSION_TIMEOUT_MS
  KAFKA_EXTERNAL_SERVICE_URL  SERVICE_TIMEOUT_MS  DEAD_LETTER_TOPIC
For each record it POSTs the value to that URL, with the header Idempotency-Key: <topic>-<partition>-<offset>.

Examples:
  retry-lab check -- python consumer.py
  retry-lab check --trial outage,poison --fail-on duplicated -- ./my-consumer
  retry-lab check --bootstrap-server 127.0.0.1:29092 -- java -jar consumer.jar

Exit codes: 0 passed, 1 failed, 2 bad use.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Your consumer and its arguments, after `--`
    #[arg(value_name = "COMMAND", last = true, required = true)]
    command: Vec<OsString>,
    /// Run only these trials
    #[arg(
        long = "trial",
        value_name = "TRIAL,…",
        value_delimiter = ',',
        value_parser = trial::names(),
        ignore_case = true
    )]
    trials: Vec<String>,
    /// Fail for these too. Otherwise they are only reported
    #[arg(
        long,
        value_name = "FINDING,…",
        value_delimiter = ',',
        ignore_case = true
    )]
    fail_on: Vec<Concern>,
    /// The max.poll.interval.ms that your program runs with. The outage outlasts it
    #[arg(long, value_name = "TIME", default_value = "10s")]
    poll_interval: Millis<3000>,
    /// Run so many trials at once
    #[arg(long, short, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u8).range(1..=trial::FILES.len() as i64))]
    jobs: u8,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
    /// Keep the logs in a new folder inside this one, not among the temporary files
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    #[command(flatten)]
    broker: broker::Args,
}

pub(crate) async fn check(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let Some(cluster) = shutdown.run_until_cancelled(args.broker.connect()).await else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster?;
    let cluster = cluster.as_ref();
    ensure!(
        args.poll_interval.0.as_secs() <= 15 * 60 * 60,
        "--poll-interval must be at most 15h, since the outage trial outlasts it"
    );
    let timing = Timing::new(args.poll_interval.0, cluster);
    ensure!(
        timing.session <= timing.poll_interval,
        "--poll-interval must be {} or more: the broker takes no shorter session timeout",
        Short(timing.session)
    );
    let trials = Trial::load(&args.trials, timing)?;
    let mut logs = output::log_folder(args.logs.as_deref())?;
    let folder = logs.path().to_owned();
    let (progress, abort) = (Progress::default(), shutdown.child_token());
    let grade = async |index: usize, extra_time: Duration| -> Result<Option<Grade<'_>>> {
        let trial = &trials[index];
        let mut plan = trial.plan(Program::Command(args.command.clone()), timing);
        plan.step_timeout += extra_time;
        let run = lab::run(&plan, cluster, &folder.join(trial.name), &progress, &abort).await?;
        Ok(run.map(|run| {
            let findings = findings::find(trial, &run, &args.fail_on);
            let grade = Grade {
                trial,
                run,
                findings,
            };
            if args.json {
                progress.say(&grade.json());
            }
            grade
        }))
    };

    // One trial goes alone: a program that is not wired up would fail them all for the same reason.
    let started = Instant::now();
    let mut grades = Vec::from_iter(grade(0, Duration::ZERO).await?);
    // A program that is slow to start, as a JVM is, is slower still beside others of its kind.
    let extra_time = started.elapsed().min(Duration::from_secs(60)) * args.jobs.into();
    logs.disable_cleanup(true);
    if grades.iter().all(|grade| grade.wiring_advice().is_none()) {
        // The longest stand last, and start first.
        let runs = stream::iter((1..trials.len()).rev()).map(|index| grade(index, extra_time));
        let results: Vec<_> = runs.buffer_unordered(args.jobs.into()).collect().await;
        for result in results {
            grades.extend(result?);
        }
    }
    if shutdown.is_cancelled() {
        return Ok(INTERRUPTED.into());
    }
    grades.sort_by_key(|grade| trials.iter().position(|it| it.name == grade.trial.name));
    if !args.json {
        say(&card::text(&grades, &trials[grades.len()..]));
    } else if let Some(advice) = grades.iter().find_map(Grade::wiring_advice) {
        note(advice);
    }
    note(&format!("Your program's logs are in {}", folder.display()));
    Ok(ExitCode::from(u8::from(!grades.iter().all(Grade::passed))))
}
