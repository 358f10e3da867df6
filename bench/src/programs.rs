//! The programs that subjects run in: how each is built and started.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::plan::{Subject, name};

const DEFAULT_ALLOCATOR: &str = "bench-default-allocator";

pub(crate) fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Program {
    This,
    DefaultAllocator,
    Go,
    Java,
}

impl Program {
    pub(crate) fn of(subject: Subject) -> Self {
        match subject {
            Subject::Limit
            | Subject::LimitSmallPrefetch
            | Subject::KafkaRetry
            | Subject::KafkaRetryBatch
            | Subject::KafkaRetryOneCore => Self::This,
            Subject::KafkaRetryDefaultAllocator => Self::DefaultAllocator,
            Subject::FranzGo => Self::Go,
            Subject::ParallelConsumer | Subject::SpringKafka | Subject::SpringKafkaBatch => {
                Self::Java
            }
        }
    }

    pub(crate) fn build(self) -> Result<()> {
        let (tool, arguments, folder): (&str, &[&str], &str) = match self {
            Self::This => return Ok(()),
            Self::DefaultAllocator => (
                "cargo",
                &["build", "--locked", "--release", "--bin", DEFAULT_ALLOCATOR],
                "bench",
            ),
            Self::Go => ("go", &["build", "-o", "target/", "."], "bench/franz-go"),
            Self::Java => (
                "mvn",
                &["--batch-mode", "--quiet", "compile"],
                "bench/peers",
            ),
        };
        eprintln!("building {folder} with {tool}");
        let status = Command::new(tool)
            .args(arguments)
            .current_dir(workspace().join(folder))
            .stdout(std::io::stderr())
            .status()
            .with_context(|| format!("{folder} needs {tool}; or choose other --subjects"))?;
        ensure!(status.success(), "{tool} could not build {folder}");
        Ok(())
    }
}

/// The command lacks its last argument, the trial as JSON.
pub(crate) fn command(subject: Subject) -> Result<Command> {
    let rust = |path: PathBuf| {
        let mut command = Command::new(path);
        command.arg("--trial");
        command
    };
    Ok(match Program::of(subject) {
        Program::This => rust(std::env::current_exe()?),
        Program::DefaultAllocator => {
            rust(std::env::current_exe()?.with_file_name(DEFAULT_ALLOCATOR))
        }
        Program::Go => Command::new(workspace().join("bench/franz-go/target/franz-go")),
        Program::Java => java(subject),
    })
}

fn java(subject: Subject) -> Command {
    let mut java = Command::new("java");
    // Left to itself, a JVM grows towards a quarter of the machine's memory, needed or not.
    java.args([
        "-Xmx512m",
        "-XX:+UseParallelGC",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=error",
    ]);
    // A folder named after the peer holds jars that go before the common ones.
    let class_path = format!("classes:{}/*:dependency/*", name(&subject));
    java.args(["-cp", &class_path, "bench.Main"])
        .current_dir(workspace().join("bench/peers/target"));
    java
}
