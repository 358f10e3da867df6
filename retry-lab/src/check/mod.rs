//! `retry-lab check`: the user's own consumer, through the trials.

mod card;
mod causes;
mod trials;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use card::{Concern, Grade};
use common::Shutdown;
use common::settings::Millis;
use common::time::Short;
use futures_util::{StreamExt, stream};
use trials::{Timing, Trial};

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
        ignore_case = true
    )]
    trials: Vec<Trial>,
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
    #[arg(long, short, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u8).range(1..=9))]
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
    let Some(cluster) = shutdown
        .run_until_cancelled(args.broker.connect())
        .await
        .transpose()?
    else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster.as_ref();
    let timing = Timing::new(args.poll_interval.0, cluster);
    ensure!(
        timing.session <= timing.poll_interval,
        "--poll-interval must be {} or more: the broker takes no shorter session timeout",
        Short(timing.session)
    );
    let mut logs = output::log_folder(args.logs.as_deref())?;
    let (folder, progress, abort) = (
        logs.path().to_owned(),
        Progress::default(),
        shutdown.child_token(),
    );
    let grade = async |trial: Trial, extra_patience: Duration| -> Result<Option<Grade>> {
        if abort.is_cancelled() {
            return Ok(None);
        }
        let program = Program::Command(args.command[0].clone(), args.command[1..].to_vec());
        let mut plan = trial.plan(program, timing, cluster);
        plan.patience += extra_patience;
        let outcome = lab::run(
            &plan,
            cluster,
            &folder.join(trial.to_string()),
            &progress.start(&trial.to_string()),
            &abort,
        )
        .await;
        let grade = outcome
            .inspect_err(|_| abort.cancel())?
            .map(|outcome| Grade::new(trial, outcome, &args.fail_on, cluster.is_none()));
        if let Some(grade) = grade.as_ref().filter(|_| args.json) {
            progress.say(&grade.json());
        }
        Ok(grade)
    };

    // One trial goes alone: a program that is not wired up would fail all nine for the same reason.
    let mut chosen = Trial::ALL
        .into_iter()
        .filter(|trial| args.trials.is_empty() || args.trials.contains(trial));
    let started = Instant::now();
    let mut grades =
        Vec::from_iter(grade(chosen.next().unwrap_or(Trial::Steady), Duration::ZERO).await?);
    // A program that is slow to start, as a JVM is, is slower still beside others of its kind.
    let extra_patience = started.elapsed().min(Duration::from_secs(60)) * args.jobs.into();
    logs.disable_cleanup(true);
    let mut not_run: Vec<Trial> = chosen.collect();
    if grades.iter().all(Grade::is_wired_up) {
        // The longest stand last, and start first.
        let results: Vec<_> = stream::iter(not_run.drain(..).rev())
            .map(|trial| grade(trial, extra_patience))
            .buffer_unordered(args.jobs.into())
            .collect()
            .await;
        grades.extend(
            results
                .into_iter()
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten(),
        );
    }
    if shutdown.is_cancelled() {
        return Ok(INTERRUPTED.into());
    }
    grades.sort_by_key(Grade::trial);
    if !args.json {
        say(&card::text(&grades, &not_run));
    } else if let Some(advice) = grades.iter().find_map(Grade::wiring_advice) {
        note(advice);
    }
    note(&format!("Your program's logs are in {}", folder.display()));
    Ok(ExitCode::from(u8::from(!grades.iter().all(Grade::passed))))
}
