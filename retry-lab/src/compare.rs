//! `retry-lab compare`: each way to retry against each fault. A cell is a scenario made of the two.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use broker::NO_SHARE_GROUPS;
use common::Shutdown;
use common::logging::printable;
use common::settings::nearest;
use player::scenario::Scenario;
use player::{Plan, Recording};
use report::comparison::{Cell, draw};

use crate::broker_args::BrokerArgs;
use crate::catalog::{FAULTS, Files, READER, WAYS, named};
use crate::output::{self, HtmlFile, INTERRUPTED, Terminal, note, say};
use crate::services::STACK;

const EXAMPLES: &str = "\
Examples:
  retry-lab compare --broker kafka
  retry-lab compare --broker kafka --markdown
  retry-lab compare retry-topics kafka-retry outage

Exit codes: 0 all went well, 1 a cell has no result or none ran, 2 bad use.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Only these rows and columns
    #[arg(value_name = "WAY|FAULT")]
    only: Vec<String>,
    /// Print the table as Markdown
    #[arg(long)]
    markdown: bool,
    /// Run so many at once
    #[arg(long, short, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u8).range(1..=32))]
    jobs: u8,
    /// Also write a page on which each run can be stepped through
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Keep the logs, in a new folder inside this one
    #[arg(long, value_name = "FOLDER")]
    logs: Option<PathBuf>,
    #[command(flatten)]
    broker: BrokerArgs,
}

/// Those that are `wanted`, or all if none is.
fn chosen(parts: Files, wanted: &[String]) -> Vec<(&'static str, &'static str)> {
    let is_wanted = |name| wanted.iter().any(|it| it == name);
    let takes_all = !named(parts).any(|(name, _)| is_wanted(name));
    Vec::from_iter(named(parts).filter(|(name, _)| takes_all || is_wanted(name)))
}

fn scenario_of(way: (&str, &str), fault: (&str, &str)) -> Result<Scenario> {
    let name = format!("{}-{}", way.0, fault.0);
    READER.parse(&name, &name, &format!("{}\n{}", fault.1, way.1))
}

pub(crate) async fn compare(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let wanted = Vec::from_iter(args.only.iter().map(|it| it.trim().to_lowercase()));
    let names = named(WAYS).chain(named(FAULTS)).map(|(name, _)| name);
    if let Some(unknown) = wanted
        .iter()
        .find(|it| names.clone().all(|name| name != *it))
    {
        let nearest = nearest(unknown, names).unwrap_or_default();
        bail!("there is no way or fault {unknown:?}; the nearest is {nearest}");
    }
    let (ways, faults) = (chosen(WAYS, &wanted), chosen(FAULTS, &wanted));
    let html = HtmlFile::create(args.html.as_deref())?;
    let connected = shutdown.run_until_cancelled(args.broker.connect_for_the_stack());
    let Some(cluster) = connected.await.transpose()? else {
        return Ok(INTERRUPTED.into());
    };

    let mut logs = output::log_folder(args.logs.as_deref())?;
    let terminal = Terminal::default();
    let run_one =
        async |(row, column): (usize, usize)| -> Result<(Cell, (Scenario, Option<Recording>))> {
            let scenario = scenario_of(ways[row], faults[column])?;
            if cluster.is_none() && scenario.needs_real_kafka.is_some() {
                return Ok((Cell::NotRun, (scenario, None)));
            }
            let plan = Plan::for_service(&scenario, &STACK, 1.0, cluster.as_ref())?;
            // A broker may refuse one way's settings, and the other cells are still worth having.
            let (logs, alone) = (logs.path().join(&scenario.name), shutdown.child_token());
            let played = player::play(&plan, cluster.as_ref(), &logs, &terminal, &alone).await;
            let cell = match &played {
                Ok(run) => run.as_ref().map_or(Ok(Cell::NotRun), Cell::of),
                Err(error) => Err(format!("{error:#}")),
            };
            let no_result = |why| Cell::NoResult(printable(&format!("{}: {why}", scenario.name)));
            let cell = cell.unwrap_or_else(no_result);
            Ok((cell, (scenario, played.ok().flatten())))
        };
    let places = (0..ways.len()).flat_map(|row| (0..faults.len()).map(move |column| (row, column)));
    let results = player::side_by_side(places, args.jobs.into(), run_one);
    let (cells, runs): (Vec<_>, Vec<_>) = results.into_iter().collect::<Result<_>>()?;
    if shutdown.is_cancelled() {
        return Ok(INTERRUPTED.into());
    }

    let [rows, columns] = [ways, faults].map(|it| Vec::from_iter(it.iter().map(|part| part.0)));
    say(&draw(&rows, &columns, &cells, args.markdown));
    html.write(|| report::html::comparison(&rows, &columns, &cells, &runs))?;
    if cells.contains(&Cell::NotRun) {
        note(&format!(
            "{NO_SHARE_GROUPS} For those rows, add --broker kafka."
        ));
    }
    let mut has_gap = cells.iter().all(|cell| *cell == Cell::NotRun);
    for cell in &cells {
        if let Cell::NoResult(why) = cell {
            note(why);
            has_gap = true;
        }
    }
    if has_gap || args.logs.is_some() {
        logs.disable_cleanup(true);
        note(&format!("The logs are in {}", logs.path().display()));
    }
    Ok(ExitCode::from(u8::from(has_gap)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cell_is_a_scenario_and_the_manual_has_its_row_and_column() {
        let page = include_str!("../../docs/lessons.md");
        let columns = Vec::from_iter(named(FAULTS).map(|it| it.0)).join(" | ");
        assert!(page.contains(&format!("\n| way | {columns} |\n")));
        for way in named(WAYS) {
            assert!(page.contains(&format!("\n| {} | ", way.0)), "{}", way.0);
            for fault in named(FAULTS) {
                Plan::for_service(&scenario_of(way, fault).unwrap(), &STACK, 1.0, None).unwrap();
            }
        }
    }
}
