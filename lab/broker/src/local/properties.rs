//! Its version and its properties: those of `scripts/broker`, which `scripts/kafka` runs too.

use anyhow::{Context, Result};

pub(super) const POM: &str = include_str!("../../../../scripts/broker/pom.xml");
const PROPERTIES: &str = include_str!("../../../../scripts/broker/server.properties");
pub(super) const CLUSTER_ID: &str = "cmV0cmlhYmxlLWNvbnN1bQ";
/// The quick compiler alone starts it sooner.
pub(super) const JVM_OPTIONS: [&str; 2] = ["-Xmx512m", "-XX:TieredStopAtLevel=1"];

pub(super) fn version() -> Result<&'static str> {
    let rest = POM.split_once("<kafka.version>").map(|(_, rest)| rest);
    let version = rest.and_then(|rest| Some(rest.split_once('<')?.0));
    version.context("the broker's pom.xml names no version")
}

/// All its properties, for a broker that binds `host` and keeps its data in `data`.
/// Of two lines with one name, the later counts.
pub(super) fn properties(host: &str, port: u16, data: &str, more: &str) -> String {
    let controller = format!("127.0.0.1:{}", port + 1);
    format!(
        "{PROPERTIES}\n\
         listeners=PLAINTEXT://{host}:{port},CONTROLLER://{controller}\n\
         advertised.listeners=PLAINTEXT://127.0.0.1:{port}\n\
         controller.quorum.voters=1@{controller}\n\
         log.dirs={data}\n\
         {more}\n"
    )
}
