//! The flaky service that every consumer calls, and the ledger of those calls.
//!
//! `service` answers the calls, `decision` says how each one ends, `control` changes the faults
//! while it runs, and `ledger` remembers what happened. `docs/page.md` describes the routes.

pub mod api;
mod book;
mod caller;
mod control;
mod decision;
mod faults;
mod holds;
mod initial;
mod journal;
mod ledger;
mod limits;
mod service;
mod state;
mod throttle;

use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::routing::get;
use common::Shutdown;
use common::settings::{Address, Count, Defaults, Env, Name, Names};
use serde::Deserialize;
use tokio::net::TcpListener;

use crate::api::now_ms;
use crate::holds::Holds;
use crate::ledger::Ledger;
use crate::state::{Mock, State};
use crate::throttle::Throttle;

pub const DEFAULTS: Defaults = &[&[
    ("LISTEN_ADDR", "127.0.0.1:8090"),
    ("PERCENT_OF_ERROR", "75"),
    ("LATENCY_MS", "20"),
    ("FAILURE_LATENCY_MS", ""),
    ("CALLS_PER_SECOND", ""),
    ("FAILING_GROUPS", ""),
    ("RELIABLE_GROUPS", ""),
    ("SEED", ""),
    ("LEDGER_DIR", ""),
    ("LEDGER_MAX_RECORDS", "50000"),
    ("DEFAULT_GROUP", ""),
    ("ALLOWED_HOSTS", ""),
]];

#[derive(Deserialize)]
struct Settings {
    listen_addr: Address,
    seed: Option<Count>,
    ledger_dir: Option<Name>,
    ledger_max_records: Count<1, 10_000_000>,
    default_group: Option<Name>,
    allowed_hosts: Option<Names>,
}

pub fn main() -> ExitCode {
    common::run("mock-service", DEFAULTS, async |env, shutdown| {
        let address = env.read::<Settings>()?.listen_addr.0;
        let listener = serve::listen("LISTEN_ADDR", address).await?;
        run(&env, listener, shutdown).await
    })
}

/// Serves on `listener` until the shutdown.
pub async fn run(env: &Env, listener: TcpListener, shutdown: Shutdown) -> anyhow::Result<()> {
    let settings: Settings = env.read()?;
    let faults = initial::faults(env)?;
    let max_records = settings.ledger_max_records.0 as usize;
    let ledger = match &settings.ledger_dir {
        None => Ledger::in_memory(max_records, now_ms()),
        Some(Name(folder)) => {
            Ledger::in_folder(Path::new(folder), max_records, now_ms()).map_err(|why| {
                env.refuse("LEDGER_DIR", format!("cannot keep the ledger there: {why}"))
            })?
        }
    };
    let state = State {
        faults,
        holds: Holds::default(),
        throttle: Throttle::default(),
        ledger,
    };
    let allowed_hosts = settings.allowed_hosts.unwrap_or_default();
    let mock = Mock {
        state: Arc::new(Mutex::new(state)),
        started_at_ms: now_ms(),
        seed: settings.seed.map(|seed| seed.0),
        default_group: settings
            .default_group
            .map(|name| name.0.into())
            .unwrap_or_default(),
        allowed_hosts: Arc::new(allowed_hosts.clone()),
    };

    let control = serve::guard(control::routes().with_state(mock.clone()), allowed_hosts);
    let service = Router::new().route("/service", get(service::call).post(service::call));
    let service = serve::limit_bodies(service.with_state(mock.clone()), limits::MAX_RECORD_BYTES);
    let routes = service.merge(control);
    let result = serve::serve_with_health(listener, routes, shutdown.cancelled()).await;
    mock.lock().ledger.close(now_ms());
    result
}
