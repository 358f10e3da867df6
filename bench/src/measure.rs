//! Times one Rust subject. `Measurement.java` and `measure.go` time the peers in the same way.

use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::handler::Handler;
use crate::plan::{Measurement, Trial};
use crate::subjects;

/// A subject that takes this long over a whole topic has stalled.
const STALLED_SECONDS: f64 = 600.0;

pub(crate) fn run(trial: Trial) -> Result<Measurement> {
    // The process ends with this trial, and tasks need what lives for good.
    let trial: &Trial = Box::leak(Box::new(trial));
    let (mut warm_up, mut timed) = (Measurement::default(), Measurement::default());
    for pass in 1.. {
        let (sender, progress) = channel();
        let handler: &Handler = Box::leak(Box::new(Handler::new(trial, sender)));
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let subject = std::thread::spawn(move || {
            let group = format!("{}-{pass}", trial.group);
            if let Err(error) = subjects::run(trial, &group, handler, stopped) {
                eprintln!("{error:#}");
                std::process::exit(1);
            }
        });
        progress
            .recv_timeout(Duration::from_secs(60))
            .context("no record came within a minute")?;

        let left = trial.warm_up_seconds - warm_up.seconds;
        watch(handler, &progress, left, &mut warm_up)?;
        let left = match trial.whole_topic {
            true => STALLED_SECONDS,
            false => trial.seconds - timed.seconds,
        };
        watch(handler, &progress, left, &mut timed)?;
        ensure!(
            !trial.whole_topic || handler.is_finished(),
            "the subject stalled"
        );
        timed.faults += handler.faults();
        if timed.seconds >= trial.seconds {
            break;
        }
        drop(stop);
        subject
            .join()
            .map_err(|_| anyhow!("the subject panicked"))?;
    }
    timed.peak_rss_mb = peak_rss_mb().context("the benchmark needs Linux's /proc")?;
    Ok(timed)
}

/// Adds to `total` what happens until `seconds` or the pass are over.
fn watch(
    handler: &Handler,
    progress: &Receiver<()>,
    seconds: f64,
    total: &mut Measurement,
) -> Result<()> {
    if seconds <= 0.0 || handler.is_finished() {
        return Ok(());
    }
    let cpu_seconds = || cpu_seconds().context("the benchmark needs Linux's /proc");
    handler.latencies_in_micros().clear();
    let (cpu_before, began, handled_before) = (cpu_seconds()?, Instant::now(), handler.handled());
    let _ = progress.recv_timeout(Duration::from_secs_f64(seconds));
    total.records += handler.handled() - handled_before;
    total.seconds += began.elapsed().as_secs_f64();
    total.cpu_seconds += cpu_seconds()? - cpu_before;

    let mut latencies = std::mem::take(&mut *handler.latencies_in_micros());
    latencies.sort_unstable();
    let p99 = latencies.get(latencies.len() * 99 / 100);
    total.p99_ms = p99.map(|micros| *micros as f64 / 1000.0);
    Ok(())
}

/// User and system time of all threads. Linux gives it in hundredths of a second.
fn cpu_seconds() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    Some(
        ticks
            .map(|ticks| ticks.parse::<f64>().ok())
            .sum::<Option<f64>>()?
            / 100.0,
    )
}

fn peak_rss_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status
        .split_once("VmHWM:")?
        .1
        .split_whitespace()
        .next()?
        .parse()
        .ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}
