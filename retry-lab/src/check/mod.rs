//! `retry-lab check`: the user's own consumer, through the trials.

mod args;
mod config;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};
pub(crate) use args::Args;
use check::{Exploration, Grade, Series, USUAL_POLL_INTERVAL, check_surroundings};
use common::Shutdown;
use common::time::Short;
use player::scenario::Timing;
use report::{card, junit};

use crate::catalog;
use crate::output::{self, HtmlFile, INTERRUPTED, Terminal, note, say};
use crate::services::STACK;

pub(crate) async fn check(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let (args, folder) = config::complete(args)?;
    let subject = args.subject(folder)?;
    let poll_interval = args.poll_interval.map_or(USUAL_POLL_INTERVAL, |it| it.0);
    ensure!(
        poll_interval.as_secs() <= 15 * 60 * 60,
        "--poll-interval must be at most 15h, since the outage trial outlasts it"
    );
    ensure!(
        args.explore.is_some() || args.seed.is_none(),
        "--seed needs --explore"
    );
    ensure!(
        args.explore.is_none_or(|time| !time.0.is_zero()),
        "--explore needs some time, such as 10m"
    );
    let exploration = args.explore.map(|time| Exploration {
        time: time.0,
        seed: args
            .seed
            .unwrap_or_else(|| rand::random_range(0..1_000_000))
            .into(),
    });
    let mut names = args.trials.clone();
    // It shows whether the program is wired up.
    names.extend((exploration.is_some() && names.is_empty()).then(|| "steady".to_owned()));
    let write_junit =
        |xml: &str| (args.junit.iter()).try_for_each(|it| output::write_file(it, xml));
    // A bad path shows at once, and an earlier run's report cannot pass for this one's.
    write_junit(&junit::xml(&[], &[])?)?;
    let html = HtmlFile::create(args.html.as_deref())?;
    let connect = async {
        let cluster = args.broker.connect().await?;
        check_surroundings(&subject, cluster.as_ref()).await?;
        anyhow::Ok(cluster)
    };
    let Some(cluster) = shutdown.run_until_cancelled(connect).await.transpose()? else {
        return Ok(INTERRUPTED.into());
    };
    let cluster = cluster.as_ref();
    let timing = Timing::new(poll_interval, cluster);
    ensure!(
        timing.session <= timing.poll_interval,
        "--poll-interval must be {} or more: the broker takes no shorter session timeout",
        Short(timing.session)
    );
    let trials = catalog::trials(&names, args.all, timing)?;
    if let Some(Exploration { seed, .. }) = exploration {
        note(&format!("Exploring with --seed {seed}"));
    }

    let (mut logs, terminal) = (
        output::log_folder(args.logs.as_deref())?,
        Terminal::default(),
    );
    let folder = logs.path().to_owned();
    let series = Series {
        trials: &trials,
        exploration,
        stack: &STACK,
        cluster,
        timing,
        is_poll_interval_given: args.poll_interval.is_some(),
        fail_on: &args.fail_on,
        strict: args.strict,
        jobs: args.jobs,
        logs: &folder,
        progress: &terminal,
    };
    let has_a_grade = AtomicBool::new(false);
    let on_grade = |grade: &Grade| {
        has_a_grade.store(true, Relaxed);
        terminal.say(&if args.json {
            card::json(grade)
        } else {
            card::line(grade)
        });
    };
    let grades = series.run(subject, shutdown, on_grade).await;
    logs.disable_cleanup(grades.is_ok() || has_a_grade.into_inner());
    let grades = grades?;
    let has_run = |name: &str| grades.iter().any(|it| it.trial.name == name);
    let not_run = &Vec::from_iter(trials.iter().filter(|it| !has_run(&it.name)));
    if !args.json {
        say(&card::text(&grades, not_run));
    } else if let Some(advice) = grades.iter().find_map(Grade::wiring_advice) {
        note(advice);
    }
    note(&format!("Your program's logs are in {}", folder.display()));
    write_junit(&junit::xml(&grades, not_run)?)?;
    html.write(|| report::html::check(&grades, not_run))?;
    if shutdown.is_cancelled() {
        return Ok(INTERRUPTED.into());
    }
    Ok(ExitCode::from(u8::from(!grades.iter().all(Grade::passed))))
}
