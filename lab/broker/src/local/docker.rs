//! Kafka from its official image.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::janitor::Janitor;
use super::properties::{CLUSTER_ID, JVM_OPTIONS, properties, version};
use crate::progress::Progress;

pub(super) async fn has_engine() -> bool {
    succeeds(&["version"]).await
}

/// Its attached client would exit on SIGTERM before the container has.
pub(super) async fn stop(name: &str) -> Result<()> {
    ensure!(
        succeeds(&["stop", "-t", "20", name]).await,
        "docker stop {name} failed"
    );
    Ok(())
}

async fn succeeds(arguments: &[&str]) -> bool {
    let mut command = tokio::process::Command::from(docker(arguments));
    command.stdin(Stdio::null()).kill_on_drop(true);
    let ended = tokio::time::timeout(Duration::from_secs(30), command.output()).await;
    ended.is_ok_and(|output| output.is_ok_and(|it| it.status.success()))
}

fn docker(arguments: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments);
    command
}

/// Creates the container, and returns the command that runs it.
pub(super) async fn prepare(
    name: &str,
    folder: TempDir,
    port: u16,
    more_properties: &str,
    progress: &dyn Progress,
) -> Result<(Janitor, Command)> {
    let image = format!("docker.io/apache/kafka:{}", version()?);
    // The image declares volumes, which would outlive the container.
    let remove = ["docker", "rm", "--force", "--volumes", name].map(OsStr::new);
    let mut janitor = Janitor::start(folder, &remove)?;
    let advice = "cannot run Kafka in Docker (--broker kafka-java needs no Docker)";
    if !succeeds(&["image", "inspect", &image]).await {
        let status = progress.start(&format!("docker pull {image}"));
        janitor.spawn(&mut docker(&["pull", &image]))?;
        let pulled = janitor.finish("docker pull", &status).await;
        pulled.context(advice)?;
    }
    let published = format!("127.0.0.1:{port}:{port}");
    let mut create = docker(&["create", "--name", name, "--publish", &published]);
    for variable in variables(port, more_properties) {
        create.args(["--env", &variable]);
    }
    janitor.spawn_awaited(create.arg(image))?;
    let created = janitor.finish("docker create", &|_| ()).await;
    created.context(advice)?;
    // Attached, the client shows its output and exits with it.
    Ok((janitor, docker(&["start", "--attach", name])))
}

/// The image takes the property `a.b` from the variable `KAFKA_A_B`.
fn variables(port: u16, more_properties: &str) -> Vec<String> {
    let mut variables = vec![
        format!("CLUSTER_ID={CLUSTER_ID}"),
        format!("KAFKA_HEAP_OPTS={}", JVM_OPTIONS.join(" ")),
    ];
    let properties = properties("", port, "/var/lib/kafka/data", more_properties);
    let lines = properties.lines().filter(|line| !line.starts_with('#'));
    for (name, value) in BTreeMap::from_iter(lines.filter_map(|line| line.split_once('='))) {
        let name = name.to_uppercase().replace('.', "_");
        variables.push(format!("KAFKA_{name}={value}"));
    }
    variables
}
