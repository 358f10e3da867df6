//! A service's life as a process: start-up, signals and the exit code.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use crate::logging;
use crate::settings::{BadSetting, Defaults, Env};

/// Cancelled when the process is asked to stop.
pub type Shutdown = tokio_util::sync::CancellationToken;

/// Compose kills after 10 s, and a commit to a silent broker can block for over a minute.
const SHUTDOWN_DEADLINE: Duration = Duration::from_secs(7);

/// Runs `service` as the whole process. Exits with 2 for a bad setting and 1 for any other error.
pub fn run(
    name: &'static str,
    defaults: Defaults,
    service: impl AsyncFnOnce(Env, Shutdown) -> anyhow::Result<()>,
) -> ExitCode {
    let env = Env::from_process(defaults);
    let result = logging::init(&env).and_then(|()| {
        let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
        let result = runtime.block_on(async {
            let shutdown = shutdown_on_signal()?;
            tokio::spawn(exit_at_deadline(shutdown.clone()));
            let is_client = env.declares("KAFKA_BOOTSTRAP_SERVER");
            let settings =
                env.show(|variable| is_client && cluster::is_property_variable(variable));
            info!(event = "settings", "{name} starts with {settings}");
            service(env, shutdown).await
        });
        // Dropping the runtime would wait for a call that is still blocked on the broker.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(()) => {
            info!(event = "stopped", "{name} stopped");
            ExitCode::SUCCESS
        }
        Err(error) if error.is::<BadSetting>() => {
            error!(event = "bad_setting", "{error:#}");
            ExitCode::from(2)
        }
        Err(error) => {
            error!(event = "fatal", "{name} exits: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// [`run`] for a plain poll loop, which blocks its thread.
pub fn run_blocking(
    name: &'static str,
    defaults: Defaults,
    service: fn(&Env, &Shutdown) -> anyhow::Result<()>,
) -> ExitCode {
    run(name, defaults, async |env, shutdown| {
        tokio::task::block_in_place(|| service(&env, &shutdown))
    })
}

/// A token that SIGTERM, Ctrl-C or a closed terminal cancels. Needs a running runtime.
pub fn shutdown_on_signal() -> anyhow::Result<Shutdown> {
    let shutdown = Shutdown::new();
    for kind in [
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::hangup(),
    ] {
        let mut signals = signal(kind).context("cannot listen for signals")?;
        let shutdown = shutdown.clone();
        tokio::spawn(async move {
            signals.recv().await;
            shutdown.cancel();
        });
    }
    Ok(shutdown)
}

async fn exit_at_deadline(shutdown: Shutdown) {
    shutdown.cancelled().await;
    info!(event = "stopping", "asked to stop");
    tokio::time::sleep(SHUTDOWN_DEADLINE).await;
    warn!(
        event = "shutdown_deadline",
        "no clean stop within {SHUTDOWN_DEADLINE:?}, leaving anyway: what is not committed will be read again"
    );
    std::process::exit(0);
}
