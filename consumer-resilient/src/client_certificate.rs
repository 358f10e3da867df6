//! `SERVICE_CERT_FILE` and `SERVICE_KEY_FILE`: the certificate that the relay shows, which may be rotated.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use common::service::Endpoint;
use common::settings::{BadSetting, Env, Name, text};
use common::time::Timer;
use serde::Deserialize;
use tokio::sync::watch;
use tracing::{info, warn};

const MAX_FILE_BYTES: u64 = 1 << 20;
const REREAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Variables {
    service_cert_file: Option<Name>,
    service_key_file: Option<Name>,
}

/// The endpoint with the latest certificate, if there is one. A connection keeps the one it began with.
pub(crate) fn watch(env: &Env, plain: &Endpoint) -> Result<watch::Receiver<Arc<Endpoint>>> {
    let variables: Variables = env.read()?;
    let (publish, latest) = watch::channel(Arc::new(plain.clone()));
    let (chain_file, key_file) = match (variables.service_cert_file, variables.service_key_file) {
        (None, None) => return Ok(latest),
        (None, Some(_)) => {
            return Err(BadSetting("SERVICE_KEY_FILE needs SERVICE_CERT_FILE".into()).into());
        }
        (Some(chain), key) => (chain.0.clone(), key.map_or(chain.0, |it| it.0)),
    };
    let refuse = |reason: String| env.refuse("SERVICE_CERT_FILE", reason);
    anyhow::ensure!(
        plain.is_https(),
        refuse("it needs an https:// URL in KAFKA_EXTERNAL_SERVICE_URL".into())
    );
    let (plain, mut in_use) = (plain.clone(), None);
    let mut load_if_changed = move || {
        let read = |path: &str| text::read(path.as_ref(), MAX_FILE_BYTES);
        let chain = read(&chain_file).context("cannot read it")?;
        let files = (
            chain,
            read(&key_file).context("cannot read SERVICE_KEY_FILE")?,
        );
        if in_use.as_ref() == Some(&files) {
            return anyhow::Ok(None);
        }
        let endpoint = plain.with_certificate(files.0.as_bytes(), files.1.as_bytes())?;
        in_use = Some(files);
        Ok(Some(Arc::new(endpoint)))
    };
    if let Some(first) = load_if_changed().map_err(|error| refuse(format!("{error:#}")))? {
        publish.send_replace(first);
    }
    // A thread, since a read from a mounted volume can hang.
    std::thread::Builder::new().spawn(move || {
        let mut reminder = Timer::now_and_every(Duration::from_secs(30));
        while !publish.is_closed() {
            std::thread::sleep(REREAD_INTERVAL);
            let loaded = load_if_changed();
            metrics::gauge!("relay_certificate_unusable").set(u8::from(loaded.is_err()));
            match loaded {
                Ok(Some(endpoint)) => {
                    publish.send_replace(endpoint);
                    info!(target: "relay", event = "certificate_rotated", "SERVICE_CERT_FILE has a new certificate");
                }
                Err(error) if reminder.is_due() => {
                    let error = format!("{error:#}");
                    warn!(event = "certificate_unusable", error, "SERVICE_CERT_FILE keeps its last certificate");
                }
                _ => {}
            }
        }
    })?;
    Ok(latest)
}
