//! The page on port 8082: every group's lag, what became of every record, and the controls that
//! break the service.
//!
//! One `sampler` reads the broker and the ledger into a `snapshot`. The page (`view`), the JSON
//! and the `metrics` only show the latest snapshot, so a viewer costs the broker nothing.

mod calls;
mod commands;
mod crash;
mod discovery;
mod docs;
mod ledgers;
mod log;
mod login;
mod members;
mod metrics;
mod mock;
mod reason;
mod replays;
mod routes;
mod sampler;
mod search;
mod snapshot;
mod status;
mod strip;
mod tracker;
mod view;
mod words;
mod writers_file;

use std::process::ExitCode;
use std::sync::Arc;

use audit::Reader;
use common::Shutdown;
use common::kafka::{self, TopicName};
use common::settings::{Address, Defaults, Env, HttpUrl, Name, Names};
use mock_service::api::MockClient;
use serde::Deserialize;
use tokio::net::TcpListener;

use crate::commands::Commands;
use crate::ledgers::Ledgers;
use crate::mock::Mock;
use crate::replays::Replays;
use crate::sampler::{Sampler, Subject};
use crate::writers_file::WritersFile;

pub const DEFAULTS: Defaults = &[
    kafka::DEFAULTS,
    &[
        ("LISTEN_ADDR", "127.0.0.1:8082"),
        ("MOCK_SERVICE_URL", ""),
        ("KAFKA_GROUP_IDS", ""),
        ("MEMBERS_FILE", ""),
        ("DEAD_LETTER_TOPIC", ""),
        (
            "REPLAY_PROGRESS_TOPIC",
            dead_letters::DEFAULT_PROGRESS_TOPIC,
        ),
        ("ALLOWED_HOSTS", ""),
        ("COMPOSE_FILES", ""),
        ("COMPOSE_PORTS", ""),
        ("COMPOSE_PROJECT", ""),
        ("UP_COMMAND", ""),
        ("WRITERS_FILE", ""),
    ],
];

/// The latest records that are judged. Fewer than the ledger keeps by default, so that the
/// oldest of them are not unknown.
const AUDITED_RECORDS: usize = 40_000;
/// With nothing to judge, these are enough to look back a little.
const SHOWN_RECORDS: usize = 4000;

#[derive(Deserialize)]
struct Settings {
    listen_addr: Address,
    kafka_topic: TopicName,
    mock_service_url: Option<HttpUrl>,
    kafka_group_ids: Option<Names>,
    members_file: Option<Name>,
    writers_file: Option<Name>,
    dead_letter_topic: Option<TopicName>,
    replay_progress_topic: TopicName,
    allowed_hosts: Option<Names>,
}

pub fn main() -> ExitCode {
    common::run("lag-ui", DEFAULTS, async |env, shutdown| {
        let address = env.read::<Settings>()?.listen_addr.0;
        run(&env, serve::listen("LISTEN_ADDR", address).await?, shutdown).await
    })
}

/// Serves on `listener` until the shutdown.
pub async fn run(env: &Env, listener: TcpListener, shutdown: Shutdown) -> anyhow::Result<()> {
    let settings: Settings = env.read()?;
    let config = kafka::client_config(env)?;
    let topic = settings.kafka_topic.0;
    let mock = settings
        .mock_service_url
        .map(|url| MockClient::new(url.0.as_str()))
        .transpose()?
        .map(Mock::new);
    let dead_letters = (settings.dead_letter_topic)
        .map_or_else(|| kafka::dead_letter_topic(&topic), |name| name.0);
    let replays = Arc::new(Replays::start(
        &config,
        &dead_letters,
        &settings.replay_progress_topic.0,
    )?);
    let reader = if let Some(mock) = &mock {
        tokio::spawn(
            shutdown
                .clone()
                .run_until_cancelled_owned(mock.clone().follow()),
        );
        Reader::new(&config, &topic, Some(&dead_letters), AUDITED_RECORDS)
    } else {
        Reader::new(&config, &topic, Some(&dead_letters), SHOWN_RECORDS).without_verdicts()
    };
    let ledgers = (mock.clone()).map(|mock| Ledgers::new(mock, &topic, shutdown.clone()));
    let subject = Subject {
        topic: topic.clone(),
        named_groups: settings.kafka_group_ids.unwrap_or_default().0,
        members_file: settings.members_file.map(|path| path.0.into()),
    };
    let writers_file = (settings.writers_file)
        .map(|path| WritersFile::open(path.0.into(), env))
        .transpose()?;
    let snapshots = Sampler::new(reader, subject, ledgers, Arc::clone(&replays), writers_file)
        .start(shutdown.clone())?;

    let routes = routes::all(
        snapshots.clone(),
        mock,
        replays,
        Commands::read(env)?,
        settings.allowed_hosts.unwrap_or_default(),
    );
    // A page that went on without its sampler would pass old figures off as live.
    let sampler_gone = async move {
        let mut snapshots = snapshots;
        while snapshots.changed().await.is_ok() {}
    };
    let server = serve::serve_with_health(listener, routes, async {
        shutdown.run_until_cancelled(sampler_gone).await;
    });
    tokio::select! {
        result = server => result?,
        refusal = login::until_refused(&config, &topic) => return Err(refusal),
    }
    anyhow::ensure!(shutdown.is_cancelled(), "the sampler has stopped");
    Ok(())
}
