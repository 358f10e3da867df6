//! `retry-lab tour`, which `make tour` runs in the repository's root.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use common::Shutdown;
use player::Plan;
use report::html::tour::Tour;

use crate::broker_args::BrokerArgs;
use crate::catalog;
use crate::output::{self, INTERRUPTED, Terminal};
use crate::services::STACK;

const SCRIPT: &str = "tour/tour.toml";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The page to write
    html: PathBuf,
    #[command(flatten)]
    broker: BrokerArgs,
}

pub(crate) async fn record(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let script =
        std::fs::read_to_string(SCRIPT).with_context(|| format!("cannot read {SCRIPT}"))?;
    let tour: Tour = toml::from_str(&script).context(SCRIPT)?;
    let texts = tour.texts(Path::new("."))?;
    let connected = shutdown.run_until_cancelled(args.broker.connect_for_the_stack());
    let Some(cluster) = connected.await.transpose()? else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster.context("the tour says that it is real Kafka: add --broker kafka")?;

    let (logs, terminal, mut runs) = (output::log_folder(None)?, Terminal::default(), Vec::new());
    // One at a time, so that no run is slowed by another.
    for slide in &tour.slides {
        let Some(wanted) = &slide.run else {
            runs.push(None);
            continue;
        };
        let mut scenario = catalog::scenario(wanted.scenario.as_ref())?;
        scenario.expect.extend(wanted.expect.clone());
        scenario.replace_lesson(wanted.command.iter().map(Into::into).collect());
        let plan = Plan::for_service(&scenario, &STACK, 1.0, Some(&cluster))?;
        let logs = logs.path().join(runs.len().to_string());
        let Some(run) = player::play(&plan, Some(&cluster), &logs, &terminal, shutdown).await?
        else {
            return Ok(INTERRUPTED.into());
        };
        let (name, surprises) = (&scenario.name, run.surprises(&scenario).join("; "));
        ensure!(
            surprises.is_empty(),
            "{name} did not end as the tour says: {surprises}"
        );
        runs.push(Some(run));
    }
    output::write_file(&args.html, &tour.page(texts, &runs))?;
    Ok(ExitCode::SUCCESS)
}
