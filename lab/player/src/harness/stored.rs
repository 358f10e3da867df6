//! Runs the user's command that prints what a database has stored.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use process::describe_exit;
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) async fn print(command: &str, folder: &Path) -> Result<Vec<u8>> {
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).current_dir(folder);
    let output = shell.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = (tokio::time::timeout(TIMEOUT, output).await)
        .with_context(|| format!("--stored did not end within {}s", TIMEOUT.as_secs()))?
        .context("cannot start sh for --stored")?;
    ensure!(
        output.status.success(),
        "--stored {}: {:.300}",
        describe_exit(output.status),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(output.stdout)
}
