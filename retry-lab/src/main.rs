//! The command: runs the demo stack and its scenarios, and checks any consumer.

mod broker_args;
mod catalog;
mod check;
mod command_line;
mod compare;
mod dead_letters;
mod output;
mod overrides;
mod real_calls;
mod run;
mod services;
mod tour;
mod up;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use common::logging::printable;

const EXAMPLES: &str = "\
Examples:
  retry-lab up                             the demo stack, and its page on http://127.0.0.1:8082
  retry-lab list                           the scenarios
  retry-lab run poll-violation             one failure, with a counted verdict
  retry-lab run --all --jobs 4             every scenario
  retry-lab compare                        each way to retry against each fault
  retry-lab check -- python consumer.py    your own consumer
  retry-lab dead-letters list orders-dlt   what a dead-letter topic holds

Exit codes: 0 all as it should be, 1 not, 2 bad use.";

/// See Kafka consumers lose records, repeat them and get evicted, and check that yours does not.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the demo stack without Docker, until Ctrl-C
    Up(up::Args),
    /// List the built-in scenarios
    List(run::ListArgs),
    /// Run scenarios, and count what happened to each record
    Run(run::Args),
    /// Put each way to retry through each fault, and show what it costs
    Compare(compare::Args),
    /// Put your own consumer through failures, rebalances and signals
    Check(check::Args),
    /// List, show and replay the records of a dead-letter topic
    DeadLetters(dead_letters::Args),
    /// Be one service of the stack, set up by its variables
    #[command(
        after_help = "Example:\n  KAFKA_NUMBER_RETRY=3 retry-lab service limited-retries-consumer"
    )]
    Service {
        /// Its name under Compose, such as no-retry-consumer
        #[arg(value_parser = services::find)]
        name: &'static services::Service,
        /// Stop when standard input closes, as it does when the parent is killed
        #[arg(long, hide = true)]
        tied_to_parent: bool,
    },
    #[command(hide = true)]
    Guard(process::Family),
    #[command(hide = true)]
    Tour(tour::Args),
}

/// Every error is one of use or of set-up. What the consumers do wrong is a result, not an error.
fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) if output::usage_error(&error) == error.to_string() => error.exit(),
        Err(error) => return fail(output::usage_error(&error).trim_start_matches("error: ")),
    };
    let result = match command {
        Command::Service {
            name,
            tied_to_parent,
        } => {
            if tied_to_parent {
                process::exit_with_parent();
            }
            return (name.main)();
        }
        Command::Guard(family) => {
            family.kill_when_parent_dies();
            Ok(ExitCode::SUCCESS)
        }
        Command::List(args) => run::list(&args),
        Command::DeadLetters(args) => dead_letters::run(args),
        Command::Up(args) => until_signal(async |shutdown| up::up(args, shutdown).await),
        Command::Run(args) => until_signal(async |shutdown| run::run(args, shutdown).await),
        Command::Compare(args) => {
            until_signal(async |shutdown| compare::compare(args, shutdown).await)
        }
        Command::Tour(args) => until_signal(async |shutdown| tour::record(args, shutdown).await),
        Command::Check(args) => until_signal(async |shutdown| check::check(args, shutdown).await),
    };
    result.unwrap_or_else(|error| fail(&format!("{error:#}")))
}

fn fail(message: &str) -> ExitCode {
    let lines: Vec<String> = message.lines().map(printable).collect();
    output::note(&format!("error: {}", lines.join("\n")));
    ExitCode::from(2)
}

fn until_signal(
    command: impl AsyncFnOnce(&common::Shutdown) -> anyhow::Result<ExitCode>,
) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(async { command(&common::shutdown_on_signal()?).await });
    // Dropping it would wait for a read that is blocked on the broker.
    runtime.shutdown_background();
    result
}
