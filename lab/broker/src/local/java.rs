//! Kafka from Maven's jars, which are kept where `scripts/kafka` keeps them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::janitor::Janitor;
use super::properties::{CLUSTER_ID, JVM_OPTIONS, POM, properties, version};
use crate::progress::Progress;

const LOGGING: &str = include_str!("../../../../scripts/broker/log4j2.properties");

/// Formats a data folder, and returns the command that runs the broker on it.
pub(super) async fn prepare(
    folder: TempDir,
    port: u16,
    more_properties: &str,
    progress: &dyn Progress,
) -> Result<(Janitor, Command)> {
    let mut java = tokio::process::Command::new("java");
    let found = java.arg("-version").stdin(Stdio::null()).output().await;
    found.context("Java 17 or later is needed, as `java` on the PATH")?;
    let jars = cache()?.join(format!("kafka-{}", version()?));
    let partial = jars.with_added_extension(format!("{:08x}", rand::random::<u32>()));
    let mut janitor = Janitor::start(folder, &["rm".as_ref(), "-rf".as_ref(), partial.as_ref()])?;
    if !jars.is_dir() {
        download(&mut janitor, &partial, progress).await?;
        // Another command may have been quicker.
        let kept = fs::rename(&partial, &jars);
        if !jars.is_dir() {
            kept.with_context(|| format!("cannot make {}", jars.display()))?;
        }
    }

    let folder = janitor.folder.clone();
    fs::write(folder.join("log4j2.properties"), LOGGING)?;
    let server = folder.join("server.properties");
    fs::write(
        &server,
        properties("127.0.0.1", port, "data", more_properties),
    )?;
    let java = |class: &str| {
        let mut command = Command::new("java");
        command.current_dir(&folder).args(JVM_OPTIONS);
        // A killed JVM leaves its counters and its unpacked libraries behind.
        let mut temporary = OsString::from("-Djava.io.tmpdir=");
        temporary.push(&folder);
        command.arg("-XX:-UsePerfData").arg(temporary);
        command.arg("-Dlog4j2.configurationFile=log4j2.properties");
        command.arg("-cp").arg(jars.join("*")).arg(class);
        command
    };
    let status = progress.start("Kafka's storage tool");
    let mut format = java("kafka.tools.StorageTool");
    format.args(["format", "--cluster-id", CLUSTER_ID, "--config"]);
    janitor.spawn(format.arg(&server))?;
    let name = "Kafka's storage tool, which needs Java 17 or later,";
    janitor.finish(name, &status).await?;
    let mut serve = java("kafka.Kafka");
    serve.arg(server);
    Ok((janitor, serve))
}

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let cache = (chosen.map(PathBuf::from)).or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.context("there is no folder for the jars: set XDG_CACHE_HOME")?;
    Ok(std::path::absolute(cache.join("retriable-consumer"))?)
}

async fn download(janitor: &mut Janitor, to: &Path, progress: &dyn Progress) -> Result<()> {
    let status = progress.start("Maven, to download Kafka's jars once");
    fs::create_dir_all(to).with_context(|| format!("cannot make {}", to.display()))?;
    fs::write(janitor.folder.join("pom.xml"), POM)?;
    let mut output = OsString::from("-DoutputDirectory=");
    output.push(to);
    let mut maven = Command::new("mvn");
    maven.current_dir(&janitor.folder);
    let spawned = janitor.spawn(maven.arg("--batch-mode").arg(output));
    spawned.context("Maven is needed to download the jars, as `mvn` on the PATH")?;
    janitor.finish("Maven", &status).await
}
