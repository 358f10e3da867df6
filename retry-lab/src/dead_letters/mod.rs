//! `retry-lab dead-letters`: lists, shows and replays the records of anyone's dead-letter topic.

mod audience;
mod list;
mod replay;

use std::process::ExitCode;

use anyhow::Result;

const EXAMPLES: &str = "\
Examples:
  retry-lab dead-letters list orders-dlt                          counts by error and origin
  retry-lab dead-letters list orders-dlt --since 2h --json        one object for each record
  retry-lab dead-letters show orders-dlt 0@17                     one record in full
  retry-lab dead-letters replay orders-dlt --error timeout        what a replay would do
  retry-lab dead-letters replay orders-dlt --error timeout --yes  do it

Exit codes: 0 done, 1 no such record or some not replayed, 2 bad use or no answer from Kafka.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Count the records by error and origin
    List(list::ListArgs),
    /// Print one record in full
    Show(list::ShowArgs),
    /// Write records back to where they came from; without --yes, only say what that would do
    Replay(dead_letters::replay::Options),
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::List(args) => list::list(&args),
        Command::Show(args) => list::show(args),
        Command::Replay(args) => replay::replay(&args),
    }
}
