//! `replay`: reads the topic once to say what it would do, and with `--yes` again to do it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use common::Shutdown;
use common::time::Timer;
use dead_letters::replay::{Batches, Options, Outcome, Plan};
use dead_letters::text::records;
use dead_letters::{Cluster, Progress, Snapshot};
use indicatif::{ProgressBar, ProgressStyle};

use super::audience::Audience;
use crate::output::{INTERRUPTED, note, say};

const CHOICE: &str = "--overtaken skip if a key's latest record is its state, or --overtaken write \
                      if each record is an event of its own.";

pub(super) fn replay(options: &Options) -> Result<ExitCode> {
    let source = &options.source;
    ensure!(
        source.progress_topic != source.topic,
        "--progress-topic must be another topic than the dead-letter topic"
    );
    let cluster = Cluster::connect(&source.cluster, note)?;
    let snapshot = Snapshot::take(&cluster, &source.topic.0)?;
    let announce = |progress: Option<&Progress>| {
        let plan = Plan::make(options, &cluster, &snapshot, progress);
        let audience = |topic: &str, own: Option<&str>| Audience::of(&cluster, topic).besides(own);
        plan.inspect(|plan| _ = say(&plan.describe(options, audience)))
    };
    if !options.yes {
        let plan = announce(Progress::read_if_possible(&cluster, source).as_ref())?;
        if plan.needs_a_choice(options) {
            say(&format!("Nothing was written. Add --yes, and {CHOICE}"));
        } else if plan.records() > 0 {
            say("Nothing was written. Add --yes to replay.");
        }
        return Ok(ExitCode::SUCCESS);
    }
    let progress = Progress::read(&cluster, &source.topic.0, &source.progress_topic.0)?;
    let plan = announce(Some(&progress))?;
    ensure!(
        !plan.needs_a_choice(options),
        "nothing was written, since that could overwrite newer data. Add {CHOICE}"
    );
    if plan.records() == 0 {
        return Ok(ExitCode::from(u8::from(plan.leaves_some_behind())));
    }
    // Until here a signal ends the process at once, since there is nothing to finish.
    crate::until_signal(async |shutdown| {
        tokio::spawn(exit_at_deadline(shutdown.clone()));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
        let bar = ProgressBar::new(plan.records()).with_style(style);
        // For a log, which gets no bar.
        let mut reminder = Timer::every(Duration::from_secs(10));
        let mut show = |replayed| {
            bar.set_position(replayed);
            if bar.is_hidden() && reminder.is_due() {
                note(&format!("replayed {replayed} of {}", plan.records()));
            }
        };
        let mut batches = Batches::new(options, &cluster, progress, &plan, &mut show)?;
        let result = batches.take_over(&cluster).await;
        let result = result.and_then(|()| batches.write_all(&snapshot, shutdown));
        let outcome = batches.end(result.is_err());
        bar.finish_and_clear();
        conclude(options, &plan, &outcome, result, shutdown)
    })
}

fn conclude(
    options: &Options,
    plan: &Plan<'_>,
    outcome: &Outcome,
    result: Result<()>,
    shutdown: &Shutdown,
) -> Result<ExitCode> {
    let (replayed, refused) = (outcome.replayed, outcome.refused.records());
    say(&format!(
        "Replayed {replayed} of {}.",
        records(plan.records())
    ));
    if refused > 0 {
        say(&format!("The broker refused {}:", records(refused)));
        outcome.refused.lines().for_each(|line| _ = say(&line));
    }
    let is_unfinished = replayed + refused < plan.records();
    let was_interrupted = is_unfinished && shutdown.is_cancelled();
    if was_interrupted || (is_unfinished && result.is_err() && !outcome.was_displaced) {
        say(if options.again {
            "With --again, the same command starts from the beginning."
        } else {
            "The same command goes on from there."
        });
    } else if is_unfinished && result.is_ok() {
        say("The rest have left the topic meanwhile, or another replay has written them.");
    }
    result?;
    let is_incomplete = refused > 0 || plan.leaves_some_behind();
    Ok(ExitCode::from(if was_interrupted {
        INTERRUPTED
    } else {
        is_incomplete.into()
    }))
}

/// After Ctrl-C, a silent broker is not given the whole `--timeout`.
async fn exit_at_deadline(shutdown: Shutdown) {
    shutdown.cancelled().await;
    tokio::time::sleep(Duration::from_secs(7)).await;
    note("Kafka has not confirmed the last batch, so the next replay may repeat it.");
    std::process::exit(INTERRUPTED.into());
}
