//! What must be in place before a check, or a trial, can begin.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use broker::{Broker, Cluster, can_restart};
use player::scenario::{Need, Scenario};
use player::subject::{Sink, Subject};

/// The embedded broker keeps 5 MiB of a partition, and a trial may write 300 records to one.
const MOST_EMBEDDED_RECORD_BYTES: usize = 16 * 1024;

/// Refuses what would make every verdict wrong, or touch something that is not the check's.
pub async fn check_surroundings(subject: &Subject, cluster: Option<&Cluster>) -> Result<()> {
    ensure!(
        cluster.is_some() || subject.sample.bytes() <= MOST_EMBEDDED_RECORD_BYTES,
        "the embedded broker keeps too few records of over {MOST_EMBEDDED_RECORD_BYTES} bytes: add --broker kafka"
    );
    if let Sink::Tcp { address, .. } = &subject.sink {
        let connected = tokio::time::timeout(
            Duration::from_secs(10),
            tokio::net::TcpStream::connect(address),
        );
        (connected.await.unwrap_or_else(|late| Err(late.into())))
            .with_context(|| format!("nothing answers at --proxy {address}"))?;
    }
    if let (Some(group), Some(_)) = (&subject.group, cluster) {
        let mut reader = audit::Reader::new(Broker::new(cluster)?.config(), "", None, 1);
        let groups = tokio::task::spawn_blocking(move || reader.list_groups()).await??;
        ensure!(
            groups.is_some_and(|all| !all.contains(group)),
            "the cluster has the group {group}, or does not say, and a check resets and removes its group: use --broker kafka, or a cluster without it"
        );
    }
    Ok(())
}

/// The cause, if the trial's fault cannot be brought about at all.
pub(crate) fn obstacle(
    trial: &Scenario,
    subject: &Subject,
    cluster: Option<&Cluster>,
) -> Option<&'static str> {
    if trial.restarts_broker() && !can_restart(cluster) {
        Some("not-exercised/own-cluster")
    } else if trial.needs_real_kafka.is_some() && cluster.is_none() {
        Some("not-exercised/embedded")
    } else {
        lacks(subject, trial.needs?)
    }
}

/// The cause, if the way in which the program is wired does not give that.
pub(crate) fn lacks(subject: &Subject, need: Need) -> Option<&'static str> {
    let calls = subject.uses("service") || subject.uses("service_port");
    match (need, &subject.sink) {
        (_, Sink::Topic(_)) if !calls => Some("not-exercised/no-calls"),
        (Need::HttpStatus, Sink::Tcp { .. }) => Some("not-exercised/no-status"),
        _ => None,
    }
}
